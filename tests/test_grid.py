import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from toy_jobs import ToyJob, wait_until

from banditlib.experiments.grid import missing_jobs, run_grid
from banditlib.experiments.profiles import get_profile
from banditlib.experiments.store import Store
from banditlib.experiments.workers import list_devices

TESTS = Path(__file__).parent


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def get_values(store, jobs):
    return [record and record.arrays["value"][0] for record in store.find(jobs)]


def list_started_jobs(signal_directory):
    """(seed, process id) of the jobs that have started."""
    return sorted(tuple(map(int, path.name.split("-")[1:])) for path in signal_directory.glob("started-*"))


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_only_missing_and_corrupt_runs_are_trained_in_order_in_process(store, caplog):
    jobs = [ToyJob(seed) for seed in (3, 1, 2, 0)]
    run_grid(jobs[1:3], store)
    corrupt_path = store.find_path(jobs[1], "aaa")
    corrupt_path.write_bytes(b"PK")
    assert run_grid(jobs + jobs, store).trained == [ToyJob(3), ToyJob(1), ToyJob(0)]
    assert corrupt_path.name in caplog.text
    assert {int(record.arrays["process"]) for record in store.find(jobs)} == {os.getpid()}
    assert run_grid(jobs, store).trained == []


def test_failures_are_reported_and_stop_no_other_run(store, caplog):
    jobs = [ToyJob(0, fault="diverge"), ToyJob(1, fault="network"), ToyJob(2)]
    outcome = run_grid(jobs, store, time_limit=1000)
    assert ([job for job, _ in outcome.failed], outcome.trained) == (jobs[:2], jobs[2:])
    assert "uniform-0 failed: FloatingPointError: the loss is NaN" in caplog.text


def test_fresh_keeps_each_record_until_its_replacement_is_complete(store):
    run_grid([ToyJob(0), ToyJob(1)], store)
    run_grid([ToyJob(0, value=2), ToyJob(1, fault="diverge")], store, fresh=True)
    assert get_values(store, [ToyJob(0), ToyJob(1)]) == [2, 1]
    assert len(run_grid([ToyJob(0), ToyJob(1)], store, fresh=True).trained) == 2


@pytest.mark.parametrize("fresh", [False, True])
def test_grid_resumes_after_time_limit(store, fresh):
    jobs = [ToyJob(0, value=2), ToyJob(1, value=2, fault="slow"), ToyJob(2, value=2)]
    run_grid([ToyJob(9)], store)  # the first job loads libraries, which must not use up the time
    if fresh:
        run_grid([replace(job, value=1) for job in jobs], store)
    assert run_grid(jobs, store, fresh=fresh, time_limit=1).unfinished == jobs[1:]
    assert missing_jobs(jobs, store, fresh) == jobs[1:]
    assert run_grid(jobs, store, fresh=fresh).trained == jobs[1:]
    assert get_values(store, jobs) == [2, 2, 2]
    provenance = store.find(jobs)[1].provenance
    assert provenance["resumed"] and provenance["seconds"] >= 0.2
    assert {path.suffix for path in store.work_directory.iterdir()} <= {".lock"}


def test_stored_runs_are_retrained_only_if_a_download_has_another_fingerprint(store, monkeypatch):
    monkeypatch.setenv("TOY_DOWNLOAD", "")
    monkeypatch.delenv("TOY_DOWNLOAD")
    run_grid([ToyJob(0)], store)
    jobs = [ToyJob(0, local_fingerprint=None), ToyJob(1, local_fingerprint=None)]
    assert run_grid(jobs[:1], store).trained == []
    assert run_grid(jobs, store).trained == jobs[::-1]
    assert [record.fingerprint for record in store.find(jobs)] == ["downloaded"] * 2
    assert store.find_path(ToyJob(0), "aaa")


