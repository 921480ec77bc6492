"""Stored records as tidy tables."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from banditlib.errors import InputError
from banditlib.experiments.paths import get_bundled_directory
from banditlib.experiments.store import Record, Store
from banditlib.files import CHECKOUT

SETTINGS = (
    "dataset",
    "size",
    "network",
    "method",
    "noise",
    "noise_kind",
    "imbalance",
    "seed",
    "options",
    "held_out",
)
CUSTOM_SETTINGS = ("sampler", "loss", "own_code")  # None unless the run has custom parts
RESULTS = ("best_error", "last_error", "balanced_error", "late_mislabeled")
CURVES = ("test_error", "train_loss", "mislabeled_share")


def open_store(profile: str, results: Path | str | None = None, writable: bool = False) -> Store:
    """The store of `profile` under `results`: by default `results/` here, or else the bundled results."""
    if results is not None:
        return Store(Path(results, profile))
    local, bundled = Path("results", profile), get_bundled_directory("results") / profile
    if local.is_dir():
        return Store(local)
    if not writable or CHECKOUT:
        return Store(bundled)
    if bundled.is_dir():  # an installed package is read-only, and `local` is going to hide its records
        shutil.copytree(bundled, local)
    return Store(local)


def load_runs(
    profile: str = "cpu", results: Path | str | None = None, per_epoch: bool = False
) -> pd.DataFrame:
    """Load every stored training run of a profile, including tuning, sweep and ablation runs.

    Parameters
    ----------
    profile : str, default "cpu"
        The name of the store's directory under `results`.
    results : Path or str, optional
        By default `results/` in the working directory if it has this profile, else the bundled results.
    per_epoch : bool, default False
        Whether to return a row for each epoch, as `epoch_table` does, in place of one for each run.

    Returns
    -------
    DataFrame
        The settings; `best_error`, `last_error`, `balanced_error` and `late_mislabeled` (mislabeled examples
        among the draws of the last 5% of the epochs), in percent; `commit`, `hardware` and `seconds`;
        `fingerprint` and `version`. Do not average over fingerprints, which identify copies of the data
        set, or over a method's versions.

    Raises
    ------
    InputError
        If the profile has no stored training run.

    Examples
    --------
    >>> runs = load_runs("densenet")
    >>> set(runs["network"])
    {'densenet40'}
    >>> bool((runs["best_error"] <= runs["last_error"]).all())
    True
    """
    store = open_store(profile, results)
    if not (records := store.records("training")):
        raise InputError(
            f"{store.directory} contains no training runs; run `banditlib reproduce --profile {profile}`"
        )
    runs = make_run_table(records).assign(fingerprint=[record.fingerprint for record in records])
    runs["version"] = [record.version for record in records]
    for name in ("commit", "hardware", "seconds"):
        runs[name] = [record.provenance[name] for record in records]
    return epoch_table(runs).drop(columns=list(RESULTS)) if per_epoch else runs.drop(columns="arrays")


def make_run_table(records: Iterable[Record]) -> pd.DataFrame:
    """A row for each run: its settings, its summary metrics and its record's `arrays`."""
    rows = []
    for record in records:
        arrays, errors = record.arrays, record.arrays["test_error"].astype(float)
        late_mislabeled = 100 * arrays["mislabeled_share"][-max(1, len(errors) // 20) :].mean(dtype=float)
        results = errors.min(), errors[-1], arrays["class_errors"].mean(), late_mislabeled
        custom = [record.settings.get(name) for name in CUSTOM_SETTINGS]
        recipe = len(errors), record.settings["recipe"].get("mixup", 0.0)
        rows.append([*(record.settings[name] for name in SETTINGS), *recipe, *custom, *results, arrays])
    return pd.DataFrame(rows, columns=[*SETTINGS, "epochs", "mixup", *CUSTOM_SETTINGS, *RESULTS, "arrays"])


def epoch_table(runs: pd.DataFrame, curves: Sequence[str] = CURVES) -> pd.DataFrame:
    """Expand a table of runs to a row for each epoch.

    Parameters
    ----------
    runs : DataFrame
        From `stored_runs`, with the columns `epochs` and `arrays`.
    curves : sequence of str, default ("test_error", "train_loss", "mislabeled_share")
        The names of arrays of shape (epochs,), each of which becomes a column.

    Returns
    -------
    DataFrame
        The columns of `runs` except `arrays`, `epoch` (from 1), and `curves`.

    Raises
    ------
    KeyError
        If a run lacks one of `curves`.

    Examples
    --------
    >>> runs = pd.DataFrame({"epochs": [2], "arrays": [{"test_error": [30.0, 20.0]}]})
    >>> epoch_table(runs, ["test_error"])
       epochs  epoch  test_error
    0       2      1        30.0
    1       2      2        20.0
    """
    table = runs.loc[runs.index.repeat(runs["epochs"])].drop(columns="arrays")
    table["epoch"] = table.groupby(level=0).cumcount() + 1
    for name in curves:
        table[name] = np.concatenate([[], *(arrays[name] for arrays in runs["arrays"])])
    return table.reset_index(drop=True)


def load_benchmark_table(name: str, results: Path | str | None = None) -> pd.DataFrame | None:
    """The table that a script in `benchmarks/` has stored, or None."""
    records = open_store("cpu", results).records("benchmark")
    return next((pd.DataFrame(record.arrays) for record in records if record.name == name), None)
