"""Writing a server's command as a `docker run` line, with this machine's paths mapped inside."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner import system
from tuner.launchers.runtime import program_of
from tuner.records import Container, Mount, RunOption, Runtime

HOST_NETWORK: RunOption = ("--network", "host")
_SHARD = re.compile(r"-\d{5}(-of-\d{5})")
_KERNELS_FOLDERS = ("/dev", "/proc", "/sys")
_SELINUX_MODE = "/sys/fs/selinux/enforce"


@dataclass(frozen=True)
class Inner:
    """A server's command as its container is to run it."""

    argv: list[str]
    mounts: list[Mount]
    """What the container must mount for that, beyond what its options do."""


def inner_command(container: Container, argv: Sequence[str], unset: Collection[str] = ()) -> Inner:
    """Return a command with each path of this machine as the container sees it.

    Neither runtime can remove a variable that an image or a file sets, so env does that inside.
    """
    words, needed = [argv[0]], dict[Path, None]()
    for word in argv[1:]:
        value = re.sub(r"^[\w.-]+=", "", word)
        if path := _host_path(value, container):
            needed |= dict.fromkeys(_unmounted(path, container))
            inside = f"{container.inside(path) or path}{value.removeprefix(str(path))}"
            word = word.removesuffix(value) + inside
        words.append(word)
    outermost = [path for path in needed if needed.keys().isdisjoint(path.parents)]
    without = ["env", *(word for name in unset for word in ("-u", name))] if unset else []
    mounts = [Mount(source=str(path), target=str(path)) for path in outermost]
    return Inner([*without, *words], mounts)


def run_line(
    container: Container,
    inner: Inner,
    options: Iterable[RunOption],
    env: Mapping[str, str | None],
) -> list[str]:
    """Return the whole command line. A variable whose value is None is passed on from outside."""
    program, arguments = split_entrypoint(container, inner.argv)
    entrypoint = [("--entrypoint", program)] if program else []
    added = [*mount_options(inner.mounts), *env_options(env), *entrypoint]
    every = [*options, *container.options, *added]
    return [program_of(container.runtime), "run", *words_of(every), container.image, *arguments]


def split_entrypoint(container: Container, argv: Sequence[str]) -> tuple[str | None, list[str]]:
    """Return the entrypoint to state, unless the image's own will do, and the words after it."""
    own = container.entrypoint
    if own and list(argv[: len(own)]) == own:
        return None, list(argv[len(own) :])
    return argv[0], list(argv[1:])


def words_of(options: Iterable[RunOption]) -> list[str]:
    return [word for option in options for word in option if word is not None]


def env_options(env: Mapping[str, str | None]) -> list[RunOption]:
    return [("--env", name if text is None else f"{name}={text}") for name, text in env.items()]


def mount_options(mounts: Sequence[Mount]) -> list[RunOption]:
    """Return the options for tune's own mounts. A file is mounted read-only.

    Under SELinux the container goes unconfined, since relabelling would change the user's files.
    """
    options: list[RunOption] = [("--mount", bind(each, is_file(each))) for each in mounts]
    if mounts and system.read_or_empty(_SELINUX_MODE).strip() == "1":
        options.append(("--security-opt", "label=disable"))
    return options


def gpu_options(runtime: Runtime, ids: Sequence[str], count: int | str | None) -> list[RunOption]:
    """Return the options for some NVIDIA GPUs: those with these ids, or so many, or else all.

    An id can also be the CDI name of any vendor's device.
    """
    ids = ids or [str(number) for number in range(count if isinstance(count, int) else 0)]
    if runtime is Runtime.PODMAN or any("=" in each for each in ids):
        return [("--device", n if "=" in n else f"nvidia.com/gpu={n}") for n in ids or ["all"]]
    return [("--gpus", csv_row([f"device={','.join(ids)}"]) if ids else "all")]


def is_file(mount: Mount) -> bool:
    return not Path(mount.source).is_dir()


def bind(mount: Mount, read_only: bool) -> str:
    """Return the value of --mount, which is a row of CSV and so can hold any path."""
    fields = ["type=bind", f"source={mount.source}", f"target={mount.target}"]
    return csv_row([*fields, "readonly"] if read_only else fields)


def csv_row(fields: Sequence[str]) -> str:
    row = io.StringIO()
    csv.writer(row).writerow(fields)
    return row.getvalue().removesuffix("\r\n")


def _host_path(word: str, container: Container) -> Path | None:
    """Return the path of this machine that a word is, or begins with as PATH:SCALE does."""
    if not word.startswith("/") or word in container.own_paths:
        return None
    for path in map(Path, (word, re.split("[:,]", word)[0])):
        if path == path.parent or any(map(path.is_relative_to, _KERNELS_FOLDERS)):
            continue
        if system.exists(path):
            return path
    is_output = container.inside(Path(word)) and system.exists(Path(word).parent)
    return Path(word) if is_output else None


def _unmounted(path: Path, container: Container) -> list[Path]:
    """Return what the container lacks of a path, the other shards of its model and its links.

    The links are those of Hugging Face's cache, where a model's folder holds no file of its own.
    """
    if container.inside(path):
        return []
    if path.is_dir():
        links = sorted(each for each in path.iterdir() if each.is_symlink() and each.exists())
        return [path, *(each.resolve() for each in links)]
    name = _SHARD.sub(r"\1", path.name)
    shards = sorted(path.parent.iterdir()) if name != path.name else [path]
    return [each for each in shards if _SHARD.sub(r"\1", each.name) == name]
