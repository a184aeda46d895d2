"""The containers that are running, and the run lines that would start them again."""

import contextlib
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil

from tuner import system
from tuner.launchers.run_line import bind, gpu_options
from tuner.launchers.runtime import Refused, container_ids, image_of, inspect, variables_in
from tuner.launches.containers.run_line import RunLine, parse_run_line, runtime_of
from tuner.records import Mount, RunOption, Runtime

_OPTIONS = {
    **{"CapAdd": "--cap-add", "CapDrop": "--cap-drop", "CpusetCpus": "--cpuset-cpus"},
    **{"CpusetMems": "--cpuset-mems", "ExtraHosts": "--add-host", "GroupAdd": "--group-add"},
    **{"Memory": "--memory", "Privileged": "--privileged", "SecurityOpt": "--security-opt"},
    **{"ReadonlyRootfs": "--read-only", "AutoRemove": "--rm"},
}
"""The keys of HostConfig whose value, or each of whose values, is that of an option."""
_RUNTIMES = (Runtime.PODMAN, Runtime.DOCKER)
"""Podman comes first, because Docker's client can be a second view of its containers."""
_ALWAYS_SET = ("HOME", "HOSTNAME", "PATH", "TERM", "container")
"""The variables that Podman gives every container."""


@dataclass(frozen=True)
class RunningContainer:
    """A container as `inspect` describes it."""

    runtime: Runtime
    about: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.about["Name"]).removeprefix("/")

    @property
    def pid(self) -> int:
        """The id on this machine of its first process."""
        return int(self.about["State"]["Pid"])

    @property
    def argv(self) -> list[str]:
        return [self.about["Path"], *self.about["Args"]]

    @property
    def env(self) -> dict[str, str]:
        return variables_in(self.about["Config"].get("Env") or [])

    @property
    def workdir(self) -> str:
        return str(self.about["Config"].get("WorkingDir") or "/")

    @property
    def unit(self) -> str | None:
        """The systemd service that runs it, which only Podman records."""
        return (self.about["Config"].get("Labels") or {}).get("PODMAN_SYSTEMD_UNIT")

    def is_called(self, name: str) -> bool:
        return name == self.name or self.about["Id"].startswith(name)

    def holds(self, process: psutil.Process) -> bool:
        """Return True if the process runs in it, whether from its start or through `exec`."""
        cgroups = system.read_or_empty(system.PROCESS_FOLDER / str(process.pid) / "cgroup")
        with contextlib.suppress(psutil.Error):
            if self.pid in (process.pid, *(each.pid for each in process.parents())):
                return True
        return self.about["Id"] in cgroups

    def run_line(self, argv: Sequence[str]) -> RunLine:
        """Return the line that would run `argv` in a container like this one."""
        created = self.about["Config"].get("CreateCommand") or [""]
        # Podman lists a GPU from CDI as its nodes alone, so its own command is the better source.
        line = parse_run_line(created) if runtime_of(created) else self._from_settings()
        usual = image_of(self.runtime, self.about["Image"]).env
        added = sorted(self.env.items() - usual.items())
        own = [f"{k}={v}" for k, v in added if k not in _ALWAYS_SET]
        replaced = ("--env", "--env-file", "--entrypoint", "--volume", "--mount")
        options = [option for option in line.options if option[0] not in replaced]
        options += [*self._mounts(), *(("--env", each) for each in own), ("--entrypoint", argv[0])]
        return replace(line, runtime=self.runtime, options=options, arguments=list(argv[1:]))

    def _from_settings(self) -> RunLine:
        config, host = self.about["Config"], self.about["HostConfig"]
        options: list[RunOption] = [("--name", self.name)]
        for key in filter(host.get, _OPTIONS):
            values = host[key] if isinstance(host[key], list) else [host[key]]
            options += [(_OPTIONS[key], None if each is True else str(each)) for each in values]
        unusual = {
            "--user": config.get("User"),
            "--workdir": config.get("WorkingDir"),
            "--cpus": host.get("NanoCpus") and f"{host['NanoCpus'] / 1e9:g}",
            "--ipc": "host" if host.get("IpcMode") == "host" else None,
            "--shm-size": None if host.get("IpcMode") == "host" else host.get("ShmSize"),
            "--runtime": "nvidia" if host.get("Runtime") == "nvidia" else None,
            "--network": re.sub("^(default|bridge)$", "", host["NetworkMode"]),
            "--restart": (host.get("RestartPolicy") or {}).get("Name", "").removeprefix("no"),
        }
        options += [(name, str(value)) for name, value in unusual.items() if value]
        options += self._devices_and_ports()
        return RunLine(self.runtime, options, config["Image"], [])

    def _devices_and_ports(self) -> Iterator[RunOption]:
        host = self.about["HostConfig"]
        for device in host.get("Devices") or []:
            yield "--device", f"{device['PathOnHost']}:{device['PathInContainer']}"
        for request in host.get("DeviceRequests") or []:
            yield from gpu_options(self.runtime, request["DeviceIDs"] or [], request["Count"])
        for limit in host.get("Ulimits") or []:
            name = limit["Name"].removeprefix("RLIMIT_").lower()
            yield "--ulimit", f"{name}={limit['Soft']}:{limit['Hard']}"
        for port, bindings in (host.get("PortBindings") or {}).items():
            for each in bindings or []:
                address = f"[{each['HostIp']}]" if ":" in each["HostIp"] else each["HostIp"]
                yield "--publish", f"{address}:{each['HostPort']}:{port}".lstrip(":")

    def _mounts(self) -> Iterator[RunOption]:
        for mount in self.about.get("Mounts") or []:
            target = mount["Destination"]
            if mount["Type"] == "bind":
                yield "--mount", bind(Mount(source=mount["Source"], target=target), not mount["RW"])
            elif mount["Type"] == "volume":
                yield "--volume", f"{mount['Name']}:{target}{'' if mount['RW'] else ':ro'}"


def is_in_container(pid: int) -> bool:
    """Return True if the process has another id in a namespace below ours."""
    status = system.read_or_empty(system.PROCESS_FOLDER / str(pid) / "status")
    return bool(re.search(r"(?m)^NSpid:\s+\d+\s+\d", status))


def running_containers(runtimes: Sequence[Runtime] = _RUNTIMES) -> list[RunningContainer]:
    """Return the containers of each runtime that is installed and answers this user."""
    found = []
    for runtime in filter(shutil.which, runtimes):
        with contextlib.suppress(Refused):
            if ids := container_ids(runtime):
                found += [RunningContainer(runtime, a) for a in inspect(runtime, "container", *ids)]
    return found
