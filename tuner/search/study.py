"""The Optuna study: it learns from every trial, prunes slow ones, and proposes new points.

It lives in memory and is rebuilt from the trials, which are the run's only record.
"""

from collections.abc import Callable, Sequence
from itertools import count

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from tuner.records import Params, Phase, Progress, Settings, Status, Trial, Value
from tuner.runners import Watch
from tuner.search.pruning import SLOWEST_PACE, pace, slowness
from tuner.space.grid import Grid, Point

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Study:
    def __init__(self, grid: Grid, settings: Settings, trials: Sequence[Trial]) -> None:
        self._grid = grid
        self._settings = settings
        self._values = {name: _ordered(values) for name, values in grid.choices.items()}
        # A knob is sampled as an index into its values, so that numbers keep their order.
        self._distributions: dict[str, BaseDistribution] = {
            name: IntDistribution(0, len(values) - 1)
            if all(isinstance(value, int | float) for value in values)
            else CategoricalDistribution(range(len(values)))
            for name, values in self._values.items()
        }
        self.optuna = optuna.create_study(
            direction="maximize",
            # The openings take the place of the random trials with which TPE would start.
            sampler=optuna.samplers.TPESampler(
                n_startup_trials=0, seed=(settings.seed + len(trials)) % 2**32
            ),
            pruner=optuna.pruners.ThresholdPruner(lower=SLOWEST_PACE),
        )
        for trial in trials:
            if trial.phase in (Phase.BASELINE, Phase.SEARCH, Phase.RECHECK):
                self._tell(self._ask_for(trial.choices), trial)

    def suggest(self) -> Point:
        """The sampler's choice. It may be invalid or a repeat, so it is not yet a trial."""
        suggestion = self.optuna.ask(self._distributions)
        self.optuna.tell(suggestion, state=TrialState.FAIL)  # The one state that TPE ignores.
        return {name: self._values[name][index] for name, index in suggestion.params.items()}

    def run(self, choices: Params, leader: Trial | None, measure: Callable[[Watch], Trial]) -> None:
        """Measure a point as a trial of the study, whose pruner may stop it."""
        handle, steps = self._ask_for(choices), count()

        def watch(progress: Progress) -> str | None:
            if not leader or (share := pace(progress, leader, self._settings)) is None:
                return None
            handle.report(share, next(steps))
            return slowness(progress, leader) if handle.should_prune() else None

        self._tell(handle, measure(watch))

    def _ask_for(self, choices: Params) -> optuna.Trial:
        point = self._grid.point_of(choices)
        self.optuna.enqueue_trial({k: self._values[k].index(v) for k, v in point.items()})
        return self.optuna.ask({name: self._distributions[name] for name in point})

    def _tell(self, handle: optuna.Trial, trial: Trial) -> None:
        # TPE learns nothing from a FAIL, so a failure is a pruned trial that broke a constraint.
        handle.set_constraint("works", float(trial.status.failed))
        if trial.status is Status.OK:
            self.optuna.tell(handle, trial.score(self._settings.objective))
        else:
            self.optuna.tell(handle, state=TrialState.PRUNED)


def _ordered(values: Sequence[Value | None]) -> list[Value | None]:
    numbers = sorted(value for value in values if isinstance(value, int | float))
    return [*(value for value in values if not isinstance(value, int | float)), *numbers]
