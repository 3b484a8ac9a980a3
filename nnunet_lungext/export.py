"""Exports a model whose network is nnU-Net's own, so that it predicts without this package."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_lungext import trainers
from nnunet_lungext.checkpoint_files import FINAL, get_lungext_state, write_checkpoint
from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import PARTIAL_PREFIX, read_json, write_json
from nnunet_lungext.inference.model_folder import Folds, chosen_folds, open_fold_checkpoint
from nnunet_lungext.redaction import redact_dataset_json
from nnunet_lungext.training.seen_data import SeenData

# With `trainer_name`, all that nnU-Net reads for prediction or as pretrained weights.
_KEPT = ("network_weights", "init_args", "inference_allowed_mirroring_axes")


def export_model(
    model_folder: str | Path,
    output: str | Path,
    *,
    folds: Folds = None,
    checkpoint: str = FINAL,
) -> list[str]:
    """Writes a model folder for `nnUNetv2_predict_from_modelfolder`. It appears whole or not at all.

    Args:
        model_folder: The folder `TRAINER__PLANS__CONFIGURATION` in nnU-Net's results.
        output: A folder that does not exist yet, or is empty.
        folds: By default the numbered ones, or else `all`.
        checkpoint: The file to take from each fold. The export names it `checkpoint_final`, in the installed
            nnU-Net's format.

    Returns:
        The folds that were exported.
    """
    model_folder, output = Path(model_folder), Path(output).resolve()
    chosen = list(dict.fromkeys(chosen_folds(model_folder, folds, checkpoint)))
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise LungextError(f"{output} exists already. Move it away, or choose another output.")

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=output.parent) as scratch:
        staged = Path(scratch, "model")
        for fold in chosen:
            source, ours = open_fold_checkpoint(model_folder, fold, checkpoint)
            state = get_lungext_state(ours, source)
            _refuse_another_network(model_folder, ours)
            (staged / f"fold_{fold}").mkdir(parents=True)
            stock = {key: ours[key] for key in _KEPT} | {"trainer_name": nnUNetTrainer.__name__}
            # Plain values, for `lungext predict` and for the checks of -pretrained_weights. nnU-Net ignores them.
            kept_state = {key: state.get(key) for key in ("labels_in_chest", "pretrained_from")}
            write_checkpoint(staged / f"fold_{fold}" / FINAL, stock, kept_state | SeenData.from_state(state).to_state())
        write_json(staged / "plans.json", read_json(model_folder / "plans.json"))
        write_json(staged / "dataset.json", redact_dataset_json(read_json(model_folder / "dataset.json")))
        staged.replace(output)
    return chosen


def _refuse_another_network(model_folder: Path, checkpoint: dict[str, Any]) -> None:
    """Settings decide which network a trainer builds, so this tries both on the same input."""
    name, weights = checkpoint["trainer_name"], checkpoint["network_weights"]
    if name not in trainers.__all__:
        raise LungextError(f"{model_folder} was trained by {name}, which is not a trainer of this package.")
    plans, dataset_json = PlansManager(read_json(model_folder / "plans.json")), read_json(model_folder / "dataset.json")
    configuration = plans.get_configuration(checkpoint["init_args"]["configuration"])
    inputs = determine_num_input_channels(plans, configuration, dataset_json)
    shape = (plans, configuration, inputs, plans.get_label_manager(dataset_json).num_segmentation_heads, False)
    ours = getattr(trainers, name).build_network_architecture(*shape).accelerate("fp32")
    stock = nnUNetTrainer.build_network_architecture(*shape)

    def shapes(state: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
        return {key: value.shape for key, value in state.items()}

    if shapes(weights) == shapes(stock.state_dict()) == shapes(ours.state_dict()):
        size = np.minimum(configuration.patch_size, 4 * np.prod(configuration.pool_op_kernel_sizes, 0))
        patch = torch.randn(1, inputs, *size.tolist(), generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            for network in (ours, stock):
                network.eval().load_state_dict(weights)
            expected = ours(patch)
            if (stock(patch) - expected).norm() <= 0.01 * expected.norm():
                return
    raise LungextError(
        f"The network in {model_folder} is not nnU-Net's own, so it predicts only with this package installed. Share "
        "it with nnUNetv2_export_model_to_zip."
    )
