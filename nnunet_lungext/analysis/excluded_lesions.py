"""Assigns the lesions that a lung mask excludes to the lung that they lie in.

Thresholded lung masks exclude consolidation, and radiotherapy contours exclude the tumour.
"""

from collections.abc import Sequence

import cc3d
import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from nnunet_lungext.analysis.arrays import Box, Mask

# Separately drawn contours leave a gap between a lesion and its lung.
_NEIGHBOURHOOD_MM = 3.0
# A lesion that only grazes the lung, as from the liver or the chest wall, has less lung in its neighbourhood.
_MIN_LUNG_FRACTION = 0.1


def add_excluded_lesions(sides: Mask, lesion: np.ndarray, box: Box, spacing: Sequence[float]) -> np.ndarray:
    """Returns the lung sides in `box`, extended by the lesion voxels that lie in a lung but not in its mask.

    A connected component of such voxels lies in a lung if enough of its neighbourhood is lung, or one lung encloses it.

    Args:
        sides: The result of `split_lungs`.
        lesion: Boolean, (z, y, x), with the shape of `box`.
        box: The position of `lesion` in the grid.
        spacing: Millimetres along (z, y, x).

    Returns:
        RIGHT, LEFT or UNSIDED for each voxel in a lung and 0 for any other, with the shape of `box`.
    """
    extended_sides = sides.within(box).copy()
    excluded = lesion & (extended_sides == 0)
    if not excluded.any():
        return extended_sides
    components = cc3d.connected_components(excluded)
    radii = [max(1, round(_NEIGHBOURHOOD_MM / step)) for step in spacing]
    for index, local_box in enumerate(ndimage.find_objects(components), 1):
        component = components[local_box] == index
        padded_box = tuple(
            slice(outer.start + inner.start - radius, outer.start + inner.stop + radius)
            for outer, inner, radius in zip(box, local_box, radii, strict=True)
        )
        padded = np.pad(component, [(radius, radius) for radius in radii])
        neighbourhood = ndimage.maximum_filter(padded, [2 * radius + 1 for radius in radii]) & ~padded
        adjacent_sides = sides.within(padded_box) * neighbourhood
        if np.count_nonzero(adjacent_sides) >= _MIN_LUNG_FRACTION * np.count_nonzero(neighbourhood):
            extended_sides[local_box][component] = _find_nearest_sides(padded, adjacent_sides, spacing)
        else:
            voxel = np.add(np.unravel_index(padded.argmax(), padded.shape), [axis.start for axis in padded_box])
            extended_sides[local_box][component] = _find_enclosing_side(sides, voxel)
    return extended_sides


def _find_nearest_sides(component: np.ndarray, adjacent_sides: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Returns the side of the nearest adjacent lung voxel for each voxel of `component`, or one side for them all."""
    values = adjacent_sides[adjacent_sides != 0]
    if values.min() == values.max():
        return values[0]
    tree = KDTree(np.argwhere(adjacent_sides) * spacing)
    return values[tree.query(np.argwhere(component) * spacing)[1]]


def _find_enclosing_side(sides: Mask, voxel: np.ndarray) -> int:
    """Returns the side that the six axis-parallel rays from a (z, y, x) `voxel` all hit first, or else 0."""
    position = voxel - [axis.start for axis in sides.box]
    if (position < 0).any() or (position >= sides.labels.shape).any():
        return 0
    first_hits = set()
    for axis, index in enumerate(position):
        line = sides.labels[(*position[:axis], slice(None), *position[axis + 1 :])]
        first_hits |= {int(ray[(ray != 0).argmax()]) for ray in (line[index:], line[index::-1])}
    return first_hits.pop() if len(first_hits) == 1 else 0
