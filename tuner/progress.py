"""How the lower layers tell the user what is happening without printing."""

from collections.abc import Sequence
from pathlib import Path

from tuner.records import JobSpec, Manifest, Progress, Trial, TrialSpec, VramPeak


class Listener:
    """Receives the events of a run, and ignores them. A display overrides those that it shows."""

    is_watched = False
    """Whether someone is at a terminal, and so can be asked to do something."""
    warnings: Sequence[str] = ()
    """What the user has been warned of, for a report to repeat."""

    def say(self, message: str) -> None: ...

    def warn(self, message: str) -> None: ...

    def downloading(self, what: str, done_bytes: int, total_bytes: int) -> None: ...

    def run_started(self, folder: Path, resume_line: str) -> None: ...

    def job_started(self, manifest: Manifest, job: JobSpec) -> None: ...

    def trial_started(self, spec: TrialSpec, seconds_left: float) -> None:
        """Report a new trial. `seconds_left` is infinite until it can be estimated."""

    def trial_running(
        self, spec: TrialSpec, progress: Progress, vram: Sequence[VramPeak]
    ) -> None: ...

    def trial_lost(self, spec: TrialSpec) -> None: ...

    def trial_finished(self, trial: Trial, best: Trial | None) -> None: ...


class Notices(Listener):
    """A listener that keeps each distinct warning, for a summary."""

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings = [*self.warnings, message]
