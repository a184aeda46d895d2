"""Reading a `docker run` or `podman run` line. The other sources are first rewritten as one."""

import csv
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import BadInput
from tuner.launchers.run_line import csv_row, words_of
from tuner.launchers.runtime import Image, Refused, image_of, inspect
from tuner.launches.programs import SHELLS, name_of
from tuner.records import Container, Mount, RunOption, Runtime
from tuner.text import MAX_CONFIG_BYTES, read_text
from tuner.units import MIB

_LONG_NAMES = {
    **{"-a": "--attach", "-c": "--cpu-shares", "-d": "--detach", "-e": "--env", "-h": "--hostname"},
    **{"-i": "--interactive", "-l": "--label", "-m": "--memory", "-P": "--publish-all"},
    **{"-p": "--publish", "-q": "--quiet", "-t": "--tty", "-u": "--user", "-v": "--volume"},
    **{"-w": "--workdir", "--net": "--network"},
}
SWITCHES = {
    *("--detach", "--disable-content-trust", "--env-host", "--help", "--http-proxy", "--init"),
    *("--interactive", "--no-healthcheck", "--no-hostname", "--no-hosts", "--oom-kill-disable"),
    *("--passwd", "--privileged", "--publish-all", "--quiet", "--read-only", "--read-only-tmpfs"),
    *("--replace", "--rm", "--rmi", "--rootfs", "--sig-proxy", "--tls-verify", "--tty"),
    *("--unsetenv-all", "--use-api-socket"),
}
"""The options of either runtime that take no value. Every other takes one."""
_SERVING = re.compile(
    r"--(name|publish(-all)?|expose|network(-alias)?|ip6?|mac-address|hostname|dns.*|link|pod"
    r"|restart|rm|detach|replace|stop-(timeout|signal)|no-healthcheck)"
)
_LEFT_OUT = re.compile(r"--(label(-file)?|annotation|log-(driver|opt)|health.*|sysctl)")
_OF_THE_CLIENT = re.compile(
    r"--(interactive|tty|attach|quiet|sig-proxy|pull|rmi|timeout|cgroup-parent|sdnotify"
    r"|cidfile|(conmon-)?pidfile|env(-file)?|entrypoint|creds|decryption-key)"
)
"""The options that concern whatever starts the container, or that become part of the command."""
_KEY = "_API_KEY"
"""How the variable of a server's key ends. A trial has none, and FINAL has the user's."""
_SYSTEMDS_CGROUPS = (("--cgroups", "split"), ("--cgroups", "no-conmon"))
_HARMLESS_BEFORE_RUN = re.compile(r"container|-D|--debug|--(log-level|cgroup-manager)(=.*)?")
_OTHER_DAEMON = ("DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST", "CONTAINER_CONNECTION")
_NAMES_A_SERVER = re.compile(r"(?<!o)llama|vllm|\.gguf\b", re.IGNORECASE)


@dataclass(frozen=True)
class RunLine:
    """The parts of a command that runs a container."""

    runtime: Runtime
    options: list[RunOption]
    image: str
    arguments: list[str]

    @property
    def words(self) -> list[str]:
        return [self.runtime, "run", *words_of(self.options), self.image, *self.arguments]

    @property
    def seems_a_server(self) -> bool:
        """Whether the image or the command is an inference server's, and not a web page's."""
        variables = [each.partition("=")[0] for each in self.values("--env")]
        telling = [self.image, *self.values("--entrypoint"), *self.arguments[:3]]
        telling += [word for word in self.arguments if word.endswith(".gguf")]
        return any(map(_NAMES_A_SERVER.search, telling)) or "LLAMA_ARG_MODEL" in variables

    def values(self, name: str) -> list[str]:
        return [value for option, value in self.options if option == name and value is not None]

    def last(self, name: str) -> str | None:
        return next(reversed(self.values(name)), None)


