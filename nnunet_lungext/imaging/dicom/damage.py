"""Finds files too damaged to name their series. At either end of a scan, nothing else shows that a slice is lost."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnunet_lungext.imaging.dicom.parser import PARSE_ERRORS, is_dicom, read_header
from nnunet_lungext.imaging.dicom.tags import codes


def damaged_beside(slices: Sequence[Sequence[str]], unclaimed: Iterable[str]) -> list[str]:
    """Returns, for the slices of each series, a damaged file in one of their folders, or an empty string.

    Args:
        unclaimed: The files that are in no series. Only those beside slices are opened.
    """
    homes = [sorted(set(map(_folder_of, files))) for files in slices]
    every_home = {home for each in homes for home in each}
    damaged = {_folder_of(file): file for file in unclaimed if _folder_of(file) in every_home and _is_damaged(file)}
    return [next((damaged[home] for home in each if home in damaged), "") for each in homes]


def _folder_of(file: str) -> str:
    # Many times as fast as `Path.parent`, and a collection has 100,000 files.
    return file.rpartition(os.sep)[0]


def _is_damaged(unclaimed: str) -> bool:
    path = Path(unclaimed)
    try:
        if is_dicom(path):
            # Only a localiser and a DICOMDIR are whole and yet in no series, and their first elements tell them.
            header = read_header(path, before="SOPClassUID")
            return "LOCALIZER" not in codes(header, "ImageType") and "DirectoryRecordSequence" not in header
        if path.suffix[1:].isalpha():
            return path.suffix.lower() in (".dcm", ".ima")
        # Slices without an ending are numbered, unlike an empty LOCKFILE or DONE.
        with path.open("rb") as file:
            return any(map(str.isdigit, path.name)) and not any(file.read(132))
    except PARSE_ERRORS:
        return True
