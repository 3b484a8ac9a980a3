"""Chooses the subcommand. Each is a module here with `add_arguments(parser)` and `run(arguments) -> exit status`."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from nnunet_lungext.errors import LungextError, UsageError

COMMANDS = {
    "convert": "turn a download or a folder of scans into an nnU-Net dataset",
    "join": "join converted datasets into a new one",
    "check": "find what would spoil a run on a dataset",
    "configure": "add a configuration with its settings to a dataset's plans",
    "predict": "check scans and segment them, faster than nnUNetv2_predict",
    "evaluate": "measure predicted masks against the truth",
    "compare": "test whether evaluations differ by more than noise",
    "report": "write an HTML page with overlays and lesion tables",
    "export": "copy a model so that it predicts without this package",
    "doctor": "check the installation",
    "demo": "run everything on synthetic chest phantoms",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0 if all was done, 1 if something failed and 2 for wrong usage."""
    words = list(sys.argv[1:] if argv is None else argv)
    # OpenMP reads this when torch is imported. Its default, to spin, stalls all threads when one must share a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    parser = argparse.ArgumentParser(prog="lungext", description="Lung lesion segmentation on stock nnU-Net v2.")
    parser.add_argument("--version", action="version", version=version("nnunet_lungext"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        # Only the chosen command is imported, so that none pays for another's libraries.
        if words[:1] == [name]:
            command = importlib.import_module(f"nnunet_lungext.cli.{name}")
            command.add_arguments(subparser)
    arguments = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # File names may hold anything.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return command.run(arguments)
    except (LungextError, OSError) as error:
        print(f"lungext: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("lungext: interrupted", file=sys.stderr)
        return 1
