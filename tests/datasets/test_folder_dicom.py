import gzip
import tarfile

import numpy as np
import pytest
from pydicom.uid import JPEGLSLossless
from support import dicom
from support.scans import column_in, json_in, reasons, voxels_in

from nnunet_lungext.datasets.folder import convert_folder
from nnunet_lungext.datasets.folder_dicom import identify
from nnunet_lungext.errors import LungextError

HU, TUMOUR = dicom.chest()
BOX = np.zeros_like(TUMOUR)
BOX[3:5, 4:9, 5:12] = 1
OUTLINES = [(index, dicom.rectangle(5, 4, 12, 9)) for index in (3, 4)]
LUNG = [(index, dicom.rectangle(2, 2, 20, 16)) for index in range(2, 7)]


@pytest.fixture
def source(nnunet_paths):
    (nnunet_paths / "hospital/labels").mkdir(parents=True)
    return nnunet_paths / "hospital"


def add_scan(source, name, offset=0, **tags):
    series = dicom.ct_series(HU + offset, **{"PatientID": name} | tags)
    dicom.save(series, source / "images" / name / "series")
    return series


def add_outlines(source, name, series, structures):
    dicom.rtstruct(series, structures).save_as(source / "labels" / f"{name}.dcm", enforce_file_format=True)


def test_rtstruct_seg_pet_and_compressed_series_convert(source):
    add_outlines(source, "a", add_scan(source, "a"), {"GTV-1": OUTLINES, "Lung": LUNG})
    b = add_scan(source, "b", 1)
    dicom.save([dicom.seg(b, {"gtv": TUMOUR})], source / "labels/b")
    dicom.save(dicom.pet_series(TUMOUR * 6000.0, **dicom.study_of(b)), source / "pet/b")
    c = dicom.ct_series(HU + 2, PatientID="a")
    beside = [dicom.seg(c, {"GTV-1": TUMOUR}), dicom.seg(c, {"GTV-1": BOX}, automatic=True)]
    for image in c:
        image.compress(JPEGLSLossless, generate_instance_uid=False)
    dicom.save(c + beside, source / "images/c")
    add_scan(source, "u", 3)
    done = convert_folder(source, dataset_id=1, labels=["GTV|GTV-1"])
    assert (done.labelled, done.unlabelled, done.skipped) == (["a", "b", "c"], ["u"], [])
    for name, mask in {"a": BOX, "b": TUMOUR, "c": TUMOUR}.items():
        assert np.array_equal(voxels_in(done.folder / f"labelsTr/{name}.nii.gz"), mask)
    assert np.array_equal(voxels_in(done.folder / "imagesTr/c_0000.nii.gz"), HU + 2)
    assert np.allclose(voxels_in(done.folder / "pet/b.nii.gz"), TUMOUR * 3)
    assert column_in(done, "patient") == {"a": "a", "b": "b", "c": "a", "u": "u"}
    assert done.notes[0].startswith("1 case(s) joined another's patient")
    assert json_in(done, "dataset.json")["labels"] == {"background": 0, "GTV": 1}


def test_later_labels_lie_on_top_and_a_case_that_lacks_one_is_skipped(source):
    add_outlines(source, "a", add_scan(source, "a"), {"GTV": OUTLINES, "Lung": LUNG})
    add_outlines(source, "b", add_scan(source, "b", 1), {"Lung": LUNG})
    done = convert_folder(source, dataset_id=1, labels=["Lung", "GTV"])
    assert np.bincount(voxels_in(done.folder / "labelsTr/a.nii.gz").ravel())[1:].tolist() == [5 * 14 * 18 - 70, 70]
    assert "has no structure 'GTV'" in reasons(done)["b"]


def test_without_labels_all_files_must_hold_the_same_single_structure(source):
    add_outlines(source, "a", add_scan(source, "a"), {"GTV": OUTLINES})
    assert convert_folder(source, dataset_id=1).labelled == ["a"]
    add_outlines(source, "b", add_scan(source, "b", 1), {"Lung": LUNG})
    with pytest.raises(LungextError, match=r"'GTV' \(1\), 'Lung' \(1\). Choose with --labels"):
        convert_folder(source, dataset_id=2)


def test_a_missing_slice_does_not_shift_the_mask(source):
    series = dicom.ct_series(HU)
    dicom.save(series[:1] + series[2:], source / "images/a")
    add_outlines(source, "a", series, {"GTV": OUTLINES})
    done = convert_folder(source, dataset_id=1)
    assert np.array_equal(voxels_in(done.folder / "labelsTr/a.nii.gz"), BOX)
    assert "missing slice" in column_in(done, "notes")["a"]


