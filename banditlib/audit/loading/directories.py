"""Directories of images or of Parquet shards, of which only the training split is read."""

import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from banditlib.audit.loading import dataset, images, limits
from banditlib.audit.loading.labels import read_labels
from banditlib.audit.loading.names import format_names
from banditlib.errors import InputError

_SPLIT = re.compile(
    r"(?i)(?<![a-z])(?:(train)(?:ing)?|(test)(?:ing)?|(val)(?:id|idation)?|(dev|eval))(?:set|data)?(?![a-z])"
)


def list_files(directory: Path, prefix: str = "") -> list[str]:
    """Sorted relative paths, without hidden files and without symbolic links to an ancestor."""
    paths = []
    for entry in (e for e in os.scandir(directory) if not e.name.startswith((".", "__MACOSX"))):
        if not entry.is_dir():
            paths.append(prefix + entry.name)
        elif not any(map(Path(entry).samefile, Path(os.path.abspath(entry)).parents)):
            paths += list_files(Path(entry), f"{prefix}{entry.name}/")
    limits.check(len(paths), limits.MAX_EXAMPLES, "files")
    return sorted(paths)


def _get_split(name: str) -> str:
    return next(("".join(words).lower() for words in reversed(_SPLIT.findall(name))), "")


def select_training_split(names: list[str], notes: list[str]) -> list[str]:
    selected = [name for name in names if _get_split(name) == "train"]
    if not selected and len(set(map(_get_split, names))) > 1:
        raise InputError(f"{format_names(names)} are splits, and none is for training; pass one of them")
    if selected and (others := sorted(set(names) - set(selected))):
        notes.append(f"Only the training split is read. Excluded: {format_names(others, 5)}.")
    return selected or names


def read_image_directory(
    directory: Path, files: list[str], options: dataset.ReadOptions, notes: list[str]
) -> dataset.Dataset:
    """The classes are the first subdirectories that differ, below any that are splits."""
    paths, depth = [name.split("/") for name in files if "/" in name and re.search(images.FILE_NAME, name)], 0
    if not paths:
        raise InputError("the directory has no images in subdirectories; use one subdirectory for each class")
    if others := sorted(set(files) - set(map("/".join, paths))):
        notes.append(f"Skipped as not images in a class's directory: {format_names(others, 5)}.")
    while True:
        names = sorted({path[depth] for path in paths})
        has_splits = len(set(map(_get_split, names)) - {""}) > 1  # a single "train" is a class of vehicles
        if not (has_splits or len(names) == 1) or all(len(path) == depth + 2 for path in paths):
            break
        selected = select_training_split(names, notes)
        paths, depth = [path for path in paths if path[depth] in selected], depth + 1
        if unclassified := ["/".join(path) for path in paths if len(path) == depth + 1]:
            raise InputError(f"{format_names(unclassified, 3)} must be in a class's directory")
    if has_splits and all(map(_get_split, names)):
        raise InputError(
            f"the directories {format_names(names)} are splits, not classes; pass a table of labels"
        )
    notes.append(f"Each directory like {format_names(['/'.join(paths[0][: depth + 1])])} is a class.")
    ids = np.array([os.fsencode("/".join(path)).decode(errors="replace") for path in paths], object)
    labels, classes = read_labels(
        pa.chunked_array([[n.split("/")[depth] for n in ids]]), notes, options.unlabelled
    )
    pictures = images.Pictures(lambda index: directory.joinpath(*paths[index]), ids)
    table = pd.DataFrame(index=range(len(ids)))
    return dataset.Dataset(
        labels, classes, ids, "file", table, pictures=pictures, class_values=pd.Series(classes), notes=notes
    )
