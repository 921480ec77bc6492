"""`ReferenceExp3.draw` and `.update_weights` in O(m log d), on a sum tree of exp(log w - offset)."""

import numpy as np

from banditlib.bandits.sum_tree import build_tree, find_leaves, refresh_tree
from banditlib.jit import kernel
from banditlib.splitmix import sample_uniform


@kernel()
def make_weight_tree(weights: np.ndarray, offset: float) -> np.ndarray:
    tree = np.zeros(2 * len(weights))
    for arm in range(len(weights)):
        tree[len(weights) + arm] = np.exp(weights[arm] - offset)
    build_tree(tree)
    return tree


@kernel()
def update_weights(
    weights: np.ndarray,
    tree: np.ndarray,
    offset: float,
    arms: np.ndarray,
    weighted_rewards: np.ndarray,
    eta: float,
) -> float:
    """Update `weights` and `tree`, and return the largest new log-weight minus `offset`, at least 0."""
    max_exponent = 0.0
    for k, arm in enumerate(arms):
        weights[arm] += eta * weighted_rewards[k]
        tree[len(weights) + arm] = np.exp(weights[arm] - offset)
        max_exponent = max(max_exponent, weights[arm] - offset)
    refresh_tree(tree, arms)
    return max_exponent


@kernel()
def sample_arms(
    tree: np.ndarray, is_selected: np.ndarray, batch_size: int, gamma: float, rng_state: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the arms and their inclusion probabilities. `is_selected` is a scratch buffer, kept False."""
    arm_count, total = len(is_selected), tree[1]
    arms, masses = np.empty(batch_size, np.int64), np.empty(batch_size)
    selected_count, masked_count, proposal_count = 0, 0, 0.0
    while selected_count < batch_size:
        # Mask the selected arms, or a few dominant ones would be proposed indefinitely.
        tree[arm_count + arms[masked_count:selected_count]] = 0
        refresh_tree(tree, arms[masked_count:selected_count])
        masked_count = selected_count
        unmasked_mass = (1 - gamma) * tree[1] / total + gamma
        points = np.array(
            [sample_uniform(rng_state) * unmasked_mass for _ in range(selected_count, batch_size)]
        )
        leaves = find_leaves(tree, np.maximum(points - gamma, 0) * (total / max(1 - gamma, 1e-300)))
        for k, point in enumerate(points):
            arm = min(int(point / gamma * arm_count), arm_count - 1) if point < gamma else leaves[k]
            proposal_count += 1 / unmasked_mass
            if not is_selected[arm]:
                is_selected[arm] = True
                arms[selected_count], masses[selected_count] = arm, tree[arm_count + arm]
                selected_count += 1
    is_selected[arms] = False
    tree[arm_count + arms[:masked_count]] = masses[:masked_count]
    refresh_tree(tree, arms[:masked_count])
    probabilities = np.minimum((1 - gamma) * masses / total + gamma / arm_count, 1)
    return arms, -np.expm1(proposal_count * np.log1p(-probabilities))
