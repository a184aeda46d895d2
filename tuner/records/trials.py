"""One trial: what was planned, what was measured, and how the trial ended."""

from collections.abc import Iterable
from enum import StrEnum
from statistics import fmean
from typing import Literal

from pydantic import Field

from tuner.records.base import Distribution, Objective, Params, Record


class Status(StrEnum):
    """How a trial ended."""

    OK = "ok"
    PRUNED = "pruned"
    OOM = "oom"
    OVER_LIMIT = "over_limit"
    UNSUPPORTED = "unsupported"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    BAD_OUTPUT = "bad_output"

    @property
    def failed(self) -> bool:
        return self not in (Status.OK, Status.PRUNED)


class Phase(StrEnum):
    """The part of a run that a trial belongs to."""

    BASELINE = "baseline"
    SEARCH = "search"
    RECHECK = "recheck"
    REFERENCE = "reference"
    VALIDATE = "validate"
    CONFIRM = "confirm"
    RUNG = "rung"
    COMPARE = "compare"


class Label:
    """The labels of the trials that are not named for their knobs."""

    BASELINE = "baseline"
    CURRENT = "current"
    DEFAULTS = "defaults"
    REFERENCE = "f16 reference"
    NOISE_FLOOR = "noise floor"
    YARDSTICK = "yardstick"
    DIVERGENCE = "divergence"
    FINAL = "FINAL"


class Stage(StrEnum):
    """The step that a running trial is at."""

    LOAD = "load"
    WARM_UP = "warm-up"
    PREFIX = "prefix fill"
    PREFILL = "prefill"
    DECODE = "decode"
    EMBEDDING = "embedding"
    RERANKING = "reranking"
    TOGETHER = "all streams"
    CHECK = "output check"
    FILL = "context fill"

    @property
    def times_reading(self) -> bool:
        """Whether the stage is a timed request's prefill, or a request that is nothing else."""
        return self in (Stage.PREFILL, Stage.EMBEDDING, Stage.RERANKING)


class Progress(Record):
    """How far a running trial has come in one stage, by the wall clock.

    Prefill reports nothing until it ends, so there `tokens` is the whole prompt.
    """

    stage: Stage
    tokens: int = 0
    elapsed_s: float = 0


class Sample(Record):
    """One timed request: the server's own figures, and the wall clock beside them.

    Embedding and reranking generate no tokens, and are timed by the wall clock alone.
    """

    prompt_tokens: int
    prompt_ms: float
    generated_tokens: int
    generated_ms: float
    ttft_s: float
    wall_s: float
    kind: str | None = None
    """The kind of prompt, where speed depends on it."""
    drafted: int = 0
    accepted: int = 0
    looped: bool = False
    cached_tokens: int | None = None
    """For a warm turn, what the server took from its cache. Both timers are then the clock's."""

    @property
    def decode_tps(self) -> float:
        """The decode speed. Where nothing is generated, the one speed that there is."""
        if not self.generated_tokens:
            return self.prefill_tps
        # The server's timer starts after the first token. Older builds count that token anyway,
        # so their own tokens-per-second figure cannot be compared with a newer build's.
        return 1000 * (self.generated_tokens - 1) / self.generated_ms

    @property
    def prefill_tps(self) -> float:
        return 1000 * self.prompt_tokens / self.prompt_ms


class Turn(Sample):
    """A follow-up in a conversation. `prompt_tokens` counts the tokens that were not cached."""

    context_tokens: int

    @property
    def reused_cache(self) -> bool:
        # A recurrent model goes back to a checkpoint, so it reads more than what is new.
        return self.prompt_tokens < self.context_tokens / 2


class Fluency(Record):
    """The two measures that tell an answer from garbage, each at the answer's worst stretch."""

    distinct_tokens: int
    familiar_share: float
    """The share of the stretch's tokens that also occur in the prompt."""


class Pooled(Record):
    """The vectors that a server gives some texts, or with a query, one score for each."""

    texts: list[str]
    query: str | None
    outputs: list[list[float]]


