"""Reads NIfTI-1 files with the affine that nibabel reports.

ITK prefers the qform to most sforms, and takes the spacing from pixdim even if the sform contradicts it. Importing
nibabel takes half a second, so the few fields that are needed are parsed here, and tested against nibabel.
"""

import math
from pathlib import Path
from typing import Any, BinaryIO, Literal, cast

import numpy as np
import SimpleITK as sitk
from isal import igzip

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.geometry import TOLERANCE_VOXELS, find_voxel_mapping, set_affine
from nnunet_lungext.imaging.limits import check_extra_bytes

DIMENSIONS_OFFSET = 40
_HEADER_BYTES = 348
_MIN_DATA_OFFSET = 352
# Shapes are given as numbers: NumPy parses a string such as "3f4" with `ast`, which is not thread-safe in Python 3.11.
_FIELDS = {
    "sizeof_hdr": ("i4", 0),
    "dim": (("i2", 8), DIMENSIONS_OFFSET),
    "datatype": ("i2", 70),
    "pixdim": (("f4", 8), 76),
    "vox_offset": ("f4", 108),
    "scl_slope": ("f4", 112),
    "scl_inter": ("f4", 116),
    "xyzt_units": ("u1", 123),
    "qform_code": ("i2", 252),
    "sform_code": ("i2", 254),
    "quatern": (("f4", 3), 256),
    "qoffset": (("f4", 3), 268),
    "srow": (("f4", (3, 4)), 280),
    "magic": ("S4", 344),
}
_DTYPE_BY_CODE: dict[int, Any] = {
    2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4", 1024: "i8", 1280: "u8",
    # Complex, RGB and RGBA.
    32: ("f4", 2), 1792: ("f8", 2), 128: ("u1", 3), 2304: ("u1", 4),
}  # fmt: skip
_MM_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}
_VALID_FORM_CODES = range(1, 6)
_SCANNER_FORM_CODE = 1
# In radians. Near 180 degrees, as for every LPS scan, a float32 quaternion is only this precise.
_QUATERNION_TOLERANCE = 2e-3
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_DEFLATE_RATIO = 1032
_CHUNK_BYTES = 1 << 20


