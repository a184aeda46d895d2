"""FINAL as it is served: the measured command, with an address and logging put back."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from tuner import system
from tuner.launches.flags import ServingFlags, split_flags, words_of_flags
from tuner.records import Final, Launch
from tuner.records.secrets import without_variables

_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|[^ ])+""")


@dataclass(frozen=True)
class Serving:
    """The address and key file that the user asks for, on top of the run's serving flags."""

    host: str | None = None
    port: int | None = None
    api_key_file: Path | None = None

    def as_flags(self, names: ServingFlags) -> dict[str, str]:
        key_file = self.api_key_file.expanduser().absolute() if self.api_key_file else None
        given = {names.host: self.host, names.port: self.port, names.key_file: key_file}
        return {flag: str(value) for flag, value in given.items() if value is not None}


@dataclass(frozen=True)
class ServedCommand:
    """The command that starts FINAL for real use."""

    names: ServingFlags
    measured: Sequence[str]
    serving: Sequence[str]
    env: Mapping[str, str]
    unset: Sequence[str]
    withheld: Sequence[str] = ()
    """The names of variables that the trials also had, but whose values are not saved."""
    prefix: Sequence[str] = ()
    """The programs that the server is started through. They are not part of `measured`."""

    @classmethod
    def of(cls, final: Final, launch: Launch, names: ServingFlags) -> Self:
        unset = [name for name in launch.unset_env if name not in final.env]
        env = without_variables(final.env, launch.withheld_env)
        measured, withheld = final.command[len(launch.prefix) :], launch.withheld_env
        return cls(names, measured, launch.serving_flags, env, unset, withheld, launch.prefix)

    @property
    def argv(self) -> list[str]:
        return [*self.prefix, *self.measured, *self.serving]

    def value_of(self, *spellings: str) -> str | None:
        """Return the last value that the command gives a flag under any of these spellings."""
        flags = split_flags([*self.measured, *self.serving])
        values = [flag.words[-1] for flag in flags if flag.name in spellings]
        return values[-1] if values else None

    def without(self, *flags: str) -> "ServedCommand":
        kept = words_of_flags(flag for flag in split_flags(self.serving) if flag.name not in flags)
        return replace(self, serving=kept)

    def with_flags(self, flags: Mapping[str, str]) -> "ServedCommand":
        """Return the command with these serving flags in place of any that have the same names."""
        added = [word for pair in flags.items() for word in pair]
        return replace(self, serving=[*self.without(*flags).serving, *added])

    def with_defaults(self, flags: Mapping[str, str]) -> "ServedCommand":
        """Return the command with those of the flags that it does not already have."""
        return self.with_flags({k: v for k, v in flags.items() if self.value_of(k) is None})

    def shell_line(self) -> str:
        return system.shell_line(self.argv, self.env, self.unset)

    @property
    def withheld_notes(self) -> list[str]:
        if not self.withheld:
            return []
        return [
            f"The baseline also set {', '.join(self.withheld)}. tune does not save those values, "
            "which could be secret, so set any that the server needs."
        ]

    @property
    def exposure_notes(self) -> list[str]:
        """A warning, if other machines could use the server without a key."""
        host = self.value_of(self.names.host) or system.LOOPBACK
        private = host in (system.LOOPBACK, "localhost", "::1") or host.endswith(".sock")
        if private or self.value_of(self.names.key_file):
            return []
        return [f"It listens on {host} with no key. Give --api-key-file to require one."]

    def printed(self, columns: int | None) -> str:
        """Return the paragraph that gives FINAL's command: on one line, or within `columns`."""
        line = self.shell_line()
        command = _continued(line, columns) if columns and not system.WINDOWS else line
        return "\n".join(["FINAL command:", command, *self.withheld_notes])


def _continued(line: str, columns: int) -> str:
    """Return a shell line broken before flags, in a way that can still be pasted."""
    pieces: list[str] = []
    for word in _SHELL_WORD.findall(line):
        if pieces and pieces[-1].startswith("-") and not re.match("--?[A-Za-z]", word):
            pieces[-1] += f" {word}"
        else:
            pieces.append(word)
    lines = pieces[:1]
    for piece in pieces[1:]:
        if len(f"{lines[-1]} {piece} \\") <= columns:
            lines[-1] += f" {piece}"
        else:
            lines.append(f"  {piece}")
    return " \\\n".join(lines)


def commented(text: str, mark: str = "#") -> str:
    """Return the text as comment lines.

    No line ends in a backslash, which some parsers take to continue even a comment.
    """
    lines = (f"{mark} {line}".rstrip() for line in text.splitlines())
    return "".join(f"{line} {mark}\n" if line.endswith("\\") else f"{line}\n" for line in lines)


def provenance(final: Final) -> str:
    """Return a sentence that names the model that FINAL was tuned for, and its decode speed."""
    return f"Tuned for {final.model!r}: it decoded at {final.avg_tps:.1f} tok/s."


def heading(final: Final, served: ServedCommand, *notes: str) -> str:
    """Return the text of the comment at the top of an export."""
    return "\n".join([provenance(final), *served.withheld_notes, *notes])
