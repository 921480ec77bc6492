"""Synthetic label noise."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from banditlib.errors import InputError, require_between, require_count

FLIP_RATE_STD = 0.1  # of instance-dependent noise, as in Xia et al. (2020)


class NoisyLabels(NamedTuple):
    """The result of `add_label_noise`.

    Attributes
    ----------
    labels : ndarray of int64, shape (n,)
    mask : ndarray of bool, shape (n,)
        True where the label was changed.
    rate : float
        The fraction of labels that were changed.
    """

    labels: np.ndarray
    mask: np.ndarray
    rate: float


def add_label_noise(
    labels: ArrayLike,
    rate: float | None = None,
    kind: str = "symmetric",
    *,
    matrix: ArrayLike | None = None,
    features: ArrayLike | None = None,
    classes: int | None = None,
    seed: int | np.random.Generator = 0,
) -> NoisyLabels:
    """Flip each label to another class with probability `rate`, or by a transition matrix.

    Parameters
    ----------
    labels : array of int, shape (n,)
        Class indices from 0. The input is not modified.
    rate : float, optional
        The flip probability, from 0 to 1. Give either `rate` or `matrix`.
    kind : {"symmetric", "pair", "instance"}, default "symmetric"
        The new label is any other class, the next class, or a class that depends on `features`
        (instance-dependent noise after Xia et al., 2020).
    matrix : array of shape (classes, classes), optional
        The transition matrix: [k, j] = P(observed label j | true class k). It overrides `kind` and `classes`.
    features : array of shape (n, ...), optional
        The inputs, which kind="instance" needs.
    classes : int, optional
        The number of classes; by default the largest label plus 1.
    seed : int or Generator, default 0

    Returns
    -------
    NoisyLabels
        A named tuple of the new `labels` (int64, shape (n,)), the boolean `mask` of the flipped ones, and
        their fraction `rate`.

    Raises
    ------
    InputError
        If an argument has the wrong shape or is out of range, or not exactly one of `rate` and `matrix`
        is given.

    Examples
    --------
    >>> add_label_noise([0, 1, 2], rate=1, kind="pair")
    NoisyLabels(labels=array([1, 2, 0]), mask=array([ True,  True,  True]), rate=1.0)
    >>> add_label_noise([0, 0, 1, 1], matrix=[[1, 0], [1, 0]]).labels
    array([0, 0, 0, 0])
    """
    clean = np.asarray(labels)
    if clean.ndim != 1 or not len(clean) or clean.dtype.kind not in "iu":
        raise InputError(
            f"labels must be a non-empty list of integers, got {clean.dtype} of shape {clean.shape}"
        )
    if (rate is None) == (matrix is None):
        raise InputError(
            f"exactly one of rate and matrix must be given, got {'neither' if rate is None else 'both'}"
        )
    if kind not in ("symmetric", "pair", "instance"):
        raise InputError(f"kind must be 'symmetric', 'pair' or 'instance', got {kind!r}")
    clean = clean.astype(np.int64)
    if matrix is not None:
        matrix = _validate_transition_matrix(matrix)
        classes = len(matrix)
    class_count = require_count("classes", int(clean.max()) + 1 if classes is None else classes, 2)
    if (invalid := clean[(clean < 0) | (clean >= class_count)]).size:
        raise InputError(f"label {invalid[0]} is outside the range 0 to {class_count - 1}")

    rng = np.random.default_rng(seed)
    uniforms = rng.random(len(clean))
    if matrix is None and kind == "instance":
        flip_rates = _sample_flip_rates(require_between("rate", rate, 0, 1), len(clean), rng)
        noisy = np.where(
            uniforms < flip_rates, _sample_flip_targets(clean, features, class_count, rng), clean
        )
    elif matrix is None:
        shift = 1 if kind == "pair" else rng.integers(1, class_count, len(clean))
        noisy = np.where(uniforms < require_between("rate", rate, 0, 1), (clean + shift) % class_count, clean)
    else:
        noisy = np.empty_like(clean)
        for label, edges in enumerate(np.cumsum(matrix, axis=1)):
            noisy[clean == label] = np.searchsorted(edges / edges[-1], uniforms[clean == label], side="right")
    return NoisyLabels(noisy, noisy != clean, float(np.mean(noisy != clean)))


def _sample_flip_rates(rate: float, example_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return normal samples around `rate`, clipped symmetrically so that their mean stays `rate`."""
    limit = min(rate, 1 - rate)
    return rate + rng.normal(0, FLIP_RATE_STD, example_count).clip(-limit, limit)


def _sample_flip_targets(
    labels: np.ndarray, features: ArrayLike | None, class_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample another class for each example, from the softmax of a per-class random projection."""
    inputs = np.asarray(features)
    if inputs.dtype.kind not in "fiub" or inputs.shape[:1] != labels.shape:
        raise InputError(
            f"kind='instance' needs numeric features for all {len(labels)} examples, "
            f"got {inputs.dtype} of shape {inputs.shape}"
        )
    flipped = np.empty_like(labels)
    for label in np.unique(labels):
        rows = inputs[labels == label].astype(np.float32)
        if not np.isfinite(rows).all():
            raise InputError(f"features must be finite, but those of class {label} are not")
        rows = (rows - rows.mean(axis=0)).reshape(len(rows), -1)
        scores = rows @ rng.standard_normal((rows.shape[1], class_count), np.float32) / (rows.std() or 1)
        scores[:, label] = -np.inf
        flipped[labels == label] = np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
    return flipped


def _validate_transition_matrix(values: ArrayLike) -> np.ndarray:
    matrix = np.asarray(values, np.float64)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"matrix must be square, [true class, observed label], got shape {matrix.shape}")
    if not (matrix >= 0).all() or not np.allclose(matrix.sum(axis=1), 1):
        raise InputError(
            "each row of matrix must contain probabilities that sum to 1, "
            f"got row sums {matrix.sum(axis=1).tolist()!s:.80} and minimum {matrix.min()}"
        )
    return matrix
