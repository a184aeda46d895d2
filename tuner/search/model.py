"""The model of speed: what the trials say about any configuration, tried or not.

A trial's log speed is the configuration's own, which the engine describes, plus its conditions:
the worker, that worker's drift and slumps, and the boot's luck. Decode and prefill share the
conditions, so a trial that is slow in both looks unlucky, and one that is slow in one does not.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

import numpy as np

from tuner.records import Candidate, Objective, Status, Trial
from tuner.regression import NOISE, Array, Linear, Regression, Row, Tail, Term
from tuner.search.job import TuningJob
from tuner.space.search_space import Identity
from tuner.stats import scatter

DECODE, PREFILL = 0, 1
OUT_OF_TIME = "out of time"
_GPU_NOISE, _CPU_NOISE = 0.01, 0.025
"""First guesses. Published boots repeat to 0.4% on a GPU, and to 4.5% with part on the CPU."""
_SHARED_LUCK, _OWN_LUCK, _DRIFT = 0.85, (0.5, 1.1), 0.3
"""In units of the noise. Prefill is timed once in a trial, so more of its luck is its own."""
_WORKER_SD = 0.03
"""Hosts of one kind differ by a few percent."""
_MISFIT_SD = (0.003, 0.02)
"""What no term accounts for in a configuration's decode and prefill."""
_ODD = Tail(0.003, -0.1, 0.3)
"""A cliff in one configuration alone. It must be far rarer than a knob's, or none is learnt."""
_SLUMP, _NEIGHBOUR = Tail(0.01, -0.1, 0.3), Tail(0.025, -0.3, 0.25)
"""Another program can slow every trial from now on, or just one."""
_SEEN_NEIGHBOUR = Tail(0.7, -0.3, 0.5)
"""Other programs took more CPU time than usual. That can cost nothing, or most of the speed."""
_PRUNED_SD = (0.1, 0.4)
"""A pruned decode was timed for a second or two. Of a pruned prefill, only a bound is known."""
_CHANGE_IN_A_ROUND = 0.1
"""The share of a knob's prior variance that an upgrade brings back: all of it, in ten rounds."""
_WINDOW = 30
"""The model reads this many of the fastest trials and of the latest, to keep its time constant."""


@dataclass(frozen=True)
class Forecast:
    """The posterior of some candidates' log speeds, in the conditions of a worker's next trial."""

    speeds: Array
    """By DECODE or PREFILL, then by candidate."""
    covariance: Array
    """By speed and candidate, twice. The last "candidate" is the conditions, with no luck."""
    luck: Array
    """The covariance of one trial's luck in the two speeds."""

    def against(self, other: int, weights: Sequence[float] | Array) -> tuple[Array, Array]:
        """Return the mean and deviation of each one's lead over another, in a mix of the speeds."""
        mixed, means = self.mixed(weights)[:-1, :-1], weights @ self.speeds
        variances = mixed.diagonal() - 2 * mixed[other] + mixed[other, other]
        return means - means[other], np.sqrt(np.maximum(variances, 1e-12))

    def effects(self, weights: Array, best: int, pending: Sequence[int], misfits: Array) -> Array:
        """Return how far each lead over the best (row) moves for each trial's (column) surprise.

        A surprise is in standard deviations. The pending trials are taken to come out as expected.
        """
        mixed, luck = self.mixed(weights), weights @ self.luck @ weights
        # Change the variables to each lead over the best, and last the best's next result.
        change = np.eye(len(mixed))
        change[:-1, best] -= 1
        change[-1, best] += 1
        # A possible slump widens that result far more than it hides a lead, so its part is capped.
        change[-1] *= min(1, 2 * math.sqrt(luck / (change[-1] @ mixed @ change[-1])))
        joint = change @ mixed @ change.T
        for index in pending:
            link = joint[:, index] + joint[:, -1]
            joint -= np.outer(link, link) / (link[index] + link[-1] + luck)
        links = joint[:, :-1] + joint[:, -1:]
        return np.asarray(links[:-1] / np.sqrt(links.diagonal() + links[-1] + luck + misfits**2))

    def mixed(self, weights: Sequence[float] | Array) -> Array:
        return np.asarray(np.einsum("a,aibj,b->ij", weights, self.covariance, weights))


