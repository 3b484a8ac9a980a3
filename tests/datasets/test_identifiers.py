"""No name that identifies a patient is written where it would be passed on."""

import shutil

import pytest
from support import dicom
from support.downloads import build_msd
from support.scans import build_folder, hu, lesion, save

from nnunet_lungext.datasets.folder import convert_folder
from nnunet_lungext.datasets.join import join_datasets
from nnunet_lungext.datasets.msd_lung import convert_msd_lung


def read_tables(conversion):
    return "".join((conversion.folder / name).read_text() for name in ("dataset.json", "cases.csv", "skipped.csv"))


def test_dataset_json_names_no_case(nnunet_paths):
    source = build_folder(nnunet_paths / "scans", ["Doe_empty", "Doe_noted", "Doe_twin"])
    save(lesion(0), source / "labels/Doe_empty.nii.gz")
    save(lesion(255), source / "labels/Doe_noted.nii.gz")
    save(hu("Doe_empty"), source / "images/Doe_twin.nii.gz")
    converted = convert_folder(source, dataset_id=1)
    assert sum("Doe" in note for note in converted.notes) == 3
    for conversion in (converted, join_datasets(dataset_id=2, labelled=[1])):
        assert "Doe" not in (conversion.folder / "dataset.json").read_text()


@pytest.mark.parametrize(
    ("directory_name", "cases", "expected"),
    [
        ("doe jane export", ["Doe_Jane", "b"], "Folder"),
        ("Doe_Jane", ["Doe_Jane_1961"], "Folder"),
        ("lung_study", ["lung_study_1", "lung_study_2"], "LungStudy"),
        ("site1", ["1", "2"], "Site1"),
    ],
)
def test_convert_folder_does_not_name_the_dataset_after_a_case(nnunet_paths, directory_name, cases, expected):
    conversion = convert_folder(build_folder(nnunet_paths / directory_name, cases), dataset_id=1)
    assert conversion.folder.name == f"Dataset001_{expected}"


def test_convert_folder_writes_no_directory_or_archive_name_of_a_dicom_patient(nnunet_paths):
    source = nnunet_paths / "Doe_Jane"
    voxels, tumour = dicom.chest()
    series = dicom.ct_series(voxels)
    dicom.save([*series, dicom.seg(series, {"GTV": tumour})], source / "images/a")
    shutil.make_archive(source / "images/Doe_Jane_2", "zip", source / "images/a")
    (source / "images/Doe_Jane_3").mkdir()
    conversion = convert_folder(source, dataset_id=1)
    assert conversion.folder.name == "Dataset001_Folder"
    assert [skipped.case for skipped in conversion.failed] == ["Doe_Jane_2", "Doe_Jane_3"]
    assert "Doe" not in read_tables(conversion)
    # A second run must not take the models for those of another dataset.
    (nnunet_paths / "nnUNet_results/Dataset001_Folder").mkdir()
    assert convert_folder(source, dataset_id=1, overwrite=True).labelled == ["a"]


def test_convert_msd_lung_does_not_write_the_archive_name(nnunet_paths):
    archive = shutil.make_archive(nnunet_paths / "Doe_Jane", "zip", build_msd(nnunet_paths / "msd"))
    assert "Doe" not in read_tables(convert_msd_lung(archive))


def test_join_datasets_writes_no_source_directory_name(nnunet_paths):
    for dataset_id, cases, unlabelled in ((1, "ab", ""), (2, "cd", "u")):
        source = build_folder(nnunet_paths / cases, cases, unlabelled)
        raw_directory = convert_folder(source, dataset_id=dataset_id, name="JaneMiller").folder
    (raw_directory / "labelsTr/d.nii.gz").write_bytes(b"")
    content = read_tables(join_datasets(dataset_id=3, labelled=[1], test=[2]))
    assert "Dataset002/imagesTr/c_0000.nii.gz" in content
    assert "d.nii.gz cannot be read" in content
    assert "Its role in Dataset002 is unlabelled" in content
    assert "JaneMiller" not in content
