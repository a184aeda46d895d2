"""Reading llama-swap's config.yaml: the command of each model, and which stay loaded together."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tuner import system
from tuner.errors import BadInput
from tuner.launches.command import Command
from tuner.launches.config import Entry, ModelConfig
from tuner.launches.containers.network import ALONE
from tuner.launches.flags import split_flags, words_of_flags
from tuner.launches.llama_swap_cmd import MACRO, VARIABLE, Model, parse_config, split, text_of
from tuner.launches.llama_swap_groups import loaded_together
from tuner.launches.reader import command_of
from tuner.launches.yaml_text import BadYaml
from tuner.records import ConfigFormat
from tuner.text import MAX_CONFIG_BYTES, read_text

_WINDOWS_PATH = re.compile(r"""(?<![^\s"'=])[A-Za-z]:[\\/]\w[^\s"']*""")
_SERVER = re.compile(r".*llama[-_.]?(cpp[-_.]?)?server.*|(llama|server)(\.exe)?", re.IGNORECASE)
_KEY = r"""(?m)(?:^|[{{,])\W*?(?:{})["']?[ \t]*:"""


def is_llama_swap(text: str) -> bool:
    """Return True if the text is meant as a llama-swap config, even one with a mistake in it."""
    keys = [["models"], ["cmd", "proxy", "macros"]]
    has_keys = all(re.search(_KEY.format("|".join(names)), text) for names in keys)
    return has_keys and not re.search(r"\A#!|^services:", text, re.MULTILINE)


def config_of(command: Command) -> Path | None:
    """Return the config file of a command that starts llama-swap itself, or None for any other."""
    if not Path(command.program or "").name.startswith("llama-swap"):
        return None
    given = {}
    for word, following in zip(command.flags, [*command.flags[1:], ""], strict=False):
        if option := re.fullmatch(r"--?(config(?:-dir)?)(?:=(.*))?", word):
            given[option[1]] = following if option[2] is None else option[2]
    if folder := given.get("config-dir"):
        raise BadInput(
            f"This llama-swap joins the configs in {command.folder / folder}, and tune reads one.",
            "Give --baseline the file that lists the models to tune, with the macros they use.",
        )
    return command.folder / (given.get("config") or "config.yaml")


def read_llama_swap(
    path: Path, env: Mapping[str, str] = {}, folder: Path | None = None, text: str | None = None
) -> ModelConfig:
    """Return the models of a config, which is read from `path` unless its `text` is given.

    `env` and `folder` are llama-swap's own, which its servers inherit. The folder is otherwise
    taken to be the file's, and ${env.NAME} falls back on tune's own environment.
    """
    text = read_text(path, MAX_CONFIG_BYTES) if text is None else text
    folder = path.absolute().parent if folder is None else folder
    try:
        config = parse_config(text)
        models = (
            Model(text, config, name, {**os.environ, **env}) for name in config["models"].fields
        )
        entries = [_entry(model, env, folder) for model in models]
        together = loaded_together(config)
    except BadYaml as error:
        raise BadInput(
            f"{path} cannot be read as a llama-swap config: {error}.",
            "Correct that, or give --baseline one model's command.",
        ) from error
    for peer, settings in config["peers"].fields.items():
        fault = f"It is served by the peer {peer}, and not by this llama-swap."
        entries += [Entry(f"{peer}/{each.text}", fault=fault) for each in settings["models"].items]
    if not entries:
        raise BadInput(f"{path} lists no model.", "Put each under models:, as NAME: {cmd: ...}.")
    return ModelConfig(ConfigFormat.LLAMA_SWAP, path, entries, together)


def _entry(model: Model, env: Mapping[str, str], folder: Path) -> Entry:
    try:
        _check_macros(model)
        command = model_command(model, env, folder)
    except BadInput as error:
        return Entry(model.name, fault=f"{error.cause} {error.remedy}".strip())
    return Entry(model.name, _without_port(command, model.port))


def _check_macros(model: Model) -> None:
    """Raise BadInput if a macro or variable in the model's `cmd` or `env` has no value."""
    values = "\n".join([*(word.text for word in split(model.command())[0]), *model.assignments()])
    if variable := VARIABLE.search(values):
        raise BadInput(
            f"It uses ${{env.{variable[1]}}}, and that variable is not set.",
            "Set it for tune as it is set for llama-swap.",
        )
    if macro := MACRO.search(values):
        remedy = "Give it a value under macros:, above any macro that uses it"
        if macro[1] in model.variables:
            remedy += f", or write ${{env.{macro[1]}}} for the variable"
        raise BadInput(f"It uses {macro[0]}, which is not a macro at that point.", f"{remedy}.")


def model_command(model: Model, env: Mapping[str, str], folder: Path) -> Command:
    """Return the command of the model's server. Raise BadInput unless it is llama-server."""
    words, comments = split(model.command())
    if not words:
        raise BadInput("It has no cmd, so llama-swap starts no server for it.", "")
    # The program is not checked, since --server may take its place.
    arguments = "".join(text_of(model.command()).split(maxsplit=1)[1:])
    if not system.WINDOWS and (path := _WINDOWS_PATH.search(arguments)):
        raise BadInput(
            f"Its cmd has the Windows path {path[0]}, and this system has no such drive.",
            "Write this system's paths in it.",
        )
    if not all(comment in model.text for comment in comments):  # YAML has joined later lines to it.
        raise BadInput(
            "Its cmd has a # in the middle of a line, which llama-swap passes to the server.",
            "Write cmd: | and give each comment a line of its own.",
        )
    if not isinstance(model.node["env"].value, list) and not model.node["env"].is_null:
        raise BadInput("Its env is not a list.", 'Write it as env: ["NAME=value"].')
    assignments = (assignment.partition("=") for assignment in model.assignments())
    own_env = {name: value for name, assigns, value in assignments if assigns}
    command = command_of([word.text for word in words], {**env, **own_env}, folder)
    if command.program is None:
        raise BadInput("Its cmd has flags but no program.", "Begin it with llama-server.")
    program = Path(command.program)
    if not any(_SERVER.fullmatch(path.name) for path in (program, Path(os.path.realpath(program)))):
        raise BadInput(f"It runs {program.name}, which is not llama-server.", "")
    if not comments:
        return command
    note = (
        f"{model.name}'s cmd has a comment after a flag. tune skips it, but current versions of "
        "llama-swap pass it to the server, so give it a line of its own."
    )
    return replace(command, notes=[*command.notes, note])


def _without_port(command: Command, port: str) -> Command:
    """Return the command without the port that llama-swap assigns."""
    flags = list(command.flags)
    for index in reversed(range(len(flags))):
        if flags[index : index + 2] == ["--port", port]:
            del flags[index : index + 2]
    if container := command.container:  # It may be published, as -p ${PORT}:8080.
        command = replace(
            command, container=container.model_copy(update={"serving_options": ALONE})
        )
        flags = words_of_flags(f for f in split_flags(flags) if f.name not in ("--host", "--port"))
    return replace(command, flags=flags)


def api_keys(path: Path, env: Mapping[str, str]) -> list[str]:
    """Return the keys that llama-swap's clients must send, or none if the config cannot be read."""
    try:
        keys = parse_config(read_text(path, MAX_CONFIG_BYTES))["apiKeys"].items
    except (BadInput, BadYaml):
        return []
    return [VARIABLE.sub(lambda match: env.get(match[1], ""), key.text) for key in keys]