def test_of_a_whole_study_the_series_that_the_mask_names_is_taken(source):
    series = add_scan(source, "a")
    for offset in (1, 2):
        add_scan(source, "a", offset, **dicom.study_of(series))
        add_scan(source, "unlabelled", offset)
    add_outlines(source, "a", series, {"GTV": OUTLINES})
    done = convert_folder(source, dataset_id=1)
    assert np.array_equal(voxels_in(done.folder / "imagesTr/a_0000.nii.gz"), HU)
    assert "There are 2 CT series" in reasons(done)["unlabelled"]


def test_an_ignored_mask_and_a_parted_patient_are_pointed_out(source):
    add_outlines(source, "a", add_scan(source, "a"), {"GTV": OUTLINES})
    series = add_scan(source, "b", 1, PatientID="a")
    dicom.save([dicom.seg(series, {"GTV": TUMOUR}, automatic=True)], source / "images/b")
    (source / "cases.csv").write_text("case,patient\na,p\nb,q\n")
    done = convert_folder(source, dataset_id=1)
    assert done.unlabelled == ["b"]
    assert column_in(done, "notes")["b"].startswith("a program made the mask")
    assert "different patients to cases with one DICOM PatientID" in done.notes[0]
    assert done.notes[-1] == "cases.csv has notes on b."
    assert json_in(done, "dataset.json")["lungext"]["notes"] == done.notes[:-1]


def test_a_structure_that_bears_the_patients_name_is_not_quoted(source):
    add_outlines(source, "a", add_scan(source, "a"), {"GTV": OUTLINES})
    add_outlines(source, "b", add_scan(source, "b", 1), {"GTV_DOE": OUTLINES, "Lung": LUNG})
    assert reasons(convert_folder(source, dataset_id=1, labels=["GTV"]))["b"].endswith("one of: (a name), 'Lung'.")


def test_a_pet_of_another_study_is_refused(source):
    for name in "ab":
        add_outlines(source, name, add_scan(source, name, ord(name)), {"GTV": OUTLINES})
    dicom.save(dicom.pet_series(TUMOUR * 6000.0), source / "pet/b")
    assert "another frame of reference" in reasons(convert_folder(source, dataset_id=1))["b"]


def test_a_ct_or_pet_with_an_empty_last_slice_is_refused_without_the_files_name(source):
    scans = {name: add_scan(source, name, ord(name)) for name in "abc"}
    for name, series in scans.items():
        add_outlines(source, name, series, {"GTV": OUTLINES})
    pet = dicom.pet_series(TUMOUR * 6000.0, **dicom.study_of(scans["c"]))
    for series, folder in ((scans["b"], "images/b/series"), (pet, "pet/c")):
        dicom.save(series, source / folder)[-1].rename(source / folder / "Doe_Jane.dcm").write_bytes(b"")
    done = convert_folder(source, dataset_id=1)
    advice = "is empty, truncated or corrupt, and may be a slice. Copy it again, or remove it."
    assert done.labelled == ["a"]
    assert reasons(done) == {
        "b": f"A file beside CT series {scans['b'][0].SeriesInstanceUID} {advice}",
        "c": f"pet/c: A file beside PT series {pet[0].SeriesInstanceUID} {advice}",
    }


def test_loose_slices_are_refused(source):
    dicom.save(dicom.ct_series(HU), source / "images")
    with pytest.raises(LungextError, match="loose DICOM files"):
        convert_folder(source, dataset_id=1)


def test_no_name_or_hospital_number_reaches_the_output(source):
    for offset, name in enumerate(["Doe_Jane", "DOE 2", "c", "JaneDoe-broken"]):
        series = add_scan(source, name, offset, PatientID="MRN4711")
        add_outlines(source, name, series, {"GTV": OUTLINES})
    for path in (source / "images/JaneDoe-broken/series").iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    add_outlines(source, "doe-orphan", series, {"GTV": OUTLINES})
    (source / "cases.csv").write_text("case,patient\nc,Jane Doe\nDoe_Jane,Jane Doe\n")
    done = convert_folder(source, dataset_id=1)
    assert (len(done.labelled), len(done.failed), len(set(column_in(done, "patient").values()))) == (3, 2, 1)
    for path in done.folder.rglob("*.*"):
        content = {".gz": gzip.decompress(path.read_bytes())[:352] if path.suffix == ".gz" else b"", ".png": b""}
        written = (path.name.encode() + content.get(path.suffix, path.read_bytes())).lower()
        assert not any(secret in written for secret in (b"doe", b"jane", b"mrn4711")), path


