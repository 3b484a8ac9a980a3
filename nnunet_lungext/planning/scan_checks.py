"""Refuses a scan that the plans would turn into nonsense. nnU-Net takes any of these without a word."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.geometry import describe_grid, orthogonalize_axes, same_grid
from nnunet_lungext.imaging.limits import check_size
from nnunet_lungext.imaging.values import checked_hu, finite_range, is_eight_bit, sampled
from nnunet_lungext.imaging.volumes import read_volume

_HUMAN_SPACING_MM = (0.1, 20)
_LONGEST_BODY_MM = 2500
# A model of something other than people may be used on scans within this factor of its own spacing.
_SPACING_FACTOR = 8


def read_checked(files: Sequence[Path], plans: PlansManager, configuration: ConfigurationManager) -> list[sitk.Image]:
    """Reads and checks the files of a scan's channels."""
    channels = [read_volume(path, keep_nan=True) for path in files]
    check_channels(channels, list(map(str, files)), plans, configuration)
    return channels


def check_channels(
    channels: Sequence[sitk.Image], names: Sequence[str], plans: PlansManager, configuration: ConfigurationManager
) -> None:
    """Checks that a scan's channels are finite, on one grid, and on the scale of the training scans."""
    for index, (name, channel) in enumerate(zip(names, channels, strict=True)):
        low, high = finite_range(sitk.GetArrayViewFromImage(channel), name)
        if low == high:
            raise LungextError(f"{name} is blank: every voxel is {low:g}. Export it again.")
        labelled = plans.foreground_intensity_properties_per_channel[str(index)]
        if expects_hu(plans, configuration, index):
            checked_hu(channel, name)
            _refuse_windowed(channel, name, labelled["percentile_00_5"])
        elif _is_ct(configuration, index) and _in_grey_levels(labelled) and not is_eight_bit(channel):
            raise LungextError(f"{name} is not in 8-bit grey levels, as the training scans are. Window it like them.")
        if not same_grid(channel, channels[0]):
            raise LungextError(f"{name} is not on the grid of {names[0]}. Resample it onto that grid.")


def expects_hu(plans: PlansManager, configuration: ConfigurationManager, channel: int) -> bool:
    """Judges by the labelled voxels of the training scans, which are all that the plans know of them."""
    labelled = plans.foreground_intensity_properties_per_channel[str(channel)]
    # Datasets are also trained on as z-scores, or with 1024 added.
    normalised, offset = labelled["max"] - labelled["min"] < 50, labelled["min"] >= 0 and labelled["mean"] > 200
    return _is_ct(configuration, channel) and not (normalised or offset or _in_grey_levels(labelled))


def _is_ct(configuration: ConfigurationManager, channel: int) -> bool:
    return bool(configuration.normalization_schemes[channel] == "CTNormalization")


def _in_grey_levels(labelled: dict[str, float]) -> bool:
    return labelled["min"] >= 0 and labelled["max"] == 255


def _refuse_windowed(scan: sitk.Image, name: str, lowest_lesion: float) -> None:
    """A window piles voxels up on one value, with next to nothing below it but padding. 0 is also what masks leave."""
    sample = np.rint(sampled(sitk.GetArrayViewFromImage(scan)))
    values, counts = np.unique(sample[(sample > max(-700, lowest_lesion + 50)) & (sample < 0)], return_counts=True)
    if counts.max(initial=0) <= 0.1 * sample.size:
        return
    floor = values[counts.argmax()]
    if ((sample > -950) & (sample < floor - 50)).sum() < 0.2 * counts.max():
        raise LungextError(
            f"{name} has been windowed: {counts.max() / sample.size:.0%} of it is cut off at {floor:g} HU, while the "
            f"labelled lesions reach down to {lowest_lesion:.0f} HU. Export it again without a window."
        )


def check_grid(scan: sitk.Image, name: str, configuration: ConfigurationManager) -> None:
    """Checks that a scan is not sheared, has a plausible spacing in mm, and is within the size limit once resampled."""
    scan = orthogonalize_axes(scan, name)
    spacing, planned = np.array(scan.GetSpacing()), configuration.spacing
    finest = min(_HUMAN_SPACING_MM[0], min(planned) / _SPACING_FACTOR)
    coarsest = max(_HUMAN_SPACING_MM[1], max(planned) * _SPACING_FACTOR)
    extent = spacing * scan.GetSize()
    remedy = "Mend the spacing in its header, which must be in millimetres."
    if spacing.min() < finest or spacing.max() > coarsest or extent.max() > _LONGEST_BODY_MM:
        raise LungextError(f"{name} has a spacing that cannot be right ({describe_grid(scan)}). {remedy}")
    # A 2d configuration keeps the distance between slices, which is the largest.
    target = np.sort([*planned, spacing.max()][:3])
    check_size(round(math.prod(extent) / math.prod(target)), f"Resampled to the model's spacing, {name}")
    if len(planned) == 3 and (extent[np.argsort(spacing, kind="stable")] / target).min() < 1.5:
        raise LungextError(
            f"{name} ({describe_grid(scan)}) is under two voxels thick at the model's spacing. Export the whole scan."
        )
