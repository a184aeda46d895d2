"""Reading the user's flags and variables as the fork reads them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tuner.engines import llamacpp
from tuner.engines.base import AFTER_DASHES, Build, FixedFlags, LaunchFacts, Model
from tuner.engines.ik.drafts import without_stages
from tuner.engines.ik.help import VARIABLES
from tuner.engines.ik.knobs import KNOBS
from tuner.engines.llamacpp.build import no_log_file
from tuner.engines.llamacpp.flags import MAINLINE, Dialect
from tuner.errors import BadInput
from tuner.launches.command import Command
from tuner.launches.flags import Flag, Options, split_flags, words_of_flags
from tuner.progress import Listener
from tuner.records import Serves
from tuner.space.knobs import Knob

SERVING = replace(
    llamacpp.SERVING,
    takes_assignments=rf"{llamacpp.SERVING.takes_assignments}|-okv|-cuda|--cuda-params|--spec-type",
    # No variable stands in for a flag. The fork reads none for a key, and its LLAMA_ARG_HOST beats
    # --host, so an image's must be unset like any other.
    variables=dict.fromkeys(llamacpp.SERVING.variables, ""),
)
_MARGINS = frozenset({"--fit-margin", "--gpu-fit-margin"})
_CHANGES_ANSWERS = ("--smart-expert-reduction", "--grouped-expert-routing", "--dsa", "--dsa-top-k")
DIALECT = Dialect(
    knobs=KNOBS,
    owned={
        **MAINLINE.owned,
        **dict.fromkeys(_MARGINS, MAINLINE.owned["--fit-target"]),
        "--dry-run": "Remove it: the server would load no weights.",
    },
    without_effect=_MARGINS,
    never_searched=dict.fromkeys(
        _CHANGES_ANSWERS,
        "It changes the model's answers. To have it in every trial, give it after --.",
    ),
)
_DOWNLOADS = {"--hf-repo", "--hf-file", "--model-url"}


def sort_fixed_flags(
    words: Sequence[str], options: Options, listener: Listener, where: str = AFTER_DASHES
) -> FixedFlags:
    """Sort a user's flags by what tune does with them. A stage of drafting is several knobs."""
    plain, settings = without_stages(words, options)
    fixed = llamacpp.sort_fixed_flags(plain, options, listener, where, DIALECT)
    if settings:
        fixed.pins["specOptions"] = Knob("specOptions", (settings,), f"the flags {where}")
    return fixed


def read_baseline(command: Command, options: Options, loaded: str | None = None) -> LaunchFacts:
    """Return what the user's command says about the job. Its variables override its flags."""
    flags = split_flags(command.flags, options, DIALECT.arity)
    for name, value in (command.image_env | command.env).items():
        if (flag := VARIABLES.get(name, "")) in options:
            flags = [each for each in flags if flag not in each.spellings]
            flags += split_flags(_words_for(flag, value, options), options)
    fitting = [flag for flag in flags if flag.spellings & {"--fit", *_MARGINS}]
    flags = [flag for flag in flags if flag not in fitting]
    plain = replace(
        command,
        flags=_without_downloads(flags, loaded),
        env={name: value for name, value in command.env.items() if name not in VARIABLES},
        image_env={},
    )
    facts = llamacpp.read_baseline(plain, options, loaded, DIALECT)
    facts.slots = facts.slots or (1 if facts.is_whole else None)
    facts.words += words_of_flags(fitting)
    facts.as_given += words_of_flags(flag for flag in fitting if flag.is_accepted)
    facts.as_given += no_log_file(options)
    facts.dropped |= {flag.name: "tune places the model itself" for flag in fitting}
    return facts


def _words_for(flag: str, value: str, options: Options) -> list[str]:
    """Return the flag that a variable amounts to. Only 1 and true are on: even `on` is off."""
    is_on = value in ("1", "true")
    if flag == "--flash-attn":
        return [flag, "on" if is_on else "off"]
    if options[flag].arity:
        return [flag, value]
    return [flag] if is_on != flag.startswith("--no-") else []


def _without_downloads(flags: Sequence[Flag], loaded: str | None) -> list[str]:
    """Return the flags with the model named by its file. Raise BadInput if that is unknown."""
    kept = [flag for flag in flags if flag.spellings.isdisjoint(_DOWNLOADS)]
    if len(kept) == len(flags) or any("--model" in flag.spellings for flag in kept):
        return words_of_flags(kept)
    if not loaded:
        raise BadInput(
            "The baseline downloads its model, and tune does not look in ik_llama.cpp's cache.",
            "Name the file with -m. Or, if that server is running now, give --baseline running.",
        )
    return [*words_of_flags(kept), "-m", loaded]


def slot_context(facts: LaunchFacts, model: Model, build: Build, env: Mapping[str, str]) -> int:
    """Return the context of one request. The fork neither fits nor cuts it."""
    return (facts.total_ctx or model.context_length) // (facts.slots or 1)


def flags_to_serve(kind: Serves, flags: Sequence[str]) -> list[str]:
    if kind is not Serves.COMPLETIONS:
        raise BadInput(
            "tune cannot tune embedding or reranking on ik_llama.cpp.",
            "Give --server a build of llama.cpp.",
        )
    return []


def config_files() -> dict[str, Path]:
    """Return nothing, since the fork reads no config.ini."""
    return {}


def config_file_overrides(listener: Listener) -> dict[str, str]:
    return {}
