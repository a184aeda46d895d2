"""Planted secrets reach the server, and no byte of any file that tune writes."""

import json
import os
import pickle
import re

import pytest

from support.canaries import SECRETS
from support.jobs import request_with
from tuner.cli.main import main
from tuner.engines.llamacpp.environment import inherit_environment, trial_environment
from tuner.launches.variables import with_withheld_values
from tuner.preparation.baselines import read_baseline
from tuner.records import Launch


def launch_with(env, **more):
    return Launch(flags=[], serving_flags=[], env=env, unset_env=[], **more)


def stored(launch):
    return Launch.model_validate_json(launch.model_dump_json())


def test_a_pasted_commands_values_go_to_workers_but_are_not_saved(notices, monkeypatch):
    launch = launch_with(SECRETS)
    assert trial_environment(pickle.loads(pickle.dumps(launch)), {}).items() >= SECRETS.items()
    assert "canary" not in launch.model_dump_json() + repr(launch)

    monkeypatch.setattr(os, "environ", {"PGPASSWORD": "mine"})
    resumed = with_withheld_values(stored(launch), [], notices)
    assert trial_environment(resumed, {}) == {"PGPASSWORD": "mine"}
    assert re.search("PGPASSWORD came from a pasted command.*own environment", notices.lines[0])
    assert re.search("GITHUB_PAT, VK_ACCESS_TOKEN, https_proxy .*run without", notices.lines[1])


def test_a_stored_run_reads_its_unit_again_as_far_as_it_can(tmp_path, notices):
    (unit := tmp_path / "llm.service").write_text(
        f"[Service]\nEnvironment=A=1 NEW=3\nEnvironmentFile={tmp_path}/gone\nExecStart=/bin/true\n"
    )
    launch = stored(launch_with({"A": "0", "B": "2"}, env_unit=str(unit)))
    env = trial_environment(launch, {})
    with_withheld_values(launch, [], notices)

    assert [env.get(name) for name in ("A", "B", "NEW")] == ["1", None, None]
    assert notices.lines[0].startswith(f"The baseline's B cannot be read from {unit} now.")


def test_a_short_key_costs_no_other_variable(notices):
    text = "LD_LIBRARY_PATH=/usr/local/cuda/lib64 llama-server --api-key local"
    command = read_baseline(request_with(baseline=text), notices).command

    env, _ = inherit_environment([], command.env, notices)
    assert launch_with(env).env["LD_LIBRARY_PATH"] == "/usr/local/cuda/lib64"


@pytest.mark.parametrize(
    "name",
    [
        *("NCCL_P2P_DISABLE", "AMD_VULKAN_ICD", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"),
        *("GPU_MAX_HW_QUEUES", "CUDA_MPS_PIPE_DIRECTORY", "MTMD_BACKEND_DEVICE"),
    ],
)
def test_a_drivers_setting_in_tunes_own_environment_is_recorded(name, notices, monkeypatch):
    monkeypatch.setenv(name, "1")
    env, _ = inherit_environment([], {}, notices)

    assert stored(launch_with(env)).env[name] == "1"


@pytest.mark.parametrize(
    "fields",
    [
        {"command": ["llama-server", "--api-key", "canary", "-ub", "64"]},
        {"command": ["llama-server", "--api_key=canary", "-hft", "-canary", "-ub", "64"]},
        {"command": ["env", "PGPASSWORD=canary one", "llama-server", "-ub", "64"]},
        {"command": ["sh", "-c", "WORD=canary llama-server --api-key 'a canary' -ub 64"]},
        {"command": ["x", "--mcp-servers-json", '{"a": "canary"}', "-ub", "64"]},
        {"command": ["x", "-ub", "64"], "env": SECRETS | {"LLAMA_API_KEY": "canary"}},
        {"params": {"ub": 64, "apiKey": "canary", "--hf-token": "canary", **SECRETS}},
        {"params": {"ub": 64, "extra": "-v --api-key canary", "argv": ["--api-key", "canary"]}},
        {"params": {"ub": 64}, "status": "failed: --api-key=canary"},
    ],
)
def test_a_bare_logs_secrets_stay_out_of_the_report(tmp_path, fields):
    entries = [{"label": label, "avg_tps": 9, **fields} for label in ("--api-key canary", "FINAL")]
    (log := tmp_path / "log.json").write_text(json.dumps(entries))
    assert main(["report", str(log), "--output", str(report := tmp_path / "report.html")]) == 0

    assert "canary" not in report.read_text()
    assert re.search("ub[ =]64", report.read_text())


def test_a_bare_logs_settings_are_shown_whole(tmp_path):
    command = ["x", "-ot", "exps=CPU", "--api-key-file", "/keys", "--top-k", "9"]
    entry = {"label": "FINAL", "avg_tps": 9, "command": command, "env": {"GGML_CUDA_P2P": "1"}}
    (log := tmp_path / "log.json").write_text(json.dumps([entry]))
    main(["report", str(log), "--output", str(report := tmp_path / "report.html")])

    assert f"env GGML_CUDA_P2P=1 {' '.join(command)}" in re.sub(
        "</?span.*?>", "", report.read_text()
    )
