"""The search's lab in a real run: every trial goes through the run folder."""

import time
from collections.abc import Sequence

from tuner.errors import TuneError
from tuner.llamacpp.fingerprints import is_unchanged
from tuner.llamacpp.flags import with_derived
from tuner.progress import Listener
from tuner.records import Boot, Candidate, Phase, Trial
from tuner.runners import Orders, Runner
from tuner.search.schedule import remaining_s
from tuner.search.standings import Standings
from tuner.store.folder import RunFolder
from tuner.workflows.preparation import Prepared


class RecordingLab:
    def __init__(
        self,
        prepared: Prepared,
        runner: Runner,
        folder: RunFolder,
        seconds_left: float,
        listener: Listener,
        later_s: float | None = None,
    ) -> None:
        """`later_s` is what a ladder expects to take from now on."""
        self._problem = prepared.problem
        self._renderer = prepared.renderer
        self._round = prepared.round
        self._runner = runner
        self._ladder_ends = None if later_s is None else time.monotonic() + later_s
        self._folder = folder
        self._deadline = time.monotonic() + seconds_left
        self.listener = listener
        self.budget_s = seconds_left + sum(trial.duration_s for trial in self.trials)

    @property
    def trials(self) -> Sequence[Trial]:
        return self._folder.trials_of(self._problem.job, self._round)

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def run(self, candidate: Candidate, phase: Phase, label: str, orders: Orders) -> Trial:
        boot = Boot(
            id=self._folder.next_id(),
            model=self._problem.job.model,
            round=self._round,
            phase=phase,
            label=label,
            params=with_derived(candidate.params),
            choices=candidate.choices,
            estimate=candidate.estimate,
            predicted_vram_mib=candidate.predicted_vram_mib,
            build=self._unchanged_build(),
            command=self._renderer.command(candidate.params),
            env=self._renderer.env(candidate.params),
        )
        expected_s = remaining_s(self._problem, self.trials, phase)
        if self._ladder_ends is not None:
            expected_s = max(0, self._ladder_ends - time.monotonic())
        self.listener.trial_started(boot, min(self.seconds_left(), expected_s or float("inf")))
        with self._folder.in_flight(boot):
            trial = self._runner.measure(boot, orders)
            self._folder.add(trial)
        leader = Standings(self._problem, self.trials).leader
        self.listener.trial_finished(trial, leader.trial if leader else None)
        return trial

    def _unchanged_build(self) -> str:
        """An upgrade can land in the middle of a run."""
        server = self._renderer.build.server
        if not is_unchanged(server):
            raise TuneError(
                f"{server.command[0]} changed during the run, and two builds cannot be compared.",
                "Start a new run, or put the earlier build back and resume this one.",
            )
        return server.fingerprint
