"""Asking Docker or Podman about its images, volumes and containers."""

import json
import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tuner import system
from tuner.errors import BadInput
from tuner.records import Runtime

_TIMEOUT_S = 60


class Refused(BadInput):
    """A container tool failed. `reason` is its own last line."""

    def __init__(self, argv: Sequence[str], reason: str) -> None:
        command = system.shell_line([Path(argv[0]).name, *argv[1:3]])
        super().__init__(
            f"{command} failed: {reason}.", "Run tune as a user for whom that command works."
        )
        self.reason = reason


@dataclass(frozen=True)
class Image:
    """What an image starts, unless it is told otherwise."""

    id: str
    """The digest of its content, which changes when its tag is moved."""
    entrypoint: list[str]
    cmd: list[str]
    env: dict[str, str]
    workdir: str
    user: str


def program_of(runtime: Runtime) -> str:
    if not (found := shutil.which(runtime)):
        raise BadInput(f"{runtime} is not on PATH.", "Install it, or add its folder to PATH.")
    return str(Path(found).absolute())


def answer_of(argv: Sequence[str], env: Mapping[str, str] | None = None) -> str:
    """Return a query's standard output, without the warnings that these tools print beside it."""
    try:
        done = subprocess.run(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Refused(argv, f"it gave no answer in {_TIMEOUT_S} s") from None
    if done.returncode:
        raise Refused(argv, done.stderr.strip().rpartition("\n")[2][:300].rstrip("."))
    return done.stdout


def inspect(runtime: Runtime, kind: str, *names: str) -> list[dict[str, Any]]:
    """Return what the runtime knows of some images, volumes or containers."""
    return list(json.loads(answer_of([program_of(runtime), kind, "inspect", "--", *names])))


def container_ids(runtime: Runtime, *options: str) -> list[str]:
    return answer_of([program_of(runtime), "ps", "--quiet", *options]).split()


def image_of(runtime: Runtime, name: str) -> Image:
    """Return an image that is on this machine. Raise BadInput if it would have to be pulled."""
    try:
        (found,) = inspect(runtime, "image", name)
    except Refused as error:
        if not any(sign in error.reason.lower() for sign in ("no such image", "not known")):
            raise
        remedy = f"Build it, or get it with: {system.shell_line([runtime, 'pull', name])}"
        if runtime is Runtime.PODMAN:
            remedy += "\nPodman keeps each user's images apart, so run tune as their owner."
        raise BadInput(f"{runtime} has no image {name}, and tune pulls none.", remedy) from error
    config = found.get("Config") or {}
    return Image(
        id=found["Id"].removeprefix("sha256:"),
        entrypoint=config.get("Entrypoint") or [],
        cmd=config.get("Cmd") or [],
        env=variables_in(config.get("Env") or []),
        workdir=config.get("WorkingDir") or "/",
        user=config.get("User") or "",
    )


def variables_in(assignments: Sequence[str]) -> dict[str, str]:
    return dict(each.split("=", 1) for each in assignments if "=" in each)


@cache
def check_shares_this_machine(runtime: Runtime) -> None:
    """Raise BadInput unless the runtime's containers can have this machine's files and loopback."""
    info = json.loads(answer_of([program_of(runtime), "info", "--format", "{{json .}}"]))
    host = info.get("Name") or info.get("host", {}).get("hostname")
    if "name=rootless" in (info.get("SecurityOptions") or []):
        cause = "Rootless Docker gives its containers a network of their own"
    elif host and host != socket.gethostname():
        cause = f"{runtime} runs its containers on {host}, another machine or a virtual one"
    else:
        return
    raise BadInput(
        f"{cause}, so tune could not reach or watch a trial.",
        "Use Podman or Docker Engine on the machine that tune runs on.",
    )
