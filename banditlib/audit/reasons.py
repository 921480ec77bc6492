"""Evidence that a reviewer can check: values that point to another class, and similar examples."""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from banditlib.subsampling import subsample_indices

if TYPE_CHECKING:
    from banditlib.audit.findings import Findings

_MAX_SEARCHED_ROWS, _MAX_SUMMARIZED_ROWS = 20_000, 2_000  # of a class
_MIN_LOG_LIKELIHOOD_RATIO = np.log(1.5)


@lru_cache(16)
def _select_members(findings: Findings, label: int) -> np.ndarray:
    """Return a class's unflagged examples, or all of them if all are flagged."""
    members = np.flatnonzero(findings.labels == label)
    members = members if findings.flagged[members].all() else members[~findings.flagged[members]]
    return members[subsample_indices(len(members), _MAX_SEARCHED_ROWS)]


@lru_cache(1)
def _read_columns(findings: Findings) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the columns' names, their values or codes (n, columns), and which are continuous."""
    data = findings.data
    numbers, used_columns = set(data.numbers), set(findings.used_columns)
    names = [name for name in [*data.numbers, *data.categories] if name in used_columns]
    values = np.empty((len(data), len(names)), np.float32, order="F")
    for column, name in enumerate(names):
        values[:, column] = data.table[name] if name in numbers else data.table[name].cat.codes
    is_continuous = [
        name in numbers and len(pd.unique(values[:5000, column])) > 6 for column, name in enumerate(names)
    ]
    return names, values, np.array(is_continuous, bool)


@lru_cache(16)
def _summarize_class(findings: Findings, label: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample of a class's rows, and their quartiles."""
    members = _select_members(findings, label)
    rows = _read_columns(findings)[1][members[subsample_indices(len(members), _MAX_SUMMARIZED_ROWS)]]
    return rows, pd.DataFrame(rows).quantile([0.25, 0.5, 0.75]).to_numpy()


def find_discriminative_values(
    findings: Findings, index: int, classes: list[int], max_count: int = 3
) -> list[list[str]]:
    """Return the columns of row `index` that most favour the second of two `classes`.

    Each entry is the column's name and a description of its usual values in either class.
    """
    names, values, is_continuous = _read_columns(findings)
    if not names or not all(len(_select_members(findings, label)) for label in classes):
        return []
    row = values[index]
    samples, quartiles = zip(*(_summarize_class(findings, label) for label in classes), strict=True)
    frequencies = np.array([np.mean((rows == row) | (np.isnan(rows) & np.isnan(row)), 0) for rows in samples])
    low, median, high = np.swapaxes(quartiles, 0, 1)
    mean_iqr = np.mean(high - low, axis=0)
    distance = (row - median) / np.where(mean_iqr > 0, mean_iqr, np.nan)
    has_range = is_continuous & np.isfinite(distance).all(axis=0)
    student_t = -2.5 * np.log1p(distance**2 / 2)
    log_likelihoods = np.where(has_range, student_t, np.log(frequencies + 0.02))
    log_ratios = log_likelihoods[1] - log_likelihoods[0]

    def describe_values(column: int, side: int) -> str:
        if not has_range[column]:
            return f"{frequencies[side, column]:.0%} have it"
        bounds = (_format_number(findings, names[column], bound[side, column]) for bound in (low, high))
        return " to ".join(dict.fromkeys(bounds))

    return [
        [names[column], describe_values(column, 0), describe_values(column, 1)]
        for column in np.argsort(-log_ratios, kind="stable")[:max_count]
        if log_ratios[column] > _MIN_LOG_LIKELIHOOD_RATIO
    ]


def _format_number(findings: Findings, name: str, value: float) -> str:
    if name in findings.data.dates:
        return f"{pd.Timestamp(float(value), unit='D'):%Y-%m-%d}"
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def find_nearest_members(findings: Findings, index: int, label: int, max_count: int = 2) -> list[int]:
    """Return the examples of class `label` that are nearest to row `index`."""
    members = _select_members(findings, label)
    members = members[members != index]
    distances = np.square(findings.vectors[members] - findings.vectors[index]).sum(axis=1)
    return members[np.argsort(distances, kind="stable")[:max_count]].tolist()
