"""The actor that holds one group of GPUs. It runs on the worker, where it is a local runner."""

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import ray

from tuner import __version__, system
from tuner.errors import BadInput
from tuner.gpu.card import Card
from tuner.gpu.occupancy import check_neighbours, claim_gpus
from tuner.gpu.sampler import Meter
from tuner.gpu.selection import MASKS, find_cards
from tuner.llamacpp import logs
from tuner.llamacpp.fingerprints import is_unchanged
from tuner.llamacpp.flags import on_other_devices
from tuner.progress import Notices
from tuner.records import Boot, Gpu, Manifest, Progress, Server, Trial, VramPeak
from tuner.runners import Orders
from tuner.runners.cluster.likeness import Mismatch, Unlike, check_host, counterparts, same_build
from tuner.runners.local import LocalRunner
from tuner.space.grid import Grid
from tuner.store.paths import log_of


@dataclass(frozen=True)
class Post:
    """What a worker has to offer."""

    numbers: list[int]
    """Of its GPUs, as its own vendor's tool shows them."""
    free_mib: list[int]
    ram_mib: int
    notices: list[str]


@dataclass(frozen=True)
class Ended:
    trial: Trial
    log: str
    notices: list[str]


@dataclass
class _Live(Notices):
    """One trial, between the thread that runs it and the one that answers the driver."""

    lines: list[str] = field(default_factory=list)
    latest: tuple[Progress, Sequence[VramPeak]] | None = None
    reason_to_stop: str | None = None

    def trial_running(self, boot: Boot, progress: Progress, vram: Sequence[VramPeak]) -> None:
        self.latest = progress, vram


@dataclass(frozen=True)
class _Station:
    """What stands here for the server and the GPUs that the run describes."""

    server: Server
    gpus: list[Gpu]
    cards: dict[str, Card]
    masks: dict[str, str]

    def launch_for(self, boot: Boot, theirs: Sequence[Gpu]) -> Boot:
        names = {a.device.name: b.device.name for a, b in zip(theirs, self.gpus, strict=True)}
        env = {name: text for name, text in boot.env.items() if name not in MASKS} | self.masks
        return boot.model_copy(
            update={"command": on_other_devices(boot.command, names), "env": env}
        )


class Agent:
    def __init__(self) -> None:
        self._claims = contextlib.ExitStack()
        self._station: _Station | None = None
        self._live: dict[int, _Live] = {}

    def version(self) -> str:
        return __version__

    def enlist(
        self, manifest: Manifest, group: Sequence[str] | None, allow_busy: bool
    ) -> Post | Unlike | Mismatch:
        """Without a group, it takes the GPUs that Ray has given it."""
        notices, cards = Notices(), {card.id: card for card in find_cards()}
        group = [str(each) for each in ray.get_gpu_ids()] if group is None else group
        try:
            check_host(manifest.hardware)
            build = same_build(manifest)
            gpus, env = counterparts(manifest, group, build, list(cards.values()))
            self._claims.enter_context(claim_gpus(gpus, notices, allow_busy=allow_busy))
            check_neighbours(gpus, cards, notices, allow_busy=allow_busy)
        except (Unlike, Mismatch) as objection:
            return objection
        except BadInput as busy:
            return Unlike(busy.cause.rstrip("."))
        # Trials go by the run's own numbers, so that all workers' figures line up.
        pairs = zip(gpus, manifest.hardware.gpus, strict=True)
        renumbered = [ours.model_copy(update={"number": theirs.number}) for ours, theirs in pairs]
        masks = {name: text for name, text in env.items() if name in MASKS}
        self._station = _Station(build.server, renumbered, cards, masks)
        free_mib = [Meter(gpu, cards.get(gpu.card or "")).free_mib for gpu in gpus]
        return Post([g.number for g in gpus], free_mib, system.available_ram_mib(), notices.lines)

    def measure(self, runner: LocalRunner, boot: Boot, orders: Orders) -> Ended:
        station, setting = self._station, runner.job.grid.setting
        assert station
        if not is_unchanged(station.server):
            raise Mismatch(f"its {station.server.command[0]} has changed")
        live = self._live.setdefault(boot.id, _Live())
        boot = station.launch_for(boot, setting.gpus)
        job = replace(runner.job, grid=Grid(runner.job.space, replace(setting, gpus=station.gpus)))
        with tempfile.TemporaryDirectory() as folder:
            runner = replace(
                runner, job=job, cards=station.cards, logs_folder=Path(folder), listener=live
            )
            trial = runner.measure(boot, replace(orders, watch=lambda _: live.reason_to_stop))
            return Ended(trial, logs.read_log(log_of(Path(folder), boot.id)), live.lines)

    def check_in(
        self, trial_id: int, reason_to_stop: str | None
    ) -> tuple[Progress, Sequence[VramPeak]] | None:
        """How far the trial has come. None if it has not begun."""
        live = self._live.setdefault(trial_id, _Live())
        live.reason_to_stop = reason_to_stop
        return live.latest
