"""Deterministic subsampling, to bound the cost of a statistic."""

import numpy as np


def subsample_indices(index_count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` sorted indices from `range(index_count)`, the same at every call.

    The sample is stratified, one index per interval, because a fixed stride would alias with periodic labels.
    """
    if index_count <= max_count:
        return np.arange(index_count)
    edges = np.arange(max_count + 1) * index_count // max_count
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])
