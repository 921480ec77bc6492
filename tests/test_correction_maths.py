"""The losses, scores, query sampling and noise rates, each against its formula."""

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from banditlib.correction import LabelCorrector, noise_rates, solver
from banditlib.correction.design import DesignMatrix
from banditlib.correction.kernels import apply_lbfgs_loop, compute_binary_loss, sample_queries
from banditlib.correction.losses import Loss, compute_softmax_loss
from banditlib.correction.scores import compute_expected_change
from banditlib.correction.solver import LogisticModel

LOSSES = ["standard", "unbiased", "marginal"]


def make_problem(class_count, n=60, feature_count=4, seed=0):
    rng = np.random.default_rng(seed)
    true_labels = np.arange(n) % class_count
    features = (
        rng.normal(size=(class_count, feature_count))[true_labels] + rng.normal(size=(n, feature_count)) + 1
    )
    features *= rng.random((n, feature_count)) < 0.8
    transition = 0.6 * np.eye(class_count) + 0.4 * rng.dirichlet(np.full(class_count, 3), class_count)
    observed = np.array([rng.choice(class_count, p=transition[y]) for y in true_labels], np.uint32)
    return features, observed, true_labels, transition


def make_table(loss, transition):
    identity = np.eye(len(transition))
    first = {"standard": identity, "unbiased": np.linalg.inv(transition), "marginal": transition.T}[loss]
    return np.vstack([first, identity])


def compute_reference_loss(loss, logits, label, transition):
    """Compute one unverified example's loss from the formula."""
    log_p = log_softmax(np.append(0, logits) if len(logits) == 1 else logits)
    if loss == "marginal":
        return -np.log(np.exp(log_p) @ transition[:, label])
    return -log_p[label] if loss == "standard" else -np.linalg.inv(transition)[label] @ log_p


def compute_finite_differences(function, point, step=1e-5):
    offsets = step * np.eye(len(point))
    return np.array([function(point + offset) - function(point - offset) for offset in offsets]) / (2 * step)


