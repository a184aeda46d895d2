"""Reading a run folder. Nothing is locked or written, so a live run can be read safely."""

import json
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from tuner.errors import BadInput, did_you_mean
from tuner.records import (
    FORMAT_VERSION,
    Builds,
    ConfigManifest,
    Decline,
    Final,
    JobSpec,
    Ladder,
    Manifest,
    Phase,
    Prompt,
    Status,
    Texts,
    Trial,
    Warnings,
    Yardstick,
)
from tuner.space.files import load_saved_space
from tuner.space.knobs import Knobs, KnobTable
from tuner.stats import find_decline
from tuner.store.files import read_record, read_trials
from tuner.units import format_count

MANIFEST = "run.json"
CONFIG_MANIFEST = "models.json"
BUILDS_MANIFEST = "builds.json"
JOURNAL = "trials.jsonl"
MANIFESTS = (MANIFEST, CONFIG_MANIFEST, BUILDS_MANIFEST)
PROMPTS = "prompts.jsonl"
CHECK_TEXT = "check.txt"
BENCH = "bench.json"
WARNINGS = "warnings.json"
_SOURCES = (MANIFEST, JOURNAL, PROMPTS, CHECK_TEXT, "space*.yaml", "final*.json", "ladder.json")
_SLOWER_HOST_FACTOR = 0.95
_Listing = TypeVar("_Listing", ConfigManifest, Builds)


def is_record_of_a_run(path: Path) -> bool:
    """Return True if the path names a file that a run is resumed or retuned from."""
    is_source = any(map(path.match, _SOURCES)) and path.with_name(MANIFEST).exists()
    lists_runs = path.name in MANIFESTS[1:] and any(path.parent.glob(f"*/{MANIFEST}"))
    return path.exists() and (is_source or lists_runs)


def predictions_job(file: JobSpec | Yardstick) -> str:
    """Return the job name of the trials that take a file's predictions, in any round."""
    return f"{file.name} [{file.fingerprint[:8]}]"


