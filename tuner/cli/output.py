"""A command's output: text and JSON on streams that may have closed, and the exit statuses."""

import contextlib
import io
import json
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO

from tuner.errors import BadInput, TuneError

JSON_VERSION = 1
_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
}
DONE, FAILED, BAD_INPUT, REGRESSED, INTERRUPTED = 0, 1, 2, 3, 130
STATUS_OF_VERDICT = {"failed": FAILED, "regressed": REGRESSED}


def escape_unencodable_output() -> None:
    """Make stdout escape the characters that it cannot encode, instead of raising.

    Otherwise one name that the terminal cannot show would lose the result of an hour's run.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def printable(text: str) -> str:
    """Escape control characters, so that a name or a log line cannot drive the terminal."""
    return text.translate(_CONTROLS)


def write_line(stream: TextIO, text: str) -> None:
    try:
        # One write, so that lines from several threads stay whole.
        print(printable(text) + "\n", end="", file=stream, flush=True)
    except OSError:  # The reader has gone. The run folder is the record, so the run goes on.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def terminal_columns() -> int | None:
    """Return the width of stdout, or None if it is not a terminal."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def print_paragraphs(paragraphs: list[str]) -> None:
    write_line(sys.stdout, "\n\n".join(paragraphs))


def print_json(fields: Mapping[str, object]) -> None:
    write_line(sys.stdout, json.dumps({"version": JSON_VERSION, **fields}, indent=2))


def print_data(content: bytes) -> None:
    """Write exactly these bytes to stdout, whatever its encoding, for another program to read."""
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()


def note(text: str) -> None:
    write_line(sys.stderr, f"note: {text}")


def print_error(error: TuneError, *, as_json: bool) -> None:
    write_line(sys.stderr, f"tune: {error.cause}\n{error.remedy}")
    if as_json:
        print_json({"error": {"cause": error.cause, "remedy": error.remedy}})


def save(path: Path, content: bytes, mode: int = 0o666, *, merged: bool = False) -> dict[str, str]:
    """Write the file, print a note about any backup, and return the paths as --json's fields."""
    from tuner.store.output import write_output
    from tuner.store.stored import is_record_of_a_run

    if is_record_of_a_run(path):
        raise BadInput(f"{path} is part of a run's own record.", "Give another --output.")
    fields = {"output": str(path.absolute())}
    if backup := write_output(path, content, mode, merged=merged):
        done = "The entry was merged into" if merged else "There was already a file"
        note(f"{done} {path}. What it held before is kept as {backup}.")
        fields["backup"] = str(backup)
    return fields
