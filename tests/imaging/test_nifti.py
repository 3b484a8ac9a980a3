import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.geometry import index_to_world, onto_grid
from nnunet_lungext.imaging.nifti import NiftiFile
from nnunet_lungext.imaging.volumes import read_volume, write_volume

LPS_TO_RAS = np.diag([-1, -1, 1, 1])
VOXELS = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)
MIRROR = np.array([[-1, 0, 0, 3], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
SHIFT = nibabel.affines.from_matvec(np.eye(3), (0, 0, 2))


def make_affine(seed):
    rng = np.random.default_rng(seed)
    rotation = Rotation.from_quat(rng.normal(size=4)).as_matrix() if seed % 2 else np.eye(3)[rng.permutation(3)]
    axes = rotation * rng.uniform(0.5, 5, 3) * rng.choice([-1, 1], 3)
    return nibabel.affines.from_matvec(axes, rng.uniform(-300, 300, 3))


def save_nifti(path, sform, qform, sform_code=2, qform_code=1, voxels=VOXELS, **fields):
    image = nibabel.Nifti1Image(voxels, None)
    image.header.set_qform(qform, qform_code)
    image.header.set_sform(sform, sform_code)
    for key, value in fields.items():
        image.header[key] = value
    nibabel.save(image, path)
    return path


def get_ras_affine(image):
    return LPS_TO_RAS @ index_to_world(image)


@pytest.mark.parametrize("qform_code", [0, 1, 2])
@pytest.mark.parametrize("sform_code", [0, 1, 2, 4])
def test_read_volume_and_write_volume_keep_the_affine_of_nibabel(tmp_path, sform_code, qform_code):
    for seed in range(12):
        path = save_nifti(tmp_path / "a.nii", make_affine(seed), make_affine(seed + 100), sform_code, qform_code)
        expected, image = nibabel.load(path).affine, read_volume(path)
        assert np.allclose(get_ras_affine(image), expected, atol=1e-5)
        assert np.array_equal(sitk.GetArrayFromImage(image).T, VOXELS)
        write_volume(image, output := tmp_path / f"mask{('.nii', '.nii.gz')[seed // 6]}")
        assert np.allclose(nibabel.load(output).affine, expected, atol=1e-4)
        assert np.allclose(get_ras_affine(sitk.ReadImage(output)), expected, atol=1e-4)
        assert not NiftiFile(output).has_conflicting_forms()


@pytest.mark.parametrize("degrees", [0.01, 0.03, 0.06, 0.1, 1])
def test_has_conflicting_forms_ignores_the_rounding_of_a_quaternion(tmp_path, degrees):
    image = sitk.Image([512, 512, 2], sitk.sitkUInt8)
    image.SetDirection(Rotation.from_euler("z", degrees, degrees=True).as_matrix().ravel().tolist())
    write_volume(image, tmp_path / "a.nii.gz")
    assert not NiftiFile(tmp_path / "a.nii.gz").has_conflicting_forms()


@pytest.mark.parametrize("change", [MIRROR, SHIFT, np.eye(4)[[1, 0, 2, 3]]])
def test_read_volume_rejects_forms_that_order_the_same_voxels_differently(tmp_path, change):
    affine = make_affine(1)
    with pytest.raises(LungextError, match=r"a\.nii is ambiguous: its qform.*sform"):
        read_volume(save_nifti(tmp_path / "a.nii", affine, affine @ change))
    # With sform_code 1, ITK reads the sform too.
    path = save_nifti(tmp_path / "a.nii", affine, affine @ change, sform_code=1)
    assert np.allclose(get_ras_affine(read_volume(path)), affine, atol=1e-4)
    assert np.allclose(read_volume(path).GetDirection(), sitk.ReadImage(path).GetDirection(), atol=1e-4)


def test_read_volume_takes_the_spacing_from_the_sform(tmp_path):
    path = save_nifti(tmp_path / "a.nii", np.diag([0.5, 0.75, 5, 1]), np.eye(4), qform_code=0)
    assert nibabel.load(path).header.get_zooms() == (1, 1, 1)
    assert read_volume(path).GetSpacing() == (0.5, 0.75, 5)


@pytest.mark.parametrize("seed", range(1, 20, 2))
def test_read_volume_repairs_an_sform_that_was_rounded(tmp_path, seed):
    sform = make_affine(seed).round(4)
    voxels = np.zeros((256, 256, 8), np.uint8)
    image = read_volume(save_nifti(tmp_path / "a.nii", sform, np.eye(4), qform_code=0, voxels=voxels))
    direction = np.reshape(image.GetDirection(), (3, 3))
    assert np.allclose(direction.T @ direction, np.eye(3), atol=1e-6)
    assert np.allclose(get_ras_affine(image) @ (255, 255, 7, 1), sform @ (255, 255, 7, 1), atol=0.05)


@pytest.mark.parametrize("codes", [(1, 1), (2, 1), (2, 0)])
@pytest.mark.parametrize(("value", "cause"), [(0.3, "sheared grid"), (np.nan, "invalid affine")])
def test_read_volume_rejects_a_sheared_or_invalid_sform(tmp_path, codes, value, cause):
    path = save_nifti(tmp_path / "a.nii", np.eye(4), np.eye(4), *codes, srow_y=(0, 1, value, 0))
    with pytest.raises(LungextError, match=rf"a\.nii has an? {cause}"):
        read_volume(path)


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
@pytest.mark.parametrize("scaling", [(None, None), (0.1, -1024)])
def test_read_volume_returns_the_values_of_nibabel_and_the_type_of_itk(tmp_path, byte_order, dtype, scaling):
    stored = nibabel.Nifti1Image(VOXELS.astype(dtype), None, nibabel.Nifti1Header(endianness=byte_order), dtype=dtype)
    stored.set_qform(make_affine(3), 1)
    stored.header.set_slope_inter(*scaling)
    stored.header.set_xyzt_units("micron")
    stored.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"moves the voxel data"))
    nibabel.save(stored, path := tmp_path / "a.nii.gz")
    image, expected = read_volume(path), sitk.ReadImage(path)
    assert np.allclose(sitk.GetArrayFromImage(image).T, nibabel.load(path).get_fdata(), rtol=1e-7)
    assert image.GetPixelID() == expected.GetPixelID()
    assert np.allclose(index_to_world(image), index_to_world(expected), atol=1e-7)


