"""The values that pass between layers and are saved in a run folder."""

from enum import StrEnum
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 1

Value = bool | int | float | str
Params = dict[str, Value]
"""A configuration as intent. A knob that is absent is left to the build's default."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Status(StrEnum):
    OK = "ok"
    PRUNED = "pruned"
    OOM = "oom"
    OVER_LIMIT = "over_limit"
    UNSUPPORTED = "unsupported"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    BAD_OUTPUT = "bad_output"

    @property
    def lacked_memory(self) -> bool:
        return self in (Status.OOM, Status.OVER_LIMIT)

    @property
    def failed(self) -> bool:
        return self not in (Status.OK, Status.PRUNED)


class Phase(StrEnum):
    BASELINE = "baseline"
    SEARCH = "search"
    VALIDATE = "validate"
    CONFIRM = "confirm"


class Stage(StrEnum):
    LOAD = "load"
    WARM_UP = "warm-up"
    PREFILL = "prefill"
    DECODE = "decode"
    FILL = "context fill"


class Verdict(StrEnum):
    IMPROVED = "improved"
    NO_GAIN = "no_gain"
    BASELINE_FAILED = "baseline_failed"


class Progress(Record):
    """How far a running trial has come in one stage, by the wall clock.

    Prefill reports nothing until it ends, so there `tokens` is the whole prompt.
    """

    stage: Stage
    tokens: int = 0
    elapsed_s: float = 0


class Sample(Record):
    """One timed request: the server's own figures, and the wall clock beside them."""

    prompt_tokens: int
    prompt_ms: float
    generated_tokens: int
    generated_ms: float
    ttft_s: float
    wall_s: float

    @property
    def decode_tps(self) -> float:
        # The server's timer starts after the first token. Older builds count that token anyway,
        # so their own tokens-per-second figure cannot be compared with a newer build's.
        return 1000 * (self.generated_tokens - 1) / self.generated_ms

    @property
    def prefill_tps(self) -> float:
        return 1000 * self.prompt_tokens / self.prompt_ms


class VramPeak(Record):
    """One GPU at its fullest, in MiB."""

    gpu: int
    used: int | None
    """By all processes, where the driver says; otherwise by the server alone."""
    total: int | None
    free: int | None = None
    own: int | None = None
    """The server's part of `used`."""
    spilled: int | None = None
    """How much the system memory that the driver maps for this GPU has grown."""
    source: Literal["driver", "server log"] | None = None


class Shortage(Record):
    """Where memory ran out. Whatever the log does not say is None."""

    place: Literal["gpu", "host"]
    gpu: int | None = None
    buffer: str | None = None


class Failure(Record):
    status: Status
    cause: str
    shortage: Shortage | None = None
    refused: Params = {}
    """Knob values that the server would not accept together."""


class Estimate(Record):
    """The buffers that a configuration should need, in MiB, before any correction."""

    gpus: list[float]
    """For each GPU of the run."""
    host: float
    offloaded: float
    """The layers and experts that stay on the CPU."""


class Candidate(Record):
    params: Params
    choices: Params
    """The point of the search space that it came from, with `auto` still unsolved."""
    estimate: Estimate
    predicted_vram_mib: list[int]


class Boot(Candidate):
    """A trial that is about to run."""

    id: int
    model: str
    round: int = 1
    phase: Phase
    label: str
    build: str
    command: list[str]
    env: dict[str, str]


class Trial(Boot):
    """A finished boot: one line of trials.jsonl."""

    status: Status
    cause: str | None = None
    shortage: Shortage | None = None
    refused: Params = {}
    samples: list[Sample] = []
    full_context: Sample | None = None
    stopped_at: Progress | None = None
    boot_s: float | None = None
    duration_s: float = 0
    vram: list[VramPeak] = []
    buffers_mib: dict[str, float] = {}
    ram_mib: int | None = None
    gpu_only: bool | None = None

    @property
    def decode_speeds(self) -> list[float]:
        """Each sample's speed; or, if it was pruned before the first, its speed at that point."""
        if self.samples:
            return [sample.decode_tps for sample in self.samples]
        last = self.stopped_at
        if self.status is Status.PRUNED and last and last.tokens and last.stage != Stage.PREFILL:
            return [last.tokens / last.elapsed_s]
        return []

    @property
    def decode_tps(self) -> float:
        return fmean(self.decode_speeds)

    @property
    def prefill_tps(self) -> float:
        # Later samples reuse the first one's prompt from the cache.
        return self.samples[0].prefill_tps


class Result(Record):
    """One element of results.json. The keys up to `gpu_only` are the reference log's."""

    model: str
    label: str
    avg_tps: float
    best_tps: float
    boot: int | None
    vram_total: int | None
    vram: list[dict[str, int | None]]
    params: Params
    gpu_only: bool | None
    prefill_tps: float | None
    vram_source: str | None
    ram_mib: int | None
    status: Status
    trials: list[int]


class Gain(Record):
    """One speed as a multiple of another, with a 95% interval."""

    ratio: float
    low: float
    high: float
    pairs: int


class Final(Result):
    version: int = FORMAT_VERSION
    command: list[str]
    env: dict[str, str]
    validated_ctx: int | None
    full_context_tps: float | None
    verdict: Verdict
    baseline: Result | None
    decode_gain: Gain | None
    prefill_gain: Gain | None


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
    """Why it is ruled out, if it is."""


class Device(Record):
    """A row of llama-server's device list."""

    name: str
    description: str
    total_mib: int
    free_mib: int


class Gpu(Record):
    """A chosen GPU: the number that the user knows it by, and the server's device for it."""

    number: int
    device: Device
    card: str | None = None
    """What its driver knows it by: a UUID, or else a PCI address."""
    unified: bool = False
    """Whether its memory is the host's."""


class Hardware(Record):
    cpu: str
    cores: int
    threads: int
    ram_mib: int
    driver: str | None
    gpus: list[Gpu]
    fingerprint: str


class Server(Record):
    command: list[str]
    version: str
    fingerprint: str


class Job(Record):
    """One model, and the work that is timed on it."""

    model: str
    path: str
    fingerprint: str
    ctx: int
    prompt_tokens: int
    gen_tokens: int


class Settings(Record):
    """The options that hold for every model of a run."""

    parallel: int
    shared_ctx: bool
    trials: int
    time_s: float | None
    seed: int
    headroom_mib: int
    vram_limit_mib: list[int] | None
    """For each GPU of the run."""
    validate_ctx: bool
    allow_slow_prefill: bool

    def total_ctx(self, ctx: int) -> int:
        """The context that the server must hold for each request to have `ctx`."""
        return ctx if self.shared_ctx else ctx * self.parallel


class Launch(Record):
    """What every server of a run is started with, apart from the knobs."""

    flags: list[str]
    serving_flags: list[str]
    """Address, key-file and logging flags: in the printed command, never in a trial."""
    env: dict[str, str]
    unset_env: list[str]


class Manifest(Record):
    """run.json."""

    version: int = FORMAT_VERSION
    created: str
    request: Settings
    jobs: list[Job]
    launch: Launch
    server: Server
    hardware: Hardware
