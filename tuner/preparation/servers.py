"""Finds the server that --server, a baseline or a stored run stands for: a program or an image."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tuner.accounts import Account
from tuner.engines import engine_for, engine_for_image, inspect_server
from tuner.engines.base import NEW_RUN, Build, Engine
from tuner.errors import BadInput
from tuner.gpu.selection import container_options
from tuner.launchers import launcher_for
from tuner.launchers.runtime import Image, image_of
from tuner.launches.command import Command
from tuner.launches.containers.network import ALONE
from tuner.launches.programs import is_server, without_module
from tuner.launches.script import check_passes_arguments
from tuner.preparation.downloads import provide_server
from tuner.preparation.request import HardwareOptions
from tuner.progress import Listener
from tuner.records import Container, Runtime, Server

_IMAGE = re.compile(rf"({'|'.join(Runtime)}):(?://)?(.*)")
_GIVES_GPUS = {"--gpus", "--device", "--runtime", "--privileged"}


class Program(NamedTuple):
    """The command that starts a server, and the container that it runs in if there is one."""

    command: list[str]
    container: Container | None = None

    @property
    def title(self) -> str:
        return self.container.title if self.container else self.command[0]

    def inspect(
        self, engine: Engine, env: Mapping[str, str], account: Account | None = None
    ) -> Build:
        """Return the build of a run's server. Raise BadInput if it is of another engine."""
        launcher = launcher_for(self.container, account)
        found, build = inspect_server(engine, self.command, env, launcher)
        if found is not engine:
            raise BadInput(
                f"{self.title} is a build of {build.server.engine}, which this run did not tune.",
                NEW_RUN,
            )
        return build

    def identify(self, expected: Engine, env: Mapping[str, str]) -> tuple[Engine, Build]:
        """Return the server's build and its engine, which can be a fork of the one expected."""
        return inspect_server(expected, self.command, env, launcher_for(self.container))


def runs_in_container(baseline: Command, hardware: HardwareOptions) -> bool:
    return bool(_IMAGE.fullmatch(hardware.server) if hardware.server else baseline.container)


def expected_engine(baseline: Command, hardware: HardwareOptions) -> Engine:
    """Return the engine of the server that --server names, or else of the baseline's."""
    theirs = engine_for(baseline.program)
    if not hardware.server:
        return theirs
    if (named := _IMAGE.fullmatch(hardware.server)) and named[2]:
        program = _server_of(image_of(Runtime(named[1]), named[2]))
        ours = engine_for(program) if program else engine_for_image(named[2])
    else:
        ours = engine_for(hardware.server)
    if baseline.program and ours is not theirs:
        raise BadInput(
            f"The baseline runs {theirs.SERVING.program}, whose flags and models are not those of "
            f"{ours.SERVING.program}.",
            "Leave out --server, or give --model in place of --baseline.",
        )
    return ours


def program_for(
    engine: Engine, baseline: Command, hardware: HardwareOptions, listener: Listener
) -> Program:
    """Return the server that --server names, or else the baseline's if it is safe to run."""
    if not runs_in_container(baseline, hardware):
        if not hardware.server:
            check_passes_arguments(engine.locate_server(baseline.program))
        given = provide_server(engine, hardware, listener) or baseline.program
        return Program(engine.find_server(given))
    if hardware.server:
        command, container = _in_image(engine, hardware.server, baseline.container)
    else:
        command, container = engine.command_of(str(baseline.program)), baseline.container
    assert container
    # A launch that has no GPU is taken to be for the CPU, unless --gpus names some.
    keeps_its_own = baseline.container and hardware.gpus.strip().lower() == "all"
    if not (keeps_its_own or _GIVES_GPUS.intersection(name for name, _ in container.options)):
        options = [*container.options, *container_options(hardware.gpus, container.runtime)]
        container = container.model_copy(update={"options": options})
    return Program(command, container)


def stored_program(engine: Engine, server: Server, other: str | None = None) -> Program:
    """Return a run's server as it is now, or the `other` that a retune is to move to."""
    if other and bool(_IMAGE.fullmatch(other)) != bool(server.container):
        raise BadInput(
            f"The run's server is {server.title}, and a retune cannot move between a container "
            "and a program on this machine.",
            f"Start a new run, with tune --server {other}.",
        )
    if not server.container:
        return Program(engine.find_server(other or server.command[0]))
    if other:
        return _in_image(engine, other, server.container)
    entrypoint = image_of(server.container.runtime, server.container.image).entrypoint
    return Program(server.command, server.container.model_copy(update={"entrypoint": entrypoint}))


def _server_of(image: Image) -> str | None:
    """Return the program that an image starts, if that is a server."""
    words = without_module(image.entrypoint or image.cmd)
    if not (words and is_server(words)):
        return None
    return str(Path(image.workdir, words[0])) if "/" in words[0] else words[0]


def _in_image(engine: Engine, given: str, like: Container | None) -> Program:
    """Return the server in the image that --server names, with the options of `like`."""
    named = _IMAGE.fullmatch(given)
    assert named
    runtime, name = Runtime(named[1]), named[2]
    if not name:
        raise BadInput(f"--server {given} names no image.", f"Write it as {runtime}:IMAGE.")
    image = image_of(runtime, name)
    needed = list(engine.JOB.CONTAINER_OPTIONS)
    alone = Container(runtime=runtime, image=name, options=needed, serving_options=ALONE)
    own = {"runtime": runtime, "image": name, "entrypoint": image.entrypoint}
    container = (like or alone).model_copy(update=own)
    if started := _server_of(image):
        return Program(engine.command_of(started), container)
    for program in engine.PROGRAMS_IN_IMAGES:
        if launcher_for(container).can_run(Path(program)):
            return Program(engine.command_of(program), container)
    raise BadInput(
        f"{name} does not start a server, and has none of {', '.join(engine.PROGRAMS_IN_IMAGES)}.",
        f"Say where it is, with --baseline '{runtime} run --entrypoint PATH {name}'.",
    )
