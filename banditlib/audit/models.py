"""Class probabilities from models that have not seen an example or its group. A label < 0 is missing."""

import warnings
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize
from sklearn.utils import _safe_indexing

from banditlib.audit.neighbors import find_neighbors
from banditlib.label_errors import TopKPredictions
from banditlib.label_errors.significance import is_above_chance

MAX_SMALL_ROWS, MAX_TRAINING_ROWS = 12_000, 100_000
NEIGHBOR_COUNTS = 3, 10, 30
_MAX_POOLING_CELLS = 200_000  # rows times classes from which the pooling weights are fitted


def make_table_models(table: np.ndarray, class_count: int, epochs: int | None, seed: int) -> dict[str, Any]:
    """Return unfitted classifiers with different biases, by name, that suit the shape of `table`."""
    row_count, width = table.shape
    boosted = HistGradientBoostingClassifier(l2_regularization=5, early_stopping=False)
    if row_count > MAX_SMALL_ROWS:
        rounds = 70 if class_count == 2 else 25
        models = {
            "boosted trees": boosted.set_params(
                max_iter=rounds, learning_rate=8 / rounds, min_samples_leaf=50
            ),
            "a small network": MLPClassifier(
                (96, 48), alpha=0.03, batch_size=256, learning_rate_init=0.005, max_iter=epochs or 12
            ),
        }
    else:
        models = {
            "boosted trees": boosted.set_params(
                max_iter=50, learning_rate=0.12, max_depth=3, min_samples_leaf=10, max_bins=63
            ),
            "extra trees": ExtraTreesClassifier(
                int(np.clip(300_000 // row_count, 40, 100)),
                min_samples_leaf=max(3, row_count * class_count // 100_000),
                max_features=min(1 / 3, 20 / width),
            ),
            "logistic regression": LogisticRegression(alpha=1 / 0.3, tol=1e-3),
            "kernel regression": make_pipeline(
                Nystroem(
                    gamma=0.5 / max(table.var(axis=0).sum(), 1e-9),
                    n_components=int(np.clip(row_count // 2, 1, 200)),
                    random_state=seed,
                ),
                LogisticRegression(alpha=0.2, tol=1e-3),
            ),
        }
    if class_count > 10 or width > 256:  # boosting grows a tree for each class, and scans every column for it
        del models["boosted trees"]
    return {
        name: model.set_params(random_state=seed) if hasattr(model, "random_state") else model
        for name, model in models.items()
    }


def fit_and_predict(
    model: Any, inputs: Any, labels: np.ndarray, new_inputs: Any, classes: np.ndarray
) -> np.ndarray:
    """Fit a clone of `model` to the targets `classes[labels]`, and return probabilities (new rows, classes).

    `classes` must be sorted.
    """
    probabilities = np.zeros((np.shape(new_inputs)[0], len(classes)), np.float32)
    if len(present := np.unique(labels)) < 2:
        probabilities[:, present] = 1
        return probabilities
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # stopping early leaves label errors unlearned
        warnings.filterwarnings("ignore", "n_components > n_samples")  # Nystroem, after a large group
        model = clone(model).fit(inputs, classes[labels])
    if hasattr(model, "predict_proba"):
        probabilities[:, present] = model.predict_proba(new_inputs)
    else:
        scores = model.decision_function(new_inputs)
        scores = np.column_stack([-scores, scores]) if scores.ndim == 1 else scores
        probabilities[:, present] = softmax(scores, axis=1)
    return probabilities


def split_into_folds(labels: np.ndarray, groups: np.ndarray, fold_count: int, seed: int) -> list[np.ndarray]:
    """Return the row indices of each fold. Whole groups are assigned in turn, class by class."""
    _, first_rows, groups = np.unique(groups, return_index=True, return_inverse=True)
    order = np.random.default_rng(seed).permutation(len(first_rows))
    order = order[np.argsort(labels[first_rows[order]], kind="stable")]
    folds = (np.argsort(order) % fold_count)[groups]
    return [np.flatnonzero(folds == fold) for fold in range(min(fold_count, len(order)))]


def predict_out_of_fold(
    model: Any, inputs: Any, labels: np.ndarray, groups: np.ndarray, classes: np.ndarray, seed: int
) -> np.ndarray:
    """Return cross-validated probabilities (n, classes), from fewer folds for more rows."""
    probabilities = np.empty((len(labels), len(classes)), np.float32)
    fold_count = 5 if len(labels) <= MAX_SMALL_ROWS else 3 if len(labels) < MAX_TRAINING_ROWS else 2
    for held_out in split_into_folds(labels, groups, fold_count, seed):
        training = np.setdiff1d(np.flatnonzero(labels >= 0), held_out, assume_unique=True)
        training = np.random.default_rng(seed).permutation(training)[:MAX_TRAINING_ROWS]
        probabilities[held_out] = fit_and_predict(
            model,
            _safe_indexing(inputs, training),
            labels[training],
            _safe_indexing(inputs, held_out),
            classes,
        )
    return probabilities


def convert_to_votes(probabilities: list[np.ndarray]) -> np.ndarray:
    """Stack smoothed log-probabilities into an array (n, classes, models)."""
    return np.log(np.dstack(probabilities) + min(0.01, 0.5 / probabilities[0].shape[1]))


def fit_pooling(votes: np.ndarray, labels: np.ndarray, with_noise: bool) -> tuple[np.ndarray, float]:
    """Fit P(label) = (1 - noise) * softmax(votes @ weights) + noise / classes by maximum likelihood.

    Returns `weights`, which are shrunk towards equality, and `noise`, which is 0 unless `with_noise`.
    """
    class_count, model_count = votes.shape[1:]
    rows = np.random.default_rng(0).permutation(np.flatnonzero(labels >= 0))
    rows = rows[: max(_MAX_POOLING_CELLS // class_count, 1000)]
    votes, label_cells = votes[rows].astype(float), (np.arange(len(rows)), labels[rows])

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, noise, deviations = parameters[:-1], parameters[-1], parameters[:-1] - 1 / model_count
        probabilities = softmax(votes @ weights, axis=1)
        clean_likelihoods = probabilities[label_cells]
        likelihoods = (1 - noise) * clean_likelihoods + noise / class_count + 1e-300
        residuals = votes[label_cells] - np.einsum("nk,nkm->nm", probabilities, votes)
        weight_gradient = 10 * deviations - ((1 - noise) * clean_likelihoods / likelihoods) @ residuals
        noise_gradient = with_noise * np.sum((clean_likelihoods - 1 / class_count) / likelihoods)
        loss = 5 * deviations @ deviations - np.log(likelihoods).sum()
        return loss / len(rows), np.append(weight_gradient, noise_gradient) / len(rows)

    start = np.append(np.full(model_count, 1 / model_count), 0.2 * with_noise)
    bounds = [(0.01, 3)] * model_count + [(1e-3, 0.95) if with_noise else (0, 0)]
    *weights, noise = minimize(compute_loss, start, jac=True, bounds=bounds).x
    return np.array(weights, np.float32), float(noise)


def predict_from_embedding(
    embedding: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    class_count: int,
    table_votes: list[np.ndarray],
    seed: int,
) -> tuple[np.ndarray, float]:
    """Return the probabilities (n, classes) of the true class, and the `noise` of `fit_pooling`.

    Class means and nearest neighbors vote with the observed labels, and then again with the posteriors of
    the first vote. `table_votes` is empty, or contains the votes of the other columns' models.
    """
    neighbor_weights, centered = (
        _weight_neighbors(embedding, groups, seed),
        embedding - embedding.mean(axis=0),
    )
    folds = split_into_folds(labels, groups, 10, seed)
    posteriors = one_hot = (labels[:, None] == np.arange(class_count)).astype(np.float32)
    for _ in range(2):
        similarities = 20 * _compute_class_similarities(centered, posteriors, folds)
        votes = np.dstack([similarities, np.log(neighbor_weights @ posteriors + 0.02), *table_votes])
        weights, noise = fit_pooling(votes, labels, with_noise=True)
        probabilities = softmax(votes @ weights, axis=1)
        # A label returns to itself through its neighbors' posteriors, which would be mistaken for signal.
        if not is_above_chance(TopKPredictions.from_probabilities(labels, probabilities)):
            break
        likelihoods = ((1 - noise) * one_hot + noise / class_count) * (labels >= 0)[:, None]
        posteriors = normalize(probabilities * likelihoods, "l1")
    return probabilities, noise


def _weight_neighbors(embedding: np.ndarray, groups: np.ndarray, seed: int) -> sparse.csr_array:
    """Return weights (n, n) on each row's nearest neighbors outside its group."""
    neighbors = find_neighbors(embedding, 2 * NEIGHBOR_COUNTS[-1], seed)[1]
    is_outside = groups[neighbors] != groups[:, None]
    ranks = np.cumsum(is_outside, axis=1)
    weights = is_outside * sum((ranks <= count) * np.float32(1 / count) for count in NEIGHBOR_COUNTS)
    entries = normalize(weights, "l1").ravel(), neighbors.ravel(), ranks.shape[1] * np.arange(len(ranks) + 1)
    return sparse.csr_array(entries, (len(ranks), len(ranks)))


def _compute_class_similarities(
    points: np.ndarray, posteriors: np.ndarray, folds: list[np.ndarray]
) -> np.ndarray:
    """Return the cosines (n, classes, 2) to each class's mean in the other folds: plain, and whitened.

    Whitening within classes helps with many examples, and hurts with few noisy ones.
    """
    sums, sizes, gram = posteriors.T @ points, posteriors.sum(axis=0), points.T @ points
    similarities = np.empty((*posteriors.shape, 2), np.float32)
    for fold in folds:
        training_sums = sums - posteriors[fold].T @ points[fold]
        means = training_sums / (sizes - posteriors[fold].sum(axis=0) + 0.1)[:, None]
        scatter = gram - points[fold].T @ points[fold] - training_sums.T @ means
        scatter[np.diag_indices_from(scatter)] += 2 * scatter.diagonal().mean() + 1e-3
        whitening = np.linalg.inv(np.linalg.cholesky(scatter)).T
        similarities[fold, :, 0] = normalize(points[fold]) @ normalize(means).T
        similarities[fold, :, 1] = normalize(points[fold] @ whitening) @ normalize(means @ whitening).T
    return similarities
