"""Exact and near duplicates among the rows of a matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.feature_extraction.text import HashingVectorizer

from banditlib.audit.neighbors import find_neighbors

NEIGHBOR_COUNT = 24  # a set of near duplicates must be smaller than this to be found
# The largest ratio of the distance to a copy to the distance to the next row. In few dimensions such gaps
# arise by chance, so tables need a wider one.
EMBEDDING_GAP, TABLE_GAP = 0.7, 0.5
_SIMILAR_RATIO = 0.5  # of the distance to the last neighbor
_MIN_COINCIDENCE_COUNT = 0.05


class Duplicates(NamedTuple):
    """Three nested partitions of the rows, each as set indices of shape (n,)."""

    exact: np.ndarray
    near: np.ndarray  # separated from all other rows by a gap in distance
    similar: np.ndarray  # much closer than is usual in their neighborhood; may not be copies


def find_duplicates(points: np.ndarray, labels: np.ndarray, is_table: bool, seed: int) -> Duplicates:
    """Partition the rows into sets of copies.

    Parameters
    ----------
    points : ndarray of float32, shape (n, d)
        The rows.
    labels : ndarray of int, shape (n,)
        Class indices, or -1. A set that contains over a third of a class is a tight class, not near copies.
    is_table : bool
        Whether the columns are a table's, whose coarse values can be equal by coincidence.
    seed : int
        Seeds the neighbor search.
    """
    exact = pd.factorize(np.array([row.tobytes() for row in points + np.float32(0)], object))[0]
    is_coincidence = np.zeros(len(points), bool)
    if is_table:
        is_coincidence = _find_coincidences(points, np.bincount(exact)[exact] > 1)
        exact = pd.factorize(np.where(is_coincidence, -1 - np.arange(len(points)), exact))[0]
    rows = np.unique(exact, return_index=True)[1]
    rows = rows[~is_coincidence[rows]]
    if len(rows) <= NEIGHBOR_COUNT:
        return Duplicates(exact, exact, exact)
    distances, neighbors = find_neighbors(points[rows], NEIGHBOR_COUNT, seed)
    precedes_gap = distances[:, :-1] < (TABLE_GAP if is_table else EMBEDDING_GAP) * distances[:, 1:]
    is_near = np.logical_or.accumulate(precedes_gap[:, ::-1], axis=1)[:, ::-1]
    is_similar = distances[:, :-1] < _SIMILAR_RATIO * distances[:, -1:]
    partitions = [exact]
    for is_linked in (is_near, is_near | is_similar):
        sources, ranks = np.nonzero(is_linked)
        links = _make_graph(exact[rows[sources]], exact[rows[neighbors[sources, ranks]]], exact.max() + 1)
        components = connected_components(links.multiply(links.T), directed=False)[1]  # mutual links only
        sets = components[exact]
        is_dense_region = np.bincount(components)[sets] > 2 * NEIGHBOR_COUNT
        is_class = np.isin(sets, sets[compute_class_fractions(sets, labels) > 1 / 3])
        partitions.append(pd.factorize(np.where(is_dense_region | is_class, -1 - partitions[-1], sets))[0])
    return Duplicates(*partitions)


def hash_texts(texts: Sequence[str]) -> np.ndarray:
    """Return vectors (n, 256) of hashed character 4-grams, in which small edits give small distances."""
    hasher = HashingVectorizer(analyzer="char", ngram_range=(4, 4), n_features=256, dtype=np.float32)
    return hasher.transform(f"^^{text[:4000]}$$" for text in texts).toarray()


def merge_partitions(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the finest partition in which rows that share a set in `first` or `second` share one."""
    offset = first.max() + 1
    graph = _make_graph(first, offset + second, offset + second.max() + 1)
    return pd.factorize(connected_components(graph, directed=False)[1][first])[0]


def compute_class_fractions(sets: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return for each row the fraction of its class that is in its set; 0 for a row without a label."""
    pairs = pd.factorize(sets.astype(np.int64) * (labels.max() + 2) + labels + 1)[0]
    return np.where(labels < 0, 0, np.bincount(pairs)[pairs] / np.bincount(labels + 1)[labels + 1])


def _make_graph(sources: np.ndarray, targets: np.ndarray, node_count: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(sources), bool), (sources, targets)), (node_count, node_count))


def _find_coincidences(table: np.ndarray, is_repeated: np.ndarray) -> np.ndarray:
    """Mark the repeated rows whose values are so common that independent columns would produce them."""
    expected_counts = np.where(is_repeated, float(len(table)), 0)
    for column in table.T:
        if expected_counts.max() < _MIN_COINCIDENCE_COUNT:
            break
        codes = pd.factorize(column)[0]
        expected_counts *= np.bincount(codes)[codes] / len(table)
    return expected_counts >= _MIN_COINCIDENCE_COUNT
