"""tune bench: measure a server that is already running."""

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import product
from pathlib import Path

from tuner.errors import BadInput, TuneError
from tuner.progress import Listener
from tuner.records import Bench, BenchFailure, BenchRow
from tuner.report.bench import BenchTest, name_of, progress_line
from tuner.report.page import write_report
from tuner.store.files import default_run_path, write_record
from tuner.store.folder import check_unused
from tuner.store.stored import BENCH
from tuner.workloads.openai import OpenAIClient, Refused, Reply, api_root
from tuner.workloads.prompts import check_text
from tuner.workloads.replies import bench_row
from tuner.workloads.tokens import PromptWriter

_KEY_VARIABLES = ("LLAMA_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY")
_PINGS = 5
_CALIBRATION_WORDS = 32
_WARM_UP_TOKENS = 8
_PREFIX_SAMPLE_TOKENS = 2048
"""A prompt this long gives the tokens in a word well enough to size any prefix."""


@dataclass(frozen=True)
class BenchRequest:
    """The options of tune bench."""

    url: str
    model: str | None = None
    prompt_tokens: list[int] = field(default_factory=lambda: [512, 2048])
    cached_tokens: list[int] = field(default_factory=lambda: [0])
    gen_tokens: list[int] = field(default_factory=lambda: [128])
    parallel: list[int] = field(default_factory=lambda: [1])
    runs: int = 3
    key_env: str | None = None
    timeout_s: float = 600
    out: Path | None = None


@dataclass(frozen=True)
class BenchResult:
    """A benchmark's measurements, and the folder that holds them."""

    path: Path
    bench: Bench
    interrupted: bool


def bench(request: BenchRequest, listener: Listener) -> BenchResult:
    """Run the benchmark. If it ends early, the finished rows are still saved and returned."""
    if request.out:
        check_unused(request.out)
    client = OpenAIClient(api_root(request.url), _api_key(request.key_env), request.timeout_s)
    with contextlib.closing(client):
        sender = _Sender(client, _model_name(client, request.model))
        listener.say(f"Measuring {sender.model} at {client.url}")
        sender.warm_up()
        now = datetime.now(UTC).isoformat(timespec="seconds")
        result = Bench(
            created=now, url=client.url, model=sender.model, latency_s=_latency_s(client)
        )
        path = request.out or default_run_path(f"{Path(sender.model).stem}-bench")
        path.mkdir(parents=True, exist_ok=True)
        try:
            _run_tests(result, request, sender, path / BENCH, listener)
            interrupted = False
        except KeyboardInterrupt:
            interrupted = True
    write_record(path / BENCH, result)
    write_report(path, listener)
    return BenchResult(path, result, interrupted)


class _Sender:
    """A sender of chat requests that sizes its prompts from the server's token counts."""

    def __init__(self, client: OpenAIClient, model: str) -> None:
        self.model = model
        self._client = client
        self._writer = PromptWriter(check_text())
        self._insist = True
        self._prefixes: dict[int, list[str]] = {}

    def warm_up(self) -> None:
        """Warm the server up, and learn its chat template's length and its tokens per word."""
        try:
            self.send(1, _WARM_UP_TOKENS)
        except Refused:
            self._insist = False
            self.send(1, _WARM_UP_TOKENS)
        self.send(_CALIBRATION_WORDS, _WARM_UP_TOKENS)

    def row(self, test: BenchTest, runs: int, latency_s: float) -> BenchRow:
        if not self._writer.knows(test.prompt_tokens):  # A little under, so as not to pass a limit.
            self.send(self._writer.words_for(test.prompt_tokens * 7 // 8), 1)
        words, streams = self._writer.words_for(test.prompt_tokens), test.parallel
        prefixes = self._held_prefixes(test.prefix_tokens, streams) if test.prefix_tokens else []
        replies = [self.send(words, test.gen_tokens, streams, prefixes) for _ in range(runs)]
        return bench_row(test.prompt_tokens, replies, latency_s, test.prefix_tokens)

    def send(
        self, words: int, tokens: int, streams: int = 1, prefixes: Sequence[str] = ()
    ) -> list[Reply]:
        texts = [self._writer.write(words) for _ in range(streams)]
        replies = self._client.chat(
            self.model, texts, tokens, insist=self._insist, prefixes=prefixes
        )
        if not prefixes:
            self._writer.learn(words, replies[0].prompt_tokens)
        return replies

    def _held_prefixes(self, tokens: int, streams: int) -> list[str]:
        """Return a prefix for each stream, which the server has just seen. Tests share them."""
        if tokens not in self._prefixes:
            sample_tokens = min(tokens, _PREFIX_SAMPLE_TOKENS)
            if not self._writer.knows(sample_tokens):
                self.send(self._writer.words_for(sample_tokens), 1)
            self._prefixes[tokens] = []
        prefixes = self._prefixes[tokens]
        while len(prefixes) < streams:
            prefixes.append(self._writer.write(self._writer.words_for(tokens)))
        self.send(1, 1, streams, prefixes[:streams])
        return prefixes[:streams]


def _run_tests(
    result: Bench, request: BenchRequest, sender: _Sender, file: Path, listener: Listener
) -> None:
    """Add a row or a failure to `result` for each test. Any error but a refusal ends the tests."""
    sizes = product(
        request.cached_tokens, request.prompt_tokens, request.gen_tokens, request.parallel
    )
    tests = [BenchTest(prompt, gen, streams, prefix) for prefix, prompt, gen, streams in sizes]
    for number, test in enumerate(tests, start=1):
        write_record(file, result)
        listener.say(f"Test {number} of {len(tests)}: {name_of(test)}")
        try:
            result.rows.append(sender.row(test, request.runs, result.latency_s))
            listener.say(f"  {progress_line(result.rows[-1])}")
        except TuneError as error:
            result.failures.append(
                BenchFailure(test=name_of(test), cause=error.cause, remedy=error.remedy)
            )
            if not isinstance(error, Refused):
                return


def _api_key(variable: str | None) -> str | None:
    """Return the API key from `variable`, or else from the first of the usual ones that is set."""
    if variable and not os.environ.get(variable):
        # The message leaves out the option's value, which could be the key itself.
        raise BadInput(
            "The variable that --key-env names is not set.", "Give its name, not the key."
        )
    names = [variable] if variable else _KEY_VARIABLES
    keys = (os.environ.get(name, "").strip() for name in names)
    key = next(filter(None, keys), None)
    if key and not (key.isascii() and key.isprintable()):
        raise BadInput("The API key has characters that HTTP cannot carry.", "Copy it again.")
    return key


def _model_name(client: OpenAIClient, wanted: str | None) -> str:
    """Return the model name to send. An unlisted name is accepted, since servers take aliases."""
    served = client.models()
    if wanted or len(served) == 1:
        return wanted or served[0]
    raise BadInput(
        f"{client.url} lists {len(served)} models.",
        f"Give --model one of {', '.join(served)}." if served else "Give --model its name.",
    )


def _latency_s(client: OpenAIClient) -> float:
    """Return the shortest round trip of a few requests that give the server no work."""

    def round_trip_s() -> float:
        started = time.monotonic()
        client.models()
        return time.monotonic() - started

    return round(min(round_trip_s() for _ in range(_PINGS)), 4)
