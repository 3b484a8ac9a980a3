import struct
import sys
import time
import zlib
from contextlib import contextmanager

import imagecodecs
import numpy as np
import psutil
import pytest
from pydicom import uid
from support.dicom import chest, ct_series, enhanced, read_mask, rectangle, rtstruct, save, seg, set_encoded_frames

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom import read_dicom_mask, read_dicom_scan

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
HU, TUMOUR = chest()
BOX = rectangle(5, 4, 12, 9)


@contextmanager
def expect_quick_rejection(message):
    """Allows 400 MB of further address space and 5 s of CPU time."""
    process = psutil.Process()
    limits, start = process.rlimit(psutil.RLIMIT_AS), time.process_time()
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 400_000_000, limits[1]))
    try:
        with pytest.raises(LungextError, match=message):
            yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, limits)
    assert time.process_time() - start < 5


def create_deflate_bomb(prefix, mebibyte_count):
    """Returns a raw deflate stream of `prefix` and zeros, by repeating one self-contained block."""
    compressor = zlib.compressobj(wbits=-15)
    head, block = (compressor.compress(data) + compressor.flush(zlib.Z_FULL_FLUSH) for data in (prefix, bytes(2**20)))
    return head + block * mebibyte_count + compressor.flush()


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"Rows": 65535, "Columns": 65535}, "65,535 Rows or Columns, above the limit of 4,096"),
        ({"NumberOfFrames": 2_000_000_000}, "frames, above the limit of 250,000"),
    ],
)
def test_readers_reject_a_declared_size_above_the_limit(tmp_path, tags, message):
    series = ct_series(HU)
    dataset = seg(series, {"a": TUMOUR})
    dataset.update(tags)
    save(ct_series(HU, **tags), tmp_path / "large")
    with expect_quick_rejection(message):
        read_dicom_scan(tmp_path / "large")
    with expect_quick_rejection(message):
        read_mask(tmp_path, series, dataset)


@pytest.mark.parametrize("is_multi_frame", [False, True])
def test_read_dicom_scan_rejects_too_many_voxels(tmp_path, is_multi_frame):
    series = ct_series(np.zeros((60, 2, 2)), Rows=4096, Columns=4096)
    save([enhanced(series)] if is_multi_frame else series, tmp_path)
    with expect_quick_rejection("voxels for its series, above the limit of 1,000,000,000"):
        read_dicom_scan(tmp_path)


def test_read_dicom_scan_rejects_a_value_length_beyond_the_file(tmp_path):
    path = save(ct_series(HU), tmp_path)[0]
    content = path.read_bytes()
    path.write_bytes(content[:-796] + struct.pack("<I", 4_000_000_000) + content[-792:])
    with expect_quick_rejection("the last 3999999208 bytes are missing"):
        read_dicom_scan(tmp_path)


def test_read_dicom_mask_rejects_a_deflated_file_above_the_limit(tmp_path):
    series = ct_series(HU)
    dataset = seg(series, {"a": TUMOUR})
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    path = save([dataset, *series], tmp_path)[0]
    content = path.read_bytes()
    meta_end = 144 + struct.unpack_from("<I", content, 140)[0]
    path.write_bytes(content[:meta_end] + create_deflate_bomb(zlib.decompress(content[meta_end:], -15), 4000))
    with expect_quick_rejection("inflates to more than the limit of 1,073,741,824 bytes"):
        read_dicom_mask(tmp_path, read_dicom_scan(tmp_path))


@pytest.mark.parametrize(
    ("syntax", "encode", "marker", "size"),
    [
        (uid.JPEGBaseline8Bit, imagecodecs.jpeg8_encode, b"\xff\xc0", struct.pack(">HH", 60000, 60000)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode, b"\xff\xf7", struct.pack(">HH", 60000, 60000)),
        (uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode, b"\xff\x51", struct.pack(">BII", 0, 60000, 60000)),
    ],
)
def test_read_dicom_mask_rejects_a_codestream_larger_than_its_header(tmp_path, syntax, encode, marker, size):
    series = ct_series(HU)
    dataset = seg(series, {"a": TUMOUR})
    encoded = bytes(encode(TUMOUR[4]))
    offset = encoded.index(marker) + 5
    set_encoded_frames(dataset, [encoded[:offset] + size + encoded[offset + len(size) :]] * 5, syntax)
    with expect_quick_rejection("truncated or corrupt"):
        read_mask(tmp_path, series, dataset)


def test_read_dicom_mask_rejects_too_many_contour_points(tmp_path):
    series = ct_series(HU)
    dataset = rtstruct(series, {"a": [(5, BOX)]})
    dataset.ROIContourSequence[0].ContourSequence[0].NumberOfContourPoints = 2_000_000_000
    with expect_quick_rejection("contour points in one structure, above the limit of 10,000,000"):
        read_mask(tmp_path, series, dataset)


def test_read_dicom_mask_rejects_too_long_a_contour(tmp_path):
    series = ct_series(HU)
    zigzag = np.array([(5.5, -10000), (6.5, 10000)] * 100)
    with expect_quick_rejection("contour length on one slice, above the limit of 1,000,000"):
        read_mask(tmp_path, series, rtstruct(series, {"a": [(5, zigzag)]}))
