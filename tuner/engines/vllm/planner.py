"""Predicting whether a configuration leaves room for every slot's context, and sizing its cache.

vLLM takes the share of a GPU that it is given, and makes a cache of what the model leaves of it.
So a configuration must keep within two limits: the device's, and that of the cache.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tuner.engines.base import HOST_RAM, Plan
from tuner.engines.vllm.flags import CONTEXT, value_in
from tuner.engines.vllm.knobs import (
    LAYOUT,
    count_of,
    devices_used,
    drafts_by_model,
    is_compiled,
    kv_cache,
)
from tuner.engines.vllm.logs import KV_CACHE, ONE_CONTEXT, ROUNDING_MIB, WEIGHTS
from tuner.engines.vllm.model import Checkpoint
from tuner.gpu.memory import Limits
from tuner.records import Estimate, Params, Status, Trial
from tuner.space.knobs import AUTO, SpaceContext
from tuner.units import MIB

_USUAL_SHARE = 0.9
_OUTSIDE_MIB, _AFTER_OOM_MIB = 600, 768
"""What a GPU's runtime holds beyond vLLM's share, and what each OOM in use adds to that."""
_PROCESSES_MIB = 2000
"""vLLM's processes without a model, as measured on a CPU."""
_WORKING_MIB, _GRAPHS_MIB, _SEQUENCE_MIB, _BYTES_PER_ACTIVATION = 300, 500, 2, 24
"""First guesses at the memory that is neither weights nor cache. The first trial corrects them."""
_SPARE_TOKENS = 256
"""vLLM keeps one block back, and a context ends inside another. On a CPU a block is 128 tokens."""
_DOUBT, _DOUBT_ONCE_SEEN = 0.1, 0.02


@dataclass(frozen=True)
class Footprint:
    """The memory that a configuration should need on each of its devices, from the files alone."""

    model: Checkpoint
    draft: Checkpoint | None
    context: SpaceContext
    flags: Sequence[str]

    def weights_mib(self, params: Params) -> float:
        mib = self.model.loaded_mib * self._widening
        if (kind := value_in(self.flags, "--quantization")) and not self.model.is_quantized:
            mib *= 0.55 if "8" in kind else 0.3  # It is quantized as it is loaded.
        if self.draft and drafts_by_model(params.get("specMethod", "none")):
            mib += self.draft.loaded_mib
        ways = count_of(params, "tp") * count_of(params, "pp")
        ways *= count_of(params, "dp") if self.model.experts else 1  # Replicas share the experts.
        return max(1, mib / ways - self.offloaded_mib)

    @property
    def offloaded_mib(self) -> float:
        gib = value_in(self.flags, "--cpu-offload-gb") or ""
        return 1024 * float(gib) if gib.replace(".", "", 1).isdecimal() else 0

    def working_mib(self, params: Params) -> float:
        batch = count_of(params, "batchTokens") * self.model.width * _BYTES_PER_ACTIVATION / MIB
        if not self.context.gpus:
            return _PROCESSES_MIB + batch
        graphs = _GRAPHS_MIB if is_compiled(params) else 0
        return _WORKING_MIB + graphs + batch + _SEQUENCE_MIB * count_of(params, "maxSeqs")

    def context_mib(self, params: Params, ctx: int) -> float:
        ways = min(count_of(params, "tp"), self.model.kv_heads) * count_of(params, "pp")
        cache = kv_cache(params)
        bits = min(cache.bits) * (1 if cache.is_quantized else self._widening)
        return self.model.cache_mib(ctx, bits) / ways

    @property
    def _widening(self) -> int:
        """How many times 16 bits the server computes in."""
        return 2 if value_in(self.flags, "--dtype") in ("float", "float32") else 1

    def room_wanted(self, params: Params) -> tuple[int, int]:
        """Return a request's context, and how many of those each replica must hold at once."""
        settings = self.context.settings
        if "ctx" in params:  # Only the reference has one of its own.
            return int(params["ctx"]), 1
        slots = 1 if settings.shared_ctx else settings.parallel
        return self.context.ctx, math.ceil(slots / count_of(params, "dp"))


