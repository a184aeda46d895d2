"""A service whose server runs in a container."""

from tuner.accounts import account_of
from tuner.errors import BadInput
from tuner.launches.command import Command
from tuner.launches.containers.running import running_containers
from tuner.launches.unit_settings import Settings
from tuner.records import Container, Runtime
from tuner.services.systemctl import Service


def server_pid(command: Command, service_pid: int) -> int:
    """Return the id of a service's server, or 0 if its container is not running.

    A container is no child of the service. It is known by its name, or else by its flags.
    """
    if not (command.container and service_pid):
        return service_pid
    name, flags = dict(command.container.serving_options).get("--name"), command.flags
    for each in running_containers([command.container.runtime]):
        if each.name == name or (not name and each.argv[len(each.argv) - len(flags) :] == flags):
            return each.pid
    return 0


def check_owns_its_containers(
    service: Service, settings: Settings, container: Container | None
) -> None:
    """Raise BadInput for a system unit that runs Podman as a user, unseen by root."""
    if service.user or not container or container.runtime is not Runtime.PODMAN:
        return
    if (account := account_of(service.resolved(settings.get("User", ["root"])[-1]))).uid:
        raise BadInput(
            f"{service.name} would run Podman as {account.name}, whose containers root cannot see.",
            f"Deploy it as {account.name}, with --user.",
        )
