"""llama-fit-params: the build's own estimates and placement, made without loading weights."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from tuner.engines.base import HOST
from tuner.engines.llamacpp.build import list_devices, parse_help
from tuner.engines.llamacpp.command import Renderer
from tuner.engines.llamacpp.environment import trial_environment
from tuner.engines.llamacpp.flags import parse_flags
from tuner.engines.llamacpp.knobs import ALL_LAYERS, KNOBS, VARIABLES
from tuner.engines.llamacpp.rules import format_shares, layer_counts
from tuner.launches.flags import Options
from tuner.launches.variables import launch_variables
from tuner.progress import Listener
from tuner.records import Params

DEFAULT_MARGIN_MIB = 1024
"""What --fit leaves free on each device unless it is told otherwise."""
TIMEOUT_S = 30
"""The timeout for one run of llama-fit-params.

It is short because the GPU drivers are already started, and a fit only loads a header a few dozen
times.
"""
_ESTIMATE = re.compile(r"^(\S+) (\d+) (\d+) (\d+)\s*$", re.MULTILINE)
_PLACEMENT = re.compile(r'^-c \d+ -ngl (-?\d+)(?: -ts (\S+))?(?: -ot "(.*)")?\s*$', re.MULTILINE)
_IRRELEVANT_KNOBS = {
    *("t", "tb", "numa", "b", "loadMode", "defragThold", "specType", "draftMax", "draftPMin"),
    *("backendSampling", *(VARIABLES.keys() - KNOBS.affecting("memory"))),
}
"""Knobs that do not change the tool's figures, so that one answer serves for all their values."""
_hung_tools: set[tuple[str, ...]] = set()
"""The tools that have hung. A run prepares each model several times, and must wait only once."""
_dry_load_logs: dict[str, str] = {}
"""The log of one dry load for each build, by its fingerprint."""


class DeviceEstimate(NamedTuple):
    """The sizes that llama-fit-params prints for one device."""

    held_mib: int
    """The size of the weights and caches."""
    compute_mib: int


class FitTool:
    """The llama-fit-params beside a job's server. If it is missing or fails, answers are None."""

    def __init__(self, renderer: Renderer, command: Sequence[str], listener: Listener) -> None:
        self._renderer = renderer
        self._listener = listener
        self._command = tuple(command)
        self._answers: dict[object, str] = {}
        self._has_warned = False

    def limits_outputs(self) -> bool | None:
        """Return True if the build's contexts can reserve logits for less than a whole batch.

        The server of such a build reserves logits only for the tokens that it samples. Such a build
        logs the limit during a dry load.
        """
        renderer, build = self._renderer, self._renderer.build.server.fingerprint
        if build not in _dry_load_logs and "--device" in self._options:
            flags = ["-m", renderer.spec.path, "-c", "256", "--device", "none", "--verbose"]
            _dry_load_logs[build] = self._run(flags, renderer.launch.env)
        log = _dry_load_logs.get(build, "")
        return "n_outputs_max" in log if "output buffer size" in log else None

    def estimate(self, params: Params) -> dict[str, DeviceEstimate] | None:
        """Return the sizes by device name, or None for a row or tensor split or a failed run."""
        if "--fit-print" not in self._options or params.get("splitMode") in ("tensor", "row"):
            return None
        rows = _ESTIMATE.findall(self._query(params, ["--fit-print", "on"]))
        printed = {
            name: DeviceEstimate(int(model) + int(context), int(compute))
            for name, model, context, compute in rows
        }
        return printed if HOST in printed else None

    def free_mib(self, params: Params) -> list[int] | None:
        """Return the memory now free on each of the params' GPUs, from which margins are taken."""
        if "--fit-target" not in self._options:
            return None
        renderer = self._renderer
        devices = list_devices(
            renderer.build, launch_variables(renderer.launch), renderer.launch.rpc
        )
        free = {device.name: device.free_mib for device in devices}
        return [free.get(gpu.device.name, 0) for gpu in renderer.space.gpus_of(params)]

    def fit(
        self, params: Params, margins_mib: Sequence[int], free_mib: Sequence[int]
    ) -> Params | None:
        """Return the placement that leaves these margins, even negative, by the tool's count."""
        per_device = "," in self._options["--fit-target"].placeholder
        target = ",".join(map(str, margins_mib if per_device else [max(0, *margins_mib)]))
        if not (found := _PLACEMENT.search(self._query(params, ["--fit-target", target]))):
            return None
        layers, ngl = self._renderer.space.context.layers, int(found[1])
        placement: Params = {"ngl": ngl if 0 <= ngl <= layers else ALL_LAYERS}
        if len(margins_mib) > 1:
            placement["tensorSplit"] = _explicit_split(found[2], ngl, layers, free_mib)
        return placement | ({"overrideTensor": found[3]} if found[3] else {})

    @cached_property
    def _options(self) -> Options:
        return parse_help(self._run(["--help"], self._renderer.launch.env)) if self._command else {}

    def _query(self, params: Params, query_flags: list[str]) -> str:
        """Return the tool's cached output for the params, without the flags that it lacks."""
        renderer, flags = self._renderer, []
        for flag in parse_flags(renderer.flags(params), renderer.build.options):
            # The tool has no flag for a shared pool, so it is asked for one slot of that size.
            shared_pool = flag.name == "-np" and renderer.settings.shared_ctx
            if flag.name in self._options and flag.name != "--fit" and not shared_pool:
                flags += flag.words
        effect = renderer.space.effect(params)
        key = (
            frozenset(item for item in effect.items() if item[0] not in _IRRELEVANT_KNOBS),
            *query_flags,
        )
        if key not in self._answers:
            self._answers[key] = self._run([*flags, *query_flags], renderer.env(params))
        return self._answers[key]

    def _run(self, flags: list[str], env: dict[str, str]) -> str:
        """Return the tool's output, or nothing if it fails or has ever hung."""
        if self._command not in _hung_tools:
            child_env = trial_environment(self._renderer.launch, env)
            launcher = self._renderer.build.launcher
            exit_code, output = launcher.run([*self._command, *flags], child_env, TIMEOUT_S)
            if exit_code is not None:
                return output if exit_code == 0 else ""
            _hung_tools.add(self._command)
        if not self._has_warned:
            self._has_warned = True
            self._listener.warn(
                f"{' '.join(self._command)} gave no answer in {TIMEOUT_S} s, and is not asked "
                "again. Memory is planned from the model's header."
            )
        return ""


def split_by_free_memory(layers: int, free_mib: Sequence[int]) -> str:
    """Return the split that the server makes of a whole model when it is given none."""
    shares = tuple(float(max(1, mib)) for mib in free_mib)
    return format_shares(layer_counts(layers, ALL_LAYERS, shares))


def _explicit_split(printed: str | None, ngl: int, layers: int, free_mib: Sequence[int]) -> str:
    """Return the printed tensor split with a share for every GPU.

    The tool leaves out trailing zeros, and prints no split if it changed nothing.
    """
    if ngl < 0:
        return split_by_free_memory(layers, free_mib)
    counts = printed.split(",") if printed else [str(max(1, ngl))]
    return ",".join(counts + ["0"] * (len(free_mib) - len(counts)))
