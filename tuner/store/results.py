"""Summaries of trials in the reference log's format."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from tuner.records import Final, Job, Result, Trial


def summarise(boots: Sequence[Trial], label: str) -> Result:
    """One record for one or more boots of a configuration, each boot weighing the same."""
    first = boots[0]
    vram, vram_total = peak_vram(boots)
    timed = [boot for boot in boots if boot.samples]
    samples = [sample for boot in boots for sample in boot.samples if not sample.looped]
    kinds = dict.fromkeys(sample.kind for sample in samples if sample.kind)
    ready_s = [boot.boot_s for boot in boots if boot.boot_s is not None]
    return Result(
        model=first.model,
        label=label,
        avg_tps=round(fmean(boot.decode_tps for boot in boots), 2),
        best_tps=round(max(max(boot.decode_speeds) for boot in boots), 2),
        boot=math.ceil(fmean(ready_s)) if ready_s else None,
        vram_total=vram_total,
        vram=vram,
        params=first.params,
        gpu_only=first.gpu_only,
        prefill_tps=_mean(boot.prefill_tps for boot in timed),
        ttft_s=_mean((boot.samples[0].ttft_s for boot in timed), digits=3),
        turn_s=_mean((boot.turn_s for boot in timed), digits=3),
        throughput_tps=_mean(boot.throughput_tps for boot in timed),
        tps_by_kind={
            kind: round(fmean(s.decode_tps for s in samples if s.kind == kind), 2) for kind in kinds
        },
        vram_source=" and ".join(sorted({peak.source for peak in first.vram if peak.source}))
        or None,
        ram_mib=max(boot.ram_mib or 0 for boot in boots) or None,
        status=first.status,
        trials=[boot.id for boot in boots],
    )


def peak_vram(boots: Sequence[Trial]) -> tuple[list[dict[str, int | None]], int | None]:
    """Each GPU's highest figure in any of the boots, and their sum if all are known."""
    by_gpu = zip(*(boot.vram for boot in boots), strict=True)
    peaks = [max(seen, key=lambda peak: peak.used or 0) for seen in by_gpu]
    known = [peak.used for peak in peaks if peak.used is not None]
    total = sum(known) if peaks and len(known) == len(peaks) else None
    return [{"gpu": peak.gpu, "used": peak.used, "total": peak.total} for peak in peaks], total


def _mean(figures: Iterable[float | None], digits: int = 2) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return round(fmean(known), digits) if known else None


def results_of(
    jobs: Sequence[Job], trials: Sequence[Trial], finals: Sequence[Final]
) -> list[Result]:
    """Every trial that gave a speed, with each model's FINAL after its trials."""
    results = []
    for job in jobs:
        timed = (trial for trial in trials if trial.model == job.model and trial.decode_speeds)
        results += [summarise([trial], trial.label) for trial in timed]
        results += [final for final in finals if final.model == job.model]
    return results
