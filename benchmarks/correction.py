"""Label correction: the solver against SciPy's, test error by number of answers, and latency on large data.

OMP_NUM_THREADS=1 python benchmarks/correction.py solver answers latency

`answers` also uses the data sets in `$BANDITLIB_DATA/tables` and `$BANDITLIB_DATA/text`, if they exist.
"""

import argparse
import time
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
from common import report
from scipy.optimize import minimize
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer

from banditlib.correction import STRATEGIES, LabelCorrector
from banditlib.correction.solver import LogisticModel
from banditlib.data import libsvm
from banditlib.data.noise import add_label_noise
from banditlib.data.sources import find_data
from banditlib.experiments.correction import DATASETS
from banditlib.experiments.correction_trials import CorrectionRun

TABLES = {  # the label column, and the options of `read_csv`
    "adult.csv.gz": (14, {"header": None}),
    "ecoli.csv": (7, {"header": None}),
    "german-credit.csv": ("default", {}),
    "heart.csv": ("target", {}),
    "stroke.csv": ("stroke", {"index_col": "id"}),
    "wine-quality.csv": ("quality", {}),
}
FTOLS = [2.2e-9, 2e-8, 1e-7, 3e-7, 1e-6]  # the first is SciPy's default
SEEDS = range(10, 15)  # not those on which the default method was selected
ANSWER_COUNTS = [0, 10, 25, 50, 100, 200]


