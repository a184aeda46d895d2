"""tune retune: after an upgrade, find the best settings again, or say that nothing changed."""

import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuner import system
from tuner.engines import engine_of, served
from tuner.engines.base import Build
from tuner.errors import BadInput, TuneError
from tuner.launches.flags import sift, words_of_flags
from tuner.launches.variables import launch_variables, with_withheld_values
from tuner.preparation.changes import find_changes
from tuner.preparation.environment import Environment, detect_environment
from tuner.preparation.jobs import JobFactory
from tuner.preparation.options import GpuChoice
from tuner.preparation.request import RunningOptions
from tuner.preparation.servers import Program, stored_program
from tuner.progress import Listener
from tuner.records import Final, Launch, Manifest, RetuneResult, RetuneVerdict, Verdict
from tuner.records.secrets import without_variables
from tuner.services.pause import stopped
from tuner.services.systemctl import existing_service
from tuner.store.config_run import ConfigRun, read_any_run
from tuner.store.folder import RunFolder, open_run
from tuner.store.stored import WARNINGS, StoredRun, read_run

_NOTABLE_MIB = 1024

Outcomes = tuple[dict[str, RetuneVerdict], dict[str, TuneError]]
"""The verdicts and the failures, each by the job's name."""


@dataclass(frozen=True)
class RetuneRequest:
    """The options of tune retune."""

    run: Path
    running: RunningOptions = field(default_factory=RunningOptions)
    server: str | None = None
    force: bool = False
    time_s: float | None = None
    new_reference: bool = False
    more_trials: int | None = None
    """How many trials to search, for tune resume --trials."""


def retune(request: RetuneRequest, listener: Listener) -> RetuneResult:
    run = read_any_run(request.run)
    if isinstance(run, ConfigRun):
        return _retune_each(run, request, listener)
    return _retune_run(run, request, listener)


def _retune_each(config: ConfigRun, request: RetuneRequest, listener: Listener) -> RetuneResult:
    """Retune each model of a config that has a FINAL, and return their results as one."""
    if not (runs := [run for run in config.runs if run.finals()]):
        raise BadInput(f"{config.path} has no FINAL to retune.", "Finish it with tune resume.")
    is_forced = request.force or request.new_reference or request.server
    due = [run for run in runs if is_forced or is_due(run)]
    unit, results = request.running.stop_unit, []
    each = replace(
        request,
        running=replace(request.running, stop_unit=None),
        time_s=request.time_s and request.time_s / max(1, len(due)),
    )
    with stopped(existing_service(unit) if unit and due else None, listener):
        for run in runs:
            try:
                results.append(_retune_run(run, replace(each, run=run.path), listener))
            except TuneError as error:
                results.append(_failed(run.finals()[0], error))
    if due:
        from tuner.report.page import write_report

        (config.path / WARNINGS).unlink(missing_ok=True)
        write_report(config.path, listener)
    return RetuneResult(
        changes=list(dict.fromkeys(change for result in results for change in result.changes)),
        verdicts={name: v for result in results for name, v in result.verdicts.items()},
        previous=[final for result in results for final in result.previous],
        finals=[final for result in results for final in result.finals],
        failures={name: f for result in results for name, f in result.failures.items()},
        declines={name: d for result in results for name, d in result.declines.items()},
    )


def _failed(final: Final, error: TuneError) -> RetuneResult:
    return RetuneResult(
        changes=[],
        verdicts={final.model: RetuneVerdict.FAILED},
        previous=[final],
        finals=[final],
        failures={final.model: (error.cause, error.remedy)},
    )


def _retune_run(run: StoredRun, request: RetuneRequest, listener: Listener) -> RetuneResult:
    check_retunable(run)
    if not (finals := run.finals()):
        raise BadInput(f"{run.path} has no FINAL to retune.", "Finish it with tune resume.")
    server = stored_program(engine_of(run.manifest), run.manifest.server, request.server)
    if (title := server.title) == run.manifest.server.title:
        changes = reasons_to_retune(run)
    else:  # The old image may be gone.
        changes = [f"--server {title}", *([] if server.container else reasons_to_retune(run))]
    if changes or request.force or request.new_reference:
        verdicts, failures = _next_round(request, server, listener)
    else:
        verdicts, failures = {final.model: RetuneVerdict.UNCHANGED for final in finals}, {}
    after = read_run(run.path)
    regressed = [f for f in after.finals() if verdicts.get(f.model) is RetuneVerdict.REGRESSED]
    return RetuneResult(
        changes=changes,
        verdicts=verdicts,
        previous=finals,
        finals=after.finals(),
        declines={f.model: decline for f in regressed if (decline := after.decline_of(f))},
        failures={name: (error.cause, error.remedy) for name, error in failures.items()},
    )


def check_retunable(run: StoredRun) -> None:
    if run.manifest.is_ladder:
        raise BadInput(
            f"{run.path} is a ladder, which is not retuned.", "Tune the context that you serve."
        )


def reasons_to_retune(run: StoredRun) -> list[str]:
    reasons = find_changes(run.manifest)
    if run.retuning.exists():
        reasons.append("the last retune, which did not succeed")
    return reasons


def is_due(run: StoredRun) -> bool:
    """Return True if something has changed, or has gone, since the run's last round."""
    try:
        return bool(reasons_to_retune(run))
    except BadInput:
        return True


