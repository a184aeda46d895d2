"""The fork's two ways of spelling speculative decoding, read and written as the same knobs.

Older builds have -mtp, --draft-max and a plain --spec-type. Newer ones have only stages, as in
`--spec-type mtp:n_max=3`. The knobs hold llama.cpp's names for the kinds, which the planner knows.
"""

import re
from collections.abc import Sequence

from tuner.engines.llamacpp.knobs import DFLASH, DRAFT_MODEL, MTP, spec_types
from tuner.launches.flags import Options, split_flags
from tuner.records import Params

DRAFTING_KNOBS = ("specType", "draftMax", "draftPMin", "specOptions")
_DSPARK = "draft-dspark"
OWN_KINDS = (_DSPARK, "suffix")
_KINDS = {"draft": DRAFT_MODEL, "mtp": MTP, "dflash": DFLASH, "dspark": _DSPARK}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_KEYS = {"n_max": ("draftMax", "--draft-max"), "p_min": ("draftPMin", "--draft-p-min")}
"""The keys of a model's stage that are knobs, each with its knob and its older flag."""
_SETTING = re.compile(r"""(?:\\.|'[^']*'|"[^"]*"|[^,])+""")


def parse_kinds(text: str) -> str:
    if ":" in text:
        raise ValueError("a stage's settings go in the knobs draftMax, draftPMin and specOptions")
    return ",".join(_KINDS.get(name, name) for name in text.lower().split(","))


def spelt(kinds: str) -> str:
    """Return a value of specType in the fork's own names."""
    return ",".join(_NAMES.get(kind, kind) for kind in kinds.split(","))


def without_stages(words: Sequence[str], options: Options) -> tuple[list[str], str]:
    """Return the flags with each stage as plain knobs' flags, and the value of specOptions.

    That holds the settings that are no knobs, as in `ngram-mod:n_min=2;mtp:heads=2`.
    """
    plain, stages = [], []
    for flag in split_flags(words, options):
        if flag.name != "--spec-type" or len(flag.values) != 1:
            plain += flag.words
            continue
        name, _, settings = flag.values[0].partition(":")
        plain += [flag.name, name]
        others = []
        for setting in _SETTING.findall(settings):
            key, _, value = setting.partition("=")
            if key in _KEYS and name in _KINDS:
                plain += [_KEYS[key][1], value]
            else:
                others.append(setting)
        if others:
            stages.append(f"{name}:{','.join(others)}")
    return plain, ";".join(stages)


def drafting_flags(params: Params, options: Options) -> list[str]:
    """Return the flags that make this build draft as the params say, apart from -md."""
    knobs = {key: params[knob] for key, (knob, _) in _KEYS.items() if knob in params}
    names = [spelt(kind) for kind in spec_types(params) if kind != "none"]
    words = []
    if "n_max" not in options:
        for name in names:
            words += {"draft": [], "mtp": ["-mtp"]}.get(name, ["--spec-type", name])
        return words + [word for key in knobs for word in (_KEYS[key][1], str(knobs[key]))]
    stages = [stage.partition(":") for stage in str(params.get("specOptions", "")).split(";")]
    for name in sorted(names, key=_KINDS.__contains__):  # A model can only be the second stage.
        settings = [f"{key}={value}" for key, value in knobs.items() if name in _KINDS]
        settings += [others for stage, _, others in stages if stage == name]
        words += ["--spec-type", f"{name}:{','.join(settings)}" if settings else name]
    return words
