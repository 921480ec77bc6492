"""Each example's training dynamics, in memory that does not grow with the number of classes."""

from typing import Any, ClassVar

import numpy as np

from banditlib.samplers import kernels
from banditlib.samplers.feedback import Feedback
from banditlib.samplers.state import Schema, Stateful
from banditlib.subsampling import subsample_indices

SAMPLE_SIZE = 100_000  # examples: enough to estimate a fraction, and bounds the cost of ending an epoch
# A network is confident once its median recall has covered this fraction of the way from chance level to 1,
MIN_RECALL_GAIN = 0.1
# and its top probability this fraction of its gain in accuracy. Until then, most errors are its own.
MIN_CONFIDENCE_RATIO = 0.6
EARLY_EPOCHS = 3  # after that point: enough to average over, and too few to memorise many labels
MIN_CONFIDENT_ERROR = 0.05  # on clean labels, a network's most confident tenth usually has fewer errors
# `compute_runner_up_excess` is up to about 0.2 under symmetric noise, and over 0.4 where classes overlap.
RUNNER_UP_RANGE = (0.15, 0.42)
_NO_REWARDS = np.zeros(0)


class ExampleStatistics(Stateful):
    """Per example: its label, its draw count, its mean reward, and a moving average of its predictions.

    Unless a batch brings its rewards, they are the variance if `keeps_history` is set, else the agreement.
    """

    saved: ClassVar[Schema] = (
        "class_count",
        "confident_epoch",
        "labels",
        "draws",
        "observation_counts",
        "history",
        "mean_rewards",
        "label_probabilities",
        "top_classes",
        "top_probabilities",
    )

    def __init__(self, example_count: int, keeps_history: bool) -> None:
        self.class_count = 0
        self.confident_epoch = 0  # 0 until the network is confident
        self.labels = np.full(example_count, -1, np.int32)
        self.draws = np.zeros(example_count, np.int32)
        self.observation_counts = np.zeros(example_count, np.int32)  # draws with finite logits and this label
        history_length = kernels.HISTORY_LENGTH if keeps_history else 0
        self.history = np.zeros((example_count, history_length), np.float32)  # of the label's probability
        self.mean_rewards = np.zeros(example_count, np.float32)
        self.label_probabilities = np.zeros(example_count, np.float32)
        self.top_classes = np.zeros((example_count, kernels.TOP_K), np.int32)
        self.top_probabilities = np.zeros((example_count, kernels.TOP_K), np.float32)

    def record(self, batch: Feedback, early_only: bool) -> np.ndarray:
        """Return each example's reward, or NaN where its label is ignored or its logits are not finite.

        With `early_only`, the predictions stop changing before the network has memorised the labels.
        """
        self.class_count = batch.logits.shape[1]
        limit = self.confident_epoch + EARLY_EPOCHS if early_only and self.confident_epoch else np.inf
        rewards = _NO_REWARDS if batch.rewards is None else batch.rewards
        counters = self.labels, self.draws, self.observation_counts, self.history, self.mean_rewards
        tables = *counters, self.label_probabilities, self.top_classes, self.top_probabilities
        return kernels.record_batch(*batch[:3], rewards, float(limit), tables)

    def end_epoch(self, epoch_count: int) -> None:
        """Note the first epoch after which the network is confident."""
        if self.confident_epoch or not len(rows := self.sample_observed()):
            return
        chance_level = 1 / self.class_count
        labels = self.labels[rows]
        is_correct, sizes = self.top_classes[rows, 0] == labels, np.bincount(labels)
        recall_gain = np.median(np.bincount(labels, is_correct)[sizes > 0] / sizes[sizes > 0]) - chance_level
        confidence = self.top_probabilities[rows, 0].mean() - chance_level
        is_calibrated = confidence > MIN_CONFIDENCE_RATIO * (is_correct.mean() - chance_level)
        if recall_gain > MIN_RECALL_GAIN * (1 - chance_level) and is_calibrated:
            self.confident_epoch = epoch_count

    def compute_confident_error(self, confidence: np.ndarray | None = None) -> float:
        """The error on the observed labels of the most confident tenth; 0 until the network is confident.

        A network's own errors become rare as its confidence grows, and label errors do not.
        `confidence` ranks the examples in place of their current top probability.
        """
        if not self.confident_epoch:
            return 0.0
        rows = self._select_confident(0.1, confidence)
        return float(np.mean(self.top_classes[rows, 0] != self.labels[rows]))

    def compute_runner_up_excess(self) -> float:
        """Where the errors of the most confident quarter fall: 0 on all classes alike, 1 on the runner-up."""
        rows = self._select_confident(0.25)
        rows = rows[self.top_classes[rows, 0] != self.labels[rows]]
        if self.class_count == 2 or not len(rows):
            return 1.0
        chance_level = 1 / (self.class_count - 1)
        return float(np.mean(self.top_classes[rows, 1] == self.labels[rows]) - chance_level) / (
            1 - chance_level
        )

    def shows_label_noise(self, min_error: float = MIN_CONFIDENT_ERROR) -> bool:
        """Whether the confident errors are both frequent and unlike those that overlap causes."""
        is_frequent = self.compute_confident_error() >= min_error
        return is_frequent and self.compute_runner_up_excess() < sum(RUNNER_UP_RANGE) / 2

    def _select_confident(self, fraction: float, confidence: np.ndarray | None = None) -> np.ndarray:
        rows = self.sample_observed()
        confidence = self.top_probabilities[rows, 0] if confidence is None else confidence[rows]
        return rows[confidence >= np.quantile(confidence, 1 - fraction)]

    def sample_observed(self) -> np.ndarray:
        """The indices of at most `SAMPLE_SIZE` examples that have been observed."""
        observed = np.flatnonzero(self.observation_counts)
        return observed[subsample_indices(len(observed), SAMPLE_SIZE)]

    def get_last_probabilities(self) -> np.ndarray:
        """Each label's probability at its latest draw. Needs the variance reward's `history`."""
        return self.history[
            np.arange(len(self.labels)), (self.observation_counts - 1) % kernels.HISTORY_LENGTH
        ]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["history"].shape != self.history.shape:  # saved with another reward
            state = state | {"history": np.zeros_like(self.history)}
        super().load_state_dict(state)
