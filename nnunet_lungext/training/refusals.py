"""What cannot be trained is refused at the start, with one message."""

import multiprocessing
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_lungext.errors import LungextError, name_some
from nnunet_lungext.files import read_json
from nnunet_lungext.paths import nnunet_root
from nnunet_lungext.planning.labelled_data import labelled_data_fault
from nnunet_lungext.planning.plan_keys import FEWEST_STAGES
from nnunet_lungext.settings import Settings
from nnunet_lungext.training.inventory import Inventory
from nnunet_lungext.training.ranks import Ranks
from nnunet_lungext.training.seen_data import SeenData

_NETWORKS = ("PlainConvUNet", "ResidualEncoderUNet")


class TrainingRefused(LungextError, SystemExit):
    """Ends `nnUNetv2_train`, which catches nothing, with its message, exit status 1 and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = f"lungext: {message}"


@contextmanager
def without_traceback() -> Iterator[None]:
    try:
        yield
    except (LungextError, OSError) as error:
        # Under -num_gpus, torch would catch an Exception, and print it with its traceback.
        if multiprocessing.parent_process():
            sys.exit(f"lungext: {error}")
        raise TrainingRefused(str(error)) from error


def refuse_unsupported(configuration: ConfigurationManager, device: torch.device) -> None:
    nnunet_root("nnUNet_results")
    if configuration.previous_stage_name:
        raise LungextError(
            "These trainers do not run the cascade, since unlabelled scans and PET have no earlier stage. "
            "Train 3d_fullres, 3d_lowres or 2d."
        )
    network = configuration.network_arch_class_name.rpartition(".")[2]
    if network not in _NETWORKS:
        raise LungextError(f"These trainers build on {' or '.join(_NETWORKS)}, but the plans name {network}.")
    if len(configuration.pool_op_kernel_sizes) < FEWEST_STAGES:
        raise LungextError(f"The planned network has fewer than {FEWEST_STAGES} stages. Choose a larger patch.")
    if device.type not in ("cpu", "cuda"):
        raise LungextError(f"These trainers run on CUDA or the CPU, not on {device.type}. Add -device cpu.")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise LungextError("Torch finds no CUDA device. Run `lungext doctor`, or add -device cpu.")


def reject_invalid_mirror_axes(configuration: ConfigurationManager, settings: Settings) -> None:
    axis_count = len(configuration.patch_size)
    if any(axis >= axis_count for axis in settings.mirror_axes or ()):
        raise LungextError(
            f"The setting 'mirror_axes' is {settings.mirror_axes}, but a patch has only the axes 0 to {axis_count - 1}."
        )


def refuse_too_many_ranks(ranks: Ranks, configuration: ConfigurationManager, settings: Settings) -> None:
    sizes = {"batch_size": configuration.batch_size, "unlabelled_batch_size": settings.unlabelled_batch_size}
    for name, size in sizes.items():
        if size is not None and size < ranks.count:
            raise LungextError(
                f"{ranks.count} processes cannot share a batch of {size}. Start fewer, or train a configuration with a "
                f"larger one: `lungext configure ID NAME --set {name}={ranks.count}`."
            )
    if ranks.device.type == "cuda" and ranks.on_this_machine > torch.cuda.device_count():
        raise LungextError(
            f"{ranks.on_this_machine} processes were started on a machine with {torch.cuda.device_count()} GPUs. "
            "Start one per GPU."
        )


def refuse_missing_data(
    plans: PlansManager, configuration: ConfigurationManager, name: str, fold: Any, cases: int
) -> None:
    dataset = Path(nnunet_root("nnUNet_preprocessed"), plans.dataset_name)
    if fault := labelled_data_fault(plans, configuration, cases):
        command = f"nnUNetv2_preprocess -d {int(plans.dataset_name[7:10])} -plans_name {plans.plans_name} -c {name}"
        raise LungextError(f"{fault} Run `{command}`.")
    splits = dataset / "splits_final.json"
    # For a fold past the last, nnU-Net would draw a split that pays no heed to patients.
    if fold != "all" and splits.is_file() and not 0 <= fold < (folds := len(read_json(splits))):
        raise LungextError(f"There is no fold {fold}: {splits} holds {folds}. Choose a lower one, or 'all'.")
    if fold != "all" and not splits.is_file() and cases < 5:
        raise LungextError(f"nnU-Net cannot split {cases} cases into five folds. Write {splits}, or train fold 'all'.")


def refuse_shared_patients(inventory: Inventory, fold: Any, training: set[str], validation: set[str]) -> None:
    if shared := training - set(inventory.trainable(training, validation)):
        raise LungextError(
            f"Fold {fold} would train on {name_some(sorted(shared))}, whose patients it is also validated or tested "
            "on. Keep each patient on one side in splits_final.json and cases.csv."
        )


def refuse_changed_split(checkpoint: Path, seen_data: SeenData, validation: Iterable[str]) -> None:
    if leaked := seen_data.find_cases(validation):
        raise LungextError(
            f"{checkpoint} was trained on {name_some(leaked)}, which this fold now validates on. Restore "
            "splits_final.json, or move the fold's folder away to start anew."
        )
