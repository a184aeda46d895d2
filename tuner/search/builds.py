"""Comparing the FINALs of several builds, in fresh trials that take turns."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.errors import TuneError
from tuner.launches.flags import split_flags
from tuner.records import Change, ComparedBuild, Gain, Objective, Phase, Status, Trial
from tuner.search.executor import Executor, TrialRequest
from tuner.search.pairs import gains_of
from tuner.store.results import summarise

_LOOKS = (2, 3, 4, 6, 8)
"""The rounds after which the comparison may end. Their risk is that of confirmation's looks."""
_NARROW, _TELLING = 1.04, 1.25
"""An interval's top over its bottom: enough for a tie, and enough to say how large a lead is."""


@dataclass(frozen=True)
class Side:
    """One build, with a trial of its FINAL."""

    name: str
    executor: Executor
    final: Trial

    @property
    def trials(self) -> list[Trial]:
        own = (trial for trial in self.executor.trials if trial.phase is Phase.COMPARE)
        return [trial for trial in own if trial.status is Status.OK]

    def time_until(self, count: int) -> None:
        while len(self.trials) < count:
            trial = self.executor.run(TrialRequest(self.final, Phase.COMPARE, self.name))
            if trial.status is not Status.OK:
                raise TuneError(
                    f"The FINAL of {self.name} failed when it was run again: {trial.cause}.",
                    "Free the machine, and carry on with tune resume.",
                )

    @property
    def settings(self) -> dict[str, str]:
        """FINAL's variables and flags, with their values."""
        flags = (flag for flag in split_flags(self.final.command) if flag.name)
        return self.final.env | {flag.name: " ".join(flag.values) or "on" for flag in flags}


def compare_builds(sides: Sequence[Side]) -> list[ComparedBuild]:
    """Time the sides in rounds until each is told from the first, or that is not worth more."""
    first, objective = sides[0], sides[0].executor.job.settings.objective
    for rounds in range(1, _LOOKS[-1] + 1):
        for side in sides if rounds % 2 else reversed(sides):  # So that drift favours none.
            side.time_until(rounds)
        if rounds in _LOOKS:
            gains = (_gains(side, first)[objective] for side in sides[1:])
            if first.executor.seconds_left() < 0 or all(map(_is_settled, gains)):
                break
    return [_compared(side, first) for side in sides]


def _gains(side: Side, first: Side) -> dict[Objective, Gain]:
    return gains_of(first.executor.job, list(zip(side.trials, first.trials, strict=False)))


def _is_settled(gain: Gain) -> bool:
    return gain.high / gain.low < (_NARROW if gain.low <= 1 <= gain.high else _TELLING)


def _compared(side: Side, first: Side) -> ComparedBuild:
    job, old, new = side.executor.job, first.settings, side.settings
    gains, server = {} if side is first else _gains(side, first), job.engine.build.server
    return ComparedBuild(
        folder=side.name,
        server=server.title,
        server_version=server.version,
        result=summarise(side.trials, side.name),
        gain=gains.get(job.settings.objective),
        decode_gain=gains.get(Objective.DECODE) if job.settings.objective.generates else None,
        prefill_gain=gains.get(Objective.PREFILL),
        changes=[
            Change(flag=flag, before=old.get(flag), after=new.get(flag))
            for flag in old | new
            if old.get(flag) != new.get(flag)
        ],
    )
