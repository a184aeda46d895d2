"""Creating, locking and updating a run folder."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from threading import RLock

from filelock import FileLock, Timeout

from tuner import system
from tuner.accounts import unprivileged_owner
from tuner.errors import BadInput
from tuner.records import Final, JobSpec, Manifest, Record, Rung, Texts, Trial, TrialSpec
from tuner.space.files import dump_space
from tuner.space.knobs import Knobs
from tuner.store.files import (
    append_trial,
    read_record,
    recover_trials,
    replace_file,
    trial_log_path,
    write_record,
)
from tuner.store.results import ResultsLog
from tuner.store.stored import (
    CHECK_TEXT,
    JOURNAL,
    MANIFEST,
    MANIFESTS,
    PROMPTS,
    StoredRun,
    read_manifest,
)

_LOCK = ".lock"
_IN_FLIGHT = "in-flight.json"
_ROUNDS_WITH_LOGS = 3


class InFlight(Record):
    """in-flight.json: the trial that is running.

    The file is written before each trial and removed after it, so only a sudden death leaves it.
    """

    boot: TrialSpec
    host_boot_id: str
    was_lost_before: bool = False


class RunFolder(StoredRun):
    """A run folder that is locked for writing. Threads may tune several models in it at once."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        super().__init__(path, manifest)
        self.logs.mkdir(exist_ok=True)
        self._log = ResultsLog(manifest.jobs)
        self.trials, self.was_torn = recover_trials(path / JOURNAL)
        self._write_lock = RLock()
        self._last_id = 0
        self.lost_once: TrialSpec | None = None
        """A trial that tune or its host died in, and that is to get a second attempt."""

    def next_trial_id(self) -> int:
        """Reserve and return the next trial id."""
        with self._write_lock:
            self._last_id = 1 + max([self._last_id, *(trial.id for trial in self.trials)])
            return self._last_id

    def add(self, trial: Trial) -> None:
        """Append a finished trial to the journal, and update results.json."""
        with self._write_lock:
            append_trial(self.path / JOURNAL, trial)
            self.trials.append(trial)
            self.write_results()

    def finish(self, job: JobSpec, final: Final) -> None:
        """Save a job's FINAL, keeping an earlier round's FINAL in the history folder."""
        path = self.file_for(job, "final.json")
        if (earlier := self.final(job)) and earlier.round != final.round:
            self.history.mkdir(exist_ok=True)
            write_record(self.history / f"{path.stem}-{earlier.round:04}.json", earlier)
        write_record(path, final)
        self.write_results()

    def add_job(self, job: JobSpec, like: JobSpec) -> None:
        """Add a job with the search space of another, unless the run has it already."""
        if all(job.name != each.name for each in self.manifest.jobs):
            space = self.file_for(like, "space.yaml").read_text(encoding="utf-8")
            replace_file(self.file_for(job, "space.yaml"), space)
            self.manifest = self.manifest.model_copy(update={"jobs": [*self.manifest.jobs, job]})
            write_record(self.path / MANIFEST, self.manifest)
            self._log = ResultsLog(self.manifest.jobs)

    def add_rung(self, row: Rung) -> None:
        order = [job.rung_of for job in self.manifest.jobs]
        with self._write_lock:
            done = self.rungs()
            rows = sorted([*done.rows, row], key=lambda each: (order.index(each.model), each.ctx))
            write_record(self.ladder, done.model_copy(update={"rows": rows}))

    def settle(self, model: str) -> None:
        """Record that the search for a model's largest context has ended."""
        done = self.rungs()
        write_record(self.ladder, done.model_copy(update={"settled": [*done.settled, model]}))

    def write_results(self) -> None:
        with self._write_lock:
            text = self._log.text(self.current_trials(), self.finals())
            replace_file(self.path / "results.json", text)

    def begin_retune(self) -> int:
        """Mark the run as being retuned, and return the new round's number.

        The logs of old rounds are deleted, except for a round that a current FINAL is from.
        """
        replace_file(self.retuning, "")
        self.warnings.unlink(missing_ok=True)
        latest = max([self.manifest.round, *(trial.round for trial in self.trials)])
        kept = {final.round for final in self.finals()}
        for trial in self.trials:
            if trial.round <= latest + 1 - _ROUNDS_WITH_LOGS and trial.round not in kept:
                trial_log_path(self.logs, trial.id).unlink(missing_ok=True)
        return latest + 1

    def end_retune(self, manifest: Manifest) -> None:
        """Save the new round's manifest, and remove the mark that `begin_retune` left."""
        write_record(self.path / MANIFEST, manifest)
        self.manifest = manifest
        self.retuning.unlink()

    @contextlib.contextmanager
    def in_flight(self, spec: TrialSpec) -> Iterator[None]:
        """Keep the trial in in-flight.json while the block runs."""
        lost = self.lost_once
        again = lost is not None and (lost.job, lost.params) == (spec.job, spec.params)
        marker = InFlight(boot=spec, host_boot_id=system.boot_id(), was_lost_before=again)
        write_record(self.path / _IN_FLIGHT, marker)
        try:
            yield
        finally:
            self.clear_in_flight()

    def left_in_flight(self) -> InFlight | None:
        """Return the trial that was running when tune or its host died, if there is one."""
        marker = read_record(self.path / _IN_FLIGHT, InFlight)
        return marker if marker and all(t.id != marker.boot.id for t in self.trials) else None

    def clear_in_flight(self) -> None:
        (self.path / _IN_FLIGHT).unlink(missing_ok=True)


