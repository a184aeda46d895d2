"""FINAL as a section of llama-server's --models-preset file."""

import re
from collections import Counter

from tuner import system
from tuner.errors import BadInput
from tuner.exports.served import Export, Served, commented, provenance
from tuner.llamacpp.fixed import split_flags
from tuner.llamacpp.help import Options
from tuner.llamacpp.reserved import ALIAS
from tuner.records import Final

_INEXPRESSIBLE = re.compile(r"[;#\r\n]|^[ \t]|[ \t]$|^$")
"""The format has no quoting, and a comment can begin anywhere in a line."""


def preset(final: Final, launch: Served, program: list[str], options: Options) -> Export:
    """What a section cannot hold goes to the router, whose servers inherit it."""
    if "--models-preset" not in options:
        raise BadInput("This llama-server has no --models-preset.", "Use another --format.")
    flags = list(split_flags(launch.measured[len(program) :], options))
    mentions = Counter(options[flag].flags for flag, _ in flags)
    entries, inherited = [], []
    for flag, values in flags:
        spellings = options[flag].flags
        if set(spellings) & ALIAS:
            continue  # The router makes the section's name the alias.
        if (
            len(values) < 2
            and mentions[spellings] == 1
            and not any(map(_INEXPRESSIBLE.search, values))
        ):
            key = next((s for s in spellings if s.startswith("--")), flag) if values else flag
            entries.append(f"{key.lstrip('-')} = {values[0] if values else 'true'}\n")
        elif len(values) > 1 or mentions[spellings] > 1 or {"--model", "--mmproj"} & {*spellings}:
            raise BadInput(
                f"A preset cannot express {system.shell_line([flag, *values])}: it takes one value "
                "for each flag, with no ; or # or line break in it.",
                "Use --format shell or systemd, or tune again through a link with a plainer name.",
            )
        else:
            inherited += [flag, *values]
    router = [*program, "--models-preset", "FILE", *inherited, *launch.serving]
    note = f"Start it with: {system.shell_line(router, launch.env, launch.unset)}"
    if inherited or launch.env or launch.unset:
        note = f"A preset cannot hold all that was measured, so the router must pass it on.\n{note}"
    name = re.sub(r"[][\x00-\x1f:*]+", "-", launch.value_of(*ALIAS) or final.model).strip()
    heading = commented(f"{provenance(final)}\n{note}", ";")
    return Export(f"{heading}\n[{name}]\n{''.join(entries)}", [note])
