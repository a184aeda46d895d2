"""Finds the launch that --baseline stands for: a process, a unit, a config, a script or text."""

import contextlib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tuner import system
from tuner.engines import default_engine, engine_for
from tuner.engines.base import Engine
from tuner.errors import BadInput, did_you_mean
from tuner.launches.address import address_of
from tuner.launches.command import Command
from tuner.launches.config import ModelConfig
from tuner.launches.flags import Options
from tuner.launches.programs import container_format, container_refusal, is_compose_file
from tuner.launches.reader import parse_command
from tuner.launches.running import RunningServer, running_servers
from tuner.launches.unit import is_unit, read_unit, unit_address
from tuner.preparation.configs import launcher_for_file, read_config
from tuner.preparation.request import Request
from tuner.preparation.servers import program_for
from tuner.progress import Listener
from tuner.records import ConfigFormat, Identity
from tuner.text import MAX_CONFIG_BYTES, read_text

RUNNING = "running"
_PID = re.compile(r"pid:\s*(\d+)", re.IGNORECASE)
_CONTAINER = re.compile(r"container:\s*(\S+)", re.IGNORECASE)
_ASK_S = 10
_CONFIG_SUFFIXES = (".yaml", ".yml", ".ini")


@dataclass(frozen=True)
class Baseline:
    """One server's launch as the user has it today. It is read once, and outlives the server."""

    command: Command = field(default_factory=lambda: Command(None, []))
    origin: str | None = None
    """Where it was read from, for a message. None if there is no baseline."""
    unit: str | None = None
    file: Path | None = None
    """The script or config that sets its variables."""
    name: str | None = None
    """Its name in a config."""
    fixed_flags: list[str] = field(default_factory=list)
    """Those of its flags that its config gives no way to change."""
    shares_env: bool = False
    """Whether its config gives no way to set a variable for it alone."""
    server: RunningServer | None = None
    ambient: Mapping[str, str] = field(default_factory=dict)
    """The whole environment of that process, most of which has nothing to do with the server."""
    identity: Identity | None = None
    """What the server says that it serves, once it has been asked."""

    def variables(self, engine: Engine) -> dict[str, str]:
        """Return the variables that the launch sets for its server."""
        return {
            name: value
            for name, value in self.command.env.items()
            if self.ambient.get(name) != value or engine.affects_server(name)
        }


@dataclass(frozen=True)
class ConfigBaseline:
    """A config of many models, and the launch of the program that serves it."""

    config: ModelConfig
    launcher: Baseline

    def baselines(self) -> dict[str, Baseline]:
        """Return the launch of each entry that has one, by name."""
        return {
            entry.name: replace(
                self.launcher,
                command=entry.command,
                origin=f"{entry.name} in {self.config.path}",
                file=self.config.path,
                name=entry.name,
                fixed_flags=entry.fixed_flags,
                shares_env=self.config.format is ConfigFormat.PRESET
                or bool(entry.command.container),
            )
            for entry in self.config.entries
            if entry.command
        }

    def chosen(self, only: Sequence[str]) -> list[str]:
        """Return the names of the entries that --only picks, or of all if it is not given."""
        names = [entry.name for entry in self.config.entries]
        wanted = [part for text in only for part in ([text] if text in names else text.split(","))]
        if missing := [name for name in wanted if name not in names]:
            raise BadInput(
                f"{self.config.path} has no model {missing[0]}.",
                did_you_mean(missing[0], names) + f"Give --only one of {', '.join(names)}.",
            )
        return [name for name in names if name in wanted or not wanted]


def read_baseline(request: Request, listener: Listener) -> Baseline | ConfigBaseline:
    """Return the launch or the config that --baseline gives. Nothing of the user's is run."""
    engine, text = default_engine(), (request.goal.baseline or "").strip()
    if text.lower() == RUNNING or _PID.fullmatch(text) or _CONTAINER.fullmatch(text):
        server = _running_server(text)
        command = server.launch()
        ambient = {} if command.container else command.env
        baseline = Baseline(command, server.title, server=server, ambient=ambient)
    elif is_unit(text):
        baseline = Baseline(read_unit(text), text, unit=unit_address(text))
    else:
        only = request.goal.only
        baseline = _from_file(engine, text, only) or _from_text(engine, text, only)
    engine = engine_for(baseline.command.program)
    for note in baseline.command.notes:
        listener.warn(note)
    if config := read_config(
        engine, baseline.command, partial(_options_of, engine, baseline, request, listener)
    ):
        if baseline.command.is_picked:
            raise BadInput(
                f"The server that --only picks serves the config {config.path}.",
                "Give --baseline that file, and leave out --only.",
            )
        return ConfigBaseline(config, baseline)
    is_picked = baseline.command.is_picked or request.goal.only == [baseline.command.service]
    if request.goal.only and not is_picked:
        raise BadInput(
            "--only picks models from a config, and the baseline is a single server.",
            "Leave it out, or give --baseline llama-swap's config or a router's presets.",
        )
    return _with_live_identity(engine, baseline, listener) if baseline.server else baseline


