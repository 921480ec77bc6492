"""Assigning a role to each column of a table, and converting the features."""

import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.audit.loading import images, limits, names, values
from banditlib.audit.loading.dataset import Dataset, RawTable, ReadOptions
from banditlib.audit.loading.labels import encode_column, read_labels
from banditlib.errors import InputError

MAX_CATEGORIES = 100
OTHER_CATEGORY = "(all others)"
ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_]|(user|customer|client|patient|subject|sample|order|item|row)id$"
    r"|^(index|idx|row|__index_level_\d+__)$)|[a-z]I[Dd]$"
)
NUMBER_NAME = re.compile(r"(?i)^unnamed: |(^|[\W_])(no|nr|number|key)\.?$")  # an id if it has no repeats
_PROSE = re.compile(r"\s*(\S+\s+){3}\S|.*[\u0e00-\u0e7f\u3040-\u9fff]{6}")  # Thai and CJK have no spaces
_LABEL_STUDIO_METADATA = ("annotation_id", "annotator", "lead_time", "created_at", "updated_at", "agreement")


class Role(StrEnum):
    """The values are the wording of the notes. Any other column has the reason for its exclusion instead."""

    NUMBERS = "Numbers"
    CATEGORIES = "Categories"
    TEXT = "Text"
    DATES = "Dates"
    VECTORS = "Vectors"
    IMAGES = "Images"
    IDS = "Excluded as ids"
    IGNORED = "Ignored"


def check_finite(
    array: np.ndarray, ids: np.ndarray, id_name: str, column: str = "", allow_nan: bool = False
) -> None:
    """Raise for values that float32 cannot represent."""
    limit = np.finfo(np.float32).max
    low, high = (np.fmin, np.fmax) if allow_nan else (np.minimum, np.maximum)
    if not -limit <= low.reduce(array, None) <= high.reduce(array, None) <= limit:
        index = np.argwhere(np.abs(array) > limit if allow_nan else ~(np.abs(array) <= limit))[0][0]
        location = f"{id_name} {ids[index]}" + (f", column {column!r}" if column else "")
        raise InputError(f"{location} has a value that is infinite, too large or not a number; replace it")


def make_labelled_dataset(raw: RawTable, options: ReadOptions, directory: Path, notes: list[str]) -> Dataset:
    """Convert a table with a label column. Relative paths of images start from `directory`."""
    header, notes = raw.table.column_names, [*notes, *raw.notes]
    label = names.find_column(header, raw.label if raw.id_name == "row" else options.label or raw.label)
    column = raw.table[label]
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):  # as annotation tools export it
        if len(rows := np.flatnonzero(np.asarray(pc.list_value_length(column)) > 1)):
            listed = names.format_names(column[rows[0]].as_py())
            raise InputError(
                f"{raw.id_name} {raw.ids[rows[0]]} has the labels {listed}; each example needs one"
            )
        column = pc.list_element(pc.list_slice(column, 0, 1, return_fixed_size_list=True), 0)
    labels, classes = read_labels(column, notes, options.unlabelled)
    metadata = (
        set(_LABEL_STUDIO_METADATA) & set(header) if set(_LABEL_STUDIO_METADATA[:3]) <= set(header) else []
    )
    requested = {
        Role.CATEGORIES: options.categorical,
        Role.TEXT: options.text,
        Role.IGNORED: [*options.ignore, *metadata],
    }
    roles = {names.find_column(header, name): role for role, listed in requested.items() for name in listed}
    reader = TableReader(raw, label, roles, options.decimal, directory, notes)
    class_values = None if raw.delimiter else column.take(find_class_rows(labels)).to_pandas()
    return reader.make_dataset(labels, classes, class_values)


def find_class_rows(labels: np.ndarray) -> np.ndarray:
    """The index of each class's first row."""
    rows = np.zeros(labels.max() + 2, int)
    rows[labels[::-1]] = np.arange(len(labels))[::-1]
    return rows[:-1]


