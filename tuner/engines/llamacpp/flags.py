"""Reading the user's llama-server flags: those of their baseline, and those that follow `--`."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tuner.engines.base import AFTER_DASHES, IN_BASELINE, FixedFlags, LaunchFacts
from tuner.engines.llamacpp.downloads import without_downloads
from tuner.engines.llamacpp.drafts import kind_of
from tuner.engines.llamacpp.knobs import DRAFT_MODEL, KNOBS
from tuner.engines.llamacpp.model import read_model
from tuner.errors import BadInput, did_you_mean, path_hint
from tuner.launches.command import Command
from tuner.launches.flags import Flag, Option, Options, ServingFlags, split_flags, words_of_flags
from tuner.progress import Listener
from tuner.records import Value
from tuner.space.knobs import AUTO, Knob, Knobs, KnobSpec, KnobTable, parse_switch
from tuner.units import parse_endpoints

SERVING = ServingFlags(
    host="--host",
    port="--port",
    default_port=8080,
    log_file="--log-file",
    key="--api-key",
    key_file="--api-key-file",
    prefix="--api-prefix",
    tls_key="--ssl-key-file",
    tls_certificate="--ssl-cert-file",
    devices="--device",
    other_devices=frozenset({"-devd", "-mmdev"}),
    rpc="--rpc",
    models=frozenset({"-m", "--model", "-hf", "--hf-repo", "--models-preset", "--models-dir"}),
    alias=frozenset({"-a", "--alias"}),
    secrets=frozenset({"--api-key", "--hf-token", "-hft", "--connect-code", "--mcp-servers-json"}),
    takes_assignments=r"-otd?|--[\w-]*override[\w-]*",
    logging=("--log", "--verb", "-v", "-lv"),
    not_measured=frozenset(
        {
            *("--host", "--port", "--reuse-port", "--api-prefix", "--api-key-file", "--connect"),
            *("--ssl-key-file", "--ssl-cert-file", "--sleep-idle-seconds"),
            *("--verbose", "--verbosity", "--log-disable", "--log-file", "--log-jsonl"),
            *("--log-colors", "--log-prefix", "--log-timestamps", "--log-prompts-dir"),
        }
    ),
    variables={
        "--host": "LLAMA_ARG_HOST",
        "--port": "LLAMA_ARG_PORT",
        "--api-key": "LLAMA_API_KEY",
        "--api-key-file": "LLAMA_ARG_API_KEY_FILE",
        "--api-prefix": "LLAMA_ARG_API_PREFIX",
        "--ssl-cert-file": "LLAMA_ARG_SSL_CERT_FILE",
    },
)

_MODEL_REMEDY = "Give the model's path to --model, before the --."
_OWNED = {
    "--model": _MODEL_REMEDY,
    "--hf-repo": _MODEL_REMEDY,
    "--model-url": _MODEL_REMEDY,
    "--docker-repo": _MODEL_REMEDY,
    "--models-dir": _MODEL_REMEDY,
    "--models-preset": _MODEL_REMEDY,
    "--ctx-size": "Use tune's --ctx, which is per request.",
    "--kv-unified-per-slot": "Use tune's --ctx, which is per request.",
    "--parallel": "Use tune's --parallel, before the --.",
    "--kv-unified": "Use tune's --shared-ctx.",
    "--device": "Use tune's --gpus.",
    "--main-gpu": "Put that GPU first in tune's --gpus.",
    "--rpc": "Use tune's --rpc, before the --.",
    "--fit": "Remove it: trials state their placement, so that it cannot change at launch.",
    "--fit-target": "Use tune's --headroom or --vram-limit.",
    "--fit-ctx": "Use tune's --ctx.",
    "--spec-synth-len": "Remove it: it fakes the speed of drafting.",
    "--spec-synth-rates": "Remove it: it fakes the speed of drafting.",
    "--help": "Remove it.",
    "--version": "Remove it.",
    "--list-devices": "Remove it.",
}
OFF_FOR_ON = {"true": "false", "on": "off", "1": "0", "enabled": "disabled"}
"""The words that llama.cpp takes for on and for off, in flags, variables and presets alike."""
_REDUNDANT_FLAGS = {*(("--fit", off) for off in OFF_FOR_ON.values()), ("--main-gpu", "0")}
_DRAFT_FLAGS = {"--model-draft", "-devd", "-ngld"}
_DEFAULT_SLOTS = 4
_FLAG_PREFIXES = ("LLAMA_ARG_", "LLAMA_LOG_")
_SECRET = "it is a secret, so add it again when you serve"
_ROUTER_SETTINGS = {
    "--models-preset",
    "--models-dir",
    "LLAMA_ARG_MODELS_PRESET",
    "LLAMA_ARG_MODELS_DIR",
}
_FITTED = "what it would choose is worked out once, and stated as flags"


@dataclass(frozen=True)
class Dialect:
    """What the flags of llama.cpp, or of a fork of it, mean to tune."""

    knobs: KnobTable
    owned: Mapping[str, str]
    """The flags that tune sets itself or cannot allow, each with the remedy to show the user."""
    without_effect: frozenset[str]
    """The flags that change nothing once the context and the placement are stated."""
    never_searched: Mapping[str, str] = field(default_factory=dict)
    """The flags that every trial may have and no search space may vary, each with the remedy."""

    @cached_property
    def valued(self) -> dict[str, KnobSpec]:
        """The knobs, by each of their flags."""
        return {flag: knob for knob in self.knobs.specs.values() for flag in knob.flags}

    @cached_property
    def switches(self) -> dict[str, KnobSpec]:
        """The switches that stand for a knob's value, by each of their flags."""
        return {flag: knob for knob in self.knobs.shorthands.values() for flag in knob.flags}

    def arity(self, flag: str, following: Sequence[str]) -> int | None:
        """Return how many values a knob's flag takes, or None if the flag is not a knob's."""
        if flag in KNOBS.specs["flashAttn"].flags:  # Bare on old builds, with a value on new ones.
            return 1 if following and not re.match(r"-\D", following[0]) else 0
        if flag in self.valued:
            return 0 if self.valued[flag].is_switch else 1
        return 0 if flag in self.switches else None


