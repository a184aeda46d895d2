"""The fork set up for one job: llama.cpp's parts, with its own rules, flags and log."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tuner.engines.base import Buffers, Symptom
from tuner.engines.ik import drafts, logs
from tuner.engines.ik.client import IkClient
from tuner.engines.ik.flags import DIALECT
from tuner.engines.ik.knobs import KNOBS, IkContext
from tuner.engines.ik.memory import IkMemory, has_latent_attention
from tuner.engines.llamacpp.command import OLD_LOAD_FLAGS, Renderer
from tuner.engines.llamacpp.job import LlamaJob
from tuner.engines.llamacpp.knobs import splits_tensors
from tuner.engines.llamacpp.rules import LlamaSpace, parse_shares
from tuner.engines.llamacpp.wording import LlamaWording
from tuner.errors import BadInput
from tuner.records import Failure, Params, Status, TrialSpec, Value
from tuner.space.knobs import AUTO
from tuner.workloads.endpoint import Capabilities, Endpoint, TrialAborted


class IkSpace(LlamaSpace):
    """A search space under the fork's rules."""

    def effect(self, params: Params) -> dict[str, object]:
        effect = super().effect(params)
        if params.get("repack") and effect["loadMode"] == AUTO:  # Mapped weights cannot change.
            effect["loadMode"] = "none"
        return effect

    def _idle_knobs(self, stated: Params) -> Iterator[str]:
        yield from super()._idle_knobs(stated)
        if not splits_tensors(stated):
            yield from ("maxGpu", "asyncScheduler")

    def _split_effect(self, known: Params) -> dict[str, object]:
        """Return the split as proportions, since the layers that they give depend on the cache."""
        shares = parse_shares(known.get("tensorSplit"))
        return {"tensorSplit": tuple(round(s / sum(shares), 2) for s in shares)} if shares else {}


class IkRenderer(Renderer):
    """The translation of params into the fork's flags, where one flag can hold several knobs."""

    def flags(self, params: Params) -> list[str]:
        return super().flags(params) + drafts.drafting_flags(params, self.build.options)

    def knob_flags(self, name: str, value: Value) -> list[str]:
        return [] if name in drafts.DRAFTING_KNOBS else super().knob_flags(name, value)


class IkWording(LlamaWording):
    """The `Wording` of one job, with the fork's names for the kinds of drafting."""

    def _value(self, name: str, params: Params) -> str | None:
        value = super()._value(name, params)
        return drafts.spelt(value) if value and name == "specType" else value


def as_flags(text: str) -> str:
    """Return the text with each `knob=value` of a built-in knob written as its flag."""
    spelt = re.sub(r"(?<=\bspecType=)\S+", lambda kinds: drafts.spelt(kinds[0]), text)
    spelt = re.sub(r"\bloadMode=(\S+)", _load_flags, spelt)
    return KNOBS.as_flags(spelt)


def _load_flags(setting: re.Match[str]) -> str:
    return " ".join(OLD_LOAD_FLAGS[setting[1]]) or "no --no-mmap"


@dataclass(frozen=True, eq=False)
class IkJob(LlamaJob):
    """One GGUF model on one build of ik_llama.cpp."""

    dialect = DIALECT

    @cached_property
    def space(self) -> IkSpace:
        if self.manifest.request.shared_ctx and self.manifest.request.parallel > 1:
            raise BadInput(
                "ik_llama.cpp gives each slot a context of its own.", "Leave out --shared-ctx."
            )
        return IkSpace(self._usable_knobs, self._context, KNOBS)

    @cached_property
    def wording(self) -> IkWording:
        return IkWording(self.renderer, self.memory, self._speed)

    @cached_property
    def renderer(self) -> IkRenderer:
        launch, knobs = self.manifest.launch, self._usable_knobs
        return IkRenderer(self.build, self.spec, launch, knobs, self.space, self.draft)

    @cached_property
    def memory(self) -> IkMemory:
        return IkMemory(self.model, self.draft, self.renderer, self.listener, self.shares_gpus)

    def saved_prefixes(self, params: Params, folder: Path) -> None:
        """Keep none. The server can lose its answer to a request to save or restore a slot."""

    def check_load(self, trial: TrialSpec, endpoint: Endpoint, log: str) -> Capabilities:
        assert isinstance(endpoint, IkClient)
        endpoint.end_tokens = logs.end_tokens(log)
        endpoint.has_projector = "--mmproj" in self.manifest.launch.flags
        if missing := logs.missing_devices(log):
            cause = f"the server has no device {min(missing)}, and ran without it"
            raise TrialAborted(Status.UNSUPPORTED, cause)
        mode, theirs = trial.params.get("splitMode"), (self.space.baseline or {}).get("splitMode")
        # The user's own launch falls back in the same way, and is still the one to beat.
        if mode and mode != theirs and (warning := logs.ignored_split(log)):
            raise TrialAborted(Status.UNSUPPORTED, warning, refused={"splitMode": mode})
        return super().check_load(trial, endpoint, logs.as_mainline(log))

    def read_buffers(self, log: str) -> Buffers:
        return super().read_buffers(logs.as_mainline(log))

    def audit(self, trial: TrialSpec, log: str) -> Failure | None:
        """Audit a split by layer. In any other, changing device within a layer is the design."""
        return None if splits_tensors(trial.params) else super().audit(trial, log)

    def diagnose(self, symptom: Symptom, params: Params, log: str) -> Failure:
        failure = super().diagnose(symptom, params, logs.as_mainline(log))
        if "SIGSEGV" in failure.cause and logs.ended_placing_on_nothing(log):
            remedy = "This build crashes without a GPU. Update it, or use a build for the CPU."
            return failure.model_copy(update={"remedy": remedy})
        return failure

    @cached_property
    def _context(self) -> IkContext:
        context, options = super()._context, self.build.options
        defaults = {"amb": int(options["-amb"].default or 0)}
        return replace(
            IkContext(**vars(context)),
            build_defaults=context.build_defaults | defaults,
            has_latent_attention=has_latent_attention(self.model),
        )
