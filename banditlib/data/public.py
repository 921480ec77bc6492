"""The image data sets of the experiments, by name."""

from functools import lru_cache

import numpy as np

from banditlib.data import cifar
from banditlib.data.sources import compute_digest


@lru_cache(1)
def load_digit_images() -> tuple[np.ndarray, np.ndarray]:
    """Return scikit-learn's digits in a fixed shuffled order: pixels (1797, 64) from 0 to 1, and labels."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    order = np.random.RandomState(0).permutation(len(labels))
    return (pixels[order] / 16).astype(np.float32), labels[order].astype(np.int64)


def fingerprint(dataset: str) -> str | None:
    """Return the fingerprint of "digits" or the local CIFAR-10, or None if that is not downloaded."""
    return compute_digest(*load_digit_images()) if dataset == "digits" else cifar.fingerprint()
