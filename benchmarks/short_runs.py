"""Three epochs of a linear probe on labels that people got wrong: python benchmarks/short_runs.py

Needs the `benchmark` extra and BANDITLIB_DATA. The embeddings are those of benchmarks/audit.py.
"""

from itertools import product

import numpy as np
import torch
from audit_datasets import load_published
from cleanlab.filter import find_label_issues
from common import report
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

import banditlib as bl
from banditlib.devices import limit_to_one_thread
from banditlib.training import Recipe, Trainer, predict

DATASETS, SEEDS = ("CIFAR-10N, 98 px", "NoisyAG-News"), range(3)
RECIPE = Recipe(3, 32, "adam", 1e-3, 0)


def measure_methods(data, seed):
    """Yields each method's error on the true labels of a quarter of the rows, after training on the rest."""
    test, training = np.split(
        np.random.default_rng(seed).permutation(len(data.labels)), [len(data.labels) // 4]
    )
    features, embeddings, labels = (
        scale(data.inputs).astype(np.float32),
        data.inputs[training],
        data.labels[training],
    )
    probabilities = cross_val_predict(
        LogisticRegression(max_iter=1000), embeddings, labels, method="predict_proba"
    )
    prior = bl.find_suspects(embeddings, labels, assume_noise=True, seed=seed)
    methods = {
        "Uniform": (bl.UniformSampler, training, {}),
        "Agreement": (bl.AgreementSampler, training, {}),
        "Trust": (bl.TrustSampler, training, {}),
        "Trust with a prior": (bl.TrustSampler, training, {"prior": prior}),
        "cleanlab": (bl.UniformSampler, training[~find_label_issues(labels, probabilities, n_jobs=1)], {}),
    }
    for name, (sampler_class, rows, options) in methods.items():
        torch.manual_seed(seed)
        probe = torch.nn.Linear(features.shape[1], labels.max() + 1)
        sampler = sampler_class(len(rows), RECIPE.batch_size, epochs=RECIPE.epochs, seed=seed, **options)
        Trainer(probe, features[rows], data.labels[rows], sampler, RECIPE).fit()
        yield name, 100 * np.mean(predict(probe, features[test]).argmax(1).numpy() != data.true_labels[test])


if __name__ == "__main__":
    with limit_to_one_thread():
        rows = [
            {"data": name, "seed": seed, "method": method, "error": error}
            for name, seed in product(DATASETS, SEEDS)
            for method, error in measure_methods(load_published(name), seed)
        ]
    report("short_runs", rows)
