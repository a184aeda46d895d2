"""Finding a model's folder, by its path or by its name in Hugging Face's cache."""

import os
import re
from pathlib import Path

from tuner import system
from tuner.engines.vllm.model import CONFIG_FILE
from tuner.errors import BadInput, path_hint
from tuner.launches.command import Command

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def named_model(given: str) -> tuple[Path, list[str]]:
    """Return the folder that --model stands for, and for a repository the flag that names it."""
    path = find_model(given, Command(None, []))
    is_path = system.exists(system.expand_home(given))
    return path, [] if is_path else ["--served-model-name", given]


def find_model(
    given: str, command: Command, revision: str | None = None, cache: str | None = None
) -> Path:
    """Return the folder on this machine of a model as that command's server would find it."""
    path = command.host_path(given)
    if path and system.exists(path):
        return Path(os.path.normpath(path))
    if _REPOSITORY.fullmatch(given):
        return _snapshot(given, command, revision, cache or _hub_folder(command))
    if not path:
        raise BadInput(
            f"The baseline's model {given} is in no folder that its container mounts.",
            "Keep it on this machine, and mount its folder.",
        )
    raise BadInput(f"The model {given} does not exist.", path_hint(given) + "Check the path.")


def _hub_folder(command: Command) -> str:
    env = command.whole_env
    caches = env.get("XDG_CACHE_HOME") or f"{env.get('HOME', '~')}/.cache"
    home = env.get("HF_HOME") or f"{caches}/huggingface"
    return env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"


def _snapshot(repository: str, command: Command, revision: str | None, hub: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    folder = command.host_path(hub)
    found = folder and try_to_load_from_cache(repository, CONFIG_FILE, folder, revision)
    if not isinstance(found, str):
        raise BadInput(
            f"{repository} is neither a folder nor a model in {folder or f'{hub} (not mounted)'}, "
            "and tune downloads none.",
            f"Check the path, or get it with: hf download {repository}",
        )
    return Path(found).parent
