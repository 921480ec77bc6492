"""Nearest neighbors: exact for small data, and in time linear in the number of rows for large data."""

from collections.abc import Iterator

import numpy as np
from sklearn.neighbors import NearestNeighbors

MAX_EXACT_ROWS = 12_000
_TREE_COUNT = 2


def find_neighbors(points: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the nearest other rows of each row by Euclidean distance.

    Above `MAX_EXACT_ROWS` the search is approximate: it covers a row's leaf in each of two random
    projection trees.

    Parameters
    ----------
    points : ndarray of float32, shape (n, d)
        At least two rows.
    count : int
        The number of neighbors, which is reduced to n - 1 if necessary.
    seed : int
        Seeds the trees.

    Returns
    -------
    distances, indices : ndarray, shape (n, count)
        In ascending order of distance.
    """
    search = NearestNeighbors(n_neighbors=min(count, len(points) - 1), algorithm="brute")
    if len(points) <= MAX_EXACT_ROWS:
        return search.fit(points).kneighbors()
    rng, leaf_size = np.random.default_rng(seed), int(np.clip(8 * points.shape[1], 400, 3000))
    distances = np.empty((len(points), _TREE_COUNT, count), np.float32)
    indices = np.empty(distances.shape, np.int32)
    for tree in range(_TREE_COUNT):
        for rows in _split_into_leaves(points, np.arange(len(points)), leaf_size, rng):
            distances[rows, tree], leaf_indices = search.fit(points[rows]).kneighbors()
            indices[rows, tree] = rows[leaf_indices]
    distances, indices = _sort_by(indices, distances, indices)
    distances[:, 1:][indices[:, 1:] == indices[:, :-1]] = np.inf  # found in both trees
    distances, indices = _sort_by(distances, distances, indices)
    return distances[:, :count], indices[:, :count]


def _split_into_leaves(
    points: np.ndarray, rows: np.ndarray, leaf_size: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    if len(rows) <= leaf_size:
        yield rows
        return
    first, second = points[rng.choice(rows, 2, replace=False)]
    for half in np.array_split(rows[np.argsort(points[rows] @ (first - second))], 2):
        yield from _split_into_leaves(points, half, leaf_size, rng)


def _sort_by(keys: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
    """Flatten each row of `arrays`, and sort it by the same row of `keys`."""
    order = keys.reshape(len(keys), -1).argsort(axis=1)
    return [np.take_along_axis(array.reshape(order.shape), order, axis=1) for array in arrays]
