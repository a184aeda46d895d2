"""Writing each model's FINAL back into the config that it came from."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.engines import engine_of, served
from tuner.engines.base import Build
from tuner.errors import BadInput
from tuner.gpu import find_cards, mask_variables
from tuner.gpu.matching import match_cards
from tuner.launchers.run_line import inner_command
from tuner.launches.command import Command
from tuner.launches.config import FlagChange, Unmergeable
from tuner.launches.flags import split_flags, words_of_flags
from tuner.launches.unit import unit_variables
from tuner.preparation.configs import edit_config, read_config
from tuner.records import ConfigFormat, ConfigModel, Final
from tuner.report.logs import redacted_text
from tuner.services.overlay import build_of
from tuner.store.config_run import ConfigRun
from tuner.store.stored import StoredRun
from tuner.text import MAX_CONFIG_BYTES, read_text


@dataclass(frozen=True)
class WriteBack:
    """A config's text before and after FINAL was written into it."""

    path: Path
    before: str
    after: str
    written: list[str]
    """The models whose entries now are FINAL."""
    notes: list[str]

    @property
    def diff(self) -> str:
        """The changed lines, without any key that they hold."""
        before, after = (text.splitlines() for text in (self.before, self.after))
        lines = difflib.unified_diff(
            before, after, str(self.path), str(self.path), n=0, lineterm=""
        )
        return "\n".join(map(redacted_text, lines))


def stored_launcher(run: ConfigRun) -> Command:
    """Return the command of llama-swap or the router, as it was when the run began."""
    manifest = run.manifest
    program = manifest.format if manifest.format is ConfigFormat.LLAMA_SWAP else None
    env = manifest.env | (unit_variables(manifest.unit) if manifest.unit else {})
    return Command(program, manifest.flags, env, Path(manifest.folder))


def write_back(
    run: ConfigRun, launcher: Command, path: Path, models: Sequence[ConfigModel]
) -> WriteBack:
    """Return the config in `path` with these models' FINALs. One that cannot go in gets a note."""
    read_text(path, MAX_CONFIG_BYTES)  # This refuses what is not text.
    try:
        before = after = path.read_bytes().decode()
    except UnicodeDecodeError as error:
        raise BadInput(
            f"{path} is UTF-16, which tune does not edit.", "Save it as UTF-8."
        ) from error
    written, notes = [], []
    for model in models:
        own = run.run_of(model)
        try:
            if not (finals := own.finals()):
                raise Unmergeable("it has no FINAL")
            after, more = _Entry(own, finals[0], model, launcher).written_into(after)
            written.append(model.name)
            notes += more
        except Unmergeable as reason:
            notes.append(f"{model.name} is left as it is, because {reason}.")
        except BadInput as error:
            notes.append(f"{model.name} is left as it is. {error}")
    if not written:
        raise BadInput(
            "\n".join([f"Nothing can be written to {path}.", *notes]), "Mend that, or tune again."
        )
    return WriteBack(path, before, after, written, notes)


class _Entry:
    """One model's entry, and the FINAL that it is to become."""

    def __init__(self, run: StoredRun, final: Final, model: ConfigModel, launcher: Command) -> None:
        self._run, self._final, self._model, self._launcher = run, final, model, launcher
        self._engine, self._job = engine_of(run.manifest), run.manifest.jobs[0]
        self._build: Build = build_of(run, final, launcher.env)

    def written_into(self, text: str) -> tuple[str, list[str]]:
        """Return the text with the entry changed, and notes. The edit is checked by reading it."""
        name, options = self._model.name, self._build.options
        change, others = self._change(text)
        if change.set or change.remove or change.env:
            text = edit_config(self._engine, self._launcher, text, name, change, options)
            left, _ = self._change(text)
            if flags := [*(flag.name for flag in left.set), *left.remove, *left.env]:
                raise Unmergeable(f"its {', '.join(flags)} comes from outside the entry")
        differ = f"{name} keeps its own {', '.join(others)}, which FINAL was not measured with."
        return text, [differ] if others else []

    def _change(self, text: str) -> tuple[FlagChange, list[str]]:
        """Return what the entry lacks of FINAL, and the flags that differ but are not tuned."""
        engine, options, command = self._engine, self._build.options, self._command(text)
        facts, settings = engine.read_baseline(command, options), self._run.manifest.request
        sizes = (self._model.stated_size, (settings.total_ctx(self._job.ctx), settings.parallel))
        model = engine.read_model(facts.model or Path(self._job.path))
        if str(model.path) != self._job.path or (facts.total_ctx, facts.slots) not in sizes:
            raise Unmergeable("its model, context or slots have changed since it was tuned")
        knobs = self._run.knobs(self._job, engine.KNOBS)
        change, others = engine.flag_change(
            facts.words, self._flags(command), engine.KNOBS.own_flags(knobs), model, options
        )
        # The variable of a built-in knob that no trial has set is left as the user has it.
        tried = {name for trial in self._run.trials for name in trial.params}
        stated = [knob for knob in knobs.values() if knob.is_own or knob.name in tried]
        names = filter(None, map(engine.KNOBS.variable_of, stated))
        variables = {name: self._final.env.get(name) for name in names}
        if unset := [name for name in variables if variables[name] is None and name in command.env]:
            raise Unmergeable(
                f"FINAL runs without {', '.join(unset)}, which tune cannot unset there"
            )
        env = {k: value for k, value in variables.items() if value and command.env.get(k) != value}
        if command.container:
            inside = inner_command(command.container, ["", *words_of_flags(change.set)])
            if inside.mounts:
                raise Unmergeable(f"its container does not mount {inside.mounts[0].source}")
            change = replace(change, set=split_flags(inside.argv[1:], options))
        return replace(change, env=env), others

    def _command(self, text: str) -> Command:
        """Return the command that the text gives the model now."""
        config = read_config(self._engine, self._launcher, lambda: self._build.options, text)
        entries = {entry.name: entry for entry in (config.entries if config else [])}
        if not (entry := entries.get(self._model.name)):
            raise Unmergeable("the file no longer has it")
        if not entry.command:
            raise Unmergeable(f"it can no longer be read. {re.sub(r'[.]$', '', str(entry.fault))}")
        return entry.command

    def _flags(self, command: Command) -> list[str]:
        """Return FINAL's flags, with each GPU named as the entry's own variables make it."""
        manifest = self._run.manifest
        measured = list(served(self._final, manifest).measured)
        if any(command.env.get(name) != self._final.env.get(name) for name in mask_variables()):
            view, gpus = self._engine.server_view(self._build), manifest.hardware.gpus
            matches = match_cards(view, command.env, find_cards()) if gpus else []
            names = {match.card.id: match.device.name for match in matches if match.card}
            local = [gpu for gpu in gpus if not gpu.device.rpc]
            if any(gpu.card not in names for gpu in local):
                raise Unmergeable("its variables hide a GPU that FINAL uses")
            renamed = {gpu.device.name: names[str(gpu.card)] for gpu in local}
            measured = self._engine.on_other_devices(measured, renamed)
        return measured[len(self._build.server.command) :]
