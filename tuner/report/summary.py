"""The text that ends a run or a dry run."""

from collections.abc import Sequence

from tuner.engines import engine_of
from tuner.engines.base import Engine
from tuner.records import Final, JobSpec, Manifest, Phase, Preview, Serves, Trial
from tuner.report.conclusion import Conclusion, searched_trials
from tuner.report.phrases import change_lines, in_flags, job_line, turn_times, wrap
from tuner.report.quantizations import quantizations_of, speed_alone_note
from tuner.report.tables import named_rows_text, predictions, ranking_table, side_by_side
from tuner.space.knobs import KvCache
from tuner.store.stored import StoredRun
from tuner.workloads.quality import is_poor


def job_summary(
    manifest: Manifest, job: JobSpec, trials: Sequence[Trial], final: Final | None
) -> list[str]:
    """Return paragraphs on a job's search, its failures, and FINAL beside the baseline."""
    paragraphs, objective = [wrap(job_line(manifest, job))], manifest.request.objective
    units = "tok/s; peak MiB on each GPU" if manifest.hardware.gpus else "tok/s"
    if searched := searched_trials(trials):
        paragraphs.append(
            f"One trial each, so small differences are noise ({units}):\n"
            + ranking_table(searched, objective, manifest.server.engine)
        )
    if failed := [trial for trial in trials if trial.status.failed]:
        failures = (_failure_line(trial, manifest.server.engine) for trial in failed)
        paragraphs.append("\n".join(["Failed:", *failures]))
    if voided := [(t.id, cause) for t in trials for cause in t.voided if not t.status.failed]:
        lines = (wrap(cause, f"{number:3} ", "    ") for number, cause in voided)
        paragraphs.append("\n".join(["Failed once, and worked when run again:", *lines]))
    if final:
        compared = {"baseline": final.baseline} if final.baseline else {}
        paragraphs.append(
            "In fresh trials:\n" + side_by_side({**compared, "FINAL": final}, objective)
        )
        paragraphs.append("\n".join(map(wrap, final_notes(manifest, trials, final))))
    return paragraphs


def conclusion_text(conclusion: Conclusion) -> list[str]:
    """Return the paragraphs that give the verdict, what FINAL changes, and why."""
    changes = "\n".join(["From the baseline to FINAL:", *change_lines(conclusion.changes)])
    paragraphs = [wrap(conclusion.verdict), *([changes] if conclusion.changes else [])]
    return [*paragraphs, wrap(" ".join(conclusion.reasons))] if conclusion.reasons else paragraphs


def final_notes(manifest: Manifest, trials: Sequence[Trial], final: Final) -> list[str]:
    """Return notes on FINAL's output, its drafting and its fit in memory."""
    retuned = "This is a retune, so its baseline is the settings that were current before it."
    workers = f"The fresh trials ran on {' '.join(sorted(final.workers))}."
    return [
        *([retuned] if final.round > 1 else []),
        *([workers] if final.workers else []),
        *_turn_notes(manifest, trials, final),
        *_output_notes(manifest, trials, final),
        *dict.fromkeys(trial.remedy for trial in trials if trial.remedy),
        *_drafting_notes(engine_of(manifest), trials, final),
        *_fit_notes(manifest, final),
    ]


def models_text(run: StoredRun) -> list[str]:
    """Return the paragraphs that compare a run's models: by speed, and by divergence if known."""
    groups, finals, paragraphs = quantizations_of(run), run.finals(), []
    if len(finals) > max([1, *(len(group.files) for group in groups)]):
        paragraphs.append(_speed_comparison(finals))
    for group in groups:
        table = named_rows_text([file.cells() for file in group.files])
        paragraphs += [f"{wrap(group.title)}:\n{table}", "\n".join(map(wrap, group.notes()))]
    note = speed_alone_note(run.manifest.jobs)
    return list(filter(None, [*paragraphs, note and wrap(note)]))


def _speed_comparison(finals: Sequence[Final]) -> str:
    """Return a table of each model's FINAL, the fastest first: one for each kind of request."""
    tables = []
    for serves in dict.fromkeys(final.serves for final in finals):
        alike = sorted(
            (f for f in finals if f.serves is serves), key=lambda f: -f.score(f.objective)
        )
        tables.append(side_by_side({final.model: final for final in alike}, alike[0].objective))
    return "FINAL of each model:\n" + "\n\n".join(tables)


def _failure_line(trial: Trial, engine: str) -> str:
    phase = "" if trial.phase in (Phase.BASELINE, Phase.SEARCH) else f", {trial.phase}"
    line = f"{trial.status} ({in_flags(trial.label, engine)}{phase}): {trial.cause}"
    return wrap(line, f"{trial.id:3} ", "    ")


def _turn_notes(manifest: Manifest, trials: Sequence[Trial], final: Final) -> list[str]:
    """Return notes on the times of warm turns, and on how much of them the cache served."""
    if not final.warm_turns:
        return []
    baseline = final.baseline if final.confirmed_gain else None
    sides = (("The baseline", baseline and baseline.warm_turns), ("FINAL", final.warm_turns))
    turns = (turn for trial in trials if trial.id in final.trials for turn in trial.warm_turns)
    least, users = (
        min((turn.cached_tokens or 0 for turn in turns), default=0),
        manifest.request.parallel,
    )
    together = f" {users} users took turns at once." if users > 1 else ""
    return [
        *(f"{name}: {turn_times(times)}." for name, times in sides if times),
        f"Every turn took at least {least} tokens from the prompt cache.{together}",
    ]


