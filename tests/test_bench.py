"""tune bench: a real llama-server, and a fake with the habits of other servers."""

import csv
import io
import json

import httpx
import pytest

from support.command import is_up, run_tune, running, wait_until
from support.openai_server import openai_server
from tuner.llamacpp.client import free_port
from tuner.workloads.endpoint import Ask
from tuner.workloads.openai import Reply, api_root
from tuner.workloads.replies import bench_row


@pytest.fixture
def fake():
    with openai_server() as server:
        yield server


@pytest.fixture
def bench(fake, tmp_path):
    def bench(*more, url=fake.url, env=None, expect=0, **habits):
        fake.habits |= habits
        sizes = ["--prompt-tokens", 512, "--gen-tokens", 16, "--runs", 2]
        return run_tune("bench", "--url", url, *sizes, *more, env=env, cwd=tmp_path, expect=expect)

    return bench


def rows_of(done):
    return json.loads(done.stdout)["rows"]


def test_a_real_server_is_measured_until_its_context_ends(server, tiny_model, bench, tmp_path):
    port = free_port()
    flags = ["-c", 1024, "-np", 2, "-t", 1, "--port", port, "--api-key", "sesame"]
    with running([server, "-m", tiny_model, *flags]):
        wait_until(lambda: is_up(port))
        sizes = ["--prompt-tokens", "300,2k", "--parallel", "1,2", "--json"]
        done = bench(*sizes, url=f"127.0.0.1:{port}", env={"LLAMA_API_KEY": "sesame"}, expect=1)

    rows, (run,) = rows_of(done), (tmp_path / "runs").iterdir()
    assert [(row["parallel"], row["output_tokens"], row["cached_tokens"]) for row in rows] == [
        (1, 16, 0),
        (2, 16, 0),
    ]
    assert all(row["input_tokens"] == pytest.approx(300, rel=0.05) for row in rows)
    assert all(row["ttfr_s"] <= row["ttft_s"] > row["est_prompt_s"] > 0 for row in rows)
    assert "2048 in, 16 out, 1 stream" in done.stderr
    assert "Lower --prompt-tokens" in done.stderr
    assert not any("sesame" in path.read_text() for path in run.iterdir())
    assert "Decode by concurrency" in (run / "report.html").read_text()


def reply(sent_at, chunks, tokens, prompt_tokens=1000, cached_tokens=0):
    times = {
        "first_token_at": chunks[0][0],
        "last_token_at": chunks[-1][0],
        "responded_at": sent_at + 0.01,
    }
    counts = {"tokens": tokens, "prompt_tokens": prompt_tokens, "cached_tokens": cached_tokens}
    return Reply(Ask((), 40), sent_at=sent_at, chunks=chunks, **times, **counts)


@pytest.mark.parametrize(
    "sizes", [[1] * 40, [4] * 10, [1] + [3] * 13], ids=["one", "four", "drafted"]
)
def test_speed_comes_from_the_usage_however_tokens_are_chunked(sizes):
    totals = [sum(sizes[: index + 1]) for index in range(len(sizes))]
    chunks = [
        (2.1 + (total - sizes[0]) / 20, 5 * size) for total, size in zip(totals, sizes, strict=True)
    ]
    row = bench_row(1000, [[reply(0, chunks, 40, cached_tokens=200)]], latency_s=0.1)

    assert (row.decode_tps.mean, row.prefill_tps.mean) == (20, 400)
    assert (row.ttfr_s.mean, row.est_prompt_s.mean, row.ttft_s.mean) == (0.01, 2, 2.1)
    assert row.peak_tps.mean == pytest.approx(20, abs=1)
    assert row.decode_tps.deviation is None


