"""Tuning a config of many models: a run for each model, all in one folder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from tuner.engines import default_engine
from tuner.errors import BadInput, TuneError
from tuner.execution.start import (
    freed_hardware,
    jobs_of,
    new_folder,
    observed,
    run_path,
    tune_part,
)
from tuner.launches.flags import split_flags, words_of_flags
from tuner.preparation.baselines import ConfigBaseline
from tuner.preparation.environment import Inspection, inspect_request
from tuner.preparation.request import Request, RunningOptions
from tuner.preparation.sharing import vram_shares
from tuner.progress import Listener
from tuner.records import ConfigManifest, ConfigModel, Launch
from tuner.records.secrets import SECRET_NAME
from tuner.report.page import write_report
from tuner.store.config_run import ConfigRun, folder_name
from tuner.store.files import write_record
from tuner.store.stored import CONFIG_MANIFEST


def tune_config(
    request: Request, source: ConfigBaseline, listener: Listener
) -> tuple[Path, dict[str, TuneError]]:
    """Tune a config's models, and return the run's folder and the failures by model.

    Every model's run is created before any is tuned, so that a stopped run resumes with them all.
    """
    entries, baselines = _Entries(request, source, listener), source.baselines()
    with freed_hardware(request, source.launcher, entries.inspect, listener):
        for name, inspection in entries.found.items():
            entries.found[name] = observed(entries.request, baselines[name], inspection, listener)
        inspections = entries.within_shares()
        run = _create(run_path(request, source.config.path.stem), entries, inspections)
        launches = [inspection.manifest.launch for inspection in inspections.values()]
        return run.path, tune_each(run, request.running, listener, launches)


def inspect_config(
    request: Request, source: ConfigBaseline, listener: Listener
) -> tuple[list[Inspection], dict[str, str]]:
    """Return the inspection of each model that would be tuned, and why each other would not be."""
    entries = _Entries(request, source, listener)
    entries.inspect()
    return list(entries.within_shares().values()), entries.skipped


def tune_each(
    config: ConfigRun,
    running: RunningOptions,
    listener: Listener,
    launches: Sequence[Launch] = (),
    more_trials: int | None = None,
) -> dict[str, TuneError]:
    """Tune each model that has work left, and return the failures. None stops the others."""
    failures: dict[str, TuneError] = {}
    for stored, launch in zip_longest(config.runs, launches):
        failures |= tune_part(config.path, stored, running, listener, launch, more_trials)
    write_report(config.path, listener)
    return failures


class _Entries:
    """The entries of a config that --only picks, and those that are loaded beside them."""

    def __init__(self, request: Request, source: ConfigBaseline, listener: Listener) -> None:
        if request.models or request.search.drafts or request.goal.reference:
            raise BadInput(
                f"{source.config.path} names its own models, "
                "so --model, --draft and --reference do not apply.",
                "Leave them out. --only NAME picks some of its models.",
            )
        if request.ladder.seeks_largest_ctx:
            raise BadInput(
                f"--ctx max is for one launch, and {source.config.path} has many.",
                "Give --baseline one entry's command, or --model its file.",
            )
        if request.hardware.other_servers:
            raise BadInput(
                f"Builds are compared on one launch, and {source.config.path} has many.",
                "Give one --server, or give --baseline one entry's command.",
            )
        self.source = source
        self.chosen = source.chosen(request.goal.only)
        time_s = request.search.time_s and request.search.time_s / len(self.chosen)
        self.request = replace(request, search=replace(request.search, time_s=time_s))
        self.listener = listener
        self.found: dict[str, Inspection] = {}
        self.skipped: dict[str, str] = {}

    def inspect(self) -> list[Inspection]:
        """Inspect each entry, and note why one cannot be run. Raise BadInput if none can."""
        config, baselines = self.source.config, self.source.baselines()
        company = [group for group in config.together if not group.isdisjoint(self.chosen)]
        wanted = set(self.chosen).union(*company)
        self.found, faults = {}, {}
        for entry in (entry for entry in config.entries if entry.name in wanted):
            if not entry.command:
                faults[entry.name] = str(entry.fault)
                continue
            for note in entry.command.notes:
                if note not in self.source.launcher.command.notes:
                    self.listener.warn(f"{entry.name}: {note}")
            try:
                self.found[entry.name] = inspect_request(
                    self.request, baselines[entry.name], self.listener
                )
            except BadInput as error:
                faults[entry.name] = str(error)
        self.skipped = {name: fault for name, fault in faults.items() if name in self.chosen}
        if len(self.skipped) == len(self.chosen):
            raise BadInput(
                "\n".join(
                    [f"No model of {config.path} can be tuned.", *map(": ".join, faults.items())]
                ),
                "Mend an entry, or tune a server that is up with --baseline running.",
            )
        if unknown := sorted(faults.keys() & set().union(*company)):
            self.listener.warn(
                f"Other models are loaded together with {', '.join(unknown)}, whose VRAM tune "
                "cannot plan. Leave room with --headroom."
            )
        return list(self.found.values())

    def within_shares(self) -> dict[str, Inspection]:
        """Return the inspections of the chosen entries, each limited to its share of the VRAM."""
        together = self.source.config.together
        jobs = {
            name: jobs_of(inspection, None, Listener())[0]
            for name, inspection in self.found.items()
            if inspection.manifest.hardware.gpus and any(name in group for group in together)
        }
        shares = vram_shares(jobs, together)
        return {
            name: self._limited(inspection, name, shares[name]) if name in shares else inspection
            for name, inspection in self.found.items()
            if name in self.chosen
        }

    def _limited(self, inspection: Inspection, name: str, limits: list[int]) -> Inspection:
        mib = " + ".join(map(str, limits))
        self.listener.say(f"{name} is loaded with other models, so it may use {mib} MiB of VRAM.")
        settings = inspection.manifest.request.model_copy(update={"vram_limit_mib": limits})
        return inspection._replace(
            manifest=inspection.manifest.model_copy(update={"request": settings})
        )


def _create(path: Path, entries: _Entries, inspections: Mapping[str, Inspection]) -> ConfigRun:
    """Create the models' run folders, and last the manifest that lists them."""
    models: list[ConfigModel] = []
    for name, inspection in inspections.items():
        folder, facts = (
            folder_name(name, [each.folder for each in models]),
            inspection.options.facts,
        )
        with new_folder(path / folder, inspection, None, entries.listener):
            models.append(
                ConfigModel(name=name, folder=folder, stated_size=(facts.total_ctx, facts.slots))
            )
    engine, config, launcher = default_engine(), entries.source.config, entries.source.launcher
    flags, env = split_flags(launcher.command.flags), launcher.command.env
    manifest = ConfigManifest(
        format=config.format,
        path=str(config.path.absolute()),
        unit=launcher.unit,
        flags=words_of_flags(flag for flag in flags if flag.name not in engine.SERVING.secrets),
        env={
            k: v for k, v in env.items() if engine.affects_server(k) and not SECRET_NAME.search(k)
        },
        folder=str(launcher.command.folder.absolute()),
        models=models,
        skipped=entries.skipped,
    )
    write_record(path / CONFIG_MANIFEST, manifest)
    return ConfigRun(path, manifest)
