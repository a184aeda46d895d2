"""FINAL's command in an existing unit, which keeps its address, logging, alias and keys."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tuner import system
from tuner.accounts import unprivileged_owner
from tuner.engines import engine_of, served
from tuner.engines.base import Build, Engine
from tuner.errors import BadInput
from tuner.launcher import launcher_for, short_hash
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
from tuner.services.units import Verbatim, quoted
from tuner.space.knobs import Knobs
from tuner.store.stored import StoredRun

_FILLED_IN = re.compile(r"""["']?(\w+=["']?)?\$\{?\w+\}?["']?""")
"""A word, or an assignment, whose whole value is a variable's."""


@dataclass(frozen=True)
class Overlay:
    """FINAL as it runs in its owner's unit, with notes for the user."""

    unit: Unit
    launch: ServedCommand
    secrets: dict[str, str]
    """The secrets that the owner's command spells out, by the variables that `launch` uses."""
    notes: list[str]

    def passed_on(self, engine: Engine) -> list[str]:
        """Return the unit's variables that have the same effect under FINAL, whatever their value.

        The others decide what FINAL replaces, or were copied out of a longer value.
        """
        theirs = self.unit.settings["ExecStart"][-1]
        words = (*self.launch.serving, *self.launch.env.values())
        ours = " ".join(word for word in words if isinstance(word, Verbatim))
        return [
            name
            for name in self.unit.env
            if name not in (*self.launch.env, *self.launch.unset)
            if not _is_tuned_variable(engine, name)
            if _references(name, theirs) == _references(name, ours)
        ]


def overlay_for(
    installation: Installation, run: StoredRun, job: JobSpec, final: Final, serving: Serving
) -> Overlay:
    """Return what a drop-in must run to give an existing unit FINAL."""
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
    launch, secrets = _in_the_unit(engine, unit, measured, knobs, options)
    if names.port not in access_settings(command, names):  # An upgrade can change the default.
        launch = launch.with_flags({names.port: str(_port(installation, options))})
    gone = [flag.words[0] for flag in refused if not engine.is_tuned(flag.name, options)]
    notes = [f"This build does not take {name}'s {flag}, so it is left out." for flag in gone]
    unset = [variable for variable in measured.withheld if variable not in command.env]
    notes += replace(measured, withheld=unset).withheld_notes
    return Overlay(unit, launch, secrets, notes)


def tuned_part(engine: Engine, unit: Unit) -> str:
    """Return a hash of all that FINAL replaces in a unit: not its address, logging or keys."""
    names, command = engine.SERVING, unit.command
    flags = [
        flag.words
        for flag in split_flags(command.flags)
        if flag.name not in names.unit_owned and not flag.name.startswith(names.logging)
    ]
    env = sorted(item for item in command.env.items() if _is_tuned_variable(engine, item[0]))
    return short_hash([repr((command.prefix, command.program, flags, env, str(command.folder)))])


def _is_tuned_variable(engine: Engine, name: str) -> bool:
    is_own = name in engine.SERVING.variables.values() or SECRET_NAME.search(name)
    return engine.affects_server(name) and not is_own


def _references(variable: str, line: str) -> int:
    return len(re.findall(rf"\$\{{?{variable}\b", line))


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
) -> tuple[ServedCommand, dict[str, str]]:
    """Return FINAL with the unit's own address, logging, alias and keys, and no stray variable.

    A variable stands for each secret that the unit spells out. Their values are returned too.
    """
    names, env = engine.SERVING, unit.command.env
    secrets: dict[str, str] = {}

    def kept(value: str, written: str, is_secret: bool, start: str = "") -> str:
        if not is_secret or (isinstance(written, Verbatim) and _FILLED_IN.fullmatch(written)):
            return written
        secrets[variable := f"TUNE_SECRET_{len(secrets) + 1}"] = value
        return Verbatim(f"{start}${{{variable}}}")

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
    serving = []
    for flag in own:
        is_secret = bool(flag.spellings & names.secrets)
        serving += [flag.name, *(kept(v, _as_written(v, unit), is_secret) for v in flag.values)]
    inline = {
        name: kept(value, _inline(name, unit), not is_recordable(name), f"{name}=")
        for name, value in unit.inline_env.items()
        if name not in (*unset, *measured.env)
    }
    launch = replace(
        measured,
        measured=words_of_flags(flags),
        serving=serving,
        env=inline | dict(measured.env),
        unset=[*unset, *secrets],
        prefix=_beyond_the_units(measured.prefix, unit),
        withheld=[variable for variable in measured.withheld if variable in env],
    )
    return launch, secrets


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
    is_server = Path(program).name.startswith("llama") and not system.is_script(program)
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
    line = unit.settings["ExecStart"][-1]
    used = (name for name, text in unit.env.items() if text == value and _references(name, line))
    if variable := next(used, None):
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
