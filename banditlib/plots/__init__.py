"""The notebooks' plot style, confidence intervals, hypothesis tests, and output of figures and tables."""

from banditlib.plots.claims import evaluate_claim, format_seed_count
from banditlib.plots.intervals import (
    HypothesisResult,
    Interval,
    combine_results,
    errorbar,
    evaluate_hypothesis,
    interval,
)
from banditlib.plots.output import display_markdown, display_result, to_latex
from banditlib.plots.style import (
    CLEAN,
    EXTRA_COLOURS,
    MISLABELED,
    by_method,
    get_colour,
    get_label,
    use_style,
)

__all__ = [
    "CLEAN",
    "EXTRA_COLOURS",
    "MISLABELED",
    "HypothesisResult",
    "Interval",
    "by_method",
    "combine_results",
    "display_markdown",
    "display_result",
    "errorbar",
    "evaluate_claim",
    "evaluate_hypothesis",
    "format_seed_count",
    "get_colour",
    "get_label",
    "interval",
    "to_latex",
    "use_style",
]
