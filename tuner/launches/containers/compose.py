"""The services of a Compose file, as run lines.

Compose itself reads the file, so variables, .env, overrides and `extends` mean what they do to it.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tuner import system
from tuner.errors import BadInput
from tuner.launchers.run_line import bind, gpu_options
from tuner.launchers.runtime import Refused, answer_of, image_of
from tuner.launches.containers.run_line import RunLine
from tuner.launches.programs import name_of
from tuner.records import Mount, RunOption, Runtime

_USUAL_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_USUAL_OVERRIDES = tuple(
    f"{stem}.override.{suffix}"
    for stem in ("compose", "docker-compose")
    for suffix in ("yml", "yaml")
)
_FILES_IN_DOT_ENV = r"""(?m)^[\s\ufeff]*(?:export +)?COMPOSE_FILE *= *["']?([^"'#\r\n]*[^"'#\s])"""
_PROVIDERS = (("docker", "compose"), ("docker-compose",), ("podman-compose",))
_NAMED_ALIKE = (
    *("cap_add", "cap_drop", "cpu_shares", "cpus", "group_add", "hostname", "init", "ipc", "pid"),
    *("platform", "privileged", "read_only", "restart", "runtime", "security_opt", "shm_size"),
    *("tmpfs", "user"),
)
_OPTIONS = {key: f"--{key.replace('_', '-')}" for key in _NAMED_ALIKE} | {
    "container_name": "--name",
    "cpuset": "--cpuset-cpus",
    "device_cgroup_rules": "--device-cgroup-rule",
    "extra_hosts": "--add-host",
    "mem_limit": "--memory",
    "memswap_limit": "--memory-swap",
    "network_mode": "--network",
    "userns_mode": "--userns",
    "working_dir": "--workdir",
}
"""The keys whose value, or each of whose values, is that of an option."""
_READ_ELSEWHERE = re.compile(
    r"image|build|entrypoint|command|environment|volumes|devices|deploy|gpus|ulimits|ports"
    r"|secrets|configs|labels|healthcheck|logging|networks|depends_on|expose|tty|stdin_open"
    r"|profiles|pull_policy|stop_\w+|dns\w*|links|x-.*"
)
"""The other keys that are applied, and those that change nothing that tune measures."""


@dataclass(frozen=True)
class Project:
    """What a `compose up` command names."""

    files: list[Path]
    options: list[str]
    """Its other options before `up`, such as a project's name."""
    services: list[str]
    """The words after `up`, which may name the services to start."""
    runtime: Runtime | None = None


@dataclass(frozen=True)
class Service:
    """One service of a project."""

    name: str
    line: RunLine
    notes: list[str]


def project_of(path: Path) -> Project:
    """Return the project of a file, with the others that a plain `compose up` beside it reads."""
    usual = _usual_files(path.parent, {})
    return Project(usual if path in usual[:1] else [path], [], [])


def _usual_files(folder: Path, env: Mapping[str, str]) -> list[Path]:
    """Return the files that Compose reads when it is given none."""
    stated = re.search(_FILES_IN_DOT_ENV, system.read_or_empty(folder / ".env"))
    if names := env.get("COMPOSE_FILE") or (stated and stated[1]):
        return [folder / name for name in names.split(os.pathsep)]
    main, override = (
        [folder / name for name in names if (folder / name).is_file()][:1]
        for names in (_USUAL_NAMES, _USUAL_OVERRIDES)
    )
    return main + override if main else []


def up_command(files: Sequence[str | Path], *words: str) -> list[str]:
    """Return the command that brings up the project of these files."""
    return ["docker", "compose", *(w for path in files for w in ("-f", str(path))), "up", *words]


def project_started_by(
    words: Sequence[str], env: Mapping[str, str], folder: Path
) -> Project | None:
    """Return the project that a command brings up, or None for any other command."""
    name, rest = name_of(words[0]), list(words[1:])
    is_compose = name.endswith("-compose") or (rest[:1] == ["compose"] and rest.pop(0))
    if not (is_compose and "up" in rest):
        return None
    before = [part for word in rest[: rest.index("up")] for part in _split_option(word)]
    files, options = [], []
    while before:
        if (word := before.pop(0)) in ("-f", "--file") and before:
            files.append(folder / before.pop(0))
        elif word in ("--env-file", "--project-directory") and before:
            options += [word, str(folder / before.pop(0))]
        else:
            options.append(word)
    if not (files := files or _usual_files(folder, env)):
        raise BadInput(f"There is no Compose file in {folder}.", "Give --baseline its path.")
    runtime = Runtime.PODMAN if name.startswith("podman") else None
    return Project(files, options, rest[rest.index("up") + 1 :], runtime)


def _split_option(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--") else [word]


def servers_of(project: Project, env: Mapping[str, str] = os.environ) -> list[Service]:
    """Return the services that seem to be inference servers, or else the only one."""
    config, folder = _config(project, env), project.files[0].parent
    every = config.get("services") or {}
    named = {name: every[name] for name in project.services if name in every} or every

    def service(name: str, runtime: Runtime) -> Service:
        return _service(name, named[name], config, folder, runtime)

    found = [service(name, Runtime.DOCKER) for name in named]
    servers = [each for each in found if each.line.seems_a_server or len(found) == 1]
    if not servers:
        raise BadInput(
            f"None of {project.files[0]}'s services looks like a server: {', '.join(named)}.",
            f"Name it, as in --baseline 'docker compose -f {project.files[0]} up SERVICE'.",
        )
    return [service(s.name, project.runtime or _runtime_with(s.line.image)) for s in servers]


def _config(project: Project, env: Mapping[str, str]) -> dict[str, Any]:
    """Return the project as the first Compose that is installed reads it."""
    for words in _PROVIDERS:
        if not (program := shutil.which(words[0])):
            continue
        compose = [program, *words[1:]]
        try:
            answer_of([*compose, "version"])
        except Refused:
            continue
        files = [word for path in project.files for word in ("--file", str(path))]
        # A file is read with all its profiles, since the server is often in one.
        profiles = [] if project.options else ["--profile", "*"]
        try:
            text = answer_of([*compose, *files, *project.options, *profiles, "config"], env)
        except Refused as error:
            cause = f"Compose cannot read {project.files[0]}: {error.reason}."
            raise BadInput(cause, "Correct that.") from error
        return dict(yaml.safe_load(text.replace("$$", "$")))
    raise BadInput(
        f"{project.files[0]} is a Compose file, and Compose is not installed.",
        "Install docker compose or podman-compose, or give --baseline a run line.",
    )


def _runtime_with(image: str) -> Runtime:
    """Return the runtime that has the image, or else the first that is installed."""
    installed = [runtime for runtime in Runtime if shutil.which(runtime)] or [Runtime.DOCKER]
    for runtime in installed:
        try:
            image_of(runtime, image)
        except BadInput:
            continue
        return runtime
    return installed[0]


def _service(
    name: str, keys: dict[str, Any], config: dict[str, Any], folder: Path, runtime: Runtime
) -> Service:
    options: list[RunOption] = [] if keys.get("restart", "no") != "no" else [("--rm", None)]
    for key in filter(keys.get, _OPTIONS):
        options += [(_OPTIONS[key], None if v is True else str(v)) for v in _listed(keys[key])]
    options += [*_mounts(keys, config, folder), *_hardware(keys, runtime)]
    options += [("--publish", _port(each)) for each in keys.get("ports") or []]
    options += [("--env", each) for each in _listed(keys.get("environment") or [])]
    options += [("--label", key) for key in ("labels",) if keys.get(key)]
    arguments = _words(keys.get("command"))
    if keys.get("entrypoint") is not None:
        program, *arguments = [*_words(keys["entrypoint"]), *arguments] or [""]
        options.append(("--entrypoint", program))
    image = keys.get("image") or f"{config.get('name') or folder.name}-{name}"
    ignored = [key for key in keys if key not in _OPTIONS and not _READ_ELSEWHERE.fullmatch(key)]
    notes = [f"{name}'s {key} is not applied to the trials." for key in ignored]
    return Service(name, RunLine(runtime, options, image, arguments), notes)


def _listed(value: Any) -> list[Any]:
    """Return a list as it is, a mapping as its assignments, and a single value as a list."""
    if isinstance(value, dict):
        return [key if each is None else f"{key}={each}" for key, each in value.items()]
    return value if isinstance(value, list) else [value]


def _words(value: str | list[object] | None) -> list[str]:
    return shlex.split(value) if isinstance(value, str) else [str(each) for each in value or []]


def _port(port: Any) -> str:
    if not isinstance(port, dict):
        return str(port)
    host = f"[{ip}]" if ":" in (ip := port.get("host_ip", "")) else ip
    return f"{host}:{port.get('published', '')}:{port['target']}".lstrip(":")


def _mounts(keys: dict[str, Any], config: dict[str, Any], folder: Path) -> Iterator[RunOption]:
    """Yield a service's volumes, and the secrets and configs that are files."""

    def located(source: str) -> str:
        if source[:1] in ("/", ".", "~"):
            return os.path.normpath(folder / Path(source).expanduser())
        return str(((config.get("volumes") or {}).get(source) or {}).get("name", source))

    for volume in keys.get("volumes") or []:
        if not isinstance(volume, dict):
            source, *rest = volume.split(":")
            yield "--volume", ":".join([located(source), *rest])
        elif not volume.get("source"):
            yield "--tmpfs" if volume["type"] == "tmpfs" else "--volume", volume["target"]
        else:
            modes = ["ro" if volume.get("read_only") else "", volume.get("bind", {}).get("selinux")]
            parts = [located(volume["source"]), volume["target"], ",".join(filter(None, modes))]
            yield "--volume", ":".join(parts).removesuffix(":")
    for kind, home in (("secrets", "/run/secrets"), ("configs", "/")):
        for used in keys.get(kind) or []:
            named = used if isinstance(used, dict) else {"source": used}
            target = Path(home, named.get("target") or named["source"])
            if file := config[kind][named["source"]].get("file"):
                yield "--mount", bind(Mount(source=str(folder / file), target=str(target)), True)


def _hardware(keys: dict[str, Any], runtime: Runtime) -> Iterator[RunOption]:
    """Yield a service's devices, GPUs and limits."""
    for device in keys.get("devices") or []:
        is_node = isinstance(device, dict) and device["source"] != device.get("target")
        text = device["source"] if isinstance(device, dict) else device
        yield "--device", f"{text}:{device['target']}" if is_node else text
    resources = (keys.get("deploy") or {}).get("resources") or {}
    requests = [{}] if keys.get("gpus") == "all" else keys.get("gpus") or []
    for each in [*requests, *(resources.get("reservations") or {}).get("devices", [])]:
        yield from gpu_options(runtime, each.get("device_ids") or [], each.get("count"))
    for key, option in (("cpus", "--cpus"), ("memory", "--memory")):
        if limit := (resources.get("limits") or {}).get(key):
            yield option, str(limit)
    for name, limit in (keys.get("ulimits") or {}).items():
        both = f"{limit['soft']}:{limit['hard']}" if isinstance(limit, dict) else limit
        yield "--ulimit", f"{name}={both}"
