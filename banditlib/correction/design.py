"""The design matrix X: centred, scaled features and a column of ones."""

from typing import Any

import numpy as np
from scipy import sparse

from banditlib.correction.kernels import compute_sparse_gram
from banditlib.data.sources import compute_digest


class DesignMatrix:
    """X is `_matrix` minus `_shift` in each row, so that sparse features stay sparse."""

    def __init__(self, features: Any, standardize: bool) -> None:
        row_count, feature_count = features.shape
        self.row_count, self.column_count = row_count, feature_count + 1
        if sparse.issparse(features):
            columns, values = features.indices, features.data
            self.mean = np.bincount(columns, values, feature_count) / row_count
            zero_counts = row_count - np.bincount(columns, minlength=feature_count)
            squares = np.bincount(columns, (values - self.mean[columns]) ** 2, feature_count)
            self.scale = self._compute_scale((squares + zero_counts * self.mean**2) / row_count, standardize)
            scaled = sparse.csr_array(
                (values * self.scale[columns], columns, features.indptr), features.shape
            )
            self._matrix = sparse.hstack([scaled, sparse.csr_array(np.ones((row_count, 1)))], "csr")
            self._shift = np.append(self.mean * self.scale, 0)
            self._digest_parts = [scaled.indptr.astype("u8"), columns.astype("u4"), scaled.data.astype("f4")]
            squares = (
                scaled.power(2).sum(axis=1) - 2 * (self._matrix @ self._shift) + self._shift @ self._shift
            )
            self.row_norms = np.sqrt(np.maximum(squares, 0))
        else:
            self.mean = features.mean(axis=0, dtype=np.float64)
            centred = features - self.mean
            self.scale = self._compute_scale(np.einsum("ij,ij->j", centred, centred) / row_count, standardize)
            self._matrix = np.ones((row_count, self.column_count), np.float32)
            np.multiply(centred, self.scale, out=self._matrix[:, :-1], casting="same_kind")
            self._shift, self._digest_parts = np.zeros(self.column_count), [self._matrix]
            self.row_norms = np.linalg.norm(self._matrix[:, :-1], axis=1).astype(np.float64)
        self.entry_count = self._matrix.size
        self._transposed = self._matrix.T.tocsr() if sparse.issparse(features) else self._matrix.T

    def compute_fingerprint(self) -> str:
        """Return a digest that depends on the values and on the row order."""
        return compute_digest(*self._digest_parts)

    def compute_logits(self, weights: np.ndarray) -> np.ndarray:
        """Return W Xᵀ, for weights W of shape (logit_count, column_count) with the intercept last."""
        product = self._matrix @ weights.T.astype(self._matrix.dtype)
        return np.subtract(product.T, (weights @ self._shift)[:, None], order="C")

    def compute_gradient(self, residuals: np.ndarray) -> np.ndarray:
        """Return R X, for residuals R of shape (logit_count, row_count)."""
        product = (self._transposed @ residuals.T.astype(self._matrix.dtype)).T
        return product - product[:, -1:] * self._shift

    def compute_gram(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return Σ weight x xᵀ over `rows`."""
        matrix, shift = self._matrix, self._shift
        if not sparse.issparse(matrix):
            return (matrix[rows].T * weights.astype(np.float32)) @ matrix[rows]
        gram = compute_sparse_gram(matrix.indptr, matrix.indices, matrix.data, len(shift), rows, weights)
        return gram - np.outer(gram[-1], shift) - np.outer(shift, gram[-1] - gram[-1, -1] * shift)

    def compute_gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        sums, shift = weights @ self._matrix, self._shift
        return np.maximum(weights @ self._matrix**2 - shift * (2 * sums - sums[-1] * shift), 0)

    def _compute_scale(self, variance: np.ndarray, standardize: bool) -> np.ndarray:
        """Return each column's factor: 0 for a constant one, whose rounding errors would be amplified."""
        is_varying = variance > (1e-12 * self.mean) ** 2
        return is_varying / np.sqrt(np.where(is_varying & standardize, variance, 1.0))
