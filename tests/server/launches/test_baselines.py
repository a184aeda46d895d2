"""--baseline: flags, a pasted command or a systemd unit."""

import json

import pytest

from support.command import final_in, printed_command, run_tune, trials_in
from support.rig import Rig


def test_a_unit_alone_is_a_whole_request(server, tiny_model, tmp_path):
    unit, run = tmp_path / "llm.service", tmp_path / "run"
    unit.write_text(
        "[Service]\nEnvironment=GGML_SOME_SWITCH=1 LLAMA_API_KEY=secret-one LLAMA_ARG_UBATCH=16\n"
        "Environment=WORD=secret-two\n"
        f"ExecStart={server} -m {tiny_model} -c 1024 -np 2 -t 1 --poll 10 --no-mmap "
        "--alias mine --port 8123 --api-key ${WORD}\n"
    )
    (space := tmp_path / "space.yaml").write_text("knobs: {ub: [128], --poll: [0, 10]}")
    done = run_tune("--baseline", unit, "--space", space, "--out", run, "--gen-tokens", 16)

    baseline, searched, *_ = trials = trials_in(run)
    assert baseline["params"].items() >= {"t": 1, "poll": 10, "noMmap": True}.items()
    assert searched["params"].items() >= {"t": 1, "poll": 0, "ub": 128, "noMmap": True}.items()
    assert searched["command"][:7] == [str(server), "-m", str(tiny_model), "-c", "1024", "-np", "2"]
    assert all(t["command"][-2:] == ["--alias", "mine"] for t in trials)
    assert all(t["env"]["GGML_SOME_SWITCH"] == "1" for t in trials)
    assert printed_command(done.stdout).endswith("--port 8123")
    assert "secret-" not in "".join(path.read_text() for path in run.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("--removed-flag 3 --jinja", "has --removed-flag, which this build lacks"),
        ("-fa off -ctv q8_0", "needs flashAttn on"),
        ("-ngl 99 -ts 1,0 -ub 2048", "over_limit"),
        ("-ctk q4_0 -ctv q4_0", "KL divergence of 0.046"),
    ],
)
def test_a_baseline_that_does_not_start_fit_or_answer_has_failed(tmp_path, flags, why):
    rig = Rig(tmp_path)
    space = rig.space("ctk: [f16, q8_0], ctv: [f16, q8_0], flashAttn: [on, off], ub: [512, 256]")
    done = rig.tune("--baseline", flags, "--space", space, "--vram-limit", 5000, "--trials", 2)

    final = final_in(rig.run)
    assert why in done.stderr
    assert (final["verdict"], final["baseline"], final["gain"]) == ("baseline_failed", None, None)


def test_a_poor_baseline_is_beaten_with_an_interval(tmp_path):
    rig = Rig(tmp_path)
    done = rig.tune("--baseline", "-ngl 24 -sm none -mg 1", "--trials", 1, "--json")

    (final,) = json.loads(done.stdout)["finals"]
    assert [peak["gpu"] for peak in final["vram"]] == [0]  # Which the fake calls CUDA1.
    assert (final["baseline"]["params"]["ngl"], final["params"]["ngl"]) == (24, 999)
    assert final["verdict"] == "improved"
    assert final["gain"]["ratio"] == pytest.approx(
        final["avg_tps"] / final["baseline"]["avg_tps"], rel=0.01
    )
    assert final["gain"]["low"] > 2
