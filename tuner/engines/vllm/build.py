"""Finding vLLM, and asking it and its Python for its flags, its version and its devices."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner import system
from tuner.engines.base import Build
from tuner.engines.vllm.environment import child_environment
from tuner.engines.vllm.flags import CONTEXT
from tuner.engines.vllm.options import parse_help
from tuner.errors import BadInput
from tuner.gpu.matching import ServerView
from tuner.launchers.base import Launcher
from tuner.records import Device, Manifest, Server

NAME = "vLLM"
PROGRAMS_IN_IMAGES: Sequence[str] = ("vllm",)
_QUERY_S = 600  # Even its help imports torch, which takes minutes from a cold disk.
_PACKAGES = ("vllm", "torch", "triton", "flashinfer", "transformers")
"""The starts of the names of the packages whose upgrade changes a server's speed or output."""
_WHERE = "Give --server the vllm in its environment's bin folder, or its image."
_MARK = "tune: "
_ASK_VERSION = f"""
import json, importlib.metadata
print({_MARK!r} + json.dumps(importlib.metadata.version("vllm")))
"""
_ASK_DEVICES = f"""
import json, torch
is_xpu = torch.xpu.is_available()
api, rows = torch.xpu if is_xpu else torch.cuda, []
for index in range(api.device_count()):
    card = api.get_device_properties(index)
    try:
        free = api.mem_get_info(index)[0]
    except RuntimeError:  # Some drivers do not say, and a full card has no room to ask in.
        free = card.total_memory
    bus = [getattr(card, f"pci_{{part}}_id", None) for part in ("domain", "bus", "device")]
    rows.append(dict(
        name=("XPU" if is_xpu else "ROCm" if torch.version.hip else "CUDA") + str(index),
        description=card.name, total_mib=card.total_memory >> 20, free_mib=free >> 20,
        pci=None if None in bus else "%04x:%02x:%02x.0" % tuple(bus),
    ))
print({_MARK!r} + json.dumps(rows))
"""
_answers: dict[str, str] = {}
"""What each build has said of itself, by its fingerprint and the question."""


def locate_server(given: str | None) -> Path:
    if not (found := shutil.which(system.expand_home(given or "vllm"))):
        raise BadInput(f"There is no program {given or 'vllm'} here or on PATH.", _WHERE)
    return Path(found).absolute()


def find_server(given: str | None) -> list[str]:
    program = locate_server(given)
    if not any(each.parent.name.startswith("vllm") for each in _records_beside(program)):
        raise BadInput(
            f"{program} is not in the environment that holds vLLM, so an upgrade would go unseen.",
            _WHERE,
        )
    return command_of(str(program))


def command_of(program: str) -> list[str]:
    return [program, "serve"]


def build_files(command: Sequence[str], launcher: Launcher) -> list[Path]:
    """Return the installer's records of vLLM and its kernels, which hash each of their files."""
    program = launcher.host_path(Path(command[0]))
    return _records_beside(program) if program else []


def _records_beside(program: Path) -> list[Path]:
    records = program.resolve().parent.parent.glob("lib/python*/*-packages/*.dist-info/RECORD")
    return sorted(each for each in records if each.parent.name.startswith(_PACKAGES))


def code_loaded_elsewhere(manifest: Manifest) -> list[Path]:
    return []


def inspect_build(command: Sequence[str], env: Mapping[str, str], launcher: Launcher) -> Build:
    """Ask vLLM for its flags and its version, once for each build."""
    files = build_files(command, launcher)
    fingerprint = launcher.fingerprint(files)

    def asked(argv: list[str]) -> str:
        if (key := repr((fingerprint, argv))) not in _answers:
            _answers[key] = _output(argv, env, launcher)
        return _answers[key]

    if CONTEXT not in (options := parse_help(asked([*command, "--help=all"]))):
        raise BadInput(f"{command[0]} is not vLLM, to judge by its help.", _WHERE)
    server = Server(
        command=list(command),
        version=_marked(asked([_python(command, launcher), "-c", _ASK_VERSION])),
        fingerprint=fingerprint,
        stamp=launcher.stamp(files),
        engine=NAME,
        container=launcher.container,
    )
    return Build(server, options, launcher)


def is_for_cpu(build: Build) -> bool:
    """Return True for a build that serves on the CPU. vLLM itself tells that by its version."""
    return "cpu" in build.server.version


def server_view(build: Build) -> ServerView:
    return _TorchView(build, {})


@dataclass(frozen=True)
class _TorchView:
    """The machine's GPUs as a build's torch sees them. vLLM has no command that lists them."""

    build: Build
    seen: dict[str, list[dict[str, Any]]]
    """The answer in each environment, since each takes an import of torch."""

    def devices(self, env: Mapping[str, str], rpc: Sequence[str] = ()) -> list[Device]:
        if rpc:
            raise BadInput("vLLM cannot use llama.cpp's RPC servers.", "Leave out --rpc.")
        return [Device.model_validate(row) for row in self._rows(env)]

    def addresses(self, env: Mapping[str, str], names: Sequence[str]) -> dict[str, str | None]:
        return {row["name"]: row["pci"] for row in self._rows(env)}

    def _rows(self, env: Mapping[str, str]) -> list[dict[str, Any]]:
        if is_for_cpu(self.build):
            return []
        if (key := repr(sorted(env.items()))) not in self.seen:
            launcher = self.build.launcher
            argv = [_python(self.build.server.command, launcher), "-c", _ASK_DEVICES]
            self.seen[key] = _marked(_output(argv, env, launcher))
        return self.seen[key]


def _python(command: Sequence[str], launcher: Launcher) -> str:
    """Return the Python of vLLM's environment, or for one that has none, the system's."""
    program = Path(command[0]) if launcher.container else Path(command[0]).resolve()
    beside = program.with_name("python3")
    return str(beside) if program.is_absolute() and launcher.can_run(beside) else "python3"


def _output(argv: Sequence[str], env: Mapping[str, str], launcher: Launcher) -> str:
    exit_code, output = launcher.run(argv, child_environment(env), _QUERY_S)
    if exit_code == 0:
        return output
    ending = "hung" if exit_code is None else system.fatal_signal(exit_code) or "failed"
    said = output.strip().rpartition("\n")[2][:200].rstrip(".") or "it printed nothing"
    place = f" in {launcher.container.title}" if launcher.container else ""
    raise BadInput(
        f"{system.shell_line(argv[:2])} did not work{place} ({ending}): {said}.",
        "Check that this vLLM runs on this machine and sees its GPUs, or give --server another.",
    )


def _marked(output: str) -> Any:
    """Return a script's answer, among whatever its imports have printed."""
    return json.loads(output.rpartition(_MARK)[2].partition("\n")[0])
