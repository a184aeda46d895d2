"""What retuning and deploying come to."""

from enum import StrEnum

from tuner.records.base import FORMAT_VERSION, Record
from tuner.records.results import Final


class RetuneVerdict(StrEnum):
    """From the least in need of attention to the most."""

    UNCHANGED = "unchanged"
    KEPT = "kept"
    IMPROVED = "improved"
    REPAIRED = "repaired"
    REGRESSED = "regressed"
    FAILED = "failed"


class Retuned(Record):
    changes: list[str]
    verdicts: dict[str, RetuneVerdict]
    """By model."""
    previous: list[Final]
    finals: list[Final]
    failures: dict[str, tuple[str, str]] = {}
    """By model: the cause and the remedy."""

    @property
    def verdict(self) -> RetuneVerdict:
        return max(self.verdicts.values(), key=list(RetuneVerdict).index)


class Deployment(Record):
    """deployed.json: where a run's FINAL was last installed."""

    version: int = FORMAT_VERSION
    unit: str
    user: bool
    unit_dir: str
    model: str
    round: int


class Night(Record):
    """night.json: what the unprivileged step of the nightly job tells the step after it."""

    version: int = FORMAT_VERSION
    token: str
    verdict: RetuneVerdict
    summary: str
