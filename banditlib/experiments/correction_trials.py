"""The supplement's protocol: split, flip labels, and query the clean labels one at a time.

The solver and the readers are imported where they are used, so that listing the runs is fast.
"""

from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from banditlib.data.noise import add_label_noise
from banditlib.data.sources import compute_digest
from banditlib.errors import require_between, require_count
from banditlib.experiments.job import Arrays, Context

CLEAN = "clean"  # in place of a method: the standard loss on the clean labels
BUNDLED = ("breast-cancer", "odd-digits")


class Trial(NamedTuple):
    features: Any
    labels: np.ndarray  # noisy
    true_labels: np.ndarray
    test_features: Any
    test_labels: np.ndarray


@dataclass(frozen=True)
class CorrectionRun:
    """All trials of one method. Arrays: `budgets`, and `test_error` and `found` as (trials, budgets)."""

    dataset: str
    method: str
    rho_minus: float = 0.3
    rho_plus: float = 0.1
    regularization: float = 1.0
    burn_in: int = 50
    kappa: float = 0.5
    trials: int = 30
    budget: int = 1000
    train_rows: int = 2000
    test_rows: int = 5000  # or all remaining rows

    kind = "correction"
    version = 1

    def __post_init__(self) -> None:
        for name in ("rho_minus", "rho_plus", "kappa"):
            require_between(name, getattr(self, name), 0, 1)
        require_between("regularization", self.regularization, 1e-30)
        require_count("burn_in", self.burn_in, 0)

    @property
    def name(self) -> str:
        return f"{self.dataset}-{self.method}"

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def budgets(self) -> np.ndarray:
        """The query counts at which the test error is measured: denser at first, where it changes most."""
        counts = np.r_[0:100:10, 100:400:25, 400 : self.budget : 50]
        return np.append(counts[counts < self.budget], self.budget)

    def shared(self) -> "CorrectionRun":
        """With defaults for the settings that the method ignores, so that figures share its record."""
        from banditlib.correction.strategies import STRATEGIES

        strategy, default = STRATEGIES.get(self.method), CorrectionRun
        run = self if strategy else replace(self, rho_minus=0.0, rho_plus=0.0, budget=0)
        return replace(
            run,
            burn_in=self.burn_in if strategy and strategy.burn_in else default.burn_in,
            kappa=self.kappa if strategy and strategy.choice == "score" else default.kappa,
        )

    def fingerprint(self) -> str | None:
        from banditlib.data import libsvm

        return (
            compute_digest(*_load_dataset(self.dataset))
            if self.dataset in BUNDLED
            else libsvm.fingerprint(self.dataset)
        )

    def list_downloads(self) -> list[str]:
        return [] if self.dataset in BUNDLED or self.fingerprint() else [self.dataset]

    def trial(self, index: int) -> Trial:
        """A stratified split and its noise. Both depend on the trial's index and not on the method."""
        features, labels = _load_dataset(self.dataset)
        rng = np.random.default_rng(index)
        order = rng.permutation(len(labels))
        row_counts = np.array([self.train_rows, min(self.test_rows, len(labels) - self.train_rows)])
        positive_counts = np.diff(np.round(row_counts.cumsum() * labels.mean()), prepend=0).astype(int)
        ones = np.split(order[labels[order] == 1], positive_counts.cumsum())
        zeros = np.split(order[labels[order] == 0], (row_counts - positive_counts).cumsum())
        train, test = (rng.permutation(np.append(ones[part], zeros[part])) for part in (0, 1))
        true_labels, noise_rates = labels[train], (self.rho_minus, self.rho_plus)
        noisy = [
            add_label_noise(true_labels, rate, "pair", seed=deepcopy(rng)).labels for rate in noise_rates
        ]
        return Trial(
            features[train], np.choose(true_labels, noisy), true_labels, features[test], labels[test]
        )

    def run_trial(self, index: int) -> list[tuple[float, int]]:
        from banditlib.correction import LabelCorrector

        trial, is_clean = self.trial(index), self.method == CLEAN
        labels, method = (trial.true_labels, "passive") if is_clean else (trial.labels, self.method)
        options = {name: self.settings[name] for name in ("regularization", "burn_in", "kappa")}
        corrector = LabelCorrector(trial.features, labels, method, index, **options)
        curve = []
        for query_count in np.diff(self.budgets, prepend=0):
            for _ in range(query_count):
                indices = corrector.ask(1)
                corrector.tell(indices, trial.true_labels[indices])
            curve.append(evaluate_corrector(corrector, trial))
        return curve

    def run(self, context: Context) -> Arrays:
        return stack_curves(self.budgets, [self.run_trial(index) for index in range(self.trials)])


def evaluate_corrector(corrector: Any, data: Any) -> tuple[float, int]:
    """The test error in percent, and the count of label errors found."""
    error = np.mean(corrector.predict(data.test_features) != data.test_labels)
    return 100 * float(error), int(np.sum(corrector.labels != data.labels))


def stack_curves(budgets: np.ndarray, curves: list[list[tuple[float, int]]]) -> Arrays:
    errors, found = np.moveaxis(np.array(curves), -1, 0)
    return {"budgets": budgets, "test_error": errors.astype(np.float32), "found": found.astype(np.int32)}


@lru_cache(maxsize=1)
def _load_dataset(dataset: str) -> tuple[Any, np.ndarray]:
    from sklearn.datasets import load_breast_cancer, load_digits

    from banditlib.data import libsvm

    if dataset == "breast-cancer":
        return load_breast_cancer(return_X_y=True)
    if dataset == "odd-digits":
        images, digits = load_digits(return_X_y=True)
        return images, digits % 2
    return libsvm.load(dataset)
