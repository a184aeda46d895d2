"""The Optuna study: it asks the sampler for each search trial, and prunes the slow ones.

It lives in memory and is rebuilt from the trials, which are the run's only record.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from tuner.records import (
    Candidate,
    Objective,
    Params,
    Phase,
    Progress,
    RunSettings,
    Sampler,
    Stage,
    Status,
    Trial,
    Value,
    Worker,
)
from tuner.search.executor import Executor, Pruner, TrialRequest
from tuner.search.job import TuningJob
from tuner.search.model import OUT_OF_TIME
from tuner.search.ranking import Ranking
from tuner.search.sampler import Chooser, ModelSampler
from tuner.workloads.tasks import Timing

optuna.logging.set_verbosity(optuna.logging.ERROR)
_PRUNE_BELOW = 0.6
"""The share of the leader's speed at which to prune. Noise alone stays well above it."""
_ALLOWANCE = 3
"""A speed that is not the objective may lag this many times more before it ends a trial."""
_PRUNE_AFTER_S, _LEAST_TOKENS_DUE = 1.2, 8
"""Before these, a request's own start and the rounding to whole tokens outweigh its speed."""


class Study:
    """An Optuna study over one job's search space."""

    def __init__(self, job: TuningJob, seed: int) -> None:
        self._job = job
        self._values = {name: _ordered(values) for name, values in job.space.choices.items()}
        # A knob is sampled as an index into its values, so that numbers keep their order.
        self._distributions: dict[str, BaseDistribution] = {
            name: IntDistribution(0, len(values) - 1)
            if all(isinstance(value, int | float) for value in values)
            else CategoricalDistribution(range(len(values)))
            for name, values in self._values.items()
        }
        sampler = {
            Sampler.MODEL: ModelSampler(self._distributions, self._locate),
            Sampler.TPE: optuna.samplers.TPESampler(seed=seed % 2**32),
            Sampler.RANDOM: optuna.samplers.RandomSampler(seed=seed % 2**32),
        }[job.settings.sampler]
        pruner = optuna.pruners.ThresholdPruner(lower=_PRUNE_BELOW)
        self.optuna = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        self._asked: optuna.Trial | None = None
        self._running: dict[int, optuna.Trial] = {}
        self._told: set[int] = set()

    @cached_property
    def fitted(self) -> Params | None:
        """The engine's own placement of the defaults. It takes a process to find, so only once."""
        return self._job.engine.planner([]).fit()

    def learn(self, trials: Sequence[Trial]) -> None:
        """Tell Optuna the result of each baseline, search or recheck trial that is new to it."""
        for trial in trials:
            searched = trial.phase in (Phase.BASELINE, Phase.SEARCH, Phase.RECHECK)
            if searched and trial.id not in self._told:
                self._told.add(trial.id)
                handle = self._running.pop(trial.id, None) or self._handle_for(trial)
                # TPE learns nothing from a FAIL, so a failure is pruned and breaks a constraint.
                handle.set_constraint("works", 1.0 if trial.status.failed else 0.0)
                if trial.status is Status.OK:
                    self.optuna.tell(handle, trial.score(self._job.settings.objective))
                else:
                    self.optuna.tell(handle, state=TrialState.PRUNED)

    def suggest(self, chooser: Chooser, *, must_try: bool) -> Candidate | None:
        """Ask the sampler for a trial. A stock sampler gets the nearest new plan that fits."""
        if self._asked:  # It was not run. FAIL is the one state that TPE ignores.
            self.optuna.tell(self._asked, state=TrialState.FAIL)
        sampler = self.optuna.sampler
        if isinstance(sampler, ModelSampler):
            sampler.choose = lambda: chooser.next_trial(must_try=must_try)
        self._asked = self.optuna.ask(self._distributions)
        if isinstance(sampler, ModelSampler):  # With no knob to ask about, it can still place anew.
            return sampler.chosen if self._distributions else sampler.choose()
        point = {name: self._values[name][index] for name, index in self._asked.params.items()}
        return chooser.candidates.nearest_untried(point, chooser.running)

    def start(
        self,
        executor: Executor,
        request: TrialRequest,
        worker: Worker,
        ranking: Ranking,
        reserve_s: float,
    ) -> None:
        """Start a trial that is pruned if it lags the leader, or if only `reserve_s` is left."""
        handle, leader, pace = self._handle_for(request.candidate), ranking.leader, 1.0
        if leader:
            # The leader's last trial may have been on another worker, or before a slump.
            pace = math.exp(ranking.model.forecast([leader], worker.name).speeds[1, 0])
            pace = min(1, pace / leader.prefill_tps)
            timing = Timing(pace * leader.decode_tps, leader.samples[0].kind is not None)
            task = timing if isinstance(request.task, Timing) else request.task
            request = replace(request, task=task, built_on=leader.id if worker.name else None)
        # A repeat is never pruned for slowness, since its purpose is to measure that.
        if_slow = self.pruner(handle, leader if request.phase is Phase.SEARCH else None, pace)

        def pruner(progress: Progress) -> str | None:
            return OUT_OF_TIME if executor.seconds_left() < reserve_s else if_slow(progress)

        self._running[executor.start(replace(request, pruner=pruner), worker)] = handle

    def pruner(self, handle: optuna.Trial, leader: Trial | None, pace: float = 1) -> Pruner:
        """Return a pruner that reports to Optuna. `pace` scales the leader's speed."""
        steps, settings = count(), self._job.settings

        def pruner(progress: Progress) -> str | None:
            if not leader or (share := _relative_speed(progress, leader, settings)) is None:
                return None
            handle.report(share / pace, next(steps))
            return _prune_reason(progress, leader) if handle.should_prune() else None

        return pruner

    def _handle_for(self, candidate: Candidate) -> optuna.Trial:
        """Return the Optuna trial that was just asked for if it has this point, or a new one."""
        point, asked = self._locate(candidate), self._asked
        if asked and asked.params == point:
            self._asked = None
            return asked
        self.optuna.enqueue_trial(point)
        return self.optuna.ask({name: self._distributions[name] for name in point})

    def _locate(self, candidate: Candidate) -> dict[str, int]:
        point = self._job.space.point_of(candidate.choices)
        return {name: self._values[name].index(value) for name, value in point.items()}


