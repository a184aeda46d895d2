"""Finding a llama-server, and asking the binary itself for its flags, version and devices."""

import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import gguf

from tuner import system
from tuner.engines.base import Build, NotThisEngine
from tuner.engines.llamacpp.environment import child_environment
from tuner.engines.llamacpp.flags import SERVING, fit_off
from tuner.engines.llamacpp.logs import pci_addresses
from tuner.engines.llamacpp.rpc import check_servers, rpc_flags
from tuner.errors import BadInput
from tuner.gpu.matching import ServerView
from tuner.launchers.base import Launcher
from tuner.launches.flags import FLAG, Option, Options
from tuner.progress import Listener
from tuner.records import Device, Hardware, Manifest, Server
from tuner.units import MIB

QUERY_TIMEOUT_S = 120  # Even --help starts the GPU drivers, which is slow on a cold machine.
PROGRAMS_IN_IMAGES: Sequence[str] = ("/app/llama-server", "llama-server", "/llama-server")
_INSTALL_HINT = (
    "Give --server the binary or its folder, or --server conda-forge to have one installed."
)
_OPTION = re.compile(
    rf"^(?P<flags>{FLAG.pattern}(?:,\s+{FLAG.pattern})*)"
    r"(?: (?P<value>\S+(?: \S+)*))?(?P<text>.*(?:\n[ \t].*)*)",
    re.MULTILINE,
)
_DEVICE = re.compile(r"^\s+(\S+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_LIBRARIES = ("libllama*", "libggml*", "libmtmd*", "llama*.dll", "ggml*.dll")
_NO_RPC = re.compile(r"RPC not supported|failed to find RPC backend")
_BACKEND_LIBRARIES = {"ROCm": "hip", "MTL": "metal"}
"""The backends whose library is not named after their devices."""
_LONGEST_VARIABLE = 64
_logged_threads: dict[tuple[str, str], int | None] = {}
"""The default thread count that a server has logged, by its fingerprint and the hardware's."""


class QueryFailed(BadInput):
    """The server binary failed or hung on a query such as --help."""

    def __init__(self, cause: str, output: str) -> None:
        remedy = "Check that this llama-server runs on this machine, or give --server another."
        super().__init__(cause, remedy)
        self.output = output


def find_server(given: str | None) -> list[str]:
    """Return the command that starts the server.

    Symbolic links stay unresolved, because people upgrade by pointing them at a new build.
    """
    program = locate_server(given)
    if not os.access(program, os.X_OK):
        raise BadInput(f"The server {program} is not executable.", "Run chmod +x on it.")
    return command_of(str(program))


def command_of(program: str) -> list[str]:
    return [program, "serve"] if Path(program).stem == "llama" else [program]


def locate_server(given: str | None) -> Path:
    """Return the file that a path, a build's folder or a name on PATH stands for."""
    path = Path(given).expanduser() if given else None
    if path and path.is_dir():
        folders = os.pathsep.join(str(path / inner) for inner in ("", "bin", "build/bin"))
        found = shutil.which("llama-server", path=folders) or shutil.which("llama", path=folders)
        if not found:
            raise BadInput(f"There is no llama-server in {path}.", _INSTALL_HINT)
    elif path and path.exists():
        found = str(path)
    elif not (found := shutil.which(given or "llama-server")):
        cause = f"The server {given} does not exist." if given else "No llama-server is on PATH."
        raise BadInput(cause, _INSTALL_HINT)
    return Path(found).absolute()


def install_server(version: str | None, cache: Path, listener: Listener, *, cpu_only: bool) -> Path:
    """Install conda-forge's build, and return the folder that holds its server."""
    from tuner.engines.llamacpp.conda import install  # Its solver is slow to import.

    return install(version, cache, listener, cpu_only=cpu_only)


def log_flags(build: Build) -> list[str]:
    """Return the flags that make the server log its buffer sizes, but nothing for each token.

    The change that moved those lines from level 3 to 4 also added --no-log-prefix.
    Before it, level 4 logs throughout decoding and would slow the trial.
    """
    verbosity = ["-lv", "4"] if {"--no-log-prefix", "-lv"} <= build.options.keys() else []
    return [*verbosity, *no_log_file(build.options)]


def no_log_file(options: Options) -> list[str]:
    """Return the flag without which an old logger overwrites llama.log in the working folder."""
    return ["--log-disable"] if "--log-append" in options else []


def sibling_tool(build: Build, tool: str) -> list[str] | None:
    """Return the command for another of the build's programs, such as fit-params."""
    program = Path(build.server.command[0])
    if len(build.server.command) > 1:
        return [str(program), tool]
    beside = program if build.launcher.container else program.resolve()
    # The official server image has the unified program, and no llama-fit-params.
    for name, words in ((f"llama-{tool}", []), ("llama", [tool])):
        if build.launcher.can_run(path := beside.with_name(name + system.EXECUTABLE_SUFFIX)):
            return [str(path), *words]
    return None


def inspect_build(command: Sequence[str], env: Mapping[str, str], launcher: Launcher) -> Build:
    """Ask the binary for its flags and its version, and fingerprint its files."""
    try:
        options = parse_help(help_text := query(command, ["--help"], env, launcher))
    except QueryFailed as error:
        raise NotThisEngine(error.cause, error.remedy, error.output) from error
    if not {"--port", "--ctx-size", "--parallel"} <= options.keys():
        cause = f"{command[0]} is not a llama-server, to judge by its --help."
        raise NotThisEngine(cause, _INSTALL_HINT, help_text)
    return Build(describe_server(command, env, launcher), options, launcher)


def describe_server(command: Sequence[str], env: Mapping[str, str], launcher: Launcher) -> Server:
    version = re.search(
        r"^version: (.+)", query(command, ["--version"], env, launcher), re.MULTILINE
    )
    files = build_files(command, launcher)
    return Server(
        command=list(command),
        version=version[1].strip() if version else "unknown",
        stamp=launcher.stamp(files),
        fingerprint=launcher.fingerprint(files),
        container=launcher.container,
    )


def query(
    command: Sequence[str], flags: Sequence[str], env: Mapping[str, str], launcher: Launcher
) -> str:
    """Return what the binary prints for flags such as --help, or raise QueryFailed."""
    exit_code, output = launcher.run([*command, *flags], child_environment(env), QUERY_TIMEOUT_S)
    if exit_code != 0:
        last_line = output.strip().rpartition("\n")[2][:200] or "it printed nothing"
        ending = "hung" if exit_code is None else system.fatal_signal(exit_code) or "failed"
        place = f" in {launcher.container.title}" if launcher.container else ""
        line = system.shell_line([*command, *flags])
        cause = f"{line} did not work{place} ({ending}): {last_line}."
        raise QueryFailed(cause, output)
    return output


def parse_help(text: str) -> Options:
    """Return the options in a --help text by each spelling, without those marked as removed."""
    options = {}
    for match in _OPTION.finditer(text.replace("\r\n", "\n")):
        option = Option(
            tuple(re.split(r",\s+", match["flags"])), match["value"] or "", match["text"]
        )
        if "has been removed" not in " ".join(option.text.split()):
            options.update(dict.fromkeys(option.flags, option))
    return options


def list_devices(build: Build, env: Mapping[str, str], rpc: Sequence[str] = ()) -> list[Device]:
    """Return the devices with memory that --list-devices shows, including those of `rpc`."""
    if rpc and "--rpc" not in build.options:
        raise _no_rpc_error(build)
    if "--list-devices" not in build.options:
        return []
    check_servers(rpc)
    try:
        output = query(
            build.server.command, [*rpc_flags(rpc), "--list-devices"], env, build.launcher
        )
    except QueryFailed as error:
        if _NO_RPC.search(error.output):  # Newer builds list the flag even if they refuse it.
            raise _no_rpc_error(build) from error
        raise
    devices: list[Device] = []
    for name, about, total, free in _DEVICE.findall(output.rpartition("Available devices")[2]):
        device = Device(name=name, description=about, total_mib=int(total), free_mib=int(free))
        if device.rpc:  # The log names its buffers by its index on its own RPC server.
            index = sum(other.rpc == device.rpc for other in devices)
            device = device.model_copy(update={"buffer": f"RPC{index}[{device.rpc}]"})
        devices.append(device)
    for endpoint in rpc:
        if not any(device.rpc == endpoint and device.total_mib for device in devices):
            raise BadInput(
                f"{endpoint} answers, but offers this llama-server no device.",
                "Check that it is an RPC server, built from the same version of llama.cpp.",
            )
    return [device for device in devices if device.total_mib]  # BLAS is listed, with no memory.


def _no_rpc_error(build: Build) -> BadInput:
    return BadInput(
        f"{build.server.command[0]} was built without RPC.",
        "Build llama.cpp with -DGGML_RPC=ON, and give that to --server.",
    )


@dataclass(frozen=True)
class _BuildView:
    """The machine's GPUs as one build sees them."""

    build: Build

    def devices(self, env: Mapping[str, str], rpc: Sequence[str] = ()) -> list[Device]:
        return list_devices(self.build, env, rpc)

    def addresses(self, env: Mapping[str, str], names: Sequence[str]) -> dict[str, str | None]:
        """Return the PCI address of each device in `names`, or else of each default device.

        Only the log of a model load shows addresses.
        """
        flags = ["--device", ",".join(names)] if names else []
        return pci_addresses(startup_log(self.build, env, flags))


def startup_log(
    build: Build, env: Mapping[str, str], flags: Sequence[str] = (), unset: Collection[str] = ()
) -> str:
    """Return the log of a server given an empty model. It fails just after naming its devices."""
    with tempfile.TemporaryDirectory() as folder:
        empty_model = Path(folder, "empty.gguf")
        writer = gguf.GGUFWriter(empty_model, "llama")
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        argv = [*build.server.command, "-m", str(empty_model), *log_flags(build)]
        argv += SERVING.address(system.free_port())
        argv += [*fit_off(build.options), *flags]
        return build.launcher.run(argv, child_environment(env, unset), QUERY_TIMEOUT_S)[1]


def default_threads(build: Build, hardware: Hardware, env: Mapping[str, str]) -> int:
    """Return the server's thread count without -t, which ignores affinity masks and quotas.

    It is the physical cores, unless they are of two kinds. Then it depends on the architecture,
    on how the CPUs are numbered and on the cpuset, so the server is asked.
    """
    if hardware.performance_cores is None:
        return hardware.cores
    if (key := (build.server.fingerprint, hardware.fingerprint)) not in _logged_threads:
        logged = re.search(r"system.info: n_threads = (\d+)", startup_log(build, env))
        _logged_threads[key] = int(logged[1]) if logged else None
    return _logged_threads[key] or hardware.performance_cores or hardware.cores


def unread_variables(build: Build, backends: Iterable[str], names: Iterable[str]) -> set[str]:
    """Return those of the GGML_ variables that the libraries of these backends do not mention.

    Nothing can be told about a build whose backends are not libraries of their own.
    """
    stems = tuple(f"ggml-{_BACKEND_LIBRARIES.get(each, each.lower())}" for each in backends)
    files = tuple(build_files(build.server.command, build.launcher) if stems else ())
    read = _mentioned_variables(files, stems, build.server.fingerprint)
    return {name for name in names if read and name.startswith("GGML_") and name not in read}


@cache
def _mentioned_variables(files: tuple[Path, ...], stems: tuple[str, ...], _key: str) -> set[str]:
    """Return the GGML_ words in a build's libraries. They are read in pieces, being up to 1 GB."""
    words: set[bytes] = set()
    for path in files:
        if path.name.removeprefix("lib").startswith(stems):
            with path.open("rb") as library:
                tail = b""
                while piece := library.read(MIB):
                    words.update(re.findall(rb"GGML_[A-Z0-9_]+", tail + piece))
                    tail = piece[-_LONGEST_VARIABLE:]
    return {word.decode() for word in words}


def server_view(build: Build) -> ServerView:
    return _BuildView(build)


def build_files(command: Sequence[str], launcher: Launcher) -> list[Path]:
    program = launcher.host_path(Path(command[0]))
    return _files_of(program) if program else []


def _files_of(server: Path) -> list[Path]:
    """Return the server's binary and the libraries beside it, which hold most of its code."""
    program = server.resolve()
    folders = [program.parent, *program.parent.parent.glob("lib*")]
    libraries = _libraries_in([*folders, *program.parent.parent.glob("lib/*-linux-gnu")])
    return [program, *libraries] if system.is_readable_file(program) else libraries


def code_loaded_elsewhere(manifest: Manifest) -> list[Path]:
    """Return the libraries on LD_LIBRARY_PATH, and the build that a wrapper script starts."""
    if manifest.server.container:
        return []
    command, searched = manifest.server.command, manifest.launch.env.get("LD_LIBRARY_PATH", "")
    code = _libraries_in(Path(folder) for folder in searched.split(os.pathsep) if folder)
    for wrapped in _wrapped_by(Path(command[0])):
        code += _files_of(wrapped)
    return sorted(set(code) - set(_files_of(Path(command[0]))))


def _libraries_in(folders: Iterable[Path]) -> list[Path]:
    found = {lib.resolve() for each in folders for name in _LIBRARIES for lib in each.glob(name)}
    return sorted(filter(system.is_readable_file, found))


def _wrapped_by(program: Path) -> list[Path]:
    """Return the servers that a wrapper script names by absolute path."""
    if not system.is_readable_file(program) or program.stat().st_size > MIB:
        return []
    text = program.read_bytes().decode(errors="replace")
    named = re.findall(r"""/[^\s"'$]*/llama(?:-server)?(?![\w./-])""", text)
    return [Path(path) for path in named if text.startswith("#!") and system.is_readable_file(path)]
