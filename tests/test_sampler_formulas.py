"""The samplers' kernels against their formulas, with more classes than the top-k tables keep."""

import numpy as np
import pytest
import torch
from scipy.special import entr, softmax

import banditlib as bl
from banditlib.bandits import Draw
from banditlib.samplers.feedback import Feedback
from banditlib.samplers.statistics import ExampleStatistics

SIZE = 400


def make_problem(class_count, noise_kind="symmetric"):
    """Observed labels, and a function that gives logits which favour the true class and then the next."""
    rng, true_labels = np.random.default_rng(0), np.arange(SIZE) % class_count
    labels = bl.add_label_noise(true_labels, 0.3, noise_kind).labels
    means = (4 * np.eye(class_count) + 2 * np.roll(np.eye(class_count), 1, axis=1))[true_labels]
    return labels, lambda indices: torch.tensor(
        means[indices] + rng.normal(size=means[indices].shape)
    ).float()


def run_epochs(sampler, labels, get_logits, epoch_count):
    """Returns the indices and logits of every draw."""
    draws = []
    for _ in range(epoch_count):
        for indices in sampler:
            sampler.observe(indices, logits := get_logits(indices), labels[indices])
            draws.append((indices, logits.numpy()))
    return map(np.concatenate, zip(*draws, strict=True))


def to_dense(classes, probabilities, class_count):
    dense = np.zeros((len(classes), class_count))
    np.add.at(dense, (np.arange(len(classes))[:, None], classes), probabilities)
    return dense


@pytest.mark.parametrize("class_count", [3, 4, 10])
def test_statistics_follow_their_definition(class_count):
    rng, statistics = np.random.default_rng(0), ExampleStatistics(SIZE, keeps_history=True)
    labels, rows = rng.integers(class_count, size=SIZE), np.arange(SIZE)
    prediction, history = np.zeros((SIZE, class_count)), []
    for count in range(1, 20):
        logits = rng.normal(size=prediction.shape).astype(np.float32)
        statistics.record(Feedback(rows, logits, labels), early_only=False)
        history.append(softmax(logits, axis=1)[rows, labels])
        prediction += max(2 / (count + 1), 0.2) * (softmax(logits, axis=1) - prediction)
        prediction[prediction < np.sort(prediction)[:, -min(4, class_count), None]] = 0
    actual = to_dense(statistics.top_classes, statistics.top_probabilities, class_count)
    assert np.mean(np.abs(actual - prediction).max(axis=1) < 1e-5) > 0.99  # rounding can break a tie
    assert statistics.label_probabilities == pytest.approx(np.average(history, 0, range(1, 20)), abs=1e-5)
    assert statistics.get_last_probabilities() == pytest.approx(history[-1], abs=1e-5)


def test_a_changed_label_resets_its_statistics():
    statistics, logits = ExampleStatistics(1, keeps_history=False), np.array([[5.0, 0, 0]], np.float32)
    for label in (1, 1, 1, 0):
        statistics.record(Feedback(np.array([0]), logits, np.array([label])), early_only=False)
    assert statistics.mean_rewards[0] == 1 and statistics.observation_counts[0] == 1
    assert statistics.draws[0] == 4


@pytest.mark.parametrize("name", ["variance", "agreement", "margin", "loss", "entropy"])
def test_named_rewards_follow_their_formulas(name):
    class RecordingSampler(bl.Sampler):
        def draw(self):
            return Draw(np.arange(6), np.ones(6))

        def learn(self, indices, rewards, importance):
            self.rewards = rewards

    sampler, history = RecordingSampler(6, 6, epochs=15, reward=name), []
    for _ in range(15):
        logits = torch.randn(6, 10)
        sampler.observe(next(iter(sampler)), logits, np.arange(6))
        p = logits.softmax(1).numpy()
        history.append(p.diagonal())
        expected = {
            "variance": np.var(history[-10:], axis=0),
            "agreement": p.diagonal() / p.max(1),
            "margin": np.log(p.diagonal() / (p * (1 - np.eye(6, 10))).max(1)),
            "loss": -np.log(p.diagonal()),
            "entropy": entr(p).sum(1),
        }
        assert sampler.rewards == pytest.approx(expected[name], abs=1e-5)


def test_agreement_draws_each_example_as_often_as_its_formula_says():
    (labels, get_logits), sampler = make_problem(10), bl.AgreementSampler(SIZE, 40, epochs=20)
    indices, logits = run_epochs(sampler, labels, get_logits, 6)
    assert np.bincount(indices[: 3 * SIZE]).tolist() == [3] * SIZE
    agreement = np.exp(logits[np.arange(len(indices)), labels[indices]] - logits.max(1))
    powers = (np.bincount(indices, agreement) / np.bincount(indices)) ** 6
    expected = powers / (np.bincount(labels, powers) / np.bincount(labels))[labels] + 0.02
    assert sampler.weights == pytest.approx(expected, abs=1e-4)
    counts = np.bincount(np.ravel(list(sampler)), minlength=SIZE)
    assert np.abs(counts - SIZE * expected / expected.sum()).max() < 1
    assert sampler.advice(np.arange(SIZE), labels)[0] is None


