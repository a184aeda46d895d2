"""llama-server's HTTP API."""

import contextlib
import re
import time
import zlib
from collections.abc import Iterator
from threading import Event, Thread
from typing import Any

import httpx
import numpy as np

from tuner.launchers.base import short_hash
from tuner.records import Identity, Prompt, Serves, Status
from tuner.workloads.endpoint import (
    Address,
    CompletionRequest,
    Endpoint,
    Generation,
    PoolingReply,
    PoolingRequest,
    Timings,
    TrialAborted,
    events,
)
from tuner.workloads.quality import image_url

_TEMPERATURE = 0.8
_NULL_LOGPROB = -99.0
_API_KEY_REMEDY = (
    "Trials run without a key, so a wrapper script must be adding one. "
    "Take it out of the script, and give it after -- instead."
)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
_GREETING = "Once upon a time"
_TOO_LONG = re.compile(r"input .*is (too large|larger than)|exceeds the available context")


class Client:
    """The `Endpoint` of a llama-server: a trial's, or a service's."""

    def __init__(self, address: Address, timeout_s: float) -> None:
        self._http = address.client(timeout_s)

    def close(self) -> None:
        self._http.close()

    def health(self, timeout_s: float) -> int | None:
        try:
            return self._http.get("/health", timeout=timeout_s).status_code
        except httpx.HTTPError:
            return None

    def completion_fault(
        self, serves: Serves = Serves.COMPLETIONS, model: str | None = None
    ) -> str | None:
        try:
            response = self._send_greeting(serves, {"model": model} if model else {})
            if not response.is_success:
                return f"it answers {response.status_code}"
            answer = response.json()
            if serves is not Serves.COMPLETIONS:
                return None if np.isfinite(_outputs(answer)[0]).all() else "it gives no numbers"
            tokens = answer["usage"]["completion_tokens"] if model else answer["tokens_predicted"]
            return None if tokens > 0 else "it generates nothing"
        except (httpx.HTTPError, *_MALFORMED) as error:
            return f"the request failed ({error!r})"

    def _send_greeting(self, serves: Serves, named: dict[str, str]) -> httpx.Response:
        post = self._http.post
        if serves is Serves.RERANKING:
            return post("/v1/rerank", json={"query": "When?", "documents": [_GREETING], **named})
        if serves is Serves.EMBEDDINGS:
            response = post("/v1/embeddings", json={"input": [_GREETING], **named})
            if response.status_code != httpx.codes.BAD_REQUEST:
                return response
            # OpenAI's route refuses a server that gives a vector for each token.
            return post("/embeddings", json={"input": [_GREETING], **named})
        body = {"prompt": _GREETING, "ignore_eos": True, **named}
        if named:
            return post("/v1/completions", json={**body, "max_tokens": 8})
        return post("/completion", json={**body, "n_predict": 8})

    def slots(self) -> list[tuple[bool, object]] | None:
        try:
            slots = self._http.get("/slots").raise_for_status().json()
            return [(self._is_working(slot), slot.get("id_task")) for slot in slots]
        except (httpx.HTTPError, *_MALFORMED):
            return None

    def _is_working(self, slot: dict[str, Any]) -> bool:
        return bool(slot["is_processing"])

    def identity(self) -> Identity | None:
        try:
            return self.properties()
        except TrialAborted:
            return None

    def properties(self) -> Identity:
        """Return what /props says, or end the trial if it does not answer."""
        props = self._json("GET", "/props")
        return Identity(
            model_path=props.get("model_path"),
            name=props.get("model_alias"),
            slot_ctx=props.get("default_generation_settings", {}).get("n_ctx"),
            slots=props.get("total_slots"),
            vision=bool(props.get("modalities", {}).get("vision")),
            template=short_hash([text]) if (text := props.get("chat_template")) else None,
        )

    def tokenize(self, text: str, *, add_special: bool) -> list[int]:
        answer = self._json("POST", "/tokenize", {"content": text, "add_special": add_special})
        return list(answer.get("tokens", []))

    def apply_template(self, prompt: Prompt) -> str:
        body = prompt.model_dump(include={"messages", "tools"}, exclude_defaults=True)
        try:
            return str(self._json("POST", "/apply-template", body)["prompt"])
        except (TrialAborted, KeyError):  # A template can refuse a role, or an order of roles.
            turns = "".join(
                f"{turn['role']}: {turn.get('content')}\n\n" for turn in prompt.messages
            )
            return f"{turns}assistant:"

    def generate(self, ask: CompletionRequest) -> Generation:
        path, content = _image_request(ask) if ask.image_side else self._completion_request(ask)
        body = {
            **content,
            "n_predict": ask.tokens,
            # Greedy text soon loops, and a loop is drafted perfectly.
            "temperature": 0 if ask.top_tokens else _TEMPERATURE,
            "seed": ask.seed,
            "cache_prompt": ask.reuse_cache,
            "id_slot": ask.slot,
            "stream": True,
        }
        generation = Generation(ask)
        # The caller keeps the deadlines. Killing the server ends this thread.
        Thread(target=self._stream, args=(path, body, generation), daemon=True).start()
        return generation

    def _completion_request(self, ask: CompletionRequest) -> tuple[str, dict[str, object]]:
        return "/completion", {
            "prompt": list(ask.prompt),
            "ignore_eos": True,
            "n_probs": ask.top_tokens,
        }

    def _events(self, response: httpx.Response) -> Iterator[dict[str, Any]]:
        """Yield the events of that request's stream, in the form that /completion gives them."""
        return events(response)

    def save_slot(self, slot: int, name: str) -> Event:
        return self._slot_action("save", slot, name)

    def restore_slot(self, slot: int, name: str) -> Event:
        return self._slot_action("restore", slot, name)

    def _slot_action(self, action: str, slot: int, name: str) -> Event:
        done = Event()

        def send() -> None:
            with contextlib.suppress(httpx.HTTPError, RuntimeError):
                path = f"/slots/{slot}?action={action}"
                self._http.post(path, json={"filename": name}, timeout=None)
            done.set()

        Thread(target=send, daemon=True).start()
        return done

    def pool(self, ask: PoolingRequest) -> PoolingReply:
        reply = PoolingReply()
        Thread(target=self._pool, args=(ask, reply), daemon=True).start()
        return reply

    def _pool(self, ask: PoolingRequest, reply: PoolingReply) -> None:
        body: dict[str, object]
        if ask.query is None:  # Unlike OpenAI's route, this one serves every kind of pooling.
            path, body = "/embeddings", {"input": ask.texts}
        else:
            path, body = "/v1/rerank", {"query": ask.query, "documents": ask.texts}
        try:
            sent_at = time.monotonic()
            response = self._http.post(path, json=body, timeout=None)
            reply.wall_s = time.monotonic() - sent_at
            if not response.is_success:
                reply.error = _error_message(response)
                reply.is_too_long = bool(_TOO_LONG.search(reply.error))
                return
            reply.outputs = _outputs(answer := response.json())
            if ask.query is not None:
                reply.tokens = int(answer["usage"]["prompt_tokens"])
        except (httpx.HTTPError, RuntimeError) as error:
            reply.error = f"the connection broke: {error}"
        except _MALFORMED as error:
            reply.error = f"the answer was malformed: {error!r}"
        finally:
            reply.done.set()

    def _stream(self, path: str, body: dict[str, object], generation: Generation) -> None:
        try:
            with self._http.stream("POST", path, json=body, timeout=None) as response:
                if not response.is_success:
                    response.read()
                    generation.error = _error_message(response)
                    return
                for event in self._events(response):
                    _apply_event(event, generation)
        except (httpx.HTTPError, RuntimeError) as error:
            generation.error = f"the connection broke: {error}"
        except _MALFORMED as error:
            generation.error = f"the answer was malformed: {error!r}"
        finally:
            generation.begun.set()
            generation.done.set()

    def _json(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        """Return the JSON object that a request is answered with, or raise TrialAborted."""
        try:
            response = self._http.request(method, path, json=body)
            if response.status_code == httpx.codes.UNAUTHORIZED:
                raise TrialAborted(
                    Status.UNSUPPORTED, _error_message(response), remedy=_API_KEY_REMEDY
                )
            if not response.is_success:
                raise TrialAborted(Status.CRASHED, _error_message(response))
            return dict(response.json())
        except httpx.TimeoutException as error:
            raise TrialAborted(Status.TIMEOUT, f"{path} did not answer") from error
        except (httpx.HTTPError, *_MALFORMED) as error:
            raise TrialAborted(Status.CRASHED, f"{path} failed: {error}") from error


def connect(address: Address, timeout_s: float) -> Endpoint:
    return Client(address, timeout_s)


def _image_request(ask: CompletionRequest) -> tuple[str, dict[str, object]]:
    parts = [
        {"type": "image_url", "image_url": {"url": image_url(ask.image_side)}},
        {"type": "text", "text": "Describe this picture."},
    ]
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": parts}]}


def _outputs(answer: Any) -> list[list[float]]:
    """Return each input's vector or score, in order. Vectors for each token are averaged.

    JSON has no NaN, so a broken model's figures arrive as null. They become NaN again.
    """
    rows = answer if isinstance(answer, list) else answer.get("data") or answer["results"]
    figures = (
        row["embedding"] if "embedding" in row else row["relevance_score"]
        for row in sorted(rows, key=lambda row: row["index"])
    )
    return [np.array(each, float, ndmin=2).mean(axis=0).tolist() for each in figures]


def _apply_event(event: dict[str, Any], generation: Generation) -> None:
    """Update the generation with one event of its stream."""
    now = time.monotonic()
    if "error" in event:
        generation.error = f"the server reported: {event['error'].get('message')}"
        return
    # A chunk is not a token: half of a character is held back until the rest is generated.
    generation.tokens = int(event.get("tokens_predicted", generation.tokens + 1))
    generation.first_token_at = generation.first_token_at or now
    generation.last_token_at = now
    generation.begun.set()
    if (positions := event.get("completion_probabilities")) and not generation.top_logprobs:
        # JSON has no NaN, so a broken model's figures arrive as null.
        generation.top_logprobs = {
            int(top["id"]): _NULL_LOGPROB if top["logprob"] is None else round(top["logprob"], 4)
            for top in positions[0]["top_logprobs"]
        }
    generation.token_ids += _token_ids(event)
    if timings := event.get("timings"):
        generation.timings = Timings(
            prompt_tokens=int(timings["prompt_n"]),
            prompt_ms=float(timings["prompt_ms"]),
            generated_tokens=int(timings["predicted_n"]),
            generated_ms=float(timings["predicted_ms"]),
            drafted=int(timings.get("draft_n", 0)),
            accepted=int(timings.get("draft_n_accepted", 0)),
        )


def _token_ids(event: dict[str, Any]) -> list[int]:
    """Return an event's new token ids. A chat stream has none, so hashes of its text stand in."""
    if "choices" not in event:
        return [] if event.get("stop") else list(event.get("tokens", []))
    deltas = (choice.get("delta") or {} for choice in event["choices"])
    pieces = (delta.get("content") or delta.get("reasoning_content") for delta in deltas)
    return [zlib.crc32(piece.encode(errors="replace")) for piece in pieces if piece]


def _error_message(response: httpx.Response) -> str:
    try:
        message = response.json()["error"]["message"]
    except _MALFORMED:
        message = response.text
    return f"{response.url.path} answered {response.status_code}: {message[:200]}"
