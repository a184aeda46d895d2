"""What a configuration changes and why that pays, in the flags and words of vLLM's users."""

from collections.abc import Mapping
from dataclasses import dataclass

from tuner.engines.vllm.knobs import KNOBS, LAYOUT, devices_used, is_compiled
from tuner.engines.vllm.planner import Footprint
from tuner.engines.vllm.rules import VllmSpace
from tuner.records import Change, Params, Trial
from tuner.space.knobs import Knobs
from tuner.units import format_mib, plural

_NOTABLE = 0.2
"""A part of a gain that is worth a sentence."""


@dataclass(frozen=True)
class VllmWording:
    """The `Wording` of one job."""

    space: VllmSpace
    knobs: Knobs
    footprint: Footprint

    def changes(self, before: Params, after: Params) -> dict[str, Change]:
        old, new = self.space.effect(before), self.space.effect(after)
        return {
            name: Change(flag=self._flag(name), before=_shown(old, name), after=_shown(new, name))
            for name in before | after
            if old.get(name) != new.get(name)
        }

    def causes(self, before: Trial, after: Trial, shares: Mapping[str, float]) -> list[str]:
        notable = sorted((n for n in shares if shares[n] >= _NOTABLE), key=lambda n: -shares[n])
        return list(dict.fromkeys(self._cause(name, before, after) for name in notable))[:2]

    def limit(self, trial: Trial) -> str:
        context = self.space.context
        place = "GPU" if context.gpus else "CPU"
        if context.settings.objective.times_prefill:
            return f"The limit now is how fast the {place} computes."
        if context.gpus and not is_compiled(trial.params):
            return "Without graphs, the limit is likely to be the host starting each kernel."
        weights = format_mib(self.footprint.weights_mib(trial.params))
        return (
            f"The limit now is likely to be reading up to {weights} of weights for each token, "
            f"on each {place}. A smaller quantization has less."
        )

    def _flag(self, name: str) -> str:
        own = self.knobs.get(name)
        return str(own.flag or own.env) if own and own.is_own else KNOBS.flag_of(name)

    def _cause(self, name: str, before: Trial, after: Trial) -> str:
        if name in ("eager", "optLevel") and is_compiled(after.params):
            if self.space.context.gpus:
                return "A token's kernels now start as one graph, and not one by one from Python."
            return "The model is now compiled, which joins its small operations into larger ones."
        if name in LAYOUT and (count := devices_used(after.params)) < devices_used(before.params):
            return (
                f"The model now runs on {plural(count, 'GPU')}, so a token waits for fewer syncs."
            )
        if name in LAYOUT:
            return "This way of dividing the model suits the GPUs and their link better."
        if name.startswith("spec") and (drafted := sum(each.drafted for each in after.samples)):
            share = sum(each.accepted for each in after.samples) / drafted
            return f"Each step now checks several drafted tokens, of which {share:.0%} are right."
        return f"The change to {self._flag(name)} suits this model and hardware."


def _shown(effect: Mapping[str, object], name: str) -> str | None:
    value = effect.get(name)
    if isinstance(value, bool):
        return "on" if value else "off"
    return None if value is None else str(value)
