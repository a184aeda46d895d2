"""Sending requests under deadlines, and checking what the server says about them."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from threading import Event

from tuner.records import Progress, Sample, Stage, Status
from tuner.units import GIB
from tuner.workloads.endpoint import (
    CompletionRequest,
    Endpoint,
    Generation,
    PoolingReply,
    PoolingRequest,
    ProgressCallback,
    TrialAborted,
)

_POLL_S = 0.1
_CLOCK_SLACK = 1.25
_CLOCK_SLACK_S = 0.25


@dataclass(frozen=True)
class Deadlines:
    """How long a server may be silent before it counts as hung."""

    base_s: float = 60
    """The time for what does not scale with the job, such as compiling shaders on a first start."""
    model_bytes: int = 0
    compile_s: float = 0
    """The time for a server that compiles as it starts, and at a new kind of request."""

    @property
    def load_s(self) -> float:
        reading_s = 25 * self.model_bytes / GIB  # A disk that reads 40 MiB/s.
        return self.base_s + self.compile_s + reading_s

    @property
    def image_s(self) -> float:
        """The time for an image, which text speeds do not predict. On a CPU it can be minutes."""
        return 10 * self.base_s

    def first_token_s(self, prompt_tokens: int, known: Sample | None) -> float:
        if known is None:
            return self.load_s
        at_known_speed = prompt_tokens / known.prefill_tps
        depth_penalty = math.sqrt(max(1, prompt_tokens / known.prompt_tokens))
        return self.base_s + self.compile_s + 3 * depth_penalty * at_known_speed

    def next_token_s(self, known: Sample | None) -> float:
        return self.load_s if known is None else self.base_s / 2 + 100 / known.decode_tps


class Requests:
    """The requests of one trial. Each one's deadlines are scaled from the speed seen so far."""

    def __init__(
        self, endpoint: Endpoint, deadlines: Deadlines, on_progress: ProgressCallback
    ) -> None:
        self.endpoint = endpoint
        self._deadlines = deadlines
        self._on_progress = on_progress
        self._last_sample: Sample | None = None
        self._stage_progress = Progress(stage=Stage.LOAD)

    def time(self, ask: CompletionRequest, stage: Stage) -> Generation:
        """Send a request whose timings are used: check its counts, and scale deadlines from it."""
        generation = self.generate(ask, stage)
        sample = sample_of(generation)
        if not ask.reuse_cache:
            self._last_sample = sample
        self._stage_progress = self._progress_plus(ask.tokens, sample.wall_s - sample.ttft_s)
        return generation

    def generate(self, ask: CompletionRequest, stage: Stage) -> Generation:
        return self.together([ask], stage)[0]

    def together(
        self, asks: Sequence[CompletionRequest], stage: Stage, *, staggered: bool = False
    ) -> list[Generation]:
        """Send the requests at once, and return when all have finished.

        If they are `staggered`, each is sent when the one before it has its first token.
        """
        if self._stage_progress.stage is not stage:
            self._stage_progress = Progress(stage=stage)
        generations, queued_tokens = [], sum(len(ask.prompt) for ask in asks)
        for ask in asks:
            generations.append(generation := self.endpoint.generate(ask))
            if staggered:
                self._await(generation, generation.begun, queued_tokens)
        for generation in generations:
            self._await(generation, generation.done, queued_tokens)
            if generation.error or not generation.timings:
                raise TrialAborted(Status.CRASHED, generation.error or "the answer had no timings")
        return generations

    def wait_for_disk(self, done: Event, size_bytes: int) -> None:
        """Wait while the server reads or writes a file of about this size."""
        allowed_s, began = replace(self._deadlines, model_bytes=size_bytes).load_s, time.monotonic()
        while not done.wait(_POLL_S):
            self._on_progress(Progress(stage=Stage.PREFIX))
            if time.monotonic() - began > allowed_s:
                raise TrialAborted(Status.TIMEOUT, f"a prefix's file took over {allowed_s:.0f} s")

    def pool(self, ask: PoolingRequest, tokens: int, stage: Stage) -> PoolingReply:
        """Send about `tokens` tokens to embed or rerank. End the trial if the server stalls."""
        self._on_progress(Progress(stage=stage))
        allowed_s = self._deadlines.first_token_s(tokens, self._last_sample)
        sent_at, reply = time.monotonic(), self.endpoint.pool(ask)
        while not reply.done.wait(_POLL_S):
            silent_s = time.monotonic() - sent_at
            progress = Progress(stage=stage, tokens=tokens, elapsed_s=silent_s)
            self._on_progress(progress if stage.times_reading else Progress(stage=stage))
            if silent_s > allowed_s:
                raise TrialAborted(Status.TIMEOUT, f"silent for {silent_s:.0f} s during {stage}")
        if not reply.error:
            self._last_sample = pooling_sample(tokens, [reply.wall_s])
        return reply

    def _await(self, generation: Generation, event: Event, queued_tokens: int) -> None:
        """Wait for one of a generation's events, and report progress. End the trial on a stall."""
        ask, stage = generation.ask, self._stage_progress.stage
        timed_prefill = stage is Stage.DECODE and not ask.reuse_cache
        self._on_progress(Progress(stage=Stage.PREFILL if timed_prefill else stage))
        while not event.wait(_POLL_S):
            now = time.monotonic()
            silent_s = now - (generation.last_token_at or generation.sent_at)
            allowed_s = self._deadlines.first_token_s(queued_tokens, self._last_sample)
            if ask.image_side:
                allowed_s = self._deadlines.image_s
            if generation.first_token_at:
                if queued_tokens == len(ask.prompt):  # Otherwise it may wait for another's prompt.
                    allowed_s = self._deadlines.next_token_s(self._last_sample)
                self._on_progress(
                    self._progress_plus(generation.tokens, now - generation.first_token_at)
                )
            else:
                prefill = Progress(stage=Stage.PREFILL, tokens=len(ask.prompt), elapsed_s=silent_s)
                self._on_progress(prefill if timed_prefill else self._stage_progress)
            if silent_s > allowed_s:
                raise TrialAborted(
                    Status.TIMEOUT,
                    f"silent for {silent_s:.0f} s after {generation.tokens} of {ask.tokens} tokens",
                )

    def _progress_plus(self, tokens: int, elapsed_s: float) -> Progress:
        """Return the stage's progress plus one request, which alone may be too short to judge."""
        return Progress(
            stage=self._stage_progress.stage,
            tokens=self._stage_progress.tokens + max(0, tokens - 1),
            elapsed_s=self._stage_progress.elapsed_s + elapsed_s,
        )


