"""What to expect of vLLM's configurations before any trial has measured them."""

import math
from collections.abc import Sequence
from itertools import product

from tuner.engines.base import Expectation, Plan, Planner
from tuner.engines.vllm.knobs import (
    KNOBS,
    LAYOUT,
    SIZES,
    count_of,
    devices_used,
    is_compiled,
    kv_cache,
)
from tuner.engines.vllm.rules import VllmSpace
from tuner.records import Candidate, Params, Trial, Value
from tuner.regression import Linear, Tail, Term
from tuner.space.knobs import AUTO, Prior
from tuner.space.search_space import Identity, Point

_GPU_MIB_S, _CPU_MIB_S, _PREFILL_SPEED_UP = 400_000, 30_000, 40
"""Only rough speeds, for the time of a trial. The first trial sets their level."""
_CLIFF = Tail(0.03, -0.4, 0.5)
_UNKNOWN_KNOB = Prior(decode=(0, 0.05), prefill=(0, 0.1))
_COUNTS = ("tp", "pp", "dp", "batchTokens", "maxSeqs")
"""The knobs whose prior is for each doubling."""
_GROSS_KL = 0.1
"""Beyond this a kernel is wrong. Less may be one configuration's rounding."""
_ROUNDING_CHANGES: Params = {"batchTokens": 96, "maxSeqs": 96}
"""A prompt is then read in other pieces, which alters only how sums are rounded."""


