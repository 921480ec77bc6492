"""Whether the inputs predict the labels. Only first draws can tell, because a network memorises any label."""

from typing import ClassVar

import numpy as np

from banditlib.samplers.state import Schema, Stateful

MIN_Z_SCORE = 2.5
DECISIVE_Z_SCORE = 5.0  # the test stops here
MIN_DRAW_COUNT = 450  # with fewer, the network has had too few steps for a negative result to count


class FirstDrawTest(Stateful):
    """A permutation test within batches: is the label's logit unusual at an example's first draw?"""

    saved: ClassVar[Schema] = ("statistic", "variance", "draw_count")

    def __init__(self) -> None:
        self.statistic, self.variance, self.draw_count = 0.0, 0.0, 0

    def add_batch(self, logits: np.ndarray, labels: np.ndarray, is_first_draw: np.ndarray) -> None:
        if self._exceeds(DECISIVE_Z_SCORE):
            return
        usable = is_first_draw & (labels >= 0) & np.isfinite(logits).all(1)
        if (row_count := int(usable.sum())) < 2:
            return
        scores, labels, class_count = logits[usable].astype(float), labels[usable], logits.shape[1]
        scores -= scores.mean(1, keepdims=True)
        scores = (scores - scores.mean(0)) / (scores.std(0) + 1e-12)
        sizes = np.bincount(labels)
        self.statistic += float(scores[np.arange(row_count), labels].sum())
        self.variance += (
            float(sizes @ (row_count - sizes)) / (row_count - 1) * class_count / (class_count - 1)
        )
        self.draw_count += row_count

    @property
    def is_at_chance_level(self) -> bool:
        return self.draw_count >= MIN_DRAW_COUNT and not self._exceeds(MIN_Z_SCORE)

    def _exceeds(self, z_score: float) -> bool:
        return self.statistic**2 > z_score**2 * self.variance > 0  # an untrained network may lean either way
