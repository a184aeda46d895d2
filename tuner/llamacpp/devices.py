"""Asking a build which GPUs it can use."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf

from tuner.llamacpp.build import PROBE_TIMEOUT_S, Build, ask
from tuner.llamacpp.client import address_flags, free_port
from tuner.llamacpp.environment import child_environment
from tuner.llamacpp.logs import pci_addresses
from tuner.process import capture
from tuner.records import Device

_DEVICE = re.compile(r"^\s+(\S+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)


def list_devices(build: Build, env: Mapping[str, str]) -> list[Device]:
    if "--list-devices" not in build.options:
        return []
    listing = ask(build.server.command, ["--list-devices"], env).rpartition("Available devices")[2]
    return [
        Device(name=name, description=description, total_mib=int(total), free_mib=int(free))
        for name, description, total, free in _DEVICE.findall(listing)
        if int(total)  # BLAS is listed too, with no memory.
    ]


@dataclass(frozen=True)
class ServerView:
    """The machine's GPUs as one build sees them."""

    build: Build

    def devices(self, env: Mapping[str, str]) -> list[Device]:
        return list_devices(self.build, env)

    def addresses(self, env: Mapping[str, str], names: Sequence[str]) -> dict[str, str | None]:
        """PCI addresses by device name: of those named, or else of those it would use by default.

        The device list has no addresses; only the log of a load has. So it is given a model with
        no content, and fails within a moment of naming its devices.
        """
        with tempfile.TemporaryDirectory() as folder:
            empty_model = Path(folder, "empty.gguf")
            writer = gguf.GGUFWriter(empty_model, "llama")
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.close()
            argv = [*self.build.server.command, "-m", str(empty_model), *self.build.log_flags]
            argv += address_flags(free_port())
            argv += ["--fit", "off"] if "--fit" in self.build.options else []
            argv += ["--device", ",".join(names)] if names else []
            return pci_addresses(capture(argv, child_environment(env), PROBE_TIMEOUT_S)[1])
