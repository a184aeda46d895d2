"""Tables for a spreadsheet, or to paste into a discussion."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

from tuner import system
from tuner.records import Trial
from tuner.store.results import summarise

Row = Mapping[str, object]
_FIGURES = {"avg_tps", "best_tps", "prefill_tps", "ttft_s", "turn_s", "throughput_tps"}


def csv_text(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    if not rows:
        return ""
    lines = [map(markdown_text, rows[0]), ["---:"] * len(rows[0])]
    lines += [map(markdown_text, row.values()) for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_text(text: str) -> str:
    """An underscore inside a word, as in Q4_K_M, is safe as it is."""
    return re.sub(r"[\\`*|<>\[\]&~#$@]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def trial_rows(trials: Sequence[Trial]) -> list[Row]:
    gpus = sorted({peak.gpu for trial in trials for peak in trial.vram})
    knobs = list(dict.fromkeys(name for trial in trials for name in trial.params))
    return [_row(trial, gpus, knobs) for trial in trials]


def _row(trial: Trial, gpus: Sequence[int], knobs: Sequence[str]) -> Row:
    speeds = dict(summarise([trial], trial.label)) if trial.decode_speeds else {}
    used = {peak.gpu: peak.used for peak in trial.vram}
    about = ("id", "model", "round", "build", "phase", "label", "status", "cause")
    return {
        **{name: getattr(trial, name) for name in about},
        **{name: speeds.get(name) for name in sorted(_FIGURES)},
        **{
            name: getattr(trial, name)
            for name in ("kl", "boot_s", "duration_s", "ram_mib", "gpu_only")
        },
        **{f"vram_gpu{gpu}_mib": used.get(gpu) for gpu in gpus},
        **{f"params.{name}": trial.params.get(name) for name in knobs},
        "command": system.shell_line(trial.command, trial.env),
        **({"worker": trial.worker} if trial.worker else {}),
    }


def _inert(cell: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(cell, str) and (
        cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    )
    return f"'{cell}" if is_formula else cell
