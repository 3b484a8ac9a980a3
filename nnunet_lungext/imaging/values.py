"""Checks and converts what voxels hold: HU in a scan, labels in a mask, SUV in a PET.

`name` is always what a message calls the volume.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk
from isal import isal_zlib

from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.imaging.geometry import describe_grid, lps_view, share_space

# No CT spans fewer HU than this; scans scaled to 0..1 or to z-scores do.
_NARROWEST_CT_RANGE = 50
# The mean SUV of a body is about 1, while the mean of the same scan in Bq/ml is in the hundreds or thousands.
_HIGHEST_MEAN_SUV = 50
_INT16 = np.iinfo(np.int16)


def is_eight_bit(scan: sitk.Image) -> bool:
    """Returns whether a scan holds grey levels from 0 to 255, whichever type they are stored in."""
    voxels = sitk.GetArrayViewFromImage(scan)
    return bool(voxels.min() >= 0 and _NARROWEST_CT_RANGE <= voxels.max() <= 255)


def checked_window(window: Sequence[float] | None) -> tuple[float, float] | None:
    """Returns the HU that a user's 8-bit scans run between, if given."""
    if window is None:
        return None
    if len(window) != 2 or not -4096 <= window[0] < min(0, window[1]) or not window[1] < 30000:
        raise UsageError(
            f"The window must be its lowest and its highest HU, as in --window -1250 250, not {tuple(window)}. "
            "From a level and a width, they are level - width / 2 and level + width / 2."
        )
    return float(window[0]), float(window[1])


def eight_bit_to_hu(scan: sitk.Image, window: tuple[float, float]) -> sitk.Image:
    """Returns whole HU for a scan whose grey levels 0 and 255 stand for the window's low and high end."""
    low, high = window
    hu = sitk.GetArrayViewFromImage(scan) * np.float32((high - low) / 255)
    hu += low
    return with_voxels(scan, np.rint(hu, out=hu).astype(np.int16))


def checked_hu(scan: sitk.Image, name: str) -> sitk.Image:
    """Returns a CT as int16 if that loses nothing, else as float32.

    Raises:
        LungextError: If its values cannot be HU.
    """
    voxels = sitk.GetArrayViewFromImage(scan)
    low, high = finite_range(voxels, name)
    if low >= 0 or high - low < _NARROWEST_CT_RANGE:
        raise LungextError(
            f"{name} is not a CT in HU: its values run from {low:g} to {high:g}, where air is -1000 and water 0. "
            "Export it again without windowing, offset or normalisation."
        )
    if fault := _other_scale(voxels):
        raise LungextError(f"{name} is not a CT in HU: {fault}")
    if voxels.dtype == np.int16:
        return scan
    if low >= _INT16.min and high <= _INT16.max:
        whole = voxels.astype(np.int16)
        if np.array_equal(whole, voxels):
            return with_voxels(scan, whole)
    return sitk.Cast(scan, sitk.sitkFloat32)


def checked_pet(pet: sitk.Image, scan: sitk.Image, name: str) -> sitk.Image:
    """Returns a PET as float32.

    Raises:
        LungextError: If its values cannot be SUV, or it lies outside its scan.
    """
    if not share_space(pet, scan):
        raise LungextError(
            f"{name} ({describe_grid(pet)}) lies outside its scan ({describe_grid(scan)}). "
            "Register it to the scan, or leave it out."
        )
    voxels = sitk.GetArrayViewFromImage(pet)
    low, high = finite_range(voxels, name)
    if low == high or not 0 < voxels.mean() < _HIGHEST_MEAN_SUV:
        raise LungextError(
            f"{name} is not a PET in SUV: its values run from {low:g} to {high:g}, with a mean of {voxels.mean():.3g}. "
            "Export it again in body-weight SUV."
        )
    return sitk.Cast(pet, sitk.sitkFloat32)