MAINLINE = Dialect(KNOBS, _OWNED, frozenset({"--fit-target", "--fit-ctx", "--kv-unified-per-slot"}))


def sort_fixed_flags(
    words: Sequence[str],
    options: Options,
    listener: Listener,
    where: str = AFTER_DASHES,
    dialect: Dialect = MAINLINE,
) -> FixedFlags:
    """Sort a user's flags by what tune does with them. Raise BadInput for those that it owns.

    `where` says where the flags were written, for an error.
    """
    fixed = FixedFlags()
    for given in parse_flags(words, options, where, dialect):
        flag, values, spellings = given.name, given.values, given.spellings
        _check_value(given, where, dialect)
        if SERVING.port in spellings and not values[0].isdecimal():
            fixed.dropped[flag] = "its value is no number, so the server would not start with it"
            listener.warn(f"{flag} {where} is left out: {fixed.dropped[flag]}.")
        elif knob := dialect.valued.get(flag) or dialect.switches.get(flag):
            _pin(fixed.pins, knob, flag, values[0] if values else "on", where)
        elif "--model-draft" in spellings:
            fixed.draft = Path(values[0])
        elif spellings & SERVING.secrets:
            fixed.dropped[flag] = _SECRET
            listener.warn(
                f"{flag} is left out of the trials, the run's files and the final command. "
                "Add it again when you serve."
            )
        elif spellings & SERVING.not_measured:
            fixed.serving_flags += [flag, *_absolute_paths(values, options[flag])]
        elif (options[flag].flags[-1], *values) in _REDUNDANT_FLAGS:
            continue
        elif owned := spellings & dialect.owned.keys():
            raise BadInput(f"{flag} cannot follow --.", dialect.owned[min(owned)])
        else:
            _check_file(options[flag], values, where)
            fixed.flags += [flag, *_absolute_paths(values, options[flag])]
    if fixed.draft and "specType" not in fixed.pins:  # Newer builds may load it and not use it.
        path = fixed.draft.expanduser()  # If it is missing, --draft may yet replace it.
        kind = kind_of(read_model(path)) if path.exists() else DRAFT_MODEL
        _pin(fixed.pins, KNOBS.specs["specType"], "--spec-type", kind, where)
    return fixed


