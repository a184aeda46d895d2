"""The regression under the model of speed, on data whose causes are known."""

import numpy as np
import pytest

from tuner.regression import NOISE, Linear, Regression, Tail, Term

LEVEL, KNOB = Term(("level",), 3), Term(("knob",), 0.1)
SLOW = Tail(0.03, -0.3, 0.3)


def fit(values, settings=None, guess=0.01, tail=SLOW):
    """Each value is the level, the knob's effect times its setting, noise, and perhaps a mishap."""
    rows = [
        Linear(0, {LEVEL: 1, KNOB: setting, Term((NOISE, n), 1): 1, Term(("slow", n), 0, tail): 1})
        for n, setting in enumerate(settings or [0] * len(values))
    ]
    return Regression(rows, values, guess)


def estimate(regression, term):
    (mean,), ((variance,),) = regression.predict([regression.encode(Linear(0, {term: 1}))])
    return mean, variance**0.5


@pytest.mark.parametrize("noise", [0.004, 0.01, 0.05])
def test_the_noise_is_learnt(noise):
    values = np.random.default_rng(0).normal(4, noise, 60)

    assert fit(values).noise == pytest.approx(noise, rel=0.3)


def test_one_slow_trial_moves_neither_the_level_nor_the_noise():
    values = [4.0, 4.01, 3.99, 4.0, 3.6, 4.01, 3.99]
    robust, gaussian = fit(values), fit(values, tail=Tail(0, 0, 0))

    assert estimate(robust, LEVEL)[0] == pytest.approx(4, abs=0.002)
    assert robust.noise < 0.015
    assert estimate(gaussian, LEVEL)[0] < 3.96


def test_an_effect_lies_within_two_deviations_19_times_in_20():
    draw, settings, covered = np.random.default_rng(1), [0, 1] * 4, []
    for effect in draw.normal(0, KNOB.sd, 100):
        values = draw.normal(4, 0.01, 8) + effect * np.array(settings)
        mean, sd = estimate(fit(values, settings), KNOB)
        covered.append(abs(mean - effect) < 2 * sd < 0.05)

    assert np.mean(covered) >= 0.9


def test_a_term_that_no_trial_had_keeps_its_prior():
    assert estimate(fit([4.0, 4.01]), Term(("new",), 0.2)) == pytest.approx((0, 0.2))