class Probe(Record):
    """What a server predicts at the last positions of a fixed text of `tokens` tokens."""

    tokens: int
    distributions: list[Distribution]
    text: list[int] = []
    """The tokens of a prompt and the start of the reference's answer. Empty for the check text."""
    fluency: Fluency | None = None
    """The fluency of the reference's whole answer. None if the server gave no token ids."""
    pooled: Pooled | None = None
    """What an embedding or reranking server gives in place of predictions."""


class VramPeak(Record):
    """One GPU at its fullest, in MiB."""

    gpu: int
    used: int | None
    """The memory used by all processes, or by the server alone if the driver does not say."""
    total: int | None
    free: int | None = None
    own: int | None = None
    """The server's part of `used`."""
    spilled: int | None = None
    """How much the system memory that the driver maps for this GPU has grown."""
    source: Literal["driver", "server log"] | None = None
    rpc: str | None = None
    """The RPC server that the GPU is on."""


class Shortage(Record):
    """Where memory ran out. Whatever the log does not say is None."""

    place: Literal["gpu", "host"]
    gpu: int | None = None
    buffer: str | None = None


class Drift(StrEnum):
    """The reference that a trial's output was too far from."""

    REFERENCE = "an f16 KV cache"
    LAST_BUILD = "the last good build"


class Blame(StrEnum):
    """Whose fault a failure is, which decides whether the trial gets another attempt."""

    CONFIGURATION = "configuration"
    UNKNOWN = "unknown"
    """The failure counts against the configuration only if it repeats."""
    OUTSIDE = "outside"
    """The failure says nothing about the configuration, as with a pause or a port in use."""


class _Outcome(Record):
    """How a trial ended. If `blame` is None, `status` and `refused` imply whose fault it is."""

    status: Status
    cause: str | None = None
    shortage: Shortage | None = None
    refused: Params = {}
    """Knob values that the server would not accept together."""
    remedy: str | None = None
    """What the user must do, where no other configuration can be expected to fare better."""
    blame: Blame | None = Field(default=None, exclude=True)
    drifted_from: Drift | None = None


class Failure(_Outcome):
    """Why a trial ended early."""

    cause: str


class Estimate(Record):
    """The buffers that a configuration should need, in MiB, before any correction."""

    gpus: list[float]
    """The buffers on each GPU of the run."""
    host: float
    offloaded: float
    """The layers and experts that stay on the CPU."""


class Worker(Record):
    """A place that runs one trial at a time. The workers of one host share its CPU."""

    name: str | None = None
    host: str | None = None


class Candidate(Record):
    """A configuration that could be tried, with the memory that it should need."""

    params: Params
    choices: Params
    """The point of the search space that `params` came from, with `auto` still unsolved."""
    estimate: Estimate
    predicted_vram_mib: list[int]

    @property
    def uses_cpu(self) -> bool:
        """Whether some or all of the model runs on the CPU."""
        return not self.estimate.gpus or bool(self.estimate.offloaded)


class TrialSpec(Candidate):
    """A trial that is about to run."""

    id: int
    job: str = Field(validation_alias="model", serialization_alias="model")
    round: int = 1
    phase: Phase
    label: str
    build: str
    command: list[str]
    env: dict[str, str]
    worker: str | None = None
    """The name of the Ray worker. None for a trial that tune ran by itself."""
    built_on: int | None = None
    """The id of the leader when this trial was chosen, if others could overtake it meanwhile."""


class Measurements(Record):
    """What a trial's task measured."""

    samples: list[Sample] = []
    throughput_tps: float | None = None
    full_context: Sample | None = None
    follow_ups: list[Turn] = []
    probe: Probe | None = None
    """The server's predictions for the output check. Kept only for a reference trial."""
    kl: float | None = None
    """The KL divergence from the reference. For vectors or scores, 1 less their similarity."""
    kl_from_last_build: float | None = None
    same_top: float | None = None
    """The share of positions at which a quantization's likeliest token is its yardstick's."""
    checked_tokens: int | None = None
    """How many generated tokens were looked at for garbage, or else the longest input's."""
    image_checked: bool = False


