"""Reads one series from a folder, and a mask for it from a file. Messages start with the path."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom.masks import DicomMask, MaskFile
from nnunet_lungext.imaging.dicom.scans import DicomScan, read_ct, read_pet
from nnunet_lungext.imaging.dicom.series import find_series, mask_paths, only_series


def read_dicom_scan(folder: Path | str) -> DicomScan:
    """Returns the one CT series in a folder or below it, in HU. Localisers and other modalities may lie beside it.

    Example:
        >>> scan = read_dicom_scan("patient/ct")
        >>> mask = read_dicom_mask("patient/rtstruct.dcm", scan, ["GTV-1"])
        >>> scan.image.GetSize() == mask.image.GetSize()
        True

    Raises:
        LungextError: If there is not exactly one, a file is damaged, or its slices do not make one volume.
    """
    with _about(folder):
        series = only_series(find_series(folder), "CT")
        # `read_ct` refuses it too, but may not say which file it is.
        if damage := series.damage(name_file=True):
            raise LungextError(damage)
        return read_ct(series)


def read_dicom_pet(folder: Path | str) -> DicomScan:
    """Returns the one PET series in a folder or below it, in body-weight SUV on its own grid.

    Raises:
        LungextError: As `read_dicom_scan`, or if the headers do not allow SUV.
    """
    with _about(folder):
        return read_pet(only_series(find_series(folder), "PT"))


def read_dicom_mask(path: Path | str, scan: DicomScan, structures: Sequence[str] | str = ()) -> DicomMask:
    """Returns structures of a SEG or RTSTRUCT as one mask on a scan's grid.

    Args:
        path: The file, or a folder that holds one such file.
        scan: The series it was drawn on.
        structures: The name, or the names to unite. May be left out if the file holds one structure.

    Raises:
        LungextError: If a name is not there, or the outlines are empty or do not lie on this scan's slices.
    """
    with _about(path):
        files = mask_paths(find_series(path)) if Path(path).is_dir() else [str(path)]
        if len(files) != 1:
            raise LungextError(f"There are {len(files)} SEG or RTSTRUCT files here. Exactly one is needed.")
        return MaskFile(files[0]).read(scan, [structures] if isinstance(structures, str) else structures)


@contextmanager
def _about(path: Path | str) -> Iterator[None]:
    try:
        yield
    except LungextError as error:
        raise LungextError(f"{path}: {error}") from error
