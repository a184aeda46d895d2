"""What the programs in a launch are: the server, a wrapper around it, a container or a rival."""

import os
import re
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from tuner import system
from tuner.errors import BadInput
from tuner.launches.shell.calls import Call
from tuner.launches.shell.values import unknown, without_marks

SHELLS = {"sh", "bash", "dash", "ash", "ksh", "zsh"}
USE_RUNNING = (
    "Start the server and use --baseline running, or give --baseline the server's own command."
)

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SERVER = re.compile(r"\.?llama-server(?!.*\.(sh|log|pid|service)$).*|server|llama-swap")
_WITH_SUBCOMMAND = ("llama", "vllm")
"""The programs that are a server only if `serve` follows."""
_VLLM_MODULES = {"vllm.entrypoints.openai.api_server": ["serve"], "vllm.entrypoints.cli.main": []}
"""The modules that stand for the vllm command, each with the subcommand that it implies."""
_CONTAINERS = {"docker", "podman", "apptainer", "singularity", "nerdctl", "distrobox", "toolbox"}
_CONTAINERS |= {"docker-compose", "podman-compose"}
_STARTS_A_CONTAINER = {"run", "up", "start", "exec", "create", "enter"}
_RIVALS = re.compile(
    r"sglang|ollama|koboldcpp.*|lms|local-ai|tabby|text-generation-launcher|mlx_lm.*"
    r"|llama_cpp\.server|.*llamafile|whisper-server|(ggml-)?rpc-server"
    r"|llama-(cli|run|bench|completion|embedding|perplexity|mtmd-cli|box)"
)


@dataclass(frozen=True)
class _Wrapper:
    """A program that starts the command that follows its own options."""

    letters: str = ""
    """Its short options that take a value."""
    names: str = ""
    """Its long options that take a value, between spaces."""
    operands: int = 0
    kept: bool = False
    """Whether it changes the server's speed, and so belongs in the prefix."""


_TMUX = _Wrapper("fLS")
_WRAPPERS = {
    **dict.fromkeys(("nohup", "setsid", "command", "unbuffer"), _Wrapper()),
    "exec": _Wrapper("a"),
    "env": _Wrapper("uCS", "unset chdir"),
    "sudo": _Wrapper("CDghprtTUu", "user group chdir"),
    "doas": _Wrapper("Cu"),
    "time": _Wrapper("fo", "format output"),
    "timeout": _Wrapper("ks", "signal kill-after", operands=1),
    "stdbuf": _Wrapper("ioe", "input output error"),
    "caffeinate": _Wrapper("tw"),
    "systemd-inhibit": _Wrapper("", "what who why mode"),
    "numactl": _Wrapper(
        "CNPcimpw", "interleave membind cpunodebind physcpubind preferred preferred-many", kept=True
    ),
    "taskset": _Wrapper(operands=1, kept=True),
    "nice": _Wrapper("n", "adjustment", kept=True),
    "ionice": _Wrapper("cn", "class classdata", kept=True),
    "chrt": _Wrapper("DPT", operands=1, kept=True),
    "choom": _Wrapper("n", "adjust", kept=True),
    **dict.fromkeys(("prlimit", "prime-run", "gamemoderun"), _Wrapper(kept=True)),
}


def name_of(program: str) -> str:
    """Return a program's name without its folder or .exe, in either system's spelling."""
    return re.split(r"[/\\]", without_marks(program))[-1].removesuffix(".exe")


def is_server(words: list[str]) -> bool:
    return bool(_SERVER.fullmatch(name_of(words[0]))) or serves_by_subcommand(words)


def serves_by_subcommand(words: list[str]) -> bool:
    return bool(words) and name_of(words[0]) in _WITH_SUBCOMMAND and has_subcommand(words[1:])


def without_module(words: list[str]) -> list[str]:
    """Return `python -m` of vLLM's server as the command beside that Python, or else the words."""
    match words:
        case [python, "-m", module, *rest] if module in _VLLM_MODULES:
            return [str(Path(python).with_name("vllm")), *_VLLM_MODULES[module], *rest]
    return words


def has_subcommand(arguments: list[str]) -> bool:
    return arguments[:1] in (["serve"], ["server"])


def in_session(call: Call) -> Call | None:
    """Return what tmux or screen starts in a new window. It has no words if that is a shell."""
    name, rest = name_of(call.words[0]), call.words[1:]
    if name == "screen":
        options, rest = _options(_Wrapper("cehpsStT"), _without_log_file(rest))
        only_starts = {option for option, _ in options} <= {*"dDmSLAUt", ""}
        return replace(call, words=rest) if only_starts else None
    if name != "tmux" or ";" in rest:
        return None
    _, rest = _options(_TMUX, rest)
    if not (rest and re.fullmatch(r"new(w|-session|-window)?|split(w|-window)", rest[0])):
        return None
    options, rest = _options(_Wrapper("ceFlnpstxy"), rest[1:])
    variables = [value for option, value in options if option == "e"]
    call = replace(call, folder=str(Path(call.folder, dict(options).get("c", ""))))
    words = ["sh", "-c", *rest] if len(rest) == 1 else rest
    return replace(call, words=[*variables, *words])


def _without_log_file(words: list[str]) -> list[str]:
    return [word for pair in pairwise(["", *words]) if "-Logfile" not in pair for word in pair[1:]]


