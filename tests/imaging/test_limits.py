import gzip
import json
import subprocess
import sys
import zlib

import nibabel
import pytest

from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import read_json

# The limits apply after the imports: 200 MB of further address space, and 5 s of further CPU time.
READ_UNDER_LIMITS = """
import json, pathlib, resource, sys, time, psutil
from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import read_json
from nnunet_lungext.imaging.volumes import read_layers, read_volume
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 200_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 6,) * 2)
messages = {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        (read_json if path.suffix == ".json" else read_layers if ".seg." in path.name else read_volume)(path)
    except LungextError as error:
        messages[path.name] = str(error)
print(json.dumps(messages))
"""


def make_headers(length):
    """Returns files by extension that declare `length` cubed voxels and contain 100."""
    header = nibabel.Nifti1Header()
    header.set_data_shape((length,) * 3)
    nifti, sizes, packed = header.binaryblock + bytes(404), f"{length} " * 3, zlib.compress(bytes(100))
    nrrd = f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: {sizes}\nencoding: ".encode()
    metaimage = f"NDims = 3\nDimSize = {sizes}\nElementType = MET_UCHAR\n".encode()
    compression = f"CompressedData = True\nCompressedDataSize = {len(packed)}\n".encode()
    return {
        ".nii": nifti,
        ".nii.gz": gzip.compress(nifti),
        ".raw.nrrd": nrrd + b"raw\n\n" + bytes(100),
        ".gzip.nrrd": nrrd + b"gzip\n\n" + gzip.compress(bytes(100)),
        ".raw.mha": metaimage + b"ElementDataFile = LOCAL\n" + bytes(100),
        ".zlib.mha": metaimage + compression + b"ElementDataFile = LOCAL\n" + packed,
    }


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced only on Linux")
def test_readers_reject_oversized_input_under_memory_and_time_limits(tmp_path):
    cases = {"deep.json": (b"[" * 1_000_000, "limit of 100 levels")}
    for length, cause in ((1000, "is truncated"), (1001, "the limit is 1,000,000,000"), (30000, "the limit is")):
        cases |= {f"{length}{extension}": (content, cause) for extension, content in make_headers(length).items()}
    megabyte = gzip.compress(bytes(1 << 20))
    cases["trailing.nii.gz"] = (make_headers(2)[".nii.gz"] + megabyte * 2000, "limit of 64 MiB")
    cases["layers.seg.nrrd"] = (
        b"NRRD0004\ntype: uchar\ndimension: 4\nsizes: 9 1000 1000 1000\nkinds: list domain domain domain\n"
        b"encoding: raw\n\n0",
        "the limit is 8,000,000,000",
    )
    cases["valid.nrrd"] = (make_headers(700)[".gzip.nrrd"] + megabyte * 328, "does not fit into the available memory")
    for name, (content, _) in cases.items():
        (tmp_path / name).write_bytes(content)
    output = subprocess.run([sys.executable, "-c", READ_UNDER_LIMITS, tmp_path], stdout=subprocess.PIPE, check=True)
    messages = json.loads(output.stdout)
    assert {name: messages.get(name) for name, (_, cause) in cases.items() if cause not in messages.get(name, "")} == {}


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_read_json_accepts_100_levels_and_rejects_101(tmp_path, opening, closing):
    (path := tmp_path / "a.json").write_text(text := opening * 100 + '"[["' + closing * 100)
    assert read_json(str(path)) == json.loads(text)
    path.write_text(opening + text + closing)
    with pytest.raises(LungextError, match=r"a\.json exceeds the limit of 100 levels"):
        read_json(path)
