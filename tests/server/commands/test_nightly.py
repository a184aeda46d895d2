"""The nightly job, run from its installed unit, with something going wrong at each step."""

import re
import shutil
import signal
import sys

import pytest

from simulation.job import HELP
from support.command import final_in, run_tune, running, wait_until
from support.systemctl import words_of
from support.systemd import NAME, needs_analyze, verify
from tuner.engines import default_engine
from tuner.services.install import Installation
from tuner.services.systemctl import Service
from tuner.services.timer import NightlyJob, Schedule

JOB = "llama-retune.service"


@pytest.fixture(autouse=True)
def deployed(tuned, systemd):
    systemd.serve([tuned.server, "-m", tuned.model, "-c", 2048, "--jinja"])
    systemd.running()
    run_tune("deploy", tuned.run, "--unit", NAME, "--nightly", "--idle", "0.05s", env=systemd.env)
    return systemd.running()


def night(systemd):
    """The job's exit status, and its journal."""
    systemd.control("start", JOB)
    assert not list(systemd.drop_in.parent.glob("tune-*"))
    return systemd.unit(JOB).state["status"], systemd.journal(JOB)


def test_a_night_on_which_nothing_changed_leaves_the_service_alone(systemd):
    pid = systemd.unit().state["pid"]

    assert night(systemd) == (0, f"unchanged: {NAME} is left as it is.\n")
    assert systemd.unit().show()["MainPID"] == pid


def test_a_gain_is_deployed_and_a_rollback_of_it_holds(tuned, systemd, deployed):
    tuned.upgrade(help=HELP, truth={"ngram_gain": 1.4})
    status, journal = night(systemd)

    assert (status, "Trial" in journal) == (0, False)
    assert "improved: model." in journal
    assert "ngram-mod" in systemd.running()
    run_tune("rollback", tuned.run, env=systemd.env)
    night(systemd)
    assert systemd.running() == deployed


def test_a_service_that_crashes_on_a_removed_flag_is_repaired(tuned, systemd):
    tuned.upgrade(help=tuned._settings["help"].replace("--jinja, --no-jinja", "--other"))
    systemd.control("restart", NAME)
    wait_until(lambda: systemd.unit().show()["SubState"] == "auto-restart")
    status, journal = night(systemd)

    assert (status, "repaired" in journal, "--jinja" in journal) == (0, True, True)
    assert "--jinja" not in systemd.running()


def test_a_regression_is_served_and_fails_the_unit(tuned, systemd):
    tuned.upgrade(speed_up=150)
    status, journal = night(systemd)

    assert (status, systemd.unit(JOB).show()["ActiveState"]) == (3, "failed")
    assert "regressed" in journal
    assert systemd.running()


def test_a_service_that_its_owner_stopped_stays_stopped(tuned, systemd):
    systemd.control("stop", NAME)
    tuned.upgrade()

    assert night(systemd)[0] == 0
    assert (final_in(tuned.run)["round"], systemd.unit().show()["ActiveState"]) == (2, "inactive")


def test_a_unit_that_requires_the_service_comes_back_with_it(tuned, systemd):
    text = f"[Unit]\nRequires={NAME}\n[Service]\nExecStart=/bin/sleep 100\n"
    (systemd.units / "ui.service").write_text(text)
    systemd.control("start", "ui.service")
    tuned.upgrade()
    night(systemd)

    assert systemd.unit("ui.service").state["starts"] == 2


def test_rolling_all_the_way_back_removes_the_job(tuned, systemd):
    for _ in range(2):
        run_tune("rollback", tuned.run, env=systemd.env)

    assert list(systemd.files()) == [systemd.units / NAME]
    assert "-ngl" not in systemd.running()


def test_the_job_follows_the_service_to_another_run(tuned, systemd, tmp_path):
    other = shutil.copytree(tuned.run, tmp_path / "other run")
    timer = systemd.units / "llama-retune.timer"
    timer.write_text(schedule := timer.read_text().replace("03:00", "Sun 04:30"))

    done = run_tune("deploy", other, "--unit", NAME, env=systemd.env)
    again = run_tune("deploy", other, "--unit", NAME, env=systemd.env)
    tuned.upgrade()

    assert ["now retunes this run" in each.stdout for each in (done, again)] == [True, False]
    assert "--idle 0.05s" in (systemd.units / JOB).read_text()
    assert (night(systemd)[0], timer.read_text()) == (0, schedule)
    assert [final_in(run)["round"] for run in (tuned.run, other)] == [1, 2]


def edit_unit(systemd, old, new):
    (unit := systemd.units / NAME).write_text(unit.read_text().replace(old, new))
    systemd.control("daemon-reload")


@pytest.mark.parametrize("restarts", [True, False])
def test_a_new_key_is_given_to_final_without_a_retune(tuned, systemd, deployed, restarts):
    edit_unit(systemd, "--jinja", "--jinja --api-key sesame")
    if restarts:
        systemd.control("restart", NAME)
        assert "-ngl" not in systemd.running()

    assert night(systemd)[0] == 0
    assert systemd.running() == [*deployed[:-2], "--api-key", "sesame", *deployed[-2:]]
    assert final_in(tuned.run)["round"] == 1
    run_tune("rollback", tuned.run, env=systemd.env)
    assert (systemd.ask("none").status_code, "-ngl" in systemd.running()) == (401, False)


