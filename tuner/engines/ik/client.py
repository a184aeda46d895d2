"""The fork's HTTP API, where it differs from llama-server's."""

import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import httpx

from tuner.engines.llamacpp.client import Client
from tuner.workloads.endpoint import Address, CompletionRequest, Endpoint, TrialAborted

_Event = dict[str, Any]


class IkClient(Client):
    """The `Endpoint` of the fork's server.

    Its /completion gives no token ids. OpenAI's route does, beside their probabilities, but takes
    no prompt of tokens once a projector is loaded. The ids must then be had from the text.
    """

    end_tokens: Collection[int] = ()
    """The tokens that would end an answer early. The fork's `ignore_eos` bans only one of them."""
    has_projector = False

    def _completion_request(self, ask: CompletionRequest) -> tuple[str, dict[str, object]]:
        path, body = super()._completion_request(ask)
        body["logit_bias"] = [[token, False] for token in self.end_tokens]
        if self.has_projector:
            return path, body
        # The sampler's own figures cost nothing. The model's take a pass over the vocabulary.
        only_ids = {} if ask.top_tokens else {"n_probs": 1, "post_sampling_probs": True}
        return "/v1/completions", body | only_ids

    def _events(self, response: httpx.Response) -> Iterator[_Event]:
        for index, event in enumerate(super()._events(response)):
            yield self._as_native(event)
            # An answer of half a character has only its last event, and then never ends.
            if index == 0 and event.get("timings"):
                return

    def _as_native(self, event: _Event) -> _Event:
        if event.get("object") == "text_completion":
            return _from_openai(event)
        if "generated_text" in event:
            counts = {key: event[key] for key in ("tokens_predicted", "timings")}
            return counts | {
                "tokens": self._ids(event["generated_text"], event["tokens_predicted"])
            }
        if positions := event.get("completion_probabilities"):
            return {"completion_probabilities": [{"top_logprobs": _by_text(positions[0]["probs"])}]}
        return event

    def _ids(self, text: str, count: int) -> list[int]:
        """Return ids for an answer of `count` tokens. If most gave no text, it is as if stuck."""
        try:
            ids = self.tokenize(text, add_special=False)
        except TrialAborted as error:
            raise RuntimeError(error) from error
        return ids[:count] if 2 * len(ids) >= count else ids + [0] * (count - len(ids))

    def _is_working(self, slot: dict[str, Any]) -> bool:
        return bool(slot["state"])


def connect(address: Address, timeout_s: float) -> Endpoint:
    return IkClient(address, timeout_s)


def _from_openai(event: _Event) -> _Event:
    positions = (event["choices"][0]["logprobs"] or {}).get("content", [])
    native = {
        "tokens": [position["id"] for position in positions],
        "completion_probabilities": [each for each in positions if "top_logprobs" in each],
        "timings": event.get("timings"),
    }
    if usage := event.get("usage"):
        native["tokens_predicted"] = usage["completion_tokens"]
    return native


def _by_text(likeliest: list[_Event]) -> list[_Event]:
    """Return the likeliest tokens, each with a hash of its text for an id."""
    odds: dict[int, float] = defaultdict(float)
    for token in likeliest:
        odds[zlib.crc32(token["tok_str"].encode(errors="replace"))] += token["prob"] or 0
    return [{"id": key, "logprob": math.log(p) if p else None} for key, p in odds.items()]
