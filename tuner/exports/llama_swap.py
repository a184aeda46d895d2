"""FINAL as a model in llama-swap's config.yaml, alone or merged into the user's."""

import io
import re
import sys
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import YAMLError
from ruamel.yaml.util import load_yaml_guess_indent

from tuner import system
from tuner.engines.base import Engine
from tuner.exports.base import Export, Source, provenance_pattern
from tuner.launchers.base import short_hash
from tuner.launches.config import Unmergeable
from tuner.launches.flags import FLAG, Options, ServingFlags
from tuner.launches.llama_swap_cmd import Model, parse_config, split
from tuner.launches.served import ServedCommand, commented, heading, provenance
from tuner.launches.yaml_text import BadYaml
from tuner.records import Final
from tuner.records.secrets import is_tuning_variable


def export(source: Source) -> Export:
    final, launch = source.final, source.launch
    if existing := source.existing_text():
        result = merged_llama_swap(
            existing, final, launch, source.engine, lambda: source.build.options
        )
    else:
        result = llama_swap(final, launch)
    return replace(result, notes=[*result.notes, *launch.withheld_notes, *source.cautions()])


def llama_swap(final: Final, launch: ServedCommand) -> Export:
    """Return a new config that holds FINAL's entry alone."""
    models = {_name(final, launch): _entry(launch)}
    text = yaml.safe_dump({"models": models}, sort_keys=False, width=float("inf"))
    notes = _connection_notes(launch)
    return Export(commented(heading(final, launch, *notes)) + text, notes)


def merged_llama_swap(
    existing: str,
    final: Final,
    launch: ServedCommand,
    engine: Engine,
    options: Callable[[], Options],
) -> Export:
    """Return the user's config with FINAL's entry added, or merged into one of the same name.

    `options` returns the server's options. It is called only to compare the old and new commands.
    """
    existing = re.sub(provenance_pattern(final), lambda _: provenance(final), existing)
    existing = existing.removesuffix("\n") + "\n"
    config, writer = _load(existing)
    if config is None:  # Comments alone.
        fresh = llama_swap(final, launch)
        return Export(f"{existing}\n{fresh.content!s}", fresh.notes, merged=True)
    models = config.get("models") or CommentedMap()
    name, notes = _name(final, launch), _connection_notes(launch)
    key = next((key for key in models if str(key) == name), name)
    if models.get(key):
        notes += _lost_flag_notes(name, _words_of(existing, name), launch, engine, options())
    else:
        notes += _alias_notes(name, models)
    if models and not models.fa.flow_style() and not models.merge:
        text, more = _with_entry_spliced(existing, models, key, launch, engine, writer)
    else:
        more = _put_entry(config, key, launch, engine, writer)
        text = _dump(config, writer)
    (rest, entry), (old_rest, _) = _split_off_model(text, name), _split_off_model(existing, name)
    if rest != old_rest or entry.get("cmd") != _entry(launch)["cmd"]:
        raise Unmergeable(f"more than {name}'s entry would change, as when a YAML anchor shares it")
    return Export(text, notes + more, merged=True)


def _with_entry_spliced(
    text: str, models: Any, key: object, launch: ServedCommand, engine: Engine, writer: YAML
) -> tuple[str, list[str]]:
    """Return the config with only the entry's own lines rewritten, and notes.

    A round trip of the whole would respell other values, and move or lose the comments that follow.
    """
    lines = re.findall(".*\n", text)
    start, column = models.lc.key(key if key in models else list(models)[-1])
    end = _end_of_entry(lines, start, column)
    config_head, _ = _load("".join(lines[:end]))
    notes = _put_entry(config_head, key, launch, engine, writer)
    dumped = _dump(config_head, writer)
    new_start, new_column = writer.load(dumped)["models"].lc.key(key)
    entry = re.findall(".*\n", dumped)[new_start:]
    entry = [re.sub(rf"^ {{{new_column}}}", " " * column, line) for line in entry]
    return "".join([*lines[: start if key in models else end], *entry, *lines[end:]]), notes


