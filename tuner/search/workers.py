"""Telling a worker's part in a result from the configuration's.

Hosts of one kind still differ by a few percent, which is as much as most gains. So each worker
first boots a configuration that others have booted too, its yardstick, and is judged by that.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median_high

from tuner.records import Objective, Trial

DRIFT = 0.06
"""A configuration that differs from itself by more than this has met another machine."""


class Yardsticks:
    def __init__(self, timed: Sequence[Trial], objective: Objective) -> None:
        """From the boots that worked and gave a speed, in the order in which they ended."""
        self._objective = objective
        self._boots: dict[str | None, list[Trial]] = defaultdict(list)
        for trial in timed:
            self._boots[trial.worker].append(trial)
        self._offsets: dict[str | None, float] = {}
        for worker, (first, *_) in self._boots.items():
            if worker not in self._offsets:
                self._place(self._levels(first))

    def of(self, worker: str | None) -> Trial | None:
        return self._boots[worker][0] if worker in self._boots else None

    def offset(self, worker: str | None) -> float:
        """The log of its speed over the typical worker's."""
        return self._offsets.get(worker, 0)

    def _place(self, levels: Mapping[str | None, float]) -> None:
        """Those that are placed already say what the typical worker would have made of it."""
        placed = levels.keys() & self._offsets
        implied = [levels[worker] - self._offsets[worker] for worker in placed]
        typical = median_high(implied or levels.values())
        for worker, level in levels.items():
            self._offsets.setdefault(worker, level - typical)

    def _levels(self, yardstick: Trial) -> dict[str | None, float]:
        """Its log speed on each worker that is placed already, or is to be placed by it."""
        levels = {}
        for worker, boots in self._boots.items():
            like = self._like(yardstick, worker)
            if like and (worker in self._offsets or like[0] is boots[0]):
                speeds = [math.log(boot.score(self._objective)) for boot in like[:2]]
                levels[worker] = speeds[-1] if speeds[-1] - speeds[0] > DRIFT else speeds[0]
        return levels

    def _like(self, yardstick: Trial, worker: str | None) -> list[Trial]:
        return [boot for boot in self._boots[worker] if boot.params == yardstick.params]
