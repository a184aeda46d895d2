"""The smallest change to a user's own flags that makes them FINAL."""

from collections.abc import Collection, Sequence

from tuner.engines.base import Model
from tuner.engines.llamacpp.flags import MAINLINE, SERVING, Dialect, is_tuned
from tuner.engines.llamacpp.knobs import KNOBS
from tuner.engines.llamacpp.model import GgufModel
from tuner.engines.llamacpp.presets import CUMULATIVE
from tuner.launches.config import FlagChange
from tuner.launches.flags import Flag, Options, split_flags

_STATED = {"--ctx-size", "--parallel", "--kv-unified", "--fit", "--device", "--main-gpu", "--rpc"}
_STATED |= {"--embedding", "--reranking"}
"""The flags besides the knobs that FINAL decides."""
_DEFAULTS = {"--spec-type": "none", "--flash-attn": "auto", "--main-gpu": "0"}
"""The defaults that the help does not give in a form that the server takes."""

_ByOption = dict[str, list[Flag]]


def flag_change(
    current: Sequence[str],
    final: Sequence[str],
    own_knobs: Collection[str],
    model: Model,
    options: Options,
    dialect: Dialect = MAINLINE,
) -> tuple[FlagChange, list[str]]:
    """Return the change to the tuned flags, and the names of any other flags that differ.

    `own_knobs` are the flags that the user's search space added.
    """
    assert isinstance(model, GgufModel)
    old, new = _by_option(current, options), _by_option(final, options)
    change, others = FlagChange(cumulative=CUMULATIVE), []
    named = [
        flag.values for flags in new.values() for flag in flags if "--device" in flag.spellings
    ]
    if named == [["none"]] or "--device" not in options:
        for flags in (old, new):  # With no GPU, no layer is on one, whatever the flag says.
            flags.pop(options["-ngl"].flags[0], None)
    for key in old | new:
        flag = (new.get(key) or old[key])[0]
        if _meaning(old.get(key, []), model) == _meaning(new.get(key, []), model):
            continue
        is_decided = flag.spellings & {*_STATED, *own_knobs} or is_tuned(
            flag.name, options, dialect
        )
        if flag.option and not is_decided:
            is_own = flag.spellings & (SERVING.unit_owned | dialect.without_effect)
            others += [] if is_own else [flag.name]
        elif key in new:
            change.set.extend(new[key])
        else:  # It is tuned away, or this build would refuse it.
            change.remove[flag.name] = _restated_default(flag)
    return change, others


def _by_option(words: Sequence[str], options: Options) -> _ByOption:
    """Return the mentions of each option that count: the last, unless they add up."""
    found: _ByOption = {}
    for flag in split_flags(words, options):
        key = flag.option.flags[0] if flag.option else flag.name
        found[key] = [*found.get(key, []), flag] if flag.spellings & CUMULATIVE else [flag]
    return found


def _meaning(flags: Sequence[Flag], model: GgufModel) -> list[object]:
    """Return what an option's mentions ask for, without what has no effect on this model."""
    meanings: list[object] = []
    for flag in flags:
        if flag.name in KNOBS.specs["ngl"].flags and flag.values not in ([], ["auto"]):
            meanings.append(min(int(KNOBS.specs["ngl"].parse(flag.values[0])), model.layers + 1))
        elif not _states_default(flag):
            meanings.append(flag.meaning)
    return meanings


def _states_default(flag: Flag) -> bool:
    """Return True if the flag's value is the one that the server takes without the flag."""
    is_default = bool(flag.values) and flag.values == _restated_default(flag)[1:]
    return is_default and flag.spellings.isdisjoint({"--ctx-size", "--fit"})


def _restated_default(flag: Flag) -> list[str]:
    """Return words that undo a flag when they follow it, or none if there are no such words."""
    if not (option := flag.option):
        return []
    if not option.arity:
        is_negation = flag.name in option.negations
        return [name for name in option.flags if (name in option.negations) != is_negation][-1:]
    known = [_DEFAULTS[name] for name in option.flags if name in _DEFAULTS]
    known += [
        str(spec.default)
        for spec in KNOBS.specs.values()
        if flag.name in spec.flags and spec.default is not None
    ]
    default = known[0] if known else option.default
    return [flag.name, default] if default and (known or default.lstrip("-").isdigit()) else []
