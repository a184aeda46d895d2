"""Whether a service answers, whether it runs FINAL, and whether anyone is using it."""

import contextlib
import time
from collections.abc import Sequence

import httpx
import psutil

from tuner import system
from tuner.engines.base import Engine
from tuner.errors import TuneError
from tuner.launchers.run_line import inner_command
from tuner.launches.address import address_of, process_tree
from tuner.launches.command import Command
from tuner.launches.served import ServedCommand
from tuner.records import Serves
from tuner.services.containers import server_pid
from tuner.services.systemctl import Service
from tuner.services.units import Verbatim
from tuner.workloads.endpoint import Endpoint

_POLL_S = 0.2
_COMPLETION_S = 120
_QUERY_S = 10
_IDLE_CORES = 0.02
_CLOCK_TICKS_S = 0.015
_POLLS_PER_IDLE_PERIOD = 12


def require_answer(
    engine: Engine,
    service: Service,
    command: Command,
    deadline_s: float,
    models: Sequence[tuple[Serves, str | None]],
) -> None:
    """Wait for each model to answer, from the service's own process. /health alone can mislead."""
    deadline, first_pid = time.monotonic() + deadline_s, 0
    # A router or llama-swap loads a model only when it is asked for.
    answer_s = _COMPLETION_S + (deadline_s if any(name for _, name in models) else 0)
    fault: str | None = "it is not listening"
    while time.monotonic() < deadline:
        state = service.state()
        first_pid = first_pid or state.pid
        if not state.should_be_running or state.is_crashing or state.pid != first_pid:
            raise TuneError(f"{service.name} exited.", f"See {service.journal}.")
        if address := address_of(command, engine.SERVING, server_pid(command, state.pid)):
            with contextlib.closing(engine.connect(address, answer_s)) as endpoint:
                if (status := endpoint.health(_QUERY_S)) == httpx.codes.OK:
                    if fault := _first_fault(endpoint, models):
                        break
                    return
                fault = f"/health answers {status}" if status else fault
        time.sleep(_POLL_S)
    raise TuneError(f"{service.name} gives no completion: {fault}.", f"See {service.journal}.")


def _first_fault(endpoint: Endpoint, models: Sequence[tuple[Serves, str | None]]) -> str | None:
    for serves, name in models:
        if fault := endpoint.completion_fault(serves, name):
            return f"for {name}, {fault}" if name else fault
    return None


def require_command(service: Service, launch: ServedCommand, configured: Command) -> None:
    """Raise TuneError unless the service's process has the arguments and variables of `launch`.

    A wrapper script passes on what it likes, as it did in the trials. So for a wrapper that has
    replaced itself with the server, this checks the `configured` command that started it.
    """
    program, *flags = launch.measured
    if launch.container:
        flags = inner_command(launch.container, launch.measured).argv[1:]
    pid = server_pid(configured, service.state().pid)
    try:
        running = [(each.cmdline(), each.environ()) for each in process_tree(pid)]
    except psutil.AccessDenied:
        running = [([configured.program or "", *configured.flags], configured.env)]
    except psutil.Error as error:
        raise TuneError(f"{service.name} exited.", f"See {service.journal}.") from error
    is_wrapper = not launch.container and system.is_script(program)
    if is_wrapper and not any(program in argv for argv, _ in running):
        running = [([configured.program or "", *configured.flags], configured.env)]
    remedy = f"Look in systemctl cat {service.name} for what overrides tune's files."
    env = next((env for argv, env in running if _holds(argv, [program, *flags])), None)
    if env is None:
        raise TuneError(f"{service.name} answers, but does not run FINAL's command.", remedy)
    own = {name: value for name, value in launch.env.items() if not isinstance(value, Verbatim)}
    wanted = dict.fromkeys(launch.unset) | own
    if wrong := [name for name, value in wanted.items() if env.get(name) != value]:
        raise TuneError(f"{service.name} runs with another {', '.join(wrong)} than FINAL.", remedy)


def _holds(argv: list[str], words: list[str]) -> bool:
    """Return True if `argv` has the words in a row. An interpreter can come before them."""
    return any(argv[start : start + len(words)] == words for start in range(len(argv)))


def wait_until_idle(
    engine: Engine, service: Service, command: Command, quiet_s: float, max_wait_s: float
) -> bool:
    """Wait until the service has done no work for `quiet_s`. Return False after `max_wait_s`.

    A service that is stopped, crashing or restarted counts as idle.
    """
    started = time.monotonic()
    quiet_since, interval_s = started, max(_POLL_S, quiet_s / _POLLS_PER_IDLE_PERIOD)
    server = server_pid(command, pid := service.state().pid)
    slots = _slots(engine, command, server)
    # A server that dies while it loads is busy all the time, but under one PID after another.
    while (state := service.state()).pid == pid and pid and not state.is_crashing:
        cpu_s = _cpu_s(server)
        time.sleep(interval_s)
        earlier, slots = slots, _slots(engine, command, server)
        if slots is None:  # The endpoint can be turned off, but no server works without a CPU.
            busy = _cpu_s(server) - cpu_s > max(_CLOCK_TICKS_S, _IDLE_CORES * interval_s)
        else:
            busy = slots != earlier or any(processing for processing, _ in slots)
        now = time.monotonic()
        quiet_since = now if busy else quiet_since
        if now - quiet_since >= quiet_s or now - started > max_wait_s:
            return now - quiet_since >= quiet_s
    return True


def _slots(engine: Engine, command: Command, pid: int) -> list[tuple[bool, object]] | None:
    """Return each slot's state and task id, since a short task can pass between two polls."""
    if not (address := address_of(command, engine.SERVING, pid)):
        return None
    with contextlib.closing(engine.connect(address, _QUERY_S)) as endpoint:
        return endpoint.slots()


def _cpu_s(pid: int) -> float:
    with contextlib.suppress(psutil.Error):
        return sum(sum(process.cpu_times()[:2]) for process in process_tree(pid))
    return 0
