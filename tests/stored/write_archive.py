"""Writes what a release stores, and the outputs that it gives, into one archive of test data.

Run it with that release on PYTHONPATH and its commands on PATH: `python write_archive.py ARCHIVE.tar.xz`.
release-0.1.0.tar.xz was written by commit 2650501 with nnU-Net 2.8.1. Never rewrite an archive: add one per release.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch

from nnunet_lungext import trainers
from nnunet_lungext.analysis.evaluation import evaluate
from nnunet_lungext.datasets.folder import convert_folder
from nnunet_lungext.demo.phantoms import chest_phantom
from nnunet_lungext.inference.batch import predict
from nnunet_lungext.inference.predictor import LungextPredictor
from nnunet_lungext.planning.configure import configure

DATASET = "Dataset901_Stored"
ROLES = {"Abel": "labelled", "Brandt": "labelled", "Costa": "labelled", "Dietz": "labelled", "Eder": "labelled"}
ROLES |= {"Faber": "unlabelled", "Gruber": "unlabelled", "Haas": "test", "Imhof": "test"}
SETTINGS = {"patch_size": [16, 16, 32], "features": [4, 4, 4], "batch_size": 2, "seed": 1, "precision": "fp32"}
SETTINGS |= {"epochs": 2, "iterations_per_epoch": 2, "val_iterations_per_epoch": 1, "save_every": 1}
# RCTE's learned generators would add 33 MB to each of its checkpoints.
SETTINGS |= {"rcte_transforms": "random"}
INTERRUPTED_STEP = 3
# Logs name the machine, and nothing reads them or the plots.
EXCLUDED = ("training_log_*", "debug.json", "*.png", "*.lock", "checkpoint_best.pth", "checkpoint_previous.pth")


def write_phantoms(directory):
    for kind in ("images", "labels", "pet"):
        (directory / kind).mkdir(parents=True)
    for seed, case in enumerate(ROLES):
        phantom = chest_phantom(seed, (16, 24, 32))
        sitk.WriteImage(phantom.scan, directory / "images" / f"{case}_1.nii.gz")
        sitk.WriteImage(phantom.lesions, directory / "labels" / f"{case}_1.nii.gz")
        sitk.WriteImage(sitk.Cast(phantom.lesions, sitk.sitkFloat32) * 5 + 1, directory / "pet" / f"{case}_1.nii.gz")
    rows = [f"{case}_1,patient_{case},{role}" for case, role in ROLES.items()]
    (directory / "cases.csv").write_text("\n".join(["case,patient,role", *rows]))


def train_fold(trainer_class, fold, interrupted):
    preprocessed = Path("nnUNet_preprocessed", DATASET)
    plans, dataset = (json.loads((preprocessed / name).read_text()) for name in ("nnUNetPlans.json", "dataset.json"))
    trainer = trainer_class(plans | {"continue_training": False}, "tiny", fold, dataset, torch.device("cpu"))
    train_step = trainer.train_step

    def train_step_and_signal(batch):
        train_step(batch)
        if interrupted and trainer.step == INTERRUPTED_STEP:
            os.kill(os.getpid(), signal.SIGTERM)

    trainer.train_step = train_step_and_signal
    with contextlib.suppress(SystemExit):
        trainer.run_training()
    return trainer


def write_artefacts(root):
    write_phantoms(root / "phantoms")
    convert_folder("phantoms", dataset_id=901, name="Stored")
    shutil.rmtree("phantoms")
    subprocess.run(["nnUNetv2_plan_and_preprocess", "-d", "901", "--no_pp", "-npfp", "1"], check=True)
    configure(901, "tiny", settings=SETTINGS)
    os.environ["nnUNet_n_proc_DA"] = "0"
    raw, probabilities = Path("nnUNet_raw", DATASET), {}
    for name in trainers.__all__:
        train_fold(getattr(trainers, name), 1, interrupted=True)
        trainer = train_fold(getattr(trainers, name), 0, interrupted=False)
        predictor = LungextPredictor(device="cpu")
        predictor.initialize_from_trained_model_folder(trainer.output_folder_base, [0])
        prediction = predictor.predict_scan(raw / "imagesTs" / "Haas_1_0000.nii.gz", with_probabilities=True)
        probabilities[name] = prediction.probabilities[1].astype(np.float16)
    np.savez("probabilities.npz", **probabilities)
    predict(predictor, raw / "imagesTs", "predictions")
    evaluate(raw / "labelsTs", "predictions", "evaluation")


def main(archive):
    def filter_member(member):
        member.uname = member.gname = ""
        return None if any(map(Path(member.name).match, EXCLUDED)) else member

    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
            Path(variable).mkdir()
            os.environ[variable] = str(Path(root, variable))
        write_artefacts(Path(root))
        with tarfile.open(archive, "w:xz", format=tarfile.PAX_FORMAT) as file:
            for path in sorted(Path().iterdir()):
                file.add(path, filter=filter_member)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
