"""Real Ray nodes on loopback, in a network namespace of their own."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from support.command import TUNE, running
from tuner.execution.ray_cluster import loopback_environment

# ray start refuses to add a node to a cluster that is confined to loopback.
_START_NODES = """
import json, os, sys
from ray.cluster_utils import Cluster
cluster, raylets, own = Cluster(), {}, dict(os.environ)
for name, node in json.loads(sys.argv[1]).items():
    os.environ.clear()
    os.environ.update(own | node.get("env", {}))
    os.chdir(node.get("cwd", "/"))
    started = cluster.add_node(node_name=name, num_gpus=node.get("gpus", 0), no_monitor=True,
                               include_dashboard=False, include_log_monitor=False)
    raylets[name] = started.all_processes["raylet"][0].process.pid
print(json.dumps([cluster.address, raylets]), flush=True)
sys.stdin.read()
"""
RAISE_LOOPBACK = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS
print("up", flush=True)
sys.stdin.read()
"""


class Network:
    """With nothing in it but loopback."""

    def __init__(self, pid):
        self._pid = pid
        self.prefix = ["nsenter", "-t", pid, "-U", "-n", "--preserve-credentials"]

    def attempts_to_leave(self):
        """The kernel counts every packet, and every connection, for which it has no route."""
        names, values = Path(f"/proc/{self._pid}/net/snmp").read_text().splitlines()[:2]
        return int(dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"])

    def listening_hosts(self):
        """An IPv4 address that is mapped into IPv6 is given as itself."""
        hosts = set()
        for table in Path(f"/proc/{self._pid}/net").glob("tcp*"):
            for _, local, _, state, *_ in map(str.split, table.read_text().splitlines()[1:]):
                if state == "0A":
                    words = textwrap.wrap(local.partition(":")[0], 8)
                    host = ip_address(b"".join(bytes.fromhex(word)[::-1] for word in words))
                    hosts.add(str(getattr(host, "ipv4_mapped", None) or host))
        return hosts

    def tune(self, arguments, env=None, **options):
        """A context in which it runs, with its output in pipes."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return running([*self.prefix, *TUNE, *arguments], env, **pipes, **options)

    def run_tune(self, arguments, env=None, expect=0, timeout_s=240, **options):
        with self.tune(arguments, env, **options) as process:
            return finish(process, expect, timeout_s)


def finish(process, expect=0, timeout_s=240):
    stdout, stderr = process.communicate(timeout=timeout_s)
    assert process.returncode == expect, stderr
    assert "Traceback" not in stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


@contextlib.contextmanager
def empty_network():
    argv = ["unshare", "-rn", sys.executable, "-S", "-c", RAISE_LOOPBACK]
    with running(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("unshare may not make a network namespace here")
        yield Network(holder.pid)


class Cluster:
    def __init__(self, env, address, raylets):
        self.env = env
        self.address = address
        self.nodes = {name: psutil.Process(pid) for name, pid in raylets.items()}

    def kill(self, name):
        """Every process of Ray's on that node, at once. What tune started there is left alone."""
        kill_all(ray_processes(self.nodes[name]))


@contextlib.contextmanager
def loopback_cluster(network, **nodes):
    """Each node is given by its `gpus`, `env` and `cwd`, all optional. The first is the head."""
    argv = [*network.prefix, sys.executable, "-c", _START_NODES, json.dumps(nodes, default=str)]
    with (
        loopback_environment() as env,
        running(argv, env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
    ):
        try:
            yield Cluster(env, *json.loads(holder.stdout.readline()))
        finally:
            kill_all(ray_processes(psutil.Process(holder.pid)))


def kill_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def descendants(process, sign=""):
    """Those whose command line has the sign in it."""
    found = []
    with contextlib.suppress(psutil.Error):
        for each in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [each] if sign in " ".join(each.cmdline()) else []
    return found


def ray_processes(root):
    return [root, *{*descendants(root, f"{os.sep}ray{os.sep}"), *descendants(root, "ray::")}]
