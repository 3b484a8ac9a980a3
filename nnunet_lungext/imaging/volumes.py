"""Reads, writes and lists 3D volumes in NIfTI, NRRD and MetaImage files."""

import errno
import glob
import math
import os
import struct
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from isal import igzip, igzip_lib, igzip_threaded

from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import PARTIAL_PREFIX, atomic_path
from nnunet_lungext.imaging.geometry import orthogonalize_axes
from nnunet_lungext.imaging.limits import MAX_DATA_BYTES, check_size
from nnunet_lungext.imaging.nifti import DIMENSIONS_OFFSET, NiftiFile
from nnunet_lungext.imaging.voxel_data import VoxelData

_NIFTI_IO = "NiftiImageIO"
_READER_OF_ENDING = {
    ".nii.gz": _NIFTI_IO,
    ".nii": _NIFTI_IO,
    ".seg.nrrd": "NrrdImageIO",
    ".nrrd": "NrrdImageIO",
    ".nhdr": "NrrdImageIO",
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
}
VOLUME_ENDINGS = tuple(_READER_OF_ENDING)
_DETACHED_ENDINGS = (".mhd", ".nhdr")
# The libraries behind ITK's readers and writers share state between threads, and then fail at random on a good file.
ITK_FILES = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=ITK_FILES.acquire, after_in_parent=ITK_FILES.release, after_in_child=ITK_FILES.release)


def volume_ending(name: str) -> str | None:
    """Returns the ending of a volume's file name in lower case, or None for any other file, hidden ones included."""
    if name.startswith("."):
        return None
    return next((ending for ending in VOLUME_ENDINGS if name.lower().endswith(ending)), None)


def case_name(path: Path) -> str:
    """Returns a file's name without its volume ending: `a.1` for `a.1.nii.gz`."""
    return path.name[: len(path.name) - len(volume_ending(path.name) or "")]


def list_volumes(folder: Path) -> dict[str, Path]:
    """Returns the volumes directly in a folder, by case name and in its order. Hidden files are left out.

    Raises:
        LungextError: If there is no such folder, or two files have one case name.
    """
    if not folder.is_dir():
        raise LungextError(f"{folder} is not a folder. Check the path.")
    volumes: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if volume_ending(path.name) and not path.is_dir():
            first = volumes.setdefault(case_name(path), path)
            if first != path:
                raise LungextError(f"{first} and {path.name} are both case {case_name(path)}. Move one of them away.")
    return dict(sorted(volumes.items()))


def data_files(path: Path) -> list[Path]:
    """Returns a volume's file, and for a detached header also its namesakes, one of which holds the voxels."""
    if volume_ending(path.name) not in _DETACHED_ENDINGS:
        return [path]
    return sorted(path.parent.glob(glob.escape(case_name(path)) + ".*"))


def check_path(path: Path) -> None:
    """Refuses a path that is not UTF-8, on which SimpleITK would abort the process."""
    if (shown := str(path).encode(errors="replace").decode()) != str(path):
        raise LungextError(f"{shown} has a name that is not UTF-8, as from an old ZIP file. Rename it.")


def is_nifti(path: Path) -> bool:
    """Returns whether `path` ends in `.nii` or `.nii.gz`, in any letter case."""
    return _READER_OF_ENDING.get(_get_ending(path)) == _NIFTI_IO


def read_volume(path: Path | str, *, keep_nan: bool = False) -> sitk.Image:
    """Returns the 3D volume in a file, with the pixel type and orientation that it was stored in.

    Args:
        path: A NIfTI-1, NRRD or MetaImage file. `docs/volumes.md` specifies how its geometry is determined.
        keep_nan: By default NaN and infinity in NIfTI become 0. That suits a mask or a PET, but in a CT it is water.

    Raises:
        LungextError: If the file is missing, truncated, corrupt or over the size limit, if its geometry is sheared or
            ambiguous, or if it is not one 3D volume with one value per voxel.
    """
    path = Path(path)
    with _translate_read_errors(path):
        if not is_nifti(path):
            return _read_with_itk(path, allow_layers=False)
        file = NiftiFile(path)
        _check_shape(path, file.size, file.component_count)
        return file.read_image(keep_nan=keep_nan)


