"""Workers that run jobs: this process, local processes, or a Dask cluster."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from joblib import cpu_count
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor
from tqdm import tqdm

from banditlib.data.sources import get_cache_directory
from banditlib.errors import InputError
from banditlib.experiments.job import Context, Job
from banditlib.experiments.runner import discard_checkpoint, get_checkpoint_path, run_job
from banditlib.experiments.store import Record

Worker = Callable[[Job, Context], Record]  # runs one job at a time

_SINGLE_THREAD_ENVIRONMENT = {
    f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")
}
_job_lock = threading.Lock()  # Dask may give a worker several threads


def list_devices(job: Job, workers: int | None = None) -> list[str]:
    """The device of each worker for `job`. If `workers` is None: one per GPU, or else one per core."""
    # With an outdated driver, torch counts GPUs that it cannot use.
    on_gpu = getattr(job, "uses_gpu", False) and torch.cuda.is_available()
    devices = [f"cuda:{k}" for k in range(torch.cuda.device_count())] if on_gpu else ["cpu"] * cpu_count()
    return [devices[k % len(devices)] for k in range(workers or len(devices))]


@contextmanager
def start_local_workers(devices: list[str]) -> Iterator[list[Worker]]:
    """A single worker runs in this process. Several get a process each, so that a crash fails one job."""
    pools: dict[int, ProcessPoolExecutor] = {}

    def run_in_subprocess(index: int, job: Job, context: Context) -> Record:
        if index not in pools:
            pool = ProcessPoolExecutor(
                1, initializer=_exit_with_parent, initargs=(os.getpid(),), env=_SINGLE_THREAD_ENVIRONMENT
            )
            stack.callback(pool.shutdown, kill_workers=True)
            pools[index] = pool
        context = replace(context, device=devices[index], progress=False)
        try:
            return pools[index].submit(run_job, job, context).result()
        except BrokenProcessPool:
            del pools[index]
            raise

    with ExitStack() as stack:
        if len(devices) == 1:
            yield [lambda job, context: run_job(job, replace(context, device=devices[0]))]
        else:
            yield [partial(run_in_subprocess, index) for index in range(len(devices))]


def _exit_with_parent(parent_pid: int) -> None:
    """Exit this process, leaking no resource, when its parent is killed."""
    tqdm.set_lock(threading.RLock())  # tqdm's default lock is a named semaphore

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()


@contextmanager
def connect_dask_workers(address: str, job_count: int) -> Iterator[list[Worker]]:
    """A worker for each job, so that Dask queues them all. Records are returned over the network."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install distributed") from None
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot connect to the Dask scheduler at {address}: {error}") from None

    def submit_job(job: Job, context: Context) -> Record:
        # The closure keeps Dask from traversing the job in search of futures.
        return client.submit(lambda: _run_on_dask_worker(job, context.deadline), pure=False).result()

    with client:
        yield [submit_job] * job_count


def _run_on_dask_worker(job: Job, deadline: float | None) -> Record:
    with _job_lock:
        if deadline is not None and time.time() >= deadline:
            raise TimeoutError(f"{job.name} was still queued at the time limit")
        checkpoint = get_checkpoint_path(get_cache_directory() / "checkpoints", job, job.fingerprint())
        checkpoint.parent.mkdir(parents=True, exist_ok=True)
        record = run_job(job, Context(list_devices(job)[0], checkpoint, deadline))
        discard_checkpoint(checkpoint)
        return record
