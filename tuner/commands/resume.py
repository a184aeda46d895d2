"""tune resume: carry on with a run that was stopped, or search further."""

import contextlib
import math
from dataclasses import replace
from pathlib import Path

from tuner.commands.ladder import LadderResult, measure_rungs
from tuner.commands.retune import RetuneRequest, retune
from tuner.commands.tune import TuneResult
from tuner.errors import BadInput, TuneError
from tuner.execution.builds import finish_builds
from tuner.execution.configs import tune_each
from tuner.execution.run import cluster, tune_models
from tuner.execution.start import resumed_run
from tuner.preparation.options import check_ray_without_rpc
from tuner.preparation.request import RunningOptions
from tuner.progress import Listener
from tuner.report.page import write_report
from tuner.report.phrases import retune_summary
from tuner.services.pause import stopped
from tuner.services.systemctl import existing_service
from tuner.store.builds_run import BuildsRun
from tuner.store.config_run import ConfigRun, read_any_run
from tuner.store.folder import RunFolder, open_run
from tuner.store.index import read_whole
from tuner.store.stored import StoredRun


def resume(
    path: Path, running: RunningOptions, listener: Listener, more_trials: int | None = None
) -> TuneResult | LadderResult:
    if isinstance(stored := read_whole(path), BuildsRun):
        return _finish_builds(stored, running, listener, more_trials)
    retuning = RetuneRequest(path, replace(running, ray=None))
    if more_trials:
        if stored.runs[0].manifest.is_ladder:
            raise BadInput(
                f"{path} is a ladder, which is not searched further.",
                "Leave --trials out, or tune the context that you serve.",
            )
        retuning = replace(retuning, force=True, time_s=math.inf, more_trials=more_trials)
    if any(each.retuning.exists() for each in stored.runs):
        listener.say(f"The last retune of {path} did not finish, so it is begun again.")
        return _retune(retuning, listener)
    if more_trials and _has_settled(stored):
        listener.say(f"{path} has been deployed or retuned, so its FINAL is the one to beat.")
        return _retune(retuning, listener)
    has_work = more_trials or any(each.unfinished_jobs() for each in stored.runs)
    service = existing_service(running.stop_unit) if running.stop_unit else None
    with contextlib.ExitStack() as stack:
        if not isinstance(stored, ConfigRun):
            folder = stack.enter_context(open_run(path))
        if has_work:
            for each in stored.runs:
                check_ray_without_rpc(each.manifest.launch, running.ray)
            stack.enter_context(cluster(running.ray, listener))
            stack.enter_context(stopped(service, listener))
        else:
            listener.say(f"{path} is already finished. With --trials N, it is searched further.")
        if isinstance(stored, ConfigRun):
            failures = tune_each(stored, running, listener, more_trials=more_trials)
            return TuneResult(read_any_run(path), failures)
        return _carry_on(folder, running, listener, more_trials)


def _finish_builds(
    builds: BuildsRun, running: RunningOptions, listener: Listener, more_trials: int | None
) -> TuneResult:
    if more_trials or running.ray:
        raise BadInput(
            f"{builds.path} compares builds, which --trials and --ray do not apply to.",
            f"Give them with one build's run, such as {builds.runs[0].path}.",
        )
    unit = None if builds.manifest.compared else running.stop_unit
    with stopped(existing_service(unit) if unit else None, listener):
        failures = finish_builds(builds, running, listener)
    return TuneResult(read_whole(builds.path), failures)


def _has_settled(stored: StoredRun | ConfigRun) -> bool:
    """Return True if the first round's FINAL must stay as it is, since it has been built on."""
    return stored.deployment.exists() or any(run.manifest.round > 1 for run in stored.runs)


def _carry_on(
    folder: RunFolder, running: RunningOptions, listener: Listener, more_trials: int | None
) -> TuneResult | LadderResult:
    is_ladder, failures = folder.manifest.is_ladder, {}
    if more_trials or folder.unfinished_jobs():
        resumed = resumed_run(folder, running, listener, more_trials=more_trials)
        with resumed as (run, jobs, deadline):
            if is_ladder:
                return measure_rungs(run, jobs)
            failures = tune_models(run, jobs, deadline)
    else:
        folder.write_results()
    write_report(folder.path, listener)
    return LadderResult(folder) if is_ladder else TuneResult(folder, failures)


def _retune(request: RetuneRequest, listener: Listener) -> TuneResult:
    result = retune(request, listener)
    listener.say("\n".join(retune_summary(result)))
    failures = {name: TuneError(*failure) for name, failure in result.failures.items()}
    return TuneResult(read_any_run(request.run), failures)
