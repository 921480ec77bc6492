"""Validation and conversion of `LabelCorrector`'s arguments."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from banditlib.data.labels import detach_tensor, encode_labels, to_list
from banditlib.errors import InputError


def validate_features(features: Any, column_names: list[str] | None = None) -> tuple[Any, list[str] | None]:
    """Return a finite matrix (CSR if sparse) and its column names. `column_names` select from a DataFrame."""
    features = features.to_pandas() if hasattr(features, "to_pandas") else detach_tensor(features)
    if isinstance(features, pd.DataFrame):
        names = [str(name) for name in features.columns]
        column_names = column_names or names
        if names != column_names:
            for name in column_names:
                if names.count(name) != 1 or column_names.count(name) != 1:
                    raise InputError(f"features and the training features need exactly one column {name!r}")
            features = features.iloc[:, [names.index(name) for name in column_names]]
    if sparse.issparse(features):
        matrix = sparse.csr_array(features, dtype=np.float64, copy=True)
        matrix.sum_duplicates()
    else:
        try:
            matrix = np.asarray(features)
            matrix = matrix if matrix.dtype == np.float32 else matrix.astype(np.float64, copy=False)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"features must be numbers; encode text and categories first ({error})"
            ) from None
    if matrix.ndim != 2 or matrix.shape[1] == 0:
        raise InputError(f"features must have shape (example_count, feature_count), got {matrix.shape}")
    if not np.isfinite(matrix.data if sparse.issparse(matrix) else matrix).all():
        raise InputError("features contain NaN or infinity; impute or drop the missing values")
    return matrix, column_names


def validate_labels(labels: Any, classes: Any, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's class index, and the sorted classes."""
    if classes is not None:  # repeated, or `require_classes` would reject many distinct values as ids
        classes = encode_labels(2 * to_list(classes, "classes"))[1]
    class_indices, classes = encode_labels(to_list(labels, "labels"), classes)
    if len(class_indices) != row_count:
        raise InputError(f"features has {row_count} rows, but labels has {len(class_indices)} values")
    if class_indices.min() < 0:
        raise InputError(
            f"labels[{class_indices.argmin()}] is missing; every example needs an observed label"
        )
    if np.array(classes).dtype.kind not in "biufU":  # other types could be saved only by pickling
        raise InputError(f"labels must be all strings or all numbers, got {classes[0]!r:.40}")
    return class_indices, np.array(classes)


def validate_answers(indices: Any, true_labels: Any, row_count: int, classes: np.ndarray) -> dict[int, int]:
    """Return the class index for each row index whose answer is not missing."""
    indices = to_list(indices, "indices")
    class_indices = encode_labels(to_list(true_labels, "true_labels"), classes.tolist())[0].tolist()
    if len(indices) != len(class_indices):
        raise InputError(f"indices has {len(indices)} values, but true_labels has {len(class_indices)}")
    answers: dict[int, int] = {}
    for index, class_index in zip(indices, class_indices, strict=True):
        if type(index) is not int or not 0 <= index < row_count:
            raise InputError(f"indices must be integers from 0 to {row_count - 1}, got {index!r}")
        if class_index >= 0 and answers.setdefault(index, class_index) != class_index:
            raise InputError(f"true_labels has two different values for index {index}")
    return answers
