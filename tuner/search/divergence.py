"""Taking a model file's predictions on plain settings, to compare quantizations by."""

from dataclasses import replace
from pathlib import Path

from tuner.engines import engine_of
from tuner.progress import Listener
from tuner.records import JobSpec, Label, Phase, Probe, Yardstick
from tuner.search.candidates import skip_reason
from tuner.search.executor import Executor, TrialRequest
from tuner.search.job import TuningJob
from tuner.store.stored import predictions_job
from tuner.workloads.tasks import Predictions

_CHUNK_TOKENS = 512
"""llama-perplexity's default, so that its figures can be set beside tune's."""
_MOST_PLACEMENTS = 3


def job_of_file(like: TuningJob, file: JobSpec | Yardstick) -> TuningJob:
    """Return a job that runs this file as `like` runs its own, with trials of its own."""
    engine, manifest = like.engine, like.engine.manifest
    changed = {"name": predictions_job(file), "path": file.path, "fingerprint": file.fingerprint}
    # Another file need not serve under the baseline's name, nor with its template.
    launch = manifest.launch.model_copy(update={"identity": None})
    return TuningJob(
        replace(
            engine,
            manifest=manifest.model_copy(update={"launch": launch}),
            spec=like.spec.model_copy(update=changed | {"cached_tokens": 0}),
            model=engine_of(manifest).read_model(Path(file.path)),
            listener=Listener(),
        )
    )


def take_predictions(executor: Executor, yardstick: Probe | None) -> None:
    """Record the predictions of the executor's file, or their divergence from a yardstick's.

    The context is small, and what the GPUs cannot hold stays on the CPU. A file that RAM cannot
    hold either is still tried, since the server reads it from the disk as it needs it.
    """
    job, label = executor.job, Label.DIVERGENCE if yardstick else Label.YARDSTICK
    tokens = min(_CHUNK_TOKENS, job.engine.model.context_length - 1)
    for _ in range(_MOST_PLACEMENTS):
        planner = job.engine.planner(executor.trials)
        like = planner.place(job.space.defaults, roughly=True)
        plan = planner.place(job.engine.priors.reference_choices(like, tokens + 1))
        if executor.trials and skip_reason(job, plan, executor.trials):
            return
        request = TrialRequest(plan, Phase.REFERENCE, label, Predictions(tokens, yardstick))
        if not executor.run(request).lacked_memory:
            return