def read_layers(path: Path) -> sitk.Image:
    """As `read_volume` for NRRD and MetaImage, but allows several values per voxel, as in a Slicer segmentation."""
    with _translate_read_errors(path):
        return _read_with_itk(path, allow_layers=True)


def write_volume(image: sitk.Image, path: Path | str) -> None:
    """Writes a volume atomically, in the format of the path's ending.

    Only voxels and geometry are written, since the text fields of a source's header may name the patient.

    Raises:
        LungextError: If the ending is not in `VOLUME_ENDINGS`, or the image's grid is sheared.
        OSError: If the write fails, as on a full disk. An existing file at `path` is then unchanged.
    """
    path = Path(path)
    _check_name(path)
    if image.GetDimension() == 3:
        image = orthogonalize_axes(image, f"The image for {path}")
    with atomic_path(path) as partial:
        # Raises the operating system's error for a missing or read-only directory, which ITK does not report.
        partial.touch()
        if _get_ending(path) == ".nii.gz" and image.GetNumberOfComponentsPerPixel() == 1:
            _write_packed_nifti(image, partial)
            return
        anonymous = _on_grid_of(image, sitk.GetArrayViewFromImage(image))
        if _get_ending(path) not in _DETACHED_ENDINGS:
            _write_with_itk(anonymous, partial)
            return
        # ITK names the data file after the header, so the header needs its final name.
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as staging_directory:
            _write_with_itk(anonymous, header := Path(staging_directory, path.name))
            header.replace(partial)
            for data_file in Path(staging_directory).iterdir():
                with atomic_path(path.with_name(data_file.name)) as partial_data_file:
                    data_file.replace(partial_data_file)


def read_volume_header(path: Path) -> sitk.ImageFileReader | None:
    """Returns the header fields and the geometry as ITK, and so stock nnU-Net, reads them; None if ITK cannot."""
    reader = sitk.ImageFileReader()
    try:
        check_path(path)
        reader.SetFileName(str(path))
        with ITK_FILES:
            reader.ReadImageInformation()
    except (RuntimeError, LungextError):
        return None
    return reader


def voxel_count(path: Path) -> int:
    """Returns a volume's number of voxels from its header alone, or 0 if that cannot be read."""
    try:
        with _translate_read_errors(path):
            return math.prod(NiftiFile(path).size if is_nifti(path) else _open_with_itk(path)[0].GetSize())
    except LungextError:
        return 0


def has_ambiguous_geometry(path: Path) -> bool:
    """Returns whether ITK, and so release 0.1.0, may read another affine than `read_volume`; False if it is unreadable.

    What that release cached for such a file is stale, although the file is unchanged.
    """
    try:
        with _translate_read_errors(path):
            return is_nifti(path) and NiftiFile(path).has_ambiguous_geometry()
    except LungextError:
        return False


def _get_ending(path: Path) -> str:
    """Unlike `volume_ending`, accepts the hidden name of a partial file."""
    return volume_ending(path.name.lstrip(".")) or ""


def _check_name(path: Path) -> None:
    if not _get_ending(path):
        raise LungextError(f"{path} is not a volume. Its name must end in one of {', '.join(VOLUME_ENDINGS)}.")
    check_path(path)


