"""Numeric sources: arrays, NumPy archives, LIBSVM files and the built-in data sets."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
lazy from sklearn.datasets import load_digits  # scikit-learn takes a second to import

from banditlib.audit.loading import columns, limits, names
from banditlib.audit.loading.dataset import Dataset, ReadOptions
from banditlib.audit.loading.images import Pictures, scale_to_uint8
from banditlib.audit.loading.labels import read_labels
from banditlib.data import cifar
from banditlib.errors import InputError
lazy from banditlib.data.libsvm import parse

MAX_SPARSE_FEATURES = 4096
LIBSVM_START = re.compile(rb"(\s*#.*\n)*\s*([-+\d.,]+\s+)+(qid|\d+):")
_DEFAULT_INPUT_NAMES = ("x", "inputs", "features", "images", "data")


def make_array_dataset(
    inputs: np.ndarray, label_names: object, notes: list[str], unlabelled: Sequence[str] = ()
) -> Dataset:
    """Convert `inputs` [n, ...] and `label_names` [n], which may be None. Images are recognised by shape."""
    if inputs.dtype.kind not in "biuf" or inputs.size == 0:
        raise InputError(f"the inputs must be real numbers, not {inputs.dtype} of shape {inputs.shape}")
    ids, images = np.arange(len(inputs)), _reshape_to_images(inputs)
    limits.check_inputs(
        len(ids), inputs[0].size * (1 if images is not None and images.dtype == np.uint8 else 4)
    )
    columns.check_finite(inputs, ids, "index")
    labels, classes = (
        (np.full(len(ids), -1), [])
        if label_names is None
        else read_labels(pa.chunked_array([label_names]), notes, unlabelled)
    )
    data = Dataset(labels, classes, ids, "index", pd.DataFrame(index=range(len(ids))), notes=notes)
    if images is None:
        return replace(data, vectors=inputs.reshape(len(ids), -1).astype(np.float32, copy=False))
    notes.append(f"Arrays of shape {inputs.shape[1:]} are read as images.")
    pixels = images if images.dtype == np.uint8 else scale_to_uint8(images)
    return replace(data, pictures=Pictures(pixels.__getitem__, ids))


def _reshape_to_images(inputs: np.ndarray) -> np.ndarray | None:
    if inputs.ndim == 4 and inputs.shape[1] in (1, 3, 4):
        inputs = inputs.transpose(0, 2, 3, 1)
    if inputs.ndim == 4 and inputs.shape[3] == 1:
        inputs = inputs[..., 0]
    is_image = inputs.ndim >= 3 and inputs.shape[3:] in ((), (3,), (4,)) and min(inputs.shape[1:3]) >= 8
    return inputs if is_image else None


def read_npz(path: Path, options: ReadOptions) -> Dataset:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        assert archive.zip is not None
        limits.check(sum(part.file_size for part in archive.zip.infolist()), limits.MAX_ARRAY_BYTES, "bytes")
        label = names.find_column(archive.files, options.label, "array")
        others = [name for name in archive.files if name != label]
        paired = re.sub(r"(?i)^y(?=_|$)|(?<=_)y$", "x", label).replace("labels", "images")  # as in x_train
        found = [
            name for default in (paired, *_DEFAULT_INPUT_NAMES) for name in names.match_names(others, default)
        ]
        if not (found := found or (others if len(others) == 1 else [])):
            raise InputError(
                f"save the inputs under the name 'x'; the arrays are {names.format_names(archive.files)}"
            )
        # NumPy raises a ValueError for an array of Python objects, which it would have to unpickle.
        values, inputs = np.asarray(archive[label]), np.asarray(archive[found[0]])
    if values.shape not in (inputs.shape[:1], (*inputs.shape[:1], 1)) or inputs.ndim == 0:
        raise InputError(f"{found[0]!r} has shape {inputs.shape} and {label!r} {values.shape}, not [n]")
    notes = [f"Label: {label!r}. Inputs: {found[0]!r}."]
    data = make_array_dataset(inputs, values.ravel().astype(str), notes, options.unlabelled)
    return replace(
        data, label_name=label, class_values=pd.Series(data.classes) if values.dtype.kind in "US" else None
    )


def read_libsvm(content: bytes, options: ReadOptions) -> Dataset:
    lines = {
        n: text for n, line in enumerate(content.splitlines(), 1) if (text := line.partition(b"#")[0].strip())
    }
    ids, (matrix, _) = np.array(list(lines)), parse(b"\n".join(content.splitlines()))
    notes = ["Read as LIBSVM."]
    used, counts = np.unique(matrix.indices, return_counts=True)
    if len(used) > MAX_SPARSE_FEATURES:
        notes.append(f"Of {len(used):,} features, the {MAX_SPARSE_FEATURES:,} most frequent are used.")
        used = np.sort(used[np.argsort(-counts, kind="stable")[:MAX_SPARSE_FEATURES]])
    limits.check_inputs(len(ids), 4 * len(used))
    columns.check_finite(inputs := matrix[:, used].astype(np.float32).toarray(), ids, "line")
    labels = [line.split(None, 1)[0].decode() for line in lines.values()]
    features = [line[len(label) :].decode() for label, line in zip(labels, lines.values(), strict=True)]
    data = make_array_dataset(inputs, labels, notes, options.unlabelled)
    return replace(data, ids=ids, id_name="line", source_table=pa.table({"features": features}))


def load_builtin(name: str) -> Dataset:
    """The training images of "cifar10", downloaded on first use, or scikit-learn's "digits" as vectors."""
    if name == "cifar10":
        images, labels = cifar.load_cifar10()
        return make_array_dataset(images, [cifar.CLASSES[label] for label in labels], [])
    digits = load_digits()
    return replace(
        make_array_dataset(digits.data, digits.target, []), preview_images=255 - scale_to_uint8(digits.images)
    )