def command_line_for(verb: str, path: Path) -> str:
    """Return the shell command `tune VERB PATH`, for a message to quote."""
    return system.shell_line(["tune", verb, str(path)])


def check_unused(path: Path) -> None:
    """Raise BadInput unless the folder is new or empty."""
    try:
        occupied = path.exists() and any(entry.name != _LOCK for entry in path.iterdir())
    except OSError as error:
        raise _unwritable(path, error) from error
    if any((path / name).exists() for name in MANIFESTS):
        raise BadInput(
            f"{path} already holds a run.",
            f"Choose another --out, or carry on with {command_line_for('resume', path)}",
        )
    if occupied:
        raise BadInput(f"{path} is not empty.", "Give --out a new or empty folder.")


@contextlib.contextmanager
def create_run(
    path: Path, manifest: Manifest, spaces: Mapping[str, Knobs], texts: Texts
) -> Iterator[RunFolder]:
    """Create a run folder, and hold its lock while the block runs."""
    presets = {name: [k for k in space if space[k].from_preset] for name, space in spaces.items()}
    jobs = [job.model_copy(update={"preset_knobs": presets[job.name]}) for job in manifest.jobs]
    manifest = manifest.model_copy(update={"jobs": jobs})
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
    """Open an existing run folder, and hold its lock while the block runs."""
    read_manifest(path)  # A folder that is not ours gets no lock file.
    if owner := unprivileged_owner(path):
        raise BadInput(
            f"{path} belongs to {owner.name}, and root would be running whatever it names.",
            f"Run this as {owner.name}, or start the unit of its nightly job.",
        )
    with _locked(path):
        yield RunFolder(path, read_manifest(path))


def _populate(path: Path, manifest: Manifest, spaces: Mapping[str, Knobs], texts: Texts) -> None:
    """Write a new run's files. The manifest comes last, so a folder that has one is complete."""
    run = StoredRun(path, manifest)
    files = {run.file_for(j, "space.yaml"): dump_space(spaces[j.name]) for j in manifest.jobs}
    prompts = "".join(prompt.model_dump_json() + "\n" for prompt in texts.prompts)
    files |= {path / PROMPTS: prompts, path / CHECK_TEXT: texts.check}
    files |= {path / JOURNAL: "", path / MANIFEST: manifest.model_dump_json(indent=2) + "\n"}
    try:
        (path / "logs").mkdir()
        for file, text in files.items():
            replace_file(file, text)
    except BaseException:  # Leave the folder empty, so that the same --out can be tried again.
        shutil.rmtree(path / "logs", ignore_errors=True)
        for file in files:
            file.unlink(missing_ok=True)
        raise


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


def _unwritable(path: Path, error: OSError) -> BadInput:
    return BadInput(
        f"Cannot write a run to {path}: {error.strerror}.", "Use a folder that you can write to."
    )
