"""The options of a tuning command as the user gave them, before anything has been checked."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tuner.search import DEFAULT_TRIALS

DEFAULT_CTX = 16 * 1024
DEFAULT_PROMPT_TOKENS = 4096
DEFAULT_TURN_TOKENS = 512
DEFAULT_GEN_TOKENS = 128

T = TypeVar("T")


@dataclass(frozen=True)
class HardwareOptions:
    """The options that choose the server, the GPUs and the memory to use."""

    gpus: str = "all"
    server: str | None = None
    other_servers: list[str] = field(default_factory=list)
    """The builds to compare with `server`."""
    headroom_mib: int = 256
    vram_limit_mib: list[int] | None = None
    rpc: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class WorkloadOptions:
    """The options that describe the requests to measure."""

    ctx: int | None = None
    parallel: int | None = None
    shared_ctx: bool = False
    cached_tokens: int = 0
    prompt_tokens: int | None = None
    gen_tokens: int | None = None
    prompts: Path | None = None

    @property
    def least_ctx(self) -> int:
        """The context that one user's cached prefix and turn need, rounded up to a whole k."""
        turn = (self.prompt_tokens or DEFAULT_TURN_TOKENS) + (self.gen_tokens or DEFAULT_GEN_TOKENS)
        return ((self.cached_tokens + turn) // 1024 + 1) * 1024 if self.cached_tokens else 0


@dataclass(frozen=True)
class GoalOptions:
    """The options that say what to make fastest, what to beat, and within which limits."""

    objective: str | None = None
    baseline: str | None = None
    only: list[str] = field(default_factory=list)
    reference: str | None = None
    max_ttft_s: float | None = None
    stated_max_kl: float | None = None
    allow_slow_prefill: bool = False


@dataclass(frozen=True)
class SearchOptions:
    """The options that set the search space and the budget."""

    drafts: list[str | Path] = field(default_factory=list)
    space: str | None = None
    trials: int = DEFAULT_TRIALS
    sampler: str = "model"
    time_s: float | None = None
    seed: int | None = None
    validate_ctx: bool = True


@dataclass(frozen=True)
class LadderOptions:
    """The options of tune ladder and of --ctx max."""

    contexts: list[int] = field(default_factory=list)
    seeks_largest_ctx: bool = False
    min_tps: float | None = None

    @property
    def is_asked_for(self) -> bool:
        return bool(self.contexts) or self.seeks_largest_ctx


@dataclass(frozen=True)
class RunningOptions:
    """The options for getting hold of the hardware. They are not saved with the run."""

    allow_busy: bool = False
    stop_unit: str | None = None
    ray: str | None = None


@dataclass(frozen=True)
class Request:
    """The options of tune, tune demo or tune ladder, in the groups that --help shows."""

    hardware: HardwareOptions
    workload: WorkloadOptions
    goal: GoalOptions
    search: SearchOptions
    ladder: LadderOptions
    running: RunningOptions
    models: Sequence[str | Path] = field(default_factory=list)
    fixed_flags: list[str] = field(default_factory=list)
    out: Path | None = None
    started: float = field(default_factory=time.monotonic)
    """When --time began to count."""


def from_options(kind: type[T], options: Mapping[str, object]) -> T:
    """Fill a dataclass, and those nested in it, from flat options. None means not given."""
    given = {}
    for each in dataclasses.fields(kind):  # type: ignore[arg-type]
        if isinstance(each.type, type) and dataclasses.is_dataclass(each.type):
            given[each.name] = from_options(each.type, options)
        elif options.get(each.name) is not None:
            given[each.name] = options[each.name]  # type: ignore[assignment]
    return kind(**given)
