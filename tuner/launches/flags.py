"""A server's flags: what a build lists in its help, and how a command line divides into them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from tuner import system

FLAG = re.compile(r"--?[A-Za-z][\w.-]*")


@dataclass(frozen=True)
class Option:
    """One entry of a build's --help."""

    flags: tuple[str, ...]
    placeholder: str
    text: str

    @property
    def arity(self) -> int:
        """The number of values that the option takes."""
        if re.fullmatch(r"[A-Z]+ [A-Z]+", self.placeholder):
            return 2
        return 1 if self.placeholder else 0

    def accepts(self, word: str, values: Sequence[str]) -> bool:
        """Return True if the build takes these values after its flag, written as `word`."""
        return len(values) == self.arity and "=" not in word

    @property
    def choices(self) -> list[str]:
        """The values that the help allows, or an empty list if it does not list them."""
        if listed := re.fullmatch(r"[{\[](.+)[}\]]", self.placeholder):
            return re.split("[,|]", listed[1])
        if re.fullmatch(r"[a-z][\w-]*(,[\w-]+)+", self.placeholder):
            return self.placeholder.split(",")
        if listed := re.search(r"allowed values: ([^(]+)", self.text):
            return re.findall(r"\w+", listed[1])
        return re.findall(r"^\s+- ([\w+]+):", self.text, re.MULTILINE)

    @property
    def negations(self) -> tuple[str, ...]:
        """The spellings that turn a switch off, which the help lists after the others."""
        positive = [i for i, flag in enumerate(self.flags) if re.match("--(?!no-)", flag)]
        rest = self.flags[positive[-1] + 1 :] if positive and not self.arity else ()
        return rest if any(flag.startswith("--no-") for flag in rest) else ()

    @property
    def takes_path(self) -> bool:
        return bool(re.search("FNAME|FILE|PATH", self.placeholder))

    @property
    def variable(self) -> str | None:
        """The environment variable that can stand for the option."""
        named = re.search(r"\(env: (\w+)\)", self.text)
        return named[1] if named else None

    @property
    def variables(self) -> tuple[str, ...]:
        """The option's variable, and for a switch with negations the one that turns it off."""
        if not (variable := self.variable):
            return ()
        return (variable, variable.replace("_ARG_", "_ARG_NO_")) if self.negations else (variable,)

    @property
    def default(self) -> str | None:
        stated = re.search(r"default:\s+'?([\w.-]+)", self.text)
        return stated[1] if stated else None


Options = dict[str, Option]
"""A build's options, by every spelling of every flag."""


@dataclass(frozen=True)
class Flag:
    """One flag of a command line, with every word up to the next flag."""

    words: list[str]
    """The flag and its values, as they were written."""
    name: str
    """The flag with hyphens for underscores. Empty for words that come before the first flag."""
    values: list[str]
    arity: int | None
    """How many values the flag should have. None if the flag is unknown."""
    option: Option | None

    @property
    def spellings(self) -> frozenset[str]:
        """Every name that the build has for the flag."""
        return frozenset(self.option.flags if self.option else [self.name])

    @property
    def meaning(self) -> tuple[bool, list[str]]:
        """Whether the flag is a negation, and its values: the same for any of its synonyms."""
        return self.option is not None and self.name in self.option.negations, self.values

    @property
    def is_accepted(self) -> bool:
        """Whether the build would take the flag exactly as it is written."""
        return self.option is not None and self.option.accepts(self.words[0], self.values)


def split_flags(
    words: Sequence[str],
    options: Options | None = None,
    arity_of: Callable[[str, Sequence[str]], int | None] = lambda _name, _following: None,
) -> list[Flag]:
    """Divide a command line into flags. Nothing is refused, so a removed flag can still be read.

    A flag's arity decides whether a word after it that looks like a flag is a value. The arity
    comes from `arity_of`, which is given the flag and the words after it, or else from `options`.
    """
    options, rest, flags = options or {}, list(words), []
    while rest:
        written = [rest.pop(0)]
        name, assigns, attached = written[0].partition("=")
        name = name.replace("_", "-") if FLAG.fullmatch(name) else ""
        values = [attached] if name and assigns else []
        arity = arity_of(name, [*values, *rest])
        if arity is None and name in options:
            arity = options[name].arity
        while rest:
            needs_value = len(values) < (arity or 0) and rest[0] not in options
            if not needs_value and FLAG.fullmatch(rest[0].partition("=")[0]):
                break
            values.append(rest[0])
            written.append(rest.pop(0))
        flags.append(Flag(written, name, values, arity, options.get(name)))
    return flags


def words_of_flags(flags: Iterable[Flag]) -> list[str]:
    return [word for flag in flags for word in flag.words]


def sift(words: Sequence[str], options: Options) -> tuple[list[Flag], list[Flag]]:
    """Return the flags that a build accepts as they are written, and those that it does not."""
    flags = split_flags(words, options)
    return [f for f in flags if f.is_accepted], [f for f in flags if not f.is_accepted]


@dataclass(frozen=True)
class ServingFlags:
    """An engine's names for the flags that say how its server is reached. None if it has none."""

    host: str
    port: str
    default_port: int
    log_file: str
    key: str
    key_file: str | None
    prefix: str
    tls_key: str
    tls_certificate: str
    devices: str
    other_devices: frozenset[str]
    """The flags that put a part of the server, such as its draft model, on a device."""
    rpc: str | None
    models: frozenset[str]
    """The flags that say which model or models to serve."""
    alias: frozenset[str]
    secrets: frozenset[str]
    takes_assignments: str
    """A pattern for the flags whose value looks like NAME=VALUE, and is no variable."""
    logging: tuple[str, ...]
    """The prefixes of the flags that only affect the log."""
    not_measured: frozenset[str]
    """The address, key-file and logging flags, which every trial sets for itself."""
    variables: Mapping[str, str]
    """The environment variable that can stand for each flag."""
    program: str = "llama-server"
    """What its users call the server."""

    @property
    def unit_owned(self) -> frozenset[str]:
        """The flags that an existing unit keeps as its own when it is given FINAL."""
        return self.not_measured | self.secrets | self.alias

    def key_among(self, names: Collection[str]) -> str | None:
        """Return the one of these flags and variables that gives the server its API key."""
        return next((each for each in (self.key, self.variables[self.key]) if each in names), None)

    def model_in(self, words: Sequence[str]) -> str | None:
        """Return the name of the model or the config that a command line serves."""
        named = [flag.values for flag in split_flags(words) if flag.name in self.models]
        return PurePath(named[-1][0]).name if named and named[-1] else None

    def address(self, port: int) -> list[str]:
        """Return the flags that make a server listen on this loopback port."""
        return [self.host, system.LOOPBACK, self.port, str(port)]
