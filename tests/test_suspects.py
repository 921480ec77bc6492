import copy
from functools import cache

import numpy as np
import pytest
import torch
from loops import BATCH, SAMPLERS, SIZE, make_blobs, make_model, train
from sklearn.metrics import f1_score, roc_auc_score

import banditlib as bl
from banditlib.data.public import load_digit_images
from banditlib.models.small import MLP
from banditlib.training import Recipe, Trainer, predict


def fit(sampler_class, inputs, labels, epochs, seed=5, batch_norm=False, **options):
    torch.manual_seed(seed)
    model = MLP(inputs.shape[1], labels.max() + 1, batch_norm=batch_norm)
    sampler = sampler_class(len(labels), 64, epochs=epochs, seed=seed, **options)
    Trainer(model, inputs.astype(np.float32), labels, sampler, Recipe(epochs, 64, "adam", 3e-3)).fit()
    return sampler, model


@cache
def fit_digits(sampler_class, noise, noise_kind="symmetric", **options):
    pixels, true_labels = load_digit_images()
    noisy = bl.add_label_noise(true_labels[:1200], noise, noise_kind, seed=5)
    sampler, model = fit(sampler_class, pixels[:1200], noisy.labels, 30, batch_norm=True, **options)
    error = np.mean(predict(model, pixels[1200:]).argmax(1).numpy() != true_labels[1200:])
    return error, sampler, noisy.mask


def make_gaussians(row_count, fraction, distance, features=10):
    rng = np.random.default_rng(0)
    labels = (rng.random(row_count) < fraction).astype(int)
    return rng.normal(size=(row_count, features)) + (labels[:, None] - 0.5) * distance / features**0.5, labels


def sort_by_example(sampler):
    return sampler.suspects(assume_noise=True).sort_values("example")


@pytest.mark.parametrize("sampler_class", SAMPLERS)
def test_every_sampler_finds_mislabeled_examples(sampler_class):
    _, sampler, is_mislabeled = fit_digits(sampler_class, 0.4)
    table = sort_by_example(sampler)
    assert (
        roc_auc_score(is_mislabeled, table["score"]) > 0.97
        and f1_score(is_mislabeled, table["flagged"]) > 0.88
    )
    assert (
        np.mean((table["suggested"] == load_digit_images()[1][:1200])[is_mislabeled & table["flagged"]]) > 0.8
    )
    assert sampler.judge().can_judge and 0.3 < sampler.judge(assume_noise=True).noise_rate < 0.48
    assert f1_score(is_mislabeled, sampler.suspects().sort_values("position")["flagged"]) > 0.75


def test_pair_noise_is_found():
    _, sampler, is_mislabeled = fit_digits(bl.TrustSampler, 0.3, "pair")
    assert f1_score(is_mislabeled, sort_by_example(sampler)["flagged"]) > 0.75


@pytest.mark.parametrize("sampler_class", [bl.UniformSampler, bl.TrustSampler])
class TestClaims:
    def test_label_errors_between_two_distinct_classes_are_found(self, sampler_class):
        inputs, true_labels = make_gaussians(2000, 0.5, 5)
        noisy = bl.add_label_noise(true_labels, 0.2)
        assert (
            f1_score(noisy.mask, sort_by_example(fit(sampler_class, inputs, noisy.labels, 10)[0])["flagged"])
            > 0.9
        )

    @pytest.mark.parametrize(("fraction", "features"), [(0.1, 10), (0.5, 10), (0.5, 200)])
    def test_labels_without_signal_are_not_judged_even_if_memorised(self, sampler_class, fraction, features):
        sampler, _ = fit(sampler_class, *make_gaussians(1000, fraction, 0, features), 12)
        with pytest.warns(UserWarning, match="cannot be judged"):
            table = sampler.suspects()
        assert table["score"].is_monotonic_decreasing and not table["flagged"].any()
        assert not sampler.judge().can_judge and np.isnan(sampler.judge().noise_rate)

    @pytest.mark.parametrize(("fraction", "distance"), [(0.1, 0.75), (0.5, 1.05)])
    def test_class_overlap_gets_few_flags(self, sampler_class, fraction, distance):
        sampler, _ = fit(sampler_class, *make_gaussians(3000, fraction, distance), 10)
        assert sampler.suspects().groupby("label")["flagged"].mean().max() <= 0.25
        assert np.isnan(sampler.judge().noise_rate)

    def test_obvious_errors_in_a_minority_rank_first_for_each_seed(self, sampler_class):
        inputs, labels = make_gaussians(3000, 0.13, 2)
        labels[is_mislabeled := np.argsort(inputs.sum(1))[:300:30]] = 1
        for seed in range(2):
            assert set(is_mislabeled) <= set(
                fit(sampler_class, inputs, labels, 10, seed)[0].suspects()["example"][:25]
            )


