"""The state of one strategy: its noise rates, loss, fitted model and query scores."""

import numpy as np

from banditlib.correction import noise_rates
from banditlib.correction.design import DesignMatrix
from banditlib.correction.losses import Loss
from banditlib.correction.queries import QueryLog
from banditlib.correction.scores import compute_expected_change
from banditlib.correction.solver import LogisticModel
from banditlib.correction.strategies import Strategy

# The predicted loss decrease per weight at which a fit stops. Queries need less precision than predictions.
QUERY_TOLERANCE, PREDICT_TOLERANCE = 1e-5, 1e-7
MAX_QUERY_COST = 1e9  # matrix entries × logits × steps in one `ask`; the next call continues the fit
MAX_STEPS = 500


class Learner:
    """Refits the model lazily. `table` is as in `Loss`."""

    def __init__(
        self, design: DesignMatrix, queries: QueryLog, strategy: Strategy, regularization: float, burn_in: int
    ) -> None:
        self.design, self.queries, self.strategy = design, queries, strategy
        self.regularization, self.burn_in = regularization, burn_in if strategy.burn_in else 0
        self.model = LogisticModel(design, queries.class_count)
        self.transition_estimate = np.eye(queries.class_count)  # from the importance-weighted answers
        self.table = np.vstack([self.transition_estimate, self.transition_estimate])
        self.active_loss = "standard"  # until `strategy.loss` can be used
        self.fitted_tolerance = np.inf  # to which the model has converged on the current loss
        self.is_unbounded = False

    def fit_initial_model(self) -> None:
        """Fit the observed labels. The non-convex marginal likelihood starts from the standard fit."""
        class_count, loss = self.queries.class_count, self._make_loss()
        self.model.fit(loss, PREDICT_TOLERANCE, MAX_STEPS)
        if self.strategy.fits_rates:
            random_rates = np.random.default_rng([self.queries.rng_key, 1]).uniform(0, 0.4, (class_count, 1))
            rates = noise_rates.PRIOR_NOISE_RATE if self.strategy.rate_estimator == "joint" else random_rates
            transition_matrix = noise_rates.make_symmetric_transition(class_count, rates)
            self.model.set_transition_matrix(transition_matrix)
            self.table[:class_count] = transition_matrix.T
            self.model.reset_curvature()
            self.model.fit(loss._replace(is_marginal=True), QUERY_TOLERANCE, MAX_STEPS)
        self.update_loss(has_new_labels=True)
        self.fit_model()

    def update_loss(self, has_new_labels: bool) -> None:
        """Update the noise rates and the loss from the answers."""
        queries, class_count, loss = self.queries, self.queries.class_count, self.strategy.loss
        if self.strategy.rate_estimator in ("importance", "map"):
            self.transition_estimate = noise_rates.estimate_transition(
                queries.count_transitions(weighted=True), queries.answered_draw_count
            )
        if queries.answered_draw_count < self.burn_in:
            loss = "standard"
        elif loss == "checked only":
            if self.active_loss == loss or queries.count_transitions(weighted=False).any(axis=1).all():
                self.table[:class_count] = 0
            else:  # some class has no verified example yet
                loss = "standard"
        elif loss == "unbiased":
            self.transition_estimate = noise_rates.make_invertible(self.transition_estimate)
            self.table[:class_count] = np.linalg.inv(self.transition_estimate)
            # If a class's targets do not have a positive sum, the loss has no minimum in the intercept.
            is_unbounded = bool(
                (np.bincount(queries.codes, minlength=2 * class_count) @ self.table).min() <= 0
            )
            if self.is_unbounded and not is_unbounded:
                self.model = LogisticModel(self.design, class_count)
            self.is_unbounded = is_unbounded
        elif loss == "latent" and not self.strategy.fits_rates:
            self.table[:class_count] = self.transition_estimate.T
        if loss != self.active_loss:
            self.active_loss = loss
            self.model.reset_curvature()
        if has_new_labels or loss != "standard":
            self.fitted_tolerance = np.inf

    def fit_model(self, is_coarse: bool = False) -> LogisticModel:
        """Return the model, refitted if the loss has changed. A coarse fit suffices for selecting queries."""
        tolerance, max_steps = PREDICT_TOLERANCE, MAX_STEPS
        if is_coarse:
            tolerance = QUERY_TOLERANCE
            max_steps = min(
                max(int(MAX_QUERY_COST / (self.design.entry_count * len(self.model.logits))), 3), 50
            )
        if self.fitted_tolerance > tolerance:
            has_converged = self.model.fit(
                self._make_loss(), tolerance, 3 if self.is_unbounded else max_steps
            )
            self.fitted_tolerance = tolerance if has_converged or not is_coarse else self.fitted_tolerance
        return self.model

    def get_transition_matrix(self) -> np.ndarray:
        return (
            self.table[: self.queries.class_count].T if self.strategy.fits_rates else self.transition_estimate
        )

    def compute_scores(self) -> np.ndarray:
        labels = self.queries.current_labels
        posteriors = self.fit_model(is_coarse=True).probabilities * self.get_transition_matrix().take(
            labels, axis=1
        )
        posteriors /= posteriors.sum(axis=0) + 1e-300
        targets = posteriors if self.active_loss == "latent" else self.table.T.take(labels, axis=1)
        return compute_expected_change(posteriors, targets, self.design.row_norms)

    def _make_loss(self) -> Loss:
        queries, is_marginal, prior = self.queries, self.active_loss == "latent", None
        if is_marginal and self.strategy.rate_estimator == "joint":
            prior = noise_rates.make_joint_prior(queries.count_transitions(weighted=False))
        elif is_marginal and self.strategy.fits_rates:  # for "em" the estimate is the identity: a flat prior
            prior = noise_rates.make_map_prior(self.transition_estimate, queries.answered_draw_count)
        return Loss(self.design, self.regularization, queries.codes, self.table, is_marginal, prior)
