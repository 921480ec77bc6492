"""The audit beside cleanlab: what it finds, how well it counts, and what it costs.

OMP_NUM_THREADS=1 python benchmarks/audit.py [quality copies probe rounds interval speed width encoding]

It needs the benchmark extra, and under BANDITLIB_DATA the sets that docs/your-own-data.md lists. Times are
CPU seconds. Each finished measurement is cached until the code changes, so a stopped run resumes.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from itertools import product
from pathlib import Path

import audit_datasets as datasets
import numpy as np
import pandas as pd
from common import report
from joblib import Memory
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale

import banditlib as bl
from banditlib.audit import encoders
from banditlib.audit.features import Features
from banditlib.audit.findings import Findings
from banditlib.audit.loading import from_memory
from banditlib.audit.scoring import ScoredDataset, ScoringOptions
from banditlib.audit.spot_checks import SpotChecks
from banditlib.data.sources import compute_digest
from banditlib.files import CHECKOUT

SEEDS, INTERVAL_TRIAL_COUNT = range(3), 40
HUMAN_NOISE = ["Hausa", "NoisyAG-News", *datasets.CIFAR_10N]
CASES = [
    *product(["real noise"], [*datasets.PROBABILITIES, *HUMAN_NOISE], ["published"]),
    *product(["tables"], [*datasets.TABLES, "2% minority"], ["1% flips", "10% flips", "minority flips"]),
    *product(["clean tables"], [*datasets.TABLES, *datasets.GENERATED_TABLES], ["published"]),
    *product(["two classes"], datasets.CLASS_PAIRS, ["5% flips", "15% flips", "30% flips"]),
    *product(["many classes"], ["flowers", "banking77"], ["3% flips", "20% flips"]),
]
COPY_CASES = [
    *product(["heart", "raisin", "adult", "german-credit", "ecoli"], ["10% flips"], ["exact", "near"]),
    *product(["news: sports, business", "flowers: daisy, dandelion"], ["15% flips"], ["exact", "near"]),
    *product(["Hausa", "CIFAR-10N, 224 px"], ["published"], ["exact"]),
]
TABLE_MODELS = {
    "boosted trees": HistGradientBoostingClassifier(random_state=0),
    "linear": LogisticRegression(tol=1e-3),
}
EMBEDDING_MODELS = {f"linear, alpha {alpha}": LogisticRegression(alpha=alpha, tol=1e-3) for alpha in (1, 0.1)}
SCORING_FILES = [*CHECKOUT.glob("banditlib/audit/**/*.py"), *CHECKOUT.glob("banditlib/label_errors/*.py")]
CODE_DIGEST = compute_digest(*(path.read_bytes() for path in sorted(SCORING_FILES)))
cache_for_this_code = Memory(datasets.CACHE_DIRECTORY / CODE_DIGEST, verbose=0).cache


def compute_metrics(data, score, flagged):
    is_error, class_sizes = data.labels != data.true_labels, np.bincount(data.labels)
    return {
        "rows": len(is_error),
        "errors": is_error.sum(),
        "flags": flagged.sum(),
        "ap": average_precision_score(is_error, score) if is_error.any() else np.nan,
        "f1": f1_score(is_error, flagged) if is_error.any() else np.nan,
        "worst_class": (np.bincount(data.labels, flagged) / np.maximum(class_sizes, 1)).max(),
    }


@cache_for_this_code
def run_banditlib(inputs, labels, seed, is_probabilities=False):
    features, probabilities = (None, inputs) if is_probabilities else (inputs, None)
    table = bl.find_suspects(features, labels, probabilities=probabilities, seed=seed).sort_values("position")
    return table["score"].to_numpy(), table["flagged"].to_numpy()


@datasets.cache_permanently
def run_cleanlab(inputs, labels, model, seed):
    """Without a model, `inputs` are the probabilities."""
    from cleanlab.filter import find_label_issues

    probabilities, folds = inputs, StratifiedKFold(5, shuffle=True, random_state=seed)
    if model is not None:
        probabilities = cross_val_predict(model, inputs, labels, cv=folds, method="predict_proba").astype(
            float
        )
    return -probabilities[np.arange(len(labels)), labels], find_label_issues(labels, probabilities, n_jobs=1)


def run_tools(name, data, seed):
    """Scores and flags by tool and model. cleanlab gets the audit's encoded features."""
    inputs, models = data.inputs, EMBEDDING_MODELS
    if name in datasets.PROBABILITIES:
        models = {"published": None}
    elif name in (*datasets.TABLES, *datasets.GENERATED_TABLES):
        dataset, models = from_memory(inputs), TABLE_MODELS
        inputs = np.hstack(Features(dataset, None, progress=False).transform(dataset)[:2])
    return {
        ("banditlib", "default"): run_banditlib(
            data.inputs, data.labels, seed, name in datasets.PROBABILITIES
        ),
        **{
            ("cleanlab", key): run_cleanlab(inputs, data.labels, model, seed) for key, model in models.items()
        },
    }


