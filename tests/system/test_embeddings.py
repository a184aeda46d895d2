"""Whole runs on real servers that embed or rerank."""

import contextlib
import csv
import io
import re

import pytest

from support.accuracy import load_log
from support.command import (
    FORMATS,
    final_in,
    is_up,
    run_tune,
    running,
    script_with,
    trials_in,
    wait_until,
)
from support.families import write_dense_model, write_encoder_model
from support.jobs import inspected
from support.servers import real_server
from tuner.engines.llamacpp.client import connect
from tuner.engines.llamacpp.logs import read_buffers
from tuner.records import Serves
from tuner.system import free_port
from tuner.workloads.endpoint import Address

QUICK = ["--prompt-tokens", 48, "--allow-busy"]
ONE_THREAD = ["--", "-t", 1, "-tb", 1]
ABOUT_GENERATING = re.compile(r"decod|prefill|\bKL\b", re.IGNORECASE)
DAMAGE = "--override-kv bert.attention.layer_norm_epsilon=float:10"


def write_reranker(path):
    return write_encoder_model(path, reranks=True)


def write_decoder(path):
    return write_dense_model(path, layers=2)


def visible_text(page):
    return re.sub(r"<(style|script)>.*?</\1>", "", page, flags=re.DOTALL)


@pytest.mark.parametrize(
    ("write", "flags", "speed", "longest"),
    [
        (write_encoder_model, "-c 512 -np 1 -ub 384", "embedding", 384),
        (write_decoder, "--embedding --pooling last -c 1024 -b 1024 -ub 256", "embedding", 1023),
        (write_decoder, "--embedding -c 512 -np 1 -ub 256", "embedding", 256),
        (write_reranker, "--pooling rank -c 512 -np 1", "reranking", 512),
    ],
    ids=["bert", "last", "unpooled", "reranker"],
)
def test_a_run_times_the_servers_own_requests(
    any_server, tmp_path_factory, write, flags, speed, longest
):
    folder = tmp_path_factory.mktemp("run")
    baseline, run = f"{any_server} -m {write(folder / 'm.gguf')} {flags}", folder / "run"
    options = ["--gpus", "none", "--trials", 0, "--out", run, *QUICK]
    done = run_tune("--baseline", baseline, *options, *ONE_THREAD)

    final = final_in(run)
    assert final["objective"] == speed
    assert final["serves"].startswith(speed)
    assert final["avg_tps"] == final["prefill_tps"] > 0
    assert (final["ttft_s"], final["turn_s"], final["decode_gain"]) == (None, None, None)
    assert final["similarity"] > 0.999
    assert f"It takes an input of {longest} tokens." in done.stdout
    assert f"tok/s of {speed}" in done.stderr
    page = visible_text((run / "report.html").read_text())
    assert speed.capitalize() in page
    assert not ABOUT_GENERATING.search(done.stdout + done.stderr + page)


