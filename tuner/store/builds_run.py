"""The folder of a run that compares builds. Each build has an ordinary run folder in it."""

import os
from pathlib import Path

from tuner.records import Builds
from tuner.store.stored import BUILDS_MANIFEST, read_listing, read_run


class BuildsRun:
    """A read-only view of the folder."""

    def __init__(self, path: Path, manifest: Builds) -> None:
        self.path = path
        self.manifest = manifest
        self.runs = [read_run(path / Path(folder).name) for folder in manifest.folders]

    @property
    def awaits_comparison(self) -> bool:
        """Whether at least two builds have a FINAL, and have not been compared."""
        return not self.manifest.compared and sum(bool(run.finals()) for run in self.runs) > 1


def read_builds(path: Path) -> BuildsRun | None:
    """Return a view of the folder, or None if it is not one that compares builds."""
    if not os.access(path / BUILDS_MANIFEST, os.F_OK):
        return None
    return BuildsRun(path, read_listing(path / BUILDS_MANIFEST, Builds))
