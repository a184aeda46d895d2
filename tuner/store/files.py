"""Writes that survive a crash, a power cut and a full disk."""

import codecs
import contextlib
import os
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from tuner import system
from tuner.errors import BadInput
from tuner.records import Record, Trial

R = TypeVar("R", bound=Record)


def replace_file(path: Path, text: str, mode: int = 0o666) -> None:
    """Readers see the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        partial.touch(mode, exist_ok=False)
        _write(partial, "wb", text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    system.sync_folder(path.parent)


def write_record(path: Path, record: Record) -> None:
    replace_file(path, record.model_dump_json(indent=2) + "\n")


def read_record(path: Path, kind: type[R]) -> R | None:
    with contextlib.suppress(FileNotFoundError, ValidationError):
        return kind.model_validate_json(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    return None


def append_trial(journal: Path, trial: Trial) -> None:
    _write(journal, "ab", trial.model_dump_json() + "\n")


def read_trials(journal: Path) -> tuple[list[Trial], int | None]:
    """The journal's trials; and, if its last line is torn, where that begins."""
    lines = journal.read_bytes().splitlines(keepends=True) if journal.exists() else []
    trials = []
    for number, line in enumerate(lines, start=1):
        try:
            if text := line.decode("utf-8-sig").strip():
                trials.append(Trial.model_validate_json(text))
        except (ValidationError, UnicodeDecodeError) as error:
            if b"".join(lines[number:]).strip():
                raise BadInput(
                    f"{journal}, line {number}, is not a trial.",
                    "Restore the file, or remove that line to run its trial again.",
                ) from error
            return trials, len(b"".join(lines[: number - 1]))
    return trials, None


def recover_trials(journal: Path) -> tuple[list[Trial], bool]:
    """The trials, and whether a torn last line had to be cut before more can be appended."""
    trials, torn_at = read_trials(journal)
    if torn_at is not None:
        os.truncate(journal, torn_at)
    elif trials and not journal.read_bytes().endswith(b"\n"):
        _write(journal, "ab", "\n")
    return trials, torn_at is not None


def _write(path: Path, mode: str, text: str) -> None:
    with path.open(mode) as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
