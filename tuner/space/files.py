"""Finding, reading and writing search-space files."""

import re
from pathlib import Path

import yaml

from tuner.errors import BadInput, did_you_mean
from tuner.space.entries import Document, dump_knob
from tuner.space.knobs import Knobs, KnobTable
from tuner.text import read_text

SPACE_VERSION = 1
MAX_FILE_BYTES = 64 * 1024

# A wheel holds the presets inside the package; a checkout holds them beside it.
_PACKAGE = Path(__file__).parent.parent
_PRESETS = next(
    folder
    for folder in (_PACKAGE / "search_spaces", _PACKAGE.parent / "search_spaces")
    if folder.is_dir()
)


def preset_names(folder: str = "") -> list[str]:
    return sorted(path.stem for path in (_PRESETS / folder).glob("*.yaml"))


def load_space(name_or_path: str, table: KnobTable) -> Knobs:
    """Return the knobs of a search-space file or, if there is no such file, of a preset."""
    path, presets = Path(name_or_path).expanduser(), preset_names(table.presets)
    if not path.is_file() and name_or_path.lower() in presets:
        return load_preset(name_or_path.lower(), table)
    if not path.exists():
        raise BadInput(
            f"The search space {name_or_path} is neither a file nor a preset.",
            did_you_mean(name_or_path, presets) + f"The presets are {', '.join(presets)}.",
        )
    return _read(path, table, from_preset=False)


def load_saved_space(path: Path, table: KnobTable) -> Knobs:
    """Return the knobs that a run saved. One of its own stays so, even if it is built in now."""
    return _read(path, table, from_preset=False, is_saved=True)


def load_preset(name: str, table: KnobTable) -> Knobs:
    return _read(_PRESETS / table.presets / f"{name}.yaml", table, from_preset=True)


def dump_space(space: Knobs) -> str:
    """Return the space as YAML that needs no preset, and that `load_space` reads back."""
    knobs = {name: dump_knob(knob) for name, knob in space.items()}
    return yaml.safe_dump(
        {"version": SPACE_VERSION, "knobs": knobs}, sort_keys=False, default_flow_style=None
    )


def _read(path: Path, table: KnobTable, *, from_preset: bool, is_saved: bool = False) -> Knobs:
    source = f"preset {path.stem}" if from_preset else str(path)
    document = Document(source, from_preset, table, is_saved)
    sections = document.fields(_compose(path), ("version", "extends", "knobs"))
    version = sections.get("version")
    if version and document.text(version) not in (str(SPACE_VERSION), f"{SPACE_VERSION}.0"):
        raise document.error(
            version,
            f"version {document.text(version)} is not a format that this tune reads.",
            f"Write version: {SPACE_VERSION}, or upgrade tune.",
        )
    inherited: Knobs = {}
    if parent := sections.get("extends"):
        name = document.text(parent).lower().removesuffix(".yaml").replace("_", "-")
        if name not in (presets := preset_names(table.presets)):
            raise document.error(
                parent,
                f"there is no preset named {name!r}.",
                did_you_mean(name, presets) + f"They are {', '.join(presets)}.",
            )
        inherited = load_preset(name, table)
    elif "knobs" not in sections:
        raise BadInput(f"{path} has no knobs.", "Add a knobs: section, or extends: with a preset.")
    return inherited | (document.knobs(sections["knobs"]) if "knobs" in sections else {})


def _compose(path: Path) -> yaml.Node:
    """Return the file as YAML nodes, which keep their line numbers, and `on` or `0.10` as typed."""
    try:
        # Text copied from a web page has non-breaking spaces, which YAML takes for letters.
        text = read_text(path, MAX_FILE_BYTES).replace("\xa0", " ")
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from error
    except yaml.YAMLError as error:
        raise BadInput(f"{path} holds control characters.", "Remove them.") from error
    except RecursionError as error:
        raise BadInput(f"{path} is nested too deeply.", "Check its brackets.") from error
    if root is None:
        raise BadInput(f"{path} is empty.", "Add a knobs: section, or extends: with a preset.")
    return root


def _syntax_error(path: Path, error: yaml.MarkedYAMLError) -> BadInput:
    # An unclosed bracket or quote is noticed lines later; the context is where it was opened.
    unclosed = re.search("flow (sequence|mapping)|quoted|simple key", error.context or "")
    mark = error.context_mark if unclosed else error.problem_mark
    line = f", line {mark.line + 1}" if mark else ""
    if "'\\t'" in (error.problem or ""):
        return BadInput(f"{path}{line}: YAML allows no tab here.", "Use spaces.")
    if "'`'" in (error.problem or ""):
        return BadInput(f"{path}{line}: backticks are Markdown, not YAML.", "Remove them.")
    return BadInput(
        f"{path}{line}: this is not valid YAML ({error.problem}).",
        "Check the indentation, brackets and quotes there.",
    )
