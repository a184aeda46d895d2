"""The text of a dry run."""

from collections.abc import Sequence
from textwrap import fill

from tuner.records import Job, Manifest, Preview
from tuner.report.phrases import job_line
from tuner.report.tables import predictions


def job_plan(
    manifest: Manifest, job: Job, description: str, previews: Sequence[Preview]
) -> list[str]:
    """Paragraphs: the model, the opening candidates, and those that are ruled out."""
    paragraphs = [f"{job_line(manifest, job)}\nModel: {description}"]
    numbers = [gpu.number for gpu in manifest.hardware.gpus]
    if candidates := [preview for preview in previews if not preview.reason]:
        table = predictions(candidates, numbers)
        paragraphs.append(f"Opening candidates, with predicted MiB:\n{table}")
    if ruled_out := [preview for preview in previews if preview.reason]:
        lines = [
            fill(f"{each.label} {each.reason}", 80, initial_indent="  ", subsequent_indent="    ")
            for each in ruled_out
        ]
        paragraphs.append("\n".join(["Ruled out:", *lines]))
    return paragraphs
