import gzip
import zlib

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.volumes import read_volume

VOXELS = np.arange(1, 25, dtype="<i2")


def make_nrrd(data, encoding="raw", fields=""):
    header = f"NRRD0004\ntype: short\ndimension: 3\nsizes: 4 3 2\nendian: little\nencoding: {encoding}\n{fields}"
    return header.encode() + (b"" if data is None else b"\n" + data)


def make_metaimage(data, fields="", data_file="LOCAL"):
    header = f"NDims = 3\nDimSize = 4 3 2\nElementType = MET_SHORT\n{fields}ElementDataFile = {data_file}\n"
    return header.encode() + data


def make_compressed_metaimage(data):
    return make_metaimage(packed := zlib.compress(data), f"CompressedData = True\nCompressedDataSize = {len(packed)}\n")


def to_text(data):
    return " ".join(map(str, np.frombuffer(data, "<i2"))).encode() + b"\n"


def split_slices(data):
    return {"s0.raw": data[:24], "s1.raw": data[24:]}


# Each function maps the voxel bytes to the files of a volume, whose header comes first.
LAYOUTS = {
    "nrrd raw": lambda data: {"a.nrrd": make_nrrd(data)},
    "nrrd gzip": lambda data: {"a.nrrd": make_nrrd(gzip.compress(data), "gzip")},
    "nrrd gzip members": lambda data: {"a.nrrd": make_nrrd(gzip.compress(data[:9]) + gzip.compress(data[9:]), "gz")},
    "nrrd text": lambda data: {"a.nrrd": make_nrrd(to_text(data), "ASCII")},
    "nrrd hex": lambda data: {"a.nrrd": make_nrrd(data.hex().encode(), "hex")},
    "nrrd skips": lambda data: {
        "a.nrrd": make_nrrd(b"line\n" + gzip.compress(b"123" + data), "gzip", "line skip: 1\nbyte skip: 3\n")
    },
    "nhdr": lambda data: {"a.nhdr": make_nrrd(None, "gzip", "data file: b.gz\n"), "b.gz": gzip.compress(data)},
    "nhdr list": lambda data: (
        {"a.nhdr": make_nrrd(None, "raw", "data file: LIST\ns0.raw\ns1.raw\n")} | split_slices(data)
    ),
    "nhdr pattern": lambda data: {"a.nhdr": make_nrrd(None, "raw", "data file: s%d.raw 0 1 1\n")} | split_slices(data),
    "mha raw": lambda data: {"a.mha": make_metaimage(data)},
    "mha zlib": lambda data: {"a.mha": make_compressed_metaimage(data)},
    "mha text": lambda data: {"a.mha": make_metaimage(to_text(data), "BinaryData = False\n")},
    "mhd": lambda data: {"a.mhd": make_metaimage(b"", data_file="b c.raw"), "b c.raw": data},
    "mhd offset": lambda data: {"a.mhd": make_metaimage(b"", "HeaderSize = 3\n", "b.raw"), "b.raw": b"123" + data},
    "mhd zlib": lambda data: {
        "a.mhd": make_metaimage(b"", "CompressedData = True\n", "b.zraw"),
        "b.zraw": zlib.compress(data),
    },
    "mhd list": lambda data: {"a.mhd": make_metaimage(b"s0.raw\ns1.raw\n", data_file="LIST")} | split_slices(data),
    "mhd pattern": lambda data: {"a.mhd": make_metaimage(b"", data_file="s%d.raw 0 1 1")} | split_slices(data),
}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return directory / next(iter(files))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_volume_reads_complete_data_and_rejects_one_missing_voxel(tmp_path, layout):
    path = write_files(tmp_path, LAYOUTS[layout](VOXELS.tobytes()))
    assert np.array_equal(sitk.GetArrayFromImage(read_volume(path)).ravel(), VOXELS)
    write_files(tmp_path, LAYOUTS[layout](VOXELS[:-1].tobytes()))
    with pytest.raises(LungextError, match=rf"{path.name} is truncated .*the last 2 bytes are missing"):
        read_volume(path)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.mhd": make_metaimage(b"", data_file="b.raw")}, "the data file that its header names is missing"),
        ({"a.nhdr": make_nrrd(None, "raw", "data file: b.raw\n")}, "the data file that its header names is missing"),
        ({"a.nrrd": make_nrrd(b"BZh", "bzip2")}, "unsupported encoding 'bzip2'"),
        ({"a.mha": make_metaimage(zlib.compress(VOXELS), "CompressedData = True\n")}, "no CompressedDataSize"),
        (
            {"a.mha": make_metaimage(zlib.compress(VOXELS), "CompressedData = True\nCompressedDataSize = 20\n")},
            "no end marker",
        ),
    ],
)
def test_read_volume_names_the_cause_of_unreadable_data(tmp_path, files, cause):
    with pytest.raises(LungextError, match=cause):
        read_volume(write_files(tmp_path, files))
