"""FINAL as a script."""

from tuner import system
from tuner.exports.served import Export, Served, commented, provenance
from tuner.records import Final


def shell_script(final: Final, launch: Served) -> Export:
    """With exec, since a shell that forwards a signal delivers it twice and can hang the server."""
    heading = commented(provenance(final))
    if system.WINDOWS:
        return Export(f"{heading}{launch.shell_line()} @args\n")
    return Export(f'#!/bin/sh\n{heading}exec {launch.shell_line()} "$@"\n')
