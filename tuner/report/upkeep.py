"""The text that ends a retune. It is short enough for a journal, and imports nothing heavy."""

from tuner.records import Final, Objective, Retuned, RetuneVerdict
from tuner.report.phrases import percent, speed_of


def retune_summary(retuned: Retuned) -> list[str]:
    lines = [f"Since the last result: {', '.join(retuned.changes)}."] if retuned.changes else []
    previous = {final.model: final for final in retuned.previous}
    for final in retuned.finals:
        verdict = retuned.verdicts[final.model]
        failure = " ".join(retuned.failures.get(final.model, ()))
        account = failure or _account(verdict, previous[final.model], final)
        lines.append(f"{verdict}: {final.model}. {account}")
    if retuned.failures:
        lines.append("The last good FINAL is intact, and the next retune tries again.")
    return lines


def _account(verdict: RetuneVerdict, before: Final, now: Final) -> str:
    speeds = f"FINAL: {_speed(now)}; before: {_speed(before)}."
    match verdict:
        case RetuneVerdict.UNCHANGED:
            return "The server, model and hardware are those that FINAL was measured on."
        case RetuneVerdict.KEPT:
            return f"The current settings fit, answer correctly and were not beaten. {speeds}"
        case RetuneVerdict.IMPROVED if now.gain and now.prefill_gain:
            gains = f"{now.objective} {percent(now.gain)}"
            gains += f", prefill {percent(now.prefill_gain)}" * (now.objective is Objective.DECODE)
            return f"New settings beat the current ones on this build: {gains}. {speeds}"
        case RetuneVerdict.REPAIRED:
            return f"The old command no longer works, and a new one does. {speeds}"
    return f"The best that works now is clearly slower. {speeds}"


def _speed(final: Final) -> str:
    return speed_of(final) + (f" on {final.server_version}" if final.server_version else "")
