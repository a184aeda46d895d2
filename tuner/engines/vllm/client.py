"""vLLM's HTTP API. Requests are timed by the clock, since few builds report timers of their own."""

import re
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from threading import Lock, Thread
from typing import Any, NoReturn

import httpx

from tuner.records import Identity, Prompt, Serves, Status
from tuner.workloads.endpoint import (
    ANY_SLOT,
    Address,
    CompletionRequest,
    Endpoint,
    Generation,
    Timings,
    TrialAborted,
    events,
)
from tuner.workloads.quality import image_url

PREEMPTED = "a request was preempted"
_TEMPERATURE = 0.8  # Greedy text soon loops, and a loop is drafted perfectly.
_LEAST_LOGPROB = -99.0
_METRIC = re.compile(r"(?m)^vllm:(\w+)\{.*\} (\S+)$")
_FAULTS = (httpx.HTTPError, RuntimeError, ValueError, LookupError, TypeError, AttributeError)
"""A connection that broke or was closed, or an answer that is not of the documented form."""


class Client:
    """The `Endpoint` of a vLLM server: a trial's, or a service's.

    vLLM has no slots, but one cache for all requests. A salt keeps each slot's part of it apart.
    """

    def __init__(self, address: Address, timeout_s: float) -> None:
        self._http = address.client(timeout_s)
        self._slots: dict[int, tuple[str, Sequence[int]]] = {}
        """Each slot's salt, and its last prompt."""
        self._lock, self._streams = Lock(), 0
        self._counted = Counter[str]()

    def close(self) -> None:
        self._http.close()

    def health(self, timeout_s: float) -> int | None:
        try:
            response = self._http.get("/health", timeout=timeout_s)
        except httpx.HTTPError:
            return None
        return response.status_code

    def completion_fault(
        self, serves: Serves = Serves.COMPLETIONS, model: str | None = None
    ) -> str | None:
        body = {"model": model, "prompt": "Once upon a time", "max_tokens": 8, "ignore_eos": True}
        try:
            tokens = self._field("/v1/completions", body, "usage").get("completion_tokens")
        except TrialAborted as aborted:
            return aborted.failure.cause
        return None if tokens else "it generates nothing"

    def slots(self) -> list[tuple[bool, object]] | None:
        """Return the whole server as one slot, whose task is told by the tokens so far."""
        if "generation_tokens_total" not in (metrics := self._metrics()):
            return None
        return [(metrics["num_requests_running"] > 0, metrics["generation_tokens_total"])]

    def identity(self) -> Identity | None:
        try:
            card = self._field("/v1/models", None, "data")[0]
            return Identity(
                model_path=card["root"], name=card["id"], slot_ctx=card["max_model_len"]
            )
        except (TrialAborted, *_FAULTS):
            return None

    def tokenize(self, text: str, *, add_special: bool) -> list[int]:
        body = {"prompt": text, "add_special_tokens": add_special}
        return list(self._field("/tokenize", body, "tokens"))

    def apply_template(self, prompt: Prompt) -> str:
        chat = prompt.model_dump(include={"messages", "tools"}, exclude_defaults=True)
        try:
            tokens = self._field("/tokenize", chat, "tokens")
            return str(self._field("/detokenize", {"tokens": tokens}, "prompt"))
        except TrialAborted:  # A template can refuse a role, or an order of roles.
            lines = [f"{each['role']}: {each.get('content')}" for each in prompt.messages]
            return "\n\n".join([*lines, "assistant:"])

    def generate(self, ask: CompletionRequest) -> Generation:
        path, body = _request(ask)
        body["cache_salt"] = self._salt(ask)
        generation = Generation(ask)
        with self._lock:
            self._streams += 1
        Thread(target=self._stream, args=(path, body, generation), daemon=True).start()
        return generation

    def _unsupported(self, *_: object, **__: object) -> NoReturn:
        raise TrialAborted(Status.UNSUPPORTED, "tune uses vLLM only to generate text")

    save_slot = restore_slot = pool = _unsupported

    def _salt(self, ask: CompletionRequest) -> str:
        """Return a slot's salt: a new one, unless the request may reuse what the slot holds."""
        if ask.slot == ANY_SLOT and self._slots:
            held = self._slots.values()
            return max(held, key=lambda slot: sum(takewhile(bool, map(eq, slot[1], ask.prompt))))[0]
        is_kept = ask.reuse_cache and ask.slot in self._slots
        salt = self._slots[ask.slot][0] if is_kept else secrets.token_hex(8)
        self._slots[ask.slot] = salt, ask.prompt
        return salt

    def _stream(self, path: str, body: dict[str, object], generation: Generation) -> None:
        """Fill in a generation. The caller keeps the deadlines, and a killed server ends this."""
        usage, first_tokens = None, 0
        try:
            with self._http.stream("POST", path, json=body, timeout=None) as response:
                _check(response)
                for event in events(response):
                    _record(event, generation)
                    usage, first_tokens = event.get("usage"), first_tokens or generation.tokens
            counts = self._new_counts(generation.ask)
            if counts["num_preemptions_total"]:
                generation.error = PREEMPTED
            elif usage:
                generation.timings = _timings(generation, usage, first_tokens, counts)
        except TrialAborted as aborted:
            generation.error = aborted.failure.cause
        except _FAULTS as error:
            generation.error = f"the answer broke off: {error!r}"
        finally:
            generation.begun.set()
            generation.done.set()

    def _new_counts(self, ask: CompletionRequest) -> Counter[str]:
        """Return how far the counters have moved, once no stream is left for a query to slow."""
        with self._lock:
            self._streams -= 1
            if self._streams or ask.top_tokens:
                return Counter()
            earlier, self._counted = self._counted, self._metrics() or self._counted
            return self._counted - earlier

    def _metrics(self) -> Counter[str]:
        """Return each metric's sum over the replicas. Empty if the server does not say."""
        sums = Counter[str]()
        try:
            for name, value in _METRIC.findall(self._http.get("/metrics").text):
                sums[name] += int(float(value)) if name.endswith(("_total", "_running")) else 0
        except _FAULTS:
            return Counter()
        return sums

    def _field(self, path: str, body: object, key: str) -> Any:
        """Return one field of an answer, or end the trial."""
        try:
            response = self._http.request("POST" if body else "GET", path, json=body)
            _check(response)
            return response.json()[key]
        except _FAULTS as error:
            status = Status.TIMEOUT if isinstance(error, httpx.TimeoutException) else Status.CRASHED
            raise TrialAborted(status, f"{path} failed: {error!r}") from error


