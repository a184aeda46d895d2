"""Creating, locking and updating a run folder."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from tuner import system
from tuner.errors import BadInput
from tuner.records import FORMAT_VERSION, Boot, Final, Job, Manifest, Prompt, Record, Texts, Trial
from tuner.space.files import dump_space, load_space
from tuner.space.knobs import Space
from tuner.store.files import append_trial, recover_trials, replace_file
from tuner.store.results import ResultsLog

_LOCK = ".lock"
_MANIFEST = "run.json"
_JOURNAL = "trials.jsonl"
_IN_FLIGHT = "in-flight.json"
_PROMPTS = "prompts.jsonl"
_CHECK_TEXT = "check.txt"


class InFlight(Record):
    """Written before each launch and removed after it, so that only a sudden death leaves it."""

    boot: Boot
    host_boot_id: str


class RunFolder:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self.logs = path / "logs"
        self.logs.mkdir(exist_ok=True)
        self._log = ResultsLog(manifest.jobs)
        self.trials, self.was_torn = recover_trials(path / _JOURNAL)

    @property
    def texts(self) -> Texts:
        lines = (self.path / _PROMPTS).read_bytes().splitlines()
        return Texts(
            prompts=[Prompt.model_validate_json(line) for line in lines],
            check=(self.path / _CHECK_TEXT).read_text(encoding="utf-8"),
        )

    def space(self, job: Job) -> Space:
        return load_space(str(_file_for(self.path, self.manifest, job, "space.yaml")))

    def trials_of(self, job: Job) -> list[Trial]:
        return [trial for trial in self.trials if trial.model == job.model]

    def next_id(self) -> int:
        return max((trial.id for trial in self.trials), default=0) + 1

    def final(self, job: Job) -> Final | None:
        path = _file_for(self.path, self.manifest, job, "final.json")
        with contextlib.suppress(FileNotFoundError, ValidationError):  # The trials can rebuild it.
            return Final.model_validate_json(path.read_bytes())
        return None

    def finals(self) -> list[Final]:
        return [final for job in self.manifest.jobs if (final := self.final(job))]

    def add(self, trial: Trial) -> None:
        append_trial(self.path / _JOURNAL, trial)
        self.trials.append(trial)
        self.write_results()

    def finish(self, job: Job, final: Final) -> None:
        replace_file(_file_for(self.path, self.manifest, job, "final.json"), _json(final))
        self.write_results()

    def write_results(self) -> None:
        replace_file(self.path / "results.json", self._log.text(self.trials, self.finals()))

    @contextlib.contextmanager
    def in_flight(self, boot: Boot) -> Iterator[None]:
        marker = InFlight(boot=boot, host_boot_id=system.boot_id())
        replace_file(self.path / _IN_FLIGHT, _json(marker))
        try:
            yield
        finally:
            self.clear_in_flight()

    def left_in_flight(self) -> InFlight | None:
        """The trial that was running when tune or its host died."""
        with contextlib.suppress(FileNotFoundError, ValidationError):
            marker = InFlight.model_validate_json((self.path / _IN_FLIGHT).read_bytes())
            if marker.boot.id >= self.next_id():
                return marker
        return None

    def clear_in_flight(self) -> None:
        (self.path / _IN_FLIGHT).unlink(missing_ok=True)


def resume_command(path: Path) -> str:
    return system.shell_line(["tune", "resume", str(path)])


def check_unused(path: Path) -> None:
    try:
        occupied = path.exists() and any(entry.name != _LOCK for entry in path.iterdir())
    except OSError as error:
        raise _unwritable(path, error) from error
    if (path / _MANIFEST).exists():
        raise BadInput(
            f"{path} already holds a run.",
            f"Choose another --out, or carry on with {resume_command(path)}",
        )
    if occupied:
        raise BadInput(f"{path} is not empty.", "Give --out a new or empty folder.")


@contextlib.contextmanager
def create_run(
    path: Path, manifest: Manifest, spaces: Mapping[str, Space], texts: Texts
) -> Iterator[RunFolder]:
    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_locked(path))
            check_unused(path)
            _populate(path, manifest, spaces, texts)
        except OSError as error:
            raise _unwritable(path, error) from error
        yield RunFolder(path, manifest)


@contextlib.contextmanager
def open_run(path: Path) -> Iterator[RunFolder]:
    manifest = _read_manifest(path)
    with _locked(path):
        yield RunFolder(path, manifest)


def _populate(path: Path, manifest: Manifest, spaces: Mapping[str, Space], texts: Texts) -> None:
    """The manifest is written last: a folder that has one is whole."""
    files = {
        _file_for(path, manifest, job, "space.yaml"): dump_space(spaces[job.model])
        for job in manifest.jobs
    }
    prompts = "".join(prompt.model_dump_json() + "\n" for prompt in texts.prompts)
    files |= {path / _PROMPTS: prompts, path / _CHECK_TEXT: texts.check}
    files |= {path / _JOURNAL: "", path / _MANIFEST: _json(manifest)}
    try:
        (path / "logs").mkdir()
        for file, text in files.items():
            replace_file(file, text)
    except BaseException:  # Leave it empty, so that the same --out can be tried again.
        shutil.rmtree(path / "logs", ignore_errors=True)
        for file in files:
            file.unlink(missing_ok=True)
        raise


def _read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads((path / _MANIFEST).read_bytes())
        if fields["version"] > FORMAT_VERSION:
            raise BadInput(f"{path} was written by a newer tune.", "Upgrade tune to open it.")
        return Manifest.model_validate(fields)
    except OSError as error:
        raise BadInput(
            f"{path} is not a run folder (its {_MANIFEST}: {error.strerror}).",
            "Give the folder that tune named when it started.",
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(
            f"{path / _MANIFEST} is damaged, or is not tune's.", "Restore it, or start a new run."
        ) from error


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(path / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise BadInput(f"Another tune is working in {path}.", "Wait for it to end.") from error
    except OSError as error:
        raise _unwritable(path, error) from error
    try:
        yield
    finally:
        lock.release()


def _file_for(path: Path, manifest: Manifest, job: Job, name: str) -> Path:
    stem, _, suffix = name.partition(".")
    return path / (name if len(manifest.jobs) == 1 else f"{stem}-{job.model}.{suffix}")


def _unwritable(path: Path, error: OSError) -> BadInput:
    return BadInput(
        f"Cannot write a run to {path}: {error.strerror}.", "Use a folder that you can write to."
    )


def _json(record: Record) -> str:
    return record.model_dump_json(indent=2) + "\n"
