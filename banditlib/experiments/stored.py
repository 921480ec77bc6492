"""Stored runs for a notebook: load those that exist, and report or train the others."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from banditlib.errors import InputError
from banditlib.experiments.job import Job
from banditlib.experiments.profiles import get_profile
from banditlib.experiments.store import NoRunsError, Record, Store, compute_job_key, get_dataset_id
from banditlib.experiments.tables import make_run_table, open_store
from banditlib.plots import display_markdown, get_label
from banditlib.plots.output import get_figure_directory

_MAX_LISTED_NAMES = 4
_GENERIC_PLAN = "them; run this cell for the number of runs, the time and the downloads on your machine."


def load_stored_records(
    jobs: Sequence[Job], profile: str, results: Path | str | None = None, train: bool = False
) -> list[Record]:
    """The records of `jobs`, in order, with one fingerprint per data set. See `stored_runs`."""
    if not isinstance(train, bool):
        raise InputError(f"train must be True or False, got {train!r}")
    store = open_store(profile, results)
    records = store.find(jobs)
    if None in records:
        # A data set whose runs are all stored needs no training, whichever copy of it this machine has.
        datasets = {get_dataset_id(job) for job, record in zip(jobs, records, strict=True) if not record}
        affected_jobs = [job for job in jobs if get_dataset_id(job) in datasets]
        # The plan depends on the machine, and a redraw's output is committed.
        is_redraw = get_figure_directory() and not train
        plan = _GENERIC_PLAN if is_redraw else _describe_training(affected_jobs, store)
        if train:
            from banditlib.experiments.grid import run_grid  # imports torch, which reading does not need

            display_markdown(f"Training {plan}")
            store = open_store(profile, results, writable=True)
            run_grid(affected_jobs, store, workers=None)
            records = store.find(jobs)
        if None in records:
            next_step = "Training failed." if train else f"`train = True` trains {plan}"
            display_markdown(f"{_describe_missing_runs(jobs, records)} {next_step}")
    return [record for record in records if record]


def _describe_missing_runs(jobs: Sequence[Job], records: Sequence[Record | None]) -> str:
    missing = {
        compute_job_key(job): job.name for job, record in zip(jobs, records, strict=True) if not record
    }
    listed = dict(Counter(missing.values()).most_common(_MAX_LISTED_NAMES))
    names = [f"`{name}` ({count} variants)" if count > 1 else f"`{name}`" for name, count in listed.items()]
    if unlisted_count := len(missing) - sum(listed.values()):
        names.append(f"and {unlisted_count} more")
    job_count = len(set(map(compute_job_key, jobs)))
    return f"**{len(missing)} of {job_count} runs are not stored** and are omitted: {', '.join(names)}."


def _describe_training(jobs: Sequence[Job], store: Store) -> str:
    """The number of runs that `run_grid` would train, their time, and the downloads."""
    from banditlib.experiments import estimates, grid  # imports torch, which reading does not need

    planned = grid.missing_jobs(jobs, store)
    text = f"**{estimates.format_run_count(len(planned))}**."
    text += estimates.format_retraining(jobs, planned, store)
    text += f" {estimates.format_estimate(planned, estimates.estimate_durations(planned, store))}"
    has_download = any(not hasattr(job, "download_fingerprint") and not job.fingerprint() for job in planned)
    if has_download and store.choose_fingerprints(jobs):
        text += " If a download differs from the stored runs' data, those runs are trained again too."
    return text


def stored_runs(
    jobs: Sequence[Job],
    profile: str,
    results: Path | str | None = None,
    train: bool = False,
    required: bool = True,
) -> pd.DataFrame:
    """Load the stored runs among `jobs` as a table, and report or train the missing ones.

    Results from different copies of a data set are never mixed. If a run is missing and this machine's copy
    differs from that of the stored runs, all `jobs` on that data set are trained. If none is missing,
    nothing is trained.

    Parameters
    ----------
    jobs : sequence of TrainingRun
    profile : str
        The name of the store's directory under `results`.
    results : Path or str, optional
        By default `results/` in the working directory if it has this profile, else the bundled results.
    train : bool, default False
        Whether to train the missing runs. If False, a message names them, and states how many runs
        `train=True` trains, the estimated time and any download.
    required : bool, default True
        Whether an empty result is an error.

    Returns
    -------
    DataFrame
        A row for each stored job, in order: its settings and errors as in `load_runs`, the record's `arrays`,
        and the display names `Method` and `Labels`.

    Raises
    ------
    InputError
        If `train` is not a bool, or if `required` and no run is stored.

    Examples
    --------
    >>> runs = stored_runs(get_profile("cpu").grid(["uniform", "fpl"], [0.4], [0]), "cpu")
    >>> runs[["Method", "Labels", "seed"]].to_numpy().tolist()
    [['Uniform', '40% noise', 0], ['FPL', '40% noise', 0]]
    """
    records = load_stored_records(jobs, profile, results, train)
    if required and not records:
        raise NoRunsError(
            "None of these runs is stored, so execution stops here. Later cells may need more runs."
        )
    return add_display_columns(records, profile)


def load_main_runs(profile: str, results: Path | str | None = None) -> pd.DataFrame:
    """The stored part of a profile's main grid, without a message about missing runs."""
    records = open_store(profile, results).find(get_profile(profile).grid())
    return add_display_columns([record for record in records if record], profile)


def choose_noise_rate(profile: str, results: Path | str | None, preferred: float) -> float:
    """`preferred`, unless the profile has stored runs only at other rates; then the most frequent rate."""
    rates = load_main_runs(profile, results)["noise"]
    return preferred if rates.empty or preferred in set(rates) else float(rates.mode()[0])


def add_display_columns(records: Sequence[Record], profile: str) -> pd.DataFrame:
    """`make_run_table`, with the columns `Method` and `Labels` for legends and headings."""
    runs = make_run_table(records).assign(profile=profile)
    titles = map(_format_labels, runs["dataset"], runs["noise"], runs["noise_kind"])
    return runs.assign(Method=runs["method"].map(get_label), Labels=list(titles))


def _format_labels(dataset: str, noise: float | str, noise_kind: str) -> str:
    if isinstance(noise, str):
        return f"CIFAR-10N {noise}"
    if not noise:
        return "Observed labels" if dataset.startswith("own:") else "Clean labels"
    qualifier = {"pair": "pair ", "instance": "instance-dependent "}.get(noise_kind, "")
    return f"{100 * noise:g}% {qualifier}noise"
