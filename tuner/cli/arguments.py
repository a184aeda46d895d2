"""From the words of a command line to a command and its arguments."""

import argparse
import dataclasses
import re
import time
from collections.abc import Sequence
from typing import Any, TypeVar

from tuner.cli.parsers import measuring, tuning, upkeep
from tuner.cli.parsers.common import Parser
from tuner.errors import BadInput, did_you_mean

T = TypeVar("T")

_SUBCOMMANDS = {
    "demo": tuning.demo_parser,
    "resume": tuning.resume_parser,
    "export": upkeep.export_parser,
    "retune": upkeep.retune_parser,
    "deploy": upkeep.deploy_parser,
    "rollback": upkeep.rollback_parser,
    "nightly": upkeep.nightly_parser,
    "ladder": measuring.ladder_parser,
    "bench": measuring.bench_parser,
    "report": measuring.report_parser,
}
_TAKE_SERVER_FLAGS = ("tune", "demo", "ladder")


def split_at_dashes(words: Sequence[str]) -> tuple[list[str], list[str]]:
    cut = words.index("--") if "--" in words else len(words)
    return list(words[:cut]), list(words[cut + 1 :])


def parse(words: Sequence[str]) -> tuple[str, argparse.Namespace]:
    """The command's name, and its arguments."""
    own, fixed_flags = split_at_dashes(words)
    command = own.pop(0) if own and own[0] in _SUBCOMMANDS else "tune"
    if "--baseline" in own[:-1]:  # Its value is flags, which argparse would take for our own.
        at = own.index("--baseline")
        own[at : at + 2] = [f"--baseline={own[at + 1]}"]
    parser = _SUBCOMMANDS.get(command, tuning.tune_parser)()
    arguments, unknown = parser.parse_known_args(own)
    if unknown:
        raise _unknown(unknown[0].partition("=")[0], parser)
    if command == "tune" and not (arguments.models or arguments.baseline):
        raise BadInput("No model was given.", "Run tune --model X.gguf, or try tune demo.")
    if fixed_flags and command not in _TAKE_SERVER_FLAGS:
        raise BadInput(
            f"tune {command} takes no flags after --.", "A run keeps its flags: remove them."
        )
    arguments.fixed_flags, arguments.started = fixed_flags, time.monotonic()
    return command, arguments


def request_from(arguments: argparse.Namespace, kind: type[T], **more: Any) -> T:
    """The dataclass, with its own defaults for the options that were not given."""
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    names = (field.name for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(**{name: given[name] for name in names if name in given}, **more)


def _unknown(word: str, parser: Parser) -> BadInput:
    if word.startswith("-") and parser.prog == "tune resume":
        return BadInput(
            f"tune resume has no option {word}.", "A run keeps the options it began with."
        )
    if word.startswith("-"):
        options = re.findall(r"--[a-z][\w-]+", parser.format_help())
        takes_flags = parser.prog.rpartition(" ")[2] in _TAKE_SERVER_FLAGS
        hint = "See its --help." + " llama-server's own flags go after --." * takes_flags
        hint = did_you_mean(word, options) + hint
        return BadInput(f"{parser.prog} has no option {word}.", hint)
    if word.lower().endswith(".gguf"):
        return BadInput(
            f"{word} stands alone.", "Write --model before each model, and quote spaces."
        )
    return BadInput(
        f"{word!r} is neither a command nor an option's value.",
        did_you_mean(word, _SUBCOMMANDS) + "Quote a value that has spaces in it.",
    )
