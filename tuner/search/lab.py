"""What the search needs of the world."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from tuner.placement.planner import Planner
from tuner.progress import Listener
from tuner.records import Candidate, Job, Params, Phase, Probe, Settings, Trial
from tuner.runners import Orders
from tuner.space.grid import Grid


@dataclass(frozen=True)
class Past:
    """What a retune starts from. It guides the search, and is evidence of nothing."""

    params: Params
    choices: Params
    """The current settings, and the point that they came from, as this build has them."""
    scores: Sequence[float]
    """Of their boots in the last good round."""
    kl: float | None
    reference: Trial | None
    """The last good build's."""
    trials: Sequence[Trial]


@dataclass(frozen=True)
class Problem:
    job: Job
    settings: Settings
    grid: Grid
    planner: Planner
    past: Past | None = None

    @property
    def last_build(self) -> Probe | None:
        return self.past.reference.probe if self.past and self.past.reference else None

    def with_trials(self, trials: int) -> "Problem":
        return replace(self, settings=self.settings.model_copy(update={"trials": trials}))


class Lab(Protocol):
    """Runs one model's trials and remembers them.

    Every decision is derived from `trials`, so a resumed run needs no other state.
    """

    @property
    def trials(self) -> Sequence[Trial]: ...

    @property
    def listener(self) -> Listener: ...

    @property
    def budget_s(self) -> float:
        """This model's share of --time. Infinite without one."""
        ...

    def seconds_left(self) -> float: ...

    def run(self, candidate: Candidate, phase: Phase, label: str, orders: Orders) -> Trial: ...
