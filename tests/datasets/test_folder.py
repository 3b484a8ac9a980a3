import os

import numpy as np
import pytest
import SimpleITK as sitk
from support.scans import (
    build_folder,
    column_in,
    hu,
    json_in,
    lesion,
    names_in,
    reasons,
    save,
    snapshot,
    volume,
    voxels_in,
)

from nnunet_lungext.cli.main import main
from nnunet_lungext.datasets.folder import convert_folder
from nnunet_lungext.errors import LungextError, UsageError


@pytest.fixture
def source(nnunet_paths):
    return nnunet_paths / "my scans"


def test_masks_decide_the_role_without_a_table_and_the_source_is_unchanged(source):
    before = snapshot(build_folder(source, "ab", "u"))
    done = convert_folder(str(source), dataset_id=1)
    assert (done.folder.name, done.labelled, done.unlabelled) == ("Dataset001_MyScans", ["a", "b"], ["u"])
    assert column_in(done, "source")["a"] == "images/a.nii.gz; labels/a.nii.gz"
    assert snapshot(source) == before


def test_the_role_wins_and_only_our_columns_are_copied(source):
    table = "case,patient,role,name\na,p,labelled,Doe\nb,p,,Doe\nc,q,,Doe\nt,t,test,Doe\nu,u,unlabelled,Doe\n"
    done = convert_folder(build_folder(source, "abctu", table=table), dataset_id=1)
    assert names_in(done.folder / "labelsTr") == ["a.nii.gz", "b.nii.gz", "c.nii.gz"]
    assert names_in(done.folder / "labelsTs") == ["t.nii.gz"]
    assert not list(done.folder.rglob("u.nii.gz"))
    assert sorted(fold["val"] for fold in json_in(done, "splits_final.json")) == [["a", "b"], ["c"]]
    assert "Doe" not in (done.folder / "cases.csv").read_text()


@pytest.mark.parametrize(("scan", "mask"), [("a.nrrd", "a.seg.nrrd"), ("a.mha", "a.nii"), ("a_0000.nii.gz", "a.mha")])
def test_formats_mix_and_a_mask_stored_another_way_is_turned(source, scan, mask):
    save(hu("a").astype(np.float32), source / "images" / scan)
    save(sitk.DICOMOrient(volume(lesion(255, np.float32)), "SAR"), source / "labels" / mask)
    (source / "images" / f"._{scan}").touch()
    done = convert_folder(source, dataset_id=1)
    assert np.array_equal(voxels_in(done.folder / "imagesTr/a_0000.nii.gz"), hu("a"))
    assert np.array_equal(voxels_in(done.folder / "labelsTr/a.nii.gz"), lesion())
    assert not done.skipped


def test_the_window_is_needed_for_8_bit_scans_and_leaves_the_others(source, nnunet_paths):
    save(lesion(255), build_folder(source, "ab") / "images/b.nii.gz")
    with pytest.raises(LungextError, match=r"b\.nii\.gz holds 8-bit.*--window"):
        convert_folder(source, dataset_id=1)
    assert names_in(nnunet_paths / "nnUNet_raw") == []
    assert main(["convert", "folder", str(source), "-d", "1", "--name", "X", "--window", "-1250", "250"]) == 0
    scans = nnunet_paths / "nnUNet_raw/Dataset001_X/imagesTr"
    assert np.array_equal(voxels_in(scans / "a_0000.nii.gz"), hu("a"))
    assert np.array_equal(voxels_in(scans / "b_0000.nii.gz"), np.where(lesion(), 250, -1250))


@pytest.mark.parametrize(
    "options",
    [
        {"window": (250, -1250)},
        {"window": (0, 255)},
        {"window": (np.nan, 1)},
        {"labels": ["a", "a"]},
        {"labels": "gtv"},
        {"labels": ["background", "a"]},
        {"labels": ["ignore", "a"]},
    ],
)
def test_impossible_options_are_wrong_usage(source, options):
    with pytest.raises(UsageError, match=r"window|label"):
        convert_folder(source, dataset_id=1, **options)


def test_several_labels_are_numbered_or_named_and_a_gap_is_refused(source):
    save(lesion(2), build_folder(source, "ab") / "labels/b.nii.gz")
    assert list(json_in(convert_folder(source, dataset_id=1), "dataset.json")["labels"])[1:] == ["label_1", "label_2"]
    named = convert_folder(source, dataset_id=2, labels=["ggo", "ignore"])
    assert json_in(named, "dataset.json")["labels"] == {"background": 0, "ggo": 1, "ignore": 2}
    save(lesion(3), source / "labels/b.nii.gz")
    with pytest.raises(LungextError, match=r"values 1, 3 \(3 is in b\)"):
        convert_folder(source, dataset_id=3)


