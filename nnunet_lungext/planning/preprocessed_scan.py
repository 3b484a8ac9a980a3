"""One scan as a network sees it, and the way between its own grid and the network's.

nnU-Net's readers take only files, and may reorient them. A small probe shows how one would turn this scan, so that
the scan itself is read once, and may come from DICOM or from memory.
"""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from acvl_utils.cropping_and_padding.bounding_boxes import bounding_box_to_slice
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.geometry import long_axis
from nnunet_lungext.imaging.values import sampled, with_voxels
from nnunet_lungext.imaging.volumes import ITK_FILES, volume_ending, write_volume
from nnunet_lungext.planning.preprocessing import target_spacing

_PROBE_SHAPE = (2, 3, 4)


def same_in_plane_spacing(configuration: ConfigurationManager) -> bool:
    """Returns whether a quarter turn in the plane of the last two axes keeps an image's proportions."""
    return math.isclose(*configuration.spacing[-2:], rel_tol=0.01)


def as_nnunet_reads(image: sitk.Image, plans: PlansManager) -> tuple[np.ndarray, dict[str, Any]]:
    """Returns the voxels and the record of the geometry that the plans' reader makes of an image."""
    reader = plans.image_reader_writer_class()
    if ".nii.gz" not in reader.supported_file_endings:
        raise LungextError(f"The plans read pictures with {type(reader).__name__}, not scans. Use nnUNetv2_predict.")
    with tempfile.TemporaryDirectory() as scratch:
        write_volume(image, path := Path(scratch, "image.nii"))
        with ITK_FILES:
            voxels, properties = reader.read_images([str(path)])
    return voxels[0], properties


def _reader_turn(scan: sitk.Image, plans: PlansManager) -> tuple[list[int], tuple[int, ...]]:
    """Returns the order of axes, and then the flips, that the plans' reader applies to this scan's (z, y, x) voxels."""
    probe = sitk.GetImageFromArray(np.arange(math.prod(_PROBE_SHAPE), dtype=np.float32).reshape(_PROBE_SHAPE))
    probe.SetDirection(scan.GetDirection())
    read = as_nnunet_reads(probe, plans)[0]
    flips = tuple(axis for axis in range(3) if np.diff(read, axis=axis).max() < 0)
    return [_PROBE_SHAPE.index(length) for length in read.shape], flips


class PreprocessedScan:
    """Preprocesses a scan's channels, and with them any mask from the first stage of a cascade.

    Attributes:
        image: The first channel as it is stored.
        data: (C, z, y, x) on the network's grid.
        outside: nnU-Net's mask on that grid, which is -1 outside the scan.
        properties: nnU-Net's record of what it did.
        crop: What nnU-Net kept of the turned scan, which is all but a border of zeros.
        own_spacing: That of the turned scan, in mm.
        spacing: That of the network's grid.
        long_axis: The axis of both that runs between head and feet.
    """

    def __init__(
        self,
        channels: Sequence[sitk.Image],
        plans: PlansManager,
        configuration: ConfigurationManager,
        dataset_json: dict[str, Any],
        previous_stage: sitk.Image | None = None,
    ) -> None:
        self.image, self.plans, self.configuration = channels[0], plans, configuration
        self._order, self._flips = _reader_turn(self.image, plans)
        views = [self._as_read(sitk.GetArrayViewFromImage(channel)) for channel in channels]
        mask = None
        if previous_stage is not None:
            mask = self._as_read(sitk.GetArrayViewFromImage(previous_stage))[None].astype(np.int16)
        spacing = [self.image.GetSpacing()[::-1][axis] for axis in self._order]
        self.data, self.outside, self.properties = configuration.preprocessor_class(verbose=False).run_case_npy(
            views[0][None] if len(views) == 1 else np.stack(views),
            mask,
            {"spacing": spacing},
            plans,
            configuration,
            dataset_json,
        )
        self.crop = bounding_box_to_slice(self.properties["bbox_used_for_cropping"])
        self.own_spacing = [spacing[axis] for axis in plans.transpose_forward]
        self.spacing = target_spacing(self.own_spacing, configuration)
        self.long_axis = list(plans.transpose_forward).index(self._order.index(long_axis(self.image)))

    def confirm_reading(self, path: Path) -> None:
        """Refuses the scan's file if a reader that is not ITK's would see it differently."""
        reader = self.plans.image_reader_writer_class()
        if isinstance(reader, SimpleITKIO) or volume_ending(path.name) not in reader.supported_file_endings:
            return
        ours, theirs = self._as_read(sitk.GetArrayViewFromImage(self.image)), reader.read_images([str(path)])[0][0]
        if ours.shape != theirs.shape or not np.allclose(sampled(ours), sampled(theirs), atol=0.01):
            raise LungextError(
                f"ITK and the plans' {type(reader).__name__} read {path} differently, as when its qform and sform "
                "disagree. Export it again."
            )

    def turned(self, voxels: np.ndarray) -> np.ndarray:
        """Views values (z, y, x) on the grid of `image` as the scan was just before it was resampled."""
        return self._as_read(voxels).transpose(self.plans.transpose_forward)[self.crop]

    def to_network_grid(self, voxels: np.ndarray) -> np.ndarray:
        """Turns, crops and resamples values (z, y, x) on the grid of `image` just as the scan was."""
        cropped, resample = self.turned(voxels).astype(np.float32), self.configuration.resampling_fn_data
        return np.asarray(resample(cropped[None], self.data.shape[1:], self.own_spacing, self.spacing))[0]

    def to_scan_grid(self, values: np.ndarray) -> sitk.Image:
        """The way back, as float32. Any border of zeros that nnU-Net cropped off the scan gets 0."""
        whole = np.zeros(self.properties["shape_before_cropping"], np.float32)
        resample, shape = self.configuration.resampling_fn_data, whole[self.crop].shape
        whole[self.crop] = resample(values[None].astype(np.float32), shape, self.spacing, self.own_spacing)[0]
        return self.as_stored(whole.transpose(self.plans.transpose_backward))

    def as_stored(self, voxels: np.ndarray) -> sitk.Image:
        """Returns voxels that are in the reader's order, as nnU-Net's export gives them, on the grid of `image`."""
        turned_back = np.flip(voxels, self._flips).transpose(np.argsort(self._order))
        return with_voxels(self.image, np.ascontiguousarray(turned_back))

    def _as_read(self, voxels: np.ndarray) -> np.ndarray:
        return np.flip(voxels.transpose(self._order), self._flips)
