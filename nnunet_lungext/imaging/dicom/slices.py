"""Reads the slices in one file of a CT or PET series."""

from dataclasses import dataclass

import numpy as np
from pydicom.dataset import Dataset

from nnunet_lungext.imaging.dicom.limits import UnsupportedDataError, validate_size
from nnunet_lungext.imaging.dicom.modality import has_non_image_class
from nnunet_lungext.imaging.dicom.padding import get_padding_range, select_padding
from nnunet_lungext.imaging.dicom.parser import parsing, read_file
from nnunet_lungext.imaging.dicom.pixels import FrameDecoder
from nnunet_lungext.imaging.dicom.planes import Plane, plane_of
from nnunet_lungext.imaging.dicom.series import Series
from nnunet_lungext.imaging.dicom.tags import code, frame_count, frame_group, get_optional_number, number
from nnunet_lungext.imaging.limits import MAX_VOXEL_COUNT

# The material maps of multi-energy CT: effective atomic number, electron density, concentration and percentage.
_NON_HU_RESCALE_TYPES = ("Z_EFF", "ED", "EDW", "MGML", "PCT")
_AIR_HU = -1000
_PADDING_HU = -1024


@dataclass(frozen=True, eq=False)
class Slice:
    """One frame. `values * slope + intercept` is in the modality's units. `thickness` is in mm, or 0 if unknown."""

    header: Dataset
    frame_index: int
    plane: Plane
    values: np.ndarray
    slope: float
    intercept: float
    thickness: float


def read_slices(path: str, series: Series) -> list[Slice]:
    """Returns the greyscale frames of a file that have a position.

    Raises:
        LungextError: If the file is corrupt or unsupported, or the series would exceed the size limit.
    """
    with parsing(f"A file of {series}"):
        dataset = read_file(path)
        name = " ".join(filter(None, ["Image", code(dataset, "InstanceNumber"), f"of {series}"]))
    with parsing(name):
        if "PixelData" not in dataset:
            if has_non_image_class(dataset):
                return []
            if "FloatPixelData" in dataset or "DoubleFloatPixelData" in dataset:
                raise UnsupportedDataError("has floating-point pixels, which are unsupported. Export it as integers.")
            raise EOFError("it has no pixels")
        # A coloured picture, such as a fused view, holds no measurements.
        is_grey = code(dataset, "PhotometricInterpretation") in ("MONOCHROME1", "MONOCHROME2", "")
        planes = {index: plane_of(dataset, index) for index in range(frame_count(dataset) if is_grey else 0)}
        slices = []
        if any(planes.values()):
            decoder = FrameDecoder(dataset)
            slice_count = max(decoder.frame_count, len(series.files))
            validate_size(slice_count * decoder.shape[0] * decoder.shape[1], MAX_VOXEL_COUNT, "voxels for its series")
            slices = [_read_slice(dataset, decoder, index, plane, series) for index, plane in planes.items() if plane]
        del dataset.PixelData
    return slices


def _read_slice(dataset: Dataset, decoder: FrameDecoder, index: int, plane: Plane, series: Series) -> Slice:
    rescale = frame_group(dataset, index, "PixelValueTransformationSequence")
    slope, intercept = number(rescale, "RescaleSlope", 1), number(rescale, "RescaleIntercept")
    if series.modality == "CT" and (units := code(rescale, "RescaleType")) in _NON_HU_RESCALE_TYPES:
        raise UnsupportedDataError(f"is not in HU: its RescaleType is {units}. Export a conventional reconstruction.")
    raw = decoder.decode_raw_frame(index)
    values = decoder.clear_unused_bits(raw)
    if bounds := get_padding_range(dataset, raw.dtype):
        background, fill = (_AIR_HU, _PADDING_HU) if series.modality == "CT" else (0, 0)
        # Padding that is already at or below air is kept, as other readers keep it.
        if (decoder.clear_unused_bits(np.array(bounds).astype(raw.dtype)) * slope + intercept).max() > background:
            # A padding value may lie outside the range of BitsStored.
            is_declared = np.logical_or(*((bounds[0] <= each) & (each <= bounds[1]) for each in (raw, values)))
            if is_declared.any():
                rescaled = values * slope + intercept
                rescaled[select_padding(is_declared, rescaled)] = fill
                dtype = np.int32 if slope.is_integer() and intercept.is_integer() else np.float32
                values, slope, intercept = rescaled.astype(dtype), 1.0, 0.0
    thickness = get_optional_number(frame_group(dataset, index, "PixelMeasuresSequence"), "SliceThickness")
    return Slice(dataset, index, plane, values, slope, intercept, thickness)
