"""Resolving the keys in the log and the spreadsheets to the rows and classes of the current input."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from banditlib.audit import legacy
from banditlib.audit.identity import Row, RowIdentity
from banditlib.audit.loading import Dataset, names
from banditlib.audit.log import Log, Record
from banditlib.audit.spreadsheet import ClassNameResolver

type Location = int | str  # a row's index, or the key of a row that is not found


class KeyResolver:
    """A key names one row of one snapshot. The log describes that row, so that later versions can find it."""

    def __init__(self, data: Dataset, identity: RowIdentity, log: Log):
        self._data, self._identity, self._log = data, identity, log
        self.classes = ClassNameResolver(data.classes)
        self.match_key, self._get_renames = cache(self._compute_match), cache(self._compute_renames)
        self._get_keys_of_format_1 = cache(lambda: legacy.compute_keys_of_format_1(data))

    def make_keys(self, indices: Sequence[int]) -> dict[str, int]:
        """The current key of each row, mapped to its index."""
        hashes = self._identity.keys[np.asarray(indices, int)].tolist()
        return {f"k3-{value:016x}": int(index) for value, index in zip(hashes, indices, strict=True)}

    def describe_keys(self, locations: Mapping[str, Location], with_values: bool = True) -> list[Record]:
        """The records that the log lacks to find these rows again. They migrate keys of formats 1 and 2."""
        indices = {key: index for key, index in locations.items() if isinstance(index, int)}
        new = {key: index for key, index in indices.items() if not self._is_current_format(key)}
        rows = dict(zip(new, self._identity.describe_rows(list(new.values())), strict=True))
        unstored = [key for key in indices if with_values and key not in self._log.values]
        values = {key: self._identity.get_values(indices[key]) for key in unstored}
        snapshot = self._identity.snapshot
        records = [snapshot] if rows and snapshot["snapshot"] not in self._log.snapshots else []
        return (
            [*records, {"of": snapshot["snapshot"], "rows": rows, "values": values}] if rows or values else []
        )

    def _is_current_format(self, key: str) -> bool:
        return key in self._log.rows and "is_legacy" not in self._log.rows[key][0]

    def locate_key(self, key: str) -> Location:
        aliases = self._log.aliases.get(key, [key])
        if self.get_other_column(key):
            return key
        indices = (
            self.match_key(alias)[0] for alias in ([key] if self._is_current_format(key) else aliases[::-1])
        )
        return next((index for index in indices if index is not None), aliases[-1])

    def get_other_column(self, key: str) -> str:
        """The label column that `key` belongs to, or "" if that is the current one."""
        name = self._log.rows[key][0]["label_column"] if key in self._log.rows else self._data.label_name
        return "" if names.match_names([self._data.label_name], name) else name

    def get_former_label(self, key: str) -> str | None:
        return Row(*self._log.rows[key][1]).label if key in self._log.rows else None

    def _compute_match(self, key: str) -> tuple[int | None, list[int]]:
        """The result of `RowIdentity.match_row`."""
        is_format_1 = key.startswith("k1") and key not in self._log.rows
        hashes = self._get_keys_of_format_1() if is_format_1 else self._identity.keys
        if (value := np.uint64(int(key[3:], 16))) in hashes:
            return hashes.get_loc(value), []
        if key not in self._log.rows:
            return None, []
        snapshot, row = self._log.rows[key]
        return self._identity.match_row(snapshot, Row(*row), self._log.values.get(key, {}))

    def get_class_index(self, key: str, name: str) -> int:
        """The current index of the class that had `name` when `key` was made, or -1."""
        index = self.classes.get_index(name)
        if index < 0 and name and key in self._log.rows:
            return self._get_renames(self._log.rows[key][0]["snapshot"]).get(name, -1)
        return index

    def _compute_renames(self, snapshot_id: str) -> dict[str, int]:
        """A snapshot's class is renamed if its sample rows now have one class that the snapshot lacked."""
        snapshot, labels = self._log.snapshots[snapshot_id], defaultdict[str, set[int]](set)
        samples = [Row(*row) for row in snapshot["class_samples"]]
        former = {-1, *(self.classes.get_index(row.label) for row in samples)}
        for row in samples:
            if (index := self._identity.match_row(snapshot, row, {})[0]) is not None:
                labels[row.label] |= {int(self._data.labels[index])} - former
        return {name: indices.pop() for name, indices in labels.items() if len(indices) == 1}
