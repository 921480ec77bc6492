"""An approximation of `ReferenceFPL.resample` that samples no full rounds.

A perturbed score c is selected when fewer than m other arms exceed c. Their count is a sum of independent
Bernoulli trials with probabilities q_j = P(score_j + ρ > c). If its variance is large enough, the power sums
Σq, Σq² and Σq³ determine its distribution closely. They are maintained at `LEVEL_COUNT` levels around the
cut-off. The two levels adjacent to c decide most trials; the others sum over the near arms at c itself.
"""

import math

import numpy as np

from banditlib.bandits.fpl_rounds import FPLState, is_near_threshold, sample_next_exceedance
from banditlib.bandits.perturbation_kernels import (
    Distribution,
    compute_hazard,
    interpolate_survival,
    invert_hazard,
)
from banditlib.jit import kernel
from banditlib.splitmix import sample_uniform

LEVEL_COUNT = 16  # about one standard deviation of the count apart
FAR, NEAR = 0, 1
MIN_VARIANCE = 12.0  # of the count; below it three cumulants are too few, and resampling is exact
MAX_COUNT_GROWTH = 1.5  # the factor by which the count above τ may grow before the levels are refitted
GROUP_TOLERANCE = 0.02  # the relative difference in q within which `fit_levels` treats far arms as tied


@kernel(inline="always")
def add_power_sums(
    power_sums: np.ndarray, levels: np.ndarray, score: float, count: float, survival_table: np.ndarray
) -> None:
    """Add the q, q² and q³ of `count` arms with `score`, at every level."""
    for k in range(LEVEL_COUNT):
        q = interpolate_survival(levels[k] - score, survival_table)
        power_sums[0, k] += count * q
        power_sums[1, k] += count * q * q
        power_sums[2, k] += count * q * q * q


@kernel()
def compute_expected_count(scores: np.ndarray, level: float, survival_table: np.ndarray) -> float:
    """Return the expected number of arms whose perturbed score exceeds `level`."""
    return np.array([interpolate_survival(level - score, survival_table) for score in scores]).sum()


@kernel()
def fit_levels(state: FPLState, sorted_scores: np.ndarray) -> tuple[float, float]:
    """Fill `levels` and `power_sums`, from τ, where the count is 6.5 standard deviations over m, upwards.

    Return the expected counts above the bottom and the top level beyond which the levels must be refitted.
    """
    _, _, _, levels, power_sums, survival_table, distribution, batch_size, _ = state
    std = np.sqrt(batch_size)
    max_count, min_count = batch_size + 6.5 * std + 12, max(batch_size - 7 * std, batch_size / 10)
    power_sums[:] = 0
    if max_count >= len(sorted_scores):  # few arms: all are near, as in the reference implementation
        levels[:] = sorted_scores[0] - 1
        return np.inf, np.inf
    tolerance = (max_count - min_count) / LEVEL_COUNT / 4
    levels[0] = _find_level(
        max_count, tolerance, sorted_scores, np.ones(len(sorted_scores)), sorted_scores[0], survival_table
    )
    scores, counts = _group_far_arms(sorted_scores, levels[0], survival_table, distribution)
    for k in range(1, LEVEL_COUNT):
        target_count = max_count + (min_count - max_count) * k / (LEVEL_COUNT - 1)
        levels[k] = _find_level(target_count, tolerance, scores, counts, levels[k - 1], survival_table)
    for k, score in enumerate(scores):
        is_near = is_near_threshold(levels[0] - score, distribution)
        add_power_sums(power_sums[int(is_near)], levels, score, counts[k], survival_table)
    bottom_count = power_sums[FAR, 0, 0] + power_sums[NEAR, 0, 0]
    top_count = power_sums[FAR, 0, -1] + power_sums[NEAR, 0, -1]
    return MAX_COUNT_GROWTH * bottom_count, max(batch_size - 3.5 * std, top_count + std)


@kernel()
def _find_level(
    target_count: float,
    tolerance: float,
    scores: np.ndarray,
    counts: np.ndarray,
    min_level: float,
    survival_table: np.ndarray,
) -> float:
    """Return a level from `min_level` up that about `target_count` arms exceed; more if ties prevent that."""
    # Bisect on asinh(level), because with heavy tails the result ranges over sixty orders of magnitude.
    lower, upper = np.arcsinh(min_level), np.arcsinh(2 * abs(scores[-1]) + 2.0**190)
    for _ in range(64):
        middle = (lower + upper) / 2
        level, count = np.sinh(middle), 0.0
        for k in range(len(scores) - 1, -1, -1):
            count += counts[k] * interpolate_survival(level - scores[k], survival_table)
            if count > target_count + tolerance:
                break
        if abs(count - target_count) <= tolerance:
            return level
        lower, upper, min_level = (
            (middle, upper, level) if count > target_count else (lower, middle, min_level)
        )
    return min_level


