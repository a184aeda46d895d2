"""Tuning one job on several builds, a run for each, and then comparing their FINALs."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from tuner.errors import BadInput, TuneError
from tuner.execution.executors import TimeShare
from tuner.execution.retry import recover_lost_trial
from tuner.execution.run import ActiveRun, JobScheduler, exclusive_hardware, resumable
from tuner.execution.start import (
    freed_hardware,
    new_folder,
    observed,
    run_path,
    same_environment,
    tune_part,
)
from tuner.preparation.baselines import Baseline
from tuner.preparation.environment import Inspection, inspect_request
from tuner.preparation.jobs import JobFactory
from tuner.preparation.request import Request, RunningOptions
from tuner.progress import Listener
from tuner.records import Builds, Launch
from tuner.report.page import write_report
from tuner.search.builds import Side, compare_builds
from tuner.store.builds_run import BuildsRun
from tuner.store.files import write_record
from tuner.store.folder import open_run
from tuner.store.stored import BUILDS_MANIFEST, StoredRun

_COMPARING = 0.5
"""The time for the comparison, as a share of one build's part of --time."""


def inspect_builds(request: Request, baseline: Baseline, listener: Listener) -> list[Inspection]:
    """Return an inspection for each --server, or raise BadInput if they cannot be compared."""
    if len(request.models) > 1 or request.running.ray or request.ladder.is_asked_for:
        raise BadInput(
            "Builds are compared on one model at one context, on this machine.",
            "With more than one --server, give one --model, and neither --ray nor --ctx max.",
        )
    return [inspect_request(each, baseline, listener) for each in _for_each_build(request)]


def tune_builds(
    request: Request, baseline: Baseline, listener: Listener
) -> tuple[Path, dict[str, TuneError]]:
    """Tune and compare the builds, and return the run's folder and the failures by build."""

    def inspect() -> list[Inspection]:
        return inspect_builds(request, baseline, listener)

    with freed_hardware(request, baseline, inspect, listener) as (inspections, _):
        both = zip(_for_each_build(request), inspections, strict=True)
        inspections = [observed(each, baseline, found, listener) for each, found in both]
        _check_same_job(inspections)
        path = run_path(request, f"{inspections[0].manifest.jobs[0].name}-builds")
        manifest = Builds(folders=[f"build-{n + 1}" for n in range(len(inspections))])
        for folder, inspection in zip(manifest.folders, inspections, strict=True):
            with new_folder(path / folder, inspection, None, listener):
                continue
        write_record(path / BUILDS_MANIFEST, manifest)
        launches = [inspection.manifest.launch for inspection in inspections]
        return path, finish_builds(BuildsRun(path, manifest), request.running, listener, launches)


def finish_builds(
    builds: BuildsRun, running: RunningOptions, listener: Listener, launches: Sequence[Launch] = ()
) -> dict[str, TuneError]:
    """Tune each build that has no FINAL, then compare those that work. Return the failures."""
    failures, parts = {}, list(zip_longest(builds.runs, launches))
    for run, launch in parts:
        for error in tune_part(builds.path, run, running, listener, launch).values():
            failures[run.path.name] = TuneError(f"{run.path.name}: {error.cause}", error.remedy)
    if builds.awaits_comparison:
        _compare(builds, [part for part in parts if part[0].finals()], running, listener)
    write_report(builds.path, listener)
    return failures


def _for_each_build(request: Request) -> list[Request]:
    servers = [request.hardware.server, *request.hardware.other_servers]
    time_s = request.search.time_s and request.search.time_s / (len(servers) + _COMPARING)
    shared = replace(request, search=replace(request.search, time_s=time_s))
    return [replace(shared, hardware=replace(request.hardware, server=each)) for each in servers]


def _check_same_job(inspections: Sequence[Inspection]) -> None:
    """Raise BadInput if the builds give the baseline different contexts or slots."""
    sizes = {(each.manifest.jobs[0].ctx, each.manifest.request.parallel) for each in inspections}
    if len(sizes) > 1:
        listed = " and ".join(f"{ctx} x {slots}" for ctx, slots in sorted(sizes))
        raise BadInput(
            f"The builds would serve different contexts and slots: {listed}.",
            "State them, with --ctx and --parallel.",
        )


def _compare(
    builds: BuildsRun,
    parts: Sequence[tuple[StoredRun, Launch | None]],
    running: RunningOptions,
    listener: Listener,
) -> None:
    listener.say("The builds' FINALs now take turns.")
    with contextlib.ExitStack() as stack:
        sides: list[Side] = []
        for stored, launch in parts:
            folder = stack.enter_context(open_run(stored.path))
            spec, final = folder.chosen(None)
            environment, manifest = same_environment(folder, [spec], launch, listener)
            run = ActiveRun(environment, folder, listener, whole=builds.path)
            if not sides:  # A second claim on the same cards would find this one in its way.
                stack.enter_context(exclusive_hardware(environment, manifest, running, listener))
                stack.enter_context(resumable(run))
            recover_lost_trial(folder, listener)
            job = JobFactory(environment, manifest, Listener()).stored(spec, folder)
            share = TimeShare(_COMPARING * (manifest.request.time_s or math.inf))
            executor = stack.enter_context(JobScheduler(run).alone(job, share))
            sides.append(Side(stored.path.name, executor, folder.trials_of_final(final)[0]))
        compared = builds.manifest.model_copy(update={"compared": compare_builds(sides)})
        write_record(builds.path / BUILDS_MANIFEST, compared)
