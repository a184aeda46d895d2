"""Which quantization is recommended."""

from types import SimpleNamespace

import pytest

from tuner.report.quantizations import Quantization, Quantizations


def file(name, kl, tps):
    final = SimpleNamespace(objective=None, score=lambda _: tps) if tps else None
    return Quantization(SimpleNamespace(name=name), kl, None, final, None)


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ([("Q8", 0, 30), ("Q4", 0.03, 50), ("Q2", 0.4, 70)], "Q4"),
        ([("Q8", 0, 49.5), ("Q4", 0.03, 50)], "Q8"),
        ([("Q8", 0, None), ("Q3", 0.1, 50), ("Q2", 0.4, 70)], "Q3"),
        ([("Q8", None, 90), ("Q4", 0.03, 50)], "Q4"),
    ],
)
def test_the_fastest_close_file_wins_and_otherwise_the_closest(files, name):
    assert Quantizations(None, [file(*each) for each in files]).recommended.job.name == name
