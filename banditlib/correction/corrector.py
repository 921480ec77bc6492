"""`LabelCorrector`: query true labels, and learn from the answers."""

from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from banditlib.correction import serialization
from banditlib.correction.design import DesignMatrix
from banditlib.correction.learner import Learner
from banditlib.correction.queries import QueryLog
from banditlib.correction.scores import compute_margins
from banditlib.correction.strategies import STRATEGIES
from banditlib.correction.tuning import select_regularization
from banditlib.correction.validation import validate_answers, validate_features, validate_labels
from banditlib.errors import InputError, require_between, require_count


class LabelCorrector:
    """Active label correction (Kremer, Sha and Igel, 2018) with a logistic model, for any number of classes.

    `ask` selects examples to verify, `tell` records their true labels, and the model is fitted to both the
    verified and the unverified labels.

    Parameters
    ----------
    features : array, DataFrame, tensor or SciPy sparse matrix of shape (n, feature_count)
        Finite numbers. Sparse input stays sparse. Later DataFrames are matched to a DataFrame by column name.
    labels : array of numbers or strings, shape (n,)
        The observed labels, with no missing value.
    method : str, default "joint"
        The loss, query rule and noise-rate estimator: "passive", "uncertainty", "relabeling", "wurl",
        "unbiased", "ml", "em" or "map" from the paper, or "joint". See docs/label-correction.md.
    seed : int, default 0
        The same seed and the same calls give the same results.
    regularization : float, optional
        λ in Σ loss + λ‖w‖²/2, which is 1/C in scikit-learn. By default it is cross-validated on `labels`.
    burn_in : int, default 50
        The number of uniform queries before "ml" and "unbiased" use their estimated noise rates.
    kappa : float, default 0.5
        The exploration exponent, from 0 to 1: draw t is uniform with probability t^(−kappa).
    standardize : bool, default True
        Scale each feature to unit variance. Use False for tf-idf.
    classes : array of numbers or strings, optional
        All possible labels; by default those in `labels`.

    Attributes
    ----------
    classes : ndarray of shape (class_count,)
        The sorted labels.
    settings : dict
        The scalar arguments in effect, including the selected `regularization`.

    Raises
    ------
    InputError
        If an argument has the wrong type, shape or range, or there are fewer than two classes.

    Examples
    --------
    >>> features = np.arange(20.0)[:, None]
    >>> true_labels = np.where(np.arange(20) < 10, "cat", "dog")
    >>> labels = true_labels.copy()
    >>> labels[[2, 15]] = "dog", "cat"
    >>> corrector = LabelCorrector(features, labels)
    >>> indices = corrector.ask(5)
    >>> corrector.tell(indices, true_labels[indices])
    >>> corrector.predict([[2.0], [15.0]]).tolist()
    ['cat', 'dog']
    """

    def __init__(
        self,
        features: Any,
        labels: ArrayLike,
        method: str = "joint",
        seed: int = 0,
        *,
        regularization: float | None = None,
        burn_in: int = 50,
        kappa: float = 0.5,
        standardize: bool = True,
        classes: ArrayLike | None = None,
    ) -> None:
        if not isinstance(method, str) or method not in STRATEGIES:
            raise InputError(f"method must be one of {', '.join(STRATEGIES)}, got {method!r}")
        if not (regularization is None or (isinstance(regularization, Real) and 0 < regularization < np.inf)):
            raise InputError(f"regularization must be a positive number or None, got {regularization!r}")
        self.settings: dict[str, Any] = {
            "method": method,
            "seed": require_count("seed", seed, 0),
            "regularization": regularization and float(regularization),
            "burn_in": require_count("burn_in", burn_in, 0),
            "kappa": require_between("kappa", kappa, 0, 1),
            "standardize": bool(standardize),
        }
        features, self._column_names = validate_features(features)
        observed_labels, self.classes = validate_labels(labels, classes, features.shape[0])
        self._build_learner(features, observed_labels)
        self._learner.fit_initial_model()

    def _build_learner(self, features: Any, observed_labels: np.ndarray) -> None:
        settings, class_count = self.settings, len(self.classes)
        design, strategy = DesignMatrix(features, settings["standardize"]), STRATEGIES[settings["method"]]
        if settings["regularization"] is None:
            selected = select_regularization(design, observed_labels, class_count)
            settings["regularization"] = float(f"{selected / strategy.get_penalty_divisor(class_count):.2g}")
        self._queries = QueryLog(observed_labels, class_count, settings["seed"])
        self._learner = Learner(
            design, self._queries, strategy, settings["regularization"], settings["burn_in"]
        )

    def ask(self, k: int = 1) -> np.ndarray:
        """Select examples to verify. No index is returned twice, whether or not it was answered.

        Parameters
        ----------
        k : int, default 1
            The number of queries.

        Returns
        -------
        ndarray of int64, shape (min(k, remaining),)
            Row indices.

        Raises
        ------
        InputError
            If `k` is not a non-negative integer.

        Examples
        --------
        >>> corrector = LabelCorrector([[0], [1], [2], [3]], [0, 0, 1, 1])
        >>> len(corrector.ask(3)), len(corrector.ask(3))
        (3, 1)
        """
        queries, learner, strategy = self._queries, self._learner, self._learner.strategy
        k = min(require_count("k", k, 0), int(np.count_nonzero(~queries.is_queried)))
        # The strategy's loss is inactive during burn-in, or until every class has a verified example.
        if strategy.choice == "uniform" or learner.active_loss != strategy.loss:
            return queries.sample_by_score(np.zeros(len(queries.codes)), 0.0, k)
        if strategy.choice == "margin":
            return queries.select_lowest(compute_margins(learner.fit_model(is_coarse=True).logits), k)
        return queries.sample_by_score(learner.compute_scores(), self.settings["kappa"], k)

    def tell(self, indices: ArrayLike, true_labels: ArrayLike) -> None:
        """Record true labels, in any order and at any time. A later answer replaces an earlier one.

        Parameters
        ----------
        indices : int or array of int, shape (k,)
            Row indices, which need not come from `ask`.
        true_labels : label or array of labels, shape (k,)
            Members of `classes`. None, NaN and "" leave an example unanswered.

        Raises
        ------
        InputError
            If the lengths differ, an index or label is invalid, or one index has two different labels.
            Nothing is recorded then.

        Examples
        --------
        >>> corrector = LabelCorrector([[0], [1], [2], [3]], ["a", "b", "b", "b"])
        >>> corrector.tell([1, 2], ["a", None])
        >>> corrector.labels.tolist(), corrector.checked.tolist()
        (['a', 'a', 'b', 'b'], [1])
        """
        if answers := validate_answers(indices, true_labels, len(self._queries.codes), self.classes):
            self._learner.update_loss(has_new_labels=self._queries.record_answers(answers))

    def predict(self, features: Any) -> np.ndarray:
        """Predict the most probable true label of each row.

        Parameters
        ----------
        features : array, DataFrame, tensor or SciPy sparse matrix of shape (row_count, feature_count)
            If the corrector was built from a DataFrame, a DataFrame's extra columns are ignored.

        Returns
        -------
        ndarray of shape (row_count,)
            Members of `classes`.

        Raises
        ------
        InputError
            If a value is not a finite number, or the columns do not match the training features.

        Examples
        --------
        >>> corrector = LabelCorrector([[0], [1], [2], [3]], ["a", "a", "b", "b"], regularization=1)
        >>> corrector.predict([[-1], [4]]).tolist()
        ['a', 'b']
        """
        return self.classes[self._compute_logits(features).argmax(axis=1)]

    def predict_proba(self, features: Any) -> np.ndarray:
        """Predict the probability of each true label.

        Parameters
        ----------
        features : array, DataFrame, tensor or SciPy sparse matrix of shape (row_count, feature_count)
            As for `predict`.

        Returns
        -------
        ndarray of float64, shape (row_count, class_count)
            The columns are in the order of `classes`.

        Raises
        ------
        InputError
            As for `predict`.

        Examples
        --------
        >>> corrector = LabelCorrector([[0], [1], [2], [3]], ["a", "a", "b", "b"], regularization=1)
        >>> corrector.predict_proba([[1.5]]).round(2)
        array([[0.5, 0.5]])
        """
        return softmax(self._compute_logits(features), axis=1)

    @property
    def labels(self) -> np.ndarray:
        """The observed labels with all answers applied, shape (n,)."""
        return self.classes[self._queries.current_labels]

    @property
    def checked(self) -> np.ndarray:
        """The sorted indices of the verified examples: those that have an answer."""
        return np.flatnonzero(self._queries.is_verified)

    @property
    def pending(self) -> np.ndarray:
        """The sorted indices that `ask` has returned and that have no answer yet."""
        return np.flatnonzero(self._queries.is_queried & ~self._queries.is_verified)

    @property
    def noise_rates(self) -> np.ndarray:
        """The estimated transition matrix, shape (class_count, class_count): [k, j] = P(observed j | true k).

        Raises
        ------
        InputError
            For the methods "passive", "uncertainty" and "relabeling", which do not estimate it.
        """
        if self._learner.strategy.rate_estimator == "none":
            raise InputError(
                f"method={self.settings['method']!r} estimates no noise rates; use method='joint'"
            )
        if self._learner.strategy.fits_rates:
            self._learner.fit_model()
        return self._learner.get_transition_matrix().copy()

    def save(self, path: str | Path) -> None:
        """Write the state to one NumPy archive, atomically. It contains no features and no pickle.

        Parameters
        ----------
        path : str or Path
            An existing file is replaced, and missing directories are created.

        Raises
        ------
        OSError
            If `path` cannot be written.

        Examples
        --------
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as directory:
        ...     LabelCorrector([[0], [1], [2], [3]], [0, 0, 1, 1]).save(f"{directory}/state.npz")
        """
        fingerprint = self._learner.design.compute_fingerprint()
        header = {"settings": self.settings, "features": fingerprint, "columns": self._column_names}
        serialization.write_state(path, header, self.classes, self._learner)

    @classmethod
    def load(cls, path: str | Path, features: Any) -> "LabelCorrector":
        """Restore a saved corrector, which then gives exactly the results of the original.

        Parameters
        ----------
        path : str or Path
            A file written by `save`, in this release or an earlier one.
        features : array, DataFrame, tensor or SciPy sparse matrix of shape (n, feature_count)
            The original features, in the same row order.

        Returns
        -------
        LabelCorrector

        Raises
        ------
        InputError
            If the file is unreadable, corrupt or in a newer format, or `features` differ from the original.

        Examples
        --------
        >>> from tempfile import TemporaryDirectory
        >>> features = [[0], [1], [2], [3]]
        >>> corrector = LabelCorrector(features, [0, 0, 1, 1])
        >>> indices = corrector.ask(2)
        >>> with TemporaryDirectory() as directory:
        ...     corrector.save(f"{directory}/state.npz")
        ...     restored = LabelCorrector.load(f"{directory}/state.npz", features)
        >>> set(restored.pending) == set(indices)
        True
        """
        header, arrays = serialization.read_state(path)
        self = cls.__new__(cls)
        self.settings, self.classes = header["settings"], arrays["classes"]
        features, self._column_names = validate_features(features, header.get("columns"))
        self._build_learner(features, arrays["_observed"])
        if self._learner.design.compute_fingerprint() != header["features"]:
            raise InputError(f"{path} was saved with other features, or with their rows in another order")
        serialization.restore_state(self._learner, arrays)
        return self

    def _compute_logits(self, features: Any) -> np.ndarray:
        features, design = validate_features(features, self._column_names)[0], self._learner.design
        if features.shape[1] != len(design.mean):
            raise InputError(f"features must have {len(design.mean)} columns, got {features.shape[1]}")
        model = self._learner.fit_model()
        weights = model.get_weights(model.parameters)
        coefficients = weights[:, :-1] * design.scale
        logits = features @ coefficients.T + (weights[:, -1] - coefficients @ design.mean)
        return logits if len(weights) > 1 else np.hstack([np.zeros_like(logits), logits])
