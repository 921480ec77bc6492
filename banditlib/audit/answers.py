"""A user's answers. The latest for a row applies; where that is not certain, the row is asked again.

Each answer in the log names the answers that it `replaces`: those that its author could see. Two answers
for one row conflict if neither replaces the other. Retracting an answer restores those that it replaced.
"""

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from banditlib.audit import legacy, spreadsheet
from banditlib.audit.identity import RowIdentity
from banditlib.audit.keys import KeyResolver, Location
from banditlib.audit.loading import Dataset, load, names
from banditlib.audit.log import Log, Record
from banditlib.errors import InputError, require_count

_MAX_CANDIDATES = 10  # rows that are asked again for one unmatched answer


class State(NamedTuple):
    answers: dict[int, int | None]  # by row index, oldest first: a class index, or None if skipped
    conflicts: dict[int, str]  # the rows to ask again, with the reason
    unmatched: list[Record]  # answers for no row: `answer`, `label` and the row's former `values`
    other_columns: Counter[str]  # the number of answers for each other label column


class Answers:
    """The answers about `data` in the log at `path` and in `spreadsheets`, keyed by their logged names."""

    def __init__(self, data: Dataset, path: Path | None, spreadsheets: Mapping[str, Path]):
        self._data, self._spreadsheets, self._identity = data, spreadsheets, RowIdentity(data)
        self.log = Log(path, lambda records: legacy.convert_records(records, data, self._identity))
        self._keys, self._names = KeyResolver(data, self._identity, self.log), [*data.classes, ""]
        self._by_row, self._by_cell = defaultdict[Location, list](list), defaultdict[str, list](list)
        self._signatures, self.spreadsheet_notes = dict[str, tuple](), dict[str, str]()  # by spreadsheet
        self._state, self._state_version = State({}, {}, [], Counter()), (0, 0)

    def _update(self, records: Sequence[Record] = ()) -> None:
        """Append `records`, and assign the log's new answers to rows."""
        locations: dict[str, Location] = {}
        for entry in self.log.update(records):
            history = self._by_row[locations.setdefault(entry["key"], self._keys.locate_key(entry["key"]))]
            entry.setdefault("replaces", [e["id"] for e in history])  # in formats 1 and 2, the last applied
            history.append(entry)
            self._by_cell[entry.get("cell", "")].append(entry)
        if locations and (descriptions := self._keys.describe_keys(locations)):
            self._update(descriptions)

    def get_state(self) -> State:
        """What the log said about the rows at the last call of `read_spreadsheets`, `record` or `retract`."""
        if (version := (len(self.log.entries), len(self.log.retracted))) != self._state_version:
            self._state, self._state_version = State({}, {}, [], Counter()), version
            live = {
                i: e for i, e in self.log.entries.items() if i not in self.log.retracted and not e.get("late")
            }
            active = live.keys() - {replaced for entry in live.values() for replaced in entry["replaces"]}
            for location, history in sorted(self._by_row.items(), key=lambda item: item[1][-1]["offset"]):
                entries = [entry for entry in history if entry["id"] in active]
                if isinstance(location, int):
                    self._add_row(location, entries)
                else:
                    self._add_unmatched(entries)
            for index in self._state.answers:
                self._state.conflicts.pop(index, None)
        return self._state

    def _add_row(self, index: int, entries: list[Record]) -> None:
        """Add a row's active answers to the state. A skip never conflicts with an answer."""
        label, find_class = int(self._data.labels[index]), self._keys.get_class_index
        given = [(e["key"], name) for e in entries for name in [*e.get("rivals", []), e["answer"]] if name]
        # The text in a spreadsheet is logged as it is if its row is absent, so a name may be "keep".
        classes = {
            label if name == "keep" and find_class(k, name) < 0 else find_class(k, name) for k, name in given
        }
        former = {label if e.get("label") is None else find_class(e["key"], e["label"]) for e in entries}
        problems = {
            "in an order that is unknown": len(classes) > 1,
            "which is no longer a class": -1 in classes,
            "and the label has changed in the data since": given and label not in {-1, *classes, *former},
        }
        if problem := next(filter(problems.get, problems), None):
            listed = " and ".join(dict.fromkeys(repr(name) for _, name in given))
            self._state.conflicts[index] = f"You answered {listed}, {problem}."
        elif given or any(entry["answer"] is None for entry in entries):
            self._state.answers[index] = classes.pop() if given else None

    def _add_unmatched(self, entries: list[Record]) -> None:
        for key, answer, label in ((e["key"], e["answer"], e.get("label")) for e in entries if e["answer"]):
            if column := self._keys.get_other_column(key):
                self._state.other_columns[column] += 1
                continue
            values = {
                n: v for n, v in self.log.values.get(key, {}).items() if n not in self._data.ignored_columns
            }
            self._state.unmatched.append({"answer": answer, "label": label, "values": values})
            reason = f"You answered {answer!r} for a row that may be this one, before the data changed."
            for index in self._keys.match_key(key)[1][:_MAX_CANDIDATES]:
                self._state.conflicts.setdefault(index, reason)

    def current(self) -> tuple[dict[int, int | None], int]:
        """`State.answers`, and the number of answers for no row."""
        self._update()
        return self.get_state().answers, len(self.get_state().unmatched)

    @property
    def fingerprints(self) -> np.ndarray:
        """uint64 [n], distinct, and unchanged by sorting, appending, new columns and new labels."""
        snapshots = [*self.log.snapshots.values(), self._identity.snapshot]
        first = next(s for s in snapshots if names.match_names([self._data.label_name], s["label_column"]))
        return self._identity.compute_fingerprints(first)

    def record(self, answers: Mapping[int, int | None], source: str = "script") -> list[str]:
        """Log a class index, or None for a skip, for each row index. Returns the ids for `retract`."""
        row_count, class_count = len(self._data), len(self._data.classes)
        for index, label in answers.items():
            if require_count("a row index", index, 0) >= row_count:
                raise InputError(f"row index {index} is out of range for {row_count:,} rows")
            if label is not None and require_count("a class index", label, 0) >= class_count:
                raise InputError(f"class index {label} is out of range for {class_count:,} classes")
        # The spreadsheets' current answers are older than these. The next run reports an invalid one.
        with suppress(InputError):
            self.read_spreadsheets()
        keys = self._keys.make_keys(list(answers))
        entries = [
            _make_entry(
                key=key,
                answer=None if answer is None else self._names[answer],
                label=self._names[self._data.labels[index]],
                source=source,
                replaces=[entry["id"] for entry in self._by_row.get(index, [])],
            )
            for (key, index), answer in zip(keys.items(), answers.values(), strict=True)
        ]
        self._update([*self._keys.describe_keys(keys), *entries])
        return [entry["id"] for entry in entries]

    def retract(self, ids: list[str]) -> None:
        """Undo answers, which restores those that they replaced."""
        self._update([{"retracted": ids}])

    def make_cells(self, indices: list[int]) -> list[str]:
        """A new spreadsheet's column `key`: each row's key, and the id of the latest answer that it shows."""
        keys = self._keys.make_keys(indices)
        cells = [
            f"{key}-{self._by_row[i][-1]['id']}" if i in self._by_row else key for key, i in keys.items()
        ]
        self._update(self._keys.describe_keys(keys, with_values=False))
        return cells

    def commit_spreadsheet(self) -> None:
        """Call after replacing suspects.csv: saving an old, empty copy over it then retracts nothing."""
        if self.log.spreadsheet_offsets.get(spreadsheet.SUSPECTS, 0) != len(self.log.entries):
            self._update([{"sheet": spreadsheet.SUSPECTS}])

    def read_spreadsheets(self) -> None:
        """Log the spreadsheets' new and deleted answers. Raises `InputError`."""
        self._update()
        for source, path in ((source, path) for source, path in self._spreadsheets.items() if path.exists()):
            stat = path.stat()
            is_recent = time.time() - stat.st_mtime < 2  # another save could leave that time unchanged
            signature = stat.st_mtime_ns, stat.st_size, is_recent and hash(path.read_bytes())
            if self._signatures.get(source) == signature:
                continue
            with load.translate_errors(path):
                rows = spreadsheet.read_rows(path)
                records = [record for row in rows for record in self._compare_row(row, source)]
            is_new_copy = source != spreadsheet.SUSPECTS and source not in self.log.spreadsheet_offsets
            self._update([*records, {"sheet": source}] if is_new_copy else records)
            edited = [row.number for row in rows if self._has_edited_label(row)]
            self.spreadsheet_notes[source] = spreadsheet.format_note(source, rows, edited)
            self._signatures[source] = signature

    def _has_edited_label(self, row: spreadsheet.SpreadsheetRow) -> bool:
        label = self._keys.get_former_label(row.key)
        is_changed = label is not None and row.label != label
        return is_changed and label not in (self._keys.classes.parse_answer(row.label, None) or [label])

    def _compare_row(self, row: spreadsheet.SpreadsheetRow, source: str) -> list[Record]:
        """The records for the difference between a spreadsheet's row and what the log has of it."""
        is_copy = source != spreadsheet.SUSPECTS
        history = [e for e in self._by_cell.get(row.cell, []) if e["id"] not in self.log.retracted]
        previous = [entry for entry in history if entry["source"] == source]
        if not row.text:
            first_offset = 0 if is_copy else self.log.spreadsheet_offsets.get(source, 0)
            deleted = [e["id"] for e in previous if e["format"] == 3 and e["offset"] >= first_offset]
            return [{"retracted": deleted}] if deleted else []
        location, label = self._keys.locate_key(row.key), self._keys.get_former_label(row.key)
        if label is None and isinstance(location, int):
            label = self._names[self._data.labels[location]]
        candidates = self._keys.classes.parse_answer(row.text, label)
        same = [e for e in history if e.get("text") == row.text or e["answer"] in (*candidates, row.text)]
        if previous and previous[-1] in same:
            return []
        is_renamed = not candidates and self._keys.get_class_index(row.key, row.text) >= 0
        if isinstance(location, int) and len(candidates) != 1 and not is_renamed:
            advice = self._keys.classes.format_advice(row.text, candidates)
            raise InputError(f"row {row.number} has the answer {row.text!r}; {advice}")
        # A cell counts once: a copy that is read for the first time repeats what was read in its original.
        originals = [] if previous or (is_copy and source in self.log.spreadsheet_offsets) else same
        latest = self.log.entries.get(row.cell[20:], {"offset": -1})
        shown = [e for e in [*self._by_row.get(location, []), latest] if 0 <= e["offset"] <= latest["offset"]]
        entry = _make_entry(
            key=row.key,
            answer=candidates[0] if len(candidates) == 1 else row.text,
            label=label,
            source=source,
            replaces=sorted({i for e in [*previous, *originals, *shown] for i in (e["id"], *e["replaces"])}),
            cell=row.cell,
            text=row.text,
            late=bool(originals),
        )
        needs_values = isinstance(location, str) and row.key not in self.log.values
        return [{"values": {row.key: row.values}}, entry] if needs_values else [entry]


def _make_entry(**fields: Any) -> Record:
    return fields | {"id": secrets.token_hex(6), "time": round(time.time())}
