"""What a configuration changes and why that pays, in the flags and words of llama.cpp's users."""

from collections.abc import Mapping
from dataclasses import dataclass

from tuner.engines.llamacpp import solver
from tuner.engines.llamacpp.command import OLD_LOAD_FLAGS, Renderer, option_of
from tuner.engines.llamacpp.footprint import gpu_usage_mib
from tuner.engines.llamacpp.knobs import PLACEMENT_KNOBS, kv_bits
from tuner.engines.llamacpp.memory import NO_PIPELINE, Memory
from tuner.engines.llamacpp.speed import Speed
from tuner.records import Change, Objective, Params, Trial, Value
from tuner.units import format_mib, plural

_PLACING = (*PLACEMENT_KNOBS, "overrideTensor")
_NOTABLE = 0.25
"""A part of a gain, or of a token's time, that is worth a sentence."""
_SPREAD = "How the GPUs share the work, and how much they pass between them, suits them better."
_EXPERT_CACHE = "Less of each token's time now goes on experts that the GPU's cache does not hold."
_CAUSES = {
    "tb": "This many threads suit the reading of a prompt better, which is bound by compute.",
    "numa": "Threads now read more of the weights from their own NUMA node's memory.",
    "draftMax": "Drafts of this length waste less, between rejected tokens and extra passes.",
    "draftPMin": "Drafts now stop nearer to where their tokens begin to be rejected.",
    "cacheRam": "A turn no longer waits as long for idle slots to be copied to RAM.",
    "swaFull": "Returning to the end of the prefix now takes less copying and rereading.",
    "loadMode": "The way that the weights are held in RAM makes them quicker to read or to copy.",
    "specType": "One pass over the weights now checks several drafted tokens.",
    **dict.fromkeys(("moeCacheMib", "moeCacheCpuShare"), _EXPERT_CACHE),
    **dict.fromkeys(("devices", "splitMode", "tensorSplit"), _SPREAD),
}


def _change_of_old_load_flags(before: object, after: object) -> Change:
    """Return a change of load mode in the switches of a build that has no --load-mode."""
    had, has = (" ".join(OLD_LOAD_FLAGS[str(mode)]) for mode in (before, after))
    if has:
        return Change(flag=has, before=had or "off", after="on")
    return Change(flag=had, before="on", after="off")


