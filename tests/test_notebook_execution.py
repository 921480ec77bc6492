import json
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from banditlib.errors import InputError
from banditlib.notebooks import NotebookError, execute, normalize_before_save


def write_notebook(path, code):
    cells = [new_code_cell('text = ""', metadata={"tags": ["parameters"]}), new_code_cell(code)]
    nbformat.write(new_notebook(cells=cells), path)
    return path


def test_execution_escapes_parameters_ignores_user_kernels_and_is_idempotent(tmp_path, monkeypatch):
    kernel = tmp_path / "jupyter/kernels/python3"
    kernel.mkdir(parents=True)
    (kernel / "kernel.json").write_text('{"argv": ["false"], "display_name": "broken", "language": "python"}')
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    directory = tmp_path / "a {directory} with spaces"
    directory.mkdir()
    code = "import json, sys; json.dump([text, sys.executable], open('observed.json', 'w')); print(1)"
    path = write_notebook(directory / "n.ipynb", code)
    text = "<script>\"'; 1/0 #\n=1+1 {text} \\ é"

    execute(path, {"text": text}, path, cwd=directory)
    first = path.read_text()
    execute(path, {"text": text}, path, cwd=directory)

    assert json.loads((directory / "observed.json").read_text()) == [text, sys.executable]
    assert path.read_text() == first
    assert "papermill" not in first and str(tmp_path) not in first


def test_figures_argument_overrides_the_environment(tmp_path, monkeypatch):
    (long_path := tmp_path / ("t" * 120)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long_path))
    monkeypatch.setattr("tempfile.tempdir", str(long_path))
    monkeypatch.setenv("BANDITLIB_FIGURES", "inherited")
    path = write_notebook(tmp_path / "n.ipynb", "import os; print(os.environ['BANDITLIB_FIGURES'])")
    for figures in (None, tmp_path):
        assert execute(path, {}, path, figures=figures).cells[-1].outputs[0].text == f"{figures or ''}\n"


def test_saving_derives_the_collapsed_state_from_tags():
    collapsed = {"jupyter": {"source_hidden": True}}
    cells = [new_code_cell(metadata={"tags": ["hide-input"]}), new_code_cell(metadata=collapsed)]
    model = {"type": "notebook", "content": new_notebook(cells=cells)}
    normalize_before_save(model)
    assert [cell.metadata for cell in model["content"].cells] == [{"tags": ["hide-input"], **collapsed}, {}]


def test_an_unknown_parameter_or_notebook_is_an_error(tmp_path):
    with pytest.raises(InputError, match="no parameter txet; it has text"):
        execute(write_notebook(tmp_path / "n.ipynb", "1"), {"txet": 1}, tmp_path / "out.ipynb")
    with pytest.raises(InputError, match="99"):
        execute("99", {}, tmp_path / "out.ipynb")


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("1 / 0", NotebookError, r"n\.ipynb failed in cell 2: ZeroDivisionError"),
        ("import banditlib; raise banditlib.InputError('no such column')", InputError, "^no such column$"),
        ("raise SystemExit(0)", NotebookError, r"n\.ipynb failed in cell 2: SystemExit"),
        ("import os; os._exit(1)", NotebookError, r"n\.ipynb failed: its kernel died"),
    ],
)
def test_failing_cell_raises_and_writes_nothing(tmp_path, code, error, message):
    with pytest.raises(error, match=message):
        execute(write_notebook(tmp_path / "n.ipynb", code), {}, tmp_path / "out.ipynb")
    assert not (tmp_path / "out.ipynb").exists()
