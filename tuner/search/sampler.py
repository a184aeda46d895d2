"""The Optuna sampler that chooses each trial from the model, and the choice of the finalist.

A trial is valued by its knowledge gradient (Frazier, Powell and Dayanik, 2009): how much better
the best choice should be once its result is known. So timing a lucky leader again, or undoing one
of its flags, is a candidate like any other.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from scipy.special import ndtr

from tuner.engines.base import Plan
from tuner.records import Candidate, Phase
from tuner.regression import Array
from tuner.search.candidates import Candidates
from tuner.search.model import Forecast
from tuner.search.ranking import Ranking
from tuner.space.search_space import Identity

PRICE = 0.003
"""The gain that makes a usual trial worth its time. Of the gains that it forgoes, few exceed 2%."""
_MOST_STEPS = 6
"""How many moves from the leader the choice may go. Few choices need over three."""
_OUTCOMES = np.linspace(-4, 4, 33)
_ODDS = np.diff(ndtr(np.linspace(-4.125, 4.125, 34)))
"""A trial's possible results in standard deviations, and the chance of each."""
_MISFIT = 0.3
"""The model is only roughly linear: it errs by this share of a trial's distance from the best."""
_FOR_A_NEW_VALUE = 0.85
"""What each new value leaves of a trial's gain. It may be a cliff, and hide the others' effects."""
_TEXT_COST, _CHECK_COST = 1.5, 3
"""A trial takes longer if it must answer every prompt, or needs the output check's own trials."""


