"""A search space on one machine for one model: which points are valid, and which are the same."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, product

from tuner.errors import BadInput
from tuner.records import Gpu, Params, Value
from tuner.space.knobs import ALL_LAYERS, AUTO, BUILTINS, PACKED, Knob, Space, kv_bits
from tuner.space.layers import layer_counts, parse_shares

Point = Mapping[str, Value | None]
Identity = frozenset[tuple[str, object]]

PLACEMENT_KNOBS = ("tensorSplit", "ngl", "nCpuMoe", "nCpuFfn")
"""Knobs whose `auto` is solved for each candidate by the memory plan."""
_NEIGHBOURS_EXAMINED = 5000


@dataclass(frozen=True)
class Setting:
    """What the meaning of a knob depends on."""

    total_ctx: int
    layers: int
    has_experts: bool
    gpus: Sequence[Gpu]
    cores: int
    threads: int
    defaults: Params
    """The build's value for each knob that it has and that has a default."""

    def gives_effect_to(self, knob_name: str) -> bool:
        if knob_name in ("devices", "splitMode", "tensorSplit"):
            return len(self.gpus) > 1
        if knob_name in ("nCpuMoe", "moeCacheMib", "nCpuFfn"):
            return bool(self.gpus) and self.has_experts == (knob_name != "nCpuFfn")
        return bool(self.gpus) or knob_name != "ngl"


