"""Telling a worker that has gone bad from a configuration that fails.

A bad worker fails quickly, so it would take most of the trials and discredit them all. So after a
failure it boots the touchstone, which is the first configuration that worked anywhere.
"""

from collections import defaultdict
from collections.abc import Sequence

from tuner.records import Phase, Status, Trial


class Faults:
    def __init__(self, finished: Sequence[Trial]) -> None:
        self.touchstone = next((t for t in finished if t.status is Status.OK and t.samples), None)
        self.void: set[int] = set()
        """The ids of the failures that were their worker's."""
        self._in_doubt: dict[str | None, list[Trial]] = defaultdict(list)
        for trial in finished:
            if trial.worker:
                self._follow(trial, self._in_doubt[trial.worker])

    def suspects(self, worker: str | None) -> bool:
        return bool(self._in_doubt[worker])

    def _follow(self, trial: Trial, in_doubt: list[Trial]) -> None:
        if not trial.status.failed:
            in_doubt.clear()
        elif in_doubt and self._is_check(trial):
            self.void.update(each.id for each in (*in_doubt, trial))
            in_doubt.clear()
        elif not (trial.refused or (trial.phase is Phase.VALIDATE and trial.boot_s)):
            in_doubt.append(trial)

    def _is_check(self, trial: Trial) -> bool:
        is_touchstone = self.touchstone is not None and trial.params == self.touchstone.params
        return is_touchstone and trial.phase is Phase.RECHECK
