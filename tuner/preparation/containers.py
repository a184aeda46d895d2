"""What changes in a launch when its trials run in a container, or leave the baseline's."""

from collections.abc import Collection, Mapping

from tuner import system
from tuner.errors import BadInput
from tuner.launchers.run_line import HOST_NETWORK
from tuner.launchers.runtime import image_of
from tuner.launches.command import Command
from tuner.launches.flags import Options, ServingFlags
from tuner.launches.served import ServedCommand
from tuner.preparation.request import Request
from tuner.progress import Listener
from tuner.records import Container
from tuner.records.secrets import names_a_folder, without_variables


def check_can_be_contained(request: Request, baseline: Command) -> None:
    if request.running.ray:
        raise BadInput("Trials in containers cannot be spread with --ray.", "Leave out --ray.")
    if baseline.prefix:
        raise BadInput(
            f"The baseline runs through {system.shell_line(baseline.prefix)}, "
            "which would not reach a container.",
            "Give --baseline a run line, with --cpuset-cpus or --cpuset-mems in its place.",
        )


def without_folders(env: Mapping[str, str], listener: Listener) -> dict[str, str]:
    """Return the variables that mean the same inside a container and outside it."""
    if lost := sorted(filter(names_a_folder, env)):
        names = ", ".join(lost)
        listener.warn(f"The baseline's {names} is left out, as its paths are another system's.")
    return without_variables(env, lost)


def flag_variables(
    container: Container, options: Options, names: ServingFlags, knob_variables: Collection[str]
) -> list[str]:
    """Return the image's variables that would set a flag or a knob behind a trial's back."""
    for_flags = {variable for option in options.values() for variable in option.variables}
    kept = {names.variables.get(flag) for flag in (names.host, names.port, names.key)}
    hidden = {*for_flags, *knob_variables} - kept
    return [name for name in image_of(container.runtime, container.image).env if name in hidden]


def at_same_address(
    flags: list[str], names: ServingFlags, baseline: Command, container: Container | None
) -> list[str]:
    """Return the baseline's serving flags, so that FINAL is no more exposed than it is.

    Most images listen on every address, and leave it to a published port to narrow that.
    """
    served = ServedCommand(names, [], flags, {}, [], container=baseline.container)
    if not container:
        return list(served.on_host_network().serving)
    if HOST_NETWORK in container.serving_options:
        served = served.with_defaults({names.host: system.LOOPBACK})
    return list(served.serving)
