"""Reading a user's text file, however their editor saved it."""

import codecs
from pathlib import Path

from tuner.errors import BadInput


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    if len(content) > max_bytes:
        raise BadInput(
            f"{path} is larger than the {max_bytes // 1024:,} KiB allowed.",
            "Check the path, or make the file shorter.",
        )
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise BadInput(f"{path} is not UTF-8 or UTF-16 text.", "Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
