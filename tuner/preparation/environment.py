"""Detects what a run works with: the server, the models and the hardware, as they are now."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from tuner.engines.base import Build, Engine, Model
from tuner.errors import BadInput
from tuner.gpu import find_cards
from tuner.gpu.card import Card
from tuner.gpu.matching import ServerView
from tuner.gpu.selection import select_gpus, with_rpc_devices
from tuner.preparation.baselines import Baseline
from tuner.preparation.changes import describe_hardware, stored_model, with_surroundings
from tuner.preparation.options import GpuChoice, ResolvedOptions, resolve_options
from tuner.preparation.request import Request
from tuner.progress import Listener
from tuner.records import Device, Gpu, Hardware, JobSpec, Launch, Manifest, RunSettings
from tuner.units import plural


@dataclass(frozen=True)
class Environment:
    """The server, models and hardware as they are now. A manifest is their stored description."""

    engine: Engine
    build: Build
    models: dict[str, Model]
    """The models, by path."""
    hardware: Hardware
    cards: dict[str, Card]
    """The machine's cards, by id."""
    variables: dict[str, str]
    """The servers' environment, with the masks that make them see the chosen GPUs."""

    def describe(self, manifest: Manifest) -> Manifest:
        """Return the manifest with this environment's server, hardware and fingerprints."""
        jobs = [
            job.model_copy(update={"fingerprint": model.fingerprint})
            if (model := self.models.get(job.path))
            else job
            for job in manifest.jobs
        ]
        now = {"server": self.build.server, "hardware": self.hardware, "jobs": jobs}
        return with_surroundings(manifest.model_copy(update=now))


class Inspection(NamedTuple):
    """A request that is ready to run, with the manifest of its new run."""

    options: ResolvedOptions
    environment: Environment
    manifest: Manifest


def detect_environment(
    engine: Engine,
    build: Build,
    variables: dict[str, str],
    specs: Sequence[JobSpec],
    choice: GpuChoice,
    listener: Listener,
) -> Environment:
    """Read the jobs' models and find the chosen GPUs, for a new run, a resume or a retune."""
    by_path = {spec.path: spec for spec in specs}
    models = {path: stored_model(engine, spec) for path, spec in by_path.items()}
    cards = {card.id: card for card in find_cards()}
    gpus, variables = _find_gpus(choice, engine.server_view(build), variables, cards, listener)
    return Environment(engine, build, models, describe_hardware(gpus), cards, variables)


def inspect_request(request: Request, baseline: Baseline, listener: Listener) -> Inspection:
    """Resolve a request and detect its environment."""
    options = resolve_options(request, baseline, listener)
    environment = detect_environment(
        options.engine, options.build, options.variables, options.specs, options.gpus, listener
    )
    return inspection_of(options, environment)


def inspection_of(options: ResolvedOptions, environment: Environment) -> Inspection:
    settings = options.settings
    if settings.seeks_largest_ctx and not (environment.hardware.gpus or settings.min_tps):
        raise BadInput(
            "--ctx max finds the largest context that stays on the GPUs, and this run has none.",
            "Add --min-tps X, for the largest that keeps that speed.",
        )
    masked_out = [name for name in options.variables if name not in environment.variables]
    launch = {"env": environment.variables, "unset_env": options.launch.unset_env + masked_out}
    manifest = Manifest(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        request=_with_limit_for_each(settings, environment.hardware.gpus),
        jobs=options.specs,
        launch=Launch.model_validate(dict(options.launch) | launch),
        server=options.build.server,
        hardware=environment.hardware,
    )
    return Inspection(options, environment, environment.describe(manifest))


def _find_gpus(
    choice: GpuChoice,
    view: ServerView,
    variables: dict[str, str],
    cards: dict[str, Card],
    listener: Listener,
) -> tuple[list[Gpu], dict[str, str]]:
    """Return the chosen GPUs, and the variables with the masks that make a server see them."""
    wanted = choice.wanted
    needs_devices = choice.rpc or (wanted and not isinstance(wanted, str))
    devices = view.devices(variables, choice.rpc) if needs_devices else []
    if not isinstance(wanted, str):
        present = _still_present(wanted, devices, cards)
        if [gpu.device.description for gpu in present] == [g.device.description for g in wanted]:
            return present, variables
        # A card has been replaced, or the build has another backend, so select GPUs by number.
        wanted = ",".join(gpu.device.name if gpu.device.rpc else str(gpu.number) for gpu in wanted)
    remote = [device for device in devices if device.rpc]
    select_local = partial(
        select_gpus,
        view=view,
        env=variables,
        cards=list(cards.values()),
        listener=Listener() if remote else listener,  # It would say that we tune on the CPU.
        server_order=choice.server_order,
    )
    gpus, variables = with_rpc_devices(wanted, remote, select_local)
    if choice.only is not None:
        gpus = gpus[choice.only :][:1] or gpus
    return gpus, variables


def _still_present(gpus: Sequence[Gpu], devices: list[Device], cards: Collection[str]) -> list[Gpu]:
    """Return those of the GPUs that the server still lists, with what each has free now."""
    by_name = {device.name: device for device in devices}
    return [
        gpu.model_copy(update={"device": by_name[gpu.device.name]})
        for gpu in gpus
        if gpu.device.name in by_name and gpu.card in (None, *cards)
    ]


def _with_limit_for_each(settings: RunSettings, gpus: Sequence[Gpu]) -> RunSettings:
    """Return the settings with one --vram-limit for each GPU, repeating a single figure."""
    if not (limits := settings.vram_limit_mib):
        return settings
    if not gpus or len(limits) not in (1, len(gpus)):
        raise BadInput(
            f"--vram-limit has {plural(len(limits), 'figure')} for {plural(len(gpus), 'GPU')}.",
            "Give one figure for all, or one for each GPU in the order of --gpus."
            if gpus
            else "Leave it out when tuning on the CPU.",
        )
    return settings.model_copy(update={"vram_limit_mib": limits * (len(gpus) // len(limits))})
