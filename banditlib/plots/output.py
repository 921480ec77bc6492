"""Display text, figures and tables in a notebook.

They are saved too, as PNG and PDF or as CSV, Markdown and LaTeX, if `BANDITLIB_FIGURES` names a directory.
Only `banditlib reproduce` sets it, so running a notebook interactively changes no file.
"""

import io
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython import get_ipython
from IPython.display import Image, Markdown, display
from matplotlib.figure import Figure
from seaborn.axisgrid import Grid

from banditlib.files import atomic_write

DPI = 110
# Without a date or a version, the bytes are reproducible.
_METADATA = {"png": {"Software": None}, "pdf": {"CreationDate": None}}
_LATEX_SYMBOLS = {"±": r"$\pm$", "×": r"$\times$", "<": "$<$", ">": "$>$", "|": "$|$"}


def get_figure_directory() -> str:
    """The directory in which a redraw saves figures and tables; empty in a reader's own kernel."""
    return os.environ.get("BANDITLIB_FIGURES", "")


def display_markdown(markdown: str) -> None:
    """Display computed text. Unlike a figure or a wide DataFrame, nbval compares every character of it."""
    if get_ipython() is None:  # a script
        print(markdown)
    else:
        display(Markdown(markdown))


def display_result(
    item: Figure | Grid | pd.DataFrame, name: str | None = None, digits: int = 1, title: str = ""
) -> None:
    """Display a figure with its `title`, or a whole table. Only an item with a `name` is saved."""
    directory = get_figure_directory() if name else None
    if isinstance(item, pd.DataFrame):
        table = _flatten_table(item)
        markdown = _format_markdown(table, digits)
        csv = table.to_csv(index=False, float_format="%.6g", lineterminator="\n")
        files = {"md": markdown.encode(), "csv": csv.encode(), "tex": to_latex(item, digits).encode()}
        display_markdown(markdown)
    else:
        figure = item.tight_layout().figure if isinstance(item, Grid) else item
        if title:
            figure.suptitle(title, y=1.01, va="bottom", fontsize=10)
        files = _render_figure(figure, ("png", "pdf") if directory else ("png",))
        plt.close(figure)
        display(Image(files["png"], format="png", alt=figure.get_suptitle() or name))
    if directory:
        for suffix, content in files.items():
            with atomic_write(Path(directory, f"{name}.{suffix}")) as file:
                file.write(content)


def to_latex(table: pd.DataFrame, digits: int = 1) -> str:
    r"""Format a table as a LaTeX `tabular` for the booktabs package.

    Parameters
    ----------
    table : DataFrame
        Text is escaped, and Greek letters and ± are typeset. A named or non-integer index becomes columns.
    digits : int, default 1
        The decimal places of floats.

    Returns
    -------
    str

    Examples
    --------
    >>> print(to_latex(pd.DataFrame({"λ": [0.26]})), end="")
    \begin{tabular}{r}
    \toprule
    $\lambda$ \\
    \midrule
    0.3 \\
    \bottomrule
    \end{tabular}
    """

    def format_symbol(match: re.Match) -> str:
        if match[0] in _LATEX_SYMBOLS:
            return _LATEX_SYMBOLS[match[0]]
        return f"$\\{unicodedata.name(match[0]).split()[-1].lower().replace('lamda', 'lambda')}$"

    style = _flatten_table(table).reset_index(drop=True).style.hide(axis="index")
    style = style.format(precision=digits, na_rep="", escape="latex").format_index(escape="latex", axis=1)
    return re.sub(f"[α-ξπρσ-ω{''.join(_LATEX_SYMBOLS)}]", format_symbol, style.to_latex(hrules=True))


def _render_figure(figure: Figure, suffixes: Sequence[str]) -> dict[str, bytes]:
    """The layout and the bounding box, which take most of the time, are computed once for all formats."""
    figure.set_dpi(DPI)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    bounds, files = figure.get_tightbbox().padded(0.1), {}
    for suffix in suffixes:
        content = io.BytesIO()
        figure.savefig(content, format=suffix, dpi=DPI, bbox_inches=bounds, metadata=_METADATA[suffix])
        files[suffix] = content.getvalue()
    return files


def _flatten_table(table: pd.DataFrame) -> pd.DataFrame:
    """One row of headings, and the index as columns unless it only numbers the rows."""
    if any(table.index.names) or not pd.api.types.is_integer_dtype(table.index):
        table = table.reset_index(names=[level or "" for level in table.index.names], allow_duplicates=True)
    headings = [" ".join(map(str, c)).strip() if isinstance(c, tuple) else str(c) for c in table.columns]
    return table.set_axis(headings, axis="columns")


def _format_markdown(table: pd.DataFrame, digits: int) -> str:
    def format_cell(value: Any) -> str:
        if pd.isna(value) is True:
            return ""
        if isinstance(value, float | np.floating):
            return f"{value:z.{digits}f}"
        return re.sub(r"([|$])", r"\\\1", re.sub(r"<(?=[A-Za-z/!?])", "&lt;", str(value))).replace("\n", " ")

    alignments = ["right" if pd.api.types.is_numeric_dtype(dtype) else "left" for dtype in table.dtypes]
    cells = table.astype(object).map(format_cell).rename(columns=format_cell)
    markdown = cells.to_markdown(
        index=False, disable_numparse=True, colalign=alignments if len(table) else None
    )
    return f"{markdown}\n"
