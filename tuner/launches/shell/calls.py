"""What reading a script finds: the programs that it would start, and the files that it touches."""

from dataclasses import dataclass, field
from pathlib import Path

from tuner.launches.shell.values import MAX_FILE_BYTES
from tuner.text import read_text


@dataclass(frozen=True)
class Call:
    """A program that would be started. Any of its texts may hold marks."""

    words: list[str]
    env: dict[str, str]
    """The variables that the launch itself exports."""
    inherited: dict[str, str]
    """The other variables that the program would have."""
    folder: str
    prefix: list[list[str]] = field(default_factory=list)
    """Each command, such as numactl with its options, that it would be started through."""
    cpus: int | None = None
    """The number of CPUs that it is confined to."""
    place: str = ""
    written: str = ""
    """The program's name before it was expanded."""
    service: str | None = None
    """Its name in a Compose file."""
    branch: str = ""
    """The mark of a condition that decides whether it is started."""
    spoiled: str = ""
    """The mark of something that may have changed any variable."""
    is_last: bool = False
    """Whether it takes the shell's place."""


@dataclass
class Trace:
    """What has been seen so far, in a script and in those that it starts."""

    files: list[Path] = field(default_factory=list)
    written: set[Path] = field(default_factory=set)
    """The paths that a skipped command or a redirection names."""
    overwritten: set[Path] = field(default_factory=set)
    """The targets of redirections."""
    has_server: bool = False
    steps: int = 0

    def read(self, path: Path) -> str:
        text = read_text(path, MAX_FILE_BYTES)
        if path not in self.files:
            self.files.append(path)
        return text
