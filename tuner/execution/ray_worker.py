"""What runs on a Ray worker: a check that it is like the driver's machine, and then its trials."""

import contextlib
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import ray

from tuner import __version__, system
from tuner.engines import engine_of
from tuner.engines.base import Build
from tuner.errors import BadInput, TuneError
from tuner.execution.trial import TrialRunner
from tuner.gpu import find_cards, mask_variables, nvidia
from tuner.gpu.card import Card
from tuner.gpu.memory import Meter
from tuner.gpu.occupancy import check_gpus_idle, claim_gpus
from tuner.gpu.selection import select_gpus
from tuner.launches.variables import launch_variables
from tuner.preparation.changes import find_changes, server_has_changed
from tuner.preparation.servers import stored_program
from tuner.progress import Listener, Notices
from tuner.records import Gpu, Hardware, Manifest, Progress, Server, Trial, TrialSpec, VramPeak
from tuner.records.secrets import without_variables
from tuner.store.files import read_trial_log, trial_log_path
from tuner.workloads.tasks import Task

_MOST_SHORTFALL_MIB = 512


class Incompatible(Exception):
    """A worker's hardware differs or is in use. That is normal in a cluster, so it is left out."""


class Mismatch(Exception):
    """A worker's files differ from the driver's. That is a mistake for the user to fix."""


def _check_host(hardware: Hardware) -> None:
    """Raise Incompatible if this host's CPU or NVIDIA driver differs from the run's."""
    cpu, threads, driver = system.cpu_name(), system.usable_threads(), nvidia.driver_version()
    if (cpu, threads) != (hardware.cpu, hardware.threads):
        raise Incompatible(f"its CPU is {cpu} with {threads} threads")
    if hardware.gpus and driver != hardware.driver:
        raise Incompatible(
            f"its NVIDIA driver is {driver or 'missing'}, not {hardware.driver or 'none'}"
        )


def _checked_build(manifest: Manifest) -> Build:
    """Return this worker's build, having checked every file that a trial reads."""
    engine, program = engine_of(manifest), manifest.server.command[0]
    paths = (path for job in manifest.jobs for path in (job.path, *job.draft_paths))
    if missing := [path for path in (program, *paths) if not Path(path).exists()]:
        raise Mismatch(f"{missing[0]} is missing")
    try:
        variables = launch_variables(manifest.launch)
        build = stored_program(engine, manifest.server).inspect(engine, variables)
        changed = find_changes(manifest, hardware=False)
    except TuneError as error:
        raise Mismatch(error.cause.rstrip(".")) from error
    if changed:
        raise Mismatch(f"{changed[0]} is not the same as here")
    return build


def _matching_gpus(
    manifest: Manifest, group: Sequence[str], build: Build, cards: Sequence[Card]
) -> tuple[list[Gpu], dict[str, str]]:
    """Return the group's GPUs in the order of the run's, and the variables that select them."""
    wanted, variables = manifest.hardware.gpus, launch_variables(manifest.launch)

    def select(words: Sequence[str]) -> tuple[list[Gpu], dict[str, str]]:
        try:
            return select_gpus(
                ",".join(words) or "none",
                engine_of(manifest).server_view(build),
                variables,
                cards,
                Listener(),
            )
        except BadInput as error:
            raise Incompatible(error.cause.rstrip(".")) from error

    gpus, env = select(group)
    order = in_order_of(wanted, dict(zip(group, gpus, strict=True)))
    if wanted and not order:
        raise Incompatible(f"it has {', '.join(gpu.device.description for gpu in gpus)}")
    if order != list(group):
        gpus, env = select(order)
    for ours, theirs in zip(gpus, wanted, strict=True):
        if (less := theirs.device.free_mib - ours.device.free_mib) > _MOST_SHORTFALL_MIB:
            raise Incompatible(f"GPU {ours.number} has {less} MiB less free")
    return gpus, env


def in_order_of(wanted: Sequence[Gpu], offered: Mapping[str, Gpu]) -> list[str]:
    """Return the key of a matching offered GPU for each wanted one, or [] if any has no match."""
    chosen: list[str] = []
    for gpu in wanted:
        alike = (key for key, other in offered.items() if _kind(other) == _kind(gpu))
        if (key := next((key for key in alike if key not in chosen), None)) is None:
            return []
        chosen.append(key)
    return chosen


def _kind(gpu: Gpu) -> tuple[str, str, int]:
    return gpu.device.backend, gpu.device.description, round(gpu.device.total_mib / 1024)


