"""The kinds of option that several commands share, and the parsing of their values."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

from tuner.cli.output import note
from tuner.errors import BadInput
from tuner.units import grouped_number, parse_count, parse_duration_s, parse_mib, split_address

T = TypeVar("T")
Add = Callable[..., object]
_MAX = "max"


class Parser(argparse.ArgumentParser):
    """An argument parser that raises BadInput instead of exiting."""

    def __init__(self, prog: str, usage: str, description: str, epilog: str | None = None) -> None:
        super().__init__(
            prog,
            usage,
            description,
            epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # An abbreviation in a script would break when an option is added.
        )

    def error(self, message: str) -> NoReturn:
        # argparse names an option by all of its spellings.
        cause = re.sub(r"^argument (?:(--[\w-]+)(?:/-\w+)+)?", lambda m: m[1] or "", message)
        raise BadInput(f"{cause}.", f"See {self.prog} --help.")


class LastOnly(argparse.Action):
    """An option that takes its last value and says so, since it looks as if it might compare."""

    def __call__(
        self, parser: object, namespace: argparse.Namespace, values: object, name: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) not in (None, values):
            note(f"{name} is given twice. A run has one, so only {values} is used.")
        setattr(namespace, self.dest, values)


class Servers(argparse.Action):
    """--server, whose later values are builds to compare with the first."""

    def __call__(
        self, parser: object, namespace: argparse.Namespace, values: object, name: str | None = None
    ) -> None:
        given = [namespace.server, *getattr(namespace, "other_servers", []), values]
        namespace.server, *namespace.other_servers = dict.fromkeys(
            v for v in given if v is not None
        )


class Context(argparse.Action):
    """--ctx, whose value `max` sets an option of its own."""

    def __call__(
        self, parser: object, namespace: argparse.Namespace, values: object, name: str | None = None
    ) -> None:
        namespace.seeks_largest_ctx = values == _MAX
        setattr(namespace, self.dest, None if values == _MAX else values)


def or_max(parse_text: Callable[[str], T]) -> Callable[[str], T | str]:
    return lambda text: _MAX if text.strip().lower() == _MAX else parse_text(text)


def run_parser(
    command: str, usage: str, description: str, epilog: str | None = None, *, named: bool = False
) -> Parser:
    """Return the parser of a command whose first argument is a run: the latest, unless `named`."""
    usage = f"tune {command} {'RUN' if named else '[RUN]'} {usage}"
    parser = Parser(f"tune {command}", usage, description, epilog)
    purpose = "the run's folder" if named else "the run's folder (default: the latest run)"
    parser.add_argument("run", metavar="RUN", type=path, nargs=None if named else "?", help=purpose)
    return parser


def add_running_options(add: Add) -> None:
    add("--stop-unit", metavar="NAME", help="stop this service meanwhile, and start it again")
    add("--allow-busy", action="store_true", help="go ahead beside another server on the GPU")
    add_json_option(add)


def add_ray_option(add: Add) -> None:
    purpose = "spread the trials over a Ray cluster (HOST:PORT or auto), or local GPUs (local)"
    add("--ray", metavar="ADDRESS", type=checked(_cluster), help=purpose)


def _cluster(text: str) -> str:
    """Parse the value of --ray: local, auto or HOST:PORT."""
    if text.lower() in ("local", "auto"):
        return text.lower()
    if "://" in text:
        raise ValueError("run tune on a node of the cluster, and give HOST:PORT with no scheme")
    try:
        split_address(text)
    except ValueError as error:
        raise ValueError(f"{error}, local or auto") from error
    return text


def add_format_option(add: Add, purpose: str = "how to print the rows") -> None:
    formats = ["table", "markdown", "csv"]
    add("--format", type=str.lower, choices=formats, default="table", help=purpose)


def add_json_option(add: Add) -> None:
    add("--json", action="store_true", help="print the result as one JSON object")


def path(text: str) -> Path:
    return Path(text).expanduser()


def checked(parse_text: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap a parsing function so that argparse shows its ValueError's message."""

    def parse_argument(text: str) -> T:
        try:
            return parse_text(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse_argument


def count(least: int, most: int = 2**32 - 1) -> Callable[[str], int]:
    """Return an argument type for a whole number from `least` to `most`."""

    def within_bounds(text: str) -> int:
        if (number := parse_count(text)) < least:
            raise ValueError(f"{number} is below the least allowed, {least}")
        if number > most:
            raise ValueError(f"{number} is above the most allowed, {most}")
        return number

    return checked(within_bounds)


def positive(text: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", text.strip().lower()) or not float(text):
        raise ValueError(f"{text!r} is not a number above 0, such as 0.5")
    return float(text)


def seconds(text: str) -> float:
    """Parse a duration with a unit, or a bare number of seconds."""
    return parse_duration_s(text) if text[-1:].isalpha() else positive(text)


def limits(text: str) -> list[int]:
    """Parse the value of --vram-limit into a list of MiB."""
    limits = [parse_mib(part) for part in text.split(",")]
    if not all(limits):
        raise ValueError("a limit of 0 leaves no room; take that GPU out of --gpus instead")
    return limits


def counts(least: int, most: int = 2**32 - 1) -> Callable[[str], list[int]]:
    """Return an argument type for a comma-separated list of counts, sorted and without repeats."""
    each = count(least, most)

    def parse(text: str) -> list[int]:
        if number := grouped_number(text):
            raise ValueError(f"commas divide the list, so write {number} without one")
        return sorted({each(part) for part in text.strip(" ,").split(",")})

    return checked(parse)
