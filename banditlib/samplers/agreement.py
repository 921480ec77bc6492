"""Batch selection by the mean agreement between prediction and label."""

from typing import Any, ClassVar

import numpy as np

from banditlib.errors import InputError, require_between, require_count
from banditlib.label_errors import TopKPredictions
from banditlib.samplers.base import ShufflingSampler
from banditlib.samplers.rewards import Reward
from banditlib.samplers.state import Schema

MIN_WARMUP_EPOCHS = 3


class AgreementSampler(ShufflingSampler):
    """Draws the examples whose labels the network has agreed with. For labels that are known to be noisy.

    The agreement of a draw is a = p(label) / max p. After `warmup_epochs` of shuffling, example i is drawn
    in proportion to āᵢ^exponent / (the mean of that power over its observed class) + floor, where āᵢ is the
    mean over all of its draws. The loss stays plain cross-entropy.

    Parameters
    ----------
    size, batch_size, epochs, steps, seed, delay
        As for `Sampler`.
    reward : str or callable, default "agreement"
        As for `Sampler`. A negative mean reward counts as 0.
    exponent : float, default 6
        The inverse temperature; 0 shuffles.
    floor : float, default 0.02
        The weight that every example keeps, so that it can be re-evaluated.
    warmup_epochs : int, optional
        By default 4% of the run and at least 3, but at most a third of the run (and never 0).
    prior : DataFrame or array of shape (size,), optional
        The table of `find_suspects`, or each label's probability of being wrong. From the first epoch on,
        an example's weight is multiplied by one minus that score.

    Raises
    ------
    InputError
        If an argument is out of range, or `prior` does not have one score from 0 to 1 per example.

    Examples
    --------
    >>> import torch, banditlib as bl
    >>> sampler = bl.AgreementSampler(4, batch_size=4, epochs=9, warmup_epochs=1)
    >>> logits = torch.tensor([[5.0, 0], [5, 0], [5, 0], [0, 5]])  # the last contradicts its label
    >>> for indices in sampler:
    ...     loss = sampler.loss(indices, logits[indices], [0, 0, 0, 0])
    >>> sampler.weights.round(2)
    array([1.35, 1.35, 1.35, 0.02], dtype=float32)
    """

    saved: ClassVar[Schema] = ("label_weights", "early_predictions")
    default_reward = "agreement"
    memorises_labels = False
    warmup_fraction = 0.04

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
        exponent: float = 6.0,
        floor: float = 0.02,
        warmup_epochs: int | None = None,
        prior: Any = None,
    ) -> None:
        super().__init__(size, batch_size, epochs=epochs, steps=steps, seed=seed, reward=reward, delay=delay)
        self.exponent = require_between("exponent", exponent, 0, 20)
        self.floor = require_between("floor", floor, 1e-6)
        if warmup_epochs is None:
            planned_epochs = self.steps // len(self)
            warmup_epochs = max(MIN_WARMUP_EPOCHS, round(self.warmup_fraction * planned_epochs))
            warmup_epochs = max(min(warmup_epochs, planned_epochs // 3), 1)
        self.warmup_epochs = require_count("warmup_epochs", warmup_epochs)
        self.prior_weights = np.ones((), np.float32) if prior is None else 1 - _read_prior(prior, self.size)
        self.label_weights = np.ones(self.size, np.float32)  # without the prior and the floor
        self.early_predictions: list[np.ndarray] = []  # top-k classes and probabilities when selection began

    @property
    def weights(self) -> np.ndarray:
        return self.label_weights * self.prior_weights + np.float32(self.floor)

    def end_epoch(self) -> None:
        super().end_epoch()
        if self.completed_epochs >= self.warmup_epochs:
            self._update_weights()

    def _update_weights(self) -> None:
        statistics = self.statistics
        if not self.early_predictions:
            self.early_predictions = [statistics.top_classes.copy(), statistics.top_probabilities.copy()]
        # Group 0 contains the examples that have not been observed. Like a class without reward, it gets 1.
        groups = np.where(statistics.observation_counts > 0, statistics.labels + 1, 0)
        rewards = np.maximum(statistics.mean_rewards, 0) * (groups > 0)
        powers = (rewards / (rewards.max() or 1)) ** self.exponent + np.float32(1e-30)
        means = np.bincount(groups, powers) / np.bincount(groups).clip(1)
        self.label_weights = powers / means.astype(np.float32)[groups]

    def order(self, rng: np.random.Generator) -> np.ndarray:
        """Systematic sampling, which gives each example its expected count to within one draw."""
        weights, draw_count = self.weights, len(self) * self.batch_size
        if weights.min() == weights.max():
            return super().order(rng)
        shuffled = rng.permutation(self.size)
        edges = np.cumsum(weights[shuffled], dtype=float)
        edges = (edges * (draw_count / edges[-1]) + rng.uniform(1e-6, 1 - 1e-6)).astype(np.int64)
        return rng.permutation(np.repeat(shuffled, np.diff(edges, prepend=0)))

    def _is_noisy(self) -> bool:
        return True

    def _get_predictions(self) -> TopKPredictions:
        """Selection makes the network more confident on the labels that it keeps, so use early confidence."""
        predictions = super()._get_predictions()
        if not self.early_predictions:
            return predictions
        return predictions._replace(top_probabilities=self.early_predictions[1])


def _read_prior(prior: Any, example_count: int) -> np.ndarray:
    """The scores in the order of the examples, with 0 for a missing one."""
    if hasattr(prior, "columns"):
        if not {"score", "position"} <= set(prior.columns):
            raise InputError(f"prior must have the columns score and position, got {list(prior.columns)}")
        prior = prior.set_index("position")["score"].sort_index()
        if not np.array_equal(prior.index, np.arange(example_count)):
            raise InputError(f"prior must have one row for each position from 0 to {example_count - 1}")
    scores = np.nan_to_num(np.asarray(prior, np.float32))
    if scores.shape != (example_count,) or scores.min() < 0 or scores.max() > 1:
        raise InputError(f"prior must contain {example_count} scores from 0 to 1, got shape {scores.shape}")
    return scores
