"""Reading the user's own `vllm serve`: its model, its context and its other flags."""

import json
from collections.abc import Mapping

import yaml

from tuner import system
from tuner.engines.base import IN_BASELINE, Build, LaunchFacts, Model
from tuner.engines.vllm.catalog import find_model
from tuner.engines.vllm.environment import CPU_CACHE_GIB, KEY
from tuner.engines.vllm.flags import (
    ALIAS,
    CONFIG,
    CONTEXT,
    SECRET,
    SERVING,
    SOCKET,
    on_this_machine,
)
from tuner.engines.vllm.knobs import drafts_by_model, parse_number
from tuner.engines.vllm.options import (
    KV_BYTES,
    MODEL,
    SPECULATION,
    Setting,
    json_of,
    known_settings,
)
from tuner.errors import BadInput
from tuner.launches.command import Command
from tuner.launches.containers.network import EVERY_ADDRESS
from tuner.launches.flags import Options
from tuner.text import MAX_CONFIG_BYTES, read_text

_WHATEVER_FITS = -1


def read_baseline(command: Command, options: Options, loaded: str | None = None) -> LaunchFacts:
    """Return what the user's command says about the job."""
    given, unknown = _settings(command, options)
    facts = LaunchFacts(is_whole=bool(command.program or MODEL in given), unknown=unknown)
    facts.words = [word for setting in given.values() for word in setting.words]

    def taken(flag: str) -> str | None:
        return given.pop(flag).values[0] if flag in given else None

    revision, cache = taken("--revision"), taken("--download-dir")
    if written := taken(MODEL):
        facts.model = find_model(written, command, revision, cache)
        facts.model_as_written, facts.served_as = written, None if ALIAS in given else written
    if SPECULATION in given:
        given[SPECULATION] = _with_draft_found(given[SPECULATION], command, cache)
    if length := taken(CONTEXT):
        facts.total_ctx = _context(length)
    facts.devices = taken(SERVING.devices)
    # Without --host, vLLM listens on every address. That is kept only if the user has it today.
    address = {SERVING.host: EVERY_ADDRESS if command.program else system.LOOPBACK}
    address |= {SERVING.port: str(SERVING.default_port)} if command.container else {}
    if SOCKET not in given:
        given |= {flag: Setting(flag, [v]) for flag, v in address.items() if flag not in given}
    facts.flags = [word for each in given.values() for word in on_this_machine(each, command).words]
    if KEY in command.env:
        facts.dropped[KEY] = SECRET
    return facts


def slot_context(facts: LaunchFacts, model: Model, build: Build, env: Mapping[str, str]) -> int:
    """Return the context of one request, which in vLLM does not depend on how many there are."""
    if facts.total_ctx == _WHATEVER_FITS:
        raise BadInput(
            f"With {CONTEXT} auto, the baseline's context is whatever fits when it starts.",
            "Give --ctx, or start the server and use --baseline running.",
        )
    return facts.total_ctx or model.context_length


def _settings(command: Command, options: Options) -> tuple[dict[str, Setting], list[str]]:
    """Return the settings by flag, from a config file and variables too, and the unknown flags."""
    settings, unknown = known_settings(command.flags, options, IN_BASELINE)
    for config in [each for each in settings if each.flag == CONFIG]:
        words = _config_words(config.values[0], command, options)
        from_file, unknown_in_file = known_settings(words, options, f"in {config.values[0]}")
        settings, unknown = from_file + settings, unknown_in_file + unknown
    if gib := (command.image_env | command.env).get(CPU_CACHE_GIB):
        settings.append(Setting(KV_BYTES, [f"{gib}G"]))
    return {options[each.flag].flags[0]: each for each in settings}, unknown


def _config_words(written: str, command: Command, options: Options) -> list[str]:
    """Return the flags that a YAML file of settings stands for."""
    if not (path := command.host_path(written)):
        raise BadInput(f"The baseline's {CONFIG} {written} is not mounted.", "Mount its folder.")
    try:
        entries = dict(yaml.safe_load(read_text(path, MAX_CONFIG_BYTES)))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise BadInput(f"{path} is not a YAML mapping of flags.", "Correct it.") from error
    words = []
    for key, value in entries.items():
        name = str(key).replace("_", "-")
        if value is False:
            words += [f"--no-{name}"] if f"--no-{name}" in options else []
        elif value is True:
            words.append(f"--{name}")
        elif value != []:
            values = value if isinstance(value, list) else [value]
            words += [f"--{name}", *(v if isinstance(v, str) else json.dumps(v) for v in values)]
    return words


def _with_draft_found(setting: Setting, command: Command, cache: str | None) -> Setting:
    config = json_of(setting, IN_BASELINE)
    if (name := config.get("model")) and drafts_by_model(name):
        config["model"] = str(find_model(name, command, config.pop("revision", None), cache))
    return Setting(setting.flag, [json.dumps(config)])


def _context(text: str) -> int:
    try:
        return _WHATEVER_FITS if text in ("auto", "-1") else parse_number(text)
    except ValueError as error:
        raise BadInput(f"The baseline's {CONTEXT}: {error}.", "Correct the value.") from error
