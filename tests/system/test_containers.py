"""Real Podman and Compose, with llama.cpp 1.0.0 in an image that is built here."""

import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from support.command import TUNE, final_in, printed_command, trials_in, wait_until
from support.containers import IMAGE, OFFICIAL
from tuner.launches.containers.run_line import SWITCHES

QUICK = ["--prompt-tokens", 32, "--gen-tokens", 8, "--max-kl", 0.1]
PINNED = [*QUICK, "--trials", 0, "--", "-t", 1, "-ctk", "f16"]
KEY = ("-H", "Authorization: Bearer se$ame")
COMPOSE = f"""
services:
  web:
    image: example/open-webui
  llm:
    image: {IMAGE}
    ports: ["127.0.0.1:${{PORT}}:8080"]
    network_mode: slirp4netns
    volumes: ["./my models:/models:ro"]
    env_file: keys.env
    environment:
      LLAMA_ARG_CTX_SIZE: 512
      LLAMA_ARG_CACHE_TYPE_K: q8_0
      GREETING: sesame
    command: >
      -m /models/tiny.gguf --alias "cost$$ 100%"
"""
QUADLET = f"""[Container]
Image={IMAGE}
Volume=./my models:/models:ro
PublishPort=127.0.0.1:9200:8080
Environment=LLAMA_ARG_UBATCH=32 LLAMA_ARG_CACHE_TYPE_K=q8_0
Exec=-m /models/tiny.gguf -c 512 --alias "cost$$ 100%%"
"""


@pytest.fixture
def project(tmp_path, tiny_model):
    (tmp_path / "my models").mkdir()
    shutil.copy(tiny_model, tmp_path / "my models")
    (tmp_path / "compose.yaml").write_text(COMPOSE)
    (tmp_path / ".env").write_text("PORT=9100\n")
    (tmp_path / "keys.env").write_text("LLAMA_API_KEY='se$ame'\n")
    (tmp_path / "llm.container").write_text(QUADLET)
    return tmp_path


def answer(podman, port, *options):
    wait_until(lambda: podman.get(port, "/health"))
    request = json.dumps({"prompt": "Hello", "n_predict": 8, "ignore_eos": True})
    return json.loads(podman.get(port, "/completion", "-d", request, *options) or "{}")


@pytest.mark.parametrize("runtime", ["podman", "docker"])
def test_an_image_is_tuned_and_its_final_answers(podman, runtime, tiny_model, tmp_path):
    words = ["--server", f"{runtime}:{IMAGE}", "--model", tiny_model, "--ctx", 512, "--trials", 2]
    hosts, run = set(), tmp_path / "run"
    with podman.running(*TUNE, *words, *QUICK, "--out", run, stdout=subprocess.PIPE) as tune:
        while tune.poll() is None:
            hosts |= podman.network.listening_hosts()
            time.sleep(0.05)
        printed = printed_command(tune.stdout.read().decode())

    assert hosts == {"127.0.0.1"}
    assert not podman.containers()
    assert all(
        each["status"] in ("ok", "pruned") and each["ram_mib"] > 5 for each in trials_in(run)
    )
    assert final_in(run)["kl"] is not None
    with podman.running("sh", "-c", f"exec {printed} --port 9300"):
        assert answer(podman, 9300)["tokens_predicted"] == 8
        assert podman.network.listening_hosts() == {"127.0.0.1"}


def test_a_compose_file_is_tuned_and_its_override_starts_final(podman, project):
    podman.tune("--baseline", "compose.yaml", "--out", "run", *PINNED, cwd=project)
    export = ["export", "run", "--format", "compose", "--output", "compose.override.yaml"]
    podman.tune(*export, cwd=project)
    first = (project / "compose.override.yaml").read_text()

    assert (
        "a key, with LLAMA_API_KEY"
        in podman.tune("export", project / "run", "--format", "shell").stderr
    )
    podman.run("docker-compose", "up", "--detach", "llm", cwd=project)

    assert answer(podman, 9100) == {}
    assert answer(podman, 9100, *KEY)["model"] == "cost$ 100%"
    (name,) = podman.containers()
    (about,) = json.loads(podman.run("podman", "inspect", name).stdout)
    assert "CACHE_TYPE" not in Path(f"/proc/{about['State']['Pid']}/environ").read_text()
    saved = b"".join(path.read_bytes() for path in (project / "run").rglob("*") if path.is_file())
    assert not re.search(rb"se\$+ame|sesame", saved + first.encode())
    podman.tune(*export, cwd=project)
    assert (project / "compose.override.yaml").read_text() == first
    podman.clear()
    assert "cannot be read" not in podman.tune("retune", project / "run", "--force").stderr


def test_a_key_on_the_command_line_is_not_dropped_by_an_override(podman, project):
    podman.tune("--baseline", "compose.yaml", "--out", "run", *PINNED, cwd=project)
    (project / "compose.yaml").write_text(COMPOSE.replace("--alias", "--api-key k --alias"))
    refusal = podman.tune("export", "run", "--format", "compose", cwd=project, expect=2)
    assert "gives --api-key on the command line" in refusal.stderr


def test_compose_is_read_with_the_files_that_it_would_choose(podman, project):
    (project / "prod.yaml").write_text("services: {llm: {environment: {LLAMA_ARG_CTX_SIZE: 768}}}")
    (project / ".env").write_text(
        "PORT=9100\n#COMPOSE_FILE=x\nCOMPOSE_FILE='compose.yaml:prod.yaml'\n"
    )
    for baseline, ctx in {
        "compose.yaml": 768,
        "docker compose up -d": 768,
        "COMPOSE_FILE=compose.yaml docker-compose up": 512,
    }.items():
        done = podman.tune("--baseline", baseline, "--dry-run", "--json", cwd=project)
        assert [each["ctx"] for each in json.loads(done.stdout)["baselines"].values()] == [ctx]