def checked_labels(mask: sitk.Image, name: str) -> sitk.Image:
    """Returns a mask as uint8.

    Raises:
        LungextError: If it holds anything but whole numbers from 0 to 255.
    """
    voxels = sitk.GetArrayViewFromImage(mask)
    if voxels.dtype == np.uint8:
        return mask
    low, high = finite_range(voxels, name)
    if low >= 0 and high <= 255:
        # NIfTI's scale factor leaves a stored 1 as, say, 0.99999994.
        whole = (np.rint(voxels) if voxels.dtype.kind == "f" else voxels).astype(np.uint8)
        if voxels.dtype.kind != "f" or np.abs(voxels - whole).max() < 1e-3:
            return with_voxels(mask, whole)
    raise LungextError(
        f"{name} is not a label mask: its values, from {low:g} to {high:g}, are not all whole numbers from 0 to 255. "
        "Export it again as labels, and resample masks only by nearest neighbour."
    )


def label_counts(mask: sitk.Image) -> dict[int, int]:
    """Returns the number of voxels of each label but 0 in a uint8 mask."""
    voxels = sitk.GetArrayViewFromImage(mask)
    counts = np.zeros(256, np.int64)
    for plane in voxels:
        counts += np.bincount(plane[plane != 0], minlength=256)
    return {int(label): int(counts[label]) for label in np.flatnonzero(counts)}


def voxel_digest(scan: sitk.Image) -> str:
    """Returns a hash of the voxels that is the same in every stored orientation and pixel type."""
    voxels, _ = lps_view(scan)
    # A checksum for each slice is ample against chance, and is faster than hashing every voxel.
    checksums = [isal_zlib.crc32(np.ascontiguousarray(plane, np.float32).data) for plane in voxels]
    return hashlib.sha256(str((voxels.shape, checksums)).encode()).hexdigest()


def with_voxels(image: sitk.Image, voxels: np.ndarray) -> sitk.Image:
    """Returns a (z, y, x) array as a volume with the geometry of `image`."""
    result = sitk.GetImageFromArray(voxels)
    result.CopyInformation(image)
    return result


def sampled(voxels: np.ndarray) -> np.ndarray:
    """Returns about a million of a volume's voxels, evenly spread, or all of a smaller one."""
    step = max(1, round((voxels.size / 1e6) ** (1 / 3)))
    return voxels[::step, ::step, ::step].copy()


def _other_scale(voxels: np.ndarray) -> str | None:
    """The range alone does not tell, since scanners pad the corners with such values as -2000."""
    sample = sampled(voxels)

    def share(low: float, high: float) -> float:
        return float(((low < sample) & (sample < high)).mean())

    shifted = "its air and soft tissue lie about 1024 too {}. Export it again with the rescale intercept applied once."
    # Soft tissue where only dense bone should be, and neither lung nor skin.
    if share(850, 1150) > max(0.05, 5 * share(-900, -200)):
        return shifted.format("high")
    # Lung where nothing should be, or air there and hardly any soft tissue.
    if share(-1950, -1550) > max(0.02, share(-200, 200)) or share(-2100, -1950) > max(0.05, 30 * share(-200, 200)):
        return shifted.format("low")
    # Much that is as dense as contrast agent, but neither bone nor fat nor lung.
    if share(100, 300) > max(0.05, 50 * share(300, np.inf), 10 * share(-900, -50)):
        return "it holds 8-bit grey levels that were resampled or padded. Use the scan as it was before that."
    # Every CT of the chest has air, lung or fat. In an MRI or a PET, only resampling leaves negative values.
    negative_fraction = share(-1100, -50)
    if share(100, np.inf) > max(0.05, 25 * negative_fraction) or share(400, np.inf) > max(0.1, 2 * negative_fraction):
        return (
            f"{share(100, np.inf):.0%} of its voxels are above 100, and only {negative_fraction:.1%} in the range of "
            "air, lung and fat (-1100 to -50), as in an MRI. Use a CT, cropped no closer than the surrounding lung."
        )
    return None


def finite_range(voxels: np.ndarray, name: str) -> tuple[float, float]:
    """Returns the lowest and the highest value, and refuses NaN and infinity."""
    low, high = float(voxels.min()), float(voxels.max())
    if not np.isfinite([low, high]).all():
        raise LungextError(f"{name} holds NaN or infinite values. Replace them, or export it again.")
    return low, high
