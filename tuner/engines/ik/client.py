"""The fork's HTTP API, where it differs from llama-server's."""

from collections.abc import Collection
from typing import Any

from tuner.engines.llamacpp.client import Client
from tuner.workloads.endpoint import Address, CompletionRequest, Endpoint


class IkClient(Client):
    """The `Endpoint` of the fork's server.

    Its /completion gives no token ids. OpenAI's route does, but only beside their probabilities.
    """

    end_tokens: Collection[int] = ()
    """The tokens that would end an answer early. The fork's `ignore_eos` bans only one of them."""

    def _completion_request(self, ask: CompletionRequest) -> tuple[str, dict[str, object]]:
        _, body = super()._completion_request(ask)
        return "/v1/completions", body | {
            "n_probs": ask.top_tokens or 1,
            # The sampler's own figures cost nothing. The model's take a pass over the vocabulary.
            "post_sampling_probs": not ask.top_tokens,
            "logit_bias": [[token, False] for token in self.end_tokens],
        }

    def _as_native(self, event: dict[str, Any]) -> dict[str, Any]:
        if event.get("object") != "text_completion":
            return event
        positions = (event["choices"][0]["logprobs"] or {}).get("content", [])
        native = {
            "tokens": [position["id"] for position in positions],
            "completion_probabilities": [each for each in positions if "top_logprobs" in each],
            "timings": event.get("timings"),
        }
        if usage := event.get("usage"):
            native["tokens_predicted"] = usage["completion_tokens"]
        return native

    def _is_working(self, slot: dict[str, Any]) -> bool:
        return bool(slot["state"])


def connect(address: Address, timeout_s: float) -> Endpoint:
    return IkClient(address, timeout_s)
