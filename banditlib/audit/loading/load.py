"""Selecting the reader for a source."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from banditlib.audit.loading import arrays, columns, delimited, directories, excel, images, records, values
from banditlib.audit.loading.dataset import Dataset, RawTable, ReadOptions
from banditlib.errors import InputError

# Spark and Delta Lake keep their metadata under names that start with an underscore.
_SHARD = re.compile(r"(?i)([^_][^/]*/|[^/]*=[^/]*/)*[^_/][^/]*\.parquet")


def load_dataset(
    path_or_name: Any,
    label: str | int | None = None,
    *,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    text: Sequence[str] = (),
    unlabelled: Sequence[str] = (),
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
) -> Dataset:
    """Read labelled data.

    Parameters
    ----------
    path_or_name : path, str, DataFrame or Hugging Face Dataset
        A CSV, Excel, JSON, Parquet, .npz or LIBSVM file, a directory of images or of Parquet shards, or
        the name "digits" or "cifar10". Write "./digits" for a directory of that name.
    label : str or int, optional
        The label column's name, or its number from 1. By default label, labels, target, class or y.
    ignore : sequence of str, default ()
        Columns that are not features and that no output file shows.
    categorical, text : sequence of str, default ()
        Columns to read as categories, and as free text.
    unlabelled : sequence of str, default ()
        Labels that mean "no label".
    encoding : str, optional
        The codec of a text file, such as "cp1252". Detected by default.
    delimiter : str, optional
        The character between the cells of delimited text, or "tab". Detected by default.
    decimal : {".", ","}, optional
        The decimal mark in text such as 1,234. Detected by default.
    header : bool, optional
        Whether delimited text or a worksheet has a row of column names. Detected by default.

    Returns
    -------
    Dataset
        Its `notes` say how each column was read.

    Raises
    ------
    InputError
        If the source is unreadable, too large or ambiguous. The message names the option to pass.

    Examples
    --------
    >>> import pandas as pd, banditlib as bl
    >>> data = bl.load_dataset(pd.DataFrame({"mass": [4.1, 9.5, 3.8], "label": ["cat", "dog", "cat"]}))
    >>> data.classes, data.labels.tolist()
    (['cat', 'dog'], [0, 1, 0])
    """
    source, delimiter, notes = path_or_name, "\t" if delimiter in ("tab", r"\t") else delimiter, list[str]()
    if not re.fullmatch(r"[\t !#-/:-@_|~]", delimiter or ",") or decimal not in (None, ".", ","):
        raise InputError(
            "delimiter must be a punctuation mark, a space or 'tab', and decimal '.' or ','; "
            f"got {delimiter=} and {decimal=}"
        )
    lists = (tuple(map(str, [v] if np.isscalar(v) else v)) for v in (ignore, categorical, text, unlabelled))
    options = ReadOptions(None if label is None else str(label), encoding, delimiter, decimal, header, *lists)
    if not isinstance(source, str | os.PathLike):
        return _load_object(source, options)
    if source in ("digits", "cifar10"):
        if options._replace(label=None) != ReadOptions():
            raise InputError(f"{source} is built in, so options about files, columns and labels do not apply")
        return arrays.load_builtin(str(source))
    with translate_errors(path := Path(source).expanduser()):
        result = read_path(path := path.absolute(), options, notes)
        if isinstance(result, RawTable):
            result = columns.make_labelled_dataset(
                result, options, path if path.is_dir() else path.parent, notes
            )
        elif options.ignore or options.categorical or options.text:
            raise InputError(
                "the input has no named columns, so --ignore, --categorical and --text do not apply"
            )
    return replace(result, path=path.resolve())


def from_memory(features: Any, like: Dataset | None = None) -> Dataset:
    """Examples without labels, from a DataFrame, texts or an array [n, ...].

    Columns that are also in `like` get the role that they have there.
    """
    if len(features) == 0:
        raise InputError("features has no examples")
    roles = dict.fromkeys(like.categories if like else [], columns.Role.CATEGORIES)
    roles |= dict.fromkeys(like.texts if like else [], columns.Role.TEXT)
    if not isinstance(features, pd.DataFrame) and any(isinstance(item, str) for item in features):
        name = like.texts[0] if like and like.texts else "text"
        features, roles = pd.DataFrame({name: list(features)}), {name: columns.Role.TEXT}
    elif not isinstance(features, pd.DataFrame):
        try:
            features = np.asarray(features)
        except ValueError:
            raise InputError("the examples differ in shape; pad or resize them to one") from None
        if not (features.ndim == 2 and (like.numbers if like else pd.isna(features).any())):
            return arrays.make_array_dataset(features, None, [])
    raw = records.convert_frame(frame := pd.DataFrame(features))
    if like:  # a column of dates that is empty here is read as missing numbers
        dates = {
            name
            for name in set(like.dates) & set(raw.table.column_names)
            if values.sample_cells(raw.table[name])
        }
        roles |= dict.fromkeys(set(like.numbers) - dates, columns.Role.NUMBERS)
    directory = like.path.parent if like and like.path else Path.cwd()
    reader = columns.TableReader(raw, "", roles, like.decimal_mark if like else None, directory, [])
    return replace(reader.make_dataset(np.full(len(frame), -1), [], None), source_frame=frame)


def _load_object(source: Any, options: ReadOptions) -> Dataset:
    if isinstance(source, pd.DataFrame):
        data = columns.make_labelled_dataset(records.convert_frame(source), options, Path.cwd(), [])
        index = data.source_table.column_names.index(data.label_name) - data.source_table.num_columns
        rows = source.iloc[columns.find_class_rows(data.labels)].reset_index(allow_duplicates=True)
        return replace(data, source_frame=source.copy(deep=False), class_values=rows.iloc[:, index])
    notes: list[str] = []
    if isinstance(source, dict) and hasattr(source, "with_format"):  # a DatasetDict
        source = source[directories.select_training_split(list(map(str, source)), notes)[0]]
    if not (hasattr(source, "with_format") and hasattr(source, "__len__")):
        raise InputError(f"pass a path, a DataFrame or a Hugging Face Dataset, not {type(source).__name__}")
    raw = records.convert_table(source.with_format("arrow")[:], source.features.arrow_schema)
    return columns.make_labelled_dataset(raw, options, Path.cwd(), notes)


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Raise any failure to read `path` as an `InputError` that names it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # each reader and decompressor has its own exception types
        cause = " ".join(str(error).split()) or type(error).__name__
        advice = (
            "; pass --encoding (encoding= in Python)" if re.search("(?i)utf-?8|codec|encoding", cause) else ""
        )
        raise InputError(f"{path}: the file cannot be read ({cause}){advice}") from error


def read_path(path: Path, options: ReadOptions, notes: list[str]) -> Dataset | RawTable:
    if not path.exists():
        raise InputError("there is no such file or directory")
    if path.is_dir():
        shards = list(filter(_SHARD.fullmatch, files := directories.list_files(path)))
        if not shards or len(shards) < sum(bool(re.search(images.FILE_NAME, name)) for name in files):
            return directories.read_image_directory(path, files, options, notes)
        return records.read_parquet(
            [path / name for name in directories.select_training_split(shards, notes)], path
        )
    suffix = Path(re.sub(r"\.(gz|bz2|xz|zip)$", "", path.name.lower())).suffix
    if suffix in (".parquet", ".pq"):
        return records.read_parquet([path], path)
    if suffix == ".npz":
        return arrays.read_npz(path, options)
    if suffix in excel.SUFFIXES:
        return excel.read_excel(path, options)
    content, is_zip = delimited.read_bytes(path), path.suffix.lower() == ".zip"
    if suffix not in (".csv", ".tsv", ".tab") and arrays.LIBSVM_START.match(content[:65536]):
        return arrays.read_libsvm(content, options)  # LIBSVM has no suffix of its own
    if (
        suffix not in (".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".json", ".jsonl", ".ndjson")
        and not is_zip
    ):
        raise InputError(
            f"the suffix {suffix!r} is not that of CSV, Excel, JSON, Parquet or .npz; convert the file"
        )
    content = delimited.convert_to_utf8(content, options.encoding, notes)
    is_json = "json" in suffix or (is_zip and content.startswith((b"{", b"[")))
    return records.read_json(content) if is_json else delimited.read_delimited(content, options)
