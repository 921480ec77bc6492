"""From a model's class probabilities to label-error scores and flags, for the samplers and the audit."""

from banditlib.label_errors.estimator import FLAG_THRESHOLD, LabelErrorScores, score_label_errors
from banditlib.label_errors.predictions import TopKPredictions
from banditlib.label_errors.table import build_suspects_table

__all__ = [
    "FLAG_THRESHOLD",
    "LabelErrorScores",
    "TopKPredictions",
    "build_suspects_table",
    "score_label_errors",
]
