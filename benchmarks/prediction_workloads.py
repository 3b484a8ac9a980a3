"""The scans and models that `prediction.py` times. Each model is there as ours and as stock's, with equal weights."""

import os
import shutil
import subprocess
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path

import SimpleITK as sitk
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_lungext.checkpoint_files import FINAL, open_checkpoint
from nnunet_lungext.compat import save_checkpoint_file
from nnunet_lungext.datasets.folder import convert_folder
from nnunet_lungext.files import read_json
from nnunet_lungext.imaging.dicom import read_dicom_mask, read_dicom_scan
from nnunet_lungext.imaging.volumes import read_volume, write_volume
from nnunet_lungext.paths import dataset_folder, dataset_folders
from nnunet_lungext.planning.label_extent import labels_lie_in_chest

STOCK, OURS = "nnUNetTrainer", "nnUNetTrainerLungSupervised"
CHECKPOINT = f"fold_all/{FINAL}"


@dataclass(frozen=True)
class Workload:
    dataset_id: int
    configuration: str
    scans: Path
    truth: Path | None = None

    def model(self, trainer: str) -> Path:
        name = dataset_folder("nnUNet_raw", self.dataset_id).name
        return Path(os.environ["nnUNet_results"], name, f"{trainer}__nnUNetPlans__{self.configuration}")


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def copy_model(source: Path, target: Path, **changes: object) -> None:
    if not (target / CHECKPOINT).exists():
        (target / CHECKPOINT).parent.mkdir(parents=True, exist_ok=True)
        for name in ("plans.json", "dataset.json"):
            shutil.copy(source / name, target)
        save_checkpoint_file(open_checkpoint(source / CHECKPOINT) | changes, target / CHECKPOINT)


def at_slice_distance(image: sitk.Image, slice_mm: float, interpolator: int = sitk.sitkLinear) -> sitk.Image:
    size = (*image.GetSize()[:2], int(image.GetDepth() * image.GetSpacing()[2] / slice_mm))
    place = (image.GetOrigin(), (*image.GetSpacing()[:2], slice_mm), image.GetDirection())
    return sitk.Resample(image, size, sitk.Transform(), interpolator, *place, useNearestNeighborExtrapolator=True)


def lung1(work: Path, dataset_id: int, slice_mm: float) -> Workload:
    """LUNG1-001 at a slice distance, with the network that nnU-Net plans for it. Its weights are random."""
    source = work / f"lung1-{slice_mm:g}mm"
    if not dataset_folders("nnUNet_raw", dataset_id):
        with tarfile.open(Path(os.environ["LUNGEXT_REAL_DATA"], "dicom", "nsclc-radiomics.tar.xz")) as packed:
            packed.extractall(work, filter="data")
        patient = work / "nsclc-radiomics" / "LUNG1-001"
        scan = read_dicom_scan(patient)
        tumour = read_dicom_mask(patient / "mask_rtstruct", scan, ["GTV-1"])
        volumes = {"images": (scan.image, sitk.sitkLinear), "labels": (tumour.image, sitk.sitkNearestNeighbor)}
        for folder, (image, interpolator) in volumes.items():
            (source / folder).mkdir(parents=True, exist_ok=True)
            write_volume(at_slice_distance(image, slice_mm, interpolator), source / folder / "lung1.nii.gz")
        convert_folder(source, dataset_id=dataset_id)
    workload = Workload(dataset_id, "3d_fullres", dataset_folder("nnUNet_raw", dataset_id) / "imagesTr")
    model = workload.model(STOCK)
    if not (model / CHECKPOINT).exists():
        run("nnUNetv2_plan_and_preprocess", "-d", dataset_id, "--no_pp", "-npfp", 1)
        planned = dataset_folder("nnUNet_preprocessed", dataset_id)
        (model / "fold_all").mkdir(parents=True, exist_ok=True)
        shutil.copy(planned / "nnUNetPlans.json", model / "plans.json")
        shutil.copy(planned / "dataset.json", model)
        plans = PlansManager(read_json(model / "plans.json"))
        torch.manual_seed(0)
        network = nnUNetTrainer.build_network_architecture(plans, plans.get_configuration("3d_fullres"), 1, 2)
        checkpoint = {
            "trainer_name": STOCK,
            "init_args": {"configuration": "3d_fullres"},
            "inference_allowed_mirroring_axes": (0, 1, 2),
            "network_weights": network.state_dict(),
        }
        torch.save(checkpoint, model / CHECKPOINT)
    in_chest = labels_lie_in_chest(PlansManager(read_json(model / "plans.json")), read_json(model / "dataset.json"))
    copy_model(model, workload.model(OURS), trainer_name=OURS, lungext={"labels_in_chest": in_chest})
    return workload


def thousand_slices(work: Path) -> Workload:
    """LUNG1-001 interpolated to 1000 slices, with the network for 3 mm."""
    workload, scan = lung1(work, 902, 3), work / "lung1-1000" / "lung1_0000.nii.gz"
    if not scan.exists():
        scan.parent.mkdir(exist_ok=True)
        write_volume(at_slice_distance(read_volume(workload.scans / scan.name), 0.4019), scan)
    return replace(workload, scans=scan.parent)


def trained(work: Path, dataset_id: int, name: str, epochs: int) -> Workload:
    """The test scans of a real dataset, with a `small` model that is trained on its labelled ones."""
    if not dataset_folders("nnUNet_raw", dataset_id):
        convert_folder(Path(os.environ["LUNGEXT_REAL_DATA"], name), dataset_id=dataset_id, window=(-1250, 250))
    raw = dataset_folder("nnUNet_raw", dataset_id)
    workload = Workload(dataset_id, "small", raw / "imagesTs", raw / "labelsTs")
    if not (workload.model(OURS) / CHECKPOINT).exists():
        run("nnUNetv2_plan_and_preprocess", "-d", dataset_id, "--no_pp", "-npfp", 1)
        run("lungext", "configure", dataset_id, "small", "--preset", "small", "--set", "seed=1", f"epochs={epochs}")
        run("nnUNetv2_train", dataset_id, "small", "all", "-tr", OURS, "-device", "cpu", "--c")
    copy_model(workload.model(OURS), workload.model(STOCK), trainer_name=STOCK, lungext={})
    return workload
