"""A real ik_llama.cpp server, on the CPU."""

import subprocess
import time

import pytest

from support.command import (
    TUNE,
    answer_of,
    final_in,
    printed_command,
    run_tune,
    trials_in,
    wait_until,
)
from support.containers import OFFICIAL, write_root
from support.families import write_dense_model, write_projector, write_sliding_model
from support.ik_build import ik_server
from support.ik_rig import HELP
from tuner.engines import ik
from tuner.engines.ik.help import parse_help
from tuner.launchers.process import ProcessLauncher

SHORT = ["--prompt-tokens", 64, "--gen-tokens", 32, "--max-kl", 0.1]
QUICK = ["--ctx", 512, *SHORT, "--gpus", "none"]
ONE_THREAD = ["--", "-t", 1, "-tb", 1]


@pytest.fixture(scope="module")
def fork():
    return ik_server()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model with a chat template, and with two tokens that end an answer."""
    return write_dense_model(tmp_path_factory.mktemp("ik") / "dense.gguf")


def test_the_stand_ins_help_is_the_real_one(fork):
    build = ik.inspect_build([str(fork)], {}, ProcessLauncher())
    assert build.options.keys() == parse_help(HELP["april"]).keys()


def test_it_is_tuned_to_a_final_that_starts_and_was_checked(fork, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # FINAL writes llama.log there, which no trial may.
    run = tmp_path / "run"
    baseline = f"LLAMA_ARG_UBATCH=128 {fork} -m {model} -a mine -ub 64 -rtr -amb 256 -ser 1,1"

    options = ["--out", run, "--trials", 4, *QUICK, *ONE_THREAD]
    done = run_tune("--baseline", baseline, *options)

    assert not list(tmp_path.glob("*.log"))
    trials, final = trials_in(run), final_in(run)
    assert {trial["status"] for trial in trials} <= {"ok", "pruned"}
    assert trials[0]["params"].items() >= {"ub": 128, "repack": True}.items()
    assert trials[0]["buffers_mib"]["Host"] > model.stat().st_size / 2**20
    assert max(trial["checked_tokens"] or 0 for trial in trials) > 100
    assert 0 <= final["kl"] < 0.1
    assert "-ser" in final["command"]
    assert answer_of(printed_command(done.stdout))["tokens_predicted"] == 8
    run_tune("retune", run, "--force", "--time", "1s")
    assert final_in(run)["round"] == 2


def test_a_six_bit_cache_and_drafting_work_and_the_cache_moves_the_output(fork, model, tmp_path):
    fixed = [*ONE_THREAD, "-ctk", "q6_0", "-ctv", "q6_0", "-khad", "--spec-type", "ngram-mod"]
    run_tune(model, "--server", fork, "--out", tmp_path / "run", "--trials", 0, *QUICK, *fixed)

    assert 0 < final_in(tmp_path / "run")["kl"] < 0.1


def test_a_model_with_a_projector_is_checked_by_its_text(fork, tmp_path):
    seeing, run = write_sliding_model(tmp_path / "seeing.gguf"), tmp_path / "run"
    fixed = [*ONE_THREAD, "-ctk", "q4_0", "--mmproj", write_projector(tmp_path / "mmproj.gguf")]
    fixed += ["-fa", "off"]  # This build's flash attention aborts on the image.

    run_tune(seeing, "--server", fork, "--out", run, "--trials", 0, *QUICK, "--ctx", 2048, *fixed)

    assert 0 < final_in(run)["kl"] < 0.1
    assert max(trial["checked_tokens"] or 0 for trial in trials_in(run)) > 100


def test_an_entry_of_llama_swap_is_tuned_and_written_back(fork, model, tmp_path):
    config, run = tmp_path / "config.yaml", tmp_path / "run"
    line = f"{fork} -m {model} -c 512 -rtr --fit -ser 1,1 --port ${{PORT}}"
    config.write_text(f"models:\n  one:\n    cmd: {line}\n")

    run_tune("--baseline", config, "--out", run, "--trials", 0, *SHORT, *ONE_THREAD, "-mqkv")
    run_tune("export", run, "--format", "llama-swap", "--output", config)

    words = set(config.read_text().split())
    assert words & {"-rtr", "-mqkv", "-ser", "--fit"} == {"-rtr", "-mqkv", "-ser"}


def test_it_is_compared_with_mainline(fork, server, model, tmp_path):
    run, servers = tmp_path / "run", ["--server", server, "--server", fork]

    run_tune(model, *servers, "--out", run, "--trials", 1, *QUICK, *ONE_THREAD)

    engines = [final_in(run / f"build-{n}", "run.json")["server"]["engine"] for n in (1, 2)]
    assert engines == ["llama.cpp", "ik_llama.cpp"]
    gain = final_in(run, "builds.json")["compared"][1]["gain"]
    assert 0 < gain["low"] < gain["high"]


def test_a_quantization_of_its_own_is_tuned_and_mainline_says_why_it_fails(
    fork, server, model, tmp_path
):
    quantized = tmp_path / "iq4_k.gguf"
    quantize = [fork.with_name("llama-quantize"), model, quantized, "IQ4_K", "1"]
    subprocess.run(quantize, check=True, capture_output=True, cwd=tmp_path)
    words = [quantized, "--trials", 0, *QUICK]

    run_tune(*words, "--server", fork, "--out", tmp_path / "ik", *ONE_THREAD)
    refusal = run_tune(*words, "--server", server, "--out", tmp_path / "main", expect=1)

    assert final_in(tmp_path / "ik")["kl"] is not None
    assert "only ik_llama.cpp can load" in refusal.stderr


def test_its_image_stays_on_loopback_though_its_variables_say_otherwise(
    podman, fork, model, tmp_path
):
    root = write_root(tmp_path / "root.tar", fork, without="quantize")
    image = podman.build("localhost/ik:server", root, *OFFICIAL)
    words = [model, "--server", f"podman:{image}", "--out", tmp_path / "run", "--trials", 0]
    hosts = set()

    with podman.running(*TUNE, *words, *QUICK, *ONE_THREAD, stdout=subprocess.PIPE) as tune:
        while tune.poll() is None:
            hosts |= podman.network.listening_hosts()
            time.sleep(0.05)
        printed = printed_command(tune.stdout.read().decode())

    assert hosts == {"127.0.0.1"}
    with podman.running("sh", "-c", f"exec {printed} --port 9300"):
        wait_until(lambda: podman.get(9300, "/health"))
        assert podman.network.listening_hosts() == {"127.0.0.1"}
