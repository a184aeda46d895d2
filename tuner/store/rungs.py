"""A ladder's row, from the trial that measured it."""

from statistics import fmean

from tuner.records import Job, Rung, Status, Trial
from tuner.space.knobs import ALL_LAYERS, cache_of
from tuner.store.results import peak_vram


def rung_of(job: Job, trial: Trial) -> Rung:
    # Garbage comes at full speed, which is no speed to publish.
    sound = trial.status is not Status.BAD_OUTPUT
    cold, warm = (next(iter(trial.samples), None), trial.follow_ups) if sound else (None, [])
    on_gpu = bool(trial.vram) and trial.params["ngl"] != 0
    offload = {
        name: trial.params[name] for name in ("nCpuMoe", "nCpuFfn") if trial.params.get(name)
    }
    offload |= (
        {"ngl": trial.params["ngl"]} if trial.vram and trial.params["ngl"] != ALL_LAYERS else {}
    )
    return failed_rung(job, trial.status, trial.cause).model_copy(
        update={
            "ttft_s": cold and cold.ttft_s,
            "duration_s": cold and cold.wall_s,
            "decode_tps": cold and round(cold.decode_tps, 2),
            "prefill_tps": cold and round(cold.prefill_tps, 2),
            "input_tokens": cold and cold.prompt_tokens,
            "output_tokens": cold and cold.generated_tokens,
            "placement": "GPU" if trial.gpu_only else "GPU + RAM" if on_gpu else "CPU",
            "vram_mib": peak_vram([trial])[1],
            "offloaded_mib": round(trial.estimate.offloaded) if trial.vram else None,
            "kv": "/".join(dict.fromkeys(map(str, cache_of(trial.params).values()))),
            "offload": " ".join(f"{name}={value}" for name, value in offload.items()) or None,
            "warm_ttft_s": round(fmean(turn.ttft_s for turn in warm), 4) if warm else None,
            "warm_tps": round(fmean(turn.decode_tps for turn in warm), 2) if warm else None,
            "warm_followups": len(warm),
            "cache_reused": all(turn.reused_cache for turn in warm) if warm else None,
            "params": trial.params,
            "trial": trial.id,
            "worker": trial.worker,
        }
    )


def failed_rung(job: Job, status: Status, cause: str | None) -> Rung:
    """With no figures."""
    model = job.rung_of or job.model
    return Rung(
        model=model, ctx=job.ctx, status=status, cause=cause, beyond_training=job.beyond_training
    )
