"""A paper's claims, each with the measured value, its runs and a result."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from banditlib.plots.intervals import (
    HypothesisResult,
    Interval,
    combine_results,
    evaluate_hypothesis,
    interval,
)


def evaluate_claim(
    text: str,
    unit: str,
    parts: Mapping[str, pd.Series | Interval],
    basis: pd.DataFrame | str,
    above: float = 0.0,
    below: float = np.inf,
    digits: int = 1,
) -> dict[str, str]:
    """A table row for the claim that each part's mean over seeds lies between `above` and `below`.

    `basis` is the table of the runs that the parts come from. A part without a value counts as inconclusive.
    """
    intervals = {name: p if isinstance(p, Interval) else interval(p.dropna()) for name, p in parts.items()}
    measured = {name: part for name, part in intervals.items() if not np.isnan(part.mean)}
    if not measured:
        blanks = {"Our figure": "", "Means agree": ""}
        return {"Claim": text, "Runs": "none yet", **blanks, "Result": HypothesisResult.NOT_ENOUGH_EVIDENCE}
    agreement = "yes" if len(measured) == len(intervals) else "so far"
    return {
        "Claim": text,
        "Runs": basis if isinstance(basis, str) else _describe_runs(basis),
        "Our figure": f"{unit}: "
        + "; ".join(f"{name} {p:.{digits}f}".strip() for name, p in measured.items()),
        "Means agree": agreement if all(above < part.mean < below for part in measured.values()) else "no",
        "Result": combine_results(*(evaluate_hypothesis(part, above, below) for part in intervals.values())),
    }


def _describe_runs(runs: pd.DataFrame) -> str:
    """The profiles, noise rates and seed count of `runs`."""
    rates = sorted({noise for noise in runs["noise"] if not isinstance(noise, str)})
    noises = [", ".join(f"{100 * rate:g}" for rate in rates) + "% noise"] if rates else []
    noises += sorted({noise for noise in runs["noise"] if isinstance(noise, str)})
    return "; ".join([" and ".join(runs["profile"].unique()), *noises, format_seed_count(runs)])


def format_seed_count(runs: pd.DataFrame) -> str:
    """Such as "3 seeds" or, in a partial grid, "1 to 2 seeds"."""
    groups = runs.groupby(list(runs.filter(["method", "noise", "mixup"])), sort=False)
    counts = groups["seed"].nunique().tolist() or [0]
    seeds = " to ".join(map(str, sorted({min(counts), max(counts)})))
    return f"{seeds} seed{'' if seeds == '1' else 's'}"
