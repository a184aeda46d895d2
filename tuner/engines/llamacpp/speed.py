"""How fast a configuration should be: the time that each device needs, then each knob's effect.

A token costs the time to read the weights and the cache that it uses. The bandwidths here are
only first guesses. Each device's is an unknown of the search's model, which the trials correct.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import cache, cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from tuner.engines.base import Expectation
from tuner.engines.llamacpp import solver
from tuner.engines.llamacpp.knobs import NGRAM, PLACEMENT_KNOBS
from tuner.engines.llamacpp.memory import Memory, weights_of
from tuner.engines.llamacpp.model import GgufModel
from tuner.engines.llamacpp.rules import LlamaSpace
from tuner.records import Gpu, JobSpec, Params, Value
from tuner.regression import Linear, Tail, Term
from tuner.space.knobs import Prior

_CPU = "CPU"
_CPU_MIB_PER_MS = 45
"""Two channels of DDR5, or about as much as 8 cores draw from a server's memory."""
_SHARED_MIB_PER_MS = 150
_MIB_PER_MS_AT_12_GIB = 280
"""An RTX 3060. Larger cards are faster, about in proportion to their memory."""
_PCIE_MIB_PER_MS = 12
_GPU_TOKENS_A_READ, _CORE_TOKENS_A_READ = 25, 0.5
"""How many prompt tokens a GPU, or one core, computes in the time of one generated token."""
_LAUNCH_MS_A_LAYER, _HOP_MS, _RPC_HOP_MS = 0.06, 0.15, 2
_READS_A_BATCH = 2
"""Whatever its size, a batch takes about as long as reading all the weights this many times."""
_HIT_RATE_POWER = 0.6
"""Some experts are used more than others, so a cache of a quarter of them serves over 40%."""
_DRAFT_POWER = 0.4
"""How a drafter's quality counts for more in a longer draft. So a poor one is tried shorter."""
_GUESS_SD = 0.35
"""The guesses above are within a factor of two, 19 times in 20."""
_ATTENTION_AT_DEPTH_0 = 0.03
"""Attention's share of the time with an empty cache."""
_STEP = 0.5
"""A numeric knob's curve can bend at every half doubling."""
_SLOPES = ("slope below", "slope above")
_CLIFF = Tail(chance=0.04, mean=-0.2, sd=0.5)
"""Most knobs are flat, and a few make the server several times slower."""
_WRITTEN = Prior(decode=(0, 0.05), prefill=(0, 0.1))
"""Added for a knob that the user wrote into the space, since they expect it to matter."""
_FEW_VALUES = 5
"""Up to this many values of such a knob are each worth a trial. More are taken as one curve."""

Shares = dict[str, float]


class Costs(NamedTuple):
    """What a generated token reads, and the parts of its time and of a prompt token's."""

    weights_mib: float
    cpu_share: float
    cache_share: float
    copies_share: float
    """Of a prompt token's time, the part that copies the CPU's weights to a GPU."""


