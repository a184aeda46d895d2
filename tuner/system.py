"""Everything that differs between operating systems. Only the Linux paths are tested."""

import contextlib
import math
import os
import platform
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from tuner.accounts import Account, as_user
from tuner.units import MIB

LOOPBACK = "127.0.0.1"
WINDOWS = sys.platform == "win32"
EXECUTABLE_SUFFIX = ".exe" if WINDOWS else ""
CONDA_BIN = Path("Library/bin" if WINDOWS else "bin")
CONFIG_HOME_VARIABLE = "APPDATA" if WINDOWS else "XDG_CONFIG_HOME"
DRM_FOLDER = Path("/sys/class/drm")
PROCESS_FOLDER = Path("/proc")
EXEC_ARGUMENTS = 'exec "$0" "$@"'
"""A script that starts a program whose path its launcher would misread."""
_CGROUPS = Path("/sys/fs/cgroup")
_DEVICES = Path("/sys/devices")
_FAST_CAPACITY = 0.75
"""The share of the fastest core's capacity that divides the two kinds of core.

Performance cores differ by up to a fifth, and efficiency cores have two thirds of it or less.
"""

# The guard's second read returns when the pipe closes, which it does however tune dies.
# It is a grandchild, because a Ray worker that is told to exit first kills its own children.
# Its arguments are run several times, since a daemon may act on a request after its client is dead.
_POSIX_GUARD = """(
    read group || exit; read _; kill -s KILL -- "-$group"
    test $# -gt 0 && for wait in 1 2 4 0; do "$@"; sleep $wait; done
); :"""
_WINDOWS_GUARD = (
    "import subprocess, sys; pid = sys.stdin.read().strip();"
    "subprocess.run(['taskkill', '/T', '/F', '/PID', pid], capture_output=True)"
)
# The child reports to the guard itself, so there is no moment in which it runs unguarded.
# An aborting server would otherwise dump a core the size of the model.
_POSIX_LAUNCHER = 'echo $$ >&0; ulimit -c 0; exec "$@" </dev/null'


def spawn_guarded(
    argv: Sequence[str],
    env: Mapping[str, str],
    output: IO[bytes],
    account: Account | None = None,
    undo: Sequence[str] = (),
) -> tuple[subprocess.Popen[bytes], subprocess.Popen[bytes]]:
    """Start a child in its own process group, and a guard that kills the group if tune dies.

    The guard then runs `undo`, on POSIX systems.
    """
    if sys.platform == "win32":
        own_group = subprocess.CREATE_NEW_PROCESS_GROUP
        guard = subprocess.Popen(
            [sys.executable, "-I", "-c", _WINDOWS_GUARD],
            stdin=subprocess.PIPE,
            creationflags=own_group,
        )
        child = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            creationflags=own_group,
        )
        assert guard.stdin
        os.write(guard.stdin.fileno(), str(child.pid).encode())
        return child, guard
    guard = subprocess.Popen(
        ["/bin/sh", "-c", _POSIX_GUARD, "sh", *undo],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        **as_user(account),
    )
    child = subprocess.Popen(
        ["/bin/sh", "-c", _POSIX_LAUNCHER, "sh", *argv],
        env=env,
        stdin=guard.stdin,
        stdout=output,
        stderr=output,
        start_new_session=True,
        **as_user(account),
    )
    return child, guard


def signal_group(child: subprocess.Popen[bytes], *, force: bool) -> None:
    """Send SIGTERM to the child's process group, or SIGKILL if `force` is set."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            child.terminate()
        else:
            os.killpg(child.pid, signal.SIGKILL if force else signal.SIGTERM)


def fatal_signal(exit_code: int) -> str | None:
    """Return the name of the signal behind an exit code: -N, or 128 + N from a wrapper's shell."""
    number = -exit_code if exit_code < 0 else exit_code - 128
    try:
        return signal.Signals(number).name
    except ValueError:
        return None


