"""A real vLLM that fails, and one in a container. The engines' contract tunes a plain one."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support import real_vllm
from support.command import TUNE, final_in, trials_in
from tuner.engines.vllm.client import PREEMPTED


def test_a_cache_that_is_too_small_is_memory_and_names_the_context_that_would_fit(
    network, tmp_path
):
    serve = f"{real_vllm.real_vllm()} serve {real_vllm.real_checkpoint()} {real_vllm.FLAGS}"
    baseline = f"{serve} --max-model-len 8192 --kv-cache-memory-bytes 32M"
    arguments = ["--baseline", baseline, "--trials", 0, "--out", tmp_path / "run"]

    done = network.run_tune(arguments, real_vllm.ENV, expect=1, timeout_s=1200)

    (trial,) = trials_in(tmp_path / "run")
    assert (trial["status"], trial["shortage"]["buffer"]) == ("oom", "KV cache")
    assert "a context of 672 would fit" in " ".join(done.stderr.split())


def test_a_quadlet_is_tuned_in_real_containers_and_its_generator_takes_final(podman, tmp_path):
    server, model = real_vllm.real_vllm(), real_vllm.real_checkpoint()
    entrypoint = f'ENTRYPOINT ["{server}", "serve"]'
    path = f"ENV PATH={server.parent}:/usr/bin"
    image = podman.build("localhost/serving:1", podman.root, entrypoint, path, "ENV USER=root")
    # The image borrows this machine's Python and libraries, which would take minutes to copy.
    borrowed = {"/usr", "/lib", "/lib64", sys.base_prefix, str(server.parents[1])}
    lines = ["[Container]", f"Image={image}", "Tmpfs=/tmp", "ShmSize=1g"]
    lines += [f"Volume={folder}:{folder}:ro" for folder in sorted(borrowed)]
    lines += [f"Volume={model.parents[2]}:/root/.cache/huggingface/hub:ro"]
    lines += ["Environment=TORCHDYNAMO_DISABLE=1", "PublishPort=127.0.0.1:9000:8000"]
    lines += [f"Exec={real_vllm.REPOSITORY} --max-model-len=256 --port=8000 {real_vllm.FLAGS}"]
    (tmp_path / "llm.container").write_text("\n".join(lines))
    (tmp_path / "llm.container.d").mkdir()
    sizes = ["--prompt-tokens", 64, "--gen-tokens", 16, "--trials", 0, "--max-kl", 0.01]

    tune = [*TUNE, "--baseline", "llm.container", "--out", "run", *sizes]
    assert subprocess.call(podman.argv(*tune, cwd=tmp_path), env=os.environ | podman.env) == 0
    export = ["export", "run", "--format", "quadlet", "--output", "llm.container.d/zz-tune.conf"]
    exported = podman.tune(*export, cwd=tmp_path)
    again = podman.tune("--baseline", "llm.container", "--dry-run", "--json", cwd=tmp_path)

    (reading,) = json.loads(again.stdout)["baselines"].values()
    assert final_in(tmp_path / "run")["kl"] < 0.01
    assert reading["params"] == final_in(tmp_path / "run")["params"]
    assert reading["flags"][:2] == ["--served-model-name", real_vllm.REPOSITORY]
    assert "left out" not in exported.stderr
    assert not podman.containers()


def test_drafts_and_preemptions_are_read_from_the_real_counters(network):
    serve = f"{real_vllm.real_vllm()} serve {real_vllm.real_checkpoint()} {real_vllm.FLAGS}"
    serve += " --max-model-len 256 --kv-cache-memory-bytes 16M --spec-method ngram --spec-tokens 3"
    argv = [*network.prefix, sys.executable, "-m", "support.vllm_counters", *serve.split()]

    said = subprocess.check_output(list(map(str, argv)), cwd=Path(__file__).parents[1])

    drafted, accepted, errors = json.loads(said)
    assert drafted > accepted >= 0  # Whether this build accepts any varies from start to start.
    assert PREEMPTED in errors
