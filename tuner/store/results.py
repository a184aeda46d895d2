"""Summaries of trials in the reference log's format."""

import json
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from tuner.records import Final, JobSpec, Phase, Result, Status, Trial, TurnTimes


def summarise(trials: Sequence[Trial], label: str) -> Result:
    """Return one result for one or more trials of a configuration, all weighted equally."""
    first = trials[0]
    vram, vram_total = peak_vram(trials)
    timed = [trial for trial in trials if trial.samples]
    answered = [trial for trial in timed if trial.generated]
    samples = [sample for trial in trials for sample in trial.samples if not sample.looped]
    kinds = dict.fromkeys(sample.kind for sample in samples if sample.kind)
    ready_s = [trial.boot_s for trial in trials if trial.boot_s is not None]
    return Result(
        model=first.job,
        label=label,
        avg_tps=round(fmean(trial.decode_tps for trial in trials), 2),
        best_tps=round(max(max(trial.decode_speeds) for trial in trials), 2),
        boot=math.ceil(fmean(ready_s)) if ready_s else None,
        vram_total=vram_total,
        vram=vram,
        params=first.params,
        gpu_only=first.gpu_only,
        prefill_tps=_mean(trial.prefill_tps for trial in timed),
        ttft_s=_mean((trial.ttft_s for trial in answered), digits=3),
        turn_s=_mean((trial.turn_s for trial in answered), digits=3),
        throughput_tps=_mean(trial.throughput_tps for trial in timed),
        tps_by_kind={
            kind: round(fmean(s.decode_tps for s in samples if s.kind == kind), 2) for kind in kinds
        },
        vram_source=" and ".join(sorted({peak.source for peak in first.vram if peak.source}))
        or None,
        ram_mib=max(trial.ram_mib or 0 for trial in trials) or None,
        status=first.status,
        trials=[trial.id for trial in trials],
        workers=list(dict.fromkeys(trial.worker for trial in trials if trial.worker)),
        warm_turns=TurnTimes.of([(s.ttft_s, s.wall_s) for t in trials for s in t.warm_turns]),
    )


def peak_vram(trials: Sequence[Trial]) -> tuple[list[dict[str, int | str | None]], int | None]:
    """Return each GPU's highest use in any of the trials, and the sum if every use is known."""
    by_gpu = zip(*(trial.vram for trial in trials), strict=True)
    peaks = [max(seen, key=lambda peak: peak.used or 0) for seen in by_gpu]
    known = [peak.used for peak in peaks if peak.used is not None]
    total = sum(known) if peaks and len(known) == len(peaks) else None
    keys = {"gpu", "used", "total"}
    return [peak.model_dump(include=keys | {"rpc"} if peak.rpc else keys) for peak in peaks], total


def with_later_failures(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials. One whose flags went on to fail in fresh trials has that failure."""

    def key(trial: Trial) -> object:
        return trial.job, trial.round, frozenset(trial.params.items())

    latest = {key(t): t for t in trials if t.phase in (Phase.VALIDATE, Phase.CONFIRM)}

    def judged(trial: Trial) -> Trial:
        last = latest.get(key(trial)) if latest and trial.status is Status.OK else None
        if not (last and last.status.failed):
            return trial
        cause = f"in trial {last.id}, {last.cause}"
        return trial.model_copy(update={"status": last.status, "cause": cause})

    return [judged(trial) for trial in trials]


def _mean(figures: Iterable[float | None], digits: int = 2) -> float | None:
    """Return the rounded mean of the figures that are known, or None if none is."""
    known = [figure for figure in figures if figure is not None]
    return round(fmean(known), digits) if known else None


def results_of(
    jobs: Sequence[JobSpec], trials: Sequence[Trial], finals: Sequence[Final]
) -> list[Result]:
    """Return the elements of results.json."""
    return [_result(each) for each in _in_order(jobs, trials, finals)]


class ResultsLog:
    """A builder of the text of results.json.

    The file is rewritten after every trial, so each trial's element is cached.
    """

    def __init__(self, jobs: Sequence[JobSpec]) -> None:
        self._jobs = jobs
        self._rows: dict[tuple[int, Status], str] = {}

    def text(self, trials: Sequence[Trial], finals: Sequence[Final]) -> str:
        rows = [self._row(each) for each in _in_order(self._jobs, trials, finals)]
        return "[\n" + ",\n".join(rows) + "\n]\n"

    def _row(self, source: Trial | Final) -> str:
        if isinstance(source, Final):
            return _json_element(source)
        if (key := (source.id, source.status)) not in self._rows:
            self._rows[key] = _json_element(_result(source))
        return self._rows[key]


def _in_order(
    jobs: Sequence[JobSpec], trials: Sequence[Trial], finals: Sequence[Final]
) -> Iterator[Trial | Final]:
    """Yield every trial that gave a speed, with each model's FINAL after its trials."""
    judged = with_later_failures(trials)
    for job in jobs:
        yield from (trial for trial in judged if trial.job == job.name and trial.decode_speeds)
        yield from (final for final in finals if final.model == job.name)


def _result(source: Trial | Final) -> Result:
    return source if isinstance(source, Final) else summarise([source], source.label)


def _json_element(result: Result) -> str:
    return textwrap.indent(json.dumps(result.model_dump(mode="json"), indent=2), "  ")
