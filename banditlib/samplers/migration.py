"""Converting the sampler states of earlier releases."""

from typing import Any

import numpy as np


def migrate_state(state: dict[str, Any], state_format: int) -> dict[str, Any]:
    """Bring `state` from `state_format` to the current format, in place."""
    if state_format <= 1:
        state["evidence"]["confident_since"] = state["evidence"]["settled"]
        state["inquiry"] = {"skill": 0.0, "variance": 0.0, "first_draws": 0}
        if "mean_reward" in state and "bandit" in state:
            state["throttle"] = 1.0  # its bandit drew from the first step
    if state_format <= 2:
        old, test = state.pop("evidence"), state.pop("inquiry")
        # The margin is the mean of log(p(label) / p(top competing class)).
        ratios, probabilities = np.exp(old["margins"]), old["top_chances"]
        is_top = old["top_classes"][:, 0] == old["labels"]
        state["statistics"] = {
            "class_count": old["classes"],
            "confident_epoch": old["confident_since"],
            "labels": old["labels"],
            "draws": old["draws"],
            "observation_counts": old["seen"],
            "history": old["history"],
            "mean_rewards": np.minimum(ratios, 1),
            "label_probabilities": np.where(is_top, 1, np.minimum(ratios, 1)) * probabilities[:, 0],
            "top_classes": old["top_classes"],
            "top_probabilities": probabilities,
        }
        state["first_draw_test"] = {
            "statistic": test["skill"],
            "variance": test["variance"],
            "draw_count": test["first_draws"],
        }
        if "thresholds" in state and "confirmed" in state:  # TrustSampler, which derives the rest on loading
            for name in ("thresholds", "tilt", "reviews", "temperature", "hedges"):
                state.pop(name, None)
            state |= {"label_weights": np.ones_like(ratios), "smoothing": 0.0, "early_predictions": []}
            state["class_factors"] = np.zeros(0, np.float32)
    return state
