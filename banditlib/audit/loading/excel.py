"""Reading Excel and OpenDocument workbooks, with the types of their cells."""

import zipfile
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from python_calamine import CalamineWorkbook, SheetVisibleEnum

from banditlib.audit.loading import dataset, grid, values
from banditlib.errors import InputError

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_excel(path: Path, options: dataset.ReadOptions) -> dataset.RawTable:
    """The first visible worksheet that has the label column."""
    errors, has_merges = [], path.suffix.lower() in (".xls", ".xlsb")
    if path.suffix.lower() in (".xlsx", ".xlsm"):  # loading merged ranges parses the worksheet a second time
        with zipfile.ZipFile(path) as archive:
            has_merges = any(
                b"mergeCell " in archive.read(n) for n in archive.namelist() if "worksheets/" in n
            )
    with CalamineWorkbook.from_path(path) as workbook:
        for name in (s.name for s in workbook.sheets_metadata if s.visible == SheetVisibleEnum.Visible):
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merges)
            rows = sheet.to_python(skip_empty_area=False, empty_as_none=True)
            for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else []:
                for row in rows[top + 1 : bottom + 1]:
                    row[left : left + 1] = rows[top][left : left + 1]
            head = [
                ["" if v is None else values.format_value(v).strip() for v in r]
                for r in rows[: grid.HEAD_ROW_COUNT]
            ]
            try:
                header, offset = grid.find_header(head, options)
                columns = [_convert_column(cells[offset:]) for cells in zip(*rows, strict=True)]
                raw = grid.extract_table(columns, header, offset, "", options)
                return raw._replace(notes=[f"Worksheet: {name!r}.", *raw.notes])
            except InputError as error:
                errors.append(f"in worksheet {name!r}, {error}")
    raise InputError("; ".join(errors[:3]) or "the workbook has no visible worksheet")


def _convert_column(cells: tuple) -> pa.ChunkedArray:
    """Excel stores integers as floats."""
    column = pa.chunked_array([values.to_arrow(cells)])
    with suppress(pa.ArrowInvalid):
        column = column.cast(pa.int64()) if column.type == pa.float64() else column
    return column
