"""The scans that have a PET, preprocessed once with the PET as an extra channel."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_lungext.datasets.layout import PET_FOLDER
from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.values import checked_pet, with_voxels
from nnunet_lungext.imaging.volumes import read_volume
from nnunet_lungext.settings.connected import PetScale
from nnunet_lungext.training.inventory import Inventory
from nnunet_lungext.training.pool import ScanPreprocessor, UnlabelledPool, open_scans

_PERCENTILE = 99.9


def pet_on_scan(pet: sitk.Image, scan: sitk.Image) -> tuple[np.ndarray, np.ndarray]:
    """Returns a PET on the scan's voxels (z, y, x), by their positions in space, and which of them it covers."""
    # Continued past its edge, so that no later resampling mixes zeros into covered voxels.
    values = sitk.Resample(
        pet, scan, sitk.Transform(), sitk.sitkLinear, 0, sitk.sitkFloat32, useNearestNeighborExtrapolator=True
    )
    ones = with_voxels(pet, np.ones(pet.GetSize()[::-1], np.uint8))
    covered = sitk.Resample(ones, scan, sitk.Transform(), sitk.sitkNearestNeighbor)
    return sitk.GetArrayFromImage(values), sitk.GetArrayFromImage(covered).astype(bool)


@dataclass(frozen=True)
class PetPreprocessor(ScanPreprocessor):
    """Stores the scaled PET and its coverage after a scan's channels. A case's last file is its PET."""

    scale: PetScale

    def __call__(self, case: str, folder: Path) -> None:
        *channels, path = self.paths(case)
        scan = self.preprocess_scan(channels)
        suv, covered = pet_on_scan(checked_pet(read_volume(path), scan.image, str(path)), scan.image)
        # Some reconstructions leave slightly negative values.
        suv, covered = scan.to_network_grid(suv).clip(0), scan.to_network_grid(covered) > 0.5
        top = np.percentile(suv[covered], _PERCENTILE) if covered.any() else 0
        if top == 0:
            raise LungextError(
                f"{path} shows no uptake inside {channels[0]}. Register it to that scan, or move it away."
            )
        target = np.log1p(suv) if self.scale == "log" else suv / top
        self.save_entry(np.concatenate([scan.data, [target * covered, covered]], dtype=np.float32), scan, folder)


def open_pet_scans(
    build: PetPreprocessor, inventory: Inventory, training_cases: Collection[str], validation_cases: Collection[str]
) -> AbstractContextManager[UnlabelledPool]:
    """Opens a fold's training and unlabelled cases that have a PET, without those of validation and test patients."""
    dataset, ending = build.plans.dataset_name, build.dataset_json["file_ending"]
    if inventory.stray_pet:
        raise LungextError(
            f"$nnUNet_raw/{dataset}/{inventory.stray_pet[0]} is the PET of no case. Name it CASE{ending}, "
            f"after the scan CASE_0000{ending}, or move it away. `lungext check` lists all such files."
        )
    cases = inventory.trainable(inventory.pet.keys() & {*training_cases, *inventory.unlabelled}, validation_cases)
    if not cases:
        found = "PET only for patients that this fold may not train on" if inventory.pet else "none for training scans"
        raise LungextError(
            f"This trainer learns from PET, but {dataset} has {found}. For labelled or unlabelled cases, "
            f"put the PET into $nnUNet_raw/{dataset}/{PET_FOLDER} as CASE{ending}, in SUV and on any grid in the "
            "scan's space, and start again; it needs no planning. Or train with -tr nnUNetTrainerLungSupervised."
        )
    return open_scans(build, inventory, cases, name=f"pet_{build.scale}", description="Preprocessing scans with PET")
