"""What the rest of tune needs from an engine."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

from tuner.errors import BadInput
from tuner.gpu.matching import ServerView
from tuner.gpu.memory import Limits
from tuner.launchers.base import Launcher, Variables
from tuner.launches.command import Command
from tuner.launches.config import FlagChange, ModelConfig
from tuner.launches.flags import Options, ServingFlags
from tuner.launches.served import ServedCommand
from tuner.progress import Listener
from tuner.records import (
    Candidate,
    Change,
    Failure,
    JobSpec,
    Manifest,
    Params,
    RunOption,
    Server,
    Serves,
    Stage,
    Trial,
    TrialSpec,
    VramPeak,
)
from tuner.regression import Linear
from tuner.space.knobs import Knobs, KnobTable, Traits
from tuner.space.search_space import Point, SearchSpace
from tuner.workloads.agents import SavedPrefixes
from tuner.workloads.endpoint import Address, Capabilities, Endpoint

HOST = "Host"
"""System memory, among the devices that hold a server's buffers."""
HOST_RAM = "host RAM"
AFTER_DASHES, IN_BASELINE = "after --", "in the baseline"
"""Where a user's flags were written, as an error says it."""
NEW_RUN = "A run keeps its engine. Start a new run for this server."
"""The remedy for giving a run the server of another engine."""


class NotThisEngine(BadInput):
    """A program's help is not that of the engine that asked for it."""

    def __init__(self, cause: str, remedy: str, help_text: str) -> None:
        super().__init__(cause, remedy)
        self.help_text = help_text


class Model(Protocol):
    """A model's files, as an engine reads them."""

    @property
    def path(self) -> Path: ...
    @property
    def name(self) -> str: ...
    @property
    def fingerprint(self) -> str: ...
    @property
    def description(self) -> str: ...
    @property
    def vocabulary_digest(self) -> str: ...
    @property
    def shape(self) -> tuple[object, ...]:
        """What every quantization of one model has in common, besides its vocabulary."""

    @property
    def context_length(self) -> int: ...
    @property
    def size_bytes(self) -> int: ...
    @property
    def largest_tensor_mib(self) -> float: ...


@dataclass(frozen=True)
class Build:
    """One installed server: its version, the flags in its help, and its launcher."""

    server: Server
    options: Options
    launcher: Launcher


@dataclass
class LaunchFacts:
    """What a user's own launch says about the job. Whatever it leaves out is None or empty."""

    is_whole: bool = False
    """False for a few flags to try, which say nothing of the context or the slots."""
    model: Path | None = None
    starts_a_router: bool = False
    """Whether it names no model, to a build that then serves every model in its cache."""
    model_as_written: str | None = None
    served_as: str | None = None
    """The name that it gives the model without an alias, if its flags show that."""
    total_ctx: int | None = None
    """0 means the model's own."""
    slot_limit: int | None = None
    """The most context that one slot may use."""
    fit_margins_mib: list[int] | None = None
    """What it leaves free on each GPU, when the server places the model itself."""
    slots: int | None = None
    shared_ctx: bool = False
    devices: str | None = None
    main_gpu: int = 0
    rpc: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    """The rest of its flags."""
    unknown: list[str] = field(default_factory=list)
    """The flags that this build lacks."""
    dropped: dict[str, str] = field(default_factory=dict)
    """The flags that no trial has, each with the reason."""
    words: list[str] = field(default_factory=list)
    """All of its flags, with those that variables and download flags stand for."""
    as_given: list[str] = field(default_factory=list)
    """All the flags that this build takes, but for the address, logging and keys.

    Empty if starting it would show nothing that its flags do not.
    """


@dataclass
class FixedFlags:
    """A user's flags, sorted by what tune does with them."""

    pins: Knobs = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    """Passed to every trial."""
    serving_flags: list[str] = field(default_factory=list)
    """Passed to FINAL alone."""
    draft: Path | None = None
    dropped: dict[str, str] = field(default_factory=dict)


class Plan(Candidate):
    """A candidate with its placement solved, and whether it is predicted to fit."""

    excess_mib: int = 0
    """How far the prediction is over the limit that it breaks the most."""
    limit: str = ""
    """That limit's place: a GPU, or HOST_RAM."""
    worth_a_trial: bool = True
    """False if it is over by more than the prediction could be wrong."""
    by_engine: bool = False
    """Whether the placement is the engine's own choice, and not tune's."""


