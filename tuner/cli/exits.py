"""The ways in which tune ends."""

import contextlib
import signal
import time
from collections.abc import Iterator

DONE, FAILED, BAD_INPUT, REGRESSED, INTERRUPTED = 0, 1, 2, 3, 130
OF_VERDICT = {"failed": FAILED, "regressed": REGRESSED}

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
_CLEAN_UP_S = 3


@contextlib.contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Let SIGTERM and a closed terminal unwind as Ctrl-C does."""
    last_raised = -float("inf")

    def interrupt(*_: object) -> None:
        nonlocal last_raised
        # A closing terminal signals twice, and the second must not cut the clean-up short.
        if time.monotonic() - last_raised > _CLEAN_UP_S:
            last_raised = time.monotonic()
            raise KeyboardInterrupt

    numbers = [getattr(signal, name) for name in _STOP_SIGNALS if hasattr(signal, name)]
    # nohup asks for the hang-up to be ignored.
    kept = [n for n in numbers if n.name == "SIGHUP" and signal.getsignal(n) is signal.SIG_IGN]
    previous = {n: signal.signal(n, interrupt) for n in numbers if n not in kept}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_IGN if last_raised > 0 else handler)
