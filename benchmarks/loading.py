"""Time and memory of `load_dataset` beside pandas' own reader, for each format and two sizes.

The table has an id, 16 numbers, 3 categories and a label; in Excel, its last 7 columns.
"text" has a quoted sentence and a label.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import measure_seconds, report

import banditlib as bl

GERMAN = {"sep": ";", "decimal": ","}
FORMATS = {  # file name: how pandas writes and reads it
    "table.csv": (partial(pd.DataFrame.to_csv, index=False), pd.read_csv),
    "decimal-commas.csv": (
        partial(pd.DataFrame.to_csv, index=False, **GERMAN),
        partial(pd.read_csv, **GERMAN),
    ),
    "text.csv": (partial(pd.DataFrame.to_csv, index=False), pd.read_csv),
    "table.parquet": (pd.DataFrame.to_parquet, pd.read_parquet),
    "table.json": (partial(pd.DataFrame.to_json, orient="records"), pd.read_json),
    "table.jsonl": (
        partial(pd.DataFrame.to_json, orient="records", lines=True),
        partial(pd.read_json, lines=True),
    ),
    "table.xlsx": (
        lambda frame, path: frame.iloc[:, -7:].to_excel(path, index=False),
        partial(pd.read_excel, engine="calamine"),
    ),
}
PEAK = """
import re, sys, banditlib.audit.loading as loading
def get_peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
before = get_peak(); loading.load_dataset(sys.argv[1]); print(get_peak() - before)
"""


def make_table(row_count, is_text):
    rng = np.random.default_rng(0)
    if is_text:
        words = rng.choice(["card,", "payment", "late", "why", "café", "my", "is", "refund"], (row_count, 20))
        frame = pd.DataFrame({"text": list(map(" ".join, words.tolist()))})
    else:
        frame = pd.DataFrame(rng.normal(size=(row_count, 16)).round(4)).add_prefix("x")
        frame.insert(0, "id", [f"r{row}" for row in range(row_count)])
        for name in ("shop", "town", "plan"):
            frame[name] = rng.choice([f"{name} {k}" for k in range(8)], row_count)
    return frame.assign(label=rng.choice(list("abcde"), row_count))


def measure_format(directory, name, row_count):
    write, read = FORMATS[name]
    if not (path := directory / f"{row_count}-{name}").exists():
        write(make_table(row_count, "text" in name), path)
    repeats = 1 if row_count > 50_000 and path.suffix not in (".csv", ".parquet") else 3
    duration, baseline = (
        measure_seconds(partial(reader, path), repeats) for reader in (bl.load_dataset, read)
    )
    memory = float(subprocess.run([sys.executable, "-c", PEAK, path], capture_output=True, check=True).stdout)
    return {
        "format": name,
        "rows": row_count,
        "seconds": duration,
        "pandas": baseline,
        "ratio": duration / baseline,
        "MiB": memory,
    }


if __name__ == "__main__":
    # A directory, if one is given, keeps the generated files for the next run.
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path([*sys.argv[1:], scratch][0])
        report(
            "loading",
            [
                measure_format(directory, name, row_count)
                for name in FORMATS
                for row_count in (50_000, 500_000)
            ],
        )
