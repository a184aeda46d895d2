"""Running a server in a container that does not outlive tune.

Killing `docker run` leaves its container running. So each container is named beforehand, and is
removed by that name: by tune, or by its guard. If the guard dies too, a label tells the next tune.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

import psutil

from tuner import system
from tuner.accounts import Account
from tuner.launchers.base import ServerProcess, Variables, short_hash
from tuner.launchers.process import Child, ProcessLauncher, ProcessTree, output_of, supervised
from tuner.launchers.run_line import HOST_NETWORK, inner_command, run_line
from tuner.launchers.runtime import (
    Refused,
    answer_of,
    check_shares_this_machine,
    container_ids,
    image_of,
    inspect,
    program_of,
)
from tuner.records import Container, RunOption, Runtime
from tuner.records.secrets import is_recordable

OWNER_LABEL = "llama-launch-tuner.owner"
_TRIAL_OPTIONS: list[RunOption] = [
    ("--pull", "never"),
    HOST_NETWORK,  # The server itself then binds loopback, and no port is published.
    ("--no-healthcheck", None),
    ("--log-driver", "none"),
    ("--stop-timeout", "0"),
    ("--ulimit", "core=0"),
]
_USAGE_HINT = re.compile(r"(?m)^(Run|See) 'docker run --help'.*\n")
"""Docker's last line after any failure, which would hide the one that says why."""
_PROBE_S = 120


@dataclass(frozen=True)
class ContainerLauncher:
    """Runs programs in containers of one image."""

    container: Container
    account: Account | None = None

    @contextlib.contextmanager
    def start(self, argv: Sequence[str], env: Variables, log: IO[bytes]) -> Iterator[ServerProcess]:
        runtime, name = self.container.runtime, f"tune-{secrets.token_hex(6)}"
        _prepare(runtime)
        own = [("--name", name), ("--label", f"{OWNER_LABEL}={_owner()}")]
        # A value that may be secret goes through the client's environment, where ps cannot see it.
        private = {k: value for k, value in env.stated.items() if not is_recordable(k)}
        variables = {k: None if k in private else value for k, value in env.stated.items()}
        inner = inner_command(self.container, argv, env.unset)
        line = run_line(self.container, inner, [*own, *_TRIAL_OPTIONS], variables)
        undo = _removal(runtime, name)
        server = None
        try:
            with supervised(line, os.environ | private, log, self.account, undo) as client:
                yield (server := _Contained(client, runtime, name))
        finally:
            if server:
                server.kill()

    def run(self, argv: Sequence[str], env: Variables, timeout_s: float) -> tuple[int | None, str]:
        exit_code, output = output_of(lambda log: self.start(argv, env, log), timeout_s)
        return exit_code, _USAGE_HINT.sub("", output)

    def can_run(self, program: Path) -> bool:
        key = (self.stamp([]), self.container.model_dump_json(), program)
        if key not in _runnable:
            exit_code, output = self.run([str(program), "--help"], Variables({}), _PROBE_S)
            _runnable[key] = exit_code == 0 or "usage" in output.lower()
        return _runnable[key]

    def host_path(self, path: Path) -> Path | None:
        return self.container.outside(path)

    def server_path(self, path: Path) -> Path:
        return self.container.inside(path) or path

    def cpus(self, prefix: Sequence[str]) -> int | None:
        return self.container.cpus

    def fingerprint(self, files: Sequence[Path]) -> str:
        """Return the start of the image's digest, or a hash of it and a build that is mounted."""
        digest = self._digest()
        return short_hash([digest, ProcessLauncher().fingerprint(files)]) if files else digest

    def stamp(self, files: Sequence[Path]) -> str:
        return short_hash([self._digest(), ProcessLauncher().stamp(files)])

    def _digest(self) -> str:
        return image_of(self.container.runtime, self.container.image).id[:16]


_runnable: dict[tuple[str, str, Path], bool] = {}
"""Whether a program starts, by the image's stamp, the container's options and the program."""


class _Contained(ProcessTree):
    """The processes in a container, which are not children of the client that started it."""

    def __init__(self, client: Child, runtime: Runtime, name: str) -> None:
        super().__init__()
        self._client, self._runtime, self._name = client, runtime, name

    def exit_code(self, wait_s: float = 0) -> int | None:
        return self._client.exit_code(wait_s)

    def ask_to_stop(self, grace_s: float) -> None:
        self._client.ask_to_stop(grace_s)  # The client passes the signal on.

    def pids(self) -> list[int]:
        if not self._tree and self.exit_code() is None:
            with contextlib.suppress(Refused, psutil.Error):  # It may not have been created yet.
                if pid := inspect(self._runtime, "container", self._name)[0]["State"]["Pid"]:
                    self._tree = {psutil.Process(pid)}
        return super().pids()


def remove_orphans(runtime: Runtime) -> None:
    """Remove the containers of any tune that has died together with its guard."""
    with contextlib.suppress(Refused):  # One may have ended since it was listed.
        ids = container_ids(runtime, "--all", "--filter", f"label={OWNER_LABEL}")
        for found in inspect(runtime, "container", *ids) if ids else []:
            if _has_died(found["Config"]["Labels"][OWNER_LABEL]):
                answer_of(_removal(runtime, found["Id"]))


@cache
def _prepare(runtime: Runtime) -> None:
    check_shares_this_machine(runtime)
    remove_orphans(runtime)


def _removal(runtime: Runtime, name: str) -> list[str]:
    return [program_of(runtime), "rm", "--force", "--volumes", name]


def _owner() -> str:
    """Return a name for this process that no other has had, on this boot or any other."""
    pid = os.getpid()
    return f"{system.boot_id()}/{system.pid_namespace()}/{pid}/{system.start_ticks(pid)}"


def _has_died(owner: str) -> bool:
    """Return True if the process is known to be gone. One in another namespace cannot be seen."""
    if not (parts := re.fullmatch(r"(.+)/(\d+)/(\d+)/(\d+)", owner)):
        return False
    boot, namespace, pid, started = parts.groups()
    is_running = psutil.pid_exists(int(pid)) and system.start_ticks(int(pid)) in (started, "")
    return boot != system.boot_id() or (namespace == system.pid_namespace() and not is_running)
