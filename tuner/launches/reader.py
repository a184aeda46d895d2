"""Finding the server's command in pasted text, in an argv, or in the scripts that those start."""

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuner.errors import BadInput
from tuner.launches import programs
from tuner.launches.command import Command
from tuner.launches.containers import compose
from tuner.launches.containers.run_line import (
    RunLine,
    contents_of,
    parse_run_line,
    runtime_of,
)
from tuner.launches.flags import ServingFlags
from tuner.launches.pasted import as_shell
from tuner.launches.programs import USE_RUNNING, name_of
from tuner.launches.script import SERVER_SCRIPTS, is_plain_wrapper, is_shell_script
from tuner.launches.shell.calls import Call, Trace
from tuner.launches.shell.evaluator import Shell
from tuner.launches.shell.flow import TooLong
from tuner.launches.shell.syntax import BadSyntax
from tuner.launches.shell.values import cause_of, mark_in, unknown_in, without_marks
from tuner.records.secrets import is_recordable, is_tuning_variable
from tuner.system import EXEC_ARGUMENTS, WINDOWS, is_readable_file

_ONLY_ASKS = re.compile(r"--?(h|help|version|list-\w+)")
_NAMES_A_SERVER = re.compile(r"""(?<![\w.-])(llama(-server(\.exe)?| serve)["']?\s+-|vllm serve )""")
_BYSTANDERS = {"tee", "cat", "grep", "pgrep", "pkill", "killall", "logger", "sed", "awk", "sleep"}
_BYSTANDERS |= {"find", "cmake", "make", "ninja"}
_START_OTHERS = {"tmux", "screen", "ssh", "su", "runuser", "systemd-run", "srun", "xargs", "flock"}


def parse_command(
    text: str,
    env: dict[str, str] | None = None,
    folder: Path = Path(),
    serving: ServingFlags | None = None,
    only: Sequence[str] = (),
) -> Command:
    """Return the server's command from pasted shell, or from the script that the text names.

    `serving` names the flags whose values need not be known. `only` numbers one of several servers.
    """
    call, reader = first_call([], env or {}, folder), _Reader(folder, True, serving, only)
    if not text.strip():
        return Command(None, [], call.env, folder)
    if "\0" in text:
        raise BadInput("--baseline holds a NUL character.", "Remove it.")
    path = text.strip()
    if " " in path and os.path.isfile(folder / path):  # noqa: PTH113  Path's can raise.
        call = replace(call, words=[path])
        return reader.command(call, lambda: reader.start(call))
    return reader.command(call, lambda: reader.walk(call, as_shell(text), "", ["sh"]))


def command_of(words: list[str], env: dict[str, str], folder: Path) -> Command:
    """Return the server's command from an argv, through any wrappers, shells and scripts."""
    return follow(first_call(words, env, folder), folder, strict=True)


def command_in(line: RunLine, client_env: Mapping[str, str], folder: Path) -> Command:
    """Return the server's command in the container that a run line starts."""
    contents = contents_of(line, client_env, folder)
    image, words = contents.image, programs.without_image_script(contents.words)
    call = programs.unwrapped(first_call(words, contents.env, contents.workdir, image.env))
    if contents.has_shell:
        reader = _Reader(contents.workdir, strict=True, reads_scripts=False)
        reader.start(call)
        call = reader.only_server()
    if not (call.words and programs.is_server(call.words)) or call.prefix:
        started = name_of([*call.prefix, call.words or ["nothing"]][0][0])
        raise programs.other_launch(call.words or ["sh"]) or BadInput(
            f"{line.image} starts {started}, and tune cannot see what that does with its server.",
            "Start the container and use --baseline running, or name the server with --entrypoint.",
        )
    if mark := mark_in(*call.words, *call.env.values()):
        raise _refusal(mark)
    program, *rest = call.words
    is_root = (line.last("--user") or image.user).partition(":")[0] in ("", "0", "root")
    return Command(
        program=os.path.normpath(Path(call.folder, program)) if "/" in program else program,
        flags=rest[1:] if programs.has_subcommand(rest) else rest,
        env=call.env,
        folder=Path(call.folder),
        ram_limit_mib=contents.ram_limit_mib,
        home=Path(image.env.get("HOME") or ("/root" if is_root else "/")),
        container=contents.container,
        image_env=call.inherited,
        contents=contents,
    )


