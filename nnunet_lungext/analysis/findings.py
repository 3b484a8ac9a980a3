"""Everything that the report says and shows about one scan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnunet_lungext.analysis.arrays import Box, Grid, Mask, joint_box, read_grid
from nnunet_lungext.analysis.excluded_lesions import add_excluded_lesions
from nnunet_lungext.analysis.label_matching import LabelMatching
from nnunet_lungext.analysis.labels import Label
from nnunet_lungext.analysis.lesions import MIN_OVERLAP, find_lesions, match_lesions
from nnunet_lungext.analysis.lungs import Involvement, measure_involvement, split_lungs
from nnunet_lungext.analysis.measurements import Measurement, measure_lesions
from nnunet_lungext.analysis.pictures import LUNG_WINDOW_HU, Picture, draw_planes
from nnunet_lungext.errors import LungextError

FOUND, FALSE_POSITIVE, MISSED, UNJUDGED = "found", "false positive", "missed", "truth unknown"
VIEWS_PER_SCAN = 3
# Air is at -1000 HU. A scan with nothing even as dark as fat has been windowed or normalised.
_DARKEST_OF_HOUNSFIELD = -100


@dataclass(frozen=True)
class ScanFiles:
    image: Path
    mask: Path
    truth: Path | None
    lungs: Path | None


@dataclass(frozen=True)
class Lesion:
    """A lesion of the mask, or one of the truth that the mask missed."""

    label: Label
    status: str
    """Empty without a truth."""
    measured: Measurement
    number: int = 0
    slice_number: int = 0


@dataclass(frozen=True)
class View:
    lesion: Lesion | None
    slice_number: int
    pictures: list[Picture]


@dataclass(frozen=True)
class Findings:
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    in_hounsfield: bool
    values: set[int]
    true_values: set[int]
    rescaled_paths: list[Path]
    volume_ml: float
    true_volume_ml: float | None
    dice: float | None
    """The mean over the labels that either mask holds."""
    lungs: Involvement | None
    lesions: list[Lesion]
    """Largest first."""
    views: list[View]

    def count(self, *statuses: str) -> int:
        return sum(lesion.status in statuses for lesion in self.lesions)

    @property
    def predicted(self) -> list[Lesion]:
        return [lesion for lesion in self.lesions if lesion.status != MISSED]


def examine(files: ScanFiles, matching: LabelMatching, chosen: Sequence[str] | None) -> Findings:
    """Measures and draws one scan. `chosen` are the keys of the labels that are lesions; None for all."""
    grid = read_grid(files.image)
    scan, label_set = grid.voxels, matching.reference
    # Truth first, as on the page.
    masks = [matching.read_mask(grid, path) for path in (files.truth, files.mask) if path]
    # Without a truth, the masks may themselves be training labels, with the ignore label.
    values = label_set.values_in(masks[-1], is_truth=not files.truth)
    true_values = label_set.values_in(masks[0], is_truth=True) if files.truth else set()
    labels = [label for label in label_set.covering(values | true_values) if not chosen or label.key in chosen]
    sides = _read_sides(grid, files.lungs) if files.lungs else None
    box = joint_box(*masks)
    predicted, true = masks[-1].within(box), masks[0].within(box) if files.truth else None
    known = true != label_set.ignore if true is not None and label_set.ignore is not None else None
    everything = Label(tuple({value for label in labels for value in label.values}) or (-1,))
    affected = everything.select(predicted)
    voxel_ml = math.prod(grid.spacing) / 1000
    involvement = sides_in_box = None
    if sides:
        sides_in_box = add_excluded_lesions(sides, affected, box, grid.spacing)
        involvement = measure_involvement(sides.labels, sides.within(box)[affected], sides_in_box[affected], voxel_ml)
        if true is not None:
            # Missed lesions get a side too, but are in no percentage.
            true_sides = add_excluded_lesions(sides, everything.select(true), box, grid.spacing)
            sides_in_box = np.where(sides_in_box, sides_in_box, true_sides)

    lesions, dices = [], []
    for label in labels:
        found, dice = _examine_label(label, predicted, true, known, box, grid, sides_in_box)
        lesions += found
        dices += [] if dice is None else [dice]
    lesions.sort(key=lambda lesion: -lesion.measured.volume_ml)
    lesions = [
        replace(lesion, number=number, slice_number=grid.slice_number(lesion.measured.focus[0]))
        for number, lesion in enumerate(lesions, 1)
    ]

    in_hounsfield = any((section < _DARKEST_OF_HOUNSFIELD).any() for section in scan)
    window = LUNG_WINDOW_HU if in_hounsfield else _own_range(scan)
    views = []
    for lesion in _worth_showing(lesions) or [None]:
        focus = lesion.measured.focus if lesion else tuple(length // 2 for length in grid.shape)
        pictures = draw_planes(scan, grid.spacing, window, focus, masks, labels)
        views.append(View(lesion, grid.slice_number(focus[0]), pictures))
    return Findings(
        shape=grid.shape,
        spacing=grid.spacing,
        in_hounsfield=in_hounsfield,
        values=values,
        true_values=true_values,
        rescaled_paths=[mask.path for mask in masks if mask.is_rescaled],
        volume_ml=int(np.count_nonzero(affected)) * voxel_ml,
        true_volume_ml=None if true is None else int(np.count_nonzero(everything.select(true))) * voxel_ml,
        dice=sum(dices) / len(dices) if dices else None,
        lungs=involvement,
        lesions=lesions,
        views=views,
    )


def _read_sides(grid: Grid, path: Path) -> Mask:
    lungs = grid.read_mask(path)
    if not lungs.labels.size:
        raise LungextError(f"{path} is empty, so no share of the lungs can be given. Segment the lungs again.")
    return replace(lungs, labels=split_lungs(lungs))


def _examine_label(
    label: Label,
    predicted: np.ndarray,
    true: np.ndarray | None,
    known: np.ndarray | None,
    box: Box,
    grid: Grid,
    sides: np.ndarray | None,
) -> tuple[list[Lesion], float | None]:
    """Returns a label's lesions, and its Dice if there is a truth and either mask holds the label."""
    own = find_lesions(label.select(predicted))
    measured = measure_lesions(own, box, grid, sides)
    if true is None:
        return [Lesion(label, "", one) for one in measured], None
    truth = find_lesions(label.select(true))
    true_matches, own_matches = match_lesions(truth, own)
    # A lesion is measured whole, but judged only where the truth is known.
    is_known = np.ones(len(own.voxels), bool) if known is None else known.ravel()[own.voxels]
    judged = np.bincount(own.lesion_of_voxel[is_known], minlength=len(own.sizes))
    shared = np.rint(own_matches.overlap * own.sizes)
    lesions = [
        Lesion(label, UNJUDGED if not size else FOUND if hits / size >= MIN_OVERLAP else FALSE_POSITIVE, one)
        for one, size, hits in zip(measured, judged, shared, strict=True)
    ]
    missed = measure_lesions(truth.only(~true_matches.matched), box, grid, sides)
    total = int(judged.sum()) + len(truth.voxels)
    return lesions + [Lesion(label, MISSED, one) for one in missed], 2 * float(shared.sum()) / total if total else None


def _worth_showing(lesions: Sequence[Lesion]) -> list[Lesion | None]:
    """Returns the largest lesion of each status, then the next largest, as many as there are views."""
    largest = {lesion.status: lesion.number for lesion in reversed(lesions)}.values()
    shown = sorted(lesions, key=lambda lesion: lesion.number not in largest)[:VIEWS_PER_SCAN]
    return [*sorted(shown, key=lambda lesion: lesion.number)]


def _own_range(scan: np.ndarray) -> tuple[float, float]:
    low, high = float(np.nanmin(scan)), float(np.nanmax(scan))
    return low, high if high > low else low + 1
