"""The paper's eight strategies and the default. Each is a loss, a query rule and a noise-rate estimator."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Strategy:
    """The values of `loss` are saved in a corrector's file. "latent" is the marginal likelihood."""

    title: str
    loss: Literal["standard", "checked only", "unbiased", "latent"]
    choice: Literal["uniform", "margin", "score"]  # the query rule
    rate_estimator: Literal["none", "importance", "em", "map", "joint"]
    burn_in: bool = False

    @property
    def fits_rates(self) -> bool:
        """Whether the noise rates are optimised together with the weights."""
        return self.rate_estimator not in ("none", "importance")

    def get_penalty_divisor(self, class_count: int) -> int:
        """Return the divisor of the λ that was cross-validated on the observed labels.

        Label noise shrinks the logits by a factor of about 0.6, so a model of the true labels needs λ / 3.
        With two classes, "joint" needs λ / 9 to keep predicting a rare class.
        """
        if self.loss == "standard":
            return 1
        return 9 if self.rate_estimator == "joint" and class_count == 2 else 3


STRATEGIES = {
    "passive": Strategy("passive", "standard", "uniform", "none"),
    "uncertainty": Strategy("uncertainty sampling", "checked only", "margin", "none"),
    "relabeling": Strategy("uncertainty re-labeling", "standard", "margin", "none"),
    "wurl": Strategy("WURL", "standard", "score", "importance"),
    "unbiased": Strategy("U-WURL", "unbiased", "score", "importance", burn_in=True),
    "ml": Strategy("ML-WURL", "latent", "score", "importance", burn_in=True),
    "em": Strategy("EM-WURL", "latent", "score", "em"),
    "map": Strategy("MAP-WURL", "latent", "score", "map"),
    "joint": Strategy("joint WURL", "latent", "score", "joint"),
}
