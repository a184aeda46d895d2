"""Carrying flags from one build to another."""

import re
from collections.abc import Sequence

from tuner.llamacpp.help import Options

FLAG = re.compile(r"--?[A-Za-z][\w.-]*")


def grouped(words: Sequence[str]) -> list[list[str]]:
    """Each flag with what follows it. This needs no --help, so it reads a removed flag too."""
    groups: list[list[str]] = []
    for word in words:
        if FLAG.fullmatch(word) or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def sift(words: Sequence[str], options: Options) -> tuple[list[str], list[str]]:
    """The flags that this build would accept as they are written, and those that it would not."""
    accepted: list[str] = []
    refused: list[str] = []
    rest = list(words)
    while rest:
        option = options.get(rest[0].replace("_", "-"))
        length = 1 + option.arity if option else 0
        values, following = rest[1:length], rest[length : length + 1]
        whole = option and len(values) == option.arity and not any(v in options for v in values)
        if whole and all(FLAG.fullmatch(word) for word in following):
            accepted += rest[:length]
        else:
            length = len(grouped(rest)[0])
            refused += rest[:length]
        del rest[:length]
    return accepted, refused