def _end_of_entry(lines: list[str], start: int, column: int) -> int:
    """Return the index after the last line that is indented under the key."""
    end = start + 1
    for number, line in enumerate(lines[end:], start=end + 1):
        if line.strip() and line.startswith(" " * (column + 1)):
            end = number
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    return end


def _put_entry(
    config: Any, key: object, launch: ServedCommand, engine: Engine, writer: YAML
) -> list[str]:
    """Add FINAL's entry to the config, or update the entry of the same name. Return notes."""
    if config.get("models") is None:
        config["models"] = CommentedMap()
    if theirs := config["models"].get(key):
        return _update_entry(str(key), theirs, _entry(launch), engine)
    config["models"][key] = entry = CommentedMap(_entry(launch))
    if launch.withheld:
        entry.yaml_set_start_comment(launch.withheld_notes[0], indent=2 * (writer.map_indent or 2))
    return []


def _name(final: Final, launch: ServedCommand) -> str:
    return launch.value_of(*launch.names.alias) or final.model


def _entry(launch: ServedCommand) -> dict[str, Any]:
    """Return FINAL's entry: its `cmd` and `proxy`, and any `env` or `cmdStop`."""
    names, name = launch.names, f"tune-{short_hash(launch.measured)[:8]}"
    proxied = launch.on_host_network().supervised(name).without(*_connection_flags(names))
    env = launch.outer_env
    # llama-swap's env list cannot unset a variable, or keep ${...} from being taken for a macro.
    as_list = not launch.outer_unset and not any("${" in text for text in env.values())
    line = system.shell_line(proxied.argv) if as_list else proxied.shell_line()
    # Empty quotes hide from llama-swap what looks like a macro, a comment line or a continued line.
    line = line.replace("${", "$''{").replace("\n", "''\n''")
    entry: dict[str, Any] = {
        "cmd": f"{line} {names.host} {system.LOOPBACK} {names.port} ${{PORT}}",
        "proxy": f"http://{system.LOOPBACK}:${{PORT}}",
    }
    if as_list and env:
        entry["env"] = [f"{variable}={text}" for variable, text in env.items()]
    if launch.container:  # llama-swap would kill the client, and leave the container.
        entry["cmdStop"] = system.shell_line([proxied.argv[0], "stop", name])
    return entry


def _connection_flags(names: ServingFlags) -> tuple[str, ...]:
    """Return the flags that say how clients connect, which is llama-swap's business."""
    tls = (names.tls_key, names.tls_certificate)
    return tuple(filter(None, (names.host, names.port, names.key_file, names.prefix, *tls)))


def _connection_notes(launch: ServedCommand) -> list[str]:
    """Return a note that names the connection flags that FINAL has and the entry leaves out."""
    flags = [flag for flag in _connection_flags(launch.names) if launch.value_of(flag) is not None]
    if flags:
        return [f"Left out: {', '.join(flags)}. Clients reach llama-swap, so set that there."]
    return []


def _load(text: str) -> tuple[Any, YAML]:
    """Return the config with its comments, and a writer that keeps its indentation."""
    writer = YAML()
    writer.preserve_quotes, writer.width = True, sys.maxsize
    try:
        config = writer.load(text)
        yaml.safe_load(text)
        _, indent, dash_offset = load_yaml_guess_indent(text)
    except (YAMLError, yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)  # The error's own text could quote a key.
        place = f"line {mark.line + 1}" if mark else "it"
        raise Unmergeable(f"{place} is not valid YAML, or repeats a key") from error
    if config is not None and not _is_config(config):
        raise Unmergeable("it is not a llama-swap config, whose models are listed by name")
    step = re.search(r"(?m)^( +)[^\s#-]", text)
    writer.indent(mapping=len(step[1]) if step else 2, sequence=indent, offset=dash_offset)
    writer.explicit_start = bool(re.search(r"(?m)^---\s*$", text))
    return config, writer