class _Usage(Record):
    """The time and memory that a trial took."""

    other_cpu_cores: float | None = None
    """How many CPU cores other programs kept busy during the trial."""
    stopped_at: Progress | None = None
    boot_s: float | None = None
    """How long the server took to become ready. None if it never did."""
    duration_s: float = 0
    vram: list[VramPeak] = []
    buffers_mib: dict[str, float] = {}
    ram_mib: int | None = None
    gpu_only: bool | None = None


class _Attempts(Record):
    """The earlier attempts at a trial, which do not count."""

    voided: list[str] = []
    """The cause of each earlier attempt's failure."""
    had_second_chance: bool = False
    """Whether an earlier attempt's failure may have been the configuration's own fault."""


class Trial(_Usage, Measurements, _Attempts, _Outcome, TrialSpec):
    """One start of the server, finished: a line of trials.jsonl."""

    @property
    def decode_speeds(self) -> list[float]:
        """The decode speed of each sample, leaving out those that looped unless all did.

        A trial that was pruned before its first sample gives its speed at that point, if it has
        one.
        """
        if self.samples:
            fair = [sample for sample in self.samples if not sample.looped] or self.samples
            return [sample.decode_tps for sample in fair]
        last = self.stopped_at
        if self.status is not Status.PRUNED or not last or not last.tokens:
            return []
        is_decoding = last.stage in (Stage.WARM_UP, Stage.DECODE)
        return [last.tokens / last.elapsed_s] if is_decoding else []

    @property
    def decode_tps(self) -> float:
        """The harmonic mean of `decode_speeds`."""
        speeds = self.decode_speeds
        return len(speeds) / sum(1 / speed for speed in speeds)

    @property
    def prefill_tps(self) -> float:
        if not self.generated:
            return self.decode_tps
        return 1 / fmean(1 / sample.prefill_tps for sample in self._prefills)

    @property
    def ttft_s(self) -> float:
        return fmean(sample.ttft_s for sample in self._prefills)

    @property
    def warm_turns(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.cached_tokens is not None]

    @property
    def _prefills(self) -> list[Sample]:
        """The samples that read a new prompt. Any others reuse the first one's."""
        return self.warm_turns or self.samples[:1]

    @property
    def generated(self) -> bool:
        """Whether the timed requests generated text, as embedding and reranking do not."""
        return any(sample.generated_tokens for sample in self.samples)

    @property
    def turn_s(self) -> float:
        """The time to read the prompt and generate the answer."""
        first = self.samples[0]
        return (
            first.prompt_tokens / self.prefill_tps + (first.generated_tokens - 1) / self.decode_tps
        )

    @property
    def lacked_memory(self) -> bool:
        return self.shortage is not None

    @property
    def gained_from_drafting(self) -> bool:
        """Whether any drafted token was accepted, in an answer that did not loop."""
        return any(sample.accepted for sample in self.samples if not sample.looped)

    @property
    def fault(self) -> Blame | None:
        """Whose fault it is that the trial failed. None if it did not."""
        if self.blame or not self.status.failed:
            return self.blame
        unexplained = self.status in (Status.CRASHED, Status.TIMEOUT, Status.BAD_OUTPUT)
        return Blame.UNKNOWN if unexplained and not self.refused else Blame.CONFIGURATION

    def score(self, objective: Objective) -> float:
        """Return the trial's speed by the objective. Higher is better."""
        if objective is Objective.PREFILL:
            return self.prefill_tps
        if objective is Objective.TURN:
            return 1 / self.turn_s
        if objective is Objective.THROUGHPUT and self.throughput_tps:
            return self.throughput_tps
        return self.decode_tps


def first_tune_s(trials: Iterable[Trial]) -> float:
    """Return the total time of the first round's trials, as if all had run on one machine."""
    return sum(trial.duration_s for trial in trials if trial.round == 1)
