"""The machine's GPUs as their drivers see them, and the registry of GPU vendors."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Protocol

from tuner.gpu.card import Card
from tuner.records import RunOption, Runtime

_VENDORS = ("nvidia", "amd", "intel")
"""The vendors' modules in this package, in the order in which their cards are listed."""


class Vendor(Protocol):
    """The names that each vendor's module defines."""

    NAME: str
    DEVICE_PATTERN: str
    """A regular expression for the name or description of a server's device from this vendor."""
    MASKS: Mapping[str, str | None]
    """The variables that hide cards, each with the backend that reads it as a list of cards."""

    def cards(self) -> list[Card]: ...

    def container_options(self, cards: Iterable[Card], runtime: Runtime) -> list[RunOption]:
        """Return the options that give a container these cards."""


def vendors() -> list[Vendor]:
    return [import_module(f"{__name__}.{name}") for name in _VENDORS]


def find_cards() -> list[Card]:
    return [card for vendor in vendors() for card in vendor.cards()]


def mask_variables() -> list[str]:
    """Return the names of the environment variables that hide cards, for every vendor."""
    return [name for vendor in vendors() for name in vendor.MASKS]
