"""The LIBSVM format, and the seven binary data sets of the label correction experiments."""

import bz2
from functools import lru_cache
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from banditlib.data.sources import compute_digest, download, find_data
from banditlib.errors import InputError

LIBSVM_URL = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary"
URLS = {
    "a1a": f"{LIBSVM_URL}/a1a.t",
    "w1a": f"{LIBSVM_URL}/w1a.t",
    "mushrooms": f"{LIBSVM_URL}/mushrooms",
    "ijcnn1": f"{LIBSVM_URL}/ijcnn1.bz2",
    "ad": "https://archive.ics.uci.edu/ml/machine-learning-databases/internet_ads/ad.data",
    "cod-rna": f"{LIBSVM_URL}/cod-rna",
    "covtype": f"{LIBSVM_URL}/covtype.libsvm.binary.bz2",
}

SparseDataset = tuple[sparse.csr_array, np.ndarray]


def parse(content: bytes) -> SparseDataset:
    """Return the features, with index j in column j, and the numeric labels."""
    stream = BytesIO(content)
    try:
        features, labels = load_svmlight_file(stream, zero_based=True)
    except (ValueError, OverflowError) as error:
        line_number = content.count(b"\n", 0, stream.tell() - 1) + 1
        raise InputError(f"line {line_number} is not LIBSVM's 'label index:value ...' ({error})") from None
    return sparse.csr_array(features), labels


def load(name: str) -> SparseDataset:
    """Return features and 0/1 labels from `libsvm/` in `BANDITLIB_DATA` or the cache, or download them."""
    return _read_file(_find_file(name) or download(URLS[name], f"libsvm/{Path(URLS[name]).name}"))


def fingerprint(name: str) -> str | None:
    """Return a digest of the values, independent of compression, or None if there is no local file."""
    return _compute_file_digest(path) if (path := _find_file(name)) else None


def _find_file(name: str) -> Path | None:
    if name not in URLS:
        raise InputError(f"unknown data set {name!r}; choose from {', '.join(URLS)}")
    file_name = Path(URLS[name]).name.removesuffix(".bz2")
    return find_data(f"libsvm/{file_name}") or find_data(f"libsvm/{file_name}.bz2")


@lru_cache(maxsize=2)
def _read_file(path: Path) -> SparseDataset:
    try:
        if path.name.startswith("ad.data"):
            frame = pd.read_csv(path, header=None, na_values="?", skipinitialspace=True).dropna()
            features, labels = frame.iloc[:, :-1].to_numpy(float), frame.iloc[:, -1].to_numpy() == "ad."
        else:
            content = path.read_bytes()
            features, labels = parse(bz2.decompress(content) if path.suffix == ".bz2" else content)
            features = features[:, 1:]  # these files have 1-based indices
    except (OSError, EOFError, ValueError) as error:
        raise InputError(f"cannot read {path} ({error}); replace or delete it") from None
    classes, class_indices = np.unique(labels, return_inverse=True)
    if len(classes) != 2:
        raise InputError(f"{path} must have 2 classes, got {len(classes)}; replace or delete it")
    return sparse.csr_array(features), class_indices


@lru_cache
def _compute_file_digest(path: Path) -> str:
    features, labels = _read_file(path)
    return compute_digest(
        features.data, *(part.astype(np.int64) for part in (features.indices, features.indptr, labels))
    )
