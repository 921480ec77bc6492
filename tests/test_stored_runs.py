"""What a notebook announces about missing runs, what `train=True` then trains, and invalid parameters."""

import re
from dataclasses import replace

import pytest
from toy_jobs import ToyJob

from banditlib.data import cifar
from banditlib.errors import InputError
from banditlib.experiments import estimates, paths, tables, workers
from banditlib.experiments.correction import list_figure_runs
from banditlib.experiments.job import Context
from banditlib.experiments.profiles import get_profile
from banditlib.experiments.runner import run_job
from banditlib.experiments.runs import TrainingRun
from banditlib.experiments.store import NoRunsError, Record, Store
from banditlib.experiments.stored import load_stored_records, stored_runs

PROFILE = get_profile("cpu")
JOBS = PROFILE.grid(["uniform", "fpl"], [0.4], [0, 1])


@pytest.fixture(autouse=True)
def single_core(monkeypatch):
    monkeypatch.setattr(workers, "cpu_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


def make_record(job, fingerprint):
    return Record(job.kind, job.version, job.name, job.settings, fingerprint, {"hardware": "other"}, {})


def mock_training(monkeypatch, local_fingerprint):
    """Replace CIFAR-10 and training, which is estimated at 10 minutes. Returns the list of trained jobs."""
    trained = []

    def get_fingerprint():
        return local_fingerprint or (cifar.ORIGINAL if trained else None)

    def run_mock_job(job, context):
        trained.append(job)
        return make_record(job, get_fingerprint())

    monkeypatch.setattr(cifar, "fingerprint", get_fingerprint)
    monkeypatch.setattr(workers, "run_job", run_mock_job)
    monkeypatch.setattr(TrainingRun, "estimate_seconds", lambda self, context: 600.0)
    return trained


@pytest.mark.parametrize(
    ("local_fingerprint", "original_count", "expected_count"),
    [("jpeg", 0, 1), (cifar.ORIGINAL, 0, 4), (None, 0, 4), (cifar.ORIGINAL, 1, 3), (None, 1, 3)],
)
def test_training_matches_the_announced_count_time_and_download(
    tmp_path, monkeypatch, capsys, local_fingerprint, original_count, expected_count
):
    trained, store = mock_training(monkeypatch, local_fingerprint), Store(tmp_path / "cpu")
    for job in JOBS[:3]:
        store.save(make_record(job, "jpeg"))
    for job in JOBS[:original_count]:
        store.save(make_record(job, cifar.ORIGINAL))
    assert len(load_stored_records(JOBS, "cpu", tmp_path)) == 3 and not trained
    message = capsys.readouterr().out
    assert "1 of 4 runs are not stored" in message and "fpl-noise=0.4-seed=1" in message
    assert f"trains **{expected_count} run" in message and f"{10 * expected_count}.0 min" in message
    assert ("downloads CIFAR-10" in message) == (local_fingerprint is None)
    assert ("different copy" in message) == (local_fingerprint != "jpeg")

    records = load_stored_records(JOBS, "cpu", tmp_path, train=True)
    assert len(trained) == expected_count
    assert [record.fingerprint for record in records] == [local_fingerprint or cifar.ORIGINAL] * 4


@pytest.mark.parametrize("local_fingerprint", [cifar.ORIGINAL, None])
def test_data_set_without_missing_runs_is_not_retrained(tmp_path, monkeypatch, local_fingerprint):
    trained, digits_job = mock_training(monkeypatch, local_fingerprint), get_profile("quick").base
    for job in JOBS:
        Store(tmp_path / "cpu").save(make_record(job, "jpeg"))
    assert len(load_stored_records(JOBS, "cpu", tmp_path, train=True)) == 4 and not trained
    load_stored_records([*JOBS, digits_job], "cpu", tmp_path, train=True)
    assert trained == [digits_job]


def test_installed_package_trains_only_missing_runs_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(paths, "CHECKOUT", None)
    assert tables.open_store("cpu").directory.parts[-3:] == ("banditlib", "_results", "cpu")
    monkeypatch.setattr(tables, "CHECKOUT", None)
    monkeypatch.setattr(tables, "get_bundled_directory", lambda name: tmp_path / "bundled")
    trained, bundled = mock_training(monkeypatch, "jpeg"), Store(tmp_path / "bundled/cpu")
    for job in JOBS[:3]:
        bundled.save(make_record(job, "jpeg"))
    assert len(load_stored_records(JOBS, "cpu", train=True)) == 4 and trained == JOBS[3:]
    assert (len(bundled.records()), len(Store("results/cpu").records())) == (3, 4)


def test_redraw_message_does_not_depend_on_the_machine(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BANDITLIB_FIGURES", str(tmp_path))
    Store(tmp_path / "cpu").save(make_record(JOBS[0], "jpeg"))
    messages = set()
    for local_fingerprint in ("jpeg", cifar.ORIGINAL, None):
        mock_training(monkeypatch, local_fingerprint)
        load_stored_records(JOBS, "cpu", tmp_path)
        messages.add(capsys.readouterr().out)
    assert len(messages) == 1 and "3 of 4 runs are not stored" in messages.pop()


def test_human_labels_are_listed_as_a_download(monkeypatch):
    monkeypatch.delenv("BANDITLIB_DATA", raising=False)
    assert PROFILE.run("fpl", "worse_label").list_downloads()[1:] == ["the labels of CIFAR-10N"]
    assert get_profile("quick").base.list_downloads() == []


def test_notebook_stops_without_runs_and_reports_failed_training(tmp_path, capsys):
    with pytest.raises(NoRunsError):
        stored_runs([ToyJob(0), ToyJob(1)], "toys", tmp_path)
    assert "**2 runs**. Estimated time: 20.0 min" in capsys.readouterr().out
    assert len(load_stored_records([ToyJob(0), ToyJob(1, fault="diverge")], "toys", tmp_path, True)) == 1
    assert "`uniform-1`. Training failed." in capsys.readouterr().out


def test_estimate_uses_stored_times_per_method_and_only_from_this_hardware(tmp_path):
    store, jobs = Store(tmp_path), [ToyJob(1), ToyJob(1, "fpl"), ToyJob(1, "exp3")]
    for changes, expected in ({"hardware": "other"}, [600, 600, 600]), ({}, [10, 30, 20]):
        for method, seconds in ("uniform", 10), ("fpl", 30):
            record = run_job(ToyJob(0, method), Context())
            store.save(replace(record, provenance=record.provenance | changes | {"cpu_seconds": seconds}))
        assert list(estimates.estimate_durations(jobs, store).values()) == expected


def test_estimate_accounts_for_workers_and_jobs_without_an_estimate(tmp_path):
    jobs = [ToyJob(0), ToyJob(1), ToyJob(2), list_figure_runs("quick", 1)[0]]
    assert estimates.format_estimate(jobs, estimates.estimate_durations(jobs, Store(tmp_path)), 2) == (
        "Estimated time: 20.0 min, 2 at a time. There is no time estimate for 1 run."
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"noises": [10, 30]}, "noise must be a finite number from 0 to 1, got 10"),
        ({"noises": ["0.4"]}, "worse_label; got '0.4'"),
        ({"noises": 0.4}, "noises must be a non-empty list"),
        ({"methods": "fpl"}, "methods must be a non-empty list"),
        ({"methods": ["FPL"]}, "got 'FPL'"),
        ({"seeds": []}, "seeds must be a non-empty list"),
        ({"seeds": [0.5]}, "seed must be"),
        ({"noise_kind": "pairs"}, "noise_kind must be"),
        ({"imbalance": 0}, "imbalance must be"),
        ({"options": {"pressure": -1}}, "pressure must be"),
        ({"options": {"cap": "high"}}, "cap must be"),
    ],
)
def test_invalid_training_parameters_raise(arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        PROFILE.grid(**arguments)


@pytest.mark.parametrize(
    ("name", "value"), [("rho_minus", 30), ("kappa", 2), ("burn_in", -1), ("regularization", 0)]
)
def test_invalid_correction_parameters_raise(name, value):
    with pytest.raises(InputError, match=f"{name} must be"):
        list_figure_runs("cpu", 1, **{name: value})
