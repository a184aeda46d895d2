"""The table of vLLM's knobs, and what a configuration of them means."""

import math
import re
from collections.abc import Mapping, Sequence

from tuner.engines.vllm.options import KV_BYTES, LEVEL, SPECULATION
from tuner.records import Objective, Params, Value
from tuner.space.knobs import (
    AUTO,
    KnobSpec,
    KnobTable,
    KvCache,
    Prior,
    SpaceContext,
    Traits,
    parse_switch,
)

LAYOUT = ("tp", "pp", "dp", "expertParallel")
SIZES = ("gpuUtil", "kvBytes")
"""The two ways to say how much memory the KV cache has. Neither changes the speed."""
DRAFTING = ("specMethod", "specTokens", "specOptions")
NO_DRAFTS, NGRAM, MTP = "none", "ngram", "mtp"
_FEW_SEQUENCES = 16
_BACKENDS = {
    "CUDA": ("FLASHINFER", "TRITON_ATTN"),
    "ROCm": ("TRITON_ATTN", "ROCM_AITER_FA"),
    "XPU": ("TRITON_ATTN",),
}
"""The attention backends to try besides vLLM's own choice. Its help lists none."""
_RISKY = ("eager", "optLevel", *LAYOUT, "kvDtype", "attention", "specMethod")
"""The knobs that choose kernels, and so can be why a server gives garbage at full speed."""


def parse_number(text: str) -> int:
    """Return a count as vLLM reads it, for which 1k is 1,000 and 1K is 1,024."""
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+(?=[kmgt]))?)([kmgtKMGT]?)", text)):
        raise ValueError(f"{text!r} is not a whole number")
    power = " kmgt".index(match[2].lower() or " ")
    if not (number := int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power)):
        raise ValueError("it must be at least 1")
    return number


def _number_or_auto(text: str) -> Value:
    return AUTO if text == AUTO else parse_number(text)


def _share(text: str) -> Value:
    if text != AUTO and not (re.fullmatch(r"\d*\.?\d+", text) and 0 < float(text) <= 1):
        raise ValueError(f"{text!r} is not a share between 0 and 1")
    return AUTO if text == AUTO else float(text)


def _level(text: str) -> int:
    if text not in list("0123"):
        raise ValueError(f"{text!r} is not a level from 0 to 3")
    return int(text)


def _device_counts(context: SpaceContext) -> Sequence[int]:
    """Return the sizes that a layout can have. Without GPUs, each NUMA node counts as a device."""
    return range(1, (len(context.gpus) or context.hardware.numa_nodes) + 1)


def _replica_counts(context: SpaceContext) -> Sequence[int]:
    return [count for count in _device_counts(context) if count <= context.settings.parallel]


def _attention_backends(context: SpaceContext) -> Sequence[str | None]:
    return [None, *(_BACKENDS.get(context.gpus[0].device.backend, ()) if context.gpus else ())]


def _eager_prior(context: SpaceContext, _value: Value) -> Prior:
    """Graphs have made one stream 1.6 to 7 times as fast. A CPU has none, and only compiles."""
    return Prior(decode=(-0.6, 0.5) if context.gpus else (-0.1, 0.15), prefill=(-0.05, 0.08))


def _level_prior(context: SpaceContext, value: Value) -> Prior:
    return Prior(decode=(-0.1, 0.1)) if value else _eager_prior(context, value)


def _replicas_prior(context: SpaceContext, _value: Value) -> Prior:
    """Replicas share out streams, and do nothing for one alone."""
    are_at_once = context.settings.objective is Objective.THROUGHPUT or context.has_prefix
    return Prior(decode=(0.2, 0.2) if are_at_once else (-0.02, 0.03), prefill=(0, 0.03))


def _drafting_prior(_context: SpaceContext, method: Value) -> Prior:
    """MTP has gained 55% to 80%. N-grams gain only where an answer repeats its prompt."""
    decode = (0.25, 0.25) if drafts_by_model(method) else (0, 0.1)
    return Prior(decode=decode, prefill=(-0.03, 0.05))


