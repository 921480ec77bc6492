import socket
from dataclasses import replace

import numpy as np
import pytest
from toy_jobs import ToyJob

from banditlib.errors import InputError
from banditlib.experiments import store as store_module
from banditlib.experiments.job import Context
from banditlib.experiments.runner import run_job
from banditlib.experiments.store import CorruptRecordError, Store, compute_job_key, read_record


def save_jobs(store, *jobs):
    return [store.save(run_job(job, Context())) for job in jobs]


def test_record_round_trips_with_provenance_and_without_host_details(tmp_path):
    (path,) = save_jobs(Store(tmp_path), ToyJob(method="../my sampler", value=2.5))
    record = read_record(path)
    assert path.parent == tmp_path / "toy"
    assert (record.settings["method"], record.arrays["value"]) == ("../my sampler", [2.5])
    assert {"commit", "dirty", "hardware", "seconds", "cpu_seconds"} < set(record.provenance)
    assert record.provenance["versions"]["numpy"] == np.__version__
    assert "/" not in str(record.provenance | {"hardware": ""})
    assert socket.gethostname() not in record.provenance.values()
    assert path.stat().st_size < 2000


def test_key_depends_on_settings_and_version_but_not_numeric_type():
    equal_jobs = ToyJob(noise=0), ToyJob(noise=0.0), ToyJob(seed=np.int64(0), noise=0)
    assert len(set(map(compute_job_key, equal_jobs))) == 1
    assert (
        len(
            {
                compute_job_key(job)
                for job in (ToyJob(), ToyJob(seed=1), ToyJob(noise=0.41), ToyJob(version=2))
            }
        )
        == 4
    )


def test_reading_writes_nothing(tmp_path):
    assert Store(tmp_path / "absent").find([ToyJob()]) == [None]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("local_fingerprint", [None, "aaa", "bbb", "ccc"])
def test_find_uses_only_the_fingerprint_with_most_records(tmp_path, local_fingerprint):
    store = Store(tmp_path)
    save_jobs(store, ToyJob(0), ToyJob(1), ToyJob(1, local_fingerprint="bbb"))
    save_jobs(store, ToyJob(2), ToyJob(3, local_fingerprint="bbb"))
    records = store.find([ToyJob(seed, local_fingerprint=local_fingerprint) for seed in range(4)])
    assert [record and record.fingerprint for record in records] == ["aaa", "aaa", "aaa", None]


def test_local_fingerprint_wins_a_tie(tmp_path):
    store = Store(tmp_path)
    save_jobs(store, ToyJob(), ToyJob(local_fingerprint="bbb"))
    assert store.find([ToyJob(local_fingerprint="bbb")])[0].fingerprint == "bbb"


def test_corrupt_byte_raises_or_leaves_record_unchanged(tmp_path):
    (path,) = save_jobs(Store(tmp_path), ToyJob())
    content, original = path.read_bytes(), read_record(path)
    for offset in range(0, len(content), 3):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x55]) + content[offset + 1 :])
        try:
            record = read_record(path)
        except CorruptRecordError:
            continue
        np.testing.assert_equal(vars(record), vars(original))


@pytest.mark.parametrize("corruption", ["empty", "truncated", "swapped", "pickle"])
def test_corrupt_record_is_logged_once_and_counts_as_missing(tmp_path, caplog, corruption):
    store = Store(tmp_path)
    path, other = save_jobs(store, ToyJob(0), ToyJob(1))
    if corruption == "pickle":
        np.savez(path, __metadata__=np.array([{}], dtype=object))
    else:
        path.write_bytes(
            {"empty": b"", "truncated": path.read_bytes()[:-9], "swapped": other.read_bytes()}[corruption]
        )
    assert store.find([ToyJob(0)]) == [None]
    assert len(store.records()) == 1
    assert caplog.text.count(f"{path.name} is corrupt") == 1


def test_newer_format_raises(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "FORMAT", 99)
        save_jobs(Store(tmp_path), ToyJob())
    with pytest.raises(InputError, match="format 99"):
        Store(tmp_path).find([ToyJob()])


def test_python_objects_are_not_stored(tmp_path):
    with pytest.raises(TypeError, match="objects"):
        Store(tmp_path).save(replace(run_job(ToyJob(), Context()), arrays={"x": np.array([{}])}))
