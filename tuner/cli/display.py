"""Progress on stderr: a live panel in a terminal, and plain lines anywhere else."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tuner.cli.output import printable, write_line
from tuner.progress import Listener
from tuner.records import (
    DEFAULT_ENGINE,
    JobSpec,
    Manifest,
    Objective,
    Phase,
    Progress,
    Stage,
    Status,
    Trial,
    TrialSpec,
    VramPeak,
)
from tuner.report.phrases import (
    closeness,
    hardware_lines,
    in_flags,
    job_line,
    score_text,
    server_line,
    wrap,
)
from tuner.units import MIB, format_duration

_REFRESHES_PER_S = 2  # Drawing takes CPU from the server that is being timed.
_PLAIN_DOWNLOAD_STEPS = 4
_MOST_TRIALS_SHOWN = 12
_UNNAMED_PHASES = (Phase.BASELINE, Phase.SEARCH, Phase.REFERENCE, Phase.RUNG)
"""The phases that a trial's title leaves out, because its label makes them clear."""


class PlainDisplay(Listener):
    """A display that prints progress as plain lines, for a pipe or a log."""

    def __init__(self) -> None:
        self.resume_command: str | None = None
        self._seen: set[object] = set()
        self._ends_at = math.inf
        self._has_several_jobs = False
        self._objective = Objective.DECODE
        self._engine = DEFAULT_ENGINE

    def say(self, message: str) -> None:
        self._line(message)

    def warn(self, message: str) -> None:
        if self._is_new(message):  # Several models can give rise to the same notice.
            self.warnings = [*self.warnings, message.strip()]
            self._line(f"note: {message.strip()}", "yellow")

    def downloading(self, what: str, done_bytes: int, total_bytes: int) -> None:
        step = _PLAIN_DOWNLOAD_STEPS * done_bytes // max(1, total_bytes)
        if total_bytes > 10 * MIB and step and self._is_new((what, step)):
            self._line(_download_text(what, done_bytes, total_bytes))

    def run_started(self, folder: Path, resume_line: str) -> None:
        self.resume_command = resume_line
        self._line(f"Run folder: {folder}")

    def job_started(self, manifest: Manifest, job: JobSpec) -> None:
        self._has_several_jobs = len(manifest.jobs) > 1
        self._objective = manifest.request.objective
        self._engine = manifest.server.engine
        if self._is_new((manifest.server.fingerprint, manifest.hardware.fingerprint)):
            self._line("\n".join([server_line(manifest), *hardware_lines(manifest.hardware)]))
        self._line(job_line(manifest, job), "bold")

    def trial_started(self, spec: TrialSpec, seconds_left: float) -> None:
        self._ends_at = time.monotonic() + seconds_left
        self._line(f"{self._title(spec)}{self._time_left(' (up to {} left)')}")

    def trial_finished(self, trial: Trial, best: Trial | None) -> None:
        parts = [_outcome(trial, self._objective)]
        peaks = [peak for peak in trial.vram if peak.used is not None]
        if not trial.worker:
            parts += [f"GPU {peak.gpu} {peak.used} MiB" for peak in peaks]
        elif peaks:  # The peaks have this machine's GPU numbers, which are not the worker's.
            parts.append(f"VRAM {'+'.join(str(peak.used) for peak in peaks)} MiB")
        if best:
            parts.append(f"best {self._score(best)} (trial {best.id})")
        # Where trials run side by side, the line above may be another trial's.
        lead = f"{self._title(trial)}: " if trial.worker else "  "
        self._line(lead + ", ".join(parts))

    def trial_lost(self, spec: TrialSpec) -> None:
        self._line(f"{self._title(spec)}: lost with its worker", "yellow")

    def _title(self, spec: TrialSpec) -> str:
        where = f" on {spec.worker}" if spec.worker else ""
        model = f"{spec.job} " if spec.worker and self._has_several_jobs else ""
        phase = "" if spec.phase in _UNNAMED_PHASES else f"{spec.phase} "
        return f"Trial {spec.id}{where}, {model}{phase}{in_flags(spec.label, self._engine)}"

    def _score(self, trial: Trial) -> str:
        return score_text(self._objective, trial.score(self._objective))

    def _time_left(self, template: str) -> str:
        """Return `template` with the time left filled in, or "" if there is no estimate."""
        left = self._ends_at - time.monotonic()
        return template.format(format_duration(left)) if 0 < left < math.inf else ""

    def _is_new(self, event: object) -> bool:
        """Record the event, and return True if it had not been seen before."""
        new = event not in self._seen
        self._seen.add(event)
        return new

    def _line(self, text: str, style: str = "") -> None:
        write_line(sys.stderr, text)


