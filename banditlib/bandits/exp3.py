"""Exp3 (Algorithm 2 of the paper), sampling a batch without replacement."""

from typing import Any

import numpy as np

from banditlib.bandits import exp3_kernels as kernels
from banditlib.bandits.interface import Bandit, Draw
from banditlib.errors import require_between
from banditlib.splitmix import make_rng_state, sample_uniform

MAX_EXPONENT = 500.0  # of exp(log-weight - offset), to prevent overflow
MIN_TOTAL_WEIGHT = 1e-50  # prevents underflow of all weights under negative rewards


class ReferenceExp3(Bandit):
    """The reference implementation of Exp3, at O(d) per round.

    Arm i is proposed with probability p_i = (1 - γ) w_i / Σw + γ / d, and a batch is the first m distinct
    proposals. If that took t proposals, the inclusion probability is about π_i = 1 - (1 - p_i)^t, which is
    p_i for m = 1. An update adds η r_i / π_i to log w_i, which is `weights[i]`.

    Parameters
    ----------
    arm_count : int
        The number of arms d.
    batch_size : int, default 1
        The number of arms m selected in each round.
    eta : float
        The step size η, at least 0.
    gamma : float, default 0.1
        The fraction γ of uniform proposals, from 1e-9 to 1.
    implicit_exploration : float, default 0
        Added to π_i before the division, as in Exp3-IX, which expects losses as negative rewards.
    seed : int, default 0

    Raises
    ------
    InputError
        If an argument is out of range.

    Examples
    --------
    >>> bandit = ReferenceExp3(2, eta=np.log(3), gamma=0.2)
    >>> bandit.update(Draw(np.array([0]), np.ones(1)), np.ones(1))
    >>> bandit.compute_probabilities()
    array([0.7, 0.3])
    """

    def __init__(
        self,
        arm_count: int,
        batch_size: int = 1,
        *,
        eta: float,
        gamma: float = 0.1,
        implicit_exploration: float = 0.0,
        seed: int = 0,
    ) -> None:
        super().__init__(arm_count, batch_size)
        self.eta = require_between("eta", eta, 0, 1e50)
        self.gamma = require_between("gamma", gamma, 1e-9, 1)
        self.implicit_exploration = require_between("implicit_exploration", implicit_exploration, 0, 1)
        self._rng_state = make_rng_state(seed)
        self._rebuild()

    def compute_probabilities(self) -> np.ndarray:
        """Return the proposal probabilities p, shape (arm_count,)."""
        w = np.exp(self.weights - self.weights.max())
        return (1 - self.gamma) * w / w.sum() + self.gamma / self.arm_count

    def draw(self) -> Draw:
        p, proposals = self.compute_probabilities(), list[int]()
        edges = np.cumsum(p)[:-1]
        while len(set(proposals)) < self.batch_size:
            proposals.append(int(np.searchsorted(edges, sample_uniform(self._rng_state))))
        arms = np.unique(proposals)
        return Draw(arms, 1 / (1 - (1 - p[arms]) ** len(proposals) + self.implicit_exploration))

    def update_weights(self, arms: np.ndarray, weighted_rewards: np.ndarray) -> None:
        np.add.at(self.weights, arms, self.eta * weighted_rewards)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "stream": self._rng_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights[:], self._rng_state[:] = state["weights"], state["stream"]


class Exp3(ReferenceExp3):
    """Exp3 on a sum tree: the distribution of `ReferenceExp3` at O(m log d) per round, for any weights.

    Parameters
    ----------
    arm_count : int
        The number of arms d.
    batch_size : int, default 1
        The number of arms m selected in each round.
    eta : float
        The step size η, at least 0.
    gamma : float, default 0.1
        The fraction γ of uniform proposals, from 1e-9 to 1.
    implicit_exploration : float, default 0
        Added to each inclusion probability, as in Exp3-IX, which expects losses as negative rewards.
    seed : int, default 0

    Raises
    ------
    InputError
        If an argument is out of range.

    Examples
    --------
    >>> bandit = Exp3(100, batch_size=10, eta=0.1)
    >>> for _ in range(200):
    ...     draw = bandit.draw()
    ...     bandit.update(draw, draw.arms < 20)
    >>> bool(bandit.compute_probabilities()[:20].sum() > 0.9)
    True
    """

    def draw(self) -> Draw:
        arms, inclusion_probabilities = kernels.sample_arms(
            self._tree, self._is_selected, self.batch_size, self.gamma, self._rng_state
        )
        return Draw(arms, 1 / (inclusion_probabilities + self.implicit_exploration))

    def update_weights(self, arms: np.ndarray, weighted_rewards: np.ndarray) -> None:
        max_exponent = kernels.update_weights(
            self.weights, self._tree, self._offset, arms, weighted_rewards, self.eta
        )
        if max_exponent > MAX_EXPONENT or self._tree[1] < MIN_TOTAL_WEIGHT:
            self._rebuild()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"offset": self._offset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._rebuild(state["offset"])

    def _rebuild(self, offset: float | None = None) -> None:
        self._offset = float(self.weights.max()) if offset is None else offset
        self._tree = kernels.make_weight_tree(self.weights, self._offset)
        self._is_selected = np.zeros(self.arm_count, np.bool_)
