"""What a job measures: its kind of request, its objective, and how many tokens it sends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tuner.engines.base import Engine, Model
from tuner.errors import BadInput
from tuner.preparation.request import (
    DEFAULT_GEN_TOKENS,
    DEFAULT_PROMPT_TOKENS,
    DEFAULT_TURN_TOKENS,
    Request,
    WorkloadOptions,
)
from tuner.records import JobSpec, Objective, RunSettings, Serves
from tuner.space.knobs import Knobs
from tuner.space.search_space import set_values
from tuner.units import MIB, format_count

_SHORTEST_TURN = 16
DEFAULT_INPUT_TOKENS = 256
"""The length of a text to embed or rerank: a usual passage of a document."""


def for_its_requests(
    settings: RunSettings,
    engine: Engine,
    request: Request,
    flags: Sequence[str],
    models: Sequence[Model],
) -> RunSettings:
    """Return the settings with the kind of request that the models serve, and its objective."""
    kinds = {engine.serves(flags, model): model.name for model in models}
    if len(kinds) > 1:
        raise BadInput(
            "The models serve different requests: "
            f"{', '.join(f'{name} is for {kind}' for kind, name in kinds.items())}.",
            "Tune each kind in a run of its own.",
        )
    ((serves, name),) = kinds.items()
    if serves is Serves.COMPLETIONS:
        return settings
    objective = Objective.EMBEDDING if serves is Serves.EMBEDDINGS else Objective.RERANKING
    _refuse_generation(request, f"{name} is served for {objective} and generates no text")
    return settings.model_copy(update={"serves": serves, "objective": objective})


def _refuse_generation(request: Request, reason: str) -> None:
    """Raise BadInput if the request has anything that is about generated text."""
    if request.ladder.is_asked_for:
        asker = "tune ladder" if request.ladder.contexts else "--ctx max"
        raise BadInput(
            f"{asker} times a long conversation, but {reason}.",
            "Use plain tune, with --prompt-tokens for the length of an input.",
        )
    goal = request.goal
    given = {
        f"--objective {goal.objective}": goal.objective in (Objective.DECODE, Objective.TURN),
        "--max-ttft": goal.max_ttft_s,
        "--gen-tokens": request.workload.gen_tokens,
        "--cached-tokens": request.workload.cached_tokens,
        "--reference": request.goal.reference,
        "--draft": request.search.drafts,
    }
    if options := [option for option, value in given.items() if value]:
        raise BadInput(
            f"{options[0]} does not apply: {reason}.",
            f"Leave out {' and '.join(options)}. tune then maximises the tokens read in a second.",
        )


@dataclass(frozen=True)
class JobSizer:
    """Works out the token counts of one model's jobs."""

    engine: Engine
    workload: WorkloadOptions
    settings: RunSettings
    flags: list[str]
    name: str
    model: Model
    drafts: list[Model]
    pins: Knobs
    """The knobs that follow --."""

    def rung(self, ctx: int) -> JobSpec:
        """Return the model's job at one context of a ladder."""
        spec = self.job(ctx)
        if spec.gen_tokens > ctx // 2:
            raise BadInput(
                f"{spec.gen_tokens} generated tokens leave little of a context of {ctx} to fill.",
                "Lower --gen-tokens, or leave out that rung.",
            )
        rung: dict[str, object] = {"name": f"{self.name}@{format_count(ctx)}", "rung_of": self.name}
        if ctx > self.model.context_length:
            flags = self.engine.flags_to_exceed_training(self.model.path, ctx, self.flags)
            rung |= {"beyond_training": True, "flags": flags}
        return spec.model_copy(update=rung)

    def job(self, ctx: int) -> JobSpec:
        """Return the model's job at a context."""
        workload, settings = self.workload, self.settings
        if not settings.objective.generates:
            return self._pooling_job(ctx)
        gen_tokens = workload.gen_tokens or min(DEFAULT_GEN_TOKENS, ctx // 4)
        paths = [str(draft.path) for draft in self.drafts]
        drafts = {"draft_path": paths[-1], "other_draft_paths": paths[:-1]} if paths else {}
        if workload.cached_tokens:
            return self._agent_job(ctx, gen_tokens).model_copy(update=drafts)
        together = settings.shared_ctx and settings.objective is Objective.THROUGHPUT
        streams = settings.parallel if together else 1
        default_prompt_tokens = min(DEFAULT_PROMPT_TOKENS, max(1, ctx // streams // 2))
        prompt_tokens = workload.prompt_tokens or default_prompt_tokens
        if (prompt_tokens + gen_tokens) * streams >= ctx:
            shared = f" that {streams} streams share" if streams > 1 else ""
            raise BadInput(
                f"{prompt_tokens} prompt and {gen_tokens} generated tokens do not fit "
                f"in a context of {ctx}{shared}.",
                "Lower --prompt-tokens or --gen-tokens, or raise --ctx.",
            )
        return self._spec(ctx, prompt_tokens, gen_tokens, **drafts)

    def _agent_job(self, ctx: int, gen_tokens: int) -> JobSpec:
        """Return a job that times turns on a cached prefix."""
        cached, settings = self.workload.cached_tokens, self.settings
        prompt_tokens = self.workload.prompt_tokens or DEFAULT_TURN_TOKENS
        if settings.objective is Objective.THROUGHPUT:
            raise BadInput(
                "--objective throughput times decoding alone, with no turns on a prefix.",
                "Leave it out: with --cached-tokens, the --parallel users take turns at once.",
            )
        if prompt_tokens < _SHORTEST_TURN:
            raise BadInput(
                f"--prompt-tokens {prompt_tokens} is too short for a turn.",
                f"Use {_SHORTEST_TURN} or more with --cached-tokens.",
            )
        users = settings.parallel if settings.shared_ctx else 1
        if (needed := (cached + prompt_tokens + gen_tokens) * users) >= ctx:
            shared = f" that {users} users share" if users > 1 else ""
            can_grow = needed < self.model.context_length
            raise BadInput(
                f"{cached} cached, {prompt_tokens} prompt and {gen_tokens} generated tokens do not "
                f"fit in a context of {ctx}{shared}.",
                "Lower --cached-tokens"
                + (f", or use --ctx {needed // 1024 + 1}k." if can_grow else "."),
            )
        return self._spec(ctx, prompt_tokens, gen_tokens, cached_tokens=cached)

    def _pooling_job(self, ctx: int) -> JobSpec:
        """Return a job that embeds or reranks. Its `prompt_tokens` are those of one input."""
        settings, stated = self.settings, self.workload.prompt_tokens
        pins = set_values({name: knob.values[0] for name, knob in self.pins.items()})
        params = (settings.baseline or {}) | pins
        longest = self.engine.longest_input(self.flags, self.model, ctx, params)
        if stated and stated > longest:
            raise BadInput(
                f"--prompt-tokens {stated} is more than the {longest} that the baseline takes in "
                "one input, which its context or its micro-batch limits.",
                f"Use --prompt-tokens {longest} or less, or raise that limit in the baseline.",
            )
        share = ctx // settings.parallel if settings.shared_ctx else ctx
        tokens = stated or min(DEFAULT_INPUT_TOKENS, longest, share - 1)
        flags = self.engine.flags_to_serve(settings.serves, self.flags)
        return self._spec(ctx, tokens, 0, longest_input=longest, flags=flags)

    def _spec(self, ctx: int, prompt_tokens: int, gen_tokens: int, **more: Any) -> JobSpec:
        return JobSpec(
            name=self.name,
            path=str(self.model.path),
            fingerprint=self.model.fingerprint,
            size_mib=round(self.model.size_bytes / MIB, 1),
            vocabulary=self.model.vocabulary_digest,
            ctx=ctx,
            prompt_tokens=prompt_tokens,
            gen_tokens=gen_tokens,
            **more,
        )
