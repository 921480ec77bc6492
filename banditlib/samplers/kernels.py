"""The samplers' per-batch work, in numba. tests/test_sampler_formulas.py compares it with the formulas."""

import numpy as np

from banditlib.jit import kernel

HISTORY_LENGTH = 10  # predictions in the variance reward, as in the paper
TOP_K = 4  # classes kept of each moving-average prediction, so that memory does not grow with their number
MIN_PREDICTION_RATE = 0.2  # the moving average spans about 5 draws


@kernel()
def find_invalid_row(
    indices: np.ndarray, labels: np.ndarray, example_count: int, class_count: int, ignore_index: int
) -> int:
    """Return the first row whose index or label is out of range, or -1. Sets ignored labels to -1."""
    for row, label in enumerate(labels):
        if not (0 <= indices[row] < example_count and (0 <= label < class_count or label == ignore_index)):
            return row
        labels[row] = -1 if label == ignore_index else label
    return -1


@kernel()
def record_batch(
    indices: np.ndarray,
    logits: np.ndarray,
    batch_labels: np.ndarray,
    given_rewards: np.ndarray,
    max_observations: float,
    tables: tuple[np.ndarray, ...],
) -> np.ndarray:
    """Update the tables of `ExampleStatistics`. Returns the rewards, with NaN for skipped rows.

    The reward is `given_rewards` unless that is empty, else the variance if there is a history, else the
    agreement.
    """
    labels, draws, counts, history, mean_rewards, label_probabilities, top_classes, top_probabilities = tables
    rewards, exponentials = np.full(len(indices), np.nan), np.empty(logits.shape[1], np.float32)
    for i in indices:  # in a separate loop, the cache misses overlap
        draws[i] += 1
    for row, i in enumerate(indices):
        label = batch_labels[row]
        if label < 0:
            continue
        if labels[i] != label:  # new, or corrected since its last draw
            labels[i], counts[i] = label, 0
        max_logit, total = np.float32(-np.inf), np.float32(0)
        for k in range(len(exponentials)):
            max_logit = max(max_logit, logits[row, k])
        for k in range(len(exponentials)):
            exponentials[k] = np.exp(logits[row, k] - max_logit)
            total += exponentials[k]
        if not np.isfinite(total) or (len(given_rewards) and np.isnan(given_rewards[row])):
            continue
        probability, count = exponentials[label] / total, counts[i] + 1
        counts[i] = count
        if len(given_rewards):
            rewards[row] = given_rewards[row]
        elif history.shape[1]:
            history[i, (count - 1) % HISTORY_LENGTH] = probability
            rewards[row] = _compute_variance(history, i, min(count, HISTORY_LENGTH))
        else:
            rewards[row] = exponentials[label]
        mean_rewards[i] += (rewards[row] - mean_rewards[i]) / count
        if count <= max_observations:
            rate = 2 / (count + 1)  # draw t has weight t, because the first predictions are the worst
            label_probabilities[i] += rate * (probability - label_probabilities[i])
            rate = max(rate, MIN_PREDICTION_RATE)
            _update_prediction(top_classes, top_probabilities, i, exponentials, total, rate)
    return rewards


@kernel(inline="always")
def _compute_variance(history: np.ndarray, i: int, count: int) -> float:
    total, squares = 0.0, 0.0
    for k in range(count):
        difference = np.float64(history[i, k]) - history[i, 0]
        total, squares = total + difference, squares + difference * difference
    return max(squares / count - (total / count) ** 2, 0.0)


@kernel(inline="always")
def _update_prediction(
    classes: np.ndarray, probabilities: np.ndarray, i: int, new: np.ndarray, total: np.float32, rate: float
) -> None:
    """Average the prediction `new / total` into row `i`, and keep the `TOP_K` classes. Overwrites `new`."""
    for rank in range(TOP_K):
        new[classes[i, rank]] += probabilities[i, rank] * np.float32(total * (1 - rate) / rate)
    for rank in range(TOP_K):
        argmax, maximum = 0, np.float32(0)
        for k in range(len(new)):
            argmax, maximum = (k if new[k] > maximum else argmax), max(maximum, new[k])
        classes[i, rank], probabilities[i, rank], new[argmax] = argmax, maximum * (rate / total), 0


@kernel()
def update_deviations(
    deviations: np.ndarray, indices: np.ndarray, variances: np.ndarray, counts: np.ndarray, total: float
) -> float:
    """Update `ActiveBiasSampler`'s standard deviations, and return their new sum."""
    for k, i in enumerate(indices):
        deviation = np.sqrt(variances[k] + variances[k] ** 2 / max(min(counts[i], HISTORY_LENGTH) - 1, 1))
        total += deviation - deviations[i]
        deviations[i] = deviation
    return total


@kernel(boundscheck=True)  # `advice` is public, and gets batches that have not been validated
def build_targets(
    labels: np.ndarray,
    is_checked: np.ndarray,
    pseudo_label_fractions: np.ndarray,
    pseudo_labels: tuple[np.ndarray, np.ndarray],
    smoothing: float,
    early_predictions: tuple[np.ndarray, np.ndarray],
    class_count: int,
) -> np.ndarray:
    """`TrustSampler`'s targets for a batch. Both tuples contain top-k classes and their probabilities."""
    targets = np.zeros((len(labels), class_count), np.float32)
    for row, label in enumerate(labels):
        if label < 0:
            continue
        if is_checked[row]:
            targets[row, label] = 1
            continue
        if smoothing:
            classes, probabilities = early_predictions[0][row], early_predictions[1][row]
            remainder = max(1 - probabilities.sum(), 0.0) / max(class_count - TOP_K, 1)
            targets[row] = smoothing * remainder * (class_count > TOP_K)
            for rank in range(TOP_K):
                if probabilities[rank] > 0:
                    targets[row, classes[rank]] = smoothing * probabilities[rank]
        fraction = (1 - smoothing) * pseudo_label_fractions[row]
        targets[row, label] += 1 - smoothing - fraction
        for rank in range(TOP_K):
            targets[row, pseudo_labels[0][row, rank]] += fraction * pseudo_labels[1][row, rank]
    return targets
