"""Compares voxel grids, and puts a mask onto the grid of its scan."""

import itertools
from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk

from nnunet_lungext.errors import LungextError

# Headers round their numbers. A centre that is off by less than this still lies well inside its own voxel.
TOLERANCE_VOXELS = 0.25
# Axes that are orthogonal to within float32 precision are left as they are.
_ORTHOGONALITY_TOLERANCE = 1e-6


def index_to_world(image: sitk.Image) -> np.ndarray:
    """Returns the 4x4 matrix that takes a voxel's (x, y, z) index to its centre in LPS millimetres."""
    matrix = np.eye(4)
    matrix[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    matrix[:3, 3] = image.GetOrigin()
    return matrix


def set_affine(image: sitk.Image, affine: np.ndarray, name: str) -> None:
    """Sets the origin, spacing and direction of a 3D image, and removes skew that is due to rounding.

    Args:
        image: Modified in place.
        affine: The 4x4 matrix from (x, y, z) indices to LPS millimetres.
        name: Identifies the volume in error messages.

    Raises:
        LungextError: If `affine` is not finite or is singular, or if making its axes orthogonal would move a voxel by
            more than `TOLERANCE_VOXELS`.
    """
    if not _is_invertible(affine):
        raise LungextError(f"{name} has an invalid affine: it is singular or not finite. Export it again.")
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    direction = affine[:3, :3] / spacing
    skew = np.abs(direction.T @ direction - np.eye(3)).max()
    if skew > _ORTHOGONALITY_TOLERANCE:
        # The orthogonal Procrustes solution, weighted so that the longest axes rotate least.
        left, _, right = np.linalg.svd(direction * (spacing * image.GetSize()) ** 2)
        direction = left @ right
        orthogonal = affine.copy()
        orthogonal[:3, :3] = direction * spacing
        if _measure_displacement(orthogonal, affine, image.GetSize()) > TOLERANCE_VOXELS:
            degrees = np.degrees(np.arcsin(min(1, skew)))
            raise LungextError(
                f"{name} has a sheared grid, as from a tilted gantry: its axes are {degrees:.2g} degrees from "
                "orthogonal. Resample it onto an orthogonal grid."
            )
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetSpacing(spacing.tolist())
    image.SetDirection(direction.ravel().tolist())


def orthogonalize_axes(image: sitk.Image, name: str) -> sitk.Image:
    """Returns a 3D image unchanged if its direction matrix is orthonormal, and otherwise a copy after `set_affine`."""
    direction, affine = np.reshape(image.GetDirection(), (3, 3)), index_to_world(image)
    if _is_invertible(affine) and np.abs(direction.T @ direction - np.eye(3)).max() <= _ORTHOGONALITY_TOLERANCE:
        return image
    result = sitk.Image(image)
    set_affine(result, affine, name)
    return result


def _measure_displacement(affine: np.ndarray, reference: np.ndarray, size: Sequence[int]) -> float:
    """Returns how far two 4x4 affines put any voxel of a volume of `size` apart, in voxels of `reference`."""
    if not _is_invertible(reference):
        return np.inf
    corners = _corner_indices(size)
    return float(np.abs(np.linalg.solve(reference, affine) @ corners - corners).max())


def find_voxel_mapping(affine: np.ndarray, reference: np.ndarray, size: Sequence[int]) -> np.ndarray | None:
    """Returns the integer 4x4 matrix from the indices of a volume of `size` at `affine` to those of `reference`.

    Returns None unless flips, a permutation and a shift by whole voxels map one to the other within the tolerance.
    """
    if not (_is_invertible(affine) and _is_invertible(reference)):
        return None
    mapping = np.rint(np.linalg.solve(reference, affine))
    is_permutation = np.array_equal(mapping[:3, :3].T @ mapping[:3, :3], np.eye(3))
    if is_permutation and _measure_displacement(affine, reference @ mapping, size) <= TOLERANCE_VOXELS:
        return mapping
    return None


def orientation(image: sitk.Image) -> str:
    """Returns the sides of the body that the x, y and z index run towards, such as `LPS`."""
    return sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection())


def describe_grid(image: sitk.Image) -> str:
    """Returns size, spacing, orientation and origin, for messages."""
    size = "x".join(map(str, image.GetSize()))
    spacing = "x".join(f"{step:.4g}" for step in image.GetSpacing())
    origin = ", ".join(f"{position:.1f}" for position in image.GetOrigin())
    return f"{size} voxels of {spacing} mm, {orientation(image)}, from ({origin})"


def same_grid(first: sitk.Image, second: sitk.Image) -> bool:
    """Returns whether two volumes have the same voxels, within the tolerance, stored in the same order."""
    if first.GetSize() != second.GetSize():
        return False
    return _measure_displacement(index_to_world(first), index_to_world(second), first.GetSize()) <= TOLERANCE_VOXELS


