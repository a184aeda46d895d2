"""The registry of engines: the only code that imports a particular one.

An engine is a kind of inference server. All that is known about it is in its own package, which is
imported only when a run uses it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import cast

from tuner.engines.base import Build, Engine, NotThisEngine
from tuner.errors import BadInput
from tuner.launchers.base import Launcher
from tuner.launches.programs import name_of
from tuner.launches.served import ServedCommand, Serving
from tuner.records import DEFAULT_ENGINE, Final, Manifest


@dataclass(frozen=True)
class _Entry:
    """An engine's package, and how to tell its server from llama.cpp's without importing it."""

    package: str
    program: str | None = None
    """Its program's name, if that is its own."""
    in_help: str | None = None
    """Otherwise, a flag that only its help lists."""


_ENGINES = {
    DEFAULT_ENGINE: _Entry("llamacpp"),
    "ik_llama.cpp": _Entry("ik", in_help="--smart-expert-reduction"),
    "vLLM": _Entry("vllm", program="vllm"),
}


def engine_named(name: str) -> Engine:
    if name not in _ENGINES:
        raise BadInput(f"This tune does not know the engine {name}.", "Upgrade tune.")
    return cast(Engine, import_module(f"{__name__}.{_ENGINES[name].package}"))


def default_engine() -> Engine:
    return engine_named(DEFAULT_ENGINE)


def engine_of(manifest: Manifest) -> Engine:
    return engine_named(manifest.server.engine)


def engine_for(program: str | None) -> Engine:
    """Return the engine that a program's name suggests. `inspect_server` tells a fork from it."""
    named = (name for name, entry in _ENGINES.items() if entry.program == name_of(program or "?"))
    return engine_named(next(named, DEFAULT_ENGINE))


def engine_for_image(name: str) -> Engine:
    """Return the engine that an image is named after, for one that does not start a server."""
    named = (n for n, entry in _ENGINES.items() if entry.program and entry.program in name.lower())
    return engine_named(next(named, DEFAULT_ENGINE))


def inspect_server(
    engine: Engine, command: Sequence[str], env: Mapping[str, str], launcher: Launcher
) -> tuple[Engine, Build]:
    """Return a server's build, and its engine: the one expected, or a fork that its help shows."""
    try:
        return engine, engine.inspect_build(command, env, launcher)
    except NotThisEngine as error:
        forks = (n for n, e in _ENGINES.items() if e.in_help and e.in_help in error.help_text)
        if not (name := next(forks, None)):
            raise
    return (fork := engine_named(name)), fork.inspect_build(command, env, launcher)


def served(final: Final, manifest: Manifest, serving: Serving | None = None) -> ServedCommand:
    """Return the command that starts FINAL, with the address and key that `serving` asks for."""
    names = engine_of(manifest).SERVING
    command = ServedCommand.of(final, manifest.launch, names, manifest.server.container)
    return command.reached_by(serving.as_flags(names) if serving else {})
