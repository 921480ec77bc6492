import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from reviewing import Project, enter_answers, make_table, read_rows
from toy_jobs import ToyJob

from banditlib import notebooks, reproduce
from banditlib.cli import main
from banditlib.experiments import catalogue
from banditlib.experiments.grid import run_grid
from banditlib.experiments.store import Store

EXPERIMENTS = {
    "main": [
        ToyJob(seed, method, noise) for seed in (0, 1) for method in ("uniform", "fpl") for noise in (0, 0.4)
    ],
    "human": [ToyJob(0, "fpl", "worse_label"), ToyJob(0, "fpl", 0.4)],
}


@pytest.fixture
def drawn_profiles(monkeypatch, tmp_path):
    """ToyJob experiments, outside any checkout; lists the profiles that were drawn."""
    names = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reproduce, "CHECKOUT", None)
    monkeypatch.setattr(catalogue, "list_experiments", lambda profile: EXPERIMENTS)
    monkeypatch.setattr(reproduce, "_execute_notebooks", lambda profiles, *_: names.extend(profiles) or True)
    return names


def run_reproduce(options):
    return main(["reproduce", "--jobs", "1", *options.split()])


def test_by_default_quick_is_trained_afresh_and_stored_profiles_are_redrawn(drawn_profiles):
    for profile in ("quick", "cpu"):
        run_grid([ToyJob(value=7)], Store(f"results/{profile}"))
    assert run_reproduce("") == 0
    assert drawn_profiles == ["quick", "cpu"]
    assert [record.arrays["value"] for record in Store("results/quick").records()] == [1] * 9
    assert [record.arrays["value"] for record in Store("results/cpu").records()] == [7]


def test_plan_lists_runs_by_experiment_with_estimated_time(drawn_profiles, capsys):
    assert run_reproduce("--profile cpu") == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[:4]] == [
        "Profile cpu: 9 of 9 runs to train.",
        "main 8 runs, about 10.0 min each",
        "human 1 run, about 10.0 min each",
        "Estimated time: 90.0 min, 1 at a time.",
    ]


@pytest.mark.parametrize(
    ("filters", "count"),
    [
        ("--method fpl --seed 1", 2),
        ("--noise 0.40 worse_label", 5),
        ("--noise 0", 4),
        ("--experiment human", 2),
    ],
)
def test_filters_select_matching_runs(drawn_profiles, filters, count):
    assert run_reproduce(f"--profile paper --out output {filters}") == 0
    assert len(Store("output/results/paper").records()) == count


def test_runs_with_another_fingerprint_are_reported_and_can_be_redrawn(drawn_profiles, capsys):
    run_grid([ToyJob(local_fingerprint="bbb")], Store("results/cpu"))
    assert run_reproduce("--profile cpu --no-train") == 0
    assert run_reproduce("--profile cpu --time-limit 0") == 3
    assert "includes 1 stored for a different copy" in capsys.readouterr().out
    assert drawn_profiles == ["cpu"] and len(Store("results/cpu").records()) == 1


