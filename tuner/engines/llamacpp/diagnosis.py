"""Naming the cause of a failed trial from the server's log.

Call `diagnose` only after a trial has failed: a healthy server can log lines that look fatal.
"""

import re
from collections.abc import Sequence

from tuner import system
from tuner.engines.base import HOST, Symptom
from tuner.engines.llamacpp.command import Renderer
from tuner.engines.llamacpp.logs import device_of
from tuner.records import Blame, Failure, Gpu, Params, Shortage, Stage, Status, VramPeak

_NON_FATAL = re.compile(
    r"pinned memory|failed to mlock|failed to fit params|normal during memory fitting"
)
_RECOVERED = "retrying without pipeline parallelism"
_GPU_OOM = re.compile(
    r"cudaMalloc failed: out of memory|(CUDA|ROCm) error: out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    r"|the resource allocation failed|Device memory allocation of size \d+ failed"
    r"|ErrorOutOfDeviceMemory|Not enough memory for command submission"
    r"|can't allocate \d+ Bytes of memory on device|OUT_OF_DEVICE_MEMORY"
    r"|failed to allocate buffer, size =|failed to allocate Metal buffer|ErrorOutOfMemory"
)
_LIKELY_GPU_OOM = re.compile(
    r"HSA_STATUS_ERROR_OUT_OF_RESOURCES|library was not initialized|CUBLAS_STATUS_NOT_INITIALIZED"
    r"|\A(?![\s\S]*(CUDA|ROCm) error: )[\s\S]*(CUDA|ROCm) error$",
    re.MULTILINE,
)
"""Errors that usually mean a GPU OOM. The last is an abort whose reason never reached the log."""
_AMPLE_FREE_MIB = 2048
"""A GPU that still had this much free is unlikely to have run out."""
_HOST_OOM = re.compile(
    r"insufficient memory \(attempted|cpu_buffer_type_alloc_buffer: failed|std::bad_alloc"
    r"|mmap failed: Cannot allocate memory|ErrorOutOfHostMemory"
)
_FAILED_BUFFER = re.compile(
    r"(?:failed|unable) to allocate (\S+) buffer(?: of size (\d+)|\s*$)", re.M
)
_BUFFER_KINDS = {
    "weights": r"error loading model: unable to allocate|mmap failed",
    "KV cache": r"failed to allocate buffer for kv cache",
    "recurrent state": r"failed to allocate buffer for rs cache",
    "compute buffer": r"failed to allocate compute|gallocr_reserve",
}
_UNSUPPORTED_KNOBS = {
    r"does not support split buffers": ("splitMode",),
    r"SPLIT_MODE_TENSOR and KV cache quantization.*": ("splitMode", "ctk", "ctv"),
    r"SPLIT_MODE_TENSOR requires flash_attn.*": ("splitMode", "flashAttn"),
    r"\w*SPLIT_MODE_TENSOR not implemented.*": ("splitMode",),
    r"(V cache quantization|quantized V cache).*(flash_attn|Flash Attention)": ("ctv", "flashAttn"),
    r"K cache type \S+ with block size.*": ("ctk",),
    r"V cache type \S+ with block size.*": ("ctv",),
    r"draft model .*(not compatible|must match).*|failed to load draft model.*": ("specType",),
    r"model does not support different K.*": ("ctk", "ctv"),
    r"non-causal attention requires n_ubatch >= n_tokens": ("ub",),
    r"encoder requires n_ubatch >= n_tokens": ("ub", "b"),
}
_BAD_ARGUMENT = re.compile(r'(?:invalid argument: |error while handling argument ")(-[\w.-]+).*')
_FATAL_ERROR = re.compile(
    r"error loading model:|GGML_ASSERT|(CUDA|ROCm|SYCL) error:|what\(\):|^error:"
)
_LINE_PREFIX = re.compile(r"^[\d.]+ [IWED] ")
PORT_TAKEN = "couldn't bind HTTP server socket"
_UNKNOWN_TYPE = re.compile(r"has invalid ggml type (\d+)")
_IK_TYPES = {*range(133, 159), *range(202, 400)}
"""The ids of ik_llama.cpp's own quantizations, such as IQ4_K, and of its repacked ones."""


