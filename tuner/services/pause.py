"""Keeping a service stopped while tune measures, and giving way if something starts it.

A transient unit that conflicts with the service does both. Starting that unit stops the service.
Starting the service stops that unit first, which interrupts tune and waits for its trial to end.
So no trial runs beside the service, and the service finds its GPUs free.
"""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner import system
from tuner.errors import BadInput, TuneError
from tuner.progress import Listener
from tuner.services.systemctl import POLL_S, Service
from tuner.services.units import transient_command

GAVE_WAY = "gave-way"
"""What the job's pause writes to the marker that it is given, when it is stopped."""

# MAINPID is set only while the unit's own process lives: when the pause was not released.
_INTERRUPT = (
    'test -n "$MAINPID" && test "$pid" != 0 || exit 0; {before}kill "$pid"; '
    'while kill -0 "$pid" && kill -0 "$MAINPID"; do sleep 0.1; done 2>/dev/null'
)
# The second's wait lets the trial of a tune that was killed exit first.
_UNTIL_EXIT = 'tail --pid="$1" -f /dev/null; sleep 1'
_START = '{control} reset-failed -- "$@" 2>/dev/null; {control} start --no-block -- "$@"'
_AT_END_OF_INPUT = 'read _; sleep 1; exec "$@"'


@dataclass(frozen=True)
class Pause:
    """The transient unit that keeps a service stopped."""

    service: Service
    unit: Service

    def begin_for_process(self, pid: int, afterwards: Sequence[str]) -> None:
        """Stop the service until a process ends, and then start the units named `afterwards`.

        The unit has a cgroup of its own, so it outlives the unit that the process may be in.
        """
        stop = ["/bin/sh", "-c", f"pid={pid}; {_INTERRUPT.format(before='')}"]
        settings = [f"ExecStop={transient_command(stop)}"]
        if afterwards:
            start = _START.format(control=system.shell_line(self.service.argv()))
            argv = ["/bin/sh", "-c", start, "sh", *afterwards]
            settings.append(f"ExecStopPost=-{transient_command(argv)}")
        self._begin(settings, ["/bin/sh", "-c", _UNTIL_EXIT, "sh", str(pid)])

    def begin_for_job(self, job: Service, marker: Path) -> None:
        """Stop the service until a job of several steps ends.

        The step that is interrupted cannot tell the later ones why, so `marker` does.
        """
        step = system.shell_line(job.argv("show", "--property=MainPID", "--value", job.name))
        script = _INTERRUPT.format(before=f'test -e "$1" && echo {GAVE_WAY} >"$1"; ')
        stop = ["/bin/sh", "-c", f"pid=$({step}); {script}", "sh", str(marker)]
        settings = [f"BindsTo={job.name}", f"ExecStop={transient_command(stop)}"]
        self._begin(settings, ["/bin/sleep", "infinity"])

    @property
    def is_giving_way(self) -> bool:
        return self.unit.state().active == "deactivating"

    def release(self) -> None:
        """End the pause without interrupting anything."""
        with contextlib.suppress(TuneError):  # It may have ended already.
            self.unit.do("kill", "--kill-who=main")
        while self.unit.state().active in ("active", "deactivating"):
            time.sleep(POLL_S)

    def _begin(self, settings: Sequence[str], argv: Sequence[str]) -> None:
        name = self.service.name
        about = [f"Description=Keep {name} stopped while it is tuned"]
        self.unit.run_transient([*about, f"Conflicts={name}", f"Before={name}", *settings], argv)


def check_can_pause(service: Service) -> None:
    """Raise BadInput if systemd would not let the service be stopped and started again."""
    name, shown = service.name, service.show("UpheldBy", "RefuseManualStop", "RefuseManualStart")
    if upholders := service.running_among(shown.pop("UpheldBy").split()):
        raise BadInput(
            f"{upholders[0]} has Upholds={name}, so systemd would restart it during the trials.",
            f"Use Wants= there, and Restart=always in {name}.",
        )
    for setting, value in shown.items():
        if value == "yes":
            raise BadInput(f"{name} has {setting}=yes.", "Tuning has to stop it, so remove that.")
    if (own := system.service_of(os.getpid())) in (name, *service.running_dependents()):
        raise BadInput(
            f"tune is running in {own}, which would stop along with {name}.",
            f"Give {own} Wants= in place of Requires= or the like.",
        )


@contextlib.contextmanager
def stopped(service: Service | None, listener: Listener) -> Iterator[None]:
    """Keep the service stopped for the block. What was running runs again, however tune ends."""
    if not service:
        yield
        return
    check_can_pause(service)
    running = [service.name] if service.settled_state().should_be_running else []
    running += service.running_dependents() if running else []
    if running:
        listener.say(f"Stopping {service.name}. It is started again when tune ends.")
    try:
        with _paused(service, running, listener):
            yield
    finally:
        if running and not service.is_shutting_down():
            _start_again(service, running[1:], listener)


@contextlib.contextmanager
def _paused(service: Service, running: Sequence[str], listener: Listener) -> Iterator[None]:
    pause = Pause(service, service.sibling(f"-tune-pause-{os.getpid()}.service"))
    with contextlib.ExitStack() as stack:
        stack.callback(pause.release)
        try:
            pause.begin_for_process(os.getpid(), running)
        except BadInput:  # A polkit rule can let a user control one service and no other unit.
            if running:
                stack.enter_context(_guarded_by_a_child(service, running))
                service.do("stop")
            listener.warn(f"Only as root can tune notice if {service.name} is started meanwhile.")
        try:
            yield
        except KeyboardInterrupt:
            if not pause.is_giving_way or service.is_shutting_down():
                raise
            raise TuneError(
                f"Something started {service.name}, so tune stopped and gave way to it.",
                "The finished trials are kept. Carry on when the service is not needed.",
            ) from None


@contextlib.contextmanager
def _guarded_by_a_child(service: Service, running: Sequence[str]) -> Iterator[None]:
    """Have a child start the units if tune is killed, which closes the child's input."""
    argv = ["/bin/sh", "-c", _AT_END_OF_INPUT, "sh", *service.argv("start", *running)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as guard:
        try:
            yield
        finally:
            guard.kill()


def _start_again(service: Service, dependents: Sequence[str], listener: Listener) -> None:
    try:
        service.start()
        listener.say(f"Started {service.name} again.")
    except TuneError as error:
        if service.state().active != "active":
            listener.warn(f"{service.name} is DOWN. {error}")
    service.start_dependents(dependents, listener)


@contextlib.contextmanager
def needed(service: Service) -> Iterator[None]:
    """Keep systemd from stopping an on-demand service during the block, as one that is unneeded."""
    if not service.is_on_demand():
        yield
        return
    client = service.sibling(f"-tune-client-{os.getpid()}.service")
    settings = [f"Description=Keep {service.name} up while tune tests it", f"Wants={service.name}"]
    client.run_transient(settings, ["/bin/sh", "-c", _UNTIL_EXIT, "sh", str(os.getpid())])
    try:
        yield
    finally:
        with contextlib.suppress(TuneError):  # It ends with tune in any case.
            client.do("stop")