def _options_of(
    engine: Engine, baseline: Baseline, request: Request, listener: Listener
) -> Options:
    program = program_for(engine, baseline.command, request.hardware, listener)
    variables, _ = engine.inherit_environment([], baseline.variables(engine), Listener())
    return program.identify(engine, variables)[1].options


def no_model_error() -> BadInput:
    """Return the error for tune with nothing to tune, which says how to tune what is running."""
    if not (servers := running_servers()):
        return BadInput(
            "No model was given, and no llama-server is running.",
            "Run tune --model X.gguf, or try tune demo.",
        )
    return BadInput(*_listing(servers, "No model was given. "))


def _listing(servers: Sequence[RunningServer], lead: str = "") -> tuple[str, str]:
    """Return a sentence that names the servers, and the command that tunes each."""
    lines = []
    for server in servers:
        words = ["tune", "--baseline", RUNNING if len(servers) == 1 else f"pid:{server.pid}"]
        words += ["--stop-unit", server.unit] if server.unit else []
        model = engine_for(server.command.program).SERVING.model_in(server.command.flags)
        about = f"{server.title}, with {model}" if model else server.title
        lines.append(f"{about}:\n  {system.shell_line(words)}")
    if len(servers) == 1:
        return f"{lead}A server is running.", f"To tune {lines[0]}"
    return f"{lead}{len(servers)} servers are running.", "\n".join(["Choose one.", *lines])


def _running_server(text: str) -> RunningServer:
    servers = running_servers()
    if given := _PID.fullmatch(text):
        # The id may be that of a model's server under a router, or of the script around a server.
        pid = int(given[1])
        servers = [s for s in servers if pid in s.pids() or pid == s.parent_pid != 1]
        if not servers:
            raise BadInput(
                f"Process {pid} is not a llama-server that is running.",
                "Run tune alone to list those that are.",
            )
    if given := _CONTAINER.fullmatch(text):
        servers = [s for s in servers if s.container and s.container.is_called(given[1])]
        if not servers:
            raise BadInput(
                f"No server is running in a container called {given[1]}.",
                "Run tune alone to list those that are.",
            )
    if not servers:
        raise BadInput(
            "No llama-server is running.",
            "Start it, or give --baseline its command, script, unit or config.",
        )
    if len(servers) > 1:
        raise BadInput(*_listing(servers))
    return servers[0]


def _with_live_identity(engine: Engine, baseline: Baseline, listener: Listener) -> Baseline:
    """Ask the running server what it serves. One that will not say is asked again by a trial."""
    assert baseline.server
    identity = None
    if address := address_of(baseline.command, engine.SERVING, baseline.server.pid):
        with contextlib.closing(engine.connect(address, _ASK_S)) as endpoint:
            identity = endpoint.identity()
    if not identity:
        listener.warn(
            f"{baseline.origin} does not say what it serves, so its flags are read alone."
        )
    return replace(baseline, identity=identity)


def _from_file(engine: Engine, name: str, only: Sequence[str]) -> Baseline | None:
    """Return the launch of a config or a Compose file. None if the name is neither's."""
    path = system.expand_home(name).absolute()
    if not system.is_readable_file(path):
        return None
    if os.access(path, os.X_OK) and path.suffix not in _CONFIG_SUFFIXES:
        return None
    if path.suffix.lower() == ".gguf":
        raise BadInput(f"{path} is a model, and not a launch.", "Give it to --model.")
    text = read_text(path, MAX_CONFIG_BYTES)
    if container := container_format(path, text):
        raise container_refusal(f"{path} is {container}")
    if is_compose_file(text):
        return _from_text(engine, str(path), only)
    launcher = launcher_for_file(engine, path, text)
    return Baseline(launcher, str(path)) if launcher else None


def _from_text(engine: Engine, text: str, only: Sequence[str]) -> Baseline:
    """Return the launch in pasted text, or in the script that the text names."""
    if not text:
        return Baseline()
    command = parse_command(text, serving=engine.SERVING, only=only)
    program = command.program or ""
    is_server = Path(program).name.startswith("llama")
    if program and not (
        command.flags or is_server or Path(program).exists() or shutil.which(program)
    ):
        raise BadInput(
            f"--baseline {text} is neither flags, a command, a unit nor a file.",
            "Check the path. A unit's name ends in .service, and a running server is `running`.",
        )
    script = command.scripts[0] if command.scripts else None
    return Baseline(command, str(script or "the pasted command"), file=script)
