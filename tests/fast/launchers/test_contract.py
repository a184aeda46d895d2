"""What every launcher does. The system tier runs it on real Podman, and on Docker's real client."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.command import running, wait_until
from support.containers import IMAGE
from tuner import system
from tuner.launchers import launcher_for
from tuner.launchers.base import Variables
from tuner.launchers.container import OWNER_LABEL, remove_orphans
from tuner.records import Container, Mount

KINDS = ["process", "stand-in"]
KINDS += [pytest.param(kind, marks=pytest.mark.system) for kind in ("podman", "docker")]
SERVER = ["sh", "-c", "trap 'exit 7' TERM; sleep 300 & echo up; wait"]
OWNER = """
import pickle, sys, time
from tuner.launchers.base import Variables
launcher = pickle.loads(bytes.fromhex(sys.argv[1]))
with launcher.start(sys.argv[2:], Variables({}), sys.stderr) as server:
    while len(server.pids()) < 2:
        time.sleep(0.05)
    print(*server.pids(), flush=True)
    time.sleep(300)
"""


@pytest.fixture(params=KINDS)
def launcher(request, tmp_path, monkeypatch):
    if request.param == "process":
        return launcher_for(None)
    if request.param == "stand-in":
        request.getfixturevalue("fake_runtime").add_image(IMAGE)
    else:
        for name, value in request.getfixturevalue("podman").wrapper(tmp_path).items():
            monkeypatch.setenv(name, value)
    runtime = "docker" if request.param == "docker" else "podman"
    return launcher_for(Container(runtime=runtime, image=IMAGE))


@pytest.fixture
def contained(launcher):
    return launcher if launcher.container else pytest.skip("only a container has this")


def shell(launcher, script, *arguments, env=None, timeout_s=60):
    argv = ["sh", "-c", script, "sh", *map(str, arguments)]
    return launcher.run(argv, env or Variables({}, os.environ), timeout_s)


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def listed(launcher):
    if not launcher.container:
        return []
    return subprocess.check_output([launcher.container.runtime, "ps", "--all", "--quiet"]).split()


@contextlib.contextmanager
def owner_of_a_server(launcher):
    argv = [sys.executable, "-c", OWNER, pickle.dumps(launcher).hex(), *SERVER]
    with running(argv, stdout=subprocess.PIPE) as owner:
        pids = [int(pid) for pid in owner.stdout.readline().split()]
        assert pids
        yield owner, pids


def test_a_command_gives_its_output_and_exit_code(launcher):
    assert shell(launcher, "echo out; echo error >&2; exit 3") in [
        (3, "out\nerror\n"),
        (3, "error\nout\n"),
    ]
    assert not listed(launcher)


def test_a_command_that_hangs_has_no_exit_code(launcher):
    assert shell(launcher, "sleep 300", timeout_s=1)[0] is None
    assert not listed(launcher)


def test_stated_variables_arrive_and_unset_ones_do_not(launcher):
    stated = {"OMP_NUM_THREADS": "3", "TOKEN": "a b'$c"}
    env = Variables(stated, os.environ | {"LLAMA_ARG_PORT": "1"}, ["LLAMA_ARG_PORT"])
    script = 'echo "$OMP_NUM_THREADS $TOKEN ${LLAMA_ARG_PORT-none}"'
    assert shell(launcher, script, env=env) == (0, "3 a b'$c none\n")


def test_a_value_that_may_be_secret_is_on_no_command_line(launcher, tmp_path):
    env = Variables({"TOKEN": "sesame"}, os.environ)
    with (tmp_path / "log").open("wb") as log, launcher.start(SERVER, env, log) as server:
        wait_until(server.pids)
        lines = [each.cmdline() for each in psutil.Process().children(recursive=True)]
    assert "sesame" not in str(lines)


def test_files_and_folders_are_reached_by_this_machines_paths(launcher, tmp_path):
    is_behind_podmans_api = launcher.container and launcher.container.runtime == "docker"
    (source := tmp_path / ("a: b" if is_behind_podmans_api else 'a, "b": c')).write_text("text\n")
    (link := tmp_path / "link").symlink_to(source)
    (folder := tmp_path / "out").mkdir()
    script = 'read a < "$1"; read b < "$2"; echo $a $b > "$3/copy"'
    assert shell(launcher, script, source, link, folder) == (0, "")
    assert (folder / "copy").read_text() == "text text\n"


def test_a_server_is_watched_stopped_and_gone(launcher, tmp_path):
    log_path = tmp_path / "log"
    with (
        log_path.open("wb") as log,
        launcher.start(SERVER, Variables({}, os.environ), log) as server,
    ):
        wait_until(lambda: log_path.read_text() == "up\n" and len(server.pids()) == 2)
        pids = server.pids()
        assert {psutil.Process(pid).name() for pid in pids} == {"sh", "sleep"}
        assert server.ram_mib() > 0
        assert (server.exit_code(), server.is_stopped()) == (None, False)
        server.ask_to_stop(30)
        assert server.exit_code() == 7
    assert not any(map(is_alive, pids))
    assert not listed(launcher)


def test_a_server_that_the_kernel_kills_says_so(launcher, tmp_path):
    env = Variables({}, os.environ)
    with (tmp_path / "log").open("wb") as log, launcher.start(["sleep", "300"], env, log) as server:
        os.kill(wait_until(server.pids)[0], signal.SIGKILL)
        assert system.fatal_signal(server.exit_code(30)) == "SIGKILL"


def test_a_server_does_not_outlive_a_tune_that_is_killed(launcher):
    with owner_of_a_server(launcher) as (owner, pids):
        owner.kill()
    wait_until(lambda: not any(map(is_alive, pids)) and not listed(launcher), timeout_s=10)


def test_it_says_whether_a_program_is_there(launcher):
    assert launcher.can_run(Path("/usr/bin/env"))
    assert not launcher.can_run(Path("/usr/bin/llama-fit-params"))


def test_the_next_tune_removes_an_orphan_and_nothing_else(contained):
    runtime = contained.container.runtime
    theirs = [runtime, "run", "--rm", "--name", "theirs", "--network", "host"]
    theirs += ["--label", f"{OWNER_LABEL}=", "--entrypoint", "sleep", IMAGE, "300"]
    with (
        running(theirs),
        owner_of_a_server(contained) as (_, living),
        owner_of_a_server(contained) as (owner, orphans),
    ):
        try:
            wait_until(lambda: len(listed(contained)) == 3)
            family = psutil.Process(owner.pid).children(recursive=True)
            for guard in (each for each in family if "read group" in " ".join(each.cmdline())):
                guard.kill()
            owner.kill()
            owner.wait()
            assert all(map(is_alive, orphans))

            remove_orphans(runtime)

            wait_until(lambda: not any(map(is_alive, orphans)))
            assert all(map(is_alive, living))
            assert len(listed(contained)) == 2
        finally:
            subprocess.run([runtime, "kill", "theirs"], capture_output=True, check=False)


def test_a_mounted_path_is_given_as_the_container_sees_it(contained, tmp_path):
    (model := tmp_path / "models" / "m.gguf").parent.mkdir()
    model.write_text("weights\n")
    mounted = {
        "options": [("--volume", f"{model.parent}:/models")],
        "mounts": [Mount(source=str(model.parent), target="/models")],
    }
    launcher = launcher_for(contained.container.model_copy(update=mounted))
    assert launcher.server_path(model) == Path("/models/m.gguf")
    assert launcher.host_path(Path("/models/m.gguf")) == model
    assert launcher.host_path(Path("/app/llama-server")) is None
    assert shell(launcher, 'read a < "$1"; echo $a', model) == (0, "weights\n")
