"""`ReferenceFPL.sample_top_m` and `.resample`, exactly, from only the arms that exceed a low threshold τ.

Arms within about one perturbation of τ are *near*, and are perturbed in every round. A *far* arm exceeds τ
when its exponential E is below its hazard h. A sum tree concatenates the far hazards into one interval, on
which a unit-rate Poisson process is sampled: the first point in an arm's segment is its E, and arms without
a point stay below τ.
"""

from typing import NamedTuple

import numpy as np

from banditlib.bandits.perturbation_kernels import (
    GUMBEL,
    GUMBEL_SHIFT,
    Distribution,
    compute_hazard,
    interpolate_survival,
    invert_hazard,
)
from banditlib.bandits.sum_tree import build_tree, find_leaves
from banditlib.jit import kernel
from banditlib.splitmix import INCREMENT, sample_exponential, sample_uniform

NEAR_DISTANCE = 2.0  # closer to τ the hazard, and with it the number of Poisson points, is unbounded
MAX_LAZY_ARMS = 24  # up to this many pending arms, counting their competitors is faster than a full round


class FPLState(NamedTuple):
    """The kernels' state. They modify its arrays in place."""

    scores: np.ndarray  # (d,), (w - offset) η / β
    tree: np.ndarray  # (2d,), the sum tree of the far arms' hazards at τ
    near_arms: np.ndarray  # (d + 1,), a count followed by that many arms
    levels: np.ndarray  # thresholds, ascending from τ
    power_sums: np.ndarray  # (far or near, power, level), see `fpl_cutoff`
    survival_table: np.ndarray
    distribution: Distribution
    batch_size: int
    rng_state: np.ndarray


@kernel(inline="always")
def is_near_threshold(distance: float, distribution: Distribution) -> bool:
    """Whether an arm whose score is `distance` below τ is near."""
    return distance < NEAR_DISTANCE + (GUMBEL_SHIFT if distribution[0] == GUMBEL else 0.0)


@kernel(inline="always")
def index_arm(state: FPLState, arm: int) -> None:
    """Add an arm that is not in `near_arms` to that list or to the tree."""
    scores, tree, near_arms, distribution = state.scores, state.tree, state.near_arms, state.distribution
    distance = state.levels[0] - scores[arm]
    is_near = is_near_threshold(distance, distribution)
    tree[len(scores) + arm] = 0.0 if is_near else compute_hazard(distance, distribution)
    if is_near:
        near_arms[0] += 1
        near_arms[near_arms[0]] = arm


@kernel()
def remove_near_arm(near_arms: np.ndarray, arm: int) -> None:
    near_arms[1 + np.argmax(near_arms[1 : near_arms[0] + 1] == arm)] = near_arms[near_arms[0]]
    near_arms[0] -= 1


@kernel()
def index_arms(state: FPLState) -> None:
    state.near_arms[0] = 0
    for arm in range(len(state.scores)):
        index_arm(state, arm)
    build_tree(state.tree)


@kernel()
def _sample_far_arms(state: FPLState) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the far arms above τ, their perturbed scores and count. The arrays fit near arms too."""
    scores, tree, near_arms, _, _, _, distribution, _, rng_state = state
    arm_count, total = len(scores), tree[1]
    points = np.empty(int(total + 12 * np.sqrt(total) + 40))  # 12 standard deviations above the mean
    point_count, point = 0, sample_exponential(rng_state)
    while point < total and point_count < len(points):
        points[point_count] = point
        point_count += 1
        point += sample_exponential(rng_state)
    leaves = find_leaves(tree, points[:point_count])

    arms, values = np.empty(near_arms[0] + point_count, np.int64), np.empty(near_arms[0] + point_count)
    count = 0
    for k, arm in enumerate(leaves):
        if (k == 0 or arm != leaves[k - 1]) and tree[arm_count + arm] > 0:
            arms[count], values[count] = arm, scores[arm] + invert_hazard(points[k], distribution)
            count += 1
    return arms, values, count


@kernel()
def sample_top_m(state: FPLState) -> tuple[np.ndarray, float, float]:
    """Return one round's m selected arms, and the m-th and (m + 1)-th highest perturbed scores."""
    scores, tree, near_arms, levels, _, _, distribution, batch_size, rng_state = state
    arms, values, count = _sample_far_arms(state)
    arm_count, threshold, above_count = len(scores), levels[0], count
    for arm in near_arms[1 : near_arms[0] + 1]:
        arms[count], values[count] = (
            arm,
            scores[arm] + invert_hazard(sample_exponential(rng_state), distribution),
        )
        above_count += values[count] > threshold
        count += 1
    arms, values = arms[:count], values[:count]

    if above_count <= batch_size and count < arm_count:  # rare: sample the other arms, conditional on below τ
        all_values = np.empty(arm_count)
        for arm in range(arm_count):
            all_values[arm] = scores[arm] + invert_hazard(
                tree[arm_count + arm] + sample_exponential(rng_state), distribution
            )
        for k in range(count):  # an assignment through an index array takes seconds to compile
            all_values[arms[k]] = values[k]
        arms, values = np.arange(arm_count), all_values
    if len(arms) == batch_size:
        return arms, values.min(), -np.inf
    _partition_descending(arms, values, batch_size)
    return arms[:batch_size], values[:batch_size].min(), values[batch_size:].max()


