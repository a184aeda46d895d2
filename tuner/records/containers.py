"""The container that a server runs in."""

from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path

from tuner.records.base import Record

RunOption = tuple[str, str | None]
"""An option of `docker run` by its long name, and its value if it has one."""


class Runtime(StrEnum):
    """A program that runs containers.

    A run saves no path to it, because root reads run folders that another user can write.
    """

    DOCKER = "docker"
    PODMAN = "podman"


class Mount(Record):
    """A file or folder of this machine, and where a container sees it."""

    source: str
    target: str


class Container(Record):
    """An image, and the options that it is run with."""

    runtime: Runtime
    image: str
    entrypoint: list[str] = []
    """The image's own."""
    options: list[RunOption] = []
    """The mounts, devices, limits and all else that every trial has."""
    serving_options: list[RunOption] = []
    """The name, ports, network and restart policy: in the printed command, never in a trial."""
    left_out: list[str] = []
    """The names of the options that are not saved, such as labels, which can hold a secret."""
    mounts: list[Mount] = []
    """What the options mount."""
    own_paths: list[str] = []
    """The paths that the user's launch names and does not mount. They are the image's."""
    cpus: int | None = None
    """How many CPUs the options let it keep busy, if they limit that."""

    @property
    def title(self) -> str:
        return f"{self.runtime}:{self.image}"

    def outside(self, path: Path) -> Path | None:
        """Return where a path in the container is on this machine, or None if it is not mounted."""
        return _moved(path, ((mount.target, mount.source) for mount in self.mounts))

    def inside(self, path: Path) -> Path | None:
        """Return where a path of this machine is in the container, or None if it is not mounted."""
        return _moved(path, ((mount.source, mount.target) for mount in self.mounts))


def _moved(path: Path, moves: Iterable[tuple[str, str]]) -> Path | None:
    """Return the path with the longest start that `moves` has replaced by its counterpart."""
    deepest_first = sorted(moves, key=lambda move: -len(Path(move[0]).parts))
    found = (Path(to, path.relative_to(at)) for at, to in deepest_first if path.is_relative_to(at))
    return next(found, None)
