"""The variables of vLLM's processes: the user's, and those that keep it on this machine."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from tuner import system
from tuner.launchers.base import Variables
from tuner.progress import Listener
from tuner.records.secrets import is_torch_variable, is_tuning_variable, without_variables

KEY = "VLLM_API_KEY"
CPU_CACHE_GIB = "VLLM_CPU_KVCACHE_SPACE"
"""It overrides the flag for the size of the cache, so a baseline's is turned into that flag."""
_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    # Its workers otherwise listen for each other on the machine's public address.
    "VLLM_HOST_IP": system.LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_READABLE_LOG = {"VLLM_LOGGING_LEVEL": "INFO", "VLLM_CONFIGURE_LOGGING": "1"}


def affects_server(variable: str) -> bool:
    return variable == KEY or is_torch_variable(variable) or is_tuning_variable(variable)


def inherit_environment(
    knob_variables: Collection[str],
    baseline_env: Mapping[str, str],
    listener: Listener,
    *,
    is_whole: bool = False,
) -> tuple[dict[str, str], list[str]]:
    """Return the variables to set for every server, and the names of those to unset."""
    ambient = {name: text for name, text in os.environ.items() if affects_server(name)}
    given = (dict(baseline_env) if is_whole else ambient | dict(baseline_env)) | _PRIVATE
    env = without_variables(given, {KEY, CPU_CACHE_GIB, *knob_variables})
    if overruled := [k for k, text in baseline_env.items() if _PRIVATE.get(k, text) != text]:
        listener.warn(
            f"The baseline's {', '.join(overruled)} is replaced, to keep vLLM on this machine."
        )
    unset = {*ambient, *os.environ.keys() & knob_variables} - {KEY, *env}
    return dict(sorted(env.items())), sorted(unset)


def child_environment(env: Mapping[str, str], unset: Collection[str] = ()) -> Variables:
    """Return tune's own environment, with `env` in place of all that affects the server."""
    inherited = without_variables(os.environ, list(filter(affects_server, os.environ)))
    return Variables({**env, **_PRIVATE, **_READABLE_LOG}, inherited, unset)


def config_files() -> dict[str, Path]:
    return {}


def config_file_overrides(listener: Listener) -> dict[str, str]:
    return {}