@pytest.mark.parametrize("convert_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("loss", [*LOSSES, "fitted rates"])
def test_loss_and_gradient_match_the_formula(loss, class_count, convert_matrix):
    features, observed, true_labels, transition = make_problem(class_count, n=24)
    is_verified = np.arange(24) < 6
    codes = np.where(is_verified, class_count + true_labels, observed).astype(np.uint32)
    prior = 5 * transition - 1 if loss == "fitted rates" else None
    loss = loss if prior is None else "marginal"
    model = LogisticModel(DesignMatrix(convert_matrix(features), True), class_count)
    point = np.random.default_rng(1).normal(size=len(model.parameters))
    inputs = np.column_stack([StandardScaler().fit_transform(features), np.ones(24)])

    def compute_objective(point):
        weights = model.get_weights(point)
        noise = (
            transition
            if prior is None
            else softmax(point[-(class_count**2) :].reshape(class_count, -1), axis=1)
        )
        total = sum(
            compute_reference_loss("standard", f, y, noise)
            if verified
            else compute_reference_loss(loss, f, j, noise)
            for f, j, y, verified in zip(inputs @ weights.T, observed, true_labels, is_verified, strict=True)
        )
        return total + np.sum(weights[:, :-1] ** 2) - (0 if prior is None else np.sum(prior * np.log(noise)))

    objective = Loss(model.design, 2.0, codes, make_table(loss, transition), loss == "marginal", prior)
    value, gradient, *_ = objective.evaluate(point, model.design.compute_logits(model.get_weights(point)))
    assert value == pytest.approx(compute_objective(point), rel=1e-5)
    np.testing.assert_allclose(gradient, compute_finite_differences(compute_objective, point), atol=2e-4)


@pytest.mark.parametrize("loss", LOSSES)
def test_binary_loss_equals_softmax_loss(loss):
    _, observed, true_labels, transition = make_problem(2, n=3000)
    codes, table = np.where(np.arange(3000) < 99, 2 + true_labels, observed), make_table(loss, transition)
    logits = np.append(np.random.default_rng(0).normal(0, 3, 2998), [-1e4, 1e4])[None]
    value, probabilities, residuals, counts = compute_binary_loss(logits, codes, table, loss == "marginal")
    expected = compute_softmax_loss(np.vstack([0 * logits, logits]), codes, table, loss == "marginal")
    assert value == pytest.approx(expected[0])
    np.testing.assert_allclose(probabilities, expected[1])
    np.testing.assert_allclose(residuals, expected[2][1:], atol=1e-12)
    if loss == "marginal":
        np.testing.assert_allclose(counts, expected[3])


def test_two_loop_recursion_equals_explicit_bfgs_updates():
    rng = np.random.default_rng(0)
    s_history, vector, inverse = rng.normal(size=(3, 5)), rng.normal(size=5), np.eye(5)
    y_history = s_history * np.arange(1, 6)
    y_history /= np.sum(s_history * y_history, axis=1, keepdims=True)
    for s, y in zip(s_history, y_history, strict=True):
        projection = np.eye(5) - np.outer(s, y)
        inverse = projection @ inverse @ projection.T + np.outer(s, s)
    expected, alphas = inverse @ vector, np.zeros(3)
    apply_lbfgs_loop(vector, s_history, y_history, np.array([2, 1, 0]), alphas)
    apply_lbfgs_loop(vector, y_history, s_history, np.array([0, 1, 2]), alphas)
    np.testing.assert_allclose(vector, expected)


def test_sparse_and_dense_designs_have_the_same_gram_matrix():
    features, rows, weights = make_problem(2)[0], np.arange(60), np.linspace(-0.1, 1, 60)
    inputs = np.column_stack([StandardScaler().fit_transform(features), np.ones(60)])
    expected = inputs.T * weights @ inputs
    for design in DesignMatrix(features, True), DesignMatrix(sparse.csr_array(features), True):
        np.testing.assert_allclose(design.compute_gram(rows, weights), expected, atol=1e-4)
        np.testing.assert_allclose(design.compute_gram_diagonal(weights), expected.diagonal(), atol=1e-4)
        np.testing.assert_allclose(design.row_norms, np.linalg.norm(inputs[:, :-1], axis=1), atol=1e-5)


@pytest.mark.parametrize("class_count", [2, 3, 6])
@pytest.mark.parametrize("loss", LOSSES)
def test_score_is_the_expected_change_of_the_gradient(loss, class_count):
    features, observed, _, transition = make_problem(class_count, n=8)
    weights = np.random.default_rng(2).normal(size=(1 if class_count == 2 else class_count, 4))
    logits = features @ weights.T
    probabilities = softmax(np.hstack([0 * logits, logits]) if class_count == 2 else logits, axis=1)

    def compute_gradient(name, x, label):
        return compute_finite_differences(
            lambda w: compute_reference_loss(name, w.reshape(-1, 4) @ x, label, transition), weights.ravel()
        )

    expected = []
    for x, j, p in zip(features, observed, probabilities, strict=True):
        changes = [
            np.linalg.norm(compute_gradient("standard", x, y) - compute_gradient(loss, x, j))
            for y in range(class_count)
        ]
        expected.append(np.average(changes, weights=p * transition[:, j]))
    posterior = probabilities.T * transition[:, observed]
    posterior /= posterior.sum(axis=0)
    targets = posterior if loss == "marginal" else make_table(loss, transition)[observed].T
    scores = compute_expected_change(posterior, targets, np.linalg.norm(features, axis=1))
    np.testing.assert_allclose(scores, expected, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("class_count", [2, 3])
def test_unbiased_loss_averages_to_the_clean_loss(class_count):
    features, observed, true_labels, _ = make_problem(class_count, n=300)
    corrector = LabelCorrector(features, observed, "unbiased")
    indices = corrector.ask(100)
    corrector.tell(indices, true_labels[indices])
    transition, logits = corrector.noise_rates, np.random.default_rng(0).normal(size=(class_count, 1))
    assert transition.diagonal().max() < 1
    losses = [
        compute_softmax_loss(logits, np.array([j]), corrector._learner.table, False)[0]
        for j in range(class_count)
    ]
    clean = [compute_reference_loss("standard", logits[:, 0], y, None) for y in range(class_count)]
    np.testing.assert_allclose(transition @ losses, clean, rtol=1e-8)


@pytest.mark.parametrize("convert_matrix", [np.asarray, sparse.csc_matrix])
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("hessian", ["full", "sampled", "diagonal"])
def test_standard_loss_agrees_with_scikit_learn(class_count, convert_matrix, hessian, monkeypatch):
    monkeypatch.setattr(solver, "MAX_HESSIAN_ROWS", 50 if hessian == "sampled" else 3000)
    monkeypatch.setattr(solver, "MAX_HESSIAN_COST", 0 if hessian == "diagonal" else 1e9)
    features, observed, true_labels, _ = make_problem(class_count, n=300, feature_count=8)
    standardize = hessian != "sampled"
    corrector = LabelCorrector(
        convert_matrix(features), observed, "wurl", regularization=10, standardize=standardize
    )
    for _ in range(20):
        indices = corrector.ask(3)
        corrector.tell(indices, true_labels[indices])
    inputs = StandardScaler(with_std=standardize).fit_transform(features)
    reference = LogisticRegression(alpha=10, tol=1e-10, max_iter=1000).fit(inputs, corrector.labels)
    np.testing.assert_allclose(
        corrector.predict_proba(convert_matrix(features)), reference.predict_proba(inputs), atol=1e-3
    )


def test_uncertainty_sampling_fits_only_verified_examples():
    features, observed, true_labels, _ = make_problem(2, n=200)
    corrector = LabelCorrector(features, observed, "uncertainty", regularization=1)
    noisy = corrector.predict_proba(features)
    corrector.tell(0, observed[0])
    np.testing.assert_array_equal(corrector.predict_proba(features), noisy)  # only one class is verified
    corrector.tell(np.arange(30), true_labels[:30])
    inputs = StandardScaler().fit_transform(features)
    reference = LogisticRegression(tol=1e-10).fit(inputs[:30], true_labels[:30])
    np.testing.assert_allclose(corrector.predict_proba(features), reference.predict_proba(inputs), atol=1e-3)
    expected = 30 + np.abs(reference.decision_function(inputs[30:])).argsort()[:3]
    assert corrector.ask(3).tolist() == expected.tolist()


@pytest.mark.parametrize("method", ["ml", "unbiased"])
def test_warm_started_refits_converge_to_a_minimum(method):
    features, observed, true_labels, _ = make_problem(2, n=400, feature_count=10)
    corrector = LabelCorrector(features, observed, method, regularization=1)
    for _ in range(150):
        indices = corrector.ask()
        corrector.tell(indices, true_labels[indices])
    corrector.predict(features)
    model, loss = corrector._learner.model, corrector._learner._make_loss()

    def evaluate_loss(point):
        return loss.evaluate(point, model.design.compute_logits(model.get_weights(point)))[:2]

    assert evaluate_loss(model.parameters)[0] - minimize(evaluate_loss, model.parameters, jac=True).fun < 1e-4


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("method", ["em", "map", "joint"])
def test_fitted_rates_are_a_fixed_point_of_em(method, class_count):
    features, observed, true_labels, transition = make_problem(class_count, n=1500, feature_count=10)
    corrector = LabelCorrector(features, observed, method, regularization=1)
    for _ in range(12):
        indices = corrector.ask(10)
        corrector.tell(indices, true_labels[indices])
    fitted, unverified = corrector.noise_rates, np.setdiff1d(np.arange(1500), corrector.checked)
    posterior = corrector.predict_proba(features[unverified]) * fitted.T[observed[unverified]]
    counts = (posterior / posterior.sum(axis=1, keepdims=True)).T @ np.eye(class_count)[observed[unverified]]
    if method == "map":
        counts = np.maximum(counts + 120 * corrector._learner.transition_estimate - 1, 0)
    if method == "joint":
        np.add.at(counts, (true_labels[corrector.checked], observed[corrector.checked]), 1)
        counts += np.where(np.eye(class_count), 18, 2 / (class_count - 1))
    np.testing.assert_allclose(fitted, counts / counts.sum(axis=1, keepdims=True), atol=2e-4)
    np.testing.assert_allclose(fitted, transition, atol=0.12)


def sample_one_query(scores, key, t, kappa=0.5):
    n = len(scores)
    weights = np.zeros(n)
    indices, _ = sample_queries(scores, kappa, key, t - 1, np.zeros(n, bool), weights, 1)
    return indices[0], weights


@pytest.mark.parametrize("scores", [[0, 1, 2, 5], [0, 0, 0, 0], [1, np.nan, 1, 1], [1, np.inf, 1, 1]])
def test_queries_follow_the_score_mixture_with_inverse_probability_weights(scores):
    scores = np.array(scores, float)
    min_probability = 1 / (4 * 9**0.5)
    expected = (
        min_probability + (1 - 4 * min_probability) * scores / 8 if scores.sum() == 8 else np.full(4, 0.25)
    )
    indices, weights = zip(*(sample_one_query(scores, key, t=9) for key in range(8000)), strict=True)
    np.testing.assert_allclose(np.bincount(indices) / 8000, expected, atol=0.02)
    np.testing.assert_allclose(np.max(weights, axis=0), 1 / expected)


def test_repeated_draw_adds_weight_but_is_not_returned():
    is_queried, weights = np.array([True, False]), np.zeros(2)
    indices, t = sample_queries(np.array([1.0, 0.0]), 0.5, 3, 10_000, is_queried, weights, 1)
    assert indices.tolist() == [1]
    assert t - 10_001 > 5 and weights[0] == pytest.approx(t - 10_001, rel=0.01)


def test_importance_weights_correct_the_bias_towards_mislabeled_examples():
    features, observed, true_labels, _ = make_problem(2, n=1000, feature_count=10)
    estimates, mislabeled_fractions = [], []
    for seed in range(8):
        corrector = LabelCorrector(features, observed, "wurl", seed)
        for _ in range(30):
            indices = corrector.ask(10)
            corrector.tell(indices, true_labels[indices])
        estimates.append(1 - corrector.noise_rates.diagonal().mean())
        mislabeled_fractions.append(np.mean((observed != true_labels)[corrector.checked]))
    actual = np.mean(observed != true_labels)
    assert np.mean(mislabeled_fractions) > actual + 0.15
    assert np.mean(estimates) == pytest.approx(actual, abs=0.05)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([[0, 0], [0, 0]], [0, 0]),
        ([[3, 1], [0, 0]], [0.25, 0]),  # a class without answers
        ([[0, 2], [0, 5]], [0, 0]),  # rates (1, 0)
        ([[2, 0], [5, 0]], [0, 0]),  # rates (0, 1)
        ([[0, 2], [0, 0]], [0, 0]),
        ([[1, 3], [4, 1]], [0.75, 0.8]),
    ],
)
def test_noise_rate_estimate_handles_degenerate_counts(counts, expected):
    estimate = noise_rates.estimate_transition(np.array(counts, float), 5)
    np.testing.assert_allclose([estimate[0, 1], estimate[1, 0]], expected)


