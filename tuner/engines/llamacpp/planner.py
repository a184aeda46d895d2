"""Turning a point of the search space into a configuration that should fit."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tuner.engines.base import HOST_RAM, Plan
from tuner.engines.llamacpp import solver
from tuner.engines.llamacpp.calibration import MemoryCalibration
from tuner.engines.llamacpp.footprint import Layout, gpu_usage_mib, host_usage_mib
from tuner.engines.llamacpp.knobs import ALL_LAYERS, PACKED, PLACEMENT_KNOBS
from tuner.engines.llamacpp.memory import NO_PIPELINE, Memory
from tuner.engines.llamacpp.rules import LlamaSpace, format_shares
from tuner.gpu.memory import Limits
from tuner.records import Estimate, Params, Trial
from tuner.space.knobs import AUTO

_REFINEMENTS = 4
_SOLVED_KNOBS = (*PLACEMENT_KNOBS, *NO_PIPELINE)


class LlamaPlanner:
    """The `Planner` of one job. Its answers depend only on its arguments and on `history`."""

    def __init__(
        self, space: LlamaSpace, memory: Memory, limits: Limits, history: Sequence[Trial]
    ) -> None:
        self._space = space
        self._memory = memory
        self._limits = limits
        self._memory_knobs = (*memory.sizing_knobs, *PLACEMENT_KNOBS)
        numbers = [gpu.number for gpu in space.context.gpus]
        self._calibration = MemoryCalibration(limits, numbers, list(history))
        self._solved: dict[object, Plan] = {}
        """The best plan known for each set of the knobs that bear on memory."""

    def place(self, choices: Params, *, roughly: bool = False) -> Plan:
        """Return the placement that keeps the most on the GPUs, or else is closest to fitting."""
        key = tuple(map(choices.get, self._memory_knobs))
        if not (roughly and key in self._solved):
            self._solved[key] = self._best_placement(choices, roughly=roughly)
        plan = self._solved[key]
        params = {k: v for k, v in choices.items() if k not in _SOLVED_KNOBS or k in plan.params}
        params |= {k: v for k, v in plan.params.items() if k in _SOLVED_KNOBS}
        return plan.model_copy(update={"params": params, "choices": choices})

    def _best_placement(self, choices: Params, *, roughly: bool) -> Plan:
        plan = self._place(choices, roughly=roughly, optimistic=False)
        if plan.estimate.offloaded and self._fits_without_pipeline(choices):
            whole = self._place(choices | NO_PIPELINE, roughly=roughly, optimistic=False)
            if not (whole.estimate.offloaded or whole.excess_mib):
                return whole
        return plan

    def borderline_plan(self, choices: Params) -> Plan | None:
        """Return a plan with the whole model on the GPUs, if it misses by too little to judge."""
        footprint, constraints = self._memory.footprint(choices), solver.Constraints.of(choices)
        whole = replace(constraints, ngl=ALL_LAYERS, n_cpu_ffn=0)
        if not solver.solve(footprint, whole, self._room_mib(choices, optimistic=True)):
            return None
        plan = self._place(choices, roughly=False, optimistic=True)
        return plan if plan.excess_mib and not plan.estimate.offloaded else None

    def default_placement(self) -> Plan | None:
        if not (params := self._idle_fit(as_baseline=True)):
            return None
        plan = self.assess(params, self._space.baseline or self._space.defaults)
        update: dict[str, object] = {"by_engine": True}
        allowance_mib = self._calibration.batch_allowance_mib(params)
        if plan.limit != HOST_RAM and plan.excess_mib <= allowance_mib:
            update |= {"excess_mib": 0, "worth_a_trial": True}
        return plan.model_copy(update=update)

    def fit(self) -> Params | None:
        if self._memory.shares_gpus:
            return self._idle_fit(as_baseline=False)
        return self._fit(as_baseline=False)

    def assess(self, params: Params, choices: Params, *, roughly: bool = False) -> Plan:
        """Predict the memory of a configuration that has nothing left to solve."""
        rough = self._rough_estimate(params)
        exact = None if roughly else self._memory.refine(params, rough)
        estimate, calibration, gpus = exact or rough, self._calibration, self._space.context.gpus
        predicted = [0.0] * len(gpus)
        excesses = []
        for gpu in self._gpu_indices(params):
            predicted[gpu] = estimate.gpus[gpu] + calibration.correction_mib(gpu, params)
            uncertainty = calibration.uncertainty_mib(gpu, params, exact=exact is not None)
            over = predicted[gpu] - calibration.budget_mib(gpu)
            excesses.append((over > uncertainty, over, f"GPU {gpus[gpu].number}"))
        shared = sum(
            max(0, mib - gpu.carve_out_mib)
            for mib, gpu in zip(predicted, gpus, strict=True)
            if gpu.unified
        )
        over = estimate.host + shared - calibration.host_budget_mib()
        ruled_out, excess, limit = max([*excesses, (over > 0, over, HOST_RAM)])
        return Plan(
            params=params,
            choices=choices,
            estimate=estimate,
            predicted_vram_mib=[round(mib) for mib in predicted],
            excess_mib=max(0, math.ceil(excess)),
            limit=limit,
            worth_a_trial=not ruled_out,
        )

    def _place(self, choices: Params, *, roughly: bool, optimistic: bool) -> Plan:
        """Solve the placement on the quick estimate, then again as llama-fit-params corrects it.

        An optimistic placement may exceed each budget by the prediction's uncertainty.
        """
        footprint, constraints = self._memory.footprint(choices), solver.Constraints.of(choices)
        used = self._gpu_indices(choices)
        room = self._room_mib(choices, optimistic=optimistic)
        plans: dict[Layout, Plan] = {}
        errors = [0.0] * len(used)
        for _ in range(_REFINEMENTS):
            budgets = [mib - error for mib, error in zip(room, errors, strict=True)]
            layout = solver.solve(footprint, constraints, budgets)
            layout = layout or solver.closest(footprint, constraints, budgets)
            if layout in plans:
                break
            plan = self.assess(self._solved_params(choices, layout), choices, roughly=roughly)
            plans[layout] = plan
            rough = self._rough_estimate(plan.params)
            found = [plan.estimate.gpus[gpu] - rough.gpus[gpu] for gpu in used]
            # Once a layout has overflowed, errors only grow, or two layouts could alternate.
            overflowed = any(each.excess_mib for each in plans.values()) and len(plans) > 1
            errors = list(map(max, errors, found)) if overflowed else found

        def rank(plan: Plan) -> tuple[float, float]:
            excess = 0 if optimistic and plan.worth_a_trial else plan.excess_mib
            return excess, plan.estimate.offloaded

        return min(reversed(plans.values()), key=rank)

    def _fits_without_pipeline(self, choices: Params) -> bool:
        """Return True if only a pipeline's copies keep the model from fitting whole.

        Leaving anything on the CPU would end the pipeline too, and cost more.
        """
        constraints = solver.Constraints.of(choices)
        if constraints.ngl is not None or constraints.n_cpu_ffn:
            return False
        if not self._memory.footprint(choices).scratch.pipelined:
            return False
        footprint = self._memory.footprint(choices | NO_PIPELINE)
        whole = replace(constraints, ngl=ALL_LAYERS, n_cpu_ffn=0)
        return solver.solve(footprint, whole, self._room_mib(choices)) is not None

    def _idle_fit(self, *, as_baseline: bool) -> Params | None:
        """Return llama.cpp's placement as it was before any trial, while the GPUs were idle."""
        if as_baseline not in self._memory.idle_fits:
            planner = LlamaPlanner(self._space, self._memory, self._limits, [])
            self._memory.idle_fits[as_baseline] = planner._fit(as_baseline=as_baseline)
        return self._memory.idle_fits[as_baseline]

    def _fit(self, *, as_baseline: bool) -> Params | None:
        """Return the baseline or the defaults as --fit places them, or None if it cannot."""
        space = self._space
        choices = space.baseline if as_baseline and space.baseline else space.defaults
        pinned = any(choices.get(name, AUTO) not in (AUTO, 0) for name in PLACEMENT_KNOBS)
        if pinned or choices["ngl"] != AUTO or "overrideTensor" in choices:
            return None
        open_choices = {k: v for k, v in choices.items() if k not in PLACEMENT_KNOBS}
        room, params = self._room_mib(choices), None
        # The baseline gives way to the user's limits, but not to a guess about its batch size.
        guess = self._calibration.batch_allowance_mib(choices) if as_baseline else 0
        room = [mib + guess for mib in room]
        for _ in range(_REFINEMENTS):  # The tool's count can differ from ours by a little.
            if not (placement := self._memory.fit(open_choices, room, as_baseline=as_baseline)):
                break
            params = open_choices | placement
            if (excess := self.assess(params, choices).excess_mib - guess) <= 0:
                break
            room = [mib - excess for mib in room]
        return params

    def _room_mib(self, params: Params, *, optimistic: bool = False) -> list[float]:
        """Return the memory that each GPU in use has for the server's buffers."""
        calibration = self._calibration
        return [
            calibration.budget_mib(gpu)
            - calibration.correction_mib(gpu, params)
            + (calibration.uncertainty_mib(gpu, params, exact=True) if optimistic else 0)
            for gpu in self._gpu_indices(params)
        ]

    def _gpu_indices(self, params: Params) -> list[int]:
        """Return the index, among the run's GPUs, of each GPU that holds part of the model."""
        return [self._space.context.gpus.index(gpu) for gpu in self._space.gpus_in_use(params)]

    def _rough_estimate(self, params: Params) -> Estimate:
        footprint, used = self._memory.footprint(params), self._gpu_indices(params)
        layout = solver.stated_layout(footprint, params, len(used))
        by_gpu = dict(zip(used, gpu_usage_mib(footprint, layout), strict=True))
        return Estimate(
            gpus=[round(by_gpu.get(gpu, 0), 2) for gpu in range(len(self._space.context.gpus))],
            host=round(host_usage_mib(footprint, layout), 2),
            offloaded=round(footprint.offloaded_mib(layout.ngl, layout.n_cpu_ffn), 2),
        )

    def _solved_params(self, choices: Params, layout: Layout) -> Params:
        """Return the choices with each automatic placement knob set from the layout."""
        params = dict(choices)
        if params["ngl"] == AUTO:
            params["ngl"] = ALL_LAYERS if layout.ngl > self._space.context.layers else layout.ngl
        for name in ("nCpuMoe", "nCpuFfn"):
            if params.get(name) == AUTO:
                params[name] = layout.n_cpu_ffn
            if params.get(name) == 0:
                del params[name]
        if params.get("tensorSplit") in (AUTO, PACKED):
            footprint = self._memory.footprint(choices)
            shares = layout.tensor_shares or footprint.shares_for(layout.ngl, layout.counts)
            params["tensorSplit"] = format_shares(shares if any(shares) else [1] * len(shares))
        return params
