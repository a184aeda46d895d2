"""What a run was asked to do, and the hardware and server that it ran on."""

from enum import StrEnum
from typing import Any

from pydantic import Field, JsonValue, model_validator

from tuner.records.base import FORMAT_VERSION, ConfigFormat, Objective, Params, Record, Serves
from tuner.records.containers import Container
from tuner.records.secrets import is_recordable, without_variables

DEFAULT_ENGINE = "llama.cpp"


class Device(Record):
    """A row of llama-server's device list."""

    name: str
    description: str
    total_mib: int
    free_mib: int
    buffer: str | None = None
    """The name that the server gives the device's buffers, if that is not `name`."""

    @property
    def backend(self) -> str:
        return self.name.rstrip("0123456789")

    @property
    def logged_as(self) -> str:
        """The name of the device's buffers in the server's log."""
        return self.buffer or self.name

    @property
    def rpc(self) -> str | None:
        """The address of the device's RPC server. None for a local device."""
        return self.description if self.backend == "RPC" else None


class Gpu(Record):
    """A chosen GPU: the number that the user knows it by, and the server's device for it."""

    number: int
    device: Device
    card: str | None = None
    """The driver's identifier for the GPU: a UUID, or else a PCI address."""
    unified: bool = False
    """Whether the GPU shares the host's memory."""
    carve_out_mib: int = 0
    """The part of unified memory that the firmware sets aside, and so is not in the host's RAM."""


class Hardware(Record):
    """The CPU, RAM and chosen GPUs of a run."""

    cpu: str
    cores: int
    """The machine's physical cores."""
    threads: int
    """The logical CPUs that tune may use."""
    usable_cores: int | None = None
    """The physical cores within the affinity mask, if known. The next three are within it too."""
    performance_cores: int | None = None
    """The fast cores of a hybrid processor. None if all the cores are alike."""
    sockets: int = 1
    numa_nodes: int = 1
    cpu_quota: int | None = None
    """How many CPUs the cgroups' quotas can keep busy, if there is a quota."""
    ram_mib: int
    driver: str | None
    gpus: list[Gpu]
    fingerprint: str


class Server(Record):
    """The server build that a run measures."""

    command: list[str]
    version: str
    fingerprint: str
    stamp: str | None = None
    """A digest of the files' sizes and change times. While it holds, `fingerprint` is reused."""
    engine: str = DEFAULT_ENGINE
    container: Container | None = None
    """The container that the server runs in. `command` is then a path inside it."""

    @property
    def title(self) -> str:
        """The program, or its image, as --server would name it."""
        return self.container.title if self.container else self.command[0]


class Prompt(Record):
    """Plain text, or a conversation for the model's own chat template."""

    kind: str
    text: str = ""
    messages: list[dict[str, JsonValue]] = []
    tools: list[JsonValue] = []
    """The tools that the conversation may call, in the form of OpenAI's API."""


class Texts(Record):
    """The texts of a run: the prompts that are timed, and the text that the output check reads."""

    prompts: list[Prompt]
    check: str


class Yardstick(Record):
    """The model file that a job's quantization is compared with."""

    name: str
    path: str
    fingerprint: str


class JobSpec(Record):
    """What one job is to measure: a model, at one context, with a prompt of one length.

    A tuning run has a job for each model. A ladder has one for each model and context.
    """

    name: str = Field(validation_alias="model", serialization_alias="model")
    """The name that the job's files, trials and FINAL go by. It is unique in the run."""
    path: str
    fingerprint: str
    ctx: int
    prompt_tokens: int
    gen_tokens: int
    draft_path: str | None = None
    other_draft_paths: list[str] = []
    """The draft files that were given before that one."""
    rung_of: str | None = None
    """In a ladder, the name of the model."""
    flags: list[str] = []
    """The server flags that this job alone needs."""
    beyond_training: bool = False
    preset_knobs: list[str] = []
    """The knobs of the job's search space that the user did not write."""
    longest_input: int | None = None
    """For embedding or reranking, the tokens in the longest input that the baseline takes."""
    cached_tokens: int = 0
    """The length of a prefix that the server already holds when the prompt comes."""
    size_mib: float | None = None
    vocabulary: str | None = None
    """A digest of the model's tokens."""
    yardstick: Yardstick | None = None

    @property
    def depth(self) -> int:
        """The tokens in the context when a timed answer begins."""
        return self.cached_tokens + self.prompt_tokens

    @property
    def model_name(self) -> str:
        return self.rung_of or self.name

    @property
    def draft_paths(self) -> list[str]:
        return [*self.other_draft_paths, self.draft_path] if self.draft_path else []


class Sampler(StrEnum):
    """What chooses the search's trials: tune's model of speed, or one of Optuna's own samplers."""

    MODEL = "model"
    TPE = "tpe"
    RANDOM = "random"


