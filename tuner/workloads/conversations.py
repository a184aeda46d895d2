"""A ladder's workload: prompts that nearly fill the context, and turns that reuse their cache."""

from collections.abc import Iterator

from tuner.records import JobSpec, Sample, Stage, Turn
from tuner.workloads import quality
from tuner.workloads.endpoint import CompletionRequest, Generation
from tuner.workloads.requests import Requests, sample_of
from tuner.workloads.tokens import PromptMaker

_QUESTIONS = (
    "What happened after that? Go on from where you stopped.",
    "Now tell it as one of the others would have seen it.",
    "Last of all, sum the whole of it up in a few sentences.",
)
FOLLOW_UPS = len(_QUESTIONS)
_MAX_ANSWER_TOKENS = 64


class Conversations:
    """One long conversation in each of the server's slots."""

    def __init__(
        self, requests: Requests, maker: PromptMaker, job: JobSpec, opening: str, users: int
    ) -> None:
        self._requests = requests
        self._job = job
        share = job.ctx // 32
        self._answer_tokens = max(2, min(_MAX_ANSWER_TOKENS, share))
        self._questions = [maker.follow_up(text)[-share:] for text in _QUESTIONS]
        later = sum(len(question) + self._answer_tokens for question in self._questions)
        self._opening = maker.continuing(opening, max(1, job.ctx - job.gen_tokens - later - 1))
        self._texts = [self._opening] * users
        self._answers: list[int] = []
        """The first user's, which are checked for garbage."""

    def begin(self) -> Sample:
        """Send each user's long opening prompt in turn, and return the first one's sample."""
        asks = (
            CompletionRequest(self._opening, self._job.gen_tokens, slot=slot, seed=slot + 1)
            for slot in range(len(self._texts))
        )
        samples = [self._add(self._requests.time(ask, Stage.FILL)) for ask in asks]
        return samples[0]

    def follow_up(self) -> Iterator[Turn]:
        """Have all the users ask each question, and yield the figures of their turns."""
        for question in self._questions:
            asks = [
                CompletionRequest(text + question, self._answer_tokens, True, slot, slot + 1)
                for slot, text in enumerate(self._texts)
            ]
            for answer in self._requests.together(asks, Stage.FILL, staggered=True):
                yield Turn(**dict(self._add(answer)), context_tokens=len(answer.ask.prompt))

    def check_answers(self) -> int:
        """Look for garbage in one user's answers together, and return how many tokens they had."""
        if quality.garbage(self._opening, self._answers):
            ask = CompletionRequest(self._opening, len(self._answers), reuse_cache=True)
            quality.check_generation(self._requests, ask, Stage.FILL, None)
        return len(self._answers)

    def _add(self, answer: Generation) -> Sample:
        """Add an answer to its conversation, and return its sample."""
        self._texts[answer.ask.slot] = [*answer.ask.prompt, *answer.token_ids]
        if answer.ask.slot == 0:
            self._answers += answer.token_ids
        return sample_of(answer)
