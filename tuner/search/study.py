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
    def __init__(self, grid: Grid, settings: Settings, seed: int) -> None:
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
            sampler=optuna.samplers.TPESampler(n_startup_trials=0, seed=seed % 2**32),
            pruner=optuna.pruners.ThresholdPruner(lower=SLOWEST_PACE),
        )
        self._open: dict[int, optuna.Trial] = {}
        self._told: set[int] = set()

    def learn(self, trials: Sequence[Trial], score: Callable[[Trial], float]) -> None:
        """From those of the trials that it has not seen end."""
        for trial in trials:
            searched = trial.phase in (Phase.BASELINE, Phase.SEARCH, Phase.RECHECK)
            if searched and trial.id not in self._told:
                self._told.add(trial.id)
                handle = self._open.pop(trial.id, None) or self._ask_for(trial.choices)
                # TPE learns nothing from a FAIL, so a failure is pruned and breaks a constraint.
                handle.set_constraint("works", float(trial.status.failed))
                if trial.status is Status.OK:
                    self.optuna.tell(handle, score(trial))
                else:
                    self.optuna.tell(handle, state=TrialState.PRUNED)

    def suggest(self) -> Point:
        """The sampler's choice. It may be invalid or a repeat, so it is not yet a trial."""
        suggestion = self.optuna.ask(self._distributions)
        self.optuna.tell(suggestion, state=TrialState.FAIL)  # The one state that TPE ignores.
        return {name: self._values[name][index] for name, index in suggestion.params.items()}

    def start(
        self,
        choices: Params,
        leader: Trial | None,
        launch: Callable[[Watch], int],
        handicap: float = 1,
    ) -> None:
        """Launch a point as a trial of the study, whose pruner may stop it.

        `handicap` is the speed of its worker, as a share of that of the leader's.
        """
        handle, steps = self._ask_for(choices), count()

        def watch(progress: Progress) -> str | None:
            if not leader or (share := pace(progress, leader, self._settings)) is None:
                return None
            handle.report(share / handicap, next(steps))
            return slowness(progress, leader) if handle.should_prune() else None

        self._open[launch(watch)] = handle

    def _ask_for(self, choices: Params) -> optuna.Trial:
        point = self._grid.point_of(choices)
        self.optuna.enqueue_trial({k: self._values[k].index(v) for k, v in point.items()})
        return self.optuna.ask({name: self._distributions[name] for name in point})


def _ordered(values: Sequence[Value | None]) -> list[Value | None]:
    numbers = sorted(value for value in values if isinstance(value, int | float))
    return [*(value for value in values if not isinstance(value, int | float)), *numbers]
