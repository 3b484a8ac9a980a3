"""Scores a folder of predicted masks against the truth."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_lungext.analysis.arrays import Mask, joint_box, read_grid
from nnunet_lungext.analysis.cohort import for_each_case, require_cases, validated_cases, volumes_in
from nnunet_lungext.analysis.label_matching import LabelMatching, match_labels, validate_binary_masks
from nnunet_lungext.analysis.labels import Label, check_values_agree
from nnunet_lungext.analysis.lesions import MIN_OVERLAP
from nnunet_lungext.analysis.metrics import (
    DEFAULT_TOLERANCE_MM,
    METRICS,
    LesionScore,
    Scores,
    lesion_metrics,
    score_masks,
)
from nnunet_lungext.analysis.output_directory import replace_files, validate_output_directory
from nnunet_lungext.analysis.provenance import read_provenance
from nnunet_lungext.errors import UsageError
from nnunet_lungext.files import write_json
from nnunet_lungext.imaging.volumes import voxel_count
from nnunet_lungext.spreadsheet import write_csv

FORMAT = "lungext evaluation"
FORMAT_VERSION = 1
SIZE_LIMITS_ML = (0, 0.1, 1, 10, math.inf)
_CASE_COLUMNS = ("case", "label", *METRICS, "label_name")
_MATCH_COLUMNS = ("case", "label", "source", "volume_ml", "overlap", "dice", "matched")
# The summary is first, since it marks a finished evaluation.
_SIGNATURES = {"summary.json": FORMAT, "cases.csv": "case,label,dice", "matches.csv": "case,label,source"}


@dataclass(frozen=True)
class Evaluation:
    rows: list[dict[str, Any]]
    """The rows of `cases.csv`, one for each case and label. Undefined values are NaN."""
    summary: dict[str, Any]
    """The content of `summary.json`. Undefined values are None."""


@dataclass(frozen=True)
class _CaseScores:
    true_values: set[int]
    predicted_values: set[int]
    rescaled_paths: list[Path]
    by_label: dict[Label, Scores]
    when_absent: Scores
    """The scores of a label that only other cases hold."""


def evaluate(
    truth: Path | str,
    predictions: Path | str,
    output: Path | str,
    *,
    tolerance_mm: float = DEFAULT_TOLERANCE_MM,
    cases: Sequence[str] | None = None,
    dataset_json: Path | str | None = None,
    allow_mixed_models: bool = False,
) -> Evaluation:
    """Scores each case and label, and writes `cases.csv`, `matches.csv` and `summary.json`.

    Args:
        truth: The folder of true masks, such as `labelsTs`.
        predictions: The folder of predicted masks with the same case names, in any orientation.
        output: The folder to write to. An earlier evaluation there is replaced.
        tolerance_mm: The tolerance of the normalised surface Dice.
        cases: The cases to score. By default those of the fold, if `predictions` is a fold's `validation` folder, and
            otherwise all that have a truth.
        dataset_json: The file that declares labels, regions and the ignore label. By default the one that nnU-Net
            keeps with the truth or the predictions. Without any, each value but 0 is a label. Masks that store
            other numbers for the same names are renumbered.
        allow_mixed_models: Accepts predictions of several models or options.

    Raises:
        LungextError: If a prediction is missing, unreadable, on another grid or from another model than the others, or
            labels cannot be matched. Nothing is written then.
    """
    truth, predictions, output = Path(truth), Path(predictions), Path(output)
    if not 0 <= tolerance_mm < math.inf:
        raise UsageError(f"The tolerance must be 0 mm or more, not {tolerance_mm}.")
    true_files, predicted_files = volumes_in(truth), volumes_in(predictions)
    chosen = sorted(set(cases or validated_cases(predictions) or true_files))
    require_cases(chosen, true_files, truth, "true mask")
    require_cases(chosen, predicted_files, predictions, "prediction")
    provenance = read_provenance(
        {case: predicted_files[case] for case in chosen}, allow_mixed_models=allow_mixed_models
    )
    matching = match_labels(
        [[files[case] for case in chosen] for files in (true_files, predicted_files)],
        Path(dataset_json) if dataset_json else None,
        provenance.labels,
    )
    label_set = matching.reference
    validate_output_directory(output, _SIGNATURES)

    scored = for_each_case(
        lambda case: _score_case(true_files[case], predicted_files[case], matching, tolerance_mm),
        {case: true_files[case] for case in chosen},
        "Evaluating",
    )
    true_values = set().union(*(case.true_values for case in scored.values()))
    predicted_values = set().union(*(case.predicted_values for case in scored.values()))
    rescaled_paths = [path for case in scored.values() for path in case.rescaled_paths]
    validate_binary_masks(rescaled_paths, true_values | predicted_values)
    if not label_set.source:
        check_values_agree(true_values, predicted_values, truth, predictions)
    labels = label_set.covering(true_values | predicted_values or {1})
    table = {
        (case, label): scores.by_label.get(label, scores.when_absent)
        for case, scores in scored.items()
        for label in labels
    }
    summary = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "truth": str(truth.resolve()),
        "predictions": str(predictions.resolve()),
        "models": provenance.model_hashes,
        "notes": matching.describe_renamings(),
        "tolerance_mm": tolerance_mm,
        "min_lesion_overlap": MIN_OVERLAP,
        "ignore_label": label_set.ignore,
        "cases": len(chosen),
        "predictions_without_truth": [case for case in predicted_files if case not in true_files],
        "labels": {label.key: _summarise(label, [table[case, label] for case in chosen]) for label in labels},
    }
    rows = [
        {"case": case, "label": label.key, **scores.metrics, "label_name": label.name}
        for (case, label), scores in table.items()
    ]
    matches = (
        {"case": case, "label": label.key, **vars(lesion)}
        for (case, label), scores in table.items()
        for lesion in scores.lesions
    )
    with replace_files(output, list(_SIGNATURES)) as staging_directory:
        write_csv(staging_directory / "cases.csv", _CASE_COLUMNS, rows)
        write_csv(staging_directory / "matches.csv", _MATCH_COLUMNS, matches)
        write_json(staging_directory / "summary.json", summary)
    return Evaluation(rows, summary)


def _read_pair(
    truth: Path, prediction: Path, matching: LabelMatching
) -> tuple[Mask, Mask, Sequence[int], Sequence[float]]:
    # Either mask may be cropped to its labels, as 3D Slicer can save it. It is then padded to the other's extent.
    grid = read_grid(max(truth, prediction, key=voxel_count))
    return matching.read_mask(grid, truth), matching.read_mask(grid, prediction), grid.shape, grid.spacing


def _score_case(truth_file: Path, prediction_file: Path, matching: LabelMatching, tolerance_mm: float) -> _CaseScores:
    truth, prediction, shape, spacing = _read_pair(truth_file, prediction_file, matching)
    label_set = matching.reference
    true_values = label_set.values_in(truth, is_truth=True)
    predicted_values = label_set.values_in(prediction, is_truth=False)
    box = joint_box(truth, prediction)
    true, predicted = truth.within(box), prediction.within(box)
    ignored = None if label_set.ignore is None else true == label_set.ignore
    by_label = {
        label: score_masks(
            label.select(true),
            label.select(predicted),
            spacing,
            tolerance_mm=tolerance_mm,
            ignored=ignored,
            scan_shape=shape,
        )
        for label in label_set.covering(true_values | predicted_values)
    }
    nothing = np.zeros((0, 0, 0), bool)
    when_absent = score_masks(nothing, nothing, spacing, scan_shape=shape)
    rescaled_paths = [mask.path for mask in (truth, prediction) if mask.is_rescaled]
    return _CaseScores(true_values, predicted_values, rescaled_paths, by_label, when_absent)


def _summarise(label: Label, cases: Sequence[Scores]) -> dict[str, Any]:
    lesions = [lesion for case in cases for lesion in case.lesions]
    emptiness = [(not case.metrics["truth_ml"], not case.metrics["predicted_ml"]) for case in cases]
    return {
        "name": label.name,
        "empty": {
            "only_prediction": emptiness.count((False, True)),
            "only_truth": emptiness.count((True, False)),
            "both": emptiness.count((True, True)),
        },
        "metrics": {name: _describe([case.metrics[name] for case in cases]) for name in METRICS},
        "lesions": _pool(lesions, len(cases)),
        "lesions_by_size": [
            {"from_ml": low, "below_ml": None if high == math.inf else high}
            | _pool([lesion for lesion in lesions if low <= round(lesion.volume_ml, 9) < high], len(cases))
            for low, high in pairwise(SIZE_LIMITS_ML)
        ],
    }


def _describe(values: Sequence[float]) -> dict[str, float | None]:
    defined = [float(value) for value in values if not math.isnan(value)]
    return {
        "mean": statistics.fmean(defined) if defined else None,
        "sd": statistics.stdev(defined) if len(defined) > 1 else None,
        "median": statistics.median(defined) if defined else None,
        "n": len(defined),
    }


def _pool(lesions: Sequence[LesionScore], scans: int) -> dict[str, float | None]:
    pooled = lesion_metrics(lesions)
    if not pooled["predicted_lesions"]:
        # A model that predicts no small lesion is not wrong about them; its recall tells what it misses.
        pooled["lesion_precision"] = math.nan
    return {name: None if math.isnan(value) else value for name, value in pooled.items()} | {
        "false_positives_per_scan": pooled["false_positives"] / scans,
        "lesion_dice": _describe([lesion.dice for lesion in lesions if lesion.source == "truth"])["mean"],
    }
