"""The cause and the remedy to report when no configuration works."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tuner.engines.base import HOST_RAM, EngineJob, Plan
from tuner.errors import BadInput, TuneError
from tuner.progress import Listener
from tuner.records import Drift, Params, Status, Trial
from tuner.report.phrases import allowance
from tuner.search.job import TuningJob
from tuner.space.knobs import Knob
from tuner.store.files import trial_log_path

_SMALLEST_CTX = 512
_REMEDIES = {
    Status.UNSUPPORTED: "Remove the setting behind that, or use another build of {engine}.",
    Status.CRASHED: "Check the model and the flags after -- by running the log's first line.",
    Status.TIMEOUT: "Check the GPU driver and the disk, or try another build of {engine}.",
    Status.BAD_OUTPUT: "Check the model file and the flags after --, or try another build. "
    "If it went wrong only with the context full, lower --ctx.",
    Status.OVER_LIMIT: "Raise --max-ttft, or lower --prompt-tokens.",
}


def explain_failure(job: TuningJob, trials: Sequence[Trial], logs: Path) -> TuneError:
    """Return why no configuration of a job worked, and what to do about it."""
    failed = [trial for trial in trials if trial.status.failed]
    cause = f"No configuration of {job.spec.name} works."
    if not failed:
        return TuneError(cause, memory_advice(job, trials))
    last = failed[-1]
    cause += (
        f" Trial {last.id}: {str(last.cause).rstrip('.')} (see {trial_log_path(logs, last.id)})."
    )
    if last.remedy:
        return TuneError(cause, last.remedy)
    if last.drifted_from is Drift.LAST_BUILD:
        remedy = (
            "Go back to the earlier build. If the change is a fix, retune with --new-reference."
        )
        return TuneError(cause, remedy)
    if divergences := [t.kl for t in failed if t.kl and t.drifted_from is Drift.REFERENCE]:
        return TuneError(cause, f"What fits changes the output. {allowance(min(divergences))}")
    if not last.lacked_memory:
        return TuneError(
            cause, _REMEDIES[last.status].format(engine=job.engine.build.server.engine)
        )
    return TuneError(cause, memory_advice(job, trials))


def memory_advice(job: TuningJob, trials: Sequence[Trial]) -> str:
    """Return by how much the leanest candidate misses, and which changes would make room."""
    leanest, ctx = _leanest(job.engine, trials), job.spec.ctx
    if not leanest.excess_mib:
        return "A leaner configuration may fit: raise --trials or --time."

    def fits(ctx: int, pins: Params) -> bool:
        knobs = job.engine.knobs | {k: Knob(k, (value,), "the advice") for k, value in pins.items()}
        spec = job.spec.model_copy(update={"ctx": ctx})
        varied = replace(job.engine, spec=spec, knobs=knobs, listener=Listener())
        try:
            return not _leanest(varied, trials).excess_mib
        except BadInput:  # The change conflicts with one of the user's pins.
            return False

    halvings = (ctx >> shift for shift in range(1, (ctx // _SMALLEST_CTX).bit_length()))
    fixes = [next((f"--ctx {smaller}" for smaller in halvings if fits(smaller, {})), None)]
    for ways in job.engine.priors.ways_to_make_room():
        fixes.append(next((advice for advice, pins in ways.items() if fits(ctx, pins)), None))
    shortfall = (
        f"The leanest candidate is {leanest.excess_mib} MiB over the limit on {leanest.limit}."
    )
    if options := list(filter(None, fixes)):
        return f"{shortfall} It should fit with {' or with '.join(options)}."
    limits = job.engine.limits
    if leanest.limit == HOST_RAM and (mib := limits.ram_limit_mib) == limits.available_ram_mib():
        return (
            f"{shortfall} The baseline may use only {mib} MiB: raise the memory limit of its unit "
            "or container, or use a smaller quantization."
        )
    return (
        f"{shortfall} No context or KV type makes up for that: use a smaller quantization, "
        "free some memory, choose other --gpus, or relax --headroom and --vram-limit."
    )


def _leanest(engine: EngineJob, trials: Sequence[Trial]) -> Plan:
    """Return the plan that is least over the memory limits.

    The choice is among the defaults and the first two of the engine's memory trades.
    """
    space, planner = engine.space, engine.planner(trials)
    centre = space.nearest_point(space.defaults)
    trades = engine.priors.memory_trades(planner, centre, trials)[:2]
    choices = filter(None, (space.normalize({**centre, **move}) for move in trades))
    return min(map(planner.place, (space.defaults, *choices)), key=lambda plan: plan.excess_mib)
