"""Real Podman, Compose and Docker's client, with images that are built on the spot.

They run in a mount and network namespace of their own, which has nothing but loopback and no
cgroups. Docker's client talks to Podman's own service, since Docker's engine needs cgroups.
"""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from support.cluster import RAISE_LOOPBACK, Network
from support.command import TUNE, running, wait_until
from support.servers import conda_prefix

IMAGE = "localhost/llama:server"
OFFICIAL = (
    'ENTRYPOINT ["/app/llama-server"]',
    "WORKDIR /app",
    "ENV LLAMA_ARG_HOST=0.0.0.0",
    "ENV LLAMA_ARG_PORT=8080",
    "ENV PATH=/usr/bin:/bin",
)
"""What llama.cpp's own server image sets."""
_CONFIG = """
[containers]
cgroups = "disabled"
netns = "slirp4netns"
default_ulimits = []
[engine]
runtime = "crun"
conmon_path = ["{tools}/bin/conmon"]
helper_binaries_dir = ["{tools}/libexec/podman", "{tools}/lib/podman", "{tools}/bin"]
cgroup_manager = "cgroupfs"
events_logger = "file"
tmp_dir = "{home}/tmp"
lock_type = "file"
[engine.runtimes]
crun = ["{tools}/bin/crun"]
[network]
network_config_dir = "{home}/networks"
"""
_STORAGE = '[storage]\ndriver = "vfs"\ngraphroot = "{home}/root"\nrunroot = "{home}/run"\n'
_HOLD = """
mount -t tmpfs none /sys/fs/cgroup
for folder in /run /var/lib /dev/shm; do mount -t tmpfs none $folder; done
mkdir -p "$HOME/.config/containers"
echo '{"default": [{"type": "insecureAcceptAnything"}]}' > "$HOME/.config/containers/policy.json"
exec "$0" -S -c "$1"
"""


def container_tools():
    return conda_prefix("container-tools", "podman >=5", "crun", "docker-cli", "docker-compose")


class Podman:
    def __init__(self, pid, env):
        self.env, self.network = env, Network(pid)
        self.prefix = ["nsenter", "-t", str(pid), "-m", "-n"]

    def argv(self, *words, cwd="/"):
        return [*self.prefix, "env", "-C", str(cwd), *map(str, words)]

    def run(self, *words, env=None, cwd="/", expect=0):
        done = subprocess.run(
            self.argv(*words, cwd=cwd),
            env=os.environ | self.env | (env or {}),
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        assert done.returncode == expect, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    def tune(self, *words, **options):
        return self.run(*TUNE, *words, **options)

    def running(self, *words, env=None, **options):
        return running(self.argv(*words), self.env | (env or {}), **options)

    def wrapper(self, folder):
        """Write a podman that enters the namespaces, and return the environment that finds it."""
        real = shutil.which("podman", path=self.env["PATH"])
        (folder / "podman").write_text(f'#!/bin/sh\nexec {shlex.join(self.argv(real))} "$@"\n')
        (folder / "podman").chmod(0o755)
        return self.env | {"PATH": f"{folder}:{self.env['PATH']}"}

    def containers(self):
        return self.run("podman", "ps", "--all", "--format", "{{.Names}}").stdout.split()

    def clear(self):
        self.run("podman", "rm", "--all", "--force", "--time", 0)

    def build(self, name, archive, *changes):
        options = [word for change in changes for word in ("--change", change)]
        self.run("podman", "import", "--quiet", *options, archive, name)
        return name

    def get(self, port, path, *options):
        """Return the body of an answer from inside the namespace, or "" if there is none."""
        words = ["curl", "-sf", "--noproxy", "*", *options, f"http://127.0.0.1:{port}{path}"]
        return subprocess.run(self.argv(*words), capture_output=True, text=True, check=False).stdout


@contextlib.contextmanager
def private_podman(home):
    if os.geteuid():
        pytest.skip("Podman's namespaces need root")
    tools, socket = container_tools(), home / "api.sock"
    (home / "containers.conf").write_text(_CONFIG.format(tools=tools, home=home))
    (home / "storage.conf").write_text(_STORAGE.format(home=home))
    env = {
        "PATH": f"{tools}/bin:{os.environ['PATH']}",
        "HOME": str(home),
        "PODMAN_IGNORE_CGROUPSV1_WARNING": "1",
        "CONTAINERS_CONF": str(home / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(home / "storage.conf"),
        "DOCKER_HOST": f"unix://{socket}",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    hold = ["unshare", "-mn", "sh", "-ec", _HOLD, TUNE[0], RAISE_LOOPBACK]
    with running(hold, env, **pipes) as holder:
        assert holder.stdout.readline(), "unshare could not make the namespaces"
        podman = Podman(holder.pid, env)
        with podman.running("podman", "system", "service", "--time", 0, env["DOCKER_HOST"]):
            try:
                wait_until(socket.exists, 20)
                yield podman
            finally:
                podman.clear()


def write_root(archive, server, scripts=None, without="bench|rpc-server"):
    """Write a root file system with the server's folder as /app, a shell, and env."""
    programs = [Path(shutil.which(name)) for name in ("sh", "env", "sleep")]
    own = [path for path in server.parent.iterdir() if not re.search(without, path.name)]
    listed = subprocess.check_output(["ldd", server, *programs], text=True)
    needed = {Path(path) for path in re.findall(r"(/\S+) \(0x", listed)}
    with tarfile.open(archive, "w") as root:
        for path in own:
            root.add(path, f"app/{path.name}")
        for path in (each for each in needed if each.parent != server.parent):
            root.add(path.resolve(), str(path))
        for path in programs:
            for folder in ("bin", "usr/bin"):
                root.add(path.resolve(), f"{folder}/{path.name}")
        for name, text in (scripts or {}).items():
            (script := archive.with_name(name)).write_text(text)
            script.chmod(0o755)
            root.add(script, f"app/{name}")
    return archive