class Speed:
    """The expected speeds of one job's configurations."""

    def __init__(self, space: LlamaSpace, memory: Memory, model: GgufModel, spec: JobSpec) -> None:
        self._space = space
        self._memory = memory
        self._model = model
        self._depth, self._prompt_tokens = spec.depth, spec.prompt_tokens
        self._usual = space.effect({})
        gpus = space.context.gpus
        self._mib_per_ms = {gpu.device.description: _mib_per_ms(gpu) for gpu in gpus}
        """By device. Cards of one name share their speed, so each teaches about the others."""
        self._mib_per_ms[_CPU] = _CPU_MIB_PER_MS
        used, experts = model.number("expert_used_count"), model.number("expert_count")
        self._active_share = max(1, used) / experts if model.has_experts else 1
        self._priors = lru_cache(maxsize=None, typed=True)(self._list_priors)

    def expect(self, params: Params) -> Expectation:
        effect, (read, cached, held) = self._space.effect(params), self._traffic_mib(params)
        reads, speed = self._with_expert_cache(read, held, params), self._mib_per_ms
        token_ms = {device: (reads[device] + cached[device]) / speed[device] for device in read}
        hops = (_RPC_HOP_MS if g.device.rpc else _HOP_MS for g in self._space.gpus_in_use(params))
        token_ms["launches"] = sum(hops) + _LAUNCH_MS_A_LAYER * self._model.layers
        decode, share = _from_times("decode", token_ms)
        prefill, reading = _from_times("prefill", self._prompt_token_ms(effect, read, held))
        attending = {d: mib / speed[d] / sum(token_ms.values()) for d, mib in cached.items()}
        on_cpu = cached[_CPU] / sum(cached.values()) if any(cached.values()) else share[_CPU]
        decode_parts = {
            "decode": 1,
            "cpu": share[_CPU],
            "gpu": 1 - share[_CPU] if self._space.context.gpus else 0,
            "cpu_attention": attending.pop(_CPU) + _ATTENTION_AT_DEPTH_0 * on_cpu,
            "gpu_attention": sum(attending.values()) + _ATTENTION_AT_DEPTH_0 * (1 - on_cpu),
        }
        prefill_parts = {"prefill": 1, "cpu_prefill": reading[_CPU], "copies": reading["copies"]}
        departures = {
            name: value
            for name, value in effect.items()
            if isinstance(value, Value) and value != self._usual.get(name)
            if name not in (*PLACEMENT_KNOBS, "ctx")
        }
        for name, value in departures.items():
            for prior, shape in self._priors(name, value):
                _add_effect(decode, name, prior, shape, decode_parts)
                _add_effect(prefill, name, prior, shape, prefill_parts)
                _add_interactions(decode, name, prior, shape, departures, share[_CPU])
        if "draftMax" in departures and "draftMax" in self._usual:
            longer = int(departures["draftMax"]) / int(str(self._usual["draftMax"]))
            for term in decode.loadings:
                decode.loadings[term] *= longer**_DRAFT_POWER if term.name[0] == "specType" else 1
        return Expectation(decode, prefill)

    def costs(self, params: Params) -> Costs:
        """Return where a token's time should go, by the first guesses alone."""
        effect, (read, cached, held) = self._space.effect(params), self._traffic_mib(params)
        reads, speed = self._with_expert_cache(read, held, params), self._mib_per_ms
        weights_ms = {device: mib / speed[device] for device, mib in reads.items()}
        cache_ms = sum(mib / speed[device] for device, mib in cached.items())
        total_ms = sum(weights_ms.values()) + cache_ms
        prompt_ms = self._prompt_token_ms(effect, read, held)
        return Costs(
            weights_mib=sum(reads.values()),
            cpu_share=weights_ms[_CPU] / total_ms,
            cache_share=cache_ms / total_ms,
            copies_share=prompt_ms.get("copies", 0) / sum(prompt_ms.values()),
        )

    def _list_priors(self, name: str, value: Value) -> list[tuple[Prior, Mapping[object, float]]]:
        """Return the priors for a knob's value, each with how much of which unknowns it takes."""
        shape, priors = self._shape(name, value), []
        is_written = name in self._space.written and name in self._space.choices
        if spec := self._space.table.specs.get(name):
            prior = spec.prior(self._space.context, value)
            priors.append((prior.with_losses_halved() if is_written else prior, shape))
        if is_written:
            if len(self._space.choices[name]) <= _FEW_VALUES:
                shape = {value: 1}
            priors.append((_WRITTEN, {("written", piece): size for piece, size in shape.items()}))
        return priors

    def _shape(self, name: str, value: Value) -> Mapping[object, float]:
        """Return the unknowns that make up a value's effect, scaled to a variance of 1 a doubling.

        A number lies on a curve from the default: half a straight line, and half a random walk.
        Where doublings make no sense, the knob's whole range counts as two of them.
        """
        usual, options = self._usual.get(name), self._space.choices.get(name, ())
        numbers = sorted(v for v in options if _is_number(v))  # type: ignore[type-var]
        if _is_number(value) and _is_number(usual) and min(float(value), float(str(usual))) > 0:
            doublings = math.log2(float(value) / float(str(usual)))
        elif value in numbers and len(numbers) > 2:
            start = numbers.index(usual) if usual in numbers else -1
            doublings = 2 * (numbers.index(value) - start) / (len(numbers) - 1)
        else:
            return {value: 1}
        side, distance = doublings > 0, abs(doublings)
        walk: dict[object, float] = {
            (side, step): min(1, distance / _STEP - step) * math.sqrt(_STEP / 2)
            for step in range(math.ceil(distance / _STEP))
        }
        return walk | {_SLOPES[side]: distance * math.sqrt(1 / 2)}

    def _traffic_mib(self, params: Params) -> tuple[Shares, Shares, Shares]:
        """Return, by device, the weights and the cache that a token reads, and all its weights."""
        footprint, gpus = self._memory.footprint(params), self._space.gpus_in_use(params)
        layout = solver.stated_layout(footprint, params, len(gpus))
        weights = weights_of(self._model, self._trunk, str(params.get("overrideTensor", "")))
        counts, first = layout.counts, footprint.on_gpus(layout.ngl).start
        if layout.tensor_shares:
            counts = (layout.ngl, *[0] * len(gpus[1:]))
        owners = [_CPU] * len(weights.layers)
        for gpu, (start, stop) in zip(
            gpus, pairwise(accumulate(counts, initial=first)), strict=True
        ):
            owners[start:stop] = [gpu.device.description] * len(owners[start:stop])
        read, cached, held = (defaultdict(float, {_CPU: 0.0}) for _ in range(3))
        experts_on_cpu = footprint.overridden_mib
        for index, (owner, layer) in enumerate(zip(owners, weights.layers, strict=True)):
            stays = owner == _CPU or index < layout.n_cpu_ffn
            experts_on_cpu += layer.movable_mib if stays else 0
            on_owner = 0 if stays else layer.movable_mib
            read[owner] += layer.fixed_mib + self._active_share * on_owner
            held[owner] += layer.fixed_mib + on_owner
            cached[owner] += self._caches_mib[index]
        held[_CPU] += experts_on_cpu
        read[_CPU] += self._active_share * experts_on_cpu
        return read, cached, held

    def _with_expert_cache(self, read: Shares, held: Shares, params: Params) -> Shares:
        """Return what a token reads once a GPU has taken over the hits of the expert cache."""
        gpu = next((device for device in read if device != _CPU), None)
        cache_mib, has_all_layers = (
            int(params.get("moeCacheMib", 0)),
            int(params["ngl"]) >= self._trunk,
        )
        if not (gpu and held[_CPU] and cache_mib and has_all_layers):
            return read
        hits = min(1, cache_mib / held[_CPU]) ** _HIT_RATE_POWER
        # A miss that is uploaded counts as the CPU's work, at the speed of the bus.
        on_cpu = float(params.get("moeCacheCpuShare", 0))
        miss = on_cpu + (1 - on_cpu) * _CPU_MIB_PER_MS / _PCIE_MIB_PER_MS
        return read | {_CPU: read[_CPU] * (1 - hits) * miss, gpu: read[gpu] + read[_CPU] * hits}

    def _prompt_token_ms(self, effect: Mapping[str, object], read: Shares, held: Shares) -> Shares:
        """Return what a prompt token costs. For each batch, a GPU copies what the CPU holds."""
        cores = self._space.context.hardware.cores
        batch = min(int(str(effect["ub"])), self._prompt_tokens)
        gpus, speed = [device for device in read if device != _CPU], self._mib_per_ms
        times = {gpu: read[gpu] / speed[gpu] / _GPU_TOKENS_A_READ for gpu in gpus}
        times["batches"] = _READS_A_BATCH * sum(held[d] / speed[d] for d in gpus or held) / batch
        if gpus and not effect.get("noOpOffload"):
            times[gpus[0]] += read[_CPU] / speed[gpus[0]] / _GPU_TOKENS_A_READ
            return times | {"copies": held[_CPU] / _PCIE_MIB_PER_MS / batch}
        return times | {_CPU: read[_CPU] / speed[_CPU] / (_CORE_TOKENS_A_READ * cores)}

    @property
    def _trunk(self) -> int:
        return self._model.layers - self._model.mtp_layers

    @cached_property
    def _caches_mib(self) -> list[float]:
        """Each layer's f16 cache at the depth that is timed."""
        filled = self._memory.footprint({"ctx": self._depth}).layers
        empty = weights_of(self._model, self._trunk, "").layers
        return [one.fixed_mib - other.fixed_mib for one, other in zip(filled, empty, strict=True)]