class Expectation(NamedTuple):
    """The log speeds of one configuration, before any trial."""

    decode: Linear
    prefill: Linear


@dataclass(frozen=True)
class Buffers:
    """Where a server's log says that its memory is."""

    mib: dict[str, float]
    """By device, with all system memory under HOST. Empty if the log does not say."""
    weights_on: set[str]
    pinned_mib: float
    """System memory that a GPU driver has mapped."""
    is_by_gpu: bool = True
    """False if the log gives the GPUs' buffers only as a sum."""


@dataclass(frozen=True)
class Symptom:
    """What was seen from outside when a trial crashed or timed out."""

    failure: Failure
    exit_code: int | None
    stage: Stage
    vram: Sequence[VramPeak] = ()


class Planner(Protocol):
    """Predicts memory, as corrected by one fixed list of trials."""

    def place(self, choices: Params, *, roughly: bool = False) -> Plan:
        """Solve the placement that keeps the most on the GPUs. A rough plan starts no process."""

    def assess(self, params: Params, choices: Params) -> Plan:
        """Predict the memory of a configuration that has nothing left to solve."""

    def borderline_plan(self, choices: Params) -> Plan | None:
        """Return a plan with the whole model on the GPUs, if that misses by too little to judge."""

    def default_placement(self) -> Plan | None:
        """Return the baseline as the server would place it when left to itself."""

    def fit(self) -> Params | None:
        """Return the defaults as the engine would place them, right up to the user's limits."""


class Priors(Protocol):
    """What an engine expects of its knobs before any trial. The search is guided by this."""

    def expect(self, params: Params) -> Expectation: ...

    def moves(self) -> list[Point]:
        """Return each knob's values, and the values that make sense only together."""

    def memory_trades(
        self, planner: Planner, centre: Point, trials: Sequence[Trial]
    ) -> list[Point]:
        """Return the changes that keep more of the model on the GPUs, the most first."""

    def ways_to_make_room(self) -> list[dict[str, Params]]:
        """Return groups of pins that save memory, by how to advise them, mildest first in each."""

    def refusal_of(self, params: Params, trials: Sequence[Trial]) -> Trial | None:
        """Return the trial that showed some of these values to be unusable, if one did."""

    def has_unused_knob(self, candidate: Candidate, trials: Sequence[Trial], kept: Params) -> bool:
        """Return True if the candidate has a knob that does nothing here, and is not in `kept`."""

    def reference_choices(self, like: Candidate, ctx: int) -> Params:
        """Return the plainest configuration on the same devices, whose output is the reference."""

    def is_plain(self, candidate: Candidate, like: Candidate) -> bool:
        """Return True if only its context and placement set the candidate apart from that one."""

    def noise_floor_plan(self, planner: Planner, plain: Params, like: Candidate) -> Plan:
        """Return the plain choices with changes that alter only how sums are rounded."""


class Wording(Protocol):
    """How an engine's users would say what a configuration does."""

    def changes(self, before: Params, after: Params) -> dict[str, Change]:
        """Return the flag of each knob that makes the two differ, by the knob's name."""

    def causes(self, before: Trial, after: Trial, shares: Mapping[str, float]) -> list[str]:
        """Return up to two sentences on why `after` is faster, given each knob's share of that."""

    def limit(self, trial: Trial) -> str:
        """Return a sentence on what takes most of the time."""


