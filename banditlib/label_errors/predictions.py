"""A model's predictions, in memory that does not grow with the number of classes."""

from typing import NamedTuple, Self

import numpy as np

TOP_K = 4
_CHUNK_SIZE = 10_000  # rows sorted at a time


class TopKPredictions(NamedTuple):
    """The probability of each example's observed label, and its most probable classes.

    Attributes
    ----------
    labels : ndarray of int, shape (n,)
        The observed class index; negative for an example without a label or without a prediction.
    label_probabilities : ndarray of float, shape (n,)
        The probability of the observed label. Ignored where `labels` is negative.
    top_classes : ndarray of int, shape (n, k)
        The k >= 2 most probable classes, in descending order of probability.
    top_probabilities : ndarray of float, shape (n, k)
        Their probabilities; 0 marks an unused entry.
    class_count : int
        The number of classes.
    """

    labels: np.ndarray
    label_probabilities: np.ndarray
    top_classes: np.ndarray
    top_probabilities: np.ndarray
    class_count: int

    @classmethod
    def from_probabilities(cls, labels: np.ndarray, probabilities: np.ndarray) -> Self:
        """Reduce a dense matrix to its `TOP_K` classes.

        Parameters
        ----------
        labels : ndarray of int, shape (n,)
            The observed class index, or -1.
        probabilities : ndarray of float, shape (n, class_count)
            Out-of-fold class probabilities.
        """
        chunks = np.array_split(probabilities, 1 + len(labels) // _CHUNK_SIZE)
        top_classes = np.concatenate([np.argsort(-chunk)[:, :TOP_K].copy() for chunk in chunks])
        return cls(
            labels,
            probabilities[np.arange(len(labels)), labels],
            top_classes,
            np.take_along_axis(probabilities, top_classes, axis=1),
            probabilities.shape[1],
        )

    def select_rows(self, rows: np.ndarray) -> "TopKPredictions":
        """Return the predictions of `rows`, which is an array of indices or a boolean mask."""
        return TopKPredictions(
            self.labels[rows],
            self.label_probabilities[rows],
            self.top_classes[rows],
            self.top_probabilities[rows],
            self.class_count,
        )

    def is_label_in_top(self, count: int) -> np.ndarray:
        """Return whether each label is among the `count` most probable classes, shape (n,)."""
        is_label = self.top_classes[:, :count] == self.labels[:, None]
        return (is_label & (self.top_probabilities[:, :count] > 0)).any(axis=1)

    @property
    def competing_classes(self) -> np.ndarray:
        """The most probable class other than the label, shape (n,)."""
        first, second = self.top_classes[:, 0], self.top_classes[:, 1]
        return np.where(first == self.labels, second, first)

    @property
    def label_log_odds(self) -> np.ndarray:
        """The log-odds of the observed label, shape (n,); always finite."""
        probabilities = np.clip(np.nan_to_num(self.label_probabilities).astype(float), 1e-30, 1 - 1e-12)
        return np.log(probabilities) - np.log1p(-probabilities)
