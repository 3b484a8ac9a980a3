import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from support.planned import next_batch

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.values import with_voxels
from nnunet_lungext.trainers import nnUNetTrainerConnectedUNet as Trainer
from nnunet_lungext.training.batches import seed_generators
from nnunet_lungext.training.sampling import sampler


def open_pet_cases(trainer):
    return trainer.extra_streams(SimpleNamespace(extra_channels=lambda cases, batch_size: cases))["pet"]


def pet_cases(planned, **options):
    return open_pet_cases(planned.started(Trainer, "tiny2d", **options))


def add_pet(planned, case, source="u0"):
    shutil.copy(planned.raw / "pet" / f"{source}.nii.gz", planned.raw / "pet" / f"{case}.nii.gz")


def rewrite_pet(planned, change, case="u0"):
    path = planned.raw / "pet" / f"{case}.nii.gz"
    sitk.WriteImage(change(sitk.ReadImage(path)), path)


def ramp_of(image):
    """An SUV that rises differently along each axis of space, which linear interpolation keeps exactly."""
    grid = (image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection())
    positions = sitk.GetArrayFromImage(sitk.PhysicalPointSource(sitk.sitkVectorFloat64, *grid))
    return with_voxels(image, (1 + positions @ [0.001, 0.003, 0.01]).astype(np.float32))


@pytest.mark.parametrize(("fold", "cases"), [(0, ["a1", "u0"]), (1, ["a0", "u0"]), ("all", ["a0", "a1", "u0"])])
def test_validation_and_test_cases_lend_no_pet(planned, fold, cases):
    assert pet_cases(planned, fold=fold).identifiers == cases


def test_nor_do_other_scans_of_their_patients(planned):
    add_pet(planned, "u1")
    add_pet(planned, "u2")
    (planned.raw / "cases.csv").write_text("case,patient\na0,p\nu1,p\nt0,q\nu2,q\n")
    assert pet_cases(planned).identifiers == ["a1", "u0"]


def test_nor_does_a_labelled_case_that_the_split_leaves_out(planned):
    (planned.preprocessed / "splits_final.json").write_text(json.dumps([{"train": ["a2"], "val": ["a0"]}]))
    assert pet_cases(planned).identifiers == ["u0"]


@pytest.mark.parametrize(
    ("kept", "cause"), [([], "none for training scans"), (["t0"], "none for"), (["a0"], "may not train on")]
)
def test_a_dataset_without_usable_pet_is_told_how_to_add_it(planned, kept, cause):
    for path in (planned.raw / "pet").iterdir():
        if path.name[:2] not in kept:
            path.unlink()
    with pytest.raises(LungextError, match=f"{cause}.*Dataset900_Phantoms/pet as CASE.nii.gz, in SUV"):
        planned.started(Trainer)


def test_a_misnamed_pet_is_refused_and_other_files_are_not(planned):
    for name in (".DS_Store", "._u0.nii.gz", "notes.txt"):
        (planned.raw / "pet" / name).touch()
    planned.started(Trainer, "tiny2d")
    add_pet(planned, "u1_0000")
    with pytest.raises(LungextError, match=r"pet/u1_0000.nii.gz is the PET of no case. Name it CASE.nii.gz"):
        planned.started(Trainer, "tiny2d")


def moved(pet, millimetres):
    pet.SetOrigin(np.add(pet.GetOrigin(), millimetres).tolist())
    return pet


def cold_inside_the_scan(pet):
    voxels = sitk.GetArrayFromImage(pet)
    voxels[:12] = 0
    return moved(with_voxels(pet, voxels), (0, 0, 150))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pet: pet * 4000, "is not a PET in SUV"),
        (lambda pet: moved(pet, (0, 0, 900)), "lies outside its scan"),
        (cold_inside_the_scan, "shows no uptake inside"),
    ],
)
def test_a_pet_that_cannot_be_right_is_refused_by_name(planned, change, cause):
    rewrite_pet(planned, change)
    with pytest.raises(LungextError, match=rf"pet/u0.nii.gz .*{cause}"):
        planned.started(Trainer, "tiny2d")


@pytest.mark.parametrize("scale", ["log", "percentile"])
def test_a_pet_on_another_grid_lands_on_the_scans_voxels(planned, scale):
    scan = sitk.ReadImage(planned.raw / "imagesUnlabeled" / "u0_0000.nii.gz")
    # Coarser, stored another way round, and without the scan's first four slices.
    rewrite_pet(planned, lambda pet: ramp_of(sitk.DICOMOrient(pet[:, :, 4:], "SAR")))
    data = pet_cases(planned, connected_pet_scale=scale).load_case("u0")[0][:]

    suv = sitk.GetArrayFromImage(ramp_of(sitk.DICOMOrient(scan, "RAS")))
    expected = np.log1p(suv) if scale == "log" else suv / np.percentile(suv[4:], 99.9)
    # The outermost voxels lie beyond the centres of the PET's.
    inner = np.s_[4:, 1:-1, 1:-1]
    np.testing.assert_allclose(data[1][inner], expected[inner], rtol=1e-5 if scale == "log" else 5e-3)
    assert data[2].mean((1, 2)).tolist() == [0] * 4 + [1] * 12


def test_a_labelled_scan_is_preprocessed_as_it_is_for_its_mask(planned):
    trainer = planned.started(Trainer)
    with_pet, with_mask = open_pet_cases(trainer), trainer.get_tr_and_val_datasets()[0]
    np.testing.assert_array_equal(with_pet.load_case("a1")[0][:1], with_mask.load_case("a1")[0][:])


@pytest.mark.parametrize("configuration", ["tiny", "tiny2d"])
def test_patches_keep_pet_and_scan_aligned_and_padding_out(planned, configuration, monkeypatch):
    trainer = planned.trainer(Trainer, configuration)
    hu = trainer.plans_manager.foreground_intensity_properties_per_channel["0"]
    for case, folder in {"a1": "imagesTr", "u0": "imagesUnlabeled"}.items():
        # ln(1 + SUV) becomes the normalised scan plus 5, over 5.
        scan = sitk.ReadImage(planned.raw / folder / f"{case}_0000.nii.gz")
        clipped = sitk.GetArrayFromImage(scan).clip(hu["percentile_00_5"], hu["percentile_99_5"])
        suv = np.expm1(((clipped - hu["mean"]) / hu["std"] + 5) / 5)
        sitk.WriteImage(sitk.DICOMOrient(with_voxels(scan, suv), "PIR"), planned.raw / "pet" / f"{case}.nii.gz")
    trainer.on_train_start()
    stream = trainer.streams["pet"]
    monkeypatch.setattr(sampler, "draw_intensity_transforms", lambda *arguments: [])

    shares = []
    for step in range(8):
        seed_generators(step)
        batch = stream(step)
        valid = batch["valid"]
        torch.testing.assert_close(5 * batch["extra"][valid] - 5, batch["data"][valid], atol=1e-3, rtol=0)
        shares.append(valid.float().mean())
    assert 0.3 < np.mean([share.item() for share in shares]) < 1


def test_the_cache_follows_a_changed_pet_and_serves_without_the_raw_dataset(planned):
    before = pet_cases(planned).entries
    rewrite_pet(planned, lambda pet: pet * 2)
    os.utime(planned.raw / "pet" / "u0.nii.gz", ns=(1, 1))
    after = pet_cases(planned).entries
    assert (after["a1"] == before["a1"], after["u0"] == before["u0"]) == (True, False)

    shutil.rmtree(planned.raw)
    assert next_batch(planned.started(Trainer, "tiny2d", fold=1))["pet"]["extra"].max() > 0
