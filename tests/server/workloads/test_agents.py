"""--cached-tokens: warm turns on real servers."""

import json
import re

import pytest

from simulation.scenarios import RTX_3060, Scenario
from simulation.shapes import DENSE_8B, HYBRID_MOE_35B
from support.command import final_in, run_tune, trials_in, tune_on_cpu
from support.families import write_hybrid_model, write_sliding_model
from support.live import live
from support.rig import Rig

AGENT = ["--ctx", "2k", "--cached-tokens", "1k", "--prompt-tokens", 100]


def prompt_tokens_read(run, trial):
    log = (run / "logs" / f"{trial['id']:04}.log").read_text()
    return sum(map(int, re.findall(r"prompt eval time = +[\d.]+ ms / +(\d+) tokens", log)))


def test_users_take_warm_turns_and_a_prefix_is_filled_once(any_server, tiny_model, tmp_path):
    run = tmp_path / "run"
    more = ["--parallel", 2, "--trials", 1]
    knobs = "poll: {flag: --poll, values: [0, 50]}"
    done = tune_on_cpu(any_server, tiny_model, run, *AGENT, *more, knobs=knobs)

    final, (first, second, *_) = final_in(run), trials_in(run)
    assert final["objective"] == "turn"
    assert [sample["prompt_tokens"] for sample in first["samples"]] == [100] * 6
    assert all(1024 <= sample["cached_tokens"] < 1030 for sample in second["samples"])
    spared = prompt_tokens_read(run, first) - prompt_tokens_read(run, second)
    assert spared == pytest.approx(2 * (1024 - 64), abs=4)
    turns = final["warm_turns"]
    assert turns["count"] == 6 * len(final["trials"])
    assert turns["ttft_median_s"] <= turns["ttft_p95_s"] < turns["turn_p95_s"]
    assert "at the 95th percentile" in " ".join(done.stdout.split())
    assert "--slot-save-path" not in final["command"]
    assert not (run / "logs" / "prefixes").exists()


@pytest.mark.parametrize("write", [write_hybrid_model, write_sliding_model])
def test_a_model_that_cannot_go_back_needs_its_checkpoints(server, tmp_path, write):
    model, run = write(tmp_path / "model.gguf"), tmp_path / "run"
    sizes = [*AGENT, "--prompt-tokens", 600, "--trials", 1]
    tune_on_cpu(server, model, run, *sizes, knobs="ctxCheckpoints: [32, 0]")

    by_count = {t["params"].get("ctxCheckpoints", 32): t for t in trials_in(run)[:2]}
    assert by_count[32]["status"] == "ok"
    assert by_count[0]["cause"] == "a turn took only 0 of 1024 tokens from the prompt cache"


def test_a_draft_model_drafts_in_warm_turns_and_fills_its_own_prefix(server, tiny_model, tmp_path):
    run, more = tmp_path / "run", ["--draft", tiny_model, "--trials", 1, "--time", "25s"]
    knobs = "specType: draft-simple, draftPMin: 0"
    tune_on_cpu(server, tiny_model, run, *AGENT, *more, "--gen-tokens", 8, knobs=knobs)

    first = trials_in(run)[0]
    assert [sample["kind"] for sample in first["samples"]] == ["prose", "code", "chat"]
    assert all(sample["drafted"] and sample["cached_tokens"] >= 1024 for sample in first["samples"])
    assert "--slot-save-path" not in (run / "logs" / "0001.log").read_text().partition("\n")[0]


def test_max_ttft_is_that_of_the_warm_turn(tmp_path):
    rig = Rig(tmp_path, Scenario(DENSE_8B, (RTX_3060,), ctx=8192), speed_up=10)
    rig.tune("--cached-tokens", "7k", "--max-ttft", 0.3, "--trials", 0, "--no-validate")

    final = final_in(rig.run)
    assert 7 * 1024 / rig.machine.prefill_tps(final["params"]) / 10 > 0.3 > final["ttft_s"]


def test_the_cache_flags_are_knobs_and_their_ram_is_counted_only_for_an_agent(tmp_path):
    rig = Rig(tmp_path, Scenario(HYBRID_MOE_35B, (RTX_3060, RTX_3060), ctx=32 * 1024))

    def candidates(*more):
        return json.loads(rig.tune("--dry-run", "--json", "--parallel", 2, *more).stdout)[
            "candidates"
        ]

    def ram_mib(*more):
        return candidates("--trials", 0, *more)[0]["predicted_ram_mib"]

    agent = ["--cached-tokens", "30k"]
    assert any(each["params"].get("cacheRam") == 0 for each in candidates(*agent))
    assert not any("cacheRam" in each["params"] for each in candidates())
    plain = ram_mib()
    assert ram_mib(*agent, "--", "-cram", 0, "-ctxcp", 0) == plain
    assert ram_mib(*agent, "--", "-cram", 500, "-ctxcp", 0) == pytest.approx(plain + 500, abs=1)
    four, eight = (ram_mib(*agent, "--", "-cram", 0, "-ctxcp", n) - plain for n in (4, 8))
    assert eight == pytest.approx(2 * four, abs=2)
    assert four > 100


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--cached-tokens", "2k"], "Lower --cached-tokens, or use --ctx 3k."),
        (["--parallel", 2, "--shared-ctx"], "that 2 users share"),
        (["--objective", "throughput"], "users take turns at once"),
        (["--prompt-tokens", 3], "too short for a turn"),
    ],
)
def test_a_turn_that_cannot_be_timed_is_refused(server, tiny_model, tmp_path, more, message):
    assert (
        message in tune_on_cpu(server, tiny_model, tmp_path / "r", *AGENT, *more, expect=2).stderr
    )


def test_a_ladder_has_several_users_and_a_dry_run(server, tiny_model, tmp_path):
    arguments = ["ladder", "--model", tiny_model, "--server", server, "--gpus", "none", "--json"]
    arguments += ["--ctx", "256,512", "--parallel", 2, "--gen-tokens", 16]
    plan = json.loads(run_tune(*arguments, "--dry-run", "--", "-t", 1, cwd=tmp_path).stdout)
    assert not (tmp_path / "runs").exists()
    result = json.loads(run_tune(*arguments, "--", "-t", 1, cwd=tmp_path).stdout)

    (run,) = (tmp_path / "runs").iterdir()
    assert [each["command"] for each in plan["candidates"]] == [
        t["command"] for t in trials_in(run)
    ]
    assert [
        (r["cache_reused"], r["warm_followups"], r["warm_turns"]["count"]) for r in result["rows"]
    ] == [(True, 3, 6)] * 2


@pytest.mark.parametrize(("flags", "is_cached"), [([], True), (["--ctx-checkpoints", 0], False)])
def test_bench_sends_turns_after_a_prefix_and_says_if_it_was_not_cached(
    server, tmp_path, flags, is_cached
):
    model = write_hybrid_model(tmp_path / "model.gguf")
    with live([server, "-m", model, "-c", 4096, "-np", 2, "-t", 1, *flags]) as (_, http):
        sizes = ["--cached-tokens", 1500, "--prompt-tokens", 100, "--gen-tokens", 8, "--runs", 2]
        done = run_tune("bench", "--url", http.base_url, *sizes, "--parallel", 2, cwd=tmp_path)

    (row,) = json.loads(next(tmp_path.glob("runs/*/bench.json")).read_text())["rows"]
    assert row["input_tokens"] == pytest.approx(1600, rel=0.05)
    assert row["warm_turns"]["count"] == 4
    assert (row["cached_tokens"] > 900) == is_cached == ("NOT seen" not in done.stdout)
