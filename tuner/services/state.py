"""What a service is doing, and if it is down, who ended it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

PROPERTIES = (
    *("LoadState", "ActiveState", "SubState", "Result", "MainPID", "NRestarts", "Job"),
    *("ExecMainStatus", "ExecMainStartTimestampMonotonic", "ExecMainExitTimestampMonotonic"),
    *("ActiveEnterTimestampMonotonic", "ActiveExitTimestampMonotonic"),
)
_UP = ("active", "activating", "reloading", "refreshing")
_SIGKILL, _SIGTERM = 9, 15


class Condition(Enum):
    """A service's condition, as far as it decides whether tune may start the service."""

    RUNNING = auto()
    """Up, starting, or queued to start."""
    CRASHED = auto()
    STOPPED = auto()
    KILLED = auto()
    """Ended by a signal that either its owner or the kernel may have sent."""


@dataclass(frozen=True)
class State:
    """A unit's state, from the `PROPERTIES` that `systemctl show` reports."""

    exists: bool
    active: str
    pid: int
    restarts: int
    condition: Condition

    @classmethod
    def of(cls, shown: Mapping[str, str]) -> Self:
        exists, active = shown["LoadState"] != "not-found", shown["ActiveState"]
        pid, restarts = _number(shown, "MainPID"), _number(shown, "NRestarts")
        return cls(exists, active, pid, restarts, _condition(shown))

    @property
    def is_crashing(self) -> bool:
        return self.condition is Condition.CRASHED

    @property
    def should_be_running(self) -> bool:
        """Whether the service's owner is known to want it running."""
        return self.condition in (Condition.RUNNING, Condition.CRASHED)


def _condition(shown: Mapping[str, str]) -> Condition:
    active = shown["ActiveState"]
    if shown["SubState"].startswith("auto-restart"):
        return Condition.CRASHED
    if active in _UP or (shown["Job"] and active != "deactivating"):
        return Condition.RUNNING
    return _cause_of_failure(shown) if active == "failed" else Condition.STOPPED


def _cause_of_failure(shown: Mapping[str, str]) -> Condition:
    """Return who ended a failed service. A stop also fails it, if it exits badly or too slowly.

    The order of events tells them apart. On a stop, the unit leaves the active state and then its
    process exits. In a crash, the process exits first.
    """
    result, status = shown["Result"], _number(shown, "ExecMainStatus")
    started, exited, entered, left = (
        _number(shown, f"{event}TimestampMonotonic")
        for event in ("ExecMainStart", "ExecMainExit", "ActiveEnter", "ActiveExit")
    )
    if result in ("oom-kill", "watchdog", "start-limit-hit"):
        return Condition.CRASHED
    if 0 < started <= entered <= left < exited:
        return Condition.STOPPED
    was_retried = status == _SIGKILL and _number(shown, "NRestarts")
    if result == "signal" and status in (0, _SIGKILL, _SIGTERM) and not was_retried:
        return Condition.KILLED
    return Condition.CRASHED


def _number(shown: Mapping[str, str], name: str) -> int:
    return int(shown[name] or 0)