class RunSettings(Record):
    """The options that hold for every model of a run."""

    parallel: int
    shared_ctx: bool
    trials: int
    time_s: float | None
    seed: int
    headroom_mib: int
    vram_limit_mib: list[int] | None
    """The most VRAM that the server may use, on each GPU of the run."""
    validate_ctx: bool
    allow_slow_prefill: bool
    objective: Objective
    max_ttft_s: float | None
    max_kl: float
    baseline: Params | None
    """The user's own knobs, if they gave any to beat."""
    baseline_fault: str | None
    """Why the user's baseline cannot start on this build, if it cannot."""
    min_tps: float | None = None
    max_kl_stated: bool = False
    """Whether the user gave --max-kl, which the model's noise floor then cannot raise."""
    baseline_margins_mib: list[int] | None = None
    """What the baseline leaves free on each GPU when the server places it, if it states that."""
    serves: Serves = Serves.COMPLETIONS
    sampler: Sampler = Sampler.MODEL
    seeks_largest_ctx: bool = False
    """Whether the run is a ladder that chooses its own rungs, for --ctx max."""

    def total_ctx(self, ctx: int) -> int:
        """Return the context that the server must hold for each request to have `ctx`."""
        return ctx if self.shared_ctx else ctx * self.parallel


class Identity(Record):
    """What a loaded server says that it serves. A field that the build does not report is None."""

    model_path: str | None = None
    name: str | None = None
    """The model's name in the server's answers."""
    slot_ctx: int | None = None
    slots: int | None = None
    vision: bool = False
    template: str | None = None
    """A hash of the chat template."""


class Launch(Record):
    """What every server of a run is started with, apart from the knobs."""

    flags: list[str]
    serving_flags: list[str]
    """Address, key-file and logging flags: in the printed command, never in a trial."""
    env: dict[str, str]
    """The variables whose values may be written down."""
    unset_env: list[str]
    dropped_flags: list[str] = []
    """The flags that an upgrade removed from `flags`. A later build may accept them again."""
    rpc: list[str] = []
    """The RPC servers, in the order that numbers their devices."""
    withheld_env: list[str] = []
    """The names of the baseline's other variables, any of which could hold a secret."""
    withheld_values: dict[str, str] | None = Field(default=None, exclude=True, repr=False)
    """The withheld variables' values, which are never saved. None until read from their source."""
    dropped_key: str | None = None
    """The flag or variable that gave the user's server an API key, which is never saved."""
    env_unit: str | None = None
    """The name or path of the systemd unit or Quadlet that the withheld variables come from."""
    env_file: str | None = None
    """The script, Compose file or config that they come from."""
    entry: str | None = None
    """The model's name in that config."""
    service: str | None = None
    """The server's name in a Compose project."""
    compose_files: list[str] = []
    """That project's files, in order."""
    shares_env: bool = False
    """Whether that config has no way to set a variable for one model."""
    prefix: list[str] = []
    """The programs that every server is started through, such as numactl."""
    ram_limit_mib: int | None = None
    """The most system memory that a server may use, if the baseline's unit has a limit."""
    identity: Identity | None = None
    """What the baseline's server said that it serves, which every trial must serve too."""

    @model_validator(mode="before")
    @classmethod
    def _withhold(cls, fields: Any) -> Any:
        """Move the variables that may not be saved out of `env`. Older run folders have some."""
        if not (isinstance(fields, dict) and isinstance(env := fields.get("env"), dict)):
            return fields
        if not (withheld := {name: env[name] for name in env if not is_recordable(name)}):
            return fields
        return fields | {
            "env": without_variables(env, withheld),
            "withheld_env": sorted({*withheld, *fields.get("withheld_env", ())}),
            "withheld_values": withheld,
        }


class Manifest(Record):
    """run.json: a run's options, jobs, server and hardware."""

    version: int = FORMAT_VERSION
    created: str
    request: RunSettings
    jobs: list[JobSpec]
    launch: Launch
    server: Server
    hardware: Hardware
    round: int = 1
    """The last round that gave every model a FINAL. The fingerprints are that round's."""
    surroundings: dict[str, str] = {}
    """Fingerprints of the other files and the drivers that the server uses, by display name."""

    @property
    def is_ladder(self) -> bool:
        return self.jobs[0].rung_of is not None


class ConfigModel(Record):
    """One model of a config, and the run that tunes it."""

    name: str
    folder: str
    """The run's folder, inside the config's own."""
    stated_size: tuple[int | None, int | None]
    """The context and the slots that its entry stated, to tell when the user has changed them."""


class ConfigManifest(Record):
    """models.json: a run of the models of one config, each of which has a run folder inside it."""

    version: int = FORMAT_VERSION
    format: ConfigFormat
    path: str
    unit: str | None
    flags: list[str]
    env: dict[str, str]
    folder: str
    """With `unit`, `flags` and `env`, the launch of llama-swap or the router, without its keys."""
    models: list[ConfigModel]
    skipped: dict[str, str] = {}
    """Why each other entry was left alone, by its name."""
