"""Decodes the frames of a DICOM file into their stored values."""

import re
import struct
import zlib
from functools import cached_property

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import get_decoder

from nnunet_lungext.imaging.dicom.bit_frames import BitFrames, unpack_frame
from nnunet_lungext.imaging.dicom.limits import MAX_ROWS_OR_COLUMNS, UnsupportedDataError, validate_size
from nnunet_lungext.imaging.dicom.tags import code, frame_count, get_integer

_ENCAPSULATED_UNCOMPRESSED = "1.2.840.10008.1.2.1.98"
_DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"
# pydicom would need a further package for each of these. imagecodecs has them all, and nnU-Net installs it.
_DECODER_OF_SYNTAX: dict[str, str] = {
    # Every JPEG process, including the retired ones.
    **{f"1.2.840.10008.1.2.4.{number}": "jpeg8_decode" for number in range(50, 71)},
    **dict.fromkeys(map(str, uid.JPEGLSTransferSyntaxes), "jpegls_decode"),
    **dict.fromkeys(map(str, uid.JPEG2000TransferSyntaxes), "jpeg2k_decode"),
    **{f"1.2.840.10008.1.2.4.{number}": "jpegxl_decode" for number in (110, 111, 112)},
}
_ENCAPSULATED_SYNTAXES = {*_DECODER_OF_SYNTAX, uid.RLELossless, _ENCAPSULATED_UNCOMPRESSED, _DEFLATED_FRAMES}
_UNSUPPORTED_FEATURE = re.compile("unsupported JPEG (process|data precision)|not implemented", re.IGNORECASE)
_RLE_HEADER_BYTES = 64
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG2000_SIZE_MARKER = b"\xff\x4f\xff\x51"


