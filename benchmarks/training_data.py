"""The dataset on which `training.py` runs: phantoms, with the plans that nnU-Net makes for real collections."""

import os
from pathlib import Path
from typing import NamedTuple

import SimpleITK as sitk
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner

from nnunet_lungext.datasets.folder import convert_folder
from nnunet_lungext.demo.phantoms import chest_phantom
from nnunet_lungext.files import write_json

DATASET_ID = 900


class MedianScan(NamedTuple):
    """A collection's median shape in voxels and spacing in mm, and the shape of its phantoms, along (z, y, x)."""

    shape: list[int]
    spacing: list[float]
    phantom_shape: list[int]


MEDIAN_SCANS = {
    # For a CPU, so the phantoms are only a little larger than a patch.
    "mosmed": MedianScan([41, 512, 512], [8.0, 0.74, 0.74], [32, 312, 312]),
    "chest": MedianScan([96, 256, 256], [3.0, 1.4, 1.4], [96, 256, 256]),
}


def plan_dataset(root: Path, scan: MedianScan, patch_size: list[int] | None) -> None:
    """Points nnU-Net's paths at `root`, and plans a dataset of two labelled and two unlabelled phantoms with PET."""
    for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        os.environ[variable] = str(root / variable)
    for seed in range(4):
        phantom = chest_phantom(seed)
        volumes = {"images": phantom.scan, "pet": sitk.Cast(phantom.lesions, sitk.sitkFloat32) * 5 + 1}
        extent = [length * step for length, step in zip(scan.phantom_shape, scan.spacing, strict=True)]
        for name, volume in (volumes | ({"labels": phantom.lesions} if seed < 2 else {})).items():
            volume.SetSpacing([mm / length for mm, length in zip(extent[::-1], volume.GetSize(), strict=True)])
            (root / "source" / name).mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(volume, root / "source" / name / f"phantom{seed}.nii.gz")
    directory = root / "nnUNet_preprocessed" / convert_folder(root / "source", dataset_id=DATASET_ID).folder.name
    directory.mkdir(parents=True)
    hu = {"mean": -450, "median": -450, "std": 200, "min": -1000, "max": 200}
    hu |= {"percentile_00_5": -900, "percentile_99_5": 100}
    fingerprint = {
        "shapes_after_crop": [scan.shape] * 2,
        "spacings": [scan.spacing] * 2,
        "median_relative_size_after_cropping": 1,
        "foreground_intensity_properties_per_channel": {0: hu},
    }
    write_json(directory / "dataset_fingerprint.json", fingerprint)
    plans = ExperimentPlanner(DATASET_ID).plan_experiment()
    if patch_size:
        # Written directly, so that the planned network stays as it is.
        plans["configurations"]["3d_fullres"]["patch_size"] = patch_size
    write_json(directory / "nnUNetPlans.json", plans)
