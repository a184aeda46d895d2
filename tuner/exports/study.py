"""The trials as an SQLite file that optuna-dashboard opens."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from tuner.records import Objective, Status, Trial

optuna.logging.set_verbosity(optuna.logging.ERROR)


def optuna_database(trials: Sequence[Trial], objective: Objective) -> bytes:
    """A study for each model and round, since their speeds are not comparable."""
    studies = defaultdict(list)
    for trial in trials:
        if trial.samples or trial.status is not Status.OK:
            name = trial.model if trial.round == 1 else f"{trial.model}, round {trial.round}"
            studies[name].append(trial)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "study.db")
        storage = optuna.storages.RDBStorage(f"sqlite:///{path}")
        for name, members in studies.items():
            study = optuna.create_study(storage=storage, study_name=name, direction="maximize")
            study.set_user_attr("objective", objective.value)
            knobs = dict.fromkeys(knob for trial in members for knob in trial.params)
            space: dict[str, BaseDistribution] = {
                knob: CategoricalDistribution([*dict.fromkeys(t.params.get(knob) for t in members)])
                for knob in knobs
            }
            study.add_trials(_frozen(trial, space, objective) for trial in members)
        storage.remove_session()
        storage.engine.dispose()
        return path.read_bytes()


def _frozen(trial: Trial, space: dict[str, BaseDistribution], objective: Objective) -> FrozenTrial:
    states = {Status.OK: TrialState.COMPLETE, Status.PRUNED: TrialState.PRUNED}
    return optuna.trial.create_trial(
        state=states.get(trial.status, TrialState.FAIL),
        value=trial.score(objective) if trial.status is Status.OK else None,
        params={knob: trial.params.get(knob) for knob in space},
        distributions=space,
        user_attrs=trial.model_dump(
            mode="json", include={"id", "label", "phase", "status", "cause"}
        ),
    )
