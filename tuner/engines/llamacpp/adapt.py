"""Adapting a search space to the flags that one build offers."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from tuner.engines.llamacpp.command import OLD_LOAD_FLAGS, option_of
from tuner.engines.llamacpp.flags import MAINLINE, SERVING, Dialect
from tuner.engines.llamacpp.knobs import (
    DRAFT_MODEL,
    KNOBS,
    NGRAM,
    PLACEMENT_KNOBS,
    defaults_of,
)
from tuner.errors import BadInput, did_you_mean
from tuner.launches.flags import Options
from tuner.progress import Listener
from tuner.records import JobSpec, Params, Value
from tuner.records.secrets import SECRET_NAME
from tuner.space.knobs import AUTO, Knob, Knobs, KnobSpec, KnobTable, SpaceContext, parse_switch
from tuner.space.search_space import set_values

_DEVICE_MASK = re.compile(r"\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|ONEAPI_DEVICE_SELECTOR")
_CACHE_KNOBS: dict[str, tuple[Value, ...]] = {
    "cacheRam": (AUTO,),
    "ctxCheckpoints": (AUTO,),
    "swaFull": (False, True),
}
"""What an agent's workload adds to a preset."""
_SERVING_FLAGS = SERVING.secrets | SERVING.not_measured


def adapt_knobs(
    knobs: Knobs,
    options: Options,
    fixed_flags: Collection[str],
    listener: Listener,
    dialect: Dialect = MAINLINE,
) -> Knobs:
    """Return the knobs without what the build lacks or the fixed flags already set.

    The listener is told once about each knob or value that is dropped.
    """
    adapted, specs = {}, dialect.knobs.specs
    for name, knob in knobs.items():
        if name in specs and not knob.is_own:
            values = _builtin_values(knob, specs[name], options, listener)
        elif knob.flag:
            values = _flag_values(knob, options, fixed_flags, listener, dialect)
        else:
            values = _variable_values(knob, options, dialect)
        if values:
            adapted[name] = replace(knob, values=tuple(dict.fromkeys(values)))
    return adapted


def offered_knobs(
    knobs: Knobs,
    context: SpaceContext,
    options: Options,
    unusable_variables: Collection[str],
    table: KnobTable,
) -> Knobs:
    """Return the knobs without those that cannot pay on this build, machine and model.

    A preset's knob that is left out keeps the baseline's value. A flag that the user wrote stays.
    """
    taken = {*unusable_variables, *(knob.env for knob in knobs.values())}
    baseline, kept = context.settings.baseline or {}, {}
    for name, knob in knobs.items():
        spec = None if knob.is_own else table.specs.get(name)
        if spec is None or spec.offered is None:
            kept[name] = knob
        elif spec.variable:
            if spec.offered(context) and spec.variable not in taken:
                kept[name] = knob
        elif not knob.from_preset or (spec.offered(context) and option_of(spec, options)):
            kept[name] = knob
        elif name in baseline:
            kept[name] = replace(knob, values=(baseline[name],))
    return {name: knob for name, knob in kept.items() if table.applies(name, context)}


def adapt_params(
    params: Params, knobs: Knobs, options: Options, listener: Listener, dialect: Dialect = MAINLINE
) -> Params:
    """Return a configuration that was written for another build, without what this one lacks."""
    known = {name: Knob(name, (), "the current settings") for name in dialect.knobs.specs} | knobs
    pins = {name: replace(known[name], values=(v,)) for name, v in params.items() if name in known}
    adapted = adapt_knobs(pins, options, [], listener, dialect)
    return set_values({name: knob.values[0] for name, knob in adapted.items()})


def complete_knobs(knobs: Knobs, baseline: Knobs, spec: JobSpec) -> Knobs:
    """Return the knobs, with the baseline's other knobs pinned and drafting for a draft model.

    The baseline's placement is left out, since the planner solves that for each candidate.
    """
    placing = (*PLACEMENT_KNOBS, "overrideTensor")
    complete = {name: knob for name, knob in baseline.items() if name not in placing} | knobs
    if spec.draft_path and "specType" not in knobs:
        complete["specType"] = Knob("specType", (AUTO,), "--draft")
    if spec.cached_tokens and all(knob.from_preset for knob in knobs.values()):
        complete |= {
            name: Knob(name, values, "--cached-tokens", from_preset=True)
            for name, values in _CACHE_KNOBS.items()
        }
    return complete


def build_defaults(options: Options, threads: int, table: KnobTable = KNOBS) -> Params:
    """Return what the build does with each knob that is not stated."""
    defaults = defaults_of(table) | {"t": threads}
    for name in ("t", "b", "ub", "draftMax", "cacheRam", "ctxCheckpoints"):
        if (option := option_of(table.specs[name], options)) and (option.default or "").isdigit():
            defaults[name] = int(option.default or "")
    if (option := option_of(table.specs["draftPMin"], options)) and option.default:
        defaults["draftPMin"] = KNOBS.specs["draftPMin"].parse(option.default)
    if attention := option_of(table.specs["flashAttn"], options):
        defaults["flashAttn"] = AUTO if attention.arity else "off"
    for name in ("nCpuMoe", "nCpuFfn", "moeCacheMib"):
        if not option_of(table.specs[name], options):
            del defaults[name]
    return defaults


