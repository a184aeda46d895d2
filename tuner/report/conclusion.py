"""How a job's result ends: the verdict, the reasons for it, and what to do next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from tuner import system
from tuner.records import Change, Drift, Final, JobSpec, Phase, RunSettings, Trial, Verdict
from tuner.report.phrases import WIDEST_RATIO, allowance, gains_text, in_flags, score_text, wrap
from tuner.search.budget import elapsed_s, search_trials
from tuner.stats import scatter
from tuner.store.config_run import ConfigRun
from tuner.store.results import with_later_failures
from tuner.store.stored import StoredRun
from tuner.units import plural

_NOTABLE_RATIO = 1.02
"""A smaller lead is as likely to be noise as not, and would take hours to confirm."""
_LARGEST_DISMISSED_GAIN = 0.1
"""If a larger gain may have been missed, "no gain" would mislead."""
_BUSY_CORES = 0.5
_SPENT_TIME = 0.4
"""The search gives way to confirmation once it has used about this share of --time."""
_FURTHER_TRIALS = 10


class NextStep(NamedTuple):
    """A command to run next, and what for."""

    purpose: str
    command: str

    def __str__(self) -> str:
        return f"{wrap(self.purpose)}:\n{self.command}"


@dataclass(frozen=True)
class Conclusion:
    """What the terminal and the report both say of one job's FINAL."""

    verdict: str
    is_inconclusive: bool
    changes: list[Change]
    reasons: list[str]
    next_step: NextStep


def conclude(
    whole: StoredRun | ConfigRun, run: StoredRun, job: JobSpec, final: Final
) -> Conclusion:
    """Return the conclusion of a job of `run`, which is `whole` or a part of it."""
    trials, settings, explanation = run.trials_of(job), run.manifest.request, final.explanation
    doubt = _doubt(settings, trials, final)
    reasons = [
        *(explanation.causes if explanation else []),
        *_rival_notes(trials, final, run.manifest.server.engine),
        *([explanation.limit] if explanation else []),
    ]
    return Conclusion(
        verdict=_verdict(settings, trials, final, doubt),
        is_inconclusive=bool(doubt),
        changes=explanation.changes if explanation else [],
        reasons=reasons,
        next_step=_next_step(whole, run, final, is_in_doubt=bool(doubt)),
    )


def searched_trials(trials: Sequence[Trial]) -> list[Trial]:
    """Return the rows of the search's table. Trials that only compared workers are left out."""
    phases = (Phase.BASELINE, Phase.SEARCH, Phase.RECHECK)
    timed = [t for t in with_later_failures(trials) if t.decode_speeds and t.phase in phases]
    firsts = {repr(trial.params): trial for trial in reversed(timed)}
    return [trial for trial in timed if not trial.worker or trial is firsts[repr(trial.params)]]


def _verdict(
    settings: RunSettings, trials: Sequence[Trial], final: Final, doubt: str | None
) -> str:
    if final.verdict is Verdict.BASELINE_FAILED:
        why = f" (it {fault})" if (fault := settings.baseline_fault) else ""
        return f"The baseline failed{why}, so there is no gain to report. FINAL works."
    if final.verdict is Verdict.IMPROVED:
        return f"Improved: {_gains(final)}"
    if doubt:
        sentences = [f"Inconclusive: {doubt}. FINAL is the baseline."]
    elif final.gain:
        sentences = ["No gain was confirmed, so FINAL is the baseline."]
    else:
        sentences = ["No gain: FINAL is the baseline."]
    if final.gain:
        sentences.append(f"The best rival had {_gains(final)}")
    if (final.could_have_missed or 0) > WIDEST_RATIO - 1:
        sentences.append("No gain of any size can be ruled out.")
    elif final.could_have_missed:
        sentences.append(f"A gain of up to {final.could_have_missed:.1%} could have been missed.")
    elif final.could_have_missed == 0:
        sentences.append("Nothing else that was tried could be faster.")
    elif not (doubt or search_trials(trials)):
        sentences.append("Nothing else was tried.")
    return " ".join(sentences)


def _gains(final: Final) -> str:
    return gains_text(final.objective, final.gain, final.decode_gain, final.prefill_gain)