def _from_times(speed: str, times_ms: Shares) -> tuple[Linear, Shares]:
    """Return the log speed, and each part's share of the time, by which its error counts."""
    total_ms = sum(times_ms.values())
    shares = {part: ms / total_ms for part, ms in times_ms.items()}
    errors = {_term((speed, part), _GUESS_SD): share for part, share in shares.items() if share}
    return Linear(math.log(1000 / total_ms), errors), defaultdict(float, shares)


def _add_effect(
    speed: Linear,
    name: str,
    prior: Prior,
    shape: Mapping[object, float],
    parts: Mapping[str, float],
) -> None:
    """Add what a prior expects of each part, in proportion to that part's share of the time."""
    for part, share in parts.items():
        if share and (expected := getattr(prior, part)):
            speed.mean += share * expected[0]
            for piece, size in shape.items():
                speed.loadings[_term((name, piece, part), expected[1])] = share * size


def _add_interactions(
    decode: Linear,
    name: str,
    prior: Prior,
    shape: Mapping[object, float],
    departures: Params,
    on_cpu: float,
) -> None:
    """Add what other knobs may change in this one's effect. N-grams draft too seldom to count."""
    for other, sd in prior.depends_on.items():
        if departures.get(other, NGRAM) != NGRAM:
            for piece, size in shape.items():
                term = _term((name, piece, other, departures[other]), sd)
                decode.loadings[term] = size * (on_cpu if prior.cpu else 1)


@cache
def _term(name: tuple[object, ...], sd: float) -> Term:
    """Return an unknown that may be a cliff. In a curve that is a step, and never the slope."""
    return Term(name, sd) if name[1] in _SLOPES else Term(name, sd, _CLIFF)


def _mib_per_ms(gpu: Gpu) -> float:
    if gpu.unified:
        return _SHARED_MIB_PER_MS
    return _MIB_PER_MS_AT_12_GIB * min(4, max(0.5, gpu.device.total_mib / (12 * 1024)))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
