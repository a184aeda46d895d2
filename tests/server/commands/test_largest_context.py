"""--ctx max: a fake card that the context outgrows, and a real server with a goal for its speed."""

import json
import signal
from dataclasses import replace

import pytest

from simulation.scenarios import RTX_4070_LAPTOP, RTX_4090, Scenario
from simulation.shapes import DENSE_8B
from support.command import (
    TUNE,
    answer_of,
    printed_command,
    run_tune,
    running,
    trials_in,
    wait_until,
)
from support.models import write_tiny_model
from support.rig import Rig

SMALL_CARD = Scenario(DENSE_8B, (RTX_4070_LAPTOP,), ctx=2048)


def arguments(rig, *more):
    return ["--model", rig.model, "--server", rig.server, "--out", rig.run, "--ctx", "max", *more]


def seek(rig, *more, expect=0):
    result = json.loads(
        run_tune(*arguments(rig, "--json", *more), env=rig.env, expect=expect).stdout
    )
    (answer,) = result["answers"]
    return answer, result["rows"]


def truly_fits(rig, row, ctx):
    params = row["params"] | {"ctx": ctx, "devices": "0"}
    return rig.machine.vram_mib(params, ctx)[0] <= RTX_4070_LAPTOP.total_mib - 256


@pytest.mark.parametrize("truth", [{}, {"depth_scratch": 3}])
def test_the_answer_fits_and_one_step_more_does_not(tmp_path, truth):
    rig = Rig(tmp_path, SMALL_CARD, truth=truth, speed_up=1000)
    answer, rows = seek(rig)

    ctx, above = answer["largest_ctx"], answer["step_up"]
    (row,) = [row for row in rows if row["ctx"] == ctx]
    assert (row["kv"], row["placement"], above["placement"]) == ("q8_0", "GPU", "GPU + RAM")
    assert ctx < above["ctx"] <= 1.05 * ctx
    assert truly_fits(rig, row, ctx)
    assert not truly_fits(rig, row, int(1.06 * ctx))
    assert len(rows) <= 6
    assert (
        sum(
            trial["kl"] is not None and trial["phase"] == "validate" for trial in trials_in(rig.run)
        )
        == 1
    )
    text = " ".join(run_tune("show", rig.run).stdout.split())
    assert "One step up, at" in text
    assert "MiB stays in RAM (-ngl" in text
    assert f"-c {ctx} " in run_tune("export", rig.run, "--format", "shell").stdout


def test_a_cache_that_changes_the_output_buys_no_context(tmp_path):
    rig = Rig(tmp_path, SMALL_CARD, faults={"drifts": "q8_0"}, speed_up=1000)
    _, rows = seek(rig)

    assert {row["kv"] for row in rows} == {"f16"}
    assert len({t["model"] for t in trials_in(rig.run) if t["status"] == "bad_output"}) == 1


def test_a_baselines_own_settings_are_kept(tmp_path):
    rig = Rig(tmp_path, SMALL_CARD, speed_up=1000)
    answer, _ = seek(rig, "--baseline", "-ngl 20 -ctk q4_0 -ctv q4_0 -ub 256")

    assert "-ub 256 -fa on -ctk q4_0 -ctv q4_0 -ngl 999" in " ".join(answer["command"])


def test_all_that_the_model_was_trained_for_takes_one_rung(tmp_path):
    rig = Rig(tmp_path, Scenario(replace(DENSE_8B, layers=8), (RTX_4090,), 2048), speed_up=1000)
    answer, (row,) = seek(rig)

    assert (answer["largest_ctx"], answer["step_up"]) == (256 * 1024, None)
    assert row["kv"] == "f16"


def test_a_speed_is_kept_at_the_answer_and_lost_a_step_above(tmp_path):
    rig = Rig(tmp_path, SMALL_CARD, speed_up=300, times_every_depth=True)
    goal = 300 * rig.machine.decode_tps({"ctx": 13000, "devices": "0"}, 13000)
    answer, rows = seek(rig, "--min-tps", round(goal))

    assert answer["largest_ctx"] == pytest.approx(13000, rel=0.06)
    assert answer["step_up"]["decode_tps"] < goal
    assert len(rows) <= 5


@pytest.mark.parametrize(
    ("more", "settings", "said"),
    [
        (["--vram-limit", 3000], {}, "No context stays on the GPU. Even at 512,"),
        ([], {"faults": {"crashes_at_load": "-c"}}, "Even at 512, it fails: died of SIGABRT"),
    ],
)
def test_with_no_answer_the_smallest_context_says_why(tmp_path, more, settings, said):
    rig = Rig(tmp_path, SMALL_CARD, speed_up=1000, **settings)
    done = run_tune(
        *arguments(rig, *more, "--", "-ctk", "f16", "-ctv", "f16"), env=rig.env, expect=1
    )

    assert said in " ".join(done.stdout.split())
    assert len(trials_in(rig.run)) <= 2


def test_a_dry_run_names_the_first_rung_and_a_stopped_search_resumes(tmp_path):
    rig = Rig(tmp_path, SMALL_CARD, faults={"hangs_at_load": 6}, speed_up=1000)
    plan = json.loads(run_tune(*arguments(rig, "--dry-run", "--json"), env=rig.env).stdout)
    with running([*TUNE, *arguments(rig)], rig.env) as process:
        wait_until(lambda: len(rig.launches) == 6)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    (first,) = json.loads(run_tune("show", rig.run, "--json", expect=1).stdout)["rows"]
    result = json.loads(rig.resume("--json").stdout)

    assert first["ctx"] == plan["jobs"][0]["ctx"]
    assert first in result["rows"]
    assert result["answers"][0]["largest_ctx"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--ctx", "max", "--trials", 3], "--trials does not apply to --ctx max"),
        (["--ctx", "max", "--gpus", "none"], "Add --min-tps"),
        (["--min-tps", 30], "Add --ctx max"),
        (["--ctx", "maxi"], "not a whole number"),
    ],
)
def test_what_would_be_ignored_is_refused(server, tiny_model, tmp_path, more, message):
    done = run_tune("--model", tiny_model, "--server", server, *more, cwd=tmp_path, expect=2)

    assert message in done.stderr


def test_a_real_server_is_taken_to_the_end_of_its_context(server, tmp_path):
    model = write_tiny_model(tmp_path / "short.gguf", context=1024)
    done = run_tune(
        *("--model", model, "--server", server, "--gpus", "none", "--ctx", "MAX", "--min-tps", 1),
        *("--", "-t", 1),
        cwd=tmp_path,
    )

    assert "The largest context that keeps 1 tok/s is 1k" in done.stdout
    assert "in place of --ctx max and --min-tps" in " ".join(done.stdout.split())
    assert answer_of(printed_command(done.stdout))["tokens_predicted"] == 8
