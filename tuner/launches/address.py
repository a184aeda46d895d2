"""How to reach a server that is running: its address and its key."""

import re
from pathlib import Path

import psutil

from tuner import system
from tuner.launches.command import Command
from tuner.launches.containers.network import outer_address
from tuner.launches.containers.running import is_in_container
from tuner.launches.flags import ServingFlags, split_flags
from tuner.launches.llama_swap import api_keys, config_of
from tuner.workloads.endpoint import Address

_EVERY_ADDRESS = {"0.0.0.0": system.LOOPBACK, "::": "::1"}


def address_of(command: Command, names: ServingFlags, pid: int) -> Address | None:
    """Return the server's address and key, or None while the process is not listening.

    Another program on that port must not be sent the key. `pid` is the server's own, also if it
    runs in a container.
    """
    given, ports = access_settings(command, names), listening_ports(pid)
    keys = given.get(names.key, "").split(",")
    if names.key_file in given and (key_file := command.host_path(given[names.key_file])):
        lines = system.read_or_empty(key_file).splitlines()
        keys += [line.strip() for line in lines if not line.startswith("#")]
    key = next(filter(None, keys), None)
    host = given.get(names.host, system.LOOPBACK).partition(",")[0]
    scheme = "https" if names.tls_certificate in given else "http"
    prefix = given.get(names.prefix, "")
    if host.endswith(".sock"):
        return Address(f"{scheme}://localhost{prefix}", host, key) if Path(host).exists() else None
    # A server's workers can listen too, on ports of their own.
    likeliest = min(ports or (), key=lambda each: each != names.default_port, default=None)
    port = stated_port(command, names) or likeliest
    if port is None or (ports is not None and port not in ports):
        return None
    if command.container:
        outer_host, outer_port = outer_address(command.container, host, str(port))
        if not (outer_host and outer_port):
            return None
        host, port = outer_host, int(outer_port)
    host = _EVERY_ADDRESS.get(host, host)
    return Address(f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}{prefix}", key=key)


def access_settings(command: Command, names: ServingFlags) -> dict[str, str]:
    """Return the settings by which a server is reached, by flag, from its flags or variables."""
    if config := config_of(command):
        return _llama_swap_settings(command, config, names)
    env = command.image_env | command.env
    given = {flag: env[variable] for flag, variable in names.variables.items() if variable in env}
    access = {
        names.host,
        names.port,
        names.prefix,
        names.tls_certificate,
        names.key,
        names.key_file,
    }
    flags = split_flags(command.flags)
    return given | {f.name: f.values[0] for f in flags if f.name in access and f.values}


def _llama_swap_settings(command: Command, config: Path, names: ServingFlags) -> dict[str, str]:
    """Return how llama-swap is reached, by the server's flags for the same settings."""
    words = " ".join(command.flags)
    given = dict(zip([names.key], api_keys(config, command.env), strict=False))
    if listen := re.search(r"(?<!\S)--?listen[= ]\[?(\S*?)]?:(\d+)", words):
        given |= {names.host: listen[1] or system.LOOPBACK, names.port: listen[2]}
    if certificate := re.search(r"(?<!\S)--?tls-cert-file[= ](\S+)", words):
        given[names.tls_certificate] = certificate[1]
    return given


def stated_port(command: Command, names: ServingFlags) -> int | None:
    """Return the port that the command gives, or None if it gives none, or 0."""
    port = access_settings(command, names).get(names.port, "")
    return (int(port) or None) if port.isdecimal() else None


def listening_ports(pid: int) -> list[int] | None:
    """Return the ports that a process and its children listen on, or None if access is denied."""
    if is_in_container(pid):  # psutil would look in this machine's network.
        return _ports_in_network_of(pid)
    try:
        sockets = [each for process in process_tree(pid) for each in process.net_connections("tcp")]
    except psutil.AccessDenied:
        return None
    except psutil.Error:
        return []
    return [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]


def _ports_in_network_of(pid: int) -> list[int]:
    tables = (system.PROCESS_FOLDER / str(pid) / "net" / name for name in ("tcp", "tcp6"))
    rows = "".join(map(system.read_or_empty, tables))
    return [int(port, 16) for port in re.findall(r":([0-9A-F]{4}) \w+:0000 0A ", rows)]


def process_tree(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)] if pid else []
