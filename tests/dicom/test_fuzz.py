"""Mutates SEG and RTSTRUCT files. `LUNGEXT_FUZZ_ITERATIONS` sets the number of mutants of each."""

import io
import os
import random

import pydicom
import pytest
from pydicom import uid
from support.dicom import chest, ct_series, rectangle, rtstruct, save, seg

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom import read_dicom_mask, read_dicom_scan

HU, TUMOUR = chest()
TEXT_VALUES = [
    "",
    "0",
    "-1",
    "1e308",
    "1e-300",
    "nan",
    "inf",
    "x",
    "1\\2",
    "99999999",
    "0\\0\\0\\0\\0\\0",
    "1e30\\0\\0",
]


def create_mask_dataset(kind, series):
    if kind == "RTSTRUCT" or kind == "rt-utils":
        contours = [(index, rectangle(5, 4, 12, 9) + (0.5 if kind == "rt-utils" else 0)) for index in (3, 4, 5)]
        return rtstruct(series, {"a": contours, "b": contours}, Manufacturer=kind)
    syntax = {"BINARY": uid.ExplicitVRLittleEndian, "FRACTIONAL": uid.RLELossless, "LABELMAP": uid.JPEGLSLossless}[kind]
    return seg(series, {"a": TUMOUR, "b": 1 - TUMOUR}, kind=kind, transfer_syntax_uid=syntax)


def mutate_bytes(content, generator):
    content = bytearray(content)
    for _ in range(generator.randint(1, 3)):
        offset = generator.randrange(132, len(content))
        length = generator.choice([1, 1, 2, 4, 16])
        replacements = [generator.randbytes(length), bytes(length), b"\xff" * length, b""]
        content[offset : offset + length] = generator.choice(replacements)
    return content


def mutate_element(content, generator):
    dataset, elements = pydicom.dcmread(io.BytesIO(content)), []
    dataset.walk(lambda parent, element: elements.append((parent, element)))
    # Choosing the tag first keeps the per-frame elements from dominating.
    tag = generator.choice(sorted({element.tag for _, element in elements}))
    parent, element = generator.choice([pair for pair in elements if pair[1].tag == tag])
    if generator.random() < 0.2 or element.VR in ("OB", "OW"):
        del parent[tag]
    elif element.VR == "US":
        element.value = generator.choice([None, 0, 1, 7, 16, 4096, 65535, [1, 2]])
    elif element.VR == "SQ":
        element.value = generator.choice([[], [pydicom.Dataset()], list(element.value) * 2])
    else:
        parent.add_new(tag, "LO", generator.choice(TEXT_VALUES))
    output = io.BytesIO()
    dataset.save_as(output)
    return output.getvalue()


@pytest.mark.parametrize("kind", ["RTSTRUCT", "rt-utils", "BINARY", "FRACTIONAL", "LABELMAP"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_read_dicom_mask_gives_a_mask_or_a_clear_error(tmp_path, kind):
    series = ct_series(HU)
    path = save([create_mask_dataset(kind, series), *series], tmp_path)[0]
    scan, content = read_dicom_scan(tmp_path), path.read_bytes()
    outcomes = set()
    for seed in range(int(os.environ.get("LUNGEXT_FUZZ_ITERATIONS", 40))):
        path.write_bytes((mutate_bytes if seed % 2 else mutate_element)(content, random.Random(seed)))
        try:
            outcomes.add(read_dicom_mask(path, scan, "a").image.GetSize())
        except LungextError as error:
            assert str(error).startswith(f"{path}: ") and str(error).endswith("."), seed
            outcomes.add("rejected")
    assert outcomes == {scan.image.GetSize(), "rejected"}
