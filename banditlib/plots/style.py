"""One plot style, and one colour and name for each method."""

import zlib
from typing import Any

import pandas as pd
import seaborn as sns

# Okabe and Ito's palette, which stays distinct under the common types of colour blindness.
_METHODS = {
    "uniform": ("Uniform", "#4d4d4d"),
    "active_bias": ("Active Bias", "#e69f00"),
    "exp3": ("Exp3", "#009e73"),
    "fpl": ("FPL", "#0072b2"),
    "agreement": ("Agreement", "#d55e00"),
    "trust": ("Trust", "#cc79a7"),
    "oracle": ("Oracle", "#56b4e9"),
}
# For other series, from Paul Tol's muted palette.
EXTRA_COLOURS = ("#882255", "#999933", "#332288", "#44aa99", "#cc6677", "#117733", "#aa4499")
CLEAN, MISLABELED = "#56b4e9", "#d55e00"


def get_colour(method: str) -> str:
    """A method's colour. A custom method gets one that depends only on its name."""
    if method in _METHODS:
        return _METHODS[method][1]
    return EXTRA_COLOURS[zlib.crc32(method.encode()) % len(EXTRA_COLOURS)]


def get_label(method: str) -> str:
    """A method's name in legends and tables."""
    return _METHODS[method][0] if method in _METHODS else method


def by_method(table: pd.DataFrame) -> dict[str, Any]:
    """Make the seaborn arguments that give each method a distinct colour.

    Parameters
    ----------
    table : DataFrame
        With the column `method`. The plotted table also needs `Method`; `stored_runs` provides both.

    Returns
    -------
    dict
        `hue` and `palette`. A built-in method has the same colour in every figure.

    Examples
    --------
    >>> by_method(pd.DataFrame({"method": ["uniform", "fpl"]}))
    {'hue': 'Method', 'palette': {'Uniform': '#4d4d4d', 'FPL': '#0072b2'}}
    """
    palette: dict[str, Any] = {}
    methods = table["method"].unique()
    for method in methods:
        candidates = [get_colour(method), *EXTRA_COLOURS, *sns.color_palette("husl", len(methods)).as_hex()]
        palette[get_label(method)] = next(c for c in candidates if c not in palette.values())
    return {"hue": "Method", "palette": palette}


def use_style() -> None:
    """Apply the style to the subsequent figures."""
    sns.set_theme(
        context="paper",
        style="whitegrid",
        palette="colorblind",
        font="DejaVu Sans",  # ships with matplotlib, so every machine renders the same glyphs
        font_scale=1.1,
        rc={
            "figure.figsize": (7, 4),
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.edgecolor": "0.4",
            "grid.color": "0.91",
            "legend.frameon": False,
            "lines.linewidth": 1.6,
            "pdf.fonttype": 42,
        },
    )
