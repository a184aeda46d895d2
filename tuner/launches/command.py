"""A server's command, as every kind of launch is read."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from tuner.launches.containers.run_line import (
    Contents,
)
from tuner.records import Container
from tuner.system import expand_home


@dataclass(frozen=True)
class Command:
    """A server's program and flags, with the environment and folder that it runs in."""

    program: str | None
    """None if only flags were given."""
    flags: list[str]
    env: dict[str, str] = field(default_factory=dict)
    folder: Path = Path()
    """The folder that relative paths start from."""
    prefix: list[str] = field(default_factory=list)
    """The programs that start it with an affinity, a memory policy or a priority, such as numactl.

    Each is named by its absolute path.
    """
    ram_limit_mib: int | None = None
    """The most memory that its unit lets it use."""
    home: Path | None = field(default=None, compare=False)
    """The home folder of its unit's or container's user, where the server caches models."""
    container: Container | None = None
    """The container that it runs in. The program, flags and folder are then as it sees them."""
    image_env: dict[str, str] = field(default_factory=dict)
    """The variables of that container's image, which `env` overrides."""
    contents: Contents | None = field(default=None, compare=False)
    """That container's run line, and what it starts before any shell or wrapper is followed."""
    service: str | None = field(default=None, compare=False)
    """Its name in a Compose file."""
    scripts: list[Path] = field(default_factory=list, compare=False)
    """The scripts that were read to find it."""
    is_picked: bool = field(default=False, compare=False)
    """Whether --only chose it among several servers."""
    notes: list[str] = field(default_factory=list, compare=False)
    """What the user should be told about how it was read."""

    @property
    def compose_files(self) -> list[Path]:
        return [path for path in self.scripts if self.service and path.suffix in (".yml", ".yaml")]

    @property
    def whole_env(self) -> dict[str, str]:
        """All the variables that the server would have."""
        home = {"HOME": str(self.home)} if self.home else {}
        return {**(self.image_env if self.container else os.environ), **home, **self.env}

    def host_path(self, written: str) -> Path | None:
        """Return where a path in the flags is on this machine, or None if only an image has it."""
        if self.container:
            return self.container.outside(Path(os.path.normpath(self.folder / written)))
        return self.folder.absolute() / expand_home(written)