def fit_off(options: Options) -> list[str]:
    """Return the flags that keep the server from placing the model itself. A bare switch is off."""
    return ["--fit", "off"] if "--fit" in options and options["--fit"].arity else []


def is_tuned(flag: str, options: Options, dialect: Dialect = MAINLINE) -> bool:
    """Return True if any search may add, change or remove the flag."""
    if flag in dialect.valued:
        return not dialect.valued[flag].is_users
    spellings = options[flag].flags if flag in options else ()
    return flag in dialect.switches or not _DRAFT_FLAGS.isdisjoint(spellings)


def is_switch_knob(flag: str) -> bool:
    """Return True for a knob's flag that takes no value, whether or not this build has it."""
    return MAINLINE.arity(flag, ["value"]) == 0


def is_decided_by_final(flag: str, options: Options, dialect: Dialect = MAINLINE) -> bool:
    """Return True for a flag that tune sets or searches, so that its absence was measured too."""
    spellings = options[flag].flags
    return any(each in dialect.owned or is_tuned(each, options, dialect) for each in spellings)


def parse_flags(
    words: Sequence[str], options: Options, where: str = AFTER_DASHES, dialect: Dialect = MAINLINE
) -> list[Flag]:
    """Split words into flags, and raise BadInput unless each is known and has its values.

    A knob's flag is known even if this build lacks it, since tune can spell it another way.
    """
    flags = split_flags(words, options, dialect.arity)
    for flag in flags:
        if flag.name and flag.arity is None:
            raise BadInput(
                f"This llama-server has no flag {flag.name}.",
                did_you_mean(flag.name, options) + "tune's own options go before the --.",
            )
        if flag.arity is None or len(flag.values) > flag.arity:
            # The word itself is not repeated: it could be a key.
            raise BadInput(
                f"A word {f'after {flag.name}' if flag.name else where} is neither a flag nor "
                "a flag's value.",
                f"Give only llama-server's flags {where}, and quote any value that has spaces.",
            )
        if len(flag.values) < flag.arity:
            raise BadInput(f"{flag.name} {where} lacks its value.", "See llama-server --help.")
    return flags


def _check_value(flag: Flag, where: str, dialect: Dialect) -> None:
    if _has_foreign_value(flag, dialect):
        offered = flag.option.choices if flag.option else []
        remedy = f"This build offers {', '.join(offered)}." if offered else "Correct the value."
        cause = f"{flag.name} {where} cannot be {flag.values[0]!r}."
        raise BadInput(cause, did_you_mean(flag.values[0], offered) + remedy)


def _has_foreign_value(flag: Flag, dialect: Dialect) -> bool:
    """Return True if a flag's value is one that neither this build nor tune knows, as a fork's."""
    option, knob = flag.option, dialect.valued.get(flag.name)
    if not (option and len(flag.values) == 1):
        return False
    if knob and knob.choices:
        with contextlib.suppress(ValueError):
            parts = str(knob.parse(flag.values[0])).split(",")
            return not {*knob.choices, *option.choices, AUTO}.issuperset(parts)
    return "allowed values:" in option.text and flag.values[0] not in option.choices


def _pin(pins: Knobs, knob: KnobSpec, flag: str, text: str, where: str) -> None:
    """Add the value that a flag gives a knob to `pins`, merged with any earlier value."""
    try:
        value = knob.parse(text)
    except ValueError as error:
        raise BadInput(f"{flag} {where}: {error}.", "Correct the value.") from error
    if earlier := pins.get(knob.name):
        value = _combined(knob.name, earlier.values[0], value)
    pins[knob.name] = Knob(knob.name, (value,), f"the flags {where}")


def _combined(name: str, earlier: Value | None, later: Value) -> Value:
    """Return the value of a repeated knob. As in llama.cpp, the last wins unless they add up."""
    if name in ("overrideTensor", "specType"):
        return f"{earlier},{later}"
    return "mlock" if {earlier, later} == {"none", "mmap+mlock"} else later