def onto_grid(
    mask: sitk.Image, scan: sitk.Image, *, mask_name: str = "The mask", scan_name: str = "its scan"
) -> sitk.Image:
    """Returns the mask with the scan's voxel order and exact geometry. Nothing is interpolated.

    The mask may be stored in any of the 48 orientations. One that covers only part of the scan is padded with 0.
    The names are for the message.

    Raises:
        LungextError: If the mask's voxels are not the scan's, within a quarter of a voxel.
    """
    if mask.GetSize() == scan.GetSize() and np.array_equal(index_to_world(mask), index_to_world(scan)):
        return mask
    order, flips = turn_towards(mask, np.reshape(scan.GetDirection(), (3, 3)))
    turned = sitk.Image(mask) if order == [0, 1, 2] else sitk.PermuteAxes(mask, order)
    if any(flips):
        turned = sitk.Flip(turned, flips)
    if same_grid(turned, scan):
        turned.CopyInformation(scan)
        return turned
    if _has_position(mask) and (start := _find_start_index(turned, scan)) is not None:
        end_padding = np.subtract(scan.GetSize(), turned.GetSize()) - start
        padded = sitk.ConstantPad(turned, start.tolist(), end_padding.tolist())
        padded.CopyInformation(scan)
        return padded
    raise LungextError(
        f"{mask_name} ({describe_grid(mask)}) is not on the grid of {scan_name} ({describe_grid(scan)}). "
        "Check that they belong together, and export the mask with the scan as its reference."
    )


def share_space(first: sitk.Image, second: sitk.Image) -> bool:
    """Returns whether the boxes around two volumes overlap, whatever their grids."""
    corners = [(index_to_world(image) @ _corner_indices(image.GetSize()))[:3] for image in (first, second)]
    low = np.maximum(*(points.min(axis=1) for points in corners))
    high = np.minimum(*(points.max(axis=1) for points in corners))
    return bool((low <= high).all())


def lps_view(image: sitk.Image) -> tuple[np.ndarray, list[float]]:
    """Returns the voxels as (z, y, x), running towards the head, the back and the left, and the spacing likewise.

    Nothing is copied, so the array is valid only while `image` is alive.
    """
    order, flips = turn_towards(image, np.eye(3))
    voxels = sitk.GetArrayViewFromImage(image).T.transpose(order)
    voxels = np.flip(voxels, tuple(axis for axis in range(3) if flips[axis]))
    return voxels.T, [image.GetSpacing()[axis] for axis in reversed(order)]


def long_axis(image: sitk.Image) -> int:
    """Returns the axis of an image's (z, y, x) array that runs between head and feet."""
    return 2 - turn_towards(image, np.eye(3))[0][2]


def turn_towards(image: sitk.Image, direction: np.ndarray) -> tuple[list[int], list[bool]]:
    """Returns the order of the image's axes, and then the flips, that bring it closest to a direction matrix."""
    steps = np.linalg.solve(direction, np.reshape(image.GetDirection(), (3, 3)))
    order = list(max(itertools.permutations(range(3)), key=lambda axes: np.abs(steps[range(3), axes]).sum()))
    return order, (steps[range(3), order] < 0).tolist()


def _find_start_index(mask: sitk.Image, scan: sitk.Image) -> np.ndarray | None:
    """Returns the scan's (x, y, z) index of the mask's first voxel, if the mask is a subvolume in the same order."""
    mapping = find_voxel_mapping(index_to_world(mask), index_to_world(scan), mask.GetSize())
    if mapping is None or not np.array_equal(mapping[:3, :3], np.eye(3)):
        return None
    start = mapping[:3, 3]
    return start.astype(int) if (start >= 0).all() and (start + mask.GetSize() <= scan.GetSize()).all() else None


def _has_position(image: sitk.Image) -> bool:
    """Returns False for the affine of a NIfTI file with neither qform nor sform: LAS, centred on the origin."""
    centre = index_to_world(image) @ _corner_indices(image.GetSize()).mean(axis=1)
    return not (orientation(image) == "LAS" and np.allclose(centre[:3], 0, atol=1e-9))


def _is_invertible(affine: np.ndarray) -> bool:
    axes = affine[:3, :3]
    return bool(np.isfinite(affine).all() and abs(np.linalg.det(axes)) > 1e-6 * np.linalg.norm(axes, axis=0).prod())


def _corner_indices(size: Sequence[int]) -> np.ndarray:
    """Returns the eight corner voxels as the columns of a 4x8 matrix of homogeneous indices."""
    return np.array(list(itertools.product(*((0, length - 1) for length in size), (1,)))).T
