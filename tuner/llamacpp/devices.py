"""Asking a build which GPUs it can use."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf

from tuner.errors import BadInput
from tuner.llamacpp.build import PROBE_TIMEOUT_S, Build, ProbeFailed, ask
from tuner.llamacpp.client import address_flags, free_port
from tuner.llamacpp.environment import child_environment
from tuner.llamacpp.logs import pci_addresses
from tuner.llamacpp.rpc import check_servers, rpc_flags
from tuner.process import capture
from tuner.records import Device

_DEVICE = re.compile(r"^\s+(\S+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_NO_RPC = re.compile(r"RPC not supported|failed to find RPC backend")


def list_devices(build: Build, env: Mapping[str, str], rpc: Sequence[str] = ()) -> list[Device]:
    if rpc and "--rpc" not in build.options:
        raise _without_rpc(build)
    if "--list-devices" not in build.options:
        return []
    check_servers(rpc)
    try:
        output = ask(build.server.command, [*rpc_flags(rpc), "--list-devices"], env)
    except ProbeFailed as error:
        if _NO_RPC.search(error.output):  # Newer builds list the flag even if they refuse it.
            raise _without_rpc(build) from error
        raise
    devices: list[Device] = []
    for name, about, total, free in _DEVICE.findall(output.rpartition("Available devices")[2]):
        device = Device(name=name, description=about, total_mib=int(total), free_mib=int(free))
        if device.rpc:  # Its buffers go by its place on its own server, not by its name.
            place = sum(other.rpc == device.rpc for other in devices)
            device = device.model_copy(update={"buffer": f"RPC{place}[{device.rpc}]"})
        devices.append(device)
    for endpoint in rpc:
        if not any(device.rpc == endpoint and device.total_mib for device in devices):
            raise BadInput(
                f"{endpoint} answers, but offers this llama-server no device.",
                "Check that it is an RPC server, built from the same version of llama.cpp.",
            )
    return [device for device in devices if device.total_mib]  # BLAS is listed, with no memory.


def _without_rpc(build: Build) -> BadInput:
    return BadInput(
        f"{build.server.command[0]} was built without RPC.",
        "Build llama.cpp with -DGGML_RPC=ON, and give that to --server.",
    )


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