class SpeedModel:
    """The model, fitted to one job's trials and, in a retune, to those of earlier rounds."""

    def __init__(self, job: TuningJob, trials: Sequence[Trial], earlier: Sequence[Trial]) -> None:
        self._job = job
        self._round = job.engine.manifest.round
        timed = [t for t in (*earlier, *trials) if any(_observed(job, t))]
        whole = (trial for trial in timed if trial.samples)
        fastest = sorted(
            whole, key=lambda t: (t.round == self._round, t.score(job.settings.objective))
        )
        kept = {id(trial) for trial in (*trials[:1], *fastest[-_WINDOW:], *timed[-_WINDOW:])}
        self.trials = [trial for trial in timed if id(trial) in kept]
        loads = [t.other_cpu_cores for t in self.trials if t.other_cpu_cores is not None]
        # Idle systems vary by a third of a core, and large ones by a twentieth of their threads.
        spare = max(0.3, job.space.context.hardware.threads / 20)
        self._calm_cores = min(loads, default=0) + spare
        together = [t.throughput_tps / t.decode_tps for t in self.trials if t.throughput_tps]
        self._streams = fmean(together or [1])
        rows = [row for trial in self.trials for row in self._rows(trial)]
        on_cpu = not timed or timed[-1].uses_cpu
        guess = _CPU_NOISE if on_cpu else _GPU_NOISE
        self._fit = Regression([row for row, _ in rows], [value for _, value in rows], guess)
        self.noise = self._fit.noise
        self._encoded: dict[Identity, list[Row]] = {}

    def forecast(self, candidates: Sequence[Candidate], worker: str | None = None) -> Forecast:
        rows, own = [], [self._encode(candidate) for candidate in candidates]
        for speed in (DECODE, PREFILL):
            conditions = Linear(0, self._conditions(self._round, worker, math.inf, speed))
            rows += [*(pair[speed] for pair in own), self._fit.encode(conditions)]
        means, covariance = self._fit.predict(rows)
        means, size = means.reshape(2, -1), len(candidates) + 1
        luck = self.noise**2 * (_SHARED_LUCK**2 + _DRIFT**2 + np.diag(np.square(_OWN_LUCK)))
        return Forecast(means[:, :-1] + means[:, -1:], covariance.reshape(2, size, 2, size), luck)

    def _encode(self, candidate: Candidate) -> list[Row]:
        """Return the rows of a candidate's two speeds. One choice forecasts each several times."""
        if (identity := self._job.space.identity(candidate.params)) not in self._encoded:
            speeds = (self._own(candidate, speed) for speed in (DECODE, PREFILL))
            self._encoded[identity] = [self._fit.encode(speed) for speed in speeds]
        return self._encoded[identity]

    def _rows(self, trial: Trial) -> Iterator[tuple[Linear, float]]:
        """Yield each speed that the trial measured, with the terms that it is the sum of."""
        boot, is_crowded = (trial.round, trial.id), (trial.other_cpu_cores or 0) > self._calm_cores
        neighbour = Term(("neighbour", boot), 0, _SEEN_NEIGHBOUR if is_crowded else _NEIGHBOUR)
        for speed, tps in enumerate(_observed(self._job, trial)):
            if tps:
                row = self._own(trial, speed)
                row.loadings |= self._conditions(trial.round, trial.worker, trial.id, speed)
                luck = [
                    Term((NOISE, boot), _SHARED_LUCK),
                    Term((NOISE, boot, speed), _OWN_LUCK[speed]),
                ]
                doubt = Term(("doubt", boot, speed), self._doubt(trial, speed))
                row.loadings |= dict.fromkeys([neighbour, *luck, doubt], 1)
                total = trial.throughput_tps or tps * self._streams
                yield row, math.log(total if speed == DECODE else tps)

    def _doubt(self, trial: Trial, speed: int) -> float:
        """Return the deviation of a reading that is partial, unsteady or from an earlier round."""
        variance = 0 if trial.samples else _PRUNED_SD[speed] ** 2
        if speed == DECODE and not (trial.warm_turns or any(s.kind for s in trial.samples)):
            variance += scatter(trial.decode_speeds) ** 2 / max(1, len(trial.decode_speeds))
        if (age := self._round - trial.round) and (start := self._job.warm_start):
            expect = self._job.engine.priors.expect
            then, now = (expect(each.params)[speed].loadings for each in (trial, start))
            apart = (term.sd * (then.get(term, 0) - now.get(term, 0)) for term in then | now)
            variance += age * _CHANGE_IN_A_ROUND * math.hypot(*apart) ** 2
        return math.sqrt(variance)

    def _own(self, candidate: Candidate, speed: int) -> Linear:
        expected = self._job.engine.priors.expect(candidate.params)[speed]
        misfit = Term((self._job.space.identity(candidate.params), speed), _MISFIT_SD[speed], _ODD)
        return Linear(expected.mean, expected.loadings | {misfit: 1})

    def _conditions(
        self, round_number: int, worker: str | None, until: float, speed: int
    ) -> dict[Term, float]:
        """Return the terms of a worker's speed at one trial. Each round has its own level."""
        # The level is so wide that no trial needs an excuse for being far from the first guess.
        terms = [Term(("level", round_number, speed), 3), Term(("worker", worker), _WORKER_SD)]
        own = [t.id for t in self.trials if (t.round, t.worker) == (round_number, worker)]
        terms += [term for each in own[1:] if each <= until for term in _steps(round_number, each)]
        return dict.fromkeys(terms, 1)


@cache
def _steps(round_number: int, trial_id: int) -> tuple[Term, Term]:
    """Return the lasting changes in a worker's speed that may begin with a trial."""
    step = (round_number, trial_id)
    return Term((NOISE, "drift", step), _DRIFT), Term(("slump", step), 0, _SLUMP)


def _observed(job: TuningJob, trial: Trial) -> tuple[float | None, float | None]:
    """Return the trial's decode and prefill speeds, where it has them. Garbage has none."""
    if trial.samples and (trial.status is not Status.BAD_OUTPUT or trial.drifted_from):
        return trial.decode_tps if job.settings.objective.generates else None, trial.prefill_tps
    stop = trial.stopped_at if trial.status is Status.PRUNED else None
    if not (stop and stop.elapsed_s) or trial.cause == OUT_OF_TIME:
        return None, None
    tps = max(1, stop.tokens) / stop.elapsed_s
    if stop.stage.times_reading:
        return None, tps * math.exp(-_PRUNED_SD[PREFILL])
    return tps, None


def objective_weights(job: TuningJob, speeds: Array) -> Array:
    """Return how much each log speed counts towards the score, around these two log speeds."""
    objective = job.settings.objective
    if objective is not Objective.TURN:
        return np.array([0.0, 1.0] if objective.times_prefill else [1.0, 0.0])
    seconds = np.exp(-speeds) * [job.spec.gen_tokens, job.spec.prompt_tokens]
    return np.asarray(seconds / seconds.sum())
