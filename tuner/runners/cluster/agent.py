"""The actor that holds one group of GPUs. It runs on the worker, where it is a local runner."""

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import ray

from tuner import __version__, system
from tuner.errors import BadInput
from tuner.gpu.occupancy import check_neighbours, claim_gpus
from tuner.gpu.sampler import Meter
from tuner.gpu.selection import CUDA_MASK, find_cards
from tuner.llamacpp import logs
from tuner.llamacpp.fingerprints import is_unchanged
from tuner.llamacpp.flags import on_other_devices
from tuner.progress import Notices
from tuner.records import Boot, Manifest, Progress, Trial, VramPeak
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


class Agent:
    def __init__(self) -> None:
        self._claims = contextlib.ExitStack()
        self._live: dict[int, _Live] = {}

    def version(self) -> str:
        return __version__

    def enlist(
        self, manifest: Manifest, group: Sequence[str] | None, allow_busy: bool
    ) -> Post | Unlike | Mismatch:
        """Without a group, it takes the GPUs that Ray has given it."""
        notices, cards = Notices(), find_cards()
        self._cards = {card.id: card for card in cards}
        group = [str(each) for each in ray.get_gpu_ids()] if group is None else group
        try:
            check_host(manifest.hardware)
            build = same_build(manifest)
            gpus, env = counterparts(manifest, group, build, cards)
            self._claims.enter_context(claim_gpus(gpus, notices, allow_busy=allow_busy))
            check_neighbours(gpus, self._cards, notices, allow_busy=allow_busy)
        except (Unlike, Mismatch) as objection:
            return objection
        except BadInput as busy:
            return Unlike(busy.cause.rstrip("."))
        self._server = build.server
        self._mask = env.get(CUDA_MASK)
        # Trials go by the run's own numbers, so that all workers' figures line up.
        pairs = zip(gpus, manifest.hardware.gpus, strict=True)
        self._gpus = [ours.model_copy(update={"number": theirs.number}) for ours, theirs in pairs]
        free_mib = [Meter(gpu, self._cards.get(gpu.card or "")).free_mib for gpu in gpus]
        return Post([g.number for g in gpus], free_mib, system.available_ram_mib(), notices.lines)

    def measure(self, runner: LocalRunner, boot: Boot, orders: Orders) -> Ended:
        if not is_unchanged(self._server):
            raise Mismatch(f"its {self._server.command[0]} has changed")
        live = self._live.setdefault(boot.id, _Live())
        setting = runner.job.grid.setting
        names = {
            a.device.name: b.device.name for a, b in zip(setting.gpus, self._gpus, strict=True)
        }
        env = {name: text for name, text in boot.env.items() if name != CUDA_MASK}
        env |= {CUDA_MASK: self._mask} if self._mask is not None else {}
        boot = boot.model_copy(
            update={"command": on_other_devices(boot.command, names), "env": env}
        )
        job = replace(runner.job, grid=Grid(runner.job.space, replace(setting, gpus=self._gpus)))
        with tempfile.TemporaryDirectory() as folder:
            runner = replace(
                runner, job=job, cards=self._cards, logs_folder=Path(folder), listener=live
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
