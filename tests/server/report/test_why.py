"""How a run ends: what FINAL changes, why that is faster, and what to do next."""

import html
import json
import re
import shlex

import pytest

from simulation.scenarios import RTX_3060, RTX_4070_LAPTOP, Scenario
from simulation.shapes import DENSE_8B, MOE_30B
from support.command import final_in, run_tune, trials_in
from support.rig import Rig

ONE_CARD = Scenario(DENSE_8B, (RTX_3060,), ctx=2048)


def words(text):
    return " ".join(text.split())


def page_text(run):
    return words(html.unescape(re.sub(r"<[^>]+>", "", (run / "report.html").read_text())))


def test_a_real_gain_is_put_down_to_the_flag_that_brought_it(server, tiny_model, tmp_path):
    run, space = tmp_path / "run", tmp_path / "space.yaml"
    space.write_text("knobs: {ub: [1, 512]}")
    done = run_tune(
        *("--model", tiny_model, "--server", server, "--out", run, "--space", space),
        *("--baseline", "-ub 1", "--objective", "prefill", "--ctx", 512, "--gen-tokens", 8),
        *("--gpus", "none", "--", "-t", 1),
    )

    assert final_in(run)["explanation"]["changes"] == [
        {"flag": "-ub", "before": "1", "after": "512", "share": 1}
    ]
    for text in (words(done.stdout), page_text(run)):
        assert "-ub 1 → 512" in text
        assert "A larger batch reads a prompt in fewer passes" in text
        assert "The limit now is how fast the CPU computes" in text
    script = run_tune(*shlex.split(done.stdout.splitlines()[-1])[1:]).stdout
    assert shlex.join(final_in(run)["command"]) in script


def test_a_cache_that_made_room_is_named_as_the_cause(tmp_path):
    rig = Rig(tmp_path, Scenario(MOE_30B, (RTX_4070_LAPTOP,), ctx=32 * 1024), speed_up=300)
    space = rig.space("ctk: [f16, q8_0], ctv: [f16, q8_0], nCpuMoe: auto")
    done = rig.tune("--space", space, "--objective", "turn", "--no-validate")

    first, *others = final_in(rig.run)["explanation"]["changes"]
    layers = int(first["before"]) - int(first["after"])
    assert (first["flag"], first["share"] > 0.6) == ("--n-cpu-moe", True)
    assert sum(change["share"] for change in (first, *others)) == pytest.approx(1, abs=0.02)
    assert re.search(
        rf"-ctk q8_0 and -ctv q8_0 freed 1.4 GiB, which brought the experts of {layers} more "
        "layers back to the GPU. Reading the prompt is .* weights to be copied to the GPU",
        words(done.stdout),
    )
    assert re.search(r"^# turn ms +decode +prefill", done.stdout, re.MULTILINE)
    assert re.search(r"baseline \d+ ms a turn FINAL \d+ ms a turn", page_text(rig.run))
    assert not re.search(r"\b(ctk|nCpuMoe)=", done.stdout + done.stderr + page_text(rig.run))
    assert all(len(line) <= 80 for line in done.stdout.splitlines() if str(tmp_path) not in line)


def test_a_top_row_that_failed_validation_is_not_ok_and_is_explained(tmp_path):
    rig = Rig(tmp_path, ONE_CARD, boosted="--poll 1", faults={"garbage_late": "--poll 1"})
    done = rig.tune("--space", rig.space("poll: {flag: --poll, values: [null, 1]}"))

    (top,) = [trial for trial in trials_in(rig.run) if trial["phase"] == "search"]
    results = json.loads((rig.run / "results.json").read_text())
    assert top["status"] == "ok"
    assert [row["status"] for row in results if row["trials"] == [top["id"]]] == ["bad_output"]
    assert re.search(rf"^{top['id']} .* bad_output +poll=1$", done.stdout, re.MULTILINE)
    for text in (words(done.stdout), page_text(rig.run)):
        assert f"Trial {top['id']}, the top row, did not win because it failed: in trial" in text


@pytest.mark.parametrize(("missed", "opening"), [(1.7, "Inconclusive"), (0.03, "No gain")])
def test_no_gain_that_could_have_missed_much_is_inconclusive(tuned, missed, opening):
    gain = {"ratio": 1.01, "low": 0.9, "high": 1 + missed, "pairs": 2}
    kept = {"verdict": "no_gain", "could_have_missed": missed, "gain": gain}
    (tuned.run / "final.json").write_text(json.dumps(final_in(tuned.run) | kept))
    (conclusion,) = json.loads(tuned.resume("--json").stdout)["conclusions"]

    assert conclusion["verdict"].startswith(opening)
    assert conclusion["inconclusive"] == ("2 pairs of trials could not" in conclusion["verdict"])
    assert conclusion["next"] == f"tune resume {tuned.run} --trials 10"
    assert f"model run {opening}" in page_text(tuned.run)


def test_a_time_limit_that_allows_no_search_is_named_as_the_cause(tmp_path):
    done = Rig(tmp_path, ONE_CARD, load_s=1).tune("--time", "1s")

    assert "Inconclusive: --time left room for no other trial." in done.stdout
    assert "To settle it:\ntune resume" in done.stdout


def test_warnings_reach_the_report_and_last_for_their_round(tmp_path):
    rig = Rig(tmp_path, ONE_CARD)
    rig.tune("--trials", 0, env={"LLAMA_ARG_BATCH": "64"})
    warnings = json.loads(run_tune("show", rig.run, "--json").stdout)["warnings"]

    (warning,) = [line for line in warnings if "LLAMA_ARG_BATCH" in line]
    assert warning in page_text(rig.run)
    rig.retune("--force")
    assert warning not in page_text(rig.run)
