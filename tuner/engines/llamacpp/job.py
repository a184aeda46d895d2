"""llama.cpp set up for one job: the parts of this package, put together behind `EngineJob`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from tuner.engines.base import Buffers, EngineJob, Plan, Symptom
from tuner.engines.llamacpp import rpc
from tuner.engines.llamacpp.adapt import (
    adapt_knobs,
    build_defaults,
    offered_drafters,
    offered_knobs,
)
from tuner.engines.llamacpp.buffers import has_window, needs_checkpoints
from tuner.engines.llamacpp.build import default_threads, log_flags, unread_variables
from tuner.engines.llamacpp.client import Client
from tuner.engines.llamacpp.command import Renderer
from tuner.engines.llamacpp.diagnosis import diagnose
from tuner.engines.llamacpp.drafts import DraftFiles, check_needs_no_file
from tuner.engines.llamacpp.environment import trial_environment
from tuner.engines.llamacpp.flags import MAINLINE, SERVING, Dialect
from tuner.engines.llamacpp.knobs import (
    ALL_LAYERS,
    FITTED_LABEL,
    VARIABLES,
    traits,
    variable_values,
)
from tuner.engines.llamacpp.loaded import attention_fallback, discrepancy
from tuner.engines.llamacpp.logs import read_buffers
from tuner.engines.llamacpp.memory import Memory
from tuner.engines.llamacpp.model import GgufModel, read_model
from tuner.engines.llamacpp.planner import LlamaPlanner
from tuner.engines.llamacpp.pooling import is_encoder, splits_inputs
from tuner.engines.llamacpp.priors import LlamaPriors
from tuner.engines.llamacpp.rules import LlamaSpace
from tuner.engines.llamacpp.speed import Speed
from tuner.engines.llamacpp.wording import LlamaWording
from tuner.launchers.base import Variables, short_hash
from tuner.records import Candidate, Failure, Label, Params, Trial, TrialSpec
from tuner.space.knobs import Knobs, SpaceContext, Traits
from tuner.units import MIB
from tuner.workloads.agents import SavedPrefixes
from tuner.workloads.endpoint import Capabilities, Endpoint, TrialAborted

_SAVE_PATH = "--slot-save-path"
_CACHE_LAYOUT = ("ctk", "ctv", "flashAttn", "swaFull")
"""The knobs in which two servers must agree to read each other's saved caches."""


