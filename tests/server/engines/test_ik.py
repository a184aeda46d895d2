"""Whole runs on the stand-in for ik_llama.cpp, with two CUDA cards. Every speed is simulated."""

import json

import pytest

from support.command import final_in, run_tune, trials_in
from support.ik_rig import IkRig, with_cuda

QUICK = ["--max-kl", 0.01]


def statuses(rig, mode):
    return {t["status"] for t in trials_in(rig.run) if t["params"].get("splitMode") == mode}


def test_a_preset_finds_the_split_graph_and_a_retune_carries_it_to_a_newer_build(tmp_path):
    rig = IkRig(tmp_path, month="april", speed_up=300, graph_gain=2)
    baseline = f"LLAMA_ARG_UBATCH=256 {rig.server} -m {rig.model} -c 4096 -ngl 99 -ub 512 -ser 6,1"

    done = rig.tune("--baseline", baseline, "--trials", 3, *QUICK)

    final, trials = final_in(rig.run), trials_in(rig.run)
    assert final_in(rig.run, "run.json")["server"]["engine"] == "ik_llama.cpp"
    assert (final["params"]["splitMode"], trials[0]["params"]["ub"]) == ("graph", 256)
    assert final["kl"] is not None
    assert "This build has no" not in done.stderr
    assert all("-ser" in each["argv"] for each in rig.launches)
    assert not any("LLAMA_ARG_UBATCH" in each["env"] for each in rig.launches)
    assert max(trial["checked_tokens"] or 0 for trial in trials) == 256
    assert "-sm graph" in run_tune("export", rig.run, "--format", "shell").stdout
    refusal = run_tune("export", rig.run, "--format", "preset", env=rig.env, expect=2)
    assert "no --models-preset" in refusal.stderr

    rig.upgrade(ik_help=with_cuda("august"))
    rig.retune("--time", "1s")
    assert (final_in(rig.run)["round"], final_in(rig.run)["params"]["splitMode"]) == (2, "graph")
    refusal = run_tune("retune", rig.run, "--server", rig.mainline, env=rig.env, expect=(1, 2))
    assert "is not a build of ik_llama.cpp" in refusal.stdout


@pytest.mark.parametrize(
    ("fault", "status"), [("garbage_late", "bad_output"), ("has_no_graph", "unsupported")]
)
def test_a_split_graph_that_is_wrong_or_ignored_is_rejected(tmp_path, fault, status):
    rig = IkRig(tmp_path, speed_up=300, graph_gain=2, faults={fault: "-sm graph"})

    rig.tune("--space", rig.space("splitMode: [layer, graph]"), *QUICK)

    assert status in statuses(rig, "graph")
    assert final_in(rig.run)["params"].get("splitMode") != "graph"


def test_a_device_that_the_server_ignores_fails_the_trial(tmp_path):
    rig = IkRig(tmp_path, faults={"loses_a_card": "--device"})

    done = rig.tune("--trials", 0, expect=1)

    assert "has no device CUDA1, and ran without it" in done.stderr


def test_rpc_and_a_router_are_refused(tmp_path):
    rig = IkRig(tmp_path)
    (presets := tmp_path / "presets.ini").write_text(f"[one]\nmodel = {rig.model}\n")

    assert "cannot use RPC" in rig.tune("--rpc", "127.0.0.1:9", expect=2).stderr
    router = run_tune("--baseline", presets, "--server", rig.server, env=rig.env, expect=2)
    assert "has no --models-preset" in router.stderr


def test_mainline_and_the_fork_each_get_their_own_knobs(tmp_path):
    rig = IkRig(tmp_path)

    done = rig.tune("--server", rig.mainline, "--dry-run", "--json")

    words = {str(rig.server): set(), str(rig.mainline): set()}
    for candidate in json.loads(done.stdout)["candidates"]:
        words[candidate["command"][0]].update(candidate["command"])
    assert [each & {"graph", "--fit"} for each in words.values()] == [{"graph"}, {"--fit"}]


def test_a_run_of_mainline_is_not_retuned_with_the_fork(tuned, tmp_path):
    fork = IkRig(tmp_path).server

    refusal = run_tune("retune", tuned.run, "--server", fork, env=tuned.env, expect=(1, 2))

    assert "is a build of ik_llama.cpp, which this run did not tune" in refusal.stdout
