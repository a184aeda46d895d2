"""Reading and editing a config of many models, whichever program serves it."""

from collections.abc import Callable
from pathlib import Path

from tuner.engines.base import Engine
from tuner.errors import BadInput
from tuner.launches.command import Command
from tuner.launches.config import FlagChange, ModelConfig
from tuner.launches.flags import Options
from tuner.launches.llama_swap import config_of, is_llama_swap, read_llama_swap
from tuner.launches.llama_swap_edit import edit_llama_swap
from tuner.records import ConfigFormat


def launcher_for_file(engine: Engine, path: Path, text: str) -> Command | None:
    """Return the plainest command that would serve a file, or None if it is not a config."""
    if is_llama_swap(text):
        return Command(ConfigFormat.LLAMA_SWAP, ["-config", str(path)], folder=path.parent)
    return engine.router_for(path, None) if engine.is_presets(text) else None


def read_config(
    engine: Engine, launcher: Command, options: Callable[[], Options], text: str | None = None
) -> ModelConfig | None:
    """Return the config that a command serves, or None if it serves a single model.

    `text` stands in for the content of the file. Only a router needs the server's `options`.
    """
    if launcher.container and (config_of(launcher) or engine.is_router(launcher)):
        raise BadInput(
            f"{launcher.container.image} serves a config of many models from inside its container.",
            "Give --baseline a run line that starts the server with one of them.",
        )
    if path := config_of(launcher):
        return read_llama_swap(path, launcher.env, launcher.folder, text)
    return engine.read_presets(launcher, options(), text) if engine.is_router(launcher) else None


def edit_config(
    engine: Engine, launcher: Command, text: str, name: str, change: FlagChange, options: Options
) -> str:
    """Return a config's text with one entry changed. Raise Unmergeable if that cannot be done."""
    if config_of(launcher):
        return edit_llama_swap(text, name, change, options, launcher.env, launcher.folder)
    return engine.edit_presets(text, name, change, options, launcher)
