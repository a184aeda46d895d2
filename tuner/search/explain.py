"""Sharing FINAL's gain among the flags that it changes."""

import numpy as np

from tuner.records import Explanation, Gain, Params, Trial
from tuner.regression import Array
from tuner.search.job import TuningJob
from tuner.search.model import objective_weights
from tuner.search.ranking import Ranking


def explain(
    ranking: Ranking, final: Trial, baseline: Trial | None, gain: Gain | None
) -> Explanation:
    """Return how FINAL differs from the baseline. Shares and causes need a confirmed `gain`."""
    wording = ranking.job.engine.wording
    if not baseline:
        return Explanation(limit=wording.limit(final))
    changes, causes = wording.changes(baseline.params, final.params), []
    if gain and changes:
        speeds = ranking.model.forecast([final]).speeds[:, 0]
        # Where the objective only tied, it was prefill that won.
        weights = objective_weights(ranking.job, speeds) if gain.low > 1 else np.array([0.0, 1.0])
        effects = {
            name: max(0, _effect(ranking, name, baseline, final, weights)) for name in changes
        }
        if total := sum(effects.values()):
            shares = {name: round(effect / total, 2) for name, effect in effects.items()}
            order = sorted(changes, key=lambda name: -shares[name])
            changes = {n: changes[n].model_copy(update={"share": shares[n]}) for n in order}
            causes = wording.causes(baseline, final, shares)
    return Explanation(changes=list(changes.values()), causes=causes, limit=wording.limit(final))


def _effect(ranking: Ranking, name: str, baseline: Trial, final: Trial, weights: Array) -> float:
    """Return the log speed that the model of speed credits to one knob.

    That is the mean of adding it to the baseline and of taking it from FINAL, so that knobs which
    pay only together share their gain. A mix need not fit in memory, but must be one that can run.
    """
    gains = []
    for start, source, sign in ((baseline, final, 1), (final, baseline, -1)):
        if mixed := _with_knob_of(ranking.job, start.params, source.params, name):
            forecast = ranking.model.forecast([start, start.model_copy(update={"params": mixed})])
            gains.append(sign * float(forecast.against(0, weights)[0][1]))
    return sum(gains) / max(1, len(gains))


def _with_knob_of(job: TuningJob, params: Params, source: Params, name: str) -> Params | None:
    """Return the params with one knob as `source` has it, or None if that cannot run.

    Knobs that must follow it come from `source` too, as a split follows the choice of GPUs.
    """
    space, changes = job.space, job.engine.wording.changes
    alone = space.normalize({**params, name: source.get(name)})
    names = changes(params, alone).keys() if alone else {name}
    mixed = space.normalize({**params, **{each: source.get(each) for each in names}})
    return mixed if mixed and names and names.isdisjoint(changes(mixed, source)) else None
