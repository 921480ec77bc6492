"""The base class of the bandits, and the result of one round."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from banditlib.errors import InputError, require_count

MAX_WEIGHTED_REWARD = 1e200  # sums of these, multiplied by η, do not overflow float64


class Draw(NamedTuple):
    """The arms selected in one round. It stores their importance weights, so rewards may be delayed.

    Attributes
    ----------
    arms : ndarray of int64, shape (m,)
        Distinct arm indices.
    importance : ndarray of float64, shape (m,)
        Estimates of 1 / P(the arm is selected), at the time of the draw.

    Examples
    --------
    >>> from banditlib.bandits import Exp3
    >>> arms, importance = Exp3(4, eta=0.1).draw()
    >>> arms.shape, importance
    ((1,), array([4.]))
    """

    arms: np.ndarray
    importance: np.ndarray


class Bandit(ABC):
    """The abstract base class of semi-bandits, which observe the reward of every selected arm.

    Parameters
    ----------
    arm_count : int
        The number of arms d.
    batch_size : int
        The number of arms m selected in each round, from 1 to `arm_count`.

    Attributes
    ----------
    weights : ndarray of float64, shape (arm_count,)
        The cumulative importance-weighted rewards; in Exp3 multiplied by `eta`.
    eta : float
        The step size η.

    Raises
    ------
    InputError
        If a count is not a positive integer, or `batch_size` exceeds `arm_count`.

    Examples
    --------
    >>> from banditlib.bandits import Exp3
    >>> bandit, mean_rewards = Exp3(3, eta=0.1), np.array([0.1, 0.9, 0.2])
    >>> for _ in range(100):
    ...     draw = bandit.draw()
    ...     bandit.update(draw, mean_rewards[draw.arms])
    >>> int(bandit.weights.argmax())
    1
    """

    eta: float

    def __init__(self, arm_count: int, batch_size: int) -> None:
        self.arm_count = require_count("arm_count", arm_count)
        self.batch_size = require_count("batch_size", batch_size)
        if batch_size > arm_count:
            raise InputError(f"batch_size={batch_size} exceeds arm_count={arm_count}")
        self.weights = np.zeros(arm_count)

    @abstractmethod
    def draw(self) -> Draw:
        """Select `batch_size` distinct arms, and return them with their importance weights."""

    def update(self, draw: Draw, rewards: np.ndarray) -> None:
        """Add each selected arm's reward, multiplied by its importance weight, to its cumulative reward.

        Parameters
        ----------
        draw : Draw
            From this round or an earlier one.
        rewards : array of float, shape (m,)
            In the order of `draw.arms`. They may be negative.

        Raises
        ------
        InputError
            If `rewards` has another shape or is not finite, or an arm is out of range. No weight changes.
        """
        arms, rewards = np.asarray(draw.arms, np.int64), np.asarray(rewards, np.float64)
        if rewards.shape != arms.shape:
            raise InputError(f"rewards must have the shape {arms.shape} of draw.arms, got {rewards.shape}")
        weighted_rewards = draw.importance * rewards
        is_valid = (np.abs(weighted_rewards) < MAX_WEIGHTED_REWARD) & (arms >= 0) & (arms < self.arm_count)
        if not is_valid.all():
            raise InputError(
                f"rewards must be finite and draw.arms from 0 to {self.arm_count - 1}, "
                f"got reward {rewards[~is_valid][0]} for arm {arms[~is_valid][0]}"
            )
        self.update_weights(arms, weighted_rewards)

    @abstractmethod
    def update_weights(self, arms: np.ndarray, weighted_rewards: np.ndarray) -> None:
        """Add importance-weighted rewards (float64) to `arms` (int64), without validating either."""

    def discount(self, factor: float) -> None:
        """Multiply all cumulative rewards by `factor`, to downweight earlier rounds."""
        self.weights *= factor
        self._rebuild()

    def _rebuild(self) -> None:  # noqa: B027
        """Recompute the state that is derived from `weights`."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return the weights and the generator's state. The arrays are not copied."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`, so that the same draws follow."""
