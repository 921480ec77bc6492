"""Encoding a column's values as classes or categories."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from banditlib.audit.loading import limits, names, values
from banditlib.data.labels import require_classes
from banditlib.errors import InputError

_MISSING_LABELS = ("NaN", "#N/A", "?", "NULL", "unlabelled", "unlabeled")
_AMBIGUOUS_LABELS = ("na", "n/a", "nan", "none", "null", "-", "-1", "unknown")  # "nan" is a language code


def encode_column(column: pa.ChunkedArray, normalize: Callable[[str], str]) -> tuple[np.ndarray, list[str]]:
    """Integer codes and sorted names. Values that `normalize` equates take the first's spelling."""
    encoded, spellings = column.dictionary_encode().combine_chunks(), {"": ""}
    texts = [
        spellings.setdefault(normalize(t), t.strip())
        for t in [*values.to_text(encoded.dictionary).to_pylist(), ""]
    ]
    indices = encoded.indices.cast(pa.int64()).fill_null(len(texts) - 1).to_numpy()
    present = sorted({texts[index] for index in np.flatnonzero(np.bincount(indices))}, key=_get_sort_key)
    codes = {name: code for code, name in enumerate(present)}
    return np.array([codes.get(name, 0) for name in texts], np.int64)[indices], present


def _get_sort_key(name: str) -> tuple[bool, float, str, str]:
    return name != "", float(name) if re.fullmatch(r"[+-]?\d+(\.0)?", name) else np.inf, name.casefold(), name


def read_labels(
    column: pa.ChunkedArray, notes: list[str], unlabelled: Sequence[str] = ()
) -> tuple[np.ndarray, list[str]]:
    """Each label's index in the class names, or -1; and the class names."""
    if len(column) == 0 or not values.is_scalar(column.type):
        cause = f"labels of type {column.type}" if len(column) else "no examples"
        raise InputError(f"the input has {cause}; each example needs one label, a name or an integer")
    is_numeric = values.parse_numbers(column[:1000], ".") is not None
    missing = {*_MISSING_LABELS, *unlabelled, "nan" if is_numeric else ""}

    def normalize_label(text: str) -> str:  # 3, +3 and 3.0 are one class, but 003 and 3,000 are others
        name = re.sub(r"^\+?(-?\d+)([.,]00?)?$", r"\1", names.normalize_text(text))
        return "" if name in missing else name

    labels, classes = encode_column(column, normalize_label)
    labels, classes = (labels - 1, classes[1:]) if classes[0] == "" else (labels, classes)
    counts, normalized = np.bincount(labels + 1)[1:], list(map(normalize_label, classes))
    limits.check(len(require_classes(classes, int(counts.sum()))), limits.MAX_CLASSES, "classes")
    remarks = {
        "Classes with similar names are kept apart: {}.": names.find_similar_pair(classes),
        "Read as classes: {}. If one means 'no label', pass it to --unlabelled.": [
            name for name in normalized if name.lower() in _AMBIGUOUS_LABELS and normalized != ["-1", "1"]
        ],
        "Classes with a single example, perhaps typos: {}.": [
            classes[k] for k in np.flatnonzero(counts == 1)
        ],
    }
    notes += [template.format(names.format_names(listed)) for template, listed in remarks.items() if listed]
    return labels, classes