def test_the_methods_beat_uniform_on_noisy_labels():
    uniform, _, exp3, fpl, trust, agreement = (
        fit_digits(sampler_class, 0.4)[0] for sampler_class in SAMPLERS
    )
    assert max(trust, agreement) < uniform - 0.15 and max(exp3, fpl) < uniform - 0.04
    assert fit_digits(bl.FPLSampler, 0.4, pressure=13)[0] < uniform - 0.05


def test_trust_stays_inactive_on_clean_labels():
    error, sampler, _ = fit_digits(bl.TrustSampler, 0.0)
    assert (
        sampler.suspects()["flagged"].mean() < 0.01 and error < fit_digits(bl.UniformSampler, 0.0)[0] + 0.01
    )


@pytest.mark.parametrize("sampler_class", [bl.Exp3Sampler, bl.FPLSampler])
class TestWithoutAPressure:
    def test_clean_labels_are_only_shuffled(self, sampler_class):
        (error, sampler, _), (expected, uniform, _) = (
            fit_digits(sampler_class, 0.0),
            fit_digits(bl.UniformSampler, 0.0),
        )
        assert error == expected and np.array_equal(sampler.draws, uniform.draws)

    def test_memorised_overlap_is_only_shuffled(self, sampler_class):
        sampler, _ = fit(sampler_class, *make_gaussians(1500, 0.5, 1.05), 20, batch_norm=True)
        flagged = sort_by_example(sampler)["flagged"]
        assert (
            flagged.mean() > 0.1 and np.mean(sampler.statistics.get_last_probabilities()[flagged] > 0.5) > 0.1
        )
        assert not sampler.throttle

    def test_memorised_label_errors_become_rare_also_after_a_resume(self, sampler_class):
        _, sampler, is_mislabeled = fit_digits(sampler_class, 0.4)
        (resumed := sampler_class(1200, 64, epochs=30)).load_state_dict(sampler.state_dict())
        batches = list(resumed)
        assert batches == list(copy.deepcopy(sampler)) and is_mislabeled[np.ravel(batches)].mean() < 0.3

    def test_a_users_reward_is_followed_from_the_start(self, sampler_class):
        sampler = sampler_class(SIZE, BATCH, epochs=40, reward=lambda indices, *_: 0.2 * (indices < 30))
        assert np.mean(np.array(train(sampler, make_model(), 10)[-8:]) < 30) > 0.5


def test_the_table_uses_the_users_names_and_keeps_unseen_examples():
    sampler = bl.UniformSampler(SIZE, BATCH, epochs=1)
    train(sampler, make_model(), 1, stop_after=4)
    table = sampler.suspects(ids=[f"row {k}" for k in range(SIZE)], classes=["a", "=1+1", "c"])
    assert list(table) == ["example", "label", "suggested", "score", "flagged", "draws", "position"]
    assert len(set(table["example"])) == SIZE and table["score"][:80].is_monotonic_decreasing
    assert table["label"][80:].isna().all() and not table["flagged"][80:].any()
    first = int(table["example"][0].split()[1])
    assert table["label"][0] == ["a", "=1+1", "c"][make_blobs()[first][1]]
    with pytest.raises(bl.InputError, match="all 3 classes"):
        sampler.suspects(classes=["a"])


def test_a_confirmed_label_is_trained_on_and_never_flagged():
    sampler, model = bl.TrustSampler(SIZE, BATCH, epochs=8, assume_noise=True), make_model()
    train(sampler, model, 8)
    worst = sampler.suspects()["example"].to_numpy(copy=True)[:1]
    label = make_blobs()[worst][1].numpy()
    assert sampler.advice(worst, label)[1][0, label] < 0.3 and sampler.weights[worst] < 0.8
    sampler.confirm(worst)
    assert sampler.advice(worst, label)[1][0, label] == 1 and sampler.weights[worst] >= 1
    for outside in (worst + sampler.size, label), (worst, label + sampler.statistics.class_count):
        with pytest.raises(IndexError):
            sampler.advice(*outside)
    assert sampler.suspects()["example"].iloc[-1] == worst