@pytest.mark.parametrize(("class_count", "noise_kind"), [(3, "pair"), (10, "pair"), (10, "symmetric")])
def test_trust_follows_its_formula(class_count, noise_kind):
    labels, get_logits = make_problem(class_count, noise_kind)
    sampler = bl.TrustSampler(SIZE, 40, epochs=20, focus=0.25, guess_weight=0.6, sharpness=3)
    statistics = sampler.statistics
    run_epochs(sampler, labels, get_logits, 3)
    early = to_dense(statistics.top_classes, statistics.top_probabilities, class_count)
    early += (early == 0) * (1 - early.sum(1, keepdims=True)) / max(class_count - 4, 1)
    run_epochs(sampler, labels, get_logits, 3)
    assert sampler.smoothing == 0.5 if noise_kind == "pair" else sampler.smoothing < 0.25

    cubes = statistics.mean_rewards**3
    w = np.minimum(cubes / (np.bincount(labels, cubes) / np.bincount(labels))[labels], 1)[:, None]
    pseudo = to_dense(statistics.top_classes, statistics.top_probabilities**3, class_count)
    pseudo *= sampler.class_factors / (pseudo @ sampler.class_factors)[:, None]
    masses = (w + 0.02) * np.eye(class_count)[labels] + 0.6 * (1 - w) * pseudo
    totals = masses.sum(1)
    expected = (1 - sampler.smoothing) * masses / totals[:, None] + sampler.smoothing * early
    loss_weights, targets = sampler.advice(np.arange(SIZE), labels)
    assert targets == pytest.approx(expected, abs=1e-4)
    assert sampler.weights == pytest.approx(totals**0.25, abs=1e-4)
    assert loss_weights == pytest.approx(totals**0.75, abs=1e-4)


def test_active_bias_follows_its_formula():
    variances = torch.linspace(0, 0.2, 4)
    sampler = bl.ActiveBiasSampler(4, epochs=9, warmup=0.3, smoothing=0.5, reward=lambda i, *_: variances[i])
    advice = [sampler.update(batch := next(iter(sampler)), torch.randn(4, 3), [0] * 4) for _ in range(4)]
    spread = (variances + variances**2 / 2).sqrt()
    expected = spread + 0.5 * spread.mean()
    assert advice[2].weights.tolist() == [1] * 4
    torch.testing.assert_close(advice[3].weights, (expected / expected.mean())[batch])


def test_exp3_ix_lowers_weights_by_the_loss_over_the_probability_plus_gamma():
    options = {"eta": 0.01, "gamma": 0.5, "variant": "ix", "reward": lambda indices, *_: indices / 10}
    sampler, expected = bl.Exp3Sampler(5, 1, epochs=9, **options), np.zeros(5)
    for _ in range(4):
        for (index,) in sampler:
            sampler.observe([index], torch.zeros(1, 2), [0])
            expected[index] -= 0.01 * (1 - index / 10) / (softmax(expected)[index] + 0.5 / 5)
    assert sampler.weights == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("sampler_class", [bl.Exp3Sampler, bl.FPLSampler])
def test_a_discount_lets_a_bandit_follow_rewards_that_change(sampler_class):
    def compute_late_fraction(discount):
        def reward(indices, logits, labels):
            return 0.02 * ((indices < 100) == (sampler.completed_epochs < 17))

        sampler = sampler_class(SIZE, 20, epochs=20, pressure=20, reward=reward, discount=discount)
        indices, _ = run_epochs(sampler, np.zeros(SIZE, int), lambda batch: torch.zeros(20, 2), 20)
        return np.mean(indices[-SIZE:] < 100)

    assert compute_late_fraction(0.5) < 0.25 < 0.5 < compute_late_fraction(1)


@pytest.mark.parametrize("sampler_class", [bl.Exp3Sampler, bl.FPLSampler, bl.AgreementSampler])
def test_a_signed_reward_selects_clean_labels(sampler_class):
    labels, get_logits = make_problem(10)
    indices, _ = run_epochs(sampler_class(SIZE, 20, epochs=40, reward="margin"), labels, get_logits, 20)
    assert np.mean((labels != np.arange(SIZE) % 10)[indices[-2 * SIZE :]]) < 0.15


@pytest.mark.parametrize("sampler_class", [bl.AgreementSampler, bl.TrustSampler])
def test_a_prior_applies_by_position_from_the_first_epoch(sampler_class):
    import pandas as pd

    scores = np.where(np.arange(SIZE) < 100, 1.0, 0.0)
    scores[-1] = np.nan
    table = pd.DataFrame({"score": scores, "position": np.arange(SIZE)}).sample(frac=1, random_state=0)
    first_epoch = np.ravel(list(sampler_class(SIZE, 40, epochs=3, prior=table)))
    assert np.mean(first_epoch < 100) < 0.02 and set(range(100, SIZE)) <= set(first_epoch)
    for prior in (table[1:], table[["score"]], scores[1:], 2 * scores):
        with pytest.raises(bl.InputError, match="prior must"):
            sampler_class(SIZE, epochs=3, prior=prior)
