"""Stored runs are found by their version, so training must not change while the version stays.

After a deliberate change: raise its version in runs.py, run this file, and retrain what is stored.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import banditlib as bl
from banditlib.experiments.job import Context
from banditlib.experiments.runs import METHODS, TRAINING_VERSION, TrainingRun
from banditlib.experiments.tasks import build_network
from banditlib.models.stem import PatchStem, make_stem_crops
from banditlib.training import Recipe, Trainer

GOLDEN = Path(__file__).with_name("fixtures") / "golden.json"


OPTIONS = {
    "active_bias": {"smoothing": 0, "warmup": 0.05},
    "exp3": {"pressure": 10},
    "fpl": {"pressure": 30, "cap": 10, "shape": 0.45},
    "trust": {"assume_noise": True},
}


def digits_run(method, learning_rate=0.02):
    """A small learning rate keeps one processor's rounding from growing into another run."""
    recipe = Recipe(50 if method == "trust" else 12, 32, learning_rate=learning_rate)
    return TrainingRun("digits", 256, "mlp", recipe, method, 0.3, options=OPTIONS.get(method, {}))


def digits_losses(method, **changes):
    return digits_run(method, **changes).run(Context())["train_loss"].tolist()


def image_losses(network):
    images = (
        np.random.default_rng(0).integers(256, size=(8, 8, 8, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
    )
    inputs, crops = (
        (PatchStem(images).compute_views(images), make_stem_crops())
        if network == "convnet"
        else (images, None)
    )
    recipe, sampler = Recipe(2, 8, learning_rate=0.001), bl.UniformSampler(8, epochs=2)
    return Trainer(build_network(network, 0), inputs, np.arange(8), sampler, recipe, crops).fit()


CASES = {method: (digits_losses, method) for method in (*METHODS, "oracle")}
CASES |= {network: (image_losses, network) for network in ("convnet", "densenet40")}


def version(name):
    return str(digits_run(name).version if name in METHODS else TRAINING_VERSION)


def expected(name):
    return pytest.approx(json.loads(GOLDEN.read_text())[name][version(name)], rel=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_training_is_that_of_its_version(name):
    function, argument = CASES[name]
    assert function(argument) == expected(name), "training has changed; see the top of this file"


def test_a_small_change_in_training_fails_the_comparison():
    assert digits_losses("uniform", learning_rate=0.021) != expected("uniform")


def test_trust_acts_in_its_golden_run():
    assert digits_run("trust").run(Context())["strength"][-1] == 1


if __name__ == "__main__":
    known = json.loads(GOLDEN.read_text())
    for name, (function, argument) in CASES.items():
        if version(name) not in known.get(name, {}):
            known[name] = {version(name): np.round(function(argument), 6).tolist()}
    GOLDEN.write_text(json.dumps(known) + "\n")