class TableReader:
    """Converts the columns other than `label`, inferring the role of those that are not in `roles`.

    Each `_read` method returns a column's role, and its values if it is a feature.
    """

    def __init__(
        self,
        raw: RawTable,
        label: str,
        roles: dict[str, Role],
        decimal: str | None,
        directory: Path,
        notes: list[str],
    ):
        limits.check(len(raw.ids), limits.MAX_EXAMPLES, "examples")
        self._raw = raw
        self._label = label
        self._roles = roles
        self._directory = directory
        self._notes = notes
        self._columns = {n: c for n, c in zip(raw.table.column_names, raw.table, strict=True) if n != label}
        inferred = {name: column for name, column in self._columns.items() if name not in roles}
        media = (
            (n, images.read_embedded_images(c, directory))
            for n, c in inferred.items()
            if images.is_media(c.type)
        )
        embedded: tuple[str, images.Pictures | None] = next((pair for pair in media if pair[1]), ("", None))
        self._embedded_name, self._pictures = embedded
        strings = (
            n
            for n, c in inferred.items()
            if raw.delimiter is not None and c.type in (pa.string(), pa.large_string())
        )
        samples = {name: values.sample_cells(inferred[name]) for name in strings if not ID_NAME.search(name)}
        # In a typed source, a string with a leading zero is a code.
        samples = {
            n: s for n, s in samples.items() if raw.delimiter or not re.search(r"(?m)^0\d", "\n".join(s))
        }
        marks = {name: values.find_decimal_marks(cells) for name, cells in samples.items()}
        self._mark = decimal or values.infer_decimal_mark(samples, marks, raw.delimiter or "")
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            parsed = pool.map(
                lambda name: values.parse_numbers(inferred[name], self._mark, marks[name]), marks
            )
        self._parsed = dict(zip(marks, parsed, strict=True))

    def make_dataset(self, labels: np.ndarray, classes: list[str], class_values: pd.Series | None) -> Dataset:
        results, by_role = {n: self._read_column(n, c) for n, c in self._columns.items()}, defaultdict(list)
        for name, (role, _) in results.items():
            by_role[role].append(name)
        summary = [f"{role}: {names.format_names(listed, 40)}." for role, listed in by_role.items()]
        vectors = [results.pop(name)[1] for name in by_role[Role.VECTORS]]
        features = {name: feature for name, (_, feature) in results.items() if feature is not None}
        if not (features or vectors or self._pictures):
            raise InputError(" ".join(["no column is usable as a feature (see --text).", *summary]))
        ids = [name for name in by_role[Role.IMAGES] + by_role[Role.IDS] if name != self._embedded_name]
        return Dataset(
            labels,
            classes,
            self._raw.ids,
            self._raw.id_name,
            pd.DataFrame(features, pd.RangeIndex(len(labels)), copy=False),
            vectors=np.hstack(vectors, dtype=np.float32) if vectors else None,
            pictures=self._pictures,
            class_values=class_values,
            source_table=self._raw.table,
            label_name=self._label or "label",
            ignored_columns=tuple(by_role[Role.IGNORED]),
            id_columns=tuple(sorted(ids, key=lambda name: name.startswith(("Unnamed", "__index")))),
            dates=tuple(by_role[Role.DATES]),
            is_delimited=bool(self._raw.delimiter),
            decimal_mark=self._mark,
            notes=[*self._notes, f"Label: {self._label!r}.", *summary],
        )

    def _read_column(self, name: str, column: pa.ChunkedArray) -> tuple[str, Any]:
        if pa.types.is_duration(column.type):
            column = pa.chunked_array([column.to_pandas().dt.total_seconds()])
        if (role := self._roles.get(name)) == Role.NUMBERS:
            numbers = values.parse_numbers(column, self._mark)
            return role, np.full(len(column), np.nan) if numbers is None else numbers
        if role:
            return (role, None) if role == Role.IGNORED else self._read_strings(name, column, role)
        if self._embedded_name:  # the hub's other columns are mostly further labels
            return Role.IMAGES if name == self._embedded_name else "Excluded beside images", None
        if not values.is_scalar(column.type):
            return self._read_vectors(name, column)
        numbers = self._parsed[name] if name in self._parsed else values.parse_numbers(column, self._mark, "")
        if (
            numbers is not None
            and not ID_NAME.search(name)
            and self._is_parsed(name, column, numbers, "numbers")
        ):
            check_finite(numbers, self._raw.ids, self._raw.id_name, name, allow_nan=True)
            is_distinct = all(
                np.all(v == np.floor(v)) and pd.Index(v).is_unique for v in (numbers[:200], numbers)
            )
            is_id = is_distinct and (NUMBER_NAME.search(name) or np.ptp(numbers) + 1 == len(numbers) >= 20)
            return (Role.IDS, None) if is_id else (Role.NUMBERS, numbers)
        return self._read_other(name, column, values.sample_cells(column))

    def _is_parsed(self, name: str, column: pa.ChunkedArray, numbers: np.ndarray, noun: str) -> bool:
        """False for an empty column, and for integers among many other values, such as 2, 4 and 5more."""
        rows = np.flatnonzero(np.isnan(numbers))
        others = (
            rows[~values.match_pattern(values.to_text(column.take(rows)), values.MISSING)]
            if len(rows)
            else rows
        )
        is_parsed = len(others) < len(column) / (4 if noun == "dates" else 50) or (
            noun == "numbers" and np.any(numbers % 1 > 0)
        )
        if len(others):
            self._notes.append(
                f"Column {name!r} has cells that are not {noun} ({len(others):,}), like "
                f"{names.format_names(column.take(others[:1]))} in {self._raw.id_name} "
                f"{self._raw.ids[others[0]]}; "
                + ("they count as missing." if is_parsed else "it is read as codes.")
            )
        return bool(is_parsed) and len(rows) < len(column)

    def _read_other(self, name: str, column: pa.ChunkedArray, sample: list[str]) -> tuple[str, Any]:
        if sample and not self._pictures and all(re.search(images.FILE_NAME, cell) for cell in sample):
            paths = values.to_text(column).to_numpy()
            self._pictures = images.read_named_images(
                paths, sample[:: len(sample) // 20 + 1], self._directory
            )
            return (
                Role.IMAGES if self._pictures else "Excluded as names of missing images",
                None,
            )
        if sample and ID_NAME.search(name):
            return Role.IDS, None
        if dates := values.parse_dates(column):
            days = ((dates[0] - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy()
            if not dates[1]:
                return "Excluded as dates whose order of day and month is ambiguous (write 2024-01-31)", None
            if self._is_parsed(name, column, days, "dates"):
                return Role.DATES, days
        if sum(bool(_PROSE.match(cell)) for cell in set(sample)) > min(len(sample) / 2, 75):
            return self._read_strings(name, column, Role.TEXT)
        encoded = column.dictionary_encode().combine_chunks()
        if not sample or (len(encoded.dictionary) == 1 and not encoded.null_count):
            return "Excluded as empty or constant", None
        if (count := len(encoded.dictionary)) <= 20 or 2 * count <= np.count_nonzero(
            pc.not_equal(values.to_text(column), "")
        ):
            return self._read_strings(name, pa.chunked_array([encoded]), Role.CATEGORIES)
        is_code = all(re.fullmatch("[!-~]+", cell) for cell in sample) and name.lower() not in (
            "text",
            "word",
            "name",
        )
        return (Role.IDS, None) if is_code else self._read_strings(name, column, Role.TEXT)

    def _read_strings(self, name: str, column: pa.ChunkedArray, role: Role) -> tuple[str, Any]:
        if role == Role.TEXT:
            return role, pd.arrays.ArrowStringArray(values.to_text(column))
        codes, spellings = encode_column(column, _normalize_category)
        categories = list(map(_normalize_category, spellings))
        if pair := names.find_similar_pair(categories):
            self._notes.append(
                f"Similar values of column {name!r} are kept apart: {names.format_names(pair)}."
            )
        if len(categories) > MAX_CATEGORIES:
            self._notes.append(f"All but the {MAX_CATEGORIES} most frequent values of {name!r} count as one.")
            ranking = np.argsort(-np.bincount(codes), kind="stable")
            codes = np.minimum(np.argsort(ranking), MAX_CATEGORIES)[codes]
            categories = [*(categories[code] for code in ranking[:MAX_CATEGORIES]), OTHER_CATEGORY]
        return role, pd.Categorical.from_codes(codes, categories, validate=False)

    def _read_vectors(self, name: str, column: pa.ChunkedArray) -> tuple[str, Any]:
        has_floats = hasattr(column.type, "value_type") and pa.types.is_floating(column.type.value_type)
        if (
            not has_floats
            or len(lengths := pc.list_value_length(column).unique()) != 1
            or not lengths[0].as_py()
        ):
            return "Excluded as neither single values nor vectors of one length", None
        vectors = pc.list_flatten(column).to_numpy().reshape(len(column), -1)
        check_finite(vectors, self._raw.ids, self._raw.id_name, name)
        return Role.VECTORS, vectors


def _normalize_category(text: str) -> str:
    return text.lower() if text.lower() in ("true", "false") else names.normalize_text(text)
