import tarfile
from pathlib import Path

import numpy as np
import pytest
from support.predictions import boxes

from nnunet_lungext.analysis.arrays import Mask, bounding_box
from nnunet_lungext.analysis.excluded_lesions import add_excluded_lesions
from nnunet_lungext.analysis.lungs import LEFT, RIGHT
from nnunet_lungext.analysis.report import write_report
from nnunet_lungext.imaging.dicom import read_dicom_mask, read_dicom_scan
from nnunet_lungext.imaging.values import label_counts
from nnunet_lungext.imaging.volumes import write_volume
from nnunet_lungext.spreadsheet import read_csv

s_ = np.s_
SHAPE, SPACING = (20, 20, 40), (3, 3, 3)
SIDES = boxes(SHAPE, (RIGHT, s_[:14, :14, :14]), (LEFT, s_[:14, :14, 20:34]))


def assign_sides(lesion_box, hole_box):
    """Returns the side of each lesion voxel, for lungs from which `hole_box` is cut out."""
    sides, lesion = SIDES.copy(), boxes(SHAPE, (1, lesion_box)) > 0
    sides[hole_box] = 0
    lung_box, box = bounding_box(sides), bounding_box(lesion)
    return add_excluded_lesions(Mask(sides[lung_box], lung_box, Path()), lesion[box], box, SPACING)


@pytest.mark.parametrize(
    ("lesion_box", "hole_box", "expected_side"),
    [
        (s_[4:8, 4:8, 4:8], s_[4:8, 4:8, 4:8], RIGHT),
        (s_[4:8, 4:8, 30:34], s_[4:8, 4:8, 30:34], LEFT),
        (s_[:5, :14, :14], s_[:5, :14, :14], RIGHT),
        (s_[6:8, 6:8, 26:28], s_[2:12, 2:12, 22:32], LEFT),
        (s_[4:8, 4:8, 16:18], s_[:0], 0),
        (s_[14:18, 14:18, 4:8], s_[:0], 0),
        (s_[16:, 16:, 36:], s_[:0], 0),
    ],
    ids=["enclosed", "pleural", "lobar", "in a wider hole", "mediastinal", "grazing", "distant"],
)
def test_add_excluded_lesions_assigns_only_lesions_in_a_lung(lesion_box, hole_box, expected_side):
    assert np.unique(assign_sides(lesion_box, hole_box)).tolist() == [expected_side]


def test_add_excluded_lesions_splits_a_bilateral_lesion_at_the_nearest_lung():
    sides = assign_sides(s_[4:8, 4:8, 8:26], s_[4:8, 4:8, 8:26])
    assert (sides[..., :9] == RIGHT).all()
    assert (sides[..., 9:] == LEFT).all()


def test_write_report_counts_a_real_tumour_towards_the_lung_whose_contour_excludes_it(real_data, tmp_path):
    with tarfile.open(real_data / "dicom/nsclc-radiomics.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    patient_directory = tmp_path / "nsclc-radiomics/LUNG1-001"
    scan = read_dicom_scan(patient_directory / "image")
    tumour, left, right = (
        read_dicom_mask(patient_directory / "mask_rtstruct/1-1.dcm", scan, [name]).image
        for name in ("GTV-1", "Lung-Left", "Lung-Right")
    )
    for name, image in {"images": scan.image, "masks": tumour, "lungs": left | right}.items():
        (tmp_path / name).mkdir()
        write_volume(image, tmp_path / name / "a.nii.gz")
    write_report(tmp_path / "images", tmp_path / "masks", tmp_path / "out", lungs=tmp_path / "lungs")
    (row,) = read_csv(tmp_path / "out/scans.csv")
    expected_percent = 100 * label_counts(tumour)[1] / label_counts(left | tumour)[1]
    assert float(row["left_affected_percent"]) == pytest.approx(expected_percent, rel=1e-3)
    assert (expected_percent, row["outside_lungs_ml"]) == (pytest.approx(6.5, abs=0.1), "0.0")