def _doubt(settings: RunSettings, trials: Sequence[Trial], final: Final) -> str | None:
    """Return the cause, if a run that kept its baseline shows too little to say "no gain"."""
    if final.verdict is not Verdict.NO_GAIN:
        return None
    is_late = elapsed_s(trials) > _SPENT_TIME * (settings.time_s or math.inf)
    if not search_trials(trials):
        return "--time left room for no other trial" if is_late and settings.trials else None
    if (final.could_have_missed or 0) < _LARGEST_DISMISSED_GAIN:
        return None
    causes, alike = [], [t for t in trials if t.samples and t.params == final.params]
    if spread := scatter([trial.score(final.objective) for trial in alike]):
        causes.append(f"trials of the same flags scatter by {spread:.1%}")
    if (busy := fmean(trial.other_cpu_cores or 0 for trial in trials)) > _BUSY_CORES:
        causes.append(f"other programs kept {busy:.1f} cores busy (stop them)")
    few = f"{plural(final.gain.pairs, 'pair')} of trials" if final.gain else "the trials"
    causes.append(f"{few} {'that --time allowed ' if is_late else ''}could not settle it")
    return "; ".join(causes)


def _rival_notes(trials: Sequence[Trial], final: Final, engine: str) -> list[str]:
    """Return why the top row is not FINAL, and the same for others that an option would admit."""
    objective, notes = final.objective, {}
    rows = [trial for trial in searched_trials(trials) if trial.samples]
    for trial in trials:
        if trial.kl and trial.drifted_from is Drift.REFERENCE:
            scores = [t.score(objective) for t in trials if t.params == trial.params and t.samples]
            if max(scores, default=0) > final.score(objective):
                drift = f"KL divergence is {trial.kl:.4f}"
                if not objective.generates:
                    drift = f"similarity is {1 - trial.kl:.4f}"
                notes[repr(trial.params)] = (
                    f"{in_flags(trial.label, engine)} was faster "
                    f"({score_text(objective, max(scores))}), "
                    f"but its {drift}. {allowance(trial.kl)}"
                )
    if held := final.held_back:
        notes[repr(held.params)] = (
            f"{in_flags(held.label, engine)} decoded faster ({held.avg_tps:.1f} tok/s), but it "
            "more than halves the baseline's prefill speed. With --allow-slow-prefill it could win."
        )
    top = max(rows, key=lambda trial: trial.score(objective), default=None)
    if top and top.params != final.params:
        notes.setdefault(repr(top.params), _why_it_lost(top, trials, final))
    return list(notes.values())


def _why_it_lost(top: Trial, trials: Sequence[Trial], final: Final) -> str:
    subject, objective = f"Trial {top.id}, the top row,", final.objective
    if top.status.failed:
        return f"{subject} did not win because it failed: {str(top.cause).rstrip('.')}."
    fresh = (Phase.VALIDATE, Phase.CONFIRM)
    if final.gain and any(t.params == top.params and t.phase in fresh for t in trials):
        kept = "FINAL" if final.confirmed_gain else "the baseline"
        return f"{subject} was run again, and was not clearly faster than {kept}."
    if (lead := top.score(objective) / final.score(objective) - 1) <= 0:
        return f"{subject} did not win because FINAL was faster still."
    return (
        f"{subject} was {lead:.1%} ahead of FINAL, but that is one trial. "
        "All the trials together did not bear the lead out."
    )


def _next_step(
    whole: StoredRun | ConfigRun, run: StoredRun, final: Final, *, is_in_doubt: bool
) -> NextStep:
    def step(purpose: str, verb: str, *options: str) -> NextStep:
        return NextStep(purpose, system.shell_line(["tune", verb, str(whole.path), *options]))

    is_kept, gain = final.verdict is Verdict.NO_GAIN, final.gain
    if is_kept and gain and gain.ratio >= _NOTABLE_RATIO:
        time_s = run.manifest.request.time_s
        longer = ["--time", f"{math.ceil(2 * time_s / 60)}m"] if time_s else []
        return step(
            "The rival's lead may be real. To test it further", "retune", "--force", *longer
        )
    if isinstance(whole, ConfigRun) and not is_in_doubt:
        config = ("--format", whole.manifest.format, "--output", whole.manifest.path)
        return step("To write the results back", "export", *config)
    model = ["--model", final.model] if len(run.manifest.jobs) > 1 else []
    if is_kept and (is_in_doubt or (final.round == 1 and not model)):
        purpose = "To settle it" if is_in_doubt else "Keep your flags, or search further"
        return step(purpose, "resume", "--trials", str(_FURTHER_TRIALS))
    if unit := run.manifest.launch.env_unit:
        return step(
            "To put FINAL into service", "deploy", "--unit", unit.rpartition("/")[2], *model
        )
    return step("To keep FINAL as a script", "export", "--format", "shell", *model)
