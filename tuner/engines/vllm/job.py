"""vLLM set up for one job: the parts of this package, put together behind `EngineJob`."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tuner.engines.base import Buffers, EngineJob, Symptom
from tuner.engines.vllm import logs
from tuner.engines.vllm.build import is_for_cpu
from tuner.engines.vllm.environment import child_environment
from tuner.engines.vllm.flags import CONTEXT, SERVING, value_in
from tuner.engines.vllm.knobs import (
    DEFAULTS,
    KNOBS,
    MTP,
    NGRAM,
    NO_DRAFTS,
    devices_used,
    drafts_by_model,
    is_compiled,
    traits,
)
from tuner.engines.vllm.model import Checkpoint, read_model
from tuner.engines.vllm.options import SPECULATION
from tuner.engines.vllm.planner import Footprint, VllmPlanner
from tuner.engines.vllm.priors import VllmPriors
from tuner.engines.vllm.rules import VllmSpace, usable_knobs
from tuner.engines.vllm.wording import VllmWording
from tuner.errors import BadInput
from tuner.launchers.base import Variables
from tuner.launches.variables import withheld_values
from tuner.records import Candidate, Failure, Label, Params, Status, Trial, TrialSpec, Value
from tuner.space.knobs import AUTO, SpaceContext, Traits, parse_switch
from tuner.workloads.agents import SavedPrefixes
from tuner.workloads.endpoint import Capabilities, Endpoint, TrialAborted

_FOR_MEASURING = ("--max-logprobs", "1024", "--enable-prompt-tokens-details")
"""They only let a trial ask for more likely tokens, and for how many came from the cache."""
_MASKS = {"CUDA": "CUDA_VISIBLE_DEVICES", "ROCm": "HIP_VISIBLE_DEVICES", "XPU": "ZE_AFFINITY_MASK"}
_COMPILE_CACHE = "/root/.cache/vllm"
_COMPILING_SHARE = 1.5
"""The time to compile as a multiple of an eager start, until both have been seen."""
_NO_IMAGES = re.compile(r'--language-model-only|"image": *0')


@dataclass(frozen=True, eq=False)
class VllmJob(EngineJob):
    """One checkpoint on one installation of vLLM."""

    COMPILE_S = 900
    CLEAN_UP_S = 15
    CHECKS_EVERY_TRIAL = True
    RUNS_ON_RAY = False
    CONTAINER_OPTIONS = (("--shm-size", "16g"),)  # Its processes talk through shared memory.

    model: Checkpoint

    @cached_property
    def space(self) -> VllmSpace:
        if not (self._context.gpus or is_for_cpu(self.build)):
            raise BadInput(
                f"This run has no GPU, and vLLM {self.build.server.version} is not a CPU build.",
                "Give --gpus some that it can see, or give --server a build for the CPU.",
            )
        if not self._keeps_compiled_code:
            self.listener.warn(
                "Each trial's container compiles the model anew. To save minutes on most, give "
                f"--baseline a run line that mounts a folder at {_COMPILE_CACHE}."
            )
        knobs = usable_knobs(self.knobs, self.build.options, self._context)
        return VllmSpace(knobs, self._context, self.model)

    @cached_property
    def priors(self) -> VllmPriors:
        return VllmPriors(self.space, self.planner([]), self._footprint.weights_mib({}))

    @cached_property
    def wording(self) -> VllmWording:
        return VllmWording(self.space, self.knobs, self._footprint)

    def planner(self, history: Sequence[Trial]) -> VllmPlanner:
        return VllmPlanner(self._footprint, self.limits, history)

    def compile_s(self, params: Params, history: Sequence[Trial]) -> float:
        """Return the time to compile, which vLLM does anew for any change but the cache's size.

        It is taken to be the gap between the slowest start of a compiled server and the quickest.
        """
        times_s = [trial.boot_s for trial in history if trial.boot_s]
        compiled = [trial for trial in history if trial.boot_s and is_compiled(trial.params)]
        is_cached = any(self.space.is_alike(params, t.params) for t in compiled)
        if not is_compiled(params) or (is_cached and self._keeps_compiled_code):
            return 0
        if not compiled:
            return _COMPILING_SHARE * min(times_s, default=0)
        return max(trial.boot_s or 0 for trial in compiled) - min(times_s)

    def traits(self, params: Params) -> Traits:
        return traits(params)

    def label(self, plan: Candidate) -> str:
        usual = self.space.defaults
        shown = (f"{k}={v}" for k, v in plan.choices.items() if v not in (AUTO, usual.get(k)))
        return " ".join(shown) or Label.DEFAULTS

    def saved_params(self, params: Params) -> Params:
        return params

    def command(self, params: Params) -> list[str]:
        launch, (ctx, _) = self.manifest.launch, self._footprint.room_wanted(params)
        words = [*launch.prefix, *self.build.server.command, self.spec.path, CONTEXT, str(ctx)]
        for name in dict.fromkeys([*KNOBS.specs, *self.knobs]):
            words += self._knob_flags(name, params[name]) if name in params else []
        method = params.get("specMethod", NO_DRAFTS)
        is_built_in = MTP in str(method) and self.model.has_mtp
        if self._draft and drafts_by_model(method) and not is_built_in:
            words += [f"{SPECULATION}.model", str(self._draft.path)]
        return [*words, *self.spec.flags, *launch.flags]

    def env(self, params: Params) -> dict[str, str]:
        """Return the variables, with a mask of the first of --gpus: as many as the layout uses."""
        own = {
            k.env: str(params[k.name]) for k in self.knobs.values() if k.env and k.name in params
        }
        env = self.manifest.launch.env | own
        if devices := [gpu.device for gpu in self._context.gpus[: devices_used(params)]]:
            mask = _MASKS[devices[0].backend]
            indices = [device.name.removeprefix(device.backend) for device in devices]
            listed = env[mask].split(",") if env.get(mask) else None
            env[mask] = ",".join(listed[int(index)] if listed else index for index in indices)
        return env

    def saved_prefixes(self, params: Params, folder: Path) -> None:
        """Return None: vLLM cannot save its cache, so every trial reads its prefixes anew."""

    def trial_launch(
        self, trial: TrialSpec, port: int, prefixes: SavedPrefixes | None
    ) -> tuple[list[str], Variables]:
        launch = self.manifest.launch
        env = child_environment(withheld_values(launch) | trial.env, launch.unset_env)
        return [*trial.command, *SERVING.address(port), *_FOR_MEASURING], env

    def check_load(self, trial: TrialSpec, endpoint: Endpoint, log: str) -> Capabilities:
        (ctx, slots), served = self._footprint.room_wanted(trial.params), endpoint.identity()
        if not served or served.slot_ctx != ctx:
            raise TrialAborted(Status.UNSUPPORTED, f"it does not say that it serves {ctx} tokens")
        if (contexts := logs.contexts_that_fit(log)) is None:
            raise TrialAborted(Status.UNSUPPORTED, "its log does not give the size of its KV cache")
        if contexts < slots:
            fits = int(ctx * contexts / slots)
            cause = f"is too small for {slots} requests at once: a context of {fits} would fit"
            raise TrialAborted(**dict(logs.too_small(cause, on_gpu=bool(self._context.gpus))))
        flags = self.manifest.launch.flags
        return Capabilities(
            chats=self.model.has_chat_template or bool(value_in(flags, "--chat-template")),
            sees=self.model.has_vision and not any(map(_NO_IMAGES.search, flags)),
        )

    def read_buffers(self, log: str) -> Buffers:
        return logs.read_buffers(log)

    def audit(self, trial: TrialSpec, log: str) -> None:
        """Return None: vLLM fails where it cannot use a device, and never moves to another."""

    def diagnose(self, symptom: Symptom, params: Params, log: str) -> Failure:
        return logs.diagnose(symptom, params, log)

    def wait_for_remotes(self) -> None:
        """Do nothing: every device is on this machine."""

    def lost_remotes(self, log: str) -> list[str]:
        return []

    def _knob_flags(self, name: str, value: Value) -> list[str]:
        """Return the flags for one value. Drafting is in dotted keys, which need no quotes."""
        if name == "specOptions":
            others = {k: v for k, v in json.loads(str(value)).items() if k != "method"}
            return [w for k, v in others.items() for w in (f"{SPECULATION}.{k}", json.dumps(v))]
        own = self.knobs.get(name)
        flag = own.flag if own and own.is_own else KNOBS.specs[name].flags[0]
        if flag is None or value is False:
            return []
        option = self.build.options.get(flag)
        if option and not option.arity:
            return [flag] if parse_switch(str(value)) else list(option.negations[:1])
        return [flag, str(value)]

    @cached_property
    def _keeps_compiled_code(self) -> bool:
        folder = self.manifest.launch.env.get("VLLM_CACHE_ROOT", _COMPILE_CACHE)
        return self.build.launcher.host_path(Path(folder)) is not None

    @cached_property
    def _draft(self) -> Checkpoint | None:
        if self.spec.other_draft_paths:
            raise BadInput("With vLLM, a run has one --draft.", "Tune once with each.")
        return read_model(Path(self.spec.draft_path)) if self.spec.draft_path else None

    @cached_property
    def _footprint(self) -> Footprint:
        return Footprint(self.model, self._draft, self._context, self.manifest.launch.flags)

    @cached_property
    def _context(self) -> SpaceContext:
        drafters = [NGRAM, *([MTP] if self.model.has_mtp else [])]
        return SpaceContext(
            settings=self.manifest.request,
            hardware=self.manifest.hardware,
            ctx=self.spec.ctx,
            layers=self.model.layers,
            has_experts=bool(self.model.experts),
            has_prefix=bool(self.spec.cached_tokens),
            build_defaults=DEFAULTS,
            drafters=[*drafters, *([self._draft.draft_method] if self._draft else [])],
        )
