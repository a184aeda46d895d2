"""Changes a service's files, and restores them if the service then does not answer."""

import contextlib
import difflib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tuner import system
from tuner.accounts import is_root
from tuner.engines import engine_of
from tuner.engines.base import Engine
from tuner.errors import BadInput, TuneError
from tuner.launches.served import ServedCommand
from tuner.launches.unit import DROP_IN, Unit, parse_unit, service_settings
from tuner.progress import Listener
from tuner.records import Serves
from tuner.services.health import require_answer, require_command
from tuner.services.pause import needed
from tuner.services.systemctl import Service
from tuner.services.units import MARK
from tuner.store.config_run import ConfigRun
from tuner.store.files import replace_file
from tuner.store.stored import StoredRun


@dataclass(frozen=True)
class File:
    """The text and permissions of a file."""

    text: str
    mode: int = 0o644
    owner: tuple[int, int] | None = field(default=None, compare=False)
    """The user and group ids to keep, when root rewrites someone else's file."""


Files = Mapping[Path, File | None]
"""The files to write, by path. None means that the file is to be removed."""


@dataclass(frozen=True)
class Installation:
    """A service, and the folder in which tune writes its unit or drop-in."""

    engine: Engine
    service: Service
    folder: Path
    models: Sequence[tuple[Serves, str | None]]
    """What the service must answer: each kind of request, with the model to name in it."""

    @classmethod
    def of(
        cls, run: StoredRun | ConfigRun, service: Service, folder: Path | None
    ) -> "Installation":
        """Return a run's installation in `folder`, or else in systemd's usual folder for it."""
        manifests = [each.manifest for each in run.runs if each.finals() or each is run]
        is_config = isinstance(run, ConfigRun)
        models = [(m.request.serves, m.jobs[0].name if is_config else None) for m in manifests]
        system_folders, user_folders = system.unit_folders()
        default = user_folders[0] if service.user else system_folders[0]
        return cls(
            engine_of(run.runs[0].manifest),
            service,
            folder.expanduser().absolute() if folder else default,
            models,
        )

    @property
    def unit(self) -> Path:
        return self.folder / self.service.name

    @property
    def drop_in(self) -> Path:
        return self.folder / f"{self.service.name}.d" / DROP_IN

    @property
    def previous(self) -> Path:
        """The backup of the drop-in that the last deploy replaced."""
        return self.drop_in.with_suffix(".previous")

    @property
    def secrets(self) -> Path:
        """The private file of the keys that the owner's command spells out."""
        return self.drop_in.with_suffix(".env")

    @property
    def check_script(self) -> Path:
        """The script that looks for the owner's edits before each start."""
        return self.drop_in.with_suffix(".sh")

    @property
    def check_unit(self) -> Path:
        return self.folder / self.service.sibling("-tune-check.service").name

    @property
    def set_aside(self) -> Path:
        """Where the check moves the drop-in when it finds an edit."""
        return self.drop_in.with_suffix(".outdated")

    @property
    def overlay_paths(self) -> list[Path]:
        """The drop-in, and every file that goes with it."""
        beside = (self.previous, self.set_aside, self.secrets, self.check_script, self.check_unit)
        return [self.drop_in, *beside]

    @property
    def previous_config(self) -> Path:
        """The backup of the config of many models that the last deploy rewrote."""
        return self.drop_in.with_name("config.previous")

    @property
    def undone_config(self) -> Path:
        """The backup of the config that the last rollback replaced, which may hold later edits."""
        return self.drop_in.with_name("config.undone")

    def in_effect(self) -> Unit:
        """Return the unit with all its drop-ins applied."""
        return self._parsed(text for _, text in self.service.files())

    def without_our_drop_in(self) -> Unit:
        """Return the unit as its owner wrote it. Raise BadInput if a drop-in overrides tune's."""
        files = self.service.files()
        for path, text in files:
            wins = path.endswith(".conf") and Path(path).name > DROP_IN
            if wins and "ExecStart" in service_settings(text):
                raise BadInput(f"{path} would override tune's drop-in.", "Give it an earlier name.")
        return self._parsed(text for path, text in files if Path(path).name != DROP_IN)

    def check_writable(self) -> None:
        for path in (self.unit, self.drop_in):
            nearest = next(folder for folder in path.parents if folder.exists())
            if not os.access(nearest, os.W_OK):
                remedy = "Run this as root, or give --user for a unit of your own."
                raise BadInput(f"You may not write to {nearest}.", remedy)

    def check_is_searched(self) -> None:
        """Raise BadInput if systemd would not read a unit or drop-in in the folder."""
        if self.folder.resolve() not in (path.resolve() for path in self.service.unit_folders()):
            raise BadInput(
                f"systemd does not look for {self.service.name} in {self.folder}.",
                "Leave out --unit-dir, or give a folder that systemd-analyze unit-paths lists.",
            )

    def switch(
        self,
        files: Files,
        deadline_s: float,
        listener: Listener,
        *,
        start: bool,
        launch: ServedCommand | None = None,
        enable: Sequence[Service] = (),
        dependents: Sequence[str] = (),
    ) -> None:
        """Write the files, `restart` if `start`, and enable units. On a failure, undo it all."""
        before = {path: read_file(path) for path in files}
        was_wanted = self.service.settled_state().should_be_running
        running = self.service.running_dependents() if was_wanted else []
        try:
            self.write(files)
            if start:
                self.restart(deadline_s, [*running, *dependents], listener, launch)
            for unit in enable:
                unit.do("enable")
                if unit.name.endswith(".timer"):
                    unit.do("restart")
        except (TuneError, OSError, KeyboardInterrupt) as error:
            new = [unit for unit in enable if not before.get(self.folder / unit.name)]
            outcome = self._restore(before, new, stop=not was_wanted)
            if was_wanted and not self.service.is_shutting_down():
                outcome += self._start_as_it_was(deadline_s, running, listener)
            if isinstance(error, KeyboardInterrupt):
                raise KeyboardInterrupt(f"{outcome}.") from None
            cause = error.cause if isinstance(error, TuneError) else f"{error}."
            raise TuneError(cause, f"{outcome}. See {self.service.journal}.") from error

    def write(self, files: Files) -> None:
        """Write or remove each file, and make systemd reload."""
        for path, file in files.items():
            if file:
                write_file(path, file)
            else:
                path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # The folder is removed only if it is empty.
            self.drop_in.parent.rmdir()
        self.service.reload_files()

    def restart(
        self,
        deadline_s: float,
        dependents: Sequence[str],
        listener: Listener,
        launch: ServedCommand | None = None,
    ) -> None:
        """Restart the service, and then start its dependents.

        Raise TuneError unless it gives a completion in time, from a process that runs `launch`.
        """
        with needed(self.service):
            self.service.start("restart")
            command = self.in_effect().command
            require_answer(self.engine, self.service, command, deadline_s, self.models)
            if launch:
                require_command(self.service, launch, command)
            self.service.start_dependents(dependents, listener)

    def _parsed(self, texts: Iterable[str]) -> Unit:
        return parse_unit("\n".join(texts), self.service.name, user=self.service.user)

    def _restore(self, before: Files, new: Sequence[Service], *, stop: bool) -> str:
        """Take away the `new` units and put back the files. Return a clause on the outcome."""
        for unit in new:
            _try(unit, "disable")
            _try(unit, "stop")
        if stop:
            _try(self.service, "stop")
        try:
            self.write({path: file for path, file in before.items() if read_file(path) != file})
        except (TuneError, OSError) as error:
            return f"What was there may not be wholly restored ({error})"
        return "What was there is restored"

    def _start_as_it_was(
        self, deadline_s: float, dependents: Sequence[str], listener: Listener
    ) -> str:
        """Start the service and its dependents. Return a clause on whether it answers."""
        try:
            self.restart(deadline_s, dependents, listener)
        except TuneError as error:
            _try(self.service, "start", "--no-block")
            self.service.start_dependents(dependents, listener)
            return f", but {self.service.name} may be DOWN: {error.cause.rstrip('.')}"
        return f", and {self.service.name} answers"


