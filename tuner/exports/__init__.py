"""The registry of export formats. Each is a module of this package, with a function `export`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # tune --help reads the registry, and must import nothing heavy.
    from tuner.exports.base import Exporter

FORMATS = (
    "systemd",
    "shell",
    "json",
    "preset",
    "llama-swap",
    "compose",
    "quadlet",
    "csv",
    "optuna",
)


def exporter(name: str) -> "Exporter":
    """Import and return the module of a format."""
    return import_module(f"{__name__}.{name.replace('-', '_')}")
