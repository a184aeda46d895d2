"""A running guest, which takes shell scripts on its second serial port."""

import contextlib
import json
import os
import select
import shlex
import subprocess
import time

from support.guest.image import system_folder, write_software_disk

# The features that are taken away are the slowest to emulate.
_HARDWARE = "-accel tcg -cpu max,-erms,-fsrm,-la57,-smap,-pku,-pks -smp 1 -m 2048 -nic none"
_KERNEL = (
    "root=/dev/nvme0n1 rw console=ttyS0 loglevel=1 mitigations=off norandmaps init_on_alloc=0 "
    "systemd.show_status=no "
    "systemd.setenv=NPY_DISABLE_CPU_FEATURES=X86_V3"  # QEMU 7.2 misreads a gather in numpy's sort.
)
_BOOT_S = 300


class Guest:
    def __init__(self, process):
        self._process, self._received = process, b""
        self._wait_for_boot()

    def run(self, script, timeout_s=1200):
        """Run a script as root. Return its exit code and its output."""
        self._send(script)
        return tuple(json.loads(self._line(timeout_s)))

    def sh(self, script, timeout_s=1200):
        """Return the output of a script, every command of which must succeed."""
        exit_code, output = self.run(f"set -e\n{script}", timeout_s)
        assert exit_code == 0, f"{script}\n{output}"
        return output.strip()

    def write(self, path, text):
        path = shlex.quote(str(path))
        self.sh(f'mkdir -p "$(dirname {path})"; printf %s {shlex.quote(text)} >{path}')

    def reboot(self):
        self._send("systemctl reboot")
        self._wait_for_boot()

    def cut_power(self):
        """Reset the machine, with no shutdown and no flush of its caches."""
        self._send("echo b >/proc/sysrq-trigger")
        self._wait_for_boot()

    def power_off(self):
        self._send("systemctl poweroff")
        self._process.wait(_BOOT_S)

    def _wait_for_boot(self):
        while self._line(_BOOT_S) != b'"ready"':
            pass

    def _send(self, script):
        self._process.stdin.write(json.dumps(script).encode() + b"\n")
        self._process.stdin.flush()

    def _line(self, timeout_s):
        deadline, port = time.monotonic() + timeout_s, self._process.stdout
        while b"\n" not in self._received:
            left_s = max(0, deadline - time.monotonic())
            assert select.select([port], [], [], left_s)[0], "The guest does not answer."
            data = os.read(port.fileno(), 65536)
            assert data, "QEMU has exited."
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        return line


@contextlib.contextmanager
def booted(root, software, console, *, keep_changes=False):
    """Yield a guest that runs from these two disks, and logs its console to a file."""
    argv = ["qemu-system-x86_64", "-nodefaults", "-display", "none", *_HARDWARE.split()]
    argv += ["-kernel", system_folder() / "vmlinuz", "-append", _KERNEL]
    argv += ["-serial", f"file:{console}", "-serial", "stdio", "-device", "nvme,serial=disks"]
    for name, disk in (("root", root), ("software", software)):
        argv += ["-drive", f"file={disk},format=raw,if=none,id={name}"]
        argv += ["-device", f"nvme-ns,drive={name}"]
    if not keep_changes:
        argv.append("-snapshot")
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Guest(process)
        finally:
            process.kill()


@contextlib.contextmanager
def fresh_guest(folder):
    """Yield a guest on which nothing has been done."""
    software = write_software_disk(folder / "software.img", {}, [])
    with booted(system_folder() / "root.img", software, folder / "console.log") as guest:
        yield guest
