"""Detects a series whose slices alternate between acquisitions, such as two phases half a slice spacing apart."""

from collections.abc import Hashable, Sequence
from itertools import groupby

import numpy as np

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom.slices import Slice
from nnunet_lungext.imaging.dicom.tags import code, frame_group, get_optional_number, items, parse_time

# Each may change along a volume, as in a step-and-shoot scan, but does not return to an earlier value.
_IMAGE_KEYWORDS = ("AcquisitionNumber", "TemporalPositionIdentifier", "ConvolutionKernel", "KVP")
_FRAME_KEYWORDS = ("FrameAcquisitionNumber", "TemporalPositionIndex", "StackID")
# One recurrence is a part that was scanned again and replaced.
_MIN_RECURRENCE_COUNT = 2
_MIN_ACQUISITION_INTERVAL_SECONDS = 2
_MIN_SLICE_COUNT = 6
# In one acquisition, adjacent slices differ no more than slices two apart.
_MAX_DIFFERENCE_RATIO = 1.5
_SAMPLES_PER_AXIS = 48


def validate_single_acquisition(slices: Sequence[Slice], name: str) -> None:
    """Rejects slices that interleave acquisitions. Acquisitions that follow one another along the axis are accepted.

    Args:
        slices: At distinct positions, and sorted along their normal.
        name: The series, for the message.

    Raises:
        LungextError: If the headers or the pixel values alternate.
    """
    if evidence := _find_alternating_attribute(slices) or ("pixel values" if _has_alternating_values(slices) else ""):
        raise LungextError(
            f"{name} interleaves several acquisitions, such as two phases: its slices alternate in {evidence}. "
            "Keep the files of one acquisition only."
        )


def _find_alternating_attribute(slices: Sequence[Slice]) -> str:
    labels: dict[str, Sequence[Hashable]] = {
        keyword: [code(part.header, keyword) for part in slices] for keyword in _IMAGE_KEYWORDS
    }
    if items(slices[0].header, "PerFrameFunctionalGroupsSequence"):
        contents = [frame_group(part.header, part.frame_index, "FrameContentSequence") for part in slices]
        labels |= {keyword: [str(content.get(keyword) or "") for content in contents] for keyword in _FRAME_KEYWORDS}
    labels["AcquisitionTime"] = _cluster_times(slices)
    for keyword, values in labels.items():
        runs = [value for value, _ in groupby(filter(None, values))]
        if len(runs) - len(set(runs)) >= _MIN_RECURRENCE_COUNT:
            return keyword
    return "InstanceNumber" if _has_alternating_numbers(slices) else ""


def _cluster_times(slices: Sequence[Slice]) -> list[int]:
    """Returns a label for each slice, shared by those acquired without a pause; none if the times are unusable."""
    try:
        times = np.array([parse_time(code(part.header, "AcquisitionTime")) for part in slices])
    except ValueError:
        return []
    distinct = np.unique(times)
    starts = distinct[np.diff(distinct, prepend=-np.inf) > _MIN_ACQUISITION_INTERVAL_SECONDS]
    # Times that an anonymiser randomised give about one cluster per slice.
    return np.searchsorted(starts, times, side="right").tolist() if 3 * len(starts) <= len(slices) else []


def _has_alternating_numbers(slices: Sequence[Slice]) -> bool:
    """Returns whether the even and the odd slices are each numbered consecutively, as in 1, 41, 2, 42."""
    numbers = np.array([get_optional_number(part.header, "InstanceNumber") for part in slices])
    return len(slices) >= _MIN_SLICE_COUNT and bool((np.abs(numbers[2:] - numbers[:-2]) == 1).all())


def _has_alternating_values(slices: Sequence[Slice]) -> bool:
    if len(slices) < _MIN_SLICE_COUNT or len({part.plane.shape for part in slices}) > 1:
        return False
    stride = max(1, min(slices[0].plane.shape) // _SAMPLES_PER_AXIS)
    samples = np.array([part.values[::stride, ::stride] * part.slope + part.intercept for part in slices], np.float32)
    adjacent, two_apart = (np.median(np.abs(samples[lag:] - samples[:-lag]).mean(axis=(1, 2))) for lag in (1, 2))
    return bool(adjacent > _MAX_DIFFERENCE_RATIO * two_apart)
