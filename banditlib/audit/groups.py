"""Which rows are not independent: duplicates, and rows that share an id. Such rows stay in one fold."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from banditlib.audit import duplicates
from banditlib.audit.encoders import join_texts
from banditlib.audit.features import Inputs
from banditlib.audit.loading import Dataset
from banditlib.data.labels import to_list
from banditlib.errors import InputError

_MAX_GROUP_FRACTION = 0.2  # of the rows: one fold of five


class Groups(NamedTuple):
    """Partitions of the rows, each as indices of shape (n,)."""

    fold_groups: np.ndarray  # rows with one value stay in one fold
    copy_sets: np.ndarray  # rows with one value are represented by one of them in training
    conflict_sets: np.ndarray  # rows with one value should have one label
    notes: list[str]

    def select_representatives(self, labels: np.ndarray, seed: int) -> np.ndarray:
        """Return one random row of each of `copy_sets`, by set index; a labelled one if there is any."""
        order = np.random.default_rng(seed).permutation(len(labels))
        order = order[np.argsort(labels[order] < 0, kind="stable")]
        return order[np.unique(self.copy_sets[order], return_index=True)[1]]


def read_groups(data: Dataset, groups: Any) -> pd.Series | None:
    """Return the values of the option `groups`: a column of `data`, or one value per row.

    Raises
    ------
    InputError
        If there is no such column, the length differs from that of `data`, or there is only one group.
    """
    if groups is None:
        return None
    is_name = isinstance(groups, str | int)
    values = data.get_column(groups) if is_name else pd.Series(to_list(groups, "groups"), name="groups")
    if len(values) != len(data):
        raise InputError(f"groups has {len(values):,} values, but there are {len(data):,} examples")
    if is_name and values.name == data.label_name:
        raise InputError(f"groups={groups!r} is the label column; name a column of ids")
    if _encode_ids(values)[data.labels >= 0].var() == 0:
        raise InputError(f"{values.name!r} puts all labelled rows in one group; at least 2 are needed")
    return values


def find_groups(data: Dataset, inputs: Inputs, group_values: pd.Series | None, seed: int) -> Groups:
    """Find the duplicates in `inputs`, and join them with the ids.

    Parameters
    ----------
    data : Dataset
        Its repeated id columns form groups, unless `group_values` is given.
    inputs : Inputs
        The features of `data`.
    group_values : Series or None
        The result of `read_groups`.
    seed : int
        Seeds the neighbor search.
    """
    table, labels, notes = inputs.table, data.labels, list[str]()
    content = duplicates.hash_texts(join_texts(data)) if inputs.embeds_only_text else inputs.embedding
    blocks = [block for block in (table, content) if block.size]
    if not blocks:
        rows = np.arange(len(data))
        return Groups(rows, rows, rows, notes)
    if len(blocks) == 2:
        blocks = [block / np.sqrt(block.var(axis=0).sum() + 1e-12) for block in blocks]
    found = duplicates.find_duplicates(np.hstack(blocks), labels, bool(table.size), seed)
    copy_sets, conflict_sets = found.near, found.exact if table.size else found.near
    fold_groups, candidates = copy_sets, [found.similar]
    if len(blocks) == 2:  # a text or an image is also a copy if the other columns of its row differ
        found = duplicates.find_duplicates(content, labels, False, seed)
        candidates.append(found.similar)
        conflict_sets = found.near if _allows_validation(found.near, labels) else conflict_sets
    if duplicate_count := len(data) - 1 - conflict_sets.max():
        notes.append(f"Rows that duplicate another row, and share its fold: {duplicate_count:,}.")

    if group_values is not None:
        fold_groups = _encode_ids(group_values)
        notes.append(f"Rows with the same {group_values.name!r} share a fold.")
        candidates.insert(0, copy_sets)
    for name in data.id_columns if group_values is None else ():
        if (ids := _encode_ids(data.get_column(name))).max() < len(data) - 1:
            if _allows_validation(merged := duplicates.merge_partitions(fold_groups, ids), labels):
                fold_groups = merged
                notes.append(f"Rows with the same {name!r} share a fold.")
            else:
                notes.append(f"{name!r} repeats, but its groups are too large for folds; see --group.")
    for sets in candidates:
        if _allows_validation(merged := duplicates.merge_partitions(fold_groups, sets), labels):
            fold_groups = merged
    return Groups(fold_groups, copy_sets, conflict_sets, notes)


def find_conflicts(sets: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Return the positions of each of `sets` whose `labels` differ. Missing labels are ignored."""
    by_set = pd.Series(labels).where(labels >= 0).groupby(sets)
    rows = np.flatnonzero(by_set.transform("min") < by_set.transform("max"))
    return [rows[members] for members in pd.Series(rows).groupby(sets[rows]).indices.values()]


def _encode_ids(values: pd.Series) -> np.ndarray:
    """Return group indices. A row with a missing or empty id is a group of its own."""
    codes = pd.factorize(values.mask(values.isin([""])))[0]
    return pd.factorize(np.where(codes < 0, -1 - np.arange(len(codes)), codes))[0]


def _allows_validation(groups: np.ndarray, labels: np.ndarray) -> bool:
    """Whether every group fits into a fold, and holding one out seldom removes most of a class."""
    fits_into_fold = np.bincount(groups).max() <= _MAX_GROUP_FRACTION * len(groups)
    return bool(fits_into_fold and np.mean(duplicates.compute_class_fractions(groups, labels) > 0.5) <= 0.1)
