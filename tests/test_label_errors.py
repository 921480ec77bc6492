import subprocess
import sys

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import average_precision_score, f1_score

from banditlib import InputError
from banditlib.label_errors import FLAG_THRESHOLD, TopKPredictions, build_suspects_table, score_label_errors


def make_binary_predictions(row_count, fraction, distance, flip_rates=(0, 0)):
    """Two Gaussian classes, with the exact probabilities of their noisy labels, and the mask of errors."""
    rng = np.random.default_rng(0)
    true_labels = (rng.random(row_count) < fraction).astype(int)
    values = rng.normal(size=row_count) + (true_labels - 0.5) * distance
    positive = expit(distance * values + np.log(fraction / (1 - fraction)))
    positive = positive * (1 - flip_rates[1]) + (1 - positive) * flip_rates[0]
    is_error = rng.random(row_count) < np.take(flip_rates, true_labels)
    probabilities = np.column_stack([1 - positive, positive])
    return TopKPredictions.from_probabilities(true_labels ^ is_error, probabilities), is_error


def make_logits(row_count, class_count, margin):
    rng, true_labels = np.random.default_rng(0), np.arange(row_count) % class_count
    return margin * np.eye(class_count)[true_labels] + rng.normal(size=(row_count, class_count)), true_labels


@pytest.mark.parametrize("fraction", [0.1, 0.5])
@pytest.mark.parametrize("distance", [0.75, 1.5, 2.5])
def test_class_overlap_gets_few_flags_and_no_rate(fraction, distance):
    predictions, _ = make_binary_predictions(4000, fraction, distance)
    scores = score_label_errors(predictions)
    assert scores.can_judge and np.isnan(scores.noise_rate)
    assert max(scores.flagged[predictions.labels == label].mean() for label in (0, 1)) <= 0.25


@pytest.mark.parametrize("assume_noise", [False, True])
@pytest.mark.parametrize("flip_rates", [(0.02, 0.02), (0.15, 0.15), (0.3, 0.3)])
def test_flips_are_flagged_under_both_priors(flip_rates, assume_noise):
    predictions, is_error = make_binary_predictions(4000, 0.4, 5, flip_rates)
    scores = score_label_errors(predictions, assume_noise=assume_noise)
    assert f1_score(is_error, scores.flagged) > 0.85
    assert np.array_equal(scores.flagged, scores.score > FLAG_THRESHOLD)
    assert not assume_noise or scores.noise_rate == pytest.approx(is_error.mean(), rel=0.25)


def test_class_offsets_improve_the_ranking_of_one_sided_flips():
    predictions, is_error = make_binary_predictions(4000, 0.3, 2.5, (0, 0.2))
    baseline = average_precision_score(is_error, -predictions.label_probabilities)
    assert average_precision_score(is_error, score_label_errors(predictions).score) > baseline + 0.2


def test_rare_flips_beside_heavy_overlap_get_some_flags():
    predictions, is_error = make_binary_predictions(4000, 0.05, 1.5, (0.01, 0.01))
    flagged = score_label_errors(predictions).flagged
    assert flagged.sum() >= 10 and is_error[flagged].mean() > 0.5


def test_overlap_between_frequent_grades_does_not_lower_the_rank_of_rare_grades():
    rng, grades = np.random.default_rng(0), np.arange(-3, 4)
    values = 0.6 * rng.normal(size=4000)
    true_labels = np.clip(np.rint(values + 0.6 * rng.normal(size=4000)), -3, 3).astype(int) + 3
    is_error = rng.random(4000) < 0.05
    labels = np.where(is_error, (true_labels + rng.integers(1, 7, 4000)) % 7, true_labels)
    probabilities = 0.94 * softmax(-((values[:, None] - grades) ** 2) / 0.9, axis=1) + 0.06 / 7
    predictions = TopKPredictions.from_probabilities(labels, probabilities)
    baseline = average_precision_score(is_error, -predictions.label_probabilities)
    assert average_precision_score(is_error, score_label_errors(predictions).score) > baseline - 0.02


