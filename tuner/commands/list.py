"""tune list: the runs that there are, and how each ended."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tuner.progress import Listener
from tuner.records import Gain
from tuner.store.builds_run import BuildsRun
from tuner.store.index import known_runs
from tuner.store.stored import StoredRun


@dataclass(frozen=True)
class Entry:
    """One model of one run."""

    run: Path
    created: str
    model: str
    verdict: str
    """FINAL's verdict, or else "ladder" or "unfinished"."""
    gain: Gain | None = None


def list_runs(listener: Listener) -> list[Entry]:
    runs, faults = known_runs()
    for fault in faults:
        listener.warn(str(fault))
    return [
        entry
        for whole in runs
        for run in whole.runs
        for entry in _entries(run.path if isinstance(whole, BuildsRun) else whole.path, run)
    ]


def _entries(path: Path, run: StoredRun) -> Iterator[Entry]:
    created, unfinished = run.manifest.created, {job.model_name for job in run.unfinished_jobs()}
    for model, job in {job.model_name: job for job in run.manifest.jobs}.items():
        if model in unfinished:
            yield Entry(path, created, model, "unfinished")
        elif not run.manifest.is_ladder and (final := run.final(job)):
            yield Entry(path, created, model, final.verdict, final.confirmed_gain)
        else:
            yield Entry(path, created, model, "ladder")
