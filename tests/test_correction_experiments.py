"""The protocol, its data, and the stored results."""

import bz2
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from banditlib.data import libsvm
from banditlib.errors import InputError
from banditlib.experiments.correction import FIGURES, list_experiments, list_figure_runs, make_job
from banditlib.experiments.correction_network import ARMS, NetworkBudgetRun
from banditlib.experiments.correction_trials import CorrectionRun
from banditlib.experiments.job import Context
from banditlib.experiments.store import Store, compute_job_key
from banditlib.notebooks import execute

STORE = Store(Path(__file__).parents[1] / "results/cpu")
ROWS = b"1 1:0.5 3:1\n2 2:1\n1 3:2\n"

# Mean and standard deviation of the test error (%) after 100, 200 and 400 corrections, from a separate
# implementation of the same mathematics with its own splits: 30 trials, or 10 for the unbiased loss.
REFERENCE = {
    ("a1a", "passive"): [(22.74, 1.1), (21.88, 0.97), (20.5, 0.75)],
    ("a1a", "uncertainty"): [(19.45, 1.24), (18.14, 1.04), (16.93, 0.65)],
    ("a1a", "relabeling"): [(22.32, 1.05), (21.0, 1.02), (19.23, 0.86)],
    ("a1a", "wurl"): [(22.04, 1.18), (20.77, 1.13), (19.05, 1.19)],
    ("a1a", "unbiased"): [(19.08, 1.71), (18.9, 1.62), (18.4, 1.09)],
    ("a1a", "ml"): [(18.9, 0.99), (18.14, 0.73), (17.12, 0.63)],
    ("a1a", "em"): [(18.93, 1.35), (17.85, 0.88), (16.98, 0.56)],
    ("a1a", "map"): [(18.44, 1.02), (17.78, 0.7), (17.09, 0.6)],
    ("mushrooms", "passive"): [(0.95, 0.4), (0.8, 0.34), (0.63, 0.27)],
    ("mushrooms", "uncertainty"): [(0.33, 0.43), (0.29, 0.41), (0.13, 0.3)],
    ("mushrooms", "relabeling"): [(0.28, 0.16), (0.22, 0.17), (0.21, 0.16)],
    ("mushrooms", "wurl"): [(0.93, 0.47), (0.71, 0.4), (0.48, 0.22)],
    ("mushrooms", "unbiased"): [(8.82, 4.57), (5.79, 3.04), (4.1, 1.91)],
    ("mushrooms", "ml"): [(1.56, 0.62), (0.66, 0.38), (0.11, 0.18)],
    ("mushrooms", "em"): [(1.46, 0.53), (0.95, 0.5), (0.33, 0.22)],
    ("mushrooms", "map"): [(1.55, 0.45), (0.86, 0.34), (0.2, 0.18)],
}


def test_trials_are_stratified_disjoint_and_noisy_at_the_given_rates():
    run = CorrectionRun("odd-digits", "ml", train_rows=1200)
    trial = run.trial(0)
    assert (len(trial.labels), len(trial.test_labels)) == (1200, 597)
    assert len(np.unique(np.vstack([trial.features, trial.test_features]), axis=0)) == 1797
    assert trial.true_labels.mean() == pytest.approx(trial.test_labels.mean(), abs=0.002)
    rates = [np.mean(trial.labels[trial.true_labels == y] != y) for y in (0, 1)]
    assert rates == pytest.approx([0.3, 0.1], abs=0.04)
    np.testing.assert_array_equal(replace(run, method="passive").trial(0).labels, trial.labels)
    assert (run.trial(1).labels != trial.labels).any()


def test_figures_share_only_what_their_settings_leave_unchanged():
    standard = set(list_figure_runs("cpu", 6))
    new = {
        figure: {run.method for run in set(list_figure_runs("cpu", figure)) - standard} for figure in FIGURES
    }
    assert (new[1], new[4], new[5]) == (set(), {"ml"}, {"wurl", "ml", "em", "map"})
    assert len(new[2]) == 7 and new[3] == new[2] | {"clean"}
    jobs = [job for group in list_experiments("paper").values() for job in group]
    assert len(set(map(compute_job_key, jobs))) == len(jobs)
    assert {run for figure in FIGURES for run in list_figure_runs("paper", figure)} <= set(jobs)
    assert [make_job(job.settings) for job in jobs] == jobs


# The version, misclassified test rows (of 500) and label errors found, summed over the budgets.
# The run is tiny, so that other processors' rounding changes no draw.
GOLDEN = {
    "passive": (1, 294, 12),
    "uncertainty": (1, 141, 18),
    "relabeling": (1, 201, 19),
    "wurl": (1, 274, 14),
    "unbiased": (1, 291, 14),
    "ml": (1, 180, 20),
    "em": (1, 248, 16),
    "map": (1, 256, 14),
}


@pytest.mark.parametrize("method", GOLDEN)
def test_results_change_only_with_the_version(method):
    run = CorrectionRun(
        "breast-cancer", method, regularization=10, burn_in=10, trials=1, budget=30, train_rows=69
    )
    arrays = run.run(Context())
    result = (run.version, int(np.round(arrays["test_error"] * 5).sum()), int(arrays["found"].sum()))
    assert result == pytest.approx(GOLDEN[method], abs=0.5), "raise CorrectionRun.version and run it again"


