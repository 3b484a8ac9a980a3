"""The checks of `lungext check` for ambiguous headers and implausible masks."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import SimpleITK as sitk

from nnunet_lungext.datasets.findings import Finding
from nnunet_lungext.imaging.geometry import describe_grid, lps_view, same_grid
from nnunet_lungext.imaging.mask_checks import AIR_HU, is_in_air, is_inverted, is_outside_body
from nnunet_lungext.imaging.nifti import NiftiFile
from nnunet_lungext.imaging.volumes import is_nifti, read_volume_header

_HEADER_REMEDY = "`lungext convert folder` writes a copy with an unambiguous header."


def check_header(path: Path, image: sitk.Image, *, is_read_by_nnunet: bool = True) -> Iterator[Finding]:
    """Yields a finding if other programs read the geometry of a file differently.

    Args:
        path: A volume of a raw dataset.
        image: The result of `read_volume(path)`.
        is_read_by_nnunet: If False, a difference cannot affect a run, and is only a warning.
    """
    # The reader has the geometry accessors of an image.
    itk_header = cast(sitk.Image | None, read_volume_header(path))
    if itk_header is None:
        yield Finding(
            f"{path} cannot be read by ITK, which nnU-Net uses: its sform is skewed, or its compression does not match "
            f"its file extension. {_HEADER_REMEDY}",
            is_read_by_nnunet,
        )
    elif not same_grid(itk_header, image) or not np.allclose(itk_header.GetSpacing(), image.GetSpacing(), rtol=1e-3):
        yield Finding(
            f"{path} has an ambiguous header (qform, sform or pixdim). It is read as {describe_grid(image)}, but "
            f"ITK, which nnU-Net uses, reads {_describe_itk_grid(itk_header)}. {_HEADER_REMEDY}",
            is_read_by_nnunet,
        )
    elif is_nifti(path) and NiftiFile(path).has_conflicting_forms():
        message = f"{path} has a qform that differs from its sform. nnU-Net and lungext use the sform. {_HEADER_REMEDY}"
        yield Finding(message, is_error=False)


def check_label_positions(
    path: Path, mask: sitk.Image, label_values: Sequence[int], ct: sitk.Image | None
) -> Iterator[Finding]:
    """Yields a finding for each label that is inverted or lies in air.

    Args:
        path: The mask's file, for the messages.
        mask: Its labels as uint8.
        label_values: The labels to check.
        ct: The scan in HU on the same grid, or None if the scan is not a CT.
    """
    for value in label_values:
        foreground = sitk.GetArrayViewFromImage(mask) == value
        if is_inverted(foreground):
            yield Finding(
                f"{path} is probably inverted: label {value} covers {foreground.mean():.0%} of the volume and nearly "
                "all of its border. Save it with 0 as the background."
            )
        elif ct is not None and is_in_air(foreground, sitk.GetArrayViewFromImage(ct)):
            is_outside = is_outside_body(lps_view(mask)[0] == value, lps_view(ct)[0])
            location = "outside the body" if is_outside else "inside the body, as only airways and bullae are"
            yield Finding(
                f"{path} has label {value} in air (median below {AIR_HU} HU) {location}. Check that the mask belongs "
                "to this scan, and is not flipped or shifted.",
                is_error=is_outside,
            )


def _describe_itk_grid(header: sitk.Image) -> str:
    return describe_grid(header) if header.GetDimension() == 3 else f"{header.GetDimension()} axes"