@dataclass(frozen=True)
class Contents:
    """What a run line starts, and the container that it starts it in."""

    line: RunLine
    container: Container
    image: Image
    words: list[str]
    env: dict[str, str]
    """The variables that the line sets."""
    workdir: Path
    ram_limit_mib: int | None

    @property
    def has_shell(self) -> bool:
        """Whether the command is a shell's, as in `sh -c TEXT`."""
        return bool(self.words[2:]) and name_of(self.words[0]) in SHELLS and "c" in self.words[1]


def runtime_of(words: Sequence[str]) -> Runtime | None:
    """Return the runtime of a command that runs or creates a container, or None for any other."""
    verbs = (word for word in words[1:] if word in ("run", "create", "compose", "exec"))
    name = name_of(words[0])
    return Runtime(name) if name in set(Runtime) and next(verbs, "") in ("run", "create") else None


def parse_run_line(words: Sequence[str]) -> RunLine:
    """Divide a command that `runtime_of` accepts into its parts."""
    runtime = runtime_of(words)
    assert runtime
    verb = next(index for index, word in enumerate(words) if word in ("run", "create"))
    for word in words[1:verb]:
        if word.startswith("-") and not _HARMLESS_BEFORE_RUN.fullmatch(word):
            raise BadInput(
                f"The baseline gives {runtime} {word.partition('=')[0]}, which tune cannot repeat.",
                f"Put that setting in {runtime}'s own configuration, and leave it out here.",
            )
    options, rest = list[RunOption](), list(words[verb + 1 :])
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        for name, value in _options_in(word):
            if name not in SWITCHES:
                options.append((name, rest.pop(0) if value is None and rest else value))
            elif value not in ("false", "0"):
                options.append((name, None))
    if not rest:
        raise BadInput(f"The baseline's {runtime} run names no image.", "Give the whole command.")
    return RunLine(runtime, options, rest[0], rest[1:])


def _options_in(word: str) -> Iterator[RunOption]:
    """Yield the options in one word, such as -dit or --name=x, each with any attached value."""
    if word.startswith("--"):
        name, assigns, value = word.partition("=")
        yield _LONG_NAMES.get(name, name), value if assigns else None
        return
    for end, letter in enumerate(word[1:], 2):
        name = _LONG_NAMES.get(f"-{letter}", f"-{letter}")
        if name not in SWITCHES or word[end:].startswith("="):
            yield name, word[end:].removeprefix("=") or None
            return
        yield name, None


def contents_of(line: RunLine, client_env: Mapping[str, str], folder: Path) -> Contents:
    """Return what a line starts when it is run in this environment and folder."""
    for name in _OTHER_DAEMON:
        if client_env.get(name) not in (None, os.getenv(name)):
            raise BadInput(f"The baseline sets {name}.", "Run tune with the same value.")
    image = image_of(line.runtime, line.image)
    stated = line.last("--entrypoint")
    entrypoint = image.entrypoint if stated is None else _entrypoint(stated)
    words = [*entrypoint, *(line.arguments or (image.cmd if stated is None else []))]
    env = _variables(line, client_env, folder)
    container = _container(line, image, folder)
    keys = [("--env", name) for name in env if name.endswith(_KEY)]
    unmounted = [w for w in words[1:] if w.startswith("/") and not container.outside(Path(w))]
    container = container.model_copy(
        update={"own_paths": unmounted, "serving_options": container.serving_options + keys}
    )
    workdir = Path(line.last("--workdir") or image.workdir)
    return Contents(line, container, image, words, env, workdir, _size_mib(line.last("--memory")))


def _entrypoint(text: str) -> list[str]:
    """Return the words of --entrypoint, which Podman also takes as a JSON list."""
    if re.fullmatch(r'\[\s*".*"\s*]', text):
        return list(json.loads(text))
    return [text] if text else []


