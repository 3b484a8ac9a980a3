import numpy as np
import pytest
import SimpleITK as sitk
from support.scans import SHAPE, build_folder, column_in, lesion, voxels_in

from nnunet_lungext.datasets.folder import convert_folder
from nnunet_lungext.datasets.folder_slicer import read_segmentation
from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.volumes import read_volume

LUNG = np.zeros(SHAPE, np.uint8)
LUNG[1:4, 1:8, 4:11] = 1
NAMES = "Segment0_Name:=lung\nSegment1_Name:=GTV\n"
FIELDS = NAMES + "Segment0_Layer:=0\nSegment0_LabelValue:=1\nSegment1_Layer:=1\nSegment1_LabelValue:=1\n"


def write_segmentation(path, fields=FIELDS):
    """Writes two layers with Slicer's header, cropped to the slices 1 to 3 of the scan."""
    path.parent.mkdir(exist_ok=True)
    header = (
        "NRRD0004\ntype: unsigned char\ndimension: 4\nspace: left-posterior-superior\nsizes: 2 12 10 3\n"
        "space directions: none (2,0,0) (0,2,0) (0,0,5)\nkinds: list domain domain domain\nencoding: raw\n"
        f"space origin: (-10,20,35)\n{fields}\n"
    )
    path.write_bytes(header.encode() + np.stack([LUNG, lesion()], -1)[1:4].tobytes())
    return path


@pytest.mark.parametrize("fields", [FIELDS, NAMES], ids=["current", "before 4.11"])
@pytest.mark.parametrize(
    ("labels", "expected"), [(["GTV"], lesion()), (["lung"], LUNG), (["lung", "GTV"], LUNG + lesion())]
)
def test_convert_folder_selects_segments_from_cropped_layers(nnunet_paths, fields, labels, expected):
    source = build_folder(nnunet_paths / "x", "", "a")
    write_segmentation(source / "labels/a.seg.nrrd", fields)
    conversion = convert_folder(source, dataset_id=1, labels=labels)
    assert np.array_equal(voxels_in(conversion.folder / "labelsTr/a.nii.gz"), expected)
    assert "padded" in column_in(conversion, "notes")["a"]


def test_read_segmentation_reports_overlaps(tmp_path):
    path = write_segmentation(tmp_path / "a.seg.nrrd")
    mask, notes = read_segmentation(path, [["lung"], ["GTV"]])
    assert np.bincount(sitk.GetArrayFromImage(mask).ravel()).tolist() == [360 - 147, 147 - 24, 24]
    assert notes == ["later labels overwrite 24 voxels of label 1"]
    with pytest.raises(LungextError, match="overwrite all of segment 'GTV'"):
        read_segmentation(path, [["GTV"], ["lung"]])


@pytest.mark.parametrize(("layer", "cause"), [("2", "has the layer index 2"), ("x", "invalid Segment1_Layer")])
def test_read_segmentation_rejects_an_invalid_layer(tmp_path, layer, cause):
    path = write_segmentation(tmp_path / "a.seg.nrrd", FIELDS.replace("Layer:=1", f"Layer:={layer}"))
    with pytest.raises(LungextError, match=cause):
        read_segmentation(path, [["GTV"]])


def test_read_volume_names_the_remedy_for_several_layers(tmp_path):
    with pytest.raises(LungextError, match="Select its segments with `lungext convert folder --labels`"):
        read_volume(write_segmentation(tmp_path / "a.seg.nrrd"))
