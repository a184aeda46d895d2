"""The results of each command: FINAL, a dry run, a ladder, a benchmark, a retune and a deploy."""

import math
from collections.abc import Sequence
from enum import StrEnum
from statistics import median
from typing import Self

from pydantic import Field

from tuner.records.base import FORMAT_VERSION, Objective, Params, Record, Serves
from tuner.records.run import DEFAULT_ENGINE
from tuner.records.trials import Status


class Verdict(StrEnum):
    """The outcome of comparing FINAL with the baseline."""

    IMPROVED = "improved"
    NO_GAIN = "no_gain"
    BASELINE_FAILED = "baseline_failed"
    PLACED = "placed"
    """A ladder's rung that was not tuned, or an exported trial: it was compared with nothing."""


class TurnTimes(Record):
    """The median and the 95th percentile of some requests' times, by the wall clock."""

    count: int
    ttft_median_s: float
    ttft_p95_s: float
    turn_median_s: float
    turn_p95_s: float

    @classmethod
    def of(cls, times_s: Sequence[tuple[float, float]]) -> Self | None:
        """Summarise each request's time to its first token and to its last."""
        if not times_s:
            return None
        (ttft, ttft_p95), (turn, turn_p95) = map(_median_and_p95, zip(*times_s, strict=True))
        return cls(
            count=len(times_s),
            ttft_median_s=ttft,
            ttft_p95_s=ttft_p95,
            turn_median_s=turn,
            turn_p95_s=turn_p95,
        )


def _median_and_p95(values: Sequence[float]) -> tuple[float, float]:
    """The percentile is by nearest rank, so of fewer than 20 values it is the largest."""
    return round(median(values), 4), round(sorted(values)[math.ceil(0.95 * len(values)) - 1], 4)


class Result(Record):
    """One element of results.json. The keys up to `gpu_only` are the reference log's."""

    model: str
    label: str
    avg_tps: float
    best_tps: float
    boot: int | None
    vram_total: int | None
    vram: list[dict[str, int | str | None]]
    params: Params
    gpu_only: bool | None
    prefill_tps: float | None
    ttft_s: float | None
    turn_s: float | None
    throughput_tps: float | None
    tps_by_kind: dict[str, float]
    vram_source: str | None
    ram_mib: int | None
    status: Status
    trials: list[int]
    workers: list[str] = []
    warm_turns: TurnTimes | None = None

    def score(self, objective: Objective) -> float:
        """Return the speed by the objective, as `Trial.score` does."""
        speeds = {
            Objective.PREFILL: self.prefill_tps,
            Objective.TURN: self.turn_s and 1 / self.turn_s,
            Objective.THROUGHPUT: self.throughput_tps,
        }
        return speeds.get(objective) or self.avg_tps


class Gain(Record):
    """One speed as a multiple of another, with a 95% interval."""

    ratio: float
    low: float
    high: float
    pairs: int


class Change(Record):
    """A flag or variable that differs between two commands. None means that it is not given."""

    flag: str
    before: str | None
    after: str | None
    share: float | None = None
    """Its estimated part of the gain, from 0 to 1."""


class Explanation(Record):
    """Why FINAL is faster than the baseline, and why it is no faster."""

    changes: list[Change] = []
    causes: list[str] = []
    limit: str


class _Validation(Record):
    """What FINAL's validation showed."""

    validated_ctx: int | None
    full_context_tps: float | None
    kl: float | None
    kl_floor: float | None = None
    """The noise floor: the KL divergence that harmless changes cause, for this model and host."""
    kl_limit: float | None = None
    reference_trial: int | None = None
    """The f16 reference that the next build's output will be compared with."""
    similarity: float | None = None
    """How alike FINAL's vectors, or the order of its scores, are to the reference's. At most 1."""


class _Comparison(Record):
    """How FINAL compares with the baseline."""

    objective: Objective
    verdict: Verdict
    baseline: Result | None
    gain: Gain | None
    decode_gain: Gain | None
    prefill_gain: Gain | None
    could_have_missed: float | None
    """With no gain found, the largest gain that noise could have hidden, as a fraction."""
    held_back: Result | None
    """A faster configuration that the prefill guard kept from winning."""


class Final(_Comparison, _Validation, Result):
    """final.json: the winning configuration, its command, and the evidence for it."""

    version: int = FORMAT_VERSION
    command: list[str]
    env: dict[str, str]
    round: int = 1
    created: str | None = None
    server_version: str | None = None
    serves: Serves = Serves.COMPLETIONS
    explanation: Explanation | None = None

    @property
    def confirmed_gain(self) -> Gain | None:
        """FINAL's own gain. Where the baseline was kept, `gain` is that of its best rival."""
        return self.gain if self.verdict is Verdict.IMPROVED else None


class ComparedBuild(Record):
    """One build's FINAL in trials that alternated with the other builds'."""

    folder: str
    server: str
    server_version: str
    result: Result
    gain: Gain | None = None
    """With the next three, how it compares with the first build. That one has none."""
    decode_gain: Gain | None = None
    prefill_gain: Gain | None = None
    changes: list[Change] = []


class Builds(Record):
    """builds.json: a run of one job on several builds, each of which has a run folder inside it."""

    version: int = FORMAT_VERSION
    folders: list[str]
    compared: list[ComparedBuild] = []
    """Empty until the comparison has ended."""


