"""What to expect of llama.cpp's configurations before any trial has measured them."""

from collections.abc import Sequence
from itertools import product

from tuner.engines.base import Expectation, Plan, Planner
from tuner.engines.llamacpp.knobs import DEFAULTS, PACKED, PLACEMENT_KNOBS, kv_bits, kv_cache
from tuner.engines.llamacpp.rules import LlamaSpace, parse_shares
from tuner.engines.llamacpp.speed import Speed
from tuner.records import Candidate, Params, Status, Trial, Value
from tuner.space.knobs import AUTO
from tuner.space.search_space import Identity, Point

_ATTENTION = ("flashAttn", "ctk", "ctv")
_TOGETHER = (
    ("specType", "draftMax"),
    ("devices", "tensorSplit"),
    ("moeCacheMib", "moeCacheCpuShare"),
    ("t", "tb"),
)
"""In each pair, the first can lose with the second at its default, and win with another value."""
_MAX_BATCH_SIZES = 8
_ROUNDING_CHANGES: Params = {"ub": 128, "flashAttn": "off"}
"""Changes that only alter rounding: they compute the same sums with other kernels."""
_KEPT_IN_THE_REFERENCE = ("t", "tb", "numa", "loadMode")


class LlamaPriors:
    """The `Priors` of one job's search space."""

    def __init__(self, space: LlamaSpace, speed: Speed) -> None:
        self._space = space
        self._speed = speed
        self._gpus = space.context.gpus
        self._expected: dict[Identity, Expectation] = {}

    def expect(self, params: Params) -> Expectation:
        if (identity := self._space.identity(params)) not in self._expected:
            self._expected[identity] = self._speed.expect(params)
        return self._expected[identity]

    def moves(self) -> list[Point]:
        choices, moves = self._space.choices, self._attention_moves()
        moves += [{k: v} for k, values in choices.items() if k not in _ATTENTION for v in values]
        for names in _TOGETHER:
            pairs = product(*(choices.get(name, ()) for name in names))
            moves += [dict(zip(names, values, strict=True)) for values in pairs]
        return moves

    def memory_trades(
        self, planner: Planner, centre: Point, trials: Sequence[Trial]
    ) -> list[Point]:
        """Return batch sizes and KV cache types, ranked by how much memory they save.

        Of several that save the same, only the mildest is listed.
        """
        space, ranked = self._space, []
        refusals = [trial for trial in trials if trial.refused]
        sizes = space.choices.get("ub", ())
        batches = [{"ub": ub} for ub in sizes[:: 1 + len(sizes) // _MAX_BATCH_SIZES]] or [{}]
        for batch, attention in product(batches, self._attention_moves()):
            move = {**batch, **attention}
            choices = space.normalize({**centre, **move})
            if choices and not self.refusal_of(choices, refusals):
                plan, stated = planner.place(choices, roughly=True), space.stated(choices)
                # Without a GPU there is nothing to keep on it, and the trade is for host RAM.
                need = self._overflow(plan) if self._gpus else (plan.estimate.host,)
                cache, ub_gap = kv_cache(stated), abs(int(stated["ub"]) - int(DEFAULTS["ub"]))
                cost = (cache.is_lossy, stated.get("flashAttn") == "off", ub_gap, -sum(cache.bits))
                ranked.append(((plan.excess_mib, *need), cost, move))
        best: dict[tuple[float, ...], Point] = {}
        for outcome, _, move in sorted(ranked, key=lambda entry: entry[:2]):
            best.setdefault(outcome, move)
        moves = list(best.values())
        safe = [move for move in moves if not kv_cache({**centre, **move}).is_lossy]
        # Types below 8 bits may well fail the output check, so one is enough, and it is not first.
        if moves and moves[0] not in safe:
            safe.insert(1, moves[0])
        return safe

    def ways_to_make_room(self) -> list[dict[str, Params]]:
        caches: dict[str, Params] = {
            f"a {kind} KV cache (-- -ctk {kind} -ctv {kind})": {"ctk": kind, "ctv": kind}
            for kind in ("q8_0", "q4_0")
        }
        if not self._space.context.has_kv_cache:
            caches = {}
        if self._space.defaults["ngl"] in (AUTO, 0):
            return [caches]
        return [caches, {"ngl left to tune": {"ngl": AUTO}}]

    def refusal_of(self, params: Params, trials: Sequence[Trial]) -> Trial | None:
        """Return the trial that showed some of the params' values to be unusable, if one did.

        A KV cache type that damages the output rules out every type with no more bits. A batch that
        is too small for an image rules out every smaller one.
        """
        stated = self._space.stated(params)
        for trial in trials:
            if trial.refused and trial.refused.items() <= stated.items():
                return trial
            if trial.refused.keys() == {"ub"} and int(stated["ub"]) < int(trial.refused["ub"]):
                return trial
            lossy = trial.refused if trial.status is Status.BAD_OUTPUT else {}
            if lossy and all(kv_bits(stated[k]) <= kv_bits(kind) for k, kind in lossy.items()):
                return trial
        return None

    def has_unused_knob(self, candidate: Candidate, trials: Sequence[Trial], kept: Params) -> bool:
        added = {
            name: value
            for name, value in candidate.params.items()
            if value and value not in (kept.get(name), self._space.pins.get(name))
        }
        if drafter := added.get("specType"):
            timed = [t for t in trials if t.samples and t.params.get("specType") == drafter]
            if timed and not any(trial.gained_from_drafting for trial in timed):
                return True
        return "moeCacheMib" in added and not candidate.estimate.offloaded

    def reference_choices(self, like: Candidate, ctx: int) -> Params:
        """Return the reference: the plainest configuration on the same devices as `like`.

        The user's own flags stay, since one such as RoPE scaling changes the output on purpose.
        """
        defaults, specs = self._space.defaults, self._space.table.specs
        point: dict[str, Value | None] = {
            k: v for k, v in defaults.items() if k not in specs or k in _KEPT_IN_THE_REFERENCE
        }
        if "nCpuMoe" in defaults:
            point["nCpuMoe"] = AUTO
        point |= {**kv_cache({}).types, "devices": like.params.get("devices"), "ctx": ctx}
        plain = self._space.normalize(point)
        assert plain
        return plain

    def is_plain(self, candidate: Candidate, like: Candidate) -> bool:
        plain = self._space.identity(self.reference_choices(like, ctx=0))
        differing = {name for name, _ in plain ^ self._space.identity(candidate.params)}
        return differing <= {"ctx", *PLACEMENT_KNOBS, *_KEPT_IN_THE_REFERENCE}

    def noise_floor_plan(self, planner: Planner, plain: Params, like: Candidate) -> Plan:
        """Return the plain choices with changes that alter only their rounding.

        The model is placed as in `like` if that fits, since the device changes rounding too.
        """
        changed = plain | _ROUNDING_CHANGES
        if self._space.context.least_batch_tokens:  # A smaller batch would refuse the inputs.
            changed["ub"] = self._space.stated(plain)["ub"]
        placing = (*PLACEMENT_KNOBS, "overrideTensor")
        plan = planner.place(changed | {k: v for k, v in like.params.items() if k in placing})
        if plan.excess_mib or like.params.get("splitMode", "layer") != "layer":
            return planner.place(changed)
        return plan

    def _overflow(self, candidate: Candidate) -> tuple[float, ...]:
        """Return the MiB on the CPU, and the other cards' share if the largest is filled first."""
        rooms = [self._space.context.room_gib(gpu) for gpu in self._space.gpus_of(candidate.params)]
        packed = candidate.choices.get("tensorSplit") == PACKED and rooms[0] == max(rooms)
        shares = parse_shares(candidate.params["tensorSplit"]) if packed else None
        return candidate.estimate.offloaded, 1 - shares[0] / sum(shares) if shares else 0

    def _attention_moves(self) -> list[Point]:
        """Return the combinations of flash attention and KV cache types to try.

        Most GPU builds have no flash attention kernel for K and V of different types.
        """
        names = [name for name in _ATTENTION if name in self._space.choices]
        moves: list[Point] = []
        for values in product(*(self._space.choices[name] for name in names)):
            move = dict(zip(names, values, strict=True))
            both_free = {"ctk", "ctv"} <= move.keys()
            if not both_free or move["ctk"] == move["ctv"] or move.get("flashAttn") == "off":
                moves.append(move)
        return moves
