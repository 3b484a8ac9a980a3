"""Test cases stay out of training, and a patient stays on one side of every split."""

import json

import pytest
from support import dicom
from support.scans import build_folder, column_in, hu, json_in, save

from nnunet_lungext.datasets.check import check_dataset
from nnunet_lungext.datasets.folder import convert_folder
from nnunet_lungext.datasets.join import join_datasets
from nnunet_lungext.errors import LungextError
from nnunet_lungext.training.inventory import names_patients, take_inventory

TABLE = "case,patient,role\na,p1,train\nb,p2,train\nc,p3,test\n"
HU, TUMOUR = dicom.chest()


def write_file(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


def get_fold_indices(conversion):
    return {case: index for index, fold in enumerate(json_in(conversion, "splits_final.json")) for case in fold["val"]}


def convert_dicom(directory, dataset_id, patient_ids, table=None):
    for case, patient_id in patient_ids.items():
        series = dicom.ct_series(HU + ord(case), PatientID=patient_id)
        dicom.save([*series, dicom.seg(series, {"GTV": TUMOUR})], directory / str(dataset_id) / "images" / case)
    return convert_folder(build_folder(directory / str(dataset_id), "", table=table), dataset_id=dataset_id)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cases_final.csv", TABLE),
        ("labels/cases.csv", TABLE),
        ("../cases.csv", TABLE),
        ("meta/Book1.csv", TABLE.replace(",", ";")),
        ("Book1.xlsx", ""),
        ("split.tsv", "file\tset\nimages/c.nii.gz\tTest\n"),
        ("flags.csv", "id,is_test\na,0\nc,1\n"),
        ("participants.tsv", "scan\tparticipant_id\na\tp\nc\tP\n"),
        ("test_cases.txt", "c\n"),
        ("lists.csv", "train,test\na,c\n"),
        ("split.json", '{"train": ["a", "b"], "test": ["c"]}'),
    ],
)
def test_convert_folder_rejects_a_table_that_it_would_ignore(nnunet_paths, name, text):
    source = build_folder(nnunet_paths / "scans")
    write_file(source / name, text)
    with pytest.raises(LungextError, match=rf"{name.removeprefix('..')} would be ignored"):
        convert_folder(source, dataset_id=1)


def test_convert_folder_accepts_other_tables_only_if_they_agree(nnunet_paths):
    source = build_folder(nnunet_paths / "scans", table=TABLE)
    write_file(source / "backup/cases.csv", TABLE)
    write_file(source / "clinical.csv", "case,age,pcr_test,pT,PT\na,61,positive,T1,12\nb,61,yes,T1,12\n")
    write_file(source / "README.txt", "Test data from two sites.\n")
    write_file(source / "cases.xlsx", "")
    assert convert_folder(source, dataset_id=1).test == ["c"]
    write_file(source / "by_patient.csv", "patient,split\np2,test\n")
    with pytest.raises(LungextError, match=r"by_patient\.csv would be ignored, although .* for b"):
        convert_folder(source, dataset_id=2)


def test_convert_folder_matches_an_unlisted_case_to_its_patient_in_any_letter_case(nnunet_paths):
    source = build_folder(nnunet_paths / "scans", table="case,patient,role\nc,A,test\n")
    with pytest.raises(LungextError, match="labelled case a and the test case c"):
        convert_folder(source, dataset_id=1)


def test_convert_folder_keeps_the_folds_that_training_used(nnunet_paths):
    source = build_folder(nnunet_paths / "scans", "abcdefg")
    old = convert_folder(source, dataset_id=1)
    edited = json_in(old, "splits_final.json")[::-1]
    write_file(nnunet_paths / "nnUNet_preprocessed" / old.folder.name / "splits_final.json", json.dumps(edited))
    expected = {case: 4 - index for case, index in get_fold_indices(old).items()}
    build_folder(source, "0123", table="case,patient\n0,g\n")
    indices = get_fold_indices(convert_folder(source, dataset_id=1, overwrite=True))
    assert (expected | {"0": expected["g"]}).items() < indices.items()


