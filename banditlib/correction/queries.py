"""The record of queries and answers."""

import numpy as np

from banditlib.correction.kernels import sample_queries


class QueryLog:
    """`codes[i]` is the observed label j of an unverified example, or K + y for one verified as class y."""

    def __init__(self, observed_labels: np.ndarray, class_count: int, seed: int) -> None:
        self.class_count, self.rng_key = class_count, int(np.random.default_rng(seed).integers(2**63))
        self.observed_labels = observed_labels
        self.current_labels, self.codes = observed_labels.copy(), observed_labels.copy()
        self.is_queried = np.zeros(len(observed_labels), bool)
        self.importance_weights = np.zeros(len(observed_labels))  # Σ 1/P over each example's draws
        self.draw_count = 0
        self.answered_draw_count = 0  # unsolicited answers would bias the noise rates, and are not counted

    @property
    def is_verified(self) -> np.ndarray:
        return self.codes >= self.class_count

    def sample_by_score(self, scores: np.ndarray, kappa: float, k: int) -> np.ndarray:
        """Query `k` new examples, sampled by `scores`; after too many repeated draws, the highest scoring."""
        indices, self.draw_count = sample_queries(
            scores, kappa, self.rng_key, self.draw_count, self.is_queried, self.importance_weights, k
        )
        return (
            indices
            if len(indices) == k
            else np.append(indices, self.select_lowest(-scores, k - len(indices)))
        )

    def select_lowest(self, values: np.ndarray, k: int) -> np.ndarray:
        """Query the `k` new examples with the lowest `values`."""
        values = np.where(self.is_queried, np.inf, values)
        indices = values.argmin(axis=0, keepdims=True) if k == 1 else np.argsort(values, kind="stable")[:k]
        self.is_queried[indices] = True
        return indices

    def record_answers(self, answers: dict[int, int]) -> bool:
        """Store each example's true class, and return whether any label changed."""
        has_changed = any(self.current_labels[index] != label for index, label in answers.items())
        for index, label in answers.items():
            self.answered_draw_count += bool(
                self.codes[index] < self.class_count and self.importance_weights[index] > 0
            )
            self.is_queried[index], self.current_labels[index] = True, label
            self.codes[index] = self.class_count + label
        return has_changed

    def count_transitions(self, weighted: bool) -> np.ndarray:
        """Return M[true, observed]: the count of verified examples, or their summed importance weights."""
        rows, class_count = np.flatnonzero(self.is_verified), self.class_count
        pairs = self.current_labels[rows] * class_count + self.observed_labels[rows]
        return np.bincount(
            pairs, self.importance_weights[rows] if weighted else None, class_count**2
        ).reshape(class_count, -1)