def _builtin_values(
    knob: Knob, spec: KnobSpec, options: Options, listener: Listener
) -> list[Value | None]:
    """Return the values of a built-in knob that the build supports, and warn about the rest."""
    option = option_of(spec, options)
    if knob.name == "loadMode" and not option:
        offered = [mode for mode, flags in OLD_LOAD_FLAGS.items() if set(flags) <= options.keys()]
        values = [AUTO if value == "mmap" else value for value in knob.values]
        return _offered_values(replace(knob, values=tuple(values)), spec, offered, listener)
    if knob.name == "specType":
        return _spec_values(knob, spec, options, listener)
    if not spec.flags:
        return list(knob.values)
    if not option:
        listener.warn(f"This build has no {spec.flags[0]}, so the knob {knob.name} is dropped.")
        return []
    if "DEPRECATED" in option.text and len(knob.values) > 1:
        listener.warn(f"This build ignores {option.flags[-1]}, so the knob {knob.name} is dropped.")
        return []
    if knob.name == "flashAttn" and not option.arity:
        return [None if value == AUTO else value for value in knob.values]
    if spec.choices:
        return _offered_values(knob, spec, option.choices or spec.choices, listener)
    return list(knob.values)


def offered_drafters(options: Options, of_models: Sequence[str]) -> list[str]:
    """Return the speculative decoding types in `of_models`, then n-grams, if the build has them."""
    return [kind for kind in (*of_models, NGRAM) if kind in _spec_types(options)]


def _spec_types(options: Options) -> list[str]:
    """Return the speculative decoding types that the build supports.

    Older builds draft with any model that they are given, but have no --spec-type name for that.
    """
    listed = options["--spec-type"].choices if "--spec-type" in options else []
    with_model = [DRAFT_MODEL] if "--model-draft" in options else []
    return list(dict.fromkeys(["none", *listed, *with_model]))


def _spec_values(
    knob: Knob, spec: KnobSpec, options: Options, listener: Listener
) -> list[Value | None]:
    """Return the specType values for which the build supports every comma-separated type."""
    types = {value: str(value).split(",") for value in knob.values if value not in (None, AUTO)}
    named = replace(knob, values=tuple(dict.fromkeys(t for each in types.values() for t in each)))
    offered = set(_offered_values(named, spec, _spec_types(options), listener))
    kept = [value for value in knob.values if offered.issuperset(types.get(value or "", ()))]
    return [None if value == "none" else value for value in kept]


def _offered_values(
    knob: Knob, spec: KnobSpec, offered: Collection[str], listener: Listener
) -> list[Value | None]:
    """Return the knob's values that are in `offered`. Raise BadInput for one that no build has."""
    lacking = [str(value) for value in knob.values if value is not None and value not in offered]
    for value in lacking:
        if value not in spec.choices:
            raise BadInput(
                f"{knob.origin}: {knob.name} cannot be {value!r}.",
                did_you_mean(value, offered) + f"This build offers {', '.join(offered)}.",
            )
    if lacking:
        listener.warn(f"This build has no {knob.name} {' or '.join(lacking)}, so that is dropped.")
    return [value for value in knob.values if value not in lacking]


def _flag_values(
    knob: Knob,
    options: Options,
    fixed_flags: Collection[str],
    listener: Listener,
    dialect: Dialect,
) -> list[Value | None]:
    """Return the usable values of a knob that sets a flag. Raise BadInput for a reserved flag."""
    option, remedies = options.get(str(knob.flag)), {**dialect.owned, **dialect.never_searched}
    spellings = set(option.flags if option else [str(knob.flag)])
    if taken := spellings & {*_SERVING_FLAGS, *remedies}:
        remedy = remedies.get(taken.pop(), "Remove it: it has no bearing on speed.")
        raise BadInput(f"{knob.origin}: {knob.flag} cannot be a knob.", remedy)
    if not option:
        hint = did_you_mean(str(knob.flag), options)
        listener.warn(f"This build has no {knob.flag}, so the knob {knob.name} is dropped. {hint}")
        return []
    if spellings & set(fixed_flags):
        listener.say(f"{knob.flag} is fixed after --, so the knob {knob.name} is not searched.")
        return []
    if option.arity:
        return list(knob.values)
    try:
        return [None if value is None else parse_switch(str(value)) for value in knob.values]
    except ValueError as error:
        raise BadInput(
            f"{knob.origin}: {knob.flag} takes no value, and {error}.",
            "Write values: [false, true] to try it absent and present.",
        ) from error


def _variable_values(knob: Knob, options: Options, dialect: Dialect) -> list[Value | None]:
    """Return the values of a knob that sets a variable. Raise BadInput for a reserved variable."""
    name = str(knob.env)
    flags = {flag for flag, option in options.items() if option.variable == name}
    placement = [each for each in PLACEMENT_KNOBS if flags.intersection(KNOBS.specs[each].flags)]
    if _DEVICE_MASK.fullmatch(name) or placement:
        remedy = f"Use the knob {placement[0] if placement else 'devices'}."
    elif SECRET_NAME.search(name) or flags & {*_SERVING_FLAGS, *dialect.owned}:
        remedy = "Remove it: tune sets the model, context, address, keys and logging itself."
    else:
        return list(knob.values)
    raise BadInput(f"{knob.origin}: {name} cannot be a knob.", remedy)
