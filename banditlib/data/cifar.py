"""CIFAR-10 (Krizhevsky, 2009) and its crowd-sourced labels, CIFAR-10N (Wei et al., 2022)."""

import io
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from filelock import FileLock

from banditlib.data.sources import compute_digest, download, find_data, get_cache_directory
from banditlib.errors import InputError

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
HUMAN_LABELS = ("aggre_label", "random_label1", "random_label2", "random_label3", "worse_label")
HUMAN_FILE = "CIFAR-10_human.pt"
HUMAN_LABELS_URL = f"https://github.com/UCSC-REAL/cifar-10-100n/raw/main/data/{HUMAN_FILE}"
ARCHIVE, EXTRACTED_DIRECTORY = "cifar-10-python.tar.gz", "cifar-10-batches-py"
ORIGINAL = "original"  # the fingerprint of the official archive, whose checksum torchvision verifies


def fingerprint() -> str | None:
    """Return the fingerprint of the local CIFAR-10, or None if there is none."""
    if directory := _find_parquet_directory():
        return _compute_parquet_digest(directory)
    return ORIGINAL if find_data(EXTRACTED_DIRECTORY) or find_data(ARCHIVE) else None


def load_cifar10(split: str = "train", count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the first `count` images of "train" or "test", uint8 (n, 32, 32, 3), and their labels.

    Reads `cifar10*/{train,test}.parquet` under `BANDITLIB_DATA` if they exist, else torchvision's download.
    """
    if directory := _find_parquet_directory():
        from PIL import Image

        table = pq.read_table(directory / f"{split}.parquet", columns=["img", "label"]).slice(0, count)
        encoded = table["img"].combine_chunks().field("bytes").to_pylist()
        images = np.stack([np.asarray(Image.open(io.BytesIO(image))) for image in encoded])
        return images, table["label"].to_numpy().astype(np.int64)

    from torchvision.datasets import CIFAR10, utils

    with FileLock(get_cache_directory() / f"{ARCHIVE}.lock"):  # a grid's workers load concurrently
        if not find_data(EXTRACTED_DIRECTORY):
            archive = find_data(ARCHIVE) or download(CIFAR10.url, ARCHIVE, f"md5:{CIFAR10.tgz_md5}")
            if not utils.check_integrity(archive, CIFAR10.tgz_md5):
                raise InputError(
                    f"{archive} does not have CIFAR-10's checksum; delete it to download it again"
                )
            utils.extract_archive(archive, get_cache_directory())
    directory = find_data(EXTRACTED_DIRECTORY) or get_cache_directory() / EXTRACTED_DIRECTORY
    try:  # torchvision unpickles the files, but only after matching their checksums
        data = CIFAR10(directory.parent, train=split == "train")
    except RuntimeError as error:
        raise InputError(f"{directory} is incomplete or corrupt; delete it to extract it again") from error
    return data.data[:count], np.array(data.targets[:count], np.int64)


def load_human_labels(name: str, true_labels: np.ndarray) -> np.ndarray:
    """Return CIFAR-10N's label set `name` for the first training images, given their `true_labels`."""
    if name not in HUMAN_LABELS:
        raise InputError(f"the CIFAR-10N label set must be one of {', '.join(HUMAN_LABELS)}, got {name!r}")
    directory = _find_parquet_directory()
    if directory and name in pq.read_schema(directory / "train.parquet").names:
        table = pq.read_table(directory / "train.parquet", columns=["label", name])
        clean_labels, human_labels = table["label"].to_numpy(), table[name].to_numpy()
    else:
        columns = _read_human_file(find_data(f"**/{HUMAN_FILE}") or download(HUMAN_LABELS_URL, HUMAN_FILE))
        clean_labels, human_labels = columns["clean_label"], columns[name]
    if not np.array_equal(clean_labels[: len(true_labels)], true_labels):
        raise InputError(
            "the CIFAR-10 images are not in torchvision's order, which CIFAR-10N's labels follow"
        )
    return human_labels[: len(true_labels)].astype(np.int64)


def _find_parquet_directory() -> Path | None:
    path = find_data("cifar10*/train.parquet")
    if path and not path.with_name("test.parquet").is_file():
        raise InputError(f"{path.parent} has train.parquet but no test.parquet")
    return path.parent if path else None


@cache
def _compute_parquet_digest(directory: Path) -> str:
    return compute_digest(*((directory / f"{split}.parquet").read_bytes() for split in ("train", "test")))


def _read_human_file(path: Path) -> dict[str, np.ndarray]:
    import torch

    reconstruct = (np.empty(0).__reduce__()[0], "numpy.core.multiarray._reconstruct")
    try:
        with torch.serialization.safe_globals([np.ndarray, np.dtype, np.dtypes.Int64DType, reconstruct]):  # type: ignore[list-item]
            return torch.load(path, weights_only=True)
    except Exception as error:  # a corrupt archive raises many exception types
        raise InputError(
            f"{path} is not CIFAR-10N's label file; delete it, or replace it by {HUMAN_LABELS_URL}"
        ) from error
