"""Timing, and storing a benchmark's table where notebooks and docs find it."""

import os
from pathlib import Path
from timeit import timeit

import numpy as np
import pandas as pd

from banditlib.experiments.provenance import get_provenance
from banditlib.experiments.store import Record, Store
from banditlib.files import CHECKOUT

STORE = Store(Path(os.environ.get("BANDITLIB_RESULTS") or CHECKOUT / "results") / "cpu")


def measure_in_turns(functions, repeats=5, calls=1):
    """The median seconds per call of each function, by name, after one warm-up call.

    The functions take turns, so that a drift in the machine's speed affects all alike.
    """
    times = {name: [] for name in functions}
    for function in functions.values():
        function()
    for _ in range(repeats):
        for name, function in functions.items():
            times[name].append(timeit(function, "import gc; gc.enable()", number=calls) / calls)
    return {name: float(np.median(values)) for name, values in times.items()}


def measure_seconds(function, repeats=3, calls=1):
    return measure_in_turns({"": function}, repeats, calls)[""]


def report(name, rows, device="cpu"):
    """Print rows of measurements, and store them with the commit and the hardware."""
    table = pd.DataFrame(rows)
    print(f"\n{name}\n{table.to_string(index=False, float_format='{:.4g}'.format)}", flush=True)
    arrays = {column: np.array(values.tolist()) for column, values in table.items()}
    STORE.save(Record("benchmark", 1, name, {"name": name}, "none", get_provenance(device), arrays))
