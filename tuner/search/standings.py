"""Who is ahead, given the trials so far."""

from collections.abc import Callable, Sequence
from functools import cached_property

from tuner.records import Phase, Status, Trial
from tuner.search.lab import Problem
from tuner.space.grid import Identity
from tuner.space.knobs import kv_bits

TIE = 0.02
"""Decode speeds this close are the same speed."""
PREFILL_TIE = 0.05
"""Wider, because a boot times its prefill only once."""
_HEADROOM_TIE_MIB = 256


class Standings:
    def __init__(
        self,
        problem: Problem,
        trials: Sequence[Trial],
        eligible: Callable[[Trial], bool] = lambda _: True,
    ) -> None:
        self._problem = problem
        self.trials = trials
        identities = [problem.grid.identity(trial.params) for trial in trials]
        self.tried: set[Identity] = set(identities)
        pairs = list(zip(identities, trials, strict=True))
        unreliable = {identity for identity, trial in pairs if trial.status.failed}
        first_boots: dict[Identity, Trial] = {}
        for identity, trial in pairs:
            if trial.status is Status.OK and identity not in unreliable:
                first_boots.setdefault(identity, trial)
        self.baseline = next((t for t in first_boots.values() if t.phase is Phase.BASELINE), None)
        """None if it has failed, in any phase."""
        self._working = [t for t in first_boots.values() if t is self.baseline or eligible(t)]

    @cached_property
    def leader(self) -> Trial | None:
        tied = [trial for trial in self._working if not self.sacrifices_prefill(trial)]
        tied = _near_best(tied, lambda trial: trial.decode_tps, TIE)
        tied = _near_best(tied, lambda trial: trial.prefill_tps, PREFILL_TIE)
        return min(tied, key=self._tie_break, default=None)

    @property
    def finalist(self) -> Trial | None:
        """The leader if it has a case for replacing the baseline; otherwise the baseline."""
        leader, baseline = self.leader, self.baseline
        if not (leader and baseline):
            return leader
        faster = leader.decode_tps >= (1 + TIE) * baseline.decode_tps
        reads_faster = leader.prefill_tps >= (1 + PREFILL_TIE) * baseline.prefill_tps
        return leader if faster or reads_faster else baseline

    def sacrifices_prefill(self, trial: Trial) -> bool:
        """Whether it more than halves the baseline's prefill, for a smaller gain in decode."""
        if not self.baseline or self._problem.settings.allow_slow_prefill:
            return False
        loss = self.baseline.prefill_tps / trial.prefill_tps
        return loss > max(2, trial.decode_tps / self.baseline.decode_tps)

    def held_back(self) -> Trial | None:
        """The fastest trial, if only the prefill guard keeps it from leading."""
        fastest = max(self._working, key=lambda trial: trial.decode_tps, default=None)
        if fastest and self.leader and self.sacrifices_prefill(fastest):
            return fastest if fastest.decode_tps > (1 + TIE) * self.leader.decode_tps else None
        return None

    def _tie_break(self, trial: Trial) -> tuple[float, int, int, int]:
        """KV precision, then headroom, then the fewest departures from the defaults."""
        grid = self._problem.grid
        precision = sum(kv_bits(trial.params.get(name, "f16")) for name in ("ctk", "ctv"))
        headroom = min((peak.free or 0 for peak in trial.vram), default=0) // _HEADROOM_TIE_MIB
        departures = len(grid.identity(trial.choices) - grid.identity(grid.stock))
        return -precision, -headroom, departures, trial.id


def _near_best(trials: list[Trial], speed: Callable[[Trial], float], tie: float) -> list[Trial]:
    best = max(map(speed, trials), default=0)
    return [trial for trial in trials if speed(trial) >= (1 - tie) * best]
