"""What the rest of tune needs from a launcher."""

import contextlib
import hashlib
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Protocol

from tuner.records import Container


class Variables(ChainMap[str, str]):
    """A server's whole environment: the variables that tune states, over those that it passes on.

    A container is given only the stated ones, since it has an environment of its own. `unset`
    names those that it must lose.
    """

    def __init__(
        self,
        stated: Mapping[str, str],
        inherited: Mapping[str, str] = {},
        unset: Collection[str] = (),
    ) -> None:
        super().__init__(dict(stated), {k: v for k, v in inherited.items() if k not in unset})
        self.stated, self.unset = stated, [name for name in unset if name not in stated]


class ServerProcess(Protocol):
    """A running server, as a trial watches and stops it."""

    def exit_code(self, wait_s: float = 0) -> int | None: ...
    def pids(self) -> list[int]: ...
    def ram_mib(self) -> int: ...
    def cpu_s(self) -> float: ...
    def is_stopped(self) -> bool: ...
    def ask_to_stop(self, grace_s: float) -> None: ...


class Launcher(Protocol):
    """A way of running an engine's programs, and of telling one build of them from another.

    A command names its program as the server sees it, and every other path as tune does.
    """

    @property
    def container(self) -> Container | None: ...

    def start(
        self, argv: Sequence[str], env: Variables, log: IO[bytes]
    ) -> contextlib.AbstractContextManager[ServerProcess]:
        """Run a server for the length of the block. It ends even if tune is killed."""

    def run(self, argv: Sequence[str], env: Variables, timeout_s: float) -> tuple[int | None, str]:
        """Run a short command. Return its exit code, or None if it hung, and its output."""

    def can_run(self, program: Path) -> bool: ...

    def host_path(self, path: Path) -> Path | None:
        """Return where tune finds a path of the server's, or None if it cannot read it."""

    def server_path(self, path: Path) -> Path:
        """Return where the server finds a path of tune's."""

    def cpus(self, prefix: Sequence[str]) -> int | None:
        """Return how many CPUs a server may use, if it or a `prefix` such as taskset limits it."""

    def fingerprint(self, files: Sequence[Path]) -> str:
        """Return a hash of the content of a build, of which tune can read these files."""

    def stamp(self, files: Sequence[Path]) -> str:
        """Return a hash that is quick to take, and changes whenever the fingerprint could have."""


def short_hash(parts: Iterable[str]) -> str:
    return hashlib.sha256("".join(parts).encode(errors="replace")).hexdigest()[:16]
