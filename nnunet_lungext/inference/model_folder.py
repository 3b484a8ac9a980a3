"""Finds a trained model, and checks its folder before nnU-Net loads it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnunet_lungext.checkpoint_files import find_checkpoint, open_checkpoint
from nnunet_lungext.errors import LungextError, UsageError, name_some
from nnunet_lungext.files import read_json
from nnunet_lungext.paths import dataset_folder, nnunet_root

Folds = int | str | Sequence[int | str] | None


def model_folder(
    dataset: int | str, configuration: str, trainer: str = "nnUNetTrainer", plans_name: str = "nnUNetPlans"
) -> Path:
    """Returns the folder in `nnUNet_results` that `nnUNetv2_train` wrote. `dataset` is an ID or a folder's name."""
    by_id = str(dataset).isdecimal()
    results = dataset_folder("nnUNet_results", int(dataset)) if by_id else nnunet_root("nnUNet_results") / str(dataset)
    folder = results / f"{trainer}__{plans_name}__{configuration}"
    if not folder.is_dir():
        found = name_some(sorted(path.name for path in results.glob("*__*__*"))) or "none"
        raise LungextError(f"There is no model {folder}. Check -d, -tr, -p and -c. This dataset has: {found}.")
    return folder


def chosen_folds(folder: Path, folds: Folds, checkpoint_name: str) -> list[str]:
    """Returns the folds to predict with. By default these are the numbered ones, or else `all`."""
    for name in ("plans.json", "dataset.json"):
        if not (folder / name).is_file():
            raise LungextError(f"{folder} has no {name}. Give a model's folder: the one that holds fold_0 or fold_all.")
        read_json(folder / name)
    present = sorted(path.name.removeprefix("fold_") for path in folder.glob("fold_*") if path.is_dir())
    if folds is None:
        folds = [fold for fold in present if fold.isdecimal()] or ["all"]
    given = [str(fold) for fold in ([folds] if isinstance(folds, int | str) else folds)]
    if not given or not all(fold == "all" or fold.isdecimal() for fold in given):
        raise UsageError(f"Folds are numbers or 'all', as in -f 0 1 2, not {given}.")
    chosen = [fold if fold == "all" else str(int(fold)) for fold in given]
    for fold in chosen:
        if not find_checkpoint(folder / f"fold_{fold}" / checkpoint_name):
            ready = [each for each in present if find_checkpoint(folder / f"fold_{each}" / checkpoint_name)]
            raise LungextError(
                f"{folder / f'fold_{fold}'} has no {checkpoint_name}. Finish that training, choose another checkpoint "
                f"with -chk, or choose folds with -f. Those that have it: {' '.join(ready) or 'none'}."
            )
    return chosen


def open_fold_checkpoint(model_directory: Path, fold: str, checkpoint_name: str) -> tuple[Path, dict[str, Any]]:
    """Returns the path and the verified content of a checkpoint of one of the `chosen_folds`, in either format."""
    named = model_directory / f"fold_{fold}" / checkpoint_name
    path = find_checkpoint(named) or named
    checkpoint = open_checkpoint(path)
    if not {"trainer_name", "init_args"} <= checkpoint.keys():
        raise LungextError(f"{path} is not a checkpoint of nnU-Net v2. Choose another with -chk.")
    return path, checkpoint