class LiveDisplay(PlainDisplay):
    """A display that prints finished trials above a live panel of the running ones."""

    is_watched = True

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._download: tuple[str, int, int] | None = None
        self._running: dict[int, tuple[TrialSpec, Stage, Sequence[VramPeak]]] = {}
        self._best: Trial | None = None

    def downloading(self, what: str, done_bytes: int, total_bytes: int) -> None:
        self._download = (what, done_bytes, total_bytes) if done_bytes < total_bytes else None

    def job_started(self, manifest: Manifest, job: JobSpec) -> None:
        self._download = self._best = None
        super().job_started(manifest, job)

    def trial_started(self, spec: TrialSpec, seconds_left: float) -> None:
        self._ends_at = time.monotonic() + seconds_left
        self._running[spec.id] = spec, Stage.LOAD, ()

    def trial_running(self, spec: TrialSpec, progress: Progress, vram: Sequence[VramPeak]) -> None:
        self._running[spec.id] = spec, progress.stage, vram

    def trial_lost(self, spec: TrialSpec) -> None:
        self._running.pop(spec.id, None)
        super().trial_lost(spec)

    def trial_finished(self, trial: Trial, best: Trial | None) -> None:
        self._running.pop(trial.id, None)
        self._best = best
        style = "red" if trial.status.failed else "dim" if trial.status is Status.PRUNED else ""
        self._line(f"{self._title(trial)}: {_outcome(trial, self._objective)}", style)

    def panel(self) -> RenderableType:
        bars = Table.grid(padding=(0, 2))
        if download := self._download:
            bars.add_row(_bar(*download[1:]), Text(_download_text(*download)))
            return bars
        running = list(self._running.copy().values())
        for peak in running[0][2] if len(running) == 1 else ():
            if peak.used is not None and peak.total:
                figures = f"{peak.used} of {peak.total} MiB"
                bars.add_row(f"GPU {peak.gpu}", _bar(peak.used, peak.total), figures)
        lines = [f"{self._title(spec)}: {stage}" for spec, stage, _ in running[:_MOST_TRIALS_SHOWN]]
        if more := running[_MOST_TRIALS_SHOWN:]:
            lines.append(f"and {len(more)} more")
        if (best := self._best) and not (best.worker and self._has_several_jobs):
            lines.append(f"Best so far: {self._score(best)} ({in_flags(best.label, self._engine)})")
        lines.append(self._time_left("Time left: up to {}"))
        return Group(Text(printable("\n" + "\n".join(filter(None, lines))), "cyan"), bars)

    def _line(self, text: str, style: str = "") -> None:
        with contextlib.suppress(OSError):
            lines = printable(text).split("\n")
            wrapped = "\n".join(wrap(line, "", "  ", self._console.width) for line in lines)
            self._console.print(Text(wrapped, style), soft_wrap=True)


@contextlib.contextmanager
def progress_display() -> Iterator[Listener]:
    """Yield the display that suits stderr. On an interrupt, add how to resume to its message."""
    console = Console(stderr=True)
    try:
        with contextlib.ExitStack() as stack:
            display = PlainDisplay()
            if sys.stderr.isatty() and not console.is_dumb_terminal:
                display = live_display = LiveDisplay(console)
                live = Live(
                    console=console,
                    get_renderable=live_display.panel,
                    refresh_per_second=_REFRESHES_PER_S,
                    transient=True,
                    redirect_stdout=False,
                )
                live.start()
                stack.callback(_stop, live)
            yield display
    except KeyboardInterrupt:
        if not (command := display.resume_command):
            raise
        raise KeyboardInterrupt(f"The finished trials are kept. Carry on with {command}") from None


def _stop(live: Live) -> None:
    with contextlib.suppress(OSError):  # The terminal may have closed.
        live.stop()


def _outcome(trial: Trial, objective: Objective) -> str:
    if trial.status is not Status.OK:
        return f"{trial.status}, {trial.cause}"
    parts = [score_text(objective, trial.score(objective))] if trial.samples else []
    if trial.generated:
        others = {
            Objective.DECODE: f"decode {trial.decode_tps:.1f}",
            Objective.PREFILL: f"prefill {trial.prefill_tps:.0f}",
        }
        parts += [text for speed, text in others.items() if speed is not objective]
    if trial.kl is not None:
        parts.append(closeness(trial.kl, objective))
    if trial.full_context and trial.phase is not Phase.RUNG:
        parts.append(f"{trial.full_context.decode_tps:.1f} tok/s when full")
    return ", ".join(parts) or "done"


def _bar(done: int, total: int) -> ProgressBar:
    return ProgressBar(total=total, completed=done, width=30)


def _download_text(what: str, done_bytes: int, total_bytes: int) -> str:
    return f"{what}: {done_bytes // MIB} of {total_bytes // MIB} MiB"
