"""Reading typed tables: Parquet, JSON, DataFrames and Hugging Face data sets."""

import json
import mmap
import re
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from banditlib.audit.loading import dataset, images, limits, names, values
from banditlib.errors import InputError


def convert_frame(frame: pd.DataFrame) -> dataset.RawTable:
    """A named index becomes columns."""
    is_named = any(frame.index.names) and set(frame.index.names).isdisjoint(frame.columns)
    frame = frame.reset_index() if is_named else frame
    # Arrow has no text for categories such as pd.cut's intervals.
    columns = (c.cat.rename_categories(str) if c.dtype.name == "category" else c for _, c in frame.items())
    header = names.deduplicate_names([names.normalize_text(str(name)) for name in frame])
    return dataset.RawTable(pa.table(list(map(values.to_arrow, columns)), header), np.arange(len(frame)))


def convert_table(table: pa.Table, schema: pa.Schema) -> dataset.RawTable:
    """Replace the hub's class indices by their names and -1 by null, and string views by strings."""
    columns, classes = dict(zip(table.column_names, table.columns, strict=True)), _get_class_names(schema)
    columns |= {n: c.cast(pa.large_string()) for n, c in columns.items() if c.type == pa.string_view()}
    columns |= {
        n: pa.array(classes[n]).take(pc.if_else(pc.less(c, 0), None, c))
        for n, c in columns.items()
        if n in classes
    }
    return dataset.RawTable(pa.table(columns), np.arange(len(table)))


def _get_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
    return {name: f["names"] for name, f in (features or {}).items() if isinstance(f, dict) and "names" in f}


def read_parquet(paths: list[Path], directory: Path) -> dataset.RawTable:
    """Concatenate files, with a column for each `name=value` partition below `directory`."""
    if any(b'"remove"' in path.read_bytes() for path in directory.glob("_delta_log/*.json")):
        raise InputError(
            "the Delta table has files of earlier versions; export its current version to Parquet"
        )
    options = {"partitioning": "hive", "partition_base_dir": directory.as_posix()}
    source = ds.dataset(files := [path.as_posix() for path in paths], **options)
    shards = list(source.get_fragments())
    if any(
        _get_class_names(shard.physical_schema) != _get_class_names(shards[0].physical_schema)
        for shard in shards
    ):
        raise InputError("the files have different class names; pass the directory of one configuration")
    groups = [shard.metadata.row_group(index) for shard in shards for index in range(shard.num_row_groups)]
    value_count = sum(group.column(i).num_values for group in groups for i in range(group.num_columns))
    limits.check(4 * value_count, limits.MAX_ARRAY_BYTES, "bytes of decoded inputs")
    schema = pa.unify_schemas(
        [source.schema, *(s.physical_schema for s in shards)], promote_options="permissive"
    )
    source = ds.dataset(files, schema, **options)
    if not any(map(images.is_media, schema.types)):
        return convert_table(source.to_table(batch_size=limits.MAX_EXAMPLES), schema)
    with tempfile.TemporaryFile() as file:  # images can be far larger than memory
        with pa.ipc.new_stream(file, schema) as stream:
            for batch in source.to_batches(batch_size=256, batch_readahead=1, fragment_readahead=1):
                stream.write(batch)
        file.flush()
        mapped = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return convert_table(pa.ipc.open_stream(mapped).read_all(), schema)


def read_json(content: bytes) -> dataset.RawTable:
    """Records, one to a line or in a list, or a table as pandas writes it."""
    if is_lines := bool(re.match(rb"\s*\{.*\}\s*[\r\n]\s*\{", content)):
        content = b"[%s]" % b"\n,".join(line if line.strip() else b"null" for line in content.splitlines())
    records, label = json.loads(content), None
    if isinstance(records, dict) and isinstance(records.get("columns"), list):
        rows, count = records.get("data"), len(records["columns"])
        if not isinstance(rows, list) or any(type(row) is not list or len(row) != count for row in rows):
            raise InputError(f'"data" must be a list of rows, each with a value for all {count} "columns"')
        records = [dict(zip(records["columns"], row, strict=True)) for row in rows]
    elif isinstance(records, dict):
        lists = [v for v in records.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        records = lists[0] if len(lists) == 1 else pd.DataFrame(records).to_dict("records")
    if not isinstance(records, list) or not set(map(type, records)) <= {dict, type(None)}:
        raise InputError('each example must be an object, like {"text": "...", "label": "..."}')
    ids = np.flatnonzero([record is not None for record in records]) + is_lines
    records = [record for record in records if record is not None]
    if records and all(isinstance(task.get("data"), dict) and "annotations" in task for task in records):
        records, label = _flatten_label_studio_tasks(records)
    is_nested = any(isinstance(value, dict) for record in records[:100] for value in record.values())
    raw = convert_frame(pd.json_normalize(records) if is_nested else pd.DataFrame(records, dtype=object))
    return dataset.RawTable(raw.table, ids, "line" if is_lines else "index", "", label)


def _flatten_label_studio_tasks(tasks: list[dict]) -> tuple[list[dict], str | None]:
    """Each task's data with the choices of its last annotation; and the question's name, if there is one."""
    results: Iterator[list] = (
        next((a["result"] for a in t["annotations"][::-1] if not a.get("was_cancelled")), []) for t in tasks
    )
    choices = [
        {r["from_name"]: r["value"]["choices"] for r in rs if "choices" in r.get("value", {})}
        for rs in results
    ]
    questions = dict.fromkeys(chain.from_iterable(choices))  # None replaces imported values of these names
    records = [t["data"] | {"id": t.get("id")} | questions | c for t, c in zip(tasks, choices, strict=True)]
    return records, next(iter(questions)) if len(questions) == 1 else None
