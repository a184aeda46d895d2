"""Sorting the user's vLLM flags by what tune does with them."""

import json
import os
import re
from collections.abc import Sequence

from tuner.engines.base import AFTER_DASHES, FixedFlags
from tuner.engines.vllm.catalog import find_model
from tuner.engines.vllm.environment import KEY
from tuner.engines.vllm.knobs import KNOBS, drafts_by_model
from tuner.engines.vllm.model import read_model
from tuner.engines.vllm.options import MODEL, SPECULATION, Setting, json_of, parse_flags
from tuner.errors import BadInput
from tuner.launches.command import Command
from tuner.launches.flags import Options, ServingFlags, split_flags
from tuner.progress import Listener
from tuner.records import Value
from tuner.space.knobs import AUTO, Knob

CONTEXT, CONFIG, ALIAS = "--max-model-len", "--config", "--served-model-name"
SERVING = ServingFlags(
    program="vllm",
    host="--host",
    port="--port",
    default_port=8000,
    log_file="--log-config-file",
    key="--api-key",
    key_file=None,
    prefix="--root-path",
    tls_key="--ssl-keyfile",
    tls_certificate="--ssl-certfile",
    devices="--device-ids",
    other_devices=frozenset(),
    rpc=None,
    models=frozenset({MODEL}),
    alias=frozenset({ALIAS}),
    secrets=frozenset({"--api-key", "--hf-token"}),
    takes_assignments="--lora-modules",
    logging=("--log", "--uvicorn-log", "--disable-log", "--enable-log", "--disable-uvicorn"),
    not_measured=frozenset(
        {
            *("--host", "--port", "--uds", "--root-path", "--middleware", "--max-logprobs"),
            *("--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs", "--ssl-cert-reqs"),
            *("--ssl-ciphers", "--enable-ssl-refresh", "--otlp-traces-endpoint"),
            *("--collect-detailed-traces", "--kv-events-config", "--log-level", "--logging-config"),
            *("--log-config-file", "--uvicorn-log-level", "--disable-uvicorn-access-log"),
            *("--disable-log-stats", "--disable-log-requests", "--enable-log-requests"),
            *("--enable-log-outputs", "--enable-prompt-tokens-details"),
        }
    ),
    variables={"--api-key": KEY},
)
SECRET = "it is a secret, so add it again when you serve"
_OWNED = {
    MODEL: "Give the model to --model, before the --.",
    CONTEXT: "Use tune's --ctx.",
    SERVING.devices: "Use tune's --gpus.",
    "--help": "Remove it.",
}
_ELSEWHERE = {
    *("--headless", "--grpc", "--nnodes", "--master-addr", "--data-parallel-address"),
    *("--data-parallel-rank", "--kv-transfer-config", "--ec-transfer-config"),
}
"""The flags of a server that is one part of several, or that has no HTTP API."""
SOCKET = "--uds"
_NAME_A_PATH = ("-path", "-dir", "-modules", SOCKET)
"""How the flags end whose value is a path even if it is a bare word."""
_HOLDS_A_SECRET = re.compile(r'(?i)"\w*(secret|password|(access|api)_key)\w*" *:|://[^/@]*:[^/@]*@')
_KNOB_OF = {flag: spec for spec in KNOBS.specs.values() for flag in spec.flags}


def sort_fixed_flags(
    words: Sequence[str], options: Options, listener: Listener, where: str = AFTER_DASHES
) -> FixedFlags:
    """Sort a user's flags by what tune does with them. `where` they were is for an error."""
    fixed, here = FixedFlags(), Command(None, [])
    for given in parse_flags(words, options, where):
        flag = options[given.flag].flags[0]
        _check_is_allowed(given, where)
        if flag == SPECULATION:
            _pin_drafting(fixed, given, where)
        elif spec := _KNOB_OF.get(flag):
            _pin(fixed, spec.name, given.values[0] if given.values else flag == given.flag, where)
        elif flag == CONFIG:
            fixed.dropped[flag] = "its settings are stated as flags"
        elif flag in SERVING.secrets:
            fixed.dropped[flag] = SECRET
            listener.warn(f"{flag} is in no trial, file or final command: {SECRET}.")
        elif flag in SERVING.not_measured:
            fixed.serving_flags += on_this_machine(given, here).words
        else:
            fixed.flags += on_this_machine(given, here).words
    return fixed