@dataclass(frozen=True)
class LlamaWording:
    """The `Wording` of one job."""

    renderer: Renderer
    memory: Memory
    speed: Speed

    def changes(self, before: Params, after: Params) -> dict[str, Change]:
        old, new = map(self.renderer.space.effect, (before, after))
        changes = {
            name: Change(
                flag=self._flag(name),
                before=self._value(name, before),
                after=self._value(name, after),
            )
            for name in before | after
            if old.get(name) != new.get(name)
        }
        if "loadMode" in changes and "--load-mode" not in self.renderer.build.options:
            changes["loadMode"] = _change_of_old_load_flags(old["loadMode"], new["loadMode"])
        return changes

    def causes(self, before: Trial, after: Trial, shares: Mapping[str, float]) -> list[str]:
        moved = self._moved_to_gpus(before, after)
        others = {name: share for name, share in shares.items() if not (moved and name in _PLACING)}
        notable = sorted((n for n in others if others[n] >= _NOTABLE), key=lambda n: -others[n])
        if NO_PIPELINE.items() <= after.params.items() - before.params.items():
            moved = f"{moved or ''} -ot moves no tensor: it spares the GPUs a pipeline's copies."
        sentences = [
            moved and moved.strip(),
            *(self._cause(name, before, after) for name in notable),
        ]
        return list(dict.fromkeys(filter(None, sentences)))[:2]

    def limit(self, trial: Trial) -> str:
        costs, spec = self.speed.costs(trial.params), self.renderer.spec
        objective, place = self.renderer.settings.objective, "GPU" if trial.estimate.gpus else "CPU"
        in_ram = format_mib(trial.estimate.offloaded)
        reading = spec.prompt_tokens / trial.prefill_tps / trial.turn_s if trial.generated else 1
        if objective.times_prefill and (objective is not Objective.TURN or reading > 0.5):
            part = f"Reading the prompt is {reading:.0%} of a turn. "
            part = part if objective is Objective.TURN else ""
            if costs.copies_share >= _NOTABLE:
                return f"{part}Each batch waits for {in_ram} of weights to be copied to the GPU."
            return f"{part}The limit now is how fast the {place} computes."
        if trial.estimate.gpus and costs.cpu_share >= _NOTABLE:
            return (
                f"The limit now is the {in_ram} of the model that stays in system RAM. "
                "A smaller quantization or context would leave less there."
            )
        if costs.cache_share >= 2 * _NOTABLE:
            return (
                f"The limit now is attention over {spec.depth} tokens, "
                "whose cache is more to read than the weights."
            )
        return (
            f"The limit now is how fast the {place} gets through {format_mib(costs.weights_mib)} "
            "of weights in each pass. A smaller quantization has less."
        )

    def _flag(self, name: str) -> str:
        """Return a knob's flag as this build spells it, or its variable."""
        knob, options = self.renderer.knobs.get(name), self.renderer.build.options
        if knob and knob.is_own:
            return str(knob.flag or knob.env)
        if name == "devices":
            return "--device"
        table = self.renderer.space.table
        if (spec := table.specs.get(name)) and (option := option_of(spec, options)):
            return next(flag for flag in spec.flags if flag in option.flags)
        return table.flag_of(name)

    def _value(self, name: str, params: Params) -> str | None:
        space = self.renderer.space
        if name == "devices":
            return ",".join(gpu.device.name for gpu in space.gpus_of(params))
        value = space.stated(params).get(name)
        if isinstance(value, bool):
            return "on" if value else "off"
        return None if value is None else str(value)

    def _moved_to_gpus(self, before: Trial, after: Trial) -> str | None:
        """Return a sentence on what came back from the CPU, and on what made room for it."""
        gained_mib = before.estimate.offloaded - after.estimate.offloaded
        if gained_mib < 1 or not after.estimate.gpus:
            return None
        changes = self.changes(before.params, after.params)
        what = self._what_moved(before.params, after.params, gained_mib)
        savers, freed_mib = [], 0.0
        for name in (n for n in self.memory.sizing_knobs if n in changes and n not in _PLACING):
            undone = {k: v for k, v in after.params.items() if k != name}
            undone |= {k: v for k, v in before.params.items() if k == name}
            if (
                name != "devices"
                and (mib := self._vram_mib(undone) - self._vram_mib(after.params)) > 0
            ):
                savers.append(f"{changes[name].flag} {changes[name].after or 'left out'}")
                freed_mib += mib
        if freed_mib < _NOTABLE * gained_mib:
            return f"The baseline left VRAM unused, which now holds {what}."
        listed = " and ".join(filter(None, [", ".join(savers[:-1]), savers[-1]]))
        return f"{listed} freed {format_mib(freed_mib)}, which brought {what} back to the GPU."

    def _what_moved(self, before: Params, after: Params, mib: float) -> str:
        old, new = map(self.renderer.space.effect, (before, after))
        steps = {
            name: int(str(new.get(name, 0))) - int(str(old.get(name, 0)))
            for name in ("ngl", "nCpuMoe", "nCpuFfn")
        }
        changed = [name for name, step in steps.items() if step]
        if len(changed) != 1 or old.get("overrideTensor") != new.get("overrideTensor"):
            return f"{format_mib(mib)} of the model"
        part = {"nCpuMoe": "the experts of ", "nCpuFfn": "the feed-forward weights of "}
        return part.get(changed[0], "") + plural(abs(steps[changed[0]]), "more layer")

    def _vram_mib(self, params: Params) -> float:
        footprint, gpus = self.memory.footprint(params), self.renderer.space.gpus_in_use(params)
        return sum(gpu_usage_mib(footprint, solver.stated_layout(footprint, params, len(gpus))))

    def _cause(self, name: str, before: Trial, after: Trial) -> str:
        """Return why a change of one knob tends to pay, with this run's figures where they tell."""
        old, new = (self.renderer.space.effect(trial.params).get(name) for trial in (before, after))
        depth = f"at a depth of {self.renderer.spec.depth} tokens"
        if name == "flashAttn":
            faster, slower = ("Plain", "flash") if new == "off" else ("Flash", "plain")
            return f"{faster} attention is faster than {slower} attention here, {depth}."
        if name in ("ctk", "ctv") and isinstance(new, Value) and isinstance(old, Value):
            saving = "has less to read" if kv_bits(new) < kv_bits(old) else "has less to convert"
            return f"A {new} cache {saving} for each token than {old}, {depth}."
        if name == "t" and 0 < int(str(new)) < int(str(old)):
            return f"Memory is saturated by {plural(int(str(new)), 'thread')}, and more only wait."
        if name == "t":
            return "The baseline had too few threads to keep the memory busy."
        if name == "ub" and int(str(new)) > int(str(old)):
            return "A larger batch reads a prompt in fewer passes over the weights."
        if name == "devices" and len(str(new)) < len(str(old)):
            return "The model now runs on fewer GPUs, so a token waits for fewer cards and hops."
        if name == "specType" and not new:
            return "The baseline's drafting cost more than its accepted tokens saved."
        if name == "specType" and (drafted := sum(sample.drafted for sample in after.samples)):
            accepted = sum(sample.accepted for sample in after.samples) / drafted
            return (
                f"One pass now checks several drafted tokens, and accepts {accepted:.0%} of them."
            )
        return _CAUSES.get(
            name, f"{self._flag(name)} is what suits this model and hardware better."
        )