class Grid:
    def __init__(self, space: Space, setting: Setting) -> None:
        self.setting = setting
        knobs = [knob for knob in space.values() if setting.gives_effect_to(knob.name)]
        for knob in knobs:
            self._check_gpus(knob)
        values = {knob.name: self._expand(knob) for knob in knobs}
        self.choices = {name: options for name, options in values.items() if len(options) > 1}
        self.pins = {name: options[0] for name, options in values.items() if len(options) == 1}
        self.stock = self._stock()
        """The build's defaults, but for the pinned knobs."""

    def settle(self, point: Point) -> Params | None:
        """The point as a configuration that the server can run, or None if it is invalid."""
        params = {name: value for name, value in point.items() if value is not None}
        self._settle_gpus(params)
        if self._settle_batches(params) and self._settle_attention(params):
            shares = parse_shares(params.get("tensorSplit"))
            if shares is None or len(shares) == len(self.gpus_of(params)):
                return params
        return None

    def effect(self, params: Params) -> dict[str, object]:
        """What the server will do with the params, after its defaults and its silent clamps."""
        known = self.setting.defaults | {k: v for k, v in params.items() if v is not False}
        known.pop("noMmap", None)
        known.setdefault("tb", known["t"])
        known["b"] = min(int(known["b"]), self.setting.total_ctx)
        known["ub"] = min(int(known["ub"]), int(known["b"]))
        # Where auto resolves to off, forcing it on only moves attention to the CPU.
        if known.get("flashAttn") == AUTO:
            known["flashAttn"] = "on"
        known["devices"] = ",".join(str(gpu.number) for gpu in self.gpus_of(params))
        for name, extra in (("ngl", 1), ("nCpuMoe", 0), ("nCpuFfn", 0)):
            if isinstance(count := known.get(name), int):
                known[name] = min(count, self.setting.layers + extra)
        return {**known, **self._split_effect(known)}

    def identity(self, params: Params) -> Identity:
        """Equal for configurations that make the server do the same thing."""
        return frozenset(self.effect(params).items())

    def point_of(self, params: Params) -> dict[str, Value | None]:
        """The value of each searched knob that has the params' effect, where there is one."""
        effect = self.effect(params)
        point = {}
        for name, options in self.choices.items():
            stated = params.get(name, self.setting.defaults.get(name))
            for value in sorted(options, key=lambda option: option != stated):
                varied = {k: v for k, v in {**params, name: value}.items() if v is not None}
                if self.effect(varied).get(name) == effect.get(name):
                    point[name] = value
                    break
        return point

    def around(self, params: Params) -> dict[str, Value | None]:
        """The point of the space that is closest to the params."""
        firsts = {name: options[0] for name, options in self.choices.items()}
        return {**self._solved(), **self.pins, **firsts, **self.point_of(params)}

    def outward_from(self, point: Point) -> Iterator[Params]:
        """Valid configurations: the point itself, then those one knob away, then two."""
        varied = (
            {**point, **dict(zip(names, values, strict=True))}
            for distance in range(len(self.choices) + 1)
            for names in combinations(self.choices, distance)
            for values in product(*([v for v in self.choices[n] if v != point[n]] for n in names))
        )
        for candidate in islice(varied, _NEIGHBOURS_EXAMINED):
            if (params := self.settle(candidate)) is not None:
                yield params

    def gpus_of(self, params: Params) -> list[Gpu]:
        """The GPUs that the params use, in the server's order."""
        if "devices" not in params:
            return list(self.setting.gpus)
        by_number = {str(gpu.number): gpu for gpu in self.setting.gpus}
        return [by_number[number] for number in str(params["devices"]).split(",")]

    def _stock(self) -> Params:
        stock = self.settle({**self._solved(), **self.pins})
        if stock is None or next(self.outward_from(self.around(stock)), None) is None:
            pinned = ", ".join(f"{k}={v}" for k, v in self.pins.items() if v not in (None, AUTO))
            raise BadInput(
                f"No valid configuration is left by the search space and its pins ({pinned}).",
                "ub must not exceed b, a quantized ctv or splitMode tensor needs flashAttn on, "
                "and tensorSplit needs one share for each GPU.",
            )
        return stock

    def _solved(self) -> Params:
        """Placement is always stated, so that the server never chooses it at launch."""
        if not self.setting.gpus:
            return {"ngl": 0}
        names = ["tensorSplit", "ngl", *({"nCpuMoe"} & self.setting.defaults.keys())]
        return {name: AUTO for name in names if self.setting.gives_effect_to(name)}

    def _check_gpus(self, knob: Knob) -> None:
        numbers = [str(gpu.number) for gpu in self.setting.gpus]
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

    def _expand(self, knob: Knob) -> tuple[Value | None, ...]:
        if AUTO not in knob.values or knob.name not in BUILTINS:
            return knob.values
        automatic = self._automatic(knob.name)
        values = (each for v in knob.values for each in (automatic if v == AUTO else [v]))
        return tuple(dict.fromkeys(values))

    def _automatic(self, name: str) -> Sequence[Value | None]:
        gpus, threads = self.setting.gpus, self.setting.threads
        cores = min(self.setting.cores, threads)
        if name == "t":
            counts = {max(1, cores // 2), max(1, cores * 3 // 4), cores, threads}
            return [None, *sorted(counts - {self.setting.defaults["t"]})]
        if name == "tb":
            return [None, *sorted({cores, threads})]
        if name == "devices":
            return [None, *_gpu_subsets(gpus)]
        unlike = len({gpu.device.description for gpu in gpus}) > 1
        return [AUTO, PACKED] if name == "tensorSplit" and unlike else [AUTO]

    def _settle_gpus(self, params: Params) -> None:
        if len(self.gpus_of(params)) < 2:
            params.pop("splitMode", None)
        if len(self.gpus_of(params)) < 2 or params.get("splitMode") == "none":
            params.pop("tensorSplit", None)
        else:
            params.setdefault("tensorSplit", AUTO)
        params.setdefault("ngl", AUTO if self.setting.gpus else 0)

    def _settle_batches(self, params: Params) -> bool:
        ubatch = int(params.get("ub", 0))
        if ubatch <= int(params.get("b", self.setting.defaults["b"])):
            return True
        allowed = self.choices.get("b", (self.pins.get("b"),))
        larger = [int(b or ubatch) for b in allowed if int(b or ubatch) >= ubatch]
        if larger:
            params["b"] = min(larger)
        return bool(larger)

    def _settle_attention(self, params: Params) -> bool:
        if kv_bits(params.get("ctv", "f16")) >= 16 and params.get("splitMode") != "tensor":
            return True
        if params.get("flashAttn") == "off" or "flashAttn" not in self.setting.defaults:
            return False
        params["flashAttn"] = "on"
        return True

    def _split_effect(self, known: Params) -> dict[str, object]:
        shares, ngl = parse_shares(known.get("tensorSplit")), known.get("ngl", ALL_LAYERS)
        if shares is None:
            return {}
        if known.get("splitMode", "layer") == "layer" and isinstance(ngl, int):
            return {"tensorSplit": layer_counts(self.setting.layers, ngl, shares)}
        return {"tensorSplit": tuple(round(share / sum(shares), 4) for share in shares)}


def _gpu_subsets(gpus: Sequence[Gpu]) -> list[str]:
    """Fewer GPUs, which spares transfers or a slow card; and unlike cards the other way round."""
    largest_first = sorted(gpus, key=lambda gpu: -gpu.device.total_mib)
    subsets = [largest_first[:count] for count in (1, 2, 4, len(gpus) - 1) if count < len(gpus)]
    kinds = dict.fromkeys(gpu.device.description for gpu in gpus)
    if len(kinds) > 1:
        subsets += [[gpu for gpu in gpus if gpu.device.description == kind] for kind in kinds]
        subsets.append(list(reversed(gpus)))
    return list(dict.fromkeys(",".join(str(gpu.number) for gpu in subset) for subset in subsets))
