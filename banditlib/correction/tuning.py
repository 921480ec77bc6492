"""Cross-validation of the regularization strength λ on the observed labels."""

import numpy as np

from banditlib.correction.design import DesignMatrix
from banditlib.correction.losses import Loss
from banditlib.correction.solver import LogisticModel

FOLD_COUNT = 5
MIN_VALIDATION_ROWS = 2000  # no further fold is evaluated once this many rows are held out
MAX_CANDIDATES = 14


def select_regularization(design: DesignMatrix, labels: np.ndarray, class_count: int) -> float:
    """Return the λ with the lowest held-out log loss, dividing a large λ by 3 until two are worse."""
    folds = np.random.default_rng(0).permutation(design.row_count) % FOLD_COUNT
    fold_count = min(FOLD_COUNT, int(np.ceil(MIN_VALIDATION_ROWS * FOLD_COUNT / design.row_count)))
    table = np.eye(2 * class_count, class_count)  # the zero rows exclude an example
    models = [LogisticModel(design, class_count) for _ in range(fold_count)]
    max_regularization = float(design.row_norms @ design.row_norms) / 30 or 1.0
    losses: list[float] = []
    while len(losses) < MAX_CANDIDATES and (not losses or np.argmin(losses) >= len(losses) - 2):
        regularization = max_regularization / 3 ** len(losses)
        losses.append(0.0)
        for fold, model in enumerate(models):
            is_held_out = folds == fold
            model.reset_curvature()
            loss = Loss(design, regularization, np.where(is_held_out, class_count, labels), table)
            model.fit(loss, tolerance=1e-4, max_steps=30)
            losses[-1] -= np.log(model.probabilities[labels[is_held_out], is_held_out]).sum()
    return max_regularization / 3 ** int(np.argmin(losses))
