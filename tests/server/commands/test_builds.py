"""--server A --server B: two real builds, and two fake ones of which one is faster."""

import json
import shutil
import signal

import pytest

from simulation.scenarios import RTX_3060, Scenario
from simulation.shapes import DENSE_8B
from support.command import TUNE, run_tune, running, trials_in, tune_on_cpu, wait_until
from support.rig import Rig
from support.servers import conda_server


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, Scenario(DENSE_8B, (RTX_3060,), ctx=2048), boosted="faster-server")


def second(rig):
    """A build that is a tenth faster."""
    (server := rig.folder / "faster-server").write_text(rig.server.read_text() + "# newer\n")
    server.chmod(0o755)
    return ["--server", server]


def test_real_builds_are_tuned_apart_and_then_take_turns(server, tiny_model, tmp_path):
    run = tmp_path / "run"
    more = ["--server", conda_server("6191"), "--trials", 0, "--time", "20s", "--json"]
    result = json.loads(tune_on_cpu(server, tiny_model, run, *more).stdout)

    first, other = result["builds"]
    assert ("9222" in first["server"], "6191" in other["server"]) == (True, True)
    assert other["gain"]["low"] < other["gain"]["ratio"] < other["gain"]["high"]
    assert {"flag": "--fit", "before": "off", "after": None, "share": None} in other["changes"]
    logs = []
    for build, final in zip(result["builds"], result["finals"], strict=True):
        fresh = [t for t in trials_in(run / build["folder"]) if t["phase"] == "compare"]
        assert [trial["command"] for trial in fresh] == [final["command"]] * other["gain"]["pairs"]
        logs += [run / build["folder"] / "logs" / f"{trial['id']:04}.log" for trial in fresh]
    order = [log.parent.parent.name[-1] for log in sorted(logs, key=lambda f: f.stat().st_mtime)]
    assert "".join(order).startswith("1221")


def test_the_faster_build_is_named_and_its_run_can_be_exported(rig):
    done = rig.tune(*second(rig), "--trials", 0)

    assert "build-2 is faster" in done.stdout
    assert "build-2 against build-1: decode +10.0% (+10.0% to +10.0%)" in done.stdout
    assert done.stdout.endswith(f"tune export {rig.run / 'build-2'} --format shell\n")
    assert "build-2 is faster" in (rig.run / "report.html").read_text()
    assert run_tune("show").stdout == done.stdout
    assert "faster-server" in run_tune("export", rig.run / "build-2", "--format", "shell").stdout
    listed = json.loads(run_tune("list", "--json").stdout)["runs"]
    assert [entry["run"] for entry in listed] == [str(rig.run / f"build-{n}") for n in (1, 2)]
    for words in (["export", "--format", "shell"], ["retune"], ["resume", "--trials", 1]):
        assert "build-1" in run_tune(*words, expect=2).stderr


def test_a_stopped_comparison_is_resumed(rig):
    rig.configure(faults={"hangs_at_load": 10})
    with running([*TUNE, *rig.arguments(*second(rig), "--trials", 0)], rig.env) as process:
        wait_until(lambda: len(rig.launches) == 10)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert "have not been compared" in run_tune("show", rig.run, expect=1).stderr
    before = trials_in(rig.run / "build-1")

    assert "build-2 is faster" in rig.resume().stdout
    assert trials_in(rig.run / "build-1")[: len(before)] == before


def test_a_build_that_fails_costs_the_others_nothing(rig):
    more = second(rig)
    broken = shutil.copy(more[1], rig.folder / "broken-server")
    rig.configure(faults={"crashes_at_load": "broken-server"})
    done = rig.tune("--server", broken, *more, "--trials", 0, expect=1)

    assert "build-2: No configuration of model works" in done.stderr
    assert "build-3 is faster" in done.stdout
    assert "build-2 has no FINAL" in run_tune("show", expect=1).stderr


def test_a_dry_run_plans_each_and_several_models_are_refused(rig, tiny_model):
    assert rig.tune(*second(rig), "--dry-run", "--trials", 0).stdout.count("Server: ") == 2
    assert "give one --model" in rig.tune(*second(rig), "--model", tiny_model, expect=2).stderr
    assert not rig.run.exists()
