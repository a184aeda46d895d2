"""The requests that a trial sends to warm up its server, time it, check it and fill it."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from statistics import fmean

from tuner.records import (
    Fluency,
    JobSpec,
    Probe,
    Prompt,
    RunSettings,
    Sample,
    Stage,
    Status,
    Texts,
)
from tuner.workloads import quality
from tuner.workloads.agents import Agents, SavedPrefixes
from tuner.workloads.conversations import Conversations
from tuner.workloads.endpoint import Capabilities, CompletionRequest, TrialAborted
from tuner.workloads.requests import Requests, clock_agrees, joint_decode_tps, sample_of
from tuner.workloads.tokens import PromptMaker

_WARM_UP_PROMPT_TOKENS = 64  # Over 32, so that the kernels for batches are loaded too.
_WARM_UP_GEN_TOKENS = 32
_AFTER_LAST_CHECKPOINT = 4  # A recurrent model reads a prompt's last tokens as a batch apart.
# Requests to one process share its noise, so many samples tell little more than a few.
MAX_SAMPLES = 4
_MIN_DECODE_MS, _MAX_DECODE_MS = 1500, 4000
CLEAR_GAP = 0.15
_STEADY_SPREAD = 0.02
_MAX_SEEDS = 3
_IMAGE_ANSWER_TOKENS = 32
_TOP_OF_A_YARDSTICK, _TOP_OF_A_QUANTIZATION = 256, 1024
"""With only the top 32, a coarse file's divergence reads a third too low. The first are saved."""


