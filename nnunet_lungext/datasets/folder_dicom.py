"""What `convert folder` needs from DICOM headers: who a case belongs to, and which structures are its labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom import DicomScan, MaskFile, Series, is_dicom, mask_paths
from nnunet_lungext.imaging.dicom.identity import Person, create_person
from nnunet_lungext.imaging.dicom.parser import parsing, read_header
from nnunet_lungext.imaging.dicom.tags import code
from nnunet_lungext.imaging.values import with_voxels
from nnunet_lungext.imaging.walking import walk_files


def identify(entry: Path) -> Person | None:
    """Returns the person of a DICOM file or directory; None if no header can be read."""
    for path in filter(is_dicom, walk_files(entry) if entry.is_dir() else [entry]):
        try:
            with parsing("A header"):
                header = read_header(path, before="PixelData")
                if code(header, "SeriesInstanceUID") or "Rows" in header or "StructureSetROISequence" in header:
                    return create_person(header, path)
        except LungextError:
            continue
    return None


def find_mask_file(series: Sequence[Series], *, required: bool) -> MaskFile | None:
    """Returns the one SEG or RTSTRUCT among series. Unless one is `required`, those made by a program do not count."""
    files = [MaskFile(path, "The mask") for path in mask_paths(series)]
    files = [file for file in files if required or not file.automatic]
    if len(files) > 1 or (required and not files):
        raise LungextError(f"It has {len(files)} SEG or RTSTRUCT files. Put the one to use at labels/CASE.dcm.")
    return files[0] if files else None


def read_structures(path: Path, scan: DicomScan, choices: Sequence[Sequence[str]]) -> tuple[sitk.Image, list[str]]:
    """Returns a mask in which the n-th choice's structures have the value n, and notes. Later ones lie on top."""
    file = MaskFile(path, "The mask")
    voxels = np.zeros(scan.image.GetSize()[::-1], np.uint8)
    notes: list[str] = []
    for value, names in enumerate(choices, 1):
        # If none is there, reading them all gives the message that lists what is.
        mask = file.read(scan, [name for name in names if file.find(name)] or names)
        np.putmask(voxels, sitk.GetArrayViewFromImage(mask.image), value)
        notes += mask.notes
    return with_voxels(scan.image, voxels), notes
