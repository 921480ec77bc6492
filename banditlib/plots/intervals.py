"""Confidence intervals over seeds, and hypothesis tests based on them."""

from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit


class HypothesisResult(StrEnum):
    """The result of `evaluate_hypothesis`. Each member equals its text."""

    HOLDS = "holds"
    DOES_NOT_HOLD = "does not hold"
    NOT_ENOUGH_EVIDENCE = "not enough evidence"


class Interval(NamedTuple):
    """A mean and its confidence bounds: numbers, or arrays for curves.

    Examples
    --------
    >>> f"{Interval(12.3, 11.9, 12.7):.1f}"
    '12.3 ± 0.4'
    """

    mean: Any
    low: Any
    high: Any

    def __format__(self, spec: str) -> str:
        if np.isnan(self.mean):
            return "n/a"
        margin = "" if np.isnan(self.high) else f" ± {self.high - self.mean:{spec.lstrip('+')}}"
        return f"{self.mean:{spec}}{margin}"


def interval(values: ArrayLike, confidence: float = 0.95) -> Interval:
    """Compute Student's t confidence interval of the mean over seeds.

    Parameters
    ----------
    values : array of shape (seeds, ...)
    confidence : float, default 0.95

    Returns
    -------
    Interval
        Each field has the shape of `values[0]`. The bounds are NaN for fewer than two seeds.

    Examples
    --------
    >>> f"{interval([1, 2, 3]):.1f}"
    '2.0 ± 2.5'
    """
    values = np.asarray(values, dtype=float)
    count = len(values)
    mean = values.mean(axis=0) if count else np.full(values.shape[1:], np.nan)[()]
    if count < 2:
        return Interval(mean, mean * np.nan, mean * np.nan)
    margin = stdtrit(count - 1, (1 + confidence) / 2) * values.std(axis=0, ddof=1) / np.sqrt(count)
    return Interval(mean, mean - margin, mean + margin)


def errorbar(values: ArrayLike) -> tuple[float, float]:
    """Compute the 95% t-interval for seaborn's `errorbar=`, whose bootstrap is too narrow for few seeds.

    Parameters
    ----------
    values : array of shape (seeds,)

    Returns
    -------
    low, high : float

    Examples
    --------
    >>> np.round(errorbar([1, 2, 3]), 1).tolist()
    [-0.5, 4.5]
    """
    return interval(values)[1:]


def evaluate_hypothesis(
    differences: ArrayLike | Interval, above: float = 0.0, below: float = np.inf
) -> HypothesisResult:
    """Test whether the mean of `differences`, paired by seed, lies between `above` and `below`.

    The hypothesis holds if the whole 95% interval is inside that range, and does not hold if it is outside.
    """
    _, low, high = differences if isinstance(differences, Interval) else interval(differences)
    if above < low and high < below:
        return HypothesisResult.HOLDS
    if high <= above or low >= below:
        return HypothesisResult.DOES_NOT_HOLD
    return HypothesisResult.NOT_ENOUGH_EVIDENCE


def combine_results(*results: str) -> HypothesisResult:
    """The result for a conjunction of hypotheses."""
    if HypothesisResult.DOES_NOT_HOLD in results:
        return HypothesisResult.DOES_NOT_HOLD
    return (
        HypothesisResult.HOLDS
        if set(results) == {HypothesisResult.HOLDS}
        else HypothesisResult.NOT_ENOUGH_EVIDENCE
    )
