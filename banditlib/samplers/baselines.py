"""The batch-selection paper's two baselines."""

from typing import ClassVar

import numpy as np

from banditlib.errors import require_between
from banditlib.samplers.base import ShufflingSampler
from banditlib.samplers.kernels import update_deviations
from banditlib.samplers.rewards import Reward
from banditlib.samplers.state import Schema


class UniformSampler(ShufflingSampler):
    """Shuffles, as `DataLoader(shuffle=True)` does. Feedback serves only `suspects`.

    The parameters and errors are those of `Sampler`.

    Examples
    --------
    >>> import banditlib as bl
    >>> sorted(sum(bl.UniformSampler(6, batch_size=3, epochs=1), []))
    [0, 1, 2, 3, 4, 5]
    """


class ActiveBiasSampler(ShufflingSampler):
    """Shuffles, and weights each example's loss by the variance of its predictions (Chang et al., 2017).

    The weight is √(v + v²/(h - 1)) + ε for the variance v of the last h predictions, scaled to mean 1.

    Parameters
    ----------
    size, batch_size, epochs, steps, seed, reward, delay
        As for `Sampler`. The reward takes the place of v, so it must not be negative.
    smoothing : float, default 0.1
        ε as a multiple of the mean of the first term.
    warmup : float, default 0.05
        The fraction of training before the weights apply.

    Raises
    ------
    InputError
        If an argument is out of range.

    Examples
    --------
    >>> import torch, banditlib as bl
    >>> sampler = bl.ActiveBiasSampler(2, batch_size=2, epochs=2, smoothing=0)
    >>> for logits in torch.tensor([[[0.0, 0], [0, 0]], [[0, 0], [3, 0]]]):  # only example 1 changes
    ...     for indices in sampler:
    ...         loss = sampler.loss(indices, logits[indices], [0, 0])
    >>> sampler.weights
    array([0., 2.])
    """

    saved: ClassVar[Schema] = {"spreads": "deviations", "total": "deviation_sum"}
    min_reward = 0.0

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
        smoothing: float = 0.1,
        warmup: float = 0.05,
    ) -> None:
        super().__init__(size, batch_size, epochs=epochs, steps=steps, seed=seed, reward=reward, delay=delay)
        self.smoothing = require_between("smoothing", smoothing, 0)
        self.warmup = require_between("warmup", warmup, 0, 1)
        self.deviations, self.deviation_sum = np.zeros(self.size), 0.0

    @property
    def weights(self) -> np.ndarray:
        return self._compute_weights(self.deviations)

    def advice(self, indices: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        if self.progress < self.warmup:
            return None, labels
        return self._compute_weights(self.deviations[indices]).astype(np.float32), labels

    def learn(self, indices: np.ndarray, rewards: np.ndarray, importance: np.ndarray) -> None:
        self.deviation_sum = update_deviations(
            self.deviations, indices, rewards, self.statistics.observation_counts, self.deviation_sum
        )

    def _compute_weights(self, deviations: np.ndarray) -> np.ndarray:
        if self.deviation_sum <= 1e-12:
            return np.ones(len(deviations))
        return (deviations * (self.size / self.deviation_sum) + self.smoothing) / (1 + self.smoothing)
