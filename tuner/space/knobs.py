"""The types that describe a knob. The knobs themselves are rows of each engine's table."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tuner.records import Gpu, Hardware, Params, RunSettings, Value

AUTO = "auto"
_TRUE = {"true", "on", "yes", "y", "1", "enabled"}
_FALSE = {"false", "off", "no", "n", "0", "disabled"}

Effect = Literal["memory", "placement", "text"]
"""What a knob changes besides speed: the size of the buffers, which device holds which weights,
or whether speed depends on the text that is generated."""


@dataclass(frozen=True)
class Knob:
    """One dimension of a search space. None among the values leaves the knob unset."""

    name: str
    values: tuple[Value | None, ...]
    origin: str
    """Where the knob was written, for error messages."""
    flag: str | None = None
    env: str | None = None
    from_preset: bool = False

    @property
    def is_own(self) -> bool:
        """Whether the user defined the knob by its flag or variable, whatever its name."""
        return bool(self.flag or self.env)


Knobs = dict[str, Knob]
"""A search space as it is written, before it is fitted to a build, a model and a machine."""


@dataclass(frozen=True)
class SpaceContext:
    """The job, model and machine that decide which knobs apply and what `auto` stands for."""

    settings: RunSettings
    hardware: Hardware
    ctx: int
    layers: int
    has_experts: bool
    build_defaults: Params
    """The build's value for each knob that it has and that has a default."""
    drafters: Sequence[str] = ()
    """The kinds of speculative decoding that this build can do with this model."""
    room_mib: Sequence[float] = ()
    """The memory that a trial may use on each GPU, if that is less than the whole."""
    has_kv_cache: bool = True
    least_batch_tokens: int | None = None
    """The longest input to embed or rerank, if an input must fit in one batch."""
    block_draft_tokens: int | None = None
    """The longest draft of a draft file that drafts a whole block at once."""
    has_prefix: bool = False
    """Whether the timed requests are turns on a cached prefix."""
    has_window: bool = False
    needs_checkpoints: bool = False
    """Whether the model has a window or a recurrent state, and so cannot simply go back."""

    @property
    def gpus(self) -> list[Gpu]:
        return self.hardware.gpus

    def room_gib(self, gpu: Gpu) -> int:
        """Return a GPU's usable memory, rounded so that similar cards keep their order."""
        room = self.room_mib[self.gpus.index(gpu)] if self.room_mib else gpu.device.total_mib
        return round(room / 1024)


Normal = tuple[float, float]
"""A mean and a standard deviation."""


@dataclass(frozen=True)
class Prior:
    """The effect to expect of a knob's value, as a change in log speed from the default's.

    Each field is for one part of the work, and counts by that part's share of the time. For a
    number, the deviation is that of one doubling. Any knob may also prove to be a cliff.
    """

    decode: Normal | None = None
    cpu: Normal | None = None
    gpu: Normal | None = None
    cpu_attention: Normal | None = None
    gpu_attention: Normal | None = None
    prefill: Normal | None = None
    cpu_prefill: Normal | None = None
    copies: Normal | None = None
    """Copying the CPU's weights to a GPU, for each batch of a prompt."""
    depends_on: Mapping[str, float] = field(default_factory=dict)
    """By knob, the deviation of what that knob changes in this one's effect on decode."""

    def __call__(self, _context: SpaceContext, _value: Value) -> "Prior":
        return self

    def with_losses_halved(self) -> "Prior":
        """Return the prior for a value that the user wrote, and so thinks better of."""
        parts = {name: part for name, part in vars(self).items() if isinstance(part, tuple)}
        halved: dict[str, Any] = {k: (max(mean, mean / 2), sd) for k, (mean, sd) in parts.items()}
        return replace(self, **halved)


@dataclass(frozen=True)
class KnobSpec:
    """Everything about one built-in knob: a row of its engine's table."""

    name: str
    flags: tuple[str, ...]
    """The spellings that builds have had. The first that a build lists is used."""
    parse: Callable[[str], Value]
    choices: tuple[str, ...] = ()
    """The values that some build offers. A build's own help can add to them."""
    synonyms: tuple[str, ...] = ()
    default: Value | None = None
    """What the server does without the flag, if the search needs to know."""
    applies: Callable[[SpaceContext], bool] = lambda _: True
    automatic: Callable[[SpaceContext], Sequence[Value | None]] = lambda _: [AUTO]
    """The values that `auto` stands for in a search space."""
    affects: Collection[Effect] = ()
    prior: Callable[[SpaceContext, Value], Prior] = Prior(decode=(0, 0.003), prefill=(0, 0.02))
    """The effect to expect, beyond what follows from where the model is placed."""
    is_list: bool = False
    """Whether one value is several numbers with commas between them."""
    variable: str | None = None
    """The environment variable that a knob without flags sets. Unset, it is as the user has it."""
    offered: Callable[[SpaceContext], bool] | None = None
    """Where a preset varies the knob, if not wherever it applies. Elsewhere the user's stays."""
    is_users: bool = False
    """Whether a service keeps its own flag for this, unless the run had it as a knob."""
    part_of: str | None = None
    """The flag by which users know a knob that has no flag or variable to itself."""

    @property
    def is_switch(self) -> bool:
        """Whether the knob's flag takes no value."""
        return self.parse is parse_switch

    @property
    def yields_name(self) -> bool:
        """Whether a user's own knob may have this name: saved spaces predate these knobs."""
        return bool(self.variable or self.offered)