_SPECS = (
    KnobSpec("eager", ("--enforce-eager",), parse_switch, default=False, prior=_eager_prior),
    KnobSpec("optLevel", (LEVEL,), _level, default=2, prior=_level_prior),
    KnobSpec(
        "tp",
        ("-tp", "--tensor-parallel-size"),
        _number_or_auto,
        default=1,
        automatic=_device_counts,
        prior=Prior(decode=(0.15, 0.25), prefill=(0.2, 0.3), depends_on={"eager": 0.25}),
    ),
    KnobSpec(
        "pp",
        ("-pp", "--pipeline-parallel-size"),
        _number_or_auto,
        default=1,
        automatic=_device_counts,
        prior=Prior(decode=(-0.05, 0.05), prefill=(0.15, 0.2)),
    ),
    KnobSpec(
        "dp",
        ("-dp", "--data-parallel-size"),
        _number_or_auto,
        default=1,
        automatic=_replica_counts,
        prior=_replicas_prior,
    ),
    KnobSpec(
        "expertParallel",
        ("--enable-expert-parallel", "-ep"),
        parse_switch,
        default=False,
        applies=lambda context: context.has_experts,
        prior=Prior(decode=(-0.03, 0.1), prefill=(0, 0.15)),
    ),
    KnobSpec(
        "batchTokens",
        ("--max-num-batched-tokens",),
        parse_number,
        default=2048,
        prior=Prior(decode=(0, 0.003), prefill=(0.03, 0.06)),
    ),
    KnobSpec(
        "maxSeqs",
        ("--max-num-seqs",),
        _number_or_auto,
        default=256,
        automatic=lambda context: [None, max(_FEW_SEQUENCES, context.settings.parallel)],
        prior=Prior(decode=(0, 0.002), prefill=(0, 0.002)),
    ),
    KnobSpec(
        "kvDtype",
        ("--kv-cache-dtype",),
        str,
        default=AUTO,
        automatic=lambda _: [None],
        prior=Prior(decode=(-0.01, 0.05), prefill=(-0.02, 0.08)),
    ),
    KnobSpec("gpuUtil", ("--gpu-memory-utilization",), _share, prior=Prior()),
    KnobSpec("kvBytes", (KV_BYTES,), _number_or_auto, prior=Prior()),
    KnobSpec("blockSize", ("--block-size",), parse_number, prior=Prior(decode=(0, 0.02))),
    KnobSpec(
        "attention",
        ("--attention-backend",),
        str,
        default=AUTO,
        automatic=_attention_backends,
        prior=Prior(decode=(-0.02, 0.06), prefill=(-0.03, 0.1)),
    ),
    KnobSpec(
        "perfMode",
        ("--performance-mode",),
        str,
        default="balanced",
        prior=Prior(decode=(0, 0.015), prefill=(0, 0.02)),
    ),
    KnobSpec(
        "specMethod",
        (f"{SPECULATION}.method", "--spec-method"),
        str,
        default=NO_DRAFTS,
        automatic=lambda context: [None, *context.drafters],
        prior=_drafting_prior,
    ),
    KnobSpec(
        "specTokens",
        (f"{SPECULATION}.num_speculative_tokens", "--spec-tokens"),
        parse_number,
        default=3,
        prior=Prior(decode=(-0.03, 0.07)),
    ),
    # The other keys of a user's own drafting, as JSON. They go only with the method that it names.
    KnobSpec("specOptions", (SPECULATION,), str, prior=Prior()),
)
KNOBS = KnobTable({spec.name: spec for spec in _SPECS}, {}, presets="vllm")
DEFAULTS: Params = {spec.name: spec.default for spec in _SPECS if spec.default is not None}


def drafts_by_model(method: Value) -> bool:
    """Return True if a model does the drafting, and not a search of the text so far."""
    return not str(method).startswith((NO_DRAFTS, NGRAM, "suffix"))


def count_of(params: Params, name: str) -> int:
    return int(params.get(name, DEFAULTS[name]))


def devices_used(params: Params) -> int:
    return math.prod(count_of(params, name) for name in ("tp", "pp", "dp"))


def is_compiled(params: Params) -> bool:
    """Return True if the server compiles the model, and on a GPU captures graphs of it."""
    return not params.get("eager") and params.get("optLevel") != 0


def uses_one_gpu(params: Params) -> bool:
    return devices_used(params) == 1


def kv_cache(params: Params) -> KvCache:
    """Return the cache's type. Its name holds its bits, as in fp8_e4m3, int4 or turboquant_k8v4."""
    kind = str(params.get("kvDtype", AUTO))
    bits = re.search(r"\d+", kind)
    return KvCache({"kvDtype": kind}, (int(bits[0]) if bits else 16,))


def traits(params: Params) -> Traits:
    method, stated = params.get("specMethod", NO_DRAFTS), DEFAULTS | params
    # A fault is held against the layout and its graphs, and whatever else is not the default.
    always = (*LAYOUT, *(("eager", "optLevel") if is_compiled(params) else ()))
    suspects = {k: stated[k] for k in _RISKY if k in always or stated[k] != DEFAULTS[k]}
    layout = " ".join(f"{k} {stated[k]}" for k in ("tp", "pp", "dp") if stated[k] != 1)
    cache = kv_cache(params)
    return Traits(
        kv_cache=cache,
        batch_tokens=count_of(params, "batchTokens"),
        drafter=None if method == NO_DRAFTS else str(method),
        must_draft={"specMethod": method} if drafts_by_model(method) else {},
        speed_depends_on_text=method != NO_DRAFTS,
        blamed_for_drift=cache.types if cache.is_quantized else suspects,
        blamed_for_garbage=suspects,
        gpu_split=layout or None,
        uses_gpu=True,
        offload={},
    )


def departures(params: Mapping[str, object], label: str, cores: int) -> dict[str, str]:
    """Return the knobs that are not at their defaults, for a report to compare trials by."""
    return {k: str(v) for k, v in params.items() if v not in (AUTO, DEFAULTS.get(k))}
