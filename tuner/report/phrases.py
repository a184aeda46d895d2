"""The wording that the live display, the summary and the dry run share."""

import math

from tuner.records import Final, Gain, Hardware, Job, Manifest, Objective
from tuner.units import plural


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
    return f"Server: {manifest.server.command[0]}, version {manifest.server.version}"


def job_line(manifest: Manifest, job: Job) -> str:
    if job.rung_of:
        number = [each.model for each in manifest.jobs].index(job.model) + 1
        return f"Rung {number} of {len(manifest.jobs)}: {job.model}"
    slots = plural(manifest.request.parallel, "slot")
    sharing = "shared by" if manifest.request.shared_ctx else "x"
    return (
        f"{job.model}: context {job.ctx} {sharing} {slots}, "
        f"timing {job.prompt_tokens} prompt + {job.gen_tokens} generated tokens, "
        f"for {manifest.request.objective}"
    )


def allowance(kl: float) -> str:
    return f"--max-kl {math.ceil(kl * 1100) / 1000:g} would allow it."


def percent(gain: Gain) -> str:
    return f"{gain.ratio - 1:+.1%} ({gain.low - 1:+.1%} to {gain.high - 1:+.1%})"


def figure(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def speed_of(final: Final) -> str:
    """In its objective."""
    speed = f"{final.avg_tps:.1f} tok/s"
    if final.objective is Objective.PREFILL:
        speed = f"{final.prefill_tps:.0f} tok/s of prefill"
    elif final.objective is Objective.TURN:
        speed = f"{final.turn_s:.2f} s a turn"
    elif final.throughput_tps:
        speed = f"{final.throughput_tps:.1f} tok/s in all"
    return speed
