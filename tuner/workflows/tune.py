"""The main job."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import TuneError
from tuner.gpu.occupancy import check_neighbours, claim_gpus
from tuner.progress import Listener
from tuner.records import Final, Manifest, Trial
from tuner.runners.local import LocalRunner
from tuner.search.confirm import conclude
from tuner.search.explore import explore
from tuner.search.warm import search_again
from tuner.services.systemctl import existing_service, stopped
from tuner.store.folder import RunFolder, check_unused, create_run, run_command
from tuner.store.paths import default_path
from tuner.workflows.advice import explain_failure
from tuner.workflows.downloads import installs_server
from tuner.workflows.final import final_record
from tuner.workflows.inspection import Site, inspect
from tuner.workflows.lab import RecordingLab
from tuner.workflows.preparation import Prepared, choose_space, prepare
from tuner.workflows.report import leave_report
from tuner.workflows.request import Request
from tuner.workloads.requests import Deadlines


@dataclass(frozen=True)
class Run:
    """A run as it stands at the end."""

    path: Path
    manifest: Manifest
    trials: list[Trial]
    finals: list[Final]
    failures: Mapping[str, TuneError]
    """By model, for those that have no FINAL."""


def reported(folder: RunFolder, failures: Mapping[str, TuneError], listener: Listener) -> Run:
    leave_report(folder.path, listener)
    return Run(folder.path, folder.manifest, folder.current_trials(), folder.finals(), failures)


def tune(request: Request, listener: Listener) -> Run:
    with new_run(request, listener) as (site, prepared, folder, started):
        return reported(folder, carry_out(site, prepared, folder, started, listener), listener)


@contextlib.contextmanager
def new_run(
    request: Request, listener: Listener
) -> Iterator[tuple[Site, list[Prepared], RunFolder, float]]:
    """The hardware to ourselves, each job prepared, a new folder, and when --time began."""
    if request.out:
        check_unused(request.out.expanduser())
    service = existing_service(request.stop_unit) if request.stop_unit else None
    site, wishes = inspect(request, listener)
    started = time.monotonic() if installs_server(request) else request.started
    with stopped(service, listener):
        if service:  # The first look spared the service a stop for a slip. This one sees its VRAM.
            site, wishes = inspect(request, listener)
        with exclusive_hardware(site, listener, allow_busy=request.allow_busy):
            jobs = site.manifest.jobs
            spaces = {job.model: choose_space(site, job, wishes) for job in jobs}
            prepared = [prepare(site, job, spaces[job.model], listener) for job in jobs]
            name = f"{jobs[0].rung_of}-ladder" if jobs[0].rung_of else jobs[0].model
            path = request.out.expanduser() if request.out else default_path(name)
            with create_run(path, site.manifest, spaces, wishes.texts) as folder:
                yield site, prepared, folder, started


def carry_out(
    site: Site, jobs: list[Prepared], folder: RunFolder, started: float, listener: Listener
) -> dict[str, TuneError]:
    """Tune each model in turn, sharing out the time left since `started`. Returns the failures."""
    listener.run_started(folder.path, _command_to_go_on(folder))
    deadline = started + (site.manifest.request.time_s or math.inf)
    failures = {}
    with resumable(folder):
        folder.write_results()
        for position, prepared in enumerate(jobs):
            problem, job = prepared.problem, prepared.problem.job
            listener.job_started(site.manifest, job)
            seconds_left = (deadline - time.monotonic()) / (len(jobs) - position)
            runner = runner_for(site, prepared, folder, listener)
            lab = RecordingLab(prepared, runner, folder, seconds_left, listener)
            (search_again if problem.past else explore)(problem, lab)
            if outcome := conclude(problem, lab):
                folder.finish(job, final_record(problem, site.build.server, outcome, lab.trials))
            else:
                failures[job.model] = explain_failure(site, prepared, folder)
    return failures


@contextlib.contextmanager
def exclusive_hardware(site: Site, listener: Listener, *, allow_busy: bool) -> Iterator[None]:
    gpus = site.manifest.hardware.gpus
    with claim_gpus(gpus, listener, allow_busy=allow_busy):
        check_neighbours(gpus, site.cards, listener, allow_busy=allow_busy)
        yield


def runner_for(
    site: Site, prepared: Prepared, folder: RunFolder, listener: Listener
) -> LocalRunner:
    return LocalRunner(
        job=prepared.renderer,
        model=prepared.model,
        texts=folder.texts,
        cards=site.cards,
        limits=prepared.limits,
        deadlines=Deadlines(model_bytes=prepared.model.size_bytes),
        logs_folder=folder.logs,
        listener=listener,
    )


@contextlib.contextmanager
def resumable(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TuneError(
            f"The run stopped: {error}.",
            "Its finished trials are kept. Mend that, then carry on with "
            + _command_to_go_on(folder),
        ) from error


def _command_to_go_on(folder: RunFolder) -> str:
    return run_command("retune" if folder.retuning.exists() else "resume", folder.path)