def test_streams_are_given_each_and_in_total():
    def stream(start):
        return reply(0, [(start + token / 16, 4) for token in range(33)], 33)

    row = bench_row(1000, [[stream(1), stream(2)]] * 2, latency_s=0)

    assert (row.decode_tps.mean, row.decode_tps.deviation, row.peak_tps.mean) == (16, 0, 32)
    assert (row.decode_total_tps.mean, row.prefill_total_tps.mean) == pytest.approx(
        (64 / 3, 1000), abs=1e-3
    )
    assert (row.prefill_tps.mean, row.early_stops) == (750, 4)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_counts_and_a_role_sent_early_is_not_the_first_token(bench, field):
    (row,) = rows_of(
        bench("--json", field=field, tokens_per_chunk=4, prefill_tps=4000, decode_tps=200)
    )

    assert row["ttft_s"] > 0.12
    assert row["prefill_tps"] < 4200
    assert row["output_tokens"] == 16
    assert row["decode_tps"]


def test_prompts_have_the_length_asked_for_and_no_two_begin_alike(bench, fake):
    rows = rows_of(bench("--json", "--prompt-tokens", "100,8k", "--parallel", "1,3"))

    assert [row["input_tokens"] for row in rows] == pytest.approx([100, 100, 8192, 8192], rel=0.05)
    assert len({prompt[:12] for prompt in fake.prompts}) == len(fake.prompts)


@pytest.mark.parametrize(
    ("habits", "note"),
    [
        ({"stops_after": 5, "strict": True}, "2 answers stopped early; the mean is 5 tokens"),
        ({"decode_tps": 2000}, "too brief to time well"),
        ({"cached_share": 0.5}, "came from a cache"),
        ({"tokens_per_chunk": 16}, "decoding could not be timed"),
    ],
)
def test_what_would_flatter_a_speed_is_noted(bench, habits, note):
    assert note in " ".join(bench(**habits).stdout.split())


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (429, "lower --parallel"),
        (500, "answered 500: Slow down"),
        ("cut", "ended in the middle"),
        ("error", "reported: out of memory"),
        ("hang", "raise --timeout"),
    ],
)
def test_trouble_is_explained_and_the_finished_rows_are_kept(bench, tmp_path, trouble, message):
    options = ["--gen-tokens", "16,32,64", "--timeout", "1s", "--out", "run", "--json"]
    done = bench(*options, trouble=trouble, expect=1)

    assert message in done.stderr
    assert [row["gen_tokens"] for row in rows_of(done)] == [16]
    assert len(json.loads((tmp_path / "run" / "bench.json").read_text())["rows"]) == 1


@pytest.mark.parametrize(
    ("options", "habits", "status", "message"),
    [
        ([], {"key": "k"}, 1, "answered 401: Unauthorized.\nPut its key"),
        ([], {"gives_usage": False}, 1, "no token counts"),
        ([], {"models": ["a", "b"]}, 2, "one of a, b"),
        (["--url", f"http://u:secret@127.0.0.1:{free_port()}"], {}, 1, "Cannot reach"),
        (["--url", "ftp://x"], {}, 2, "not an HTTP address"),
        (["--key-env", "secret"], {}, 2, "not set"),
        (["--parallel", "1,x"], {}, 2, "not a whole number"),
    ],
)
def test_a_server_that_cannot_be_measured_leaves_no_folder(
    bench, tmp_path, options, habits, status, message
):
    said = bench(*options, expect=status, **habits).stderr

    assert message in said
    assert "secret" not in said
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/v1/models"])
def test_the_url_can_end_anywhere(ending):
    assert api_root(f"host:81/llm{ending}") == httpx.URL("http://host:81/llm/v1/")


def test_each_format(bench):
    def printed(kind):
        return bench(
            "--format",
            kind,
            "--parallel",
            "1,2",
            "--key-env",
            "K",
            env={"K": "k"},
            key="k",
            models=["a|<b>"],
        ).stdout

    (row, _) = csv.DictReader(io.StringIO(printed("csv")))
    assert float(row["decode_tps"]) > 0 <= float(row["decode_tps_sd"])
    markdown = printed("markdown")
    assert [line.count("|") for line in markdown.splitlines()[:4]] == [12] * 4
    assert r"a\|\<b\>" in markdown
    assert max(map(len, printed("table").splitlines())) <= 80
