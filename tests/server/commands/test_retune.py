"""tune retune: each verdict on a fake machine, and real builds swapped in place."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path
from random import Random

import pytest

from simulation.job import HELP
from support.command import (
    TUNE,
    answer_of,
    final_in,
    printed_command,
    run_tune,
    running,
    trials_in,
    wait_until,
)
from support.servers import real_server
from tuner.stats import find_decline, is_clearly_slower
from tuner.store.folder import open_run
from tuner.store.stored import read_run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_nothing_is_booted_or_written_or_imported_if_nothing_changed(tuned):
    before, boots = contents(tuned.run), len(tuned.launches)
    os.utime(tuned.server)
    env = os.environ | tuned.env | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(
        [*TUNE, "retune", tuned.run, "--json"], env=env, capture_output=True, text=True
    )

    assert json.loads(done.stdout)["verdict"] == "unchanged"
    assert (contents(tuned.run), len(tuned.launches)) == (before, boots)
    assert not {"optuna", "pandas", "scipy"} & set(done.stderr.split())


def test_a_lead_that_was_not_confirmed_comes_with_the_retune_that_tests_it(tuned):
    gain = {"ratio": 1.06, "low": 0.98, "high": 1.14, "pairs": 4}
    final = final_in(tuned.run) | {"verdict": "no_gain", "gain": gain}
    assert "may be real" not in tuned.resume().stdout
    (tuned.run / "final.json").write_text(json.dumps(final))

    _, *arguments = shlex.split(tuned.resume().stdout.partition("To test it further:")[2])
    run_tune(*arguments, env=tuned.env)
    assert final_in(tuned.run)["round"] == 2


def swap_library(rig):
    (rig.folder / "libggml-cuda.so").write_text("new")


def edit_config(rig):
    (folder := Path(os.environ["XDG_CONFIG_HOME"], "llama.cpp")).mkdir(parents=True)
    (folder / "config.ini").write_text("threads = 2\n")


def replace_model(rig):
    with rig.model.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"x")


def replace_card(rig):
    rig.configure(cards=[rig.cards[0] | {"uuid": f"GPU-{os.getpid()}"}])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (swap_library, "llama-server"),
        (edit_config, "config.ini"),
        (replace_model, "model.gguf"),
        (replace_card, "hardware"),
    ],
)
def test_settings_that_still_hold_are_kept_on_fresh_boots(tuned, change, named):
    first = final_in(tuned.run)
    change(tuned)
    result = tuned.retune()

    final, trials = final_in(tuned.run), trials_in(tuned.run)
    assert (result["verdict"], result["finals"], result["previous"]) == ("kept", [final], [first])
    assert [named in each for each in result["changes"]] == [True]
    assert (final["params"], final["validated_ctx"]) == (first["params"], 2048)
    assert {trials[number - 1]["round"] for number in final["trials"]} == {2}
    assert final_in(tuned.run, "history/final-0001.json") == first
    assert len((run := read_run(tuned.run)).scores_of(run.finals()[0])) == 2
    assert 2 * sum(trial["round"] == 2 for trial in trials) <= len(trials)
    assert tuned.retune()["verdict"] == "unchanged"


def test_what_a_build_newly_offers_is_tried_first(tuned):
    tuned.upgrade(help=HELP, truth={"ngram_gain": 1.4})
    result = tuned.retune()

    searched = [t for t in trials_in(tuned.run) if (t["round"], t["phase"]) == (2, "search")]
    assert searched[0]["params"]["specType"] == final_in(tuned.run)["params"]["specType"]
    assert result["verdict"] == "improved"
    assert result["finals"][0]["gain"]["ratio"] == pytest.approx(1.4, rel=0.01)


def test_a_flag_that_is_gone_is_left_out_until_it_returns(tuned):
    offered = tuned._settings["help"]
    tuned.upgrade(help=offered.replace("--jinja, --no-jinja", "--other"))

    assert tuned.retune()["verdict"] == "repaired"
    assert "--jinja" not in final_in(tuned.run)["command"]
    tuned.upgrade(help=offered)
    assert "--jinja" in tuned.retune()["finals"][0]["command"]


@pytest.mark.parametrize("fault", ["garbage_late", "drifts", "oom_mid_prompt"])
def test_an_upgrade_that_breaks_the_quantized_cache_is_repaired(tuned, fault):
    tuned.upgrade(faults={fault: "q8_0"}, speed_up=330)

    assert tuned.retune()["verdict"] == "repaired"
    assert "q8_0" not in final_in(tuned.run)["command"]


def test_a_build_that_needs_more_memory_is_placed_again_and_shown_as_slower(tuned):
    tuned.upgrade(truth={"driver_mib": 7500})
    done = run_tune("retune", tuned.run, env=tuned.env, expect=3)

    before, now = final_in(tuned.run, "history/final-0001.json"), final_in(tuned.run)
    assert now["params"]["ngl"] < 33
    assert "regressed" in done.stdout
    assert all(f"{each['avg_tps']:.1f} tok/s" in done.stdout for each in (before, now))


def test_a_build_that_is_wrong_on_both_sides_of_the_comparison_fails(tuned):
    first = final_in(tuned.run)
    tuned.upgrade(faults={"drifts": ""})
    result = tuned.retune(expect=1)

    assert (result["verdict"], final_in(tuned.run)) == ("failed", first)
    assert "--new-reference" in result["failures"][0]["remedy"]
    assert tuned.retune("--new-reference")["verdict"] == "kept"


def test_after_a_failure_the_last_result_is_intact_and_the_next_retune_tries_again(tuned):
    kept = {
        name: (tuned.run / name).read_bytes() for name in ("final.json", "results.json", "run.json")
    }
    tuned.configure(faults={"crashes_at_load": ""})

    assert tuned.retune("--force", expect=1)["verdict"] == "failed"
    assert {name: (tuned.run / name).read_bytes() for name in kept} == kept
    tuned.configure(faults={})
    assert tuned.retune()["verdict"] == "kept"


def test_resume_finishes_a_retune_that_was_killed(tuned):
    boots = len(tuned.launches)
    tuned.upgrade(faults={"hangs_at_load": ""})
    with running([*TUNE, "retune", tuned.run], tuned.env):
        wait_until(lambda: tuned.launches[boots:])
    tuned.configure(faults={})

    assert "already finished" not in tuned.resume().stderr
    assert final_in(tuned.run)["round"] > 1
    assert tuned.retune()["verdict"] == "unchanged"


def test_a_server_that_does_not_run_at_all_is_a_failure(tuned):
    tuned.server.write_text("#!/bin/sh\necho libggml.so is missing; exit 127\n")

    assert "libggml.so is missing" in tuned.retune(expect=1)["failures"][0]["cause"]


def test_settings_are_not_fitted_around_a_passing_neighbour(tuned):
    tuned.upgrade(held_mib=6000)

    assert "5800 MiB more of GPU 0" in tuned.retune(expect=1)["failures"][0]["cause"]
    assert final_in(tuned.run)["round"] == 1


def test_a_server_behind_a_wrapper_is_fingerprinted_too(tuned, tmp_path):
    wrapper = tmp_path / "start.sh"
    wrapper.write_text(f'#!/bin/sh\nexec {tuned.server} "$@"\n')
    wrapper.chmod(0o755)
    tuned.retune("--server", wrapper)
    os.utime(tuned.server)

    assert tuned.retune()["verdict"] == "unchanged"
    tuned.upgrade()
    assert tuned.retune()["verdict"] == "kept"


def test_only_the_logs_of_recent_rounds_and_of_final_are_kept(tuned):
    with open_run(tuned.run) as folder:
        for _ in range(365):
            trial = folder.trials[0].model_copy(
                update={"id": folder.next_trial_id(), "round": folder.begin_retune()}
            )
            folder.trials.append(trial)
            (folder.logs / f"{trial.id:04}.log").touch()

    logged = {int(path.stem) for path in folder.logs.iterdir()}
    assert {trial.round for trial in folder.trials if trial.id in logged} == {1, 364, 365, 366}


@pytest.mark.parametrize(
    ("now", "before", "slower"),
    [
        ([90], [100, 101, 99], True),
        ([96, 96, 96], [100, 100, 100], False),
        ([85], [90, 100, 110], False),
        ([63.2, 48.2, 47.5, 52], [54.8, 63.4], False),
        ([80], [100], False),
        ([50], [100], True),
    ],
)
def test_a_regression_is_more_than_noise_and_more_than_five_percent(now, before, slower):
    assert is_clearly_slower(now, before) == slower


def nights(speeds):
    return [[speed * 0.995, speed * 1.005] for speed in speeds]


@pytest.mark.parametrize(
    ("speeds", "decline"),
    [
        ([100, 96], None),
        ([100, 96, 92], (0, 1)),
        ([100, 96, 92, 92], None),
        ([100, 96, 92, 88, 85], (2, 3)),
        ([90, 101, 100, 100, 100, 100, 98, 96, 94], (1, 6)),
        ([100, 100, 100, 80], (2, 3)),
    ],
)
def test_small_losses_add_up_to_one_regression(speeds, decline):
    assert find_decline(nights(speeds)) == decline


def test_a_year_of_ordinary_nights_is_seldom_a_decline():
    random, year = Random(1), []
    for _ in range(365):
        year += nights([100 * random.lognormvariate(0, 0.012)])

    assert sum(bool(find_decline(year[:night])) for night in range(5, 366, 10)) <= 1


def test_a_slow_decline_is_regressed_and_names_the_build_that_began_it(tuned):
    verdicts = []
    for night in range(1, 5):
        tuned.upgrade(speed_up=300 * 0.96**night, build=9000 + night)
        done = run_tune("retune", tuned.run, env=tuned.env, expect=(0, 3))
        if done.returncode:
            break
        verdicts.append(done.stdout)

    assert (done.returncode, len(verdicts) > 0) == (3, True)
    assert re.search(r"from round 1 began in round 2 on \S+, with .*build 9001", done.stdout)


@pytest.mark.parametrize(
    "command",
    [["retune"], ["export", "--format", "shell"], ["deploy", "--unit", "x"], ["rollback"]],
)
def test_a_folder_that_is_not_a_run_of_ours_changes_nothing(tmp_path, command):
    def complaint():
        return run_tune(command[0], tmp_path / "run", *command[1:], expect=2).stderr

    assert "not a run folder" in complaint()
    (tmp_path / "run").mkdir()
    for text, message in (("[1]", "not tune's"), ('{"version": 2}', "newer tune")):
        (tmp_path / "run" / "run.json").write_text(text)
        assert message in complaint()
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["run.json"]


def test_a_moved_model_changes_nothing(tuned):
    before = contents(tuned.run)
    tuned.model.unlink()

    assert "no longer there" in tuned.retune("--force", expect=2)["error"]["cause"]
    assert contents(tuned.run) == before


@pytest.mark.parametrize(
    ("old", "new"), [("6191", "9222"), pytest.param("9222", "1.0.0", marks=pytest.mark.system)]
)
def test_real_builds_swapped_in_place(old, new, tiny_model, tmp_path):
    link, run = tmp_path / "llama-server", tmp_path / "run"
    link.symlink_to(real_server(old))
    run_tune(
        *("--model", tiny_model, "--server", link, "--out", run, "--trials", 0, "--gpus", "none"),
        *("--ctx", 256, "--gen-tokens", 8, "--", "-t", 1, "--no-mmap", "-fa"),
    )
    link.unlink()
    link.symlink_to(real_server(new))
    done = run_tune("retune", run, expect=(0, 3))  # Two tests share the cores, so speeds vary.

    assert "repaired" in done.stdout or "regressed" in done.stdout
    assert answer_of(printed_command(done.stdout))["tokens_predicted"] == 8
    assert final_in(run)["params"].items() >= {"noMmap": True, "flashAttn": "on"}.items()
    compared = [kl for t in trials_in(run) if (kl := t["kl_from_last_build"]) is not None]
    assert len(compared) >= 2  # The new reference, and the current settings.
    assert max(compared) < 0.01