@kernel()
def _group_far_arms(
    sorted_scores: np.ndarray, level: float, survival_table: np.ndarray, distribution: Distribution
) -> tuple[np.ndarray, np.ndarray]:
    """Merge far arms of nearly equal q, and return each group's mean score and size."""
    scores, counts = [], []
    start = 0
    while start < len(sorted_scores):
        stop, total = start + 1, sorted_scores[start]
        max_q = interpolate_survival(level - sorted_scores[start], survival_table) * (1 + GROUP_TOLERANCE)
        while stop < len(sorted_scores) and not is_near_threshold(level - sorted_scores[stop], distribution):
            if interpolate_survival(level - sorted_scores[stop], survival_table) > max_q:
                break
            total += sorted_scores[stop]
            stop += 1
        scores.append(total / (stop - start))
        counts.append(float(stop - start))
        start = stop
    return np.array(scores), np.array(counts)


@kernel()
def is_approximation_valid(power_sums: np.ndarray, batch_size: int) -> bool:
    """Whether the count's variance reaches `MIN_VARIANCE` at the two levels around the expected cut-off."""
    for k in range(1, LEVEL_COUNT):
        if power_sums[FAR, 0, k] + power_sums[NEAR, 0, k] <= batch_size:
            return min(_compute_variance(power_sums, k - 1), _compute_variance(power_sums, k)) >= MIN_VARIANCE
    return False


@kernel()
def _compute_variance(power_sums: np.ndarray, k: int) -> float:
    """Return Σq(1 - q), the variance of the count above level `k`."""
    return (power_sums[FAR, 0, k] - power_sums[FAR, 1, k]) + (power_sums[NEAR, 0, k] - power_sums[NEAR, 1, k])


@kernel()
def _approximate_cdf(limit: int, sum_q: float, sum_q2: float, sum_q3: float) -> float:
    """Return P(count ≤ limit) from Σq, Σq² and Σq³, with the Wilson-Hilferty correction for skewness."""
    std = np.sqrt(max(sum_q - sum_q2, 0.25))
    skewness = min(max((sum_q - 3 * sum_q2 + 2 * sum_q3) / std**3, -1.0), 1.0)
    z = (limit + 0.5 - sum_q) / std
    if abs(skewness) > 1e-4:
        z = 6 / skewness * (np.cbrt(1 + skewness * z / 2) - 1) + skewness / 6
    return 0.5 * math.erfc(-z / np.sqrt(2))


@kernel()
def _compute_selection_probability(state: FPLState, arm: int, score: float, level_index: int) -> float:
    """Return P(`arm` is selected), for a perturbed `score` between level `level_index` and the next."""
    scores, _, near_arms, levels, power_sums, survival_table, distribution, batch_size, _ = state
    below, above = power_sums[FAR, :, level_index], power_sums[FAR, :, level_index + 1]
    fraction = (score - levels[level_index]) / (levels[level_index + 1] - levels[level_index])
    if below[0] > above[0] > 1e-6:
        # Treat the far arms as one tied group, whose distance from the level is interpolated linearly.
        far_count = len(scores) - near_arms[0]
        start = invert_hazard(below[0] / far_count, distribution)
        distance = start + fraction * (invert_hazard(above[0] / far_count, distribution) - start)
        fraction = (below[0] - far_count * compute_hazard(distance, distribution)) / (below[0] - above[0])
    q = interpolate_survival(score - scores[arm], survival_table)
    sum_q = below[0] + fraction * (above[0] - below[0]) - q
    sum_q2 = below[1] + fraction * (above[1] - below[1]) - q**2
    sum_q3 = below[2] + fraction * (above[2] - below[2]) - q**3
    for near_arm in near_arms[1 : near_arms[0] + 1]:
        q = interpolate_survival(score - scores[near_arm], survival_table)
        sum_q, sum_q2, sum_q3 = sum_q + q, sum_q2 + q**2, sum_q3 + q**3
    return _approximate_cdf(batch_size - 1, sum_q, sum_q2, sum_q3)


@kernel()
def resample_approximately(state: FPLState, arms: np.ndarray, max_resamples: int) -> np.ndarray:
    """Return min(M, σ) for each arm, skipping the rounds in which the arm stays below τ."""
    scores, _, _, levels, power_sums, _, distribution, batch_size, rng_state = state
    sums = power_sums[FAR] + power_sums[NEAR]
    # The count includes the arm itself, so the limits m - 1 and m bound its selection probability.
    lower_bounds = np.array(
        [_approximate_cdf(batch_size - 1, sums[0, k], sums[1, k], sums[2, k]) for k in range(LEVEL_COUNT)]
    )
    upper_bounds = np.array(
        [_approximate_cdf(batch_size, sums[0, k], sums[1, k], sums[2, k]) for k in range(LEVEL_COUNT)]
    )
    sigma = np.zeros(len(arms))
    for k, arm in enumerate(arms):
        hazard = compute_hazard(levels[0] - scores[arm], distribution)
        while sigma[k] < max_resamples:
            round_count, rho = sample_next_exceedance(hazard, distribution, rng_state)
            sigma[k] += round_count
            score, level_index = scores[arm] + rho, np.int64(0)  # a literal would compile the callee twice
            for j in range(1, LEVEL_COUNT):
                level_index += score >= levels[j]
            uniform = sample_uniform(rng_state)  # a Bernoulli trial with the selection probability
            if level_index == LEVEL_COUNT - 1 or uniform < lower_bounds[level_index]:
                break
            if uniform < upper_bounds[level_index + 1] and uniform < _compute_selection_probability(
                state, arm, score, level_index
            ):
                break
    return np.minimum(sigma, max_resamples)