@dataclass(frozen=True, eq=False)
class EngineJob(ABC):
    """An engine set up for one job: one build, model, context and set of GPUs."""

    COMPILE_S: ClassVar[float] = 0
    """How long its server may spend on compiling, as it starts or in any request."""
    CLEAN_UP_S: ClassVar[float] = 0
    """How long even a failed trial's server gets to stop, if a kill would leave files behind."""
    CHECKS_EVERY_TRIAL: ClassVar[bool] = False
    """Whether a search checks each new configuration's output, as that costs less than a boot."""
    RUNS_ON_RAY: ClassVar[bool] = True
    CONTAINER_OPTIONS: ClassVar[Sequence[RunOption]] = ()
    """What its server needs of a container that no baseline describes."""

    build: Build
    manifest: Manifest
    spec: JobSpec
    model: Model
    knobs: Knobs
    limits: Limits
    listener: Listener
    shares_gpus: bool = False
    """Whether another trial may be running on the GPUs while this job plans its next."""

    @cached_property
    @abstractmethod
    def space(self) -> SearchSpace:
        """The knobs, fitted to the build and the model. The listener is told what was dropped."""

    @cached_property
    @abstractmethod
    def priors(self) -> Priors: ...

    @cached_property
    @abstractmethod
    def wording(self) -> Wording: ...

    @abstractmethod
    def planner(self, history: Sequence[Trial]) -> Planner:
        """Return the memory planner, corrected by what these trials measured."""

    def compile_s(self, params: Params, history: Sequence[Trial]) -> float:
        """Return how much longer such a server takes to start because no trial has compiled it."""
        return 0

    @abstractmethod
    def traits(self, params: Params) -> Traits: ...

    @abstractmethod
    def label(self, plan: Candidate) -> str:
        """Return a short name that says how the plan differs from the defaults."""

    @abstractmethod
    def saved_params(self, params: Params) -> Params:
        """Return the params as they are written to the run folder."""

    @abstractmethod
    def command(self, params: Params) -> list[str]:
        """Return the server's command for the params, without an address or logging flags."""

    @abstractmethod
    def env(self, params: Params) -> dict[str, str]:
        """Return the server's variables for the params, without the withheld ones."""

    @abstractmethod
    def saved_prefixes(self, params: Params, folder: Path) -> SavedPrefixes | None:
        """Return the files in which such a server can keep prefixes, or None if it cannot."""

    @abstractmethod
    def trial_launch(
        self, trial: TrialSpec, port: int, prefixes: SavedPrefixes | None
    ) -> tuple[list[str], Variables]:
        """Return the whole command and environment that start a trial's server on loopback."""

    @abstractmethod
    def check_load(self, trial: TrialSpec, endpoint: Endpoint, log: str) -> Capabilities:
        """Raise TrialAborted unless the loaded server is what the trial asked for."""

    @abstractmethod
    def read_buffers(self, log: str) -> Buffers: ...

    @abstractmethod
    def audit(self, trial: TrialSpec, log: str) -> Failure | None:
        """Return a failure if a server that worked did part of its work on the wrong device."""

    @abstractmethod
    def diagnose(self, symptom: Symptom, params: Params, log: str) -> Failure:
        """Return the failure behind a crash or a timeout, as far as the log shows it."""

    @abstractmethod
    def wait_for_remotes(self) -> None:
        """Raise Halted unless every remote device is up and free, or soon becomes so."""

    @abstractmethod
    def lost_remotes(self, log: str) -> list[str]:
        """Return the addresses of the remote devices that dropped out of a failed trial."""


