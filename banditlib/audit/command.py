"""`banditlib audit`: run an audit, and write a notebook that continues it."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from banditlib.errors import InputError, require_count
lazy from banditlib.audit.loading import Dataset, load
lazy from banditlib.audit.review import NOTEBOOK, REPORT, SUSPECTS
lazy from banditlib.audit.session import Audit
lazy from banditlib.data.noise import add_label_noise

_REPEATABLE = {
    "ignore": ("COLUMN", "exclude a column from the features and from every output file"),
    "categorical": ("COLUMN", "read a column as categories"),
    "text": ("COLUMN", "read a column as free text"),
    "unlabelled": ("NAME", "read this label as no label"),
    "keep": ("COLUMN", "use a column although it predicts the label implausibly well"),
}
_READ_OPTIONS = ("ignore", "categorical", "text", "unlabelled", "encoding", "delimiter", "decimal", "header")
_INTRODUCTION = """# Review the labels

Run all cells. In the panel, each answer is saved at once. Then run the last cell, which scores the labels
again and rewrites `corrected_labels.csv` and `report.html`.

`banditlib audit` never replaces this notebook once you have saved it."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "List the labels to review, in suspects.csv and report.html. Enter answers in suspects.csv and run "
        "it again for better suspects, a noise rate and corrected_labels.csv. Your data is never changed."
    )
    add = parser.add_argument
    add(
        "path", nargs="?", metavar="PATH", help="a table, or a directory of images (default: a demonstration)"
    )
    add("--label", action="append", metavar="COLUMN", help="the label's name or number, if it is unusual")
    add(
        "--out", default="audit", metavar="DIR", help="the directory for results and answers (default: audit)"
    )
    add("--corrections", metavar="FILE", help="a copy of suspects.csv with answers")
    for name, (metavar, meaning) in _REPEATABLE.items():
        add(f"--{name}", action="append", metavar=metavar, help=f"{meaning} (repeatable)")
    for name, metavar, meaning in [
        ("encoding", "CODEC", "the encoding of a text file, such as cp1252 (default: detected)"),
        ("delimiter", "CHAR", "the character between cells, or tab (default: detected)"),
        ("decimal", "CHAR", "the decimal mark, . or , (default: detected)"),
        ("group", "COLUMN", "rows with the same value stay in one fold (default: a repeated id)"),
        ("encoder", "NAME", "embeds images or text: a name on the hub, a directory, or none"),
    ]:
        add(f"--{name}", metavar=metavar, help=meaning)
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether a row names the columns (default: detected)",
    )
    add(
        "--assume-noise",
        action="store_const",
        const=True,
        help="some labels are known to be wrong: flag more",
    )
    add("--epochs", type=int, metavar="N", help="epochs of the network that large tables get")
    add("--seed", type=int, default=0, metavar="N", help="seeds the models and the spot checks (default: 0)")


def load_demonstration(seed: int) -> Dataset:
    """scikit-learn's digits, with 20% symmetric label noise."""
    data = load.load_dataset("digits")
    noisy = add_label_noise(data.labels, 0.2, seed=seed)
    return replace(
        data, labels=noisy.labels, notes=[f"Demonstration: {noisy.mask.sum():,} labels are flipped."]
    )


def run_audit(args: argparse.Namespace) -> int:
    require_count("--seed", args.seed, 0)
    require_count("--epochs", 1 if args.epochs is None else args.epochs)
    label, *others = args.label or [None]
    reading = _drop_none({"label": label} | {name: getattr(args, name) for name in _READ_OPTIONS})
    if others:
        raise InputError("--label is given more than once; audit one label, and --ignore the others")
    if args.path is None and reading:
        raise InputError(f"--{next(iter(reading))} needs a PATH")
    data = load_demonstration(args.seed) if args.path is None else load.load_dataset(args.path, **reading)
    options = {"corrections": args.corrections, "encoder": args.encoder, "groups": args.group}
    options = _drop_none(options | {"keep": args.keep, "assume_noise": args.assume_noise})
    audit = Audit(data, args.out, **options)
    audit.review.command, printed = args.command_line, audit.notes
    print(data.summary, *printed, sep="\n", flush=True)
    findings = audit.run(args.epochs, args.seed)
    new_notes = [note for note in audit.notes if note not in printed]
    print(*new_notes, *findings.notes, findings.summary, *filter(None, [findings.advice]), sep="\n")
    path, settings = Path(str(audit.out), NOTEBOOK), _format_settings(args, data, reading, options)
    lines = (json.dumps(line, ensure_ascii=False)[1:-1] for line in settings.splitlines())
    if not audit.review.is_edited(path):
        audit.review.write_file(path, _format_notebook(settings))
    elif not all(line in path.read_text("utf-8") for line in lines):
        print(f"{NOTEBOOK} is kept, with other settings than this run's. Rename it to get a new one.")
    print(f"Open {Path(args.out) / REPORT}, then answer in {SUSPECTS} or {NOTEBOOK}.")
    return 0


def _drop_none(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _format_settings(args: argparse.Namespace, data: Dataset, reading: dict, options: dict) -> str:
    """The code that repeats this run in the output directory, where Jupyter starts the notebook."""
    paths = {name: Path(options[name]).expanduser() for name in ("corrections", "encoder") if name in options}
    options = options | {name: str(path.resolve()) for name, path in paths.items() if path.exists()}
    reading_code, options_code = ("".join(f", {k}={v!r}" for k, v in d.items()) for d in (reading, options))
    loading = (
        f"\ndata = bl.load_dataset({str(data.path or args.path)!r}{reading_code})"
        if args.path
        else f"from {__name__} import load_demonstration\n\ndata = load_demonstration({args.seed})"
    )
    return (
        f"import banditlib as bl\n{loading}\naudit = bl.Audit(data, '.'{options_code})\n"
        f"findings = audit.run(epochs={args.epochs}, seed={args.seed})\n"
        "print(data.summary, *audit.notes, findings.summary, sep='\\n')"
    )


def _format_notebook(settings: str) -> bytes:
    code: dict[str, Any] = {"cell_type": "code", "metadata": {}, "execution_count": None, "outputs": []}
    cells = [
        {"id": "introduction", "cell_type": "markdown", "metadata": {}, "source": _INTRODUCTION},
        code | {"id": "settings", "source": settings},
        code | {"id": "panel", "source": "audit.panel()"},
        code | {"id": "rerun", "source": "findings = audit.run()\nprint(findings.summary, findings.advice)"},
    ]
    metadata = {"kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"}}
    notebook = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(notebook, indent=1).encode()
