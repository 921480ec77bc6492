"""The committed notebooks and tables are what the stored runs give. nbval runs on a copy, without data."""

import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest

from banditlib.cli import main
from banditlib.experiments.profiles import PROFILES, get_profile
from banditlib.experiments.store import NoRunsError, Store
from banditlib.notebooks import execute, parameters

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def copy_notebooks(directory):
    """Copy the notebooks and results; a notebook prefers `results/` in its working directory."""
    shutil.copytree(ROOT / "notebooks", directory / "notebooks")
    shutil.copytree(
        ROOT / "results", directory / "notebooks/results", ignore=shutil.ignore_patterns(".*", "quick")
    )
    return directory


def run_nbval(directory, profile, notebooks):
    environment = {name: value for name, value in os.environ.items() if name != "BANDITLIB_DATA"}
    environment["BANDITLIB_FIGURES"] = str(directory / "figures" / profile)
    command = [sys.executable, "-m", "pytest", "-q", "--nbval", "--nbval-current-env", "--color=no"]
    command += [f"notebooks/{path.name}" for path in notebooks]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def find_changed_tables(directory):
    """The names of the redrawn tables that are not as committed. The last digit may vary by machine."""
    names = []
    for path in sorted(directory.glob("figures/*/*.csv")):
        try:
            committed = pd.read_csv(ROOT / path.relative_to(directory))
            pd.testing.assert_frame_equal(pd.read_csv(path), committed, rtol=2e-5, atol=1e-9)
        except (AssertionError, FileNotFoundError):
            names.append(path.name)
    return names


@pytest.mark.parametrize("profile", ["cpu", "full"])
def test_redrawn_outputs_and_tables_match_the_committed_ones(profile, tmp_path):
    selected = [path for path in NOTEBOOKS if parameters(path).get("profile", "cpu") == profile]
    result = run_nbval(copy_notebooks(tmp_path), profile, selected)
    assert result.returncode == 0, result.stdout
    redrawn, committed = (
        {path.name for path in root.glob(f"figures/{profile}/*")} for root in (tmp_path, ROOT)
    )
    assert redrawn <= committed and any(name.endswith(".csv") for name in redrawn)
    assert find_changed_tables(tmp_path) == []


def test_one_changed_run_fails_both_checks(tmp_path):
    store = Store(copy_notebooks(tmp_path) / "notebooks/results/full")
    (record,) = store.find([get_profile("full").run("fpl", 0.2)])
    store.save(replace(record, arrays=record.arrays | {"entropy": record.arrays["entropy"][::-1]}))
    result = run_nbval(tmp_path, "full", ROOT.glob("notebooks/04_*.ipynb"))
    assert result.returncode == 1 and "mismatch 'text/markdown'" in result.stdout
    assert find_changed_tables(tmp_path)


