"""What Linux's graphics drivers have in common: a folder in sysfs, and lines in fdinfo."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from tuner import system


@dataclass(frozen=True)
class DrmCard:
    number: int
    folder: Path
    """The PCI device's, in sysfs."""

    @property
    def pci(self) -> str:
        return self.folder.name

    @property
    def id(self) -> str:
        return self.pci

    def users(self) -> list[int]:
        return [pid for pid in psutil.pids() if self.clients(pid)]

    def clients(self, pid: int) -> dict[str, dict[str, str]]:
        """A process's connections to the card by client id, since several files can share one."""
        found = {}
        process = system.PROCESS_FOLDER / str(pid)
        with contextlib.suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if descriptor.readlink().parent == Path("/dev/dri"):
                        text = system.read_or_empty(process / "fdinfo" / descriptor.name)
                        fields = dict(re.findall(r"^(drm-[\w-]+):\s*(.*)", text, re.MULTILINE))
                        if fields.get("drm-pdev") == self.pci:
                            found[fields.get("drm-client-id", "")] = fields
        return found


def device_folders(vendor_id: str) -> list[Path]:
    """In PCI order, as the vendors' tools number them. The N of cardN is arbitrary."""
    links = system.DRM_FOLDER.glob("card[0-9]*/device")
    folders = {link.resolve() for link in links}
    ours = (f for f in folders if system.read_or_empty(f / "vendor").strip() == vendor_id)
    return sorted(ours, key=lambda folder: folder.name)
