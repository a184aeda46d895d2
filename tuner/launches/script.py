"""Deciding whether a script may be run as the server, by reading it.

A wrapper passes its arguments on, so it answers --help. Any other script ignores --help, and may
serve the model or replace the running server. A script that is not plainly a wrapper is refused.
"""

import codecs
import re
import shlex
from itertools import dropwhile, takewhile
from pathlib import Path

from tuner.errors import BadInput

SERVER_SCRIPTS = ("llama-server", "vllm")
"""The names under which a Python package installs its server, as a script."""
_MAX_BYTES = 64 * 1024
_SERVER = r"\.?llama(?:-server[\w-]*)?"
_SHELL_SHEBANG = re.compile(r"#!.*\b(a|ba|da|k|z)?sh\b")
_ARGUMENTS = {"$@", "${@}", "$*", "${*}"}
_KEYWORDS = {"if", "then", "elif", "else", "do", "{", "!"}
_LAUNCHERS = {
    *("exec", "env", "nohup", "setsid", "sudo", "time", "stdbuf"),
    *("nice", "ionice", "chrt", "prlimit", "numactl", "taskset"),
}
_STOP_COMMANDS = re.compile(
    r"(?<![\w.-])(p?kill(all)?|fuser|systemctl|supervisorctl|docker|podman)\b"
)
_FAULTS = {
    r"\(\s*\)|\b(function|shift|eval|getopts)\b|\bset\s+([-+\w]+\s+)*--\s|<<": (
        "may change its arguments before it passes them on"
    ),
    r"(?<![&|<>])&(?![&>])": "leaves a program in the background",
    r">\s*+(?![&>]|/dev/(null|stdout|stderr))|\btee\b": (
        "writes to a file, which could be a running server's log"
    ),
}


def check_passes_arguments(program: Path) -> None:
    """Raise BadInput if the program is a script that does more than wrap a llama-server."""
    head = _head(program)
    if head is not None and b"\0" not in head and (fault := _fault_of(program.name, head)):
        raise BadInput(
            f"The script {program} was not run, because it {fault}.",
            "Give --baseline the server's own command, as the script has it. If the script is a "
            "wrapper that is safe to run with any of the server's flags, name it with --server.",
        )


def is_shell_script(path: Path) -> bool:
    """Return True if the file is text, and does not name an interpreter other than a shell."""
    head = _head(path) or b""
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = head.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    if text.startswith("#!"):
        return bool(_SHELL_SHEBANG.match(text))
    return bool(text) and "\0" not in text and path.suffix != ".py"


def is_plain_wrapper(path: Path) -> bool:
    """Return True if the script is safe to run, and gives the server no setting of its own."""
    head = _head(path)
    if not head or b"\0" in head or b"\r" in head or _fault_of(path.name, head):
        return False
    code = _code(head)
    given = [
        list(takewhile(lambda word: not re.match(r"\d*[<>]", word), arguments))
        for arguments in _server_arguments(path.name, code)
    ]
    adds_flags = any(set(words) - _ARGUMENTS - {"serve", "server"} for words in given)
    return not adds_flags and "LLAMA_ARG_" not in code


def _head(path: Path) -> bytes | None:
    """Return the start of a file, or None if no interpreter could read it either."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_MAX_BYTES)
    except OSError:
        pass
    return None


def _code(head: bytes) -> str:
    return re.sub(r"(?m)(^|\s)#.*", "", head.decode(errors="replace")).replace("\\\n", " ")


def _fault_of(name: str, head: bytes) -> str | None:
    """Return what keeps a script from being a plain wrapper, as a clause."""
    text = head.decode(errors="replace")
    if text.startswith("#!") and not _SHELL_SHEBANG.match(text):
        return None if name in SERVER_SCRIPTS else "is not a shell script, so tune cannot read it"
    if len(head) == _MAX_BYTES:
        return "is too long for a wrapper"
    code = _code(head)
    try:
        launches = _server_arguments(name, code)
    except ValueError:
        return "has quoting that tune cannot follow"
    if not launches:
        return "does not start a llama-server in a way that tune can see"
    if any(_ARGUMENTS.isdisjoint(words) for words in launches):
        return 'does not pass its arguments ("$@") on to the server'
    if stop := _STOP_COMMANDS.search(code):
        return f"runs {stop[0]}, which could stop a server"
    return next((fault for pattern, fault in _FAULTS.items() if re.search(pattern, code)), None)


def _server_arguments(name: str, code: str) -> list[list[str]]:
    """Return the words after the server, in each command of the script `name` that starts one."""
    commands = _simple_commands(code)
    variables = re.findall(rf"""(?m)\b(\w+)=\S*(?<![\w-]){_SERVER}["'}})]*\s*(?:;|$)""", code)
    server = re.compile(
        "|".join([rf"(.*/)?{_SERVER}", *(rf"\$\{{?{each}\}}?" for each in variables)])
    )
    launches = [
        list(dropwhile(lambda word: not server.fullmatch(word), words))[1:]
        for words in commands
        if _starts_server(server, words)
    ]
    if not launches and name == "llama-server":  # A version manager's shim finds it by that name.
        shims = [w for w in commands if w[:1] == ["exec"] and not _ARGUMENTS.isdisjoint(w)]
        return [list(dropwhile(lambda word: word not in _ARGUMENTS, words)) for words in shims]
    return launches


def _simple_commands(code: str) -> list[list[str]]:
    """Return the words of each command, split at newlines and the shell's control operators."""
    lexer = shlex.shlex(code, posix=True, punctuation_chars=";&|()\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    commands: list[list[str]] = [[]]
    for word in lexer:
        if word and not word.strip(lexer.punctuation_chars):
            commands.append([])
        else:
            commands[-1].append(word)
    return commands


def _starts_server(server: re.Pattern[str], command: list[str]) -> bool:
    """Return True if the command runs the server, directly or through a program such as exec."""
    words = list(dropwhile(lambda word: word in _KEYWORDS or re.match(r"\w+=", word), command))
    through_another = bool(words) and Path(words[0]).name in _LAUNCHERS
    return any(map(server.fullmatch, words if through_another else words[:1]))
