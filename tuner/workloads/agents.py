"""An agent's workload: short turns on long prefixes that the server already holds."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.records import Blame, JobSpec, Prompt, Sample, Stage, Status
from tuner.workloads import quality
from tuner.workloads.endpoint import ANY_SLOT, CompletionRequest, Generation, TrialAborted
from tuner.workloads.requests import Requests, sample_of
from tuner.workloads.tokens import PromptMaker

_ROUNDS = 3
_UNSAVED_TOKENS = 64
"""The end of a prefix is always read anew. Older builds save no checkpoints, and that makes one."""
_DISK_MARGIN = 2


@dataclass(frozen=True)
class SavedPrefixes:
    """Where trials with one layout of the cache leave their prefixes for each other."""

    folder: Path
    layout: str
    size_bytes: int
    """About how large one prefix's file is."""

    def file(self, user: int) -> Path:
        return self.folder / f"{self.layout}-{user}.bin"

    @property
    def has_room(self) -> bool:
        return shutil.disk_usage(self.folder).free > _DISK_MARGIN * self.size_bytes


@dataclass(frozen=True)
class Agents:
    """Some users of one server, each with a prefix of their own."""

    requests: Requests
    maker: PromptMaker
    job: JobSpec
    prompts: Sequence[Prompt]
    users: int
    saved: SavedPrefixes | None

    def turns(self, *, by_kind: bool) -> Iterator[list[Sample]]:
        """Fill the prefixes, then yield each round's turns: one for each user.

        Every turn follows the prefix itself, as when an agent drops its last step. So all are at
        one depth, and the server must be able to go back.
        """
        prefixes = [self._fill(user) for user in range(self.users)]
        for number in range(_ROUNDS):
            prompts = [self._prompt(number + user) for user in range(self.users)]
            asks = [self._ask(*each, number) for each in zip(prefixes, prompts, strict=True)]
            answers = self.requests.together(asks, Stage.DECODE, staggered=True)
            yield [
                self._sample(answer, prompt.kind if by_kind else None)
                for answer, prompt in zip(answers, prompts, strict=True)
            ]

    def _prompt(self, number: int) -> Prompt:
        return self.prompts[number % len(self.prompts)]

    def _fill(self, user: int) -> list[int]:
        """Put a user's prefix into their slot, from an earlier trial's file if there is one."""
        prefix = self.maker.numbered(self._prompt(user), self.job.cached_tokens, user, opens=True)
        requests, endpoint = self.requests, self.requests.endpoint

        def read(tokens: Sequence[int]) -> None:
            requests.generate(CompletionRequest(tokens, 1, True, user), Stage.PREFIX)

        if (saved := self.saved) and (file := saved.file(user)).exists():
            requests.wait_for_disk(endpoint.restore_slot(user, file.name), saved.size_bytes)
        elif saved and saved.has_room:
            read(prefix[:-_UNSAVED_TOKENS])
            partial = file.with_suffix(".partial")
            requests.wait_for_disk(endpoint.save_slot(user, partial.name), saved.size_bytes)
            if partial.exists():  # A server with a projector refuses to save.
                partial.replace(file)
        read(prefix)
        return prefix

    def _ask(self, prefix: list[int], prompt: Prompt, number: int) -> CompletionRequest:
        turn = self.maker.numbered(prompt, self.job.prompt_tokens, number, opens=False)
        return CompletionRequest(prefix + turn, self.job.gen_tokens, True, ANY_SLOT, number + 1)

    def _sample(self, answer: Generation, kind: str | None) -> Sample:
        """Return a turn as its user saw it. End the trial if the server read the prefix again.

        The server's timers leave out waiting, and moving caches to and from RAM.
        """
        sample = sample_of(answer)
        cached_tokens = len(answer.ask.prompt) - sample.prompt_tokens
        if cached_tokens < self.job.cached_tokens / 2:
            raise TrialAborted(
                Status.UNSUPPORTED,
                f"a turn took only {cached_tokens} of {self.job.cached_tokens} tokens from the "
                "prompt cache",
                blame=Blame.CONFIGURATION,
            )
        seen = {
            "prompt_tokens": self.job.prompt_tokens,
            "prompt_ms": 1000 * sample.ttft_s,
            "generated_ms": max(1000 * (sample.wall_s - sample.ttft_s), sample.generated_ms),
            "cached_tokens": cached_tokens,
            "kind": kind,
            "looped": bool(kind) and quality.loops(answer.token_ids),
        }
        return sample.model_copy(update=seen)