def test_only_gpu_jobs_are_assigned_to_available_gpus(monkeypatch, store):
    training = get_profile("quick").base
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # as with an outdated driver
    assert list_devices(training, 1) == ["cpu"]
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert list_devices(training) == ["cuda:0", "cuda:1"]
    assert list_devices(training, 3) == ["cuda:0", "cuda:1", "cuda:0"]
    run_grid([ToyJob()], store)
    assert store.records()[0].provenance["device"] == "cpu"


def test_worker_processes_are_reused_restart_after_crash_and_accept_local_classes(store):
    class Local(ToyJob):
        def run(self, context):
            import torch

            return super().run(context) | {"threads": torch.get_num_threads()}

    jobs = [ToyJob(0, fault="crash"), *(Local(seed) for seed in range(1, 7))]
    outcome = run_grid(jobs, store, workers=2)
    assert [job for job, _ in outcome.failed] == jobs[:1]
    records = store.find(jobs[1:])
    processes = {int(record.arrays["process"]) for record in records}
    assert len(processes) <= 2 and os.getpid() not in processes
    assert {int(record.arrays["threads"]) for record in records} == {1}


def test_second_grid_skips_locked_jobs_and_runs_them_after_the_first_is_killed(store, tmp_path):
    script = f"""
from toy_jobs import Path, ToyJob
from banditlib.experiments.grid import Store, run_grid
jobs = [ToyJob(seed, signal_directory=Path({str(tmp_path)!r})) for seed in range(3)]
run_grid(jobs, Store({str(store.directory)!r}), workers=2)
"""
    jobs = [ToyJob(seed) for seed in range(3)]
    with (
        ThreadPoolExecutor() as threads,
        subprocess.Popen([sys.executable, "-c", script], cwd=TESTS) as first,
    ):
        try:
            wait_until(lambda: len(list_started_jobs(tmp_path)) == 2)
            second = threads.submit(run_grid, jobs, store)
            wait_until(lambda: store.find_path(jobs[2], "aaa"))
            assert get_values(store, jobs) == [None, None, 1] and not second.done()
        finally:
            first.kill()
        assert second.result(60).trained == [jobs[2], jobs[0], jobs[1]]
    wait_until(lambda: all(has_exited(pid) for _, pid in list_started_jobs(tmp_path)), timeout=10)


def test_concurrent_grids_train_each_run_once(store, tmp_path):
    jobs = [ToyJob(0, signal_directory=tmp_path), ToyJob(1)]
    with ThreadPoolExecutor() as threads:
        first = threads.submit(run_grid, jobs, store)
        wait_until(lambda: list_started_jobs(tmp_path))
        second = threads.submit(run_grid, jobs, Store(store.directory))
        wait_until(lambda: store.find_path(jobs[1], "aaa"))
        (tmp_path / "go").touch()
        assert (first.result(60).trained, second.result(60).trained) == (jobs[:1], jobs[1:])


def test_dask_finishes_the_grid_when_one_of_two_workers_is_killed(store, tmp_path):
    distributed = pytest.importorskip("distributed")
    jobs = [*(ToyJob(seed, signal_directory=tmp_path) for seed in range(4)), ToyJob(4, fault="diverge")]
    path = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    scheduler = distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with ThreadPoolExecutor() as threads, scheduler:
        address = scheduler.scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--nthreads=1", "--no-nanny"]
        command += ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        workers = [
            subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path, "BANDITLIB_CACHE": str(cache)})
            for cache in (tmp_path / "a", tmp_path / "b")
        ]
        try:
            scheduler.wait_for_workers(2, timeout=60)
            grid = threads.submit(run_grid, jobs, store, scheduler=address)
            wait_until(lambda: len({pid for _, pid in list_started_jobs(tmp_path)}) == 2)
            workers[0].kill()
            (tmp_path / "go").touch()
            outcome = grid.result(60)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert [(job, type(error)) for job, error in outcome.failed] == [(jobs[4], FloatingPointError)]
    assert [int(record.arrays["process"]) for record in store.find(jobs[:4])] == [workers[1].pid] * 4
    assert len(list_started_jobs(tmp_path)) == 5
