"""The systemctl layer on units of `sleep` and `false`, under real systemd and under the stand-in.

What only systemd itself can do, such as restarting or timing out, is tested in the guest alone.
"""

import contextlib
import os
import shlex
import subprocess

import pytest

from support.command import wait_until
from support.guest.machine import fresh_guest
from support.systemd import Systemd
from tuner.errors import BadInput
from tuner.services import systemctl
from tuner.services.pause import GAVE_WAY, Pause, check_can_pause
from tuner.services.state import Condition
from tuner.services.systemctl import Service
from tuner.services.units import environment_file

SLEEP = "ExecStart=/bin/sleep 1000"
FAILS_ON_STOP = r'ExecStart=/bin/sh -c "trap \"exit 1\" TERM; touch FOLDER/up; sleep 1000 & wait"'
UNIT_KEYS = ("Require", "Requisite", "BindsTo", "PartOf", "Wants", "Before", "StartLimit", "Uph")
real_only = pytest.mark.parametrize(
    "manager", [pytest.param("systemd", marks=pytest.mark.system)], indirect=True
)


class Manager:
    """A way to run shell scripts beside a service manager, and to write its units."""

    def __init__(self, run, units, folder):
        self.run, self.units, self.folder, self.written = run, units, folder, []

    def sh(self, script):
        exit_code, output = self.run(script)
        assert exit_code == 0, output
        return output.strip()

    def write(self, path, text):
        self.sh(f"printf %s {shlex.quote(text)} >{shlex.quote(str(path))}")

    def add(self, name, *settings, start=True):
        about = [line for line in settings if line.startswith(UNIT_KEYS)]
        lines = ["[Unit]", *about, "[Service]", *(s for s in settings if s not in about), ""]
        service = Service(f"{name}.service")
        self.write(f"{self.units}/{service.name}", "\n".join(lines).replace("FOLDER", self.folder))
        self.written.append(service.name)
        service.reload_files()
        if start:
            service.do("start", "--no-block")
        return service

    def wait_for(self, file):
        wait_until(lambda: self.run(f"test -e {self.folder}/{file}")[0] == 0)

    def read(self, file):
        return self.run(f"cat {self.folder}/{file}")[1]


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    with fresh_guest(tmp_path_factory.mktemp("guest")) as guest:
        yield guest


@pytest.fixture(params=["stand-in", pytest.param("systemd", marks=pytest.mark.system)])
def manager(request, tmp_path, monkeypatch):
    if request.param == "systemd":
        managing = real_manager(request.getfixturevalue("guest"))
    else:
        managing = stand_in_manager(tmp_path)
    with managing as manager:
        monkeypatch.setattr(systemctl, "capture", lambda argv, *_: manager.run(shlex.join(argv)))
        yield manager


@contextlib.contextmanager
def real_manager(guest):
    yield (manager := Manager(guest.run, "/etc/systemd/system", guest.sh("mktemp -d")))
    names = " ".join(manager.written)
    stop = f"systemctl stop {names}"  # Twice, since one unit can start another as it goes.
    manager.run(f"cd {manager.units}; systemctl stop pause; {stop}; {stop}; rm {names}")
    manager.sh("systemctl daemon-reload; systemctl reset-failed")


@contextlib.contextmanager
def stand_in_manager(folder):
    stand_in = Systemd(folder, scope="system")

    def run(script):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(script, shell=True, env=os.environ | stand_in.env, **streams)
        return done.returncode, done.stdout

    yield Manager(run, stand_in.units, str(folder))
    stand_in.shut_down()


def becomes(service, *states):
    wait_until(lambda: service.state().active in states)
    return service.state()


def up(service):
    becomes(service, "active")
    return service


def test_a_service_is_started_and_stopped(manager):
    service = manager.add("a", SLEEP, start=False)
    assert (service.state().exists, Service("none.service").state().exists) == (True, False)
    assert service.state().condition is Condition.STOPPED

    service.start()
    first = service.state()
    service.start("restart")
    assert (first.condition, first.pid in (0, service.state().pid)) == (Condition.RUNNING, False)
    service.do("stop")
    assert (service.state().condition, service.state().pid) == (Condition.STOPPED, 0)


