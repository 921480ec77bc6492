"""A sum tree, which computes `np.searchsorted(np.cumsum(masses), point)` in O(log d).

For d masses it is an array of length 2d: the leaves are at d..2d-1, and node k is the sum of 2k and 2k+1.
Sums are recomputed and never incremented, so rounding errors do not accumulate.
"""

import numpy as np

from banditlib.jit import kernel


@kernel()
def build_tree(tree: np.ndarray) -> None:
    for node in range(len(tree) // 2 - 1, 0, -1):
        tree[node] = tree[2 * node] + tree[2 * node + 1]


@kernel()
def refresh_tree(tree: np.ndarray, leaves: np.ndarray) -> None:
    """Recompute the ancestors of `leaves`, level by level so that cache misses overlap."""
    nodes = leaves + len(tree) // 2
    max_node = len(tree) - 1
    while max_node > 1:
        max_node >>= 1
        for k in range(len(nodes)):
            node = np.uint64(nodes[k]) >> np.uint64(1)
            if node:
                tree[node] = tree[node + node] + tree[node + node + np.uint64(1)]
                nodes[k] = node


@kernel()
def find_leaves(tree: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the leaf that contains each point of [0, total). `points` become offsets within their leaves."""
    leaf_count = len(tree) // 2
    nodes = np.ones(len(points), np.int64)
    depth_bits = leaf_count - 1
    while depth_bits:
        depth_bits >>= 1
        for k in range(len(points)):
            if nodes[k] < leaf_count:
                left_sum = tree[np.uint64(2 * nodes[k])]
                is_right = points[k] >= left_sum
                points[k] -= left_sum * is_right
                nodes[k] = 2 * nodes[k] + is_right
    return nodes - leaf_count
