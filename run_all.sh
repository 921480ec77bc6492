#!/usr/bin/env bash
# Set up what is missing, then:
#   ./run_all.sh            train the quick profile and redraw the stored ones
#   ./run_all.sh OPTIONS    the same as `banditlib reproduce OPTIONS` (see --help)
#   ./run_all.sh lab        open the notebooks in JupyterLab; further arguments go to it
#   ./run_all.sh test       ruff, mypy, pytest and nbval; further arguments go to pytest
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
extra=""
if [[ ${1-} == test ]]; then
    extra="test"
    shift
fi
for argument in "$@"; do
    if [[ -z $extra && $argument == --scheduler* ]]; then extra="dask"; fi
done

has_dependencies() {
    "$1" -P - "$root/pyproject.toml" ${extra:+"$extra"} >/dev/null 2>&1 <<'PYTHON'
import sys, tomllib
from importlib.metadata import version
from packaging.requirements import Requirement

with open(sys.argv[1], "rb") as file:
    project = tomllib.load(file)["project"]
extras = project["optional-dependencies"]
lines = project["dependencies"] + [line for name in sys.argv[2:] for line in extras[name]]
for requirement in map(Requirement, lines):
    if requirement.name == project["name"]:  # an extra that includes other extras
        lines += [line for name in requirement.extras for line in extras[name]]
    elif not requirement.specifier.contains(version(requirement.name), prereleases=True):
        sys.exit(1)
PYTHON
}

is_supported_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null
}

make_venv() {
    local base
    for base in python3 python3.15; do
        if is_supported_python "$base"; then
            "$base" -m venv "$root/.venv"
            return
        fi
    done
    echo "run_all.sh: needs Python 3.15 or newer on the PATH" >&2
    exit 2
}

# torchvision imports only beside the build of torch that it was made for.
if is_supported_python python3 && has_dependencies python3 && python3 -P -c 'import torchvision' 2>/dev/null; then
    python=python3
else
    python=$root/.venv/bin/python
    if [[ -x $python ]] && ! is_supported_python "$python"; then
        echo "run_all.sh: $root/.venv has a Python older than 3.15; delete that directory and run again" >&2
        exit 2
    fi
    if ! has_dependencies "$python"; then
        echo "Installing the dependencies into $root/.venv" >&2
        "$python" -m pip --version >/dev/null 2>&1 || make_venv
        (cd "$root" && "$python" -m pip install --disable-pip-version-check -e ".${extra:+[$extra]}" >&2)
    fi
fi

# Use this checkout's code, in workers and kernels too, even if another banditlib is installed.
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

if [[ ${1-} == lab ]]; then
    shift
    cd "$root"
    # This environment's kernel takes precedence over any "python3" that the user has registered.
    JUPYTER_PREFER_ENV_PATH=1 exec "$python" -m jupyterlab --LabApp.default_url=/lab/tree/notebooks \
        --FileContentsManager.pre_save_hook=banditlib.notebooks.normalize_before_save "$@"
fi
if [[ $extra == test ]]; then
    cd "$root"
    "$python" -m ruff check
    "$python" -m ruff format --check
    "$python" -m mypy
    # tests/test_committed_notebooks.py runs nbval.
    exec "$python" -m pytest -n auto --maxprocesses 4 --dist loadfile "$@"
fi
exec "$python" -P -m banditlib.cli reproduce "$@"
