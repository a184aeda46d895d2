"""The drivers that NVML does not speak for: the kernel's, Vulkan's and ROCm's."""

import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tuner import system
from tuner.records import Gpu

_VULKAN_FOLDERS = ("/etc/vulkan/icd.d", "/usr/share/vulkan/icd.d")
_LIBRARY_FOLDERS = ("/usr/lib", "/usr/lib64", f"/usr/lib/{platform.machine()}-linux-gnu")
_ROCM_VERSION = "/opt/rocm/.info/version"


def driver_versions(gpus: Sequence[Gpu], env: Mapping[str, str]) -> dict[str, str]:
    """Text that changes with each driver that these GPUs are reached through."""
    backends = {gpu.device.backend for gpu in gpus} - {"CUDA", "RPC"}
    versions = {"the kernel": platform.release()} if backends else {}
    if "ROCm" in backends:
        versions["ROCm"] = system.read_or_empty(_ROCM_VERSION)
    if "Vulkan" in backends:
        named = [Path(path) for path in env.get("VK_DRIVER_FILES", "").split(":") if path]
        found = [path for each in _VULKAN_FOLDERS for path in sorted(Path(each).glob("*.json"))]
        versions["the Vulkan driver"] = "".join(map(_described, named or found))
    return versions


def _described(manifest: Path) -> str:
    """A driver's manifest, with the size and date of the library that it names."""
    text = system.read_or_empty(manifest)
    names = re.findall(r'"library_path"\s*:\s*"([^"]+)"', text)
    places = [Path(each, name) for name in names for each in (manifest.parent, *_LIBRARY_FOLDERS)]
    return text + repr([(p.stat().st_size, p.stat().st_mtime) for p in places if p.exists()])
