"""Finds out from the prediction records whether one model predicted all masks in a directory."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_lungext.errors import LungextError, name_some
from nnunet_lungext.prediction_records import read_record

_UNRECORDED = "not written by `lungext predict`"
_MODIFIED = "modified after `lungext predict`"
_STOCK_PREDICTOR_FILE = "predict_from_raw_data_args.json"


@dataclass(frozen=True)
class Provenance:
    """What the records say about some masks.

    Attributes:
        groups: The cases, by a description of what wrote their masks.
        model_hashes: The sorted hashes of the models and options that predicted the unmodified masks.
        labels: For each unmodified mask whose record has them, its model's `labels` as in `dataset.json`.
    """

    groups: dict[str, list[str]]
    model_hashes: list[str]
    labels: dict[Path, dict[str, Any]]


def read_provenance(masks: Mapping[str, Path], *, allow_mixed_models: bool, allow_edits: bool = False) -> Provenance:
    """Reads the masks' prediction records. Masks that have none, as from stock nnU-Net, count as those of one model.

    Args:
        masks: The mask files of one directory, by case name.
        allow_mixed_models: Accepts masks of any provenance.
        allow_edits: Counts a modified mask with the model in its record.

    Raises:
        LungextError: If the masks differ in their model, their options, or in having a matching record.
    """
    directory = next(iter(masks.values())).parent
    # Where stock nnU-Net has predicted too, a modified mask can be another model's.
    allow_edits = allow_edits and not (directory / _STOCK_PREDICTOR_FILE).exists()
    groups, model_hashes, edited_model_hashes, labels = defaultdict(list), set(), set(), {}
    for case, path in masks.items():
        record = read_record(directory, case)
        if path.name not in record.files:
            groups[_UNRECORDED].append(case)
        elif record.recipe is None:
            groups["being replaced when `lungext predict` was interrupted"].append(case)
        elif record.matches_file(directory, path.name):
            groups[f"model {record.recipe}"].append(case)
            model_hashes.add(record.recipe)
            if record.labels:
                labels[path] = record.labels
        else:
            groups[_MODIFIED].append(case)
            edited_model_hashes.add(record.recipe)
    is_edited_run = allow_edits and len(groups) == 2 and edited_model_hashes == model_hashes != set()
    if len(groups) > 1 and not (allow_mixed_models or is_edited_run):
        listing = "".join(f"\n  {description}: {name_some(cases)}" for description, cases in groups.items())
        raise LungextError(
            f"The masks in {directory} are not all from one model with the same options:{listing}\n"
            "Predict into an empty directory, or select one group with --cases. If the mix is intended, as for the "
            "folds of a cross-validation, add --allow-mixed-models."
        )
    return Provenance(dict(groups), sorted(model_hashes), labels)
