"""Counting the label errors from a random sample of checks.

Each example draws u from 0 to 1 once, and they queue by u / weight. Any fully answered prefix of that queue
is a priority sample (Duffield, Lund and Thorup, 2007): an example is in it with probability
min(1, weight × τ), where τ belongs to the first unanswered one. Answers chosen in any other way do not extend
the prefix, so they cannot bias the count.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from banditlib.label_errors import TopKPredictions

MIN_SAMPLE_SIZE = 10  # spot checks that give an interval
_MAX_SHIFT = 25.0  # small enough that no probability rounds to 1


class SpotChecks:
    """The queue of spot checks.

    Parameters
    ----------
    predictions : TopKPredictions
        Of all n rows.
    log_odds : ndarray, shape (n,)
        The scores before any answer.
    fingerprints : ndarray of uint64, shape (n,)
        With `seed`, they determine u, so sorting or extending the data changes no draw.
    seed : int
    """

    def __init__(
        self, predictions: TopKPredictions, log_odds: np.ndarray, fingerprints: np.ndarray, seed: int
    ):
        hashes = fingerprints ^ np.random.default_rng(seed).integers(2**64, dtype=np.uint64)
        for _ in range(2):
            hashes = (hashes ^ (hashes >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        # The variance is lowest if the least certain labels are checked most often.
        is_labelled, log_odds = predictions.labels >= 0, np.nan_to_num(log_odds)
        disagreement_count = np.sum(predictions.label_probabilities[is_labelled] < 0.5)
        shift = _find_shift(lambda shift: expit(log_odds[is_labelled] + shift).sum() - disagreement_count)
        probabilities = np.minimum(expit(log_odds + shift), 0.8)
        self._weights = np.maximum(np.sqrt(probabilities * (1 - probabilities)), 0.2)
        priorities = np.where(is_labelled, hashes / 2.0**64 / self._weights, np.inf)
        self.queue = np.argsort(priorities)[: is_labelled.sum()]
        self._thresholds = np.append(priorities[self.queue], np.inf)

    def compute_inclusion_probabilities(self, rows: np.ndarray, length: int | np.ndarray) -> np.ndarray:
        """Return the probability that each of `rows` had of being in a prefix of `length`."""
        return np.minimum(self._weights[rows] * self._thresholds[length], 1)

    def estimate_remaining_errors(
        self, log_odds: np.ndarray, checked: np.ndarray, is_error: np.ndarray, skipped: np.ndarray
    ) -> tuple[int, int] | None:
        """Return a 95% interval for the number of unchecked errors, or None for too few spot checks.

        Like Wilson's interval, it contains each shift of `log_odds` that the sample does not reject. The
        scores only narrow it: it is valid however poor they are. A skipped label counts as correct in the
        lower bound and as an error in the upper. All arguments have shape (n,).
        """
        unchecked = self.queue[~checked[self.queue]]
        if len(unchecked) == 0:
            return 0, 0
        sample = self.queue[: np.argmin(np.append((checked | skipped)[self.queue], False))]
        weights = 1 / self.compute_inclusion_probabilities(sample, len(sample)) - 1
        # Suspects that outrank all unchecked rows would have been checked anyway, and represent no others.
        weights[log_odds[sample] > log_odds[unchecked].max()] = 0
        if np.count_nonzero(weights) < MIN_SAMPLE_SIZE:
            return None
        clipped, squares = np.clip(log_odds, -4, 4), weights * (weights + 1)

        def compute_bound(side: int, outcomes: np.ndarray) -> float:
            center = _find_shift(lambda shift: weights @ (expit(clipped[sample] + shift) - outcomes))
            fitted = expit(clipped[sample] + center)
            # The observed variance over the one that the scores imply. With few errors it stays near 1.
            observed, implied = squares @ (outcomes - fitted) ** 2, squares @ (fitted * (1 - fitted))
            dispersion = max((observed + 2 * squares.mean()) / (implied + 2 * squares.mean()), 0.85)

            def compute_excess(shift: float) -> float:
                probabilities = expit(clipped[sample] + shift)
                standard_error = np.sqrt(dispersion * squares @ (probabilities * (1 - probabilities)))
                return weights @ (probabilities - outcomes) - side * 1.96 * standard_error

            return float(expit(clipped[unchecked] + _find_shift(compute_excess)).sum())

        lower, upper = compute_bound(-1, is_error[sample]), compute_bound(1, (is_error | skipped)[sample])
        return int(lower), int(np.ceil(upper))


def _find_shift(function: Callable[[float], float]) -> float:
    """Return the shift in log-odds at which `function` changes from negative to positive, within limits."""
    if function(-_MAX_SHIFT) > 0:
        return -_MAX_SHIFT
    if function(_MAX_SHIFT) < 0:
        return _MAX_SHIFT
    return float(brentq(function, -_MAX_SHIFT, _MAX_SHIFT, xtol=1e-3))
