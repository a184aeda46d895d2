"""The servers that are running on this machine, read from their live processes."""

import contextlib
import os
import re
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import psutil

from tuner import system
from tuner.errors import BadInput
from tuner.launches.command import Command
from tuner.launches.containers.running import RunningContainer, is_in_container, running_containers
from tuner.launches.programs import serves_by_subcommand, without_module
from tuner.launches.reader import command_in
from tuner.records.secrets import is_tuning_variable
from tuner.units import MIB

_SERVER = re.compile(r"llama-(server|swap)[\w.-]*")
_NUMA_POLICY = re.compile(r"\S+ (bind|interleave|prefer)(?:=\w+)?:([\d,-]+)")
_NUMACTL_OPTIONS = {"bind": "--membind", "interleave": "--interleave", "prefer": "--preferred"}


@dataclass(frozen=True)
class RunningServer:
    """A process of llama-server, llama-swap or vLLM."""

    process: psutil.Process
    command: Command
    """The program and its arguments, which any user may read."""

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def parent_pid(self) -> int | None:
        """None if the server has exited since it was listed."""
        with contextlib.suppress(psutil.Error):
            return self.process.ppid()
        return None

    @cached_property
    def container(self) -> RunningContainer | None:
        listed = running_containers() if is_in_container(self.pid) else []
        return next((each for each in listed if each.holds(self.process)), None)

    @property
    def unit(self) -> str | None:
        """The systemd service that exists to run the server.

        A server that was started by hand or by cron is also in some service, but not its own.
        """
        if self.container:
            return self.container.unit
        with contextlib.suppress(psutil.Error):
            if self.process.terminal() or "INVOCATION_ID" not in self.process.environ():
                return None
        return system.service_of(self.pid)

    @property
    def title(self) -> str:
        """The program's name, process id and unit. The arguments may hold a key."""
        about = [
            f"pid {self.pid}",
            f"in {self.container.name}" if self.container else "",
            self.unit,
        ]
        return f"{Path(self.command.program or '').name} ({', '.join(filter(None, about))})"

    @property
    def is_alive(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
        return False

    def pids(self) -> list[int]:
        """Return the ids of the process and of the servers that it has started."""
        with contextlib.suppress(psutil.Error):
            return [self.pid, *(child.pid for child in self.process.children(recursive=True))]
        return []

    def launch(self) -> Command:
        """Return the whole command, with the process's environment, folder and limits."""
        if is_in_container(self.pid):
            return self._launch_in_container()
        try:
            env, folder = self.process.environ(), Path(self.process.cwd())
            program = self._program(env, folder)
            prefix = [*_affinity_prefix(self.process), *_numa_prefix(self.pid)]
        except psutil.AccessDenied as error:
            raise BadInput(
                f"{self.title} belongs to {self.process.username()}, "
                "so you may not read its environment.",
                f"Run tune as that user, or give --baseline {self.unit or 'its command'}.",
            ) from error
        except psutil.Error as error:
            raise BadInput(f"{self.title} has just exited.", "Start it again.") from error
        limit = system.memory_limit_bytes(self.pid) if self.unit else None
        return replace(
            self.command,
            program=program,
            env=env,
            folder=folder,
            prefix=prefix,
            ram_limit_mib=limit // MIB if limit else None,
        )

    def _launch_in_container(self) -> Command:
        """Return the process's own command, whichever script of the image has started it."""
        if not self.container:
            raise BadInput(
                f"{self.title} runs in a container that neither docker nor podman lists for you.",
                "Run tune as the container's owner, or give --baseline its run line.",
            )
        words = self.process.cmdline()
        if self.command.program in words:  # Python may come before it.
            words = words[words.index(self.command.program) :]
        line = self.container.run_line(words)
        with contextlib.suppress(psutil.AccessDenied):  # A script may have set more, or moved.
            added = self.process.environ().items() - self.container.env.items()
            options = [("--env", f"{name}={text}") for name, text in sorted(added) if _is_own(name)]
            if (folder := self.process.cwd()) != self.container.workdir:
                options.append(("--workdir", folder))
            line = replace(line, options=[*line.options, *options])
        return command_in(line, {}, Path())

    def _program(self, env: dict[str, str], folder: Path) -> str:
        """Return the path that the server was started by, which keeps a link to the build."""
        written = self.command.program or ""
        found = (
            str(folder / written) if "/" in written else shutil.which(written, path=env.get("PATH"))
        )
        return os.path.normpath(found) if found and Path(found).exists() else self.process.exe()


def server_processes() -> list[RunningServer]:
    """Return every server, including those that a router or llama-swap has started."""
    found = ((process, _command_of(process)) for process in psutil.process_iter())
    return [RunningServer(process, command) for process, command in found if command]


def running_servers() -> list[RunningServer]:
    """Return the servers that a user started, without those that another server manages."""
    servers = server_processes()
    managed = {pid for server in servers for pid in server.pids()[1:]}
    return [server for server in servers if server.pid not in managed]


def _command_of(process: psutil.Process) -> Command | None:
    """Return the program and arguments of a process, if it is a server."""
    try:
        words = without_module(process.cmdline())
    except psutil.Error:
        return None
    # The server's name comes later where the first word is Python or the dynamic loader.
    is_started_by = words and re.match(r"python|ld[-.]", Path(words[0]).name)
    for index, word in enumerate(words[: 3 if is_started_by else 1]):
        if serves_by_subcommand(words[index:]):
            return Command(word, words[index + 2 :])
        if _SERVER.fullmatch(Path(word).name):
            return Command(word, words[index + 1 :])
    return None


def _is_own(variable: str) -> bool:
    """Return True if the variable is one that a server reads, and not a shell's leftover."""
    return is_tuning_variable(variable) or variable.startswith(("LLAMA_", "VLLM_", "HF_"))


def _affinity_prefix(process: psutil.Process) -> list[str]:
    """Return the taskset command that gives a trial the server's CPUs, unless tune has those."""
    if not hasattr(process, "cpu_affinity") or (
        (cpus := process.cpu_affinity()) == psutil.Process().cpu_affinity()
    ):
        return []
    return [_installed("taskset"), "-c", ",".join(map(str, cpus))]


def _numa_prefix(pid: int) -> list[str]:
    """Return the numactl command that gives a trial the server's memory policy, if it has one."""
    policy = _NUMA_POLICY.match(
        system.read_or_empty(system.PROCESS_FOLDER / str(pid) / "numa_maps")
    )
    return [_installed("numactl"), f"{_NUMACTL_OPTIONS[policy[1]]}={policy[2]}"] if policy else []


def _installed(program: str) -> str:
    if not (path := shutil.which(program)):
        raise BadInput(
            f"The running server is bound to some CPUs or memory, and {program} is not installed.",
            "Install it, so that the trials can be bound in the same way.",
        )
    return path
