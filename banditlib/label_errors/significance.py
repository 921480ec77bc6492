"""Whether predictions carry any information about the labels."""

import numpy as np
from scipy.stats import rankdata

from banditlib.label_errors.predictions import TopKPredictions

MIN_Z_SCORE = 2.5


def is_above_chance(predictions: TopKPredictions) -> bool:
    """Test whether examples rank higher for their own class than for the others.

    This is a one-sided rank-sum test of each class against the rest, summed over the classes. Unlike
    accuracy, it detects signal for a minority that is never the most probable class.

    Parameters
    ----------
    predictions : TopKPredictions
        Examples with a negative label are ignored.
    """
    sample = predictions.select_rows(predictions.labels >= 0)
    row_count, class_count = len(sample.labels), sample.class_count
    is_listed = sample.top_probabilities > 0
    if not is_listed.any():
        return False
    classes, is_label = (
        sample.top_classes[is_listed],
        (sample.top_classes == sample.labels[:, None])[is_listed],
    )
    listed_counts = np.bincount(classes, minlength=class_count)
    ranks = rankdata(2.0 * classes + sample.top_probabilities[is_listed]) - 0.5
    ranks -= (np.cumsum(listed_counts) - listed_counts)[classes]
    # Examples that do not list a class are tied at its lowest rank, which is shifted to 0.
    ranks = (ranks + (row_count - listed_counts[classes]) / 2) / row_count
    mean, mean_square = (np.bincount(classes, ranks**power, class_count) / row_count for power in (1, 2))
    class_sizes = np.bincount(sample.labels, minlength=class_count)
    excess = ranks[is_label].sum() - class_sizes @ mean
    variance = (class_sizes * (1 - class_sizes / row_count)) @ np.maximum(mean_square - mean**2, 0)
    # The classes' sums are correlated, and cross-validation counts each pair of similar examples twice.
    variance *= 2 * class_count / max(class_count - 1, 1)
    return bool(excess > MIN_Z_SCORE * np.sqrt(variance) + 1e-6)