def _next_round(request: RetuneRequest, server: Program, listener: Listener) -> Outcomes:
    """Tune again, from the current settings, on whatever the server and hardware have become."""
    # Optuna and pandas take a second to import, which a retune that finds no change can do without.
    from tuner.execution.retry import recover_lost_trial
    from tuner.execution.run import ActiveRun, exclusive_hardware, tune_models
    from tuner.report.page import write_report

    started, running = time.monotonic(), request.running
    service = existing_service(running.stop_unit) if running.stop_unit else None
    with open_run(request.run) as folder, stopped(service, listener):
        before = {final.model: final for final in folder.finals()}
        verdicts = dict.fromkeys(before, RetuneVerdict.FAILED)
        recover_lost_trial(folder, Listener())
        number = folder.begin_retune()
        try:
            environment, manifest = _environment_now(folder, server, number, listener)
            factory = JobFactory(environment, manifest, listener)
            specs = [spec for spec in manifest.jobs if spec.name in before]
            jobs = [
                factory.for_retune(s, folder, new_reference=request.new_reference) for s in specs
            ]
            jobs = [replace(job, search_until=request.more_trials) for job in jobs]
        except TuneError as error:
            return verdicts, dict.fromkeys(before, error)
        with exclusive_hardware(environment, manifest, running, listener):
            if not running.allow_busy and (busy := _busy_gpu_error(folder.manifest, manifest)):
                return verdicts, dict.fromkeys(before, busy)
            deadline = started + (request.time_s or manifest.request.time_s or math.inf)
            failures = tune_models(ActiveRun(environment, folder, listener), jobs, deadline)
        for final in folder.finals():
            if final.model not in failures:
                verdicts[final.model] = _verdict(
                    before[final.model], final, folder, environment.build
                )
        if not failures:
            folder.end_retune(manifest)
        write_report(folder.path, listener)
        return verdicts, failures


def _environment_now(
    folder: RunFolder, server: Program, number: int, listener: Listener
) -> tuple[Environment, Manifest]:
    """Detect the environment, and return it with the manifest of the new round."""
    previous, engine = folder.manifest, engine_of(folder.manifest)
    launch = with_withheld_values(previous.launch, folder.trials, listener)
    variables = launch_variables(launch) | engine.config_file_overrides(listener)
    build = server.inspect(engine, variables)
    gpus = GpuChoice(previous.hardware.gpus, launch.rpc)
    environment = detect_environment(engine, build, variables, previous.jobs, gpus, listener)
    # The current FINAL replaces the user's baseline, and a retune always validates.
    settings = {"baseline": None, "baseline_fault": None, "validate_ctx": True}
    now = {
        "request": previous.request.model_copy(update=settings),
        "launch": _launch_for(environment, launch, listener),
        "round": number,
    }
    return environment, environment.describe(previous.model_copy(update=now))


def _launch_for(environment: Environment, launch: Launch, listener: Listener) -> Launch:
    """Return the launch without the flags that this build lacks.

    Raise TuneError if one is a serving flag other than logging, since those guard the server.
    """
    options, logging = environment.build.options, environment.engine.SERVING.logging
    flags, dropped = map(words_of_flags, sift([*launch.flags, *launch.dropped_flags], options))
    if dropped:
        listener.warn(f"This build does not take {system.shell_line(dropped)}, so it is left out.")
    serving, refused = sift(launch.serving_flags, options)
    if any(not flag.name.startswith(logging) for flag in refused):
        raise TuneError(
            f"This build does not take {system.shell_line(words_of_flags(refused))}.",
            "Go back to the earlier build, or tune afresh with the flags that this one has.",
        )
    changed = {"flags": flags, "dropped_flags": dropped, "serving_flags": words_of_flags(serving)}
    env = without_variables(environment.variables, launch.withheld_env)
    return launch.model_copy(update={**changed, "env": env, "identity": None})


def _busy_gpu_error(previous: Manifest, now: Manifest) -> TuneError | None:
    """Return an error if other programs hold much more of a GPU than they did.

    Settings that were fitted around one night's training job would stay long after it had gone.
    """
    for old, new in zip(previous.hardware.gpus, now.hardware.gpus, strict=True):
        held_before, held = (gpu.device.total_mib - gpu.device.free_mib for gpu in (old, new))
        if not new.unified and held - held_before > _NOTABLE_MIB:
            return TuneError(
                f"Other programs now hold {held - held_before} MiB more of GPU {new.number}.",
                "Stop them, or tune for what they leave with tune retune --allow-busy.",
            )
    return None


def _verdict(before: Final, now: Final, folder: RunFolder, build: Build) -> RetuneVerdict:
    """Return the verdict on a job's new FINAL, compared with its previous one."""
    if folder.decline_of(now):
        return RetuneVerdict.REGRESSED
    earlier = served(before, folder.manifest)
    _, refused = sift([*earlier.measured, *earlier.serving], build.options)
    if now.verdict is Verdict.BASELINE_FAILED or any(flag.name for flag in refused):
        return RetuneVerdict.REPAIRED
    return RetuneVerdict.IMPROVED if now.verdict is Verdict.IMPROVED else RetuneVerdict.KEPT
