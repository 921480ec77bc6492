"""Estimates and priors of the transition matrix T[k, j] = P(observed j | true k)."""

import numpy as np

MAX_NOISE_RATE = 0.45
# The prior of "joint": this many pseudo-counts per class, of which this fraction is mislabeled.
PRIOR_COUNT, PRIOR_NOISE_RATE = 20, 0.1


def make_symmetric_transition(class_count: int, noise_rate: np.ndarray | float) -> np.ndarray:
    """Return the T that spreads each class's `noise_rate` uniformly over the other classes."""
    return np.where(np.eye(class_count), 1 - noise_rate, noise_rate / (class_count - 1))


def estimate_transition(counts: np.ndarray, answer_count: int) -> np.ndarray:
    """Normalise the rows of `counts[true, observed]`. Of two classes, one without counts is noise-free."""
    class_count, total = len(counts), counts.sum()
    if class_count > 2 and total > 0:
        # A few answers leave most of the K² entries at 0, which would exclude those classes permanently.
        # So every row gets 2(K − 2) pseudo-counts of symmetric noise at the pooled rate.
        noise_rate = ((1 - np.trace(counts) / total) * answer_count + 0.5) / (answer_count + 1)
        pseudo_counts = 2 * (class_count - 2) * make_symmetric_transition(class_count, noise_rate)
        counts = counts * (answer_count / total) + pseudo_counts
    elif not counts.all():
        counts = counts + np.diag(counts.sum(axis=1) == 0)
        if not counts.any(axis=0).all():  # rates (1, 0) or (0, 1): an observed label would have probability 0
            return np.eye(class_count)
    return counts / counts.sum(axis=1, keepdims=True)


def make_invertible(transition_matrix: np.ndarray) -> np.ndarray:
    """Clip each class's noise rate to `MAX_NOISE_RATE` if the labels are no better than chance level."""
    if np.linalg.eigvals(transition_matrix).real.min() > 1e-9:
        return transition_matrix
    factors = MAX_NOISE_RATE / np.maximum(1 - transition_matrix.diagonal(), MAX_NOISE_RATE)
    return transition_matrix * factors[:, None] + np.diag(1 - factors)


def make_map_prior(estimate: np.ndarray, answer_count: int) -> np.ndarray:
    """Return A − 1 for the Dirichlet parameters A = `answer_count` · `estimate`. A row with a 0 is flat."""
    return (answer_count * estimate - 1) * estimate.all(axis=1, keepdims=True)


def make_joint_prior(counts: np.ndarray) -> np.ndarray:
    """Return the prior with which the marginal likelihood is the joint likelihood of labels and answers.

    `counts` need no importance weights, because a query depends only on earlier observations.
    """
    return counts + PRIOR_COUNT * make_symmetric_transition(len(counts), PRIOR_NOISE_RATE)


def reset_collapsed_rates(transition_matrix: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Reset the rates near 0 that an EM step on `counts` would increase.

    The gradient in a rate's logit vanishes at rate 0, so the solver alone would never increase it again.
    """
    reset_rate, totals = 0.02 / len(counts), np.maximum(counts, 0).sum(axis=1, keepdims=True)
    is_reset = (transition_matrix < reset_rate / 3) & (counts > 1.005 * transition_matrix * totals)
    return np.where(is_reset, reset_rate, np.where(transition_matrix < 1e-12, 1e-9, transition_matrix))