class StoredRun:
    """A read-only view of a run folder."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self.logs = path / "logs"
        self.history = path / "history"
        self.deployment = path / "deployed.json"
        self.ladder = path / "ladder.json"
        self.night = path / "night.json"
        self.warnings = path / WARNINGS
        self.retuning = path / "retuning"
        """A marker file that exists from the start of a retune until a retune succeeds."""

    @property
    def runs(self) -> list["StoredRun"]:
        """The runs in this folder, as for a folder that holds several."""
        return [self]

    @cached_property
    def trials(self) -> list[Trial]:
        return read_trials(self.path / JOURNAL)[0]

    @property
    def texts(self) -> Texts:
        lines = (self.path / PROMPTS).read_bytes().splitlines()
        return Texts(
            prompts=[Prompt.model_validate_json(line) for line in lines],
            check=(self.path / CHECK_TEXT).read_text(encoding="utf-8"),
        )

    def knobs(self, job: JobSpec, table: KnobTable) -> Knobs:
        """Return the knobs of the job's saved search space."""
        space = load_saved_space(self.file_for(job, "space.yaml"), table)
        return {k: replace(knob, from_preset=k in job.preset_knobs) for k, knob in space.items()}

    def trials_of(self, job: JobSpec, round_number: int | None = None) -> list[Trial]:
        """Return a job's trials in one round: by default, the round that its FINAL is from."""
        if round_number is None:
            round_number = final.round if (final := self.final(job)) else self.manifest.round
        return [t for t in self.trials if t.round == round_number and t.job == job.name]

    def current_trials(self) -> list[Trial]:
        """Return the trials of every job, each from the round that the job's FINAL is from."""
        return [trial for job in self.manifest.jobs for trial in self.trials_of(job)]

    def predictions_of(self, file: JobSpec | Yardstick) -> Trial | None:
        """Return the last trial that recorded a yardstick's predictions, or compared a file's."""
        name = predictions_job(file)
        return next((trial for trial in reversed(self.trials) if trial.job == name), None)

    def trials_of_final(self, final: Final) -> list[Trial]:
        """Return the trials that FINAL's figures come from."""
        return [trial for trial in self.trials if trial.id in final.trials]

    def scores_of(self, final: Final) -> list[float]:
        """Return the scores of FINAL's configuration in its round, except in search trials.

        A search trial is biased, because it was chosen for its speed. Later rounds run on this
        machine, so a worker's score is lowered to what a similar but slower host would give.
        """
        timed = (
            t
            for t in self.trials
            if (t.round, t.job, t.params) == (final.round, final.model, final.params)
            if t.status is Status.OK and t.samples and t.phase is not Phase.SEARCH
        )
        return [t.score(final.objective) * (_SLOWER_HOST_FACTOR if t.worker else 1) for t in timed]

    def final(self, job: JobSpec) -> Final | None:
        """Return a job's FINAL, or None if it is missing or damaged. The trials can rebuild it."""
        return read_record(self.file_for(job, "final.json"), Final)

    def finals(self) -> list[Final]:
        return [final for job in self.manifest.jobs if (final := self.final(job))]

    def rungs(self) -> Ladder:
        """Return the ladder, with the rungs that are finished."""
        return read_record(self.ladder, Ladder) or Ladder(min_tps=self.manifest.request.min_tps)

    def unfinished_jobs(self) -> list[JobSpec]:
        """Return the jobs that have no FINAL, or in a ladder, no row."""
        if not self.manifest.is_ladder:
            return [job for job in self.manifest.jobs if not self.final(job)]
        if self.manifest.request.seeks_largest_ctx:  # Each model's first job stands for its search.
            models = {job.model_name for job in self.manifest.jobs}
            firsts, settled = self.manifest.jobs[: len(models)], self.rungs().settled
            return [job for job in firsts if job.model_name not in settled]
        done = {(row.model, row.ctx) for row in self.rungs().rows}
        return [job for job in self.manifest.jobs if (job.model_name, job.ctx) not in done]

    def earlier_finals(self) -> list[Final]:
        """Return the FINALs that retunes have replaced, oldest first."""
        found = (read_record(path, Final) for path in self.history.glob("*.json"))
        return sorted(filter(None, found), key=lambda final: final.round)

    def history_of(self, final: Final) -> list[Final]:
        """Return a model's FINALs from its first round to this one."""
        own = (each for each in self.earlier_finals() if each.model == final.model)
        return [*(each for each in own if each.round < final.round), final]

    def decline_of(self, final: Final) -> Decline | None:
        """Return how FINAL falls short of an earlier round's, if it is clearly slower."""
        history = self.history_of(final)
        if not (found := find_decline([self.scores_of(each) for each in history])):
            return None
        faster, first_slower = history[found[0]], history[found[1]]
        return Decline(faster=faster, first_slower=first_slower, engine=self.manifest.server.engine)

    def job_named(self, model: str | None, ctx: int | None = None) -> JobSpec:
        """Return the job with this model name or path and this context, or raise BadInput.

        Either may be None, as long as exactly one job matches. After --ctx max, no context
        means the answer.
        """
        jobs = [job for job in self.manifest.jobs if ctx in (None, job.ctx)]
        if ctx is None and self.manifest.request.seeks_largest_ctx:
            ladder = self.rungs()
            answers = (ladder.largest(name)[0] for name in ladder.settled)
            rungs = {(row.model, row.ctx) for row in answers if row}
            jobs = [job for job in jobs if (job.model_name, job.ctx) in rungs] or jobs
        if model is not None:
            path = str(Path(model).expanduser().absolute())
            jobs = [
                j
                for j in jobs
                if path == j.path or model in (j.name, j.model_name, Path(j.path).name)
            ]
        if len(jobs) != 1:
            raise self._job_choice_error(model, several=bool(jobs))
        return jobs[0]

    def chosen(self, model: str | None, ctx: int | None = None) -> tuple[JobSpec, Final]:
        """Return the job that `job_named` selects, and its FINAL. Raise BadInput if it has none."""
        job = self.job_named(model, ctx)
        if not (final := self.final(job)):
            raise BadInput(
                f"{self.path} has no FINAL for {job.name}.",
                "Finish it with tune resume, which says why if nothing works.",
            )
        return job, final

    def file_for(self, job: JobSpec, name: str) -> Path:
        """Return the path of a job's file. With several jobs, the job's name is part of it."""
        stem, _, suffix = name.partition(".")
        several = len(self.manifest.jobs) > 1 or self.manifest.request.seeks_largest_ctx
        own = job.name.replace("/", "-")  # A model can be named after its repository.
        return self.path / (f"{stem}-{own}.{suffix}" if several else name)

    def _job_choice_error(self, model: str | None, *, several: bool) -> BadInput:
        jobs = self.manifest.jobs
        names = dict.fromkeys(job.model_name for job in jobs)
        contexts = dict.fromkeys(format_count(job.ctx) for job in jobs)
        cause = "several results" if several else "no result for that model and context"
        choices = f"Give --model one of {', '.join(names)}"
        if self.manifest.is_ladder or not several:
            choices += f", and --ctx one of {', '.join(contexts)}"
        hint = did_you_mean(model or "", names.keys() - {model})
        return BadInput(f"{self.path} has {cause}.", f"{hint}{choices}.")


def read_warnings(folder: Path) -> list[str]:
    return (read_record(folder / WARNINGS, Warnings) or Warnings()).lines


def read_listing(file: Path, kind: type[_Listing]) -> _Listing:
    """Return the manifest of a folder that holds several runs, or raise BadInput."""
    if not (manifest := read_record(file, kind)):
        raise BadInput(f"{file} is damaged.", "Restore it, or start a new run.")
    if manifest.version > FORMAT_VERSION:
        raise BadInput(f"{file.parent} was written by a newer tune.", "Upgrade tune to open it.")
    return manifest


def read_run(path: Path) -> StoredRun:
    return StoredRun(path, read_manifest(path))


def read_manifest(path: Path) -> Manifest:
    if os.access(path / BUILDS_MANIFEST, os.F_OK):
        raise BadInput(
            f"{path} compares several builds, each of which has a run of its own.",
            f"Name one of those, such as {path / 'build-1'}.",
        )
    try:
        fields = json.loads((path / MANIFEST).read_bytes())
        if fields["version"] > FORMAT_VERSION:
            raise BadInput(f"{path} was written by a newer tune.", "Upgrade tune to open it.")
        return Manifest.model_validate(fields)
    except OSError as error:
        raise BadInput(
            f"{path} is not a run folder (its {MANIFEST}: {error.strerror}).",
            "Give the folder that tune named when it started.",
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(
            f"{path / MANIFEST} is damaged, or is not tune's.", "Restore it, or start a new run."
        ) from error
