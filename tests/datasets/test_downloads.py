import io
import os
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import SimpleITK as sitk
from support.scans import hu, save

from nnunet_lungext.datasets.downloads import find_files, read_copies
from nnunet_lungext.errors import LungextError


def found(source, scratch):
    return {str(file.place): file.path.read_bytes() for file in find_files(source, scratch)}


def tar_of(path, members, mode="w"):
    with tarfile.open(path, mode, format=tarfile.USTAR_FORMAT) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def test_archives_within_archives_are_opened_and_hidden_files_left_out(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/loose").write_bytes(b"1")
    (tmp_path / "d/loop").symlink_to(tmp_path / "d")
    with zipfile.ZipFile(tmp_path / "d/outer.zip", "w") as outer:
        outer.write(tar_of(tmp_path / "in.tar.gz", {"./x/a": b"2", "x/._a": b""}, "w:gz"), "in.tar.gz")
        outer.writestr("__MACOSX/b", "")
    assert found(tmp_path / "d", tmp_path / "s") == {"d/loose": b"1", "d/outer.zip/in.tar.gz/x/a": b"2"}


def test_a_member_with_a_path_that_leads_up_stays_in_the_scratch_folder(tmp_path):
    (file,) = find_files(tar_of(tmp_path / "a.tar", {"../../../up": b"1"}), tmp_path / "s")
    assert file.path.resolve().is_relative_to(tmp_path / "s")


def test_unpacking_resumes(tmp_path):
    archive = tar_of(tmp_path / "a.tar", {"a": b"1", "b": b"2"})
    first, second = find_files(archive, tmp_path / "s")
    os.utime(first.path, (1, 1))
    second.path.unlink()
    assert found(archive, tmp_path / "s") == {"a.tar/a": b"1", "a.tar/b": b"2"}
    assert first.path.stat().st_mtime == 1


@pytest.mark.parametrize("kept", [0, 700, 2560, 2600])
@pytest.mark.parametrize("kind", ["tar", "tar.gz", "tar.xz", "zip"])
def test_a_cut_off_archive_is_refused(tmp_path, kind, kept):
    members = {name: np.random.default_rng(ord(name)).bytes(2048) for name in "ab"}
    path = tmp_path / f"a.{kind}"
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        tar_of(path, members, f"w:{kind[4:]}")
    os.truncate(path, kept)
    with pytest.raises(LungextError, match=f"a.{kind} is truncated or corrupt"):
        find_files(path, tmp_path / "s")


def test_a_damaged_member_of_a_compressed_tar_is_noticed(tmp_path):
    path = tar_of(tmp_path / "a.tar.gz", {"a": np.random.default_rng(0).bytes(50_000)}, "w:gz")
    content = bytearray(path.read_bytes())
    content[20_000] ^= 1
    path.write_bytes(content)
    for _ in range(2):
        with pytest.raises(LungextError, match="truncated or corrupt"):
            find_files(path, tmp_path / "s")


def test_copies_must_agree_but_a_cut_off_one_is_passed_over(tmp_path):
    loose = save(hu(0), tmp_path / "d/a.nii.gz")
    shutil.move(shutil.make_archive(tmp_path / "all", "zip", tmp_path / "d"), tmp_path / "d")
    copies = find_files(tmp_path / "d", tmp_path / "s")
    os.truncate(loose, 500)
    assert np.array_equal(sitk.GetArrayFromImage(read_copies(copies)), hu(0))
    save(hu(1), loose)
    with pytest.raises(LungextError, match=r"d/a\.nii\.gz and d/all\.zip/a\.nii\.gz differ"):
        read_copies(copies)
