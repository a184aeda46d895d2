"""Which fresh boots make a pair, and which to start next. A pair stays on one worker."""

from collections.abc import Sequence

from tuner.records import Phase, Trial, Worker
from tuner.search.lab import Lab, Problem


class Pairing:
    def __init__(
        self, problem: Problem, lab: Lab, finalist: Trial, baseline: Trial, since: int
    ) -> None:
        self._lab = lab
        self._finalist, self._baseline = finalist, baseline
        new, old = (fresh_boots(problem, lab.trials, each, since) for each in (finalist, baseline))
        self.pairs: list[tuple[Trial, Trial]] = []
        self._lacking: dict[str | None, Trial] = {}
        """By worker, the other half of the pair that it has begun."""
        for worker in dict.fromkeys(boot.worker for boot in (*new, *old)):
            own_new, own_old = ([b for b in side if b.worker == worker] for side in (new, old))
            self.pairs += zip(own_new, own_old, strict=False)
            if len(own_new) != len(own_old):
                self._lacking[worker] = finalist if len(own_new) < len(own_old) else baseline
        self.pairs.sort(key=lambda pair: max(boot.id for boot in pair))

    def next_boot(self, pairs_short: int) -> tuple[Trial, Worker] | None:
        """None if the pairs that are under way will do, or no worker is free."""
        lab = self._lab
        begun = [worker for worker in lab.workers() if worker.name in self._lacking]
        for worker in begun:
            if worker in lab.free_for(half := self._lacking[worker.name]):
                return half, worker
        under_way = {worker.name for worker in begun} | {boot.worker for boot in lab.running()}
        if len(under_way) >= pairs_short:
            return None
        # They take turns to go first, so that a steady drift favours neither.
        first = self._baseline if (len(self.pairs) + len(under_way)) % 2 else self._finalist
        # Where either half needs the whole host, a second pair there would come between them.
        free = [w for w in lab.free_for(self._finalist) if w in lab.free_for(self._baseline)]
        return (first, free[0]) if free else None


def fresh_boots(
    problem: Problem, boots: Sequence[Trial], like: Trial, since: int = 0
) -> list[Trial]:
    identity = problem.grid.identity
    return [
        boot
        for boot in boots
        if boot.phase is Phase.CONFIRM
        and boot.id > since
        and identity(boot.params) == identity(like.params)
    ]
