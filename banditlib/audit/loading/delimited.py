"""Decoding text files, and parsing delimited text into columns of strings."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
from collections import Counter
from itertools import islice
from pathlib import Path

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.csv

from banditlib.audit.loading import dataset, grid, limits, names, values
from banditlib.errors import InputError

_UNCHECKED_MIB = 128  # a longer stream is measured before it is read into memory
_MIN_CONFIDENCE = 0.02  # below this, chardet's choice between code pages is arbitrary


def read_bytes(path: Path) -> bytes:
    """A file's content, decompressed according to its suffix."""
    openers: dict = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}
    with (open_file := openers.get(path.suffix.lower(), open))(path, "rb") as file:
        chunks = (
            [] if open_file is open else list(islice(iter(lambda: file.read(2**20), b""), _UNCHECKED_MIB))
        )
        offset = file.tell()
        size = path.stat().st_size if open_file is open else file.seek(limits.MAX_TEXT_BYTES + 1)
        limits.check(size, limits.MAX_TEXT_BYTES, "bytes of text")
        file.seek(offset)
        return b"".join([*chunks, file.read()])


def _open_zip(path: Path, mode: str) -> object:
    members = [name for name in zipfile.ZipFile(path).namelist() if not re.search(r"^__MACOSX|/$", name)]
    if len(members) != 1:
        raise InputError(f"the archive has the files {names.format_names(members)}; extract it and pass one")
    return zipfile.ZipFile(path).open(members[0])


def convert_to_utf8(content: bytes, encoding: str | None, notes: list[str]) -> bytes:
    if encoding is None and not content.isascii():
        # Whole cells with non-ASCII bytes: in most tables, digits would outweigh them.
        lines = b"".join(islice((line for line in io.BytesIO(content) if not line.isascii()), 500))
        text = b" ".join(dict.fromkeys(cell for cell in re.split(rb"[\n,;\t]", lines) if not cell.isascii()))
        result = chardet.detect(text, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True)
        encoding = result["encoding"] or "cp1252"
        if result["confidence"] < _MIN_CONFIDENCE and text.decode(encoding, "replace") != text.decode(
            "cp1252", "replace"
        ):
            raise InputError(
                "the encoding is ambiguous; pass --encoding (encoding= in Python), such as cp1252"
            )
        if "utf" not in encoding.lower():
            notes.append(f"The text is decoded as {encoding}. If letters look wrong, pass --encoding.")
    content = content if encoding in (None, "utf-8", "UTF-8-SIG") else content.decode(str(encoding)).encode()
    return content.removeprefix(b"\xef\xbb\xbf")


def read_delimited(content: bytes, options: dataset.ReadOptions) -> dataset.RawTable:
    """Parse UTF-8 `content`. Rows are numbered as in a spreadsheet."""
    lines = islice(io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=""), grid.HEAD_ROW_COUNT)
    text = re.sub(r'"(?:[^"]|""){100000,}"', "long", "".join(lines))  # the csv module limits a cell's length
    delimiter, column_count = _infer_shape(text, options.delimiter)
    if delimiter != " " and re.search(f'{re.escape(delimiter)} +"[^"]', text):
        content = re.sub(rb'("[^"]*")|(?<=[%s]) +(?=")' % delimiter.encode(), rb"\1", content)
    # Tab-separated files often have no quoting, and texts that start with a quotation mark.
    quote = '"' if b'"' in content and (delimiter != "\t" or _has_valid_quoting(content, delimiter)) else None
    reader = csv.reader(io.StringIO(text, ""), delimiter=delimiter, skipinitialspace=True, quotechar=quote)
    header, offset = grid.find_header(head := [[cell.strip() for cell in row] for row in reader], options)
    if len(header) == column_count - 1 and any(row[-1] for row in head[offset:] if len(row) == column_count):
        header = ["", *header]  # R omits the name of its row names
    columns, ragged = _parse_rows(content, delimiter, column_count, quote)
    min_width = max(
        i + 1 for row in [header, *head[offset:]] for i, cell in enumerate(row[:column_count]) if cell
    )
    for number, cells in (item for item in ragged.items() if item[0] >= offset):
        # A row may have fewer or more delimiters at its end, but only where no other row has a value.
        width = len(header) if number == offset else len(cells)
        if "".join(cells).strip() and (width < min_width or "".join(cells[column_count:]).strip()):
            raise InputError(
                f"row {number} has {len(cells)} cells ({names.format_names(cells, 3)}) but others have "
                f"{column_count}; look for a missing cell, an unmatched quotation mark or an unquoted "
                f"{delimiter!r}, or pass --delimiter (delimiter= in Python)"
            )
    multiline = [
        column for column in columns if quote and values.has_byte(column, lambda codes: codes == ord("\n"))
    ]
    if multiline and not _has_valid_quoting(content, delimiter):
        index = np.any([values.match_pattern(column, "\n") for column in multiline], axis=0).argmax()
        raise InputError(f"row {index + 1} or a later one has an unmatched quotation mark")
    return grid.extract_table([column[offset:] for column in columns], header, offset, delimiter, options)


