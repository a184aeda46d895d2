"""The input of a search: one job, and for a retune, what the last round found."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.engines.base import EngineJob
from tuner.records import Candidate, JobSpec, Params, Probe, RunSettings, Status, Trial
from tuner.space.knobs import KvCache
from tuner.space.search_space import SearchSpace


@dataclass(frozen=True)
class WarmStart:
    """The result of the last good round. It guides a retune's search, but is never reported."""

    params: Params
    choices: Params
    """The current settings, and the point that they came from, adapted to this build."""
    scores: Sequence[float]
    """The scores of the current settings' trials in that round."""
    kl: float | None
    reference: Trial | None
    """The trial that recorded the last good build's output."""
    trials: Sequence[Trial]


@dataclass(frozen=True)
class TuningJob:
    """One model at one context, ready to be searched."""

    engine: EngineJob
    warm_start: WarmStart | None = None
    search_until: int | None = None
    """How many search trials the round is to have, if the user has asked for more."""
    neighbours: Sequence[Trial] = ()
    """The same model's trials at other contexts, which teach about its memory and its caches."""

    @property
    def spec(self) -> JobSpec:
        return self.engine.spec

    @property
    def settings(self) -> RunSettings:
        return self.engine.manifest.request

    @property
    def space(self) -> SearchSpace:
        return self.engine.space

    @property
    def on_gpu(self) -> bool:
        return bool(self.engine.manifest.hardware.gpus)

    @property
    def last_build(self) -> Probe | None:
        """The reference output of the last good build."""
        reference = self.warm_start.reference if self.warm_start else None
        return reference.probe if reference else None

    def kv_cache(self, params: Params) -> KvCache:
        return self.engine.traits(params).kv_cache

    def label(self, candidate: Candidate) -> str:
        """Return the name of a trial's configuration, or a name for a new one."""
        return candidate.label if isinstance(candidate, Trial) else self.engine.label(candidate)

    def is_same(self, one: Candidate, other: Candidate) -> bool:
        """Return True if two candidates make the server do the same thing."""
        return self.space.identity(one.params) == self.space.identity(other.params)


def sound_reference(trials: Sequence[Trial]) -> Trial | None:
    """Return the last of the trials that recorded a reference output and passed its own check."""
    sound = (trial for trial in reversed(trials) if trial.status is not Status.BAD_OUTPUT)
    return next((trial for trial in sound if trial.probe), None)