@pytest.mark.parametrize(
    ("patient_name", "patient_id", "matching_labels", "other_labels"),
    [
        ("Müller^Hans", "1", "muller_2020 HMULLER Mueller_H M_ller Mller Mu\u0308ller", "case_01 1 lung"),
        ("Mueller^H", "1", "Müller muller", "h_01"),
        ("MÃ¼ller^H", "1", "Müller Mueller", "case_01"),
        ("Weiß^Søren", "1", "WEISS soeren Soren", "case_01"),
        ("Öz^Ümit", "1", "oez OZ_1 uemit", "dozen"),
        ("Li^Na", "1", "li-01 LiNa lina2020 NALI nli", "clinic_01 final"),
        ("LEE^ANN", "1", "LEEANN annlee ALEE leeannct", "sleep channel"),
        ("O'Brien-Ng^Mary", "1", "OBRIEN o_brien ng_1", "lung_01"),
        ("SMITH_JOHN_19610203", "1", "SMITH_JOHN_19610203 smith", "case_01"),
        ("SMITH19610203", "1", "Smith", "case_01"),
        ("Иванов^Пётр", "1", "Иванов Ivanov Iwanov", "case_01"),
        ("王伟", "1", "王伟 WangWei wang_wei WANGWEI", "case_01"),
        ("Roe^Rita", "H0047112", "H0047112 h-004-7112 ct_47112 0047112_2020", "H0047113 case_47"),
        ("", "12.345/678", "12_345_678 12345678", "12_345"),
        ("4711234", "", "4711234", "case_01"),
        ("", "John Smith", "john_smith", "case_01"),
        ("LUNG1-001", "LUNG1-001", "", "LUNG1-001"),
        ("R01-163", "R01-163", "", "R01-163"),
        ("Anonymous^Patient", "ANON", "", "patient_01 anon_01"),
    ],
)
def test_identify_recognises_names_and_ids(tmp_path, patient_name, patient_id, matching_labels, other_labels):
    series = dicom.ct_series(HU[:1], SpecificCharacterSet="ISO_IR 192", PatientName=patient_name, PatientID=patient_id)
    person = identify(dicom.save(series, tmp_path)[0])
    labels = matching_labels.split() + other_labels.split()
    assert list(filter(person.is_named_in, labels)) == matching_labels.split()


def test_identify_keeps_the_codes_of_a_deidentified_file(tmp_path):
    study_code = "LIDC-IDRI-1010"
    series = dicom.ct_series(HU[:1], PatientName=study_code, PatientID=study_code, PatientIdentityRemoved="YES")
    assert not identify(dicom.save(series, tmp_path)[0]).is_named_in(study_code)


@pytest.mark.parametrize(("name", "patient_id", "expected"), [("Anonymous", "", ""), ("Doe^Jane", "ANON", "Doe^Jane")])
def test_identify_ignores_placeholders_as_identity(tmp_path, name, patient_id, expected):
    dicom.save(dicom.ct_series(HU[:1], PatientName=name, PatientID=patient_id), tmp_path)
    assert identify(tmp_path).identity == expected


@pytest.mark.parametrize("tags", [{}, {"SeriesInstanceUID": ""}, {"SeriesInstanceUID": "1.2.3"}])
def test_identify_gives_each_series_a_stable_pseudonym(tmp_path, tags):
    first, second = dicom.ct_series(HU, **tags), dicom.ct_series(HU + 1, **tags)
    for directory, series in {"Doe": first, "Doe_Jane": first, "Doe_2": second}.items():
        dicom.save(series, tmp_path / directory)
    pseudonyms = [identify(tmp_path / directory).pseudonym for directory in ("Doe", "Doe_Jane", "Doe_2")]
    assert pseudonyms[0] == pseudonyms[1] != pseudonyms[2]


def test_the_ibsi_phantom_matches_its_published_mask(real_data, source):
    with tarfile.open(real_data / "dicom/ibsi-lung-ct.tar.xz") as archive:
        archive.extractall(source / "images/ibsi", filter="data")
    (reference,) = [path for path in (source / "images").rglob("*.nii*") if "mask" in str(path.relative_to(source))]
    done = convert_folder(source, dataset_id=1)
    assert float(column_in(done, "mask_ml")["ibsi"]) == pytest.approx(
        np.count_nonzero(voxels_in(reference)) * 0.977 * 0.977 * 3 / 1000, rel=0.01
    )
