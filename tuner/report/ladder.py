"""The tables that present a ladder, and the largest contexts that the ladder found."""

from collections.abc import Iterable

from tuner.records import Ladder, Rung, Status
from tuner.report.largest import largest_answers
from tuner.report.phrases import figure, in_flags, turn_times, wrap
from tuner.report.tables import figures_text
from tuner.store.stored import StoredRun
from tuner.units import format_count
from tuner.workloads.conversations import FOLLOW_UPS

_BEYOND = "* is beyond the context that the model was trained for."
_SPEEDS = ("ctx", "in", "out", "TTFT s", "total s", "prefill", "decode", "warm TTFT", "warm decode")
_PLACEMENT = ("ctx", "status", "where", "VRAM", "in RAM", "KV", "offload", "warm", "cache")


def cells(row: Rung) -> dict[str, str]:
    """Return the text of a rung's table cells, by column heading."""
    return {
        "ctx": format_count(row.ctx) + ("*" if row.beyond_training else ""),
        "status": row.status.value,
        "in": figure(row.input_tokens, 0),
        "out": figure(row.output_tokens, 0),
        "TTFT s": figure(row.ttft_s, 2),
        "total s": figure(row.duration_s, 2),
        "prefill": figure(row.prefill_tps, 0),
        "decode": figure(row.decode_tps),
        "warm TTFT": figure(row.warm_ttft_s, 3),
        "warm decode": figure(row.warm_tps),
        "warm": f"{row.warm_followups}/{FOLLOW_UPS}",
        "cache": {True: "reused", False: "MISSED", None: "-"}[row.cache_reused],
        "where": row.placement or "-",
        "VRAM": figure(row.vram_mib, 0),
        "in RAM": figure(row.offloaded_mib, 0),
        "KV": row.kv or "-",
        "offload": in_flags(row.offload or "-"),
    }


def by_model(ladder: Ladder) -> dict[str, list[Rung]]:
    models = dict.fromkeys(row.model for row in ladder.rows)
    return {model: [row for row in ladder.rows if row.model == model] for model in models}


def largest_contexts(rows: list[Rung], min_tps: float | None) -> dict[str, int | None]:
    """Return the largest context that stays on the GPU, and the largest that keeps `min_tps`."""

    def largest(goal: float | None) -> int | None:
        return max((row.ctx for row in rows if row.meets(goal)), default=None)

    return {
        "largest_ctx_on_gpu": largest(None),
        "largest_ctx_at_min_tps": largest(min_tps) if min_tps else None,
    }


def ladder_notes(ladder: Ladder) -> list[str]:
    """Return the footnote for a starred context, several users' turns, and each failure."""
    notes = [_BEYOND] if any(row.beyond_training for row in ladder.rows) else []
    notes += [
        f"{row.model} at {format_count(row.ctx)}: {turn_times(row.warm_turns)}."
        for row in ladder.rows
        if row.warm_turns and row.warm_turns.count > FOLLOW_UPS
    ]
    failed = (row for row in ladder.rows if row.status is not Status.OK)
    return notes + [f"{r.model} at {format_count(r.ctx)}: {r.status}, {r.cause}" for r in failed]


def ladder_answers(run: StoredRun) -> list[str]:
    """Return a line for each model that states its largest contexts."""
    if run.manifest.request.seeks_largest_ctx:
        unsettled = "The search has not ended. tune resume carries on."
        unfinished = [f"{job.model_name}: {unsettled}" for job in run.unfinished_jobs()]
        return [*map(str, largest_answers(run)), *unfinished]
    ladder, answers = run.rungs(), []
    for model, rows in by_model(ladder).items():
        named = {row.ctx: cells(row)["ctx"] for row in rows}
        on_gpu, fast = largest_contexts(rows, ladder.min_tps).values()
        on_cpu = any(row.placement == "CPU" and not row.offload for row in rows)
        questions = [] if on_cpu else [("stays on the GPU", on_gpu)]
        if ladder.min_tps:
            questions.append((f"keeps {ladder.min_tps:g} tok/s", fast))
        sentences = (
            f"The largest context that {does} is {named[ctx]}." if ctx else f"No context {does}."
            for does, ctx in questions
        )
        opening = f"{model}: It ran on the CPU alone." if on_cpu else f"{model}:"
        answers.append(" ".join([opening, *sentences]))
    return answers


def ladder_text(ladder: Ladder) -> list[str]:
    """Return a ladder as paragraphs. Each model has two tables, so as to fit in 80 columns."""
    paragraphs = []
    for model, rows in by_model(ladder).items():
        paragraphs.append(f"{model} (speeds in tok/s, memory in MiB)\n{_table(rows, _SPEEDS)}")
        paragraphs.append(_table(rows, _PLACEMENT))
    notes = "\n".join(map(wrap, ladder_notes(ladder)))
    return [*paragraphs, notes] if notes else paragraphs


def _table(rows: list[Rung], columns: Iterable[str]) -> str:
    return figures_text([{name: each[name] for name in columns} for each in map(cells, rows)])
