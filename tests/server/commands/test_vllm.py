"""Every command on the stand-in for vLLM. The engines' contract holds that to the real one."""

import json
import os

import pytest
import yaml

from support.command import (
    final_in,
    is_gone,
    is_up,
    run_tune,
    script_with,
    trials_in,
    wait_until,
)
from support.fake_vllm import FakeVllm, write_checkpoint
from support.systemd import NAME, Systemd
from tuner.launchers.process import supervised
from tuner.system import free_port

QUICK = ["--gen-tokens", 16, "--prompt-tokens", 64, "--max-kl", 0.1, "--seed", 1]
IMAGE = "localhost/serving:1"


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "models" / "small")


@pytest.fixture
def cpu(tmp_path):
    return FakeVllm(tmp_path / "cpu")


@pytest.fixture
def two_gpus(tmp_path):
    return FakeVllm(tmp_path / "gpu", gpus=2)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def plan_of(*words):
    return json.loads(run_tune(*words, "--dry-run", "--json").stdout)


def test_a_dry_run_says_why_the_baseline_cannot_start(two_gpus, model):
    serve = f"{two_gpus.server} serve {model} --max-model-len 512 -tp 4"
    said = " ".join(run_tune("--baseline", serve, "--dry-run").stderr.split())
    assert "cannot start: it has flags that cannot work (it needs 4 GPUs, and has 2)" in said


def test_graphs_that_give_garbage_on_two_gpus_are_run_on_one(two_gpus, model, run, tmp_path):
    two_gpus.configure(garbage=r"^(?!.*eager).*-tp 2")
    (space := tmp_path / "space.yaml").write_text("knobs: {eager: [false, true], tp: auto}")
    serve = f"{two_gpus.server} serve {model} --max-model-len 512 --enforce-eager -tp 2"

    said = run_tune("--baseline", serve, "--space", space, *QUICK, "--out", run).stdout

    final = final_in(run)
    assert (final["params"], final["validated_ctx"]) == ({"gpuUtil": 0.89}, 512)
    assert final["env"]["CUDA_VISIBLE_DEVICES"] == "0"
    assert [t["params"]["tp"] for t in trials_in(run) if t["status"] == "bad_output"] == [2]
    assert "--enforce-eager on → off" in said
    assert "gpuUtil" not in said + (run / "report.html").read_text()
    for launch in two_gpus.launches:
        assert all(map(is_gone, launch["pids"]))
        assert launch["env"]["VLLM_NO_USAGE_STATS"] == "1"
        assert launch["argv"][launch["argv"].index("--host") + 1] == "127.0.0.1"


def test_a_baseline_whose_cache_is_too_small_is_given_room_then_resumed_and_retuned(
    cpu, model, run
):
    serve = f"{cpu.server} serve {model} --max-model-len 2048 --kv-cache-memory-bytes 32M"

    said = run_tune("--baseline", serve, "--trials", 1, *QUICK, "--out", run).stdout

    assert "a context of 1440 would fit" in " ".join(said.split())
    assert final_in(run)["verdict"] == "baseline_failed"
    assert final_in(run)["params"]["kvBytes"] > 45 * 2**20

    (run / "final.json").unlink()
    run_tune("resume", run)
    cpu.upgrade()
    retuned = json.loads(run_tune("retune", run, "--json", "--time", "3s").stdout)

    assert retuned["changes"] == [str(cpu.server)]
    assert final_in(run)["round"] == 2


def test_every_slot_must_have_room_and_none_may_be_preempted(cpu, model, run):
    serve = f"{cpu.server} serve {model} --max-model-len 1024 --kv-cache-memory-bytes 32M"
    common = ["--baseline", serve, "--trials", 0, *QUICK]

    crowded = run_tune(*common, "--parallel", 2, "--out", run, expect=1)
    cpu.configure(preempts=".")
    preempted = run_tune(*common, "--out", run.with_name("other"), expect=1)

    assert "2 requests at once: a context of 727 would fit" in " ".join(crowded.stderr.split())
    assert "a request was preempted" in " ".join(preempted.stderr.split())
    assert trials_in(run.with_name("other"))[-1]["status"] == "oom"


def test_a_ladder_sizes_the_cache_for_each_rung(cpu, model, run):
    words = ["--server", cpu.server, "--model", model, "--gen-tokens", 16, "--out", run]

    rows = json.loads(run_tune("ladder", *words, "--ctx", "1k,4k", "--json").stdout)["rows"]

    assert [(row["status"], row["cache_reused"]) for row in rows] == [("ok", True)] * 2
    assert rows[0]["params"]["kvBytes"] < 90 * 2**20 < rows[1]["params"]["kvBytes"]


def test_each_user_keeps_a_prefix_of_their_own(cpu, model, run):
    words = ["--server", cpu.server, "--model", model, "--ctx", 1024, "--parallel", 2]

    run_tune(*words, "--cached-tokens", 512, "--trials", 0, *QUICK, "--out", run)

    assert min(sample["cached_tokens"] for sample in trials_in(run)[0]["samples"]) >= 512