class VllmPriors:
    """The `Priors` of one job's search space."""

    def __init__(self, space: VllmSpace, planner: Planner, weights_mib: float) -> None:
        self._space, self._planner = space, planner
        self._decode = math.log((_GPU_MIB_S if space.context.gpus else _CPU_MIB_S) / weights_mib)
        self._expected: dict[Identity, Expectation] = {}

    def expect(self, params: Params) -> Expectation:
        if (identity := self._space.identity(params)) not in self._expected:
            prefill = self._decode + math.log(_PREFILL_SPEED_UP)
            speeds = Expectation(Linear(self._decode, {}), Linear(prefill, {}))
            for name, value in self._departures(params).items():
                self._add_effect(speeds, name, value, params)
            self._expected[identity] = speeds
        return self._expected[identity]

    def _departures(self, params: Params) -> Params:
        effect, usual = self._space.effect(params), self._space.stated({})
        return {k: v for k, v in effect.items() if isinstance(v, Value) and v != usual.get(k)}

    def _add_effect(self, speeds: Expectation, name: str, value: Value, params: Params) -> None:
        spec, context = KNOBS.specs.get(name), self._space.context
        prior = spec.prior(context, value) if spec else _UNKNOWN_KNOB
        is_count = name in _COUNTS
        steps = math.log2(int(value) / count_of(context.build_defaults, name)) if is_count else 1
        for index, (speed, normal) in enumerate(
            zip(speeds, (prior.decode, prior.prefill), strict=True)
        ):
            if normal:
                mean, sd = normal
                speed.mean += steps * mean
                # Each value has an effect of its own, and a count also follows a trend.
                speed.loadings[Term((name, value, index), sd / 2 if is_count else sd, _CLIFF)] = 1
                if is_count:
                    speed.loadings[Term((name, index), sd)] = steps
        for other, sd in prior.depends_on.items():
            if params.get(other):
                speeds.decode.loadings[Term((name, "with", other), sd)] = steps

    def moves(self) -> list[Point]:
        """Return each value alone, and each layout and graphs with what makes room for them."""
        choices = self._space.choices
        alone: list[Point] = [{k: v} for k in choices if k not in LAYOUT for v in choices[k]]
        graphs: list[Point] = [{}, {"eager": False} if "eager" in choices else {}]
        roomier = {name: AUTO for name in SIZES if AUTO in choices.get(name, ())}
        fewest = min(filter(None, choices.get("maxSeqs", ())), default=None)
        rooms: list[Point] = [{}, roomier, {**roomier, "maxSeqs": fewest} if fewest else {}]
        together = ({**a, **b, **c} for a, b, c in product(self._layouts(), graphs, rooms))
        every = [*alone, *together, *self._combinations("specMethod", "specTokens")]
        return list({repr(move): move for move in every}.values())

    def memory_trades(
        self, planner: Planner, centre: Point, trials: Sequence[Trial]
    ) -> list[Point]:
        """Return the layouts and savings that fit, the mildest first, and then the nearest."""
        ranked, refusals = [], [trial for trial in trials if trial.refused]
        savings = self._combinations("eager", "kvDtype", "maxSeqs", *SIZES)
        for layout, saving in product(self._layouts(), savings):
            choices = self._space.normalize({**centre, **layout, **saving})
            if choices and not self.refusal_of(choices, refusals):
                harm = (-min(kv_cache(choices).bits), not is_compiled(choices))
                size = (devices_used(choices), count_of(choices, "pp"), len(choices))
                ranked.append(
                    ((planner.place(choices).excess_mib, harm, size), {**layout, **saving})
                )
        return [move for _, move in sorted(ranked, key=lambda entry: entry[0])]

    def ways_to_make_room(self) -> list[dict[str, Params]]:
        pinned = [name for name in SIZES if self._space.pins.get(name, AUTO) != AUTO]
        return [
            {"the size of the KV cache left to tune": dict.fromkeys(pinned, AUTO)},
            {"an fp8 KV cache (-- --kv-cache-dtype fp8)": {"kvDtype": "fp8"}},
        ]

    def refusal_of(self, params: Params, trials: Sequence[Trial]) -> Trial | None:
        """Return the trial that showed some of the params' values to be unusable, if one did.

        The user's own settings are judged only by their own trials.
        """
        stated, baseline = self._space.stated(params), self._space.baseline
        is_own = baseline and self._space.is_alike(params, baseline)
        if is_own and self._space.context.settings.baseline:
            return None
        for trial in trials:
            is_slight = trial.drifted_from and (trial.kl or _GROSS_KL) < _GROSS_KL
            rules_out_others = trial.refused and (not is_slight or "kvDtype" in trial.refused)
            if rules_out_others and trial.refused.items() <= stated.items():
                return trial
        return None

    def has_unused_knob(self, candidate: Candidate, trials: Sequence[Trial], kept: Params) -> bool:
        method = candidate.params.get("specMethod")
        if method in (None, kept.get("specMethod"), self._space.pins.get("specMethod")):
            return False
        timed = [t for t in trials if t.samples and t.params.get("specMethod") == method]
        return bool(timed) and not any(trial.gained_from_drafting for trial in timed)

    def reference_choices(self, like: Candidate, ctx: int) -> Params:
        """Return eager mode with the model's own cache, in the baseline's layout if that fits.

        The layout that is to be checked may itself be what is wrong.
        """
        own = {k: v for k, v in self._space.defaults.items() if k not in KNOBS.specs}

        def plain(source: Params) -> Params:
            layout = {name: source[name] for name in LAYOUT if name in source}
            choices = self._space.normalize({**own, **layout, "eager": True, "ctx": ctx})
            assert choices
            return choices

        as_baseline = plain(self._space.baseline or like.params)
        return plain(like.params) if self._planner.place(as_baseline).excess_mib else as_baseline

    def is_plain(self, candidate: Candidate, like: Candidate) -> bool:
        return self._space.is_alike(candidate.params | {"ctx": 1}, self.reference_choices(like, 1))

    def noise_floor_plan(self, planner: Planner, plain: Params, like: Candidate) -> Plan:
        return planner.place(plain | _ROUNDING_CHANGES)

    def _layouts(self) -> list[Point]:
        """Return the valid layouts, one for each way in which they differ."""
        space, valid = self._space, dict[Identity, Point]()
        for layout in self._combinations(*LAYOUT):
            if params := space.normalize({**space.pins, **layout}):
                valid.setdefault(space.identity(params), layout)
        return list(valid.values())

    def _combinations(self, *names: str) -> list[Point]:
        """Return every combination of the values of those of the knobs that are searched."""
        searched = [name for name in names if name in self._space.choices]
        combined = product(*(self._space.choices[name] for name in searched))
        return [dict(zip(searched, values, strict=True)) for values in combined]
