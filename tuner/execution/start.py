"""Starting or resuming a run: freeing the hardware, observing the baseline, setting up jobs."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tuner.engines import engine_of
from tuner.errors import BadInput, RpcBusy, TuneError
from tuner.execution.baseline_server import observe, wait_for_user_to_stop
from tuner.execution.pool import WorkerPool
from tuner.execution.retry import recover_lost_trial
from tuner.execution.run import ActiveRun, cluster, exclusive_hardware, tune_models
from tuner.launches.variables import launch_variables, with_withheld_values
from tuner.preparation.baselines import Baseline
from tuner.preparation.changes import HARDWARE, find_changes
from tuner.preparation.downloads import installs_server
from tuner.preparation.environment import (
    Environment,
    Inspection,
    detect_environment,
    inspect_request,
    inspection_of,
)
from tuner.preparation.jobs import JobFactory
from tuner.preparation.options import GpuChoice, resolve_options
from tuner.preparation.request import Request, RunningOptions
from tuner.preparation.servers import stored_program
from tuner.progress import Listener
from tuner.records import JobSpec, Launch, Manifest
from tuner.report.page import write_report
from tuner.search.budget import elapsed_s, search_trials
from tuner.search.job import TuningJob
from tuner.services.pause import stopped
from tuner.services.systemctl import existing_service
from tuner.store.files import default_run_path
from tuner.store.folder import RunFolder, check_unused, create_run, open_run
from tuner.store.stored import StoredRun


@contextlib.contextmanager
def new_run(
    request: Request, baseline: Baseline, listener: Listener
) -> Iterator[tuple[ActiveRun, list[TuningJob], float]]:
    """Start a run. Yield it with its jobs, and the moment at which --time runs out."""

    def inspect() -> list[Inspection]:
        return [inspect_request(request, baseline, listener)]

    with freed_hardware(request, baseline, inspect, listener) as ((inspection,), started):
        inspection = observed(request, baseline, inspection, listener)
        _, environment, manifest = inspection
        name = manifest.jobs[0].model_name + ("-ladder" if manifest.is_ladder else "")
        with (
            exclusive_hardware(environment, manifest, request.running, listener) as pool,
            new_folder(run_path(request, name), inspection, pool, listener) as (folder, jobs),
        ):
            deadline = started + (manifest.request.time_s or math.inf)
            yield ActiveRun(environment, folder, listener, pool), jobs, deadline


@contextlib.contextmanager
def freed_hardware(
    request: Request,
    baseline: Baseline,
    inspect: Callable[[], Sequence[Inspection]],
    listener: Listener,
) -> Iterator[tuple[Sequence[Inspection], float]]:
    """Have the user's server give way for the block. Yield the inspections, and when time began.

    The first inspection catches bad input before anything stops. A second sees the freed VRAM.
    """
    running, inspections = request.running, None
    if request.out:
        check_unused(request.out.expanduser())
    service = existing_service(running.stop_unit) if running.stop_unit else None
    try:
        inspections = inspect()
    except RpcBusy:
        if not service:  # Otherwise the service may be the RPC client, so look again below.
            raise
    started = time.monotonic() if installs_server(request.hardware) else request.started
    if inspections and baseline.server and not (service or running.allow_busy):
        environments = [each.environment for each in inspections]
        if wait_for_user_to_stop(baseline.server, environments, listener):
            inspections, started = None, time.monotonic()
    with cluster(running.ray, listener), stopped(service, listener):
        yield inspect() if service or inspections is None else inspections, started


def observed(
    request: Request, baseline: Baseline, inspection: Inspection, listener: Listener
) -> Inspection:
    """Return the inspection, corrected by what the baseline's own server says that it serves."""
    options, environment, manifest = inspection
    if not options.own_command:
        return inspection
    with exclusive_hardware(environment, manifest, replace(request.running, ray=None), listener):
        identity = observe(options, environment, listener)
    if not identity:
        return inspection
    model = options.facts.model
    if model and identity.name == str(options.build.launcher.server_path(model)):
        # It was started with the path made absolute.
        identity = identity.model_copy(update={"name": options.facts.model_as_written})
    options = resolve_options(request, replace(baseline, identity=identity), listener)
    return inspection_of(options, environment)


def run_path(request: Request, name: str) -> Path:
    return request.out.expanduser() if request.out else default_run_path(name)