@pytest.mark.parametrize(
    ("old", "new"),
    [("-c 2048", "-c 1024"), ("--jinja", ""), ("Restart", "Environment=GGML_X=1\nRestart")],
)
def test_an_edit_that_final_would_undo_fails_the_job(tuned, systemd, old, new):
    edit_unit(systemd, old, new)
    tuned.upgrade()
    pid, (status, journal) = systemd.unit().state["pid"], night(systemd)

    assert (status, "have been edited" in journal, systemd.unit().state["pid"]) == (1, True, pid)
    tuned.retune("--allow-busy")
    assert "overrides that" in run_tune("deploy", tuned.run, "--unit", NAME, env=systemd.env).stderr
    assert night(systemd)[0] == 0


def test_a_busy_service_is_not_interrupted(tuned, systemd):
    pid = systemd.unit().state["pid"]
    (tuned.folder / "busy").touch()
    tuned.upgrade()
    status, journal = night(systemd)

    assert (status, journal.split()[0], systemd.unit().show()["MainPID"]) == (0, "skipped:", pid)


def test_when_no_command_works_it_is_said_loudly(tuned, systemd):
    tuned.upgrade(faults={"crashes_at_load": ""})
    status, journal = night(systemd)

    assert status == 1
    assert f"{NAME} is DOWN" in journal


@pytest.mark.parametrize("fault", ["run", "daemon-reload", f"restart {NAME}", f"cat {NAME}"])
def test_the_service_is_up_after_systemd_refuses_a_step(tuned, systemd, deployed, fault):
    tuned.upgrade()
    systemd.fail({fault: 3 if fault.startswith("cat") else 0})

    assert night(systemd)[0] == 1
    assert systemd.running() == deployed


def test_the_service_is_up_after_tuning_fails_and_the_first_start_does_too(
    tuned, systemd, deployed
):
    tuned.upgrade(faults={"fails_requests": "-lv"})
    systemd.fail({f"restart {NAME}": 0})

    assert night(systemd)[0] == 1
    assert systemd.running() == deployed


def kill_the_step(systemd):
    systemd.unit(JOB).kill(signal.SIGKILL)


def stop_the_job(systemd):
    systemd.control("stop", JOB)


def start_the_service(systemd):
    systemd.control("start", NAME)


def test_a_step_that_python_ends_with_sigint_is_no_failure(systemd):
    job, step = systemd.units / JOB, 'ExecStart=/bin/sh -c "kill -INT 0"'
    job.write_text(re.sub(r"(?m)^ExecStart=.* pause .*", step, job.read_text()))
    systemd.control("daemon-reload")

    night(systemd)
    assert systemd.unit(JOB).show()["Result"] == "success"


def reboot(systemd):
    (systemd.home / "shutting-down").touch()
    systemd.control("stop", JOB)
    assert systemd.unit().show()["ActiveState"] == "inactive"
    (systemd.home / "shutting-down").unlink()
    assert systemd.unit("llama-retune-recover.service").state["enabled"]
    systemd.control("start", "llama-retune-recover.service")


@pytest.mark.parametrize(
    ("event", "status", "said"),
    [
        (kill_the_step, 1, "tuning did not finish"),
        (stop_the_job, 0, "retune step was stopped"),
        (start_the_service, 0, "gave way"),
        (reboot, 0, "retune step was stopped"),
    ],
)
def test_the_service_is_up_whatever_happens_while_tuning(
    tuned, systemd, deployed, event, status, said
):
    tuned.upgrade(faults={"hangs_at_load": "-lv"})
    boots = len(tuned.launches)
    with running([*systemd.argv, "start", JOB], systemd.env) as manager:
        wait_until(lambda: len(tuned.launches) > boots)
        assert systemd.unit().show()["ActiveState"] == "inactive"
        event(systemd)
        assert manager.wait(30) == status

    assert (said in systemd.journal(JOB), "DOWN" in systemd.journal(JOB)) == (True, False)
    assert systemd.running() == deployed
    assert not list(systemd.drop_in.parent.glob("tune-*"))


def test_a_result_whose_deploy_was_killed_is_deployed_the_next_night(tuned, systemd):
    tuned.upgrade(help=HELP, truth={"ngram_gain": 1.4})
    tuned.retune("--allow-busy")

    assert night(systemd)[0] == 0
    assert "ngram-mod" in systemd.running()


@needs_analyze
def test_a_system_job_tunes_as_the_services_user(tmp_path):
    job = NightlyJob(Installation(default_engine(), Service("llama@daemon.service"), tmp_path, []))
    settings = {"User": ["%i"], "SupplementaryGroups": ["video"], "Restart": ["always"]}
    files = job.files(tmp_path / "it's 100% $odd", Schedule("Sun 04:30", 60, 600), settings, 100)
    for path, file in files.items():
        path.write_text(file.text)
    lines = files[tmp_path / "llama-daemon-retune.service"].text.splitlines()
    steps = [words_of(line.partition("=")[2]) for line in lines if line.startswith("ExecStart=")]

    assert "llama" not in verify(*files)
    assert {"User=daemon", "OOMPolicy=continue", "SupplementaryGroups=video"} <= set(lines)
    assert [(step[0], step[1], step[5]) for step in steps] == [
        (f"+{sys.executable}", "-I", "pause"),
        (f"-{sys.executable}", "-I", "retune"),
        (f"+{sys.executable}", "-I", "finish"),
    ]
