"""The table that `find_suspects` and `sampler.suspects()` return."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from banditlib.errors import InputError
from banditlib.label_errors.estimator import LabelErrorScores
from banditlib.label_errors.predictions import TopKPredictions

if TYPE_CHECKING:
    import pandas as pd


def build_suspects_table(
    predictions: TopKPredictions,
    scores: LabelErrorScores,
    ids: Sequence[Any] | None = None,
    classes: Sequence[Any] | None = None,
    **extra_columns: np.ndarray,
) -> "pd.DataFrame":
    """Build a table with one row per example, in descending order of score.

    Parameters
    ----------
    predictions : TopKPredictions
        The predictions that were scored.
    scores : LabelErrorScores
        The result of `score_label_errors`.
    ids : sequence of length n, optional
        The values of the column `example`. By default the positions.
    classes : sequence of length class_count, optional
        The values of the columns `label` and `suggested`. By default the class indices.
    **extra_columns : ndarray, shape (n,)
        Further columns, in the order of the examples.

    Returns
    -------
    DataFrame
        Columns `example`, `label`, `suggested`, `score`, `flagged`, the extra columns, and `position`, the
        example's zero-based position in the input. Examples without a label come last, with a NaN score.
        `attrs` contains `can_judge` and `noise_rate`.

    Raises
    ------
    InputError
        If `ids` or `classes` has the wrong length.
    """
    import pandas as pd

    labels, class_count = predictions.labels, predictions.class_count
    if ids is not None and len(ids) != len(labels):
        raise InputError(f"ids must name all {len(labels)} examples, got {len(ids)}")
    if classes is not None and len(classes) != class_count:
        raise InputError(f"classes must name all {class_count} classes, got {len(classes)}")
    suggested = np.where(scores.flagged, predictions.competing_classes, predictions.top_classes[:, 0])
    suggested[predictions.top_probabilities[:, 0] == 0] = -1
    order = np.argsort(-scores.log_odds, kind="stable")
    class_values = pd.array(np.arange(class_count) if classes is None else list(classes))
    examples = order
    if ids is not None:
        examples = pd.Index(ids.tolist() if hasattr(ids, "tolist") else list(ids))[order]
    table = pd.DataFrame(
        {
            "example": examples,
            "label": class_values.take(np.maximum(labels[order], -1), allow_fill=True),
            "suggested": class_values.take(suggested[order], allow_fill=True),
            "score": scores.score[order],
            "flagged": scores.flagged[order],
            **{name: values[order] for name, values in extra_columns.items()},
            "position": order,
        }
    )
    table.attrs = {"can_judge": scores.can_judge, "noise_rate": scores.noise_rate}
    return table
