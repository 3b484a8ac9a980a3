"""`lungext export MODEL_FOLDER -o OUT`."""

import argparse
import shlex
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL_FOLDER", type=Path, help="TRAINER__PLANS__CONFIGURATION in the results")
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, required=True, help="a new folder")
    parser.add_argument("-f", dest="folds", metavar="FOLD", nargs="+", help="default: the numbered ones, or else all")
    parser.add_argument("-chk", dest="checkpoint", metavar="FILE", help="default: checkpoint_final, in either format")


def run(arguments: argparse.Namespace) -> int:
    # Imported here, since it loads torch and --help should not.
    from nnunet_lungext.checkpoint_files import FINAL
    from nnunet_lungext.export import export_model

    checkpoint = arguments.checkpoint or FINAL
    folds = export_model(arguments.model, arguments.output, folds=arguments.folds, checkpoint=checkpoint)
    command = ["nnUNetv2_predict_from_modelfolder", "-m", str(arguments.output), "-f", *folds, "-i", "IN", "-o", "OUT"]
    print(f"Stock nnU-Net can now predict with it:\n  {shlex.join(command)}")
    return 0