def _check_file(option: Option, values: list[str], where: str) -> None:
    """Raise BadInput if the option names an input file that does not exist."""
    for path in values[0].split(",") if _names_an_input(option) else ():
        if not (Path(path).exists() or Path(values[0]).exists()):
            cause = f"{option.flags[-1]} {where} names {path}, which does not exist."
            raise BadInput(cause, path_hint(path) + "Check the path.")


def _names_an_input(option: Option) -> bool:
    is_file = re.fullmatch(r"FNAME|\w*FILE", option.placeholder)
    return bool(is_file) and "cache" not in option.flags[-1]


def _absolute_paths(values: list[str], option: Option) -> list[str]:
    """Return the values with paths made absolute, so that the command works from any folder."""
    if not option.takes_path:
        return values
    return [str(Path(v).absolute()) if v and Path(v).exists() else v for v in values]


def read_baseline(
    command: Command, options: Options, loaded: str | None = None, dialect: Dialect = MAINLINE
) -> LaunchFacts:
    """Return what the flags and LLAMA_ARG_ variables of the user's command say about the job.

    `loaded` is the model file that the command's server has reported, which needs no looking up.
    """
    baseline, env = LaunchFacts(), command.image_env | command.env
    words = [*_flags_from_env(env, options), *command.flags]
    try:
        words = without_downloads(
            words, command.whole_env, options, command.folder, command.container
        )
    except BadInput:
        if not loaded:
            raise
        words += ["-m", loaded]
    given = split_flags(words, options, dialect.arity)
    # An upgrade may have removed a flag. That fails the baseline, but its other flags still count.
    unknown = [each for each in given if each.name and each.arity is None]
    baseline.unknown = [each.words[0].partition("=")[0] for each in unknown]
    foreign = [each for each in given if _has_foreign_value(each, dialect)]
    baseline.unknown += [f"{each.name} {each.values[0]}" for each in foreign]
    unknown += foreign
    baseline.words = words_of_flags(unknown)
    known = words_of_flags(flag for flag in given if flag not in unknown)
    for each in parse_flags(known, options, IN_BASELINE, dialect):
        values = _as_counted(each, dialect) or _on_this_machine(each, command)
        if owned := each.spellings & dialect.owned.keys():
            _read_owned_flag(baseline, min(owned), each, values)
        else:
            baseline.flags += [each.name, *values]
        baseline.words += [each.name, *values]
        is_private = each.spellings & (SERVING.secrets | SERVING.not_measured)
        if each.option and len(values) == each.option.arity and not is_private:
            baseline.as_given += [each.name, *values]
    baseline.dropped |= _dropped_variables(command.env, options)
    baseline.is_whole = bool(command.program or baseline.model)
    baseline.starts_a_router = (
        baseline.is_whole and not baseline.model and "--models-dir" in options
    )
    if baseline.is_whole and baseline.slots is None and options["--parallel"].default == "-1":
        baseline.slots, baseline.shared_ctx = _DEFAULT_SLOTS, True
    if baseline.slot_limit and not baseline.total_ctx:  # The pool is sized to give each slot that.
        baseline.shared_ctx = False
    return baseline


def is_router(command: Command) -> bool:
    """Return True if the command names a router's presets or its folder of models."""
    named = {flag.name for flag in split_flags(command.flags)} | command.env.keys()
    return not named.isdisjoint(_ROUTER_SETTINGS)


def _as_counted(flag: Flag, dialect: Dialect) -> list[str]:
    """Return a knob's number as the server reads it, which is up to its first other character.

    99,99, written for two GPUs, is 99. Raise BadInput for 2k, which cannot mean 2.
    """
    is_number = flag.name in dialect.valued and flag.option and flag.option.placeholder == "N"
    if not (is_number and (match := re.fullmatch(r"(\d+)(,\1)+|\d+[kK]", "".join(flag.values)))):
        return []
    return [str(_parse_int(flag.name, match[1] or match[0], least=0))]


