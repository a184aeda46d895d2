"""Tables as CSV, for a spreadsheet."""

import csv
import io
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
    }


def _inert(cell: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(cell, str) and (
        cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    )
    return f"'{cell}" if is_formula else cell