def test_errors_that_favour_the_runner_up_raise_the_count():
    logits, true_labels = make_logits(4000, 10, 4)
    probabilities, rng = softmax(logits, axis=1), np.random.default_rng(1)
    is_flipped, runner_up = rng.random(4000) < 0.03, np.argsort(-logits)[:, 1]
    uniform, plausible = (
        score_label_errors(
            TopKPredictions.from_probabilities(np.where(is_flipped, other, true_labels), probabilities),
            assume_noise=True,
        )
        for other in ((true_labels + rng.integers(1, 10, 4000)) % 10, runner_up)
    )
    assert uniform.noise_rate == pytest.approx(0.03, abs=0.01)
    assert plausible.noise_rate > 1.3 * uniform.noise_rate


def test_a_thousand_classes_need_only_the_top_four():
    logits, true_labels = make_logits(4000, 1000, 9)
    is_error = np.random.default_rng(1).random(4000) < 0.1
    labels = np.where(is_error, (true_labels + 1) % 1000, true_labels)
    predictions = TopKPredictions.from_probabilities(labels, softmax(logits, axis=1))
    scores = score_label_errors(predictions, assume_noise=True)
    assert predictions.top_classes.shape == (4000, 4) and f1_score(is_error, scores.flagged) > 0.9


def test_a_class_that_is_too_rare_to_learn_is_ranked_high_but_not_flagged():
    logits, true_labels = make_logits(900, 3, 6)
    is_error = np.arange(900) % 20 == 0
    labels = np.where(is_error, (true_labels + 1) % 3, true_labels)
    labels[1:6] = 3
    probabilities = softmax(np.pad(logits, [(0, 0), (0, 1)], constant_values=-9), axis=1)
    scores = score_label_errors(TopKPredictions.from_probabilities(labels, probabilities))
    assert np.array_equal(scores.flagged, is_error) and scores.score[1:6].min() > 0.49


def test_signal_for_a_small_minority_is_detected():
    assert score_label_errors(make_binary_predictions(2000, 0.02, 1.0)[0]).can_judge


@pytest.mark.parametrize("assume_noise", [False, True])
@pytest.mark.parametrize("class_count", [2, 50])
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_model_at_chance_level_ranks_but_flags_nothing(class_count, is_constant, assume_noise):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([1] * class_count, 1000)
    probabilities = np.full_like(probabilities, 1 / class_count) if is_constant else probabilities
    predictions = TopKPredictions.from_probabilities(
        np.sort(rng.integers(0, class_count, 1000)), probabilities
    )
    scores = score_label_errors(predictions, assume_noise=assume_noise)
    assert not scores.can_judge and not scores.flagged.any() and np.isnan(scores.noise_rate)
    assert np.isfinite(scores.score).all() and (is_constant or len(set(scores.score)) == 1000)


def test_a_caller_can_override_the_test_against_chance():
    predictions, is_error = make_binary_predictions(1000, 0.5, 5, (0.1, 0.1))
    scores = score_label_errors(predictions, can_judge=False)
    assert not scores.flagged.any() and average_precision_score(is_error, scores.score) > 0.95


def test_the_table_names_examples_and_lists_unlabelled_ones_last():
    predictions, is_error = make_binary_predictions(300, 0.5, 8, (0.1, 0.1))
    predictions.labels[0] = -1
    scores, ids = score_label_errors(predictions), [f"n{index}" for index in range(300)]
    table = build_suspects_table(predictions, scores, ids, ["cat", "dog"], draws=np.arange(300))
    flagged = table[table["flagged"]]
    assert set(flagged["example"]) == {ids[index] for index in np.flatnonzero(is_error) if index}
    assert (flagged["label"] != flagged["suggested"]).all() and table.attrs["can_judge"]
    assert table["example"].iloc[-1] == "n0" and np.isnan(table["score"].iloc[-1])
    assert table["position"].equals(table["draws"])
    with pytest.raises(InputError, match="ids must name all 300"):
        build_suspects_table(predictions, scores, ids[1:])


def test_predictions_without_any_label_cannot_be_judged():
    predictions, _ = make_binary_predictions(10, 0.5, 1)
    assert not score_label_errors(predictions._replace(labels=np.full(10, -1))).can_judge


def test_the_package_imports_no_heavy_library():
    program = "import sys, banditlib.label_errors; print({'torch', 'pandas', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
