"""How long jobs will take on this machine, and what they will download."""

import heapq
import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from statistics import fmean

from banditlib.experiments.job import Context, Job
from banditlib.experiments.provenance import describe_hardware
from banditlib.experiments.store import Record, Store, compute_job_key, get_dataset_id
from banditlib.experiments.workers import list_devices

_SCALE_SETTINGS = ("dataset", "size", "network", "recipe")


def estimate_durations(jobs: Sequence[Job], store: Store) -> dict[str, float]:
    """The seconds for each job, by key; NaN where there is no estimate."""
    records = {kind: store.records(kind) for kind in {job.kind for job in jobs}}
    return {compute_job_key(job): _estimate_duration(job, records[job.kind]) for job in jobs}


def _estimate_duration(job: Job, records: list[Record]) -> float:
    """In order of preference: records from this hardware, a few timed steps, records from other hardware."""
    device, settings = list_devices(job, 1)[0], job.settings
    similar = [r for r in records if all(r.settings.get(key) == settings.get(key) for key in _SCALE_SETTINGS)]
    local = [record for record in similar if record.provenance["hardware"] == describe_hardware(device)]
    if not local and hasattr(job, "estimate_seconds"):
        return job.estimate_seconds(Context(device))
    similar = local or similar
    same_method = [record for record in similar if record.settings.get("method") == settings.get("method")]
    clock = "cpu_seconds" if device == "cpu" else "seconds"
    return fmean([record.provenance[clock] for record in same_method or similar] or [math.nan])


def format_estimate(jobs: Sequence[Job], durations: Mapping[str, float], workers: int | None = None) -> str:
    """State the wall time of `run_grid` for `jobs`, given their `estimate_durations`, and its downloads."""
    timed_jobs = [job for job in jobs if not math.isnan(durations[compute_job_key(job)])]
    total_seconds, worker_count = 0.0, 0
    for devices, group in groupby(timed_jobs, lambda job: list_devices(job, workers)):
        finish_times = [0.0] * len(devices)
        for job in group:  # the first idle worker takes the next job
            heapq.heapreplace(finish_times, finish_times[0] + durations[compute_job_key(job)])
        total_seconds += max(finish_times)
        worker_count = max(worker_count, min(len(devices), len(timed_jobs)))
    sentences = []
    if timed_jobs:
        sentences.append(f"Estimated time: {format_duration(total_seconds)}, {worker_count} at a time.")
    if untimed_count := len(jobs) - len(timed_jobs):
        sentences.append(f"There is no time estimate for {format_run_count(untimed_count)}.")
    if downloads := {name for job in jobs for name in getattr(job, "list_downloads", list)()}:
        sentences.append(f"Training first downloads {', '.join(sorted(downloads))}.")
    return " ".join(sentences)


def format_retraining(jobs: Sequence[Job], planned: Sequence[Job], store: Store) -> str:
    """A sentence on the `planned` jobs that `store` has for another fingerprint, or "" if there are none."""
    fingerprints = store.choose_fingerprints(jobs)
    count = sum(bool(store.find_path(job, fingerprints.get(get_dataset_id(job)))) for job in planned)
    if not count:
        return ""
    return (
        f" That includes {count} stored for a different copy of the data set, because results"
        " from different copies are not comparable."
    )


def format_run_count(count: int) -> str:
    return "1 run" if count == 1 else f"{count} runs"


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.1f} s"