@dataclass(frozen=True)
class Capacity:
    """A worker's GPUs and free memory, and the warnings from checking them."""

    numbers: list[int]
    """The GPUs' numbers, as the vendor's tool shows them on the worker."""
    free_mib: list[int]
    ram_mib: int
    notices: list[str]


@dataclass(frozen=True)
class TrialOutput:
    """What a worker sends back from a trial."""

    trial: Trial
    log: str
    notices: list[str]


@dataclass
class _LiveTrial(Notices):
    """A running trial's state, shared by its thread and the thread that answers the driver."""

    lines: list[str] = field(default_factory=list)
    latest: tuple[Progress, Sequence[VramPeak]] | None = None
    reason_to_stop: str | None = None

    def trial_running(self, spec: TrialSpec, progress: Progress, vram: Sequence[VramPeak]) -> None:
        self.latest = progress, vram


@dataclass(frozen=True)
class _LocalSetup:
    """This worker's own server and GPUs, which stand in for those in the run's manifest."""

    server: Server
    gpus: list[Gpu]
    cards: dict[str, Card]
    masks: dict[str, str]


class WorkerActor:
    """The Ray actor that runs trials on one group of GPUs, or on a whole host."""

    def __init__(self) -> None:
        self._claims = contextlib.ExitStack()
        self._local: _LocalSetup | None = None
        self._live: dict[int, _LiveTrial] = {}

    def version(self) -> str:
        return __version__

    def join(
        self, manifest: Manifest, group: Sequence[str] | None, allow_busy: bool
    ) -> Capacity | Incompatible | Mismatch:
        """Check this worker and claim its GPUs. Return its capacity, or why it cannot be used.

        Without a `group`, the worker takes the GPUs that Ray has given it.
        """
        notices, cards = Notices(), {card.id: card for card in find_cards()}
        group = [str(each) for each in ray.get_gpu_ids()] if group is None else group
        try:
            _check_host(manifest.hardware)
            build = _checked_build(manifest)
            gpus, env = _matching_gpus(manifest, group, build, list(cards.values()))
            self._claims.enter_context(claim_gpus(gpus, notices, allow_busy=allow_busy))
            check_gpus_idle(gpus, cards, notices, allow_busy=allow_busy)
        except (Incompatible, Mismatch) as error:
            return error
        except BadInput as busy:
            return Incompatible(busy.cause.rstrip("."))
        # Trials go by the run's own numbers, so that all workers' figures line up.
        pairs = zip(gpus, manifest.hardware.gpus, strict=True)
        renumbered = [ours.model_copy(update={"number": theirs.number}) for ours, theirs in pairs]
        masks = {name: text for name, text in env.items() if name in mask_variables()}
        self._local = _LocalSetup(build.server, renumbered, cards, masks)
        free_mib = [Meter(gpu, cards.get(gpu.card or "")).free_mib for gpu in gpus]
        numbers = [gpu.number for gpu in gpus]
        return Capacity(numbers, free_mib, system.available_ram_mib(), [*notices.warnings])

    def run(self, runner: TrialRunner, spec: TrialSpec, task: Task) -> TrialOutput:
        """Run a trial on this worker's own GPUs, which stand in for those of the driver."""
        local, manifest = self._local, runner.engine.manifest
        engine = engine_of(manifest)
        assert local
        if server_has_changed(engine, local.server):
            raise Mismatch(f"its {local.server.command[0]} has changed")
        live = self._live.setdefault(spec.id, _LiveTrial())
        pairs = zip(manifest.hardware.gpus, local.gpus, strict=True)
        names = {theirs.device.name: ours.device.name for theirs, ours in pairs}
        command = engine.on_other_devices(spec.command, names)
        env = without_variables(spec.env, mask_variables()) | local.masks
        spec = spec.model_copy(update={"command": command, "env": env})
        hardware = manifest.hardware.model_copy(update={"gpus": local.gpus})
        job = replace(runner.engine, manifest=manifest.model_copy(update={"hardware": hardware}))
        with tempfile.TemporaryDirectory() as folder:
            runner = replace(
                runner, engine=job, cards=local.cards, logs_folder=Path(folder), listener=live
            )
            trial = runner.run(spec, task, lambda _: live.reason_to_stop)
            return TrialOutput(
                trial, read_trial_log(trial_log_path(Path(folder), spec.id)), live.lines
            )

    def check_in(
        self, trial_id: int, reason_to_stop: str | None
    ) -> tuple[Progress, Sequence[VramPeak]] | None:
        """Pass on any reason to stop the trial. Return its progress, or None before it begins."""
        live = self._live.setdefault(trial_id, _LiveTrial())
        live.reason_to_stop = reason_to_stop
        return live.latest
