"""What a workload needs of a server."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import Protocol

from tuner.records import Failure, Progress, Status

Pulse = Callable[[Progress], None]
"""Called several times a second while a server works. It raises TrialAborted to end the trial."""


class TrialAborted(Exception):
    """Unwinds one trial. The runner turns it into that trial's status."""

    def __init__(self, status: Status, cause: str, **details: object) -> None:
        super().__init__(cause)
        self.failure = Failure.model_validate({"status": status, "cause": cause, **details})


@dataclass(frozen=True)
class Timings:
    prompt_tokens: int
    """Without those that came from the cache."""
    prompt_ms: float
    generated_tokens: int
    generated_ms: float


@dataclass
class Generation:
    """A streamed completion, which another thread fills in as it arrives."""

    sent_at: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None
    last_token_at: float | None = None
    tokens: int = 0
    timings: Timings | None = None
    error: str | None = None
    done: Event = field(default_factory=Event)


class Endpoint(Protocol):
    def tokenize(self, text: str) -> list[int]: ...

    def generate(
        self, prompt: Sequence[int], tokens: int, *, reuse_cache: bool, slot: int
    ) -> Generation:
        """Start generating exactly `tokens` tokens, and return at once."""
        ...
