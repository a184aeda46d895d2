"""Starting programs as child processes, so that none of them outlives tune."""

import contextlib
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

import psutil

from tuner import system
from tuner.accounts import Account
from tuner.errors import BadInput
from tuner.launchers.base import ServerProcess, short_hash
from tuner.units import MIB

_REAP_S = 30


@dataclass(frozen=True)
class ProcessLauncher:
    """Runs programs as child processes, as `account` if one is given."""

    account: Account | None = None
    container = None

    def start(
        self, argv: Sequence[str], env: Mapping[str, str], log: IO[bytes]
    ) -> contextlib.AbstractContextManager[ServerProcess]:
        return supervised(argv, env, log, self.account)

    def run(
        self, argv: Sequence[str], env: Mapping[str, str], timeout_s: float
    ) -> tuple[int | None, str]:
        return capture(argv, env, timeout_s, self.account)

    def can_run(self, program: Path) -> bool:
        return os.access(program, os.X_OK)

    def host_path(self, path: Path) -> Path | None:
        return path

    def server_path(self, path: Path) -> Path:
        return path

    def cpus(self, prefix: Sequence[str]) -> int | None:
        return _cpus_under(tuple(prefix)) if prefix else None

    def fingerprint(self, files: Sequence[Path]) -> str:
        return short_hash(_digest(path, *_size_and_ctime(path)) for path in files)

    def stamp(self, files: Sequence[Path]) -> str:
        return short_hash(repr((str(path), _size_and_ctime(path))) for path in files)


class ProcessTree:
    """A process and whatever it has started."""

    def __init__(self, root: int | None = None) -> None:
        self._tree = {psutil.Process(root)} if root else set()

    def pids(self) -> list[int]:
        return [member.pid for member in self._members()]

    def ram_mib(self) -> int:
        """Return the resident memory of the processes that have been seen so far."""
        resident = 0
        for member in self._tree:
            with contextlib.suppress(psutil.Error):
                resident += member.memory_info().rss
        return resident // MIB

    def cpu_s(self) -> float:
        """Return the CPU time of the processes that have been seen so far and still exist."""
        used = 0.0
        for member in self._tree:
            with contextlib.suppress(psutil.Error):
                used += sum(member.cpu_times()[:2])
        return used

    def is_stopped(self) -> bool:
        """Return True if a signal has stopped any of the processes that have been seen so far."""
        for member in self._tree:
            with contextlib.suppress(psutil.Error):
                if member.status() == psutil.STATUS_STOPPED:
                    return True
        return False

    def kill(self) -> None:
        """Kill every process that tune may, and wait until all have released their memory."""
        members = self._members()
        for member in members:
            with contextlib.suppress(psutil.Error):
                member.kill()
        deadline = time.monotonic() + _REAP_S
        while any(map(_holds_memory, members)) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _members(self) -> set[psutil.Process]:
        """Return every process seen in the tree, including those whose parent has since gone."""
        for member in self._tree:
            with contextlib.suppress(psutil.Error):
                self._tree = self._tree | set(member.children(recursive=True))
        return self._tree


class Child(ProcessTree):
    """A program that tune has started in a process group of its own."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        super().__init__(process.pid)
        self._process = process

    def exit_code(self, wait_s: float = 0) -> int | None:
        """Return the exit code, or None if the program is still running after `wait_s`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(wait_s)
        return self._process.returncode

    def ask_to_stop(self, grace_s: float) -> None:
        """Send one SIGTERM and wait. A second can leave llama-server hanging in its handler."""
        self._members()
        system.signal_group(self._process, force=False)
        self.exit_code(wait_s=grace_s)

    def kill(self) -> None:
        self._members()
        system.signal_group(self._process, force=True)
        super().kill()  # A wrapper script may have moved its child out of the group.
        self.exit_code(wait_s=_REAP_S)


def _holds_memory(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@contextlib.contextmanager
def supervised(
    argv: Sequence[str],
    env: Mapping[str, str],
    output: IO[bytes],
    account: Account | None = None,
    undo: Sequence[str] = (),
) -> Iterator[Child]:
    """Run a program for the length of the block, then kill and reap what is left of it.

    `undo` is a command that ends what the program has started elsewhere, even if tune is killed.
    """
    process, guard = system.spawn_guarded(argv, env, output, account, undo)
    with guard:  # Leaving closes its pipe, so the guard finishes an interrupted clean-up.
        child = Child(process)
        try:
            yield child
        finally:
            child.kill()
            if undo:
                capture(undo, os.environ, _REAP_S, account)
            system.signal_group(guard, force=True)


def capture(
    argv: Sequence[str], env: Mapping[str, str], timeout_s: float, account: Account | None = None
) -> tuple[int | None, str]:
    """Run a short command. Return its exit code, or None if it timed out, and its output."""
    return output_of(lambda output: supervised(argv, env, output, account), timeout_s)


def output_of(
    start: Callable[[IO[bytes]], contextlib.AbstractContextManager[ServerProcess]], timeout_s: float
) -> tuple[int | None, str]:
    """Return the exit code and the output of what `start` runs, with None if it timed out."""
    with tempfile.TemporaryFile() as output:
        with start(output) as child:
            exit_code = child.exit_code(wait_s=timeout_s)
        output.seek(0)
        return exit_code, output.read(MIB).decode(errors="replace")


def _size_and_ctime(path: Path) -> tuple[int, int]:
    """Return a file's size and change time, which a copy cannot set back as it can the mtime."""
    status = path.stat()
    return status.st_size, status.st_ctime_ns


@cache
def _digest(path: Path, _size: int, _changed_ns: int) -> str:
    """Return a file's SHA-256. The size and change time are only part of the cache's key."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _cpus_under(prefix: tuple[str, ...]) -> int:
    count = "import os; print(len(os.sched_getaffinity(0)))"
    exit_code, output = capture([*prefix, sys.executable, "-IS", "-c", count], os.environ, _REAP_S)
    if exit_code != 0:
        reason = output.strip().partition("\n")[0][:200].rstrip(".")
        raise BadInput(
            f"{system.shell_line(prefix)} does not work here: {reason}.",
            "Correct it for this machine and user, or take it out of the baseline.",
        )
    return int(output.split()[-1])
