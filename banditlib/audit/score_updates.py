"""What the answers imply about the labels that nobody has checked.

A Gaussian process corrects each label's log-odds of being an error. Its kernel states what answers can
reveal: how frequent errors are, how well the scores rank them, which classes have them, and where the
boundary between two classes lies.
"""

import numpy as np
from scipy.special import expit

from banditlib.label_errors import TopKPredictions
from banditlib.subsampling import subsample_indices

MAX_ANSWERS = 2000  # the fit is cubic in their number
HALF_WEIGHT_ANSWER_COUNT = 50  # the kernel is damped for fewer answers, so that none dominates
ANSWER_ERROR_RATE = 0.03  # the assumed probability that an answer is itself mistaken


def update_log_odds(
    predictions: TopKPredictions,
    log_odds: np.ndarray,
    vectors: np.ndarray,
    checked: np.ndarray,
    is_error: np.ndarray,
) -> np.ndarray:
    """Return the posterior log-odds, shape (n,). A checked row's value leaves its own answer out.

    Parameters
    ----------
    predictions : TopKPredictions
        Of all n rows.
    log_odds : ndarray, shape (n,)
        The prior mean; NaN for a row without a label.
    vectors : ndarray, shape (n, d)
        The features.
    checked : ndarray of int, shape (m,)
        The positions of the answered rows.
    is_error : ndarray of bool, shape (m,)
        Whether each answer differs from the label.
    """
    subset = np.random.default_rng(0).permutation(len(checked))[:MAX_ANSWERS]
    checked, is_error = checked[subset], is_error[subset]
    labels, competitors, prior = predictions.labels, predictions.competing_classes, np.nan_to_num(log_odds)
    slopes = np.column_stack([prior / 4, np.arcsinh(predictions.label_log_odds / 5) / 2]).astype(np.float32)
    sample = vectors[subsample_indices(len(vectors), 5000)]
    center, scale = sample.mean(axis=0), np.sqrt(sample.var(axis=0).sum() + 1e-12)
    checked_points = (vectors[checked] - center) / scale
    amplitude = len(checked) / (len(checked) + HALF_WEIGHT_ANSWER_COUNT)

    def compute_kernel(rows: np.ndarray) -> np.ndarray:
        points = (vectors[rows] - center) / scale
        products = points @ checked_points.T
        distances = (points**2).sum(axis=1)[:, None] + (checked_points**2).sum(axis=1) - 2 * products
        same_label, label_is_competitor, competitor_is_label, same_competitor = (
            (first[rows, None] == second[checked]).astype(np.float32)
            for first in (labels, competitors)
            for second in (labels, competitors)
        )
        calibration = 2 + slopes[rows] @ slopes[checked].T
        classes = 0.1 * (same_label + same_competitor + same_label * same_competitor)
        boundaries = (
            0.4 * products * (same_label + same_competitor - label_is_competitor - competitor_is_label)
        )
        return amplitude * (calibration + classes + boundaries + same_label * np.exp(-2 * distances))

    covariance, mean = compute_kernel(checked).astype(float), prior[checked]
    fitted = mean
    for _ in range(30):  # Newton's method, weighting each answer by the posterior that it is not mistaken
        probabilities = expit(fitted)
        likelihoods = (1 - 2 * ANSWER_ERROR_RATE) * np.where(is_error, probabilities, 1 - probabilities)
        gradients = (is_error - probabilities) * likelihoods / (likelihoods + ANSWER_ERROR_RATE)
        noise = 1 / np.maximum(probabilities * (1 - probabilities), 0.02)
        targets = fitted + gradients * noise
        precision = np.linalg.inv(covariance + np.diag(noise))
        weights = precision @ (targets - mean)
        fitted, previous = mean + covariance @ weights, fitted
        if np.abs(fitted - previous).max() < 0.05:
            break
    chunks = np.array_split(np.arange(len(labels)), 1 + len(labels) * len(checked) // 200_000)
    posterior = log_odds + np.concatenate([compute_kernel(rows) @ weights for rows in chunks])
    posterior[checked] = targets - weights / precision.diagonal()
    return posterior
