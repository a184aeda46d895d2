"""The priors of the knobs whose effect depends on the value or on the machine.

The means and deviations are guesses, informed by the sweeps that llama.cpp's users report. They
only decide what is tried first, and what is not worth a trial: a measurement overrules them.
"""

import math

from tuner.records import Value
from tuner.space.knobs import Prior, SpaceContext

_WHEN_DRAFTING = {"specType": 0.08}
"""A draft is checked as a small batch, which has other kernels and is bound by compute."""


def cpu_counts(context: SpaceContext) -> tuple[int, int, int]:
    """Return the performance cores, physical cores and logical CPUs that a server can keep busy."""
    hardware = context.hardware
    threads = min(hardware.threads, hardware.cpu_quota or hardware.threads)
    cores = min(hardware.usable_cores or hardware.cores, threads)
    return min(hardware.performance_cores or cores, cores), cores, threads


def decode_threads(context: SpaceContext, value: Value) -> Prior:
    """Expect memory to be saturated by 6 threads of 8 or 30 of 64, and more to cost a little.

    A step waits for its slowest thread, so one on a slow, shared or throttled core costs more.
    """
    fast, cores, threads = cpu_counts(context)

    def log_speed(count: int) -> float:
        doublings = math.log2(count / (1.3 * fast**0.75))
        crowding = 0.05 * (count > fast) + 0.12 * (count > cores) + 0.5 * (count > threads)
        return min(0.85 / math.sqrt(fast) * doublings, -0.03 * doublings) - crowding

    gain = log_speed(_threads(context, value)) - log_speed(int(context.build_defaults["t"]))
    return Prior(cpu=(gain, 0.12), gpu=(0, 0.003), depends_on=_WHEN_DRAFTING)


def batch_threads(context: SpaceContext, value: Value) -> Prior:
    """Expect a prompt, which is bound by compute, to gain from every physical core."""
    cores = cpu_counts(context)[1]
    ratio = min(_threads(context, value), cores) / min(int(context.build_defaults["t"]), cores)
    return Prior(
        cpu=(0, 0.003),
        prefill=(0, 0.01),
        cpu_prefill=(0.7 * math.log(ratio), 0.2),
        depends_on=_WHEN_DRAFTING,
    )


def flash_attention(_context: SpaceContext, value: Value) -> Prior:
    """Expect the flash kernel to win on a GPU. On a CPU, either may win by far."""
    sign = -1 if value == "off" else 1
    return Prior(
        cpu_attention=(0, 0.7),
        gpu_attention=(0.4 * sign, 0.45),
        prefill=(0.05 * sign, 0.2),
        depends_on={"specType": 0.03},
    )


def cache_type(_context: SpaceContext, _value: Value) -> Prior:
    """Expect a quantized cache to cost about as much to convert as it saves in reading."""
    return Prior(
        cpu_attention=(0, 0.3),
        gpu_attention=(0, 0.15),
        prefill=(-0.02, 0.08),
        depends_on={"flashAttn": 0.02, "specType": 0.025},
    )


def prompt_cache(context: SpaceContext, value: Value) -> Prior:
    """Expect copying idle slots to RAM to delay a turn, where there are several slots."""
    if not (context.has_prefix and context.settings.parallel > 1):
        return Prior(prefill=(0, 0.01))
    return Prior(decode=(0, 0.03), prefill=(0.1 if value == 0 else 0, 0.3))


def split_mode(_context: SpaceContext, value: Value) -> Prior:
    """Expect rows to lose, and tensors to depend on the link between the GPUs."""
    mean = {"row": -0.45, "tensor": -0.05}.get(str(value), 0)
    return Prior(gpu=(mean, 0.25 if mean else 0.01), prefill=(-0.3, 0.4), depends_on=_WHEN_DRAFTING)


def drafter(_context: SpaceContext, value: Value) -> Prior:
    """Expect most from a drafter that was trained with the model, and little from n-grams."""
    if "draft-" not in str(value):
        return Prior(decode=(0, 0.04), prefill=(0, 0.01))
    return Prior(decode=(0.1 if value == "draft-simple" else 0.3, 0.3), prefill=(-0.1, 0.15))


def draft_length(context: SpaceContext, value: Value) -> Prior:
    """Expect a peak near three tokens, or near half of a block, and a slow fall on either side."""
    peak = max(3, (context.block_draft_tokens or 0) / 2)
    usual = int(context.build_defaults.get("draftMax", peak))
    loss, usual_loss = (0.06 * math.log2(int(length) / peak) ** 2 for length in (value, usual))
    return Prior(decode=(usual_loss - loss, 0.11), depends_on={"specType": 0.05, "draftPMin": 0.08})


def _threads(context: SpaceContext, value: Value) -> int:
    """Return the number of threads that a value gives. Below 1, that is every logical CPU."""
    return int(value) if int(value) > 0 else context.hardware.threads
