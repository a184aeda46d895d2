"""How to reach a server, from the way that it is launched. No --help is needed for this."""

from dataclasses import dataclass, field

from tuner import system
from tuner.launches.command import Command
from tuner.llamacpp.client import LOOPBACK
from tuner.llamacpp.upgrade import grouped

_VARIABLES = {
    "--host": "LLAMA_ARG_HOST",
    "--port": "LLAMA_ARG_PORT",
    "--api-key": "LLAMA_API_KEY",
    "--api-key-file": "LLAMA_ARG_API_KEY_FILE",
    "--api-prefix": "LLAMA_ARG_API_PREFIX",
    "--ssl-cert-file": "LLAMA_ARG_SSL_CERT_FILE",
}
_EVERY_ADDRESS = {"0.0.0.0": LOOPBACK, "::": "::1"}


@dataclass(frozen=True)
class Access:
    host: str
    port: int | None
    prefix: str
    tls: bool
    key: str | None = field(repr=False)

    @property
    def socket(self) -> str | None:
        return self.host if self.host.endswith(".sock") else None

    def url(self, port: int | None) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        place = "localhost" if self.socket else f"{host}:{port}"
        return f"{'https' if self.tls else 'http'}://{place}{self.prefix}"


def access_settings(command: Command) -> dict[str, str]:
    """By flag, whether it is given as one or as a variable."""
    given = {flag: command.env[name] for flag, name in _VARIABLES.items() if name in command.env}
    for flag, *values in grouped(command.flags):
        if (name := flag.replace("_", "-")) in _VARIABLES and values:
            given[name] = values[0]
    return given


def access_of(command: Command) -> Access:
    given = access_settings(command)
    keys = given.get("--api-key", "").split(",")
    if key_file := given.get("--api-key-file"):
        lines = system.read_or_empty(command.folder / key_file).splitlines()
        keys += [line.strip() for line in lines if not line.startswith("#")]
    host, port = given.get("--host", LOOPBACK).partition(",")[0], given.get("--port", "")
    return Access(
        host=_EVERY_ADDRESS.get(host, host),
        port=int(port) or None if port.isdecimal() else None,
        prefix=given.get("--api-prefix", ""),
        tls="--ssl-cert-file" in given,
        key=next(filter(None, keys), None),
    )