def test_a_failed_run_fails_the_command_after_the_rest_is_drawn(drawn_profiles, monkeypatch, capsys):
    monkeypatch.setattr(
        catalogue, "list_experiments", lambda _: {"main": [ToyJob(0, fault="diverge"), ToyJob(1)]}
    )
    assert run_reproduce("--profile cpu") == 1
    assert drawn_profiles == ["cpu"] and "1 failed: uniform-0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("reproduce --profile gpu", "one of quick, cpu, full, densenet, paper"),
        ("reproduce --noise 40", "which have: 0, 0.4, worse_label"),
        ("reproduce --experiment human --seed 1", "--seed 1 matches none"),
        ("reproduce --jobs 0", "positive integer"),
        ("reproduce --time-limit soon", "such as 90s"),
        ("reproduce --fresh --no-train", "not allowed"),
        ("reproduce --no-train --seed 0", "applies to training"),
        ("reproduce --no-train", "contains no runs"),
        ("reproduce --out notes.txt", "is a file"),
        ("reproduce --scheduler nonsense://x", "Dask"),
        ("verify absent.npz", "not a file"),
        ("verify notes.txt", "corrupt"),
        ("", "required"),
    ],
)
def test_invalid_input_prints_one_line(drawn_profiles, tmp_path, capsys, command, message):
    (tmp_path / "notes.txt").write_text("notes")
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_drawing_without_jupyter_fails_before_training(drawn_profiles, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(reproduce, "find_spec", lambda name: None)
    assert run_reproduce("--profile cpu") == 2
    assert "add --no-draw" in capsys.readouterr().err and not (tmp_path / "results").exists()


def write_notebook(path, parameter_code, code):
    cells = [new_code_cell(parameter_code, metadata={"tags": ["parameters"]}), new_code_cell(code)]
    path.parent.mkdir(exist_ok=True)
    nbformat.write(new_notebook(cells=cells), path)


@pytest.fixture
def notebook_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(notebooks, "DIRECTORY", tmp_path / "notebooks")
    monkeypatch.setattr(notebooks, "PUBLISHED_PARAMETERS_PATH", tmp_path / "published.json")
    return tmp_path / "notebooks"


def test_notebooks_receive_the_profile_and_failures_are_reported(notebook_directory, tmp_path, capsys):
    listing_code = "import os; print(os.listdir(f'{results}/{profile}/toy'))"
    write_notebook(notebook_directory / "02_a.ipynb", "profile = results = None", listing_code)
    write_notebook(notebook_directory / "03_b.ipynb", "profile = results = None", "1 / 0")
    notebooks.save_published_parameters()
    for profile in ("cpu", "paper"):  # a failure in the first must not keep the second from being drawn
        run_grid([ToyJob()], Store(tmp_path / "results" / profile))
    assert main(["reproduce", "--no-train", "--jobs", "2", "--out", str(tmp_path)]) == 1
    assert "paper: 03_b.ipynb failed" in capsys.readouterr().err
    assert "uniform-0" in (tmp_path / "figures/paper/02_a.ipynb").read_text()


PUBLISHED_CODE = 'profile = "cpu"\npressure = 10  # a comment\nresults = None'
FIGURE_CODE = """
import os, pathlib
pathlib.Path(os.environ["BANDITLIB_FIGURES"], "figure.txt").write_text(f"{profile} {pressure}")
"""


@pytest.mark.parametrize(
    ("saved_code", "is_edited"),
    [
        (PUBLISHED_CODE.replace("a comment", "another comment"), False),
        (PUBLISHED_CODE.replace("10", "40"), True),
        ('profile = "full"\npressure = [', True),
    ],
)
def test_redraw_uses_published_parameters_and_preserves_edits(
    notebook_directory, tmp_path, monkeypatch, capsys, saved_code, is_edited
):
    monkeypatch.setattr(reproduce, "CHECKOUT", tmp_path)
    run_grid([ToyJob()], Store(tmp_path / "results/cpu"))
    source = notebook_directory / "02_a.ipynb"
    write_notebook(source, PUBLISHED_CODE, FIGURE_CODE)
    notebooks.save_published_parameters()
    write_notebook(source, saved_code, FIGURE_CODE)
    write_notebook(notebook_directory / "02_a-Copy1.ipynb", PUBLISHED_CODE, "1 / 0")
    content = source.read_bytes()
    assert run_reproduce("--no-train") == 0
    assert (tmp_path / "figures/cpu/figure.txt").read_text() == "cpu 10"
    assert nbformat.read(source, as_version=4).cells[0].source == saved_code
    assert (source.read_bytes() == content) == is_edited
    assert ("published parameters" in capsys.readouterr().out) == is_edited


def test_published_parameters_match_the_notebooks():
    actual = {path.name: notebooks.read_parameter_code(path) for path in notebooks.DIRECTORY.glob("0*.ipynb")}
    assert actual == notebooks.load_published_parameters(), "run `python -m banditlib.notebooks`"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("data.csv --label kind", "no column 'kind'"),
        ("data.csv --label label --label x", "more than once"),
        ("missing.csv", "no such file"),
        ("data.csv --corrections missing.csv", "no such file"),
        ("data.csv --out data.csv", "is a file"),
        ("data.csv --epochs 0", "at least 1"),
        ("data.csv --decimal ;", "decimal=';'"),
        ("data.csv --delimiter tab", "single column"),
        ("data.csv --encoding latin-99", "unknown encoding"),
        ("data.csv --no-header", "the label's number"),
        ("--label kind", "--label needs a PATH"),
    ],
)
def test_invalid_audit_input_prints_one_line_and_writes_nothing(
    tmp_path, monkeypatch, capsys, options, message
):
    Project(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(["audit", *options.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and list(tmp_path.iterdir()) == [tmp_path / "data.csv"]


def test_audit_needs_no_kernel_and_writes_a_notebook_that_it_never_overwrites(tmp_path, monkeypatch, capsys):
    label, path, out = '"; raise SystemExit("{x} $y\\', tmp_path / "my {data} é'.csv", tmp_path / "{out} put"
    make_table(60).rename(columns={"label": label}).to_csv(path, index=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(notebooks, "execute")
    command = ["audit", path.name, "--label", label, "--out", out.name, "--ignore", "id"]
    assert main(command) == 0
    assert capsys.readouterr().out.startswith("60 examples in 3 classes: '<script>")
    assert "banditlib audit &#39;my {data}" in (out / "report.html").read_text("utf-8")
    notebook = nbformat.read(out / "audit.ipynb", as_version=4)
    nbformat.validate(notebook)
    enter_answers(out / "suspects.csv", {20: "plain"})
    with monkeypatch.context() as patch:
        patch.chdir(out)
        exec("\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code"), {})
    row = read_rows(out / "corrected_labels.csv")[20]
    assert row["corrected"] == "plain" and "id" not in row
    notebook.cells.append(new_code_cell("mine = 1"))
    nbformat.write(notebook, out / "audit.ipynb")
    content = (out / "audit.ipynb").read_bytes()
    for options, has_message in ([], False), (["--ignore", "x"], True):
        assert main([*command, *options]) == 0 and (out / "audit.ipynb").read_bytes() == content
        assert ("other settings" in capsys.readouterr().out) == has_message