def connect(address: Address, timeout_s: float) -> Endpoint:
    return Client(address, timeout_s)


def _request(ask: CompletionRequest) -> tuple[str, dict[str, object]]:
    body: dict[str, object] = {
        "max_tokens": ask.tokens,
        "temperature": _TEMPERATURE,
        "seed": ask.seed,
        "return_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if ask.image_side:
        picture = {"type": "image_url", "image_url": {"url": image_url(ask.image_side)}}
        content = [picture, {"type": "text", "text": "What does this picture show?"}]
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": content}]}
    if ask.top_tokens:
        body |= {"temperature": 0, "logprobs": ask.top_tokens, "return_tokens_as_token_ids": True}
    return "/v1/completions", body | {"prompt": list(ask.prompt), "ignore_eos": True}


def _check(response: httpx.Response) -> None:
    if not response.is_success:
        said = " ".join(response.read().decode(errors="replace").split())[:200]
        cause = f"{response.url.path} answered {response.status_code}: {said}"
        raise TrialAborted(Status.CRASHED, cause)


def _record(event: dict[str, Any], generation: Generation) -> None:
    """Add an event's tokens to the generation. With drafting, one event has several."""
    now = time.monotonic()
    if "error" in event:
        raise TrialAborted(Status.CRASHED, f"the server reported: {event['error']['message']}")
    for choice in event["choices"]:
        if not (tokens := choice.get("token_ids")):
            continue
        generation.token_ids += tokens
        generation.tokens = len(generation.token_ids)
        generation.first_token_at, generation.last_token_at = generation.first_token_at or now, now
        generation.begun.set()
        if generation.ask.top_tokens and not generation.top_logprobs:
            generation.top_logprobs = {
                int(name.removeprefix("token_id:")): _LEAST_LOGPROB if p is None else round(p, 4)
                for name, p in choice["logprobs"]["top_logprobs"][0].items()
            }


def _timings(
    generation: Generation, usage: dict[str, Any], first_tokens: int, counts: Counter[str]
) -> Timings:
    """Return a request's figures. Tokens that came with the first are taken to be of its pace."""
    if not (generation.first_token_at and generation.last_token_at):
        raise TrialAborted(Status.CRASHED, "the answer had no token ids, as before vLLM 0.10.2")
    tokens, cached = generation.tokens, usage.get("prompt_tokens_details") or {}
    waited_s = generation.first_token_at - generation.sent_at
    later_s = generation.last_token_at - generation.first_token_at
    token_s = later_s / (tokens - first_tokens) if later_s else waited_s / tokens
    return Timings(
        prompt_tokens=usage["prompt_tokens"] - (cached.get("cached_tokens") or 0),
        prompt_ms=1000 * waited_s,
        generated_tokens=usage["completion_tokens"],
        generated_ms=1000 * token_s * (tokens - 1),
        drafted=counts["spec_decode_num_draft_tokens_total"],
        accepted=counts["spec_decode_num_accepted_tokens_total"],
    )