def test_a_model_too_large_for_one_gpu_is_planned_on_both_in_their_order(two_gpus, tmp_path):
    large = write_checkpoint(tmp_path / "large", size_mib=9000, mtp_num_hidden_layers=1)

    planned = plan_of("--server", two_gpus.server, "--model", large, "--gpus", "1,0")

    fitting = planned["candidates"]
    assert {plan["env"]["CUDA_VISIBLE_DEVICES"] for plan in fitting} == {"1,0"}
    assert "mtp" in {plan["params"].get("specMethod") for plan in fitting}
    assert any("the KV cache" in plan["reason"] for plan in planned["ruled_out"])


def test_a_script_a_unit_and_a_running_server_are_all_baselines(cpu, model, tmp_path):
    port = free_port()
    serve = f"{cpu.server} serve {model} --max-model-len 512 --host 127.0.0.1 --port {port} -O1"
    serve += " --kv-cache-memory-bytes 33554432"
    script = script_with(f"#!/bin/sh\nexport VLLM_USE_X=1\nexec {serve}\n", tmp_path)
    (unit := tmp_path / "llm.service").write_text(f"[Service]\nExecStart={serve}\n")

    with (tmp_path / "log").open("wb") as log, supervised(serve.split(), os.environ, log):
        wait_until(lambda: is_up(port))
        plans = [
            plan_of("--baseline", each)
            for each in (script, unit, f"pid:{cpu.launches[0]['pids'][0]}")
        ]

    readings = [plan["baselines"]["small"] for plan in plans]
    assert [(r["ctx"], r["params"]["optLevel"]) for r in readings] == [(512, 1)] * 3
    assert readings[0]["env"]["VLLM_USE_X"] == "1"
    assert readings[2]["ctx_source"] == "as the server reports it"


def test_final_is_deployed_into_a_unit_that_keeps_its_key(cpu, model, run, tmp_path):
    systemd = Systemd(tmp_path)
    try:
        serve = [cpu.server, "serve", model, "--max-model-len=512", "-O1", "--host=127.0.0.1"]
        systemd.serve(serve, raw="--api-key k")
        tuning = ["--baseline", NAME, "--stop-unit", NAME, "--trials", 0, *QUICK, "--out", run]
        run_tune(*tuning, env=systemd.env)

        run_tune("deploy", run, "--unit", NAME, env=systemd.env)
    finally:
        systemd.shut_down()

    measured, argv = final_in(run)["command"][1:], cpu.launches[-1]["argv"]
    assert argv[: len(measured)] == measured
    assert argv[argv.index("--api-key") + 1] == "k"


def test_a_container_is_tuned_and_exported_with_its_own_paths(fake_runtime, cpu, model, run):
    entrypoint = ["/opt/venv/bin/vllm", "serve"]
    fake_runtime.add_image(IMAGE, {"/opt/venv": str(cpu.home)}, Entrypoint=entrypoint, Env=[])
    line = f"docker run -v {model.parent}:/models -p 127.0.0.1:9:8000 -e VLLM_API_KEY=sesame"
    line += f" {IMAGE} --model /models/small --max-model-len=512"

    done = run_tune("--baseline", line, "--trials", 0, *QUICK, "--out", run)

    assert "also set a key, with VLLM_API_KEY" in done.stdout
    assert not fake_runtime.containers()
    assert not any("VLLM_API_KEY" in launch["env"] for launch in cpu.launches)
    argv = json.loads(run_tune("export", run, "--format", "json").stdout)["argv"]
    assert argv[argv.index(IMAGE) + 1 :][:3] == ["/models/small", "--max-model-len", "512"]
    assert argv[-4:] == ["--host", "0.0.0.0", "--port", "8000"]
    swap = yaml.safe_load(run_tune("export", run, "--format", "llama-swap").stdout)
    assert swap["models"]["small"]["cmd"].endswith("--host 127.0.0.1 --port ${PORT}")
    assert "has no presets" in run_tune("export", run, "--format", "preset", expect=2).stderr
    keyed = run_tune("export", run, "--format", "shell", "--api-key-file", "keys", expect=2)
    assert "set VLLM_API_KEY" in keyed.stderr

    alone = plan_of("--server", f"podman:{IMAGE}", "--model", model)
    assert alone["candidates"][0]["command"][:3] == [*entrypoint, str(model)]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--gpus", "none"], "is not a CPU build"),
        (["--ray", "local"], "cannot be spread with --ray"),
        (["--rpc", "127.0.0.1:9"], "cannot use llama.cpp's RPC"),
        (["--baseline", "llama-server -c 8"], "not those of vllm"),
        (["--baseline=--max-model-len auto"], "Give --ctx"),
        (["--", "-tp", 4], "it needs 4 GPUs, and has 2"),
        (["--", "--spec-method", "eagle"], "needs a draft model or MTP layers"),
    ],
)
def test_what_vllm_cannot_do_is_refused(two_gpus, model, words, said):
    done = run_tune("--server", two_gpus.server, "--model", model, "--dry-run", *words, expect=2)
    assert said in " ".join(done.stderr.split())
