"""FINAL's command in an existing unit, which keeps its address, logging, alias and keys."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuner import system
from tuner.accounts import unprivileged_owner
from tuner.engines import engine_of, served
from tuner.engines.base import Build, Engine
from tuner.errors import BadInput
from tuner.launchers.base import short_hash
from tuner.launchers.run_line import env_options, mount_options, words_of
from tuner.launchers.runtime import program_of
from tuner.launches.address import access_settings, listening_ports, stated_port
from tuner.launches.containers.run_line import runtime_of
from tuner.launches.flags import Options, ServingFlags, split_flags
from tuner.launches.served import ServedCommand, Serving
from tuner.launches.unit import Unit
from tuner.launches.unit_settings import limits
from tuner.launches.variables import withheld_values
from tuner.preparation.servers import stored_program
from tuner.records import Final, JobSpec
from tuner.records.secrets import SECRET_NAME, is_recordable
from tuner.services.containers import check_owns_its_containers, server_pid
from tuner.services.install import Installation
from tuner.services.takeover import Takeover
from tuner.services.units import Verbatim, quoted
from tuner.store.stored import StoredRun

_FILLED_IN = re.compile(r"""["']?(\w+=["']?)?\$\{?\w+\}?["']?""")
"""A word, or an assignment, whose whole value is a variable's."""


@dataclass(frozen=True)
class Overlay:
    """FINAL as it runs in its owner's unit, with notes for the user."""

    unit: Unit
    launch: ServedCommand
    """What the drop-in is to start."""
    running: ServedCommand
    """What the server's process must then be running, which differs if it is in a container."""
    secrets: dict[str, str]
    """The secrets that the owner's command spells out, by the variables that `launch` uses."""
    notes: list[str]

    def passed_on(self, engine: Engine) -> list[str]:
        """Return the unit's variables that have the same effect under FINAL, whatever their value.

        The others decide what FINAL replaces, or were copied out of a longer value.
        """
        theirs = self.unit.settings["ExecStart"][-1]
        words = (*self.launch.prefix, *self.launch.serving, *self.launch.env.values())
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
    check_owns_its_containers(installation.service, unit.settings, command.container)
    takeover = Takeover(engine, name, command, measured, knobs, options)
    takeover.check()
    spelling, own = _Spelling(unit, names), []
    for each in takeover.own_flags:
        is_secret = bool(each.spellings & names.secrets)
        own += [each.name, *(spelling.of(value, is_secret) for value in each.values)]
    if names.port not in access_settings(command, names):  # An upgrade can change the default.
        own += [names.port, str(_port(installation, options))]
    running = replace(measured, measured=takeover.measured, serving=own, unset=takeover.unset)
    if command.container:
        written = _in_its_container(running, takeover, spelling)
    else:
        written = _in_the_unit(running, spelling)
    withheld = [variable for variable in measured.withheld if variable in command.env]
    launch = replace(written, unset=[*written.unset, *spelling.secrets], withheld=withheld)
    running = replace(running, container=command.container) if command.container else launch
    return Overlay(unit, launch, running, spelling.secrets, takeover.notes)


def tuned_part(engine: Engine, unit: Unit) -> str:
    """Return a hash of all that FINAL replaces in a unit: not its address, logging or keys."""
    names, command = engine.SERVING, unit.command
    flags = [
        flag.words
        for flag in split_flags(command.flags)
        if flag.name not in names.unit_owned and not flag.name.startswith(names.logging)
    ]
    env = sorted(item for item in command.env.items() if _is_tuned_variable(engine, item[0]))
    own = repr((command.prefix, command.program, flags, env, str(command.folder)))
    container = command.container
    return short_hash([own, repr((container.image, container.options)) if container else ""])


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
    server = run.manifest.server
    if not server.container:  # FINAL can be from a later round than the manifest.
        server = server.model_copy(update={"command": [final.command[len(launch.prefix)]]})
    return stored_program(engine, server).inspect(engine, env, owner)


