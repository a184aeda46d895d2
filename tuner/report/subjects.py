"""The tunings that a report shows, in one form for both run folders and bare logs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tuner import system
from tuner.engines import engine_named, engine_of
from tuner.records import (
    DEFAULT_ENGINE,
    Decline,
    Final,
    Gain,
    Label,
    Objective,
    Result,
    Status,
    Trial,
    Verdict,
)
from tuner.report.conclusion import Conclusion, conclude
from tuner.report.logs import LogEntry, LoggedGpu
from tuner.report.phrases import hardware_lines, in_flags, job_line, server_line
from tuner.report.summary import final_notes
from tuner.store.config_run import ConfigRun
from tuner.store.results import with_later_failures
from tuner.store.stored import StoredRun


@dataclass(frozen=True)
class Row:
    """One trial, or FINAL, as a report shows it."""

    number: int | None
    label: str
    decode: float | None
    """The decode speed, or the speed of embedding or reranking."""
    prefill: float | None
    score: float | None
    """The speed by the run's objective. Higher is better."""
    vram: Sequence[LoggedGpu]
    vram_total: float | None
    ram_mib: float | None
    boot_s: float | None
    params: Mapping[str, object]
    knobs: frozenset[tuple[str, str]]
    """The name and value of each knob that is not at its default."""
    status: str = Status.OK
    cause: str | None = None
    phase: str | None = None
    round: int = 1
    worker: str | None = None
    engine: str = DEFAULT_ENGINE

    @property
    def memory_mib(self) -> float | None:
        """The peak VRAM, or without a GPU, the peak RAM."""
        return self.vram_total if self.vram else self.ram_mib


@dataclass(frozen=True)
class Tuning:
    """One model's trials on one build, and their outcome."""

    model: str
    source: str
    rows: Sequence[Row]
    final: Row | None
    objective: Objective = Objective.DECODE
    baseline: Row | None = None
    verdict: Verdict | None = None
    gain: Gain | None = None
    command: str | None = None
    conclusion: Conclusion | None = None
    notes: Sequence[str] = ()
    context_lines: Sequence[str] = ()
    other_rounds: Sequence[Row] = ()
    history: Sequence[Final] = ()
    """Each round's FINAL, with the current one last."""
    decline: Decline | None = None
    engine: str = DEFAULT_ENGINE

    @property
    def speed_name(self) -> str:
        return self.objective.speed_name


def tunings_of_run(
    whole: StoredRun | ConfigRun, run: StoredRun, commands: Mapping[str, str]
) -> list[Tuning]:
    """Return a tuning for each model of a run. `commands` has each FINAL's command, by job."""
    manifest, tunings = run.manifest, []
    objective, engine = manifest.request.objective, manifest.server.engine
    for job in manifest.jobs:
        trials, final = run.trials_of(job), run.final(job)
        shown = {trial.id for trial in trials}
        others = (t for t in run.trials if t.job == job.name and t.id not in shown)
        tunings.append(
            Tuning(
                model=job.name,
                source=run.path.resolve().name,
                rows=[row_of(trial, run) for trial in with_later_failures(trials)],
                final=_result_row(final, objective, engine),
                objective=objective,
                baseline=_result_row(final and final.baseline, objective, engine),
                verdict=final.verdict if final else None,
                gain=final.gain if final else None,
                conclusion=conclude(whole, run, job, final) if final else None,
                command=commands.get(job.name),
                notes=final_notes(manifest, trials, final) if final else [],
                context_lines=[
                    job_line(manifest, job),
                    server_line(manifest),
                    *hardware_lines(manifest.hardware),
                ],
                other_rounds=[row_of(trial, run) for trial in others],
                history=run.history_of(final) if final else [],
                decline=run.decline_of(final) if final else None,
                engine=engine,
            )
        )
    return tunings


def tunings_of_log(source: str, entries: Sequence[LogEntry]) -> list[Tuning]:
    """Return a tuning for each model of a bare log. `source` is the log's name."""
    tunings = []
    for model in dict.fromkeys(entry.model for entry in entries):
        own = [(number, e) for number, e in enumerate(entries, start=1) if e.model == model]
        finals = [e for _, e in own if (e.label or "").upper() == Label.FINAL and e.avg_tps]
        final = finals[-1] if finals else None
        # A log's rows are scored by avg_tps, which is not the score of every objective.
        tuned_for = final.objective if final else Objective.DECODE
        objective = Objective(tuned_for.speed_name)
        tunings.append(
            Tuning(
                model=model or source,
                source=source,
                rows=[_logged_row(entry, objective, number) for number, entry in own],
                final=_logged_row(final, objective) if final else None,
                objective=objective,
                baseline=_logged_row(final.baseline, objective)
                if final and final.baseline
                else None,
                verdict=final.verdict if final else None,
                gain=final.gain if final and tuned_for is objective else None,
                command=system.shell_line(final.command, final.env)
                if final and final.command
                else None,
            )
        )
    return tunings


def row_of(trial: Trial, run: StoredRun) -> Row:
    objective, used = run.manifest.request.objective, [peak.used for peak in trial.vram]
    decode = trial.decode_tps if trial.decode_speeds else None
    hardware = run.manifest.hardware
    departures = engine_of(run.manifest).departures(
        trial.choices, trial.label, hardware.performance_cores or hardware.cores
    )
    partial_score = decode if objective is Objective.DECODE else None
    return Row(
        number=trial.id,
        label=in_flags(trial.label, run.manifest.server.engine),
        decode=decode,
        prefill=trial.prefill_tps if trial.generated else None,
        score=trial.score(objective) if trial.samples else partial_score,
        vram=[LoggedGpu(gpu=peak.gpu, used=peak.used, total=peak.total) for peak in trial.vram],
        vram_total=sum(filter(None, used)) if used and None not in used else None,
        ram_mib=trial.ram_mib,
        boot_s=trial.boot_s,
        params=trial.params,
        knobs=frozenset(departures.items()),
        status=trial.status,
        cause=trial.cause,
        phase=trial.phase,
        round=trial.round,
        worker=trial.worker,
        engine=run.manifest.server.engine,
    )


def _result_row(result: Result | None, objective: Objective, engine: str) -> Row | None:
    if not result:
        return None
    row = _logged_row(LogEntry.model_validate(result.model_dump()), objective, engine=engine)
    return replace(row, score=result.score(objective))


def _logged_row(
    entry: LogEntry, objective: Objective, number: int | None = None, engine: str = DEFAULT_ENGINE
) -> Row:
    params = {name: value for name, value in (entry.params or {}).items() if value is not None}
    return Row(
        number=number,
        label=entry.label or "",
        decode=entry.avg_tps or None,
        prefill=(entry.prefill_tps or None) if objective.generates else None,
        score=entry.avg_tps or None,
        vram=entry.vram or [],
        vram_total=entry.vram_total,
        ram_mib=entry.ram_mib,
        boot_s=entry.boot,
        params=params,
        knobs=frozenset(engine_named(engine).departures(params, "", 0).items()),
        engine=engine,
        status=entry.status or (Status.OK if entry.avg_tps else "failed"),
    )
