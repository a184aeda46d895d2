"""Corrections to the memory estimates, from what trials have measured.

An estimate covers the server's buffers. It leaves out the driver's context, pools that grow on
first use and scratch memory that grows as the context fills, so those are learnt here.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from tuner.gpu.memory import Limits
from tuner.records import Params, Stage, Status, Trial

HOST_RESERVE_MIB = 512
"""RAM left for the server's own code and vocabulary, and so that the system need not swap."""
_DEFAULT_OVERHEAD_MIB = 500
"""The assumed size of a CUDA context and its pools, until a trial measures this machine's."""
_DEFAULT_UBATCH = 512
_POOL_MIB_PER_TOKEN = 0.3
_OOM_EXCESS_SHARE = 0.02
"""The share of a GPU's memory by which an OOM is guessed to have exceeded it."""
_CLOSE_MIB = 300


@dataclass(frozen=True)
class MemoryFeatures:
    """The settings on which the memory outside the estimate depends."""

    ubatch: int
    attention: tuple[str, ...]
    split_mode: str
    devices: str
    """The GPUs in order, which matters because the first has work and buffers of its own."""

    @classmethod
    def of(cls, params: Params) -> "MemoryFeatures":
        cache = (str(params.get("ctk", "f16")), str(params.get("ctv", "f16")))
        return cls(
            ubatch=int(params.get("ub", _DEFAULT_UBATCH)),
            attention=(*cache, "off" if params.get("flashAttn") == "off" else "on"),
            split_mode=str(params.get("splitMode", "layer")),
            devices=str(params.get("devices", "")),
        )

    def distance(self, other: "MemoryFeatures") -> float:
        """Return how unlike two configurations are, in doublings of the micro-batch."""
        return (
            abs(math.log2(self.ubatch / other.ubatch))
            + (1.5 if self.attention != other.attention else 0)
            + (3 if self.devices != other.devices else 0)
            + (9 if self.split_mode != other.split_mode else 0)
        )


@dataclass(frozen=True)
class _Residual:
    """How far one trial's use of one GPU lay above its estimate."""

    features: MemoryFeatures
    mib: float
    full_context: bool
    at_load: bool = False


def _filled_context(trial: Trial) -> bool:
    """Return True if the trial filled the whole context, or stopped while filling it."""
    stopped = trial.stopped_at
    return trial.full_context is not None or (stopped is not None and stopped.stage is Stage.FILL)