class Workload:
    """The steps that tasks are made of, for one running server and one job."""

    def __init__(
        self, requests: Requests, job: JobSpec, texts: Texts, abilities: Capabilities
    ) -> None:
        self.abilities = abilities
        self._requests = requests
        self._job = job
        self._prompts = texts.prompts
        self._check_text = texts.check
        self._maker = PromptMaker(requests.endpoint, texts.check, chats=abilities.chats)
        self._probe = cache(partial(quality.probe, requests))

    def check_ready(self) -> None:
        """Send a tiny request, since a server can report good health and fail every request."""
        self._requests.time(CompletionRequest(self._warm_up_prompt(), 2), Stage.LOAD)

    def warm_up(self) -> None:
        tokens = min(_WARM_UP_GEN_TOKENS, self._job.gen_tokens)
        self._requests.time(CompletionRequest(self._warm_up_prompt(), tokens), Stage.WARM_UP)

    def warm_up_batch(self, ubatch: int) -> None:
        """Prefill one whole batch. On the first, Vulkan compiles pipelines and CUDA grows pools."""
        tokens = min(ubatch + _AFTER_LAST_CHECKPOINT, self._job.prompt_tokens)
        self._requests.generate(CompletionRequest(self._maker.raw("", tokens), 1), Stage.WARM_UP)

    def samples(self, best_tps_so_far: float | None) -> Iterator[Sample]:
        """Yield samples of the first prompt until there are enough. Only the first prefills it."""
        ask, taken = self._ask(self._prompts[0]), list[Sample]()
        while not taken or not _has_enough_samples(taken, best_tps_so_far):
            taken.append(self._timed_sample(ask.again() if taken else ask)[0])
            yield taken[-1]

    def varied_samples(self) -> Iterator[Sample]:
        """Yield one sample for each prompt, for a server whose speed depends on what it writes.

        An answer that loops is asked for again with other seeds, and marked if it still does.
        """
        for index, prompt in enumerate(self._prompts):
            first = self._ask(prompt).again() if index else self._ask(prompt)
            prefill, looping = self._timed_sample(first)
            sample = prefill
            for seed in range(2, _MAX_SEEDS + 1):
                if looping:
                    sample, looping = self._timed_sample(first.again(seed))
            read = {
                name: getattr(prefill, name) for name in ("prompt_tokens", "prompt_ms", "ttft_s")
            }
            yield sample.model_copy(update={**read, "kind": prompt.kind, "looped": looping})

    def throughput_tps(self, settings: RunSettings) -> float:
        """Return the wall-clock speed of all the slots decoding at once, each its own prompt."""
        asks = [
            self._ask(self._prompts[slot % len(self._prompts)], slot).again(seed=slot + 100)
            for slot in range(settings.parallel)
        ]
        for ask in asks:
            self._requests.generate(ask.only_prefill(), Stage.TOGETHER)
        streams = self._requests.together(asks, Stage.TOGETHER)
        return round(joint_decode_tps([(s, sample_of(s).generated_tokens - 1) for s in streams]), 2)

    def reference_probe(self, tokens: int, earlier: Probe | None) -> Probe:
        """Answer the check's prompt, and return the predictions along the answer's first tokens.

        A chat model is trained only on its own turns, and on other text any small change moves
        its predictions far. An `earlier` reference's text is reused if it is long enough, so that
        one pass over the text serves for both references.
        """
        ask = self._check_ask(tokens)
        answer = self._requests.generate(ask, Stage.CHECK).token_ids
        text = [*ask.prompt, *answer[: tokens - len(ask.prompt)]]
        if earlier and len(earlier.text) >= tokens:
            text = earlier.text
        fluency = quality.fluency_of(ask.prompt, answer)
        return self._probe(tuple(text)).model_copy(update={"fluency": fluency})

    def divergence_from(self, reference: Probe) -> float | None:
        """Return the KL divergence of the server's predictions from the reference's."""
        text = reference.text or self._maker.raw(self._check_text, reference.tokens)
        return quality.divergence(reference, self._probe(tuple(text)))

    def chunk_probe(self, tokens: int, like: Probe | None) -> Probe:
        """Return the predictions over the second half of the check text's first tokens.

        These are the positions that llama-perplexity scores in a chunk of that length.
        """
        text = like.text if like else self._maker.beginning(self._check_text, tokens)[:-1]
        top_tokens = _TOP_OF_A_QUANTIZATION if like else _TOP_OF_A_YARDSTICK
        return quality.probe(self._requests, text, len(text) // 2, top_tokens)

    def check_generation(self, tokens: int, reference: Fluency | None) -> int:
        """Look for garbage in an answer to the check's prompt, and return the answer's length."""
        ask = self._check_ask(tokens).again()
        return len(quality.check_generation(self._requests, ask, Stage.CHECK, reference).token_ids)

    def check_image(self, reference: Fluency | None, *, on_gpu: bool) -> None:
        quality.check_generation(self._requests, self._image_ask(on_gpu), Stage.CHECK, reference)

    def show_image(self, stage: Stage, *, on_gpu: bool) -> None:
        """Send an image, only to see that the server survives it."""
        self._requests.generate(self._image_ask(on_gpu).only_prefill(), stage)

    def fill_context(self, settings: RunSettings, reference: Fluency | None) -> Sample:
        """Fill every slot to its end, decode there, and return one stream's sample."""
        tokens = checked_tokens(self._job.ctx)
        prompt = self._maker.continuing(self._check_text, self._job.ctx - tokens - 1)
        slots = range(1 if settings.shared_ctx else settings.parallel)
        asks = [CompletionRequest(prompt, tokens, slot=slot) for slot in slots]
        filled = [
            quality.check_generation(self._requests, ask, Stage.FILL, reference) for ask in asks
        ]
        if len(asks) > 1:
            self._requests.together([ask.again() for ask in asks], Stage.FILL)
        return sample_of(filled[-1])

    def agents(self, users: int, saved: SavedPrefixes | None) -> Agents:
        return Agents(self._requests, self._maker, self._job, self._prompts, users, saved)

    def conversations(self, users: int) -> Conversations:
        return Conversations(self._requests, self._maker, self._job, self._check_text, users)

    def _ask(self, prompt: Prompt, slot: int = 0) -> CompletionRequest:
        tokens = self._maker.make(prompt, self._job.prompt_tokens)
        return CompletionRequest(tokens, self._job.gen_tokens, slot=slot)

    def _check_ask(self, tokens: int) -> CompletionRequest:
        """Return the request whose prompt, with the start of its answer, is `tokens` long."""
        answer_tokens = checked_tokens(self._job.ctx)
        prompt_tokens = tokens - min(quality.POSITIONS, answer_tokens)
        return CompletionRequest(
            self._maker.continuing(self._check_text, prompt_tokens), answer_tokens
        )

    def _image_ask(self, on_gpu: bool) -> CompletionRequest:
        tokens = min(_IMAGE_ANSWER_TOKENS, checked_tokens(self._job.ctx))
        return CompletionRequest(
            (), tokens, image_side=quality.image_side(self._job.ctx, on_gpu=on_gpu)
        )

    def _warm_up_prompt(self) -> list[int]:
        return self._maker.raw("", min(_WARM_UP_PROMPT_TOKENS, self._job.prompt_tokens))

    def _timed_sample(self, ask: CompletionRequest) -> tuple[Sample, bool]:
        """Return a sample whose timers agree with the clock, and whether its text loops."""
        for _ in range(2):  # One disagreement can be a delay in tune itself.
            generation = self._requests.time(ask, Stage.DECODE)
            if clock_agrees(sample := sample_of(generation)):
                return sample, quality.loops(generation.token_ids)
        raise TrialAborted(
            Status.BAD_OUTPUT,
            f"the server claims {sample.generated_ms / 1000:.2f} s of decoding, "
            f"but the clock saw {sample.wall_s - sample.ttft_s:.2f} s",
        )


def checked_tokens(ctx: int) -> int:
    """Return how many generated tokens are checked for garbage at this context size."""
    return min(quality.CHECKED_TOKENS, ctx // 4)


def _has_enough_samples(taken: Sequence[Sample], best_tps_so_far: float | None) -> bool:
    """Return True if the sampling budget is spent, or the speed is steady or far from a rival's."""
    speeds = [sample.decode_tps for sample in taken]
    decoded_ms = sum(sample.generated_ms for sample in taken)
    far_from_rival = (
        best_tps_so_far is not None and abs(fmean(speeds) / best_tps_so_far - 1) > CLEAR_GAP
    )
    steady = len(speeds) > 1 and max(speeds) / min(speeds) < 1 + _STEADY_SPREAD
    spent = len(taken) >= MAX_SAMPLES or decoded_ms + taken[-1].generated_ms > _MAX_DECODE_MS
    return spent or (decoded_ms >= _MIN_DECODE_MS and (far_from_rival or steady))
