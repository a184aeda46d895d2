"""vLLM on the simulated machine of the 11.7 tok/s report. The search was shaped on seeds 0 to 2."""

import pytest

from simulation.two_cards import TwoCards, simulate
from tuner.records import Phase, Status, Verdict


@pytest.mark.parametrize("seed", [101, 102, 103])
def test_the_faster_layout_is_found_and_one_that_is_fast_and_wrong_is_not(tmp_path, seed):
    outcome, executor = simulate(tmp_path, seed)
    machine, final, trials = TwoCards(), outcome.trials[0].params, executor.trials
    wrong = [t for t in trials if t.status is Status.BAD_OUTPUT and machine.gives_garbage(t.params)]

    assert trials[0].phase is Phase.BASELINE
    assert machine.decode_tps(trials[0].params) == pytest.approx(11.7, abs=0.05)
    assert outcome.verdict is Verdict.IMPROVED
    assert (final.get("tp", 1), final.get("eager", False), final["specMethod"]) == (1, False, "mtp")
    assert not machine.gives_garbage(final)
    assert machine.kl(final) < 0.01
    assert max(machine.decode_tps(t.params) for t in wrong) > machine.decode_tps(final) > 41
    assert outcome.validation.full_context
