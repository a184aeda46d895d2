"""How a baseline was read, for a dry run to show."""

from tuner import system
from tuner.launchers.run_line import words_of
from tuner.preparation.options import BaselineReading
from tuner.records import JobSpec, Manifest
from tuner.report.phrases import in_flags, wrap


def reading_fields(reading: BaselineReading, manifest: Manifest, job: JobSpec) -> dict[str, object]:
    """Return one job's entry under `baselines` in a dry run's JSON."""
    launch, settings, container = manifest.launch, manifest.request, manifest.server.container
    return {
        "origin": reading.origin,
        "model": job.path,
        "draft": job.draft_path,
        "ctx": job.ctx,
        "ctx_source": reading.ctx_source,
        "parallel": settings.parallel,
        "shared_ctx": settings.shared_ctx,
        "serves": settings.serves,
        "params": settings.baseline or {},
        "flags": [*launch.flags, *job.flags],
        "serving_flags": launch.serving_flags,
        "prefix": launch.prefix,
        "container": container and container.model_dump(mode="json"),
        "ram_limit_mib": launch.ram_limit_mib,
        "env": launch.env,
        "withheld_env": launch.withheld_env,
        "dropped": reading.dropped,
        "unknown": reading.unknown,
    }


def reading_text(reading: BaselineReading, manifest: Manifest, job: JobSpec) -> str:
    """Return a paragraph with a line for each thing that the baseline supplied or lost."""
    launch, settings, container = manifest.launch, manifest.request, manifest.server.container
    slots = (
        f"{settings.parallel}, sharing the context" if settings.shared_ctx else settings.parallel
    )
    variables = [f"{name}={value}" for name, value in launch.env.items()]
    unknown = ", ".join(reading.unknown)
    knobs = " ".join(f"{name}={value}" for name, value in (settings.baseline or {}).items())
    rows = [
        ("model", job.path),
        ("draft", ", ".join(job.draft_paths)),
        ("context", f"{job.ctx}, {reading.ctx_source}"),
        ("slots", slots),
        ("knobs", in_flags(knobs, manifest.server.engine)),
        ("kept", system.shell_line([*launch.flags, *job.flags]) if launch.flags else None),
        ("serving", launch.serving_flags and system.shell_line(launch.serving_flags)),
        ("through", launch.prefix and system.shell_line(launch.prefix)),
        ("in", container and system.shell_line([container.title, *words_of(container.options)])),
        ("RAM", launch.ram_limit_mib and f"at most {launch.ram_limit_mib} MiB"),
        ("env", " ".join(variables)),
        (
            "withheld",
            launch.withheld_env and f"{' '.join(launch.withheld_env)}: set, but not saved",
        ),
        *(("dropped", f"{flag}: {reason}") for flag, reason in reading.dropped.items()),
        ("unknown", unknown and f"{unknown}: not in this build, so the baseline cannot start"),
    ]
    lines = (wrap(str(text), f"  {label:9}", " " * 11) for label, text in rows if text)
    return "\n".join([f"Baseline, from {reading.origin}:", *lines])
