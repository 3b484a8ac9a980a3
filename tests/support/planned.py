"""A tiny planned dataset of phantoms, and trainers on it. The fixture `planned` in conftest.py serves it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIOWithReorient
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_lungext.demo.phantoms import chest_phantom
from nnunet_lungext.imaging.values import with_voxels
from nnunet_lungext.planning.configure import configure

DEVICE = torch.device(os.environ.get("LUNGEXT_TEST_DEVICE", "cpu"))
# CUDA computes in fp16 by default, and cuDNN may choose another algorithm for another copy of a network.
LOGIT_TOLERANCE = {"atol": 2e-2, "rtol": 2e-2} if DEVICE.type == "cuda" else {}
NAME = "Dataset900_Phantoms"
SHAPE = (16, 32, 32)
CASES = {"imagesTr": ["a0", "a1", "a2"], "imagesUnlabeled": ["u0", "u1", "u2"], "imagesTs": ["t0"]}
WITH_PET = ["a0", "a1", "u0", "t0"]
SPLITS = [{"train": ["a1", "a2"], "val": ["a0"]}, {"train": ["a0", "a2"], "val": ["a1"]}]
# Every mask holds 1 for lesions in the left lung, 2 for those in the right, and 3 in its first slices.
LABELS = {
    "lateral": {"labels": {"background": 0, "left": 1, "right": 2, "base": 3}},
    "classes": {"labels": {"background": 0, "first": 1, "second": 2, "base": 3}},
    "ignore": {"labels": {"background": 0, "first": 1, "second": 2, "ignore": 3}},
    "regions": {"labels": {"background": 0, "any": [1, 2, 3], "second": 2}, "regions_class_order": [1, 2]},
    "regions_ignore": {
        "labels": {"background": 0, "any": [1, 2], "second": 2, "ignore": 3},
        "regions_class_order": [1, 2],
    },
}
TINY = {"features": [8, 16, 16], "batch_size": 2, "epochs": 2, "iterations_per_epoch": 2, "seed": 1}
TINY |= {"val_iterations_per_epoch": 1, "save_every": 1}


def write_raw(folder):
    seed = 0
    for images, cases in CASES.items():
        for case in cases:
            phantom = chest_phantom(seed := seed + 1, SHAPE)
            (folder / images).mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(phantom.scan, folder / images / f"{case}_0000.nii.gz")
            if case in WITH_PET:
                (folder / "pet").mkdir(exist_ok=True)
                uptake = sitk.Cast(phantom.lesions, sitk.sitkFloat32) * 5 + 1
                sitk.WriteImage(sitk.BinShrink(uptake, [2, 2, 1]), folder / "pet" / f"{case}.nii.gz")
            if images == "imagesTr":
                mask = sitk.GetArrayFromImage(phantom.lesions) * sitk.GetArrayFromImage(phantom.lungs)
                mask[:2] = 3
                (folder / "labelsTr").mkdir(exist_ok=True)
                sitk.WriteImage(with_voxels(phantom.scan, mask), folder / "labelsTr" / f"{case}.nii.gz")
    dataset = {"channel_names": {"0": "CT"}, "numTraining": 3, "file_ending": ".nii.gz"}
    dataset |= LABELS["ignore"] | {"overwrite_image_reader_writer": "SimpleITKIOWithReorient"}
    (folder / "dataset.json").write_text(json.dumps(dataset))
    (folder / "splits_final.json").write_text(json.dumps(SPLITS))


def plan_phantoms(root):
    """Plans and preprocesses in this process, with the configurations `tiny` and `tiny2d`."""
    raw, preprocessed = root / "nnUNet_raw" / NAME, root / "nnUNet_preprocessed" / NAME
    write_raw(raw)
    preprocessed.mkdir(parents=True)
    results = [
        DatasetFingerprintExtractor.analyze_case(
            [str(raw / "imagesTr" / f"{case}_0000.nii.gz")],
            str(raw / "labelsTr" / f"{case}.nii.gz"),
            SimpleITKIOWithReorient,
        )
        for case in CASES["imagesTr"]
    ]
    hu = np.concatenate([result[2][0] for result in results]).astype(float)
    intensities = {"mean": hu.mean(), "median": np.median(hu), "std": hu.std(), "min": hu.min(), "max": hu.max()}
    intensities |= {"percentile_00_5": np.percentile(hu, 0.5), "percentile_99_5": np.percentile(hu, 99.5)}
    fingerprint = {
        "shapes_after_crop": [list(result[0]) for result in results],
        "spacings": [list(result[1]) for result in results],
        "median_relative_size_after_cropping": 1,
        "foreground_intensity_properties_per_channel": {"0": intensities},
    }
    (preprocessed / "dataset_fingerprint.json").write_text(json.dumps(fingerprint))
    ExperimentPlanner(900).plan_experiment()
    configure(900, "tiny", settings=TINY | {"patch_size": [16, 24, 32]})
    configure(900, "tiny2d", base="2d", settings=TINY | {"patch_size": [24, 32]})


@dataclass
class Planned:
    root: Path

    @property
    def raw(self):
        return self.root / "nnUNet_raw" / NAME

    @property
    def preprocessed(self):
        return self.root / "nnUNet_preprocessed" / NAME

    def trainer(self, trainer_class, configuration="tiny", *, fold=0, labels="classes", residual=False, **settings):
        """A trainer as nnUNetv2_train builds it. `settings` are added to the configuration."""
        plans = json.loads((self.preprocessed / "nnUNetPlans.json").read_text())
        entry = plans["configurations"][configuration]
        entry |= {f"lungext_{key}": value for key, value in settings.items()}
        if residual:
            architecture = entry["architecture"]
            architecture["network_class_name"] = architecture["network_class_name"].replace(
                "PlainConv", "ResidualEncoder"
            )
            architecture["arch_kwargs"]["n_blocks_per_stage"] = architecture["arch_kwargs"].pop("n_conv_per_stage")
        dataset = json.loads((self.preprocessed / "dataset.json").read_text()) | LABELS[labels]
        return trainer_class(plans | {"continue_training": False}, configuration, fold, dataset, DEVICE)

    def started(self, trainer_class, configuration="tiny", **options):
        """A trainer that is ready for `train_step(next(trainer.dataloader_train))`."""
        trainer = self.trainer(trainer_class, configuration, **options)
        trainer.on_train_start()
        return trainer


def next_batch(trainer):
    return next(trainer.dataloader_train)


def load_current_batch(trainer):
    """The batch of `trainer.step`, for tests that move it: some streams depend on the step."""
    return next(trainer.create_loader(trainer.streams, range(trainer.step, trainer.step + 1)))


def stock_predictor(trainer, folds=(0,)):
    """What nnUNetv2_predict loads from a trainer's results."""
    predictor = nnUNetPredictor(device=DEVICE, use_mirroring=False, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(trainer.output_folder_base, folds)
    return predictor


def weights(module):
    return {name: value.detach().clone() for name, value in module.state_dict().items()}


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
