"""Both papers together: spend a labelling budget on the features of a network trained on noisy labels."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from banditlib.data import cifar
from banditlib.experiments.correction_trials import evaluate_corrector, stack_curves
from banditlib.experiments.job import Arrays, Context
from banditlib.experiments.profiles import get_feature_run

# `LabelCorrector`'s arguments, by query strategy and by the loss for unverified labels.
# Every arm cross-validates λ on the noisy labels.
ARMS: dict[tuple[str, str], dict[str, Any]] = {
    ("random", "standard"): {"method": "passive"},
    ("suspects", "standard"): {"method": "passive"},
    ("WURL", "standard"): {"method": "wurl"},
    ("random", "latent"): {"method": "ml", "kappa": 0.0},  # every draw is uniform
    ("suspects", "latent"): {"method": "em"},  # nothing is drawn, so only EM can estimate the noise rates
    ("ML-WURL", "latent"): {"method": "ml"},
}


@dataclass(frozen=True)
class NetworkBudgetRun:
    """Every arm on one network. Arrays: `budgets`, and `test_error` and `found` as (arms, budgets)."""

    profile: str
    seed: int

    kind = "correction"
    version = 1
    uses_gpu = True
    download_fingerprint = cifar.ORIGINAL
    method = "join"  # in its records

    @property
    def name(self) -> str:
        return f"join-seed{self.seed}"

    @property
    def budgets(self) -> np.ndarray:
        """The query counts at which the model is refitted."""
        return np.arange(0, 201, 50) if self.profile == "quick" else np.arange(0, 2001, 100)

    @property
    def settings(self) -> dict[str, Any]:
        network = get_feature_run(self.profile, self.seed)
        return {
            "dataset": network.settings["dataset"],
            "method": self.method,
            "profile": self.profile,
            "seed": self.seed,
            "arms": [list(arm) for arm in ARMS],
            "network": network.settings,
            "network_version": network.version,
        }

    def fingerprint(self) -> str | None:
        return get_feature_run(self.profile, self.seed).fingerprint()

    def list_downloads(self) -> list[str]:
        return get_feature_run(self.profile, self.seed).list_downloads()

    def estimate_seconds(self, context: Context) -> float:
        """The time to train the network, which is most of the job."""
        return get_feature_run(self.profile, self.seed).estimate_seconds(context)

    def run(self, context: Context) -> Arrays:
        from banditlib.experiments.execution import train_for_features  # torch is slow to import

        return self.compare_arms(train_for_features(get_feature_run(self.profile, self.seed), context))

    def compare_arms(self, data: Any) -> Arrays:
        return stack_curves(
            self.budgets, [self._run_arm(data, strategy, ARMS[strategy, loss]) for strategy, loss in ARMS]
        )

    def _run_arm(self, data: Any, strategy: str, options: dict[str, Any]) -> list[tuple[float, int]]:
        from banditlib.correction import LabelCorrector

        corrector = LabelCorrector(data.features, data.labels, seed=self.seed, **options)
        curve = []
        for spent, budget in pairwise([0, *self.budgets]):
            indices = (
                data.suspect_order[spent:budget] if strategy == "suspects" else corrector.ask(budget - spent)
            )
            corrector.tell(indices, data.true_labels[indices])
            curve.append(evaluate_corrector(corrector, data))
        return curve
