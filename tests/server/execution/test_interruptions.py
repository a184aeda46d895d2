"""Nothing is lost and nothing is left, however a run ends."""

import fcntl
import json
import os
import pty
import resource
import signal
import subprocess
import termios

import pytest

from support.command import TUNE, final_in, is_gone, run_tune, running, trials_in, wait_until
from support.rig import Rig

KNOBS = "ub: [512, 256, 128]"


@pytest.fixture
def rig(tmp_path):
    """Its run stops at the third trial, on a server that only SIGKILL ends."""
    return Rig(tmp_path, faults={"hangs_at_load": "-ub 128", "ignores_sigterm": "-ub 128"})


def command(rig, *more):
    return [*TUNE, *rig.arguments("--space", rig.space(KNOBS), "--no-validate", *more)]


def hanging_server(rig):
    return wait_until(lambda: [each["pid"] for each in rig.launches if "128" in each["argv"]])[0]


def stop_at_third_trial(rig, signal_number, *more):
    with running(command(rig, *more), rig.env, stderr=subprocess.PIPE, text=True) as tune:
        server = hanging_server(rig)
        tune.send_signal(signal_number)
        stderr = tune.communicate(timeout=30)[1]
    wait_until(lambda: is_gone(server), 10)
    rig.configure(faults={})
    return tune.returncode, stderr


def searched(rig):
    trials = trials_in(rig.run)
    return [(t["params"]["ub"], t["status"]) for t in trials if t["phase"] == "search"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_server_and_resume_repeats_no_trial(rig, signal_number):
    status, stderr = stop_at_third_trial(rig, signal_number)
    assert status == 130
    assert f"tune resume {rig.run}" in stderr
    before = trials_in(rig.run)
    assert searched(rig) == [(256, "ok")]
    assert "-ub 256" in (rig.run / "report.html").read_text()

    (rig.folder / "space.yaml").unlink()
    rig.resume()
    assert trials_in(rig.run)[: len(before)] == before
    assert searched(rig) == [(256, "ok"), (128, "ok")]
    assert final_in(rig.run)["label"] == "FINAL"


def test_sigkill_leaves_no_server_even_behind_a_wrapper_script(rig):
    wrapper = rig.folder / "wrapper"
    wrapper.write_text(f'#!/bin/sh\n"{rig.server}" "$@"\nexit $?\n')
    wrapper.chmod(0o755)
    rig.server = wrapper
    stop_at_third_trial(rig, signal.SIGKILL)

    assert "It runs again" in rig.resume().stderr
    assert searched(rig) == [(256, "ok"), (128, "ok")]


def test_a_closed_terminal_leaves_no_server(rig):
    terminal, device = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], device)

    def own_the_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY)

    env = rig.env | {"TERM": "xterm"}
    with running(
        command(rig), env, **streams, start_new_session=True, preexec_fn=own_the_terminal
    ) as tune:
        os.close(device)
        shown = b""
        while b"Trial 3" not in shown or b"Time left" not in shown.rpartition(b"Trial 3")[2]:
            shown += os.read(terminal, 4096)
        server = hanging_server(rig)
        os.close(terminal)

        assert tune.wait(30) == 130
    assert is_gone(server)
    assert b"Best so far" in shown


@pytest.mark.parametrize(("reboots", "status"), [(1, "ok"), (2, "crashed")])
def test_a_trial_is_blamed_for_the_host_going_down_only_if_that_repeats(tmp_path, reboots, status):
    rig = Rig(tmp_path, faults={"hangs_at_load": ""})
    marker = rig.run / "in-flight.json"
    for earlier, argv in enumerate([command(rig), [*TUNE, "resume", rig.run]][:reboots]):
        with running(argv, rig.env):
            (launch,) = wait_until(lambda earlier=earlier: rig.launches[earlier:])
        wait_until(lambda launch=launch: is_gone(launch["pid"]))
        marker.write_text(json.dumps(json.loads(marker.read_text()) | {"host_boot_id": "earlier"}))
    run_tune("report", rig.run, cwd=tmp_path)
    assert "Not tried" in (tmp_path / "report.html").read_text()
    rig.configure(faults={})
    rig.resume()

    assert [t["status"] for t in trials_in(rig.run) if t["phase"] == "baseline"] == [status]
    assert (final_in(rig.run)["verdict"] == "baseline_failed") == (status == "crashed")


def test_a_full_disk_tears_a_line_and_resume_mends_it(tmp_path):
    rig = Rig(tmp_path)

    def fill_up_early():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    env = rig.env | {"PYTHONDONTWRITEBYTECODE": "1"}
    (rig.folder / "launches.jsonl").symlink_to(os.devnull)
    with running(
        command(rig), env, stderr=subprocess.PIPE, text=True, preexec_fn=fill_up_early
    ) as tune:
        stderr = tune.communicate(timeout=60)[1]
    assert tune.returncode == 1
    assert "tune resume" in stderr
    assert not (rig.run / "trials.jsonl").read_text().endswith("\n")
    before = trials_in(rig.run)

    assert "cut short" in rig.resume().stderr
    assert trials_in(rig.run)[: len(before)] == before
    assert searched(rig) == [(256, "ok"), (128, "ok")]


def test_resume_refuses_to_mix_two_builds_or_drivers(rig):
    stop_at_third_trial(rig, signal.SIGTERM)

    rig.configure(driver="590.0")
    assert "driver has changed" in rig.resume(expect=2).stderr
    rig.server.write_text(rig.server.read_text() + "# upgraded\n")
    assert f"{rig.server} has changed" in rig.resume(expect=2).stderr
    assert searched(rig) == [(256, "ok")]


def test_resuming_a_finished_run_prints_it_again_and_boots_nothing(tmp_path):
    rig = Rig(tmp_path)
    first = rig.tune("--trials", 1)
    launches = len(rig.launches)

    assert rig.resume().stdout == first.stdout
    (rig.run / "final.json").unlink()
    assert rig.resume().stdout == first.stdout
    assert len(rig.launches) == launches


def test_a_server_that_never_works_ends_early_with_advice(tmp_path):
    rig = Rig(tmp_path, faults={"fails_requests": ""})
    done = rig.tune("--json", expect=1)

    assert len(trials_in(rig.run)) == 4
    (failure,) = json.loads(done.stdout)["failures"]
    assert "Compute error" in failure["cause"]
    assert failure["remedy"] in done.stderr
