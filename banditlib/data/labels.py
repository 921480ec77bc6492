"""Encoding of labels as class indices."""

from typing import Any

import numpy as np
import pandas as pd

from banditlib.errors import InputError


def to_list(values: Any, name: str) -> list[Any]:
    """Convert the argument `name` to a list of Python scalars. A scalar becomes a list of length 1."""
    array = np.array(detach_tensor(values), object, ndmin=1)
    if array.ndim > 1 or any(isinstance(item, list | tuple | set | dict | np.ndarray) for item in array):
        raise InputError(f"{name} must be one-dimensional, with one value for each example")
    return [item.item() if hasattr(item, "item") else item for item in array]


def detach_tensor(values: Any) -> Any:
    """Convert a tensor to an array without importing torch, and return other values unchanged."""
    return values.detach().cpu().numpy() if hasattr(values, "detach") else values


def encode_labels(labels: list[Any], classes: list[Any] | None = None) -> tuple[np.ndarray, list[Any]]:
    """Return each label's index in `classes`, and `classes`: by default the sorted distinct labels.

    None, NaN and "" are missing values, and get index -1.
    """
    names = [name for name in dict.fromkeys(labels) if not (pd.isna(name) or name == "")]
    if classes is None:
        try:
            classes = require_classes(sorted(names), len(labels))
        except TypeError:
            types = sorted({type(name).__name__ for name in names})
            raise InputError(f"labels must be all strings or all numbers, got the types {types}") from None
    class_indices = {name: index for index, name in enumerate(classes)}
    if unknown := [name for name in names if name not in class_indices]:
        known = ", ".join(map(repr, classes[:20])) + (", ..." if len(classes) > 20 else "")
        raise InputError(f"{unknown[0]!r} is not one of the classes ({known}); pass classes= to add it")
    return np.array([class_indices.get(label, -1) for label in labels], np.int64), classes


def require_classes(classes: list[Any], example_count: int) -> list[Any]:
    """Return `classes`, or raise `InputError` if there are fewer than 2 or too many for `example_count`."""
    if len(classes) < 2:
        raise InputError(
            f"at least two classes are needed, but the labels contain only {classes or 'missing values'}"
        )
    if len(classes) > max(20, example_count / 2):
        raise InputError(
            f"{example_count:,} examples have {len(classes):,} distinct labels, such as {classes[0]!r:.40}; "
            "labels must be classes, not ids or measurements"
        )
    return classes
