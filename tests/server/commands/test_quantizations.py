"""Several files of one model, on a real server."""

import json
import subprocess

import pytest

from support.command import run_tune, trials_in
from support.families import write_dense_model
from support.models import write_tiny_model

QUICK = ["--ctx", 256, "--gen-tokens", 8, "--gpus", "none", "--trials", 0]


@pytest.fixture(scope="module")
def files(server, tiny_model):
    paths = {kind: tiny_model.with_name(f"{kind}.gguf") for kind in ("Q8_0", "Q4_0")}
    for kind, path in paths.items():
        command = [server.with_name("llama-quantize"), tiny_model, path, kind]
        subprocess.run(command, check=True, capture_output=True)
    return paths


@pytest.fixture
def tune(server, tmp_path):
    def tune(*models, more=(), expect=0):
        named = [word for model in models for word in ("--model", model)]
        where = ["--server", server, "--out", tmp_path / "run"]
        return run_tune(*named, *where, *QUICK, *more, "--", "-t", 1, expect=expect)

    return tune


def test_each_file_is_measured_against_the_most_precise(tune, files, tiny_model, tmp_path):
    done, run = tune(files["Q4_0"], tiny_model, files["Q8_0"]), tmp_path / "run"

    (group,) = json.loads(run_tune("show", run, "--json").stdout)["quantizations"]
    precise, eight, four = group["files"]
    assert [each["model"] for each in group["files"]] == ["tiny", "Q8_0", "Q4_0"]
    assert precise["kl"] == 0 <= eight["kl"] < four["kl"]
    assert precise["same_top"] == 1 >= eight["same_top"] > four["same_top"]
    assert f"Recommended: {group['recommended']}." in done.stdout
    assert done.stdout.endswith(f"--model {group['recommended']}\n")
    assert "Which quantization" in (run / "report.html").read_text()
    assert (
        "was not timed"
        in run_tune("export", run, "--trial", 1, "--format", "json", expect=2).stderr
    )
    assert "Q4_0 [" in run_tune("export", run, "--format", "csv").stdout


def test_a_reference_is_read_once_and_is_not_tuned_or_needed_again(tune, files, tmp_path):
    reference, run = write_tiny_model(tmp_path / "F16.gguf"), tmp_path / "run"
    first = json.loads(tune(files["Q4_0"], more=["--reference", reference, "--json"]).stdout)
    reference.unlink()
    run_tune("retune", run, "--force", expect=(0, 3))

    assert [final["model"] for final in first["finals"]] == ["Q4_0"]
    assert first["quantizations"][0]["files"][0]["kl"] > 0
    assert (
        json.loads(run_tune("show", run, "--json").stdout)["quantizations"]
        == first["quantizations"]
    )
    assert [trial["label"] for trial in trials_in(run)].count("yardstick") == 1


def test_a_reference_that_cannot_load_costs_only_the_divergence(tune, files, tiny_model, tmp_path):
    broken = tmp_path / "broken.gguf"
    broken.write_bytes(tiny_model.read_bytes().replace(b"blk.3.attn_q", b"blk.3.attn_z"))
    text = " ".join(tune(files["Q8_0"], more=["--reference", broken]).stdout.split())

    assert "broken gave no predictions" in text
    assert "FINAL command" in text
    assert "Recommended" not in text


def test_other_models_are_compared_on_speed_alone_and_told_so(tune, tiny_model, tmp_path):
    other = write_dense_model(tmp_path / "other.gguf")
    refusal = tune(tiny_model, more=["--reference", other], expect=2).stderr
    assert "is both" in tune(tiny_model, more=["--reference", tiny_model], expect=2).stderr
    done = tune(tiny_model, other)

    assert "has another vocabulary than tiny" in refusal
    for text in (done.stdout, (tmp_path / "run" / "report.html").read_text()):
        assert "do not share a vocabulary are compared on speed alone" in text
    assert "FINAL of each model" in done.stdout
    assert not any(trial["label"] == "yardstick" for trial in trials_in(tmp_path / "run"))
