"""The command that a systemd service runs."""

import glob
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tuner import system
from tuner.errors import BadInput
from tuner.launchers.process import capture
from tuner.launches import unit_settings
from tuner.launches.command import Command
from tuner.launches.containers import quadlet
from tuner.launches.reader import UNKNOWN, first_call, follow
from tuner.launches.unit_settings import Settings
from tuner.text import read_text

DROP_IN = "zz-tune.conf"
"""The name of tune's own drop-in. Drop-ins apply in the order of their names, and the last wins."""
_MAX_FILE_BYTES = 1024 * 1024
_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\\.|[^\s"'\\])+""", re.DOTALL)
_PIECE = re.compile(r""""((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|((?:\\.|[^"'\\])+)""", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "s": " ", "\\": "\\", '"': '"', "'": "'"}

Reader = Callable[[Path], str]


def is_unit(text: str) -> bool:
    """Return True if the text is a service's name or path, or a Quadlet's, and not a command."""
    is_one_name = not re.search(r"\s", text) or bool(_file_of(Path(text)))
    return text.endswith((".service", quadlet.SUFFIX)) and is_one_name


@dataclass(frozen=True)
class Unit:
    """A parsed systemd service."""

    command: Command
    settings: dict[str, list[str]]
    """The values of each key in the [Service] section."""
    spellings: dict[str, str]
    """How each argument is written in ExecStart, before variables and specifiers are filled in."""
    inline_env: dict[str, str]
    """The variables that the ExecStart line itself sets."""
    env: dict[str, str]
    """The variables that the unit's settings and environment files set."""
    env_files: list[str]
    """The path or pattern of each EnvironmentFile, and of each --env-file of its container."""
    prefixes: str
    """The characters before ExecStart's program, such as + for full privileges."""
    argv: list[str]
    """ExecStart's words, with its variables and specifiers filled in."""


@dataclass(frozen=True)
class _Source:
    """The text of a unit and its drop-ins, and the unit's own file if that is known."""

    text: str
    name: str
    path: Path | None = None
    user: bool | None = None


def read_unit(name_or_path: str) -> Command:
    """Return the command that a unit runs, with the limits that it runs under."""
    source = _source(name_or_path, _read)
    if source.name.endswith("@.service") and re.search(r"%[iIf]", source.text):
        raise BadInput(
            f"{source.name} is a template, so its command depends on the instance.",
            f"Name the instance, as in {name_or_path.replace('@.service', '@NAME.service')}.",
        )
    return _parse(source, _read, strict=True).command


def unit_address(name_or_path: str) -> str:
    """Return a name or path that finds the same unit from any folder."""
    path = Path(name_or_path).expanduser()
    return str(path.absolute()) if _file_of(path) else name_or_path


def unit_variables(name_or_path: str) -> dict[str, str]:
    """Return the variables that a unit gives its server, from those files that can be read.

    A service's own user often may not read its EnvironmentFile, and the unit may be gone. tune's
    drop-in is passed over, since it keeps the unit's secrets in a file that only root can read.
    """
    try:
        source = _source(name_or_path, _read_if_possible)
        owners = (text for path, text in unit_files(source.text) if Path(path).name != DROP_IN)
        source = replace(source, text="\n".join(owners))
        try:
            env = _parse(source, _read_if_possible, strict=False).command.env
        except BadInput:
            settings = service_settings(source.text)
            env = _environment(settings, _specifiers(source, settings), _read_if_possible)
    except BadInput:
        return {}
    return {name: value for name, value in env.items() if UNKNOWN not in value}


def unit_files(listing: str) -> list[tuple[str, str]]:
    """Return the path and text of each file in what `systemctl cat` prints."""
    parts = re.split(r"(?m)^# (/.*\.(?:service|conf))\n", listing)
    return [("", parts[0]), *zip(parts[1::2], parts[2::2], strict=True)]


def _read(path: Path) -> str:
    return read_text(path, _MAX_FILE_BYTES)


def _read_if_possible(path: Path) -> str:
    return _read(path) if os.access(path, os.R_OK) else ""


def parse_unit(text: str, name: str, *, user: bool | None = None, read: Reader = _read) -> Unit:
    """Parse the text of a unit and its drop-ins, to look after the service and not to run it.

    So a script that cannot be read is no fault here. `user` says whether it is a user unit. If
    None, a unit without User= is taken for one.
    """
    return _parse(_Source(text, name, user=user), read, strict=False)


