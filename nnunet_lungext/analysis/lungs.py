"""The share of each lung that lesions affect, and its grade on MosMedData's scale."""

from dataclasses import dataclass

import cc3d
import numpy as np

from nnunet_lungext.analysis.arrays import Mask

RIGHT, LEFT, UNSIDED = 1, 2, 3
# A connected part of the mask with this share on one side of the midline belongs to that side as a whole.
_ONE_SIDED = 0.9


@dataclass(frozen=True)
class Involvement:
    """Percentages of the lungs' volume. Those of the sides are None if the mask does not show two lungs."""

    lungs_ml: float
    both: float
    right: float | None
    left: float | None
    added_ml: float
    """Lesion that lies in a lung but not in its mask. It counts as affected lung, and is part of `lungs_ml`."""
    outside_ml: float
    """Lesion that lies in no lung, and is in no percentage."""
    grade: str
    """`CT-0` to `CT-4`. A range if it depends on whether the lesion outside the lungs is lung too."""


def grade(percent: float) -> str:
    """Returns MosMedData's category for an affected share of the lungs (Morozov et al., arXiv:2005.06465)."""
    return f"CT-{(percent > 0) + (percent >= 25) + (percent > 50) + (percent > 75)}"


def split_lungs(lungs: Mask) -> np.ndarray:
    """Returns RIGHT or LEFT for each voxel of a lung mask, or UNSIDED throughout if it does not show two lungs.

    The mask may be binary, by lung or by lobe. Sides come from position, never from the numbers, on which datasets and
    tools disagree.
    """
    labels = lungs.labels
    profiles = np.array([(labels == value).sum(axis=(0, 1), dtype=np.int32) for value in sorted(lungs.values())])
    planes = np.arange(labels.shape[2])
    if len(profiles) == 2:
        shares = profiles / profiles.sum(axis=1, keepdims=True)
        centres = shares @ planes
        low, high = sorted(shares[:, planes < centres.mean()].sum(axis=1))
        if min(1 - low, high) >= _ONE_SIDED:
            sides = np.where(centres < centres.mean(), RIGHT, LEFT).astype(np.uint8)
            return np.where(labels == labels.max(), sides[1], sides[0] * (labels != 0))
    midline = _midline(profiles.sum(axis=0))
    if midline is None:
        return (labels != 0) * np.uint8(UNSIDED)
    parts, count = cc3d.connected_components(labels, connectivity=6, return_N=True)
    halves = parts[..., :midline], parts[..., midline:]
    on_right, on_left = (np.bincount(half[half != 0], minlength=count + 1) for half in halves)
    share_on_right = on_right / np.maximum(1, on_right + on_left)
    result = []
    for half, is_right in zip(halves, (share_on_right > 1 - _ONE_SIDED, share_on_right >= _ONE_SIDED), strict=True):
        side_of_part = np.where(is_right, RIGHT, LEFT).astype(np.uint8)
        side_of_part[0] = 0
        result.append(side_of_part[half])
    return np.concatenate(result, axis=2)


def measure_involvement(
    sides: np.ndarray, masked_sides: np.ndarray, extended_sides: np.ndarray, voxel_ml: float
) -> Involvement:
    """Returns how much of the lungs is affected.

    Args:
        sides: The result of `split_lungs`, (z, y, x).
        masked_sides: Its value at each lesion voxel, (N,).
        extended_sides: The value of `add_excluded_lesions` at the same voxels, (N,).
        voxel_ml: The volume of one voxel.
    """
    affected = np.bincount(extended_sides, minlength=UNSIDED + 1).tolist()
    added = np.bincount(extended_sides[masked_sides == 0], minlength=UNSIDED + 1).tolist()
    lung = {side: int(np.count_nonzero(sides == side)) + added[side] for side in (RIGHT, LEFT, UNSIDED)}
    total, inside, outside = sum(lung.values()), sum(affected[1:]), affected[0]
    right, left = (100 * affected[side] / lung[side] if lung[side] else None for side in (RIGHT, LEFT))
    # A lung that is consolidated throughout may be missing from the mask, which would lower the grade unseen.
    grades = dict.fromkeys([grade(100 * inside / total), grade(100 * (inside + outside) / (total + outside))])
    return Involvement(
        lungs_ml=total * voxel_ml,
        both=100 * inside / total,
        right=right,
        left=left,
        added_ml=sum(added[1:]) * voxel_ml,
        outside_ml=outside * voxel_ml,
        grade=" to ".join(grades),
    )


def _midline(profile: np.ndarray) -> int | None:
    """Returns the sagittal plane in the deepest valley between two lungs, if there is such a valley."""
    rims = np.minimum(np.maximum.accumulate(profile), np.maximum.accumulate(profile[::-1])[::-1])
    depth = rims - profile
    deepest = np.flatnonzero(depth == depth.max())
    plane = int(deepest[len(deepest) // 2])
    return plane if profile[plane] < rims[plane] / 2 and rims[plane] > profile.max() / 10 else None