def variables_set_by(words: list[str], service: str | None = None) -> dict[str, str]:
    """Return the variables that a script or Compose gives its server, if they can be read."""
    call = first_call(words, {}, Path())
    reader = _Reader(Path(), strict=False, only=[service] if service else None)
    try:
        found = reader.command(call, lambda: reader.start(call))
    except BadInput:
        return {}
    return {name: value for name, value in found.env.items() if UNKNOWN not in value}


UNKNOWN = "$(unknown)"
"""What stands for an unknown value in a command that is not read strictly."""


def first_call(
    words: list[str], env: dict[str, str], folder: Path, inherited: Mapping[str, str] = os.environ
) -> Call:
    return Call(list(words), dict(env), dict(inherited), str(folder.absolute()), is_last=True)


def follow(call: Call, folder: Path, *, strict: bool) -> Command:
    """Return the server's command that a call leads to.

    `strict` is for a command that is to be run. Without it, a script that cannot be read is taken
    for the program, a prefix's program may be missing, and an unknown value becomes `UNKNOWN`.
    """
    if not programs.unwrapped(call).words:
        return Command(None, [], programs.unwrapped(call).env, folder)
    reader = _Reader(folder, strict)
    return reader.command(call, lambda: reader.start(call))


@dataclass
class _Reader:
    """Collects what a launch would start, and picks out the server."""

    folder: Path
    strict: bool
    serving: ServingFlags | None = None
    only: Sequence[str] | None = None
    """What --only says, or None where it has no say."""
    reads_scripts: bool = True
    """False inside a container, whose files are not this machine's."""
    trace: Trace = field(default_factory=Trace)
    servers: list[Call] = field(default_factory=list)
    faults: list[tuple[Call, BadInput]] = field(default_factory=list)
    """The calls that may be the launch, but cannot be followed."""
    others: list[Call] = field(default_factory=list)
    """The other programs that are named outside any script."""
    under_way: list[tuple[Path, list[str]]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    early_exit: str = ""
    is_picked: bool = False
    windows: list[Call] = field(default_factory=list)
    """The windows that tmux has opened."""
    typed: list[str] = field(default_factory=list)
    """The lines that have been typed into the first."""

    def command(self, first: Call, read: Callable[[], None]) -> Command:
        """Return the one server's command that `read` finds."""
        try:
            try:
                read()
            except (TooLong, RecursionError):
                cause = "The baseline's loops or functions go on for longer than tune follows them."
                raise BadInput(cause, USE_RUNNING) from None
            return replace(self._finished(self.only_server(), first), is_picked=self.is_picked)
        except BadInput as error:
            call = programs.unwrapped(first)
            is_a_program = name_of(call.words[0] if call.words else "sh") not in programs.SHELLS
            if not self.strict and is_a_program and not programs.is_container(call.words):
                return replace(self._finished(call, first), scripts=[])
            if self.early_exit:
                cause = f"{error.cause} As things are now, the script would exit {self.early_exit}."
                raise BadInput(cause, error.remedy) from None
            raise

    def walk(self, call: Call, text: str, file: str, arguments: list[str]) -> None:
        """Walk through the text of the shell that `call` starts."""
        shell = Shell(call, arguments, self.trace, self.start)
        known = len(self.servers)
        try:
            shell.run(text, file)
        except BadSyntax as error:
            cause = f"Line {error.line} of {file or 'the baseline'} cannot be read as shell."
            fault = BadInput(cause, f"Check its quotes and brackets. {USE_RUNNING}")
            if call.is_last or self.servers[known:]:
                raise fault from None
            self.faults.append((call, fault))
        if self.servers[known:] or not self.servers:
            self.early_exit = self.early_exit or shell.early_exit

    def start(self, wrapped: Call) -> None:
        """Take note of a program that would be started, and follow it if it is a shell."""
        call = programs.unwrapped(wrapped)
        if not call.words:
            return
        program, name = call.words[0], name_of(call.words[0])
        if mark := mark_in(program):
            self._unknown_program(call, mark)
        elif program.startswith("-"):
            self._flags(call)
        elif name in programs.SHELLS:
            self._shell(call)
        elif programs.is_container(call.words):  # Podman's docker is itself a script.
            self._container(call)
        elif self.reads_scripts and (script := self._script_of(call)):
            self._script(call, script)
        elif programs.is_server(call.words):
            if not (self.under_way and any(map(_ONLY_ASKS.fullmatch, call.words[1:]))):
                self._found(call)
        else:
            self._not_a_server(call)

    def _not_a_server(self, call: Call) -> None:
        """Follow a program that may start one, and take note of any other."""
        name = name_of(call.words[0])
        if self.strict and name in ("tmux", "screen"):
            self._session(call)
        elif name not in _BYSTANDERS:
            self._other(call)

    def _session(self, call: Call) -> None:
        """Follow a command that is started in a window, or is typed into the only one."""
        line = programs.typed_line(call.words)
        if window := programs.in_session(call):
            self.windows.append(programs.unwrapped(window))
            self.start(window)
        elif line and [each.words for each in self.windows] == [[]]:
            self.typed.append(line)
            if not self.servers:
                self.start(replace(self.windows[0], words=["sh", "-c", "\n".join(self.typed)]))
            elif _NAMES_A_SERVER.search(line):
                self._other(call)
        else:
            self._other(call)

    def _container(self, call: Call, project: compose.Project | None = None) -> None:
        """Count a container as a server if it seems one, and each such service of a project."""
        try:
            env = call.inherited | call.env
            project = project or compose.project_started_by(call.words, env, Path(call.folder))
            if project:
                self._project(call, project)
            elif not runtime_of(call.words):
                self._other(call)
            elif parse_run_line(call.words).seems_a_server:
                self._found(call)
            elif self.under_way:
                self.faults.append((call, _cannot_follow(name_of(call.words[0]), call)))
            else:
                self.others.append(call)
        except BadInput as error:
            self.faults.append((call, error))

    def _project(self, call: Call, project: compose.Project) -> None:
        if mark := mark_in(*map(str, project.files), *project.options):
            raise _refusal(mark)
        for path in project.files:
            self.trace.read(path)
        env = {k: value for k, value in (call.inherited | call.env).items() if not mark_in(value)}
        for service in compose.servers_of(project, env):
            self.notes += service.notes
            place = f"as {service.name}"
            self._found(replace(call, words=service.line.words, service=service.name, place=place))

    def _found(self, call: Call) -> None:
        self.servers.append(call)
        self.trace.has_server = True

    def _unknown_program(self, call: Call, mark: str) -> None:
        """Count the program as a server if its name or its model says so."""
        name = without_marks(f"{call.written} {call.words[0]}")
        has_a_model = re.match(r"-.*\.gguf\b", " ".join(call.words[1:]))
        if has_a_model or re.search(r"(?i)llama.?(server|bin)|server.?(bin|path)", name):
            if not any(map(_ONLY_ASKS.fullmatch, call.words[1:])):
                self._found(call)
        else:
            self.faults.append((call, _refusal(mark)))

    def _flags(self, call: Call) -> None:
        if not self.servers and not self.under_way:
            self._found(call)
        else:
            self.notes.append(
                f"The flags {call.place} do not reach the server, because the line before them "
                "does not continue its command."
            )

    def _other(self, call: Call) -> None:
        name = name_of(call.words[0])
        fault = programs.other_launch(call.words)
        if fault:
            self.faults.append((call, fault))
            self.trace.has_server |= not call.branch
        elif self.strict and _NAMES_A_SERVER.search(" ".join(call.words[1:])):
            if name in _START_OTHERS:
                self._found(replace(call, words=[], written=name))
            else:
                self.faults.append((call, _cannot_follow(name, call)))
        elif self.strict and name == "nix":
            self.faults.append((call, _cannot_follow(name, call)))
        elif not self.under_way:
            self.others.append(call)

    def _shell(self, call: Call) -> None:
        """Follow `sh -c TEXT` or `sh SCRIPT`."""
        name, rest, letters = name_of(call.words[0]), call.words[1:], ""
        while rest and re.fullmatch(r"[-+][a-zA-Z]+|--(login|norc|noprofile|posix)?", rest[0]):
            letters += "" if rest[0].startswith("--") else rest[0]
            rest = rest[2 if re.fullmatch(r"[-+]\w*[oO]", rest[0]) else 1 :]
        if "c" in letters and rest[:1] == [EXEC_ARGUMENTS]:
            self.start(replace(call, words=rest[1:]))
        elif "c" in letters and rest:
            self.walk(call, rest[0], "", rest[1:] or [name])
        elif rest and (mark := mark_in(str(Path(call.folder, rest[0])))):
            self.faults.append((call, _refusal(mark)))
        elif rest and _is_compiled(Path(call.folder, rest[0])):
            cause = f"The baseline gives {rest[0]} to {name}, but it is a program and not a script."
            self.faults.append((call, BadInput(cause, f"Start it without {name}.")))
        elif rest and not rest[0].startswith("-") and self.reads_scripts:
            self._script(replace(call, words=rest), Path(call.folder, rest[0]))
        else:
            self.faults.append((call, _cannot_follow(name, call)))

    def _script_of(self, call: Call) -> Path | None:
        """Return the shell script that a call names, unless it is one of the system's tools."""
        program = call.words[0]
        path = Path(call.folder, program)
        if "/" not in program:
            if self.under_way and not re.search(r"llama|\.sh$", program):
                return None
            if found := _which(program, call):
                path = Path(found)
            elif self.under_way:
                return None
        is_missing = program.endswith(".sh") and self.strict and not mark_in(str(path))
        if is_missing and not os.path.lexists(path):
            return path
        return path if not mark_in(str(path)) and is_shell_script(path) else None

    def _script(self, call: Call, path: Path) -> None:
        path, arguments = Path(os.path.normpath(path)), call.words[1:]
        if (path, arguments) in self.under_way:  # It starts itself again, as root or with a lock.
            return
        if os.access(path, os.X_OK) and is_plain_wrapper(path):
            on_path = "/" not in call.words[0] and _which(call.words[0], call)
            if not (self.under_way and any(map(_ONLY_ASKS.fullmatch, arguments))):
                self._found(call if on_path else replace(call, words=[str(path), *arguments]))
            return
        try:
            if programs.is_compose_file(self.trace.read(path)):
                self._container(call, compose.project_of(path))
                return
            text = self._text_of(path)
        except BadInput as error:
            self.faults.append((call, error))
            return
        known = len(self.servers)
        self.under_way.append((path, arguments))
        self.walk(call, text, str(path), [str(path), *arguments])
        self.under_way.pop()
        if path.name in SERVER_SCRIPTS and arguments and not self.servers[known:]:
            self._found(call)  # It stands in for the server, and is checked before it is run.

    def _text_of(self, path: Path) -> str:
        text = self.trace.read(path)
        if kind := programs.container_format(path, text):
            raise programs.container_refusal(f"{path} is {kind}")
        if not text.startswith("#!") and re.search(r"(?m)^\[Service\]", text):
            raise BadInput(f"{path} is a systemd unit.", "Give it a name that ends in .service.")
        if path.suffix.lower() in (".bat", ".cmd", ".ps1"):
            raise BadInput(f"{path} is a Windows script, which tune cannot read.", USE_RUNNING)
        return text if text.startswith("#!") or path.suffix == ".sh" else as_shell(text)

    def only_server(self) -> Call:
        """Return the only server that is started. Raise BadInput if there is not exactly one."""
        if not self.servers:
            if self.faults:
                raise max(reversed(self.faults), key=lambda fault: fault[0].is_last)[1]
            if len(self.others) == 1 and not self.trace.files:
                return self.others[0]
            where = f"The script {self.trace.files[0]}" if self.trace.files else "The baseline"
            hint = "If it takes arguments, put them after its path. " if self.trace.files else ""
            raise BadInput(f"{where} starts no llama-server that tune can see.", hint + USE_RUNNING)
        servers: list[Call] = []
        for call in [each for each in self.servers if not _would_fail(each)] or self.servers:
            if not call.words:
                raise _cannot_follow(call.written, call)
            if _essence(call) not in map(_essence, servers):
                servers.append(call)
        if servers[1:]:
            return self._picked(servers)
        first = servers[0]
        for call, _ in self.faults:
            if call.branch and (call.is_last or call.branch == first.branch):
                raise _refusal(call.branch)
        return first

    def _picked(self, servers: list[Call]) -> Call:
        """Return the server that --only picks. Raise BadInput, with a list, if it names none."""
        numbered = {call.service or str(number): call for number, call in enumerate(servers, 1)}
        if self.only and len(self.only) == 1 and self.only[0] in numbered:
            self.notes.append(
                "The baseline's other servers are left out. If they share a GPU with this one, "
                "leave room for them with --headroom."
            )
            self.is_picked = True
            return numbered[self.only[0]]
        places = " and ".join(dict.fromkeys(call.place for call in servers))
        cause = f"The baseline has commands for several servers, {places}"
        if branch := next((call.branch for call in servers if call.branch), ""):
            cause += f", and which of them start depends on {cause_of(branch)}"
        if self.only is None or not self.serving:
            raise BadInput(f"{cause}.", USE_RUNNING)
        lines = []
        for number, call in numbered.items():
            model = self.serving.model_in([without_marks(word, UNKNOWN) for word in call.words])
            lines.append(f"  --only {number}  {model or 'the server'} {call.place}")
        remedy = "Pick one, or start it and use --baseline running."
        raise BadInput(f"{cause}.", "\n".join([remedy, *lines]))

    def _needed(self, words: list[str]) -> list[str]:
        """Return the words without an unknown address, log or key, which no trial uses."""
        kept, serving = list(words), self.serving
        for index in reversed(range(1, len(words))):
            flag, value = words[index - 1], words[index]
            # A mark that follows may be the rest of a list, of which this is only the start.
            if not (serving and mark_in(value)) or mark_in(*words[index + 1 : index + 2]):
                continue
            if flag in serving.secrets:
                kept[index] = UNKNOWN
            elif flag in (serving.host, serving.port, serving.log_file):
                del kept[index - 1 : index + 1]
                self.notes.append(f"The baseline's {flag} is left out, as its value is not known.")
        return kept

    def _finished(self, call: Call, first: Call) -> Command:
        """Return a server's call as a Command. Raise BadInput if some of it is not known."""
        needed = self._needed(call.words)
        env, notes = {}, list(dict.fromkeys(self.notes))
        for name, value in call.env.items():
            if not mark_in(value) or not self.strict or is_recordable(name) or _is_ours(name):
                env[name] = self._known(value)
            else:
                notes.append(f"The baseline's {name} is left out, because its value is not known.")
        if call.spoiled and call is not first:
            raise _refusal(call.spoiled)
        words = [self._known(word) for word in needed]
        folder = Path(programs.on_this_system(self._known(call.folder), Path()))
        words = [programs.on_this_system(word, folder) for word in words]
        if folder == self.folder.absolute():
            folder = self.folder
        notes += [
            f"The baseline unsets {name}, but tune's own environment has it. Unset it there too."
            for name in first.inherited
            if is_tuning_variable(name) and name not in call.inherited | call.env
        ]
        if self.early_exit:
            notes.append(
                f"As things are now, the script would exit {self.early_exit}. tune read on."
            )
        if runtime_of(words):
            inner = command_in(parse_run_line(words), call.inherited | env, folder)
            notes += [f"{name_of(each[0])} is not applied to the trials." for each in call.prefix]
            return replace(inner, service=call.service, scripts=self.trace.files, notes=notes)
        program = None if words[0].startswith("-") else _located(words.pop(0), folder, call)
        if not WINDOWS and any(re.match(r"[A-Za-z]:\\", word) for word in call.words):
            notes.append(
                "The baseline has paths on a Windows drive, which this system lacks. "
                "Change them, or give --server and --model."
            )
        flags = words[1:] if programs.has_subcommand(words) else words
        prefix = [word for each in call.prefix for word in self._prefix(each, call)]
        return Command(program, flags, env, folder, prefix, scripts=self.trace.files, notes=notes)

    def _known(self, text: str) -> str:
        if self.strict and (mark := mark_in(text)):
            raise _refusal(mark)
        return without_marks(text, UNKNOWN)

    def _prefix(self, words: list[str], call: Call) -> list[str]:
        program, *options = map(self._known, words)
        path = str(Path(call.folder, program)) if "/" in program else program
        found = _which(path, call) or shutil.which(name_of(program))
        if self.strict and not found:
            raise BadInput(
                f"The baseline needs {name_of(program)}, which is not installed.",
                "Install it, so that every trial can run as the server does.",
            )
        return [str(Path(found).absolute()) if found else program, *options]


def _is_ours(variable: str) -> bool:
    """Return True if the server itself may read the variable."""
    return bool(re.fullmatch(r"LLAMA_(ARG_\w+|API_KEY)|HF_(HOME|HUB_CACHE)", variable))


def _which(program: str, call: Call) -> str | None:
    folders = (call.inherited | call.env).get("PATH")
    return shutil.which(program, path=without_marks(folders) if folders else None)


def _located(program: str, folder: Path, call: Call) -> str:
    """Return a program as tune would have to name it, from its own folder and PATH."""
    if "/" in program:
        program = str(folder / program)
    elif "PATH" in call.env:
        program = _which(program, call) or program
    has_stray_suffix = not _which(program, call) and _which(program.removesuffix(".exe"), call)
    return program.removesuffix(".exe") if has_stray_suffix else program


def _essence(call: Call) -> object:
    return call.words, call.env, call.folder, call.prefix, call.spoiled


def _refusal(mark: str) -> BadInput:
    if unknown_in(mark):
        cause = (
            f"The server's command depends on {cause_of(mark)}, and tune runs nothing to find out."
        )
        return BadInput(
            cause, "Write the value in its place, or start the server and use --baseline running."
        )
    is_argument = cause_of(mark)[1].isdigit()
    remedy = "Put the script's arguments after its path" if is_argument else "Export it"
    return BadInput(
        f"The server's command uses {cause_of(mark)}, which is not set.",
        f"{remedy}, or start the server and use --baseline running.",
    )


def _would_fail(call: Call) -> bool:
    """Return True if the server's first argument is no flag, so that it exits at once."""
    first = "".join(call.words[1:2])
    is_flag = first.startswith("-") or programs.has_subcommand([first])
    return bool(first) and not (is_flag or mark_in(first))


def _is_compiled(path: Path) -> bool:
    if not is_readable_file(path):
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _cannot_follow(name: str, call: Call) -> BadInput:
    through = f"{name} {call.place}".strip()
    cause = f"The baseline starts its server through {through}, which tune cannot follow."
    return BadInput(cause, USE_RUNNING)