@dataclass(frozen=True)
class KnobTable:
    """An engine's built-in knobs by name, and the switches that stand for their values."""

    specs: Mapping[str, KnobSpec]
    shorthands: Mapping[str, KnobSpec]
    presets: str = ""
    """The folder of the engine's presets, inside that of all the search spaces."""

    def find(self, word: str) -> KnobSpec | None:
        """Return the knob with this name, synonym, flag or variable, in any case or punctuation."""
        for name, spec in {**self.specs, **self.shorthands}.items():
            if _folded(word) in map(
                _folded, (name, *spec.flags, *spec.synonyms, spec.variable or name)
            ):
                return spec
        return None

    def flag_of(self, name: str) -> str:
        """Return a built-in knob's usual flag or its variable. Any other has the user's name."""
        if not (spec := self.specs.get(name)):
            return name
        return spec.variable or spec.part_of or spec.flags[0]

    def as_flags(self, text: str) -> str:
        """Return the text with each `knob=value` of a built-in knob written as its flag."""

        def spelt(setting: re.Match[str]) -> str:
            name, value = setting.groups()
            if not (spec := self.specs.get(name)):
                return setting[0]
            flag = self.flag_of(name)
            if spec.is_switch:
                return flag if value == "True" else f"no {flag}"
            return f"{flag}{'=' if spec.variable else ' '}{value}"

        return re.sub(r"(?<!\S)(\w+)=(\S+)", spelt, text)

    def affecting(self, effect: Effect) -> list[str]:
        """Return the names of the knobs that have this effect."""
        return [name for name, spec in self.specs.items() if effect in spec.affects]

    def applies(self, name: str, context: SpaceContext) -> bool:
        return name not in self.specs or self.specs[name].applies(context)

    def variable_of(self, knob: Knob) -> str | None:
        """Return the environment variable that a knob sets, whether built in or the user's own."""
        spec = None if knob.is_own else self.specs.get(knob.name)
        return spec.variable if spec else knob.env

    def own_flags(self, knobs: Knobs) -> set[str]:
        """Return the flags that FINAL decides only because the run had these knobs."""
        specs = (self.specs[name] for name in knobs.keys() & self.specs.keys())
        built_in = {flag for spec in specs if spec.is_users for flag in spec.flags}
        return built_in | {knob.flag for knob in knobs.values() if knob.flag}

    def is_list(self, name: str) -> bool:
        return name in self.specs and self.specs[name].is_list


@dataclass(frozen=True)
class KvCache:
    """The types of a configuration's KV cache by knob, and the bits per value of each."""

    types: Params
    bits: tuple[float, ...]

    @property
    def is_quantized(self) -> bool:
        return min(self.bits) < 16

    @property
    def is_lossy(self) -> bool:
        """Whether the cache has so few bits that it may well fail the output check."""
        return min(self.bits) < 8


@dataclass(frozen=True)
class Traits:
    """What a configuration's params mean, for code that knows no knob by name."""

    kv_cache: KvCache
    batch_tokens: int
    drafter: str | None
    """The kind of speculative decoding."""
    must_draft: Params
    """The knobs that turn on a drafter which always has something to draft, if there are any."""
    speed_depends_on_text: bool
    blamed_for_drift: Params
    """The knobs that are the likely cause if the output is too far from the reference."""
    gpu_split: str | None
    uses_gpu: bool
    offload: Params
    """The knobs that keep part of the model off the GPUs."""
    blamed_for_garbage: Params = field(default_factory=dict)
    """The knobs that are the likely cause of garbage. With none, it may have been bad luck."""


def parse_switch(text: str) -> bool:
    if text.lower() not in _TRUE | _FALSE:
        raise ValueError(f"{text!r} is neither true nor false")
    return text.lower() in _TRUE


def _folded(word: str) -> str:
    return re.sub(r"[\s_-]", "", word.lower())
