"""Do Trust and Agreement harm a model whose labels are clean? python benchmarks/clean_labels.py

Needs BANDITLIB_DATA, with the tables in its directory `tables`.
"""

import os
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from common import report
from scipy.optimize import minimize_scalar
from scipy.special import ndtri
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import banditlib as bl
from banditlib.devices import limit_to_one_thread
from banditlib.models.small import MLP
from banditlib.training import Recipe, Trainer, predict

TABLES = {  # with the label's name or position
    "stroke.csv": "stroke",
    "german-credit.csv": "default",
    "wine-quality.csv": "quality",
    "heart.csv": "target",
    "adult.csv.gz": 15,
    "ecoli.csv": 8,
    "raisin.xlsx": "Class",
}
MODELS = {  # batch normalisation, and the recipe
    "Adam, 10 epochs": (False, Recipe(10, 64, "adam", 1e-3, 0)),
    "SGD, batch norm, 30 epochs": (True, Recipe(30, 64, "sgd", 0.05)),
}
ROWS, SEEDS = 4500, range(3, 6)  # the samplers were developed on other seeds
HELD_OUT = {"Gaussians, Bayes error 20%", "Gaussians, 8 classes", "Log-normal, 6 classes", "Ten grades"}
HELD_OUT |= {"stroke.csv", "heart.csv", "ecoli.csv", "raisin.xlsx"}


def make_blobs(seed, distance, proportions=(0.5, 0.5), degrees_of_freedom=None):
    """Classes whose centres are `distance` apart, Gaussian or Student-t."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(proportions), ROWS, p=proportions)
    offsets = (
        rng.normal(size=(ROWS, 10))
        if degrees_of_freedom is None
        else rng.standard_t(degrees_of_freedom, (ROWS, 10))
    )
    return offsets + np.eye(10)[labels] * distance / 2**0.5, labels


def make_grades(seed, grade_count):
    """Quantiles of a linear score that is measured with noise."""
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(ROWS, 10))
    return inputs, pd.qcut(inputs.sum(1) / 10**0.5 + rng.normal(0, 0.42, ROWS), grade_count, labels=False)


def load_datasets(seed):
    for error in (0.2, 0.3):
        yield f"Gaussians, Bayes error {error:.0%}", *make_blobs(seed, -2 * ndtri(error))
    yield "Gaussians, 90:10", *make_blobs(seed, 1.05, (0.9, 0.1))
    yield "Gaussians, 8 classes", *make_blobs(seed, 2.9, [1 / 8] * 8)
    yield "Student-t", *make_blobs(seed, 2, degrees_of_freedom=2)
    yield "Student-t, 8 classes", *make_blobs(seed, 3, [1 / 8] * 8, degrees_of_freedom=3)
    inputs, labels = make_blobs(seed, 2.5, [1 / 6] * 6)
    yield "Log-normal, 6 classes", np.exp(inputs), labels
    yield "Five grades", *make_grades(seed, 5)
    yield "Ten grades", *make_grades(seed, 10)
    for name, label in TABLES.items():
        data = bl.load_dataset(Path(os.environ["BANDITLIB_DATA"], "tables", name), label)
        rows = np.random.default_rng(seed).permutation(len(data.labels))[:ROWS]
        yield name, pd.get_dummies(data.table).astype(float).fillna(0).to_numpy()[rows], data.labels[rows]


def fit(sampler_class, inputs, labels, model, seed):
    """The logits and labels of the training rows, and those of the test rows."""
    (batch_norm, recipe), class_count = MODELS[model], labels.max() + 1
    train, test, observed, expected = train_test_split(inputs, labels, test_size=1 / 3, random_state=seed)
    train, test = (StandardScaler().fit(train).transform(part).astype(np.float32) for part in (train, test))
    torch.manual_seed(seed)
    network = MLP(train.shape[1], class_count, batch_norm=batch_norm)
    sampler = sampler_class(len(observed), recipe.batch_size, epochs=recipe.epochs, seed=seed)
    Trainer(network, train, observed, sampler, recipe).fit()
    return [(predict(network, x), torch.tensor(y).long()) for x, y in ((train, observed), (test, expected))]


def fit_temperature(logits, labels):
    return minimize_scalar(lambda t: F.cross_entropy(logits / t, labels).item(), bounds=(1, 20)).x


def evaluate(logits, labels):
    error = 100 * (logits.argmax(1) != labels).float().mean().item()
    return {"log loss": F.cross_entropy(logits, labels).item(), "error": error}


if __name__ == "__main__":
    rows = []
    with limit_to_one_thread():
        for seed in SEEDS:
            for (name, *data), model in product(load_datasets(seed), MODELS):
                case = {"held out": "yes" if name in HELD_OUT else "no", "data": name, "model": model}
                for method in ("Uniform", "Trust", "Agreement"):
                    training, (logits, labels) = fit(getattr(bl, f"{method}Sampler"), *data, model, seed)
                    rows.append(case | {"method": method} | evaluate(logits, labels))
                rescaled = logits / fit_temperature(*training)
                rows.append(case | {"method": "Agreement, rescaled"} | evaluate(rescaled, labels))
    means = pd.DataFrame(rows).groupby([*case, "method"], sort=False).mean().reset_index()
    report("clean_labels", means.sort_values("held out", kind="stable"))