class VllmPlanner:
    """The `Planner` of one job, corrected by the sizes in its trials' logs."""

    def __init__(self, footprint: Footprint, limits: Limits, history: Sequence[Trial]) -> None:
        self._footprint, self._limits, self._history = footprint, limits, history
        self._gpus = footprint.context.gpus

    def place(self, choices: Params, *, roughly: bool = False) -> Plan:
        params, wanted_mib = dict(choices), (1 + _DOUBT) * self._cache_mib(choices, _SPARE_TOKENS)
        if params.get("kvBytes") == AUTO:
            params["kvBytes"] = 16 * math.ceil(wanted_mib / 16) * MIB
        if params.get("gpuUtil") == AUTO:
            used = range(devices_used(params))
            most = min((self._budgets[i] - self._outside_mib) / self._totals[i] for i in used)
            needed = (self._fixed_mib(params) + wanted_mib) / self._total_mib(params)
            hundredths = min(math.floor(100 * most), math.ceil(100 * max(_USUAL_SHARE, needed)))
            params["gpuUtil"] = max(1, hundredths) / 100
        return self.assess(params, choices)

    def assess(self, params: Params, choices: Params) -> Plan:
        fixed, needed = self._fixed_mib(params), self._cache_mib(params)
        cache, count = self._given_mib(params, fixed), devices_used(params)
        doubt = _DOUBT_ONCE_SEEN if self._nearest(params) else _DOUBT
        used = [round(fixed + cache + self._outside_mib)] * count if self._gpus else []
        if self._gpus and "kvBytes" not in params:
            shares = (float(params["gpuUtil"]) * total for total in self._totals[:count])
            used = [round(mib + self._outside_mib) for mib in shares]
        offloaded = self._footprint.offloaded_mib * count if self._gpus else 0
        host = _PROCESSES_MIB + offloaded if self._gpus else (fixed + cache) * count
        excesses = {
            f"GPU {gpu.number}": mib - budget
            for gpu, mib, budget in zip(self._gpus, used, self._budgets, strict=False)
        }
        excesses |= {HOST_RAM: host - self._ram_mib, f"the {KV_CACHE}": needed - cache}
        limit = max(excesses, key=excesses.__getitem__)
        excess = max(0, math.ceil(excesses[limit]))
        is_exact = "kvBytes" in params and limit.endswith(KV_CACHE)
        vram = [*used, *[0] * (len(self._gpus) - count)]
        return Plan(
            params=params,
            choices=choices,
            estimate=Estimate(gpus=list(vram), host=host, offloaded=offloaded),
            predicted_vram_mib=vram,
            excess_mib=excess,
            limit=limit if excess else "",
            worth_a_trial=excess <= doubt * (needed if is_exact else fixed + needed),
        )

    def borderline_plan(self, choices: Params) -> None:
        """Return None: vLLM keeps the whole model on the GPUs in every plan."""

    def default_placement(self) -> None:
        """Return None: vLLM chooses no placement of its own."""

    def fit(self) -> None:
        """Return None, as for `default_placement`."""

    def _cache_mib(self, params: Params, spare_tokens: int = 0) -> float:
        """Return the cache that every slot's context needs."""
        ctx, slots = self._footprint.room_wanted(params)
        return self._cache_scale * slots * self._footprint.context_mib(params, ctx + spare_tokens)

    def _given_mib(self, params: Params, fixed_mib: float) -> float:
        """Return the cache that the params give."""
        if "kvBytes" in params:
            return int(params["kvBytes"]) / MIB
        return float(params["gpuUtil"]) * self._total_mib(params) - fixed_mib

    def _fixed_mib(self, params: Params) -> float:
        """Return the memory that is not the cache, corrected by the most similar trial."""
        if not (like := self._nearest(params)):
            return self._predicted_mib(params)
        share_mib = float(like.params["gpuUtil"]) * self._total_mib(like.params)
        seen_mib = share_mib - like.buffers_mib.get(KV_CACHE, 0)
        return self._predicted_mib(params) + seen_mib - self._predicted_mib(like.params)

    def _predicted_mib(self, params: Params) -> float:
        footprint = self._footprint
        return self._weights_scale * footprint.weights_mib(params) + footprint.working_mib(params)

    def _nearest(self, params: Params) -> Trial | None:
        def likeness(trial: Trial) -> list[bool]:
            names = (*LAYOUT, "eager", "specMethod", "batchTokens", "maxSeqs")
            return [trial.params.get(name) == params.get(name) for name in names]

        return max(reversed(self._measured), key=likeness, default=None)

    def _total_mib(self, params: Params) -> float:
        return min(self._totals[: devices_used(params)])

    @cached_property
    def _measured(self) -> list[Trial]:
        """The trials that show what a share leaves for the cache, even if that is nothing."""
        return [
            trial
            for trial in self._history
            if self._gpus
            and "kvBytes" not in trial.params
            and (KV_CACHE in trial.buffers_mib or _short_of(trial) == WEIGHTS)
        ]

    @cached_property
    def _weights_scale(self) -> float:
        for trial in self._history:
            if mib := trial.buffers_mib.get(WEIGHTS):
                return mib / self._footprint.weights_mib(trial.params)
        return 1

    @cached_property
    def _cache_scale(self) -> float:
        """How much larger a context is than predicted, beyond the log's rounding."""
        for trial in reversed(self._history):
            if (mib := trial.buffers_mib.get(ONE_CONTEXT)) and "ctx" not in trial.params:
                ctx = int(str(value_in(trial.command, CONTEXT)))
                predicted = self._footprint.context_mib(trial.params, ctx)
                return min(max(predicted, mib - ROUNDING_MIB), mib + ROUNDING_MIB) / predicted
        return 1

    @cached_property
    def _outside_mib(self) -> float:
        if not self._gpus:
            return 0
        overshoots = (
            peak.own - float(trial.params["gpuUtil"]) * total
            for trial in self._measured
            for peak, total in zip(trial.vram, self._totals, strict=True)
            if peak.own
        )
        failures = sum(t.status is Status.OOM and not _short_of(t) for t in self._history)
        return max([_OUTSIDE_MIB, *overshoots]) + _AFTER_OOM_MIB * failures

    @cached_property
    def _totals(self) -> list[int]:
        hardware = self._footprint.context.hardware
        return [gpu.device.total_mib for gpu in self._gpus] or [hardware.ram_mib]

    @cached_property
    def _budgets(self) -> list[float]:
        return self._limits.budgets_mib()

    @cached_property
    def _ram_mib(self) -> int:
        return self._limits.available_ram_mib()


def _short_of(trial: Trial) -> str | None:
    return trial.shortage.buffer if trial.shortage else None
