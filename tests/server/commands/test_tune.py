"""Whole runs against real llama-server builds, on the CPU."""

import json
import shutil
import subprocess

import pytest

from support.command import TUNE, answer_of, final_in, printed_command, run_tune, trials_in
from support.models import write_tiny_model
from support.servers import conda_server

# One thread, because two of these tests run at once on two cores.
QUICK = ["--ctx", 256, "--gen-tokens", 8, "--gpus", "none"]
ONE_THREAD = ["--", "-t", 1]
REFERENCE_KEYS = ["model", "label", "avg_tps", "best_tps", "boot", "vram_total", "vram", "params"]
CONCLUSION_KEYS = {"model", "verdict", "inconclusive", "reasons", "next"}


def test_every_knob_works_on_every_build(any_server, tiny_model, tmp_path):
    space, run = tmp_path / "space.yaml", tmp_path / "run"
    space.write_text("""
        knobs:
          fa: [on, off]
          ctk: q8_0
          ctv: [q8_0, f16]
          ub: [64, 128]
          b: 256
          tb: 1
          noMmap: true
          defragThold: 0.1
          poll: {flag: --poll, values: [0, 50]}
    """)
    done = run_tune(
        *("--model", tiny_model, "--server", any_server, "--space", space, "--out", run),
        *("--trials", 6, *QUICK, *ONE_THREAD),
    )

    trials = trials_in(run)
    assert {trial["status"] for trial in trials} <= {"ok", "pruned"}
    searched = [trial["params"] for trial in trials if trial["phase"] == "search"]
    assert {trial["params"].get("flashAttn") for trial in trials} >= {"on", "off"}
    assert len({str(params) for params in searched}) == len(searched)
    final = final_in(run)
    assert final["params"].items() >= {"t": 1, "ctk": "q8_0", "noMmap": True}.items()
    assert {trials[number - 1]["phase"] for number in final["trials"]} <= {"validate", "confirm"}
    assert ("--defrag-thold" in final["command"]) != ("no --defrag-thold" in done.stderr)
    assert answer_of(printed_command(done.stdout))["tokens_predicted"] == 8


def test_the_run_folder_and_json_have_the_documented_form(server, tiny_model, tmp_path):
    done = run_tune(
        *(
            "--model",
            tiny_model,
            "--server",
            server.parent,
            "--ctx",
            "1K",
            "--gen-tokens",
            8,
            "--trials",
            1,
        ),
        *("--json", *ONE_THREAD),
        cwd=tmp_path,
    )

    (run,) = (tmp_path / "runs").glob("tiny-*")
    printed, results = json.loads(done.stdout), json.loads((run / "results.json").read_text())
    assert printed.pop("conclusions")[0].keys() == CONCLUSION_KEYS
    assert any("runs on the CPU" in line for line in printed.pop("warnings"))
    assert printed == {
        "version": 1,
        "run": str(run),
        "finals": [final_in(run)],
        "withheld_env": [],
        "failures": [],
        "skipped": {},
        "rows": results,
        "quantizations": [],
        "builds": [],
    }
    assert all(list(result)[:9] == [*REFERENCE_KEYS, "gpu_only"] for result in results)
    assert [result["label"] == "FINAL" for result in results].index(True) == len(results) - 1
    final = results[-1]
    assert (final["vram"], final["vram_total"], final["gpu_only"]) == ([], None, False)
    assert isinstance(final["boot"], int)
    assert final["ram_mib"] > 0
    assert not {"--port", "--host", "-lv"} & set(final["command"])
    assert len(list((run / "logs").iterdir())) == len(trials_in(run))
    assert "runs on the CPU" in done.stderr
    assert "context 1024 x 1 slot, timing 512 prompt + 8 generated" in done.stderr
    assert "\x1b" not in done.stderr


