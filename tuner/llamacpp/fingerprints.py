"""Telling whether a server's files have changed. Versions can lie, so this goes by content."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

from tuner.gpu.userland import driver_versions
from tuner.llamacpp.environment import system_config_file, user_config_file
from tuner.records import Manifest, Server
from tuner.units import MIB

_CODE = "the code that the server loads from elsewhere"
_LIBRARIES = ("libllama*", "libggml*", "libmtmd*", "llama*.dll", "ggml*.dll")


def fingerprint(command: Sequence[str]) -> str:
    """Of the binary and its libraries, which hold most of the code."""
    return _content_of(_files_of(Path(command[0])))


def stamp(command: Sequence[str]) -> str:
    return _stamp_of(_files_of(Path(command[0])))


def is_unchanged(server: Server) -> bool:
    """A CUDA build is a gigabyte, which is read only if one of its files has been touched."""
    return (
        stamp(server.command) == server.stamp or fingerprint(server.command) == server.fingerprint
    )


def with_surroundings(manifest: Manifest) -> Manifest:
    drivers = driver_versions(manifest.hardware.gpus, manifest.launch.env)
    found = _other_inputs(manifest)
    found |= {name: short_hash([version]) for name, version in drivers.items()}
    return manifest.model_copy(update={"surroundings": found})


def changed_surroundings(manifest: Manifest) -> list[str]:
    """The names of those that are otherwise, here and now."""
    then, now = (
        {name: text.partition(" ")[0] for name, text in each.surroundings.items()}
        for each in (manifest, with_surroundings(manifest))
    )
    return [name for name in then | now if then.get(name) != now.get(name)]


def _other_inputs(manifest: Manifest) -> dict[str, str]:
    """Fingerprints of what a server reads besides its own folder and the model.

    That of its code elsewhere has a stamp after it, by which the manifest's own is reused.
    """
    launch, jobs, program = manifest.launch, manifest.jobs, Path(manifest.server.command[0])
    searched = launch.env.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    code = _libraries_in(Path(folder) for folder in searched if folder)
    code += [path for wrapped in _wrapped_by(program) for path in _files_of(wrapped)]
    found = {}
    if code := sorted(set(code) - set(_files_of(program))):
        content, _, stamped = manifest.surroundings.get(_CODE, "").partition(" ")
        content = content if stamped == _stamp_of(code) else _content_of(code)
        found[_CODE] = f"{content} {_stamp_of(code)}"
    # A cache is the one file that a server writes itself.
    named = [word for flag, word in pairwise(launch.flags) if "cache" not in flag]
    named += [job.draft_path for job in jobs if job.draft_path]
    files = {word: Path(word) for word in named if word.startswith("/") and _is_readable(word)}
    configs = {"the system's config.ini": system_config_file()}
    configs["the user's config.ini"] = user_config_file()
    files |= {name: path for name, path in configs.items() if _is_readable(path)}
    return found | {name: _sampled(path) for name, path in files.items()}


def short_hash(parts: Iterable[str]) -> str:
    return hashlib.sha256("".join(parts).encode(errors="replace")).hexdigest()[:16]


def _content_of(files: Sequence[Path]) -> str:
    return short_hash(_digest(path, *_status(path)) for path in files)


def _stamp_of(files: Sequence[Path]) -> str:
    return short_hash(repr((str(path), _status(path))) for path in files)


def _files_of(program: Path) -> list[Path]:
    program = program.resolve()
    folders = [program.parent, *program.parent.parent.glob("lib*")]
    folders += program.parent.parent.glob("lib/*-linux-gnu")
    return [program] * _is_readable(program) + _libraries_in(folders)


def _libraries_in(folders: Iterable[Path]) -> list[Path]:
    found = {lib.resolve() for each in folders for name in _LIBRARIES for lib in each.glob(name)}
    return sorted(filter(_is_readable, found))


def _wrapped_by(program: Path) -> list[Path]:
    """The servers that a script names by their whole path."""
    if not _is_readable(program) or program.stat().st_size > MIB:
        return []
    text = program.read_bytes().decode(errors="replace")
    named = re.findall(r"""/[^\s"'$]*/llama(?:-server)?(?![\w./-])""", text)
    return [Path(path) for path in named if text.startswith("#!") and _is_readable(path)]


def _is_readable(path: str | Path) -> bool:
    return os.access(path, os.R_OK) and Path(path).is_file()


def _status(path: Path) -> tuple[int, int]:
    """The change time, unlike the modification time, cannot be set back by a copy."""
    status = path.stat()
    return status.st_size, status.st_ctime_ns


@cache
def _digest(path: Path, _size: int, _changed_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sampled(path: Path) -> str:
    """Its size and both ends, since a projector or a draft can be gigabytes."""
    with path.open("rb") as file:
        head, size = file.read(MIB), file.seek(0, os.SEEK_END)
        file.seek(max(0, size - MIB))
        return hashlib.sha256(head + file.read() + str(size).encode()).hexdigest()[:16]
