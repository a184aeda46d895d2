"""The guest's disks: Debian with tune's dependencies, which is cached, and the code under test.

Building the first needs root. `make test-service` runs this file first, so that its errors show.
"""

import compileall
import hashlib
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from filelock import FileLock

from support.source_build import source_server
from tuner.preparation.downloads import cache_folder

CHECKOUT = Path(__file__).parents[3]
PROGRAMS = ("qemu-system-x86_64", "mmdebstrap", "mke2fs")
_PACKAGES = (
    "systemd,systemd-sysv,dbus,dbus-user-session,libpam-systemd,passwd,mount,"
    "python3,libgomp1,libstdc++6,curl,procps"
)
DEBIAN = os.environ.get("TUNE_TEST_DEBIAN", "bookworm")
_PYTHONS = {"bookworm": "3.11", "trixie": "3.13"}
_SITE = "opt/tune/lib/python{}/site-packages"
SITE = _SITE.format(_PYTHONS[DEBIAN])
# Each costs seconds under emulation, and serves a person or hardware that the guest lacks.
_MASKED = [
    "getty.target",
    "systemd-udevd.service",
    "systemd-udev-trigger.service",
    "systemd-udevd-kernel.socket",
    "systemd-udevd-control.socket",
    "apt-daily.timer",
    "apt-daily-upgrade.timer",
    "dpkg-db-backup.timer",
    "e2scrub_all.timer",
    "e2scrub_reap.service",
    "fstrim.timer",
    "systemd-tmpfiles-clean.timer",
]
_FILES = {
    "etc/systemd/system/agent.service": """\
[Unit]
After=multi-user.target
[Service]
ExecStart=/usr/bin/python3 -IS /opt/agent.py
[Install]
WantedBy=graphical.target
""",
    "etc/systemd/system/software.service": """\
[Unit]
DefaultDependencies=no
Before=sysinit.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/mount /dev/nvme0n2 /srv
[Install]
WantedBy=sysinit.target
""",
    "opt/tune/pyvenv.cfg": "home = /usr/bin\ninclude-system-site-packages = false\n",
    "opt/tune/bin/tune": '#!/bin/sh\nexec /opt/tune/bin/python -m tuner "$@"\n',
    "opt/agent.py": Path(__file__).with_name("agent.py").read_text(),
}


def system_folder(debian=DEBIAN, packages=_PACKAGES):
    """Return the folder that holds `vmlinuz` and `root.img`, building them the first time."""
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        sys.exit(f"{missing[0]} is missing. Install qemu-system-x86, mmdebstrap and e2fsprogs.")
    needs = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    recipe = repr((debian, needs, packages, _MASKED, _FILES))
    (home := cache_folder() / "guest").mkdir(parents=True, exist_ok=True)
    folder = home / hashlib.sha256(recipe.encode()).hexdigest()[:12]
    with FileLock(home / ".lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=home) as scratch:
                _build(Path(scratch), debian, packages, needs).rename(folder)
    return folder


def system_folder_with_containers():
    """Return such a folder with Docker and Podman. Debian 12's Podman is too old for Quadlet."""
    return system_folder("trixie", f"{_PACKAGES},docker.io,docker-cli,podman,crun,uidmap")


def _build(scratch, debian, packages, needs):
    root, built, python = scratch / "root", scratch / "built", _PYTHONS[debian]
    site = _SITE.format(python)
    built.mkdir()
    _debian("--variant=essential", f"--include={packages}", debian, root)
    _debian(
        "--variant=extract", "--include=linux-image-cloud-amd64", "bookworm", scratch / "kernel"
    )
    shutil.copy(next(scratch.glob("kernel/boot/vmlinuz-*")), built / "vmlinuz")
    for_guest = [f"--python-version={python}", "--only-binary=:all:", "--target", root / site]
    _run(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *for_guest, *needs)
    for name, text in _FILES.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    setup = f"""
        chmod +x /opt/tune/bin/tune
        ln -s /usr/bin/python3 /opt/tune/bin/python
        ln -s /opt/tune/bin/tune /usr/local/bin/
        ln -s /srv/tested/tuner /{site}/
        python3 -m compileall -qq -j0 /{site} /usr/lib/python{python} || true
        useradd --create-home llama
        systemd-machine-id-setup
        systemctl --quiet enable agent.service software.service
        systemctl --quiet mask {" ".join(_MASKED)}
        find /lib/systemd/system-generators/ -mindepth 1 ! -name 'podman-*' -delete
    """
    _run("chroot", root, "sh", "-ec", setup)
    _pack(root, built / "root.img", 2048)
    return built


def write_software_disk(path, revisions, files):
    """Write the disk that the guest mounts at /srv, and return its path.

    It has llama.cpp 1.0.0 in `llama`, the `files`, and a tune in a folder for each name in
    `revisions`, whose value is a commit, or None for the working tree.
    """
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        (root := Path(scratch)).chmod(0o755)
        shutil.copytree(source_server().parent, root / "llama", symlinks=True)
        (root / "llama" / "llama-fit-params").unlink()  # Each run of it costs a second.
        for file in files:
            shutil.copy(file, root)
        for name, revision in revisions.items():
            _install_tune(root / name, revision)
        _pack(root, path, 256)
    return path


def _install_tune(folder, revision):
    parts = ["tuner", "search_spaces"]
    if revision:
        archive = subprocess.check_output(["git", "archive", revision, *parts], cwd=CHECKOUT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    else:
        for part in parts:
            shutil.copytree(CHECKOUT / part, folder / part)
    (folder / "search_spaces").rename(folder / "tuner" / "search_spaces")
    compileall.compile_dir(folder, quiet=1)


def _pack(root, image, size_mib):
    image.touch()
    _run("mke2fs", "-q", "-t", "ext4", "-d", root, image, f"{size_mib}M")


def _debian(*arguments):
    _run("mmdebstrap", "--quiet", *arguments)


def _run(*argv):
    subprocess.run(list(map(str, argv)), check=True)


if __name__ == "__main__":
    print(system_folder(), system_folder_with_containers())
