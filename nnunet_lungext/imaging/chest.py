"""Finds the chest in a CT by thresholds.

The air in the lungs only says at which heights the chest is. Much of a sick lung holds no air, so the box takes the
whole cross-section of the body, and is as tall as a lung can be from either end of that air. Gas elsewhere in the body
must never pass for the lungs' far end, or the box would stop short of lung that holds no air.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

_GRID_MM = 4
_TISSUE_HU = -400
# Lung is air mixed with tissue, unlike the gas in a bowel or a sinus.
_GAS_HU = -950
# Blankets and the walls of the table are thinner than this, and a chest wall is not.
_THINNEST_WALL_MM = 12
# More than the windpipe in a slice, and more than the gas in a stomach in all.
_LEAST_AIR_CM2 = 8
_LEAST_AIR_ML = 500
_TALLEST_CHEST_MM = 360
_BEYOND_LUNGS_MM = 60
_BEYOND_SKIN_MM = 8


class Chest(NamedTuple):
    """In indices of the scan.

    Attributes:
        box: The part of the scan that holds the chest.
        lung_levels: The slices, along the body's long axis, from a little below the lungs' air to a little above it.
        box_at: Narrows the box to the body within some of those slices.
    """

    box: tuple[slice, ...]
    lung_levels: slice
    box_at: Callable[[slice], tuple[slice, ...]]


def find_chest(hu: np.ndarray, spacing: Sequence[float], long_axis: int) -> Chest | None:
    """Returns None unless the body encloses half a litre of aerated lung: so for a limb, or a narrow view.

    Args:
        hu: A CT whose axes may be in any order and direction.
        spacing: Of its axes, in mm.
        long_axis: The axis that runs between head and feet.
    """
    order = [long_axis, *(axis for axis in range(3) if axis != long_axis)]
    hu, mm = hu.transpose(order), np.array(spacing)[order]
    steps = np.maximum(1, np.rint(_GRID_MM / mm)).astype(int)
    coarse, cell = hu[:: steps[0], :: steps[1], :: steps[2]], mm * steps
    tissue = coarse > _TISSUE_HU
    wall = np.maximum(1, np.rint(_THINNEST_WALL_MM / cell[1:])).astype(int)
    body = ndimage.binary_opening(tissue, np.ones((1, *wall), bool))
    body = ndimage.binary_fill_holes(body, ndimage.generate_binary_structure(2, 1)[None])

    air_cm2 = (body & ~tissue & (coarse > _GAS_HU)).sum((1, 2)) * cell[1] * cell[2] / 100
    runs = [run for (run,) in ndimage.find_objects(ndimage.label(air_cm2 >= _LEAST_AIR_CM2)[0])]
    lungs = max(runs, key=lambda run: air_cm2[run].sum(), default=slice(0))
    if air_cm2[lungs].sum() * cell[0] / 10 < _LEAST_AIR_ML:
        return None

    def span(axis: int, first: float, last: float, margin_mm: float) -> slice:
        start, stop = (first * cell[axis] - margin_mm) / mm[axis], (last * cell[axis] + margin_mm) / mm[axis] + 1
        return slice(max(0, int(np.floor(start))), min(hu.shape[axis], int(np.ceil(stop))))

    def reach(run: slice) -> slice:
        unseen_mm = _TALLEST_CHEST_MM - (run.stop - 1 - run.start) * cell[0]
        return span(0, run.start, run.stop - 1, max(_BEYOND_LUNGS_MM, unseen_mm))

    reaches = list(map(reach, runs))
    height = slice(min(each.start for each in reaches), max(each.stop for each in reaches))

    def box_at(levels: slice) -> tuple[slice, ...]:
        outline = body[levels.start // steps[0] : levels.stop // steps[0] + 1].any(0)
        if not outline.any():
            outline = body.any(0)
        rows, columns = np.flatnonzero(outline.any(1)), np.flatnonzero(outline.any(0))
        box = (levels, span(1, rows[0], rows[-1], _BEYOND_SKIN_MM), span(2, columns[0], columns[-1], _BEYOND_SKIN_MM))
        return tuple(box[axis] for axis in np.argsort(order))

    return Chest(box_at(height), span(0, lungs.start, lungs.stop - 1, _BEYOND_LUNGS_MM), box_at)
