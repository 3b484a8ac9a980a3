"""The PET that a connected U-Net predicts from a CT."""

import copy

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor, nn

from nnunet_lungext.errors import UsageError
from nnunet_lungext.imaging.values import with_voxels
from nnunet_lungext.inference.scans import Scan, preprocess_for, refuse_empty_predictor
from nnunet_lungext.networks.connected.network import ConnectedUNet
from nnunet_lungext.planning.preprocessed_scan import PreprocessedScan
from nnunet_lungext.settings import Settings

# nnU-Net blends tiles in fp16, and near a scan's corners its weights are so small that it rounds to whole numbers.
_GAIN = 32


class _Amplified(nn.Module):
    """U1 alone, under the name that it has in a checkpoint."""

    def __init__(self, pet_unet: nn.Module) -> None:
        super().__init__()
        self.pet_unet = pet_unet

    def forward(self, x: Tensor) -> Tensor:
        return _GAIN * self.pet_unet(x)


def predict_pseudo_pet(predictor: nnUNetPredictor, scan: Scan) -> sitk.Image:
    """Returns the pseudo-PET of a CT as float32, on the CT's own grid and in its stored orientation.

    It is in SUV, or with `connected_pet_scale=percentile` a share of the scan's 99.9th percentile. It is a network's
    guess from anatomy, not a measurement.

    Args:
        predictor: Holds a model of `nnUNetTrainerConnectedUNet`. Its folds, mirroring and tile step apply.
        scan: A file, a folder of DICOM or an image; or a list with one per channel.

    Raises:
        LungextError: If the model has not learned PET, or the scan is corrupt or not in HU.
    """
    pet_network(predictor)
    return pseudo_pet_of(predictor, preprocess_for(predictor, scan))


def pet_network(predictor: nnUNetPredictor) -> nn.Module:
    """Returns the part of the predictor's network that has learned PET, and refuses a model without one."""
    refuse_empty_predictor(predictor)
    network = getattr(predictor.network, "_orig_mod", predictor.network)
    if not isinstance(network, ConnectedUNet):
        raise UsageError(f"{predictor.trainer_name} predicts no PET. Train with -tr nnUNetTrainerConnectedUNet.")
    if not _settings(predictor).connected_pet:
        raise UsageError("This model was trained with connected_pet=false, and has seen no PET. Train one with it.")
    return network.pet_unet


def _settings(predictor: nnUNetPredictor) -> Settings:
    return Settings.from_configuration(predictor.configuration_manager.configuration)


def pseudo_pet_of(predictor: nnUNetPredictor, preprocessed: PreprocessedScan) -> sitk.Image:
    """As `predict_pseudo_pet`, for a scan that is preprocessed already."""
    regressor = copy.copy(predictor)
    regressor.network = _Amplified(pet_network(predictor))
    names = list(regressor.network.state_dict())
    regressor.list_of_parameters = [{name: fold[name] for name in names} for fold in predictor.list_of_parameters]
    # The sliding window makes room for as many outputs as this has heads.
    regressor.label_manager = LabelManager({"background": 0}, None)
    amplified = regressor.predict_logits_from_preprocessed_data(torch.from_numpy(preprocessed.data))
    scaled = preprocessed.to_scan_grid(amplified[0].float().clamp_min(0).numpy() / _GAIN)
    if _settings(predictor).connected_pet_scale == "percentile":
        return scaled
    return with_voxels(scaled, np.expm1(sitk.GetArrayViewFromImage(scaled)))
