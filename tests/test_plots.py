import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from banditlib import plots
from banditlib.plots import combine_results, evaluate_hypothesis, interval


@pytest.fixture
def displayed(monkeypatch):
    items = []
    monkeypatch.setattr("banditlib.plots.output.get_ipython", object)
    monkeypatch.setattr("banditlib.plots.output.display", lambda item: items.append(item.data))
    return items


def test_interval_matches_scipy_t_interval():
    values = np.random.default_rng(0).normal(size=(3, 4))
    expected = stats.t.interval(0.95, 2, values.mean(axis=0), stats.sem(values))
    np.testing.assert_allclose(interval(values)[1:], expected)
    assert [f"{interval(seeds):.1f}" for seeds in ([1, 2, 3], [1], [])] == ["2.0 ± 2.5", "1.0", "n/a"]


@pytest.mark.parametrize(
    ("differences", "limits", "expected"),
    [
        ([4, 5, 6], (), "holds"),
        ([-4, -5, -6], (), "does not hold"),
        ([0, 0, 0], (), "does not hold"),
        ([1, 2, 3], (), "not enough evidence"),
        ([100], (), "not enough evidence"),
        ([], (), "not enough evidence"),
        ([-0.1, 0, 0.1], (-1, 1), "holds"),
        ([-1, 0, 1], (-1, 1), "not enough evidence"),
        ([4, 5, 6], (-1, 1), "does not hold"),
    ],
)
def test_result_depends_on_interval_and_limits(differences, limits, expected):
    assert evaluate_hypothesis(differences, *limits) is plots.HypothesisResult(expected)
    assert f"{combine_results(expected, 'holds')}" == expected


def test_methods_have_distinct_colours_and_labels():
    methods = ["uniform", "active_bias", "exp3", "fpl", "trust", "oracle", "custom"]
    assert len(set(map(plots.get_colour, methods))) == len(set(map(plots.get_label, methods))) == len(methods)


def test_claim_row_lists_runs_and_signed_effect():
    runs = pd.DataFrame({"profile": "cpu", "method": "fpl", "noise": 0.0, "seed": range(3)})
    row = plots.evaluate_claim(
        "All equal", "points gained", {"FPL": pd.Series([-4.3, -4.4, -4.5])}, runs, -1, 1
    )
    assert [*row.values()][1:] == [
        "cpu; 0% noise; 3 seeds",
        "points gained: FPL -4.4 ± 0.2",
        "no",
        "does not hold",
    ]


def test_claim_with_missing_values_is_inconclusive():
    present, missing = pd.Series([4, 5, 6]), pd.Series([np.nan])
    assert plots.evaluate_claim("", "", {"a": present}, "runs")["Result"] == "holds"
    assert (
        plots.evaluate_claim("", "", {"a": present, "b": missing}, "runs")["Result"] == "not enough evidence"
    )
    assert plots.evaluate_claim("", "", {"a": present, "b": missing}, "runs")["Means agree"] == "so far"
    empty = plots.evaluate_claim("", "", {"b": missing}, "runs")
    assert empty["Our figure"] == "" and list(empty) == list(
        plots.evaluate_claim("", "", {"a": present}, "runs")
    )


def test_figure_is_saved_reproducibly_and_only_on_request(tmp_path, displayed, monkeypatch):
    def display_figure(colour):
        figure, axes = plt.subplots(figsize=(1, 1))
        axes.plot([1, 2], color=colour)
        plots.display_result(figure, "f")
        return [path.read_bytes() for path in sorted(tmp_path.iterdir())]

    monkeypatch.chdir(tmp_path)
    assert display_figure("red") == [] and displayed[-1].startswith(b"\x89PNG")
    monkeypatch.setenv("BANDITLIB_FIGURES", str(tmp_path))
    pdf, png = display_figure("red")
    assert display_figure("red") == [pdf, png] and b"CreationDate" not in pdf
    assert not {pdf, png} & set(display_figure("blue"))


def test_table_is_displayed_in_full_with_escaped_text(tmp_path, displayed, monkeypatch):
    monkeypatch.setenv("BANDITLIB_FIGURES", str(tmp_path))
    frame = pd.DataFrame(np.arange(4000).reshape(100, 40) / 8).assign(note="<script>|$x$")
    plots.display_result(frame.rename_axis("row"), "t", digits=3)
    lines = displayed[-1].splitlines()
    assert len(lines) == 102 and lines[-1].endswith(r"| 499.875 | &lt;script>\|\$x\$ |")
    assert (tmp_path / "t.md").read_text() == displayed[-1]
    assert pd.read_csv(tmp_path / "t.csv").shape == (100, 42)


def test_latex_tables_escape_text_and_typeset_symbols():
    table = pd.DataFrame(
        {"Error (%)": [1.26, np.nan], "λ": ["a_b & c", "1 ± 2"]}, pd.Index(["x", "y"], name="Row")
    )
    lines = plots.to_latex(table).splitlines()
    assert lines[0] == r"\begin{tabular}{lrl}"
    assert lines[2] == r"Row & Error (\%) & $\lambda$ \\"
    assert lines[4:6] == [r"x & 1.3 & a\_b \& c \\", r"y &  & 1 $\pm$ 2 \\"]