def on_this_machine(setting: Setting, command: Command) -> Setting:
    """Return the setting with each value that names a file as an absolute path of tune's."""

    def located(value: str) -> str:
        written = re.sub(r"^[\w.-]+=", "", value)  # An adapter is NAME=PATH.
        is_path = setting.flag.endswith(_NAME_A_PATH)
        path = command.host_path(written) if is_path or {"/", "."} & set(written) else None
        found = path and (os.path.exists(path) or setting.flag == SOCKET)  # noqa: PTH110
        return value.removesuffix(written) + os.path.normpath(str(path)) if found else value

    is_a_name = setting.flag in (ALIAS, SERVING.prefix)
    return setting if is_a_name else Setting(setting.flag, list(map(located, setting.values)))


def value_in(words: Sequence[str], flag: str) -> str | None:
    """Return the value of a flag in words that `sort_fixed_flags` has written."""
    return next((f.values[0] for f in split_flags(words) if f.name == flag and f.values), None)


def is_tuned(flag: str, options: Options) -> bool:
    """Return True if any search may change the flag. The model, which has none, counts too."""
    option = options.get(flag)
    return not flag or bool(option and _KNOB_OF.keys() & option.flags)


def is_decided_by_final(flag: str, options: Options) -> bool:
    return flag in _OWNED or is_tuned(flag, options)


def extends_context(flags: Sequence[str]) -> bool:
    return "--hf-overrides" in flags


def _check_is_allowed(given: Setting, where: str) -> None:
    if given.flag in _OWNED or (given.flag == CONFIG and where == AFTER_DASHES):
        remedy = _OWNED.get(given.flag, "Give it in a --baseline, or write its settings as flags.")
        raise BadInput(f"{given.flag} cannot follow --.", remedy)
    if given.flag not in SERVING.secrets and any(map(_HOLDS_A_SECRET.search, given.values)):
        raise BadInput(
            f"{given.flag} {where} seems to hold a secret, and tune saves every flag.",
            "Give the secret in an environment variable, or leave the flag out while you tune.",
        )
    if given.flag in _ELSEWHERE or (given.flag.endswith("-backend") and given.values == ["ray"]):
        raise BadInput(
            f"{given.flag} {where} is for a server that is not one HTTP server on this machine.",
            "Leave it out: tune keeps every trial on loopback.",
        )


def _pin(fixed: FixedFlags, name: str, given: object, where: str) -> None:
    spec = KNOBS.specs[name]
    try:
        value: Value = spec.parse(str(given))
    except ValueError as error:
        raise BadInput(f"{spec.flags[0]} {where}: {error}.", "Correct the value.") from error
    fixed.pins[name] = Knob(name, (None if value == AUTO else value,), f"the flags {where}")


def _pin_drafting(fixed: FixedFlags, given: Setting, where: str) -> None:
    """Divide a speculative config into its method, its length, its model and the rest."""
    rest = json_of(given, where)
    model, tokens = rest.pop("model", None), rest.pop("num_speculative_tokens", None)
    method = rest.pop("method", None)
    if model and drafts_by_model(model):
        fixed.draft = find_model(str(model), Command(None, []))
    method = method or (read_model(fixed.draft).draft_method if fixed.draft else model)
    if not method:
        raise BadInput(f"{SPECULATION} {where} has no method and no model.", "Give it one.")
    _pin(fixed, "specMethod", method, where)
    if tokens:
        _pin(fixed, "specTokens", tokens, where)
    if rest:
        _pin(fixed, "specOptions", json.dumps({"method": method, **rest}), where)
