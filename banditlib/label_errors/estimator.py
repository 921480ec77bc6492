"""Scores and flags from predictions: rank the labels, choose how many to flag, and cut the ranking there.

"How it works" in docs/your-own-data.md gives the same steps in prose.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit
from scipy.stats import rankdata

from banditlib.label_errors.predictions import TopKPredictions
from banditlib.label_errors.significance import is_above_chance
from banditlib.subsampling import subsample_indices

FLAG_THRESHOLD = 0.5
RARE_CLASS_SIZE = 30
MAX_CONTRADICTED_PROBABILITY = 0.25  # what the top class may leave to the others, if a class is fully learned
PLAUSIBILITY_GAIN = 9
_SAMPLE_SIZE = 200_000  # examples from which the rates and the cut are estimated


class LabelErrorScores(NamedTuple):
    """The result of `score_label_errors`.

    Attributes
    ----------
    can_judge : bool
        False if the predictions are no better than chance. The labels are then ranked, but none is flagged.
    log_odds : ndarray of float, shape (n,)
        The logit of `score`; NaN for an example without a label.
    noise_rate : float
        The estimated fraction of mislabeled examples under `assume_noise`. Otherwise, and if not
        `can_judge`, it is NaN: predictions alone cannot separate label noise from class overlap.
    """

    can_judge: bool
    log_odds: np.ndarray
    noise_rate: float

    @property
    def score(self) -> np.ndarray:
        """The priority for review, from 0 to 1, shape (n,). It is not a calibrated probability."""
        return expit(self.log_odds)

    @property
    def flagged(self) -> np.ndarray:
        """Whether `score` exceeds `FLAG_THRESHOLD`, shape (n,)."""
        return self.score > FLAG_THRESHOLD


def score_label_errors(
    predictions: TopKPredictions,
    *,
    assume_noise: bool = False,
    can_judge: bool | None = None,
    independent_rows: np.ndarray | None = None,
) -> LabelErrorScores:
    """Score every label, and flag those that are worth a review.

    Parameters
    ----------
    predictions : TopKPredictions
        From a model that has not memorised the labels.
    assume_noise : bool, default False
        The prior. If True, the labels are judgements of the input, and disagreement is evidence of an error.
        If False, they may be outcomes that the input cannot predict, and only labels that class overlap is
        unlikely to explain are flagged.
    can_judge : bool, optional
        False overrides the test against chance, for a caller that has a stricter one.
    independent_rows : ndarray of int, optional
        The indices of the examples to estimate from, such as one of each set of duplicates. By default all.

    Returns
    -------
    LabelErrorScores
    """
    labels, class_count = predictions.labels, predictions.class_count
    rows = np.arange(len(labels)) if independent_rows is None else independent_rows
    rows = rows[labels[rows] >= 0]
    if len(rows) == 0:
        return LabelErrorScores(False, np.full(len(labels), np.nan), np.nan)
    class_sizes = np.bincount(labels[rows], minlength=class_count)
    is_agreed = predictions.top_classes[rows, 0] == labels[rows]
    recalls = np.bincount(labels[rows], is_agreed, class_count) / np.maximum(class_sizes, 1)
    # A model contradicts a class that is too small to learn whether or not its labels are correct.
    is_rare = ((class_sizes < RARE_CLASS_SIZE) & (recalls < 0.5))[np.maximum(labels, 0)]
    rows = rows[subsample_indices(len(rows), _SAMPLE_SIZE)]
    sample = predictions.select_rows(rows)
    can_judge = (can_judge is None or can_judge) and is_above_chance(sample)

    class_offsets = _compute_class_offsets(sample)
    ranking = class_offsets[np.maximum(labels, 0)] - predictions.label_log_odds
    rows = rows[~is_rare[rows]]
    sample, count = predictions.select_rows(rows), 0.0
    if can_judge and len(rows):
        count = _count_judgement_errors(sample) if assume_noise else _count_outcome_errors(sample, recalls)
    cut = _find_cut(ranking[rows], round(count))
    log_odds = 5 * np.arcsinh(0.4 * (ranking - cut))  # slope 2 at the cut, and no score rounds to 1
    demoted = (is_rare | (not can_judge)) & (log_odds > 0)
    log_odds[demoted] = -0.01 / (1 + log_odds[demoted])  # just below the cut, in the same order
    log_odds[labels < 0] = np.nan
    noise_rate = count / len(rows) if assume_noise and count > 0 else np.nan
    return LabelErrorScores(bool(can_judge), log_odds, noise_rate)


def _compute_class_offsets(sample: TopKPredictions) -> np.ndarray:
    """Return an offset <= 0 for each class, which lowers the rank of labels that are seldom given by mistake.

    The flip rate into a class is measured on the most confident quarter of the other predicted classes, where
    overlap is lowest, with one pseudo-count towards the pooled rate. The offset applies only to the fraction
    of the class that such flips do not account for.
    """
    predicted, class_count = sample.top_classes[:, 0], sample.class_count
    sizes = np.bincount(predicted, minlength=class_count)
    ranks = rankdata(2.0 * predicted + sample.top_probabilities[:, 0], "max")
    is_confident = ranks > (np.cumsum(sizes) - sizes / 4)[predicted]
    flips = np.bincount(sample.labels[is_confident & (predicted != sample.labels)], minlength=class_count)
    trials = is_confident.sum() - np.bincount(predicted[is_confident], minlength=class_count)
    pooled_rate = (flips.sum() + 0.5) / max(trials.sum(), 1)
    flip_rates = (flips + 1) / (trials + 1 / pooled_rate)
    label_counts = np.bincount(sample.labels, minlength=class_count)
    flipped_fractions = flip_rates * (len(predicted) - label_counts) / np.maximum(label_counts, 1)
    return 0.5 * np.maximum(1 - flipped_fractions, 0) * np.log(flip_rates / flip_rates.max())


def _count_judgement_errors(sample: TopKPredictions) -> float:
    """Extrapolate the disagreement rate of the confident two thirds to all examples.

    That is right for random flips. People's errors favour the runner-up class and are more frequent on hard
    examples, so the count grows with the fraction of such plausible errors, up to all disagreements.
    """
    confidence, disagrees = sample.top_probabilities[:, 0], sample.top_classes[:, 0] != sample.labels
    is_confident = confidence >= np.quantile(confidence, 1 / 3)
    if sample.class_count == 2:  # flips in one direction lower the confidence of a whole predicted class
        for members in filter(np.any, (sample.top_classes[:, 0] == 0, sample.top_classes[:, 0] == 1)):
            is_confident[members] = confidence[members] >= np.quantile(confidence[members], 1 / 3)
    count = disagrees[is_confident].mean() * len(disagrees)
    is_runner_up, chance = sample.is_label_in_top(2)[is_confident & disagrees], 1 / (sample.class_count - 1)
    excess = max(is_runner_up.sum() - chance * len(is_runner_up), 0)
    plausible_fraction = excess / ((1 - chance) * len(is_runner_up) + 5)  # shrunk towards 0; 0 for 2 classes
    count *= 1 + PLAUSIBILITY_GAIN * plausible_fraction**2
    # Very rare errors leave no confident disagreement to extrapolate from, and the count must not be 0 then.
    return float(np.clip(count, np.sqrt(disagrees.sum()), disagrees.sum()))


def _count_outcome_errors(sample: TopKPredictions, recalls: np.ndarray) -> float:
    """Count the disagreements that class overlap is unlikely to explain."""
    confidence, disagrees = sample.top_probabilities[:, 0], sample.top_classes[:, 0] != sample.labels
    is_contradicted = 1 - confidence < MAX_CONTRADICTED_PROBABILITY * recalls[sample.labels] ** 2
    tail_size = sample.class_count - min((sample.class_count + 1) // 2, sample.top_classes.shape[1])
    is_in_tail = ~sample.is_label_in_top(sample.class_count - tail_size)
    is_flip = sample.label_probabilities < _estimate_flip_threshold(sample, is_in_tail, tail_size)
    # Overlap causes about as many disagreements as there are examples near a decision boundary.
    boundary_count = np.sum(sample.top_probabilities[:, 1] > confidence / 2)
    excess_count = np.sum(disagrees & (recalls[sample.labels] > 0.5)) - boundary_count
    # Rare errors beside heavy overlap meet none of these conditions, but they head the ranking.
    min_count = np.sqrt(is_in_tail.sum())
    return float(max(np.sum(disagrees & (is_contradicted | is_flip)), excess_count, min_count))


def _estimate_flip_threshold(sample: TopKPredictions, is_in_tail: np.ndarray, tail_size: int) -> float:
    """Return the label probability below which a uniformly random flip is the likelier explanation.

    Labels in the less probable half of the classes (the tail) come from flips or from overlap. Flips are as
    frequent on confident examples as on the rest, and overlap is not. So the tail rate is extrapolated from
    all examples through the confident half, and the threshold falls as the two rates diverge.
    """
    class_count, confidence = sample.class_count, sample.top_probabilities[:, 0]
    confident_rate = is_in_tail[confidence >= np.median(confidence)].mean()
    chance_rate = tail_size / class_count
    if not 0 < confident_rate < chance_rate:
        return 0.0
    overall_rate = max(is_in_tail.mean(), confident_rate)
    flip_probability = confident_rate**2 / overall_rate / tail_size
    overlap = (overall_rate - confident_rate) / (chance_rate - confident_rate)
    return float(min(2 * flip_probability, (1 - 2 * overlap) / class_count))


def _find_cut(ranking: np.ndarray, count: int) -> float:
    """Return a value that `count` entries of `ranking` exceed; for `count` 0, a positive one."""
    descending = -np.sort(-ranking)
    if count == 0:
        return float(descending.max(initial=0)) + 0.5
    return float(descending[count - 1 : count + 1].mean()) - 1e-9  # tied entries are all flagged
