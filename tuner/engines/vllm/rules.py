"""Which of vLLM's values go together, and which of them a build and a baseline bring."""

import json
import math
from dataclasses import replace

from tuner.engines.vllm.knobs import (
    DEFAULTS,
    DRAFTING,
    KNOBS,
    NO_DRAFTS,
    SIZES,
    count_of,
    devices_used,
    drafts_by_model,
)
from tuner.engines.vllm.model import Checkpoint
from tuner.errors import BadInput
from tuner.launches.flags import Options
from tuner.progress import Listener
from tuner.records import JobSpec, Params, Value
from tuner.space.knobs import AUTO, Knob, Knobs, SpaceContext
from tuner.space.search_space import Conflict, SearchSpace


class VllmSpace(SearchSpace):
    """One job's knobs, with the layouts that its model and its GPUs allow."""

    def __init__(self, knobs: Knobs, context: SpaceContext, model: Checkpoint) -> None:
        self._model = model
        super().__init__(knobs, context, KNOBS)

    def effect(self, params: Params) -> dict[str, object]:
        stated = self.stated(params)
        self._drop_idle(stated)
        if stated.get("optLevel") == 3:  # It does nothing that 2 does not.
            stated["optLevel"] = 2
        return dict(stated)

    def is_alike(self, one: Params, other: Params) -> bool:
        """Return True if two configurations differ at most in the size of the cache."""
        return all(name in SIZES for name, _ in self.identity(one) ^ self.identity(other))

    def _always_stated(self) -> Params:
        return {}

    def _baseline(self) -> Params:
        return (self.context.settings.baseline or {}) | self.fixed_pins()

    def _complete(self, params: Params) -> Conflict | None:
        self._drop_idle(params)
        if "specMethod" in params:
            params.setdefault("specTokens", DEFAULTS["specTokens"])
        for name in [k for k in params if k not in DRAFTING and params[k] == DEFAULTS.get(k)]:
            # The defaults of the two limits depend on the card, so one that is stated must stay.
            if name not in ("batchTokens", "maxSeqs"):
                del params[name]
        return self._layout_conflict(params) or self._batch_conflict(params)

    def _drop_idle(self, params: Params) -> None:
        """Take out the knobs that others leave without an effect, and give the cache a size."""
        method, idle = params.get("specMethod", NO_DRAFTS), list[str]()
        if method == NO_DRAFTS:
            idle += DRAFTING
        if json.loads(str(params.get("specOptions", "{}"))).get("method", method) != method:
            idle.append("specOptions")
        if params.get("eager"):
            idle.append("optLevel")
        if count_of(params, "tp") * count_of(params, "dp") == 1:
            idle.append("expertParallel")
        # Left alone, vLLM takes 92% of a GPU, or on a CPU, of all the RAM.
        by_share = self.context.gpus or params.get("gpuUtil", AUTO) != AUTO
        own, other = SIZES if by_share else reversed(SIZES)
        params.setdefault(own, AUTO)
        for name in [*idle, *([other] if params.get(other) == AUTO else [])]:
            params.pop(name, None)

    def _layout_conflict(self, params: Params) -> Conflict | None:
        model, gpus, tp = self._model, len(self.context.gpus), count_of(params, "tp")
        if gpus and devices_used(params) > gpus:
            return ("tp", "pp", "dp"), f"it needs {devices_used(params)} GPUs, and has {gpus}"
        if model.heads % tp or max(tp, model.kv_heads) % min(tp, model.kv_heads):
            return ("tp",), f"the model's {model.heads} attention heads do not go {tp} ways"
        if count_of(params, "pp") > model.layers:
            return ("pp",), f"the model has only {model.layers} layers"
        return None

    def _batch_conflict(self, params: Params) -> Conflict | None:
        sequences = count_of(self.stated(params), "maxSeqs")
        if sequences < math.ceil(self.context.settings.parallel / count_of(params, "dp")):
            return ("maxSeqs",), "there must be a sequence for each of --parallel"
        if count_of(params, "batchTokens") < sequences and "maxSeqs" in params:
            return ("batchTokens", "maxSeqs"), "a batch needs a token for each sequence"
        return None


def complete_knobs(knobs: Knobs, baseline: Knobs, spec: JobSpec) -> Knobs:
    """Return the knobs with the baseline's values among theirs, and its other knobs pinned.

    The baseline's size of cache may be too small for another layout, so `auto` goes with it.
    """
    complete = dict(knobs)
    for name, theirs in baseline.items():
        ours = knobs.get(name, replace(theirs, values=(AUTO,) if name in SIZES else ()))
        if name not in knobs or ours.from_preset:
            values = tuple(dict.fromkeys([*theirs.values, *ours.values]))
            complete[name] = replace(ours, values=values, from_preset=not ours.is_own)
    if spec.draft_path and "specMethod" not in complete:
        complete["specMethod"] = Knob("specMethod", (AUTO,), "--draft")
    return complete


def usable_knobs(knobs: Knobs, options: Options, context: SpaceContext) -> Knobs:
    """Return the knobs without what the build lacks. Raise BadInput if the user wrote that."""
    usable = {}
    for name, knob in knobs.items():
        values = tuple(each for each in knob.values if _is_offered(knob, each, options))
        if values != knob.values and not knob.from_preset:
            lacked = next(each for each in knob.values if each not in values)
            raise BadInput(
                f"This vLLM does not take {name}={lacked}, from {knob.origin}.",
                "Take that out, or give --server another build.",
            )
        usable[name] = replace(knob, values=values or (None,))
    for method in usable["specMethod"].values if "specMethod" in usable else ():
        if method not in (None, AUTO) and drafts_by_model(method) and not context.drafters[1:]:
            raise BadInput(
                f"Drafting by {method} needs a draft model or MTP layers, and there is neither.",
                "Give --draft one, or leave that method out.",
            )
    return usable


def adapt_params(params: Params, knobs: Knobs, options: Options, listener: Listener) -> Params:
    """Return params that were written for another build, without what this one lacks."""
    known = {name: Knob(name, (), "") for name in KNOBS.specs} | knobs
    return {k: v for k, v in params.items() if k in known and _is_offered(known[k], v, options)}


def _is_offered(knob: Knob, value: Value | None, options: Options) -> bool:
    if value is None or knob.env:
        return True
    option = options.get(knob.flag or KNOBS.specs[knob.name].flags[0])
    if not option:
        return False
    return value == AUTO or not option.choices or str(value) in option.choices