def test_the_command_writes_the_rest_and_exits_1_if_a_case_fails(source, capsys):
    build_folder(source, "ab", "c")
    os.truncate(source / "images/b.nii.gz", 600)
    (source / "labels/c.png").write_bytes(b"picture")
    save(lesion(), source / "labels/d.nii.gz")
    assert main(["convert", "folder", str(source), "-d", "1"]) == 1
    printed = capsys.readouterr()
    assert "1 labelled, 0 unlabelled and 0 test cases" in printed.out
    assert "skipped b: images/b.nii.gz is truncated" in printed.err
    assert "skipped c: labels/c.png is not a volume" in printed.err
    assert "skipped d: It is in labels/, but images/ has no scan" in printed.err


def test_a_broken_link_skips_only_its_case(source):
    (build_folder(source) / "images/d.nii.gz").symlink_to(source / "gone")
    assert "cannot be read" in reasons(convert_folder(source, dataset_id=1))["d"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("images", "scans", "has no folder images/"),
        ("labels", "masks", "masks would be ignored"),
        ("cases.csv", "cases.xlsx", r"cases\.xlsx would be ignored"),
        ("cases.csv", "cases.csv.csv", "would be ignored"),
        ("labels/a.nii.gz", "labels/a_mask.nii.gz", "a_mask: It is in labels/"),
    ],
)
def test_misnamed_input_is_refused_rather_than_ignored(source, old, new, cause):
    (build_folder(source, "a", table="case\na\n") / old).rename(source / new)
    with pytest.raises(LungextError, match=cause):
        convert_folder(source, dataset_id=1)


def test_a_misnamed_mask_does_not_turn_its_scan_into_an_unlabelled_one_unnoticed(source):
    (build_folder(source, "ab") / "labels/b.nii.gz").rename(source / "labels/B_mask.nii.gz")
    assert [skipped.case for skipped in convert_folder(source, dataset_id=1).failed] == ["B_mask"]


def test_the_real_chests_end_on_one_scale_with_their_stated_volumes(real_data, nnunet_paths):
    done = convert_folder(real_data / "covid-chests", dataset_id=1, window=(-1250, 250))
    assert (len(done.labelled), len(done.unlabelled), len(done.test), done.folds) == (4, 8, 7, 4)
    assert float(column_in(done, "mask_ml")["coronacases_001"]) == pytest.approx(417.8, abs=0.05)
    grey = voxels_in(done.folder / "imagesTr/radiopaedia_10_85902_1_0000.nii.gz")
    assert (grey.min(), grey.max()) == (-1250, 250)
    assert voxels_in(done.folder / "imagesTr/coronacases_001_0000.nii.gz").max() == 1976


def test_the_real_pet_keeps_its_own_grid(real_data, nnunet_paths):
    done = convert_folder(real_data / "sarcoma-petct", dataset_id=1)
    assert len(names_in(done.folder / "pet")) == 20
    written, original = (folder / "pet/STS_012.nii.gz" for folder in (done.folder, real_data / "sarcoma-petct"))
    assert np.array_equal(voxels_in(written), voxels_in(original))
    assert sitk.ReadImage(written).GetOrigin() == sitk.ReadImage(original).GetOrigin()


def test_slicer_segments_are_taken_by_name_not_by_the_order_of_drawing(source):
    build_folder(source, "", "abc")
    (source / "labels").mkdir()
    for case, names in {"a": ["Lung", "Tumour"], "b": ["tumour", "Lung"], "c": ["Lung", "Node"]}.items():
        lung = names.index("Lung") + 1
        mask = volume(np.where(lesion(), 3 - lung, lung).astype(np.uint8))
        for index, name in enumerate(names):
            mask.SetMetaData(f"Segment{index}_Name", name)
            mask.SetMetaData(f"Segment{index}_LabelValue", str(index + 1))
        sitk.WriteImage(mask, source / "labels" / f"{case}.seg.nrrd")
    with pytest.raises(LungextError, match=r"several structures: 'Lung' \(3\)"):
        convert_folder(source, dataset_id=1)
    done = convert_folder(source, dataset_id=1, labels=["Tumour"])
    for case in "ab":
        assert np.array_equal(voxels_in(done.folder / f"labelsTr/{case}.nii.gz"), lesion())
    assert reasons(done) == {"c": "The mask has no segment 'Tumour'. Name one of: 'Lung', 'Node'."}
