"""Each configuration's speed, allowing for a machine that drifts or is disturbed.

Drift shows when the leader is booted again. A neighbour shows in the CPU time that it took.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from tuner.records import Phase, Status, Trial
from tuner.search.lab import Problem
from tuner.search.overflow import overflow
from tuner.space.grid import Identity

_DRIFT = 0.06
"""A configuration that differs from itself by more than this has met another machine."""
_SUSPICIOUS = 0.85
_SLOW_BOOTS_BEFORE_A_CONTROL = 2
_CLIFFS = ("splitMode", "flashAttn", "ctk", "ctv")
_SLOW_BOTH = ("t", "devices", "ngl", "nCpuMoe", "nCpuFfn")
_NEIGHBOUR_CORES = 0.3


@dataclass(frozen=True)
class Entry:
    """One configuration that works."""

    trial: Trial
    """Its first boot."""
    latest: Trial
    score: float
    decode_tps: float
    prefill_tps: float


class Speeds:
    def __init__(self, problem: Problem, trials: Sequence[Trial]) -> None:
        self._problem = problem
        # Confirmation must stay independent of the choice that it tests.
        self._trials = [trial for trial in trials if trial.phase not in (Phase.CONFIRM, Phase.RUNG)]
        loads = [t.other_cpu_cores for t in self._trials if t.other_cpu_cores is not None]
        self._calm_cores = min(loads, default=0) + max(
            _NEIGHBOUR_CORES, problem.grid.setting.threads / 20
        )
        self._boots: dict[Identity, list[Trial]] = {}
        self._firsts: dict[Identity, Trial] = {}
        self._anchors = {0: 0.0}
        for trial in self._trials:
            if trial.status is Status.OK and trial.samples:
                identity = problem.grid.identity(trial.params)
                self._firsts.setdefault(identity, trial)
                boots = self._boots.setdefault(identity, [])
                if boots and not (self._disturbed(trial) or self._disturbed(boots[-1])):
                    self._compare(boots, trial)
                boots.append(trial)

    def entries(self) -> dict[Identity, Entry]:
        return {key: self._entry(first, self._boots[key]) for key, first in self._firsts.items()}

    def to_recheck(self, leader: Entry) -> Trial | None:
        """A loser that may have had bad luck; or the leader, to see if the machine has changed."""
        identity = self._problem.grid.identity
        rechecked = {identity(t.params) for t in self._trials if t.phase is Phase.RECHECK}
        recent = self._trials[-_SLOW_BOOTS_BEFORE_A_CONTROL:]
        if all(self._is_slow(trial, leader, _CLIFFS) for trial in recent):
            return leader.trial
        for trial in self._trials:
            first_try = trial.phase in (Phase.BASELINE, Phase.SEARCH) and not trial.status.failed
            open_case = trial is not leader.trial and identity(trial.params) not in rechecked
            if first_try and open_case and self._was_unlucky(trial, leader):
                return trial
        return None

    def _was_unlucky(self, trial: Trial, leader: Entry) -> bool:
        if self._disturbed(trial):
            return True
        if trial.status is Status.PRUNED:
            later = self._level(trial.id + _SLOW_BOOTS_BEFORE_A_CONTROL)
            slump = later - self._level(leader.trial.id)
            return trial.id > leader.trial.id and slump < math.log(_SUSPICIOUS)
        # Few knobs slow decode and prefill alike, but a neighbour does.
        read_slowly = trial.prefill_tps < _SUSPICIOUS * leader.latest.prefill_tps
        grid = self._problem.grid
        should_win = overflow(grid, trial) < overflow(grid, leader.trial)
        excuses = ("splitMode", "ub") if should_win else (*_CLIFFS, *_SLOW_BOTH)
        return read_slowly and self._is_slow(trial, leader, excuses)

    def _is_slow(self, trial: Trial, leader: Entry, excuses: Sequence[str]) -> bool:
        """Whether it was much slower than the leader, though alike in the excusing knobs."""
        if trial.phase is not Phase.SEARCH or trial.id < leader.latest.id or trial.status.failed:
            return False
        effect, leaders = (self._problem.grid.effect(t.params) for t in (trial, leader.trial))
        if any(effect.get(name) != leaders.get(name) for name in excuses):
            return False
        pruned = trial.status is Status.PRUNED
        return pruned or self._change(leader.latest, trial) < math.log(_SUSPICIOUS)

    def _entry(self, first: Trial, boots: Sequence[Trial]) -> Entry:
        calm = [boot for boot in boots if not self._disturbed(boot)] or boots
        objective = self._problem.settings.objective
        level = fmean([self._level(boot.id) for boot in calm])
        figures = zip(
            *((boot.score(objective), boot.decode_tps, boot.prefill_tps) for boot in calm),
            strict=True,
        )
        means = (math.prod(each) ** (1 / len(calm)) / math.exp(level) for each in figures)
        return Entry(first, calm[-1], *means)

    def _compare(self, earlier: list[Trial], later: Trial) -> None:
        """Learn from a configuration's boot what the machine has done since its last."""
        level, change = self._level(earlier[-1].id), self._change(earlier[-1], later)
        if change > _DRIFT and level >= 0:  # Machines do not speed up: that boot met a burst.
            earlier.clear()
            return
        self._anchors.setdefault(earlier[-1].id, level)
        self._anchors[later.id] = level + (change if abs(change) > _DRIFT else 0)

    def _level(self, trial_id: int) -> float:
        """The machine's log speed at a trial, against its speed at the start."""
        if not any(self._anchors.values()):
            return 0
        ids = sorted(self._anchors)
        return float(np.interp(trial_id, ids, [self._anchors[each] for each in ids]))

    def _change(self, earlier: Trial, later: Trial) -> float:
        objective = self._problem.settings.objective
        return math.log(later.score(objective) / earlier.score(objective))

    def _disturbed(self, trial: Trial) -> bool:
        return (trial.other_cpu_cores or 0) > self._calm_cores
