"""Execute the notebooks through papermill, without machine-specific metadata or timestamps."""

import ast
import json
import logging
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode
from traitlets import Unicode
from traitlets.config import Config

from banditlib.errors import InputError
from banditlib.experiments.paths import get_bundled_directory
from banditlib.experiments.store import NoRunsError
from banditlib.files import atomic_write

DIRECTORY = get_bundled_directory("notebooks")
# A redraw uses these, whatever a reader has saved. `python -m banditlib.notebooks` updates the file.
PUBLISHED_PARAMETERS_PATH = Path(__file__).with_name("published_parameters.json")
_WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
# JupyterLab saves the view's state in these fields. Deriving them from tags keeps it out of the diff.
_METADATA_BY_TAG: dict[str, dict[str, Any]] = {
    "hide-input": {"jupyter": {"source_hidden": True}},
    "scroll-output": {"scrolled": True},
}
_KERNEL_OPTIONS = [
    "--HistoryManager.enabled=False",
    "--InteractiveShell.colors=nocolor",
    "--IPKernelApp.code_to_run=import gc; gc.set_threshold(200_000)",  # plotting allocates many objects
    "--IPKernelApp.log_level=CRITICAL",  # shutting down interrupts the kernel, which it may log as an error
]


class NotebookError(RuntimeError):
    """A cell failed. The message names the notebook and contains the cell's traceback."""


class IsolatedKernelManager(AsyncKernelManager):
    """Ignores the user's kernel specs, so "python3" is ipykernel on the running interpreter."""

    figures = Unicode(config=True)

    def __init__(self, **options: Any) -> None:
        if os.name == "posix":
            # Unix sockets cannot conflict as ports can. TMPDIR may be too long for them.
            options |= {"transport": "ipc", "ip": f"/tmp/banditlib-{uuid.uuid4().hex[:8]}"}
        super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        await super().start_kernel(**options | {"env": os.environ | {"BANDITLIB_FIGURES": self.figures}})


def find_notebook(name: str | Path) -> Path:
    """The path of a notebook, from its name, a prefix of it ("02"), or a `Path` to any notebook."""
    paths = [name] if isinstance(name, Path) else [*DIRECTORY.glob(f"{name.removesuffix('.ipynb')}*.ipynb")]
    if len(paths) != 1 or not paths[0].is_file():
        choices = ", ".join(path.stem for path in sorted(DIRECTORY.glob("*.ipynb")))
        raise InputError(f"{name} must match exactly one notebook; there are {choices}")
    return paths[0]


def execute(
    name: str | Path,
    changes: Mapping[str, Any],
    output: Path | str,
    cwd: Path | str | None = None,
    figures: Path | None = None,
    parameter_code: str | None = None,
) -> NotebookNode:
    """Run a notebook in `cwd` (default: the working directory) and write the result to the file `output`.

    `parameter_code` replaces its parameters cell, and `changes` override single parameters. Its figures and
    tables are saved if `figures` names a directory. If a cell fails, nothing is written: an `InputError` is
    raised again, and any other exception as `NotebookError`.
    """
    source = find_notebook(name)
    notebook = nbformat.read(source, as_version=4)
    notebook.cells = [cell for cell in notebook.cells if "injected-parameters" not in _get_tags(cell)]
    if parameter_code is not None:
        if not (cells := _get_parameter_cells(notebook)):
            raise InputError(f"{source.name} has no cell with the tag 'parameters'")
        for cell in cells:  # a copy of the cell has the tag too
            cell.source = parameter_code
    defaults = parse_parameters("\n".join(cell.source for cell in _get_parameter_cells(notebook)))
    if unknown := sorted(changes.keys() - defaults.keys()):
        raise InputError(
            f"{source.name} has no parameter {unknown[0]}; it has {', '.join(defaults) or 'none'}"
        )
    notebook.metadata = nbformat.from_dict(_METADATA | {"papermill": {}})
    for cell in notebook.cells:
        cell.metadata = nbformat.from_dict({"tags": _get_tags(cell), "papermill": {}})
    logging.getLogger("papermill").setLevel(logging.ERROR)
    try:
        notebook = papermill.execute_notebook(
            notebook,
            None,
            {key: os.fspath(value) if isinstance(value, Path) else value for key, value in changes.items()},
            cwd=cwd and os.fspath(cwd),
            progress_bar=False,
            kernel_manager_class=IsolatedKernelManager,
            config=Config(IsolatedKernelManager={"figures": os.fspath(figures or "")}),
            extra_arguments=_KERNEL_OPTIONS,
        )
    except DeadKernelError:
        raise NotebookError(f"{source.name} failed: its kernel died, perhaps for lack of memory") from None
    except papermill.PapermillExecutionError as error:
        for exception_type in (InputError, NoRunsError):
            if error.ename == exception_type.__name__:
                raise exception_type(error.evalue) from None
        raise _make_error(source, error.exec_count, vars(error)) from None
    for cell in notebook.cells:  # papermill treats sys.exit() as success
        for result in cell.get("outputs", []):
            if result.get("ename") == "SystemExit":
                raise _make_error(source, cell.execution_count, result)
    _normalize_notebook(notebook)
    with atomic_write(Path(output)) as file:
        file.write(f"{nbformat.writes(notebook)}\n".encode())
    return notebook