def physical_cores() -> int:
    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def usable_threads() -> int:
    """Return the number of logical CPUs that the affinity mask and a container's quota allow."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quota = re.match(r"(\d+) (\d+)", read_or_empty(_CGROUPS / "cpu.max"))
    return min(count, math.ceil(int(quota[1]) / int(quota[2]))) if quota else count


@dataclass(frozen=True)
class Topology:
    """The physical layout of some of a machine's logical CPUs."""

    cores: int | None = None
    performance_cores: int | None = None
    """How many of the cores are fast ones. None if the machine has only one kind."""
    sockets: int = 1
    numa_nodes: int = 1


def usable_topology() -> Topology:
    """Return the layout of the CPUs that the affinity mask allows, if the system shows it."""
    if sys.platform == "linux":
        return read_topology(_DEVICES, os.sched_getaffinity(0))
    return Topology()


def read_topology(devices: Path, cpus: set[int]) -> Topology:
    """Return the layout of `cpus`, from a folder such as /sys/devices."""

    def distinct(name: str, among: set[int]) -> int:
        files = (devices / f"system/cpu/cpu{cpu}/topology" / name for cpu in among)
        return len(set(map(read_or_empty, files)) - {""})

    fast = _performance_cpus(devices)
    nodes = [_cpu_list(path) for path in devices.glob("system/node/node*/cpulist")]
    return Topology(
        cores=distinct("thread_siblings_list", cpus) or None,
        performance_cores=distinct("thread_siblings_list", cpus & fast) if fast else None,
        sockets=max(1, distinct("physical_package_id", cpus)),
        numa_nodes=max(1, sum(not cpus.isdisjoint(node) for node in nodes)),
    )


def _performance_cpus(devices: Path) -> set[int]:
    """Return the logical CPUs of a hybrid processor's fast cores, or none if it is not hybrid."""
    if _cpu_list(devices / "cpu_atom/cpus"):  # Intel's two kinds have a folder each.
        return _cpu_list(devices / "cpu_core/cpus")
    capacities = {
        int(path.parent.name.removeprefix("cpu")): int(read_or_empty(path) or 0)
        for path in devices.glob("system/cpu/cpu[0-9]*/cpu_capacity")
    }
    least = _FAST_CAPACITY * max(capacities.values(), default=0)
    fast = {cpu for cpu, capacity in capacities.items() if capacity >= least}
    return fast if len(fast) < len(capacities) else set()