def test_a_search_can_be_resumed_reported_and_exported(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    model, run = write_encoder_model(folder / "m.gguf"), folder / "run"
    (prompts := folder / "texts.jsonl").write_text('{"text": "red fox"}\n{"text": "old hen"}\n')
    options = ["--gpus", "none", "--trials", 1, "--prompts", prompts, "--out", run, *QUICK]
    run_tune("--model", model, "--server", server, *options, *ONE_THREAD, "--embedding")
    first, second, *_ = (run / "trials.jsonl").read_text().splitlines(keepends=True)
    (run / "trials.jsonl").write_text(first + second)
    (run / "final.json").unlink()
    run_tune("resume", run, "--allow-busy")

    # Eight texts, each of two markers, a number, a full stop and six letters.
    assert trials_in(run)[0]["samples"][0]["prompt_tokens"] == 80
    assert final_in(run)["similarity"] > 0.999
    for name in FORMATS:
        run_tune("export", run, "--format", name, "--output", folder / name)
        assert name in ("csv", "optuna") or "embedding" in (folder / name).read_text()
    rows = list(csv.DictReader(io.StringIO((folder / "csv").read_text())))
    assert rows[0]["avg_tps"] == rows[0]["prefill_tps"] != ""
    run_tune("report", run, run / "results.json", "--output", folder / "page.html")
    page = visible_text((folder / "page.html").read_text())
    assert "Models side by side" in page
    assert not ABOUT_GENERATING.search(page)


@pytest.mark.parametrize("write", [write_encoder_model, write_reranker])
def test_a_retune_passes_a_sound_build_and_catches_a_damaged_one(server, tmp_path, write):
    model, run = write(tmp_path / "m.gguf"), tmp_path / "run"
    (space := tmp_path / "space.yaml").write_text("knobs: {}")
    options = ["--gpus", "none", "--space", space, "--out", run, *QUICK]
    run_tune("--model", model, "--server", real_server("8224"), *options, *ONE_THREAD)
    run_tune("retune", run, "--server", server, "--allow-busy", expect=(0, 3))

    assert final_in(run)["round"] == 2
    validation = [trial for trial in trials_in(run) if trial["phase"] == "validate"][-1]
    assert validation["kl_from_last_build"] < 0.001

    damaged = script_with(f'#!/bin/sh\nexec {server} "$@" {DAMAGE}\n', tmp_path, "llama-server")
    done = run_tune("retune", run, "--server", damaged, "--allow-busy", expect=1)

    said = " ".join((done.stdout + done.stderr).split())
    assert re.search(r"similarity of 0\.\d+ to the last good build's, under the limit", said)
    assert final_in(run)["round"] == 2


def test_a_bert_is_validated_with_its_longest_inputs_on_gpus(server, two_vulkan_devices, tmp_path):
    """With flash attention, this build gives NaN on Vulkan for some pairs of inputs."""
    model, run = write_encoder_model(tmp_path / "m.gguf", layers=1), tmp_path / "run"
    options = ["--server", server, "--trials", 0, "--parallel", 2, "--max-kl", 0.01, "--out", run]
    flags = [*ONE_THREAD, "-ub", 64, "-fa", "off"]
    done = run_tune("--model", model, *options, *QUICK, *flags, env=two_vulkan_devices)

    assert final_in(run)["full_context_tps"] > 0
    assert "Validated with the longest inputs" in done.stdout


@pytest.mark.parametrize("attention", ["on", "off"])
def test_the_plan_of_a_bert_has_no_cache_and_no_logits(server, tmp_path, attention):
    model = write_encoder_model(tmp_path / "m.gguf", layers=12, context=8192, vocabulary=100_000)
    flags = ["-t", "1", "-ub", "2048", "-fa", attention]
    job = inspected(models=[model], server=str(server), gpus="none", fixed_flags=flags).job()
    plan = job.engine.planner([]).place(job.space.defaults)
    log = load_log(job.engine.command(plan.params), tmp_path)

    assert plan.estimate.host == pytest.approx(read_buffers(log).mib["Host"], rel=0.2)


def test_a_router_is_asked_for_each_model_by_name(server, tmp_path):
    kinds = {
        Serves.COMPLETIONS: f"model = {write_decoder(tmp_path / 'a.gguf')}",
        Serves.EMBEDDINGS: f"model = {write_encoder_model(tmp_path / 'b.gguf')}\nembedding = true",
        Serves.RERANKING: f"model = {write_reranker(tmp_path / 'c.gguf')}\nreranking = true",
    }
    preset, port = tmp_path / "presets.ini", free_port()
    preset.write_text("".join(f"[{kind}]\n{keys}\n" for kind, keys in kinds.items()))
    with (
        running([server, "--models-preset", preset, "-t", 1, "--port", port]) as router,
        contextlib.closing(connect(Address(f"http://127.0.0.1:{port}"), 60)) as endpoint,
    ):
        wait_until(lambda: is_up(port))
        faults = [endpoint.completion_fault(kind, kind.value) for kind in kinds]
        missing = endpoint.completion_fault(Serves.EMBEDDINGS, "absent")
        router.terminate()
        router.wait()

    assert faults == [None, None, None]
    assert missing.startswith("it answers 4")