class FrameDecoder:
    """The pixel data of a file with one sample per pixel. MONOCHROME1 is a hint for display, and is ignored.

    Attributes:
        shape: Rows and columns.
        frame_count: The number of frames.

    Raises:
        UnsupportedDataError: If the transfer syntax or pixel format is not supported, or a size exceeds its limit.
        EOFError: If the pixel data is shorter than the header declares.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.shape = get_integer(dataset, "Rows"), get_integer(dataset, "Columns")
        validate_size(max(self.shape), MAX_ROWS_OR_COLUMNS, "Rows or Columns")
        self.frame_count = frame_count(dataset)
        self._syntax = code(dataset.file_meta, "TransferSyntaxUID") or uid.ImplicitVRLittleEndian
        if self._syntax not in _ENCAPSULATED_SYNTAXES and self._syntax not in uid.UncompressedTransferSyntaxes:
            raise UnsupportedDataError(f"has the unsupported transfer syntax {self._syntax}. Export it uncompressed.")
        self._bits_allocated = get_integer(dataset, "BitsAllocated")
        self._bits_stored = dataset.get("BitsStored") or self._bits_allocated
        sample_count = dataset.get("SamplesPerPixel") or 1
        is_supported = self._bits_allocated in (1, 8, 16, 32) and self._bits_stored <= self._bits_allocated
        if not is_supported or sample_count != 1 or not all(self.shape):
            raise UnsupportedDataError(
                f"has an unsupported pixel format: {self.shape[0]}x{self.shape[1]} pixels, SamplesPerPixel "
                f"{sample_count}, BitsAllocated {self._bits_allocated}, BitsStored {self._bits_stored}. "
                "Export it again."
            )
        is_signed = self._bits_allocated > 1 and get_integer(dataset, "PixelRepresentation")
        self._dtype = np.dtype(f"{'i' if is_signed else 'u'}{-(-self._bits_allocated // 8)}")
        self._pixel_count = self.shape[0] * self.shape[1]
        self._frame_bytes = self._pixel_count * self._dtype.itemsize
        self._data = dataset.PixelData or b""
        self._is_big_endian = self._syntax == uid.ExplicitVRBigEndian
        if self._is_big_endian and self._dtype.itemsize == 1 and dataset["PixelData"].VR == "OW":
            self._data = np.frombuffer(self._data, np.uint16).byteswap().tobytes()

    def decode_frame(self, index: int) -> np.ndarray:
        """Returns a frame's stored values as (rows, columns), before any rescaling."""
        return self.clear_unused_bits(self.decode_raw_frame(index))

    def decode_raw_frame(self, index: int) -> np.ndarray:
        """As `decode_frame`, but keeps the bits above BitsStored."""
        if self._syntax in _DECODER_OF_SYNTAX:
            return self._decode_codestream(self._encoded_frames[index])
        if self._syntax in _ENCAPSULATED_SYNTAXES:
            data = self._decompress_frame(self._encoded_frames[index])
            if self._bits_allocated == 1:
                return unpack_frame(data, self.shape)
            return self._view_frames(data, 1)[0]
        if self._bits_allocated == 1:
            return self._bit_frames.unpack_frame(index)
        return self._native_frames[index].astype(self._dtype, copy=False)

    def clear_unused_bits(self, values: np.ndarray) -> np.ndarray:
        """Returns raw values with the bits above BitsStored, which may hold anything, cleared or sign-extended."""
        unused = 8 * self._dtype.itemsize - self._bits_stored
        return (values << unused) >> unused if unused else values

    @cached_property
    def _bit_frames(self) -> BitFrames:
        return BitFrames(self._data, self.shape, self.frame_count)

    @cached_property
    def _native_frames(self) -> np.ndarray:
        return self._view_frames(self._data, self.frame_count)

    @cached_property
    def _encoded_frames(self) -> list[bytes]:
        frames = list(generate_frames(self._data, number_of_frames=self.frame_count))
        if len(frames) != self.frame_count:
            raise EOFError(f"PixelData has {len(frames)} frames, but NumberOfFrames is {self.frame_count}")
        return frames

    def _view_frames(self, data: bytes, count: int) -> np.ndarray:
        expected_bytes = count * self._frame_bytes
        excess = data[expected_bytes:]
        # Excess data of a whole row means that Rows, Columns or NumberOfFrames is wrong, unless it is zero fill.
        if len(data) < expected_bytes or (len(excess) >= max(2, self._frame_bytes // self.shape[0]) and any(excess)):
            raise EOFError(f"PixelData has {len(data)} bytes, but the header declares {expected_bytes}")
        dtype = self._dtype.newbyteorder(">" if self._is_big_endian else "<")
        return np.frombuffer(data, dtype, count * self._pixel_count).reshape(count, *self.shape)

    def _decompress_frame(self, encoded: bytes) -> bytes:
        if self._syntax == _ENCAPSULATED_UNCOMPRESSED:
            return encoded
        if self._syntax == _DEFLATED_FRAMES:
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(encoded, 2 * self._frame_bytes + 2)
        if self._bits_allocated == 1:
            import imagecodecs

            # pydicom does not decode 1-bit RLE, which is one PackBits segment.
            return bytes(imagecodecs.packbits_decode(encoded[_RLE_HEADER_BYTES:], out=2 * self._frame_bytes + 2))
        buffer, _ = get_decoder(uid.RLELossless).as_buffer(
            encapsulate([encoded]),
            decoding_plugin="pydicom",
            rows=self.shape[0],
            columns=self.shape[1],
            number_of_frames=1,
            samples_per_pixel=1,
            bits_allocated=self._bits_allocated,
            bits_stored=self._bits_allocated,
            pixel_representation=0,
            photometric_interpretation="MONOCHROME2",
        )
        return bytes(buffer)

    def _decode_codestream(self, encoded: bytes) -> np.ndarray:
        import imagecodecs

        decoder_name = _DECODER_OF_SYNTAX[self._syntax]
        # libjpeg would fill the rest of a truncated frame with grey.
        if decoder_name == "jpeg8_decode" and _JPEG_END_MARKER not in encoded:
            raise EOFError("a JPEG frame has no end marker")
        if decoder_name == "jpeg2k_decode":
            # OpenJPEG allocates the codestream's declared size. The other codecs are bounded by `out`.
            start = encoded.index(_JPEG2000_SIZE_MARKER) + 8
            right, bottom, left, top, *_, component_count = struct.unpack_from(">8IH", encoded, start)
            if (bottom - top, right - left, component_count) != (*self.shape, 1):
                raise ValueError(f"a JPEG 2000 frame has {bottom - top}x{right - left}x{component_count} samples")
        try:
            values = getattr(imagecodecs, decoder_name)(encoded, out=bytearray(4 * self._pixel_count))
        except (ImportError, RuntimeError) as error:
            # A build of imagecodecs may lack a codec, and libjpeg lacks the hierarchical processes.
            if isinstance(error, ImportError) or _UNSUPPORTED_FEATURE.search(str(error)):
                raise UnsupportedDataError(
                    f"cannot be decoded by imagecodecs ({error}). Export it uncompressed."
                ) from error
            raise
        if values.shape != self.shape:
            raise ValueError(f"a frame has the shape {values.shape}, but Rows and Columns are {self.shape}")
        if self._bits_allocated == 1:
            # A codec without 1-bit samples stores 0 and 1, or 0 and 255.
            return (values > values.max() // 2).view(np.uint8)
        return values.astype(self._dtype)
