"""Finding the table within a grid of cells, as in a CSV file or a worksheet."""

import re
from itertools import zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.audit.loading import dataset, names, values
from banditlib.errors import InputError

HEAD_ROW_COUNT = 60
_NUMBER = re.compile(rf"{values.MISSING}|[-+$]?[\d.,]+(e[-+]?\d+)?%?$")
_TOTAL = r"(?i)^((\S+ )?(sub)?totals?|sum|summe|gesamt):?$"


def find_header(head: list[list[str]], options: dataset.ReadOptions) -> tuple[list[str], int]:
    """The column names and the number of rows above the data, from the first rows of a grid."""
    counts = [sum(map(bool, row)) for row in head]
    # Titles and export details fill few cells. Skipping fuller rows could drop data.
    rows = {
        i: list(map(names.normalize_text, row)) for i, row in enumerate(head) if 2 * counts[i] > max(counts)
    }
    if not rows:
        raise InputError("the table is empty")
    # The header may follow a blank row or a row of group names, if it has the label's name.
    first = min(rows)
    starts = (
        i for i in rows if i == first or not counts[i - 1] or (i == first + 1 and counts[i] > counts[first])
    )
    named = (i for i in starts if names.match_names(rows[i], options.label) and _is_header(rows, i, options))
    start = max(named, key=counts.__getitem__, default=first)
    if _is_header(rows, start, options):
        return rows[start], start + 1
    if not re.fullmatch(r"(column )?-?\d+|last", options.label or ""):
        raise InputError(
            f"the table has no header, as row {start + 1} ({names.format_names(rows[start], 4)}) is data; "
            f"pass --no-header with the label's number, from 1 to {len(rows[start])} or 'last', as --label; "
            "or pass --header if that row has the names (header= and label= in Python)"
        )
    return [f"column {index + 1}" for index in range(len(rows[start]))], start


def _is_header(rows: dict[int, list[str]], start: int, options: dataset.ReadOptions) -> bool:
    """By default, False if a row is like those below it: numbers above numbers, and values that recur."""
    first = rows[start]
    others = [row[:100] for index, row in rows.items() if index > start and row != first]
    columns = list(zip_longest(first[:100], *others, fillvalue=""))
    data_names = [cell for cell, *cells in columns if cell in cells or _NUMBER.match(cell)]
    is_header = (
        not others
        or 2 * len(data_names) < len(columns)
        or any(n not in data_names and not _NUMBER.match(n) for n in names.match_names(first, options.label))
        or any(
            not _NUMBER.match(cell) and np.mean([bool(_NUMBER.match(c)) for c in cells]) > 0.75
            for cell, *cells in columns
        )
        or (len(first) > 2 and first[:-1] == list(map(str, range(len(first) - 1))))  # pandas' default names
    )
    return is_header if options.header is None else options.header


def extract_table(
    columns: list[pa.ChunkedArray],
    header: list[str],
    offset: int,
    delimiter: str,
    options: dataset.ReadOptions,
) -> dataset.RawTable:
    """Name the `columns` that start below row `offset`, trim them, and drop the rows that are not data."""
    columns = [
        pc.utf8_trim_whitespace(c)
        if c.type == pa.string() and values.has_byte(c, lambda codes: codes <= 32)
        else c
        for c in columns
    ]
    header = (header + [""] * len(columns))[: len(columns)]
    while not header[-1] and not values.sample_cells(columns[-1]):
        header, columns = header[:-1], columns[:-1]
    table = pa.table(columns, names.deduplicate_names(header))
    # Searching `header` rejects two columns with the label's name.
    label = names.find_column(
        header if names.match_names(header, options.label) else table.column_names, options.label
    )
    blank, skipped = _find_non_data_rows(table, label)
    rows = np.delete(np.arange(len(table)), [*blank, *skipped])
    listed = names.format_names([i + offset + 1 for i in skipped])
    notes = {
        f"The data starts in row {offset + 1}.": offset != 1,
        f"Rows skipped as repeated headers, units or totals: {listed}.": skipped,
    }
    table = table if len(rows) == len(table) else table.take(rows)
    return dataset.RawTable(table, rows + offset + 1, "row", delimiter, label, [n for n in notes if notes[n]])


def _find_non_data_rows(table: pa.Table, label: str) -> tuple[list[int], list[int]]:
    """The blank rows; and repeated headers, totals, and a first row of units. None has an ordinary label."""
    labels = values.to_text(table[label]).dictionary_encode().combine_chunks()
    is_unusual = values.match_pattern(labels.dictionary, rf"^$|^\Q{label}\E$|{_TOTAL}") | (
        np.bincount(labels.indices) == 1
    )
    if not len(rows := np.flatnonzero(is_unusual[labels.indices])):
        return [], []
    cells = dict(zip(table.column_names, map(values.to_text, table.take(rows)), strict=True))
    is_blank = np.all([pc.equal(text, "") for text in cells.values()], axis=0)
    is_header = np.sum([pc.equal(text, name) for name, text in cells.items()], axis=0) > max(
        1, len(cells) / 2
    )
    totals = rows[
        np.any([values.match_pattern(cells[n], _TOTAL) for n in (label, table.column_names[0])], axis=0)
    ]
    parsed = {
        n: values.parse_numbers(table[n], ".") for n in list(cells)[:100] if len(totals) or rows[0] == 0
    }
    numbers = {name: column for name, column in parsed.items() if column is not None}
    # A class may be named Total, so such rows must be a single last row, or sums of the rows above them.
    has_totals = totals.tolist() == [len(table) - 1] or any(_are_sums(c, totals) for c in numbers.values())
    has_units = rows[0] == 0 and all(np.isnan(column[0]) for column in numbers.values())
    has_units = has_units and not all(_NUMBER.match(cells[name][0].as_py()) for name in numbers)
    skipped = {*rows[is_header], *(totals if has_totals else []), *([0] if has_units else [])}
    return rows[is_blank].tolist(), sorted(skipped)


def _are_sums(numbers: np.ndarray, rows: np.ndarray) -> bool:
    """Whether each of `rows` has the sum of all other rows above it, or of those since the previous one."""
    sums = np.nancumsum(np.where(np.isin(np.arange(len(numbers)), rows), 0, numbers))[rows]
    return bool(
        sums.any() and np.isclose(numbers[rows], [sums, np.diff(sums, prepend=0)], 1e-3).any(axis=0).all()
    )
