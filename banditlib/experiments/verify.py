"""Running a record's job again, and comparing the two results."""

import numpy as np

from banditlib.errors import InputError
from banditlib.experiments import correction
from banditlib.experiments.job import Arrays, Context, Job
from banditlib.experiments.runner import run_job
from banditlib.experiments.runs import TrainingRun
from banditlib.experiments.store import Record
from banditlib.experiments.workers import list_devices


def verify(record: Record, progress: bool = False) -> tuple[bool, str]:
    """Whether running the job again agrees with its record, and a message with the differences."""
    job: Job
    if record.kind == "training":
        job = TrainingRun.from_settings(record.settings)
    elif record.kind == "correction":
        job = correction.make_job(record.settings)
    else:
        raise InputError(f"records of kind {record.kind!r} come from a script in benchmarks/; run that again")
    if job.version != record.version:
        raise InputError(f"the record is of version {record.version}, and this banditlib runs {job.version}")
    if job.fingerprint() != record.fingerprint:
        raise InputError(
            f"the record's data set has fingerprint {record.fingerprint}, and this machine has "
            f"{job.fingerprint() or 'none'}; point BANDITLIB_DATA at the record's copy"
        )
    return compare(run_job(job, Context(list_devices(job)[0], progress=progress)).arrays, record.arrays)


def compare(actual: Arrays, expected: Arrays) -> tuple[bool, str]:
    """Whether two results agree within tolerances, and a message with their differences."""
    names = actual.keys() & expected.keys()
    if "test_error" not in names or any(actual[name].shape != expected[name].shape for name in names):
        return False, "The record's arrays differ in name or shape from this job's."
    if all(np.array_equal(actual[name], expected[name], actual[name].dtype.kind == "f") for name in names):
        return True, "The result is identical to the record."
    if not np.array_equal(actual.get("mislabeled", []), expected.get("mislabeled", [])):
        return False, "The record has different mislabeled examples."

    def compute_distance(name: str, last_count: int = 0) -> float:
        return (
            float(np.abs(actual[name] - expected[name])[..., -last_count:].mean()) if name in names else 0.0
        )

    def compute_mean(arrays: Arrays, name: str) -> float:
        return float(arrays[name].mean()) + 1e-30 if name in names else 1.0

    loss_change = compute_distance("train_loss") / compute_mean(expected, "train_loss")
    weight_ratio = compute_mean(actual, "traced_weights") / compute_mean(expected, "traced_weights")
    paired_names = ("test_error", "found") if "found" in names else ()
    t_statistic = max((_compute_max_t_statistic(actual[n] - expected[n]) for n in paired_names), default=0)
    # Processors round differently, and training amplifies that to about the variation between seeds. Methods
    # can be that close in test error, so the selection and the training loss must agree too.
    checks = [  # difference, tolerance, unit
        (compute_distance("test_error", last_count=10), 2, "points in the last ten test errors"),
        (100 * loss_change, 6, "% of the training loss"),
        (100 * compute_distance("mislabeled_share"), 5, "points of mislabeled draws"),
        (100 * compute_distance("coverage"), 0.5, "points of coverage"),
        (abs(np.log10(weight_ratio)), 0.5, "orders of magnitude in the weights"),
        (t_statistic, 5, "standard errors over the trials"),
    ]
    agrees = all(difference <= tolerance for difference, tolerance, _ in checks)
    details = "; ".join(f"{value:.2f} {unit} (tolerance {limit:g})" for value, limit, unit in checks if value)
    relation = "matches" if agrees else "does not match"
    return agrees, f"The result {relation} the record. They differ by {details or 'rounding'}."


def _compute_max_t_statistic(differences: np.ndarray) -> float:
    """Over the budgets, for paired differences of shape (trials, budgets). Rounding errors have mean 0."""
    if len(differences) < 20:
        return 0.0
    standard_errors = differences.std(axis=0, ddof=1) / np.sqrt(len(differences))
    return float(np.max(np.abs(differences.mean(axis=0)) / np.maximum(standard_errors, 1e-3)))