def _infer_shape(text: str, delimiter: str | None) -> tuple[str, int]:
    """The delimiter that splits most lines of `text` into equally many cells, and that number of cells."""
    lines = re.split("[\r\n]", re.sub(r'(?<![^,;\t|\r\n ])"(?:[^"]+|"")*+"', "x", text))
    shapes = Counter(
        (mark, line.count(mark) + 1) for mark in delimiter or "\t;|, " for line in lines if line.strip()
    )
    shape = max(shapes, key=lambda shape: (shape[1] > 1, shape[0] != " ", shapes[shape]), default=(",", 2))
    if shape[1] == 1:
        raise InputError("the table has a single column; pass --delimiter (delimiter= in Python)")
    return shape


def _has_valid_quoting(content: bytes, delimiter: str) -> bool:
    """Whether `content` follows RFC 4180. A cell with a tab and a line break counts as several rows."""
    quoted = r'"([^"\t]|"")*"|"([^"\n]|"")*"' if delimiter == "\t" else r'"([^"]|"")*"'
    cell = rf'(({quoted}) *|[^"{delimiter}\r\n][^{delimiter}\r\n]*|)'
    return bool(
        values.match_pattern(pa.array([content], "large_string"), rf"^({cell}[{delimiter}\r\n])*{cell}$")[0]
    )


def _parse_rows(
    content: bytes, delimiter: str, column_count: int, quote: str | None, use_threads: bool = True
) -> tuple[list[pa.ChunkedArray], dict[int, list[str]]]:
    """The columns of every row; and by row number, the cells of rows that were padded or cut to fit."""
    ragged, keys = dict[int, list[str]](), list(map(str, range(column_count)))

    def collect_row(row: pyarrow.csv.InvalidRow) -> str:
        ragged[row.number] = next(csv.reader(row.text[:100_000].splitlines(), delimiter=delimiter), [])
        return "skip"

    table = pyarrow.csv.read_csv(
        # Arrow's own copy: its threads abort the process if they release Python's bytes during exit.
        pa.scalar(content, pa.large_binary()).as_buffer(),
        pyarrow.csv.ReadOptions(column_names=keys, use_threads=use_threads, block_size=2**22),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char=quote or False,
            newlines_in_values=bool(quote),
            ignore_empty_lines=False,
            invalid_row_handler=collect_row,
        ),
        pyarrow.csv.ConvertOptions(default_column_type=pa.string()),
    )
    if ragged and use_threads:  # threads cannot number rows
        return _parse_rows(content, delimiter, column_count, quote, use_threads=False)
    if ragged:
        rows = [dict(zip(keys, cells + [""] * column_count, strict=False)) for cells in ragged.values()]
        order = np.argsort(
            np.r_[np.delete(np.arange(len(table) + len(ragged) + 1), [0, *ragged]), list(ragged)]
        )
        table = pa.concat_tables([table, pa.Table.from_pylist(rows, table.schema)]).take(order)
    return table.columns, ragged
