"""Prompts of an exact length, from texts of any length."""

import random

from tuner.records import Prompt, Status
from tuner.workloads.endpoint import Endpoint, TrialAborted


class PromptMaker:
    """A text that is too long keeps its end. One that is too short gets filler before it.

    The filler is shuffled words. Repeating the text instead would invite the model to copy it,
    and drafting would then look far faster than it is.
    """

    def __init__(self, endpoint: Endpoint, filler_text: str) -> None:
        self._endpoint = endpoint
        self._words = filler_text.split()
        self._start = endpoint.tokenize("", add_special=True)[:1]
        self._filler: list[int] = []

    def make(self, prompt: Prompt, length: int) -> list[int]:
        text = self._endpoint.apply_template(prompt.messages) if prompt.messages else prompt.text
        tokens = self._endpoint.tokenize(text, add_special=False)
        kept = min(len(tokens), length - len(self._start))
        return self.filler(length - kept) + tokens[len(tokens) - kept :]

    def filler(self, length: int) -> list[int]:
        if len(self._filler) < length:
            # Every word is at least one token.
            words = random.Random(0).choices(self._words, k=length)
            self._filler = self._start + self._endpoint.tokenize(" ".join(words), add_special=False)
        if len(self._filler) < length:
            raise TrialAborted(Status.BAD_OUTPUT, "the server did not tokenize the whole prompt")
        return self._filler[:length]
