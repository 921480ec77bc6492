"""What the readers take and return: `ReadOptions`, `RawTable` and `Dataset`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from banditlib.audit.loading import images, limits, names, values
from banditlib.data.labels import encode_labels, to_list


class ReadOptions(NamedTuple):
    """The parameters of `load_dataset`."""

    label: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    text: Sequence[str] = ()
    unlabelled: Sequence[str] = ()


class RawTable(NamedTuple):
    """A source's columns, with the source's types."""

    table: pa.Table
    ids: np.ndarray  # each row's location in the source
    id_name: str = "index"
    delimiter: str | None = None  # "" for Excel and JSON; None for sources whose strings are never numbers
    label: str | None = None  # the label column, if the reader determined it
    notes: Sequence[str] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Examples and their labels, in the order of their source. `load_dataset` creates one."""

    labels: np.ndarray  # int64 [n], indices into `classes`; -1 where there is no label
    classes: list[str]
    ids: np.ndarray  # [n], each example's location in the source
    id_name: str  # what `ids` are: "row", "line", "index" or "file"
    table: pd.DataFrame  # the features: float64 with NaN for missing values, categories, and free text
    vectors: np.ndarray | None = None  # float32 [n, d]
    pictures: images.Pictures | None = None
    preview_images: np.ndarray | None = None  # uint8 [n, height, width], only to display vectors
    class_values: pd.Series | None = None  # `classes` in the source's type; None infers it from the names
    source_table: pa.Table = field(default_factory=lambda: pa.table({}))  # every column, as it was read
    source_frame: pd.DataFrame | None = None  # the source, if that is a DataFrame
    label_name: str = "label"
    ignored_columns: tuple[str, ...] = ()
    id_columns: tuple[str, ...] = ()  # excluded as ids or file names, whether unique or repeated
    dates: tuple[str, ...] = ()  # the columns of `table` that are days since 1970
    is_delimited: bool = False  # whether `source_table` is untyped text
    decimal_mark: str = "."
    path: Path | None = None
    notes: list[str] = field(default_factory=list)  # how the source was read, and what was excluded

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Dataset({self.summary})"

    def with_labels(self, labels: Any) -> Dataset:
        """A copy with other `labels`: one value for each example, with None, NaN or "" for no label."""
        codes, classes = encode_labels(to_list(labels, "labels"))
        return replace(self, labels=codes, classes=list(map(str, classes)), class_values=pd.Series(classes))

    def decode_labels(self, class_indices: Any) -> pd.Series:
        """The labels with these indices into `classes`, in the source's type. -1 gives a missing value."""
        typed = (
            pd.Series(values.infer_values(self.classes)) if self.class_values is None else self.class_values
        )
        needs_null = typed.dtype.kind in "iub" and np.any(np.less(class_indices, 0))
        typed = (typed.convert_dtypes() if needs_null else typed).reset_index(drop=True)
        return typed.reindex(class_indices).reset_index(drop=True)

    @property
    def index(self) -> pd.Index:
        """The index of the source DataFrame, or else a range."""
        return (self.table if self.source_frame is None else self.source_frame).index

    def get_column(self, name: str | int) -> pd.Series:
        """A column of the source, by name or by number from 1. Raises `InputError` if there is none."""
        name = names.find_column(self.source_table.column_names, str(name))
        return self._convert_column(name).rename(name)

    def _convert_column(self, name: str) -> pd.Series:
        """Delimited text gets a type only where that loses nothing."""
        column = self.source_table[name]
        if not self.is_delimited:
            return column.to_pandas()
        if name in self.table and self.table[name].dtype == np.float64 and name not in self.dates:
            unparsed = column.filter(self.table[name].isna().to_numpy())
            is_integer = (
                not len(unparsed) and "".join(values.sample_cells(column)).replace("-", "").isdecimal()
            )
            if not is_integer and values.match_pattern(unparsed, values.MISSING).all():
                return self.table[name]
        texts = [text for text in column.unique().to_pylist() if text]
        return column.to_pandas().map(dict(zip(texts, values.infer_values(texts), strict=True)))

    def to_frame(self, labels: np.ndarray | None = None) -> pd.DataFrame:
        """The source as a new DataFrame, with its index, its dtypes and its ignored columns.

        `labels` are indices into `classes`, of shape [n]; by default `self.labels`.
        """
        labels, header = self.labels if labels is None else labels, self.source_table.column_names
        if self.source_frame is None or self.label_name not in header:
            frame = pd.DataFrame(
                {name: self._convert_column(name) for name in header} or {self.id_name: self.ids}
            )
            return frame.assign(**{self.label_name: self.decode_labels(labels)}).set_axis(self.index)
        level_count = len(header) - self.source_frame.shape[1]  # of a named index, which may be the label
        frame = self.source_frame.reset_index() if level_count else self.source_frame.copy()
        rows = np.flatnonzero(labels != self.labels)
        frame.iloc[rows, header.index(self.label_name)] = self.decode_labels(labels[rows]).array
        return frame.set_index(list(frame)[:level_count]) if level_count else frame

    @property
    def summary(self) -> str:
        """The number of examples, and the classes with their sizes."""
        unlabelled, *counts = np.bincount(self.labels + 1, minlength=len(self.classes) + 1)
        listed = ", ".join(f"{name!r} ({counts[k]:,})" for k, name in enumerate(self.classes[:20]))
        listed += f" and {len(counts) - 20:,} more." if len(counts) > 20 else "."
        suffix = f" Without a label: {unlabelled:,}." if unlabelled else ""
        return f"{len(self):,} examples in {len(counts):,} classes: {listed}{suffix}"

    @cached_property
    def numbers(self) -> list[str]:
        return [name for name, dtype in self.table.dtypes.items() if dtype == np.float64]

    @cached_property
    def categories(self) -> list[str]:
        return [name for name, dtype in self.table.dtypes.items() if dtype.name == "category"]

    @cached_property
    def texts(self) -> list[str]:
        return [name for name, dtype in self.table.dtypes.items() if dtype.name == "string"]

    @cached_property
    def raw_table(self) -> pa.Table:
        """The source's columns that outputs may show: all but the label and the ignored ones."""
        return self.source_table.select(
            [n for n in self.source_table.column_names if n not in (self.label_name, *self.ignored_columns)]
        )

    @cached_property
    def id_values(self) -> np.ndarray | None:
        """The first of `id_columns`, as text."""
        return values.to_text(self.raw_table[self.id_columns[0]]).to_numpy() if self.id_columns else None

    @property
    def inputs(self) -> np.ndarray:
        """For a custom model: uint8 [n, 32, 32, 3], or float32 [n, features] without free text."""
        return self._encoded[0] if self.pictures is None else self.pictures.thumbnails

    @property
    def features(self) -> list[str]:
        """The names of the first columns of `inputs`; `vectors` follow them."""
        return self._encoded[1]

    @cached_property
    def _encoded(self) -> tuple[np.ndarray, list[str]]:
        columns: dict[str, pd.Series] = {}
        for name, column in self.table.drop(columns=self.texts).items():
            if column.dtype == "category":
                columns |= {f"{name}={value}": column == value for value in column.cat.categories}
            else:
                columns[name] = column.fillna(column.median())
                columns |= {f"{name} is missing": column.isna()} if column.hasnans else {}
            limits.check_inputs(len(self), 4 * len(columns))
        inputs = pd.DataFrame(columns, self.table.index).to_numpy(np.float32)
        if self.vectors is not None:
            inputs = np.hstack([inputs, self.vectors]) if columns else self.vectors
        return inputs, list(columns)
