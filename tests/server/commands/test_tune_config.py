"""Tuning every model of a config, and writing the results back."""

import json
import signal
import subprocess

import pytest

from simulation.scenarios import RTX_4090, Scenario
from simulation.shapes import DENSE_8B
from support.command import TUNE, final_in, run_tune, running, trials_in, wait_until
from support.rig import Rig

SWAP = """\
# The house's models.
macros:
  server: {server} --port ${{PORT}} -ub 128
models:
  chat:
    cmd: |
      ${{server}}
      -m {model} -c 2048 -np 1
      --api-key canary-key
    env: ["CUDA_VISIBLE_DEVICES=0", "PASSWORD=canary-word"]
    ttl: 600  # ten minutes
  "team/coder:8b":
    cmd: ${{server}} -m {model} -c 8192 -np 1 --alias broken
  speech:
    cmd: whisper-server --port ${{PORT}}
"""


@pytest.fixture
def swap(tmp_path):
    rig = Rig(tmp_path, Scenario(DENSE_8B, (RTX_4090,), 2048), speed_up=300)
    rig.config = tmp_path / "config.yaml"
    rig.config.write_text(SWAP.format(server=rig.server, model=rig.model))
    sizes = ["--prompt-tokens", 256, "--gen-tokens", 16, "--trials", 0]
    rig.words = [
        "--baseline",
        rig.config,
        "--out",
        rig.run,
        "--space",
        rig.space("ub: [512]"),
        *sizes,
    ]
    return rig


def export(rig, *more, expect=0):
    words = ["export", rig.run, "--format", "llama-swap", "--output", rig.config]
    return run_tune(*words, *more, env=rig.env, expect=expect)


def test_one_model_failing_loses_no_other_and_only_tuned_flags_go_back(swap):
    swap.configure(faults={"fails_requests": "broken"})
    before = swap.config.read_text()

    result = json.loads(
        run_tune(*swap.words, "--json", "--", "-ub", 256, env=swap.env, expect=1).stdout
    )

    assert [final["model"] for final in result["finals"]] == ["chat"]
    assert [failure["model"] for failure in result["failures"]] == ["team/coder:8b"]
    assert "whisper-server" in result["skipped"]["speech"]
    assert not any(b"canary" in p.read_bytes() for p in swap.run.rglob("*") if p.is_file())

    done = export(swap)
    after = swap.config.read_text()
    assert "team/coder:8b is left as it is" in done.stderr
    assert "-ub 256" in done.stdout
    assert "canary" not in done.stdout
    assert swap.config.with_name("config.yaml.bak").read_text() == before
    added = [line for line in after.splitlines() if line not in before.splitlines()]
    assert [line for line in after.splitlines() if line not in added] == before.splitlines()
    assert sorted(" ".join(added).split()) == sorted(
        ["--fit", "off", "--device", "CUDA0", "-ub", "256", "-ngl", "999"]
    )
    assert (export(swap).stdout, swap.config.read_text()) == ("", after)

    swap.upgrade(faults={})
    assert swap.retune(expect=(0, 3))["verdicts"].keys() == {"chat"}
    assert swap.launches[-1]["env"]["PASSWORD"] == "canary-word"
    assert "-ub 256" in run_tune("export", swap.run, "--format", "shell", "--model", "chat").stdout

    swap.config.write_text(after.replace("-c 2048", "-c 4096"))
    assert "context or slots have changed" in export(swap, expect=2).stderr


def test_a_stopped_run_resumes_with_the_models_that_had_not_begun(swap):
    with running([*TUNE, *swap.words], swap.env, stderr=subprocess.PIPE, text=True) as tune:
        wait_until(lambda: trials_in(swap.run / "model-chat"))
        tune.send_signal(signal.SIGINT)
        assert f"tune resume {swap.run}\n" in tune.communicate()[1]

    result = json.loads(swap.resume("--json").stdout)

    assert [final["model"] for final in result["finals"]] == ["chat", "team/coder:8b"]
    assert all(name in (swap.run / "report.html").read_text() for name in ("chat", "coder:8b"))


def test_models_that_are_loaded_together_share_the_vram(swap):
    with swap.config.open("a") as config:
        config.write('groups:\n  both: {swap: false, members: [chat, "team/coder:8b"]}\n')

    run_tune(*swap.words, env=swap.env)

    settings = [
        final_in(folder, "run.json")["request"] for folder in sorted(swap.run.glob("model-*"))
    ]
    ((small,), (large,)) = (each["vram_limit_mib"] for each in settings)
    assert small < large
    assert RTX_4090.total_mib - 1024 < small + large <= RTX_4090.total_mib - 256


def test_every_model_of_a_finished_config_is_searched_further(swap):
    swap.space("ub: [128, 512]")
    run_tune(*swap.words, env=swap.env)
    swap.resume("--trials", 1)

    searched = [
        [t["params"].get("ub", 512) for t in trials_in(run) if t["phase"] == "search"]
        for run in swap.run.glob("model-*")
    ]
    assert searched == [[512], [512]]
