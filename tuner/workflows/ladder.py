"""Each model at each context."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.progress import Listener
from tuner.records import Job, Ladder, Phase, Rung, Status, Trial, Verdict
from tuner.search.confirm import Outcome, conclude
from tuner.search.explore import explore
from tuner.search.lab import Lab
from tuner.search.rung import climb, measure_rung
from tuner.search.schedule import DEPTH_EXPONENT
from tuner.store.folder import RunFolder
from tuner.store.rungs import failed_rung, rung_of
from tuner.workflows.advice import explain_failure
from tuner.workflows.final import final_record
from tuner.workflows.inspection import Site
from tuner.workflows.preparation import Prepared
from tuner.workflows.report import leave_report
from tuner.workflows.request import Request
from tuner.workflows.sharing import Agenda
from tuner.workflows.tune import new_run, resumable


@dataclass(frozen=True)
class Climbed:
    path: Path
    ladder: Ladder


def ladder(request: Request, listener: Listener) -> Climbed:
    with new_run(request, listener) as (site, prepared, folder, _):
        return climb_all(site, prepared, folder, listener)


def climb_all(site: Site, rungs: list[Prepared], folder: RunFolder, listener: Listener) -> Climbed:
    def climb_one(prepared: Prepared, lab: Lab) -> None:
        folder.add_rung(_row(site, prepared, lab, folder))

    agenda = Agenda(site, folder, listener, expected_s=lambda each: _expected_s(each, folder))
    with resumable(site, folder, listener):
        agenda.work_through(rungs, climb_one)
        leave_report(folder.path, listener)
    return Climbed(folder.path, folder.rungs())


def unclimbed(folder: RunFolder) -> list[Job]:
    done = {(row.model, row.ctx) for row in folder.rungs().rows}
    return [job for job in folder.manifest.jobs if (job.rung_of, job.ctx) not in done]


def _row(site: Site, prepared: Prepared, lab: Lab, folder: RunFolder) -> Rung:
    problem, job = prepared.problem, prepared.problem.job
    if problem.settings.trials:
        trial, outcome = _tuned(prepared, lab)
    else:
        trial = climb(problem, lab)
        outcome = Outcome(Verdict.PLACED, [trial], trial if trial.vram else None) if trial else None
    if trial and outcome and trial.status is Status.OK:
        searched = [each for each in lab.trials if each.phase is not Phase.RUNG]
        folder.finish(job, final_record(problem, site.build.server, outcome, searched))
    if trial:
        return rung_of(job, trial)
    failed = [each.status for each in lab.trials if each.status.failed]
    return failed_rung(
        job, failed[-1] if failed else Status.OOM, str(explain_failure(site, prepared, folder))
    )


def _tuned(prepared: Prepared, lab: Lab) -> tuple[Trial | None, Outcome | None]:
    explore(prepared.problem, lab)
    if not (outcome := conclude(prepared.problem, lab)):
        return None, None
    measured = [trial for trial in lab.trials if trial.phase is Phase.RUNG]
    final = outcome.boots[0]
    return measured[-1] if measured else measure_rung(lab, final, final.label), outcome


def _expected_s(prepared: Prepared, folder: RunFolder) -> float:
    """From the most similar rung so far, with the time that it spent reading scaled."""
    job = prepared.problem.job
    timed = [(each, folder.trials_of(each, 1)) for each in folder.manifest.jobs]
    known = [(each, trials) for each, trials in timed if trials and trials[-1].samples]
    if not known:
        return math.inf
    like, trials = min(
        known, key=lambda k: (k[0].path != job.path, abs(math.log(k[0].ctx / job.ctx)))
    )
    growth: float = (job.ctx / like.ctx) ** (1 + DEPTH_EXPONENT)
    return sum(trial.duration_s for trial in trials) + (growth - 1) * _filling_s(trials)


def _filling_s(trials: Sequence[Trial]) -> float:
    return sum(trial.full_context.ttft_s for trial in trials if trial.full_context)
