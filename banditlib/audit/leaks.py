"""Columns that were derived from the observed label. They repeat its errors, and so hide them.

A column that predicts the label almost perfectly is a leak if it also supports the labels that the other
columns contradict. A real feature follows the true class there.
"""

from collections.abc import Callable, Collection

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier

from banditlib.audit.loading import Dataset
from banditlib.label_errors import LabelErrorScores, TopKPredictions

MAX_ERROR_RATIO = 0.1  # of a suspicious column's errors to those of guessing
_MAX_VOTER_ERROR_RATIO, _MAX_VOTER_COUNT = 0.7, 7
_MIN_EXPECTED_ERRORS = 10
_MIN_FLAG_COUNT = 3
_MIN_CORRELATION = 0.1
_SAMPLE_SIZE, _CHUNK_WIDTH = 5000, 500


def find_suspicious_columns(data: Dataset, groups: np.ndarray, keep: Collection[str]) -> list[str]:
    """Return the columns that reproduce the labels of some class almost without error.

    Parameters
    ----------
    data : Dataset
        Its numbers, dates and categories are tested one by one. The most predictive columns with few values
        are also tested together, which finds annotators' votes.
    groups : ndarray of int, shape (n,)
        Rows of one group do not predict each other.
    keep : collection of str
        Columns that are not tested.
    """
    names = np.array([name for name in [*data.numbers, *data.categories] if name not in keep], object)
    if len(names) == 0:
        return []
    rows = _sample_labelled_rows(data)
    values, labels, groups = _read_values(data, list(names), rows), data.labels[rows], groups[rows]
    chunks = np.array_split(values, 1 + len(names) // _CHUNK_WIDTH, axis=1)
    ratios = np.concatenate([_compute_error_ratios(chunk, labels, groups) for chunk in chunks])
    values = np.where(is_missing := np.isnan(values), np.inf, values)
    if (has_missing := is_missing.any(axis=0)).any():  # whether a value is missing may be the leak
        indicator_ratios = _compute_error_ratios(is_missing[:, has_missing], labels, groups)
        ratios[has_missing] = np.minimum(ratios[has_missing], indicator_ratios)
    is_suspicious = ratios <= MAX_ERROR_RATIO
    voters = [
        column
        for column in np.argsort(ratios)
        if MAX_ERROR_RATIO < ratios[column] <= _MAX_VOTER_ERROR_RATIO
        and len(np.unique(values[:, column])) <= len(data.classes) + 1
    ][:_MAX_VOTER_COUNT]
    if len(voters) > 1:
        combinations = np.unique(values[:, voters], axis=0, return_inverse=True)[1].reshape(-1, 1)
        is_suspicious[voters] = _compute_error_ratios(combinations, labels, groups)[0] <= MAX_ERROR_RATIO
    return names[is_suspicious].tolist()


def select_leaking_columns(
    data: Dataset,
    names: list[str],
    predictions: TopKPredictions,
    score_labels: Callable[[bool], LabelErrorScores],
) -> list[str]:
    """Return those of the suspicious columns that support the labels which the other columns contradict.

    Parameters
    ----------
    data : Dataset
        The data with all its columns.
    names : list of str
        The result of `find_suspicious_columns`.
    predictions : TopKPredictions
        From models that see none of `names`.
    score_labels : callable
        Maps `assume_noise` to the scores of those models.
    """
    rows = _sample_labelled_rows(data)
    sample = predictions.select_rows(rows)
    recodings: dict[str, np.ndarray] = {}
    others: dict[str, np.ndarray] = {}
    for name, values in zip(names, _read_values(data, names, rows).T, strict=True):
        if _compute_error_ratios(np.isnan(values)[:, None], sample.labels, rows)[0] <= MAX_ERROR_RATIO:
            values = np.isnan(values)
        is_recoding = name in data.dates or len(np.unique(values)) <= len(data.classes) + 1
        (recodings if is_recoding else others)[name] = values
    # A date, or one value per class, is hardly a cause of the label: any contradiction counts against it.
    scores = score_labels(True)
    leaks = {
        name
        for name, values in recodings.items()
        if not scores.can_judge or _supports_labels(values, sample, scores.flagged[rows])
    }
    # A measurement may be the cause, and several that separate the classes indicate an easy task. So a single
    # one is tested, and only if class overlap does not explain most of the contradictions.
    flagged = score_labels(False).flagged[rows]
    if len(others) == 1 and flagged.sum() > np.sum(~sample.is_label_in_top(1)) / 3:
        ((name, values),) = others.items()
        is_cause = name in data.numbers and _tracks_predictions(values, sample)
        leaks |= {name} if not is_cause and _supports_labels(values, sample, flagged) else set()
    return [name for name in names if name in leaks]


def _sample_labelled_rows(data: Dataset) -> np.ndarray:
    return np.random.default_rng(0).permutation(np.flatnonzero(data.labels >= 0))[:_SAMPLE_SIZE]


def _read_values(data: Dataset, names: list[str], rows: np.ndarray) -> np.ndarray:
    """Return floats (rows, columns): numbers, or category codes. An empty cell is NaN."""
    frame = data.table[names].take(rows)
    for name in set(names).intersection(data.categories):
        frame[name] = frame[name].cat.codes.where(frame[name] != "")
    return frame.to_numpy(float)


def _compute_error_ratios(values: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Predict each label by the next row in the order of each column, and count errors relative to guessing.

    Returns the lowest ratio of any class, or of all classes together, for each column. Rows must be shuffled.
    """
    order, class_count = np.argsort(values, axis=0, kind="stable"), labels.max() + 1
    values, labels, groups = np.take_along_axis(values, order, axis=0), labels[order], groups[order]
    is_pair, is_tie = ~np.isnan(values[1:]) & (groups[1:] != groups[:-1]), values[1:] == values[:-1]
    is_discrete = (is_pair & is_tie).sum(axis=0) > is_pair.sum(axis=0) / 2
    is_pair &= is_tie | ~is_discrete
    cells, cell_count = labels[:-1] + class_count * np.arange(values.shape[1]), class_count * values.shape[1]
    counts, errors = (
        np.bincount(cells[mask], minlength=cell_count).reshape(-1, class_count)
        for mask in (is_pair, is_pair & (labels[1:] != labels[:-1]))
    )
    expected = counts * (1 - counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    actual, baseline = (np.column_stack([part, part.sum(axis=1)]) for part in (errors, expected))
    return np.where(baseline >= _MIN_EXPECTED_ERRORS, actual / np.maximum(baseline, 1), 1).min(axis=1)


def _supports_labels(values: np.ndarray, sample: TopKPredictions, flagged: np.ndarray) -> bool:
    """Whether the column, as learned from unflagged rows, favours the flagged labels more often than not."""
    if flagged.sum() < _MIN_FLAG_COUNT:
        return False
    tree = DecisionTreeClassifier(min_samples_leaf=3, random_state=0)
    tree.fit(values[~flagged, None], sample.labels[~flagged])
    probabilities = np.zeros((flagged.sum(), sample.class_count))
    probabilities[:, tree.classes_] = tree.predict_proba(values[flagged, None])
    rows = np.arange(len(probabilities))
    margins = (
        probabilities[rows, sample.labels[flagged]] - probabilities[rows, sample.competing_classes[flagged]]
    )
    return bool(np.sum(margins > 0.5) > np.sum(margins < -0.5))


def _tracks_predictions(values: np.ndarray, sample: TopKPredictions) -> bool:
    """Whether, within a class, the values lie nearer to the competing class where the label is less probable.

    A measurement that determines the label does that, such as a score for pass or fail. A column that was
    derived from the label is as typical of it on hard examples as on easy ones.
    """
    by_class = pd.DataFrame({"value": values, "probability": sample.label_probabilities}).groupby(
        sample.labels
    )
    quantiles, means = by_class.rank(pct=True) - 0.5, by_class["value"].mean()
    directions = np.sign(
        means.reindex(sample.labels).to_numpy() - means.reindex(sample.competing_classes).to_numpy()
    )
    correlation = (directions * quantiles["value"]).corr(quantiles["probability"])
    return bool(correlation > max(_MIN_CORRELATION, 2 / np.sqrt(len(values))))
