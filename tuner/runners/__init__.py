"""Where trials run. The layers above cannot tell a real runner from a simulated one."""

from collections.abc import Callable
from typing import Protocol

from tuner.records import Boot, Progress, Trial

Watch = Callable[[Progress], str | None]
"""Sees a trial's progress several times a second, and returns a reason if it should stop."""


class Runner(Protocol):
    def measure(self, boot: Boot, watch: Watch | None) -> Trial:
        """Boot, time and stop one server. In the validate phase, fill its context as well."""
        ...
