import nibabel
import numpy as np
import pytest

from nnunet_lungext.files import content_stamp
from nnunet_lungext.inference.outputs import Origin
from nnunet_lungext.planning.preprocessing import digest


@pytest.mark.parametrize(
    ("qform_x_spacing", "qform_code", "sform_code", "is_current"),
    [(1, 1, 2, True), (1, 0, 2, True), (2, 1, 0, True), (-1, 1, 2, False), (2, 0, 2, False), (1, 0, 0, False)],
)
def test_a_release_0_1_0_record_is_stale_only_if_the_geometry_is_ambiguous(
    tmp_path, qform_x_spacing, qform_code, sform_code, is_current
):
    path = tmp_path / "scan.nii.gz"
    image = nibabel.Nifti1Image(np.zeros((4, 4, 4), np.int16), None)
    image.header.set_qform(np.diag([qform_x_spacing, 1, 1, 1]), qform_code)
    image.header.set_sform(np.eye(4), sform_code)
    nibabel.save(image, path)
    release_digest = digest([content_stamp(path)])
    assert (Origin("source", [path], "recipe").content == release_digest) is is_current
