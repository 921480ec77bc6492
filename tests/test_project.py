"""Imports, packaging and run_all.sh."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]
NOTEBOOK_STACK = {"IPython", "ipykernel", "jupyter_client", "matplotlib", "nbformat", "papermill", "seaborn"}


def get_imported_modules(code, directory):
    script = f"{code}\nimport sys; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=directory, text=True)
    return set(output.splitlines()[-1].split())


def test_import_and_help_load_nothing_heavy_and_write_nothing(tmp_path):
    code = "import contextlib, banditlib.cli\n"
    code += "with contextlib.suppress(SystemExit): banditlib.cli.main(['reproduce', '--help'])"
    assert not get_imported_modules(code, tmp_path) & (NOTEBOOK_STACK | {"numpy", "torch"})
    assert not list(tmp_path.iterdir())


def test_training_on_the_grid_imports_no_jupyter_and_no_matplotlib(tmp_path):
    code = """
import banditlib.reproduce
from banditlib.experiments import grid, profiles
from banditlib.recipe import Recipe
job = profiles.PROFILES["quick"].run("trust", 0.4, recipe=Recipe(epochs=2))
assert grid.run_grid([job], grid.Store("results")).trained
"""
    modules = get_imported_modules(code, tmp_path)
    assert "banditlib.training" in modules and not modules & NOTEBOOK_STACK


def test_the_processes_that_start_notebooks_import_no_torch(tmp_path):
    modules = get_imported_modules("from banditlib import reproduce; reproduce.notebooks.DIRECTORY", tmp_path)
    assert "papermill" in modules and "torch" not in modules


def test_imports_follow_the_layers_and_have_no_cycle():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "2 kept" in result.stdout, result.stdout


def test_every_way_to_set_up_asks_for_the_same_python():
    version = (ROOT / ".python-version").read_text().strip()
    assert (
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"] == f">={version}"
    )
    assert f"python={version}" in yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    assert f"sys.version_info < ({version.replace('.', ', ')})" in (ROOT / "run_all.sh").read_text()


def test_what_training_loads_is_valid_in_python_3_12():
    code = "import sys, test_cuda, densenet, tune_kernels, banditlib.experiments.grid\n"
    code += "print(*(m.__file__ for n, m in sys.modules.items() if n.startswith('banditlib')), sep='\\n')"
    directories = os.pathsep.join(str(ROOT / name) for name in (".", "tests", "benchmarks"))
    files = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": directories}
    )
    assert b"training.py" in files
    for path in files.decode().splitlines():
        ast.parse(Path(path).read_text(), path, feature_version=(3, 12))


def test_run_all_keeps_an_environment_of_an_older_python(tmp_path):
    old = tmp_path / ".venv/bin"
    old.mkdir(parents=True)
    for name in ("python", "python3"):
        (old / name).symlink_to(shutil.which("false"))
    environment = os.environ | {"PATH": f"{old}{os.pathsep}{os.environ['PATH']}"}
    script = shutil.copy(ROOT / "run_all.sh", tmp_path)
    result = subprocess.run([script], env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and "delete that directory" in result.stderr and (old / "python").exists()


def test_run_all_uses_the_active_environment_and_its_own_checkout_from_any_directory(tmp_path):
    checkout = tmp_path / "a checkout"
    shutil.copytree(ROOT / "banditlib", checkout / "banditlib")
    for name in ("run_all.sh", "pyproject.toml"):
        shutil.copy(ROOT / name, checkout)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [checkout / "run_all.sh", "--no-train"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "PIP_NO_INDEX": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2 and f"{checkout / 'results'} contains no runs" in result.stderr
    assert not (checkout / ".venv").exists()
