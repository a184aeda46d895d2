"""The text that ends a run."""

from collections.abc import Sequence
from textwrap import fill

from tuner.records import Final, Gain, Job, Manifest, Phase, Trial, Verdict
from tuner.report.phrases import job_line
from tuner.report.tables import ranking, side_by_side
from tuner.units import plural

_WIDTH = 80


def job_summary(
    manifest: Manifest, job: Job, trials: Sequence[Trial], final: Final | None
) -> list[str]:
    """Paragraphs: the search, what failed, and FINAL beside the baseline."""
    paragraphs = [fill(job_line(manifest, job), _WIDTH)]
    first_boots = {str(trial.params): trial for trial in reversed(trials)}
    searched = [trial for trial in first_boots.values() if trial.decode_speeds]
    units = "tok/s; VRAM is peak MiB on each GPU" if manifest.hardware.gpus else "tok/s"
    if searched:
        paragraphs.append(
            f"One boot each, so small differences are noise ({units}):\n{ranking(searched)}"
        )
    if failed := [trial for trial in trials if trial.status.failed]:
        paragraphs.append("\n".join(["Failed:", *map(_failure_line, failed)]))
    if final:
        compared = {"baseline": final.baseline} if final.baseline else {}
        paragraphs.append("On fresh boots:\n" + side_by_side({**compared, "FINAL": final}))
        notes = [_verdict(final), *_fit_notes(manifest, final)]
        paragraphs.append("\n".join(fill(note, _WIDTH) for note in notes))
    return paragraphs


def comparison(finals: Sequence[Final]) -> str:
    fastest_first = sorted(finals, key=lambda final: -final.avg_tps)
    return "FINAL of each model:\n" + side_by_side({final.model: final for final in fastest_first})


def _failure_line(trial: Trial) -> str:
    phase = "" if trial.phase in (Phase.BASELINE, Phase.SEARCH) else f", {trial.phase}"
    line = f"{trial.id:3} {trial.status} ({trial.label}{phase}): {trial.cause}"
    return fill(line, _WIDTH, subsequent_indent="    ")


def _verdict(final: Final) -> str:
    if final.verdict is Verdict.BASELINE_FAILED:
        return "The baseline failed, so there is no gain to report. FINAL works."
    if not (final.decode_gain and final.prefill_gain):
        return "No gain: nothing beat the baseline, so FINAL is the baseline."
    figures = (
        f"decode {_percent(final.decode_gain)}, prefill {_percent(final.prefill_gain)}. The ranges "
        f"are 95% intervals from {plural(final.decode_gain.pairs, 'pair')} of boots."
    )
    if final.verdict is Verdict.IMPROVED:
        return f"Improved: {figures}"
    return f"No gain was confirmed, so FINAL is the baseline. The best rival had {figures}"


def _fit_notes(manifest: Manifest, final: Final) -> list[str]:
    if not manifest.hardware.gpus:
        return []
    if final.validated_ctx:
        notes = [
            f"Validated with the context full ({final.validated_ctx} tokens), "
            f"where it decodes at {final.full_context_tps:.1f} tok/s."
        ]
    else:
        reason = "--time was too short" if manifest.request.validate_ctx else "--no-validate"
        notes = [f"NOT validated at full context ({reason}): a long prompt may run out of memory."]
    if "server log" in (final.vram_source or ""):
        notes.append("VRAM is the server's own buffer sizes, without the driver's overhead.")
    return notes


def _percent(gain: Gain) -> str:
    return f"{gain.ratio - 1:+.1%} ({gain.low - 1:+.1%} to {gain.high - 1:+.1%})"
