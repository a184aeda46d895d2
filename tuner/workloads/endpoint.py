"""What a workload needs of a server, and how its streamed answers are read."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Any, Protocol

import httpx

from tuner.records import Distribution, Failure, Identity, Progress, Prompt, Serves, Status
from tuner.units import MIB

ProgressCallback = Callable[[Progress], None]
"""A callback that gets the progress several times a second. It can raise TrialAborted."""
ANY_SLOT = -1
_LONGEST_LINE_BYTES = 16 * MIB


class TrialAborted(Exception):
    """An exception that ends one trial. Its `failure` becomes that trial's status."""

    def __init__(self, status: Status, cause: str, **details: object) -> None:
        super().__init__(cause)
        self.failure = Failure.model_validate({"status": status, "cause": cause, **details})


@dataclass(frozen=True)
class CompletionRequest:
    """A request for exactly `tokens` tokens."""

    prompt: Sequence[int]
    tokens: int
    reuse_cache: bool = False
    slot: int = 0
    """The slot to use, or ANY_SLOT."""
    seed: int = 1
    top_tokens: int = 0
    """How many of the first position's likeliest tokens to report."""
    image_side: int = 0
    """An image's side in pixels. If set, the model is asked about an image, and may stop early."""

    def again(self, seed: int | None = None) -> "CompletionRequest":
        """Return the same request, to be served from the prompt cache, with any new seed."""
        return replace(self, reuse_cache=True, seed=seed or self.seed)

    def only_prefill(self) -> "CompletionRequest":
        return replace(self, tokens=1)


@dataclass(frozen=True)
class Timings:
    """The server's own token counts and timers for one request."""

    prompt_tokens: int
    """The prompt tokens that were processed, without those that came from the cache."""
    prompt_ms: float
    generated_tokens: int
    generated_ms: float
    drafted: int = 0
    accepted: int = 0


@dataclass
class Generation:
    """A streamed completion, which another thread fills in as it arrives."""

    ask: CompletionRequest
    sent_at: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None
    last_token_at: float | None = None
    tokens: int = 0
    token_ids: list[int] = field(default_factory=list)
    top_logprobs: Distribution = field(default_factory=dict)
    timings: Timings | None = None
    error: str | None = None
    begun: Event = field(default_factory=Event)
    """Set at the first token, or at the end if none comes."""
    done: Event = field(default_factory=Event)


@dataclass(frozen=True)
class PoolingRequest:
    """A request for a vector for each text, or with a query, for a score for each."""

    texts: Sequence[str]
    query: str | None = None


@dataclass
class PoolingReply:
    """The answer to a `PoolingRequest`, which another thread fills in."""

    outputs: list[list[float]] = field(default_factory=list)
    tokens: int | None = None
    """The tokens that the server read, if it says."""
    wall_s: float = 0
    error: str | None = None
    is_too_long: bool = False
    """Whether the error is a refusal of a text for its length."""
    done: Event = field(default_factory=Event)


@dataclass(frozen=True)
class Capabilities:
    """Whether a loaded model has a chat template (`chats`) and takes images (`sees`)."""

    chats: bool = False
    sees: bool = False


@dataclass(frozen=True)
class Address:
    """Where a server listens, and the key that it requires."""

    url: str
    socket: str | None = None
    key: str | None = field(default=None, repr=False)

    def client(self, timeout_s: float) -> httpx.Client:
        """Return a client that goes straight to the server, and never through the user's proxy.

        It keeps no connection, since one that the server had closed would look like a crash. Nor
        does it verify a certificate, which is for the name that the service's clients use.
        """
        single_use = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        return httpx.Client(
            transport=httpx.HTTPTransport(uds=self.socket, verify=False, limits=single_use),
            trust_env=False,
            base_url=self.url,
            timeout=timeout_s,
            headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
        )


class Endpoint(Protocol):
    """A running server's HTTP API, as an engine's client offers it."""

    def close(self) -> None: ...

    def health(self, timeout_s: float) -> int | None:
        """Return the status code of the health check, or None if there is no answer."""

    def completion_fault(
        self, serves: Serves = Serves.COMPLETIONS, model: str | None = None
    ) -> str | None:
        """Send a short request of the kind that it serves. Return what was wrong, as a clause.

        `model` is the name by which a router or a proxy picks the model.
        """

    def slots(self) -> list[tuple[bool, object]] | None:
        """Return whether each slot is working, and on which task. None if the server won't say."""

    def identity(self) -> Identity | None:
        """Return what the server says that it serves, or None if it will not say."""

    def tokenize(self, text: str, *, add_special: bool) -> list[int]: ...

    def apply_template(self, prompt: Prompt) -> str: ...

    def generate(self, ask: CompletionRequest) -> Generation:
        """Start a completion, and return it at once, before any token has arrived."""

    def save_slot(self, slot: int, name: str) -> Event:
        """Start to write a slot's cache to a file. The event is set when that ends or fails."""

    def restore_slot(self, slot: int, name: str) -> Event:
        """Start to read such a file back. Only a request can show whether that worked."""

    def pool(self, ask: PoolingRequest) -> PoolingReply:
        """Start to embed or rerank, and return the reply at once, before it is filled in."""


def events(response: httpx.Response) -> Iterator[dict[str, Any]]:
    """Yield each event's data, without the pings, until [DONE] or the end of the stream."""
    is_ping = False
    for line in _lines(response):
        field, _, value = (part.strip() for part in line.partition(b":"))
        if field == b"event" or not line.strip():
            is_ping = value == b"ping"
        elif field == b"error":
            yield {"error": json.loads(value)}
        elif field == b"data" and value == b"[DONE]":
            return
        elif field == b"data" and value and not is_ping:
            yield json.loads(value)


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Yield the lines, split at line feeds only: httpx also splits at characters valid in JSON."""
    pending = b""
    for piece in response.iter_bytes():
        *lines, pending = (pending + piece).split(b"\n")
        yield from lines
        if len(pending) > _LONGEST_LINE_BYTES:
            raise ValueError("a line does not end")
