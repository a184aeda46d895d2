"""Sharing workers between models, and a host between its workers. Any thread may call this."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from threading import Condition, Event
from typing import Protocol

from tuner.progress import Listener
from tuner.records import Worker
from tuner.runners import Runner
from tuner.runners.local import LocalRunner


class WorkerLost(Exception):
    """It says nothing about the configuration that was running, unless it keeps happening."""

    def __init__(self, reason: str, *, mid_trial: bool) -> None:
        super().__init__(reason)
        self.mid_trial = mid_trial


class Disbanded(Exception):
    """The run is ending, so the thread that meets this should too."""


class Hand(Protocol):
    def runner_like(self, local: LocalRunner, ending: Event) -> Runner:
        """One that does there what `local` would do here, and gives up once `ending` is set."""
        ...

    def dismiss(self) -> None: ...


@dataclass(frozen=True)
class Room:
    """The memory that every worker has free, so that FINAL fits on any of them."""

    free_mib: list[int]
    ram_mib: int


@dataclass(frozen=True, eq=False)
class _Turn:
    worker: Worker
    whole_host: bool

    def excludes(self, other: "_Turn") -> bool:
        neighbours = self.worker.host == other.worker.host
        return self.worker == other.worker or (neighbours and (self.whole_host or other.whole_host))


class Crew:
    def __init__(
        self, address: str, home: str, hands: Mapping[Worker, Hand], room: Room, listener: Listener
    ) -> None:
        self.address = address
        self.home = home
        """The name of the host that we are on."""
        self.room = room
        self._hands = dict(hands)
        self._listener = listener
        self._spare = set(hands)
        self._lost: set[Worker] = set()
        self._turns: list[_Turn] = []
        self._changed = Condition()
        self._ending = Event()

    def lots(self, *, by_host: bool) -> list[list[Worker]]:
        """The workers that are left, in the smallest parts that can be dealt out."""
        lots: dict[str | None, list[Worker]] = defaultdict(list)
        for worker in self._hands:
            if worker not in self._lost:
                lots[worker.host if by_host else worker.name].append(worker)
        return list(lots.values())

    def shares_host(self, worker: Worker) -> bool:
        return sum(other.host == worker.host for other in self._hands) > 1

    def runners_like(self, local: LocalRunner, team: list[Worker]) -> dict[Worker, Runner]:
        return {worker: self._hands[worker].runner_like(local, self._ending) for worker in team}

    def take(self, among: int = 1, *, by_host: bool = False) -> list[Worker]:
        """A fair share of the spare workers, once there are any. Empty if all are lost."""
        with self._changed:
            while True:
                self._check_ending()
                lots = self.lots(by_host=by_host)
                if (spare := [lot for lot in lots if self._spare.issuperset(lot)]) or not lots:
                    break
                self._changed.wait()
            taken = [worker for lot in spare[: math.ceil(len(spare) / among)] for worker in lot]
            self._spare.difference_update(taken)
            return taken

    def give_back(self, team: list[Worker]) -> None:
        with self._changed:
            self._spare.update(team)
            self._changed.notify_all()

    def drop(self, worker: Worker, why: str) -> None:
        with self._changed:
            if worker not in self._lost:
                self._lost.add(worker)
                self._hands[worker].dismiss()
                self._listener.warn(f"Worker {worker.name} {why}, and gets no more trials.")
                self._changed.notify_all()

    @contextlib.contextmanager
    def turn(self, worker: Worker, *, whole_host: bool) -> Iterator[None]:
        """In the order of asking, or a trial that needs the whole host might never get it."""
        own = _Turn(worker, whole_host)

        def has_come() -> bool:
            return not any(map(own.excludes, self._turns[: self._turns.index(own)]))

        try:
            with self._changed:
                self._turns.append(own)
                self._changed.wait_for(lambda: has_come() or self._ending.is_set())
                self._check_ending()
            yield
        finally:
            with self._changed:
                self._turns.remove(own)
                self._changed.notify_all()

    def disband(self) -> None:
        """Returns once the running trials have stopped their servers, or been given up on."""
        with self._changed:
            self._ending.set()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._turns)

    def _check_ending(self) -> None:
        if self._ending.is_set():
            raise Disbanded
