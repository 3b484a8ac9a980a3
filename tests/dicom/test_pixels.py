import zlib

import imagecodecs
import numpy as np
import pytest
from pydicom import uid
from support.dicom import (
    chest,
    ct_series,
    enhanced,
    read_mask,
    save,
    save_without_validation,
    seg,
    set_encoded_frames,
    voxels_of,
)

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom import read_dicom_mask, read_dicom_scan

HU, TUMOUR = chest()


def pack_bits(values, axis=None):
    return np.packbits(values, axis=axis, bitorder="little").tobytes()


def encode_rle(data):
    return np.array([1, 64] + [0] * 14, "<u4").tobytes() + imagecodecs.packbits_encode(data)


@pytest.mark.parametrize("bits", [1, 8])
@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.RLELossless, lambda frame, bits: encode_rle(frame.tobytes())),
        (uid.RLELossless, lambda frame, bits: encode_rle(pack_bits(frame) if bits == 1 else frame.tobytes())),
        ("1.2.840.10008.1.2.1.98", lambda frame, bits: pack_bits(frame) if bits == 1 else frame.tobytes()),
        (
            "1.2.840.10008.1.2.8.1",
            lambda frame, bits: zlib.compress(pack_bits(frame) if bits == 1 else frame, wbits=-15),
        ),
        (uid.JPEGBaseline8Bit, lambda frame, bits: imagecodecs.jpeg8_encode(255 * frame, 90)),
        (uid.JPEGLosslessSV1, lambda frame, bits: imagecodecs.jpeg8_encode(frame, lossless=True)),
        (uid.JPEGLSLossless, lambda frame, bits: imagecodecs.jpegls_encode(frame)),
        (
            uid.JPEG2000Lossless,
            lambda frame, bits: imagecodecs.jpeg2k_encode(frame, 0, codecformat="j2k", bitspersample=bits),
        ),
        (uid.JPEG2000Lossless, lambda frame, bits: imagecodecs.jpeg2k_encode(frame, 0, codecformat="jp2")),
        (uid.HTJ2KLossless, lambda frame, bits: imagecodecs.htj2k_encode(frame, reversible=True)),
        ("1.2.840.10008.1.2.4.110", lambda frame, bits: imagecodecs.jpegxl_encode(frame, lossless=True)),
    ],
)
def test_read_dicom_mask_decodes_an_encapsulated_seg(tmp_path, syntax, encode, bits):
    series = ct_series(HU)
    dataset = seg(series, {"a": TUMOUR})
    frames = [encode(frame.copy(), bits) for frame in dataset.pixel_array]
    dataset.BitsAllocated = dataset.BitsStored = bits
    set_encoded_frames(dataset, frames, syntax)
    np.testing.assert_array_equal(voxels_of(read_mask(tmp_path, series, dataset)), TUMOUR)


@pytest.mark.parametrize(
    ("syntax", "vr"),
    [(uid.DeflatedExplicitVRLittleEndian, "OB"), (uid.ExplicitVRBigEndian, "OB"), (uid.ExplicitVRBigEndian, "OW")],
)
def test_read_dicom_mask_decodes_a_native_seg(tmp_path, syntax, vr):
    series = ct_series(HU)
    dataset = seg(series, {"a": TUMOUR})
    dataset.file_meta.TransferSyntaxUID, dataset["PixelData"].VR = syntax, vr
    if vr == "OW":
        dataset.PixelData = np.frombuffer(dataset.PixelData, np.uint16).byteswap().tobytes()
    save([*series, dataset], tmp_path)
    np.testing.assert_array_equal(voxels_of(read_dicom_mask(tmp_path, read_dicom_scan(tmp_path))), TUMOUR)


@pytest.mark.parametrize(
    "pack_frame",
    [pack_bits, lambda frame: pack_bits(frame) + b"\0", lambda frame: pack_bits(frame, axis=1)],
    ids=["byte", "word", "row"],
)
def test_read_dicom_mask_removes_frame_padding(tmp_path, pack_frame):
    series, expected = ct_series(HU[:, :17, :21]), TUMOUR[:, :17, :21]
    dataset = seg(series, {"a": expected})
    frames = np.unpackbits(np.frombuffer(dataset.PixelData, np.uint8), count=5 * 17 * 21, bitorder="little")
    dataset.PixelData = b"".join(map(pack_frame, frames.reshape(5, 17, 21)))
    np.testing.assert_array_equal(voxels_of(read_mask(tmp_path, series, dataset)), expected)


def test_read_dicom_mask_rejects_padding_that_the_length_does_not_show(tmp_path):
    series, expected = ct_series(HU[4:6, :17, :17]), TUMOUR[4:6, :17, :17]
    dataset = seg(series, {"a": expected})
    np.testing.assert_array_equal(voxels_of(read_mask(tmp_path, series, dataset)), expected)
    dataset.PixelData = b"".join(map(pack_bits, expected))
    with pytest.raises(LungextError, match="padded to whole bytes"):
        read_mask(tmp_path, series, dataset)