class MemoryCalibration:
    """The memory budgets and the corrections to estimates that a list of trials implies."""

    def __init__(self, limits: Limits, numbers: Sequence[int], trials: Sequence[Trial]) -> None:
        self._limits = limits
        self._numbers = list(numbers)
        self._trials = trials
        self._free_mib = list(limits.free_mib)
        self._measured: list[list[_Residual]] = [[] for _ in numbers]
        self._ooms: list[list[_Residual]] = [[] for _ in numbers]
        self._device_sets = {str(trial.params.get("devices", "")) for trial in trials}
        for trial in trials:
            self._record(trial)
        self._base_correction_mib = cache(self._nearest_residual_mib)

    def budget_mib(self, gpu: int) -> float:
        return self._limits.budget_mib(gpu, self._free_mib[gpu])

    def host_budget_mib(self) -> float:
        """Return the usable host RAM, kept below the estimate of any trial that ran out of it.

        An OOM is ignored if a trial with an estimate at least as large succeeded.
        """
        worked = max((t.estimate.host for t in self._trials if t.status is Status.OK), default=0)
        too_much = [
            trial.estimate.host - 0.01
            for trial in self._trials
            if trial.shortage and trial.shortage.place == "host" and trial.estimate.host > worked
        ]
        return min([self._limits.available_ram_mib() - HOST_RESERVE_MIB, *too_much])

    def correction_mib(self, gpu: int, params: Params) -> float:
        """Return what to add to the estimate for one GPU to predict its measured peak."""
        features = MemoryFeatures.of(params)
        excesses = [
            residual.mib - self._base_correction_mib(gpu, residual.features)
            for residual in self._residuals(gpu, features)
        ]
        return self._base_correction_mib(gpu, features) + max([0, *excesses])

    def batch_allowance_mib(self, params: Params) -> float:
        """Return the guess for a large batch's pools that corrections include before any trial."""
        if self._trials or not all(self._limits.metered):
            return 0
        return _POOL_MIB_PER_TOKEN * max(0, MemoryFeatures.of(params).ubatch - _DEFAULT_UBATCH)

    def uncertainty_mib(self, gpu: int, params: Params, *, exact: bool) -> float:
        """Return how far over its budget a prediction can be and still deserve a trial."""
        features, budget = MemoryFeatures.of(params), max(0.0, self.budget_mib(gpu))
        measured = self._measured[gpu]
        if measured and features.devices not in self._device_sets:
            # These GPUs are an untried set, and may not need another set's pipeline copies.
            borrowed = self._base_correction_mib(gpu, features) - min(each.mib for each in measured)
            return max(min(_CLOSE_MIB / 3, 0.01 * budget), borrowed)
        if self._ooms[gpu] or any(residual.features == features for residual in measured):
            return 0
        if measured:
            return min(_CLOSE_MIB / 3, 0.01 * budget)
        return min(_CLOSE_MIB, 0.03 * budget) if exact else 0.1 * budget

    def _nearest_residual_mib(self, gpu: int, features: MemoryFeatures) -> float:
        """Return the residual of the most similar trial, plus an allowance for a larger batch.

        Trials that filled the context count only if there are no others, as in a ladder.
        """
        measured = self._measured[gpu]
        unfilled = [residual for residual in measured if not residual.full_context] or measured
        if not self._limits.metered[gpu]:
            usual, per_token = 0.0, 0.0
        else:
            usual, per_token = _DEFAULT_OVERHEAD_MIB, _POOL_MIB_PER_TOKEN
        if not unfilled:
            return usual + per_token * max(0, features.ubatch - _DEFAULT_UBATCH)
        nearest = min(unfilled, key=lambda r: (r.features.distance(features), -r.mib))
        return nearest.mib + per_token * max(0, features.ubatch - nearest.features.ubatch)

    def _residuals(self, gpu: int, features: MemoryFeatures) -> list[_Residual]:
        """Return the residuals of the full-context trials and OOMs that apply to these features."""
        measured = self._measured[gpu]
        full_context = [r for r in measured if r.full_context]
        filled = [r for r in full_context if r.features.attention == features.attention]
        known = any(r.features == features for r in measured)

        def applies(oom: _Residual) -> bool:
            alike = oom.features.attention == features.attention
            if oom.features.split_mode != features.split_mode:
                return False
            if oom.full_context:
                return alike and not filled
            needs_as_much = features.ubatch >= oom.features.ubatch and (alike or oom.at_load)
            return oom.features == features or (needs_as_much and not known)

        return filled + [oom for oom in self._ooms[gpu] if applies(oom)]

    def _record(self, trial: Trial) -> None:
        """Record a trial's residuals: from its measured peaks, or from its OOM."""
        features, full_context = MemoryFeatures.of(trial.params), _filled_context(trial)
        # Pools reach their size in the first full batch, so an earlier peak would mislead.
        complete = (trial.samples or trial.full_context) and trial.status in (
            Status.OK,
            Status.PRUNED,
            Status.OVER_LIMIT,
        )
        for gpu, peak in enumerate(trial.vram):
            if complete and peak.own and trial.estimate.gpus[gpu]:
                residual = peak.own - trial.estimate.gpus[gpu]
                self._measured[gpu].append(_Residual(features, residual, full_context))
                if peak.source == "driver" and peak.free is not None:
                    self._free_mib[gpu] = peak.free + peak.own
        if trial.status is Status.OOM and trial.shortage and trial.shortage.place == "gpu":
            gpu = self._exhausted_gpu(trial, trial.shortage.gpu)
            repeats = sum(oom.features == features for oom in self._ooms[gpu])
            needed = self._free_mib[gpu] * (1 + _OOM_EXCESS_SHARE * 2**repeats)
            residual = needed - trial.estimate.gpus[gpu]
            self._ooms[gpu].append(_Residual(features, residual, full_context, not trial.boot_s))

    def _exhausted_gpu(self, trial: Trial, number: int | None) -> int:
        """Return the index of the GPU that the log named, or of the one with least to spare."""
        if number is not None:
            return self._numbers.index(number)
        spare = [
            free - used for free, used in zip(self._free_mib, trial.estimate.gpus, strict=True)
        ]
        return spare.index(min(spare))
