"""Reads a CT series in HU and a PET series in SUV."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom.acquisitions import validate_single_acquisition
from nnunet_lungext.imaging.dicom.limits import validate_size
from nnunet_lungext.imaging.dicom.parser import parsing, read_header
from nnunet_lungext.imaging.dicom.planes import Plane
from nnunet_lungext.imaging.dicom.series import Series
from nnunet_lungext.imaging.dicom.slices import Slice, read_slices
from nnunet_lungext.imaging.dicom.stack import Stack, normal_of, stack_planes
from nnunet_lungext.imaging.dicom.suv import suv_factors
from nnunet_lungext.imaging.dicom.tags import code, codes
from nnunet_lungext.imaging.limits import MAX_VOXEL_COUNT

_SAME_POSITION_MM = 0.02
_PARALLEL_COSINE = 0.99
# Scanners put an overview picture or a dose report into the series.
_MOST_STRAY_IMAGES = 2


@dataclass(frozen=True, eq=False)
class DicomScan:
    """A series as one volume.

    Attributes:
        image: Voxels and geometry only; no text from the headers.
        notes: What had to be repaired, such as a missing slice.
        instance_planes: Where each image lies, by SOPInstanceUID.
    """

    image: sitk.Image
    notes: tuple[str, ...]
    series: Series
    stack: Stack
    instance_planes: dict[str, Plane]


def read_ct(series: Series) -> DicomScan:
    """Returns a CT in HU: int16, or float32 if its values are not whole numbers within that range.

    Raises:
        LungextError: If a file is damaged, or the slices do not make one volume.
    """
    slices, stack, notes = _stacked(series)
    whole = all(map(_fits_int16, slices))
    return _scan(series, slices, stack, notes, [1.0] * len(slices), np.int16 if whole else np.float32)


def read_pet(series: Series) -> DicomScan:
    """Returns an attenuation-corrected PET in body-weight SUV (g/ml), as float32.

    Raises:
        LungextError: As `read_ct`, or if the headers do not allow SUV.
    """
    slices, stack, notes = _stacked(series)
    with parsing(str(series)):
        factors = suv_factors([part.header for part in slices], str(series))
    return _scan(series, slices, stack, notes, factors, np.float32)


def pet_corrections(series: Series) -> list[str]:
    """Returns the corrections that a PET has had, such as `SCAT`, judging by the header of one of its images.

    Raises:
        LungextError: If that header does not allow SUV.
    """
    with parsing(f"A file of {series}"):
        header = read_header(series.files[0], before="PixelData")
        suv_factors([header], str(series))
    return codes(header, "CorrectedImage")


def _scan(
    series: Series, slices: list[Slice], stack: Stack, notes: list[str], factors: Sequence[float], dtype: type
) -> DicomScan:
    def rescaled(index: int) -> np.ndarray:
        part, factor = slices[index], factors[index]
        if dtype is np.int16 and part.slope == 1:
            # Sums wrap around in 16 bits and still come out right, since the result is known to fit.
            return part.values.astype(np.int16, copy=False) + np.int64(part.intercept).astype(np.int16)
        return part.values * (part.slope * factor) + part.intercept * factor

    voxels: np.ndarray = np.empty(stack.shape, dtype)
    for index in range(len(voxels)):
        below, above, weight = stack.neighbours(index)
        if below == above:
            voxels[index] = rescaled(below)
        else:
            mixed = rescaled(below) * (1 - weight) + rescaled(above) * weight
            voxels[index] = np.rint(mixed) if dtype is np.int16 else mixed
    planes = {code(part.header, "SOPInstanceUID"): part.plane for part in slices}
    # Frees the files' bytes before the image copies the voxels.
    slices.clear()
    return DicomScan(stack.image(voxels), tuple(notes), series, stack, planes if len(planes) > 1 else {})


def _fits_int16(part: Slice) -> bool:
    ends = (int(stored) * part.slope + part.intercept for stored in (part.values.min(), part.values.max()))
    is_integer = part.values.dtype.kind != "f" and part.slope.is_integer() and part.intercept.is_integer()
    return is_integer and all(-(2**15) <= end < 2**15 for end in ends)


def _stacked(series: Series) -> tuple[list[Slice], Stack, list[str]]:
    if damage := series.damage(name_file=False):
        raise LungextError(damage)
    found: list[Slice] = []
    with parsing(str(series)):
        voxel_count = 0
        for path in series.files:
            file_slices = read_slices(path, series)
            voxel_count += sum(part.values.size for part in file_slices)
            validate_size(voxel_count, MAX_VOXEL_COUNT, "voxels")
            found += file_slices
        slices = _without_copies(_main_stack(found, series), series) if found else []
        if len(slices) < 2:
            raise LungextError(
                f"{series} has {len(slices)} grey slice(s) with ImagePositionPatient, ImageOrientationPatient and "
                "PixelSpacing. Export the whole 3D series."
            )
        validate_single_acquisition(slices, str(series))
        planes, thicknesses = [part.plane for part in slices], [part.thickness for part in slices]
        stack, notes = stack_planes(planes, thicknesses, str(series))
        validate_size(math.prod(stack.shape), MAX_VOXEL_COUNT, "voxels")
    return slices, stack, notes


def _main_stack(slices: list[Slice], series: Series) -> list[Slice]:
    """Returns the slices that are parallel to most others, sorted along their normal."""
    normals = np.cross(*np.array([part.plane.steps for part in slices]).swapaxes(0, 1))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    typical = np.abs(normals - np.median(normals, axis=0)).sum(axis=1).argmin()
    parallel = list(itertools.compress(slices, np.abs(normals @ normals[typical]) > _PARALLEL_COSINE))
    if len(slices) - len(parallel) > _MOST_STRAY_IMAGES:
        raise LungextError(f"{series} mixes images of several orientations. Export one plain axial reconstruction.")
    return sorted(parallel, key=lambda part: part.plane.origin @ normals[typical])


def _without_copies(slices: list[Slice], series: Series) -> list[Slice]:
    normal, kept = normal_of(slices[0].plane), slices[:1]
    for part in slices[1:]:
        last = kept[-1]
        if (part.plane.origin - last.plane.origin) @ normal > _SAME_POSITION_MM:
            kept.append(part)
        elif (part.slope, part.intercept) != (last.slope, last.intercept) or not np.array_equal(
            part.values, last.values
        ):
            first, second = (code(each.header, "InstanceNumber") for each in (last, part))
            raise LungextError(
                f"Images {first} and {second} of {series} differ but share the position z = "
                f"{part.plane.origin[2]:.1f} mm, as when a series holds several phases. Keep only one of each position."
            )
    return kept
