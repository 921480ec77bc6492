#!/usr/bin/env bash
# The slow checks, on the committed HEAD, in empty environments outside the checkout. Needs a package index.
#   tests/check_install.sh [clone] [wheel] [git] [conda]     (default: all four)
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset BANDITLIB_DATA PYTHONPATH
export BANDITLIB_CACHE=$work/cache

# The interpreter under any active virtual environment, so that nothing installed there can help.
base=$(python3 -c 'import sys; print(sys.base_prefix)')/bin
export PATH=$base:$PATH

timed() {
    local start=$SECONDS
    "$@"
    echo "== $((SECONDS - start)) s: ${*##*/}"
}

has_quick_figures() {
    local pattern
    for pattern in '*.png' '*.pdf' '*.csv' '07_*.ipynb'; do
        compgen -G "$1/figures/quick/$pattern" >/dev/null || { echo "no $pattern in $1/figures/quick" >&2 && exit 1; }
    done
}

check_clone() {
    git clone -q "$root" "a fresh clone"
    timed "a fresh clone/run_all.sh" --help >/dev/null
    timed "a fresh clone/run_all.sh"
    has_quick_figures "a fresh clone"
    timed "a fresh clone/run_all.sh" test
    git -C "a fresh clone" status --porcelain | tee changed
    [[ ! -s changed ]] || { echo "redrawing changed the checkout" >&2 && exit 1; }
}

use_package() {
    python3 -m venv env
    timed env/bin/pip install -q "$1"
    timed env/bin/banditlib reproduce
    has_quick_figures .
    env/bin/python -c "from sklearn.datasets import load_digits
load_digits(as_frame=True).frame.to_csv('my data.csv', index=False)"
    timed env/bin/banditlib audit "my data.csv" --label target --out audit
    test -s audit/suspects.csv
    test -s audit/report.html
    env/bin/python -c "import banditlib; assert len(banditlib.load_runs('full'))"
}

check_wheel() {
    git clone -q "$root" source
    python3 -m pip wheel -q --no-deps --wheel-dir dist ./source
    rm -rf source
    use_package dist/banditlib-*.whl
}

check_git() {
    use_package "git+file://${root// /%20}"
}

check_conda() {
    git clone -q "$root" source
    timed micromamba create -q -y -p "$PWD/env" -f source/environment.yml
    timed micromamba run -p "$PWD/env" source/run_all.sh test
    [[ ! -e source/.venv ]] || { echo "run_all.sh did not accept the conda environment" >&2 && exit 1; }
}

(($#)) || set -- clone wheel git conda
for check in "$@"; do
    mkdir "$work/$check"
    cd "$work/$check"
    "check_$check"
    cd "$work"
    rm -rf "$check" # each environment takes gigabytes
    echo "== $check: passed"
done
