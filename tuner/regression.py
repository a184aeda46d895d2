"""Bayesian linear regression in which any unknown can be far larger than is usual.

A slow trial can have several causes: a cliff, a neighbour, a slump, or just a noisy machine. Each
explanation is a level of noise and a set of unknowns that are in their tails, and is an ordinary
Gaussian regression. The posterior averages the likeliest explanations by their odds.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Explanation = tuple[float, frozenset[int]]
NOISE = "noise"
"""A term whose name starts with this has its deviation in units of the noise, which is learnt."""
_NOISE_LEVELS = np.linspace(2.5, -1.5, 9)
"""The logs of the noise over its first guess. Their prior is a standard normal."""
_KEPT, _NEGLIGIBLE = 16, 6
"""How many explanations to average, and the log odds at which a level of noise is given up."""


class Tail(NamedTuple):
    """The chance that an unknown is far from its usual range, and what it is then."""

    chance: float
    mean: float
    sd: float


class Term(NamedTuple):
    """One unknown. Outside its tail, it is normal with a mean of zero."""

    name: tuple[object, ...]
    sd: float
    tail: Tail = Tail(0, 0, 0)


@dataclass
class Linear:
    """A quantity as a sum: what is expected, plus each unknown times its loading."""

    mean: float
    loadings: dict[Term, float]


class Row(NamedTuple):
    """A `Linear` whose terms one regression has numbered, so that it is quick to predict again."""

    mean: float
    columns: NDArray[np.intp]
    loadings: Array


class Regression:
    """The posterior over all the terms, given that each row came to its value."""

    def __init__(self, rows: Sequence[Linear], values: Sequence[float], guess: float) -> None:
        self._columns: dict[Term, int] = {}
        self._design, _ = _design([self.encode(row) for row in rows])
        self._residuals = np.array(values) - [row.mean for row in rows]
        self._guess, terms = guess, self._columns
        self._is_noise = np.array([term.name[0] == NOISE for term in terms], dtype=bool)
        self._usual = np.array([term.sd**2 for term in terms])
        chance, self._shift, tail_sd = np.array([term.tail for term in terms]).reshape(-1, 3).T
        self._widening, self._log_odds = tail_sd**2, np.log(chance / (1 - chance) + 1e-300)
        self._noise_kernel, self._other_kernel = (
            self._design * (self._usual * among) @ self._design.T
            for among in (self._is_noise, ~self._is_noise)
        )
        self._scores: dict[Explanation, float] = {}
        self._expanded: set[Explanation] = set()
        self._explore()
        kept = heapq.nlargest(_KEPT, self._scores, key=self._scores.__getitem__)
        odds = np.exp([self._scores[each] - self._scores[kept[0]] for each in kept])
        self.noise = guess * float(np.exp(np.average([level for level, _ in kept], weights=odds)))
        self._average(kept, odds / odds.sum())

    def encode(self, linear: Linear) -> Row:
        columns = [self._columns.setdefault(term, len(self._columns)) for term in linear.loadings]
        return Row(linear.mean, np.array(columns, np.intp), np.array([*linear.loadings.values()]))

    def predict(self, rows: Sequence[Row]) -> tuple[Array, Array]:
        """Return the rows' means and covariance. A term that no trial had keeps its prior."""
        (design, columns), terms = _design(rows), list(self._columns)
        fitted = columns[columns < len(self._means)]
        known, new = np.hsplit(design, [len(fitted)])
        new *= [terms[column].sd for column in columns[len(fitted) :]]
        means = known @ self._means[fitted] + [row.mean for row in rows]
        return means, known @ self._covariance[np.ix_(fitted, fitted)] @ known.T + new @ new.T

    def _explore(self) -> None:
        """Score explanations. At each level of noise, add or swap a tail while that helps."""
        tails, best = frozenset[int](), -np.inf
        for level in _NOISE_LEVELS:
            while (level, tails) not in self._expanded:
                for without in (tails, *(tails - {column} for column in tails)):
                    self._expand((level, without))
                own = (each for each in self._scores if each[0] == level)
                tails = max(own, key=self._scores.__getitem__)[1]
            if (score := self._scores[level, tails]) < best - _NEGLIGIBLE:
                return
            best = max(best, score)

    def _expand(self, explanation: Explanation) -> None:
        """Score an explanation, and the few best of those that have one more tail."""
        (level, tails), (means, _) = explanation, self._prior(explanation)
        kernel, residuals = self._kernel(explanation), self._residuals - self._design @ means
        inverse = np.linalg.inv(kernel)
        misfit = residuals @ inverse @ residuals + np.linalg.slogdet(kernel)[1]
        score = self._log_odds[list(tails)].sum() - (misfit + level**2) / 2
        solved, shift, widening = inverse @ self._design, self._shift, self._widening
        seen, precision = residuals @ solved, (self._design * solved).sum(axis=0)
        # One more tail changes the kernel by rank one, so the change in score has a closed form.
        stretch, left = 1 + widening * precision, seen - shift * precision
        gains = shift * (seen + left) + widening * left**2 / stretch - np.log(stretch)
        gains = gains / 2 + self._log_odds
        gains[list(tails)] = -np.inf
        self._scores[explanation] = score
        self._expanded.add(explanation)
        for column in np.argsort(-gains)[:4]:  # Only a tail that the trials speak for.
            if gains[column] > self._log_odds[column] + 1:
                self._scores[level, tails | {int(column)}] = score + gains[column]

    def _average(self, explanations: Sequence[Explanation], weights: Array) -> None:
        """Set the mean and covariance of the terms to those of the mixture of the explanations."""
        centres, explained, prior = [], [], np.zeros(len(self._usual))
        for explanation, weight in zip(explanations, weights, strict=True):
            means, variances = self._prior(explanation)
            whitening = np.linalg.inv(np.linalg.cholesky(self._kernel(explanation)))
            cross = whitening @ self._design * variances
            centres.append(means + whitening @ (self._residuals - self._design @ means) @ cross)
            explained.append(np.sqrt(weight) * cross)
            prior += weight * variances
        self._means = weights @ centres
        apart, stacked = np.array(centres) - self._means, np.vstack(explained)
        self._covariance = np.diag(prior) - stacked.T @ stacked + apart.T * weights @ apart

    def _prior(self, explanation: Explanation) -> tuple[Array, Array]:
        level, tails = explanation
        in_tail = np.isin(np.arange(len(self._usual)), list(tails))
        scale = np.where(self._is_noise, self._noise_variance(level), 1)
        return self._shift * in_tail, self._usual * scale + self._widening * in_tail

    def _kernel(self, explanation: Explanation) -> Array:
        """Return the covariance of the rows."""
        level, tails = explanation[0], list(explanation[1])
        usual = self._other_kernel + self._noise_variance(level) * self._noise_kernel
        widened = self._design[:, tails]
        return np.asarray(usual + widened * self._widening[tails] @ widened.T)

    def _noise_variance(self, level: float) -> float:
        return float(self._guess * np.exp(level)) ** 2


def _design(rows: Sequence[Row]) -> tuple[Array, NDArray[np.intp]]:
    """Return the rows' loadings as a matrix of the terms that they use, and their numbers."""
    used = np.unique(np.concatenate([np.empty(0, np.intp), *(row.columns for row in rows)]))
    design = np.zeros((len(rows), len(used)))
    for line, row in zip(design, rows, strict=True):
        line[used.searchsorted(row.columns)] = row.loadings
    return design, used