def pooling_sample(tokens: int, times_s: Sequence[float]) -> Sample:
    """Return the figures of a request to embed or rerank, from the time of each repeat of it."""
    mean_s = sum(times_s) / len(times_s)
    return Sample(
        prompt_tokens=tokens,
        prompt_ms=round(1000 * mean_s, 3),
        generated_tokens=0,
        generated_ms=0,
        ttft_s=round(mean_s, 4),
        wall_s=round(mean_s, 4),
    )


def joint_decode_tps(streams: Sequence[tuple[Generation, float]]) -> float:
    """Return the total decode speed of streams, each given with its tokens after the first."""
    start = min(stream.first_token_at or 0 for stream, _ in streams)
    end = max(stream.last_token_at or 0 for stream, _ in streams)
    return sum(tokens for _, tokens in streams) / (end - start)


def clock_agrees(sample: Sample) -> bool:
    """Return True if the server's timers agree with the wall clock."""
    claimed_s = (sample.prompt_ms + sample.generated_ms) / 1000
    too_long = claimed_s > sample.wall_s * _CLOCK_SLACK + _CLOCK_SLACK_S
    seen_decode_s = sample.wall_s - sample.ttft_s
    too_short = seen_decode_s > sample.generated_ms / 1000 * _CLOCK_SLACK + _CLOCK_SLACK_S
    return not (too_long or too_short)


def sample_of(generation: Generation) -> Sample:
    """Return a finished generation's figures. End the trial if its counts or timers are wrong."""
    ask, timings, last_token_at = generation.ask, generation.timings, generation.last_token_at
    assert timings
    assert last_token_at
    if timings.generated_tokens != ask.tokens:
        raise TrialAborted(
            Status.BAD_OUTPUT, f"generated {timings.generated_tokens} tokens of {ask.tokens}"
        )
    if not ask.reuse_cache and timings.prompt_tokens != len(ask.prompt):
        raise TrialAborted(
            Status.BAD_OUTPUT,
            f"processed {timings.prompt_tokens} prompt tokens of {len(ask.prompt)}",
        )
    if min(timings.prompt_tokens, timings.prompt_ms, timings.generated_ms) <= 0:
        raise TrialAborted(Status.BAD_OUTPUT, "the server's timers read zero")
    return Sample(
        prompt_tokens=timings.prompt_tokens,
        prompt_ms=timings.prompt_ms,
        generated_tokens=timings.generated_tokens,
        generated_ms=timings.generated_ms,
        drafted=timings.drafted,
        accepted=timings.accepted,
        ttft_s=round((generation.first_token_at or last_token_at) - generation.sent_at, 4),
        wall_s=round(last_token_at - generation.sent_at, 4),
    )
