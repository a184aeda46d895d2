"""The search on simulated machines, where the truth is known."""

from dataclasses import replace

import pytest

from simulation.lab import simulate
from simulation.scenarios import RTX_4090, SCENARIOS, Scenario
from simulation.shapes import DENSE_8B, write_shape
from tuner.llamacpp.model import read_model
from tuner.records import Phase, Status, Verdict
from tuner.search.study import Study
from tuner.space.knobs import Knob
from tuner.stats import paired_gain

ROOMY = Scenario(DENSE_8B, (RTX_4090,), 8192)


@pytest.fixture
def run(tmp_path):
    def run(scenario, seed=0, knobs=None, truth=None, **settings):
        model = read_model(write_shape(tmp_path / "model.gguf", scenario.shape))
        machine = replace(scenario.machine(model, seed), **(truth or {}))
        space = knobs and {name: Knob(name, tuple(v), "here") for name, v in knobs.items()}
        return *simulate(model, machine, seed=seed, space=space, **settings), machine

    return run


@pytest.mark.parametrize("name", SCENARIOS)
def test_few_boots_are_ooms_and_final_survives_a_full_context(run, name):
    statuses = []
    for seed in range(4):
        outcome, lab, machine = run(SCENARIOS[name], seed)
        statuses += [trial.status for trial in lab.trials]
        deep = machine.vram_mib(outcome.boots[0].params, machine.ctx)
        assert all(mib <= machine.cards[card].total_mib - 255 for card, mib in deep.items())
        assert outcome.proof.params == outcome.boots[0].params

    assert statuses.count(Status.OOM) <= len(statuses) / 10


def test_a_smaller_cache_is_found_to_keep_the_whole_model_on_the_gpu(run):
    outcome, _, _ = run(SCENARIOS["dense, nearly fits"])

    assert outcome.baseline_boots[0].params["ngl"] < 65
    assert outcome.boots[0].params.items() >= {"ngl": 999, "ctv": "q8_0"}.items()
    assert outcome.verdict is Verdict.IMPROVED


@pytest.mark.parametrize("seed", range(3))
def test_the_faster_of_two_cards_is_filled_first(run, seed):
    outcome, _, _ = run(SCENARIOS["unequal cards"], seed)

    assert outcome.boots[0].params["devices"].startswith("1")
    assert outcome.decode_gain.ratio > 1.15


def test_a_small_space_is_searched_once_through_and_no_further(run):
    knobs = {"ub": [256, 512], "b": [256, 512], "ctv": ["f16", "q8_0"], "flashAttn": ["on", "off"]}
    _, lab, _ = run(ROOMY, knobs=knobs, trials=100)

    searched = [trial.params for trial in lab.trials if trial.phase is Phase.SEARCH]
    assert len(searched) == len({str(sorted(params.items())) for params in searched}) == 3 * 3
    assert all(params["ub"] <= params["b"] for params in searched)
    assert not any((p["ctv"], p["flashAttn"]) == ("q8_0", "off") for p in searched)


def test_noise_is_not_crowned(run):
    flat = {"t": [2, 3, 4, 5, 6]}
    outcomes = [run(ROOMY, seed, flat, noise=0.05)[0] for seed in range(40)]

    assert sum(outcome.decode_gain is not None for outcome in outcomes) > 20
    assert sum(outcome.verdict is Verdict.IMPROVED for outcome in outcomes) <= 2


def test_confirmation_alternates_and_reports_only_its_own_boots(run):
    outcome, lab, _ = run(SCENARIOS["dense, nearly fits"])

    confirming = [trial for trial in lab.trials if trial.phase is Phase.CONFIRM]
    assert "".join("b" if t.label == "baseline" else "F" for t in confirming) == "FbbFFbbF"
    assert sorted(outcome.boots + outcome.baseline_boots, key=lambda t: t.id) == confirming


def test_the_interval_is_students_on_log_ratios():
    gain = paired_gain([(110, 100), (121, 100), (100, 100)])

    assert (gain.ratio, gain.low, gain.high) == pytest.approx((1.1, 0.8681, 1.3939), abs=1e-4)


@pytest.mark.parametrize(("allowed", "ubatch"), [(False, 512), (True, 64)])
def test_a_little_decode_does_not_buy_a_ruined_prefill(run, allowed, ubatch):
    knobs = {"ub": [512, 128, 64]}
    scenario = SCENARIOS["MoE on 8 GB"]
    outcome, _, _ = run(
        scenario,
        0,
        knobs,
        {"pool_mib_per_token": 3, "overhead_ms": 0},
        noise=0,
        allow_slow_prefill=allowed,
    )

    assert (outcome.boots[0].params.get("ub", 512) < 512) == (ubatch < 512)


def test_time_covers_the_proof_and_the_confirmation(run):
    outcome, lab, _ = run(SCENARIOS["dense, nearly fits"], time_s=400)

    assert lab.clock_s <= 400
    assert outcome.proof
    assert outcome.decode_gain.pairs >= 3


def test_a_proof_that_time_cannot_spare_is_skipped(run):
    outcome, lab, _ = run(SCENARIOS["MoE on 24 GB"], time_s=240)

    assert lab.clock_s <= 240
    assert outcome.proof is None


def test_the_same_seed_makes_the_same_choices(run):
    first, second = (run(ROOMY, 7, trials=25)[1].trials for _ in range(2))

    assert first == second


def test_the_study_learns_failures_as_broken_constraints(run):
    _, lab, _ = run(SCENARIOS["two 12 GB cards"], 1)
    study = Study(lab.problem.grid, lab.problem.settings, lab.trials)

    assert {trial.status for trial in lab.trials} >= {Status.OOM, Status.PRUNED}
    for ours, optunas in zip(lab.trials, study.optuna.trials, strict=True):
        assert optunas.state.name == ("COMPLETE" if ours.status is Status.OK else "PRUNED")
        assert (optunas.constraints["works"] > 0) == ours.status.failed
