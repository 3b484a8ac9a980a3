import os
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from support.scans import column_in, hu, json_in, lesion, names_in, reasons, snapshot, volume, voxels_in

from nnunet_lungext.datasets import writer
from nnunet_lungext.datasets.cases import Case, Collection, Volumes
from nnunet_lungext.datasets.contact_sheet import draw_tile
from nnunet_lungext.datasets.destination import open_destination
from nnunet_lungext.datasets.layout import Role
from nnunet_lungext.errors import LungextError, UsageError

pytestmark = pytest.mark.usefixtures("nnunet_paths")


def case(name, role=Role.LABELLED, patient=None, **volumes):
    volumes = {"scan": volume(hu(name)), "mask": volume(lesion())} | volumes
    return Case(name, patient or name, role, lambda: Volumes(**volumes), [], f"source of {name}")


def write(cases, *, name="Test", overwrite=False, **options):
    with open_destination(7, name, overwrite=overwrite, sources=[]) as destination:
        return writer.write_dataset(destination, Collection(["x"], ["gtv"], "CC0", "Me", cases, 1000, options=options))


def raising(error):
    def load():
        raise error

    return load


def test_each_role_goes_to_its_folders_and_is_recorded():
    pet = volume(lesion(2.5, np.float32))
    done = write([case("a", pet=pet), case("b"), case("u", Role.UNLABELLED, "b"), case("=t", Role.TEST)])
    assert sorted(path.relative_to(done.folder).as_posix() for path in done.folder.rglob("*.gz")) == [
        "imagesTr/a_0000.nii.gz",
        "imagesTr/b_0000.nii.gz",
        "imagesTs/=t_0000.nii.gz",
        "imagesUnlabeled/u_0000.nii.gz",
        "labelsTr/a.nii.gz",
        "labelsTr/b.nii.gz",
        "labelsTs/=t.nii.gz",
        "pet/a.nii.gz",
    ]
    assert np.array_equal(voxels_in(done.folder / "imagesUnlabeled/u_0000.nii.gz"), hu("u"))
    assert np.array_equal(voxels_in(done.folder / "pet/a.nii.gz"), lesion(2.5, np.float32))
    assert column_in(done, "patient") == {"a": "a", "b": "b", "=t": "=t", "u": "b"}
    assert column_in(done, "mask_ml") == {"a": "0.48", "b": "0.48", "=t": "0.48", "u": ""}
    assert "\n'=t,'=t,test,source of =t," in (done.folder / "cases.csv").read_text()
    assert sorted(fold["val"] for fold in json_in(done, "splits_final.json")) == [["a"], ["b"]]
    description = json_in(done, "dataset.json")
    assert (description["labels"], description["numTraining"]) == ({"background": 0, "gtv": 1}, 2)
    assert (description["licence"], description["citation"]) == ("CC0", "Me")
    assert description["overwrite_image_reader_writer"] == "SimpleITKIOWithReorient"
    assert names_in(done.folder.parent) == ["Dataset007_Test"]


def test_bad_cases_are_skipped_with_their_reason_and_leave_no_file():
    shifted, far_pet = volume(lesion()), volume(lesion(2, np.float32))
    shifted.SetOrigin((-10, 20, 35))
    far_pet.SetOrigin((0, 0, 900))
    bad = {
        "is not on the grid": case("shifted", mask=shifted),
        "holds the value 2": case("two", mask=volume(lesion(2))),
        "has no mask": case("bare", mask=None),
        "not a CT in HU": case("offset", scan=volume(hu(0) + 1024)),
        "lies outside its scan": case("pet", pet=far_pet),
        "KeyError": replace(case("odd"), load=raising(KeyError("tag"))),
    }
    done = write([case("a"), *bad.values()])
    assert done.labelled == ["a"]
    assert len(list(done.folder.rglob("*.gz"))) == 2
    for cause, each in bad.items():
        assert cause in reasons(done)[each.name]


def test_nothing_is_left_if_every_labelled_case_fails(nnunet_paths):
    with pytest.raises(LungextError, match=r"No labelled case could be converted(.|\n)*a: It is to be a labelled"):
        write([case("a", mask=None), case("u", Role.UNLABELLED)])
    assert names_in(nnunet_paths / "nnUNet_raw") == []


def test_one_patient_gets_one_fold_and_a_note():
    done = write([case("a", patient="p"), case("b", patient="p")])
    assert json_in(done, "splits_final.json") == [{"train": ["a", "b"], "val": ["a", "b"]}]
    assert "One labelled patient cannot be split" in done.notes[0]


def test_a_patient_with_a_labelled_and_a_test_case_is_refused():
    with pytest.raises(LungextError, match="Patient p has the labelled case a and the test case t"):
        write([case("a", patient="p"), case("t", Role.TEST, "p")])


def test_identical_scans_share_a_fold_and_never_train_for_their_own_test():
    turned = sitk.DICOMOrient(volume(hu("a")), "RAI")
    cases = [case("a"), case("b", scan=turned), case("c"), case("d"), case("t", Role.TEST, scan=volume(hu("d")))]
    done = write(cases)
    assert sorted(fold["val"] for fold in json_in(done, "splits_final.json")) == [["a", "b"], ["c"]]
    assert list(reasons(done)) == ["d"]


