"""The commands and their options."""

import argparse
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

from tuner import __version__
from tuner.errors import BadInput, did_you_mean
from tuner.units import parse_count, parse_duration_s, parse_mib
from tuner.workflows.request import Request

T = TypeVar("T")

_USAGE = """tune --model X.gguf [options] [-- fixed llama-server flags]
       tune demo [options]     try it on a small real model, with nothing installed
       tune resume RUN         carry on with a run that was stopped"""
_EPILOG = """Flags after -- go to every launch; a knob named there is pinned, not searched.
Exit status: 0 done, 1 nothing works or another failure, 2 bad input, 130 interrupted."""


class _Parser(argparse.ArgumentParser):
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
        raise BadInput(f"{message.removeprefix('argument ')}.", f"See {self.prog} --help.")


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
    parser = _SUBCOMMANDS.get(command, _tune_parser)()
    arguments, unknown = parser.parse_known_args(own)
    if unknown:
        raise _unknown(unknown[0].partition("=")[0], parser)
    if command == "tune" and not (arguments.models or arguments.baseline):
        raise BadInput("No model was given.", "Run tune --model X.gguf, or try tune demo.")
    if command == "resume" and fixed_flags:
        raise BadInput("A resumed run keeps its flags.", "Remove those after --.")
    arguments.fixed_flags, arguments.started = fixed_flags, time.monotonic()
    return command, arguments


def request_from(arguments: argparse.Namespace) -> Request:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    return Request(**{name: given[name] for name in Request.__dataclass_fields__ if name in given})


def _tune_parser() -> _Parser:
    parser = _Parser(
        "tune", _USAGE, "Find the fastest llama-server flags for a model on this machine.", _EPILOG
    )
    parser.add_argument("--version", action="version", version=f"tune {__version__}")
    parser.add_argument(
        "--model",
        dest="models",
        metavar="PATH",
        type=Path,
        action="append",
        help="a GGUF file or any of its shards; repeat it to compare models",
    )
    _add_tuning_options(parser)
    return parser


def _demo_parser() -> _Parser:
    parser = _Parser(
        "tune demo",
        "tune demo [options] [-- fixed llama-server flags]",
        "Install llama.cpp from conda-forge, download SmolLM2-135M-Instruct, and tune it.\n"
        "Its defaults: --server conda-forge --ctx 2k --prompt-tokens 512 --gen-tokens 48\n"
        "--time 160s",
        _EPILOG,
    )
    _add_tuning_options(parser)
    return parser


def _resume_parser() -> _Parser:
    parser = _Parser(
        "tune resume", "tune resume RUN [options]", "Carry on with a run, repeating no trial."
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="the run's folder")
    _add_common_options(parser.add_argument)
    return parser


_SUBCOMMANDS = {"demo": _demo_parser, "resume": _resume_parser}


