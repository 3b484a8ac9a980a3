"""What the commands that write a dataset share: their common arguments and their summary."""

import argparse
import gc
import inspect
import sys
from collections.abc import Callable
from pathlib import Path

from nnunet_lungext.datasets.cases import Conversion

_FAILURES_SHOWN = 20


def add_converter(
    subparsers: argparse._SubParsersAction, name: str, summary: str, convert: Callable[..., Conversion]
) -> argparse.ArgumentParser:
    """Adds `lungext convert NAME SOURCE [-d ID] [--overwrite]`, and returns its parser for further options.

    Each option that the user gives is passed to `convert` as the keyword of that name, so defaults stand only there.
    """
    parser = subparsers.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
    parser.add_argument(
        "source", type=Path, metavar="SOURCE", help="a folder, or a download's archive; it is only read"
    )
    add_destination(parser, convert)
    return parser


def add_destination(parser: argparse.ArgumentParser, convert: Callable[..., Conversion]) -> None:
    """Adds `-d` and `--overwrite`, and makes `convert` the function that `run_converter` calls."""
    default_id = inspect.signature(convert).parameters["dataset_id"].default
    required = default_id is inspect.Parameter.empty
    summary = "the ID of the dataset to write" + ("" if required else f" (default: {default_id})")
    parser.add_argument("-d", dest="dataset_id", type=int, metavar="ID", required=required, help=summary)
    parser.add_argument("--overwrite", action="store_true", help="replace the dataset that has this ID")
    parser.set_defaults(convert=convert)


def run_converter(arguments: argparse.Namespace) -> int:
    """Calls the chosen converter and prints its summary. Returns 1 if a case failed, though the rest is written."""
    # Spares every worker, and the exit, a search for garbage among all that was imported.
    gc.freeze()
    options = vars(arguments).copy()
    conversion = options.pop("convert")(**options)
    print(
        f"Wrote {conversion.folder}: {len(conversion.labelled)} labelled, {len(conversion.unlabelled)} unlabelled and "
        f"{len(conversion.test)} test cases; folds: {conversion.folds}."
    )
    for note in conversion.notes:
        print(note)
    if conversion.skipped:
        print(f"Skipped: {len(conversion.skipped)}, of which {len(conversion.failed)} failed. See skipped.csv there.")
    # skipped.csv omits the names that may identify a patient, so all of those are printed.
    withheld = [skipped for skipped in conversion.failed[_FAILURES_SHOWN:] if skipped.may_identify]
    for skipped in conversion.failed[:_FAILURES_SHOWN] + withheld:
        print(f"lungext: skipped {skipped.case}: {skipped.reason}", file=sys.stderr)
    if conversion.labelled:
        dataset_id = int(conversion.folder.name.removeprefix("Dataset")[:3])
        print(f"Look at contact_sheets/. Next: nnUNetv2_plan_and_preprocess -d {dataset_id} --verify_dataset_integrity")
    return 1 if conversion.failed else 0
