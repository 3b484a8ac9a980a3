import gzip
import io
import os
import shutil
import tarfile
import time
import tracemalloc
import zipfile

import pytest

from nnunet_lungext.datasets import archives
from nnunet_lungext.datasets.archives import ArchiveLimitError
from nnunet_lungext.datasets.downloads import find_files
from nnunet_lungext.errors import LungextError

MIB = 1 << 20


def write_zip(path, content, *, declared_bytes=None, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("member", content)
        archive.filelist[0].file_size = declared_bytes or len(content)
    return path


def build_tar_header(size_bytes, member_type=tarfile.REGTYPE, name="member"):
    info = tarfile.TarInfo(name)
    info.size, info.type = size_bytes, member_type
    return info.tobuf(tarfile.GNU_FORMAT)


def assert_rejected_within_caps(path, error_type, cause):
    """Also asserts a cap on CPU time and allocated memory, and that almost nothing is written."""
    tracemalloc.start()
    start = time.process_time()
    try:
        with pytest.raises(error_type, match=rf"{path.name}.* {cause}"):
            find_files(path, path.parent / "staging")
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()
    assert time.process_time() - start < 5
    assert sum(file.stat().st_size for file in path.parent.glob("staging/**/*") if file.is_file()) < MIB


def test_find_files_rejects_a_zip_past_the_expansion_limit(tmp_path):
    path = write_zip(tmp_path / "a.zip", b"0", declared_bytes=2048 * MIB)
    assert_rejected_within_caps(path, ArchiveLimitError, "expands past the limit of 1.0 GiB")
    with pytest.raises(ArchiveLimitError):
        find_files(path, tmp_path / "staging", damaged=[])


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (build_tar_header(1 << 40), "expands past the limit"),
        (build_tar_header(1 << 40, name=".hidden"), "expands past the limit"),
        (build_tar_header(1 << 32, tarfile.GNUTYPE_LONGNAME), "has a header of 4294967296 bytes"),
        (build_tar_header(1 << 32, tarfile.XHDTYPE), "has a header of 4294967296 bytes"),
    ],
    ids=["member", "skipped member", "long name", "pax header"],
)
def test_find_files_rejects_a_tar_past_a_limit(tmp_path, header, cause):
    (tmp_path / "a.tgz").write_bytes(gzip.compress(header + bytes(MIB)))
    assert_rejected_within_caps(tmp_path / "a.tgz", ArchiveLimitError, cause)


@pytest.mark.parametrize(
    "content", [build_tar_header(0, tarfile.DIRTYPE) * 1000, build_tar_header(0) + bytes(8 * MIB)], ids=["count", "end"]
)
def test_find_files_counts_empty_members_and_padding(tmp_path, monkeypatch, content):
    monkeypatch.setattr(archives, "EXPANSION_ALLOWANCE_BYTES", MIB)
    (tmp_path / "a.tgz").write_bytes(gzip.compress(content))
    assert_rejected_within_caps(tmp_path / "a.tgz", ArchiveLimitError, "expands past the limit")


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_find_files_does_not_expand_a_member_past_its_declared_size(tmp_path, compression):
    path = write_zip(tmp_path / "a.zip", bytes(24 * MIB), declared_bytes=100, compression=compression)
    assert_rejected_within_caps(path, LungextError, "is truncated or corrupt")


def test_find_files_limits_the_nesting_depth(tmp_path):
    path = write_zip(tmp_path / "1.zip", b"content")
    for depth in range(2, 6):
        with zipfile.ZipFile(tmp_path / f"{depth}.zip", "w") as archive:
            archive.write(path, path.name)
        path = tmp_path / f"{depth}.zip"
    assert_rejected_within_caps(path, ArchiveLimitError, "is past the limit of 4 nested archives")
    assert find_files(tmp_path / "4.zip", tmp_path / "staging")[0].path.read_bytes() == b"content"


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_find_files_extracts_a_highly_compressed_mask(tmp_path, compression):
    content = bytes(2 * MIB) + os.urandom(1000)
    (file,) = find_files(write_zip(tmp_path / "a.zip", content, compression=compression), tmp_path / "staging")
    assert file.path.read_bytes() == content


def test_find_files_reads_an_archive_with_the_wrong_extension(tmp_path):
    write_zip(tmp_path / "a.tar.gz", b"1")
    with tarfile.open(tmp_path / "b.zip", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("empty"), io.BytesIO())
    assert [file.path.read_bytes() for file in find_files(tmp_path, tmp_path / ".staging")] == [b"1", b""]


def test_find_files_does_not_call_another_format_corrupt(tmp_path):
    (tmp_path / "a.zip").write_text("<html>Please sign in</html>")
    assert_rejected_within_caps(tmp_path / "a.zip", LungextError, "is not a zip or tar archive")


def test_find_files_names_the_archive_when_the_disk_is_full(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfileobj", raise_disk_full)
    assert_rejected_within_caps(write_zip(tmp_path / "a.zip", b"1"), OSError, "cannot be extracted .* No space left")


def test_find_files_does_not_call_a_split_zip_corrupt(tmp_path):
    content = write_zip(tmp_path / "download.zip", os.urandom(1000)).read_bytes()
    (tmp_path / "download.z01").write_bytes(content[:500])
    (tmp_path / "download.zip").write_bytes(content[500:])
    with pytest.raises(LungextError, match="one part of a split zip archive"):
        find_files(tmp_path / "download.zip", tmp_path / "staging")
