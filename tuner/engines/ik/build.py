"""Asking a build of the fork for its flags, its version and its devices."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tuner.engines.base import NEW_RUN, Build, NotThisEngine
from tuner.engines.ik.help import VARIABLES, parse_help
from tuner.engines.ik.logs import read_devices
from tuner.engines.llamacpp.build import QueryFailed, describe_server, query, startup_log
from tuner.errors import BadInput
from tuner.gpu.matching import ServerView
from tuner.launchers.base import Launcher
from tuner.launchers.runtime import image_of
from tuner.records import Device

NAME = "ik_llama.cpp"


def inspect_build(command: Sequence[str], env: Mapping[str, str], launcher: Launcher) -> Build:
    """Ask the binary for its flags and its version, and fingerprint its files."""
    try:
        text = query(command, ["--help"], env, launcher)
    except QueryFailed as error:  # The fork exits with status 1 after printing its help.
        if not re.search("^usage: ", text := error.output, re.MULTILINE):
            raise
    if "--smart-expert-reduction" not in (options := parse_help(text)):
        raise NotThisEngine(
            f"{command[0]} is not a build of {NAME}, to judge by its --help.",
            NEW_RUN,
            text,
        )
    server = describe_server(command, env, launcher).model_copy(update={"engine": NAME})
    return Build(server, options, launcher)


@dataclass(frozen=True)
class _LoadView:
    """The machine's GPUs as one build sees them. It names them only when it loads a model."""

    build: Build

    def devices(self, env: Mapping[str, str], rpc: Sequence[str] = ()) -> list[Device]:
        if rpc:
            raise BadInput(
                f"tune cannot use RPC servers with {NAME}.",
                "Leave out --rpc, or give --server a build of llama.cpp.",
            )
        container = self.build.launcher.container
        in_image = image_of(container.runtime, container.image).env if container else {}
        overriding = [name for name in in_image if name in VARIABLES]
        return read_devices(startup_log(self.build, env, unset=overriding))

    def addresses(self, env: Mapping[str, str], names: Sequence[str]) -> dict[str, str | None]:
        """Return nothing, since the fork logs no PCI address."""
        return {}


def server_view(build: Build) -> ServerView:
    return _LoadView(build)
