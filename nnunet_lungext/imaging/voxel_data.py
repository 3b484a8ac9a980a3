"""Verifies the voxel data of NRRD and MetaImage files before ITK reads it.

ITK allocates whatever the header declares, and returns wrong voxels for compressed data that is truncated or corrupt.
"""

import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from isal import isal_zlib

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.limits import MAX_EXTRA_BYTES, check_extra_bytes

# Deflate expands by a factor of at most 1032, so one chunk takes at most 17 MB.
_CHUNK_BYTES = 1 << 14
_ZLIB_OR_GZIP = 32 + isal_zlib.MAX_WBITS
_FILE_PATTERN = re.compile(r"([^%]*%\d{0,2}d[^%\s]*)\s+(-?\d+)\s+(-?\d+)\s+(-?[1-9]\d*)(?:\s+\d+)?")
_ENCODING_ALIASES = {"gz": "gzip", "txt": "text", "ascii": "text"}


class VoxelData:
    """The location and encoding of the voxels, according to the header at `path`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fields: dict[str, str] = {}
        with path.open("rb") as file:
            self._is_nrrd = file.read(4) == b"NRRD"
            file.seek(0)
            self._parse_header(file)
            self._header_bytes = file.tell()

    def verify_files_exist(self) -> None:
        """Raises `LungextError` if a data file of a detached header is missing."""
        if not all(path.is_file() for path in self._list_files()):
            # The data file is not named, since the message may be stored and the name may identify the patient.
            raise LungextError(
                f"{self._path} cannot be read: the data file that its header names is missing. "
                "Copy both files, and keep the data file's name."
            )

    def verify_length(self, value_count: int, bytes_per_value: int) -> None:
        """Verifies that the data holds `value_count` values, in constant memory.

        Raises:
            EOFError: If the data is truncated.
            IsalError: If compressed data is corrupt.
            LungextError: If the encoding is unsupported, or the data exceeds `MAX_EXTRA_BYTES`.
        """
        encoding = self._get_encoding()
        missing_bytes = value_count * bytes_per_value
        for path in self._list_files():
            with path.open("rb") as file:
                missing_bytes += self._seek_data(file, is_attached=path == self._path)
                stored_bytes = max(0, path.stat().st_size - file.tell())
                if encoding == "gzip":
                    missing_bytes -= self._count_decompressed_bytes(file, stored_bytes, missing_bytes)
                elif encoding == "text":
                    missing_bytes -= bytes_per_value * sum(len(line.replace(b",", b" ").split()) for line in file)
                else:
                    missing_bytes -= stored_bytes // 2 if encoding == "hex" else stored_bytes
        if missing_bytes > 0:
            raise EOFError(f"the last {missing_bytes} bytes are missing")

    def _parse_header(self, file: BinaryIO) -> None:
        # An empty line ends an NRRD header, and the ElementDataFile field ends a MetaImage header.
        while "elementdatafile" not in self._fields and (line := file.readline(MAX_EXTRA_BYTES + 1)):
            check_extra_bytes(file.tell(), str(self._path))
            if self._is_nrrd and not line.strip():
                break
            key, _, value = line.decode(errors="replace").partition(": " if self._is_nrrd else "=")
            self._fields[key.replace(" ", "").lower()] = value.strip()
            if self._get_data_file().startswith("LIST"):
                break

    def _get_data_file(self) -> str:
        return self._fields.get("datafile" if self._is_nrrd else "elementdatafile", "LOCAL")

    def _get_integer(self, key: str) -> int:
        match = re.match(r"-?\d{1,18}", self._fields.get(key, ""))
        return int(match[0]) if match else 0

    def _get_encoding(self) -> str:
        if not self._is_nrrd:
            if self._fields.get("binarydata", "True")[:1] not in "Tt1":
                return "text"
            return "gzip" if self._fields.get("compresseddata", "")[:1] in ("T", "t", "1") else "raw"
        encoding = self._fields.get("encoding", "").lower()
        encoding = _ENCODING_ALIASES.get(encoding, encoding)
        if encoding not in ("raw", "gzip", "text", "hex"):
            raise LungextError(f"{self._path} has the unsupported encoding {encoding!r}. Save it as raw or gzip.")
        return encoding

    def _list_files(self) -> Iterable[Path]:
        data_file = self._get_data_file()
        if data_file.upper() == "LOCAL":
            return [self._path]
        names: Iterable[str] = [data_file]
        if re.fullmatch(r"LIST(\s+\w+)?", data_file):
            with self._path.open("rb") as file:
                file.seek(self._header_bytes)
                names = filter(None, map(str.strip, file.read(MAX_EXTRA_BYTES).decode(errors="replace").splitlines()))
        elif match := _FILE_PATTERN.fullmatch(data_file):
            first, last, step = map(int, match.groups()[1:])
            names = (match[1] % index for index in range(first, last + (1 if step > 0 else -1), step))
        return (self._path.parent / name for name in names)

    def _seek_data(self, file: BinaryIO, *, is_attached: bool) -> int:
        """Seeks to the start of the encoded data, and returns the number of decoded bytes that precede the voxels."""
        file.seek(max(self._header_bytes if is_attached else 0, self._get_integer("headersize")))
        for _ in range(self._get_integer("lineskip")):
            if not file.readline():
                break
        return max(0, self._get_integer("byteskip"))

    def _count_decompressed_bytes(self, file: BinaryIO, stored_bytes: int, expected_bytes: int) -> int:
        # ITK decompresses only as many bytes as a MetaImage header declares.
        declared_bytes = self._get_integer("compresseddatasize")
        if declared_bytes > stored_bytes:
            raise EOFError(f"the last {declared_bytes - stored_bytes} compressed bytes are missing")
        if not self._is_nrrd and declared_bytes <= 0 and file.tell():
            raise LungextError(f"{self._path} is compressed, but has no CompressedDataSize. Export it again.")
        end = file.tell() + (declared_bytes if declared_bytes > 0 else stored_bytes)
        byte_count = 0
        while True:
            stream = isal_zlib.decompressobj(_ZLIB_OR_GZIP)
            while not stream.eof:
                if not (chunk := file.read(min(_CHUNK_BYTES, end - file.tell()))):
                    raise EOFError("the compressed stream has no end marker")
                byte_count += len(stream.decompress(chunk))
                check_extra_bytes(byte_count - expected_bytes, str(self._path))
            file.seek(-len(stream.unused_data), io.SEEK_CUR)
            # NRRD allows concatenated gzip members.
            if not self._is_nrrd or byte_count >= expected_bytes or file.tell() == end:
                return byte_count