def test_nothing_inherited_alters_a_trial_and_no_key_is_saved(any_server, tiny_model, tmp_path):
    config, run = tmp_path / "config" / "llama.cpp" / "config.ini", tmp_path / "run"
    config.parent.mkdir(parents=True)
    config.write_text("[*]\nubatch-size = 32\n")
    env = {"LLAMA_ARG_BATCH": "64", "LLAMA_API_KEY": "secret-one", "GGML_SOME_SWITCH": "1"}
    dead_proxy = dict.fromkeys(["http_proxy", "HTTP_PROXY", "ALL_PROXY"], "http://127.0.0.1:9")
    done = run_tune(
        *("--model", tiny_model, "--server", any_server, "--out", run, "--trials", 0, *QUICK),
        *(*ONE_THREAD, "--api-key", "secret-two", "--hf-token=secret-three", "--port", 1),
        env=env | dead_proxy,
    )

    log = " ".join((run / "logs" / "0001.log").read_text().split())
    assert "n_batch = 256" in log
    assert "n_ubatch = 256" in log
    assert "LLAMA_ARG_BATCH" in done.stderr
    assert str(config) in done.stderr
    saved = "".join(path.read_text() for path in run.rglob("*") if path.is_file())
    assert "secret-" not in saved + done.stdout + done.stderr
    assert final_in(run)["env"]["GGML_SOME_SWITCH"] == "1"
    command = printed_command(done.stdout)
    assert command.startswith("env -u LLAMA_ARG_BATCH ")
    assert command.endswith(" --port 1")


def test_each_model_gets_a_final_and_a_broken_one_loses_nothing(server, tiny_model, tmp_path):
    folder, run = tmp_path / "my models", tmp_path / "the run"
    folder.mkdir()
    broken = folder / "broken.gguf"
    broken.write_bytes(tiny_model.read_bytes().replace(b"blk.3.attn_q", b"blk.3.attn_z"))
    odd = shutil.copy(tiny_model, folder / "it's $(odd) [red].gguf")
    write_tiny_model(folder / "split.gguf", shard_tensors=30)
    last_shard = max(folder.glob("split-*"))
    done = run_tune(
        *("--model", odd, "--model", broken, "--model", last_shard, "--server", server),
        *("--out", run, "--trials", 1, *QUICK, *ONE_THREAD),
        expect=1,
    )

    assert sorted(path.name for path in run.glob("final*")) == [
        "final-it's $(odd) [red].json",
        "final-split.json",
    ]
    assert "missing tensor 'blk.3.attn_q.weight'" in done.stderr
    assert "Divergence from" in done.stdout
    assert answer_of(printed_command(done.stdout))["tokens_predicted"] == 8


@pytest.mark.parametrize(
    ("build", "sharing", "total", "status"),
    [
        ("8224", [], "512", 0),
        ("9222", ["--shared-ctx"], "256", 0),
        ("6191", ["--shared-ctx"], "256", 1),
    ],
)
def test_every_slot_gets_the_whole_context(tiny_model, tmp_path, build, sharing, total, status):
    done = run_tune(
        *("--model", tiny_model, "--server", conda_server(build), "--out", tmp_path / "run"),
        *("--parallel", 2, *sharing, "--trials", 0, *QUICK, *ONE_THREAD),
        expect=status,
    )

    assert trials_in(tmp_path / "run")[0]["command"][3:7] == ["-c", total, "-np", "2"]
    assert ("cut the context from 256 to 128" in done.stderr) == bool(status)


def test_a_real_allocation_failure_is_an_oom_on_the_host(tmp_path):
    model = write_tiny_model(tmp_path / "long.gguf", context=2**21)
    limited = tmp_path / "llama-server"
    limited.write_text(f'#!/bin/sh\nulimit -v 2000000\nexec "{conda_server("6191")}" "$@"\n')
    limited.chmod(0o755)
    done = run_tune(
        *("--model", model, "--server", limited, "--out", tmp_path / "run", "--trials", 0),
        *("--ctx", "700k", "--gpus", "none", "--", "-ub", 16, "-t", 1),
        expect=1,
    )

    (trial,) = trials_in(tmp_path / "run")
    assert trial["status"] == "oom"
    assert trial["shortage"] == {"place": "host", "gpu": None, "buffer": "KV cache"}
    assert "out of memory on host RAM during load" in done.stderr


def test_a_closed_pipe_does_not_end_the_run(server, tiny_model, tmp_path):
    arguments = ["--model", tiny_model, "--server", server, "--out", tmp_path / "run"]
    argv = [*TUNE, *map(str, [*arguments, "--trials", 0, *QUICK, *ONE_THREAD])]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()

    assert process.returncode == 0
    assert final_in(tmp_path / "run")["verdict"] == "no_gain"