def test_read_volume_replaces_nan_unless_it_is_kept(tmp_path):
    path = save_nifti(tmp_path / "a.nii", np.eye(4), np.eye(4), voxels=np.float32([[[np.nan, np.inf, 2]]]))
    assert sitk.GetArrayFromImage(read_volume(path)).ravel().tolist() == [0, 0, 2]
    assert np.isfinite(sitk.GetArrayFromImage(read_volume(path, keep_nan=True))).ravel().tolist() == [0, 0, 1]


def test_onto_grid_does_not_pad_a_mask_without_qform_and_sform(tmp_path):
    scan = read_volume(save_nifti(tmp_path / "a.nii", np.eye(4), np.eye(4), 0, 0))
    mask = read_volume(save_nifti(tmp_path / "b.nii", np.eye(4), np.eye(4), 0, 0, voxels=VOXELS[:2]))
    with pytest.raises(LungextError, match="is not on the grid"):
        onto_grid(mask, scan)


@pytest.mark.filterwarnings("error")
def test_read_volume_raises_only_its_own_error_for_a_fuzzed_header(tmp_path):
    original = save_nifti(tmp_path / "a.nii", make_affine(1), make_affine(1)).read_bytes()
    rng, error_count = np.random.default_rng(0), 0
    for index in range(400):
        content = np.frombuffer(original, np.uint8).copy()
        content[rng.integers(0, 352, 6)] = rng.choice([0, 1, 127, 128, 255], 6)
        (path := tmp_path / "fuzzed.nii").write_bytes(gzip.compress(content) if index % 2 else content.tobytes())
        try:
            assert np.isfinite(index_to_world(read_volume(path))).all()
        except LungextError as error:
            assert str(error).startswith(str(path))
            error_count += 1
    assert 50 < error_count < 350


def test_read_volume_reads_an_unused_axis_of_length_0(tmp_path):
    path = save_nifti(tmp_path / "a.nii", np.eye(4), np.eye(4))
    content = bytearray(path.read_bytes())
    content[40:50] = np.array([4, *VOXELS.shape, 0], "i2").tobytes()
    path.write_bytes(content)
    assert np.array_equal(sitk.GetArrayFromImage(read_volume(path)).T, VOXELS)


def test_read_volume_parses_no_python_source_since_that_is_not_thread_safe(tmp_path, monkeypatch):
    nibabel.save(nibabel.Nifti1Image(np.ones((2, 3, 4), np.int16), np.eye(4)), path := tmp_path / "scan.nii")
    with monkeypatch.context() as patch:
        patch.delattr("ast.literal_eval")
        assert read_volume(path).GetSize() == (2, 3, 4)
