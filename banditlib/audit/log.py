"""answers.jsonl: an append-only file of JSON records, and an index of them."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from banditlib.errors import InputError

FORMAT = 3
type Record = dict[str, Any]


class Log:
    """Without a `path`, the records stay in memory. `convert` translates records of earlier formats."""

    def __init__(self, path: Path | None, convert: Callable[[list[Record]], list[Record]]):
        self._path, self._convert, self._offset, self._line_count = path, convert, 0, 0
        self.corrupt_lines: list[int] = []
        self.entries: dict[str, Record] = {}  # the answers by id, each with its `offset` among them
        self.retracted: set[str] = set()  # ids of answers
        self.snapshots: dict[str, Record] = {}  # versions of the input, by id
        self.rows: dict[str, tuple[Record, list]] = {}  # by key: a snapshot and an `identity.Row`
        self.values: dict[str, dict[str, str]] = {}  # by key: the values of an answered row
        self.aliases: dict[str, list[str]] = {}  # by key: the keys that format 2 moved its answers to
        # The number of answers when each spreadsheet was written or first read.
        self.spreadsheet_offsets: dict[str, int] = {}

    def update(self, records: Sequence[Record] = ()) -> list[Record]:
        """Append `records`, and index what any process has appended. Returns the new answers."""
        lines = [json.dumps({"format": FORMAT, **record}).encode() + b"\n" for record in records]
        new = self._convert(
            self._parse_lines(self._append_and_read(self._path, lines) if self._path else lines)
        )
        for record in new:
            self.values |= record.get("values", {})
            self.aliases |= record.get("aliases", {})
            self.retracted.update(record.get("retracted", ()))
            if "id" in record:
                self.entries[record["id"]] = record | {"offset": len(self.entries)}
            elif "snapshot" in record:
                self.snapshots[record["snapshot"]] = record
            elif "sheet" in record:
                self.spreadsheet_offsets[record["sheet"]] = len(self.entries)
            elif snapshot := self.snapshots.get(record.get("of", "")):
                self.rows |= {key: (snapshot, row) for key, row in record["rows"].items()}
        return [self.entries[record["id"]] for record in new if "id" in record]

    def _append_and_read(self, path: Path, lines: list[bytes]) -> list[bytes]:
        size = path.stat().st_size if path.exists() else 0
        if size < self._offset:
            raise InputError(f"{path} was deleted or truncated while in use; open the audit again")
        if not lines and size == self._offset:
            return []
        with path.open("ab+" if lines else "rb") as file:
            if lines:
                file.seek(max(size - 1, 0))
                file.write(b"".join(lines if file.read(1) in b"\n" else [b"\n", *lines]))
                file.flush()
                os.fsync(file.fileno())
            file.seek(self._offset)
            lines, self._offset = file.readlines(), file.tell()
        return lines

    def _parse_lines(self, lines: list[bytes]) -> list[Record]:
        records = []
        for number, line in enumerate(lines, self._line_count + 1):
            try:
                version = (record := json.loads(line))["format"]
            except ValueError, KeyError, TypeError:  # such as a line that a full disk truncated
                self.corrupt_lines += [number] if line.strip() else []
                continue
            if version not in range(1, FORMAT + 1):
                raise InputError(f"{self._path}: line {number} is from a newer banditlib; upgrade")
            records.append(record)
        self._line_count += len(lines)
        return records
