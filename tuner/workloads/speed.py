"""The work of a trial: prove that the server answers, warm it up, time it, and fill it."""

from collections.abc import Iterator
from importlib.resources import files

from tuner.records import Job, Sample, Settings, Stage, Status
from tuner.workloads.endpoint import Endpoint, TrialAborted
from tuner.workloads.requests import Requests, clock_agrees

_WARM_UP_PROMPT_TOKENS = 64  # Over 32, so that the kernels for batches are loaded too.
_WARM_UP_GEN_TOKENS = 32
# Requests to one process share its luck, so many of them tell little more than a few.
_MOST_SAMPLES = 3
_ENOUGH_DECODE_MS = 3000


def builtin_prompt() -> str:
    return files("tuner.workloads").joinpath("prompt.txt").read_text(encoding="utf-8")


class Workload:
    def __init__(self, requests: Requests, job: Job, text: str) -> None:
        self._requests = requests
        self._job = job
        self._text = text
        self._tokens: list[int] = []

    def prove_ready(self) -> None:
        """A server can be healthy and still fail every request."""
        self._requests.run(self._prompt(_WARM_UP_PROMPT_TOKENS), 2, Stage.LOAD)

    def warm_up(self) -> None:
        tokens = min(_WARM_UP_GEN_TOKENS, self._job.gen_tokens)
        self._requests.run(self._prompt(_WARM_UP_PROMPT_TOKENS), tokens, Stage.WARM_UP)

    def samples(self) -> Iterator[Sample]:
        """The first request times the prefill. The others decode again from its cached prompt."""
        decoded_ms = 0.0
        for index in range(_MOST_SAMPLES):
            sample = self._checked(reuse_cache=index > 0)
            yield sample
            decoded_ms += sample.generated_ms
            if decoded_ms >= _ENOUGH_DECODE_MS:
                return

    def fill_context(self, settings: Settings) -> Sample:
        """Fill every slot to its end and decode there. Returns one stream's speed at that depth."""
        tokens = self._job.gen_tokens
        prompt = self._prompt(self._job.ctx - tokens - 1, most=self._job.ctx)
        slots = range(1 if settings.shared_ctx else settings.parallel)
        filled = [self._requests.run(prompt, tokens, Stage.FILL, slot=s) for s in slots]
        if len(slots) > 1:
            endpoint, all_prompts = self._requests.endpoint, len(prompt) * len(slots)
            together = [endpoint.generate(prompt, tokens, reuse_cache=True, slot=s) for s in slots]
            for generation in together:
                self._requests.finish(generation, all_prompts, tokens, Stage.FILL, fresh=False)
        return _whole_prompt(filled[-1], len(prompt))

    def _checked(self, *, reuse_cache: bool) -> Sample:
        prompt = self._prompt(self._job.prompt_tokens)
        for _ in range(2):  # One disagreement can be a hiccup on our side.
            sample = self._requests.run(
                prompt, self._job.gen_tokens, Stage.DECODE, reuse_cache=reuse_cache
            )
            if clock_agrees(sample):
                return sample if reuse_cache else _whole_prompt(sample, len(prompt))
        raise TrialAborted(
            Status.BAD_OUTPUT,
            f"the server claims {sample.generated_ms / 1000:.2f} s of decoding, "
            f"but the clock saw {sample.wall_s - sample.ttft_s:.2f} s",
        )

    def _prompt(self, length: int, most: int | None = None) -> list[int]:
        length = min(length, most or self._job.prompt_tokens)
        if len(self._tokens) < length:
            self._tokens = _tokens_of(self._requests.endpoint, self._text, length)
        return self._tokens[:length]


def _tokens_of(endpoint: Endpoint, text: str, length: int) -> list[int]:
    """At least `length` tokens of the text, repeated if need be."""
    once = endpoint.tokenize(text)
    if len(once) >= length:
        return once
    # Tokenized again as a whole, so that the start-of-text token appears only once.
    repeated = endpoint.tokenize("\n".join([text] * (2 * length // max(1, len(once)) + 1)))
    if len(repeated) < length:
        raise TrialAborted(Status.BAD_OUTPUT, "the server did not tokenize the whole prompt")
    return repeated


def _whole_prompt(sample: Sample, length: int) -> Sample:
    if sample.prompt_tokens != length:
        raise TrialAborted(
            Status.BAD_OUTPUT, f"processed {sample.prompt_tokens} prompt tokens of {length}"
        )
    return sample
