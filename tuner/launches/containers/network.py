"""Where a server in a container is reached from outside it."""

import re

from tuner import system
from tuner.launchers.run_line import HOST_NETWORK
from tuner.records import Container, RunOption

EVERY_ADDRESS = "0.0.0.0"
ALONE: list[RunOption] = [("--rm", None), HOST_NETWORK]
"""The serving options of a container that is started like a program on this machine."""
_PUBLISHED = re.compile(r"(?:\[?(?P<host>.*?)]?:)??(?P<outer>\d*):?\b(?P<inner>\d+)(?:/tcp)?")
_OF_ANOTHER_NETWORK = re.compile(r"--(publish.*|expose|network.*|ip6?|mac-address|dns.*|link|pod)")


def outer_address(
    container: Container, host: str | None, port: str | None
) -> tuple[str | None, str | None]:
    """Return the host and port on this machine of a server that listens on these inside.

    One that is not published counts as being on loopback. A port that is not known is None.
    """
    if HOST_NETWORK in container.serving_options:
        return host, port
    for name, value in container.serving_options:
        found = _PUBLISHED.fullmatch(value or "") if name == "--publish" else None
        if found and port in (None, found["inner"]):
            return found["host"] or EVERY_ADDRESS, found["outer"] or None
    return system.LOOPBACK, None


def on_host_network(container: Container) -> Container:
    kept = [o for o in container.serving_options if not _OF_ANOTHER_NETWORK.fullmatch(o[0])]
    return container.model_copy(update={"serving_options": [*kept, HOST_NETWORK]})