def _add_tuning_options(parser: _Parser) -> None:
    # fmt: off
    add = parser.add_argument_group("hardware").add_argument
    add("--gpus", metavar="LIST",
        help="numbers as in nvidia-smi, UUIDs, names such as Vulkan0, all (default) or none")
    add("--server", metavar="PATH",
        help="llama-server, its folder, or conda-forge[=BUILD] to install one (default: PATH)")
    add("--headroom", dest="headroom_mib", metavar="MIB", type=_checked(parse_mib),
        help=f"leave this much free on each GPU (default: {Request.headroom_mib})")
    add("--vram-limit", dest="vram_limit_mib", metavar="MIB[,MIB]", type=_checked(_limits),
        help="use at most this much of each GPU")

    add = parser.add_argument_group("workload").add_argument
    add("--ctx", metavar="N", type=_count(64),
        help="context per request; k is 1024 (default: 16k, or the model's if less)")
    add("--parallel", metavar="N", type=_count(1, 256), help="slots to serve (default: 1)")
    add("--shared-ctx", action="store_true", help="let the slots share one pool of --ctx")
    add("--prompt-tokens", metavar="N", type=_count(1),
        help="length of the timed prompt (default: half the context, up to 4096)")
    add("--gen-tokens", metavar="N", type=_count(2), help="tokens to generate (default: 128)")
    add("--prompts", metavar="FILE", type=Path, help="your own text or JSON Lines to time")

    add = parser.add_argument_group("goal").add_argument
    add("--objective", type=str.lower, choices=["decode", "prefill", "turn", "throughput"],
        help="what to make fastest (default: decode)")
    add("--baseline", metavar="FLAGS|UNIT",
        help="flags, a whole command or a systemd unit to beat (default: the build's defaults)")
    add("--max-ttft", dest="max_ttft_s", metavar="S", type=_checked(_seconds),
        help="the most seconds to the first token")
    add("--max-kl", metavar="X", type=_checked(_positive),
        help=f"how far the output may drift from f16 (default: {Request.max_kl})")
    add("--allow-slow-prefill", action="store_true",
        help="let a configuration win even if it more than halves the prefill speed")

    add = parser.add_argument_group("search").add_argument
    add("--draft", metavar="PATH", type=Path, help="a draft model to try speculative decoding with")
    add("--space", metavar="NAME|FILE", help="a preset or a YAML file (default: chosen for you)")
    add("--trials", metavar="N", type=_count(0),
        help=f"the most boots to spend searching; over {Request.trials}, the default, it explores")
    add("--time", dest="time_s", metavar="20m", type=_checked(parse_duration_s),
        help="the most time to spend, confirmation included")
    add("--seed", metavar="N", type=_count(0), help="make the sampler's choices repeatable")
    add("--no-validate", dest="validate_ctx", action="store_false",
        help="skip the proof that FINAL survives a full context")

    add = parser.add_argument_group("running").add_argument
    add("--out", metavar="DIR", type=Path, help="the run folder (default: runs/<model>-<time>)")
    add("--dry-run", action="store_true", help="show the plan and boot nothing")
    _add_common_options(add)
    # fmt: on


def _add_common_options(add: Callable[..., object]) -> None:
    add("--allow-busy", action="store_true", help="go ahead beside another server on the GPU")
    add("--json", action="store_true", help="print the result as one JSON object")


def _checked(parse_text: Callable[[str], T]) -> Callable[[str], T]:
    """argparse hides a ValueError's message."""

    def parse_argument(text: str) -> T:
        try:
            return parse_text(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse_argument


def _count(least: int, most: int = 2**32 - 1) -> Callable[[str], int]:
    def within_bounds(text: str) -> int:
        if (number := parse_count(text)) < least:
            raise ValueError(f"{number} is below the least allowed, {least}")
        if number > most:
            raise ValueError(f"{number} is above the most allowed, {most}")
        return number

    return _checked(within_bounds)


def _positive(text: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", text.strip().lower()) or not float(text):
        raise ValueError(f"{text!r} is not a number above 0, such as 0.5")
    return float(text)


def _seconds(text: str) -> float:
    return parse_duration_s(text) if text[-1:].isalpha() else _positive(text)


def _limits(text: str) -> list[int]:
    limits = [parse_mib(part) for part in text.split(",")]
    if not all(limits):
        raise ValueError("a limit of 0 leaves no room; take that GPU out of --gpus instead")
    return limits


def _unknown(word: str, parser: _Parser) -> BadInput:
    if word.startswith("-") and parser.prog == "tune resume":
        return BadInput(
            f"tune resume has no option {word}.", "A run keeps the options it began with."
        )
    if word.startswith("-"):
        options = re.findall(r"--[a-z][\w-]+", parser.format_help())
        hint = did_you_mean(word, options) + "llama-server's own flags go after --."
        return BadInput(f"{parser.prog} has no option {word}.", hint)
    if word.lower().endswith(".gguf"):
        return BadInput(
            f"{word} stands alone.", "Write --model before each model, and quote spaces."
        )
    return BadInput(
        f"{word!r} is neither a command nor an option's value.",
        did_you_mean(word, _SUBCOMMANDS) + "Quote a value that has spaces in it.",
    )
