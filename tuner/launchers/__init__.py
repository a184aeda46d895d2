"""The ways of running a server: as a child process, or in a container."""

from tuner.accounts import Account
from tuner.launchers.base import Launcher
from tuner.launchers.container import ContainerLauncher
from tuner.launchers.process import ProcessLauncher
from tuner.records import Container


def launcher_for(container: Container | None, account: Account | None = None) -> Launcher:
    """Return the launcher of a server, which runs it as `account` if one is given."""
    return ContainerLauncher(container, account) if container else ProcessLauncher(account)
