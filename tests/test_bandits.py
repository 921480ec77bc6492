"""The fast bandits against their reference implementations. d is the arm count and m the batch size."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch

from banditlib.bandits import (
    FPL,
    Draw,
    Exp3,
    Perturbation,
    ReferenceExp3,
    ReferenceFPL,
    fpl_cutoff,
    fpl_rounds,
)
from banditlib.errors import InputError

FAMILIES = ["frechet", "exponential", "gumbel"]


def make_weights(weight_pattern, d, m, perturbation):
    level, rng = perturbation.compute_selection_threshold(d, m), np.random.default_rng(d + m)
    if weight_pattern == "flat":
        return np.zeros(d)
    if weight_pattern == "skewed":
        return rng.lognormal(0, 0.7, d) * level
    return np.where(np.arange(d) < min(d, 3 * m), 300 * level, 0.0)


def make_fpl_pair(weight_pattern, d, m, family="frechet"):
    perturbation = Perturbation(family)
    weights = make_weights(weight_pattern, d, m, perturbation)
    options = dict(eta=1, max_resamples=int(1.3 * d / m) + 2, perturbation=perturbation, weights=weights)
    return FPL(d, m, seed=1, **options), ReferenceFPL(d, m, seed=2, **options)


def estimate_selection_rates(reference, round_count):
    selected = np.concatenate([chunk.cpu().numpy().ravel() for chunk in reference.sample_top_m(round_count)])
    return np.bincount(selected, minlength=reference.arm_count) / round_count


def compute_truncated_mean(probabilities, max_resamples):
    """E[min(M, σ)] for σ ~ Geometric(probabilities)."""
    return np.where(
        probabilities > 0,
        (1 - (1 - probabilities) ** max_resamples) / np.maximum(probabilities, 1e-300),
        max_resamples,
    )


def assert_same_distribution(fast, reference, round_count=6000):
    probabilities = estimate_selection_rates(reference, round_count)
    draws = [fast.draw() for _ in range(round_count)]
    assert all(len(set(draw.arms)) == fast.batch_size for draw in draws[:200])
    rates = np.bincount(np.concatenate([draw.arms for draw in draws]), minlength=fast.arm_count) / round_count
    pooled = (rates + probabilities) / 2
    standard_errors = np.sqrt(2 * (pooled * (1 - pooled) + 2 / round_count) / round_count)
    assert np.max(np.abs(rates - probabilities) / standard_errors) < 5
    # Also compare the heaviest arms alone, whose errors the mean over all arms would mask.
    expected = compute_truncated_mean(probabilities, fast.max_resamples)
    for arms in np.arange(fast.arm_count), np.argsort(fast.weights)[-3 * fast.batch_size :]:
        counts = np.mean([fast.resample(arms) for _ in range(30_000 // len(arms) + 1)])
        assert counts == pytest.approx(expected[arms].mean(), rel=0.03)


@pytest.mark.parametrize("weight_pattern", ["flat", "skewed", "tied"])
@pytest.mark.parametrize(("d", "m"), [(8, 1), (60, 1), (100, 4), (900, 64), (60, 50), (40, 40)])
def test_fpl_matches_reference(weight_pattern, d, m):
    assert_same_distribution(*make_fpl_pair(weight_pattern, d, m), round_count=40_000 if m <= 4 else 4000)


@pytest.mark.parametrize("family", FAMILIES[1:])
@pytest.mark.parametrize("weight_pattern", ["flat", "skewed", "tied"])
def test_fpl_matches_reference_with_light_tails(weight_pattern, family):
    assert_same_distribution(*make_fpl_pair(weight_pattern, 1200, 64, family), round_count=3000)


@pytest.mark.parametrize("family", FAMILIES)
def test_fpl_matches_reference_after_updates(family):
    d, m, steps, perturbation = 1500, 100, 600, Perturbation(family)
    eta = 10 * perturbation.compute_selection_threshold(d, m) / steps
    options = dict(eta=eta, max_resamples=30, perturbation=perturbation)
    fast, rewards = FPL(d, m, **options), np.random.default_rng(0).random(d)
    for _ in range(steps):
        draw = fast.draw()
        fast.update(draw, rewards[draw.arms])
    # The families cover both resamplers.
    assert fpl_cutoff.is_approximation_valid(fast._state.power_sums, m) == (family != "exponential")
    assert_same_distribution(fast, ReferenceFPL(d, m, weights=fast.weights, **options), round_count=3000)


@pytest.mark.parametrize(("d", "m"), [(1500, 100), (30, 8)])
def test_fpl_matches_reference_after_negative_rewards_and_discount(d, m):
    options = dict(eta=0.02, max_resamples=30, perturbation=Perturbation(shape=2.22))
    fast, rng = FPL(d, m, **options), np.random.default_rng(0)
    for step in range(600):
        draw = fast.draw()
        fast.update(draw, rng.normal(0.5 if step < 300 else -0.5, 1, m))
        if step == 200:
            fast.discount(0.5)
    assert_same_distribution(fast, ReferenceFPL(d, m, weights=fast.weights, **options), round_count=3000)


def test_exact_resampling_matches_reference_when_most_selections_are_certain():
    weights = np.concatenate([np.linspace(20, 32, 60), np.full(20, 500), np.zeros(400)])
    options = dict(eta=1, max_resamples=200, perturbation=Perturbation(shape=2.22), weights=weights)
    fast, arms = FPL(480, 32, **options), np.arange(42, 54)
    assert not fpl_cutoff.is_approximation_valid(fast._state.power_sums, 32)
    expected = compute_truncated_mean(
        estimate_selection_rates(ReferenceFPL(480, 32, **options), 30_000)[arms], 200
    )
    assert np.mean([fast.resample(arms) for _ in range(5000)], axis=0) == pytest.approx(expected, rel=0.1)


def test_exp3_weights_do_not_underflow_on_large_negative_rewards():
    bandit = Exp3(20, 5, eta=1, gamma=1e-9)
    bandit.update(Draw(np.arange(20), np.ones(20)), -5000 - 100 * (np.arange(20) >= 5))
    assert sorted(bandit.draw().arms) == list(range(5))


def test_distribution_assertion_detects_incorrect_resampling():
    fast, reference = make_fpl_pair("flat", 60, 1)
    incorrect = FPL(60, 2, eta=1, max_resamples=fast.max_resamples)  # its cut-off is the (m + 1)-th score
    fast.resample = incorrect.resample
    with pytest.raises(AssertionError):
        assert_same_distribution(fast, reference)


def test_distribution_assertion_detects_incorrect_selection_rates():
    fast, reference = make_fpl_pair("skewed", 900, 64)
    reference.eta *= 1.3
    with pytest.raises(AssertionError):
        assert_same_distribution(fast, reference, round_count=2000)


def test_reference_resampling_is_geometric():
    reference = ReferenceFPL(40, 4, eta=1, max_resamples=13)
    counts = np.mean([reference.draw().importance for _ in range(3000)])
    assert counts == pytest.approx(compute_truncated_mean(np.array(0.1), 13), rel=0.03)


def test_fpl_is_exact_when_too_few_arms_exceed_the_threshold():
    fast, reference = make_fpl_pair("skewed", 100, 4)
    state = fast._state
    state.levels[0] = state.levels[-1]
    fpl_rounds.index_arms(state)
    rates = np.bincount(np.concatenate([fast.draw().arms for _ in range(10_000)]), minlength=100) / 10_000
    assert rates == pytest.approx(estimate_selection_rates(reference, 40_000), abs=0.02)


BANDIT_FACTORIES = {
    "fpl": lambda d, m, seed=0: FPL(d, m, eta=0.1 * (d / m) ** 2, max_resamples=3 * d // m, seed=seed),
    "reference fpl": lambda d, m, seed=0: ReferenceFPL(d, m, eta=(d / m) ** 2, max_resamples=20, seed=seed),
    "exp3": lambda d, m, seed=0: Exp3(d, m, eta=0.03, seed=seed),
    "reference exp3": lambda d, m, seed=0: ReferenceExp3(d, m, eta=0.03, seed=seed),
}


def run_rounds(bandit, round_count):
    is_rewarded, selected = np.arange(bandit.arm_count) < bandit.arm_count // 5, []
    for _ in range(round_count):
        draw = bandit.draw()
        bandit.update(draw, is_rewarded[draw.arms] * 1.0)
        selected.append(draw.arms)
    return np.array(selected)


@pytest.mark.parametrize("name", BANDIT_FACTORIES)
@pytest.mark.parametrize(("d", "m"), [(10, 1), (500, 40)])
def test_bandits_select_rewarded_arms_and_resume_exactly(name, d, m):
    bandit = BANDIT_FACTORIES[name](d, m)
    run_rounds(bandit, 300)
    restored = BANDIT_FACTORIES[name](d, m, seed=9)
    restored.load_state_dict(copy.deepcopy(bandit.state_dict()))
    final_arms = run_rounds(bandit, 100)
    assert (final_arms < d // 5).mean() > 0.7
    assert np.array_equal(final_arms, run_rounds(restored, 100))


@pytest.mark.parametrize("eta", [0, 1.5])
def test_exp3_matches_reference(eta):
    def estimate_rates_and_importance(bandit_class):
        bandit = bandit_class(40, 12, eta=eta)
        bandit.update_weights(np.arange(40), np.random.default_rng(0).exponential(size=40))
        arms, importance = np.concatenate([bandit.draw() for _ in range(3000)], axis=1)
        counts = np.bincount(arms.astype(int))
        return counts / 3000, np.bincount(arms.astype(int), importance) / counts

    (rates, importance), expected = map(estimate_rates_and_importance, (Exp3, ReferenceExp3))
    assert rates == pytest.approx(expected[0], abs=0.045)
    assert importance == pytest.approx(expected[1], rel=0.1)


@pytest.mark.parametrize("bandit_class", [Exp3, ReferenceExp3])
def test_exp3_with_batch_size_1_equals_algorithm_2(bandit_class):
    bandit = bandit_class(5, eta=0.1, gamma=0.2)
    for _ in range(20):
        weights = np.exp(bandit.weights)
        probabilities = 0.8 * weights / weights.sum() + 0.2 / 5
        draw = bandit.draw()
        bandit.update(draw, np.array([0.5]))
        weights[draw.arms] *= np.exp(0.1 * 0.5 / probabilities[draw.arms])
        assert np.exp(bandit.weights) == pytest.approx(weights)


@pytest.mark.parametrize("weight_scale", [0, 2, 30])
def test_exp3_importance_weights_are_unbiased(weight_scale):
    bandit = Exp3(300, 60, eta=1)
    bandit.update(
        Draw(np.arange(300), np.ones(300)), weight_scale * np.random.default_rng(0).exponential(size=300)
    )
    total = np.zeros(300)
    for _ in range(6000):
        draw = bandit.draw()
        total[draw.arms] += draw.importance
    assert total / 6000 == pytest.approx(1, abs=0.12)
    assert total.mean() / 6000 == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("name", ["fpl", "exp3"])
@pytest.mark.parametrize(("d", "m"), [(1, 1), (7, 7), (5000, 4096), (3000, 128)])
def test_batches_are_full_with_extreme_weights(name, d, m):
    bandit = BANDIT_FACTORIES[name](d, m)
    arms = np.arange(0, d, 9)
    for reward in (1e3, 1e30, 1e90):
        bandit.update(Draw(arms, np.ones(len(arms))), np.full(len(arms), reward))
        draw = bandit.draw()
        assert len(set(draw.arms)) == m
        assert np.isfinite(draw.importance).all() and (draw.importance >= 1).all()


@pytest.mark.parametrize("name", BANDIT_FACTORIES)
@pytest.mark.parametrize("rewards", [[np.nan, 0], [np.inf, 0], [-np.inf, 0], [1]])
def test_invalid_rewards_raise_and_leave_weights_unchanged(name, rewards):
    bandit = BANDIT_FACTORIES[name](10, 2)
    with pytest.raises(InputError, match="reward"):
        bandit.update(bandit.draw(), np.array(rewards))
    assert not bandit.weights.any()


@pytest.mark.parametrize("weight_pattern", ["skewed", "tied"])
def test_reference_fpl_uses_no_float64_on_mps(weight_pattern, monkeypatch):
    """MPS has no float64. The CPU simulates it."""
    generator, fast = torch.Generator, make_fpl_pair(weight_pattern, 900, 64)[0]
    monkeypatch.setattr(torch, "Generator", lambda device: generator())
    reference = ReferenceFPL(900, 64, eta=1, max_resamples=20, weights=fast.weights, device="mps")
    reference.device, dtypes = "cpu", set()

    class DtypeRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            dtypes.add(getattr(result, "dtype", None))
            return result

    with DtypeRecorder():
        reference.draw()
    assert torch.float32 in dtypes and torch.float64 not in dtypes
    assert_same_distribution(fast, reference, round_count=2000)


def test_kernels_compile_without_a_writable_cache_directory():
    code = """
import tempfile
def raise_permission_error(*args, **options): raise PermissionError
tempfile.TemporaryFile = raise_permission_error  # numba's writability test
from banditlib.splitmix import make_rng_state, sample_uniform
assert 0 < sample_uniform(make_rng_state(0)) < 1 and sample_uniform.stats.cache_path is None
"""
    subprocess.run([sys.executable, "-c", code], check=True)
