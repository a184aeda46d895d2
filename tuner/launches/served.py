"""FINAL as it is served: the measured command, with an address and logging put back."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from tuner import system
from tuner.errors import BadInput
from tuner.launchers.run_line import Inner, inner_command, run_line
from tuner.launches.containers.network import on_host_network, outer_address
from tuner.launches.flags import ServingFlags, split_flags, words_of_flags
from tuner.records import Container, Final, Launch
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
        if key_file and not names.key_file:
            raise BadInput(
                f"{names.program} cannot read its keys from a file.",
                f"Leave out --api-key-file, and set {names.variables[names.key]} for the server.",
            )
        given = {names.host: self.host, names.port: self.port, names.key_file: key_file}
        return {flag: str(value) for flag, value in given.items() if flag and value is not None}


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

    dropped_key: str | None = None
    container: Container | None = None
    """The container that it runs in. All the other fields then describe the server inside."""

    @classmethod
    def of(
        cls, final: Final, launch: Launch, names: ServingFlags, container: Container | None = None
    ) -> Self:
        unset = [name for name in launch.unset_env if name not in final.env]
        env = without_variables(final.env, launch.withheld_env)
        measured, serving = final.command[len(launch.prefix) :], launch.serving_flags
        command = cls(names, measured, serving, env, unset, launch.withheld_env, launch.prefix)
        return replace(command, container=container, dropped_key=launch.dropped_key)

    @property
    def argv(self) -> list[str]:
        """The command to run on this machine, in `outer_env` and without `outer_unset`."""
        if not self.container:
            return [*self.prefix, *self.measured, *self.serving]
        env = {**self.env, **dict.fromkeys(self.withheld)}
        return run_line(self.container, self.inner, self.container.serving_options, env)

    @property
    def inner(self) -> Inner:
        assert self.container
        return inner_command(self.container, [*self.measured, *self.serving], self.unset)

    @property
    def outer_env(self) -> Mapping[str, str]:
        return {} if self.container else self.env

    @property
    def outer_unset(self) -> Sequence[str]:
        return () if self.container else self.unset

    @property
    def address(self) -> tuple[str | None, str | None]:
        """The host and port at which it is reached on this machine, as far as they are stated."""
        host, port = self.value_of(self.names.host), self.value_of(self.names.port)
        return outer_address(self.container, host, port) if self.container else (host, port)

    def value_of(self, *spellings: str | None) -> str | None:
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

    def reached_by(self, flags: Mapping[str, str]) -> "ServedCommand":
        """Return the command with these serving flags, where an address is one on this machine."""
        moves = self.container and not {self.names.host, self.names.port}.isdisjoint(flags)
        return (self.on_host_network() if moves else self).with_flags(flags)

    def on_host_network(self) -> "ServedCommand":
        """Return the command with its container on this machine's network, at the same address."""
        if not self.container:
            return self
        address = dict(zip((self.names.host, self.names.port), self.address, strict=True))
        moved = replace(self, container=on_host_network(self.container))
        return moved.with_flags({flag: value for flag, value in address.items() if value})

    def supervised(self, name: str) -> "ServedCommand":
        """Return the command with its container in the foreground, under a name to stop it by."""
        if not self.container:
            return self
        own = ("--name", "--detach", "--restart", "--rm")
        kept = [option for option in self.container.serving_options if option[0] not in own]
        options = {"serving_options": [("--rm", None), ("--name", name), *kept]}
        return replace(self, container=self.container.model_copy(update=options))

    def with_defaults(self, flags: Mapping[str, str]) -> "ServedCommand":
        """Return the command with those of the flags that it does not already have."""
        return self.with_flags({k: v for k, v in flags.items() if self.value_of(k) is None})

    def shell_line(self) -> str:
        return system.shell_line(self.argv, self.outer_env, self.outer_unset)

    @property
    def withheld_notes(self) -> list[str]:
        notes = []
        if self.withheld:
            notes.append(
                f"The baseline also set {', '.join(self.withheld)}. tune does not save those "
                "values, which could be secret, so set any that the server needs."
            )
        if self.dropped_key and not self.value_of(self.names.key_file):
            notes.append(
                f"The baseline also set a key, with {self.dropped_key}. tune does not save it, "
                "so give it again, or the server will ask for none."
            )
        if self.container and self.container.left_out:
            notes.append(
                f"The baseline's container also had {', '.join(self.container.left_out)}. "
                "tune does not save those, which could hold a secret, so add any that you need."
            )
        return notes

    @property
    def exposure_notes(self) -> list[str]:
        """A warning, if other machines could use the server without a key."""
        host = self.address[0] or system.LOOPBACK
        private = host in (system.LOOPBACK, "localhost", "::1") or host.endswith(".sock")
        if private or self.value_of(self.names.key_file):
            return []
        names = self.names
        remedy = "Give --api-key-file" if names.key_file else f"Set {names.variables[names.key]}"
        return [f"It listens on {host} with no key. {remedy} to require one."]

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