def _ordered(values: Sequence[Value | None]) -> list[Value | None]:
    numbers = sorted(value for value in values if isinstance(value, int | float))
    return [*(value for value in values if not isinstance(value, int | float)), *numbers]


def _relative_speed(progress: Progress, leader: Trial, settings: RunSettings) -> float | None:
    """Return an upper bound on the trial's speed as a share of the leader's. None if too early.

    The warm-up counts, since its context is short and the timed decode can only be slower. It does
    not count if the leader drafts, since the warm-up's filler text gives nothing to draft.
    """
    if progress.elapsed_s < _PRUNE_AFTER_S:
        return None
    if progress.stage is Stage.WARM_UP and leader.samples[0].kind:
        return None
    objective = settings.objective
    if progress.stage.times_reading:
        if objective.times_prefill:
            allowed_s = leader.turn_s if objective is Objective.TURN else leader.ttft_s
            return allowed_s / progress.elapsed_s
        share = progress.tokens / progress.elapsed_s / leader.prefill_tps
        return None if settings.allow_slow_prefill else _ALLOWANCE * share
    # A leader that drafts is faster on some prompts than on others.
    due = min(leader.decode_speeds) * progress.elapsed_s
    if progress.stage in (Stage.WARM_UP, Stage.DECODE) and due >= _LEAST_TOKENS_DUE:
        return (progress.tokens + 1) / due * (1 if objective is Objective.DECODE else _ALLOWANCE)
    return None


def _prune_reason(progress: Progress, leader: Trial) -> str:
    speed = progress.tokens / progress.elapsed_s
    if progress.stage.times_reading:
        return f"{progress.stage} under {speed:.0f} tok/s, against {leader.prefill_tps:.0f}"
    return f"decoding at {speed:.1f} tok/s, against {leader.decode_tps:.1f}"