def _on_this_machine(flag: Flag, command: Command) -> list[str]:
    """Return a flag's values, with each path as tune sees it.

    Raise BadInput for a file that the trials need and only the container's image has.
    """
    if not (flag.option and flag.option.takes_path):
        return flag.values
    found = [command.host_path(value) if value else None for value in flag.values]
    is_needed = _names_an_input(flag.option) and flag.spellings.isdisjoint(SERVING.not_measured)
    if is_needed and any(flag.values) and not found[0]:
        raise BadInput(
            f"The baseline's {flag.name} {flag.values[0]} is in no folder that its container "
            "mounts, so tune cannot read it.",
            "Keep the file on this machine, and mount its folder.",
        )
    return [str(path or value) for path, value in zip(found, flag.values, strict=True)]


def _read_owned_flag(baseline: LaunchFacts, name: str, flag: Flag, values: list[str]) -> None:
    """Record in `baseline` a flag that tune sets itself, or why it is dropped."""
    match name:
        case "--model":
            baseline.model, baseline.model_as_written = Path(values[0]), flag.values[0]
        case "--ctx-size":
            baseline.total_ctx = _parse_int(flag.name, values[0], least=0)
        case "--kv-unified-per-slot":
            baseline.slot_limit = _parse_int(flag.name, values[0], least=0)
        case "--parallel":
            baseline.slots = max(0, _parse_int(flag.name, values[0], least=-1)) or None
        case "--kv-unified":
            baseline.shared_ctx = "no-" not in flag.name
        case "--device":
            baseline.devices = values[0]
        case "--main-gpu":
            baseline.main_gpu = _parse_int(flag.name, values[0], least=-1)
        case "--rpc":
            baseline.rpc = list(dict.fromkeys([*baseline.rpc, *_endpoints(values[0])]))
        case _:
            _read_dropped_flag(baseline, name, flag)


def _read_dropped_flag(baseline: LaunchFacts, name: str, flag: Flag) -> None:
    """Record why a flag is in no trial."""
    if name == "--fit-target":
        margins = re.split("[,/]", flag.values[0])
        baseline.fit_margins_mib = [_parse_int(flag.name, each, least=0) for each in margins]
    if (name, *flag.values) not in _REDUNDANT_FLAGS:
        baseline.dropped[flag.name] = _FITTED if "-fit" in name else "the trials do without it"


def _endpoints(text: str) -> list[str]:
    try:
        return parse_endpoints(text)
    except ValueError as error:
        raise BadInput(f"The baseline's --rpc: {error}.", "Correct the address.") from error


def _flags_from_env(env: Mapping[str, str], options: Options) -> list[str]:
    """Return the flags that the LLAMA_ARG_ variables in `env` stand for."""
    by_variable = {option.variable: option for option in options.values()}
    words = []
    for name, value in env.items():
        negated = name not in by_variable and name.startswith("LLAMA_ARG_NO_")
        option = by_variable.get(name.replace("_NO_", "_", 1) if negated else name)
        if not option or not name.startswith(_FLAG_PREFIXES):
            continue
        if option.arity:
            words += [option.flags[0], value]
            continue
        try:
            wanted = not negated and parse_switch(value)
        except ValueError:
            wanted = False
        opposite = [flag for flag in option.flags[1:] if flag.startswith("--no-")]
        positive = [flag for flag in option.flags if flag.startswith("--")]
        words += positive[:1] if wanted else [flag for flag in opposite if flag != positive[0]][:1]
    return words


def _dropped_variables(env: Mapping[str, str], options: Options) -> dict[str, str]:
    """Return the server's own variables that become no flag, each with the reason."""
    read = {option.variable for option in options.values()}
    unread = [name for name in env if not {name, name.replace("_NO_", "_", 1)} & read]
    dropped = {
        name: "this build does not read it" for name in unread if name.startswith(_FLAG_PREFIXES)
    }
    key = SERVING.variables[SERVING.key]
    return dropped | ({key: _SECRET} if key in env else {})


def _parse_int(flag: str, text: str, least: int) -> int:
    if not re.fullmatch(r"-?\d{1,10}", text):
        raise BadInput(
            f"The baseline's {flag} is {text!r}, which llama-server would misread.",
            "Write it in digits: the server takes 32k for 32.",
        )
    if int(text) < least:
        raise BadInput(
            f"The baseline's {flag} is {text}, which llama-server cannot run with.",
            f"Make it {least} or more.",
        )
    return int(text)
