"""Checks that nothing else is using the hardware that is about to be timed."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence

import psutil
from filelock import FileLock, Timeout

from tuner import system
from tuner.errors import BadInput
from tuner.gpu.card import Card
from tuner.launches.running import server_processes
from tuner.progress import Listener
from tuner.records import Gpu

_NOTABLE_MIB = 512  # More than a desktop holds.
_NOTABLE_PERCENT = 10
_LOAD_WINDOW_S = 0.25


@contextlib.contextmanager
def claim_gpus(gpus: Sequence[Gpu], listener: Listener, *, allow_busy: bool) -> Iterator[None]:
    """Hold a lock on each GPU, and raise BadInput if another tune has one, unless `allow_busy`.

    Looking for its server would not do, because it has none running between its trials.
    """
    with contextlib.ExitStack() as held:
        for gpu in gpus:
            key = re.sub(r"\W+", "-", gpu.card or f"{gpu.device.name} {gpu.device.description}")
            path = system.shared_lock_folder() / f"llama-launch-tuner-{key}.lock"
            try:
                held.enter_context(FileLock(path, blocking=False, mode=0o666))
            except Timeout:
                cause = f"Another tune is using GPU {gpu.number}."
                _refuse_or_warn(cause, "Wait for it, or choose other --gpus.", listener, allow_busy)
            except OSError as error:
                listener.warn(f"Cannot tell if another tune is using GPU {gpu.number}: {error}.")
        yield


def check_gpus_idle(
    gpus: Sequence[Gpu], cards: Mapping[str, Card], listener: Listener, *, allow_busy: bool
) -> None:
    """Raise BadInput if another server is on a GPU, unless `allow_busy`. Warn of any load."""
    found = server_processes()
    # Its workers may be what holds the GPU.
    servers = {pid: s for s in found for pid in s.pids()} | {s.pid: s for s in found}
    for gpu in (gpu for gpu in gpus if not gpu.device.rpc):
        card = cards.get(gpu.card or "")
        users = card.users() if card else []
        if on_card := servers.keys() & users:
            server = servers[min(on_card)]
            cause = f"GPU {gpu.number} is in use by {server.title}."
            stop = f"Add --stop-unit {server.unit}" if server.unit else "Stop it"
            remedy = f"{stop}, or choose other --gpus."
            _refuse_or_warn(cause, remedy, listener, allow_busy)
            continue
        if card and (load := _describe_load(card)):
            listener.warn(f"GPU {gpu.number} is in use ({load}). Speeds and fit will reflect that.")
        # A server's GPU is unknown without a driver, or in a container that hides process ids.
        if servers and (not card or (load and not any(map(psutil.pid_exists, users)))):
            listener.warn(
                f"{servers[min(servers)].title} is running, and may be on GPU {gpu.number}."
            )


def check_cpu(listener: Listener) -> None:
    """Warn if other programs are keeping the CPUs busy."""
    logical = os.cpu_count() or 1
    busy_cores = psutil.cpu_percent(_LOAD_WINDOW_S) / 100 * logical
    if busy_cores > max(0.5, logical * _NOTABLE_PERCENT / 100):
        listener.warn(
            f"Other programs are keeping {busy_cores:.1f} of {logical} CPUs busy, "
            "which makes speeds noisy. Stop them for a sharper result."
        )


def _refuse_or_warn(cause: str, remedy: str, listener: Listener, allow_busy: bool) -> None:
    if not allow_busy:
        raise BadInput(cause, f"{remedy} With --allow-busy, tune goes ahead beside it.")
    listener.warn(f"{cause} Speeds and fit will reflect that.")


def _describe_load(card: Card) -> str:
    """Return a phrase such as "40% busy, 900 MiB held", which is empty if the card is idle."""
    reading, percent = card.read(()), card.busy_percent() or 0
    signs = [f"{percent}% busy"] if percent > _NOTABLE_PERCENT else []
    if reading and reading.used > _NOTABLE_MIB:
        signs.append(f"{reading.used} MiB held")
    return ", ".join(signs)
