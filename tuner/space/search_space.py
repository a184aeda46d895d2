"""A search space for one job: which of its points are valid, and which are the same."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice, product

from tuner.errors import BadInput
from tuner.records import Params, Value
from tuner.space.knobs import AUTO, Knob, Knobs, KnobTable, SpaceContext

Point = Mapping[str, Value | None]
"""A value for each of some knobs. None leaves the knob unset."""
Identity = frozenset[tuple[str, object]]
Conflict = tuple[tuple[str, ...], str]
"""The knobs that break a rule, and the rule."""

_NEIGHBOURS_EXAMINED = 5000


class SearchSpace(ABC):
    """The knobs that a job searches, and those that it pins. An engine supplies their rules."""

    def __init__(self, knobs: Knobs, context: SpaceContext, table: KnobTable) -> None:
        self.context = context
        self._table = table
        # The search asks about every earlier trial again before it chooses the next.
        self._normalized: dict[object, Params | None] = {}
        self._identities: dict[object, Identity] = {}
        useful = [knob for knob in knobs.values() if table.applies(knob.name, context)]
        self.written = {knob.name: knob.origin for knob in useful if not knob.from_preset}
        """The knobs that the user wrote, and so expects to see tried, each with its origin."""
        values = self._allowed_values(useful)
        self.choices = {name: options for name, options in values.items() if len(options) > 1}
        self.pins = {name: options[0] for name, options in values.items() if len(options) == 1}
        self.defaults = self._defaults()
        """The build's default configuration, apart from the pinned knobs."""
        has_own = context.settings.baseline
        self.baseline = self.normalize(self._baseline()) if has_own else self.defaults
        """The configuration to beat. None if the user's own is invalid."""

    @property
    def baseline_fault(self) -> str | None:
        """Why the user's own launch cannot start, as a phrase that follows "it"."""
        conflict = self._complete(self._baseline()) if self.baseline is None else None
        impossible = conflict and f"has flags that cannot work ({conflict[1]})"
        return self.context.settings.baseline_fault or impossible

    @abstractmethod
    def effect(self, params: Params) -> dict[str, object]:
        """Return what the server will do with the params, after its defaults and silent clamps."""

    @abstractmethod
    def _complete(self, params: Params) -> Conflict | None:
        """Add to the params what their values need. Return the conflict if that cannot be done."""

    @abstractmethod
    def _always_stated(self) -> Params:
        """Return the knobs that every configuration has, even if the space does not list them."""

    @abstractmethod
    def _baseline(self) -> Params:
        """Return the user's own knobs with the pins applied, whether or not that is valid."""

    def normalize(self, point: Point) -> Params | None:
        """Return the point as a configuration that the server can run, or None if it is invalid."""
        if (key := tuple(point.items())) not in self._normalized:
            params = set_values(point)
            self._normalized[key] = None if self._complete(params) else params
        return self._normalized[key]

    def stated(self, params: Params) -> Params:
        """Return the params, with the build's default for each knob that they leave out."""
        return self.context.build_defaults | params

    def fixed_pins(self) -> Params:
        """Return the knobs that the user pinned to a value that leaves nothing to be solved.

        A preset's knob that the rules have cut down to one value does not bind their own settings.
        """
        return {k: v for k, v in set_values(self.pins).items() if v != AUTO and k in self.written}

    def identity(self, params: Params) -> Identity:
        """Return a key that is equal for configurations that make the server do the same thing."""
        if (key := tuple(params.items())) not in self._identities:
            self._identities[key] = frozenset(self.effect(params).items())
        return self._identities[key]

    def point_of(self, params: Params) -> dict[str, Value | None]:
        """Return the value of each searched knob that has the params' effect, if there is one."""
        effect, stated, point = self.effect(params), self.stated(params), {}
        # Only built-in knobs bear on each other, and a space can have hundreds of others.
        builtin = {name: value for name, value in params.items() if name in self._table.specs}
        for name, options in self.choices.items():
            if name not in self._table.specs:  # Its effect is its value.
                options = tuple(v for v in options if v in (effect.get(name), None, False))
            for value in sorted(options, key=lambda option: option != stated.get(name)):
                if self.effect(set_values({**builtin, name: value})).get(name) == effect.get(name):
                    point[name] = value
                    break
        return point

    def nearest_point(self, params: Params) -> dict[str, Value | None]:
        """Return the point of the space that is closest to the params."""
        firsts = {name: options[0] for name, options in self.choices.items()}
        return {**self._always_stated(), **self.pins, **firsts, **self.point_of(params)}

    def outward_from(self, point: Point) -> Iterator[Params]:
        """Yield valid configurations: the point itself, then those one knob away, then two."""
        varied = (
            {**point, **dict(zip(names, values, strict=True))}
            for distance in range(len(self.choices) + 1)
            for names in combinations(self.choices, distance)
            for values in product(*([v for v in self.choices[n] if v != point[n]] for n in names))
        )
        for candidate in islice(varied, _NEIGHBOURS_EXAMINED):
            if (params := self.normalize(candidate)) is not None:
                yield params

    def _allowed_values(self, knobs: Sequence[Knob]) -> dict[str, tuple[Value | None, ...]]:
        """Return each knob's values, with `auto` spelt out unless it is solved later."""
        allowed = {knob.name: knob.values for knob in knobs}
        for name, values in allowed.items():
            if AUTO in values and (spec := self._table.specs.get(name)):
                automatic = spec.automatic(self.context)
                spelt_out = (each for v in values for each in (automatic if v == AUTO else [v]))
                allowed[name] = tuple(dict.fromkeys(spelt_out))
        return allowed

    def _defaults(self) -> Params:
        """Return the defaults with the pins applied. Raise BadInput if no point is valid."""
        pinned = {**self._always_stated(), **self.pins}
        defaults = self.normalize(pinned)
        if defaults and next(self.outward_from(self.nearest_point(defaults)), None):
            return defaults
        point = self.nearest_point(defaults) if defaults else pinned
        names, rule = self._complete(set_values(point)) or ((), "the knobs contradict each other")
        places = " and ".join(dict.fromkeys(self.written[n] for n in names if n in self.written))
        raise BadInput(
            f"No valid configuration is left by {places}: {rule}.", "Change one of them."
        )


def set_values(point: Point) -> Params:
    """Return the point without the knobs that it leaves unset."""
    return {name: value for name, value in point.items() if value is not None}