def read_parameter_code(source: Path) -> str:
    """The code of a notebook's parameters cell, without comments or formatting if it is valid Python."""
    code = "\n".join(cell.source for cell in _get_parameter_cells(nbformat.read(source, as_version=4)))
    try:
        return ast.unparse(ast.parse(code))
    except SyntaxError:
        return code


def parse_parameters(code: str) -> dict[str, Any]:
    """The names that `code` assigns. Only constants have their value; the others are None."""
    assignments = [node for node in ast.parse(code).body if isinstance(node, ast.Assign)]
    return {
        ast.unparse(target): node.value.value if isinstance(node.value, ast.Constant) else None
        for node in assignments
        for target in node.targets
    }


def parameters(source: Path) -> dict[str, Any]:
    """`parse_parameters` for a notebook's parameters cell."""
    return parse_parameters(read_parameter_code(source))


def load_published_parameters() -> dict[str, str]:
    """The `read_parameter_code` of each notebook as published, by file name."""
    lines_by_name = json.loads(PUBLISHED_PARAMETERS_PATH.read_bytes())
    return {name: "\n".join(lines) for name, lines in lines_by_name.items()}


def save_published_parameters() -> None:
    """Make the notebooks' current parameters the published ones."""
    sources = sorted(DIRECTORY.glob("0[0-9]_*.ipynb"))
    lines_by_name = {source.name: read_parameter_code(source).splitlines() for source in sources}
    PUBLISHED_PARAMETERS_PATH.write_text(json.dumps(lines_by_name, indent=2) + "\n")


def _get_parameter_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if "parameters" in _get_tags(cell)]


def _make_error(source: Path, cell_number: int, error: Mapping[str, Any]) -> NotebookError:
    summary = f"{source.name} failed in cell {cell_number}: {error['ename']}: {error['evalue']}"
    return NotebookError("\n".join([summary, *error["traceback"]]))


def _get_tags(cell: NotebookNode) -> list[str]:
    return cell.metadata.get("tags", [])


def normalize_before_save(model: dict[str, Any], **_: Any) -> None:
    """JupyterLab's `pre_save_hook`, which removes machine-specific metadata and outputs."""
    if model["type"] == "notebook":
        model["content"] = nbformat.from_dict(model["content"])
        _normalize_notebook(model["content"])


def _normalize_notebook(notebook: NotebookNode) -> None:
    notebook.metadata = nbformat.from_dict(_METADATA)
    for cell in notebook.cells:
        tags = _get_tags(cell)
        cell.metadata = nbformat.from_dict({"tags": tags} if tags else {})
        for tag in tags:
            cell.metadata.update(_METADATA_BY_TAG.get(tag, {}))
        if "injected-parameters" in tags:
            cell.id = "injected-parameters"
        if cell.cell_type == "code":
            # A widget has a random id, and works only as long as its kernel runs.
            cell.outputs = _join_streams(
                [out for out in cell.outputs if _WIDGET_MIME_TYPE not in out.get("data", {})]
            )


def _join_streams(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """Merge consecutive stream outputs, whose boundaries depend on timing."""
    joined: list[NotebookNode] = []
    for output in outputs:
        if output.output_type == "stream" and joined and joined[-1].get("name") == output.name:
            joined[-1].text += output.text
        else:
            joined.append(output)
    return joined


if __name__ == "__main__":
    save_published_parameters()
