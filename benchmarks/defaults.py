"""Test errors of the samplers' untuned defaults: python benchmarks/defaults.py"""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from common import report
from sklearn.datasets import make_classification

import banditlib as bl
from banditlib.data import libsvm
from banditlib.data.public import load_digit_images
from banditlib.devices import limit_to_one_thread
from banditlib.experiments.execution import SAMPLERS
from banditlib.models.small import MLP
from banditlib.samplers.bandit import BanditSampler
from banditlib.training import Recipe, Trainer, predict

OPTIMIZERS = {"sgd": (0.1, 5e-4), "adam": (3e-3, 0.0)}
SETTINGS = ("data", "noise", "epochs", "batch norm", "optimizer")


def load_datasets():
    """Inputs, labels, the number of training rows and the noise rate."""
    yield "digits", *load_digit_images(), 1200, 0.4
    rows, labels = make_classification(
        4000, 30, n_informative=12, n_classes=5, class_sep=1.8, flip_y=0, random_state=0
    )
    yield "synthetic table", (rows / rows.std(0)).astype(np.float32), labels, 2000, 0.4
    rows, labels = libsvm.load("a1a")
    yield "a1a", rows[-6000:].toarray().astype(np.float32), labels[-6000:].astype(np.int64), 2000, 0.3


def fit(trainer, inputs, labels):
    """The test error, and whether a bandit took over from shuffling."""
    trainer.fit()
    is_error = predict(trainer.model, inputs).argmax(1).numpy() != labels
    return 100 * is_error.mean(), isinstance(trainer.sampler, BanditSampler) and trainer.sampler.throttle > 0


def fit_mlp(inputs, labels, size, noise, epochs, batch_norm, optimizer, seed, method):
    torch.manual_seed(seed)
    model = MLP(inputs.shape[1], labels.max() + 1, batch_norm=batch_norm)
    observed = bl.add_label_noise(labels[:size], noise, seed=seed).labels
    sampler = SAMPLERS[method](size, 64, epochs=epochs, seed=seed)
    recipe = Recipe(epochs, 64, optimizer, *OPTIMIZERS[optimizer])
    return fit(Trainer(model, inputs[:size], observed, sampler, recipe), inputs[size:], labels[size:])


def fit_both_bandits(fit_method):
    """Both have the same activation test, so if FPL never activated, Exp3 would repeat its run."""
    error, is_active = fit_method("fpl")
    return {"fpl": error, "exp3": fit_method("exp3")[0] if is_active else error, "took over": is_active}


def measure_defaults():
    """MLPs, some of which memorise quickly. Each row is a mean of two seeds."""
    rows, lengths, models = (
        [],
        [(30, True), (10, False)],
        list(product((False, True), OPTIMIZERS)),
    )
    for (name, *data, rate), (epochs, noisy), model in product(load_datasets(), lengths, models):
        case, seeds = (rate * noisy, epochs, *model), []
        for seed in range(2):
            fit_method = partial(fit_mlp, *data, *case, seed)
            seeds.append(
                {m: fit_method(m)[0] for m in ("uniform", "trust", "agreement")}
                | fit_both_bandits(fit_method)
            )
        rows.append(dict(zip(SETTINGS, (name, *case), strict=True)) | dict(pd.DataFrame(seeds).mean()))
    report("defaults", rows)


if __name__ == "__main__":
    with limit_to_one_thread():
        measure_defaults()
