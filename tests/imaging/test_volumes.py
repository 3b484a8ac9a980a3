import gzip
import re

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from support.scans import snapshot

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.volumes import (
    ITK_FILES,
    VOLUME_ENDINGS,
    list_volumes,
    read_volume,
    voxel_count,
    write_volume,
)

VOXELS = np.random.default_rng(0).integers(-1000, 1000, (6, 20, 30)).astype(np.int16)


def scan():
    image = sitk.GetImageFromArray(VOXELS)
    image.SetSpacing((0.5, 0.75, 8))
    image.SetOrigin((10, -20, 30))
    image.SetDirection((1, 0, 0, 0, -1, 0, 0, 0, 1))
    return image


@pytest.mark.parametrize("ending", [".nii.gz", ".nii", ".nrrd", ".mha"])
def test_a_written_volume_reads_the_same_here_and_in_itk(tmp_path, ending):
    path = tmp_path / f"scan é{ending}"
    write_volume(scan(), path)
    for image in (read_volume(path), sitk.ReadImage(path)):
        assert np.array_equal(sitk.GetArrayFromImage(image), VOXELS)
        assert image.GetSpacing() == (0.5, 0.75, 8)
        assert image.GetOrigin() == (10, -20, 30)
        assert image.GetDirection() == (1, 0, 0, 0, -1, 0, 0, 0, 1)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("ending", [".nii.gz", ".nii", ".nrrd", ".mha"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_cut_off_file_is_refused(tmp_path, ending, kept):
    path = tmp_path / f"scan{ending}"
    write_volume(scan(), path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(LungextError, match=rf"scan{ending}.*truncated"):
        read_volume(path)


def test_a_file_that_was_cut_off_and_then_compressed_is_refused(tmp_path):
    write_volume(scan(), tmp_path / "scan.nii")
    (tmp_path / "scan.nii.gz").write_bytes(gzip.compress((tmp_path / "scan.nii").read_bytes()[:-10]))
    with pytest.raises(LungextError, match="the last 10 bytes are missing"):
        read_volume(tmp_path / "scan.nii.gz")


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_one_changed_byte_in_a_compressed_file_is_noticed(tmp_path, ending):
    sitk.WriteImage(scan(), path := tmp_path / f"scan{ending}", useCompression=True)
    assert np.array_equal(sitk.GetArrayFromImage(read_volume(path)), VOXELS)
    voxels = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    content = bytearray(voxels.read_bytes())
    content[3000] ^= 1
    voxels.write_bytes(content)
    with pytest.raises(LungextError, match=r"corrupt compressed data|is truncated"):
        read_volume(path)


def test_nifti_2_is_named(tmp_path):
    nibabel.save(nibabel.Nifti2Image(VOXELS, np.eye(4)), tmp_path / "scan.nii.gz")
    with pytest.raises(LungextError, match=r"scan\.nii\.gz cannot be read: it is NIfTI-2"):
        read_volume(tmp_path / "scan.nii.gz")


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("unpacked-by-a-browser.nii.gz", lambda plain: plain),
        ("still-packed.nii", gzip.compress),
        ("SHOUTED.NII.GZ", gzip.compress),
        ("in-blocks.nii.gz", lambda plain: gzip.compress(plain[:1000]) + gzip.compress(plain[1000:])),
    ],
)
def test_nifti_is_read_however_it_is_packed(tmp_path, name, pack):
    write_volume(scan(), tmp_path / "plain.nii")
    (tmp_path / name).write_bytes(pack((tmp_path / "plain.nii").read_bytes()))
    assert np.array_equal(sitk.GetArrayFromImage(read_volume(tmp_path / name)), VOXELS)


def test_nifti_scaling_and_a_fourth_axis_of_one_are_applied(tmp_path):
    stored = nibabel.Nifti1Image(np.full((4, 5, 6, 1), 100, np.uint16), np.eye(4))
    stored.header.set_slope_inter(2, -1024)
    nibabel.save(stored, tmp_path / "scan.nii.gz")
    assert np.array_equal(sitk.GetArrayFromImage(read_volume(tmp_path / "scan.nii.gz")), np.full((6, 5, 4), -824))


@pytest.mark.parametrize(
    "image",
    [
        sitk.Image([4, 4], sitk.sitkInt16),
        sitk.Image([4, 4, 4, 2], sitk.sitkInt16),
        sitk.Image([4, 4, 4], sitk.sitkVectorUInt8, 3),
    ],
)
def test_anything_but_one_3d_volume_is_refused(tmp_path, image):
    sitk.WriteImage(image, tmp_path / "scan.nii.gz")
    with pytest.raises(LungextError, match="not one 3D volume"):
        read_volume(tmp_path / "scan.nii.gz")


def test_header_text_is_not_written(tmp_path):
    image = scan()
    image.SetMetaData("ITK_FileNotes", "Doe^Jane")
    write_volume(image, tmp_path / "scan.nii.gz")
    assert b"Doe" not in gzip.decompress((tmp_path / "scan.nii.gz").read_bytes())[:352]
    assert image.GetMetaData("ITK_FileNotes") == "Doe^Jane"


def test_listing_names_cases_and_skips_hidden_and_other_files(tmp_path):
    for name in ("b.1.nii.gz", "a.NRRD", "._a.nii.gz", "notes.txt", "c.seg.nrrd"):
        (tmp_path / name).touch()
    assert {case: path.name for case, path in list_volumes(tmp_path).items()} == {
        "a": "a.NRRD",
        "b.1": "b.1.nii.gz",
        "c": "c.seg.nrrd",
    }


def test_two_files_of_one_case_are_refused(tmp_path):
    (tmp_path / "a.nii").touch()
    (tmp_path / "a.mha").touch()
    with pytest.raises(LungextError, match="are both case a"):
        list_volumes(tmp_path)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
@pytest.mark.parametrize("shape", [(6, 20, 30), (1, 4, 5), (3, 1, 2), (3, 700, 600)])
def test_a_compressed_nifti_holds_the_bytes_that_itk_writes(tmp_path, dtype, shape):
    image = sitk.GetImageFromArray(np.resize(VOXELS, shape).astype(dtype))
    image.SetSpacing((0.7, 0.8, 2.5))
    image.SetOrigin((-170.3, 20.1, 1e3))
    image.SetDirection((0, 0.6, 0.8, 0, -0.8, 0.6, 1, 0, 0))
    write_volume(image, tmp_path / "ours.nii.gz")
    sitk.WriteImage(image, tmp_path / "plain.nii")
    assert gzip.decompress((tmp_path / "ours.nii.gz").read_bytes()) == (tmp_path / "plain.nii").read_bytes()


@pytest.mark.parametrize("ending", VOLUME_ENDINGS)
def test_write_volume_fails_on_a_full_disk_and_keeps_the_old_file(tmp_path, ending):
    resource = pytest.importorskip("resource")
    write_volume(scan(), path := tmp_path / f"scan{ending}")
    expected = snapshot(tmp_path)
    size = max(file.stat().st_size for file in expected)
    old_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for free_bytes in (0, 50, 351, 2000, size - 100, size - 8, size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (free_bytes, old_limits[1]))
        try:
            with pytest.raises(OSError, match=rf"(No space left|File too large).*/scan{ending}"):
                write_volume(scan(), path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, old_limits)
        assert snapshot(tmp_path) == expected
        assert set(tmp_path.iterdir()) == set(expected)


@pytest.mark.parametrize("ending", VOLUME_ENDINGS)
def test_write_volume_and_read_volume_accept_a_str(tmp_path, ending):
    write_volume(scan(), path := str(tmp_path / f"scan{ending}"))
    assert np.array_equal(sitk.GetArrayFromImage(read_volume(path)), VOXELS)
    assert not list(tmp_path.glob(".*"))


def test_write_volume_names_a_missing_directory_and_an_unknown_extension(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing/scan\.nii"):
        write_volume(scan(), tmp_path / "missing/scan.nii")
    with pytest.raises(LungextError, match="Its name must end in"):
        write_volume(scan(), tmp_path / "scan.gipl")


@pytest.mark.parametrize("ending", [".nrrd", ".mha"])
def test_read_volume_repairs_rounding_and_rejects_shear_in_nrrd_and_metaimage(tmp_path, ending):
    image, path = scan(), tmp_path / f"scan{ending}"
    image.SetDirection((1, 0, 0, 0, 1, 2e-4, 0, 0, 1))
    sitk.WriteImage(image, path)
    direction = np.reshape(read_volume(path).GetDirection(), (3, 3))
    assert np.allclose(direction.T @ direction, np.eye(3), atol=1e-12)
    assert np.allclose(direction, np.eye(3), atol=2e-4)
    image.SetDirection((1, 0, 0, 0, 1, np.sin(np.radians(18)), 0, 0, np.cos(np.radians(18))))
    sitk.WriteImage(image, path)
    with pytest.raises(LungextError, match=rf"scan{ending} has a sheared grid.* 18 degrees"):
        read_volume(path)
    with pytest.raises(LungextError, match="sheared grid"):
        write_volume(image, tmp_path / "scan.nii.gz")


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd", ".mha"])
def test_read_volume_does_not_call_a_missing_or_misnamed_file_corrupt(tmp_path, ending):
    with pytest.raises(LungextError, match="No such file"):
        read_volume(path := tmp_path / f"scan{ending}")
    path.write_text("<html>Please log in</html>")
    with pytest.raises(LungextError, match="format") as error:
        read_volume(path)
    assert not re.search("corrupt|damaged", error.value.args[0].replace(str(path), ""))


def test_a_nifti_with_only_an_sform_and_no_unit_is_read_in_millimetres(tmp_path):
    """The scans of COVID-19-P20 are stored so."""
    stored = nibabel.Nifti1Image(VOXELS.T, np.diag([-0.5, 0.75, 6, 1]))
    assert (stored.header["qform_code"], stored.header["sform_code"], stored.header["xyzt_units"]) == (0, 2, 0)
    nibabel.save(stored, tmp_path / "scan.nii.gz")
    image = read_volume(tmp_path / "scan.nii.gz")
    assert (image.GetSpacing(), image.GetDirection()) == ((0.5, 0.75, 6), (1, 0, 0, 0, -1, 0, 0, 0, 1))


def test_threads_take_turns_in_itks_readers_and_writers(tmp_path, monkeypatch):
    """The libraries behind them are not thread-safe, but fail too rarely for a test to wait for it."""
    unguarded, calls = [], []

    def watch(owner, name):
        plain = getattr(owner, name)

        def watched(*arguments, **options):
            (calls if ITK_FILES.locked() else unguarded).append(name)
            return plain(*arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    watch(sitk, "WriteImage")
    for name in ("ReadImageInformation", "Execute"):
        watch(sitk.ImageFileReader, name)
    for ending in (".nii.gz", ".nii", ".nrrd", ".mha"):
        write_volume(sitk.Image(3, 4, 5, sitk.sitkInt16), path := tmp_path / f"a{ending}")
        assert (read_volume(path).GetSize(), voxel_count(path)) == ((3, 4, 5), 60)
    assert (unguarded, set(calls)) == ([], {"WriteImage", "ReadImageInformation", "Execute"})
