"""Writing CSV files in which a spreadsheet finds no formula, and reading the answers entered there."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from banditlib.audit.loading import dataset, load, names, values
from banditlib.errors import InputError

SUSPECTS = "suspects.csv"
EARLIER = "so far"  # the column that shows answers, apart from the one in which they are entered
REMARK_START = "You "  # stored spreadsheets begin the text of that column with this
FORMULA = r"[=+\-@\t\r']"
# What can compute or run something. Other text that a spreadsheet takes for a formula, like +ve, cannot.
ACTIVE_FORMULA = r"(?s)\s*(=.|[+\-@].*(\w\(|[|!]))"
_OWN_COLUMNS = ("label", "suggested", "answer", EARLIER, "score", "flagged", "listed as", "key")
_NUMBER = r"[+-]?[\d.,]+(?:[eE][+-]?\d+)?"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


class SpreadsheetRow(NamedTuple):
    number: int
    cell: str  # the column `key`: the row's key, then the id of the answer that the spreadsheet shows
    key: str
    text: str  # the answer as it was entered, or ""
    label: str
    values: dict[str, str]  # of the data's columns, if there is an answer


def format_csv(frame: pd.DataFrame, pattern: str = FORMULA) -> bytes:
    """Text that starts with `pattern` gets an apostrophe. The byte-order mark makes Excel read UTF-8."""

    def escape_column(column: pd.Series) -> pd.Series:
        text = column.astype("string[pyarrow]").fillna("")
        return text.mask(text.str.match(pattern) & ~text.str.fullmatch(_NUMBER), "'" + text)

    escaped = frame.apply(
        lambda column: column if pd.api.types.is_numeric_dtype(column) else escape_column(column)
    )
    header = list(escape_column(pd.Series(frame.columns)))
    return escaped.to_csv(index=False, header=header, lineterminator="\r\n").encode("utf-8-sig")


def unescape_cell(cell: str) -> str:
    return re.sub(f"^'(?={FORMULA})", "", cell) if cell.startswith("'") else cell


def read_rows(path: Path) -> list[SpreadsheetRow]:
    """One row for each key in a copy of suspects.csv. An answer entered over `EARLIER` counts too."""
    raw = load.read_path(path, dataset.ReadOptions("key", header=True), [])
    if not isinstance(raw, dataset.RawTable):
        raise InputError(f"the file is not a copy of {SUSPECTS}")
    columns = {name: values.to_text(raw.table[name]) for name in raw.table.column_names}
    names.find_column(list(columns), "answer")
    found = (names.match_names(list(columns), name) for name in ("key", "answer", EARLIER, "label"))
    lists = [columns[matches[0]].to_pylist() if matches else [""] * len(raw.ids) for matches in found]
    rows: dict[str, SpreadsheetRow] = {}
    for index, (cell, text, earlier, label) in enumerate(zip(*lists, strict=True)):
        text = unescape_cell(text or ("" if earlier.startswith(REMARK_START) else earlier))
        cells = (
            {n: unescape_cell(c[index].as_py()) for n, c in columns.items() if n not in _OWN_COLUMNS}
            if text
            else {}
        )
        row = SpreadsheetRow(int(raw.ids[index]), cell, cell[:19], text, unescape_cell(label), cells)
        if text and not re.fullmatch(r"k[123]-[0-9a-f]{16}(-\w+)?", cell):
            raise InputError(
                f"row {row.number} has the key {cell!r}, which is corrupt or from a newer banditlib"
            )
        if text and cell in rows and rows[cell].text not in ("", text):
            raise InputError(
                f"rows {rows[cell].number} and {row.number} have different answers for one example"
            )
        rows[cell] = row if text else rows.get(cell, row)
    return list(rows.values())


def format_note(source: str, rows: list[SpreadsheetRow], edited_labels: list[int]) -> str:
    """What was read and what was not; "" for a suspects.csv without answers or edited labels."""
    count = sum(bool(row.text) for row in rows)
    note = f"Answers in {Path(source).name}: {count:,}. Only the column 'answer' is read."
    if edited_labels:
        listed = names.format_names(edited_labels)
        return f"{note} Not applied: the edits of 'label' in rows {listed}; enter them under 'answer'."
    return note if count or source != SUSPECTS else ""


def _canonicalize(text: str) -> object:
    """What remains of a name after a spreadsheet has taken it for a number or a date, such as 007 or 1-2."""
    with suppress(ValueError):
        number = float(text.replace(",", ".") if re.fullmatch(r"[+-]?\d+,\d\d?", text) else text)
        return "nan" if number != number else number
    parts = [
        str(_MONTHS.index(p) + 1) if p in _MONTHS else p for p in re.split("[-/]", names.normalize_name(text))
    ]
    if len(parts) in (2, 3) and all(map(str.isdecimal, parts)):
        return tuple(sorted(map(int, parts[1:] if len(parts) == 3 and len(parts[0]) == 4 else parts[:2])))
    return names.normalize_name(text)


class ClassNameResolver:
    """Maps text to one of `classes`, allowing for a spreadsheet's respellings."""

    def __init__(self, classes: list[str]):
        self._indices, self._similar = {name: k for k, name in enumerate(classes)}, defaultdict(list)
        for name in classes:
            self._similar[_canonicalize(name)].append(name)

    def get_index(self, name: str) -> int:
        """The index of the one class that `name` spells, or -1."""
        similar = [name] if name in self._indices else self._similar.get(_canonicalize(name), [])
        return self._indices[similar[0]] if len(similar) == 1 else -1

    def parse_answer(self, text: str, label: str | None) -> list[str | None]:
        """The answers that `text` could mean for a row with this `label`. None is a skip."""
        if text[:1] + text[-1:] == "[]" and text[1:-1] in self._indices:
            return [text[1:-1]]
        similar = self._similar.get(_canonicalize(text), [])
        if text in similar and not (isinstance(_canonicalize(text), float) and text == min(similar, key=len)):
            return [text]
        words: dict[str, list[str | None]] = {"keep": [label] if label else [], "skip": [None]}
        return list(dict.fromkeys([*similar, *words.get(names.normalize_name(text).strip("()"), [])]))

    def format_advice(self, text: str, candidates: list[str | None]) -> str:
        options = [f"[{name}]" for name in self._similar.get(_canonicalize(text), [])]
        classes = list(self._indices)
        if candidates:
            return "that is ambiguous, so write " + " or ".join(
                [*options, f"({text})"] if text.isalpha() else options
            )
        return f"write keep, skip or one of {names.format_names(classes)}" + names.format_suggestion(
            text, classes
        )