class Warnings(Record):
    """warnings.json: what tune warned of while it worked on the latest round."""

    lines: list[str] = []


class Preview(Record):
    """A candidate of a dry run."""

    model: str
    label: str
    params: Params
    command: list[str]
    env: dict[str, str]
    predicted_vram_mib: list[int]
    predicted_ram_mib: int
    reason: str | None
    """Why the candidate is ruled out. None if it is not."""


class Rung(Record):
    """One model at one context. A figure that its trial did not reach is None."""

    model: str
    ctx: int
    status: Status
    cause: str | None = None
    beyond_training: bool = False
    ttft_s: float | None = None
    duration_s: float | None = None
    decode_tps: float | None = None
    prefill_tps: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    placement: str | None = None
    vram_mib: int | None = None
    offloaded_mib: int | None = None
    kv: str | None = None
    offload: str | None = None
    warm_ttft_s: float | None = None
    warm_tps: float | None = None
    warm_followups: int = 0
    cache_reused: bool | None = None
    warm_turns: TurnTimes | None = None
    params: Params = {}
    trial: int | None = None
    worker: str | None = None

    @property
    def has_unforeseen_failure(self) -> bool:
        """Whether it failed in a way that neither memory nor a limit explains."""
        return self.status not in (Status.OK, Status.OOM, Status.OVER_LIMIT)

    def meets(self, min_tps: float | None) -> bool:
        """Return True if it worked, and kept `min_tps` or without that, stayed on the GPUs."""
        is_enough = (self.decode_tps or 0) >= min_tps if min_tps else self.placement == "GPU"
        return self.status is Status.OK and is_enough


class Ladder(Record):
    """ladder.json: the finished rungs of a context ladder."""

    version: int = FORMAT_VERSION
    min_tps: float | None
    rows: list[Rung] = []
    settled: list[str] = []
    """For --ctx max, the models whose search has ended."""

    def largest(self, model: str) -> tuple[Rung | None, Rung | None]:
        """Return the model's largest rung that meets the goal, and the next one up."""
        rows = sorted((row for row in self.rows if row.model == model), key=lambda row: row.ctx)
        best = next((row for row in reversed(rows) if row.meets(self.min_tps)), None)
        return best, next((row for row in rows if not best or row.ctx > best.ctx), None)


class Spread(Record):
    """A figure's mean and standard deviation. A single observation has no deviation."""

    mean: float
    deviation: float | None


class BenchRow(Record):
    """One test of a benchmark: the sizes that were asked for, and what was measured."""

    prompt_tokens: int
    gen_tokens: int
    parallel: int
    runs: int
    input_tokens: float
    output_tokens: float
    cached_tokens: float
    early_stops: int
    prefill_tps: Spread | None
    prefill_total_tps: Spread | None
    decode_tps: Spread | None
    decode_total_tps: Spread | None
    peak_tps: Spread | None
    ttfr_s: Spread | None
    est_prompt_s: Spread | None
    ttft_s: Spread | None
    buffered: int = 0
    """How many answers began with many tokens at once, as they do behind a proxy that buffers."""
    prefix_tokens: int = 0
    """The length of the prefix that the server was to hold already."""
    warm_turns: TurnTimes | None = None


class BenchFailure(Record):
    """A test of a benchmark that failed."""

    test: str
    cause: str
    remedy: str


class Bench(Record):
    """bench.json: the benchmark of a running server."""

    version: int = FORMAT_VERSION
    created: str
    url: str
    model: str
    latency_s: float
    rows: list[BenchRow] = []
    failures: list[BenchFailure] = []


class RetuneVerdict(StrEnum):
    """The outcome of a retune, in order from the least in need of attention to the most."""

    UNCHANGED = "unchanged"
    KEPT = "kept"
    IMPROVED = "improved"
    REPAIRED = "repaired"
    REGRESSED = "regressed"
    FAILED = "failed"


class Decline(Record):
    """The evidence for a regression."""

    faster: Final
    """An earlier round's FINAL, which the latest is clearly slower than."""
    first_slower: Final
    """The FINAL of the round in which the speed began to fall."""
    engine: str = Field(default=DEFAULT_ENGINE, exclude=True)


class RetuneResult(Record):
    """What a retune found to have changed, and each model's FINAL before and after."""

    changes: list[str]
    verdicts: dict[str, RetuneVerdict]
    """The verdict on each model, by name."""
    previous: list[Final]
    finals: list[Final]
    failures: dict[str, tuple[str, str]] = {}
    """The cause and the remedy for each model that failed, by name."""
    declines: dict[str, Decline] = {}
    """The evidence for each model that regressed, by name."""

    @property
    def verdict(self) -> RetuneVerdict:
        """The verdict that most needs attention."""
        return max(self.verdicts.values(), key=list(RetuneVerdict).index)


class Deployment(Record):
    """deployed.json: where a run's FINAL was last installed."""

    version: int = FORMAT_VERSION
    unit: str
    user: bool
    unit_dir: str
    model: str
    round: int
    replaces: str | None = None
    """A hash of the unit's own server, model, flags and variables, to notice an edit of them."""


class NightlyResult(Record):
    """night.json: what the unprivileged step of the nightly job tells the step after it."""

    version: int = FORMAT_VERSION
    token: str
    verdict: RetuneVerdict
    summary: str