@kernel()
def _partition_descending(arms: np.ndarray, values: np.ndarray, count: int) -> None:
    """Move the `count` highest first, by branchless quickselect: 3 times faster than `np.argpartition`."""
    low, high = 0, len(values) - 1
    while low < high:
        middle = (low + high) // 2
        arms[middle], arms[high] = arms[high], arms[middle]
        values[middle], values[high] = values[high], values[middle]
        pivot, split = values[high], low
        for k in range(low, high + 1):
            is_higher = values[k] >= pivot
            arms[k], arms[split] = arms[split], arms[k]
            values[k], values[split] = values[split], values[k]
            split += is_higher
        if split == count or split - 1 == count:
            return
        low, high = (split, high) if split < count else (low, split - 2)


@kernel(inline="always")
def sample_next_exceedance(
    hazard: float, distribution: Distribution, rng_state: np.ndarray
) -> tuple[float, float]:
    """Return the number of rounds until an arm next exceeds τ, and its perturbation in that round."""
    arrival_time = sample_exponential(rng_state)
    skipped_rounds = np.floor(arrival_time / hazard)
    return skipped_rounds + 1, invert_hazard(
        max(arrival_time - skipped_rounds * hazard, 1e-300) if skipped_rounds else arrival_time, distribution
    )


@kernel()
def _find_min_cutoff(state: FPLState) -> float:
    """Return the (m + 1)-th highest unperturbed score if it exceeds τ, else -inf.

    Perturbations are positive, so a perturbed score below that one is never selected.
    """
    scores, _, near_arms, levels, _, _, _, batch_size, _ = state
    arms, values, count = np.empty(near_arms[0], np.int64), np.empty(near_arms[0]), 0
    for arm in near_arms[1 : near_arms[0] + 1]:
        arms[count], values[count] = arm, scores[arm]
        count += scores[arm] > levels[0]
    if count <= batch_size:
        return -np.inf
    _partition_descending(arms[:count], values[:count], batch_size)
    return values[batch_size:count].max()


@kernel()
def resample_exactly(state: FPLState, arms: np.ndarray, max_resamples: int) -> np.ndarray:
    """Return min(M, σ) for each arm from sampled rounds, skipping those in which the arm stays below τ."""
    scores, _, near_arms, levels, _, _, distribution, batch_size, rng_state = state
    min_cutoff = _find_min_cutoff(state)
    sigma, pending = np.zeros(len(arms)), np.arange(len(arms))
    pending_count = len(arms)
    while pending_count:
        is_lazy = pending_count <= MAX_LAZY_ARMS and min_cutoff > levels[0]
        if is_lazy:  # reserve the near arms' random numbers, which are evaluated only if needed
            far_arms, far_values, far_count = _sample_far_arms(state)
            near_rng_state = rng_state.copy()
            rng_state[0] += near_arms[0] * np.int64(INCREMENT)
        else:
            selected, min_selected, max_unselected = sample_top_m(state)
        remaining_count = 0
        for k in pending[:pending_count]:
            arm = arms[k]
            round_count, rho = sample_next_exceedance(
                compute_hazard(levels[0] - scores[arm], distribution), distribution, rng_state
            )
            sigma[k] += round_count
            score = scores[arm] + rho
            if not is_lazy:  # an arm that is in `selected` does not compete with itself
                is_selected = score >= min_selected or (score >= max_unselected and arm in selected)
            elif score <= min_cutoff:
                is_selected = False
            else:
                far_above = np.sum((far_values[:far_count] > score) & (far_arms[:far_count] != arm))
                is_selected = (
                    far_above + _count_near_above(state, near_rng_state.copy(), arm, score) < batch_size
                )
            if not is_selected and sigma[k] < max_resamples:
                pending[remaining_count] = k
                remaining_count += 1
        pending_count = remaining_count
    return np.minimum(sigma, max_resamples)


@kernel()
def _count_near_above(state: FPLState, rng_state: np.ndarray, excluded_arm: int, score: float) -> int:
    """Count the near arms, except `excluded_arm`, that exceed `score` in the round given by `rng_state`."""
    scores, _, near_arms, _, _, survival_table, distribution, _, _ = state
    count = 0
    for arm in near_arms[1 : near_arms[0] + 1]:
        uniform = sample_uniform(rng_state)
        excess = interpolate_survival(score - scores[arm], survival_table) - (1 - uniform)
        if abs(excess) < 1e-3:  # within the interpolation error
            excess = scores[arm] + invert_hazard(-np.log(uniform), distribution) - score
        count += (excess > 0) & (arm != excluded_arm)
    return count
