"""Converting a column's values: between types and text, and from text as people and spreadsheets write it."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.errors import InputError

MISSING = r"(?i)^(|-|\?|n/?a|nan|nat|null|none|#n/a|#[a-z/0]+[!?])$"
_DATE = re.compile(
    r"(\d{4}[./-]\d\d?[./-]\d\d?|\d\d?[./-]\d\d?[./-](\d\d){1,2}|([A-Za-z]+, )?"
    r"(\d\d?[a-z.]*[ -][A-Za-z]{3,9}\.?|[A-Za-z]{3,9}\.? \d\d?[a-z]*),?[ -](\d\d){1,2})(,?[ T]\d.*)?$"
)
_THOUSANDS = {".": "[, '’]", ",": "[. '’]"}  # the separators that go with each decimal mark
_NUMBERS = {
    mark: rf"(?i)^[+-]?(((\d+|[1-9]\d{{0,2}}({separator}\d{{3}})+)([{mark}]\d*)?"
    rf"|[{mark}]\d+)(e[+-]?\d+)?|inf(inity)?)$"
    for mark, separator in _THOUSANDS.items()
}


def is_scalar(dtype: pa.DataType) -> bool:
    return not (pa.types.is_nested(dtype) or re.search("binary|extension", str(dtype)))


def to_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Scalars as strings, with "" for null."""
    column = pc.if_else(column, "True", "False") if column.type == pa.bool_() else column
    return (column if column.type == pa.large_string() else column.cast(pa.string())).fill_null("")


def to_arrow(values: list | tuple | pd.Series) -> pa.Array:
    """Python or pandas values as a column of their common type, or else of strings."""
    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(values, from_pandas=True)
        # Arrow truncates datetimes among dates, and reads numbers among them as times.
        is_exact = isinstance(values, pd.Series) or not pa.types.is_temporal(array.type)
        if is_exact or len(set(map(type, values)) - {type(None)}) == 1:
            return array
    return pa.array([None if pd.isna(value) is True else format_value(value) for value in values], "string")


def format_value(value: object) -> str:
    """1.125 gets a fourth decimal, so that its point cannot be parsed as a thousands separator."""
    return (
        re.sub(r"(\.\d{3})$", r"\g<1>0", str(value)).removesuffix(".0")
        if type(value) is float
        else str(value)
    )


