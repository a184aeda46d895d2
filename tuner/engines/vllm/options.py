"""vLLM's options: reading its help, and the many ways in which its parser lets one be written."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.engines.vllm.environment import CPU_CACHE_GIB
from tuner.errors import BadInput, did_you_mean
from tuner.launches.flags import FLAG, Option, Options, split_flags

MODEL, LEVEL, SPECULATION = "--model", "--optimization-level", "--speculative-config"
KV_BYTES = "--kv-cache-memory-bytes"
_ENTRY = re.compile(r"^  (-\S+(?: \S+)*)((?:  .*)?(?:\n {4}.*)*)", re.MULTILINE)
_SHORT_LEVEL = re.compile(r"-O(\d?)")
_SHORTHANDS = {
    "--spec-method": f"{SPECULATION}.method",
    "--spec-model": f"{SPECULATION}.model",
    "--spec-tokens": f"{SPECULATION}.num_speculative_tokens",
}


@dataclass(frozen=True)
class _Option(Option):
    """An option of argparse's, which also takes `--flag=value`, and may take a list."""

    @property
    def arity(self) -> int:
        return 1 if self.placeholder else 0

    def accepts(self, word: str, values: Sequence[str]) -> bool:
        count = len(values) + bool(re.fullmatch(r"-O\d", word))
        may_be_bare, is_list = self.placeholder.startswith("["), "..." in self.placeholder
        return count == self.arity or (is_list if count else may_be_bare)

    @property
    def choices(self) -> list[str]:
        return self.placeholder[1:-1].split(",") if self.placeholder.endswith("}") else []

    @property
    def negations(self) -> tuple[str, ...]:
        return tuple(flag for flag in self.flags if flag.startswith("--no-"))

    @property
    def variable(self) -> str | None:
        return CPU_CACHE_GIB if KV_BYTES in self.flags else None


class _Options(Options):
    """A build's options, which are also found by `-O2`, and by a dotted key of their JSON."""

    def get(self, flag: str, default: Any = None, /) -> Any:
        return super().get(
            LEVEL if _SHORT_LEVEL.fullmatch(flag) else flag.partition(".")[0], default
        )


def parse_help(text: str) -> Options:
    """Return the options in the text of `vllm serve --help=all`, by each spelling."""
    options = _Options()
    for heading, about in _ENTRY.findall(text):
        spellings = [each.partition(" ") for each in re.split(r", (?=-)", heading)]
        listed = (flag for flag, _, _ in spellings if FLAG.fullmatch(flag))
        flags = tuple(sorted(listed, key=lambda flag: not flag.startswith("--")))
        options.update(dict.fromkeys(flags, _Option(flags, spellings[-1][2], about)))
    return options


class Setting(NamedTuple):
    """One option of a command, under its long name."""

    flag: str
    values: list[str]

    @property
    def words(self) -> list[str]:
        return [self.flag, *self.values]


def parse_flags(words: Sequence[str], options: Options, where: str) -> list[Setting]:
    """Return a command's settings, each in one spelling. Raise BadInput for an unknown one."""
    settings, unknown = known_settings(words, options, where)
    if unknown:
        raise BadInput(
            f"This vLLM has no flag {unknown[0]}.",
            did_you_mean(unknown[0], options) + "tune's own options go before the --.",
        )
    return settings


def known_settings(
    words: Sequence[str], options: Options, where: str
) -> tuple[list[Setting], list[str]]:
    """Return the settings that the build has, and the other flags. The last mention wins.

    A word before the first flag is the model. Dotted keys are gathered into their flag's JSON.
    """
    found: dict[Option, Setting] = {}
    unknown = []
    for flag in split_flags(words, options):
        name, values = flag.name or MODEL, flag.values if flag.name else flag.words
        if level := _SHORT_LEVEL.fullmatch(name):
            name, values = LEVEL, [*level[1], *values]
        if not (option := options.get(name) or _abbreviated(name, options)):
            unknown.append(name)
            continue
        _check(name, values, option, where)
        keys = _SHORTHANDS.get(name, flag.words[0].partition("=")[0] if flag.name else "")
        if path := keys.split(".")[1:]:
            option = options[SPECULATION] if name in _SHORTHANDS else option
            earlier = json_of(found[option], where) if option in found else {}
            values = [json.dumps(_with_key(earlier, path, values[0]))]
        found[option] = Setting(name if name in option.negations else option.flags[0], values)
    return list(found.values()), unknown


def json_of(setting: Setting, where: str) -> dict[str, Any]:
    try:
        return dict(json.loads(setting.values[0]))
    except (ValueError, TypeError) as error:
        raise BadInput(
            f"{setting.flag} {where} is not a JSON object.", "Put it in single quotes."
        ) from error


def _abbreviated(name: str, options: Options) -> Option | None:
    """Return the only option that begins so. vLLM's own log suggests --kv-cache-memory."""
    matches = [flag for flag in options if name.startswith("--") and flag.startswith(name)]
    is_one = len(matches) == 1 and not name.startswith("--no-")
    return options[matches[0]] if is_one else None


def _check(name: str, values: list[str], option: Option, where: str) -> None:
    if not option.accepts(name, values):
        # The words themselves are not repeated: one could be a key.
        raise BadInput(
            f"{name} {where} has {'too many values' if values else 'no value'}.",
            "Put the model first, and quote any value that has spaces.",
        )
    if values and option.choices and values[0] not in option.choices:
        raise BadInput(
            f"{name} {where} cannot be {values[0]!r}.",
            f"This build offers {', '.join(option.choices)}.",
        )


def _with_key(tree: dict[str, Any], path: Sequence[str], text: str) -> dict[str, Any]:
    key, *rest = path
    if rest:
        return tree | {key: _with_key(tree.get(key, {}), rest, text)}
    try:
        return tree | {key: json.loads(text)}
    except ValueError:
        return tree | {key: text}