def test_rates_are_clipped_only_at_chance_level():
    np.testing.assert_allclose(
        noise_rates.make_invertible(np.array([[0.3, 0.7], [0.3, 0.7]])), [[0.55, 0.45], [0.3, 0.7]]
    )
    np.testing.assert_allclose(
        noise_rates.make_invertible(np.array([[0.3, 0.7], [0.1, 0.9]])), [[0.3, 0.7], [0.1, 0.9]]
    )
    np.testing.assert_allclose(noise_rates.make_invertible(np.full((3, 3), 1 / 3)).diagonal(), 0.55)


def test_multiclass_estimate_is_positive_and_consistent():
    assert noise_rates.estimate_transition(np.diag([4.0, 1, 0]), 5).min() > 0
    transition = make_problem(3)[3]
    np.testing.assert_allclose(noise_rates.estimate_transition(7 * transition, 10**6), transition, atol=1e-4)


def test_map_prior_is_flat_for_a_row_with_a_zero():
    np.testing.assert_allclose(
        noise_rates.make_map_prior(np.array([[1, 0], [0.05, 0.95]]), 10), [[0, 0], [-0.5, 8.5]]
    )


def test_dirichlet_parameter_below_one_drives_a_rate_to_zero():
    true_labels = np.arange(200) % 2
    model = LogisticModel(DesignMatrix(true_labels[:, None] * 1.0, True), 2)
    codes = (true_labels + 2 * (np.arange(200) < 100)).astype(np.uint32)
    loss = Loss(
        model.design, 1.0, codes, make_table("standard", np.eye(2)), True, np.array([[5, -0.9], [-0.9, 5]])
    )
    model.set_transition_matrix(noise_rates.make_symmetric_transition(2, 0.2))
    assert model.fit(loss, 1e-7, 500)
    np.testing.assert_allclose(loss.table[:2], np.eye(2), atol=1e-5)