def test_a_units_files_are_listed_in_the_order_that_they_apply(manager):
    service = manager.add("listed", SLEEP, start=False)
    manager.sh(f"mkdir {(folder := f'{manager.units}/listed.service.d')}")
    for name in "ba":
        manager.write(f"{folder}/{name}.conf", f"[Service]\nEnvironment=X={name}\n")
    service.reload_files()

    paths = [path.rpartition("/")[2] for path, text in service.files() if text]
    assert paths == ["listed.service", "a.conf", "b.conf"]
    assert str(manager.units) in map(str, service.unit_folders())
    assert not service.is_shutting_down()


def test_a_secret_comes_back_whole_from_an_environment_file(manager):
    secret = """a "b" 'c' \\n $d `e` #f %g é """
    manager.write(f"{manager.folder}/env", environment_file({"KEY": secret}))
    echo = r'ExecStart=/bin/sh -c "printf %%s \"$$1\" >FOLDER/key" sh ${KEY}'
    manager.add("a", "Type=oneshot", "EnvironmentFile=FOLDER/env", echo, start=False).start()

    assert manager.read("key") == secret


@pytest.mark.parametrize("policy", [[], ["Restart=always", "RestartSec=1h"]])
def test_a_process_that_exits_by_itself_has_crashed(manager, policy):
    service = manager.add("a", "ExecStart=/bin/false", *policy)

    assert becomes(service, "activating" if policy else "failed").is_crashing


@pytest.mark.parametrize("policy", [[], ["Restart=always"]])
def test_a_bad_exit_on_being_stopped_is_no_crash(manager, policy):
    service = manager.add("a", FAILS_ON_STOP, *policy)
    manager.wait_for("up")
    service.do("stop")

    assert (service.state().active, service.state().condition) == ("failed", Condition.STOPPED)


def test_a_stop_ends_a_wait_to_restart(manager):
    service = manager.add("a", "ExecStart=/bin/false", "Restart=always", "RestartSec=1h")
    wait_until(lambda: service.state().is_crashing)
    service.do("stop")

    assert service.state().condition is Condition.STOPPED


@pytest.mark.parametrize(
    ("signal", "condition"), [("SIGKILL", Condition.KILLED), ("SIGSEGV", Condition.CRASHED)]
)
def test_only_a_fault_signal_is_surely_a_crash(manager, signal, condition):
    service = up(manager.add("a", SLEEP))
    service.do("kill", f"--signal={signal}")

    assert becomes(service, "failed").condition is condition


LIMITED = ("StartLimitIntervalSec=1h", "StartLimitBurst=2", "Restart=always")


@real_only
@pytest.mark.parametrize(
    "settings",
    [
        ["ExecStart=/bin/false", *LIMITED],
        ["ExecStart=/bin/true", *LIMITED],
        ["ExecStart=/bin/false", "Restart=always", "RestartPreventExitStatus=1"],
        [SLEEP, "ExecStartPost=/bin/sleep 100", "TimeoutStartSec=1", *LIMITED],
        [SLEEP, "ExecStartPre=/bin/false"],
        ["ExecStart=/missing", "Type=exec"],
        ["ExecStart=/usr/bin/tail /dev/zero", "MemoryMax=20M"],
        ['ExecStart=/bin/sh -c "kill -9 $$$$"', *LIMITED],
    ],
    ids=" ".join,
)
def test_a_service_that_systemd_has_given_up_on_has_crashed(manager, settings):
    service = manager.add("a", *settings)

    assert becomes(service, "failed").is_crashing


@real_only
def test_a_stop_is_no_crash_after_a_restart_or_a_timeout(manager):
    restarted = manager.add("a", FAILS_ON_STOP, "Restart=always")
    manager.wait_for("up")
    manager.sh(f"rm {manager.folder}/up; systemctl kill --signal=KILL a")
    manager.wait_for("up")
    deaf = r'ExecStart=/bin/sh -c "trap \"\" TERM; touch FOLDER/deaf; sleep 1000"'
    wedged = manager.add("b", deaf, "TimeoutStopSec=1")
    manager.wait_for("deaf")
    manager.sh("systemctl stop a b")

    states = [(each.state().active, each.state().condition) for each in (restarted, wedged)]
    assert (states, restarted.state().restarts) == ([("failed", Condition.STOPPED)] * 2, 1)


