"""Run the jobs that a store lacks. Safe to kill at any time, and to run concurrently."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import groupby

from filelock import FileLock, Timeout
from tqdm import tqdm

from banditlib.data.sources import compute_digest
from banditlib.errors import require_count
from banditlib.experiments.job import Context, Job
from banditlib.experiments.runner import discard_checkpoint, get_checkpoint_path
from banditlib.experiments.runs import TrainingRun
from banditlib.experiments.store import Store, compute_job_key, get_dataset_id
from banditlib.experiments.workers import Worker, connect_dask_workers, list_devices, start_local_workers

_POLL_SECONDS = 0.5
_logger = logging.getLogger(__name__)


@dataclass
class Outcome:
    """The result of `run_grid`. A job in none of the lists was stored before, or by another process.

    Attributes
    ----------
    trained : list of Job
    failed : list of (Job, BaseException)
    unfinished : list of Job
        Stopped or not yet started at the time limit.
    """

    trained: list[Job] = field(default_factory=list)
    failed: list[tuple[Job, BaseException]] = field(default_factory=list)
    unfinished: list[Job] = field(default_factory=list)


def run_grid(
    jobs: Sequence[Job],
    store: Store,
    *,
    workers: int | None = 1,
    fresh: bool = False,
    scheduler: str | None = None,
    time_limit: float | None = None,
    progress: bool = True,
) -> Outcome:
    """Run, in order, the jobs that are not stored for this machine's copy of their data set.

    Parameters
    ----------
    jobs : sequence of Job
        Such as the result of `Profile.grid`. Duplicates run once.
    store : Store
        Receives the records, locks and checkpoints.
    workers : int or None, default 1
        The number of concurrent jobs; None for one per GPU, or else one per core. A single worker runs in
        this process.
    fresh : bool, default False
        Run stored jobs again. Each old record stays until its replacement is complete.
    scheduler : str, optional
        The address of a Dask scheduler whose workers run the jobs.
    time_limit : float, optional
        The seconds after which running jobs checkpoint and stop. The same call resumes them.
    progress : bool, default True
        Whether to show progress bars.

    Returns
    -------
    Outcome
        A job that raises is logged and listed in `failed`; the others continue.

    Raises
    ------
    InputError
        If `workers` is not a positive integer, `scheduler` is unreachable, or a value that a run's custom
        code refers to has changed since the run was created.

    Examples
    --------
    >>> import tempfile
    >>> from banditlib.recipe import Recipe
    >>> jobs = [TrainingRun("digits", 128, "mlp", Recipe(epochs=1))]
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     [len(run_grid(jobs, Store(directory), progress=False).trained) for _ in range(2)]
    [1, 0]
    """
    if workers is not None:
        require_count("workers", workers)
    for job in jobs:
        if isinstance(job, TrainingRun):
            job.check_unchanged()
    context = Context(deadline=None if time_limit is None else time.time() + time_limit, progress=progress)
    grid = _Grid(jobs, store, fresh, is_remote=bool(scheduler))
    if grid.stale_until == math.inf:
        store.work_directory.mkdir(parents=True, exist_ok=True)
        grid.fresh_marker.touch()
        grid.stale_until = grid.fresh_marker.stat().st_mtime_ns

    # A download or a remote worker may reveal a different fingerprint, for which more jobs are missing.
    for _ in range(2):
        groups = groupby(
            grid.find_missing_jobs(), lambda job: [] if scheduler else list_devices(job, workers)
        )
        for devices, group in groups:
            batch = list(group)
            if scheduler:
                grid.run_jobs(batch, connect_dask_workers(scheduler, len(batch)), context)
            else:
                grid.run_jobs(batch, start_local_workers(devices[: len(batch)]), context)
    grid.outcome.unfinished.sort(key=grid.jobs.index)
    if fresh and not grid.outcome.unfinished:
        grid.fresh_marker.unlink(missing_ok=True)
    return grid.outcome


def missing_jobs(
    jobs: Sequence[Job], store: Store, fresh: bool = False, is_remote: bool = False
) -> list[Job]:
    """The jobs that `run_grid` would start, with a scheduler if `is_remote`. Writes nothing."""
    return _Grid(jobs, store, fresh, is_remote).find_missing_jobs()


class _Grid:
    """Only this process takes locks and writes records, so killing it blocks no other process."""

    def __init__(self, jobs: Sequence[Job], store: Store, fresh: bool, is_remote: bool) -> None:
        jobs_by_key = {compute_job_key(job): job for job in jobs}
        self.jobs, self.store, self.outcome = list(jobs_by_key.values()), store, Outcome()
        self.attempted_keys: set[str] = set()
        self.queue: list[Job] = []
        self.queue_lock, self.is_interrupted = threading.Lock(), False
        # Its modification time is the start of a `fresh` call on these jobs, so that the call can resume.
        self.fresh_marker = store.work_directory / f"{compute_digest(*map(str.encode, jobs_by_key))}.fresh"
        start = self.fresh_marker.stat().st_mtime_ns if fresh and self.fresh_marker.exists() else math.inf
        self.stale_until = start if fresh else 0

        jobs_by_dataset = {get_dataset_id(job): job for job in jobs}
        self.local_fingerprints = {dataset: job.fingerprint() for dataset, job in jobs_by_dataset.items()}
        # Without a local copy, any stored copy serves, unless a missing job is going to download another.
        jobs_without_data = [job for job in jobs if self.local_fingerprints[get_dataset_id(job)] is None]
        self.fingerprints = {**self.local_fingerprints, **store.choose_fingerprints(jobs_without_data)}
        for job in jobs_without_data:
            if not is_remote and hasattr(job, "download_fingerprint") and not self._is_stored(job):
                self.fingerprints[get_dataset_id(job)] = job.download_fingerprint

    def find_missing_jobs(self) -> list[Job]:
        candidates = (job for job in self.jobs if compute_job_key(job) not in self.attempted_keys)
        return [job for job in candidates if not self._is_stored(job)]

    def run_jobs(self, jobs: list[Job], pool: AbstractContextManager[list[Worker]], context: Context) -> None:
        self.store.work_directory.mkdir(parents=True, exist_ok=True)
        self.queue = list(jobs)
        with (
            ThreadPoolExecutor(len(jobs)) as threads,
            pool as workers,
            tqdm(total=len(jobs), desc="Runs", unit="run", smoothing=0, disable=not context.progress) as bar,
        ):
            parallel_map = threads.map if len(workers) > 1 else map
            try:
                list(parallel_map(lambda worker: self._process_queue(worker, context, bar), workers))
            except BaseException:
                self.is_interrupted = True
                raise
        self.outcome.unfinished += self.queue
        self.attempted_keys.update(map(compute_job_key, jobs))

    def _process_queue(self, worker: Worker, context: Context, bar: tqdm) -> None:
        while self.queue and not context.is_past_deadline() and not self.is_interrupted:
            if acquired := self._acquire_job():
                job, lock = acquired
                try:
                    bar.update(self._is_stored(job) or self._attempt_job(job, worker, context))
                finally:
                    lock.release()
            elif self.queue:
                bar.set_postfix_str("waiting for another process on this store")
                time.sleep(_POLL_SECONDS)

    def _is_stored(self, job: Job) -> bool:
        path = self.store.find_path(job, self.fingerprints[get_dataset_id(job)])
        return bool(path and path.stat().st_mtime_ns > self.stale_until and self.store.read(path))

    def _acquire_job(self) -> tuple[Job, FileLock] | None:
        """Lock and dequeue the first job that no other process has locked."""
        with self.queue_lock:
            for index, job in enumerate(self.queue):
                lock = FileLock(self.store.work_directory / f"{compute_job_key(job)}.lock")
                try:
                    lock.acquire(blocking=False)
                except Timeout:
                    continue
                return self.queue.pop(index), lock
        return None

    def _attempt_job(self, job: Job, worker: Worker, context: Context) -> bool:
        """Run a job and store its record or report its failure. False if it stopped and can be resumed."""
        dataset, key = get_dataset_id(job), compute_job_key(job)
        checkpoint = get_checkpoint_path(self.store.work_directory, job, self.local_fingerprints[dataset])
        if checkpoint.exists() and checkpoint.stat().st_mtime_ns <= self.stale_until:
            discard_checkpoint(checkpoint)
        try:
            record = worker(job, replace(context, checkpoint=checkpoint))
            self.store.save(record)
        except Exception as error:
            if self.is_interrupted or (isinstance(error, TimeoutError) and context.is_past_deadline()):
                self.outcome.unfinished.append(job)
                return False
            _logger.warning("%s failed: %s: %s", job.name, type(error).__name__, error)
            self.outcome.failed.append((job, error))
            return True
        # Checkpoints and the temporary files of killed processes. The lock file matches neither pattern.
        for pattern in (f".work/*{key}.*.*", f"{job.kind}/.*.{key}.*.tmp"):
            for path in self.store.directory.glob(pattern):
                path.unlink(missing_ok=True)
        self.outcome.trained.append(job)
        self.fingerprints[dataset] = record.fingerprint
        self.local_fingerprints[dataset] = self.local_fingerprints[dataset] or job.fingerprint()
        return True
