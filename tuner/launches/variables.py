"""The variables of a launch whose values are withheld from the run folder, and read again."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from tuner.errors import BadInput
from tuner.launches.containers.compose import up_command
from tuner.launches.llama_swap import read_llama_swap
from tuner.launches.reader import variables_set_by
from tuner.launches.unit import unit_variables
from tuner.progress import Listener
from tuner.records import Launch, Trial


def launch_variables(launch: Launch) -> dict[str, str]:
    """Return the variables that the launch sets, recorded or withheld. They must not be saved."""
    return withheld_values(launch) | launch.env


def withheld_values(launch: Launch) -> dict[str, str]:
    """Return the values of the withheld variables, as far as their source can still be read."""
    if launch.withheld_values is not None:
        return launch.withheld_values
    source = _source_variables(launch) if launch.withheld_env else {}
    return {name: source[name] for name in launch.withheld_env if name in source}


def _source_variables(launch: Launch) -> dict[str, str]:
    """Return the variables that the launch's unit, script or llama-swap entry gives its server."""
    env = unit_variables(launch.env_unit) if launch.env_unit else {}
    if not launch.env_file:
        return env
    if launch.env_file in launch.compose_files:
        return variables_set_by(up_command(launch.compose_files), launch.service)
    if not launch.entry:
        return variables_set_by([launch.env_file], launch.service)
    with contextlib.suppress(BadInput):  # A file of presets sets no variables, and is not read.
        for entry in read_llama_swap(Path(launch.env_file), env).entries:
            if entry.name == launch.entry and entry.command:
                return entry.command.env
    return env


def with_withheld_values(launch: Launch, trials: Sequence[Trial], listener: Listener) -> Launch:
    """Return a stored launch with its withheld values read again, and warn of any that are lost.

    An older run folder names no source, and has the values in each trial's `env`.
    """
    saved = trials[0].env if trials else {}
    values = {name: saved[name] for name in launch.withheld_env if name in saved}
    values |= withheld_values(launch)
    lost = [name for name in launch.withheld_env if name not in values]
    cause = (
        f"cannot be read from {launch.env_unit or launch.env_file} now"
        if launch.env_unit or launch.env_file
        else "came from a pasted command, and the run folder holds names only"
    )
    if inherited := [name for name in lost if name in os.environ]:
        listener.warn(
            f"The baseline's {', '.join(inherited)} {cause}. "
            "The trials take the values in tune's own environment."
        )
    if missing := [name for name in lost if name not in os.environ]:
        listener.warn(
            f"The baseline's {', '.join(missing)} {cause}. "
            "The trials run without: set in tune's own environment any that the server needs."
        )
    return launch.model_copy(update={"withheld_values": values})
