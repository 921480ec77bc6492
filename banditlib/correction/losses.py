"""The standard loss, the unbiased loss and the marginal likelihood (latent true label) of a logistic model.

The gradient of each in the logits is p − a, for a target a. With T[k, j] = P(observed j | true k):

    standard   a = e_j                 unbiased   a = row j of T⁻¹                 marginal   a ∝ p · T[:, j]

An example verified as class y has a = e_y under all three. Two classes have one logit, K > 2 classes have K.
"""

from typing import NamedTuple

import numpy as np

from banditlib.correction.design import DesignMatrix
from banditlib.correction.kernels import compute_binary_loss

MIN_RATE = 1e-6


class Evaluation(NamedTuple):
    """A `Loss` at one point."""

    value: float
    gradient: np.ndarray
    probabilities: np.ndarray  # (class_count, row_count)
    residuals: np.ndarray  # p − a, (logit_count, row_count)
    expected_counts: np.ndarray  # [true, observed]: the summed posteriors of the unverified examples
    rate_step_sizes: np.ndarray  # those of EM, for the logits of T


class Loss(NamedTuple):
    """`codes[i]` is the observed label j of an unverified example, or K + y for one verified as class y.

    `table[code]` is the target (zeros exclude the example), or if `is_marginal` the likelihood of each class.
    With a `prior`, the Dirichlet parameters minus 1, T is fitted too and overwrites the first K rows.
    """

    design: DesignMatrix
    regularization: float
    codes: np.ndarray
    table: np.ndarray
    is_marginal: bool = False
    prior: np.ndarray | None = None

    def evaluate(self, parameters: np.ndarray, logits: np.ndarray) -> Evaluation:
        """Evaluate at `LogisticModel.parameters`, given the `logits` that their weights produce."""
        class_count, column_count = self.table.shape[1], self.design.column_count
        weight_count = len(logits) * column_count
        gradient, rate_step_sizes = np.zeros(len(parameters)), np.zeros((class_count, class_count))
        if self.prior is not None:
            transition_matrix = np.exp(parameters[weight_count:]).reshape(class_count, class_count)
            transition_matrix /= transition_matrix.sum(axis=1, keepdims=True)
            self.table[:class_count] = transition_matrix.T
        compute_loss = compute_binary_loss if class_count == 2 else compute_softmax_loss
        value, probabilities, residuals, counts = compute_loss(
            logits, self.codes, self.table, self.is_marginal
        )
        l2_gradient = self.regularization * parameters[:weight_count]
        l2_gradient[column_count - 1 :: column_count] = 0  # intercepts are not penalised
        value += l2_gradient @ parameters[:weight_count] / 2
        gradient[:weight_count] = self.design.compute_gradient(residuals).ravel() + l2_gradient
        if self.prior is not None:
            # A negative prior has a pole at rate 0. With the offset the rate converges to 0, as if clipped.
            offset_rates = transition_matrix + MIN_RATE * (self.prior < 0)
            value -= np.vdot(self.prior, np.log(offset_rates))
            target_counts = counts + self.prior * transition_matrix / offset_rates
            model_counts = transition_matrix * target_counts.sum(axis=1, keepdims=True)
            # Zero at the fixed point of EM, T ∝ counts + prior.
            gradient[weight_count:] = (model_counts - target_counts).ravel()
            rate_step_sizes = 1 / np.maximum(np.maximum(abs(target_counts), abs(model_counts)), 0.01)
        return Evaluation(value, gradient, probabilities, residuals, counts, rate_step_sizes)


def compute_softmax_loss(
    logits: np.ndarray, codes: np.ndarray, table: np.ndarray, is_marginal: bool
) -> tuple:
    """Return the summed loss, and the probabilities, residuals and expected counts of `Evaluation`."""
    class_count, rows, logits = len(logits), table.T.take(codes, axis=1), logits - logits.max(axis=0)
    probabilities = np.exp(np.maximum(logits, -200))  # all positive, so that no posterior is 0/0
    normalizers = probabilities.sum(axis=0)
    probabilities /= normalizers
    if not is_marginal:
        target_sums = rows.sum(axis=0)
        loss = target_sums @ np.log(normalizers) - np.vdot(rows, logits)
        return loss, probabilities, target_sums * probabilities - rows, None
    posteriors = probabilities * rows
    marginals = posteriors.sum(axis=0)
    posteriors /= marginals
    counts = np.array([np.bincount(codes, posterior, class_count)[:class_count] for posterior in posteriors])
    return -np.log(marginals).sum(), probabilities, probabilities - posteriors, counts