def test_read_dicom_mask_rejects_short_pixel_data_of_another_segment(tmp_path):
    series = ct_series(HU)
    dataset = seg(series, {"a": TUMOUR, "b": TUMOUR})
    dataset.PixelData = dataset.PixelData[:-20]
    with pytest.raises(LungextError, match="PixelData has 476 bytes, but the header declares 495"):
        read_mask(tmp_path, series, dataset, "a")


@pytest.mark.parametrize(("rows", "expected_bytes"), [(19, 836), (17, 748)])
def test_read_dicom_scan_rejects_pixel_data_of_another_length(tmp_path, rows, expected_bytes):
    save(ct_series(HU, Rows=rows), tmp_path)
    with pytest.raises(LungextError, match=f"PixelData has 792 bytes, but the header declares {expected_bytes}"):
        read_dicom_scan(tmp_path)


def test_read_dicom_scan_rejects_a_wrong_frame_count(tmp_path):
    dataset = enhanced(ct_series(HU))
    dataset.NumberOfFrames = 10
    save([dataset], tmp_path)
    with pytest.raises(LungextError, match="NumberOfFrames is 10, but PerFrameFunctionalGroupsSequence has 12"):
        read_dicom_scan(tmp_path)


def test_read_dicom_scan_rejects_a_truncated_jpeg_frame(tmp_path):
    series = ct_series(HU)
    encoded = imagecodecs.jpeg8_encode((HU[0] + 1024).astype(np.uint16), lossless=True, bitspersample=16)
    set_encoded_frames(series[0], [encoded[:-20]], uid.JPEGLosslessSV1)
    save(series, tmp_path)
    with pytest.raises(LungextError, match="a JPEG frame has no end marker"):
        read_dicom_scan(tmp_path)


def test_read_dicom_mask_names_an_unsupported_syntax(tmp_path):
    series = ct_series(HU)
    dataset = seg(series, {"a": TUMOUR})
    set_encoded_frames(dataset, [bytes(8)], uid.MPEG2MPML)
    with pytest.raises(LungextError, match=rf"\d has the unsupported transfer syntax {uid.MPEG2MPML}"):
        read_mask(tmp_path, series, dataset)


@pytest.mark.parametrize(
    ("tags", "declared", "stored", "expected"),
    [
        ({"PixelRepresentation": 0}, [("US", 65535)], 65535, -1024),
        ({"PixelRepresentation": 0, "BitsStored": 12}, [("US", 65535)], 65535, -1024),
        ({"PixelRepresentation": 0, "BitsStored": 12}, [("US", 4095)], 4095, -1024),
        ({"PixelRepresentation": 0}, [("SS", -2000)], 63536, -1024),
        ({"PixelRepresentation": 0}, [("US", 65535), ("US", 60000)], 61000, -1024),
        ({}, [("SS", 32767)], 32767, -1024),
        ({}, [("US", 63536)], 63536, -3024),
        # 0 HU also occurs inside every slice, where it is kept.
        ({"RescaleIntercept": 0}, [("SS", 0)], 0, -1024),
    ],
)
def test_read_dicom_scan_turns_padding_into_air(tmp_path, tags, declared, stored, expected):
    series, expected_hu = ct_series(HU, **tags), HU.copy()
    for image in series:
        values = np.frombuffer(image.PixelData, "<u2").reshape(HU.shape[1:]).copy()
        values[-3:, :3] = stored
        image.PixelData = values.tobytes()
        for keyword, (vr, value) in zip(["PixelPaddingValue", "PixelPaddingRangeLimit"], declared, strict=False):
            image.add_new(keyword, vr, value)
    expected_hu[:, -3:, :3] = expected
    save(series, tmp_path)
    np.testing.assert_array_equal(voxels_of(read_dicom_scan(tmp_path)), expected_hu, strict=True)


def test_read_dicom_scan_does_not_call_an_unsupported_jpeg_process_corrupt(tmp_path):
    series = ct_series(HU)
    encoded = imagecodecs.jpeg8_encode(TUMOUR[4], lossless=True)
    # SOF7 is the marker of hierarchical lossless coding.
    set_encoded_frames(series[0], [encoded.replace(b"\xff\xc3", b"\xff\xc7")], uid.UID("1.2.840.10008.1.2.4.65"))
    save_without_validation(series, tmp_path)
    with pytest.raises(LungextError, match=r"cannot be decoded by imagecodecs .*Export it uncompressed"):
        read_dicom_scan(tmp_path)


def test_read_dicom_scan_does_not_call_floating_point_pixels_corrupt(tmp_path):
    series = ct_series(HU)
    series[0].FloatPixelData = HU[0].astype("<f4").tobytes()
    del series[0].PixelData
    save(series, tmp_path)
    with pytest.raises(LungextError, match="has floating-point pixels"):
        read_dicom_scan(tmp_path)