def _variables(line: RunLine, client_env: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Return the variables of --env-file and --env. A bare name takes the client's value."""
    texts = (read_text(folder / name, MAX_CONFIG_BYTES) for name in line.values("--env-file"))
    listed = [each.lstrip() for text in texts for each in text.splitlines()]
    env = {}
    for assignment in [*listed, *line.values("--env")]:
        name, assigns, value = assignment.partition("=")
        if name and not name.startswith("#") and (assigns or name in client_env):
            env[name] = value if assigns else client_env[name]
    return env


def _container(line: RunLine, image: Image, folder: Path) -> Container:
    """Sort the options by whether a trial has them, and find what they mount."""
    options, serving = list[RunOption](), list[RunOption]()
    left_out, mounts = dict[str, None](), list[Mount]()
    is_systemds = line.last("--sdnotify") is not None
    for name, value in line.options:
        if _OF_THE_CLIENT.fullmatch(name) or (name, value) in _SYSTEMDS_CGROUPS:
            continue
        if _LEFT_OUT.fullmatch(name):
            left_out[name] = None
        elif _SERVING.fullmatch(name) or (name == "--secret" and _KEY in str(value)):
            serving += [] if is_systemds and name == "--detach" else [(name, value)]
        elif name in ("--volume", "--mount") and value:
            absolute, mount = (_volume if name == "--volume" else _mount)(value, folder)
            options.append((name, absolute))
            mounts += [_on_this_machine(mount, line.runtime)] if mount else []
        else:
            options.append((name, value))
    return Container(
        runtime=line.runtime,
        image=line.image,
        entrypoint=image.entrypoint,
        options=options,
        serving_options=serving,
        left_out=list(left_out),
        mounts=mounts,
        cpus=_cpus(line),
    )


def _volume(value: str, folder: Path) -> tuple[str, Mount | None]:
    """Return SOURCE:TARGET[:MODE] with an absolute source, and its mount unless it has none."""
    source, *rest = value.split(":")
    if not rest:
        return value, None
    source = _absolute(source, folder)
    return ":".join([source, *rest]), Mount(source=source, target=rest[0])


def _mount(value: str, folder: Path) -> tuple[str, Mount | None]:
    """Return the value of --mount with an absolute source, and its mount unless it has none."""
    parts = [field.partition("=") for field in next(csv.reader([value]))]
    given = {key: text for key, _, text in parts}
    source = given.get("source") or given.get("src")
    target = given.get("target") or given.get("destination") or given.get("dst")
    if not (source and target and given.get("type", "volume") in ("bind", "volume")):
        return value, None
    source = _absolute(source, folder)
    others = ["".join(part) for part in parts if part[0] not in ("source", "src")]
    return csv_row([*others, f"source={source}"]), Mount(source=source, target=target)


def _absolute(source: str, folder: Path) -> str:
    """Return a source that is a path as an absolute one. Any other is a volume's name."""
    return os.path.normpath(folder.absolute() / source) if source[:1] in (".", "/") else source


def _on_this_machine(mount: Mount, runtime: Runtime) -> Mount:
    """Return the mount with a volume's folder in place of its name."""
    if mount.source.startswith("/"):
        return mount
    try:
        (volume,) = inspect(runtime, "volume", mount.source)
    except Refused as error:
        raise BadInput(
            f"{runtime} has no volume {mount.source} yet, and a trial would create it empty.",
            "Start your container once, or create the volume.",
        ) from error
    bound = (volume.get("Options") or {}).get("device", "")
    is_bound = bound.startswith("/") and Path(bound).is_dir()
    return Mount(source=bound if is_bound else volume["Mountpoint"], target=mount.target)


def _cpus(line: RunLine) -> int | None:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", line.last("--cpuset-cpus") or "")
    counts = [sum(int(high or low) - int(low) + 1 for low, high in ranges)]
    if share := re.fullmatch(r"\d*\.?\d+", line.last("--cpus") or ""):
        counts.append(math.ceil(float(share[0])))
    return min(filter(None, counts), default=None)


def _size_mib(text: str | None) -> int | None:
    if not text:
        return None
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)i?b?", text, re.IGNORECASE)):
        raise BadInput(f"The baseline's --memory {text} is not a size.", "Write it as in 24g.")
    return int(float(size[1]) * 1024 ** " kmgt".index(size[2].lower() or " ")) // MIB or None
