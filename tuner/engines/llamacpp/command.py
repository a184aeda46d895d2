"""Writing a configuration as the flags and variables that one build accepts."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from tuner import system
from tuner.engines.base import Build
from tuner.engines.llamacpp.drafts import DraftFiles
from tuner.engines.llamacpp.flags import SERVING, fit_off, parse_flags
from tuner.engines.llamacpp.knobs import ALL_LAYERS, KNOBS, VARIABLES
from tuner.engines.llamacpp.model import read_model
from tuner.engines.llamacpp.rpc import rpc_flags
from tuner.engines.llamacpp.rules import LlamaSpace
from tuner.errors import BadInput
from tuner.launches.flags import Option, Options
from tuner.launches.served import ServedCommand
from tuner.records import JobSpec, Launch, Params, RunSettings, Value
from tuner.space.knobs import AUTO, Knobs, KnobSpec

OLD_LOAD_FLAGS = {
    AUTO: [],
    "none": ["--no-mmap"],
    "mlock": ["--no-mmap", "--mlock"],
    "mmap+mlock": ["--mlock"],
    "dio": ["--direct-io"],
}
"""How builds without --load-mode spell each mode."""
_CONTEXT_SCALING_FLAGS = {"--rope-scale", "--rope-freq-scale", "--rope-scaling", "--override-kv"}
_INEXPRESSIBLE = re.compile(r"[;#\r\n]|^[ \t]|[ \t]$|^$")
"""Values that a preset cannot hold: it has no quoting, and a comment can begin anywhere."""
_TAKES_DEVICES = re.compile(r"-(devd?|mmdev|otd?)|--[\w-]*(device|override-tensor)[\w-]*")


def option_of(spec: KnobSpec, options: Options) -> Option | None:
    """Return the build's option for a built-in knob, or None if the build lacks it."""
    return next((options[flag] for flag in spec.flags if flag in options), None)


def extends_context(flags: Sequence[str]) -> bool:
    """Return True if the flags let a model go beyond the context that it was trained for."""
    return not _CONTEXT_SCALING_FLAGS.isdisjoint(flags)


def flags_to_exceed_training(path: Path, ctx: int, flags: Sequence[str]) -> list[str]:
    """Return the flags to add so that the server does not cut each slot to the model's context."""
    if "--override-kv" in flags:
        return []
    return ["--override-kv", f"{read_model(path).architecture}.context_length=int:{ctx}"]


def router_preset(launch: ServedCommand, build: Build) -> tuple[dict[str, str], list[str], bool]:
    """Return a launch as the entries of a preset, and the command of a router that serves it.

    The third value is True if the command has flags that the entries could not hold.
    """
    program, options = build.server.command, build.options
    if launch.container:
        raise BadInput("A preset cannot name a container.", "Use --format shell or llama-swap.")
    if "--models-preset" not in options:
        raise BadInput("This llama-server has no --models-preset.", "Use another --format.")
    flags = parse_flags(launch.measured[len(program) :], options)
    mentions = Counter(flag.spellings for flag in flags)
    entries, inherited = {}, []
    for flag in flags:
        name, values = flag.name, flag.values
        is_single = len(values) < 2 and mentions[flag.spellings] == 1
        if flag.spellings & SERVING.alias:
            continue  # The router makes the section's name the alias.
        if is_single and not values:
            entries[name.lstrip("-")] = "true"
        elif is_single and not _INEXPRESSIBLE.search(values[0]):
            key = next((each for each in options[name].flags if each.startswith("--")), name)
            entries[key.lstrip("-")] = values[0]
        elif is_single and flag.spellings.isdisjoint({"--model", "--mmproj"}):
            inherited += [name, *values]
        else:
            raise BadInput(
                f"A preset cannot express {system.shell_line([name, *values])}: it takes one value "
                "for each flag, with no ; or # or line break in it.",
                "Use --format shell or systemd, or tune again through a link with a plainer name.",
            )
    router = [*launch.prefix, *program, "--models-preset", "FILE", *inherited, *launch.serving]
    return entries, router, bool(inherited)


def on_other_devices(command: Sequence[str], names: Mapping[str, str]) -> list[str]:
    """Return the command with each device name replaced by its counterpart in `names`."""

    def renamed(value: str) -> str:
        return re.sub(r"[A-Za-z]+\d+", lambda name: names.get(name[0], name[0]), value)

    words = (renamed(w) if _TAKES_DEVICES.fullmatch(flag) else w for flag, w in pairwise(command))
    return [command[0], *words]


@dataclass(frozen=True)
class Renderer:
    """The translation of one job's params into the server's flags and variables."""

    build: Build
    spec: JobSpec
    launch: Launch
    knobs: Knobs
    space: LlamaSpace
    draft: DraftFiles = field(default_factory=DraftFiles)

    @property
    def settings(self) -> RunSettings:
        return self.space.context.settings

    def flags(self, params: Params) -> list[str]:
        options = self.build.options
        tokens, slots = self.context(params)
        words = ["-m", self.spec.path, "-c", str(tokens), "-np", str(slots)]
        if self.settings.shared_ctx and "--kv-unified" in options:
            words.append("--kv-unified")
        words += [*fit_off(options), *rpc_flags(self.launch.rpc)]
        # A named device that fails to start is an error; an unnamed one is silently the CPU.
        devices = ",".join(gpu.device.name for gpu in self.space.gpus_of(params)) or "none"
        if "--device" in options:
            words += ["--device", devices]
        if draft := self.draft.loaded_by(params):
            words += ["-md", str(draft.path)]
            for flag, value in (("-devd", devices), ("-ngld", str(ALL_LAYERS))):
                if flag in options and not set(options[flag].flags) & set(self.launch.flags):
                    words += [flag, value]
        for name in dict.fromkeys([*self.space.table.specs, *self.knobs]):
            if name in params:
                words += self.knob_flags(name, params[name])
        return words + self.spec.flags + self.launch.flags

    def context(self, params: Params) -> tuple[int, int]:
        """Return the total context size and the slot count. Only the reference sets `ctx`."""
        if "ctx" in params:
            return int(params["ctx"]), 1
        return self.settings.total_ctx(self.spec.ctx), self.settings.parallel

    def env(self, params: Params) -> dict[str, str]:
        names = VARIABLES | {name: KNOBS.variable_of(knob) for name, knob in self.knobs.items()}
        stated = {each: str(params[k]) for k, each in names.items() if each and k in params}
        return self.launch.env | stated

    def knob_flags(self, name: str, value: Value) -> list[str]:
        """Return the flags that set one knob to a value, as this build spells them."""
        options, specs = self.build.options, self.space.table.specs
        if name not in specs or (name in self.knobs and self.knobs[name].is_own):
            flag = self.knobs[name].flag if name in self.knobs else None
            if flag is None or value is False:
                return []
            words = str(value).split() if options[flag].arity > 1 else [str(value)]
            return [flag] if value is True else [flag, *words]
        flag = next((flag for flag in specs[name].flags if flag in options), None)
        if name == "loadMode" and (flag is None or value == AUTO):
            return OLD_LOAD_FLAGS[str(value)]
        if flag is None:
            return []
        if specs[name].is_switch:
            return [flag] if value else []
        if name == "specType":
            listed = [kind for kind in str(value).split(",") if kind in options[flag].choices]
            return [flag, ",".join(listed)] if listed else []
        if name == "flashAttn" and not options[flag].arity:
            return [flag] if value == "on" else []
        return [flag, str(value)]
