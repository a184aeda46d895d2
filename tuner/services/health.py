"""Whether a service answers, and whether anyone is using it."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from tuner.errors import TuneError
from tuner.launches.command import Command
from tuner.llamacpp.access import Access, access_of
from tuner.services.systemctl import Service

_POLL_S = 0.2
_REQUEST_S = 120
_SLOTS_S = 10
_IDLE_CORES = 0.02
_CLOCK_TICKS_S = 0.015
_LOOKS_PER_QUIET_SPELL = 12


def require_answer(service: Service, command: Command, deadline_s: float) -> None:
    """A real completion from the service's own process: a broken server can look healthy."""
    access, deadline = access_of(command), time.monotonic() + deadline_s
    first_pid, fault = 0, "it is not listening"
    while time.monotonic() < deadline:
        state = service.state()
        first_pid = first_pid or state.pid
        if not state.is_wanted or state.is_crashing or state.pid != first_pid:
            raise TuneError(f"{service.name} exited.", f"See {service.journal}.")
        with contextlib.suppress(httpx.TransportError), _client(access, state.pid) as http:
            if http and not (loading := http.get("/health", timeout=_SLOTS_S)).is_success:
                fault = f"/health answers {loading.status_code}"
            elif http:
                if fault := _completion_fault(http):
                    break
                return
        time.sleep(_POLL_S)
    raise TuneError(f"{service.name} gives no completion: {fault}.", f"See {service.journal}.")


def wait_until_idle(service: Service, command: Command, quiet_s: float, patience_s: float) -> bool:
    """Whether it did no work for `quiet_s` on end, before patience ran out."""
    access, started = access_of(command), time.monotonic()
    quiet_since, interval_s = started, max(_POLL_S, quiet_s / _LOOKS_PER_QUIET_SPELL)
    slots = _slots(access, pid := service.state().pid)
    # A server that dies while it loads is busy all the time, but under one id after another.
    while (state := service.state()).pid == pid and pid and not state.is_crashing:
        cpu_s = _cpu_s(state.pid)
        time.sleep(interval_s)
        earlier, slots = slots, _slots(access, state.pid)
        if slots is None:  # The endpoint can be turned off, but no server works without a CPU.
            busy = _cpu_s(state.pid) - cpu_s > max(_CLOCK_TICKS_S, _IDLE_CORES * interval_s)
        else:
            busy = slots != earlier or any(processing for processing, _ in slots)
        now = time.monotonic()
        quiet_since = now if busy else quiet_since
        if now - quiet_since >= quiet_s or now - started > patience_s:
            return now - quiet_since >= quiet_s
    return True


def listening_ports(pid: int) -> list[int] | None:
    """None if we may not look."""
    try:
        sockets = [each for process in _tree(pid) for each in process.net_connections("tcp")]
    except psutil.AccessDenied:
        return None
    except psutil.Error:
        return []
    return [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]


def _completion_fault(http: httpx.Client) -> str:
    request = {"prompt": "Once upon a time", "n_predict": 8, "ignore_eos": True}
    try:
        response = http.post("/completion", json=request, timeout=_REQUEST_S)
        if not response.is_success:
            return f"it answers {response.status_code}"
        return "" if response.json()["tokens_predicted"] > 0 else "it generates nothing"
    except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
        return f"the request failed ({error!r})"


def _slots(access: Access, pid: int) -> list[tuple[bool, object]] | None:
    """Whether each is working, and on which task: a short one can pass between two looks."""
    unreadable = (httpx.HTTPError, ValueError, KeyError, TypeError)
    with contextlib.suppress(*unreadable), _client(access, pid) as http:
        if http:
            slots = http.get("/slots", timeout=_SLOTS_S).raise_for_status().json()
            return [(slot["is_processing"], slot.get("id_task")) for slot in slots]
    return None


@contextlib.contextmanager
def _client(access: Access, pid: int) -> Iterator[httpx.Client | None]:
    """None while the process is not listening. Whoever has its port then must not get the key."""
    ports = listening_ports(pid)
    port = access.port or next(iter(ports or ()), None)
    if access.socket:
        ready = Path(access.socket).exists()
    else:
        ready = port is not None and (ports is None or port in ports)
    if not ready:
        yield None
        return
    # Its certificate is for the name that clients use, which is not the address that it binds.
    transport = httpx.HTTPTransport(uds=access.socket, verify=False)
    headers = {"Authorization": f"Bearer {access.key}"} if access.key else {}
    with httpx.Client(
        base_url=access.url(port), headers=headers, transport=transport, trust_env=False
    ) as http:
        yield http


def _cpu_s(pid: int) -> float:
    with contextlib.suppress(psutil.Error):
        return sum(sum(process.cpu_times()[:2]) for process in _tree(pid))
    return 0


def _tree(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)] if pid else []