def _check_shape(path: Path, size: Sequence[int], component_count: int, remedy: str = "") -> None:
    if len(size) != 3 or component_count != 1:
        raise LungextError(
            f"{path} is not one 3D volume: its size is {'x'.join(map(str, size))} with {component_count} value(s) per "
            f"voxel. {remedy or 'Export a single 3D volume.'}"
        )
    check_size(math.prod(size), str(path))


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Raises a `LungextError` that names `path` and the cause of a failed read."""
    _check_name(path)
    try:
        if path.stat().st_size == 0:
            raise LungextError(f"{path} cannot be read: it is empty, as when a copy is truncated. Copy it again.")
        yield
    except EOFError as error:
        raise LungextError(f"{path} is truncated ({error}). Copy or download it again.") from error
    except (igzip.BadGzipFile, igzip_lib.IsalError) as error:  # type: ignore[misc]
        raise LungextError(f"{path} has corrupt compressed data ({error}). Copy or download it again.") from error
    except OSError as error:
        raise LungextError(f"{path} cannot be read: {error.strerror}. Check the path and permissions.") from error
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or "allocat" in str(error).replace(str(path), "").lower():
            raise LungextError(f"{path} does not fit into the available memory. Free memory, or crop it.") from error
        raise LungextError(
            f"{path} cannot be read: its header is truncated or invalid, or its format does not match its extension. "
            "Copy or export it again."
        ) from error


def _open_with_itk(path: Path) -> tuple[sitk.ImageFileReader, VoxelData]:
    """Reads the header of an NRRD or MetaImage file."""
    data = VoxelData(path)
    data.verify_files_exist()
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_READER_OF_ENDING[_get_ending(path)])
    reader.SetFileName(str(path))
    with ITK_FILES:
        reader.ReadImageInformation()
    return reader, data


def _verify_data(path: Path, reader: sitk.ImageFileReader, data: VoxelData) -> None:
    value_count = math.prod(reader.GetSize()) * reader.GetNumberOfComponents()
    bytes_per_value = sitk.Image([1, 1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
    if (byte_count := value_count * bytes_per_value) > MAX_DATA_BYTES:
        raise LungextError(
            f"{path} has {byte_count:,} bytes of voxel data, and the limit is {MAX_DATA_BYTES:,}. Export fewer layers."
        )
    data.verify_length(value_count, bytes_per_value)


def _read_with_itk(path: Path, *, allow_layers: bool) -> sitk.Image:
    reader, data = _open_with_itk(path)
    size = reader.GetSize()
    is_segmentation = reader.HasMetaDataKey("Segment0_Name")
    _check_shape(
        path,
        size[:3] if size[3:] == (1,) else size,
        1 if allow_layers else reader.GetNumberOfComponents(),
        "Select its segments with `lungext convert folder --labels`." if is_segmentation else "",
    )
    _verify_data(path, reader, data)
    with ITK_FILES:
        image = reader.Execute()
    if image.GetDimension() == 4:
        image = image[:, :, :, 0]
    return orthogonalize_axes(image, str(path))


def _on_grid_of(image: sitk.Image, voxels: np.ndarray) -> sitk.Image:
    """Returns voxels, however many, with the origin, spacing and direction of an image."""
    result = sitk.GetImageFromArray(voxels, isVector=image.GetNumberOfComponentsPerPixel() > 1)
    result.SetOrigin(image.GetOrigin())
    result.SetSpacing(image.GetSpacing())
    result.SetDirection(image.GetDirection())
    return result


def _write_with_itk(image: sitk.Image, path: Path) -> None:
    """Writes a file and verifies its length, since ITK ignores most failed writes."""
    try:
        with ITK_FILES:
            sitk.WriteImage(image, path, useCompression=True, imageIO=_READER_OF_ENDING[_get_ending(path)])
        if is_nifti(path):
            NiftiFile(path).read_bytes()
        else:
            _verify_data(path, *_open_with_itk(path))
    except (RuntimeError, EOFError, LungextError, igzip.BadGzipFile, igzip_lib.IsalError) as error:  # type: ignore[misc]
        raise OSError(errno.ENOSPC, "Incomplete write. No space left on device, or a quota is exceeded") from error


def _write_packed_nifti(image: sitk.Image, path: Path) -> None:
    """ITK writes only the header, for a corner of the image, since ISA-L compresses several times as fast."""
    voxels = sitk.GetArrayViewFromImage(image)
    corner = voxels[(slice(2),) * voxels.ndim]
    _write_with_itk(_on_grid_of(image, corner), path)
    header = bytearray(igzip.decompress(path.read_bytes())[: -corner.nbytes])
    struct.pack_into(f"={voxels.ndim + 1}h", header, DIMENSIONS_OFFSET, voxels.ndim, *image.GetSize())
    with igzip_threaded.open(path, "wb", compresslevel=1, threads=2) as packed:
        packed.write(header)
        packed.write(voxels.data.cast("B"))
