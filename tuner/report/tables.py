"""Tables of results."""

from collections.abc import Mapping, Sequence

import pandas as pd

from tuner.records import Preview, Result, Trial
from tuner.store.results import summarise

_UNKNOWN = "-"


def ranking(trials: Sequence[Trial]) -> str:
    """The trials that gave a speed, fastest first."""
    rows = [
        {"#": trial.id, **_figures(summarise([trial], trial.label)), "status": trial.status.value}
        | {"settings": trial.label}
        for trial in trials
        if trial.decode_speeds
    ]
    return _text(pd.DataFrame(rows).sort_values("decode", ascending=False, kind="stable"))


def side_by_side(results: Mapping[str, Result]) -> str:
    rows = [
        {"": name, **_figures(result), "boots": len(result.trials)}
        for name, result in results.items()
    ]
    return _text(pd.DataFrame(rows))


def predictions(previews: Sequence[Preview], gpu_numbers: Sequence[int]) -> str:
    rows = [
        {f"GPU {n}": mib for n, mib in zip(gpu_numbers, preview.predicted_vram_mib, strict=True)}
        | {"RAM": preview.predicted_ram_mib}
        | {"split": str(preview.params.get("tensorSplit", "")) or None, "settings": preview.label}
        for preview in previews
    ]
    return _text(pd.DataFrame(rows))


def _figures(result: Result) -> dict[str, object]:
    used = "+".join(str(_UNKNOWN if gpu["used"] is None else gpu["used"]) for gpu in result.vram)
    return {"decode": result.avg_tps, "prefill": result.prefill_tps, "VRAM": used or None}


def _text(frame: pd.DataFrame) -> str:
    """Numbers to the right and words to the left, with no column that is empty throughout."""
    frame = frame.dropna(axis="columns", how="all")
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
