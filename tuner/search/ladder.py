"""Measuring one rung of a ladder: a model at one context, placed or tuned, then filled."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from tuner.engines.base import Plan
from tuner.records import Final, JobSpec, Label, Phase, Rung, Status, Trial, TurnTimes, Verdict
from tuner.search.candidates import placements, skip_reason
from tuner.search.confirm import Outcome, choose_final, final_record
from tuner.search.executor import Executor, TrialRequest
from tuner.search.job import TuningJob
from tuner.search.loop import search
from tuner.search.reference import is_cache_pinned
from tuner.search.validate import validation_task
from tuner.space.search_space import set_values
from tuner.store.results import peak_vram
from tuner.workloads.tasks import LongConversation

_MOST_PLACEMENTS = 5


def measure_rung(job: TuningJob, executor: Executor) -> tuple[Trial | None, Final | None]:
    """Measure a rung. Return its trial, if any plan was worth one, and its FINAL."""
    outcome: Outcome | None = None
    if job.settings.trials:
        search(job, executor)
        outcome = choose_final(job, executor)
        trial = _fill_context_once(executor, outcome.trials[0]) if outcome else None
    elif trial := _place(job, executor):
        outcome = Outcome(Verdict.PLACED, [trial], trial if trial.vram else None)
    if not (trial and outcome and trial.status is Status.OK):
        return trial, None
    searched = [each for each in executor.trials if each.phase is not Phase.RUNG]
    return trial, final_record(job, outcome, searched)


def rung_row(job: TuningJob, trial: Trial) -> Rung:
    """Return the ladder's row for the trial that measured a rung."""
    # A server produces garbage at full speed, so that speed is not reported.
    is_sound = trial.status is not Status.BAD_OUTPUT
    cold, warm = (next(iter(trial.samples), None), trial.follow_ups) if is_sound else (None, [])
    traits = job.engine.traits(trial.params)
    on_gpu, offload = bool(trial.vram) and traits.uses_gpu, traits.offload if trial.vram else {}
    return failed_rung(job.spec, trial.status, trial.cause).model_copy(
        update={
            "ttft_s": cold and cold.ttft_s,
            "duration_s": cold and cold.wall_s,
            "decode_tps": cold and round(cold.decode_tps, 2),
            "prefill_tps": cold and round(cold.prefill_tps, 2),
            "input_tokens": cold and cold.prompt_tokens,
            "output_tokens": cold and cold.generated_tokens,
            "placement": "GPU" if trial.gpu_only else "GPU + RAM" if on_gpu else "CPU",
            "vram_mib": peak_vram([trial])[1],
            "offloaded_mib": round(trial.estimate.offloaded) if trial.vram else None,
            "kv": "/".join(dict.fromkeys(map(str, traits.kv_cache.types.values()))),
            "offload": " ".join(f"{name}={value}" for name, value in offload.items()) or None,
            "warm_ttft_s": round(fmean(turn.ttft_s for turn in warm), 4) if warm else None,
            "warm_tps": round(fmean(turn.decode_tps for turn in warm), 2) if warm else None,
            "warm_followups": len(warm) // job.settings.parallel,
            "cache_reused": all(turn.reused_cache for turn in warm) if warm else None,
            "warm_turns": TurnTimes.of([(turn.ttft_s, turn.wall_s) for turn in warm]),
            "params": trial.params,
            "trial": trial.id,
            "worker": trial.worker,
        }
    )


def failed_rung(spec: JobSpec, status: Status, cause: str | None) -> Rung:
    """Return a row with no figures."""
    fields = {"status": status, "cause": cause, "beyond_training": spec.beyond_training}
    return Rung.model_validate({"model": spec.model_name, "ctx": spec.ctx, **fields})


def _fill_context_once(executor: Executor, final: Trial) -> Trial:
    """Return the trial that fills FINAL's context. A resumed run may have it already."""
    done = [trial for trial in executor.trials if trial.phase is Phase.RUNG]
    request = TrialRequest(final, Phase.RUNG, final.label, LongConversation())
    return done[-1] if done else executor.run(request)


def first_plan(job: TuningJob, *, surely: bool = False) -> Plan:
    """Return the placement that a rung would try first, or else one that is ruled out.

    With `surely`, one that may be a little over a limit is passed over.
    """
    for plan in _plans(job, []):
        if not (_skip_reason(job, plan, []) or (surely and plan.excess_mib)):
            break
    return plan


def rung_label(job: TuningJob, plan: Plan) -> str:
    return Label.DEFAULTS if _is_defaults(job, plan) else job.engine.label(plan)


def _place(job: TuningJob, executor: Executor) -> Trial | None:
    """Try ever smaller placements until one fits. Return the last trial."""
    while len(tried := _attempts(executor.trials)) < _MOST_PLACEMENTS:
        plans = (p for p in _plans(job, executor.trials) if not _skip_reason(job, p, tried))
        if not all(t.lacked_memory or t.refused for t in tried) or not (plan := next(plans, None)):
            break
        request = TrialRequest(plan, Phase.RUNG, rung_label(job, plan), LongConversation())
        if _needs_check(job, executor.trials, plan):
            check = validation_task(job, executor, plan, fill=False)
            request = replace(request, phase=Phase.VALIDATE, task=check)
        executor.run(request)
    return tried[-1] if tried else None


def _attempts(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that measured a rung, or that failed on the way to it."""
    failed_checks = [t for t in trials if t.phase is Phase.VALIDATE and t.status.failed]
    return [trial for trial in trials if trial.phase is Phase.RUNG or trial in failed_checks]


def _needs_check(job: TuningJob, trials: Sequence[Trial], plan: Plan) -> bool:
    """Return True if the largest context could rest on a quantized cache that is unchecked."""
    cache = job.kv_cache(plan.params)
    if not (job.settings.seeks_largest_ctx and cache.is_quantized) or is_cache_pinned(job):
        return False
    checks = (t for t in (*job.neighbours, *trials) if t.phase is Phase.VALIDATE)
    return not any(t.status is Status.OK and job.kv_cache(t.params) == cache for t in checks)


def _skip_reason(job: TuningJob, plan: Plan, tried: Sequence[Trial]) -> str | None:
    return skip_reason(job, plan, [*tried, *(trial for trial in job.neighbours if trial.refused)])


def _plans(job: TuningJob, trials: Sequence[Trial]) -> Iterator[Plan]:
    """Yield the defaults if they fit, then what keeps the most on the GPUs with a sound cache."""
    known = [*job.neighbours, *trials]
    space, planner = job.space, job.engine.planner(known)
    defaults = planner.place(space.defaults)
    if _is_defaults(job, defaults) and not defaults.excess_mib:
        yield defaults
    centre = space.nearest_point(space.defaults)
    for move in job.engine.priors.memory_trades(planner, centre, known):
        choices = space.normalize({**centre, **move})
        if choices and not job.kv_cache(set_values(move)).is_lossy:
            yield from placements(planner, choices)
    yield defaults


def _is_defaults(job: TuningJob, plan: Plan) -> bool:
    """Return True if the plan is the defaults, and any GPUs hold the whole model."""
    return plan.choices == job.space.defaults and not (job.on_gpu and plan.estimate.offloaded)
