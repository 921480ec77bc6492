"""The scores by which queries are selected."""

import numpy as np


def compute_expected_change(posteriors: np.ndarray, targets: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """Return each example's expected gradient change on verification, ‖x‖ Σ_k r_k ‖e_k − a‖.

    r is the posterior of the true label and a the loss's target, both of shape (class_count, row_count).
    """
    if len(posteriors) == 2:  # one logit, so the distance is |k − a₁|
        return norms * (posteriors[0] * abs(targets[1]) + posteriors[1] * abs(targets[0]))
    distances = np.sqrt(np.maximum(1 - 2 * targets + np.sum(targets**2, axis=0), 0))
    return norms * np.sum(posteriors * distances, axis=0)


def compute_margins(logits: np.ndarray) -> np.ndarray:
    """Return each example's difference between its two highest logits."""
    if len(logits) == 1:
        return np.abs(logits[0])
    second, first = np.partition(logits, -2, axis=0)[-2:]
    return first - second