def test_unbiased_loss_without_a_minimum_stops_and_recovers():
    features, _, true_labels, _ = make_problem(2, n=400)
    observed = np.where(np.arange(400) < 40, true_labels, 0)
    corrector = LabelCorrector(features, observed, "unbiased", burn_in=0, regularization=1)
    corrector._queries.importance_weights[:4] = 1
    corrector.tell([0, 1, 2, 3], [0, 0, 0, 1])  # ρ₀ = 1/3, though only 5% of the labels are 1
    assert corrector._learner.is_unbounded
    assert np.isfinite(corrector.predict_proba(features)).all()
    corrector.tell(np.arange(400), true_labels)
    clean = LabelCorrector(features, true_labels, "passive", regularization=1).predict_proba(features)
    np.testing.assert_allclose(corrector.predict_proba(features), clean, atol=2e-3)


@pytest.mark.parametrize("class_count", [2, 3])
def test_collapsed_rates_recover(class_count):
    features, observed, true_labels, _ = make_problem(class_count, n=1000, feature_count=10)
    reference, collapsed = (LabelCorrector(features, observed, "em", regularization=1) for _ in range(2))
    collapsed._learner.model.set_transition_matrix(np.eye(class_count) + 1e-22)
    for corrector in reference, collapsed:
        for batch in np.split(np.arange(120), 3):  # one rate may increase only after another has
            corrector.tell(batch, true_labels[batch])
            corrector.predict(features)
    np.testing.assert_allclose(collapsed.noise_rates, reference.noise_rates, atol=2e-3)
