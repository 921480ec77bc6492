"""The `banditlib` command. The subcommands are imported lazily, so that `--help` is instant."""

import argparse
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from banditlib.audit import command as audit_command
from banditlib.errors import InputError
lazy from banditlib.experiments.store import read_record
lazy from banditlib.experiments.verify import verify
lazy from banditlib.reproduce import reproduce

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        options = _make_parser().parse_args(arguments)
        options.command_line = shlex.join(["banditlib", *arguments])
        return options.handler(options) or 0
    except (InputError, OSError) as error:
        print("banditlib:", *str(error).split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nbanditlib: interrupted", file=sys.stderr)
        return 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="banditlib", description="Learning from noisy labels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser(
        "reproduce",
        help="train the papers' experiments and draw their figures",
        description="Train a profile's missing runs, then execute the notebooks. Without --profile: train "
        "the quick profile from scratch, and redraw every other profile that has stored runs.",
    )
    _add_reproduce_arguments(command)
    command.set_defaults(handler=lambda options: reproduce(options))  # the bare name would import it now

    command = commands.add_parser("verify", help="retrain one stored run and check it against its record")
    command.add_argument("record", type=Path, metavar="RECORD", help="an .npz file under results/<profile>/")
    command.set_defaults(handler=_verify_record)

    command = commands.add_parser("audit", help="find label errors in your own data")
    audit_command.add_arguments(command)
    command.set_defaults(handler=audit_command.run_audit)
    return parser


def _add_reproduce_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--profile", metavar="NAME", help="quick, cpu, full, densenet or paper (for GPUs)")
    add(
        "--out", type=Path, metavar="DIR", help="contains results/ and figures/ (default: the checkout, or .)"
    )
    add(
        "--jobs",
        type=_parse_count,
        metavar="N",
        help="concurrent runs or notebooks (default: one per GPU or core)",
    )
    add("--scheduler", metavar="ADDRESS", help="train on the workers of this Dask scheduler")
    add(
        "--time-limit",
        type=_parse_duration,
        metavar="TIME",
        help="checkpoint and stop after 90s, 30m, 4h, ...",
    )
    add("--no-draw", action="store_true", help="only train")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--no-train", action="store_true", help="only redraw the stored runs")
    mode.add_argument("--fresh", action="store_true", help="train stored runs again, too")
    subset = parser.add_argument_group("filters on the runs to train (each takes one or more values)")
    for option, example in [
        ("experiment", "an experiment's name, as listed before training"),
        ("method", "such as uniform or fpl"),
        ("noise", "a rate such as 0.4, or a name such as worse_label"),
        ("seed", "such as 0"),
    ]:
        subset.add_argument(f"--{option}", nargs="+", action="extend", metavar="VALUE", help=example)


def _parse_count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _parse_duration(text: str) -> float:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhd]?)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"expected a duration such as 90s, 30m or 4h, got {text!r}")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def _verify_record(options: argparse.Namespace) -> int:
    record = read_record(options.record)
    provenance = record.provenance
    duration = f"{provenance['seconds']:.0f} s on {provenance['hardware']}"
    print(f"Retraining {record.name}, which took {duration}.", flush=True)
    agrees, message = verify(record, progress=True)
    print(message)
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
