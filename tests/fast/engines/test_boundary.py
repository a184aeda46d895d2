"""No code outside engines/ knows a knob or a server's flag by name."""

import ast
import re
from pathlib import Path

import tuner
from simulation.job import BUILD
from tuner.engines import default_engine

SOURCE = Path(tuner.__file__).parent
KNOBS = default_engine().KNOBS
NAMES = {*KNOBS.specs, *KNOBS.shorthands}
FLAGS = {*BUILD.options, *(flag for spec in KNOBS.specs.values() for flag in spec.flags)}
DOCKER_RUN = {"--device"}
NOT_THE_SERVERS = {
    "gpu/card.py": DOCKER_RUN,
    "launchers/run_line.py": DOCKER_RUN,
    "launches/containers/compose.py": DOCKER_RUN | {"devices"},
    "launches/containers/run_line.py": {"-a", "-h", "-t"},
    "launches/containers/running.py": DOCKER_RUN,
    "preparation/servers.py": DOCKER_RUN,
    "launches/programs.py": {"t"},  # tmux -t
    "launches/shell/builtins.py": {"t"},  # mapfile -t
    "launches/shell/conditions.py": {"-a"},  # test's "and"
    "launches/shell/words.py": {"t"},  # \t
    "launches/unit.py": {"t"},  # \t
    "launches/unit_settings.py": {"b", "t", "numa"},  # systemd's %b, %t and CPUAffinity=numa
    "services/systemctl.py": {"-c"},
    "services/timer.py": {"-c", "-m"},  # python -m
    "services/units.py": {"-c"},
    "system.py": {"-c"},
}
"""Literals that are spelt like the server's, and belong to other programs."""


def literals(path):
    """Yield the strings in a file, without its docstrings."""
    tree = ast.parse(path.read_text())
    prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in prose:
            yield node.value


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))


def mentions(text):
    """Return the knobs and flags in a string. A name such as `t` counts only as a whole string."""
    words = {text, *re.findall(r"\b[a-z]+[A-Z]\w*", text)}
    return (words & NAMES) | (flags_in(text) & FLAGS)


def test_no_knob_or_server_flag_is_a_literal_outside_the_engines():
    declared = (text for text in literals(SOURCE / "cli" / "parsers.py") if " " not in text)
    tunes_own = {"--help"}.union(*map(flags_in, declared))
    found = {}
    for path in SOURCE.rglob("*.py"):
        name = path.relative_to(SOURCE).as_posix()
        allowed = tunes_own | NOT_THE_SERVERS.get(name, set())
        if not name.startswith("engines/"):
            found[name] = set().union(*map(mentions, literals(path))) - allowed

    assert len(found) > 100
    assert {name: words for name, words in found.items() if words} == {}


def test_the_search_for_literals_finds_them_in_the_engine():
    found = set().union(*map(mentions, literals(SOURCE / "engines" / "llamacpp" / "knobs.py")))

    assert found >= NAMES | {"-ngl", "--tensor-split"}
