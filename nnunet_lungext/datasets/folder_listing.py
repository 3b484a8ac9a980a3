"""Pairs the entries of `images/`, `labels/` and `pet/` by name."""

import re
from pathlib import Path

from nnunet_lungext.datasets.layout import FIRST_CHANNEL
from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom import is_dicom
from nnunet_lungext.imaging.volumes import case_name, list_volumes, volume_ending

Entries = dict[str, Path]
_FOLDERS = ("images", "labels", "pet")
# Side files, and the voxels that .mhd and .nhdr headers point to.
_NOT_A_CASE = re.compile(
    r"\..*|__macosx|dicomdir|licen[cs]e|.*\.(csv|db|ini|json|log|md|ods|pdf|tsv|txt|xlsx?|z?raw|raw\.gz)"
)


def list_entries(source: Path) -> tuple[Entries, Entries, Entries]:
    """Returns the scans, masks and PETs by case. An entry is a file, or a folder of DICOM files.

    Raises:
        LungextError: If the folder is not laid out as expected.
    """
    if not source.is_dir():
        raise LungextError(f"{source} is not a folder. Check the path and, if it is an archive, unpack it first.")
    if not (source / "images").is_dir():
        raise LungextError(f"{source} has no folder images/. Put the scans there, and their masks into labels/.")
    scans, masks, pets = (_entries(source / folder) for folder in _FOLDERS)
    if not scans:
        raise LungextError(f"{source / 'images'} is empty. Put NIfTI, NRRD or MHA files there, or folders of DICOM.")
    for scan in scans.values():
        if scan.is_file() and not volume_ending(scan.name) and is_dicom(scan):
            raise LungextError(
                f"{scan.parent} holds loose DICOM files. Put each series into a folder of its own there."
            )
    if all(name.endswith(FIRST_CHANNEL) for name in scans) and not scans.keys() & masks.keys():
        scans = {name.removesuffix(FIRST_CHANNEL): scan for name, scan in scans.items()}
    _refuse_lookalikes(source, has_masks=bool(masks))
    return scans, masks, pets


def _entries(folder: Path) -> Entries:
    if not folder.is_dir():
        return {}
    entries = list_volumes(folder)
    # Files in other formats are listed too: they then fail with a reason, and no mask is silently passed over.
    for path in sorted(set(folder.iterdir()) - set(entries.values())):
        if not _NOT_A_CASE.fullmatch(path.name.lower()):
            name = case_name(path) if path.is_dir() else re.sub(r"\.[A-Za-z]+$", "", path.name)
            if entries.setdefault(name, path) != path:
                raise LungextError(f"{entries[name]} and {path.name} are both case {name}. Move one of them away.")
    return dict(sorted(entries.items()))


def _refuse_lookalikes(source: Path, *, has_masks: bool) -> None:
    """Refuses what was probably meant as input, since ignoring it would lose the masks."""
    for path in sorted(source.iterdir()):
        name = path.name.lower()
        if path.is_dir() and name in _FOLDERS and not (source / name).is_dir():
            raise LungextError(f"{path} would be ignored. Rename it to {name}.")
        if path.is_dir() and not has_masks and name != "labels" and re.match(r"annot|gt|label|mask|seg", name):
            raise LungextError(f"{path} would be ignored. Rename it to labels if it holds the masks, or move it away.")
