"""Writes that survive a crash, a power cut and a full disk."""

import os
from pathlib import Path

from pydantic import ValidationError

from tuner import system
from tuner.errors import BadInput
from tuner.records import Trial


def replace_file(path: Path, text: str) -> None:
    """Readers see the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        _write(partial, "wb", text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    system.sync_folder(path.parent)


def append_trial(journal: Path, trial: Trial) -> None:
    _write(journal, "ab", trial.model_dump_json() + "\n")


def recover_trials(journal: Path) -> tuple[list[Trial], bool]:
    """The journal's trials, and whether a torn last line had to be cut from it."""
    content = journal.read_bytes() if journal.exists() else b""
    lines = content.splitlines(keepends=True)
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
            os.truncate(journal, len(b"".join(lines[: number - 1])))
            return trials, True
    if content and not content.endswith(b"\n"):
        _write(journal, "ab", "\n")
    return trials, False


def _write(path: Path, mode: str, text: str) -> None:
    with path.open(mode) as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
