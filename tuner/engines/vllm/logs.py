"""What vLLM's log says about its memory, and about why it failed."""

import re
from collections.abc import Mapping

from tuner import system
from tuner.engines.base import Buffers, Symptom
from tuner.engines.vllm.client import PREEMPTED
from tuner.engines.vllm.knobs import DEFAULTS, LAYOUT, SIZES
from tuner.records import Blame, Failure, Params, Shortage, Stage, Status

WEIGHTS, KV_CACHE, ONE_CONTEXT = "weights", "KV cache", "one context"
"""The sizes that the log gives, which are those on the first GPU."""
ROUNDING_MIB = 5.2
"""The log gives GiB to two places."""
_SIZES = {
    WEIGHTS: r"Model loading took ([\d.]+) Gi?B",
    KV_CACHE: r"(?:Available KV cache memory: |available KV cache memory \(|GiB, reserved "
    r"|(?:Explicitly|Auto) set \()(-?[\d.]+)",
    ONE_CONTEXT: r"([\d.]+) GiB KV cache is needed",
}
_CONCURRENCY = re.compile(r"Maximum concurrency for [\d,]+ tokens per request: ([\d.]+)x")
_WOULD_FIT = re.compile(r"estimated maximum model length is (\d+)")
_NO_ROOM = re.compile(r"To serve at least one request|No available memory for the cache blocks")
_NOT_FREE = re.compile(r"less than (desired [CG]PU memory utilization|requested memory for kv)")
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|out of memory|OUT_OF_DEVICE_MEMORY")
_NO_RAM = re.compile(r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory|\bMemoryError")
_TOO_MANY_SEQUENCES = re.compile(r"max_num_seqs \(\d+\) exceeds available Mamba cache blocks")
_REFUSALS: Mapping[str, tuple[str, ...]] = {
    r"divisible by (tensor parallel|tp)|not aligned with the quantized weight": ("tp",),
    r"Pipeline parallelism is not supported for this model": ("pp",),
    r"(Unknown|Invalid) attention backend": ("attention",),
    r"Selected backend .* is not valid": ("attention", "kvDtype"),
    r"No valid attention backend|(?i:fp8\w* .*(requires|not supported))": ("kvDtype",),
    r"(?i:speculative|draft|mtp)\b.* (not supported|only supported)": ("specMethod", "pp"),
    r"smaller than max_model_len|is larger than max_num_batched_tokens": ("batchTokens",),
    r"Model architectures .* (are not supported|failed to be inspected)": (),
}
"""Errors by which vLLM refuses a configuration, with the knobs whose values cause each."""
_ERROR = re.compile(r"(?m)(?:^|[\])] )((?:\w+\.)*\w*(?:Error|Exception): .*|vllm.*: error: .*)")
_ONLY_RELAYS = re.compile(r"initialization failed|failed to start|EngineDeadError|CancelledError")


def read_buffers(log: str) -> Buffers:
    found = {name: re.search(pattern, log) for name, pattern in _SIZES.items()}
    mib = {name: 1024 * float(size[1]) for name, size in found.items() if size}
    if KV_CACHE in mib and (contexts := contexts_that_fit(log)):
        mib[ONE_CONTEXT] = mib[KV_CACHE] / contexts
    return Buffers(mib, weights_on=set(), pinned_mib=0, is_by_gpu=False)


def contexts_that_fit(log: str) -> float | None:
    """Return how many whole contexts the cache holds, on the replica that has the least room."""
    return min(map(float, _CONCURRENCY.findall(log)), default=None)


def too_small(cause: str, *, on_gpu: bool) -> Failure:
    shortage = Shortage(place="gpu" if on_gpu else "host", buffer=KV_CACHE)
    return Failure(status=Status.OOM, cause=f"the KV cache {cause}", shortage=shortage)


def diagnose(symptom: Symptom, params: Params, log: str) -> Failure:
    """Return the failure behind a symptom. The cause is in a worker's error, far from the last."""
    errors = [each.strip() for each in _ERROR.findall(log) if not _ONLY_RELAYS.search(each)]
    if any("Address already in use" in error or "EADDRINUSE" in error for error in errors):
        cause = "another program took the port"
        return Failure(status=Status.CRASHED, cause=cause, blame=Blame.OUTSIDE)
    stated = DEFAULTS | params
    if shortage := _shortage(symptom, stated, "\n".join(errors), log):
        return shortage
    for pattern, knobs in _REFUSALS.items():
        if error := next((each for each in errors if re.search(pattern, each)), None):
            refused = {name: stated[name] for name in knobs}
            return Failure(status=Status.UNSUPPORTED, cause=error[:200], refused=refused)
    reason = f": {errors[0][:200]}" if errors else ""
    if symptom.exit_code is None:
        return symptom.failure.model_copy(update={"cause": symptom.failure.cause + reason})
    signal_name = system.fatal_signal(symptom.exit_code)
    ending = f"died of {signal_name}" if signal_name else f"exited with status {symptom.exit_code}"
    return Failure(status=Status.CRASHED, cause=f"{ending} during {symptom.stage}{reason}")


def _shortage(symptom: Symptom, stated: Params, errors: str, log: str) -> Failure | None:
    """Return a failure if the server lacked memory, or room in its cache."""
    on_gpu = bool(symptom.vram)
    if symptom.failure.cause == PREEMPTED:
        return too_small(f"filled during {symptom.stage}, and {PREEMPTED}", on_gpu=on_gpu)
    if _NO_ROOM.search(errors):
        fits = _WOULD_FIT.search(errors)
        room = f"a context of {fits[1]} would fit" if fits else "no context would fit"
        return too_small(f"is too small for one request: {room}", on_gpu=on_gpu)
    if crowded := _TOO_MANY_SEQUENCES.search(errors):
        refused = {k: stated[k] for k in ("maxSeqs", "eager", *LAYOUT, *SIZES) if k in stated}
        failure = too_small(f"is too small: {crowded[0]}", on_gpu=on_gpu)
        return failure.model_copy(update={"refused": refused})
    if _NOT_FREE.search(errors):
        cause = "less memory is free than it was told to use"
    elif _OUT_OF_MEMORY.search(errors) or _NO_RAM.search(errors):
        on_gpu = on_gpu and not _NO_RAM.search(errors)
        cause = f"out of memory on {'a GPU' if on_gpu else 'the host'} during {symptom.stage}"
    else:
        return None
    is_loading = symptom.stage is Stage.LOAD and not re.search(_SIZES[WEIGHTS], log)
    buffer = WEIGHTS if is_loading and not _NOT_FREE.search(errors) else None
    shortage = Shortage(place="gpu" if on_gpu else "host", buffer=buffer)
    return Failure(status=Status.OOM, cause=cause, shortage=shortage)
