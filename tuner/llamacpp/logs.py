"""What a server's log says about where the model went."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner import system
from tuner.units import MIB

HOST = "Host"
_BUFFER = re.compile(r"(\S+)\s+(model|KV|RS|compute|output|LoRA) buffer size =\s*([\d.]+) MiB")
_SPLITS = re.compile(r"splits = (\d+)(?: \(with bs=\d+\), (\d+)| / (\d+))?")
_READ_BYTES = 4 * MIB


@dataclass(frozen=True)
class Placed:
    buffers_mib: dict[str, float]
    """By device, with all system memory under HOST. Empty if the log has no such lines."""
    weights_on: set[str]
    pinned_mib: float
    """System memory that a GPU driver has mapped."""
    graph_splits: int | None
    """How often computing one token changes device."""


def heading(argv: Sequence[str], env: Mapping[str, str]) -> str:
    """The first line of a trial's log."""
    return f"$ {system.shell_line(argv, env)}"


def read_log(path: Path) -> str:
    """The start and the end of a log, which a looping server can make enormous."""
    with path.open("rb") as file:
        start = file.read(_READ_BYTES)
        file.seek(max(len(start), path.stat().st_size - _READ_BYTES))
        return (start + file.read(_READ_BYTES)).decode(errors="replace")


def device_of(buffer_name: str) -> str:
    if buffer_name.startswith(("CPU", "AMX")) or buffer_name.endswith(HOST):
        return HOST
    return buffer_name if buffer_name.startswith("RPC") else re.split(r"[_\[]", buffer_name)[0]


def read_placement(log: str) -> Placed:
    buffers: dict[str, float] = defaultdict(float)
    weights_on = set()
    pinned_mib = 0.0
    # Each model and draft has its own context. One context may reserve compute buffers twice.
    for context in log.split("constructing llama_context"):
        lines = _BUFFER.findall(context)
        compute = {line[0]: line for line in lines if line[1] == "compute"}
        for name, kind, size in [*(x for x in lines if x[1] != "compute"), *compute.values()]:
            buffers[device_of(name)] += float(size)
            if kind == "model":
                weights_on.add(device_of(name))
            if name.endswith("_Host"):
                pinned_mib += float(size)
    splits = _SPLITS.search(log)
    single_token = int(splits[2] or splits[3] or splits[1]) if splits else None
    return Placed(dict(buffers), weights_on, pinned_mib, single_token)


def pci_addresses(log: str) -> dict[str, str | None]:
    """The devices that the server chose, in order, with the PCI address of each that has one."""
    chosen = {}
    for name, rest in re.findall(r"using device (\S+) (.*)", log):
        address = re.search(r"\(([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d)\)", rest, re.IGNORECASE)
        chosen[name] = address[1][-12:].lower() if address else None
    return chosen