def test_network_budget_queries_suspects_in_order_and_matches_golden_values():
    rng = np.random.default_rng(0)
    true_labels = np.arange(1400) % 3
    features = 2 * np.eye(3, 5)[true_labels] + rng.normal(size=(1400, 5))
    labels = (true_labels[:400] + (np.arange(400) >= 280)) % 3
    data = SimpleNamespace(
        features=features[:400],
        labels=labels,
        true_labels=true_labels[:400],
        test_features=features[400:],
        test_labels=true_labels[400:],
        suspect_order=np.arange(400)[::-1],
    )
    arrays = NetworkBudgetRun("quick", 0).compare_arms(data)
    assert arrays["found"][list(ARMS).index(("suspects", "standard"))].tolist() == [0, 50, 100, 120, 120]
    result = (NetworkBudgetRun.version, arrays["test_error"].sum(), arrays["found"].sum())
    assert result == pytest.approx((1, 518.8, 1514), rel=0.002), "raise the version and run it again"


def test_every_run_of_the_cpu_profile_is_stored():
    assert all(STORE.find([job for group in list_experiments("cpu").values() for job in group]))


def test_notebook_plots_stored_runs_and_lists_missing_ones_at_other_settings(tmp_path):
    changes = {"rho_minus": 0.2, "live_trials": 2, "methods": ["passive", "ml"]}
    cells = execute("07", changes, tmp_path / "out.ipynb", cwd=tmp_path).cells
    outputs = [output["data"] for cell in cells for output in cell.get("outputs", []) if "data" in output]
    text = "\n".join(data.get("text/markdown", "") for data in outputs)
    assert "Against **passive**" in text and "Figure 2 is Figure 1" in text and "nothing to compare" in text
    assert "Figure 3: none of its runs is stored" in text and "Figure 4 lacks runs of ML-WURL" in text


@pytest.mark.parametrize(("dataset", "method"), REFERENCE)
def test_fresh_trials_agree_with_a_separate_implementation_and_with_the_stored_ones(dataset, method):
    run, trials = CorrectionRun(dataset, method), 6 if method == "unbiased" else 20
    if run.fingerprint() is None:
        pytest.skip("needs BANDITLIB_DATA")
    fresh = replace(run, trials=trials, budget=400).run(Context())
    indices = np.flatnonzero(np.isin(fresh["budgets"], [100, 200, 400]))
    errors, stored = fresh["test_error"][:, indices], STORE.find([run])[0].arrays["test_error"][:, indices]
    mean, deviation = np.array(REFERENCE[dataset, method]).T
    stored_deviation = stored.std(axis=0, ddof=1)
    standard_error = np.sqrt(
        stored_deviation**2 / trials + deviation**2 / (10 if method == "unbiased" else 30)
    )
    # The limit allows for 48 comparisons of skewed errors.
    assert np.abs((errors.mean(axis=0) - mean) / standard_error).max() < 4.5
    # Rounding soon changes a draw, and with it the rest of a trial, so single trials need not agree.
    assert np.abs((errors - stored[:trials]).mean(axis=0) / stored_deviation).max() < 4.5 * np.sqrt(
        2 / trials
    )


def test_stored_trial_on_sparse_data_is_reproduced():
    run = CorrectionRun("mushrooms", "wurl")
    if run.fingerprint() is None:
        pytest.skip("needs BANDITLIB_DATA")
    (record,) = STORE.find([run])
    errors = [error for error, _ in replace(run, budget=20).run_trial(3)]
    assert record.fingerprint == run.fingerprint()
    np.testing.assert_allclose(errors, record.arrays["test_error"][3, :3], atol=0.05)


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BANDITLIB_DATA", str(tmp_path / "local"))
    monkeypatch.setenv("BANDITLIB_CACHE", str(tmp_path / "cache"))
    (tmp_path / "local/libsvm").mkdir(parents=True)
    return tmp_path


def test_download_is_cached_and_fingerprint_ignores_compression(data_directory, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=data_directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(libsvm.URLS, "cod-rna", f"http://127.0.0.1:{server.server_port}/cod-rna")
        try:
            with pytest.raises(InputError, match=r"404.*save it as .*cod-rna"):
                libsvm.load("cod-rna")
            (data_directory / "cod-rna").write_bytes(ROWS)
            assert libsvm.fingerprint("cod-rna") is None
            libsvm.load("cod-rna")
        finally:
            server.shutdown()
    features, labels = libsvm.load("cod-rna")
    assert features.toarray().tolist() == [[0.5, 0, 1], [0, 1, 0], [0, 0, 2]] and labels.tolist() == [0, 1, 0]
    downloaded = libsvm.fingerprint("cod-rna")
    (data_directory / "cache/libsvm/cod-rna").unlink()
    (data_directory / "local/libsvm/cod-rna.bz2").write_bytes(bz2.compress(ROWS))
    assert libsvm.fingerprint("cod-rna") == downloaded


def test_ad_drops_incomplete_rows(data_directory):
    rows = " 125, 1.0,1,ad.\n   ?,   ?,1,ad.\n  60, 7.8,?,nonad.\n  33, 0.7,0,nonad.\n"
    (data_directory / "local/libsvm/ad.data").write_text(rows)
    features, labels = libsvm.load("ad")
    assert features.toarray()[:, 0].tolist() == [125, 33] and labels.tolist() == [1, 0]


@pytest.mark.parametrize("content", [b"<html>", bz2.compress(ROWS)[:-9], bz2.compress(b"1 1:1\n")])
def test_corrupt_file_is_named_in_the_error(data_directory, content):
    (data_directory / "local/libsvm/covtype.libsvm.binary.bz2").write_bytes(content)
    with pytest.raises(InputError, match=r"covtype.*replace or delete it"):
        libsvm.load("covtype")
