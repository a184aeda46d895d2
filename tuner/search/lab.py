"""What the search needs of the world."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tuner.placement.planner import Planner
from tuner.progress import Listener
from tuner.records import Candidate, Job, Phase, Settings, Trial
from tuner.runners import Orders
from tuner.space.grid import Grid


@dataclass(frozen=True)
class Problem:
    job: Job
    settings: Settings
    grid: Grid
    planner: Planner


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
