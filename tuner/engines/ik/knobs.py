"""The fork's knobs, as changes to llama.cpp's table, and what they add to the presets."""

from dataclasses import dataclass, replace

from tuner.engines import llamacpp
from tuner.engines.ik import drafts
from tuner.engines.llamacpp.knobs import KV_BITS, MTP, count, or_auto, shorthand, trying
from tuner.records import JobSpec, Value
from tuner.space.knobs import (
    AUTO,
    Knob,
    Knobs,
    KnobSpec,
    KnobTable,
    Prior,
    SpaceContext,
    parse_switch,
)

SPLIT_MODES = ("none", "layer", "graph", "attn")
_CACHE_TYPES = (*(kind for kind in KV_BITS if kind != "f8_e4m3"), "q6_0", "q8_KV")
_MAINLINE = llamacpp.KNOBS.specs
_ABSENT = (
    *("nCpuFfn", "moeCacheMib", "moeCacheCpuShare", "noOpOffload", "backendSampling", "swaFull"),
    *("opOffloadMinBatch", "hipblaslt", "cudaGraphOpt"),
    *("vkGraphicsQueue", "vkDisableMmvq", "vkForceMmvq", "vkNoHostVisible"),
)
"""llama.cpp's knobs that the fork lacks. They keep their rows, so that one space serves both."""


@dataclass(frozen=True)
class IkContext(SpaceContext):
    """What decides the fork's own knobs, besides what decides llama.cpp's."""

    has_latent_attention: bool = False


def _has_latent_attention(context: SpaceContext) -> bool:
    return isinstance(context, IkContext) and context.has_latent_attention


def _cache_type(text: str) -> Value:
    return next((kind for kind in _CACHE_TYPES if kind.lower() == text.lower()), text.lower())


def _mla_mode(text: str) -> Value:
    if text not in ("0", "1", "2", "3"):
        raise ValueError(f"{text!r} is not one of 0, 1, 2 and 3")
    return int(text)


def _split_mode(_context: SpaceContext, value: Value) -> Prior:
    """Expect GPUs that share each layer to win, by as much as the link between them allows."""
    if value not in ("graph", "attn"):
        return Prior(gpu=(0, 0.01))
    return Prior(gpu=(0.2, 0.3), prefill=(0.25, 0.4), depends_on={"specType": 0.08})


# fmt: off
_CHANGED = (
    *(replace(_MAINLINE[name], applies=lambda _: False) for name in _ABSENT),
    *(replace(_MAINLINE[name], parse=_cache_type, choices=_CACHE_TYPES) for name in ("ctk", "ctv")),
    replace(_MAINLINE["splitMode"], choices=(*SPLIT_MODES, "row", "tensor"), prior=_split_mode),
    replace(_MAINLINE["specType"], parse=drafts.parse_kinds,
            choices=(*_MAINLINE["specType"].choices, *drafts.OWN_KINDS)),
    replace(_MAINLINE["draftMax"], flags=("n_max", "--draft-max", "--draft", "--draft-n"),
            default=16),
    replace(_MAINLINE["draftPMin"], flags=("p_min", "--draft-p-min"), default=0.75),
    replace(_MAINLINE["ctxCheckpoints"], flags=("--ctx-checkpoints", "-ctx-ckpt")),
)
_ADDED = (
    KnobSpec("specOptions", (), str, part_of="--spec-type"),
    KnobSpec("mla", ("-mla", "--mla-use"), _mla_mode, default=3, applies=_has_latent_attention,
             affects={"memory"},
             prior=Prior(cpu_attention=(0, 0.1), gpu_attention=(0, 0.1), prefill=(-0.15, 0.2))),
    KnobSpec("amb", ("-amb", "--attention-max-batch"), or_auto(count(0)), affects={"memory"},
             offered=_has_latent_attention, automatic=trying("amb", 256, 1024),
             prior=Prior(decode=(0, 0.003), prefill=(0, 0.06))),
    # A GPU cannot read most repacked types, so it no longer helps with the CPU's part of a prompt.
    KnobSpec("repack", ("-rtr", "--run-time-repack"), parse_switch, default=False,
             prior=Prior(cpu=(0.02, 0.06), cpu_prefill=(0.1, 0.25), copies=(-0.5, 0.5))),
    KnobSpec("mergeQkv", ("-mqkv", "--merge-qkv"), parse_switch, default=False,
             offered=lambda _: True, prior=Prior(decode=(0.005, 0.012), prefill=(0, 0.02))),
    KnobSpec("mergeExperts", ("-muge", "--merge-up-gate-experts"), parse_switch, default=False,
             offered=lambda context: context.has_experts,
             prior=Prior(decode=(0, 0.012), prefill=(0.03, 0.05))),
    KnobSpec("kHadamard", ("-khad", "--k-cache-hadamard"), parse_switch, default=False),
    KnobSpec("vHadamard", ("-vhad", "--v-cache-hadamard"), parse_switch, default=False),
    KnobSpec("maxGpu", ("--max-gpu",), count(0), default=0, affects={"memory"},
             offered=lambda context: len(context.gpus) > 2,
             prior=Prior(gpu=(0, 0.15), prefill=(0, 0.2))),
    KnobSpec("asyncScheduler", ("-sas", "--scheduler-async"), parse_switch, default=False,
             offered=lambda context: len(context.gpus) > 1,
             prior=Prior(gpu=(0.01, 0.04), prefill=(0, 0.04))),
)
# fmt: on
KNOBS = KnobTable(
    specs={**_MAINLINE, **{row.name: row for row in (*_CHANGED, *_ADDED)}},
    shorthands={
        **llamacpp.KNOBS.shorthands,
        "noFlashAttn": shorthand("flashAttn", ("-no-fa", "--no-flash-attn"), "off", AUTO),
        "mtp": shorthand("specType", ("-mtp", "--multi-token-prediction"), MTP, "none"),
    },
)
_IN_PRESETS: dict[str, tuple[Value | None, ...]] = {
    "splitMode": ("layer", "graph"),
    "maxGpu": (0, 2),
    "mla": (3, 1),
    "amb": (AUTO,),
    **dict.fromkeys(("repack", "mergeQkv", "mergeExperts", "asyncScheduler"), (False, True)),
}


def complete_knobs(knobs: Knobs, baseline: Knobs, spec: JobSpec) -> Knobs:
    """Return the knobs as llama.cpp completes them. A preset gains the fork's own as well."""
    knobs = {name: _with_six_bits(knob) for name, knob in knobs.items()}
    if origin := next((knob.origin for knob in knobs.values() if knob.from_preset), None):
        written = [knob for knob in knobs.values() if not knob.from_preset]
        taken = {word for knob in written for word in (knob.name, knob.flag)}
        knobs |= {
            name: Knob(name, values, origin, from_preset=True)
            for name, values in _IN_PRESETS.items()
            if taken.isdisjoint((name, *KNOBS.specs[name].flags))
        }
    return llamacpp.complete_knobs(knobs, baseline, spec)


def _with_six_bits(knob: Knob) -> Knob:
    """Return a knob with q6_0 wherever a preset goes down to a 4-bit cache."""
    if knob.from_preset and "q4_0" in knob.values:
        return replace(knob, values=(*knob.values, "q6_0"))
    return knob
