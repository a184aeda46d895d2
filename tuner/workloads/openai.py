"""Any server's OpenAI API: streamed chat completions, timed by the wall clock."""

import contextlib
import json
import re
import time
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import Thread
from typing import Any

import httpx

from tuner.errors import BadInput, TuneError
from tuner.units import MIB
from tuner.workloads.endpoint import CompletionRequest, Generation, events

_CONNECT_S = 10
_LONGEST_TIMEOUT_S = 10**6
"""The cap on --timeout. Sockets and locks overflow on a huge value that is meant as never."""
_LARGEST_BODY_BYTES = 16 * MIB
_QUOTED_LENGTH = 200
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal")
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError)
_TOO_LONG_WORDS = ("context", "too long", "too large", "maximum", "exceed")
_HIDDEN = "***"
_SECRET_PIECE_LENGTH = 8
"""A piece of a key this long is hidden too, since servers cut short or escape what they echo."""
_WORD = re.compile(r"""[^\s"']+""")
_LOOKS_LIKE_KEY = re.compile(
    r"^sk-|(?=[a-z]*\d)[a-z\d]{20}|[a-f\d]{8}(-[a-f\d]{4}){3}", re.IGNORECASE
)


class Refused(TuneError):
    """The server turned a request down, though it may accept a smaller or plainer one."""


@dataclass
class Reply(Generation):
    """A chat completion. A chunk can hold any number of tokens, so only `usage` counts them."""

    responded_at: float | None = None
    chunks: list[tuple[float, int]] = field(default_factory=list)
    """When each piece of text came, and its length."""
    finished: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0
    failure: TuneError | None = None

    @property
    def progressed_at(self) -> float:
        """When the last chunk within the token limit came, or else when the request was sent."""
        wanted = min(len(self.chunks), self.ask.tokens)
        return self.chunks[wanted - 1][0] if wanted else self.sent_at


def api_root(url: str) -> httpx.URL:
    """Return the URL of the API's /v1/ root, from that of the server or one of its endpoints."""
    try:
        parsed = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise BadInput("--url is not an HTTP address.", "Write it as http://localhost:8080.")
    if b"@" in parsed.raw_path or "@" in parsed.fragment:  # A user's name was taken for the host.
        raise BadInput(
            "--url has an @ after its host.", "In a password, write / ? # and @ as %2F %3F %23 %40."
        )
    path = parsed.path.rstrip("/")
    for ending in ("/completions", "/chat", "/models", "/v1"):
        path = path.removesuffix(ending)
    return parsed.copy_with(path=f"{path}/v1/", query=None, fragment=None)


