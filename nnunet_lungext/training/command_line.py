"""The flags of `nnUNetv2_train`. nnU-Net acts on them outside the trainer, where a mistake ends in a traceback."""

import argparse
import sys
from pathlib import Path

from nnunet_lungext import compat
from nnunet_lungext.checkpoint_files import FINAL, find_checkpoint
from nnunet_lungext.errors import LungextError


def train_flags() -> argparse.Namespace:
    """In any other program, none is set."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-pretrained_weights", type=Path)
    # Or it would pass for an abbreviation of the above.
    parser.add_argument("-p")
    parser.add_argument("--c", action="store_true")
    parser.add_argument("--val", action="store_true")
    parser.add_argument("--val_best", action="store_true")
    is_train = Path(sys.argv[0]).stem in ("nnUNetv2_train", "run_training")
    return parser.parse_known_args(sys.argv[1:] if is_train else [])[0]


def refuse_conflicting_flags(fold_folder: Path) -> None:
    flags = train_flags()
    if flags.c and flags.pretrained_weights:
        raise LungextError("Start with -pretrained_weights alone, and continue with --c alone.")
    if flags.c and flags.val:
        raise LungextError("Give only one of --c and --val. On a finished fold, both only validate.")
    requires_final = compat.requires_final_checkpoint(val=flags.val, val_best=flags.val_best)
    if requires_final and not find_checkpoint(fold_folder / FINAL):
        raise LungextError(f"{fold_folder} has not finished its training. Write --c in place of --val.")