def jobs_of(inspection: Inspection, pool: WorkerPool | None, listener: Listener) -> list[TuningJob]:
    options, environment, manifest = inspection
    factory = JobFactory(environment, manifest, listener, pool.room if pool else None)
    return [factory.new(spec, options) for spec in manifest.jobs]


@contextlib.contextmanager
def new_folder(
    path: Path, inspection: Inspection, pool: WorkerPool | None, listener: Listener
) -> Iterator[tuple[RunFolder, list[TuningJob]]]:
    """Set up a run's jobs and create its folder, which stays locked for the block."""
    jobs = jobs_of(inspection, pool, listener)
    knobs = {job.spec.name: job.engine.knobs for job in jobs}
    with create_run(path, inspection.manifest, knobs, inspection.options.texts) as folder:
        yield folder, jobs


@contextlib.contextmanager
def resumed_run(
    folder: RunFolder,
    running: RunningOptions,
    listener: Listener,
    launch: Launch | None = None,
    more_trials: int | None = None,
) -> Iterator[tuple[ActiveRun, list[TuningJob], float]]:
    """Take up a run's unfinished jobs, and yield as `new_run` does. Ray must be connected.

    `launch` has the values of the withheld variables, if their source has just been read. With
    `more_trials`, every job is taken up, and the run's --time no longer holds.
    """
    if folder.was_torn:
        listener.warn("The last line of trials.jsonl was cut short. That trial is run again.")
    if not running.ray and any(trial.worker for trial in folder.current_trials()[-1:]):
        listener.say("Without --ray, the rest of the trials run here, one at a time.")
    pending = folder.manifest.jobs if more_trials else folder.unfinished_jobs()
    environment, manifest = same_environment(folder, pending, launch, listener)
    with exclusive_hardware(environment, manifest, running, listener) as pool:
        recover_lost_trial(folder, listener)
        # A silent listener: the run warned of dropped knobs when it began.
        factory = JobFactory(environment, manifest, Listener(), pool.room if pool else None)
        jobs = [factory.stored(spec, folder) for spec in pending]
        left_s = (manifest.request.time_s or math.inf) - elapsed_s(folder.current_trials())
        if more_trials:
            done = [search_trials(folder.trials_of(job.spec)) for job in jobs]
            jobs = [
                replace(j, search_until=n + more_trials) for j, n in zip(jobs, done, strict=True)
            ]
            left_s = math.inf
        yield ActiveRun(environment, folder, listener, pool), jobs, time.monotonic() + left_s


def tune_part(
    whole: Path,
    part: StoredRun,
    running: RunningOptions,
    listener: Listener,
    launch: Launch | None = None,
    more_trials: int | None = None,
) -> dict[str, TuneError]:
    """Finish a run that is one of several in a folder, and return its failures by job."""
    if not (more_trials or part.unfinished_jobs()):
        return {}
    try:
        with (
            open_run(part.path) as folder,
            resumed_run(folder, running, listener, launch, more_trials) as (run, jobs, deadline),
        ):
            failures = tune_models(replace(run, whole=whole), jobs, deadline)
            write_report(folder.path, listener)
            return failures
    except TuneError as error:
        return {part.manifest.jobs[0].name: error}


def same_environment(
    folder: RunFolder, pending: Sequence[JobSpec], launch: Launch | None, listener: Listener
) -> tuple[Environment, Manifest]:
    """Detect the environment, and refuse it if new trials could not be compared with the old."""
    previous, engine = folder.manifest, engine_of(folder.manifest)
    launch = launch or with_withheld_values(previous.launch, folder.trials, listener)
    variables = launch_variables(launch)
    build = stored_program(engine, previous.server).inspect(engine, variables)
    if not (changed := find_changes(previous, pending)):
        gpus = GpuChoice(previous.hardware.gpus, launch.rpc)
        environment = detect_environment(engine, build, variables, pending, gpus, listener)
        if environment.hardware.fingerprint == previous.hardware.fingerprint:
            return environment, environment.describe(previous.model_copy(update={"launch": launch}))
    what = (changed or [HARDWARE])[0]
    raise BadInput(
        f"{what[0].upper()}{what[1:]} has changed since the run began, "
        "so its trials cannot be compared.",
        "Start a new run, or undo the change.",
    )
