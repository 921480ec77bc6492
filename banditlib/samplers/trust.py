"""Agreement selection behind an activation test, with pseudo-labels for the examples that it drops."""

from typing import Any, ClassVar

import numpy as np

from banditlib.errors import InputError, require_between
from banditlib.label_errors import LabelErrorScores
from banditlib.samplers.agreement import AgreementSampler
from banditlib.samplers.feedback import to_array
from banditlib.samplers.kernels import build_targets
from banditlib.samplers.rewards import Reward
from banditlib.samplers.state import Schema
from banditlib.samplers.statistics import MIN_CONFIDENT_ERROR, RUNNER_UP_RANGE

MAX_SMOOTHING = 0.5  # the early prediction's fraction of each target, if the errors look like overlap
BALANCING_ITERATIONS = 3


class TrustSampler(AgreementSampler):
    """Trains exactly as `UniformSampler` does, unless the network's confident predictions contradict labels.

    1. Activation: after each epoch, the sampler is active if at least 5% of the tenth of the examples with
       the most confident predictions have another label. While it is active, that tenth stays the same.
    2. Selection: an example's label gets `AgreementSampler`'s weight w, with exponent 3 and at most 1.
    3. Pseudo-labels: its moving-average prediction, sharpened and rescaled to the labels' class proportions,
       gets the weight guess_weight · (1 - w).

    Overlapping classes also cause such errors, and there steps 2 and 3 would cause overconfidence. Overlap
    favours the runner-up class. As far as the errors do, each target is smoothed, by up to one half, towards
    the example's prediction at the time of activation, which is calibrated either way.

    Parameters
    ----------
    size, batch_size, epochs, steps, seed, delay, reward, prior
        As for `AgreementSampler`.
    focus : float, default 1
        An example with total weight m is drawn in proportion to m^focus, and its loss is weighted by
        m^(1 - focus). At 0 the sampler shuffles.
    guess_weight : float, default 0.5
        The weight of a pseudo-label, from 0 to 1.
    sharpness : float, default 2
        The power to which a prediction is raised to give its pseudo-label.
    assume_noise : bool, default False
        Whether the labels are known to be noisy. If so, the sampler is active after the warm-up,
        and does not smooth, so that the probabilities estimate the true class.

    Raises
    ------
    InputError
        If an argument is out of range.

    Examples
    --------
    >>> import torch, banditlib as bl
    >>> true_labels = torch.arange(1000) % 10
    >>> noisy = bl.add_label_noise(true_labels.numpy(), 0.3, seed=0)
    >>> logits = 5 * torch.eye(10)[true_labels]  # a network that has learned the true classes
    >>> sampler = bl.TrustSampler(1000, batch_size=100, epochs=3)
    >>> for indices in sampler:
    ...     loss = sampler.loss(indices, logits[indices], noisy.labels[indices])
    >>> sampler.strength, bool(noisy.mask[sampler.suspects()["example"][:100]].all())
    (1.0, True)
    """

    saved: ClassVar[Schema] = ("confirmed", "strength", "smoothing", "class_factors")
    warmup_fraction = 0.0  # the activation test waits for a slow network

    def __init__(
        self,
        size: int,
        batch_size: int = 128,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int = 0,
        reward: Reward | None = None,
        delay: int = 0,
        focus: float = 1.0,
        guess_weight: float = 0.5,
        sharpness: float = 2.0,
        assume_noise: bool = False,
        prior: Any = None,
    ) -> None:
        super().__init__(
            size, batch_size, epochs=epochs, steps=steps, seed=seed, reward=reward, delay=delay, prior=prior
        )
        self.exponent = 3.0
        self.focus = require_between("focus", focus, 0, 1)
        self.guess_weight = require_between("guess_weight", guess_weight, 0, 1)
        self.sharpness = require_between("sharpness", sharpness, 1, 10)
        self.assume_noise = assume_noise
        self.confirmed = np.zeros(self.size, np.bool_)
        self.strength = 0.0  # 1 while active
        self.smoothing = 0.0  # set at the activation
        self.class_factors = np.zeros(0, np.float32)

    def confirm(self, indices: Any) -> None:
        """Always trust the labels of the examples at `indices`, which a person has checked."""
        indices = to_array(indices)
        if indices.size and (
            indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= self.size
        ):
            raise InputError(f"indices must be integers from 0 to {self.size - 1}")
        self.confirmed[indices.astype(np.int64)] = True

    @property
    def memorises_labels(self) -> bool:  # type: ignore[override]
        return not self.strength

    @property
    def weights(self) -> np.ndarray:
        return np.add(*self._split_weights(slice(None))) ** self.focus

    def measures(self) -> dict[str, float]:
        return {"strength": self.strength, "smoothing": self.smoothing}

    def advice(self, indices: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        if not self.strength and (self.focus == 1 or not self.prior_weights.ndim):
            return None, labels
        label_weights, pseudo_label_weights = self._split_weights(indices)
        totals, statistics = label_weights + pseudo_label_weights, self.statistics
        loss_weights = None if self.focus == 1 else totals ** (1 - self.focus)
        if not self.strength:
            return loss_weights, labels
        is_checked = self.confirmed[indices] | (statistics.labels[indices] != labels)  # or corrected since
        is_checked |= statistics.observation_counts[indices] == 0
        pseudo_labels = self._compute_pseudo_labels(indices)
        early = tuple(table[indices] for table in self.early_predictions)
        fractions, class_count = pseudo_label_weights / totals, statistics.class_count
        targets = build_targets(
            labels, is_checked, fractions, pseudo_labels, self.smoothing, early, class_count
        )
        return loss_weights, targets

    def _split_weights(self, indices: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """The weights of these examples' labels and of their pseudo-labels."""
        weights = self.label_weights[indices]
        if self.prior_weights.ndim:
            weights = weights * self.prior_weights[indices]
        weights = np.maximum(weights, self.confirmed[indices])
        return weights + self.floor, self.strength * self.guess_weight * (1 - weights)

    def _compute_pseudo_labels(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The top-k classes of these examples' pseudo-labels, and their probabilities."""
        classes, probabilities = (
            self.statistics.top_classes[indices],
            self.statistics.top_probabilities[indices],
        )
        scores = probabilities**self.sharpness * self.class_factors[classes] + np.float32(1e-35)
        return classes, scores / scores.sum(axis=1, keepdims=True)

    def _update_weights(self) -> None:
        statistics = self.statistics
        # Selection makes the kept labels the most confident ones, so the activation's examples stay the test.
        confidence = self.early_predictions[1][:, 0] if self.early_predictions else None
        error = statistics.compute_confident_error(confidence)
        self.strength = float(self.assume_noise or error >= MIN_CONFIDENT_ERROR)
        if not self.strength:
            self.label_weights[:], self.smoothing, self.early_predictions = 1, 0.0, []
            return
        if not self.assume_noise and not self.early_predictions:
            excess = statistics.compute_runner_up_excess()
            self.smoothing = float(np.interp(excess, RUNNER_UP_RANGE, (0, MAX_SMOOTHING)))
        super()._update_weights()
        self.label_weights.clip(max=1, out=self.label_weights)
        self._balance_pseudo_labels()

    def _balance_pseudo_labels(self) -> None:
        """Iterative proportional fitting, so that rare classes do not lose their examples to common ones."""
        rows, class_count = self.statistics.sample_observed(), self.statistics.class_count
        weights = self.label_weights[rows]
        expected = np.bincount(self.statistics.labels[rows], weights, class_count) + 1
        self.class_factors = np.ones(class_count, np.float32)
        for _ in range(BALANCING_ITERATIONS):
            classes, probabilities = self._compute_pseudo_labels(rows)
            actual = (
                np.bincount(classes.ravel(), (probabilities.T * (1 - weights)).T.ravel(), class_count) + 1
            )
            self.class_factors *= (expected / expected.sum()) / (actual / actual.sum())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.strength and not len(self.class_factors):  # migrated from format 1 or 2
            self._update_weights()

    def _is_noisy(self) -> bool:
        return self.assume_noise or (self.strength > 0 and self.smoothing < MAX_SMOOTHING / 2)

    def _score_labels(self, assume_noise: bool | None) -> LabelErrorScores:
        scores = super()._score_labels(assume_noise)
        return scores._replace(log_odds=np.where(self.confirmed, -np.inf, scores.log_odds))