def _parse(source: _Source, read: Reader, *, strict: bool) -> Unit:
    settings = service_settings(source.text)
    specifiers = _specifiers(source, settings)
    env = _environment(settings, specifiers, read)
    if not settings.get("ExecStart"):
        raise BadInput(f"{source.name} has no ExecStart under [Service].", "Check the unit.")
    plain = {key: [_filled(v, specifiers) for v in values] for key, values in settings.items()}
    given = unit_settings.manager_variables(plain, specifiers)
    prefixes, words, spellings = _command_line(settings["ExecStart"][-1], specifiers, given | env)
    default = "~" if source.user else "/"
    written = plain.get("WorkingDirectory", [default])[-1].lstrip("-")
    if strict and (tilde := next((w for w in (written, *words) if w.startswith("~/")), None)):
        raise BadInput(
            f"{source.name} has the path {tilde}, and systemd does not expand ~.",
            "Write the whole path in the unit, or %h for the home folder of a user unit.",
        )
    folder = Path(given["HOME"] if written == "~" else written)
    limits = unit_settings.limits(plain) if strict else unit_settings.Limits()
    call = replace(first_call(words, env, folder, given), prefix=limits.prefix, cpus=limits.cpus)
    command = follow(call, folder, strict=strict)
    command = replace(
        command,
        ram_limit_mib=command.ram_limit_mib or limits.ram_mib,
        home=command.home or Path(given["HOME"]),
        notes=[*command.notes, *limits.notes],
    )
    inline = {name: value for name, value in command.env.items() if env.get(name) != value}
    for name, value in inline.items():  # A shell may have copied it from one of the unit's own.
        if origin := next((other for other in env if value and env[other] == value), None):
            spellings.setdefault(f"{name}={value}", f"{name}=${{{origin}}}")
    env_files = [path.removeprefix("-") for path in plain.get("EnvironmentFile", [])]
    if command.contents:
        env_files += [str(folder / name) for name in command.contents.line.values("--env-file")]
    return Unit(command, settings, spellings, inline, env, env_files, prefixes, words)


def _command_line(
    line: str, specifiers: dict[str, str], variables: dict[str, str]
) -> tuple[str, list[str], dict[str, str]]:
    """Return the prefixes and argv of an ExecStart line, and how each argument is written."""
    written = _tokens(line)
    program = _filled(_unquoted(written[0]), specifiers)
    prefixes = program[: len(program) - len(program.lstrip("-@:+!"))]
    argv, spellings = [program[len(prefixes) :]], {}
    for token in written[2 if "@" in prefixes else 1 :]:
        word = _filled(_unquoted(token), specifiers)
        words = [word] if ":" in prefixes else _substituted(word, variables)
        argv += words
        if len(words) == 1 and ":" not in prefixes:
            spellings[words[0]] = token
    return prefixes, argv, spellings


def _specifiers(source: _Source, settings: Settings) -> dict[str, str]:
    user = "User" not in settings if source.user is None else source.user
    return unit_settings.specifiers(source.name, source.path, user=user)


def _filled(text: str, specifiers: dict[str, str]) -> str:
    return re.sub(r"%(.)", lambda match: specifiers.get(match[1], match[0]), text)


def _environment(settings: Settings, specifiers: dict[str, str], read: Reader) -> dict[str, str]:
    """Return the variables that Environment= and EnvironmentFile= set, less UnsetEnvironment=."""
    env: dict[str, str] = {}
    for line in settings.get("Environment", []):
        assignments = [_filled(word, specifiers) for word in _words(line)]
        env |= dict(word.split("=", 1) for word in assignments if re.match(r"\w+=", word))
    for setting in settings.get("EnvironmentFile", []):
        for path in _environment_files(_filled(setting, specifiers)):
            env |= _assignments(read(path))
    unset = {word for line in settings.get("UnsetEnvironment", []) for word in _words(line)}
    return {name: value for name, value in env.items() if not {name, f"{name}={value}"} & unset}


def _environment_files(setting: str) -> list[Path]:
    """Return the files that an EnvironmentFile= matches. After a leading "-", there may be none."""
    pattern = setting.removeprefix("-")
    found = sorted(glob.glob(pattern))  # noqa: PTH207  Path's takes no absolute pattern.
    return [Path(name) for name in found or ([pattern] if pattern == setting else [])]


def _assignments(text: str) -> dict[str, str]:
    """Return the variables in an EnvironmentFile, whose quoting is a shell's only at the start."""
    quoted = r"""(?:"(?:\\.|[^"\\])*"|'[^']*')"""
    entry = rf"^[ \t]*([A-Za-z_]\w*)[ \t]*=[ \t]*((?:{quoted}[ \t]*)*)((?:\\.|[^\\\n])*)"
    env = {}
    for name, head, rest in re.findall(entry, text, re.MULTILINE | re.DOTALL):
        parts = [
            re.sub(r"""\\\n|\\(["\\`$])""", r"\1", part[1:-1]) if part[0] == '"' else part[1:-1]
            for part in re.findall(quoted, head, re.DOTALL)
        ]
        env[name] = "".join(parts) + re.sub(r"\\\n|\\(.)", r"\1", rest.rstrip())
    return env