@dataclass(frozen=True, eq=False)
class LlamaJob(EngineJob):
    """One GGUF model on one build of llama-server."""

    dialect: ClassVar[Dialect] = MAINLINE
    model: GgufModel
    _traits: dict[object, Traits] = field(default_factory=dict, init=False)
    """The search asks for those of every candidate, several times for each choice."""

    @cached_property
    def space(self) -> LlamaSpace:
        return LlamaSpace(self._usable_knobs, self._context)

    @cached_property
    def priors(self) -> LlamaPriors:
        return LlamaPriors(self.space, self._speed)

    @cached_property
    def wording(self) -> LlamaWording:
        return LlamaWording(self.renderer, self.memory, self._speed)

    @cached_property
    def renderer(self) -> Renderer:
        launch, knobs = self.manifest.launch, self._usable_knobs
        return Renderer(self.build, self.spec, launch, knobs, self.space, self.draft)

    @cached_property
    def memory(self) -> Memory:
        return Memory(self.model, self.draft, self.renderer, self.listener, self.shares_gpus)

    @cached_property
    def draft(self) -> DraftFiles:
        files = [read_model(Path(path)) for path in self.spec.draft_paths]
        draft = DraftFiles.of(self.model, files, self.knobs.get("specType"))
        used = {file.path for file in draft.by_kind.values()}
        for path in (file.path for file in files if file.path not in used):
            self.listener.warn(
                f"{path} is not tried, because a later --draft is of the same kind. "
                "To compare them, tune once with each."
            )
        return draft

    def planner(self, history: Sequence[Trial]) -> LlamaPlanner:
        return LlamaPlanner(self.space, self.memory, self.limits, history)

    def traits(self, params: Params) -> Traits:
        if (key := tuple(params.items())) not in self._traits:
            self._traits[key] = traits(self.space.stated(params))
        return self._traits[key]

    def label(self, plan: Candidate) -> str:
        if isinstance(plan, Plan) and plan.by_engine:
            return FITTED_LABEL
        chosen, usual = self.space.effect(plan.choices), self.space.effect(self.space.defaults)
        usual["tb"] = chosen["t"]  # Unless it is stated, it follows t.
        shown = [name for name in plan.choices if chosen.get(name) != usual.get(name)]
        shown += ["nCpuMoe", "nCpuFfn"]
        if self._context.gpus and plan.params["ngl"] != ALL_LAYERS:
            shown.append("ngl")
        names = [name for name in dict.fromkeys(shown) if name in plan.params]
        if not (names or self._context.gpus):
            return Label.DEFAULTS
        if not names:  # Only its placement sets it apart from the baseline.
            names = ["tensorSplit" if "tensorSplit" in plan.params else "ngl"]
        return " ".join(f"{name}={plan.params[name]}" for name in names)

    def saved_params(self, params: Params) -> Params:
        """Add `noMmap`, which is how results.json's format names a load mode without mmap."""
        return params | {"noMmap": True} if params.get("loadMode") in ("none", "mlock") else params

    def command(self, params: Params) -> list[str]:
        server = [*self.manifest.launch.prefix, *self.build.server.command]
        return [*server, *self.renderer.flags(params)]

    def env(self, params: Params) -> dict[str, str]:
        return self.renderer.env(params)

    def saved_prefixes(self, params: Params, folder: Path) -> SavedPrefixes | None:
        # Older builds do not save a draft's cache, and it would then draft from nothing.
        if _SAVE_PATH not in self.build.options or self.traits(params).must_draft:
            return None
        effect = self.space.effect(params)
        layout = [self.build.server.fingerprint, self.spec.fingerprint]
        layout += [str(effect.get(name)) for name in _CACHE_LAYOUT]
        return SavedPrefixes(folder, short_hash(layout), round(self.memory.state_mib(params) * MIB))

    def trial_launch(
        self, trial: TrialSpec, port: int, prefixes: SavedPrefixes | None
    ) -> tuple[list[str], Variables]:
        argv = [*trial.command, *SERVING.address(port), *log_flags(self.build)]
        argv += [_SAVE_PATH, str(prefixes.folder)] if prefixes else []
        return argv, trial_environment(self.manifest.launch, trial.env)

    def check_load(self, trial: TrialSpec, endpoint: Endpoint, log: str) -> Capabilities:
        assert isinstance(endpoint, Client)
        properties = endpoint.properties()
        if failure := discrepancy(trial, self.renderer, self.model, properties, log):
            raise TrialAborted(**dict(failure))
        # /props cannot say this, since it shows a default template for a model that has none.
        given = any(flag.startswith("--chat-template") for flag in self.manifest.launch.flags)
        chats = given or "tokenizer.chat_template" in self.model.metadata
        return Capabilities(chats=chats, sees=properties.vision)

    def read_buffers(self, log: str) -> Buffers:
        return read_buffers(log)

    def audit(self, trial: TrialSpec, log: str) -> Failure | None:
        return attention_fallback(trial, self.space, self.model, log)

    def diagnose(self, symptom: Symptom, params: Params, log: str) -> Failure:
        return diagnose(symptom, params, log, self.renderer)

    def wait_for_remotes(self) -> None:
        rpc.wait_for_servers(self.manifest.launch.rpc)

    def lost_remotes(self, log: str) -> list[str]:
        return rpc.lost_servers(self.manifest.launch.rpc, log)

    @cached_property
    def _speed(self) -> Speed:
        return Speed(self.space, self.memory, self.model, self.spec)

    @cached_property
    def _context(self) -> SpaceContext:
        options, hardware = self.build.options, self.manifest.hardware
        launch = self.manifest.launch
        threads = default_threads(self.build, hardware, launch.env)
        if (usable := self.build.launcher.cpus(launch.prefix)) and usable < hardware.threads:
            # --numa would move the threads out of the CPUs that the user has chosen.
            hardware = hardware.model_copy(update={"threads": usable, "numa_nodes": 1})
        return SpaceContext(
            settings=self.manifest.request,
            hardware=hardware,
            ctx=self.spec.ctx,
            layers=self.model.layers,
            has_experts=self.model.has_experts,
            build_defaults=build_defaults(options, threads, self.dialect.knobs)
            | variable_values(launch.env),
            drafters=offered_drafters(options, self.draft.kinds),
            room_mib=self.limits.budgets_mib(),
            has_kv_cache=not is_encoder(self.model),
            least_batch_tokens=None
            if splits_inputs(self.manifest.launch.flags, self.model)
            else self.spec.longest_input,
            block_draft_tokens=self.draft.block_tokens,
            has_prefix=bool(self.spec.cached_tokens),
            has_window=has_window(self.model),
            needs_checkpoints=needs_checkpoints(self.model),
        )

    def _unusable_variables(self) -> set[str]:
        """Return the knobs' variables that this build ignores, or that FINAL could not be given."""
        if self.manifest.launch.shares_env:
            return set(VARIABLES.values())
        backends = sorted({gpu.device.backend for gpu in self._context.gpus if not gpu.device.rpc})
        return unread_variables(self.build, backends, VARIABLES.values())

    @cached_property
    def _usable_knobs(self) -> Knobs:
        table, options = self.dialect.knobs, self.build.options
        useful = offered_knobs(
            self.knobs, self._context, options, self._unusable_variables(), table
        )
        for name, knob in self.knobs.items():
            if name not in useful and not knob.from_preset:
                flag = next(iter(table.specs[name].flags), name)
                self.listener.warn(
                    f"{flag} has no effect with this model and hardware, so it is dropped."
                )
        if "specType" in useful and not self.draft.by_kind:
            check_needs_no_file(useful["specType"])
        return adapt_knobs(useful, options, self.manifest.launch.flags, self.listener, self.dialect)
