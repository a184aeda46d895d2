"""The rules between llama.cpp's knobs: which values go together, and which are equivalent."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from tuner.engines.llamacpp.knobs import (
    ALL_LAYERS,
    DFLASH,
    KNOBS,
    PACKED,
    PLACEMENT_KNOBS,
    kv_bits,
    splits_tensors,
    uses_one_gpu,
)
from tuner.errors import BadInput
from tuner.records import Gpu, Params, Value
from tuner.space.knobs import AUTO, Knob, Knobs, KnobTable, SpaceContext
from tuner.space.search_space import Conflict, SearchSpace


class LlamaSpace(SearchSpace):
    """A search space under llama.cpp's rules."""

    def __init__(self, knobs: Knobs, context: SpaceContext, table: KnobTable = KNOBS) -> None:
        self.table = table
        super().__init__(knobs, context, table)

    def effect(self, params: Params) -> dict[str, object]:
        context = self.context
        known = self.stated({k: v for k, v in params.items() if v is not False})
        known.pop("noMmap", None)
        known.setdefault("tb", known["t"])
        known["b"] = min(int(known["b"]), self.most_batch_tokens)
        known["ub"] = min(int(known["ub"]), int(known["b"]))
        if not context.settings.objective.generates:  # The server lowers b to ub.
            del known["b"]
        # Where auto resolves to off, forcing it on only moves attention to the CPU.
        if known.get("flashAttn") == AUTO:
            known["flashAttn"] = "on"
        known["devices"] = ",".join(str(gpu.number) for gpu in self.gpus_of(params))
        for name, extra in (("ngl", 1), ("nCpuMoe", 0), ("nCpuFfn", 0)):
            if isinstance(count := known.get(name), int):
                known[name] = min(count, context.layers + extra)
        if known.get("specType") == DFLASH and context.block_draft_tokens and "draftMax" in known:
            known["draftMax"] = min(int(known["draftMax"]), context.block_draft_tokens)
        return {**known, **self._split_effect(known)}

    @property
    def most_batch_tokens(self) -> int:
        """The most tokens that a batch can hold. Without a cache, slots have nothing to share."""
        settings, ctx = self.context.settings, self.context.ctx
        return settings.total_ctx(ctx) if self.context.has_kv_cache else ctx * settings.parallel

    def fixed_pins(self) -> Params:
        return {name: value for name, value in super().fixed_pins().items() if value != PACKED}

    def gpus_of(self, params: Params) -> list[Gpu]:
        """Return the GPUs that the server is given, in its own order."""
        if "devices" not in params:
            return list(self.context.gpus)
        by_number = {str(gpu.number): gpu for gpu in self.context.gpus}
        return [by_number[number] for number in str(params["devices"]).split(",")]

    def gpus_in_use(self, params: Params) -> list[Gpu]:
        """Return those of the server's GPUs that hold any of the model."""
        gpus = self.gpus_of(params)
        return gpus[:1] if uses_one_gpu(params) else gpus

    def _allowed_values(self, knobs: Sequence[Knob]) -> dict[str, tuple[Value | None, ...]]:
        for knob in knobs:
            self._check_gpus(knob)
        values = super()._allowed_values(knobs)
        if not self.context.settings.objective.generates and "b" not in self.written:
            values.pop("b", None)  # It follows ub.
        if "ub" in values and "ub" not in self.written and None not in values.get("b", [None]):
            largest_batch = max(int(batch or 0) for batch in values["b"])
            fitting = tuple(ub for ub in values["ub"] if int(ub or 0) <= largest_batch)
            if fitting and fitting != values["ub"]:  # The server cuts a larger ub to b itself.
                fitting = tuple(dict.fromkeys([*fitting, largest_batch]))
            values["ub"] = fitting or (None,)  # A preset gives way to the user's small b.
        least = self.context.least_batch_tokens
        if least and "ub" in values and "ub" not in self.written:
            values["ub"] = tuple(dict.fromkeys(ub and max(int(ub), least) for ub in values["ub"]))
        return values

    def _complete(self, params: Params) -> Conflict | None:
        self._complete_gpus(params)
        for name in self._idle_knobs(self.stated(params)):
            if name in self.choices:
                params.pop(name, None)
        if not self._complete_whole_input(params):
            least = self.context.least_batch_tokens
            return ("ub", "b"), f"ub must hold the baseline's longest input, of {least} tokens"
        if not self._complete_batches(params):
            return ("ub", "b"), "ub must not exceed b"
        if not self._complete_attention(params):
            knob = "splitMode" if splits_tensors(params) else "ctv"
            return (knob, "flashAttn"), f"{knob} {params[knob]} needs flashAttn on"
        shares, count = parse_shares(params.get("tensorSplit")), len(self.gpus_of(params))
        if shares and len(shares) != count:
            return ("tensorSplit", "devices"), f"tensorSplit needs {count} shares, one for each GPU"
        return None

    def _always_stated(self) -> Params:
        """Return the placement knobs, so that the server never chooses a placement at launch."""
        if not self.context.gpus:
            return {"ngl": 0}
        names = ["tensorSplit", "ngl", *({"nCpuMoe"} & self.context.build_defaults.keys())]
        return {name: AUTO for name in names if self.table.applies(name, self.context)}

    def _baseline(self) -> Params:
        theirs = self.context.settings.baseline or {}
        pinned = super().fixed_pins()
        params = self._always_stated()
        params |= {k: v for k, v in theirs.items() if self.table.applies(k, self.context)}
        if any(theirs.get(name, AUTO) != AUTO for name in (*PLACEMENT_KNOBS, "overrideTensor")):
            # Once any of the placement is given, llama.cpp fits none of the rest.
            free = format_shares([max(1, gpu.device.free_mib) for gpu in self.context.gpus])
            unfitted: Params = {"ngl": ALL_LAYERS, "nCpuMoe": 0, "tensorSplit": free}
            params = {k: unfitted.get(k, v) if v == AUTO else v for k, v in params.items()}
        if "ub" in params and "ub" not in pinned:  # The server silently clamps ub to b.
            params["ub"] = min(int(params["ub"]), int(self.stated(params | pinned)["b"]))
        return params | pinned

    def _idle_knobs(self, stated: Params) -> Iterator[str]:
        """Yield the knobs that the server does not read, given the values of the others."""
        if "draft" not in str(stated.get("specType")):
            yield from ("draftMax", "draftPMin")
        if not stated.get("moeCacheMib"):
            yield "moeCacheCpuShare"
        if stated.get("noOpOffload"):
            yield "opOffloadMinBatch"
        if stated.get("splitMode") == "tensor":
            yield "backendSampling"
        if "vkDisableMmvq" in stated:
            yield "vkForceMmvq"

    def _complete_gpus(self, params: Params) -> None:
        """Add the placement knobs that the GPUs need, and remove those that have no effect."""
        if len(self.gpus_of(params)) < 2:
            params.pop("splitMode", None)
        if len(self.gpus_of(params)) < 2 or params.get("splitMode") == "none":
            params.pop("tensorSplit", None)
        else:
            params.setdefault("tensorSplit", AUTO)
        params.setdefault("ngl", AUTO if self.context.gpus else 0)

    def _complete_whole_input(self, params: Params) -> bool:
        """Give a micro-batch room for the longest input. Return False if it is stated too small."""
        if not (least := self.context.least_batch_tokens):
            return True
        if least > int(self.context.build_defaults["ub"]):
            params.setdefault("ub", least)
        if "ub" in params and "b" not in self.written:
            # Older builds abort if the inputs of a batch overflow one micro-batch.
            params.setdefault("b", params["ub"])
        # A stated ub raises b to itself. One that is left to the build is cut to b.
        limits = ("ub",) if "ub" in params else ("ub", "b")
        return all(int(self.stated(params)[name]) >= least for name in limits)

    def _complete_batches(self, params: Params) -> bool:
        """Increase b to at least ub. Return False if no allowed b is large enough."""
        ubatch = int(params.get("ub", 0))
        if ubatch <= int(params.get("b", self.context.build_defaults["b"])):
            return True
        allowed = self.choices.get("b", (self.pins.get("b"),))
        larger = [int(b or ubatch) for b in allowed if int(b or ubatch) >= ubatch]
        if larger:
            params["b"] = min(larger)
        return bool(larger)

    def _complete_attention(self, params: Params) -> bool:
        """Turn flash attention on if the params need it. Return False if it cannot be on."""
        if kv_bits(params.get("ctv", "f16")) >= 16 and not splits_tensors(params):
            return True
        if params.get("flashAttn") == "off" or "flashAttn" not in self.context.build_defaults:
            return False
        params["flashAttn"] = "on"
        return True

    def _split_effect(self, known: Params) -> dict[str, object]:
        """Return the tensor split in a form that is equal for splits that place the model alike."""
        shares, ngl = parse_shares(known.get("tensorSplit")), known.get("ngl", ALL_LAYERS)
        if shares is None:
            return {}
        if known.get("splitMode", "layer") == "layer" and isinstance(ngl, int):
            return {"tensorSplit": layer_counts(self.context.layers, ngl, shares)}
        return {"tensorSplit": tuple(round(share / sum(shares), 4) for share in shares)}

    def _check_gpus(self, knob: Knob) -> None:
        """Raise BadInput if a tensorSplit or devices value needs a GPU that the run lacks."""
        numbers = [str(gpu.number) for gpu in self.context.gpus]
        for value in knob.values:
            if knob.name == "tensorSplit" and len(parse_shares(value) or numbers) > len(numbers):
                raise BadInput(
                    f"{knob.origin}: tensorSplit {value} has more shares than there are GPUs.",
                    f"Give {len(numbers)}, one for each of GPUs {', '.join(numbers)}.",
                )
            named = knob.name == "devices" and value not in (None, AUTO)
            if named and not set(str(value).split(",")) <= set(numbers):
                raise BadInput(
                    f"{knob.origin}: devices {value} names a GPU that this run does not have.",
                    f"Choose among {', '.join(numbers)}, or change --gpus.",
                )


def parse_shares(tensor_split: Value | None) -> tuple[float, ...] | None:
    """Return the shares of a tensor split, or None if it is absent or still to be solved."""
    if tensor_split in (None, AUTO, PACKED):
        return None
    return tuple(float(share) for share in str(tensor_split).split(","))


def format_shares(shares: Sequence[float]) -> str:
    return ",".join(f"{share:g}" for share in shares)


@lru_cache(maxsize=4096)
def layer_counts(layers: int, ngl: int, shares: tuple[float, ...]) -> tuple[int, ...]:
    """Return the number of layers on each GPU, counting the output layer as the last.

    llama.cpp computes this in single precision, which decides the layers that fall on a boundary.
    """
    count = min(ngl, layers + 1)
    if not count:
        return (0,) * len(shares)
    cuts = np.cumsum(shares, dtype=np.float32)
    positions = np.arange(count, dtype=np.float32) / np.float32(count)
    owners = np.searchsorted(cuts / cuts[-1], positions, side="right")
    return tuple(int(total) for total in np.bincount(owners, minlength=len(shares)))
