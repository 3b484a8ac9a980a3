"""Chooses the axes along which patches are mirrored, in training and in prediction."""

import math
from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_lungext.planning.preprocessed_scan import as_nnunet_reads

_PROBE_SIZE = (2, 3, 4)


def find_left_right_axis(plans: PlansManager) -> int | None:
    """Returns the axis of a preprocessed case (z, y, x) that runs between the patient's left and right.

    Returns None if the plans' reader does not reorient scans, so that the axis depends on each file.
    """
    if ".nii.gz" not in plans.image_reader_writer_class.supported_file_endings:
        return None
    probe = sitk.Image(_PROBE_SIZE, sitk.sitkFloat32)
    # The probe's left-right axis is known by its length, in whichever order the axes are stored.
    axes = {
        as_nnunet_reads(sitk.DICOMOrient(probe, orientation), plans)[0].shape.index(_PROBE_SIZE[0])
        for orientation in ("LPS", "PSL")
    }
    return list(plans.transpose_forward).index(axes.pop()) if len(axes) == 1 else None


def select_side_preserving_axes(
    plans: PlansManager, dimension_count: int, rotation: Sequence[float]
) -> tuple[int, ...]:
    """Returns the axes of a patch whose mirroring cannot turn a left side into a right side.

    Args:
        dimension_count: Of the patch. A 2d patch lacks the case's first axis.
        rotation: nnU-Net's range of angles, in radians. It exceeds a quarter turn only in the last two axes' plane.
    """
    if (left_right_axis := find_left_right_axis(plans)) is None:
        return ()
    excluded = {left_right_axis}
    # Mirroring the other axis of that plane, and half a turn, together mirror left and right.
    if left_right_axis > 0 and np.abs(rotation).max() > math.pi / 2:
        excluded = {1, 2}
    first_axis = 3 - dimension_count
    return tuple(axis - first_axis for axis in range(first_axis, 3) if axis not in excluded)