def read_file(path: Path) -> File | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        status = path.stat()
        return File(
            path.read_bytes().decode(), status.st_mode & 0o777, (status.st_uid, status.st_gid)
        )
    return None


def write_file(path: Path, file: File) -> None:
    """Write the file with exactly its mode, whatever the umask.

    The service's user must be able to read what is not private.
    """
    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o755)
    replace_file(path, file.text, file.mode)
    path.chmod(file.mode)
    if file.owner and is_root():
        os.lchown(path, *file.owner)


def is_ours(path: Path) -> bool:
    """Return True if tune wrote the file."""
    return system.read_or_empty(path).startswith(MARK)


def differences(files: Files) -> Iterator[str]:
    """Yield a unified diff for each file that would change, except backups and private files."""
    for path, file in files.items():
        if path.suffix in (".previous", ".outdated", ".env", ".sh"):
            continue
        old, new = (each.text.split("\n")[:-1] if each else [] for each in (read_file(path), file))
        names = [str(path) if lines else os.devnull for lines in (old, new)]
        if old != new:
            yield "\n".join(difflib.unified_diff(old, new, names[0], names[1], lineterm=""))


def _try(service: Service, verb: str, *options: str) -> None:
    with contextlib.suppress(TuneError):
        service.do(verb, *options)