def format_outputs(notebook):
    """The computed Markdown of `notebook`, and the titles of its figures."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
    return "\n".join(
        output.data.get("text/markdown") or output.metadata.get("image/png", {}).get("alt", "")
        for output in outputs
    )


def render_text(name, tmp_path, **changes):
    return format_outputs(execute(name, changes, tmp_path / "out.ipynb", cwd=tmp_path))


def read_notebook(number):
    (path,) = ROOT.glob(f"notebooks/{number}_*.ipynb")
    return nbformat.read(path, as_version=4)


def test_training_text_follows_parameters_and_saves_no_figure(tmp_path):
    text = render_text("02", tmp_path, profile="cpu", noise=0.2, noises=[0.2], seeds=[0], pressure=7)
    assert "At 20% noise" in text and "40% noise" not in text and "nan" not in text
    assert "1 of 5 runs are not stored" in text and "`train = True`" in text
    assert "holds" not in text and "**Yes" not in text, "one seed gives no interval"
    (fpl_title,) = [line for line in text.splitlines() if "FPL with" in line]  # Figure 1 has no FPL curve
    assert "digits" in fpl_title and "pressure 7, shape 2.22, cap 1.28" in fpl_title
    assert [path.name for path in tmp_path.iterdir()] == ["out.ipynb"]


def test_selection_coverage_follows_pressure(tmp_path):
    job = get_profile("cpu").run("fpl", 0.5, options={"pressure": 40})
    (record,) = Store(ROOT / "results/cpu").find([job])
    coverage = 100 * np.mean(record.arrays["late_draws"] > 0)
    text = render_text("03", tmp_path, profile="cpu", noise=0.5, seeds=[0], pressure=40)
    assert re.search(rf"\*\*FPL .* It covers {coverage:.0f}% of the examples", text)
    assert re.findall(r"\| FPL +\| (\d+%) +\| +([\d.]+)", text) == [("50%", f"{coverage:.1f}")]
    assert "on clean labels" not in text, "the clean runs have another pressure"


def test_negligible_entropy_decline_does_not_hold(tmp_path):
    store = Store(tmp_path / "results/cpu")
    for record in Store(ROOT / "results/cpu").find(get_profile("cpu").grid(["fpl"], [0.2])):
        is_late = np.arange(200) >= 100
        entropies = {"histogram_entropy": 4 - 0.07 * is_late, "draw_entropy": 8 - 0.7 * is_late}
        store.save(replace(record, arrays=record.arrays | entropies))
    text = render_text("04", tmp_path, profile="cpu", results=str(tmp_path / "results"))
    assert re.search(r"histogram falls.* 0\.070 .*\| does not hold", text)
    assert re.search(r"selection counts falls.* 0\.700 .*\| holds", text)


def test_sensitivity_text_introduces_no_table_without_runs(tmp_path):
    text = render_text("05", tmp_path, noise=0.4)
    assert "No run with these values is stored at 40% noise" in text and "The table" not in text
    assert "**Sensitivity:** undecided" in text


def test_correction_answer_names_no_winner_on_insignificant_gains():
    answer = format_outputs(nbformat.v4.new_notebook(cells=read_notebook("07").cells[-1:]))
    assert "No strategy is significantly better" in answer and "The original network" in answer


@pytest.mark.parametrize("number", [path.name[:2] for path in NOTEBOOKS])
def test_notebook_cites_its_paper_and_ends_with_a_computed_answer(number):
    cells = read_notebook(number).cells
    texts = [cell.source for cell in cells if cell.cell_type == "markdown"]
    urls = re.findall(r"url: (\S+)", (ROOT / "CITATION.cff").read_text("utf-8"))
    assert any(f"]({url})" in texts[0] for url in urls) and "**Parameters.**" in texts[0]
    assert texts[-1].endswith("## Answer") and "text/markdown" in cells[-1].outputs[-1].data
    if mentions := [text for text in texts if "pressure" in text]:
        assert "normalised step size" in mentions[0]
    assert not re.search(r"^#.*CIFAR", "\n".join(texts), re.MULTILINE), "the data set depends on the profile"


@pytest.mark.parametrize("number", ["02", "03", "04", "05", "06", "07", "09"])
def test_profiles_in_parameter_comment_have_stored_runs(number):
    (comment,) = re.findall(r"^profile = .*#(.*)", read_notebook(number).cells[1].source, re.MULTILINE)
    offered = set(re.findall(r"\w+", comment)) & set(PROFILES)
    assert offered and "quick" not in offered, "git ignores results/quick"
    assert all(any(ROOT.glob(f"results/{profile}/*/*.npz")) for profile in offered)


# Makes torch, MKL, OpenBLAS and NumPy round as they do on a processor without AVX2 or FMA.
BASELINE_PROCESSOR = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "OPENBLAS_CORETYPE": "Nehalem",
    "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="BASELINE_PROCESSOR names x86 instruction sets")
@pytest.mark.parametrize(("number", "last_call"), [("02", "FPLSampler("), ("07", ".tell("), ("08", ".ask(")])
def test_live_outputs_do_not_depend_on_the_instruction_set(number, last_call, tmp_path, monkeypatch):
    notebook, path = read_notebook(number), tmp_path / "live.ipynb"
    last_index = max(index for index, cell in enumerate(notebook.cells) if last_call in cell.source)
    del notebook.cells[last_index + 1 :]
    nbformat.write(notebook, path)
    native = execute(path, {}, tmp_path / "native.ipynb", cwd=tmp_path)
    shutil.rmtree(tmp_path / "audit", ignore_errors=True)  # so that notebook 08 reuses nothing
    for name, value in BASELINE_PROCESSOR.items():
        monkeypatch.setenv(name, value)
    baseline = execute(path, {}, tmp_path / "baseline.ipynb", cwd=tmp_path)
    assert [a.id for a, b in zip(native.cells, baseline.cells, strict=True) if a != b] == []


def test_claims_that_pool_noise_levels_leave_out_a_seed_that_lacks_some(tmp_path):
    setup, store = get_profile("cpu"), Store(tmp_path / "results/cpu")
    jobs = setup.grid(noises=[0.2, 0.4], seeds=[0]) + setup.grid(noises=[0.4], seeds=[1, 2])
    for record in Store(ROOT / "results/cpu").find(jobs):
        store.save(record)
    changes = {"profile": "cpu", "results": str(tmp_path / "results")}
    execute("02", changes, tmp_path / "out.ipynb", cwd=tmp_path, figures=tmp_path)
    claims = pd.read_csv(tmp_path / "claims.csv", index_col="Claim")
    pooled = claims.filter(regex="best epoch|smoothest|widens", axis=0)
    assert pooled["Runs"].tolist() == ["cpu; 20, 40% noise; 1 seed"] * 4
    assert set(pooled["Result"]) == {"not enough evidence"}


def test_without_runs_a_notebook_stops_and_reports_no_result(tmp_path):
    with pytest.raises(NoRunsError):
        render_text("04", tmp_path, profile="quick", results=str(tmp_path))


# These source digests equal those of commits 93ac3733fae8 and e758515c6c59. The files were copied into an
# older checkout for training, so their records say "dirty".
COMMITTED_SOURCE_DIGESTS = {"fa77b2b865bf", "b917c0bb0935"}


def test_stored_runs_came_from_committed_code_and_fit_the_repository():
    stores = [Store(directory) for directory in ROOT.glob("results/*") if directory.name != "quick"]
    dirty = [record for store in stores for record in store.records() if record.provenance["dirty"]]
    assert not [
        record.name for record in dirty if record.provenance["source"] not in COMMITTED_SOURCE_DIGESTS
    ]
    files = [path for name in ("results", "figures", "notebooks") for path in (ROOT / name).rglob("*.*")]
    tracked = [
        p for p in files if not re.search(r"/(quick|audit|\.\w+)/|figures/.*ipynb", str(p.relative_to(ROOT)))
    ]
    assert sum(path.stat().st_size for path in tracked) < 38 * 2**20


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_parameter_is_read_and_no_machine_path_is_committed(path):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    (settings,) = [cell for cell in code if "parameters" in cell.metadata.get("tags", [])]
    rest = "\n".join(cell.source for cell in code if cell is not settings)
    words = set(re.findall(r"\w+", rest))
    assert [name for name in parameters(path) if name not in words] == []
    assert all(cell.execution_count for cell in code), "commit the notebook executed"
    assert set(notebook.metadata) == {"kernelspec", "language_info"}
    assert not re.search(rf"ipykernel_\d|site-packages|{re.escape(str(ROOT))}/", path.read_text("utf-8"))


def test_the_paper_profile_is_drawn_from_one_noise_rate_and_one_seed(tmp_path):
    """The `cpu` profile's arrays stand in for DenseNet-40's."""
    store, jobs = Store(tmp_path / "results/paper"), get_profile("paper").grid(noises=[0.4], seeds=[0])
    records = Store(ROOT / "results/cpu").find(
        get_profile("cpu").grid(get_profile("paper").methods, [0.4], [0])
    )
    for job, record in zip(jobs, records, strict=True):
        arrays = {name: np.tile(a, 5) if len(a) == 10_000 else a for name, a in record.arrays.items()}
        store.save(replace(record, settings=job.settings, arrays=arrays))
    command = ["reproduce", "--profile", "paper", "--no-train", "--out", str(tmp_path), "--jobs", "1"]
    assert main(command) == 0
    figures = tmp_path / "figures/paper"
    assert {f"figure{number}.png" for number in range(1, 5)} <= {path.name for path in figures.iterdir()}
    table = pd.read_csv(figures / "figure2_table.csv").query("Source == 'paper' and Epoch == 'last'")
    errors = {record.settings["method"]: record.arrays["test_error"][-1] for record in records}
    expected = [errors[name.lower().replace(" ", "_")] for name in table["Method"]]
    assert len(expected) == len(records)
    assert table["40%"].astype(float).tolist() == pytest.approx(expected, abs=0.06)