def test_every_unit_that_stops_with_a_service_is_found_and_started_again(manager, notices):
    service = up(manager.add("a", SLEEP))
    needs = {"b": "Requires=a", "c": "Requisite=b", "d": "BindsTo=c", "e": "PartOf=a"}
    needs |= {"idle": "PartOf=a", "past-idle": "PartOf=idle", "loose": "Wants=a"}
    units = [manager.add(k, SLEEP, f"{v}.service", start=False) for k, v in needs.items()]
    for unit in units:
        if unit.name != "idle.service":
            unit.start()
    names = [unit.name for unit in units]
    before, dependents = service.running_among(names), service.running_dependents()
    service.do("stop")

    assert {*before} - {*service.running_among(names)} == {*dependents}
    assert dependents == ["b.service", "e.service", "c.service", "d.service"]
    service.start()
    service.start_dependents(dependents, notices)
    wait_until(lambda: service.running_among(names) == before)


def test_a_service_that_is_upheld_cannot_be_paused(manager):
    service = manager.add("a", SLEEP)
    up(manager.add("keeper", SLEEP, "Upholds=a.service"))

    with pytest.raises(BadInput, match=r"keeper\.service has Upholds"):
        check_can_pause(service)


@pytest.fixture
def pause(manager):
    """A pause for a service with a dependent, which logs each time that it starts."""
    logs = 'ExecStart=/bin/sh -c "echo service >>FOLDER/log; exec sleep 1000"'
    service = up(manager.add("a", logs))
    up(manager.add("ui", SLEEP, "Requires=a.service"))
    manager.wait_for("log")
    return Pause(service, Service("pause.service"))


TUNE = (
    r'/bin/sh -c "trap \"sleep 0.5; echo tune >>FOLDER/log; exit\" TERM; touch FOLDER/tuning; '
    r'while sleep 0.1; do :; done"'
)


def begin_for_a_process(manager, pause):
    tune = manager.add("tune", f"ExecStart={TUNE}")
    manager.wait_for("tuning")
    pause.begin_for_process(tune.state().pid, ["a.service", "ui.service"])
    assert not pause.service.running_among(["a.service", "ui.service"])
    return tune


def test_a_pause_that_is_released_interrupts_nothing(manager, pause):
    tune = begin_for_a_process(manager, pause)
    pause.release()

    up(Service("ui.service"))
    assert (tune.state().active, pause.unit.state().exists) == ("active", False)


def test_a_pause_outlives_its_process_and_starts_the_service(manager, pause):
    begin_for_a_process(manager, pause).do("kill", "--signal=SIGKILL")

    up(Service("ui.service"))
    assert pause.service.state().active == "active"


def test_a_service_that_is_started_waits_for_the_process_to_give_way(manager, pause):
    begin_for_a_process(manager, pause)
    Service("ui.service").start()

    wait_until(lambda: manager.read("log").split() == ["service", "tune", "service"])


def begin_for_a_job(manager, pause):
    steps = [f"ExecStart=-{TUNE}", 'ExecStart=/bin/sh -c "touch FOLDER/next"']
    job = manager.add("job", "Type=oneshot", *steps)
    manager.wait_for("tuning")
    manager.write(marker := f"{manager.folder}/100% $due", "token")
    pause.begin_for_job(job, marker)
    return job


def test_a_service_that_is_started_waits_for_the_jobs_step_to_give_way(manager, pause):
    job = begin_for_a_job(manager, pause)
    pause.service.start()

    wait_until(lambda: manager.read("log").split() == ["service", "tune", "service"])
    assert becomes(job, "inactive", "failed").active == "inactive"
    assert manager.read("100*") == f"{GAVE_WAY}\n"


def test_a_job_that_is_stopped_still_runs_its_next_step_and_ends_its_pause(manager, pause):
    begin_for_a_job(manager, pause).do("stop")

    manager.wait_for("next")
    wait_until(lambda: not pause.unit.state().exists)


@real_only
def test_a_service_does_not_wait_for_a_script_that_may_be_waiting_for_tune(manager):
    service = manager.add("a", SLEEP, start=False)
    becomes(manager.add("upgrade", "Type=oneshot", SLEEP, "Before=a.service"), "activating")
    service.do("start", "--no-block")
    assert (service.state().active, service.state().condition) == ("inactive", Condition.RUNNING)

    service.start("restart")
    assert service.state().active == "active"
