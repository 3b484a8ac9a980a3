"""Finds the files of a download as it came: a folder, an archive, or a folder with archives in it."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import SimpleITK as sitk

from nnunet_lungext.datasets.archives import (
    MAX_NESTING_DEPTH,
    ArchiveLimitError,
    ExpansionBudget,
    extract_archive,
    is_archive,
)
from nnunet_lungext.datasets.cases import Case, Skipped, Volumes
from nnunet_lungext.datasets.layout import Role
from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.geometry import same_grid
from nnunet_lungext.imaging.values import voxel_digest
from nnunet_lungext.imaging.volumes import read_volume
from nnunet_lungext.imaging.walking import walk_files

Wanted = Callable[[PurePosixPath], object]


@dataclass(frozen=True)
class SourceFile:
    """A file of a download: where it can be read, and its place from the download's name on, through any archives."""

    path: Path
    place: PurePosixPath


def find_files(
    source: Path, scratch: Path, wanted: Wanted = lambda place: True, *, damaged: list[Skipped] | None = None
) -> list[SourceFile]:
    """Returns the files of a download whose place is wanted; loose ones first, then those in archives.

    Archives (zip and tar, also within one another) are unpacked under `scratch`, resuming an earlier attempt. Hidden
    files, macOS's resource folders and nnU-Net's own three folders are left out.

    Where each archive holds one series or patient, give a list as `damaged`. It collects the archives that cannot be
    unpacked, which then do not stop the others.

    Raises:
        LungextError: If there is no such download, or an archive is truncated, corrupt or past a limit.
    """
    if source.is_dir():
        top = PurePosixPath(source.resolve().name)
        files = [SourceFile(path, top / path.relative_to(source).as_posix()) for path in walk_files(source)]
    elif source.is_file() and is_archive(source.name):
        files = [SourceFile(source, PurePosixPath(source.name))]
    else:
        problem = "is neither a folder nor a zip or tar archive" if source.exists() else "does not exist"
        raise LungextError(f"{source} {problem}. Give the download's folder or archive.")
    has_archives = any(is_archive(file.place.name) for file in files)
    budget = ExpansionBudget(sum(file.path.stat().st_size for file in files if has_archives and file.path.exists()))
    found = []
    # The list grows as archives are extracted.
    files_with_depth = [(file, 1) for file in files]
    for file, depth in files_with_depth:
        if not is_archive(file.place.name):
            if wanted(file.place):
                found.append(file)
            continue
        if depth > MAX_NESTING_DEPTH:
            raise ArchiveLimitError(
                f"{file.place} is past the limit of {MAX_NESTING_DEPTH} nested archives. Extract it yourself first."
            )
        try:
            files_with_depth += [
                (member, depth + 1) for member in _extract_files(file, scratch / "unpacked", wanted, budget)
            ]
        except LungextError as error:
            if damaged is None or isinstance(error, ArchiveLimitError):
                raise
            reason = str(error).replace(str(file.place), file.place.name)
            damaged.append(Skipped(file.place.name, reason, may_identify=True))
    return found


def download_case(
    name: str,
    patient: str,
    role: Role,
    scans: Sequence[SourceFile],
    masks: Sequence[SourceFile],
    *,
    columns: Mapping[str, str] | None = None,
    adjust: Callable[[sitk.Image], sitk.Image] = lambda scan: scan,
) -> Case:
    """Returns the case that is read from the copies of a scan and of its mask, if any. `adjust` brings a scan to HU."""

    def load() -> Volumes:
        return Volumes(adjust(read_copies(scans)), read_copies(masks) if masks else None)

    # Only the file names are the publisher's. Users name the directories and archives above them.
    source = "; ".join(copies[0].place.name for copies in (scans, masks) if copies)
    return Case(name, patient, role, load, [file.path for file in (*scans, *masks)], source, columns or {})


def masks_without_scan(masks: Mapping[str, object], scans: Mapping[str, object]) -> list[Skipped]:
    return [Skipped(name, "Its mask has no scan in the download.") for name in masks if name not in scans]


def shortfall(found: int, whole: int, what: str) -> list[str]:
    """Returns a note if a download is not complete."""
    return [f"The download holds only {found} of the {whole} {what}."] if found < whole else []


def read_copies(copies: Sequence[SourceFile]) -> sitk.Image:
    """Returns the volume that a download holds once or more, as when an archive lies beside its unpacked files.

    Raises:
        LungextError: If no copy can be read, or two differ.
    """
    first, errors = None, []
    for copy in copies:
        try:
            image = read_volume(copy.path)
        except LungextError as error:
            errors.append(str(error).replace(str(copy.path), str(copy.place)))
            continue
        if first is None:
            first = image, copy
        elif not same_grid(image, first[0]) or voxel_digest(image) != voxel_digest(first[0]):
            raise LungextError(f"{first[1].place} and {copy.place} differ. Move the wrong one away.")
    if first is None:
        raise LungextError(errors[0])
    return first[0]


def _extract_files(archive: SourceFile, parent: Path, wanted: Wanted, budget: ExpansionBudget) -> list[SourceFile]:
    stat = archive.path.stat()
    identity = f"{archive.path.resolve()} {stat.st_size} {stat.st_mtime_ns}"
    directory = parent / hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]

    def is_selected(member: PurePosixPath) -> object:
        return is_archive(member.name) or wanted(archive.place / member)

    members = extract_archive(archive.path, str(archive.place), directory, is_selected, budget)
    return [SourceFile(directory / member, archive.place / member) for member in members]
