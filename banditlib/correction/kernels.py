"""Label correction's kernels: the binary loss, the sparse Hessian, the L-BFGS loops and query sampling."""

import numpy as np

from banditlib.jit import kernel
from banditlib.splitmix import generate_bits

MAX_REPEATED_DRAWS = 1_000_000  # per call; sampling the last few examples of a pool could take n² draws


@kernel(fastmath=True)
def compute_binary_loss(logits: np.ndarray, codes: np.ndarray, table: np.ndarray, is_marginal: bool) -> tuple:
    """Equals `losses.compute_softmax_loss` of the logits (0, f), but returns only the residuals of f."""
    probabilities, residuals, counts = np.empty((2, len(codes))), np.empty_like(logits), np.zeros((4, 2))
    loss, likelihood = 0.0, 1.0  # a running product needs few logarithms
    for i, code in enumerate(codes):
        f, t0, t1 = logits[0, i], table[code, 0], table[code, 1]
        odds = np.exp(-min(abs(f), 200.0))  # clipped so that no probability is 0
        max_p = 1 / (1 + odds)
        p0, p1 = (odds * max_p, max_p) if f > 0 else (max_p, odds * max_p)
        probabilities[0, i], probabilities[1, i] = p0, p1
        if is_marginal:
            marginal = p0 * t0 + p1 * t1
            posterior = p1 * t1 / marginal
            likelihood *= marginal
            residuals[0, i] = p1 - posterior
            counts[code, 0] += 1 - posterior
            counts[code, 1] += posterior
        else:
            likelihood *= max_p if t0 + t1 > 0.5 else 1.0
            loss += (t0 + t1) * max(f, 0.0) - t1 * f
            residuals[0, i] = (t0 + t1) * p1 - t1
        if likelihood < 1e-150:
            loss, likelihood = loss - np.log(likelihood), 1.0
    return loss - np.log(likelihood), probabilities, residuals, counts[:2].T


@kernel(fastmath=True)
def compute_sparse_gram(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    column_count: int,
    rows: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Equals `X[rows].T * weights @ X[rows]` for the CSR matrix X = (data, indices, indptr)."""
    gram = np.zeros((column_count, column_count))
    for k, i in enumerate(rows):
        for entry in range(indptr[i], indptr[i + 1]):
            gram_row, weighted_value = gram[indices[entry]], weights[k] * data[entry]
            for other_entry in range(indptr[i], indptr[i + 1]):
                gram_row[indices[other_entry]] += weighted_value * data[other_entry]
    return gram


@kernel(fastmath=True)
def apply_lbfgs_loop(
    vector: np.ndarray, projections: np.ndarray, updates: np.ndarray, order: np.ndarray, alphas: np.ndarray
) -> None:
    """Apply one loop of the L-BFGS two-loop recursion in place, for curvature pairs with s · y = 1.

    The first loop takes (s, y) and zero `alphas`; the second takes (y, s) and the first loop's `alphas`.
    """
    for pair in order:
        alphas[pair] = -alphas[pair] - np.dot(projections[pair], vector)
        for j in range(len(vector)):
            vector[j] += alphas[pair] * updates[pair, j]


@kernel()
def sample_queries(
    scores: np.ndarray,
    kappa: float,
    rng_key: int,
    t: int,
    is_queried: np.ndarray,
    importance_weights: np.ndarray,
    k: int,
) -> tuple:
    """Sample with replacement until `k` examples are new. Return their indices and the new draw count t.

    P_t(i) = p_min + (1 − n p_min) s_i / Σ s with p_min = 1 / (n t^κ); uniform if Σ s is 0 or not finite.
    Every draw sets `is_queried[i]` and adds 1 / P_t(i) to `importance_weights[i]`.
    """
    cumulative, indices, count = np.cumsum(scores), np.empty(k, np.int64), 0
    n, total, max_t = len(scores), cumulative[-1], t + k + MAX_REPEATED_DRAWS
    while count < k and t < max_t:
        t += 1
        epsilon = t**-kappa if 0 < total < np.inf else 1.0  # the probability of a uniform draw
        u = float(generate_bits(rng_key, t) >> np.uint64(11)) / 2.0**53
        if u < epsilon:
            i = min(int(u / epsilon * n), n - 1)
        else:
            i = np.searchsorted(cumulative[:-1], (u - epsilon) / (1 - epsilon) * total, side="right")
        importance_weights[i] += 1 / (
            epsilon / n + ((1 - epsilon) * scores[i] / total if epsilon < 1 else 0.0)
        )
        if not is_queried[i]:
            is_queried[i], indices[count] = True, i
            count += 1
    return indices[:count], t
