"""When TrustSampler activates, and what it does to clean labels."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from loops import round_trip
from sklearn.preprocessing import scale

import banditlib as bl
from banditlib.data.public import load_digit_images
from banditlib.models.small import MLP
from banditlib.training import Recipe, Trainer, predict


def make_blobs(distance, proportions=(0.5, 0.5), degrees_of_freedom=1e9, feature_count=10):
    rng = np.random.default_rng(1)
    labels = rng.choice(len(proportions), 3000, p=proportions)
    offsets = rng.standard_t(degrees_of_freedom, (3000, feature_count))
    return offsets + np.eye(feature_count)[labels] * distance / 2**0.5, labels


def make_grades():
    rng = np.random.default_rng(1)
    inputs = rng.normal(size=(3000, 10))
    scores = inputs.sum(1) / 10**0.5 + rng.normal(0, 0.7, 3000)
    return inputs, np.digitize(scores, np.quantile(scores, [0.2, 0.4, 0.6, 0.8]))


def fit(sampler_class, inputs, labels, noise=0.0, epochs=10, noise_kind="symmetric", **options):
    """Trains on the first half. Returns the error and the log loss on the second, and the sampler."""
    inputs, half = scale(inputs).astype(np.float32), len(labels) // 2
    observed = bl.add_label_noise(labels[:half], noise, noise_kind, seed=2).labels
    torch.manual_seed(0)
    model, sampler = MLP(inputs.shape[1], labels.max() + 1), sampler_class(half, 64, epochs=epochs, **options)
    Trainer(model, inputs[:half], observed, sampler, Recipe(epochs, 64, "adam", 3e-3)).fit()
    logits, expected = predict(model, inputs[half:]), torch.tensor(labels[half:])
    error = (logits.argmax(1) != expected).float().mean().item()
    return error, F.cross_entropy(logits, expected).item(), sampler


@pytest.mark.parametrize(
    "data", [load_digit_images(), make_blobs(2.56), make_blobs(1.05, (0.9, 0.1)), make_blobs(4, [1 / 8] * 8)]
)
def test_trust_equals_uniform_when_confident_predictions_agree_with_the_labels(data):
    assert fit(bl.TrustSampler, *data)[:2] == fit(bl.UniformSampler, *data)[:2]


@pytest.mark.parametrize(
    "data",
    [
        make_blobs(1.05),
        make_blobs(0.5, (0.75, 0.25)),
        make_blobs(2, degrees_of_freedom=2),
        make_blobs(3, [1 / 8] * 8, degrees_of_freedom=3),
        make_grades(),
    ],
    ids=["overlap", "imbalanced", "heavy tails", "heavy tails in 8 classes", "ordinal"],
)
def test_trust_stays_calibrated_on_clean_labels_that_overlap(data):
    (error, log_loss, sampler), uniform = fit(bl.TrustSampler, *data), fit(bl.UniformSampler, *data)
    assert error < uniform[0] + 0.02 and log_loss < 1.05 * uniform[1] and np.isnan(sampler.judge().noise_rate)


def test_trust_stays_calibrated_on_grades_with_rare_classes():
    path = Path(os.environ.get("BANDITLIB_DATA", "."), "tables/wine-quality.csv")
    if not path.exists():
        pytest.skip("needs BANDITLIB_DATA")
    table = pd.read_csv(path).sample(frac=1, random_state=0)
    data = table.drop(columns="quality").to_numpy(), pd.factorize(table["quality"])[0]
    assert fit(bl.TrustSampler, *data, epochs=20)[1] < 1.05 * fit(bl.UniformSampler, *data, epochs=20)[1]


def test_noise_between_two_classes_is_not_memorised_and_the_smoothing_resumes():
    data = make_blobs(4, feature_count=30)
    (error, _, sampler), uniform = (fit(cls, *data, 0.25, 20) for cls in (bl.TrustSampler, bl.UniformSampler))
    assert sampler.smoothing == 0.5 and error < 0.6 * uniform[0]
    (resumed := bl.TrustSampler(1500, 64, epochs=20)).load_state_dict(round_trip(sampler.state_dict()))
    batch = np.arange(1500), sampler.statistics.labels.astype(np.int64)
    assert np.array_equal(resumed.advice(*batch)[1], sampler.advice(*batch)[1])


def test_assume_noise_gives_sharper_probabilities():
    smoothed, sharp = (
        fit(bl.TrustSampler, *make_blobs(4), 0.25, assume_noise=flag) for flag in (False, True)
    )
    assert smoothed[2].smoothing > sharp[2].smoothing == 0 and sharp[1] < 0.6 * smoothed[1]


@pytest.mark.parametrize("sampler_class", [bl.TrustSampler, bl.AgreementSampler])
@pytest.mark.parametrize(("noise_kind", "noise"), [("symmetric", 0.4), ("pair", 0.3)])
def test_selection_beats_uniform_on_noisy_digits(sampler_class, noise_kind, noise):
    error, uniform = (
        fit(cls, *load_digit_images(), noise, 40, noise_kind)[0] for cls in (sampler_class, bl.UniformSampler)
    )
    assert error < 0.75 * uniform


def test_trust_activates_within_a_run_of_three_epochs():
    true_labels = np.arange(3000) % 10
    noisy, logits = (
        bl.add_label_noise(true_labels, 0.3),
        5 * torch.eye(10)[true_labels] + torch.rand(3000, 10),
    )
    sampler = bl.TrustSampler(3000, 50, epochs=3)
    for indices in sampler:
        sampler.observe(indices, logits[indices], noisy.labels[indices])
    targets = sampler.advice(np.arange(3000), noisy.labels)[1]
    assert np.array_equal(targets.argmax(1), true_labels)


@pytest.mark.parametrize(("runner_up_fraction", "is_noise"), [(0.0, True), (0.2, True), (0.8, False)])
def test_errors_count_as_noise_unless_they_favour_the_runner_up_as_overlap_does(runner_up_fraction, is_noise):
    rng, true_labels = np.random.default_rng(0), np.arange(8000) % 10
    offsets = np.where(rng.random(8000) < runner_up_fraction, 1, rng.integers(2, 10, 8000))
    is_mislabeled = rng.random(8000) < 0.4
    labels = (true_labels + offsets * is_mislabeled) % 10
    logits = 5 * np.eye(10)[true_labels] + 2 * np.eye(10)[(true_labels + 1) % 10] + rng.random((8000, 10))
    sampler = bl.TrustSampler(8000, 200, epochs=3)
    for indices in sampler:
        sampler.observe(indices, torch.tensor(logits[indices]), labels[indices])
    expected = 0.4 if is_noise else np.nan
    assert sampler.judge().noise_rate == pytest.approx(expected, abs=0.02, nan_ok=True)
