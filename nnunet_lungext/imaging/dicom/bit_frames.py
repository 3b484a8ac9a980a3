"""Unpacks 1-bit pixel data.

The standard packs frames without padding, so one may start inside a byte. Some writers pad each frame or each row
instead, which only the length of the data shows.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nnunet_lungext.imaging.dicom.limits import UnsupportedDataError


@dataclass(frozen=True)
class _Layout:
    """The number of bits from one row to the next, and from one frame to the next."""

    row_stride: int
    frame_stride: int


class BitFrames:
    """The frames of uncompressed 1-bit pixel data.

    Raises:
        EOFError: If the length of the data fits no layout.
        UnsupportedDataError: If it fits several, and the contents contradict the standard one.
    """

    def __init__(self, data: bytes, shape: tuple[int, int], frame_count: int) -> None:
        self._data, self._shape, self._frame_count = np.frombuffer(data, np.uint8), shape, frame_count
        self._layout = self._select_layout()

    def unpack_frame(self, index: int) -> np.ndarray:
        """Returns a frame as (rows, columns) of 0 and 1."""
        return self._unpack(index, self._layout)

    def _unpack(self, index: int, layout: _Layout) -> np.ndarray:
        first_byte, first_bit = divmod(index * layout.frame_stride, 8)
        bit_count = self._shape[0] * layout.row_stride
        bits = np.unpackbits(self._data[first_byte:], count=first_bit + bit_count, bitorder="little")
        return bits[first_bit:].reshape(self._shape[0], -1)[:, : self._shape[1]]

    def _select_layout(self) -> _Layout:
        rows, columns = self._shape
        standard = _Layout(columns, rows * columns)
        layouts = [standard, *(_Layout(columns, _round_up(rows * columns, bits)) for bits in (8, 16, 32))]
        layouts.append(_Layout(_round_up(columns, 8), rows * _round_up(columns, 8)))
        matches = [layout for layout in dict.fromkeys(layouts) if self._matches_length(layout)]
        if not matches:
            expected_bytes = _round_up(self._frame_count * standard.frame_stride, 8) // 8
            # Zero fill at the end is harmless if no padded layout exists or one frame is all there is.
            is_unambiguous = len(set(layouts)) == 1 or self._frame_count == 1
            if is_unambiguous and len(self._data) > expected_bytes and not self._data[expected_bytes:].any():
                return standard
            raise EOFError(f"PixelData has {len(self._data)} bytes, but the header declares {expected_bytes}")
        # With few frames, padding may leave the length unchanged. The wrong layout then shifts each frame.
        first, *others = matches
        if any(2 * self._count_changes(other) < self._count_changes(first) for other in others):
            raise UnsupportedDataError(
                "seems to have 1-bit frames that are padded to whole bytes, but its length also fits unpadded frames. "
                "Export the SEG again with its empty frames, or as a fractional SEG."
            )
        return first

    def _matches_length(self, layout: _Layout) -> bool:
        bit_count = self._frame_count * layout.frame_stride
        return 8 * len(self._data) in (_round_up(bit_count, 8), _round_up(bit_count, 16))

    def _count_changes(self, layout: _Layout) -> int:
        """Returns the number of pixels that differ between consecutive frames."""
        frames = (self._unpack(index, layout) for index in range(self._frame_count))
        return sum(int(np.count_nonzero(first != second)) for first, second in pairwise(frames))


def unpack_frame(data: bytes, shape: tuple[int, int]) -> np.ndarray:
    """Returns one decompressed 1-bit frame, which writers store with one bit or with one byte per pixel."""
    pixel_count = shape[0] * shape[1]
    if len(data) >= pixel_count > 2:
        return np.frombuffer(data, np.uint8, pixel_count).reshape(shape).clip(0, 1)
    return BitFrames(data, shape, 1).unpack_frame(0)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
