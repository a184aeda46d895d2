"""Unit files. Every word is quoted for systemd's own parser, which is not a shell's."""

import glob
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tuner import system
from tuner.errors import BadInput
from tuner.launchers.runtime import program_of
from tuner.launches.served import ServedCommand, commented, heading
from tuner.records import Container, Final, Runtime
from tuner.system import EXEC_ARGUMENTS

MARK = "# Written by tune."
"""The first line of each file that tune writes, which marks it as safe to replace or remove."""

Entries = Iterable[tuple[str, str]]


class Verbatim(str):
    """A word from an existing unit, whose variables and specifiers are meant to be filled in."""


_CONTAINER_NAME = Verbatim("tune-%N")


def service_unit(final: Final, launch: ServedCommand, *, run_as: str | None) -> str:
    """Return the text of a system unit that runs as `run_as`, or of a user unit if that is None."""
    names = launch.names
    # The address is stated, because llama.cpp has changed its default port before.
    address = {names.host: system.LOOPBACK, names.port: str(names.default_port)}
    launch = launch.with_defaults(address).supervised(_CONTAINER_NAME)
    service = [("Type", "exec"), *([("User", literal(run_as))] if run_as else [])]
    service += [("Environment", quoted(f"{name}={text}")) for name, text in _variables(launch)]
    service += [("UnsetEnvironment", quoted(name)) for name in launch.outer_unset]
    service += [
        ("ExecStart", command_line(launch.argv)),
        ("Restart", "on-failure"),
        ("RestartSec", "5"),
        ("TimeoutStopSec", "30"),  # A wedged server ignores SIGTERM.
    ]
    service += _removal(launch.container) if launch.container else _sandbox(launch, bool(run_as))
    about = [("Description", f"{names.program} with {literal(final.model)}.")]
    if run_as and launch.value_of(names.rpc):
        about += [("Wants", "network-online.target"), ("After", "network-online.target")]
    elif run_as:
        about += [("After", "network.target")]
    if run_as and launch.container and launch.container.runtime is Runtime.DOCKER:
        about += [("Wants", "docker.service"), ("After", "docker.service")]
    wanted_by = "multi-user.target" if run_as else "default.target"
    return unit_file(
        heading(final, launch), Unit=about, Service=service, Install=[("WantedBy", wanted_by)]
    )


def _sandbox(launch: ServedCommand, is_system_unit: bool) -> Entries:
    if is_system_unit:  # A user's manager cannot raise a limit, and its sandbox loses GPU groups.
        yield from [("LimitMEMLOCK", "infinity"), ("ProtectSystem", "full")]
        yield "ProtectControlGroups", "yes"
    # CUDA may need the setuid nvidia-modprobe to create its devices after a reboot.
    if "CUDA" not in (launch.value_of(launch.names.devices) or " ".join(launch.env)):
        for key in ("NoNewPrivileges", "RestrictSUIDSGID", "LockPersonality"):
            yield key, "yes"


def _removal(container: Container) -> Entries:
    """Return the steps that remove the unit's container, which can outlive its client."""
    remove = command_line([program_of(container.runtime), "rm", "--force", _CONTAINER_NAME])
    return [("ExecStartPre", f"-{remove}"), ("ExecStopPost", f"-{remove}")]


def drop_in(
    launch: ServedCommand, prefixes: str = "", check: str | None = None, secrets: Path | None = None
) -> str:
    """Return the text of a drop-in that replaces a unit's ExecStart with `launch`.

    The variables go on the command line. As settings they would lose to an EnvironmentFile, and
    would reach the unit's privileged steps. A value that is `Verbatim` is the whole assignment, as
    the unit has it. `check` is a unit to run before each start, and `secrets` an EnvironmentFile.
    Of the unit's `prefixes`, @ and : only say how to read its own line.
    """
    words = [word for name in launch.unset for word in ("-u", name)]
    words += [
        text if isinstance(text, Verbatim) else f"{name}={text}"
        for name, text in _variables(launch)
    ]
    argv = _startable(launch.argv)
    line = re.sub("[@:]", "", prefixes) + command_line(
        ["/usr/bin/env", *words, *argv] if words else argv
    )
    comment = "tune rollback undoes it."
    if launch.withheld:
        comment += f"\nThe unit itself sets {', '.join(launch.withheld)}."
    service = [("EnvironmentFile", _path_pattern(secrets))] if secrets else []
    service += [("ExecStart", ""), ("ExecStart", line)]
    if not check:
        return unit_file(comment, Service=service)
    return unit_file(comment, Unit=[("Wants", check), ("After", check)], Service=service)


def environment_file(variables: Mapping[str, str]) -> str:
    """Return the text of an EnvironmentFile."""
    escaped = {name: re.sub(r'["\\`$]', r"\\\g<0>", value) for name, value in variables.items()}
    return "".join([f"{MARK}\n", *(f'{name}="{value}"\n' for name, value in escaped.items())])


def unit_file(comment: str, **sections: Entries) -> str:
    """Return the text of a unit file: tune's mark, the comment, and the sections."""
    blocks = (
        "".join([f"[{name}]\n", *(f"{key}={value}\n" for key, value in entries)])
        for name, entries in sections.items()
    )
    return f"{MARK}\n{commented(comment)}\n" + "\n".join(blocks)


def command_line(argv: Sequence[str]) -> str:
    """Return `argv` quoted for ExecStart. Only `Verbatim` words have their variables filled in."""
    return arguments(_startable(argv))


def arguments(words: Sequence[str]) -> str:
    """Return words quoted for the rest of a command line."""
    return " ".join(w if isinstance(w, Verbatim) else quoted(w.replace("$", "$$")) for w in words)


def transient_command(argv: Sequence[str]) -> str:
    """Return `argv` quoted for a property of systemd-run, in which % is no specifier."""
    return " ".join(quoted(word.replace("$", "$$")).replace("%%", "%") for word in argv)


def quoted(word: str) -> str:
    """Return the word quoted for systemd, with its specifiers and control characters escaped."""
    if re.fullmatch(r"[\w@+=:,./-]+", word, re.ASCII):
        return word
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return '"' + re.sub(r"[\x00-\x1f\x7f]", lambda c: f"\\x{ord(c[0]):02x}", escaped) + '"'


def literal(text: str) -> str:
    """Return the text made safe for a setting that takes the rest of its line, with no quoting."""
    return re.sub(r"[\x00-\x1f\x7f\\]", " ", text).replace("%", "%%")


def _path_pattern(path: Path) -> str:
    """Return the value of a setting that takes wildcards, so that it matches only this path."""
    return literal(glob.escape(str(path)))


def _startable(argv: Sequence[str]) -> list[str]:
    """Return `argv`, run through /bin/sh if the program's path has an awkward character.

    systemd refuses some characters there, and env misreads `=`.
    """
    if not argv[0].startswith("/"):  # A prefix such as + would lift the unit's limits.
        raise BadInput(f"The server {argv[0]!r} is not an absolute path.", "Tune it again.")
    awkward = re.search(r"""[\x00-\x1f\x7f\\"'$=]""", argv[0])
    return ["/bin/sh", "-c", EXEC_ARGUMENTS, *argv] if awkward else list(argv)


def _variables(launch: ServedCommand) -> Entries:
    """Return the variables to set. Raise BadInput if a name to set or unset is not valid."""
    for name in (*launch.outer_env, *launch.outer_unset):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise BadInput(f"A unit cannot set a variable named {name!r}.", "Tune without it.")
    return launch.outer_env.items()
