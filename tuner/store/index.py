"""The runs that this user has made, wherever their folders are."""

import contextlib
import hashlib
import os
from datetime import datetime
from pathlib import Path

from platformdirs import user_state_path

from tuner.errors import BadInput
from tuner.store.builds_run import BuildsRun, read_builds
from tuner.store.config_run import ConfigRun, read_any_run
from tuner.store.files import RUNS
from tuner.store.stored import MANIFEST, MANIFESTS, StoredRun

AnyRun = StoredRun | ConfigRun | BuildsRun


def read_whole(path: Path) -> AnyRun:
    """Return a view of a run folder, even of one that compares builds."""
    return read_builds(path) or read_any_run(path)


def remember(run: Path) -> None:
    """Note where a run is. Each has a file of its own, so that tunes side by side need no lock."""
    name = os.fsencode(run.resolve())
    with contextlib.suppress(OSError):  # A service may have no home, and the run needs none.
        _index().mkdir(parents=True, exist_ok=True)
        (_index() / hashlib.sha256(name).hexdigest()).write_bytes(name)


def known_runs() -> tuple[list[AnyRun], list[BadInput]]:
    """Return the noted runs and those in ./runs, oldest first, and why any cannot be read."""
    noted = (Path(os.fsdecode(entry.read_bytes())) for entry in _index().glob("*"))
    runs, faults, here = [], [], Path.cwd()
    for path in sorted({path.resolve() for path in (*noted, *RUNS.glob("*"))}):
        if any(os.access(path / name, os.F_OK) for name in MANIFESTS):
            shown = path.relative_to(here) if path.is_relative_to(here) else path
            try:
                runs.append(read_whole(shown))
            except BadInput as fault:
                faults.append(fault)
    parts = {part.path for run in runs if not isinstance(run, StoredRun) for part in run.runs}
    return sorted((run for run in runs if run.path not in parts), key=_began), faults


def latest_run() -> Path:
    """Return the folder of the run that began last.

    A run that cannot be read may be that one, so nothing is guessed while there is such a run.
    """
    runs, faults = known_runs()
    if faults:
        raise BadInput(f"The latest run is not known. {faults[0].cause}", "Name the run's folder.")
    if not runs:
        raise BadInput("tune knows of no run.", "Name the run's folder, or begin one with tune.")
    return runs[-1].path


def _began(run: AnyRun) -> tuple[datetime, float]:
    """Return when a run began. That is kept to the second, so the file's time breaks a tie."""
    first = run.runs[0]
    return datetime.fromisoformat(first.manifest.created), (first.path / MANIFEST).stat().st_mtime


def _index() -> Path:
    return user_state_path("llama-launch-tuner", appauthor=False) / "runs"