def diagnose(symptom: Symptom, params: Params, log: str, renderer: Renderer) -> Failure:
    """Return the failure behind a symptom such as a dropped connection, as the log shows it."""
    stage, exit_code = symptom.stage, symptom.exit_code
    lines = log.rpartition(_RECOVERED)[2].splitlines()
    text = "\n".join(line for line in lines if not _NON_FATAL.search(line))
    if PORT_TAKEN in text:
        cause = "another program took the port"
        return Failure(status=Status.CRASHED, cause=cause, blame=Blame.OUTSIDE)
    gpus = renderer.space.gpus_of(params)
    if known := _unsupported(text, params, renderer) or _oom(text, stage, gpus):
        return known
    if likely := _likely_oom(text, stage, gpus, symptom.vram):
        return likely
    if exit_code is None:
        return symptom.failure
    signal_name = system.fatal_signal(exit_code)
    if signal_name == "SIGKILL":
        return Failure(
            status=Status.OOM,
            cause=f"killed during {stage}, probably by the kernel for lack of host RAM",
            shortage=Shortage(place="host"),
            blame=Blame.UNKNOWN,
        )
    if signal_name == "SIGILL":
        return Failure(
            status=Status.CRASHED,
            cause=f"died of SIGILL during {stage}: it uses an instruction that this CPU lacks",
            remedy="This llama-server was built for another CPU. Build it on this machine, "
            "or with -DGGML_NATIVE=OFF if this is a virtual one.",
        )
    ending = f"died of {signal_name}" if signal_name else f"exited with status {exit_code}"
    return Failure(status=Status.CRASHED, cause=f"{ending} during {stage}{_error_suffix(text)}")


def _unsupported(log: str, params: Params, renderer: Renderer) -> Failure | None:
    """Return a failure if the log shows that the server rejected a setting or the model."""
    for pattern, knobs in _UNSUPPORTED_KNOBS.items():
        if found := re.search(pattern, log):
            stated = renderer.space.stated(params)
            refused = {name: stated[name] for name in knobs if name in stated}
            return Failure(status=Status.UNSUPPORTED, cause=found[0].strip(), refused=refused)
    if found := _BAD_ARGUMENT.search(log):
        refused = {k: v for k, v in params.items() if found[1] in renderer.knob_flags(k, v)}
        return Failure(status=Status.UNSUPPORTED, cause=found[0].strip(), refused=refused)
    if found := re.search(r"unknown model architecture.*", log):
        return Failure(status=Status.UNSUPPORTED, cause=found[0].strip())
    if (found := _UNKNOWN_TYPE.search(log)) and int(found[1]) in _IK_TYPES:
        return Failure(
            status=Status.UNSUPPORTED,
            cause=f"the model has tensors of type {found[1]}, which only ik_llama.cpp can load",
            remedy="Give --server a build of ik_llama.cpp, or use another quantization.",
        )
    return None


def _oom(log: str, stage: Stage, gpus: Sequence[Gpu]) -> Failure | None:
    """Return an OOM failure if the log shows that an allocation failed."""
    named = _FAILED_BUFFER.search(log)
    on_gpu = bool(_GPU_OOM.search(log) or (named and device_of(named[1]) != HOST))
    if not (on_gpu or named or _HOST_OOM.search(log)):
        return None
    kinds = (kind for kind, pattern in _BUFFER_KINDS.items() if re.search(pattern, log))
    buffer = next(kinds, None if stage is Stage.LOAD else "run-time pool")
    gpu = _exhausted_gpu(log, named[1] if named else "", gpus) if on_gpu else None
    place = "host RAM" if not on_gpu else "a GPU" if gpu is None else f"GPU {gpu}"
    request = f" ({int(named[2]) >> 20} MiB)" if named and named[2] else ""
    detail = f", allocating the {buffer}{request}" if buffer else ""
    return Failure(
        status=Status.OOM,
        cause=f"out of memory on {place} during {stage}{detail}",
        shortage=Shortage(place="gpu" if on_gpu else "host", gpu=gpu, buffer=buffer),
    )


def _likely_oom(
    log: str, stage: Stage, gpus: Sequence[Gpu], vram: Sequence[VramPeak]
) -> Failure | None:
    """Return an OOM for an error that usually means one, unless every GPU was seen to have room."""
    has_room = vram and all((peak.free or 0) > _AMPLE_FREE_MIB for peak in vram)
    if has_room or not (gpus and _LIKELY_GPU_OOM.search(log)):
        return None
    return Failure(
        status=Status.OOM,
        cause=f"probably out of GPU memory during {stage}{_error_suffix(log)}",
        shortage=Shortage(place="gpu", gpu=_exhausted_gpu(log, "", gpus)),
        blame=Blame.UNKNOWN,
    )


def _exhausted_gpu(log: str, buffer_name: str, gpus: Sequence[Gpu]) -> int | None:
    """Return the number of the GPU that ran out of memory, or None if the log does not say."""
    index = re.search(r"(?:on device|current device:) (\d+)", log)
    for gpu in gpus:
        name = gpu.device.logged_as
        indexed = index and re.fullmatch(rf"\D+{index[1]}", name)
        if len(gpus) == 1 or name == device_of(buffer_name) or indexed:
            return gpu.number
    return None


def _error_suffix(log: str) -> str:
    """Return the most informative error line after ": ", or "" if the log has none."""
    lines = [_LINE_PREFIX.sub("", line).strip() for line in log.splitlines()]
    fatal = next((line for line in lines if _FATAL_ERROR.search(line)), None)
    errors = [line for line in lines if re.search(r"(?i)\b(error|failed|not found)\b", line)]
    words = fatal or (errors[-1] if errors else "")
    return f": {words[:200]}" if words else ""