class NiftiFile:
    """A NIfTI-1 file, compressed or not, whatever its name. The constructor reads only the header.

    The constructor and the methods raise `EOFError` for a truncated file, ISA-L's errors for corrupt compressed data,
    and `LungextError` for an invalid header.

    Attributes:
        size: The length of each axis, x first, without trailing axes of length 1 after the third.
        component_count: The number of values per voxel.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self._is_compressed = file.read(2) == _GZIP_MAGIC
        with self._open() as file:
            content = file.read(_HEADER_BYTES)
        if content[4:7] == b"n+2":
            raise LungextError(f"{path} cannot be read: it is NIfTI-2. Save it as NIfTI-1.")
        byte_order: Literal["<", ">"] = "<" if content[:1] == _HEADER_BYTES.to_bytes(4, "little")[:1] else ">"
        has_signature = np.array(_HEADER_BYTES, byte_order + "i4").tobytes().startswith(content[:4])
        if has_signature and len(content) < _HEADER_BYTES:
            raise EOFError(f"its header has {len(content)} of {_HEADER_BYTES} bytes")
        if not has_signature or content[-4:-1] != b"n+1":
            raise LungextError(f"{path} cannot be read: it is not a single-file NIfTI-1. Export it in that format.")
        self._header = np.frombuffer(content, np.dtype(cast(Any, _FIELDS)).newbyteorder(byte_order))[0]
        axis_count, *size = self._header["dim"].tolist()
        # Some writers leave the unused axes at 0, which ITK reads as 1.
        size = [*size[:3], *(length or 1 for length in size[3:])][:axis_count]
        if not 1 <= axis_count <= 7 or min(size) < 1 or not np.isfinite(self._header["vox_offset"]):
            raise LungextError(f"{path} has a corrupt header: dim or vox_offset is invalid. Export it again.")
        while len(size) > 3 and size[-1] == 1:
            size.pop()
        if (datatype := int(self._header["datatype"])) not in _DTYPE_BY_CODE:
            raise LungextError(f"{path} has the unsupported datatype code {datatype}. Save it as int16 or float32.")
        self._dtype = np.dtype(_DTYPE_BY_CODE[datatype]).newbyteorder(byte_order)
        self.size: tuple[int, ...] = tuple(size)
        self.component_count = math.prod(self._dtype.shape)

    def read_image(self, *, keep_nan: bool) -> sitk.Image:
        """Returns the scaled voxels of a scalar 3D file. Unless `keep_nan` is set, NaN and infinity become 0."""
        # A corrupt header may hold NaN, which `set_affine` reports.
        with np.errstate(invalid="ignore"):
            affine, spacing = self._select_affine(), self._get_pixdim() * self._get_unit_mm()
        voxels = self.read_bytes().view(self._dtype).reshape(self.size[::-1])
        if not voxels.dtype.isnative:
            voxels = voxels.byteswap(inplace=True).view(voxels.dtype.newbyteorder())
        if voxels.dtype.kind == "f" and not keep_nan:
            voxels[~np.isfinite(voxels)] = 0
        image = sitk.GetImageFromArray(self._apply_scaling(voxels))
        set_affine(image, affine, str(self._path))
        # Where pixdim agrees it is the exact value, and the one that stock nnU-Net reads.
        if np.allclose(image.GetSpacing(), spacing, rtol=1e-6, atol=0):
            image.SetSpacing(spacing.tolist())
        return image

    def read_bytes(self) -> np.ndarray:
        """Returns the stored voxel data as uint8, after verifying its length and any gzip checksum."""
        offset = max(_MIN_DATA_OFFSET, int(self._header["vox_offset"]))
        check_extra_bytes(offset, str(self._path))
        data_bytes, file_bytes = math.prod(self.size) * self._dtype.itemsize, self._path.stat().st_size
        if self._is_compressed and data_bytes > file_bytes * _MAX_DEFLATE_RATIO:
            raise EOFError(f"{file_bytes} compressed bytes cannot hold the {data_bytes} that its header declares")
        data = np.empty(data_bytes if self._is_compressed else min(data_bytes, file_bytes), np.uint8)
        with self._open() as file:
            file.read(offset)
            position = 0
            while byte_count := file.readinto(data[position : position + _CHUNK_BYTES].data):  # type: ignore[attr-defined]
                position += byte_count
            if position < data_bytes:
                raise EOFError(f"the last {data_bytes - position} bytes are missing")
            # The checksum is verified at the end of the stream.
            while self._is_compressed and (chunk := file.read(_CHUNK_BYTES)):
                position += len(chunk)
                check_extra_bytes(position - data_bytes, str(self._path))
        return data

    def has_conflicting_forms(self) -> bool:
        """Returns whether both the qform and the sform are set, and differ by more than rounding."""
        sform, qform = self._get_sform(), self._get_qform()
        if sform is None or qform is None:
            return False
        spacing = np.linalg.norm(sform[:3, :3], axis=0)
        tolerance = np.append(_QUATERNION_TOLERANCE * spacing, TOLERANCE_VOXELS * spacing.min())
        return not (np.abs(qform - sform) <= tolerance).all()

    def has_ambiguous_geometry(self) -> bool:
        """Returns whether the forms conflict, neither is set, or pixdim contradicts the sform."""
        sform = self._get_sform()
        if sform is None:
            return self._get_qform() is None
        spacing = np.linalg.norm(sform[:3, :3], axis=0) / self._get_unit_mm()
        return self.has_conflicting_forms() or not np.allclose(spacing, self._get_pixdim(), rtol=1e-3)

    def _open(self) -> BinaryIO:
        return cast(BinaryIO, igzip.open(self._path)) if self._is_compressed else self._path.open("rb")

    def _apply_scaling(self, voxels: np.ndarray) -> np.ndarray:
        slope, intercept = (
            np.float64(value if np.isfinite(value) else 0) for value in self._header[["scl_slope", "scl_inter"]].item()
        )
        if slope == 0 or (slope, intercept) == (1, 0):
            return voxels
        scaled = voxels if voxels.dtype.kind == "f" else np.empty(voxels.shape, np.float32)
        for index, plane in enumerate(voxels):
            scaled[index] = plane.astype(np.float64) * slope + intercept
        return scaled

    def _select_affine(self) -> np.ndarray:
        sform, qform = self._get_sform(), self._get_qform()
        if sform is None:
            return self._get_default_affine() if qform is None else qform
        # ITK reads the qform here. A mask that an ITK-based program made for this file would pass the grid check, and
        # be mirrored or shifted. After any other difference, such as a registration, that check rejects the mask.
        if (
            qform is not None
            and self._header["sform_code"] != _SCANNER_FORM_CODE
            and self.has_conflicting_forms()
            and find_voxel_mapping(qform, sform, self.size) is not None
        ):
            raise LungextError(
                f"{self._path} is ambiguous: its qform, which ITK reads, is a mirrored, transposed or shifted copy of "
                "its sform, which nibabel reads. Set the code of the wrong one to 0, as with nibabel's "
                "image.set_qform(None), and save it again."
            )
        return sform

    def _get_sform(self) -> np.ndarray | None:
        return self._to_lps(self._header["srow"]) if self._header["sform_code"] in _VALID_FORM_CODES else None

    def _get_qform(self) -> np.ndarray | None:
        if self._header["qform_code"] not in _VALID_FORM_CODES:
            return None
        vector = self._header["quatern"].astype(np.float64)
        # The stored float32 components of a rotation by 180 degrees leave a rounding error instead of 0.
        real_squared = 1 - vector @ vector
        real = math.sqrt(real_squared) if real_squared >= 3 * np.finfo(np.float32).eps else 0
        cross = np.cross(np.eye(3), vector)
        rotation = np.eye(3) + 2 * (real * cross + cross @ cross) / (real**2 + vector @ vector)
        spacing = self._get_pixdim() * (1, 1, -1 if self._header["pixdim"][0] == -1 else 1)
        return self._to_lps(np.column_stack([rotation * spacing, self._header["qoffset"]]))

    def _get_default_affine(self) -> np.ndarray:
        """Returns the Analyze convention: LAS, centred on the origin."""
        axes = np.diag(self._get_pixdim() * (-1, 1, 1))
        return self._to_lps(np.column_stack([axes, axes @ (1 - np.array(self.size)) / 2]))

    def _get_pixdim(self) -> np.ndarray:
        spacing = np.abs(self._header["pixdim"][1:4].astype(np.float64))
        return np.where(spacing == 0, 1, spacing)

    def _get_unit_mm(self) -> float:
        return _MM_BY_UNIT_CODE.get(int(self._header["xyzt_units"]) & 0b111, 1.0)

    def _to_lps(self, ras_rows: np.ndarray) -> np.ndarray:
        """Converts a 3x4 matrix in RAS and the file's unit to a 4x4 affine in LPS millimetres."""
        return np.vstack([ras_rows * np.array([[-1], [-1], [1]]) * self._get_unit_mm(), (0, 0, 0, 1)])
