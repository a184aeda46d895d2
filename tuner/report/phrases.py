"""Wording that several displays share, and a retune's summary. Nothing heavy is imported."""

import math
import re
import textwrap
from collections.abc import Sequence

from tuner.records import (
    DEFAULT_ENGINE,
    Change,
    Decline,
    Final,
    Gain,
    Hardware,
    JobSpec,
    Manifest,
    Objective,
    Result,
    RetuneResult,
    RetuneVerdict,
    TurnTimes,
)
from tuner.units import format_count, plural

WIDEST_RATIO = 11
"""An interval that reaches above this says nothing, and its digits would only mislead."""
WIDTH = 80
UNBROKEN = re.compile(
    r"(?<![\w-])--?[A-Za-z][\w-]*(?: (?!-)[\w.,+:=-]{1,24}(?![\w/]))?"
    r"|[+-]?\d[\d.]*%? (?:to [+-]?\d[\d.]*%?|tok/s|[MG]iB|tokens|m?s\b)"
)
"""What must stay on one line: a flag with a short value, a figure with its unit, or a range."""
_GLUE = "\N{NO-BREAK SPACE}"


def wrap(text: str, first: str = "", rest: str = "", width: int = WIDTH) -> str:
    """Return the text in lines that begin with `first`, then `rest`, and that break no flag."""
    glued = UNBROKEN.sub(lambda match: match[0].replace(" ", _GLUE), text)
    wrapper = textwrap.TextWrapper(
        width, first, rest, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.fill(glued).replace(_GLUE, " ")


def in_flags(label: str, engine: str = DEFAULT_ENGINE) -> str:
    """Return a trial's label with its knobs written as the server's flags."""
    from tuner.engines import engine_named

    return engine_named(engine).as_flags(label)


def change_text(change: Change) -> str:
    return f"{change.flag} {change.before or 'unset'} → {change.after or 'unset'}"


def change_lines(changes: Sequence[Change]) -> list[str]:
    """Return an indented line for each change, with its share of the gain if that is known."""
    width = min(WIDTH // 2, max((len(change_text(change)) for change in changes), default=0))
    return [f"  {change_text(each):{width}}  {share_text(each)}".rstrip() for each in changes]


def share_text(change: Change) -> str:
    if change.share is None:
        return ""
    return f"about {change.share:.0%} of the gain" if change.share >= 0.05 else "little by itself"


def hardware_lines(hardware: Hardware) -> list[str]:
    lines = [
        f"GPU {gpu.number}: {gpu.device.description} as {gpu.device.name}, "
        f"{gpu.device.free_mib} of {gpu.device.total_mib} MiB free"
        + (" (shared with the host)" if gpu.unified else "")
        for gpu in hardware.gpus
    ]
    cpu = f"{hardware.cpu}, {plural(hardware.threads, 'thread')}, {hardware.ram_mib} MiB of RAM"
    return [f"CPU: {cpu}" if lines else f"CPU only: {cpu}", *lines]


def server_line(manifest: Manifest) -> str:
    return f"Server: {manifest.server.title}, version {manifest.server.version}"


def job_line(manifest: Manifest, job: JobSpec) -> str:
    if manifest.request.seeks_largest_ctx:
        return f"{job.model_name} at a context of {format_count(job.ctx)}"
    if job.rung_of:
        number = [each.name for each in manifest.jobs].index(job.name) + 1
        return f"Rung {number} of {len(manifest.jobs)}: {job.name}"
    slots = plural(manifest.request.parallel, "slot")
    sharing = "shared by" if manifest.request.shared_ctx else "x"
    objective = manifest.request.objective
    timed = f"{job.prompt_tokens} prompt + {job.gen_tokens} generated"
    if job.cached_tokens:
        timed = f"{job.cached_tokens} cached + {timed}"
    if not objective.generates:
        timed = f"inputs of up to {job.prompt_tokens}"
    return (
        f"{job.name}: context {job.ctx} {sharing} {slots}, timing {timed} tokens, for {objective}"
    )


def turn_times(turns: TurnTimes) -> str:
    """Return a clause that gives the median and the 95th percentile of some warm turns."""
    return (
        f"over {plural(turns.count, 'warm turn')}, the first token took "
        f"{turns.ttft_median_s:.2f} s in the median and {turns.ttft_p95_s:.2f} s at the 95th "
        f"percentile, and the whole turn {turns.turn_median_s:.2f} s and {turns.turn_p95_s:.2f} s"
    )


def closeness(kl: float, objective: Objective) -> str:
    """Return how near an output is to the reference's, by the measure that suits the objective."""
    return f"KL {kl:.4f}" if objective.generates else f"similarity {1 - kl:.4f}"


def allowance(kl: float) -> str:
    """Return a sentence that names a --max-kl about 10% above this KL divergence."""
    return f"--max-kl {math.ceil(kl * 1100) / 1000:g} would allow it."


def percent(gain: Gain) -> str:
    """Return a gain and its interval as percentages."""
    if gain.high > WIDEST_RATIO:
        return f"{gain.ratio - 1:+.1%} (too noisy to bound)"
    return f"{gain.ratio - 1:+.1%} ({gain.low - 1:+.1%} to {gain.high - 1:+.1%})"


def gain_name(objective: Objective) -> str:
    """Return what a gain is of. A turn is shown as a time, so "turn +10%" would read as slower."""
    return "turn speed" if objective is Objective.TURN else objective.value


def gains_text(
    objective: Objective, own: Gain | None, decode: Gain | None, prefill: Gain | None
) -> str:
    """Return the gains, with the objective's first, and a sentence on their intervals."""
    gains = {gain_name(objective): own}
    if decode and prefill:
        gains |= {"decode": decode, "prefill": prefill}
    figures = ", ".join(f"{name} {percent(gain)}" for name, gain in gains.items() if gain)
    pairs = plural(own.pairs if own else 0, "pair")
    return f"{figures}. The ranges are 95% intervals of the speed, from {pairs} of trials."


def figure(value: float | None, digits: int = 1) -> str:
    """Return a number as text, or a dash if the number is unknown."""
    return "-" if value is None else f"{value:.{digits}f}"


def speed_of(final: Final) -> str:
    """Return FINAL's speed by its objective, with the unit."""
    return speed_by(final.objective, final)


def speed_by(objective: Objective, result: Result) -> str:
    return score_text(objective, result.score(objective))


def score_text(objective: Objective, score: float) -> str:
    """Return a score as people say it, with the unit."""
    if objective is Objective.PREFILL or not objective.generates:
        return f"{score:.0f} tok/s of {objective}"
    if objective is Objective.TURN:
        return f"{1000 / score:.0f} ms a turn" if score > 1 else f"{1 / score:.2f} s a turn"
    return f"{score:.1f} tok/s" + (" in all" if objective is Objective.THROUGHPUT else "")


def retune_summary(result: RetuneResult) -> list[str]:
    lines = [f"Since the last result: {', '.join(result.changes)}."] if result.changes else []
    previous = {final.model: final for final in result.previous}
    for final in result.finals:
        verdict = result.verdicts[final.model]
        failure = " ".join(result.failures.get(final.model, ()))
        decline = result.declines.get(final.model)
        before = decline.faster if decline else previous[final.model]
        lines.append(
            f"{verdict}: {final.model}. {failure or _explain_verdict(verdict, before, final)}"
        )
        if decline:
            lines.append(decline_line(decline))
        if final.explanation and verdict in (RetuneVerdict.IMPROVED, RetuneVerdict.REPAIRED):
            lines += [*change_lines(final.explanation.changes), *final.explanation.causes]
    if result.failures:
        lines.append("The last good FINAL is intact, and the next retune tries again.")
    return lines


def decline_line(decline: Decline) -> str:
    """Return a sentence that names the build with which the speed began to fall."""
    from tuner.engines import engine_named

    first, program = decline.first_slower, engine_named(decline.engine).SERVING.program
    build = f", with {program} {first.server_version}" if first.server_version else ""
    day = f" on {first.created[:10]}" if first.created else ""
    return f"The fall from round {decline.faster.round} began in round {first.round}{day}{build}."


def _explain_verdict(verdict: RetuneVerdict, before: Final, now: Final) -> str:
    speeds = f"FINAL: {_speed_on_build(now)}; before: {_speed_on_build(before)}."
    match verdict:
        case RetuneVerdict.UNCHANGED:
            return "The server, model and hardware are those that FINAL was measured on."
        case RetuneVerdict.KEPT:
            return f"The current settings fit, answer correctly and were not beaten. {speeds}"
        case RetuneVerdict.IMPROVED if now.gain and now.prefill_gain:
            gains = f"{gain_name(now.objective)} {percent(now.gain)}"
            if now.objective is Objective.DECODE:
                gains += f", prefill {percent(now.prefill_gain)}"
            return f"New settings beat the current ones on this build: {gains}. {speeds}"
        case RetuneVerdict.REPAIRED:
            return f"The old command no longer works, and a new one does. {speeds}"
    return f"The best that works now is clearly slower. {speeds}"


def _speed_on_build(final: Final) -> str:
    return speed_of(final) + (f" on {final.server_version}" if final.server_version else "")