def _is_config(config: object) -> bool:
    """Return True if parsed YAML has the shape of a llama-swap config."""
    if not isinstance(config, Mapping) or not isinstance(config.get("models") or {}, Mapping):
        return False
    return all(
        isinstance(entry, Mapping)
        and all(isinstance(entry.get(key) or [], list) for key in ("env", "aliases"))
        and isinstance(entry.get("macros") or {}, Mapping)
        for entry in (config, *filter(None, (config.get("models") or {}).values()))
    )


def _dump(config: Any, writer: YAML) -> str:
    text = io.StringIO()
    writer.dump(config, text)
    return text.getvalue()


def _split_off_model(text: str, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the config without one model, and that model. Both are empty if it does not parse."""
    try:
        config = yaml.safe_load(text)
    except yaml.YAMLError:
        return {}, {}
    models = {str(key): entry for key, entry in (config.get("models") or {}).items()}
    entry = models.pop(name, None) or {}
    return config | {"models": models}, entry


def _update_entry(name: str, theirs: Any, ours: Mapping[str, Any], engine: Engine) -> list[str]:
    """Give the user's entry FINAL's command and variables. Return notes on what that affects."""
    theirs.update({key: ours[key] for key in ("cmd", "proxy", "cmdStop") if key in ours})
    measured = {_variable(each): each for each in ours.get("env", [])}
    env = deepcopy(theirs.get("env") or [])  # An anchor may share the list with other entries.
    key_variable = engine.SERVING.variables[engine.SERVING.key]
    unmeasured: list[str] = []
    for index, assignment in reversed(list(enumerate(env))):
        if (variable := _variable(assignment)) in measured:
            env[index] = measured.pop(variable)
        elif variable != key_variable and engine.affects_server(variable):
            del env[index]
            if f"{variable}=" not in ours["cmd"]:
                unmeasured.insert(0, variable)
    env.extend(measured.values())
    if env != (theirs.get("env") or []):
        theirs["env"] = env
    notes = []
    if unmeasured:
        notes.append(
            f"{name}'s env had {', '.join(unmeasured)}. FINAL was measured without that, "
            "so it is removed."
        )
    if kept := [key for key in ("cmdStop", "checkEndpoint") if theirs.get(key) and key not in ours]:
        notes.append(f"{name} keeps its {' and '.join(kept)}. Check that this suits the new cmd.")
    return notes


def _variable(assignment: object) -> str:
    return str(assignment).partition("=")[0]


def _words_of(text: str, name: str) -> list[str]:
    """Return the words of an entry's command, and those of any shell's command within it."""
    try:
        words, _ = split(Model(text, parse_config(text), name, {}).command())
    except BadYaml as error:
        raise Unmergeable(str(error)) from error
    return [part for word in words for part in word.text.split()]


def _lost_flag_notes(
    name: str, words: list[str], launch: ServedCommand, engine: Engine, options: Options
) -> list[str]:
    """Return a note on the flags and variables that the old command had and FINAL lacks.

    Their values are left out, because a value could be an API key.
    """
    new_words = {*launch.argv, launch.names.host, launch.names.port}
    lost = []
    for word, assigns, _ in (word.partition("=") for word in words):
        flag = word.replace("_", "-")
        if FLAG.fullmatch(word) and flag in options:
            is_kept = not new_words.isdisjoint(options[flag].flags)
            if not (is_kept or engine.is_decided_by_final(flag, options)):
                lost.append(word)
        elif assigns and (word.isupper() or is_tuning_variable(word)) and word not in launch.env:
            lost.append(word)
    if not lost:
        return []
    advice = "To keep a flag, tune again with it after --."
    if any(word.startswith(launch.names.key) for word in lost):
        advice += " A key is never exported, so add that to the new cmd yourself."
    return [
        f"{name}'s old cmd had {', '.join(dict.fromkeys(lost))}, which FINAL does not. {advice}"
    ]


def _alias_notes(name: str, models: Mapping[str, Any]) -> list[str]:
    """Return a note for each model that has FINAL's name as an alias."""
    return [
        f"{name} is also an alias of {other}. Remove that alias, so that the name has one meaning."
        for other, entry in models.items()
        if name in ((entry or {}).get("aliases") or [])
    ]
