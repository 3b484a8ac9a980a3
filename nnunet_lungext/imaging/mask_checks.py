"""Detects labels that are on the scan's grid, but implausible: inverted, or located in air."""

import numpy as np
from scipy import ndimage

# Aerated lung has a median of about -850 HU, and air of -1000 HU.
AIR_HU = -950
_BODY_HU = -500
_MIN_INVERTED_BORDER_FRACTION = 0.9


def is_inverted(foreground: np.ndarray) -> bool:
    """Returns whether a boolean 3D mask covers over half of the volume and over 90 % of its six faces.

    The volume alone does not decide, since a tumour can fill most of a crop.
    """
    faces = [np.moveaxis(foreground, axis, 0)[index].ravel() for axis in range(3) for index in (0, -1)]
    return bool(
        np.concatenate(faces).mean() > _MIN_INVERTED_BORDER_FRACTION
        and np.count_nonzero(foreground) > foreground.size / 2
    )


def is_in_air(foreground: np.ndarray, hu: np.ndarray) -> bool:
    """Returns whether over half of the voxels of a boolean mask are below `AIR_HU` in `hu`, a CT of the same shape."""
    values = hu[foreground]
    return bool(np.count_nonzero(values < AIR_HU) > values.size / 2)


def is_outside_body(foreground: np.ndarray, hu: np.ndarray) -> bool:
    """Returns whether tissue encloses under half of a boolean mask. The first axis of both arrays is the axial one."""
    enclosed_count = sum(
        np.count_nonzero(ndimage.binary_fill_holes(hu[index] > _BODY_HU) & foreground[index])
        for index in np.flatnonzero(foreground.any(axis=(1, 2)))
    )
    return bool(enclosed_count < np.count_nonzero(foreground) / 2)
