"""Reads, checks and preprocesses a scan for a predictor."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.label_handling.label_handling import convert_labelmap_to_one_hot

from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.imaging.dicom import read_dicom_scan
from nnunet_lungext.imaging.geometry import onto_grid
from nnunet_lungext.imaging.values import checked_labels, checked_window, eight_bit_to_hu, is_eight_bit
from nnunet_lungext.imaging.volumes import read_volume
from nnunet_lungext.planning.preprocessed_scan import PreprocessedScan
from nnunet_lungext.planning.preprocessing import FastConfiguration, UnlabelledConfiguration
from nnunet_lungext.planning.scan_checks import check_channels, check_grid, expects_hu

# A NIfTI, NRRD or MetaImage file, a folder with one DICOM series, or an image in memory.
Channel = Path | str | sitk.Image
Scan = Channel | Sequence[Channel]


def refuse_empty_predictor(predictor: nnUNetPredictor) -> None:
    if not predictor.list_of_parameters:
        raise UsageError("The predictor holds no model. Call its initialize_from_trained_model_folder first.")


def channel_count(predictor: nnUNetPredictor) -> int:
    """Returns how many images make one scan. A cascade's mask does not count."""
    return len(predictor.configuration_manager.normalization_schemes)


def preprocess_for(
    predictor: nnUNetPredictor,
    scan: Scan,
    *,
    name: str = "The scan",
    window: Sequence[float] | None = None,
    previous_stage: Channel | None = None,
) -> PreprocessedScan:
    """Checks a scan, and preprocesses it by the plans of the predictor's model.

    Args:
        name: What messages call an image in memory.
        window: The HU that 0 and 255 stand for, if the scan is 8-bit.
        previous_stage: The mask that the second stage of a cascade refines.
    """
    refuse_empty_predictor(predictor)
    plans, planned = predictor.plans_manager, predictor.configuration_manager
    if bool(planned.previous_stage_name) != (previous_stage is not None):
        raise UsageError("The second stage of a cascade, and no other model, takes the masks of the previous stage.")
    given = [scan] if isinstance(scan, Channel) else list(scan)
    wanted = channel_count(predictor)
    if len(given) != wanted:
        raise UsageError(f"The model takes one file for each of its {wanted} channel(s), but got {len(given)}.")
    window = checked_window(window)

    names = [name if isinstance(each, sitk.Image) else str(each) for each in given]
    channels = list(map(_read, given))
    check_grid(channels[0], names[0], planned)
    mapped = expects_hu(plans, planned, 0) and is_eight_bit(channels[0])
    if mapped:
        if window is None:
            raise LungextError(
                f"{names[0]} holds 8-bit grey levels, not HU. Give the HU that 0 and 255 stand for, as in "
                "--window -1250 250. Scans in HU are not changed by it."
            )
        channels[0] = eight_bit_to_hu(channels[0], window)
    check_channels(channels, names, plans, planned)

    if previous_stage is None:
        preprocessed = PreprocessedScan(
            channels, plans, UnlabelledConfiguration(planned.configuration), predictor.dataset_json
        )
    else:
        mask_name = "The previous stage's mask" if isinstance(previous_stage, sitk.Image) else str(previous_stage)
        mask = checked_labels(_read(previous_stage), mask_name)
        mask = onto_grid(mask, channels[0], mask_name=mask_name, scan_name=names[0])
        configuration = FastConfiguration(planned.configuration)
        preprocessed = PreprocessedScan(channels, plans, configuration, predictor.dataset_json, mask)
        labels = predictor.label_manager.foreground_labels
        hints = convert_labelmap_to_one_hot(preprocessed.outside[0], labels, preprocessed.data.dtype)
        preprocessed.data = np.vstack([preprocessed.data, hints])
    if not isinstance(given[0], sitk.Image) and not mapped:
        preprocessed.confirm_reading(Path(given[0]))
    return preprocessed


def _read(channel: Channel) -> sitk.Image:
    if isinstance(channel, sitk.Image):
        if channel.GetDimension() != 3 or channel.GetNumberOfComponentsPerPixel() != 1:
            raise UsageError(f"A scan is one 3D image with one value per voxel, not of size {channel.GetSize()}.")
        return channel
    path = Path(channel)
    if path.is_dir():
        return read_dicom_scan(path).image
    return read_volume(path, keep_nan=True)