def match_pattern(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def has_byte(text: pa.ChunkedArray, predicate: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Whether any byte of a string column, as int8, satisfies `predicate`. Faster than a test per cell."""
    return any(predicate(np.frombuffer(chunk.buffers()[2] or b"", np.int8)).any() for chunk in text.chunks)


def sample_cells(column: pa.ChunkedArray) -> list[str]:
    """About 200 non-empty cells from all over a column, as text."""
    parts = (column[start : start + 25] for start in range(0, len(column), max(len(column) // 8, 25)))
    cells = pa.chunked_array([chunk for part in parts for chunk in part.chunks], column.type)
    filled = list(filter(None, to_text(cells).to_pylist()))
    return (
        sample_cells(column.filter(pc.not_equal(to_text(column), "")))
        if 2 * len(filled) < len(cells)
        else filled
    )


def _strip_units(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Remove currency and percent signs, and write −1, (1) and 1.50- with a leading minus. 1- is a grade."""
    text = pc.replace_substring_regex(pc.utf8_normalize(text, "NFKC"), r" ?[$€£¥₹%] ?", "")
    return pc.replace_substring_regex(text, r"^(?:−(.*)|\((.*)\)|(.*[.,]\d+)-)$", r"-\1\2\3")


def find_decimal_marks(cells: list[str]) -> str:
    """The decimal marks under which most `cells` are numbers: "", ".", "," or ".,"."""
    decimals = re.search(r"([.,])(\d\d?|\d{4,})\n", joined := "\n".join(cells) + "\n")
    if decimals and re.fullmatch(rf"(?a)(-?\d+([{decimals[1]}]\d+)?\n)*", joined):  # the common case
        return decimals[1]
    if not re.search(r"(?m)^\W*\d", joined):
        return ""
    text = _strip_units(pa.array(cells).filter(~match_pattern(pa.array(cells), MISSING)))
    counts = {mark: match_pattern(text, pattern).sum() for mark, pattern in _NUMBERS.items()}
    return "".join(mark for mark, count in counts.items() if count == max(counts.values()) > len(text) / 2)


def infer_decimal_mark(samples: Mapping[str, list[str]], marks: Mapping[str, str], delimiter: str) -> str:
    """The mark for columns like 1,234 and 980, where the other columns and the delimiter agree on one.

    A code such as 1,2 looks like a decimal, so other columns never make 1.125 a thousand times larger.
    """
    evidence = "".join(set(marks.values()) & {".", ","})
    certain = {  # by the other columns' mark, the separators whose meaning follows from it
        "": "" if delimiter == ";" else ".",
        ".": "." if delimiter == ";" else ".,",
        ",": "," if delimiter in (";", "\t") else "",
    }.get(evidence, "")
    for name in (name for name in samples if marks[name] == ".,"):
        if cell := next((cell for cell in samples[name] if set(cell) & {".", ","} - set(certain)), None):
            raise InputError(
                f"column {name!r} has {cell!r}, whose separator could mark decimals or thousands; "
                "pass --decimal . or --decimal , (decimal= in Python)"
            )
    return "," if evidence == "," else "."


def parse_numbers(column: pa.ChunkedArray, default_mark: str, marks: str | None = None) -> np.ndarray | None:
    """float64, with NaN for cells that are not numbers; None if most are not.

    `marks` is the result of `find_decimal_marks`, if that is known.
    """
    if re.match("u?int|.*float|double|decimal", str(column.type)):
        return column.cast(pa.float64(), safe=False).to_numpy()
    if not (marks := find_decimal_marks(sample_cells(column)) if marks is None else marks):
        return None
    text, mark = to_text(column), default_mark if default_mark in marks else marks
    with suppress(pa.ArrowInvalid):  # the common case, at a tenth of the cost
        if mark == "." or not has_byte(text, lambda codes: codes == ord(".")):
            return (text if mark == "." else pc.replace_substring(text, ",", ".")).cast("double").to_numpy()
    stripped = _strip_units((encoded := text.dictionary_encode().combine_chunks()).dictionary)
    digits = pc.if_else(match_pattern(stripped, _NUMBERS[mark]), stripped, None)
    digits = pc.replace_substring(pc.replace_substring_regex(digits, _THOUSANDS[mark], ""), mark, ".")
    return np.asarray(digits.cast("double").take(encoded.indices))


def parse_dates(column: pa.ChunkedArray) -> tuple[pd.DatetimeIndex, bool] | None:
    """UTC times, with NaT for other cells, and whether the order of day and month is certain.

    None if most cells are not dates. 01/02/2024 follows the column's other dates; 01.02.2024 is day first.
    """
    if 2 * sum(map(bool, map(_DATE.match, sample := sample_cells(column)))) <= len(sample):
        return None
    text = (encoded := to_text(column).dictionary_encode().combine_chunks()).dictionary
    is_day_first, is_month_first, has_order = (
        bool(match_pattern(text, f"^({start})[./-]\\d").any())
        for start in (
            r"(1[3-9]|[23]\d)[/-]\d\d?|\d\d?\.\d\d?",
            r"\d\d?[./-](1[3-9]|[23]\d)",
            r"\d\d?[./-]\d\d?",
        )
    )
    order = r"\3-\2-\1" if is_day_first else r"\3-\1-\2"
    iso = pc.replace_substring_regex(text, r"^(\d\d?)[./-](\d\d?)[./-](\d{4})", order).to_pandas()
    times = pd.to_datetime(iso, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    # Month names, AM and PM, and years of two digits need the slower parser.
    others = text.to_pandas()[times.isna() & match_pattern(text, f"^{_DATE.pattern}")]
    times = times.fillna(
        pd.to_datetime(others, format="mixed", dayfirst=is_day_first, utc=True, errors="coerce")
    )
    return pd.DatetimeIndex(times).take(
        encoded.indices.to_numpy()
    ), is_day_first != is_month_first or not has_order


def infer_values(texts: list[str]) -> list[Any]:
    """`texts` as integers, floats or booleans if that loses no spelling, as it would of 007."""
    for convert in (int, float, lambda text: text.lower() == "true"):
        with suppress(ValueError):
            if all(str(convert(text)).lower() == text.lower() for text in texts):
                return list(map(convert, texts))
    return texts
