"""Which flag gets the credit, on simulated machines whose true cause is known."""

import pytest

from simulation.executor import simulate
from simulation.scenarios import MACHINES
from tuner.search.confirm import final_record


@pytest.mark.parametrize(
    ("name", "flag", "cause"),
    [
        ("unequal cards", "--device", "runs on fewer GPUs"),
        ("dense, nearly fits", "-ngl", "-ctk q8_0 and -ctv q8_0 freed 3.8 GiB"),
        ("two 12 GB cards", "--n-cpu-moe", "-ot moves no tensor"),
        ("Ryzen 7950X", "-fa", "Plain attention is faster"),
    ],
)
def test_most_of_the_gain_goes_to_its_true_cause(tmp_path, name, flag, cause):
    model = MACHINES[name].write(tmp_path)
    outcome, executor = simulate(model, MACHINES[name].machine(model, 1), seed=1, noise=0.01)
    explanation = final_record(executor.job, outcome, executor.trials).explanation

    assert (explanation.changes[0].flag, explanation.changes[0].share > 0.7) == (flag, True)
    assert cause in explanation.causes[0]
