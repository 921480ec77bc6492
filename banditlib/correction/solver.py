"""A logistic model that is cheap to refit after a small change to its loss.

The solver is L-BFGS, preconditioned by a cached inverse Hessian with one block per logit. The Hessian and the
curvature pairs persist between fits, so a refit usually takes one to three steps. SciPy's L-BFGS-B retains
neither; benchmarks/correction.py compares the two.
"""

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotri

from banditlib.correction.design import DesignMatrix
from banditlib.correction.kernels import apply_lbfgs_loop
from banditlib.correction.losses import Evaluation, Loss
from banditlib.correction.noise_rates import reset_collapsed_rates

HISTORY_SIZE = 12  # curvature pairs
MAX_HESSIAN_ROWS = 3000  # of larger data, the Hessian is computed on a sample
MAX_HESSIAN_COST = 2e9  # logits × columns³, beyond which only the diagonal is used


class LogisticModel:
    """`parameters` contains the weights (logits × columns) and then the logits of T (K × K), flattened."""

    def __init__(self, design: DesignMatrix, class_count: int) -> None:
        logit_count, column_count = 1 if class_count == 2 else class_count, design.column_count
        self.design, self._weight_count = design, logit_count * column_count
        self.parameters = np.zeros(self._weight_count + class_count**2)
        self.logits = np.zeros((logit_count, design.row_count))
        self.probabilities = np.full((class_count, design.row_count), 1 / class_count)
        self._is_diagonal = logit_count * column_count**3 > MAX_HESSIAN_COST
        # The Hessian is recomputed once extra steps have cost about as much as that does.
        self._max_extra_steps = 15 + (
            0 if self._is_diagonal else column_count**3 // (25 * design.entry_count)
        )
        # L-BFGS's parameter differences s and gradient differences y, scaled so that s · y = 1.
        self._s_history, self._y_history = np.zeros((2, HISTORY_SIZE, len(self.parameters)))
        self._inverse_hessian = np.zeros(
            (logit_count, 1 if self._is_diagonal else column_count, column_count), np.float32
        )
        self.reset_curvature()

    def reset_curvature(self) -> None:
        """Discard the curvature pairs and invalidate the Hessian, before a large change of the loss."""
        self._pair_count, self._extra_step_count = 0, self._max_extra_steps

    def get_weights(self, vector: np.ndarray) -> np.ndarray:
        """Return a view of the weights in a vector that has the layout of `parameters`."""
        return vector[: self._weight_count].reshape(-1, self.design.column_count)

    def set_transition_matrix(self, transition_matrix: np.ndarray) -> None:
        self.parameters[self._weight_count :] = np.log(transition_matrix).ravel()

    def fit(self, loss: Loss, tolerance: float, max_steps: int) -> bool:
        """Return True once a Newton step would decrease `loss` by less than `tolerance` per weight."""
        current = loss.evaluate(self.parameters, self.logits)
        if loss.prior is not None:
            transition_matrix = loss.table[: len(loss.prior)].T
            reset_matrix = reset_collapsed_rates(transition_matrix, current.expected_counts + loss.prior)
            self.set_transition_matrix(reset_matrix)
            if (reset_matrix != transition_matrix).any():
                self._pair_count, current = 0, loss.evaluate(self.parameters, self.logits)
        self.probabilities = current.probabilities
        for iteration in range(max_steps):
            if self._extra_step_count >= self._max_extra_steps:
                self._invert_hessian(loss, current)
            s = self._compute_direction(current)
            if -(s @ current.gradient) < 2 * tolerance * self._weight_count:
                return True
            if loss.prior is not None:
                s /= max(1, np.abs(s[self._weight_count :]).max())  # or a rate could overshoot towards 0
            logit_step = self.design.compute_logits(self.get_weights(s))
            for _ in range(20):  # backtracking line search with the Armijo condition
                parameters, logits, slope = (
                    self.parameters + s,
                    self.logits + logit_step,
                    s @ current.gradient,
                )
                candidate = loss.evaluate(parameters, logits)
                if candidate.value <= current.value + 1e-4 * slope:
                    break
                factor = max(0.1, slope / (2 * (slope + current.value - candidate.value)))  # quadratic fit
                s, logit_step = s * factor, logit_step * factor
                self._extra_step_count += 1
            else:  # any further decrease is below the rounding error
                loss.evaluate(self.parameters, self.logits)  # restores T in `loss.table`
                return True
            y = candidate.gradient - current.gradient
            if (curvature := s @ y) > 1e-6 * (s @ s):
                pair, self._pair_count = self._pair_count % HISTORY_SIZE, self._pair_count + 1
                self._s_history[pair], self._y_history[pair] = s / curvature**0.5, y / curvature**0.5
            self.parameters, self.logits, self.probabilities = parameters, logits, candidate.probabilities
            current = candidate
            self._extra_step_count += iteration >= 2
        return False

    def _compute_direction(self, current: Evaluation) -> np.ndarray:
        newest_first = (
            np.arange(self._pair_count - 1, max(self._pair_count - HISTORY_SIZE, 0) - 1, -1) % HISTORY_SIZE
        )
        direction, alphas = -current.gradient, np.zeros(HISTORY_SIZE)
        apply_lbfgs_loop(direction, self._s_history, self._y_history, newest_first, alphas)
        weights = self.get_weights(direction)
        rows = weights[:, None].astype(np.float32)
        weights[:] = (rows * self._inverse_hessian if self._is_diagonal else rows @ self._inverse_hessian)[
            :, 0
        ]
        if len(weights) > 1:  # the softmax is invariant to adding one vector to every class's weights
            weights -= weights.mean(axis=0)
        direction[self._weight_count :] *= current.rate_step_sizes.ravel()
        apply_lbfgs_loop(direction, self._y_history, self._s_history, newest_first[::-1], alphas)
        return direction

    def _invert_hessian(self, loss: Loss, current: Evaluation) -> None:
        ridge = np.append(np.full(self.design.column_count - 1, loss.regularization), 0.01)
        is_included = np.take(loss.table.any(axis=1), loss.codes)
        for k, p in enumerate(current.probabilities[-len(self.logits) :]):
            target = p - current.residuals[k]
            curvature = p * (1 - p) * is_included - loss.is_marginal * target * (1 - target)
            if self._is_diagonal:
                self._inverse_hessian[k] = 1 / (
                    self.design.compute_gram_diagonal(np.maximum(curvature, 0)) + ridge
                )
            # The marginal likelihood is not convex, so the exact Hessian may not be positive definite.
            elif self.design.row_count > MAX_HESSIAN_ROWS or not self._invert_block(k, curvature, ridge):
                while not self._invert_block(k, np.maximum(curvature, 0), ridge):
                    ridge = 10 * ridge  # it was below the rounding error
        self._extra_step_count = 0
        if loss.prior is None:  # otherwise only the pairs contain the curvature between rates and weights
            self._pair_count = 0

    def _invert_block(self, k: int, curvature: np.ndarray, ridge: np.ndarray) -> bool:
        """Store the inverse of logit `k`'s block, or return False if it is not positive definite."""
        if np.count_nonzero(curvature) > MAX_HESSIAN_ROWS:  # a systematic sample, in proportion to curvature
            spacing = curvature.sum() / MAX_HESSIAN_ROWS
            curvature = spacing * np.diff(np.floor(np.cumsum(curvature) / spacing + 0.5), prepend=0)
        rows = np.flatnonzero(curvature)
        cholesky_factor, error_code = dpotrf(self.design.compute_gram(rows, curvature[rows]) + np.diag(ridge))
        if not error_code:
            upper = dpotri(cholesky_factor)[0]
            self._inverse_hessian[k] = upper + np.triu(upper, 1).T
        return not error_code
