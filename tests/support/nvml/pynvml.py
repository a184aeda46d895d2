"""Stands in for NVIDIA's module, reporting what the fake servers of one rig have allocated."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

MIB = 2**20
nvmlMemory_v2 = 0x02000028


class NVMLError(Exception):
    pass


def _rig():
    return json.loads(Path(os.environ["FAKE_RIG"], "rig.json").read_text())


def _supported(query):
    if query in _rig().get("nvml_lacks", []):
        raise NVMLError("Not Supported")


def born(pid):
    """What tells a live process from an earlier one with the same id. None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]


def _holders(index):
    """MiB by process id. As with a real driver, memory can outlast its process for a while."""
    held = {}
    for path in Path(os.environ["FAKE_RIG"]).glob("vram-*.json"):
        pid, record = int(path.stem.removeprefix("vram-")), json.loads(path.read_text())
        if born(pid) == record["born"]:
            path.touch()
        elif time.time() - path.stat().st_mtime > _rig().get("release_s", 0):
            continue
        if mib := record.get(str(index)):
            held[pid] = mib
    return held


def nvmlInit():
    pass


def nvmlSystemGetDriverVersion():
    return _rig().get("driver", "580.1")


def nvmlDeviceGetCount():
    return sum("rpc" not in card for card in _rig()["cards"])


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetUUID(index):
    return _rig()["cards"][index]["uuid"]


def nvmlDeviceGetName(index):
    return _rig()["cards"][index]["name"]


def nvmlDeviceGetPciInfo(index):
    return SimpleNamespace(busId=f"0000{_rig()['cards'][index]['pci'].upper()}")


def nvmlDeviceGetMemoryInfo(index, version=None):
    _supported("memory")
    total, used = _rig()["cards"][index]["total_mib"], sum(_holders(index).values())
    return SimpleNamespace(total=total * MIB, used=int(used * MIB), free=int((total - used) * MIB))


def nvmlDeviceGetComputeRunningProcesses(index):
    _supported("processes")
    return [SimpleNamespace(pid=pid) for pid in _holders(index)]


def nvmlDeviceGetGraphicsRunningProcesses(index):
    _supported("processes")
    return []


def nvmlDeviceGetUtilizationRates(index):
    _supported("utilization")
    return SimpleNamespace(gpu=0)
