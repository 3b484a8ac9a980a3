"""Tumour-area detection (Zhou et al. 2024): find the tumour, and then predict again around it alone."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from scipy import ndimage
from torch import Tensor

from nnunet_lungext.errors import UsageError
from nnunet_lungext.inference.scan_labels import labels_on_scan
from nnunet_lungext.inference.scans import Scan, preprocess_for
from nnunet_lungext.inference.tiles import widened
from nnunet_lungext.inference.tumour_boxes import Box, every_tumour_box, lost_tumours, one_tumour_box
from nnunet_lungext.planning.preprocessed_scan import same_in_plane_spacing

_IN_PLANE = (-2, -1)
_MARGIN_MM = 50
Keep = Literal["all", "one"]


class TumourAreaPrediction(NamedTuple):
    """The labels, and the area (1) outside which they were cleared. Both are on the scan's own grid."""

    mask: sitk.Image
    area: sitk.Image


def predict_in_tumour_area(
    predictor: nnUNetPredictor,
    scan: Scan,
    *,
    keep: Keep = "all",
    second_pass: Literal["crop", "mask"] = "crop",
    margin_mm: float = _MARGIN_MM,
) -> TumourAreaPrediction:
    """Segments a scan in two passes. If the first finds nothing, both the mask and the area are empty.

    Args:
        predictor: Holds any model but a cascade's. Its folds, mirroring and tile step apply.
        scan: A file, a folder of DICOM or an image; or a list with one per channel.
        keep: `all` puts a box around each tumour, and keeps the first outline of any that the second pass loses.
            `one` is the paper's form, which draws one rectangle through all slices and
            **erases every tumour outside it**.
        second_pass: `crop` predicts only on the boxes. `mask`, as in the paper, fills all outside the area with the
            scan's lowest value. No model is trained on such images, and masks can get much worse.
        margin_mm: By how much a box is widened on each side.

    Raises:
        LungextError: If an argument is wrong, or the scan is corrupt or not in HU.
    """
    if keep not in ("all", "one") or second_pass not in ("mask", "crop") or not 0 <= margin_mm < math.inf:
        raise UsageError(
            "keep is 'all' or 'one', second_pass 'mask' or 'crop', and margin_mm 0 or more, "
            f"but they are {keep!r}, {second_pass!r} and {margin_mm!r}."
        )
    preprocessed = preprocess_for(predictor, scan)
    data = torch.from_numpy(preprocessed.data)
    first = predictor.predict_logits_from_preprocessed_data(data)
    logits, area = logits_in_tumour_area(predictor, data, first, preprocessed.spacing, keep, second_pass, margin_mm)
    mask = preprocessed.as_stored(labels_on_scan(logits, preprocessed, predictor.label_manager).labels)
    stored_area = preprocessed.to_scan_grid(area) > 0.5
    return TumourAreaPrediction(sitk.Mask(mask, stored_area), stored_area)


def logits_in_tumour_area(
    predictor: nnUNetPredictor,
    data: Tensor,
    logits: Tensor,
    spacing: Sequence[float],
    keep: Keep,
    second_pass: Literal["crop", "mask"] = "crop",
    margin_mm: float = _MARGIN_MM,
) -> tuple[Tensor, np.ndarray]:
    """Takes the first pass's logits. Returns those of both passes, and the area outside which to clear them."""
    first = _foreground(predictor, logits)
    if keep == "all":
        boxes = every_tumour_box(first, spacing, margin_mm)
    else:
        box = one_tumour_box([first, *_rotated_passes(predictor, data, first)], spacing, margin_mm)
        boxes = [box] if box else []
    area = np.zeros(first.shape, bool)
    for box in boxes:
        area[box] = True

    # An area that is the whole scan would only repeat the first pass.
    if area.any() and not area.all():
        if second_pass == "mask":
            # After nnU-Net's normalisation, 0 is the mean of the foreground.
            masked = torch.where(torch.from_numpy(area), data, data.amin((1, 2, 3), keepdim=True))
            second = predictor.predict_logits_from_preprocessed_data(masked)
        else:
            second = _cropped_passes(predictor, data, area, logits)
        if keep == "all":
            second = torch.where(torch.from_numpy(lost_tumours(first, _foreground(predictor, second))), logits, second)
        logits = second
    return logits, area


def _foreground(predictor: nnUNetPredictor, logits: Tensor) -> np.ndarray:
    return np.asarray(predictor.label_manager.convert_logits_to_segmentation(logits)) > 0


def _rotated_passes(predictor: nnUNetPredictor, data: Tensor, unrotated: np.ndarray) -> list[np.ndarray]:
    """Returns what is found at 90, 180 and 270 degrees, turned back."""

    def found(turns: int) -> np.ndarray:
        logits = predictor.predict_logits_from_preprocessed_data(data.rot90(turns, _IN_PLANE))
        return np.rot90(_foreground(predictor, logits), -turns, _IN_PLANE)

    half_turn = found(2)
    if same_in_plane_spacing(predictor.configuration_manager):
        return [found(1), half_turn, found(3)]
    # A quarter turn would stretch the anatomy.
    return [unrotated, half_turn, half_turn]


def _cropped_passes(predictor: nnUNetPredictor, data: Tensor, area: np.ndarray, first_logits: Tensor) -> Tensor:
    """Predicts once on each group of boxes that touch."""
    logits = first_logits.clone()
    patch = [1, *predictor.configuration_manager.patch_size][-3:]
    groups = ndimage.label(area)[0]
    for group, box in enumerate(ndimage.find_objects(groups), 1):
        window = _at_least(box, patch, area.shape)
        predicted = predictor.predict_logits_from_preprocessed_data(data[:, *window])
        # The window may cut through another group's tumour.
        logits[:, *window] = torch.where(torch.from_numpy(groups[window] == group), predicted, logits[:, *window])
    return logits


def _at_least(box: Box, size: list[int], shape: tuple[int, ...]) -> Box:
    """Grows a box to a size within the scan. nnU-Net would pad it with zeros, which costs as much and shows less."""
    return tuple(widened(*axis) for axis in zip(box, size, shape, strict=True))
