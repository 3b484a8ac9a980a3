"""Checks the checkpoint that `-pretrained_weights` names, and describes it for the new model's checkpoints."""

import hashlib
import io
from collections.abc import Collection, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.run.load_pretrained_weights import load_pretrained_weights
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_lungext.checkpoint_files import KEY, find_checkpoint, open_checkpoint
from nnunet_lungext.errors import LungextError, name_some
from nnunet_lungext.files import read_json
from nnunet_lungext.imaging.volumes import list_volumes
from nnunet_lungext.paths import nnunet_root
from nnunet_lungext.training.seen_data import SeenData


@dataclass(frozen=True)
class PretrainedWeights:
    """What is known of the weights that a training starts from.

    Attributes:
        source: The file's `sha256`, and its `trainer`, `dataset`, `configuration`, `fold` and `spacing`, which are None
            where the file does not give them. The path is left out, since it may name a patient.
        seen_data: What they were trained on. It is empty if that is unknown.
    """

    path: Path
    source: dict[str, Any]
    seen_data: SeenData

    def reject_held_out_cases(self, cases: Collection[str], patients: Mapping[str, str], dataset_name: str) -> None:
        """Raises a `LungextError` if the weights were trained on the patient of a validation or test case."""
        if not (leaked := self.seen_data.find_cases_of_patients(cases, patients)):
            return
        remedy = "Use weights that have not seen these patients, such as those of the same fold."
        if self.source["dataset"] != dataset_name:
            remedy += (
                f" If {self.source['dataset']} only uses the same names for other people, set "
                "pretrained_on_other_patients=true with `lungext configure`."
            )
        raise LungextError(
            f"The weights in {self.path} were trained on the patients of {name_some(leaked)}, which this fold is "
            f"validated or tested on. {remedy}"
        )

    def list_warnings(self, spacing: Sequence[float]) -> list[str]:
        """Returns lines for the log of a training with this target spacing, in mm."""
        warnings, source_spacing = [], self.source["spacing"]
        # Plans may give None for an axis, which becomes NaN.
        if source_spacing and not (
            len(source_spacing) == len(spacing)
            and np.allclose(np.array(source_spacing, float), np.array(spacing, float), rtol=0.01, equal_nan=True)
        ):
            warnings.append(
                f"WARNING: {self.path} was trained at a spacing of {source_spacing} mm, but this configuration has "
                f"{list(spacing)} mm. Structures appear at another scale, so the weights may transfer poorly."
            )
        if not self.seen_data.digests:
            warnings.append(
                f"WARNING: {self.path} does not record its training cases. Make sure that they include no validation "
                "or test patient."
            )
        return warnings


def inspect_pretrained_weights(path: Path, network: torch.nn.Module) -> PretrainedWeights:
    """Verifies the file and tries its weights on `network`, before nnU-Net loads them unchecked."""
    path = find_checkpoint(path) or path
    checkpoint = open_checkpoint(path)
    try:
        with redirect_stdout(io.StringIO()):
            load_pretrained_weights(network, str(path))
    except (AssertionError, KeyError, RuntimeError) as error:
        raise LungextError(
            f"The weights in {path} do not fit: {str(error).partition('. ')[0]}. -pretrained_weights takes an nnU-Net "
            "checkpoint of the same network, such as one from this trainer with the same plans and settings."
        ) from error
    source = _describe_source(path, checkpoint)
    seen_data = SeenData.from_state(checkpoint.get(KEY, {}))
    if not seen_data.digests and source["dataset"]:
        seen_data.add_cases(_list_training_cases(source["dataset"], source["fold"]), {})
    return PretrainedWeights(path, source, seen_data)


def _describe_source(path: Path, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    arguments = checkpoint.get("init_args", {})
    plans, configuration = arguments.get("plans", {}), arguments.get("configuration")
    is_planned = configuration in plans.get("configurations", {})
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return {
        "sha256": sha256,
        "trainer": checkpoint.get("trainer_name"),
        "dataset": plans.get("dataset_name"),
        "configuration": configuration,
        "fold": arguments.get("fold"),
        "spacing": PlansManager(plans).get_configuration(configuration).spacing if is_planned else None,
    }


def _list_training_cases(dataset_name: str, fold: int | str | None) -> list[str]:
    """Returns a stock model's training cases by its dataset's split, if that is on this machine."""
    directory = nnunet_root("nnUNet_preprocessed") / dataset_name
    if fold == "all" and (directory / "gt_segmentations").is_dir():
        return list(list_volumes(directory / "gt_segmentations"))
    splits = read_json(directory / "splits_final.json") if (directory / "splits_final.json").is_file() else []
    return splits[fold]["train"] if isinstance(fold, int) and fold < len(splits) else []