def describe_case(name, noise, seed):
    print(name, noise, seed, file=sys.stderr)
    return {"data": name, "held_out": name in datasets.HELD_OUT, "noise": noise, "seed": seed}


def measure_quality():
    rows = []
    for (kind, name, noise), seed in product(CASES, SEEDS):
        data, case = (
            datasets.load_with_noise(name, noise, seed),
            {"kind": kind, **describe_case(name, noise, seed)},
        )
        for (tool, model), result in run_tools(name, data, seed).items():
            rows.append({**case, "tool": tool, "model": model, **compute_metrics(data, *result)})
    return rows


def measure_copies():
    rows = []
    for (name, noise, copies), seed in product(COPY_CASES, SEEDS):
        data = datasets.load_with_noise(name, noise, seed)
        variants = {"f1_without": data, "f1_with": datasets.repeat_rows(name, data, exact=copies == "exact")}
        f1 = {
            key: compute_metrics(variant, *run_banditlib(variant.inputs, variant.labels, seed))["f1"]
            for key, variant in variants.items()
        }
        rows.append({**describe_case(name, noise, seed), "copies": copies, **f1})
    return rows


def measure_probe():
    """Flag labels in three quarters of the rows, train for 3 epochs without them, and test on the rest."""
    rows = []
    for name, seed in product(HUMAN_NOISE, SEEDS):
        data = datasets.load_published(name)
        test, training = np.split(
            np.random.default_rng(seed).permutation(len(data.labels)), [len(data.labels) // 4]
        )
        features, case = scale(data.inputs), describe_case(name, "published", seed)
        flags = {key: result[1] for key, result in run_tools(name, data.select_rows(training), seed).items()}
        for (tool, model), flagged in (flags | {("all rows", "none"): np.zeros(len(training), bool)}).items():
            probes = [MLPClassifier((), batch_size=32, max_iter=3, random_state=state) for state in range(3)]
            kept = training[~flagged]
            accuracies = [
                probe.fit(features[kept], data.labels[kept]).score(features[test], data.true_labels[test])
                for probe in probes
            ]
            rows.append({**case, "tool": tool, "model": model, "test_error": 100 - 100 * np.mean(accuracies)})
    return rows


def describe_findings(findings, true_labels):
    is_error, (low, high), unchecked = (
        findings.labels != true_labels,
        findings.noise_interval,
        ~findings.checked,
    )
    return {
        "checks": findings.checked.sum(),
        "truth": is_error.mean(),
        "estimate": findings.noise_rate,
        "low": low,
        "high": high,
        "f1": f1_score(is_error[unchecked], findings.flagged[unchecked]),
        "precision": is_error[findings.flagged].mean(),
    }


def measure_rounds():
    """The true labels answer 50 questions at a time. The time is a rerun's, with its files."""
    rows = []
    for name in ("CIFAR-10N, 98 px", "NoisyAG-News", "Hausa"):
        data = datasets.load_published(name)
        with tempfile.TemporaryDirectory() as output_directory:
            audit = bl.Audit(from_memory(data.inputs).with_labels(data.labels), output_directory)
            for _ in range(9):
                start = time.process_time()
                findings = audit.run()
                seconds = time.process_time() - start
                rows.append(
                    {"data": name, "seconds": seconds, **describe_findings(findings, data.true_labels)}
                )
                audit.answer({row: data.true_labels[row] for row in findings.ask(50)})
    return rows


@cache_for_this_code
def run_interval_trials(name, noise):
    """Each trial draws its own spot checks and answers twice 100 questions. They share the scores."""
    inputs, labels, true_labels = datasets.load_with_noise(name, noise, 0)
    dataset, rows = from_memory(inputs).with_labels(labels), []
    scored, fingerprints = ScoredDataset(dataset, ScoringOptions()), bl.Audit(dataset).answers.fingerprints
    for seed in range(INTERVAL_TRIAL_COUNT):
        spot_checks, answers = SpotChecks(scored.predictions, scored.scores.log_odds, fingerprints, seed), {}
        for _ in range(2):
            answers |= {
                row: true_labels[row] for row in Findings(scored, spot_checks, answers, []).ask(100).tolist()
            }
        findings = Findings(scored, spot_checks, answers, [])
        rows.append({"data": name, "seed": seed, **describe_findings(findings, true_labels)})
    return rows


def measure_interval():
    cases = [*product(["NoisyAG-News", "CIFAR-10N, 98 px", "Hausa"], ["published"]), ("stroke", "10% flips")]
    return [row for case in cases for row in run_interval_trials(*case)]


# A child process starts with its parent's peak memory, so a small process does the measuring.
MONITOR_PROGRAM = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""
READ = "import pandas as pd; frame = pd.read_csv('table.csv', index_col='id'); labels = frame.pop('label')\n"
PROGRAMS = {
    "find_suspects": f"""{READ}import banditlib as bl
bl.find_suspects(frame, labels).sort_values("position")[["flagged"]].to_csv("corrected_labels.csv")""",
    "banditlib audit": "from banditlib.cli import main; main(['audit', 'table.csv', '--out', '.'])",
    "cleanlab": f"""{READ}from cleanlab.filter import find_label_issues
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_predict
inputs, model = pd.get_dummies(frame).to_numpy("float32"), HistGradientBoostingClassifier(random_state=0)
probabilities = cross_val_predict(model, inputs, labels, cv=5, method="predict_proba")
flagged = find_label_issues(labels, probabilities, n_jobs=1)
pd.DataFrame({{"flagged": flagged}}).to_csv("corrected_labels.csv")""",
}


def time_program(program, row_count):
    """On an id, 16 numbers, 3 categories and 5 classes, with 20% flips. Start-up is included."""
    features, true_labels = make_classification(
        row_count, 19, n_informative=12, n_classes=5, flip_y=0, random_state=0
    )
    noisy, frame = bl.add_label_noise(true_labels, 0.2), pd.DataFrame(features.round(4)).add_prefix("x")
    for name in frame.columns[-3:]:
        frame[name] = pd.qcut(frame[name], 6, labels=list("abcdef"))
    with tempfile.TemporaryDirectory() as directory:
        frame.assign(label=noisy.labels).to_csv(Path(directory, "table.csv"), index_label="id")
        command = [sys.executable, "-c", MONITOR_PROGRAM, sys.executable, "-c", program]
        seconds, memory = map(float, subprocess.check_output(command, cwd=directory).split())
        flagged = pd.read_csv(Path(directory, "corrected_labels.csv"))["flagged"]
    return {"rows": row_count, "seconds": seconds, "MiB": memory, "f1": f1_score(noisy.mask, flagged)}


def measure_speed():
    rows = []
    for row_count, tool in product((50_000, 500_000), PROGRAMS):
        cache = datasets.cache_permanently if tool == "cleanlab" else cache_for_this_code
        rows.append({"tool": tool, **cache(time_program)(PROGRAMS[tool], row_count)})
    return rows


def measure_width():
    """`find_suspects` on a DataFrame of 1,000 rows in 3 classes, with 10% flips."""
    rows = []
    for kind, column_count in product(("dense", "binary"), (300, 1500, 5000, 20_000)):
        rng, true_labels = np.random.default_rng(0), np.arange(1000) % 3
        values = 0.2 * rng.normal(size=(3, column_count))[true_labels] + rng.normal(size=(1000, column_count))
        frame = pd.DataFrame(values if kind == "dense" else (values > 1).astype(float)).add_prefix("x")
        noisy, start = bl.add_label_noise(true_labels, 0.1), time.process_time()
        table = bl.find_suspects(frame, noisy.labels).sort_values("position")
        seconds, f1 = time.process_time() - start, f1_score(noisy.mask, table["flagged"])
        rows.append({"kind": kind, "columns": column_count, "seconds": seconds, "f1": f1})
    return rows


def measure_encoding():
    """Ours, into an empty cache, and the default pipeline. Both times include loading the model."""
    from transformers import pipeline

    flowers, news = (datasets.load_source(name)[0] for name in ("flowers", "NoisyAG-News"))
    images = [flowers.pictures.open(row).resize((224, 224)) for row in range(0, len(flowers), 12)]
    texts, rows = news.table["text"][:500].tolist(), []
    for name, task, inputs, data in (
        (encoders.IMAGE_ENCODER, "image-feature-extraction", images, from_memory(np.stack(images))),
        (encoders.ENGLISH_ENCODER, "feature-extraction", texts, from_memory(texts)),
    ):
        (encode,) = encoders.choose_encoders(data, None, progress=False).values()
        pipeline(task, name)  # imports
        for tool in ("banditlib", "pipeline"):
            with tempfile.TemporaryDirectory() as os.environ["BANDITLIB_CACHE"]:
                start = time.process_time()
                vectors = (
                    encode(data) if tool == "banditlib" else pipeline(task, name)(inputs, return_tensors=True)
                )
                rows.append(
                    {
                        "encoder": name,
                        "tool": tool,
                        "per_second": len(vectors) / (time.process_time() - start),
                    }
                )
    return rows


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # scikit-learn's, about cleanlab's folds of rare classes
    PARTS = {
        name.removeprefix("measure_"): part
        for name, part in list(globals().items())
        if name.startswith("measure_")
    }
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    for name, measure in PARTS.items():
        if name in (sys.argv[1:] or PARTS):
            report(f"audit_{name}", measure())
