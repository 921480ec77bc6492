"""Which row of the input an answer belongs to: by its id or file name, or else by its content."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, reduce
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.audit.loading import Dataset, columns, images, names, values

MAX_SHOWN_COLUMNS = 100
_MAX_SPAN = 10  # numbers that fill more than one in this many of their range are running numbers
_INDEX_NAME = re.compile(r"(?i)unnamed: |(index|idx|row|__index_level_\d+__)$")


class Row(NamedTuple):
    """A row of one snapshot. Its duplicates are the rows of equal content, and include itself."""

    id: Any  # the hash of its id or else of its running number; without either, its index
    content: Any
    label: Any  # its class name, or ""
    by_content: Any  # its rank among the duplicates, and their number
    by_label: Any  # its rank among those with its label, and a hash of all their labels


class RowIdentity:
    """Describes the rows of `data`, and finds the rows that were described for other versions of it.

    Attributes
    ----------
    snapshot : dict
        What `match_row` needs to know about this version of the input.
    keys : Index of uint64 [n]
        Different for every row of every snapshot.
    """

    def __init__(self, data: Dataset):
        self._data, current = data, _collect_columns(data)
        self._columns = {names.normalize_name(name): column for name, column in current.items()} | current
        self._hash_column, self._sort_rows = cache(self._compute_hashes), cache(self._compute_order)
        self._get_decimals, self._has_order = cache(self._count_decimals), cache(self._compare_order)
        ids = {n: values.to_text(current[n]) for n in (*data.id_columns, "(file)") if n in current}
        ids = {n: text for n, text in ids.items() if len(pc.unique(text)) == len(data)}
        orders = {name: _sort_running_number(name, text) for name, text in ids.items()}
        self._running = [name for name, order in orders.items() if order is not None]
        self.real_ids = [name for name in ids if name not in self._running and _is_id(name, ids[name])]
        self._order: Any = orders[self._running[0]] if self._running else np.arange(len(data))
        id_column = next(iter([*self.real_ids, *self._running]), None)
        groups = [sorted(current.keys() - {*data.ignored_columns, *self._running, id_column, "(file)"})]
        self._rows = self._compute_rows(id_column, groups)
        self.snapshot: dict[str, Any] = {
            "label_column": data.label_name,
            "file": data.path and data.path.name,
            "id_column": id_column,
            "has_real_id": bool(self.real_ids),
            "columns": groups,
            "order": [len(data), hash_bytes(self._rows.content[self._order].tobytes()).hex()],
            "class_samples": self.describe_rows(pd.Series(data.labels).groupby(data.labels).head(3).index),
        }
        rows = join_hashes([self._rows.id, self._rows.content, data.labels.astype(np.uint64)])
        self.snapshot["snapshot"] = hash_bytes(repr(self.snapshot).encode() + rows.tobytes()).hex()
        seed = np.uint64(int(self.snapshot["snapshot"], 16))
        self.keys = pd.Index(pd.util.hash_array(np.arange(len(data), dtype=np.uint64) ^ seed))

    def _compute_rows(self, id_column: str | None, groups: list[list[str]]) -> Row:
        """Every row at once: each field is an array."""
        content = self._hash_content(groups, False)
        labels = np.array([*self._data.classes, ""], object)[self._data.labels]
        labelled = join_hashes([content, label_hashes := pd.util.hash_array(labels)])
        by_content, by_label = self._rank_duplicates(content), self._rank_duplicates(labelled)
        sums = pd.Series(label_hashes).groupby(content, sort=False).transform("sum").to_numpy()
        # Opposite corrections among duplicates cancel, so mixed labels need the whole table to be equal.
        by_label[:, 1] = sums + (by_label[:, 1] < by_content[:, 1]) * labelled.sum()
        return Row(self._hash_column(id_column, False), content, labels, by_content, by_label)

    def _rank_duplicates(self, hashes: np.ndarray) -> np.ndarray:
        """[n, 2]: how many equal hashes precede each by running number, and how many there are."""
        groups = pd.Series(0, self._order).groupby(hashes[self._order], sort=False)
        return (
            pd.concat([groups.cumcount(), groups.transform("size")], axis=1)
            .sort_index()
            .to_numpy(np.uint64, copy=True)
        )

    def describe_rows(self, indices: Any) -> list[Row]:
        return list(map(Row, *(field[indices].tolist() for field in self._rows), strict=True))

    def get_values(self, index: int) -> dict[str, str]:
        """A row's location and its first values, without the ignored columns."""
        data = self._data
        return {data.id_name: str(data.ids[index])} | format_cells(data, index)

    def compute_fingerprints(self, snapshot: dict[str, Any]) -> np.ndarray:
        """uint64 [n], distinct, from the columns of `snapshot` if they remain."""
        groups = [group for group in snapshot["columns"] if self._columns.keys() >= set(group)]
        content = self._hash_content(groups or self.snapshot["columns"], "is_legacy" in snapshot)
        return join_hashes([content, self._rank_duplicates(content)[:, 0]])

    def match_row(
        self, snapshot: dict[str, Any], row: Row, former: dict[str, str]
    ) -> tuple[int | None, list[int]]:
        """The index of `row` if that is certain, or else None; and the indices that it could have.

        `former` is what `get_values` returned for the row.
        """
        id_column, groups = snapshot["id_column"], tuple(map(tuple, snapshot["columns"]))
        header = {name for group in groups for name in group}
        by_id = self._find_rows(((id_column,),), "is_legacy" in snapshot, row.id)
        duplicates = self._find_rows(groups, "is_legacy" in snapshot, row.content)
        is_real = snapshot["has_real_id"] and id_column in self._columns and id_column not in self._running
        if is_real and (by_id or not self._data.pictures):  # a renamed image is found by its content
            is_same_table = len(by_id) == 1 and (self._columns.keys() & header or not header)
            matches = by_id if is_same_table else [index for index in by_id if index in duplicates]
        elif duplicates:
            matches = self._match_duplicate(snapshot, groups, row, duplicates)
        else:  # a spreadsheet saves numbers with the decimals that it displays
            unique = (index for index in by_id if self._rows.by_content[index, 1] == 1)
            matches = [index for index in unique if self._is_rounded(index, former, header)]
        is_edited = snapshot["file"] == self.snapshot["file"] and len(self._data) >= snapshot["order"][0]
        return matches[0] if len(set(matches)) == 1 else None, duplicates or (by_id if is_edited else [])

    def _match_duplicate(
        self, snapshot: dict[str, Any], groups: tuple, row: Row, duplicates: list[int]
    ) -> list[int]:
        """The row by order, if the former rows are still in order; and by label, if no label has changed."""
        if len(duplicates) == row.by_content[1] == 1:
            return duplicates
        by_number, by_index = self._has_order(groups, "is_legacy" in snapshot, *snapshot["order"])
        ordered = duplicates if by_number else sorted(duplicates)
        matches = [ordered[row.by_content[0]]] if by_number or by_index else []
        if int(self._rows.by_label[duplicates[0], 1]) != row.by_label[1]:
            return matches
        # Rows that are equal in every column, ignored and new ones included, are interchangeable.
        same = np.compress(self._rows.label[duplicates] == row.label, duplicates)
        others = (c.take(same) for n, c in self._columns.items() if n not in self._running or n == "(file)")
        counts = (
            len(c.unique() if values.is_scalar(c.type) else set(map(repr, c.to_pylist()))) for c in others
        )
        return [*matches, int(same[row.by_label[0]])] if max(counts, default=1) == 1 else matches

    def _compare_order(self, groups: tuple, is_legacy: bool, count: int, digest: str) -> list[bool]:
        """Whether the first `count` rows have this `digest`: in order of running number, and of index."""
        content = self._hash_content(groups, is_legacy)
        return [hash_bytes(c[:count].tobytes()).hex() == digest for c in (content[self._order], content)]

    def _is_rounded(self, index: int, former: dict[str, str], header: set[str]) -> bool:
        """Whether a row has the `former` values, rounded to the decimals that their whole column has now."""
        current = self.get_values(index)
        if not header <= former.keys() & current.keys():
            return False
        with suppress(KeyError, ValueError):  # a value that is not a number has changed
            return all(
                abs(float(former[name].replace(",", ".")) - float(self._data.table[name][index]))
                <= 0.5000001 * 10 ** -self._get_decimals(name)
                for name in header
                if former[name].lower() != current[name].lower()
            )
        return False

    def _count_decimals(self, name: str) -> int:
        numbers = self._data.table.select_dtypes(float)[name].to_numpy()
        return next((d for d in range(15) if np.array_equal(numbers.round(d), numbers, equal_nan=True)), 15)

    def _find_rows(self, groups: tuple, is_legacy: bool, value: int) -> list[int]:
        """The rows whose columns `groups` have the hash `value`, by running number."""
        hashes, rows = self._sort_rows(groups, is_legacy)
        return rows[
            hashes.searchsorted(np.uint64(value)) : hashes.searchsorted(np.uint64(value), "right")
        ].tolist()

    def _compute_order(self, groups: tuple, is_legacy: bool) -> tuple[np.ndarray, np.ndarray]:
        if not all(name is None or name in self._columns for group in groups for name in group):
            return np.empty(0, np.uint64), np.empty(0, int)
        order = np.argsort(hashes := self._hash_content(groups, is_legacy)[self._order], kind="stable")
        return hashes[order], self._order[order]

    def _hash_content(self, groups: Any, is_legacy: bool) -> np.ndarray:
        return join_hashes(
            join_hashes(self._hash_column(name, is_legacy) for name in group or [None]) for group in groups
        )

    def _compute_hashes(self, name: str | None, is_legacy: bool) -> np.ndarray:
        """Hashes that stay when a spreadsheet saves True as TRUE, 1.10 as 1,1 or 2024-01-31 as 1/31/2024.

        Stored logs depend on these values. Format 2 hashed dates as text.
        """
        if name is None:
            return np.arange(len(self._data), dtype=np.uint64)
        column = self._columns[name]
        if name == "(picture)":
            return pd.util.hash_array(column.to_numpy())
        if not values.is_scalar(column.type):
            arrays = map(np.asarray, column.to_numpy())
            contents = (repr(a.tolist()).encode() if a.dtype == object else a.tobytes() for a in arrays)
            return np.frombuffer(b"".join(map(hash_bytes, contents)), "<u8")
        table, mark = self._data.table, self._data.decimal_mark
        is_parsed = (
            self._data.is_delimited
            and name in table
            and table[name].dtype == float
            and name not in self._data.dates
        )
        numbers = table[name].to_numpy() if is_parsed else values.parse_numbers(column, mark)
        if numbers is None and not is_legacy and (dates := values.parse_dates(column)):
            low, high = np.sort([(times := dates[0]).month, times.day], axis=0)  # either order, to the minute
            numbers = np.asarray(
                (times.year * 1e4 + low * 100 + high) * 1e4 + times.hour * 100 + times.minute
            )
        fraction, exponent = np.frexp(numbers := np.full(len(column), np.nan) if numbers is None else numbers)
        rounded = np.ldexp(np.round(fraction * 2**21), exponent - 21)  # to about six digits
        hashes = pd.util.hash_array(np.where(numbers == np.floor(numbers), numbers, rounded) + 0.0)
        if not (is_text := np.isnan(numbers) | (np.abs(numbers) > 2**53)).any():
            return hashes
        text = (
            pc.utf8_lower(format_as_read(self._data, column.filter(is_text)))
            .dictionary_encode()
            .combine_chunks()
        )
        hashes[is_text] = pd.util.hash_array(np.asarray(text.dictionary, object), categorize=False)[
            text.indices
        ]
        return hashes


