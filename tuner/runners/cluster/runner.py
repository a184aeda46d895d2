"""Running a trial on a worker, with the pruner and the run folder staying here."""

import time
from dataclasses import dataclass, replace
from threading import Event
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from tuner.progress import Listener
from tuner.records import Boot, Trial
from tuner.runners import Orders
from tuner.runners.cluster.agent import Ended
from tuner.runners.cluster.connection import last_line
from tuner.runners.crew import Disbanded, WorkerLost
from tuner.runners.local import LocalRunner
from tuner.store.paths import log_of

_INTERVAL_S = 0.2
_SILENCE_S = 60
_STOPPING_S = 10


@dataclass(frozen=True)
class RayHand:
    agent: Any
    """The handle of an `Agent`."""

    def runner_like(self, local: LocalRunner, ending: Event) -> "RayRunner":
        # A card's handle and the display mean nothing in another process.
        portable = ray.put(replace(local, cards={}, listener=Listener()))
        return RayRunner(self.agent, local, portable, ending)

    def dismiss(self) -> None:
        ray.kill(self.agent)


@dataclass(frozen=True)
class RayRunner:
    agent: Any
    local: LocalRunner
    portable: "ray.ObjectRef[LocalRunner]"
    ending: Event

    def measure(self, boot: Boot, orders: Orders) -> Trial:
        ended = _Call(self, boot, orders).follow()
        log_of(self.local.logs_folder, boot.id).write_text(ended.log, encoding="utf-8")
        for notice in ended.notices:
            self.local.listener.warn(f"Worker {boot.worker}: {notice}")
        # Its log has the worker's own names for its GPUs. FINAL is for this machine's.
        return ended.trial.model_copy(update={"command": boot.command, "env": boot.env})


class _Call:
    def __init__(self, runner: RayRunner, boot: Boot, orders: Orders) -> None:
        self._runner = runner
        self._boot = boot
        self._watch = orders.watch
        self._result = runner.agent.measure.remote(
            runner.portable, boot, replace(orders, watch=None)
        )
        self._reason_to_stop: str | None = None
        self._has_begun = False

    def follow(self) -> Ended:
        try:
            while not self._has_ended(_INTERVAL_S):
                self._check_in()
            ended: Ended = ray.get(self._result, timeout=_SILENCE_S)
            return ended
        except RayTaskError as error:
            raise WorkerLost(f"has failed ({last_line(error.cause)})", mid_trial=False) from error
        except GetTimeoutError as error:
            raise WorkerLost("has stopped answering", mid_trial=self._has_begun) from error
        except RayError as error:
            raise WorkerLost("is lost", mid_trial=self._has_begun) from error

    def _check_in(self) -> None:
        answer = self._runner.agent.check_in.remote(self._boot.id, self._reason_to_stop)
        deadline = time.monotonic() + _SILENCE_S
        while not _is_ready(answer, _INTERVAL_S) and time.monotonic() < deadline:
            self._stop_if_ending()
        self._stop_if_ending()
        if latest := ray.get(answer, timeout=0):
            self._has_begun = True
            self._runner.local.listener.trial_running(self._boot, *latest)
            if self._watch and not self._reason_to_stop:
                self._reason_to_stop = self._watch(latest[0])

    def _stop_if_ending(self) -> None:
        """Killing the actor would do, but a service that is started next needs the memory back."""
        if self._runner.ending.is_set():
            self._runner.agent.check_in.remote(self._boot.id, "the run is ending")
            self._has_ended(_STOPPING_S)
            raise Disbanded

    def _has_ended(self, wait_s: float) -> bool:
        return _is_ready(self._result, wait_s)


def _is_ready(result: "ray.ObjectRef[Any]", wait_s: float) -> bool:
    return bool(ray.wait([result], timeout=wait_s)[0])