class OpenAIClient:
    """A client for an OpenAI-compatible server. Its errors never show a credential."""

    def __init__(self, root: httpx.URL, key: str | None, timeout_s: float) -> None:
        self._credentials = _Credentials(root, key)
        self.url = self._credentials.public_url
        self._timeout_s = min(timeout_s, _LONGEST_TIMEOUT_S)
        self._http = httpx.Client(
            base_url=root,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(self._timeout_s, connect=_CONNECT_S),
            trust_env=root.host not in _LOOPBACK,
            # A server that closes idle connections would otherwise look like a broken stream.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def close(self) -> None:
        self._http.close()

    def models(self) -> list[str]:
        try:
            with self._http.stream("GET", "models") as response:
                self._raise_for_status(response)
                listed = json.loads(self._body(response))["data"]
            return [_encodable(str(model["id"])) for model in listed]
        except httpx.HTTPError as error:
            raise self._unreachable(error) from error
        except _MALFORMED as error:
            raise TuneError(
                f"{self.url}/models is not a list of models.", "Check --url."
            ) from error

    def chat(
        self,
        model: str,
        texts: Sequence[str],
        tokens: int,
        *,
        insist: bool,
        prefixes: Sequence[str] = (),
    ) -> list[Reply]:
        """Send the texts at once, each after its prefix if there are any, and return the replies.

        `insist` asks for every token, and for the prompt cache only if there are prefixes, with
        fields that some servers refuse.
        """
        body: dict[str, object] = {
            "model": model,
            "max_tokens": tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if insist:
            body |= {"ignore_eos": True, "cache_prompt": bool(prefixes)}
        replies = [Reply(CompletionRequest((), tokens)) for _ in texts]
        for text, prefix, reply in zip(texts, prefixes or [""] * len(texts), replies, strict=True):
            turns = [("user", prefix), ("assistant", "Go on.")] if prefix else []
            messages = [{"role": role, "content": said} for role, said in (*turns, ("user", text))]
            request = body | {"messages": messages}
            Thread(target=self._receive, args=(request, reply), daemon=True).start()
        for reply in replies:
            self._await(reply, replies)
        if failure := next((reply.failure for reply in replies if reply.failure), None):
            raise failure
        return replies

    def _await(self, reply: Reply, together: Sequence[Reply]) -> None:
        """Wait while any reply makes progress, since this one may be queued behind the others."""

        def left_s() -> float:
            return max(each.progressed_at for each in together) + self._timeout_s - time.monotonic()

        while not reply.done.wait(left_s()):
            if left_s() > 0:
                continue
            if len(reply.chunks) > reply.ask.tokens:
                raise TuneError(
                    f"{self.url} was asked for {reply.ask.tokens} tokens, and did not stop.",
                    "Check that it, and any proxy in front of it, honours max_tokens.",
                )
            raise self._stalled()

    def _receive(self, body: dict[str, object], reply: Reply) -> None:
        """Send one request and fill in its reply, in which any error is stored as `failure`."""
        remedy = "See the server's log: it may have crashed, or run out of memory."
        unlimited = httpx.Timeout(None, connect=_CONNECT_S)  # _await keeps the deadline.
        try:
            reply.sent_at = time.monotonic()
            with self._http.stream(
                "POST", "chat/completions", json=body, timeout=unlimited
            ) as response:
                self._raise_for_status(response)
                self._read_stream(response, reply)
            if not reply.finished:
                raise TuneError("The stream ended in the middle of an answer.", remedy)
            if not reply.prompt_tokens:
                raise TuneError(
                    "The server gives no token counts, and chunks are not tokens.",
                    "Use a version that supports stream_options.include_usage.",
                )
        except TuneError as error:
            reply.failure = error
        except (httpx.ConnectError, httpx.TimeoutException) as error:
            reply.failure = self._unreachable(error)
        except Exception as error:  # Nothing else would report it, and the reply would look whole.
            reply.failure = TuneError(f"The stream broke: {self._quote(error)}.", remedy)
        finally:
            reply.done.set()

    def _read_stream(self, response: httpx.Response, reply: Reply) -> None:
        for event in events(response):
            if event.get("error"):
                cause = f"The server reported: {self._quote(_error_message(event))}."
                raise TuneError(cause, "See its log.") if reply.chunks else _refusal(cause)
            _record_event(event, reply)
            if reply.finished and event.get("usage") and not event.get("choices"):
                return  # Only [DONE] can follow, and some servers do not send it.

    def _body(self, response: httpx.Response) -> bytes:
        """Return the body, or its beginning if it is too long. It must end within the timeout."""
        deadline, body = time.monotonic() + self._timeout_s, bytearray()
        for piece in response.iter_bytes():
            body += piece
            if len(body) > _LARGEST_BODY_BYTES:
                break
            if time.monotonic() > deadline:
                raise self._stalled()
        return bytes(body)

    def _raise_for_status(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        message = self._body(response).decode(errors="replace")
        with contextlib.suppress(*_MALFORMED):
            message = _error_message(json.loads(message))
        code = response.status_code
        cause = f"{self.url} answered {code}: {self._quote(message)}."
        if code in (401, 403):
            raise TuneError(
                cause, "Put its key in OPENAI_API_KEY, or name a variable with --key-env."
            )
        if code == 429:
            raise TuneError(cause, "It limits the rate: lower --parallel, or lift the limit.")
        if code in (400, 413, 422):
            raise _refusal(cause)
        remedies = {404: "Check --url and --model.", 503: "Wait until it has loaded its model."}
        raise TuneError(cause, remedies.get(code, "Check --url, and see the server's log."))

    def _quote(self, message: object) -> str:
        """Return what a server or a library said as one short line, without any credential."""
        text = self._credentials.hide_in(str(message)[: 20 * _QUOTED_LENGTH])
        return _encodable(" ".join(text.split())[:_QUOTED_LENGTH].rstrip("."))

    def _stalled(self) -> TuneError:
        return TuneError(
            f"{self.url} made no progress for {self._timeout_s:g} s.",
            "If it is that slow, raise --timeout.",
        )

    def _unreachable(self, error: httpx.HTTPError) -> TuneError:
        if isinstance(error, httpx.ReadTimeout):
            return self._stalled()
        return TuneError(
            f"Cannot reach {self.url}: {self._quote(error)}.",
            "Check --url, and that the server is up.",
        )


def _record_event(event: dict[str, Any], reply: Reply) -> None:
    """Add a streamed event's text, arrival time and token counts to the reply."""
    now = time.monotonic()
    for choice in event.get("choices") or ():
        reply.responded_at = reply.responded_at or now
        if length := _text_length(choice.get("delta") or {}):
            reply.chunks.append((now, length))
        if length or (choice.get("finish_reason") and not reply.finished):
            reply.first_token_at, reply.last_token_at = reply.first_token_at or now, now
        reply.finished |= bool(choice.get("finish_reason"))
    if usage := event.get("usage"):
        details = usage.get("prompt_tokens_details") or {}
        reply.prompt_tokens = _token_count(usage["prompt_tokens"])
        reply.tokens = _token_count(usage["completion_tokens"])
        reply.cached_tokens = _token_count(details.get("cached_tokens") or 0)


def _text_length(delta: dict[str, Any]) -> int:
    """Return how many characters a chunk adds to the answer, its reasoning and its tool calls."""
    calls = [call.get("function") for call in delta.get("tool_calls") or ()]
    called = sum(
        len(str(function.get(name) or ""))
        for function in filter(None, [*calls, delta.get("function_call")])
        for name in ("name", "arguments")
    )
    # Some servers give the reasoning under both of its names.
    return called + max(len(delta.get(name) or "") for name in _TEXT_FIELDS)


def _token_count(value: Any) -> int:
    if not 0 <= float(value) < 2**32:
        raise TuneError(
            f"The server's usage gives {float(value):g} tokens, which cannot be a count.",
            "See its log, and that of any proxy in front of it.",
        )
    return int(value)


def _encodable(text: str) -> str:
    """Return the text without halves of surrogate pairs, which JSON can spell and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def _error_message(body: dict[str, Any]) -> str:
    error = body.get("error") or body
    if isinstance(error, dict):
        return str(error.get("message") or error.get("detail") or error)
    return str(error)


def _refusal(cause: str) -> Refused:
    if any(word in cause.lower() for word in _TOO_LONG_WORDS):
        return Refused(
            cause,
            "Lower --prompt-tokens, --gen-tokens or any --cached-tokens, "
            "or give the server more context.",
        )
    return Refused(cause, "See the server's log.")


class _Credentials:
    """The API key, and a URL's user, password and any part of its path that looks like a key."""

    def __init__(self, url: httpx.URL, key: str | None) -> None:
        secrets = [key or "", *filter(_LOOKS_LIKE_KEY.search, url.path.split("/"))]
        if url.userinfo:
            basic = b64encode(f"{url.username}:{url.password}".encode()).decode()
            secrets += [url.username, url.password, basic]
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self._pieces = {
            secret[start : start + _SECRET_PIECE_LENGTH]
            for secret in self._secrets
            for start in range(len(secret) - _SECRET_PIECE_LENGTH + 1)
        }
        path = "/".join(_HIDDEN if part in self._secrets else part for part in url.path.split("/"))
        self.public_url = str(url.copy_with(userinfo=b"", path=path)).rstrip("/")

    def hide_in(self, text: str) -> str:
        """Return the text with each secret hidden, and each word that holds a long piece of one."""
        for secret in self._secrets:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", _HIDDEN, text)
        return _WORD.sub(self._hide_word, text)

    def _hide_word(self, word: re.Match[str]) -> str:
        return _HIDDEN if any(piece in word[0] for piece in self._pieces) else word[0]