def _collect_columns(data: Dataset) -> dict[str, pa.ChunkedArray]:
    """The source's columns without the label, and columns for images, bare vectors and file names."""
    source = zip(data.source_table.column_names, data.source_table, strict=True)
    found = {name: c for name, c in source if name != data.label_name and not images.is_media(c.type)}
    if data.pictures:
        found["(picture)"] = pa.chunked_array([data.pictures.digests], pa.binary())
    elif not found and data.vectors is not None:
        found["(vector)"] = pa.chunked_array([list(data.vectors)])
    if data.id_name == "file":  # without the directory, which is the label
        found["(file)"] = pa.chunked_array([[name.rpartition("/")[2] for name in data.ids]])
    return found


def format_cells(data: Dataset, index: int, extra_names: Sequence[str] = ()) -> dict[str, str]:
    """A row's scalar values as text: of the first columns of `raw_table`, and of `extra_names`."""
    table = data.raw_table
    fields = map(table.field, [*range(min(table.num_columns, MAX_SHOWN_COLUMNS)), *extra_names])
    cells = {field.name: table[field.name][index].as_py() for field in fields if values.is_scalar(field.type)}
    return {name: "" if value is None else str(value) for name, value in cells.items()}


def format_as_read(data: Dataset, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A scalar column as the text that formats 1 and 2 hashed."""
    if data.id_name == "row" and pa.types.is_timestamp(column.type):
        return pc.replace_substring(values.to_text(column), ".000000", "")
    return values.to_text(
        column if data.id_name == "row" or data.path is None else column.cast("large_string")
    )


def hash_bytes(content: bytes) -> bytes:
    return blake2b(content, digest_size=8).digest()


def join_hashes(hashes: Any) -> np.ndarray:
    return reduce(lambda joined, more: pd.util.hash_array(joined * np.uint64(3) + more), hashes)


def _is_id(name: str, text: pa.ChunkedArray) -> bool:
    """Distinct values alone, such as times of day, do not identify a row in another file."""
    is_named = columns.ID_NAME.search(name) or (
        columns.NUMBER_NAME.search(name) and not _INDEX_NAME.match(name)
    )
    return bool(is_named or re.search(images.FILE_NAME, text[0].as_py())) and pc.index(text, "").as_py() < 0


def _sort_running_number(name: str, text: pa.ChunkedArray) -> np.ndarray | None:
    """The row indices in the order of a column like 1, 2, 4 or T-001, T-002; None for other columns."""
    parts = pc.extract_regex(text, r"^(?P<prefix>.*?)(?P<number>\d{1,15})(?:[.,]0+|\D*)$")
    if parts.null_count:
        return None
    prefixes, numbers = (part.combine_chunks() for part in parts.flatten())
    keys = numbers.cast("int64").to_numpy(), prefixes.dictionary_encode().indices.to_numpy()
    groups = pd.Series(keys[0]).groupby(keys[1])
    is_dense = 2 * len(groups.size()) <= len(text) >= (groups.max() - groups.min() + 1.0).sum() / _MAX_SPAN
    return np.lexsort(keys) if is_dense or _INDEX_NAME.match(name) else None
