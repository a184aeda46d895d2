"""The systemd service that a Quadlet stands for, as Podman's own generator writes it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from tuner.errors import BadInput
from tuner.launchers.runtime import program_of
from tuner.records import Runtime

SUFFIX = ".container"
_GENERATORS = ("libexec/podman/quadlet", "lib/systemd/system-generators/podman-system-generator")
_TIMEOUT_S = 60


def generated_unit(path: Path) -> tuple[str, str]:
    """Return the name and text of a Quadlet's service, with its drop-ins applied."""
    done = subprocess.run(
        [_generator(), "-dryrun", "-no-kmsg-log", *(["-user"] if is_users(path) else [])],
        env=os.environ | {"QUADLET_UNIT_DIRS": str(path.parent)},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=_TIMEOUT_S,
        check=False,
    )
    parts = re.split(r"(?m)^---(.+\.service)---\n", done.stdout)
    for name, text in zip(parts[1::2], parts[2::2], strict=True):
        if (source := source_of(text)) and source.name == path.name:
            return name, text
    # A file that cannot be parsed stops the generator for the others in its folder too.
    faults = re.findall(r"]: (?!Loading)(.*)", done.stderr.replace("\ufeff", "(byte order mark)"))
    reason = max(faults, key=lambda fault: path.name in fault, default="it gives no reason")
    raise BadInput(f"Podman makes no service of {path}: {reason}.", "Correct that.")


def source_of(unit_text: str) -> Path | None:
    """Return the Quadlet from which a unit was generated, if it was."""
    source = re.search(rf"(?m)^SourcePath=(.*\{SUFFIX})$", unit_text)
    return Path(source[1]) if source else None


def is_users(path: Path) -> bool:
    """Return True unless the Quadlet is in one of the folders of the system's own."""
    is_the_systems = re.match(r"/(etc|run|usr/share)/containers/systemd/(?!users/)", str(path))
    return not is_the_systems


def _generator() -> str:
    prefixes = [Path(program_of(Runtime.PODMAN)).resolve().parents[1], Path("/usr")]
    places = (prefix / each for prefix in prefixes for each in _GENERATORS)
    if not (found := next(filter(shutil.which, map(str, places)), None)):
        raise BadInput(
            "This Podman has no Quadlet generator, which came with version 4.4.",
            "Give --baseline a run line instead.",
        )
    return found