def test_a_volume_is_read_and_never_created(podman, project):
    baseline = f"podman run -v weights:/m {IMAGE} -m /m/tiny.gguf"
    refusal = podman.tune("--baseline", baseline, "--dry-run", expect=2)
    assert "has no volume weights yet" in refusal.stderr

    bind = ["-o", "type=none", "-o", "o=bind", "-o", f"device={project}/my models"]
    podman.run("podman", "volume", "create", *bind, "weights")

    assert (
        "my models/tiny.gguf" in podman.tune("--baseline", baseline, "--dry-run", "--json").stdout
    )


def test_quadlets_own_generator_accepts_the_drop_in(podman, project):
    podman.tune("--baseline", "llm.container", "--out", "run", *PINNED, cwd=project)
    (project / "llm.container.d").mkdir()
    drop_in = "llm.container.d/zz-tune.conf"
    podman.tune("export", "run", "--format", "quadlet", "--output", drop_in, cwd=project)

    again = podman.tune("--baseline", "llm.container", "--dry-run", "--json", cwd=project)

    (reading,) = json.loads(again.stdout)["baselines"].values()
    assert reading["params"] == final_in(project / "run")["params"]
    assert (reading["params"]["ctk"], reading["flags"]) == ("f16", ["--alias", "cost$ 100%"])


def test_a_quadlet_with_a_bad_key_is_refused_in_the_generators_words(podman, project):
    (project / "llm.container").write_text(QUADLET + "Volumes=/a:/b\n")
    refusal = podman.tune("--baseline", "llm.container", "--dry-run", cwd=project, expect=2)
    assert "unsupported key 'Volumes'" in refusal.stderr


def test_a_running_container_is_read_through_its_images_script(podman, project):
    line = ["--volume", f"{project}/my models:/m", "-e", "MODEL=/m/tiny.gguf", "-p", "9400:8080"]
    line += ["--name", "llm", "--entrypoint", "/app/start.sh", IMAGE]
    podman.run("podman", "run", "--detach", *line)
    answer(podman, 9400)

    done = podman.tune("--baseline", "container:llm", "--dry-run", "--json")

    (reading,) = json.loads(done.stdout)["baselines"].values()
    assert reading["model"] == str(project / "my models/tiny.gguf")
    assert (reading["ctx"], reading["ctx_source"]) == (512, "as the server reports it")
    assert podman.containers() == ["llm"]


def test_an_entry_of_llama_swap_is_tuned_and_written_back(podman, project):
    cmd = f"podman run --rm --name ${{MODEL_ID}} -p ${{PORT}}:8080 -v '{project}/my models:/m'"
    config = f"models:\n  chat:\n    cmd: {cmd} {IMAGE} -m /m/tiny.gguf -c 512 -t 2\n"
    (project / "swap.yaml").write_text(config + "    cmdStop: podman stop ${MODEL_ID}\n")
    podman.tune("--baseline", "swap.yaml", "--out", "run", *PINNED, cwd=project)

    written = podman.tune("export", "run", "--format", "llama-swap", cwd=project).stdout

    assert f"cmd: {cmd} {IMAGE} -m /m/tiny.gguf -c 512 -t 1 " in written
    assert written.endswith("cmdStop: podman stop ${MODEL_ID}\n")


def test_no_container_is_left_after_sigkill_in_mid_trial(podman, tiny_model, tmp_path):
    podman.run("podman", "run", "-d", "--name", "theirs", "--entrypoint", "sleep", IMAGE, 300)
    words = ["--server", f"podman:{IMAGE}", "--model", tiny_model, "--out", tmp_path / "run"]
    with podman.running(*TUNE, *words, "--ctx", 4096, "--gen-tokens", 2000) as tune:
        wait_until(lambda: (tmp_path / "run/logs/0001.log").exists())
        wait_until(podman.network.listening_hosts)
        assert len(podman.containers()) == 2
        tune.kill()
        wait_until(lambda: podman.containers() == ["theirs"], timeout_s=10)


def test_a_moved_tag_starts_a_retune(podman, tiny_model, tmp_path):
    podman.run("podman", "tag", IMAGE, tag := "localhost/llama:nightly")
    run = tmp_path / "run"
    podman.tune(
        "--server", f"podman:{tag}", "--model", tiny_model, "--ctx", 512, "--out", run, *PINNED
    )
    assert json.loads(podman.tune("retune", run, "--json").stdout)["changes"] == []

    podman.build(tag, podman.root, *OFFICIAL, "LABEL build=2")

    assert json.loads(podman.tune("retune", run, "--json").stdout)["changes"] == [f"podman:{tag}"]
    assert len({trial["build"] for trial in trials_in(run)}) == 2


@pytest.mark.parametrize("runtime", ["podman", "docker"])
def test_every_option_without_a_value_is_known(podman, runtime):
    listed = re.findall(
        r"(?m)^ +(?:-\w, )?(--[\w-]+)( \S)?", podman.run(runtime, "run", "--help").stdout
    )
    assert {name for name, value in listed if not value} <= SWITCHES
    assert SWITCHES.isdisjoint(name for name, value in listed if value)