def _source(name_or_path: str, read: Reader) -> _Source:
    """Find a unit and its drop-ins. For a bare name, systemctl is asked first."""
    path = Path(name_or_path).expanduser()
    if path.suffix == quadlet.SUFFIX:
        read(path := path.absolute())  # This says why it cannot be read.
        name, text = quadlet.generated_unit(path)
        return _Source(text, name, path, quadlet.is_users(path))
    if (file := _file_of(path)) or path.name != name_or_path:
        scopes = zip((False, True), system.unit_folders(), strict=False)
        here = path.absolute().parent
        user, folders = next(((u, each) for u, each in scopes if here in each), (None, [here]))
        return _with_drop_ins(path.name, (file or path).absolute(), folders, user, read)
    if shutil.which("systemctl"):
        for scope in ("--system", "--user"):
            exit_code, text = capture(["systemctl", scope, "cat", "--", path.name], os.environ, 10)
            if exit_code == 0 and text.strip():
                heading = re.match(r"# (/.*)", text)
                return _Source(text, path.name, Path(heading[1]) if heading else None, "u" in scope)
    for user, folders in zip((False, True), system.unit_folders(), strict=False):
        files = (folder / name for name in _names(path.name) for folder in folders)
        if file := next(filter(os.path.isfile, files), None):
            return _with_drop_ins(path.name, file, folders, user, read)
    raise BadInput(f"There is no systemd unit {name_or_path}.", "Give its name or its file's path.")


def _names(name: str) -> list[str]:
    """Return a unit's name, and then its template's if it is an instance."""
    return list(dict.fromkeys([name, re.sub(r"@.*\.", "@.", name)]))


def _file_of(path: Path) -> Path | None:
    return next(filter(os.path.isfile, (path.parent / name for name in _names(path.name))), None)


def _with_drop_ins(
    name: str, file: Path, folders: list[Path], user: bool | None, read: Reader
) -> _Source:
    """Read a unit with its drop-ins. Of two with one name, that for the narrower group counts."""
    families = [f"{name[: dash.end()]}.service" for dash in re.finditer("-", name.split("@")[0])]
    owners = [*_names(name), *reversed(families)]
    places = [folder / f"{owner}.d" for folder in folders for owner in owners]
    places += [folder / "service.d" for folder in folders]
    drop_ins = {path.name: path for place in reversed(places) for path in place.glob("*.conf")}
    paths = [file, *(drop_ins[each] for each in sorted(drop_ins))]
    return _Source("\n\n".join(f"# {path}\n{read(path)}" for path in paths), name, file, user)


def service_settings(text: str) -> Settings:
    """Return the values of each [Service] key, in order. An empty value clears the earlier ones."""
    uncommented = re.sub(r"(?m)^[ \t]*[#;].*\n?", "", text)
    settings: Settings = {}
    section = ""
    for line in map(str.strip, re.sub(r"\\[ \t]*\n", " ", uncommented).split("\n")):
        key, assigns, value = (part.strip() for part in line.partition("="))
        if line.startswith("["):
            section = line
        elif section == "[Service]" and assigns and value:
            settings.setdefault(key, []).append(value)
        elif section == "[Service]" and assigns:
            settings.pop(key, None)
    return settings


def _words(line: str) -> list[str]:
    return [_unquoted(token) for token in _tokens(line)]


def _tokens(line: str) -> list[str]:
    """Return a line's words with their quotes and escapes still in place."""
    if _WORD.sub("", line).strip():
        raise BadInput("The unit has a quote that is never closed.", "Run systemd-analyze verify.")
    return _WORD.findall(line)


def _unquoted(token: str) -> str:
    text = "".join("".join(groups) for groups in _PIECE.findall(token))
    return re.sub(r"\\(x[0-9a-fA-F]{2}|.)", _unescaped, text)


def _unescaped(match: re.Match[str]) -> str:
    return chr(int(match[1][1:], 16)) if len(match[1]) == 3 else _ESCAPES.get(match[1], match[0])


def _substituted(word: str, env: dict[str, str]) -> list[str]:
    """Return a word with its variables filled in. A lone $NAME splits at spaces; ${NAME} never."""
    if whole := re.fullmatch(r"\$(\w+)", word):
        return _words(env.get(whole[1], ""))
    return [re.sub(r"\$\$|\$\{(\w+)\}", lambda m: env.get(m[1], "") if m[1] else "$", word)]
