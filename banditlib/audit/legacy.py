"""Reading the logs of formats 1 and 2."""

import base64
import re

import numpy as np
import pandas as pd

from banditlib.audit.identity import Row, RowIdentity, format_as_read, hash_bytes, join_hashes
from banditlib.audit.loading import Dataset, images, names, values
from banditlib.audit.log import Record


def convert_records(log: list[Record], data: Dataset, identity: RowIdentity) -> list[Record]:
    """The records of a log in format 3. An answer's `aliases` are the keys that format 2 moved it to."""
    converted, aliases, rows = [], dict[str, list[str]](), dict[str, tuple[list, Row]]()
    for number, record in enumerate(log):
        if "version" in record:
            converted += _convert_description(record, data, identity)
            rows |= {key: (record["columns"], row) for key, row in converted[-1]["rows"].items()}
        elif "moved" in record:
            aliases = {key: [key] for key in record["moved"]} | aliases
            for keys in aliases.values():
                target = record["moved"].get(keys[-1], "")
                if target and not _is_guess(rows.get(keys[-1]), rows.get(target), identity):
                    keys.append(target)
        elif "copy" in record:
            converted.append({"sheet": record["copy"]})
        elif record["format"] == 1:  # it had no ids, and identified a cell by its key alone
            converted.append(record | {"id": str(number + 1), "cell": record["key"]})
        else:
            converted.append(record)
    return [{"aliases": aliases}, *converted]


def _is_guess(before: tuple[list, Row] | None, after: tuple[list, Row] | None, identity: RowIdentity) -> bool:
    """Whether format 2 moved an answer to other content because of an equal running number."""
    if not (before and after) or identity.real_ids:
        return False
    return (
        before[0] == after[0] and before[1].id == after[1].id != 0 and before[1].content != after[1].content
    )


def _convert_description(record: Record, data: Dataset, identity: RowIdentity) -> list[Record]:
    stored = np.frombuffer(base64.b64decode(record["hashes"]), "<u8").reshape(len(record["keys"]), -1)
    ids, ranks, counts, label_counts, *groups = stored.T
    labels = np.array(record["labels"], object)  # those of its duplicates are known only if they are equal
    label_sums = pd.util.hash_array(labels) * counts * (label_counts == counts)
    fields = ids, join_hashes(groups), labels, np.c_[ranks, counts], np.c_[ranks, label_sums]
    id_column = data.id_columns[0] if data.id_columns and ids.any() else None
    is_feature = any(names.normalize_name(data.label_name) in group for group in record["columns"])
    snapshot = {
        "snapshot": record["version"],
        "label_column": "(another)" if is_feature else data.label_name,  # it was not stored
        "file": identity.snapshot["file"],
        "id_column": id_column,
        "has_real_id": id_column in identity.real_ids,
        "columns": record["columns"],
        "order": record["order"],
        "class_samples": [],
        "is_legacy": True,
    }
    rows = map(Row, *(field.tolist() for field in fields), strict=True)
    return [snapshot, {"of": record["version"], "rows": dict(zip(record["keys"], rows, strict=True))}]


def compute_keys_of_format_1(data: Dataset) -> pd.Index:
    """Hashes of the label and the content exactly as it was written, with duplicates numbered by index."""
    if not data.source_table.num_columns or any(map(images.is_media, data.source_table.schema.types)):
        contents = list(map(bytes, data.inputs))
    else:
        partitions = [p.name.partition("=")[0] for p in data.path.glob("**/*=*/")] if data.path else []
        table = data.source_table.select(
            [n for n in data.source_table.column_names if n not in (data.label_name, *partitions)]
        )
        texts = [
            format_as_read(data, c).to_pylist() if values.is_scalar(c.type) else map(repr, c.to_pylist())
            for c in table
        ]
        contents = ["\x1f".join(row).encode() for row in zip(*texts, strict=True)]
    prefixes = [  # LIBSVM's lines began with their labels
        re.sub(r"^([+-]?\d+)[.,]0+$", r"\1", name) + "\0" + (name if data.id_name == "line" else "")
        for name in [*data.classes, ""]
    ]
    pairs = zip(data.labels.tolist(), contents, strict=True)
    hashes = np.frombuffer(b"".join(hash_bytes(prefixes[k].encode() + c) for k, c in pairs), "<u8").copy()
    version = hash_bytes(hashes.tobytes())
    for index in np.flatnonzero(pd.Index(hashes).duplicated(keep=False)):
        hashes[index] = int.from_bytes(hash_bytes(b"%s%d" % (version, index)), "little")
    return pd.Index(hashes)