def measure_cpu_time(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def fit_with_scipy(model, loss, start, max_steps, ftol, target_value=-np.inf):
    """Return the value that L-BFGS-B reaches on the same loss, or None once it reaches `target_value`."""

    def evaluate_loss(point):
        value, gradient, *_ = loss.evaluate(point, model.design.compute_logits(model.get_weights(point)))
        if value <= target_value:
            raise StopIteration
        return value, gradient

    with suppress(StopIteration):
        return minimize(
            evaluate_loss, start, method="L-BFGS-B", jac=True, options={"maxiter": max_steps, "ftol": ftol}
        ).fun


def benchmark_solver():
    """SciPy repeats every refit of a trial, from the same start. Times are in seconds.

    "tuned" is the fastest of `FTOLS` with which 90% of the refits reach our loss within our tolerance.
    "interrupted" is a lower bound for any tuning: SciPy is interrupted as soon as it reaches that loss.
    """
    original_fit, refits, rows = LogisticModel.fit, [], []

    def fit_with_both_solvers(model, loss, tolerance, max_steps):
        start, loss_copy = model.parameters.copy(), loss._replace(table=loss.table.copy())
        custom_seconds, converged = measure_cpu_time(original_fit, model, loss, tolerance, max_steps)
        target_value = (
            loss_copy.evaluate(model.parameters, model.logits).value
            + tolerance * model.get_weights(start).size
        )
        fit = partial(measure_cpu_time, fit_with_scipy, model, loss_copy, start, max_steps)
        seconds, values = np.transpose([fit(ftol) for ftol in FTOLS])
        refits.append((custom_seconds, fit(FTOLS[0], target_value)[0], seconds, values <= target_value))
        return converged

    CorrectionRun("a1a", "ml", budget=60).run_trial(0)  # loads the compiled code
    for dataset in DATASETS["cpu"]:
        for method in "uncertainty", "wurl", "unbiased", "ml", "map":
            refits.clear()
            with patch.object(LogisticModel, "fit", fit_with_both_solvers):
                CorrectionRun(dataset, method, budget=300).run_trial(0)
            custom_seconds, oracle_seconds, seconds, converged_counts = (
                np.sum(column, axis=0) for column in zip(*refits, strict=True)
            )
            tuned = seconds[converged_counts >= 0.9 * len(refits)].min(initial=seconds[0])
            rows.append(
                {
                    "data": dataset,
                    "method": STRATEGIES[method].title,
                    "refits": len(refits),
                    "banditlib": custom_seconds,
                    "SciPy": seconds[0],
                    "SciPy, tuned": tuned,
                    "SciPy, interrupted": oracle_seconds,
                }
            )
    report("correction_solver", rows)


def load_datasets():
    """Yield the name, the features, the true labels, and the human labels or None."""
    yield "breast cancer", *load_breast_cancer(return_X_y=True), None
    yield "digits", *load_digits(return_X_y=True), None
    for name in DATASETS["cpu"]:
        yield name, *libsvm.load(name), None
    for name, (label, options) in TABLES.items():
        if path := find_data(f"tables/{name}"):
            table = pd.read_csv(path, **options)
            true_labels = pd.factorize(table.pop(label), sort=True)[0]
            features = pd.get_dummies(table, dtype=float)
            yield name.split(".")[0], features.fillna(features.median()).to_numpy(), true_labels, None
    if path := find_data("text/noisy-ag-news-train.parquet"):
        news = pd.read_parquet(path)
        words = TfidfVectorizer(min_df=3, sublinear_tf=True, stop_words="english").fit_transform(news["text"])
        true_labels, human_labels = (
            pd.factorize(news[column], sort=True)[0] for column in ("true_label", "label")
        )
        yield "NoisyAG-News", TruncatedSVD(64, random_state=0).fit_transform(words), true_labels, human_labels


def generate_noisy_labels(true_labels, human_labels, seed):
    yield "none", true_labels
    if human_labels is not None:
        yield "people's", human_labels
        return
    yield "15% even", add_label_noise(true_labels, 0.15, seed=[seed, 1]).labels
    rates = np.where((np.arange(true_labels.max() + 1) + seed) % 2, 0.05, 0.3)
    matrix = np.diag(1 - rates) + np.roll(np.diag(rates), 1, axis=1)
    yield "30% and 5%", add_label_noise(true_labels, matrix=matrix, seed=[seed, 1]).labels


def benchmark_answers():
    """Test error and balanced test error by number of correct answers, with default settings."""
    rows = []
    for name, features, true_labels, human_labels in load_datasets():
        for seed in SEEDS:
            order = np.random.default_rng(seed).permutation(len(true_labels))
            train, test, _ = np.split(order, min(2000, 2 * len(true_labels) // 3) + np.array([0, 5000]))
            for noise, labels in generate_noisy_labels(true_labels, human_labels, seed):
                for method in "joint", "ml", "map":
                    corrector = LabelCorrector(
                        features[train], labels[train], method, seed, classes=np.unique(true_labels)
                    )
                    for count in ANSWER_COUNTS:
                        indices = corrector.ask(count - len(corrector.checked))
                        corrector.tell(indices, true_labels[train][indices])
                        errors_percent = pd.Series(
                            100.0 * (corrector.predict(features[test]) != true_labels[test])
                        )
                        errors = {
                            "error": errors_percent.mean(),
                            "balanced": errors_percent.groupby(true_labels[test]).mean().mean(),
                        }
                        rows.append(
                            {"data": name, "noise": noise, "seed": seed, "method": method, "answers": count}
                            | errors
                        )
    report("correction_answers", rows)


def benchmark_latency():
    """50,000 × 128 correlated, non-negative features, 10 classes, 40% symmetric label noise."""
    rng, n, rows = np.random.default_rng(0), 50_000, []
    true_labels = rng.integers(10, size=n)
    hidden = 0.6 * rng.normal(size=(10, 32))[true_labels] + rng.normal(size=(n, 32))
    features = np.maximum(hidden @ rng.normal(size=(32, 128)) + rng.normal(size=(n, 128)), 0)
    labels = add_label_noise(true_labels, 0.4, seed=1).labels
    for method in "joint", "ml":
        LabelCorrector(features[:300], labels[:300], method, burn_in=0).ask(1)
        setup_seconds, corrector = measure_cpu_time(LabelCorrector, features, labels, method)
        indices, seconds = corrector.ask(50), []
        for k in (100, 100, 10, 10, 1, 1, 1000):
            tell_seconds, _ = measure_cpu_time(corrector.tell, indices, true_labels[indices])
            ask_seconds, indices = measure_cpu_time(corrector.ask, k)
            seconds.append(tell_seconds + ask_seconds)
        rows.append({"method": method, "set-up (s)": setup_seconds, "slowest tell and ask (s)": max(seconds)})
    report("correction_latency", rows)


if __name__ == "__main__":
    parts = {"solver": benchmark_solver, "answers": benchmark_answers, "latency": benchmark_latency}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        parts[name]()
