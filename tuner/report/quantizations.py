"""Several files of one model side by side, and the one to recommend."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.records import Final, JobSpec, Yardstick
from tuner.report.phrases import figure, speed_of
from tuner.store.stored import StoredRun

_MOST_KL = 0.05
"""In llama.cpp's own table for Llama 3 8B, this parts Q4_K_S (0.043) from Q4_0 (0.072)."""
_TIE = 0.97
"""FINALs of different files are not timed in pairs, so a smaller lead is not believed."""


@dataclass(frozen=True)
class Quantization:
    """One file's divergence from its yardstick, and its FINAL."""

    job: JobSpec
    kl: float | None
    same_top: float | None
    final: Final | None
    fault: str | None
    """Why the divergence is unknown."""

    @property
    def score(self) -> float:
        return self.final.score(self.final.objective) if self.final else 0

    def fields(self) -> dict[str, object]:
        own = {"model": self.job.name, "size_mib": self.job.size_mib}
        return own | {"kl": self.kl, "same_top": self.same_top}

    def cells(self) -> dict[str, str]:
        final = self.final
        fit = "no FINAL" if not final else "GPU" if final.gpu_only else "GPU + RAM"
        return {
            "MiB": figure(self.job.size_mib, 0),
            "KL": figure(self.kl, 4),
            "same top": "-" if self.same_top is None else f"{self.same_top:.0%}",
            "speed": speed_of(final) if final else "-",
            "fit": "CPU" if final and not final.vram else fit,
            "model": self.job.name,
        }


@dataclass(frozen=True)
class Quantizations:
    """The files that share a yardstick, largest first."""

    yardstick: Yardstick
    files: Sequence[Quantization]

    @property
    def recommended(self) -> Quantization | None:
        """The fastest that is close to the yardstick, or the closest. A tie goes to the closer."""
        known = [file for file in self.files if file.score and file.kl is not None]
        fastest = max((file.score for file in known if (file.kl or 0) <= _MOST_KL), default=0)
        fast = (file for file in known if file.score >= _TIE * fastest)
        return min(fast, key=lambda file: file.kl or 0, default=None)

    @property
    def title(self) -> str:
        return f"Divergence from {self.yardstick.name}"

    def notes(self) -> list[str]:
        """Return the recommendation, and why any divergence is unknown."""
        faults = dict.fromkeys(file.fault for file in self.files if file.fault)
        if not (best := self.recommended) or best.kl is None:
            return list(faults)
        if best.kl > _MOST_KL:
            why = f"None is within a KL divergence of {_MOST_KL}, and it is the closest."
        elif len(self.files) == 1:
            why = f"It is within a KL divergence of {_MOST_KL}."
        else:
            why = f"Within a KL divergence of {_MOST_KL}, no other is clearly faster."
        return [f"Recommended: {best.job.name}. {why}", *faults]

    def fields(self) -> dict[str, object]:
        return {
            "reference": self.yardstick.path,
            "recommended": self.recommended and self.recommended.job.name,
            "files": [file.fields() for file in self.files],
        }


def quantizations_of(run: StoredRun) -> list[Quantizations]:
    jobs = sorted(run.manifest.jobs, key=lambda job: -(job.size_mib or 0))
    return [
        Quantizations(each, [_file(run, job, each) for job in jobs if job.yardstick == each])
        for each in dict.fromkeys(job.yardstick for job in jobs if job.yardstick)
    ]


def speed_alone_note(jobs: Sequence[JobSpec]) -> str | None:
    """Return why the jobs are not all compared by their output, if they are not."""
    if len(jobs) < 2 or not jobs[0].vocabulary or not jobs[0].gen_tokens:
        return None
    if len({job.vocabulary for job in jobs}) > 1:
        return "Models that do not share a vocabulary are compared on speed alone."
    if all(job.yardstick and job.yardstick == jobs[0].yardstick for job in jobs):
        return None
    return (
        "Models that differ in shape are compared on speed alone. They share a vocabulary, so "
        "--reference can measure each one's divergence from one file."
    )


def _file(run: StoredRun, job: JobSpec, yardstick: Yardstick) -> Quantization:
    if job.fingerprint == yardstick.fingerprint:
        return Quantization(job, 0, 1, run.final(job), None)
    for file in (yardstick, job):
        if (trial := run.predictions_of(file)) and trial.status.failed:
            fault = f"{file.name} gave no predictions: {str(trial.cause).rstrip('.')}."
            return Quantization(job, None, None, run.final(job), fault)
    kl, same_top = (trial.kl, trial.same_top) if trial else (None, None)
    return Quantization(job, kl, same_top, run.final(job), None)