@dataclass(frozen=True)
class _Spelling:
    """Repeats a unit's words as it spells them, with a variable for each secret that it holds."""

    unit: Unit
    names: ServingFlags
    secrets: dict[str, str] = field(default_factory=dict)

    def of(self, value: str, is_secret: bool) -> str:
        return self._kept(value, _as_written(value, self.unit), is_secret)

    def of_variable(self, name: str) -> str:
        value, written = self.unit.inline_env[name], _inline(name, self.unit)
        return self._kept(value, written, not is_recordable(name), f"{name}=")

    def of_option(self, word: str) -> str:
        """Return a word of a run line. It is secret if it holds a variable's value that may be."""
        hidden = {k: v for k, v in self.unit.inline_env.items() if v and not is_recordable(k)}
        is_assignment = any(word.endswith(f"{name}={value}") for name, value in hidden.items())
        return self.of(
            word, is_assignment or any(key in word for key in _keys(self.unit, self.names))
        )

    def _kept(self, value: str, written: str, is_secret: bool, start: str = "") -> str:
        if not is_secret or (isinstance(written, Verbatim) and _FILLED_IN.fullmatch(written)):
            return written
        self.secrets[variable := f"TUNE_SECRET_{len(self.secrets) + 1}"] = value
        return Verbatim(f"{start}${{{variable}}}")


def _in_the_unit(final: ServedCommand, spelling: _Spelling) -> ServedCommand:
    """Return FINAL with the variables that the unit's own line sets."""
    kept = [name for name in spelling.unit.inline_env if name not in (*final.unset, *final.env)]
    env = {name: spelling.of_variable(name) for name in kept} | dict(final.env)
    return replace(final, env=env, prefix=_beyond_the_units(final.prefix, spelling.unit))


def _in_its_container(
    final: ServedCommand, takeover: Takeover, spelling: _Spelling
) -> ServedCommand:
    """Return the unit's own run line up to its image, and then FINAL's image and command."""
    assert final.container
    assert takeover.theirs.contents
    line, inner = takeover.theirs.contents.line, takeover.inner
    own = map(spelling.of_option, spelling.unit.argv[1 : -len(line.arguments) - 1])
    added = [*mount_options(inner.mounts), *env_options(final.env), ("--entrypoint", inner.argv[0])]
    prefix = [program_of(line.runtime), *own, *words_of(added), final.container.image]
    return replace(final, prefix=prefix, measured=inner.argv[1:], env={}, unset=[], container=None)


def _beyond_the_units(prefix: Sequence[str], unit: Unit) -> Sequence[str]:
    """Return a prefix without the start of it that stands for the unit's own settings."""
    own = [word for step in limits(unit.settings).prefix for word in step]
    return prefix[len(own) :] if [Path(word).name for word in prefix[: len(own)]] == own else prefix


def _port(installation: Installation, options: Options) -> int:
    """Return the port that the service has now, or else the one that the build would choose."""
    names = installation.engine.SERVING
    command = installation.in_effect().command
    port, pid = stated_port(command, names), server_pid(command, installation.service.state().pid)
    port = port or next(iter(listening_ports(pid) or ()), None)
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
    for key in _keys(unit, names):
        written = unit.spellings.get(key, "$")
        forms = [quoted(key.replace("$", "$$")).strip('"'), key]
        if "$" not in written:
            forms.insert(0, written)
        text = re.sub(rf"(?<![\w/.-])({'|'.join(map(re.escape, forms))})(?![\w/.-])", "<key>", text)
    return text


def _keys(unit: Unit, names: ServingFlags) -> list[str]:
    flags = split_flags(unit.command.flags)
    keys = [flag.values[0] for flag in flags if flag.name in names.secrets and flag.values]
    keys += [value for name, value in unit.command.env.items() if SECRET_NAME.search(name)]
    return list(filter(None, keys))


def _check_is_a_plain_server(name: str, unit: Unit, measured: ServedCommand) -> None:
    """Raise BadInput if the unit starts its server through a script or sudo.

    What those add, such as a key or a user, would be dropped unseen.
    """
    program = unit.command.program or ""
    is_server = Path(program).name.startswith("llama") and not system.is_script(program)
    is_server |= bool(unit.command.container)
    through_sudo = re.search(r"\bsudo\s", unit.settings["ExecStart"][-1])
    has_steps = re.search(r"sh -\w*c .*(;|&&).*(llama|vllm)", unit.settings["ExecStart"][-1])
    hidden_by = "sudo" if through_sudo else "a shell" if has_steps else None
    hidden_by = hidden_by or next(map(str, unit.command.scripts), None)
    if unit.command.service:
        raise BadInput(
            f"{name} starts its server through Compose, whose files tune does not change.",
            "Write an override with tune export --format compose, and add it to the unit.",
        )
    if (contents := unit.command.contents) and (contents.has_shell or not runtime_of(unit.argv)):
        hidden_by = hidden_by or ("a shell" if contents.has_shell else unit.argv[0])
    if hidden_by or not (is_server or program == measured.measured[0]):
        raise BadInput(
            f"{name} starts {hidden_by or program}, which hides what it serves.",
            "Put the server's own command in ExecStart, and its user in User.",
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
