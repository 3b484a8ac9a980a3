"""Opens DICOM files with bounded memory, and turns the errors that they cause into messages.

Messages in this package name series and images by UID and number, never by path: they are written into datasets, and
hospitals name files and folders after the patient.
"""

import io
import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from isal import isal_zlib
from pydicom.dataset import Dataset
from pydicom.errors import BytesLengthException, InvalidDicomError
from pydicom.filereader import read_partial

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom.limits import MAX_INFLATED_BYTES, UnsupportedDataError
from nnunet_lungext.imaging.dicom.tags import get_tag, missing_bytes

# What pydicom and the image codecs raise for a malformed file. They share no base class.
PARSE_ERRORS: tuple[type[Exception], ...] = (
    ArithmeticError,
    AttributeError,
    BytesLengthException,
    EOFError,
    InvalidDicomError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    cast(type[Exception], isal_zlib.error),  # Its stub declares an instance.
    struct.error,
    zlib.error,
)
_MISSING_ATTRIBUTE = re.compile(r"Dataset' object has no attribute '(\w+)'")
# Enough for the functional groups of the largest multi-frame files.
_INFLATED_HEADER_BYTES = 2**26
# Deflate expands about 1000 times at most, so one chunk gives 16 MiB.
_INFLATE_CHUNK_BYTES = 2**14


class _BoundedReader(io.BufferedReader):
    """A file for pydicom, which allocates any declared value length and inflates a deflated data set without limit."""

    def __init__(self, path: Path | str, *, header_only: bool) -> None:
        super().__init__(io.FileIO(path))
        self._file_size = os.fstat(self.fileno()).st_size
        self._header_only = header_only

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size >= 0:
            return super().read(size if size < self._file_size else self._file_size)
        # pydicom reads to the end only in order to inflate the result.
        deflated = super().read()
        if not self._header_only:
            _validate_inflated_size(deflated)
            return deflated
        decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
        return zlib.compress(decompressor.decompress(deflated, _INFLATED_HEADER_BYTES), 0, -zlib.MAX_WBITS)


def _validate_inflated_size(deflated: bytes) -> None:
    decompressor = isal_zlib.decompressobj(-zlib.MAX_WBITS)
    byte_count = 0
    for start in range(0, len(deflated), _INFLATE_CHUNK_BYTES):
        byte_count += len(decompressor.decompress(deflated[start : start + _INFLATE_CHUNK_BYTES]))
        if byte_count > MAX_INFLATED_BYTES:
            raise UnsupportedDataError(
                f"inflates to more than the limit of {MAX_INFLATED_BYTES:,} bytes. Export it again without deflation."
            )


def is_dicom(path: Path | str) -> bool:
    """Returns whether a file starts as DICOM does, with the preamble or, as some planning systems write, without."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(132)
    except OSError:
        return False
    return start[128:] == b"DICM" or (start[:2] in (b"\x02\x00", b"\x08\x00") and start[3:4] == b"\x00")


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Turns the errors that a malformed file causes into one message about `what`."""
    try:
        yield
    except UnsupportedDataError as error:
        raise LungextError(f"{what} {error}") from error
    except PARSE_ERRORS as error:
        if isinstance(error, OSError) and error.strerror:
            raise LungextError(f"{what} cannot be read: {error.strerror}.") from error
        if missing := _MISSING_ATTRIBUTE.search(str(error)):
            raise LungextError(f"{what} has no {missing[1]}, which is required. Export it again.") from error
        raise LungextError(f"{what} is truncated or corrupt ({error}). Download or export it again.") from error


def read_header(path: Path | str, *, before: str) -> Dataset:
    """Returns the elements of a file that come before the one with this keyword."""
    stop = int(get_tag(before))
    with _BoundedReader(path, header_only=True) as file:
        # Compared as integers, since pydicom's comparison of tags would take a third of the time. Tag 0 is zero fill.
        return read_partial(file, stop_when=lambda tag, *_: not 0 < int(tag) < stop, force=True)


def read_file(path: Path | str) -> Dataset:
    """Returns a whole file. Unlike pydicom, it raises `EOFError` if the file ends inside a value."""
    with _BoundedReader(path, header_only=False) as file:
        dataset = read_partial(file, stop_when=lambda tag, *_: not tag, force=True)
    if not dataset.keys():
        raise EOFError("it has no complete data set")
    if missing := missing_bytes(dataset, max(dataset.keys(), key=int)):
        raise EOFError(f"the last {missing} bytes are missing")
    return dataset