class Chooser:
    """Climbs from the leader, a move at a time, to the best candidate by some measure."""

    def __init__(
        self,
        ranking: Ranking,
        candidates: Candidates,
        running: Sequence[Candidate] = (),
        worker: str | None = None,
    ) -> None:
        self.ranking, self.candidates = ranking, candidates
        self._job, self.running, self._worker = ranking.job, running, worker
        timed = [trial for trial in ranking.trials if trial.samples]
        start = ranking.leader or next(iter([*running, *reversed(timed)]), None)
        self._centres = [start.choices if start else self._job.space.defaults]
        self._pool: list[Candidate] = []
        self._seen: set[Identity] = set()
        self._gather()

    def finalist(self) -> Candidate | None:
        """Return the configuration that should be best, among those known to work.

        One that is already validated stays unless another is clearly better, so that its fresh
        trials do not take part in the choice that they are to test.
        """
        if not (best := self._climb(self._worths)[0]):
            return None
        working, trials = self.ranking.working, self.ranking.trials
        begun = (t for t in reversed(trials) if t.phase in (Phase.VALIDATE, Phase.CONFIRM))
        rivals = [t for t in working if t is not self.ranking.baseline]
        kept = next((r for t in begun for r in rivals if self._job.is_same(r, t)), None)
        if not kept:
            return best
        trio = [working[0], kept, best]
        forecast = self.ranking.model.forecast(trio)
        worth, weights = self.ranking.worth(trio, forecast)
        is_beaten = worth[2] - worth[1] > 2 * forecast.against(1, weights)[1][2] + PRICE
        is_allowed = self.ranking.chance_within_guard(forecast)[1] >= 0.5
        is_replaced = (is_beaten and best is not self.ranking.baseline) or not is_allowed
        return best if is_replaced else kept

    def next_trial(self, *, must_try: bool = False) -> Candidate | None:
        """Return the trial with the most to gain for its time, if that is over its price.

        If one must be tried even so, return the best of those that are new.
        """

        def gains_of_the_new() -> Array:
            return np.where([isinstance(each, Plan) for each in self._pool], self._gains(), -np.inf)

        self._climb(self._worths, exact=False)
        best, gain = self._climb(self._gains)
        if gain > PRICE:
            return best
        if not must_try:
            return None
        centre = self._job.space.nearest_point(self._centres[0])
        return self._climb(gains_of_the_new)[0] or self.candidates.nearest_untried(
            centre, self.running
        )

    def _climb(
        self, measure: Callable[[], Array], exact: bool = True
    ) -> tuple[Candidate | None, float]:
        steps = 0
        while self._pool and (values := measure()).max() > -np.inf:
            best = self._pool[values.argmax()]
            if steps < _MOST_STEPS and best.choices not in self._centres:
                steps += 1
                self._centres.append(best.choices)
                self._add(self.candidates.around(best.choices))
            elif not (exact and (plans := self.candidates.refine(best))):
                return best, float(values.max())
            elif same := [
                plan for plan in plans if plan.params == best.params and plan.worth_a_trial
            ]:
                self._pool[values.argmax()] = same[0]
            else:  # The plans with the same memory needs have changed too.
                self._gather()
        return None, 0

    def _gather(self) -> None:
        """Fill the pool: what works, what is running, what was pruned, then the untried plans."""
        ranking, identity = self.ranking, self._job.space.identity
        self._pool = [*ranking.working, *self.running]
        self._seen = {identity(each.params) for each in self._pool}
        self._add(ranking.pruned)
        self._seen |= {identity(trial.params) for trial in ranking.trials}
        self._add(self.candidates.openings(self._centres[0]))
        for centre in self._centres:
            self._add(self.candidates.around(centre))

    def _add(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            identity = self._job.space.identity(candidate.params)
            fits = not isinstance(candidate, Plan) or candidate.worth_a_trial
            if fits and identity not in self._seen and not self.ranking.is_ruled_out(candidate):
                self._seen.add(identity)
                self._pool.append(candidate)

    def _assess(self) -> tuple[Forecast, Array, Array, Array]:
        """Return the pool's forecast, its chances of keeping to the limits, its worths and weights.

        The worths come twice: as they are, and as -inf for any that could not be the finalist.
        """
        ranking, pool = self.ranking, self._pool
        forecast, chances = ranking.model.forecast(pool, self._worker), np.ones(len(pool))
        untimed = slice(len(ranking.working), None)
        chances[untimed] = ranking.chance_within_ttft(forecast)[untimed]
        chances *= ranking.chance_within_guard(forecast)
        worths, weights = ranking.worth(pool, forecast)
        is_known = (chances > 0.9) & [
            isinstance(c, Plan) and self.candidates.is_safe(c) for c in pool
        ]
        begun = len(ranking.working) + len(self.running)
        is_known[:begun] = chances[:begun] >= 0.5
        return forecast, chances, np.array([worths, np.where(is_known, worths, -np.inf)]), weights

    def _worths(self) -> Array:
        return np.asarray(self._assess()[2][1])

    def _gains(self) -> Array:
        """Return each one's knowledge gradient, for the time of a trial of the best."""
        forecast, chances, (worths, known), weights = self._assess()
        chances *= [self.candidates.chance(candidate) for candidate in self._pool]
        if known.max() == -np.inf:  # Anything that works will do, so the likeliest comes first.
            return np.asarray(chances**2 * np.exp(worths - worths.max()))
        best, first = int(known.argmax()), len(self.ranking.working)
        leads, pending = worths - worths[best], range(first, first + len(self.running))
        effects = forecast.effects(weights, best, pending, _MISFIT * leads.clip(max=0))
        if self.ranking.baseline and best:  # Confirmation times the baseline again in any case.
            leads[0] = known[0] = -np.inf
        # A known one that no result could lift to the top need not be weighed.
        rivals = known - known[best] + _OUTCOMES[-1] * np.abs(effects).max(axis=1) >= 0
        of_known = (leads[rivals, None, None] + effects[rivals, :, None] * _OUTCOMES).max(axis=0)
        of_itself = leads[:, None] + effects.diagonal()[:, None] * _OUTCOMES
        gains = chances * (np.maximum(of_known, of_itself) @ _ODDS) / self._costs(forecast, best)
        gains *= [_FOR_A_NEW_VALUE ** self.candidates.novelty(each) for each in self._pool]
        gains[pending] = -np.inf
        return np.asarray(gains)

    def _costs(self, forecast: Forecast, best: int) -> Array:
        """Return the time of each one's trial, as a multiple of a trial of the best."""
        job, leader = self._job, self.ranking.leader
        tokens = [job.spec.gen_tokens * job.settings.objective.generates, job.spec.prompt_tokens]
        seconds = tokens @ np.exp(-forecast.speeds)
        for index, each in enumerate(self._pool):
            is_varied = job.engine.traits(each.params).speed_depends_on_text
            seconds[index] *= _TEXT_COST if is_varied else 1
            seconds[index] *= _CHECK_COST if self.candidates.needs_check(each) else 1
        seconds += (leader and leader.boot_s) or 0
        compiling_s = [job.engine.compile_s(c.params, self.ranking.trials) for c in self._pool]
        running = np.minimum(seconds / seconds[best], 2)  # Any slower, and it is pruned.
        return np.asarray(running + np.array(compiling_s) / seconds[best])


class ModelSampler(optuna.samplers.BaseSampler):
    """Samples the point of the candidate that `choose` returns.

    The candidate itself is kept in `chosen`, since one point can have several placements.
    """

    def __init__(
        self, space: dict[str, BaseDistribution], locate: Callable[[Candidate], dict[str, int]]
    ) -> None:
        self.choose: Callable[[], Candidate | None] = lambda: None
        self.chosen: Candidate | None = None
        self._space, self._locate = space, locate

    def infer_relative_search_space(self, *_: object, **__: object) -> dict[str, BaseDistribution]:
        return self._space

    def sample_relative(self, *_: object, **__: object) -> dict[str, int]:
        self.chosen = self.choose()
        return self._locate(self.chosen) if self.chosen else {}

    def sample_independent(self, *_: object, **__: object) -> int:
        """Return a knob's first value. Optuna asks only if the choice lies outside the space."""
        return 0
