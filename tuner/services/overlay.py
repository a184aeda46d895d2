"""FINAL's command in an existing unit, which keeps its address, logging, alias and keys."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tuner import system
from tuner.accounts import unprivileged_owner
from tuner.engines import engine_of, served
from tuner.engines.base import Build, Engine
from tuner.errors import BadInput
from tuner.launcher import launcher_for
from tuner.launches.address import access_settings, listening_ports, stated_port
from tuner.launches.command import Command
from tuner.launches.flags import Options, ServingFlags, sift, split_flags, words_of_flags
from tuner.launches.served import ServedCommand, Serving
from tuner.launches.unit import Unit
from tuner.launches.unit_settings import limits
from tuner.launches.variables import withheld_values
from tuner.records import Final, JobSpec
from tuner.records.secrets import SECRET_NAME, is_recordable
from tuner.services.install import Installation
from tuner.services.units import Verbatim, drop_in, quoted
from tuner.space.knobs import Knobs
from tuner.store.stored import StoredRun

_FILLED_IN = re.compile(r"""["']?\w+=["']?\$\{\w+\}["']?""")
"""An assignment whose whole value is another variable's."""


@dataclass(frozen=True)
class Overlay:
    """The text of a drop-in that runs FINAL, with notes for the user."""

    text: str
    holds_a_secret: bool
    """Whether the text repeats a key, or another value spelt out on the unit's command line."""
    notes: list[str]


def overlay_for(
    installation: Installation, run: StoredRun, job: JobSpec, final: Final, serving: Serving
) -> Overlay:
    """Return the drop-in that makes an existing unit run FINAL."""
    engine, name = installation.engine, installation.service.name
    unit = installation.without_our_drop_in()
    names, command = engine.SERVING, unit.command
    for flag, value in serving.as_flags(names).items():
        if access_settings(command, names).get(flag) != value:
            raise BadInput(
                f"{name} exists, and keeps its own {flag}.",
                f"Leave out {flag}, or change it in the unit.",
            )
    options = build_of(run, final, command.env).options
    measured, knobs = served(final, run.manifest), run.knobs(job, engine.KNOBS)
    _check_is_a_plain_server(name, unit, measured)
    if not set(command.prefix) <= set(measured.prefix):
        raise BadInput(
            f"{name} starts its server through {system.shell_line(command.prefix)}, "
            "and FINAL was measured without that.",
            f"Tune what it runs, with tune --baseline {name} --stop-unit {name}",
        )
    accepted, refused = sift(command.flags, options)
    guards = {names.key, names.key_file, names.tls_key, names.tls_certificate, names.host}
    if lost := [flag.name for flag in refused if flag.name in guards]:
        raise BadInput(
            f"This build does not take {name}'s {lost[0]}, without which it would be exposed.",
            "Change that flag in the unit.",
        )
    kept = replace(command, flags=words_of_flags(accepted))
    _check_nothing_is_lost(engine, name, kept, measured, knobs, options)
    launch = _in_the_unit(engine, unit, measured, knobs, options)
    if names.port not in access_settings(command, names):  # An upgrade can change the default.
        launch = launch.with_flags({names.port: str(_port(installation, options))})
    text = drop_in(launch)
    gone = [flag.words[0] for flag in refused if not engine.is_tuned(flag.name, options)]
    notes = [f"This build does not take {name}'s {flag}, so it is left out." for flag in gone]
    unset = [variable for variable in measured.withheld if variable not in command.env]
    notes += replace(measured, withheld=unset).withheld_notes
    if holds_a_secret := without_secrets(text, unit, names) != text:
        notes.append(
            f"The drop-in has to repeat a key or variable from {name}'s ExecStart, so keep it "
            "private. Move that to an EnvironmentFile, and the drop-in will not hold it."
        )
    return Overlay(text, holds_a_secret, notes)


def build_of(run: StoredRun, final: Final, unit_env: Mapping[str, str] | None = None) -> Build:
    """Inspect FINAL's server. A wrapper may need `unit_env`, the variables of the unit to run it.

    Root does not read the unit that another user's folder names, whose variables it would reveal.
    """
    engine, launch, owner = (
        engine_of(run.manifest),
        run.manifest.launch,
        unprivileged_owner(run.path),
    )
    source = (unit_env or {}) if owner or unit_env else withheld_values(launch)
    env = {name: source[name] for name in launch.withheld_env if name in source} | final.env
    server = engine.find_server(final.command[len(launch.prefix)])
    return engine.inspect_build(server, env, launcher_for(server, owner))


def _in_the_unit(
    engine: Engine, unit: Unit, measured: ServedCommand, knobs: Knobs, options: Options
) -> ServedCommand:
    """Return FINAL with the unit's own address, logging, alias and keys, and no stray variable."""
    names, env = engine.SERVING, unit.command.env
    own = [
        flag for flag in sift(unit.command.flags, options)[0] if flag.spellings & names.unit_owned
    ]
    own_variables = {options[flag].variable for flag in names.unit_owned if flag in options}
    tuned = {knob.env for knob in knobs.values()}
    stray = [variable for variable in env if engine.affects_server(variable) or variable in tuned]
    not_unset = {*measured.env, *own_variables, names.variables[names.key]}
    unset = [v for v in dict.fromkeys([*measured.unset, *stray]) if v not in not_unset]
    flags = split_flags(measured.measured)
    alias_variables = {options[flag].variable for flag in names.alias if flag in options}
    if any(flag.name in names.alias for flag in own) or alias_variables.intersection(env):
        flags = [flag for flag in flags if flag.name not in names.alias]
    return replace(
        measured,
        measured=words_of_flags(flags),
        serving=[
            word
            for flag in own
            for word in (flag.name, *(_as_written(v, unit) for v in flag.values))
        ],
        env={v: _inline(v, unit) for v in unit.inline_env if v not in unset} | dict(measured.env),
        unset=unset,
        prefix=_beyond_the_units(measured.prefix, unit),
        withheld=[variable for variable in measured.withheld if variable in env],
    )


