"""Tables of results, as plain text, CSV or Markdown."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from tuner.engines.base import Engine
from tuner.records import Objective, Preview, Result, Trial
from tuner.report.phrases import WIDTH, in_flags, wrap
from tuner.store.results import summarise

_UNKNOWN = "-"
_LEAST_SETTINGS_WIDTH = 16
_COLUMNS = {
    Objective.DECODE: "decode",
    Objective.PREFILL: "prefill",
    Objective.TURN: "turn ms",
    Objective.THROUGHPUT: "all streams",
    Objective.EMBEDDING: "embedding",
    Objective.RERANKING: "reranking",
}


def ranking_table(trials: Sequence[Trial], objective: Objective, engine: str) -> str:
    """Return a table of trials that each gave a speed, fastest first."""
    rows = [
        {
            "#": trial.id,
            **_figures(summarise([trial], trial.label), objective),
            "status": trial.status.value,
            "worker": trial.worker,
            "settings": in_flags(trial.label, engine),
        }
        for trial in sorted(trials, key=lambda trial: -_table_score(trial, objective))
    ]
    return _frame_text(pd.DataFrame(rows))


def _table_score(trial: Trial, objective: Objective) -> float:
    """Return a trial's score. One that was pruned early has a decode speed, and nothing else."""
    return trial.score(objective) if trial.samples or objective is Objective.DECODE else 0


def side_by_side(results: Mapping[str, Result], objective: Objective) -> str:
    """Return a table with a row for each named result."""
    rows = [
        {"": name, **_figures(result, objective), "trials": len(result.trials)}
        for name, result in results.items()
    ]
    return _frame_text(pd.DataFrame(rows))


def predictions(previews: Sequence[Preview], gpu_numbers: Sequence[int], engine: Engine) -> str:
    """Return a table of the memory that each candidate of a dry run should need."""
    rows = [
        {f"GPU {n}": mib for n, mib in zip(gpu_numbers, preview.predicted_vram_mib, strict=True)}
        | {"RAM": preview.predicted_ram_mib}
        | {
            "split": engine.traits(preview.params).gpu_split,
            "settings": engine.as_flags(preview.label),
        }
        for preview in previews
    ]
    return _frame_text(pd.DataFrame(rows))


def _figures(result: Result, objective: Objective) -> dict[str, object]:
    """Return a result's cells by column, with the objective's own first."""
    used = "+".join(str(_UNKNOWN if gpu["used"] is None else gpu["used"]) for gpu in result.vram)
    own = result.throughput_tps
    if objective is Objective.TURN:
        own = None if result.turn_s is None else 1000 * result.turn_s
    figures: dict[str, object] = {_COLUMNS[objective]: own}
    figures[objective.speed_name] = result.avg_tps
    if objective.generates:
        figures["prefill"] = result.prefill_tps
    return figures | {"VRAM": used or None}


def named_rows_text(rows: Sequence[Mapping[str, str]]) -> str:
    """Return a table of formatted figures, whose last column is a name."""
    *columns, last = rows[0]
    lines = figures_text([{name: row[name] for name in columns} for row in rows]).splitlines()
    names = [last, *(row[last] for row in rows)]
    return "\n".join(f"{line}  {name}" for line, name in zip(lines, names, strict=True))


def figures_text(rows: Sequence[Mapping[str, str]]) -> str:
    """Return a right-aligned table of figures that are already formatted."""
    frame = pd.DataFrame(rows)
    widths = [1 + max(len(name), *frame[name].str.len()) for name in rows[0]]
    return frame.to_string(index=False, col_space=widths)


def _frame_text(frame: pd.DataFrame) -> str:
    """Return a table with numbers aligned right and words left. Empty columns are left out.

    A last column of settings is wrapped, so that the table keeps to the terminal's width.
    """
    frame = frame.dropna(axis="columns", how="all")
    if "settings" in frame:
        lines = _frame_text(frame.drop(columns="settings")).splitlines()
        indent = max(map(len, lines)) + 2
        cells = zip(lines, ["settings", *frame["settings"]], strict=True)
        width = max(WIDTH, indent + _LEAST_SETTINGS_WIDTH)
        return "\n".join(
            wrap(text, line.ljust(indent), " " * indent, width) for line, text in cells
        )
    formatters = {}
    for name in frame.select_dtypes(exclude="number").columns:
        width = max(len(name), *frame[name].fillna(_UNKNOWN).str.len())
        formatters[name] = f" {{:<{width}}}".format
    headers = [formatters[name](name) if name in formatters else name for name in frame.columns]
    with pd.option_context("display.max_colwidth", None):
        text = frame.to_string(
            index=False,
            header=headers,
            formatters=formatters,
            float_format="{:.1f}".format,
            na_rep=_UNKNOWN,
        )
    return "\n".join(line.rstrip() for line in text.splitlines())


def flattened(row: Mapping[str, Any]) -> dict[str, object]:
    """Return a row with each figure of its `warm_turns` as a column, after the others."""
    turns = {f"warm_{name}": value for name, value in (row["warm_turns"] or {}).items()}
    return {name: value for name, value in row.items() if name != "warm_turns"} | turns


def csv_text(rows: Sequence[Mapping[str, object]]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    if not rows:
        return ""
    lines = [map(markdown_text, rows[0]), ["---:"] * len(rows[0])]
    lines += [map(markdown_text, row.values()) for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_text(text: str) -> str:
    """Return the text on one line, escaped for Markdown.

    An underscore inside a word, as in Q4_K_M, needs no escape.
    """
    return re.sub(r"[\\`*|<>\[\]&~#$@]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def _escape_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    is_formula = isinstance(cell, str) and (
        cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    )
    return f"'{cell}" if is_formula else cell