def _cpu_list(path: Path) -> set[int]:
    """Return the CPUs in a file that lists them as 0-7,16."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", read_or_empty(path))
    return {cpu for low, high in ranges for cpu in range(int(low), int(high or low) + 1)}


def cpu_quota(cgroups: Path = _CGROUPS, process: Path = PROCESS_FOLDER / "self") -> int | None:
    """Return how many CPUs a process can keep busy within its cgroups' quotas, if it has any."""
    quotas = []
    for line in read_or_empty(process / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        inner = Path(group.lstrip("/"))
        # Version 2 names no controller. Version 1 has a tree for each, and two files for one.
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for folder in (cgroups / controllers / each for each in (inner, *inner.parents)):
            text = " ".join(read_or_empty(folder / name).strip() for name in names)
            if quota := re.fullmatch(r"(\d+) (\d+)", text):
                quotas.append(max(1, int(quota[1]) // int(quota[2])))
    return min(quotas, default=None)


def available_ram_mib() -> int:
    """Return the RAM that is free without swapping, within any container's or service's limit."""
    available = psutil.virtual_memory().available
    inner = _cgroup_of("self") or Path()
    for folder in (_CGROUPS / each for each in (inner, *inner.parents)):
        limit = read_or_empty(folder / "memory.max").strip()
        # File cache counts against the limit as well, but the kernel drops it to make room.
        held = re.findall(
            r"^(?:anon|shmem) (\d+)", read_or_empty(folder / "memory.stat"), re.MULTILINE
        )
        if limit.isdigit():
            available = min(available, int(limit) - sum(map(int, held)))
    return available // MIB


def cpu_name() -> str:
    name = re.search(r"^model name\s*:\s*(.+)", read_or_empty("/proc/cpuinfo"), re.MULTILINE)
    return name[1] if name else platform.processor() or platform.machine()


def boot_id() -> str:
    """Return a value that changes when the host restarts."""
    return read_or_empty("/proc/sys/kernel/random/boot_id").strip() or str(psutil.boot_time() // 60)


def pid_namespace() -> str:
    return str((PROCESS_FOLDER / "self/ns/pid").stat().st_ino)


def start_ticks(pid: int) -> str:
    """Return when a process started, in ticks since the boot, or "" if that cannot be read.

    Unlike the time of day, this stays the same when the clock is set.
    """
    fields = read_or_empty(PROCESS_FOLDER / str(pid) / "stat").rpartition(")")[2].split()
    return fields[19] if fields else ""


def is_script(program: str) -> bool:
    with contextlib.suppress(OSError), Path(program).open("rb") as file:
        return file.read(2) == b"#!"
    return False


def service_of(pid: int) -> str | None:
    """Return the systemd service that a process belongs to."""
    unit = re.search(r"/([^/\n]+\.service)$", read_or_empty(f"/proc/{pid}/cgroup"), re.MULTILINE)
    return unit[1] if unit else None


def memory_limit_bytes(pid: int) -> int | None:
    """Return the memory limit of a process's own cgroup, if it has one."""
    group = _cgroup_of(pid)
    files = [_CGROUPS / group / name for name in ("memory.max", "memory.high")] if group else []
    limits = (read_or_empty(path).strip() for path in files)
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)


def _cgroup_of(process: int | str) -> Path | None:
    """Return a process's cgroup, relative to the root of them all."""
    group = re.search(r"^0::/(.*)", read_or_empty(f"/proc/{process}/cgroup"), re.MULTILINE)
    return Path(group[1]) if group else None


def shared_lock_folder() -> Path:
    """Return a folder that is the same for all users. TMPDIR is ignored, since it is not."""
    return Path(tempfile.gettempdir() if WINDOWS else "/tmp")


def system_config_folder() -> Path:
    return Path(os.environ.get("PROGRAMDATA", "") if WINDOWS else "/etc")


def user_config_folder() -> Path:
    return Path(os.environ.get(CONFIG_HOME_VARIABLE) or Path.home() / ".config")


def unit_folders() -> list[list[Path]]:
    """Return systemd's folders for system units and for user units, each in order of precedence."""
    roots = [
        Path(root, "systemd") for root in ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")
    ]
    user = [user_config_folder() / "systemd", *roots]
    return [[root / "system" for root in roots], [root / "user" for root in user]]


def sync_folder(folder: Path) -> None:
    """Make a new or renamed entry survive a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def shell_line(
    argv: Sequence[str], env: Mapping[str, str] | None = None, unset: Sequence[str] = ()
) -> str:
    """Return a command line for a POSIX shell, or for PowerShell on Windows."""
    env = env or {}
    if WINDOWS:
        steps = [f"$env:{name} = $null" for name in unset]
        steps += [f"$env:{name} = {_powershell_text(value)}" for name, value in env.items()]
        return "; ".join([*steps, " ".join(["&", *map(_powershell_text, argv)])])
    words = [word for name in unset for word in ("-u", name)]
    words += [f"{name}={value}" for name, value in env.items()]
    if not words:
        return shlex.join(argv)
    # env would take a program path that holds "=" for one more variable.
    through_shell = ["sh", "-c", EXEC_ARGUMENTS] if "=" in argv[0] else []
    return shlex.join(["env", *words, *through_shell, *argv])


def _powershell_text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def read_or_empty(path: str | Path) -> str:
    """Return the text of a kernel file, or "" if this system or driver does not have it."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def free_port() -> int:
    with socket.socket() as sock:
        sock.bind((LOOPBACK, 0))
        return int(sock.getsockname()[1])


def expand_home(path: str) -> Path:
    """Return the path with a leading ~ filled in. Path's own method raises for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def exists(path: Path) -> bool:
    """Return True if tune can see the path. Path's own method raises for one that it may not."""
    return os.access(path, os.F_OK)


def is_readable_file(path: str | Path) -> bool:
    return os.access(path, os.R_OK) and Path(path).is_file()