@pytest.mark.parametrize("names", [["a_seg"], ["../a"], [".a"], ["a", "A"]])
def test_names_that_nnunet_would_lose_are_refused(names):
    with pytest.raises(LungextError, match="Rename"):
        write([case(name) for name in names])


@pytest.mark.parametrize(("change", "loaded_again"), [(None, "c"), ("file", "ac"), ("option", "abc")])
def test_an_interrupted_run_shows_no_dataset_and_resumes(nnunet_paths, monkeypatch, change, loaded_again):
    monkeypatch.setattr(writer, "worker_count", lambda _: 1)
    loaded = []

    def counted(name):
        (nnunet_paths / name).touch()
        return replace(case(name), files=[nnunet_paths / name], load=lambda: loaded.append(name) or case(name).load())

    a, b, c = map(counted, "abc")
    with pytest.raises(KeyboardInterrupt):
        write([a, b, replace(c, load=raising(KeyboardInterrupt()))])
    assert names_in(nnunet_paths / "nnUNet_raw") == [".converting-007"]
    with pytest.raises(LungextError, match="No case"):
        write([])
    loaded.clear()
    if change == "file":
        os.utime(nnunet_paths / "a", (1, 1))
    done = write([a, b, c], **({"window": 1} if change == "option" else {}))
    assert "".join(loaded) == loaded_again
    assert np.array_equal(voxels_in(done.folder / "imagesTr/b_0000.nii.gz"), hu("b"))
    assert names_in(nnunet_paths / "nnUNet_raw") == ["Dataset007_Test"]


def test_a_dataset_is_replaced_only_on_request_and_only_by_a_whole_one(nnunet_paths):
    old = write([case("a"), case("b")]).folder
    before = snapshot(old)
    with pytest.raises(LungextError, match=r"Dataset007_Test exists.*--overwrite"):
        write([case("c")], name="Other")
    with pytest.raises(OSError, match="disk"):
        write([case("c"), replace(case("d"), load=raising(OSError("disk full")))], overwrite=True)
    assert snapshot(old) == before
    new = write([case("c")], name="Other", overwrite=True).folder
    assert names_in(nnunet_paths / "nnUNet_raw") == ["Dataset007_Other"]
    assert names_in(new / "labelsTr") == ["c.nii.gz"]


def test_stale_preprocessed_data_is_set_aside_and_kept(nnunet_paths):
    stale = nnunet_paths / "nnUNet_preprocessed/Dataset007_Test"
    stale.mkdir()
    (stale / "splits_final.json").write_text("by hand")
    with pytest.raises(LungextError, match="--overwrite"):
        write([case("a")])
    write([case("a")], overwrite=True)
    (aside,) = stale.parent.iterdir()
    assert aside.name.startswith("outdated-")
    assert (aside / "splits_final.json").read_text() == "by hand"


@pytest.mark.parametrize("other", ["nnUNet_raw/Dataset0071_Other", "nnUNet_results/Dataset007_Other"])
def test_overwrite_never_touches_another_dataset_or_models(nnunet_paths, other):
    (nnunet_paths / other).mkdir()
    with pytest.raises(LungextError, match="Choose another ID"):
        write([case("a")], overwrite=True)
    assert (nnunet_paths / other).is_dir()


def test_overwrite_never_deletes_the_source(nnunet_paths):
    inside = write([case("a")]).folder / "imagesTr/a_0000.nii.gz"
    (nnunet_paths / "link").symlink_to(inside)
    with pytest.raises(LungextError, match="which would be replaced"):
        write([replace(case("b"), files=[nnunet_paths / "link"])], overwrite=True)
    assert inside.exists()


def test_two_conversions_cannot_share_an_id():
    with open_destination(7, "Test", overwrite=False, sources=[]), pytest.raises(LungextError, match="another process"):
        write([case("a")])


def test_a_name_cannot_lead_out_of_the_raw_folder():
    with pytest.raises(UsageError, match="only letters"):
        write([case("a")], name="x/../../y")


def test_a_tile_outlines_the_lesion_where_it_is_in_every_stored_orientation():
    scan, mask = volume(hu(0)), volume(lesion())
    tile = np.asarray(draw_tile(scan, mask, ""))
    assert np.array_equal(draw_tile(sitk.DICOMOrient(scan, "IRA"), sitk.DICOMOrient(mask, "IRA"), ""), tile)
    rows, columns = np.nonzero((tile[:, :192] == (255, 48, 48)).all(axis=2))
    # A voxel is 16 pixels, and the axial panel starts 34 pixels down.
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (34 + 32 - 1, 34 + 80, 96 - 1, 160)


def test_every_case_is_on_a_contact_sheet():
    done = write([case(str(number)) for number in range(52)])
    sizes = [Image.open(sheet).size for sheet in sorted((done.folder / "contact_sheets").iterdir())]
    assert sizes == [(5 * 392, 10 * 214), (2 * 392, 214)]