def _beyond_the_units(prefix: Sequence[str], unit: Unit) -> Sequence[str]:
    """Return a prefix without the start of it that stands for the unit's own settings."""
    own = [word for step in limits(unit.settings).prefix for word in step]
    return prefix[len(own) :] if [Path(word).name for word in prefix[: len(own)]] == own else prefix


def _port(installation: Installation, options: Options) -> int:
    """Return the port that the service has now, or else the one that the build would choose."""
    names = installation.engine.SERVING
    port = stated_port(installation.in_effect().command, names)
    port = port or next(iter(listening_ports(installation.service.state().pid) or ()), None)
    return port or int(options[names.port].default or names.default_port)


def without_secrets(text: str, unit: Unit, names: ServingFlags) -> str:
    """Return the text with the unit's keys, and its withheld inline variables' values, hidden."""
    for variable, value in unit.inline_env.items():
        assignment = f"{variable}={value}"
        spelling = unit.spellings.get(assignment, assignment)
        if value and not (is_recordable(variable) or _FILLED_IN.fullmatch(spelling)):
            forms = [spelling, quoted(assignment.replace("$", "$$")), assignment]
            forms += [f"{variable}={quote}{value}{quote}" for quote in ("'", '"', '\\"')]
            text = re.sub("|".join(map(re.escape, forms)), f"{variable}=<hidden>", text)
    flags = split_flags(unit.command.flags)
    keys = [flag.values[0] for flag in flags if flag.name in names.secrets and flag.values]
    keys += [value for name, value in unit.command.env.items() if SECRET_NAME.search(name)]
    for key in filter(None, keys):
        written = unit.spellings.get(key, "$")
        forms = [quoted(key.replace("$", "$$")).strip('"'), key]
        if "$" not in written:
            forms.insert(0, written)
        text = re.sub(rf"(?<![\w/.-])({'|'.join(map(re.escape, forms))})(?![\w/.-])", "<key>", text)
    return text


def _check_is_a_plain_server(name: str, unit: Unit, measured: ServedCommand) -> None:
    """Raise BadInput if the unit starts its server through a script or sudo.

    What those add, such as a key or a user, would be dropped unseen.
    """
    program = unit.command.program or ""
    is_script = False
    with contextlib.suppress(OSError), Path(program).open("rb") as file:
        is_script = file.read(2) == b"#!"
    is_server = Path(program).name.startswith("llama") and not is_script
    through_sudo = re.search(r"\bsudo\s", unit.settings["ExecStart"][-1])
    has_steps = re.search(r"sh -\w*c .*(;|&&).*llama", unit.settings["ExecStart"][-1])
    hidden_by = "sudo" if through_sudo else "a shell" if has_steps else None
    hidden_by = hidden_by or next(map(str, unit.command.scripts), None)
    if hidden_by or not (is_server or program == measured.measured[0]):
        raise BadInput(
            f"{name} starts {hidden_by or program}, which hides what it serves.",
            "Put the server's own command in ExecStart, and its user in User.",
        )


def _check_nothing_is_lost(
    engine: Engine,
    name: str,
    command: Command,
    measured: ServedCommand,
    knobs: Knobs,
    options: Options,
) -> None:
    """Refuse a unit with a flag that FINAL was measured without, and that is not the unit's own.

    Keeping such a flag would serve what was never measured. Dropping it would change the service.
    """
    covered = {
        *measured.measured,
        *engine.KNOBS.own_flags(knobs),
        *engine.SERVING.unit_owned,
    }
    lost = [
        system.shell_line(flag.words)
        for flag in sift(engine.read_baseline(command, options).flags, options)[0]
        if covered.isdisjoint(flag.spellings) and not engine.is_tuned(flag.name, options)
    ]
    if lost:
        raise BadInput(
            f"{name} has {', '.join(lost)}, and FINAL was measured without that.",
            f"Tune what it runs, with tune --baseline {name} --stop-unit {name}",
        )


def _as_written(value: str, unit: Unit) -> str:
    """Return a flag's value as the unit spells it, so that a key in a variable is not copied."""
    if value in unit.spellings:
        return Verbatim(unit.spellings[value])
    if variable := next((name for name, text in unit.command.env.items() if text == value), None):
        return Verbatim(f"${{{variable}}}")
    return _literal(value)


def _inline(variable: str, unit: Unit) -> str:
    """Return the assignment as the unit's command line spells it, or failing that, the value."""
    value = unit.inline_env[variable]
    spelling = unit.spellings.get(f"{variable}={value}")
    return Verbatim(spelling) if spelling else _literal(value)


def _literal(value: str) -> str:
    """Return the value. Raise BadInput if a shell would have to expand it."""
    if "$" in value or "`" in value:
        raise BadInput(
            "The unit has a shell work out its address, a key or a variable, "
            "which a drop-in cannot repeat.",
            "Give the server that value directly, or use --api-key-file.",
        )
    return value