def _output_notes(manifest: Manifest, trials: Sequence[Trial], final: Final) -> list[str]:
    """Return notes on what the output check found, or on why it did not run."""
    validations = [t for t in trials if t.phase is Phase.VALIDATE and t.params == final.params]
    if not (validations or final.kl is not None):
        return ["Output was NOT checked: --time was too short."]
    if not final.objective.generates:
        accepted = [t.checked_tokens for t in validations if t.checked_tokens][-1:]
        return [
            _similarity_note(final, 1 - (final.kl_limit or manifest.request.max_kl)),
            *(f"It takes an input of {tokens} tokens." for tokens in accepted),
        ]
    cache = engine_of(manifest).traits(final.params).kv_cache
    notes = [_divergence_note(final, final.kl_limit or manifest.request.max_kl, cache)]
    references = [t.probe.fluency for t in trials if t.probe and t.probe.fluency]
    if validations and validations[-1].checked_tokens == 0:
        notes.append("Output was NOT checked for garbage: the server gave no token ids.")
    elif references and is_poor(references[-1]):
        notes.append(
            "Even with an f16 KV cache and default settings, this model's answer repeats itself or "
            "makes no sense, so the check for garbage shows little. Read an answer yourself."
        )
    if validations and validations[-1].image_checked:
        notes.append("It also answered about an image.")
    return notes


def _similarity_note(final: Final, limit: float) -> str:
    what = "vectors" if final.serves is Serves.EMBEDDINGS else "order of scores"
    if final.similarity is None:
        return f"Its {what} could NOT be compared with this model's on plain settings."
    note = (
        f"Similarity of its {what} to this model's on plain settings: "
        f"{final.similarity:.4f}, limit {limit:.4g}."
    )
    if final.kl_floor is not None:
        note += f" Harmless changes alone give {1 - final.kl_floor:.4f}."
    if final.similarity < limit:
        note += " That is under the limit, which your own settings are not held to."
    return note


def _divergence_note(final: Final, limit: float, cache: KvCache) -> str:
    if final.kl is None:
        return "Output was NOT compared with an f16 KV cache's: there were no figures to compare."
    floor = "" if final.kl_floor is None else f" Harmless changes alone give {final.kl_floor:.4f}."
    if final.kl <= limit:
        return (
            f"Output matches this model's with an f16 KV cache: KL divergence {final.kl:.4f}, "
            f"limit {limit:.3g}.{floor}"
        )
    if cache.is_quantized:
        return (
            "The KV type that you pinned changes the output: its KL divergence from an f16 cache "
            f"is {final.kl:.4f}, where {limit:.3g} is the limit for other types.{floor}"
        )
    return (
        f"The baseline's output is a KL divergence of {final.kl:.4f} from the reference's, over "
        f"the limit of {limit:.3g}. Both have an f16 KV cache, so it is not held against it.{floor}"
    )


def _drafting_notes(engine: Engine, trials: Sequence[Trial], final: Final) -> list[str]:
    notes = []
    timed = [(engine.traits(trial.params).drafter, trial) for trial in trials if trial.samples]
    useful = {drafter for drafter, trial in timed if trial.gained_from_drafting}
    for drafter in dict.fromkeys(drafter for drafter, _ in timed):
        if drafter and drafter not in useful:
            is_kept = drafter == engine.traits(final.params).drafter
            fate = "It stays only because you had it" if is_kept else "It is left out"
            notes.append(f"{drafter} drafted nothing of use on these prompts. {fate}.")
    if final.tps_by_kind:
        by_kind = ", ".join(f"{kind} {tps:.1f}" for kind, tps in final.tps_by_kind.items())
        notes.append(f"FINAL's speed depends on the text. In tok/s: {by_kind}.")
    return notes


def _fit_notes(manifest: Manifest, final: Final) -> list[str]:
    """Return notes on FINAL's full-context validation, RPC servers and VRAM figures."""
    if not manifest.hardware.gpus:
        return []
    if final.validated_ctx and not final.objective.generates:
        notes = [f"Validated with the longest inputs, read at {final.full_context_tps:.1f} tok/s."]
    elif final.validated_ctx:
        notes = [
            f"Validated with the context full ({final.validated_ctx} tokens), "
            f"where it decodes at {final.full_context_tps:.1f} tok/s."
        ]
    else:
        reason = "--time was too short" if manifest.request.validate_ctx else "--no-validate"
        notes = [f"NOT validated at full context ({reason}): a long prompt may run out of memory."]
    if servers := manifest.launch.rpc:
        notes.append(f"FINAL needs its RPC servers to be up and free: {', '.join(servers)}.")
        in_use = {peak.get("rpc") for peak in final.vram if peak["used"] != 0}
        if idle := " and ".join(server for server in servers if server not in in_use):
            notes.append(f"It keeps nothing on {idle}. To need fewer, tune again with fewer.")
    if "server log" in (final.vram_source or ""):
        notes.append("VRAM is the server's own buffer sizes, without the driver's overhead.")
    return notes


def job_plan(
    manifest: Manifest, job: JobSpec, description: str, previews: Sequence[Preview]
) -> list[str]:
    """Return a dry run's paragraphs: the model, the opening candidates, and those ruled out."""
    paragraphs = [f"{wrap(job_line(manifest, job))}\nModel: {description}"]
    if job.yardstick:
        paragraphs[0] += f"\nIts divergence is measured from {job.yardstick.path}"
    numbers = [gpu.number for gpu in manifest.hardware.gpus]
    if candidates := [preview for preview in previews if not preview.reason]:
        table = predictions(candidates, numbers, engine_of(manifest))
        paragraphs.append(f"Opening candidates, with predicted MiB:\n{table}")
    if ruled_out := [preview for preview in previews if preview.reason]:
        as_flags = engine_of(manifest).as_flags
        lines = [wrap(f"{as_flags(p.label)} {p.reason}", "  ", "    ") for p in ruled_out]
        paragraphs.append("\n".join(["Ruled out:", *lines]))
    return paragraphs
