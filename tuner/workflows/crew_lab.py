"""A lab whose trials run side by side on a team of workers, and outlive any one of them."""

from dataclasses import dataclass, replace
from queue import SimpleQueue
from threading import Thread

from tuner.errors import Halted
from tuner.records import Boot, Phase, Status, Trial, Worker
from tuner.runners import Orders, Runner
from tuner.runners.crew import Crew, WorkerLost
from tuner.runners.local import LocalRunner
from tuner.search.lab import Errand
from tuner.search.workers import faulty_workers
from tuner.workflows.lab import RecordingLab, Slot

_HOSTS_TO_BLAME_A_TRIAL = 2


@dataclass(frozen=True)
class _Flight:
    boot: Boot
    orders: Orders
    worker: Worker
    lost_on: frozenset[str | None] = frozenset()
    """The hosts whose workers were lost while they ran it."""


class CrewLab(RecordingLab):
    def __init__(self, slot: Slot, local: LocalRunner, crew: Crew, team: list[Worker]) -> None:
        super().__init__(slot)
        self._local = local
        self._crew = crew
        self._runners: dict[Worker, Runner] = {}
        self._flights: dict[int, _Flight] = {}
        self._landed: SimpleQueue[tuple[int, Trial | BaseException]] = SimpleQueue()
        self._staff(team)

    def team(self) -> list[Worker]:
        return list(self._runners)

    def running(self) -> list[Boot]:
        return [flight.boot for flight in self._flights.values()]

    def start(self, errand: Errand, worker: Worker) -> int:
        boot = self._boot(errand, worker)
        self._launch(_Flight(boot, errand.orders, worker))
        return boot.id

    def wait(self) -> Trial:
        while True:
            trial_id, outcome = self._landed.get()
            flight = self._flights.pop(trial_id)
            trial = (
                self._after_loss(flight, outcome) if isinstance(outcome, WorkerLost) else outcome
            )
            if isinstance(trial, BaseException):
                raise trial
            if trial:
                self._folder.add(trial)
                self._announce(trial)
                self._staff([])
                return trial

    def _launch(self, flight: _Flight) -> None:
        boot, runner = flight.boot, self._runners[flight.worker]
        expected_s = self._expected_s(boot.phase)

        def fly() -> None:
            try:
                with self._crew.turn(flight.worker, whole_host=boot.leans_on_cpu):
                    self.listener.trial_started(boot, expected_s)
                    trial = runner.measure(boot, flight.orders)
                if self._crew.shares_host(flight.worker) and not boot.leans_on_cpu:
                    # Our own trials beside it cannot be told from other programs.
                    trial = trial.model_copy(update={"other_cpu_cores": None})
                self._landed.put((boot.id, trial))
            except BaseException as error:  # It is raised again by whoever waits.
                self._landed.put((boot.id, error))

        self._flights[boot.id] = flight
        Thread(target=fly, daemon=True).start()

    def _after_loss(self, flight: _Flight, loss: WorkerLost) -> Trial | None:
        """Run the trial again elsewhere, unless it looks set to take down host after host."""
        boot = flight.boot
        self.listener.trial_lost(boot)
        self._drop(flight.worker, str(loss))
        lost_on = flight.lost_on | ({flight.worker.host} if loss.mid_trial else set())
        if len(lost_on) >= _HOSTS_TO_BLAME_A_TRIAL and boot.phase is Phase.SEARCH:
            cause = f"the workers on {' and '.join(sorted(map(str, lost_on)))} died while it ran"
            return Trial(**dict(boot), status=Status.CRASHED, cause=cause)
        self._staff([])
        # Those on the same host are probably lost as well.
        choices = [*self.free_for(boot), *self.team()]
        worker = min(choices, key=lambda each: each.host == flight.worker.host)
        moved = boot.model_copy(update={"worker": worker.name})
        self._launch(replace(flight, boot=moved, worker=worker, lost_on=lost_on))
        return None

    def _staff(self, newcomers: list[Worker]) -> None:
        """See that the team has no faulty worker, and at least one other."""
        self._runners |= self._crew.runners_like(self._local, newcomers)
        faulty = faulty_workers(self.finished())
        for worker in self.team():
            if worker.name in faulty:
                self._drop(worker, "has failed at what another worker runs")
        if self._runners:
            return
        if not (others := self._crew.take()):
            raise Halted("Every worker has been lost.", "Check ray status, or leave out --ray.")
        self._staff(others)

    def _drop(self, worker: Worker, why: str) -> None:
        self._runners.pop(worker, None)
        self._crew.drop(worker, why)