def test_join_datasets_keeps_the_folds_of_its_sources(nnunet_paths):
    expected = {}
    for dataset_id, cases in ((1, "abcdef"), (2, "ghijklm")):
        expected |= get_fold_indices(convert_folder(build_folder(nnunet_paths / cases, cases), dataset_id=dataset_id))
    assert get_fold_indices(join_datasets(dataset_id=9, labelled=[1, 2])) == expected


def test_join_datasets_matches_patients_in_any_letter_case(nnunet_paths):
    convert_folder(build_folder(nnunet_paths / "1", "ab", table="case,patient\na,P1\nb,P2"), dataset_id=1)
    convert_folder(build_folder(nnunet_paths / "2", "c", table="case,patient\nc,p1"), dataset_id=2)
    assert column_in(join_datasets(dataset_id=9, labelled=[1, 2]), "patient") == {"a": "P1", "b": "P2", "c": "P1"}
    with pytest.raises(LungextError, match="labelled case a and the test case c"):
        join_datasets(dataset_id=10, labelled=[1], test=[2])


def test_join_datasets_matches_a_patient_who_was_merged_by_an_identical_scan(nnunet_paths):
    source = build_folder(nnunet_paths / "1", "ab")
    save(hu("a"), source / "images/b.nii.gz")
    assert column_in(convert_folder(source, dataset_id=1), "patient") == {"a": "a", "b": "a"}
    convert_folder(build_folder(nnunet_paths / "2", "c", table="case,patient\nc,b"), dataset_id=2)
    with pytest.raises(LungextError, match="and the test case c"):
        join_datasets(dataset_id=9, labelled=[1], test=[2])


def test_join_datasets_matches_dicom_patient_ids_across_conversions(nnunet_paths):
    convert_dicom(nnunet_paths, 1, {"a": "MRN4711", "b": "MRN4712"})
    convert_dicom(nnunet_paths, 2, {"c": "mrn4711"})
    convert_folder(build_folder(nnunet_paths / "3", "d", table="case,patient\nd,MRN4712"), dataset_id=3)
    joined = join_datasets(dataset_id=9, labelled=[1, 2])
    assert column_in(joined, "patient") == {"a": "a", "b": "b", "c": "a"}
    assert "mrn" not in (joined.folder / "cases.csv").read_text().lower()
    with pytest.raises(LungextError, match="labelled case b and the test case d"):
        join_datasets(dataset_id=10, labelled=[9], test=[3])


def test_join_datasets_does_not_merge_a_patient_id_that_the_table_overrules(nnunet_paths):
    convert_dicom(nnunet_paths, 1, {"a": "ANON", "b": "ANON"}, table="case,patient\na,p\nb,q")
    assert column_in(join_datasets(dataset_id=9, labelled=[1]), "patient") == {"a": "p", "b": "q"}


def test_join_and_check_obey_the_roles_in_a_hand_written_table(nnunet_paths):
    raw = convert_folder(build_folder(nnunet_paths / "scans"), dataset_id=1).folder
    write_file(raw / "cases.csv", "case,Set\na,train\nb,train\nC,test\n")
    assert [finding.message[:22] for finding in check_dataset(1)] == ["c is test in cases.csv"]
    joined = join_datasets(dataset_id=9, labelled=[1])
    assert (joined.labelled, joined.test) == (["a", "b"], ["c"])


def test_take_inventory_matches_patients_in_any_letter_case(nnunet_paths):
    conversion = convert_folder(build_folder(nnunet_paths / "scans", "ab", "uv"), dataset_id=1)
    write_file(conversion.folder / "cases.csv", "case,participant_id\nu,A\n")
    (nnunet_paths / "nnUNet_preprocessed" / conversion.folder.name).mkdir()
    inventory = take_inventory(conversion.folder.name, json_in(conversion, "dataset.json"))
    assert inventory.trainable("uv", validation_cases=["a"]) == ["v"]


def test_names_patients_rejects_a_misnamed_table(nnunet_paths):
    raw = convert_folder(build_folder(nnunet_paths / "scans"), dataset_id=1).folder
    (raw / "cases.csv").unlink()
    assert not names_patients(raw.name)
    write_file(raw / "my_split.csv", TABLE)
    with pytest.raises(LungextError, match=r"my_split\.csv would be ignored"):
        names_patients(raw.name)