class Engine(Protocol):
    """One kind of server. An engine's package offers these names itself.

    They are what tune needs before it has a job, or without one, as when it exports a run.
    """

    KNOBS: KnobTable
    SERVING: ServingFlags
    JOB: type[EngineJob]
    PROGRAMS_IN_IMAGES: Sequence[str]
    """Where to look for the server in an image that starts something else."""

    def locate_server(self, given: str | None) -> Path:
        """Return the file that --server stands for, without running it."""

    def find_server(self, given: str | None) -> list[str]:
        """Return the command that starts the server."""

    def command_of(self, program: str) -> list[str]:
        """Return the command that starts a program as the server, with any subcommand."""

    def install_server(
        self, version: str | None, cache: Path, listener: Listener, *, cpu_only: bool
    ) -> Path:
        """Install a packaged build, and return the folder that holds its server."""

    def inspect_build(
        self, command: Sequence[str], env: Mapping[str, str], launcher: Launcher
    ) -> Build:
        """Ask a server for its flags and version. Raise NotThisEngine if it is another kind."""

    def build_files(self, command: Sequence[str], launcher: Launcher) -> list[Path]:
        """Return the files on this machine whose content tells one build from another."""

    def code_loaded_elsewhere(self, manifest: Manifest) -> list[Path]:
        """Return the code that the server loads from outside its build, which can also change."""

    def config_files(self) -> dict[str, Path]:
        """Return the files that every server reads, by what to call each in a message."""

    def server_view(self, build: Build) -> ServerView:
        """Return the means to ask the build which devices it sees."""

    def named_model(self, given: str) -> tuple[Path, list[str]]:
        """Return the file that a path or a name stands for, and the flags that the name implies."""

    def read_model(self, path: Path) -> Model: ...

    def read_baseline(
        self, command: Command, options: Options, loaded: str | None = None
    ) -> LaunchFacts:
        """Read a user's launch. `loaded` is the model file that its running server reports."""

    def is_router(self, command: Command) -> bool:
        """Return True if the command serves many models, each by a preset."""

    def is_presets(self, text: str) -> bool: ...

    def router_for(self, path: Path, program: str | None) -> Command: ...

    def read_presets(
        self, router: Command, options: Options, text: str | None = None
    ) -> ModelConfig | None: ...

    def edit_presets(
        self,
        text: str,
        name: str,
        change: FlagChange,
        options: Options,
        router: Command | None = None,
    ) -> str: ...

    def flag_change(
        self,
        current: Sequence[str],
        final: Sequence[str],
        own_knobs: Collection[str],
        model: Model,
        options: Options,
    ) -> tuple[FlagChange, list[str]]:
        """Return the change that makes a user's flags FINAL, and the untuned flags that differ."""

    def sort_fixed_flags(
        self, words: Sequence[str], options: Options, listener: Listener, where: str = AFTER_DASHES
    ) -> FixedFlags: ...

    def slot_context(
        self, facts: LaunchFacts, model: Model, build: Build, env: Mapping[str, str]
    ) -> int:
        """Predict the context that the build would give each request of a launch."""

    def child_environment(self, env: Mapping[str, str], unset: Collection[str]) -> Variables:
        """Return tune's own environment, with `env` in place of all that affects the server."""

    def inherit_environment(
        self,
        knob_variables: Collection[str],
        baseline_env: Mapping[str, str],
        listener: Listener,
        *,
        is_whole: bool = False,
    ) -> tuple[dict[str, str], list[str]]:
        """Return the variables to set for every server, and the names of those to unset.

        `is_whole` says that the baseline's variables are all that its server has.
        """

    def config_file_overrides(self, listener: Listener) -> dict[str, str]:
        """Return the variables that keep the user's config files from changing a trial."""

    def serves(self, flags: Sequence[str], model: Model) -> Serves: ...

    def flags_to_serve(self, kind: Serves, flags: Sequence[str]) -> list[str]:
        """Return the flags to add, without which the server would refuse this kind of request."""

    def longest_input(self, flags: Sequence[str], model: Model, ctx: int, params: Params) -> int:
        """Return the tokens in the longest text that such a server embeds or reranks."""

    def affects_server(self, variable: str) -> bool: ...

    def is_tuned(self, flag: str, options: Options) -> bool:
        """Return True if any search may add, change or remove the flag."""

    def is_decided_by_final(self, flag: str, options: Options) -> bool:
        """Return True if tune sets or searches the flag, so that its absence was measured too."""

    def extends_context(self, flags: Sequence[str]) -> bool:
        """Return True if the flags let a model go beyond the context that it was trained for."""

    def flags_to_exceed_training(self, path: Path, ctx: int, flags: Sequence[str]) -> list[str]:
        """Return the flags without which the server would cut such a context short."""

    def complete_knobs(self, knobs: Knobs, baseline: Knobs, spec: JobSpec) -> Knobs:
        """Return a search space with the knobs that the baseline and the job add to it."""

    def adapt_params(
        self, params: Params, knobs: Knobs, options: Options, listener: Listener
    ) -> Params:
        """Return params that were written for another build, without what this one lacks."""

    def traits(self, params: Params) -> Traits: ...

    def departures(self, params: Mapping[str, object], label: str, cores: int) -> dict[str, str]:
        """Return the knobs that are not at their defaults, for a report to compare trials by."""

    def as_flags(self, text: str) -> str:
        """Return the text with each `knob=value`, as in a trial's label, written as its flag."""

    def uses_one_gpu(self, params: Params) -> bool: ...

    def on_other_devices(self, command: Sequence[str], names: Mapping[str, str]) -> list[str]:
        """Return the command with each device name replaced by its counterpart in `names`."""

    def router_preset(
        self, launch: ServedCommand, build: Build
    ) -> tuple[dict[str, str], list[str], bool]:
        """Return a launch as the entries of a preset, and the command of a router for it."""

    def connect(self, address: Address, timeout_s: float) -> Endpoint: ...
