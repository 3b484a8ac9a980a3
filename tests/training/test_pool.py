import json
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_lungext.errors import LungextError
from nnunet_lungext.planning.configure import configure
from nnunet_lungext.trainers import nnUNetTrainerFSFMT as FSFMT
from nnunet_lungext.trainers import nnUNetTrainerLungSupervised as Supervised


def pool_of(planned, configuration="tiny", fold=0):
    """Each case's cache entry and voxels, as a training that has since ended saw them."""
    trainer = planned.started(FSFMT, configuration, fold=fold)
    with trainer.resources:
        pool = trainer.unlabelled_pool()
        return {case: (entry, pool.load_case(case)[0][:]) for case, entry in pool.entries.items()}


def scan(planned, case):
    return planned.raw / "imagesUnlabeled" / f"{case}_0000.nii.gz"


def test_a_scan_is_preprocessed_as_nnunet_would_in_any_orientation(planned):
    configure(900, "coarse", base="tiny", settings={"spacing": [13, 12, 9]})
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(scan(planned, "u0")), "SAR"), scan(planned, "turned"))
    trainer = planned.trainer(FSFMT, "coarse")
    plans, configuration = trainer.plans_manager, trainer.configuration_manager
    expected, _, _ = configuration.preprocessor_class(verbose=False).run_case(
        [str(scan(planned, "u0"))], None, plans, configuration, trainer.dataset_json
    )
    pool = pool_of(planned, "coarse")
    assert expected.shape == (1, 18, 27, 36)
    np.testing.assert_allclose(pool["u0"][1], expected, atol=1e-5)
    np.testing.assert_allclose(pool["turned"][1], expected, atol=1e-5)


def test_open_pool_follows_the_sform_of_a_scan_with_a_stale_qform(planned):
    image = nibabel.load(scan(planned, "u0"))
    stale = nibabel.Nifti1Image(np.asarray(image.dataobj), image.affine)
    stale.set_qform(np.eye(4), code=1)
    stale.set_sform(image.affine, code=2)
    nibabel.save(stale, scan(planned, "stale"))
    pool = pool_of(planned)
    np.testing.assert_allclose(pool["stale"][1], pool["u0"][1], atol=1e-5)


def test_only_what_changed_is_preprocessed_again(planned):
    first = pool_of(planned)
    built = (first["u0"][0] / "scan.b2nd").stat().st_mtime_ns
    scan(planned, "u0").touch()
    shutil.copyfile(scan(planned, "u0"), scan(planned, "u1"))
    scan(planned, "u2").rename(scan(planned, "new"))

    second = pool_of(planned)
    assert sorted(second) == ["new", "u0", "u1"]
    assert (second["u0"][0] / "scan.b2nd").stat().st_mtime_ns == built
    np.testing.assert_array_equal(second["u1"][1], first["u0"][1])
    assert not first["u1"][0].exists()
    assert not first["u2"][0].exists()


def test_changed_plans_refresh_the_pool(planned):
    before = pool_of(planned)["u0"][1]
    plans = json.loads((planned.preprocessed / "nnUNetPlans.json").read_text())
    plans["foreground_intensity_properties_per_channel"]["0"]["std"] *= 2
    (planned.preprocessed / "nnUNetPlans.json").write_text(json.dumps(plans))
    with pytest.raises(LungextError, match="The plans have changed since"):
        pool_of(planned)
    configure(900, "again", base="tiny")
    np.testing.assert_allclose(pool_of(planned)["u0"][1], before / 2, rtol=1e-5)


def test_a_running_training_keeps_its_scans_when_another_refreshes_the_pool(planned):
    running = planned.started(FSFMT)
    for case in ("u0", "u1", "u2"):
        sitk.WriteImage(sitk.ReadImage(scan(planned, case)) + 1, scan(planned, case))
    refreshed = pool_of(planned, fold=1)
    assert len([entry for entry in refreshed["u0"][0].parent.iterdir() if entry.is_dir()]) == 6
    assert next(running.dataloader_train)["unlabelled"]["data"].shape == (2, 1, 16, 24, 32)


@pytest.mark.parametrize(("fold", "expected"), [(0, ["u2"]), (1, ["u0", "u2"]), ("all", ["u0", "u2"])])
def test_validation_and_test_patients_stay_out(planned, fold, expected):
    (planned.raw / "cases.csv").write_text("case,patient\na0,ann\nu0,ann\nt0,bob\nu1,bob\n")
    assert sorted(pool_of(planned, fold=fold)) == expected


@pytest.mark.parametrize("trainer_class", [FSFMT, Supervised])
def test_a_split_that_parts_a_patient_is_refused(planned, trainer_class):
    (planned.raw / "cases.csv").write_text("case,patient\na0,ann\na2,ann\n")
    with pytest.raises(LungextError, match="Fold 0 would train on a2, whose patients"):
        planned.started(trainer_class)


def test_a_case_is_its_own_patient_and_a_test_role_counts(planned):
    for case in ("a0", "a1", "t0"):
        shutil.copyfile(scan(planned, "u0"), scan(planned, case))
    (planned.raw / "cases.csv").write_text("case,role\nu1,test\n")
    assert sorted(pool_of(planned)) == ["a1", "u0", "u2"]


def test_the_pool_serves_where_only_the_preprocessed_data_is(planned, monkeypatch):
    (planned.raw / "cases.csv").write_text("case,patient\na1,ann\nu0,ann\n")
    pool_of(planned)
    monkeypatch.delenv("nnUNet_raw")
    assert sorted(pool_of(planned, fold=1)) == ["u1", "u2"]


def test_without_unlabelled_scans_it_says_how_to_add_them(planned):
    shutil.rmtree(planned.raw / "imagesUnlabeled")
    with pytest.raises(LungextError, match=r"has none. Put scans into .*Dataset900_Phantoms/imagesUnlabeled, named"):
        planned.trainer(FSFMT).run_training()


def test_bad_scans_are_named_and_stray_files_are_ignored(planned):
    scan(planned, "u0").write_bytes(scan(planned, "u0").read_bytes()[:5000])
    sitk.WriteImage(
        sitk.Cast(sitk.RescaleIntensity(sitk.ReadImage(scan(planned, "u1"))), sitk.sitkUInt8), scan(planned, "u1")
    )
    scan(planned, "._u2").write_bytes(b"stub")
    scan(planned, "u2").with_name("notes.txt").write_text("from the second site")
    with pytest.raises(
        LungextError, match=r"(?s)failed for 2:.*u0_0000.nii.gz is truncated.*u1_0000.nii.gz is not a CT"
    ):
        pool_of(planned)


@pytest.mark.parametrize("name", ["u0.nii.gz", "u0_0000.nii", "u0_0001.nii.gz"])
def test_a_misnamed_scan_is_not_silently_left_out(planned, name):
    scan(planned, "u0").rename(scan(planned, "u0").with_name(name))
    with pytest.raises(LungextError, match=f"{name} is not named as"):
        pool_of(planned)


def test_a_failed_refresh_keeps_the_old_entries(planned):
    entry = pool_of(planned)["u0"][0]
    scan(planned, "u0").write_bytes(b"")
    with pytest.raises(LungextError, match="failed for 1"):
        pool_of(planned)
    assert (entry / "scan.b2nd").is_file()
