"""Prompts of an exact length, from texts of any length."""

import random

from tuner.records import Prompt, Status
from tuner.workloads.endpoint import Endpoint, TrialAborted

_MARK = "TUNE0MARK"
"""A marker that is put in a message, to find that place again in the rendered template."""


class PromptMaker:
    """A maker of prompts of an exact length, in the model's chat template where it has one.

    A text that is too long keeps its end. One that is too short gets shuffled words before it,
    inside the first message. Repeating the text instead would invite the model to copy it, and
    drafting would then look far faster than it is.
    """

    def __init__(self, endpoint: Endpoint, filler_text: str, *, chats: bool) -> None:
        self._endpoint = endpoint
        self._chats = chats
        self._words = filler_text.split()
        self._start = endpoint.tokenize("", add_special=True)[:1]
        self._filler: list[int] = []

    def make(self, prompt: Prompt, length: int) -> list[int]:
        """Return the prompt as exactly `length` tokens."""
        if self._chats and not prompt.messages:
            prompt = Prompt(kind=prompt.kind, messages=[{"role": "user", "content": prompt.text}])
        if not prompt.messages:
            return self.raw(prompt.text, length)
        opening, _, rest = self._endpoint.apply_template(_with_mark(prompt)).rpartition(_MARK)
        return self._fit_to_length(opening, rest, length)

    def numbered(self, prompt: Prompt, length: int, number: int, *, opens: bool) -> list[int]:
        """Return the prompt after a number, so that no cache serves it from another number's.

        Only a prompt that `opens` a context has the token that must come first.
        """
        lead = [*(self._start if opens else []), *self._tokens(f"{number}\n")]
        return lead + self.make(prompt, length - len(lead) + len(self._start))[len(self._start) :]

    def raw(self, text: str, length: int) -> list[int]:
        """Return the text as a prompt of that length, with no template."""
        return self._fit_to_length("", text, length)

    def beginning(self, text: str, length: int) -> list[int]:
        """Return up to `length` tokens from the text's start, with no template."""
        return (self._start + self._tokens(text))[:length]

    def continuing(self, text: str, length: int) -> list[int]:
        """Return a prompt of `length` tokens that makes the model write a long continuation."""
        request = f"{text}\n\nContinue this text, for several pages." if self._chats else text
        return self.make(Prompt(kind="check", text=request), length)

    def follow_up(self, question: str) -> list[int]:
        """Return the tokens that close an answer, ask the question and open the next answer."""
        if not self._chats:
            return self._tokens(f"\n\n{question}\n\n")
        turns = zip(("user", "assistant", "user"), ("Hello", _MARK, question), strict=True)
        chat = Prompt(kind="chat", messages=[{"role": r, "content": text} for r, text in turns])
        return self._tokens(self._endpoint.apply_template(chat).rpartition(_MARK)[2])

    def _fit_to_length(self, opening: str, rest: str, length: int) -> list[int]:
        """Return both texts as `length` tokens, with filler or a cut between them."""
        head, tail = self._tokens(opening), self._tokens(rest)
        if head[: len(self._start)] != self._start:
            head = self._start + head
        head = head[: max(length - len(tail), length // 2, len(self._start))]
        tail = tail[max(0, len(head) + len(tail) - length) :]
        return head + self._filler_tokens(length - len(head) - len(tail)) + tail

    def _filler_tokens(self, length: int) -> list[int]:
        """Return `length` tokens of shuffled words."""
        if len(self._filler) < length:
            # Every word is at least one token.
            self._filler = self._tokens(" ".join(_filler_words(self._words, length)))
        if len(self._filler) < length:
            raise TrialAborted(Status.BAD_OUTPUT, "the server did not tokenize the whole prompt")
        return self._filler[:length]

    def _tokens(self, text: str) -> list[int]:
        return self._endpoint.tokenize(text, add_special=False) if text else []


def _with_mark(prompt: Prompt) -> Prompt:
    """Return the conversation with the mark at the start of the user's first message."""
    messages = list(prompt.messages)
    for index, message in enumerate(messages):
        if message["role"] == "user" and isinstance(content := message.get("content"), str):
            messages[index] = message | {"content": _MARK + content}
            break
    return prompt.model_copy(update={"messages": messages})


class PromptWriter:
    """A writer of prompts of roughly a given length, for a server with no tokenize endpoint.

    No two begin alike, so no cache has seen them. They end in prose, for the model to continue.
    """

    def __init__(self, text: str) -> None:
        self._words = text.split()
        self._tokens_by_words: dict[int, int] = {}

    def words_for(self, tokens: int) -> int:
        """Estimate how many words make a prompt of `tokens` tokens.

        The estimate lies on the line through two prompts that the server has counted: the
        shortest, and the other one that is nearest to `tokens`.
        """
        (few, least), *others = sorted(self._tokens_by_words.items())
        words, counted = min(others, key=lambda known: abs(known[1] - tokens))
        return max(1, round(few + (tokens - least) * (words - few) / max(1, counted - least)))

    def knows(self, tokens: int) -> bool:
        """Return True if a prompt long enough to estimate `tokens` from has been counted."""
        return max(self._tokens_by_words.values()) >= tokens * 3 // 4

    def learn(self, words: int, tokens: int) -> None:
        """Record the server's token count for a prompt of `words` words."""
        self._tokens_by_words[words] = tokens

    def write(self, words: int) -> str:
        """Return a new prompt of `words` words: a random number, shuffled words, then prose."""
        prose = self._words[len(self._words) - min(len(self._words), words // 2) :]
        filler = _filler_words(self._words, words - len(prose) - 1)
        random.shuffle(filler)
        return " ".join([str(random.randrange(10**5, 10**6)), *filler, *prose])


def _filler_words(vocabulary: list[str], count: int) -> list[str]:
    """Return `count` words drawn at random, and the same ones on every call."""
    return random.Random(0).choices(vocabulary, k=max(0, count))
