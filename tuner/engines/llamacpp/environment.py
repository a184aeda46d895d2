"""Settings that reach llama-server without being on its command line."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from tuner import system
from tuner.errors import BadInput
from tuner.launchers.base import Variables
from tuner.launches.variables import withheld_values
from tuner.progress import Listener
from tuner.records import Launch
from tuner.records.secrets import is_tuning_variable

_FLAG_VARIABLES = re.compile(r"LLAMA_(ARG_\w*|LOG_\w*|API_KEY)")
_UNSAFE_CONFIG = re.compile(r"(llamaarg|llama)?(hf.*|modelurl|dockerrepo|api(key|prefix).*|ssl.*)")


def inherit_environment(
    knob_variables: Collection[str],
    baseline_env: Mapping[str, str],
    listener: Listener,
    *,
    is_whole: bool = False,
) -> tuple[dict[str, str], list[str]]:
    """Return the variables to set for every server, and the names of those to unset."""
    if hidden := sorted(filter(_FLAG_VARIABLES.fullmatch, os.environ)):
        listener.warn(
            f"Ignoring {', '.join(hidden)} from the environment. Flags after -- reach every trial."
        )
    unset = [name for name in hidden if name != "LLAMA_API_KEY"]
    unset += [name for name in knob_variables if name in os.environ]
    ours = {name: value for name, value in os.environ.items() if is_tuning_variable(name)}
    if is_whole:
        unset, ours = unset + sorted(ours.keys() - baseline_env.keys()), {}
    # All of the baseline's variables are kept, except LLAMA_ARG_ ones, which have become flags.
    env = {
        name: value
        for name, value in sorted((ours | dict(baseline_env)).items())
        if not (_FLAG_VARIABLES.fullmatch(name) or name in knob_variables)
    }
    if "GGML_CUDA_ENABLE_UNIFIED_MEMORY" in env:
        listener.warn("GGML_CUDA_ENABLE_UNIFIED_MEMORY is set: VRAM overflows silently into RAM.")
    return env | config_file_overrides(listener), unset


def child_environment(env: Mapping[str, str], unset: Collection[str] = ()) -> Variables:
    """Return tune's own environment, with `env` in place of all that affects the server."""
    neutral = {name: value for name, value in os.environ.items() if not affects_server(name)}
    # GGML_NO_BACKTRACE is not set. It would stop an aborting server from starting a debugger, but
    # the server would then exit before its "out of memory" line reached the log.
    return Variables(env, neutral, unset)


def trial_environment(launch: Launch, env: Mapping[str, str]) -> Variables:
    """Return the whole environment of a run's server whose recorded variables are `env`."""
    return child_environment(withheld_values(launch) | dict(env), launch.unset_env)


def system_config_file() -> Path:
    return system.system_config_folder() / "llama.cpp" / "config.ini"


def user_config_file() -> Path:
    return system.user_config_folder() / "llama.cpp" / "config.ini"


def config_files() -> dict[str, Path]:
    """Return the files that every server reads, by what to call each in a message."""
    return {
        "the system's config.ini": system_config_file(),
        "the user's config.ini": user_config_file(),
    }


def affects_server(variable: str) -> bool:
    return bool(_FLAG_VARIABLES.fullmatch(variable)) or is_tuning_variable(variable)


def config_file_overrides(listener: Listener) -> dict[str, str]:
    """Return the variables that hide the user's config.ini, and warn about both config files.

    llama.cpp has no switch to ignore them, and the system's file cannot be hidden. Raise BadInput
    if that one has a setting that would break the trials.
    """
    if keys := _keys_in(system_config_file()):
        folded = {key: re.sub("[-_]", "", key.lower()) for key in keys}
        if unsafe := [key for key in keys if _UNSAFE_CONFIG.fullmatch(folded[key])]:
            raise BadInput(
                f"{system_config_file()} sets {', '.join(unsafe)} for every llama-server, "
                "so a trial would load another model or refuse our requests.",
                "Move that to your service's own flags.",
            )
        listener.warn(
            f"{system_config_file()} sets {', '.join(keys)}. Builds that read it apply that to "
            "every trial, unless a flag says otherwise."
        )
    if not _keys_in(user_file := user_config_file()):
        return {}
    listener.warn(
        f"Hiding {user_file} from the trials and the final command. "
        "Flags after -- reach every trial."
    )
    return {system.CONFIG_HOME_VARIABLE: os.devnull}


def _keys_in(config_file: Path) -> list[str]:
    """Return a config file's keys that apply to every model: before any section, or under [*]."""
    try:
        text = config_file.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return []
    keys, applies = [], True
    for line in map(str.strip, text.splitlines()):
        if section := re.match(r"\[\s*(.*?)\s*]", line):
            applies = section[1] in ("*", "default")
        elif applies and (entry := re.match(r"([\w.-]+)\s*=", line)) and entry[1] != "version":
            keys.append(entry[1])
    return keys