def typed_line(words: list[str]) -> str | None:
    """Return the line that `tmux send-keys` enters."""
    _, rest = _options(_TMUX, words[1:])
    if name_of(words[0]) != "tmux" or rest[:1] not in (["send-keys"], ["send"]):
        return None
    _, keys = _options(_Wrapper("t"), rest[1:])
    return keys[0] if keys[1:] in (["Enter"], ["ENTER"], ["C-m"]) else None


def on_this_system(word: str, folder: Path) -> str:
    """Return a Windows path as this system spells it, if it is plainly a path from the folder."""
    path = word.replace("\\", "/")
    if system.WINDOWS or os.path.lexists(folder / word):
        return word
    return path if re.match(r"\.\.?\\\w", word) or os.path.lexists(folder / path) else word


def unwrapped(call: Call) -> Call:
    """Return the call without its assignments and wrappers, whose effects move to its fields."""
    if not call.words:
        return call
    first, *rest = call.words
    if assignment := _ASSIGNMENT.fullmatch(first):
        return unwrapped(replace(call, words=rest, env=call.env | {assignment[1]: assignment[2]}))
    name = name_of(first)
    if not (wrapper := _WRAPPERS.get(name)):
        words = without_module(call.words)
        return call if words == call.words else replace(call, words=words)
    options, rest = _options(wrapper, rest)
    rest = rest[wrapper.operands :]
    if wrapper.kept:
        own = call.words[: len(call.words) - len(rest)]
        call = replace(call, prefix=[*call.prefix, own])
    for option, value in options:
        call = _with_option(call, f"{name} {option}", value)
    return unwrapped(replace(call, words=rest))


def _options(wrapper: _Wrapper, words: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Return a wrapper's options, each without dashes and with its value, and the other words."""
    options, rest = [], list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            takes_next = not equals and name in wrapper.names.split()
        else:
            index = next((i for i, letter in enumerate(word) if letter in wrapper.letters), None)
            options += [(letter, "") for letter in word[1:index]]
            name, value = (word[index], word[index + 1 :]) if index else ("", "")
            takes_next = bool(name and not value)
        options.append((name, rest.pop(0) if takes_next and rest else value))
    return options, rest


def _with_option(call: Call, option: str, value: str) -> Call:
    if option in ("env u", "env unset"):
        env, inherited = (
            {name: text for name, text in each.items() if name != value}
            for each in (call.env, call.inherited)
        )
        return replace(call, env=env, inherited=inherited)
    if option in ("env i", "env ignore-environment"):
        return replace(call, env={}, inherited={})
    if option in ("env C", "env chdir", "sudo D", "sudo chdir"):
        return replace(call, folder=str(Path(call.folder, value)))
    if option in ("env S", "env split-string"):
        return replace(call, spoiled=unknown(f"the string that env splits {call.place}".strip()))
    return call


def is_container(words: list[str]) -> bool:
    return name_of(words[0]) in _CONTAINERS and not _STARTS_A_CONTAINER.isdisjoint(words)


def other_launch(words: list[str]) -> BadInput | None:
    """Return the refusal for a command that starts a container, or another kind of server."""
    name = name_of(words[0])
    if is_container(words):
        verb = next(word for word in words if word in _STARTS_A_CONTAINER)
        verb = f"compose {verb}" if words[1] == "compose" else verb
        return container_refusal(f"The baseline starts its server through {name} {verb}")
    if re.fullmatch(r"python[\d.]*|uvx?", name):
        modules = [word for word in words[1:4] if word != "run" and not word.startswith("-")]
        name = re.sub(r"^(vllm|sglang)\..*", r"\1", name_of(modules[0])) if modules else name
    if name == "vllm":
        return BadInput(
            "The baseline runs vllm, but not as a plain vllm serve, which tune could repeat.",
            "Write it as PATH/bin/vllm serve MODEL, or start it and use --baseline running.",
        )
    if _RIVALS.fullmatch(name):
        return BadInput(
            f"The baseline runs {name}, which is not llama-server.",
            "tune works with llama-server and vLLM. Give it a --model, and no --baseline.",
        )
    return None


def container_refusal(subject: str) -> BadInput:
    """Return the refusal of a container. `subject` is a clause that names its format."""
    return BadInput(
        f"{subject}, which tune cannot follow.",
        "Give --baseline a docker run or podman run line, a Compose file or a Quadlet. Or start "
        "the container with Docker or Podman, and use --baseline running.",
    )


def without_image_script(words: list[str]) -> list[str]:
    """Return the command that llama.cpp's `full` image runs for these words, or else the words."""
    if words[1:2] in (["--server"], ["-s"]) and name_of(words[0]) == "tools.sh":
        return ["./llama-server", *words[2:]]
    return words


def is_compose_file(text: str) -> bool:
    has_services = re.search(r"(?m)^services:", text) and not text.startswith("#!")
    return bool(has_services and re.search(r"[\s{](image|build|extends):", text))


def container_format(path: Path, text: str) -> str | None:
    """Return the name, with its article, of a container's format that tune does not read."""
    if path.suffix in (".kube", ".pod"):
        return f"a Quadlet of the kind {path.suffix}"
    if text.startswith("#!"):
        return None
    if re.search(r"(?m)^\[Container\]", text):
        return "a Quadlet whose name does not end in .container"
    if re.search(r"(?m)^apiVersion:", text) and re.search(r"(?m)^\s+containers:", text):
        return "a Kubernetes manifest"
    if re.search(r"(?m)^FROM \S", text) and re.search(r"(?m)^(RUN|CMD|ENTRYPOINT|COPY) ", text):
        return "a Dockerfile"
    return "an Apptainer definition" if re.search(r"(?mi)^Bootstrap:", text) else None
