"""FPL without the factor d of `ReferenceFPL`: a round evaluates only the arms that can be selected.

`fpl_rounds` samples the arms whose perturbed score exceeds a low threshold τ. `fpl_cutoff` approximates
resampling from the distribution of the cut-off, the m-th highest perturbed score.
"""

from typing import Any

import numpy as np

from banditlib.bandits import fpl_cutoff, fpl_rounds
from banditlib.bandits.fpl import FPLBase
from banditlib.bandits.fpl_cutoff import FAR, LEVEL_COUNT, MAX_COUNT_GROWTH, NEAR, add_power_sums
from banditlib.bandits.fpl_rounds import FPLState
from banditlib.bandits.interface import Draw
from banditlib.bandits.perturbation_kernels import make_survival_table
from banditlib.bandits.perturbations import FAMILIES
from banditlib.bandits.sum_tree import refresh_tree
from banditlib.jit import kernel
from banditlib.splitmix import make_rng_state

# Key in `state_dict`: field of `FPLState`. The keys are part of the checkpoint format.
_SCHEMA = {"scores": "scores", "stream": "rng_state", "levels": "levels", "sums": "power_sums"}


class FPL(FPLBase):
    """Follow the Perturbed Leader with geometric resampling, at a cost almost independent of d and M.

    It runs on the CPU. The selected arms have exactly the distribution of `ReferenceFPL`, which defines the
    algorithm. For large batches the resampling counts follow a close approximation.

    Parameters
    ----------
    arm_count : int
        The number of arms d.
    batch_size : int, default 1
        The number of arms m selected in each round.
    eta : float
        The step size η, at least 0.
    max_resamples : int
        The truncation level M.
    beta : float, default 1
        The scale β of the perturbations.
    perturbation : Perturbation, default Fréchet with shape 0.45
    seed : int, default 0
    weights : ndarray of float, shape (arm_count,), optional
        The initial weights; by default zeros.

    Raises
    ------
    InputError
        If an argument is out of range.

    Examples
    --------
    >>> bandit = FPL(100, batch_size=10, eta=100, max_resamples=20)
    >>> for _ in range(200):
    ...     draw = bandit.draw()
    ...     bandit.update(draw, draw.arms < 20)
    >>> bool(np.mean(bandit.draw().arms < 20) > 0.5)
    True
    """

    def _initialize_state(self, seed: int) -> None:
        distribution = FAMILIES.index(self.perturbation.family), float(self.perturbation.shape)
        self._scale = self.eta / self.beta
        self._state = FPLState(
            scores=np.zeros(self.arm_count),
            tree=np.zeros(2 * self.arm_count),
            near_arms=np.zeros(self.arm_count + 1, np.int64),
            levels=np.zeros(LEVEL_COUNT),
            power_sums=np.zeros((2, 3, LEVEL_COUNT)),
            survival_table=make_survival_table(distribution),
            distribution=distribution,
            batch_size=self.batch_size,
            rng_state=make_rng_state(seed),
        )
        self._rebuild()

    def draw(self) -> Draw:
        return Draw(*_sample_and_resample(self._state, self.max_resamples))

    def resample(self, arms: np.ndarray) -> np.ndarray:
        """Return one sample of min(M, σ), as float64, for each index in `arms`, selected or not."""
        return _resample_arms(self._state, np.arange(self.arm_count)[arms], self.max_resamples)

    def update_weights(self, arms: np.ndarray, weighted_rewards: np.ndarray) -> None:
        bottom_count, top_count, has_decreased = _update_scores(
            self._state, self.weights, arms, weighted_rewards, self._scale
        )
        max_bottom_count, max_top_count = self._max_counts
        if (  # the cut-off has left the range of the levels
            bottom_count > max_bottom_count
            or top_count > max_top_count
            or (
                has_decreased
                and bottom_count < max_bottom_count / MAX_COUNT_GROWTH - 2 * self.batch_size**0.5
            )
        ):
            self._rebuild()

    def state_dict(self) -> dict[str, Any]:
        arrays = {key: getattr(self._state, field) for key, field in _SCHEMA.items()}
        near_arms = self._state.near_arms[: self._state.near_arms[0] + 1]
        return {"weights": self.weights, **arrays, "near": near_arms, "limits": self._max_counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights[:] = state["weights"]
        for key, field in _SCHEMA.items():
            getattr(self._state, field)[:] = state[key]
        self._max_counts = tuple(state["limits"])
        fpl_rounds.index_arms(self._state)
        self._state.near_arms[: len(state["near"])] = state["near"]  # their order assigns the random numbers
        if not self._is_state_consistent():
            self._rebuild()

    def _is_state_consistent(self) -> bool:
        """False after loading the state of a bandit with another step size or perturbation."""
        scores, levels = self._state.scores, self._state.levels
        expected = (self.weights - self.weights[0]) * self._scale
        if not np.allclose(scores - scores[0], expected, rtol=0, atol=1e-6 * (1 + np.abs(expected).max())):
            return False
        count = fpl_cutoff.compute_expected_count(scores, levels[0], self._state.survival_table)
        stored_count = self._state.power_sums[:, 0, 0].sum()
        return self._max_counts[0] == np.inf or np.isclose(count, stored_count, rtol=0.01)

    def _rebuild(self) -> None:
        sorted_weights = np.sort(self.weights)
        offset = sorted_weights[-self.batch_size]
        self._state.scores[:] = (self.weights - offset) * self._scale
        self._max_counts = fpl_cutoff.fit_levels(self._state, (sorted_weights - offset) * self._scale)
        fpl_rounds.index_arms(self._state)


@kernel()
def _sample_and_resample(state: FPLState, max_resamples: int) -> tuple[np.ndarray, np.ndarray]:
    arms = fpl_rounds.sample_top_m(state)[0]
    return arms, _resample_arms(state, arms, max_resamples)


@kernel()
def _resample_arms(state: FPLState, arms: np.ndarray, max_resamples: int) -> np.ndarray:
    if fpl_cutoff.is_approximation_valid(state.power_sums, state.batch_size):
        return fpl_cutoff.resample_approximately(state, arms, max_resamples)
    return fpl_rounds.resample_exactly(state, arms, max_resamples)


@kernel()
def _update_scores(
    state: FPLState, weights: np.ndarray, arms: np.ndarray, weighted_rewards: np.ndarray, scale: float
) -> tuple[float, float, bool]:
    """Return the expected counts above the bottom and the top level, and whether any score decreased."""
    scores, tree, near_arms, levels, power_sums, survival_table, distribution, _, _ = state
    for k, arm in enumerate(arms):
        if weighted_rewards[k] == 0:
            continue
        was_near = fpl_rounds.is_near_threshold(levels[0] - scores[arm], distribution)
        add_power_sums(power_sums[int(was_near)], levels, scores[arm], -1.0, survival_table)
        weights[arm] += weighted_rewards[k]
        scores[arm] += scale * weighted_rewards[k]
        is_near = fpl_rounds.is_near_threshold(levels[0] - scores[arm], distribution)
        if was_near and not is_near:
            fpl_rounds.remove_near_arm(near_arms, arm)
        if not (was_near and is_near):
            fpl_rounds.index_arm(state, arm)
        add_power_sums(power_sums[int(is_near)], levels, scores[arm], 1.0, survival_table)
    refresh_tree(tree, arms)
    return (
        power_sums[FAR, 0, 0] + power_sums[NEAR, 0, 0],
        power_sums[FAR, 0, -1] + power_sums[NEAR, 0, -1],
        bool(np.any(weighted_rewards < 0)),
    )
