"""Reads one case of a user's folder, whichever formats its files have."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import SimpleITK as sitk

from nnunet_lungext.datasets.case_table import CASE_TABLE, CaseRow
from nnunet_lungext.datasets.cases import Case, StopConversion, Volumes
from nnunet_lungext.datasets.folder_dicom import Person, find_mask_file, identify, read_structures
from nnunet_lungext.datasets.folder_slicer import read_segmentation
from nnunet_lungext.datasets.layout import Role
from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom import (
    DicomScan,
    MaskFile,
    Series,
    find_series,
    is_dicom,
    mask_paths,
    only_series,
    read_ct,
    read_dicom_pet,
)
from nnunet_lungext.imaging.slicer_header import read_segments
from nnunet_lungext.imaging.values import checked_labels, eight_bit_to_hu, is_eight_bit, label_counts
from nnunet_lungext.imaging.volumes import read_volume, volume_ending, voxel_count
from nnunet_lungext.imaging.walking import walk_files

# Between the names that one label goes by in different files.
ALTERNATIVES = "|"
_DICOM_SLICE_VOXELS = 512 * 512


@dataclass(frozen=True)
class FolderOptions:
    """The arguments of `convert_folder` that reading a case depends on."""

    source: Path
    window: tuple[float, float] | None
    labels: Sequence[str] | None

    @property
    def choices(self) -> list[list[str]]:
        """The names that each label goes by. Without labels, one choice of no name takes a file's only structure."""
        return [label.split(ALTERNATIVES) for label in self.labels] if self.labels else [[]]


@dataclass(frozen=True)
class FolderCase:
    """The entries that share a name.

    Attributes:
        person: For DICOM, who the case belongs to. This and the rest are filled in by `surveyed`.
        series: The CT to read, if that is DICOM.
        mask_file: The SEG or RTSTRUCT to read.
        structures: The names in that file, or in a Slicer segmentation.
        notes: For `cases.csv`.
        voxels: The size of the scan, roughly.
        fault: Why the case cannot be converted, if that shows before reading it.
    """

    name: str
    scan: Path | None
    mask: Path | None
    pet: Path | None
    row: CaseRow
    options: FolderOptions
    person: Person | None = None
    series: Series | None = None
    mask_file: Path | None = None
    structures: Sequence[str] = ()
    notes: Sequence[str] = ()
    voxels: int = 0
    fault: str = ""

    @property
    def has_dicom(self) -> bool:
        return any(map(_is_dicom_entry, self._entries))

    @property
    def public_name(self) -> str:
        """The case's name in the dataset, which is never the patient's."""
        return self.person.pseudonym if self.person and self.person.is_named_in(self.name) else self.name

    def surveyed(self) -> Self:
        """Returns the case with what its headers say."""
        case = self
        try:
            people = (identify(entry) for entry in self._entries if _is_dicom_entry(entry))
            case = replace(self, person=next(filter(None, people), None))
            return case._with_contents()
        except LungextError as error:
            return replace(case, fault=case._public(error))

    def for_writer(self, patient: str) -> Case:
        role = self.row.role or (Role.LABELLED if self.mask or self.mask_file else Role.UNLABELLED)
        used = replace(self, mask=None) if role is Role.UNLABELLED else self
        files = [file for entry in used._entries for file in (walk_files(entry) if entry.is_dir() else [entry])]
        source = "; ".join(entry.relative_to(self.options.source).as_posix() for entry in used._entries)
        if self.person and self.public_name != self.name:
            source = f"DICOM study {self.person.study_uid}"
        return Case(self.public_name, patient, role, used._load, files, source)

    @property
    def _entries(self) -> list[Path]:
        return [entry for entry in (self.scan, self.mask, self.pet) if entry]

    def _with_contents(self) -> Self:
        if self.scan is None:
            where = "labels/" if self.mask else "pet/" if self.pet else CASE_TABLE
            raise LungextError(f"It is in {where}, but images/ has no scan of this name. Name the two alike.")
        found = find_series(self.scan) if self.scan.is_dir() else []
        case, mask_file = self, None
        if self.row.role is not Role.UNLABELLED:
            if mask_file := self._find_mask_file(found):
                names = [names[0] if names else "" for names in mask_file.structures.values()]
                case = replace(self, mask_file=Path(mask_file.path), structures=names)
            elif self.mask:
                case = replace(self, structures=[segment.name for segment in read_segments(self.mask)])
            elif mask_paths(found):
                case = replace(self, notes=["a program made the mask beside it; put that into labels/ to use it"])
        if not self.scan.is_dir():
            return replace(case, voxels=voxel_count(self.scan))
        # A study is often exported whole, with several reconstructions.
        series = only_series([each for each in found if mask_file and mask_file.refers_to(each)] or found, "CT")
        return replace(case, series=series, voxels=len(series.files) * _DICOM_SLICE_VOXELS)

    def _find_mask_file(self, beside_scan: Sequence[Series]) -> MaskFile | None:
        if self.mask is None:
            return find_mask_file(beside_scan, required=False)
        if self.mask.is_dir():
            return find_mask_file(find_series(self.mask), required=True)
        return MaskFile(self.mask, "The mask") if _is_dicom_entry(self.mask) else None

    def _public(self, error: LungextError) -> str:
        """Returns a message for `skipped.csv`: without the folders above the source, and without a patient's name."""
        message = str(error)
        for entry in self._entries:
            shown = entry.name.replace(self.name, self.public_name)
            message = message.replace(str(entry), f"{entry.parent.name}{os.sep}{shown}")
        if person := self.person:
            # Structures are named in quotes, and some bear the patient's name.
            quoted = r"""(?<!\w)(['"]).*?\1(?!\w)"""
            return re.sub(quoted, lambda name: "(a name)" if person.is_named_in(name[0]) else name[0], message)
        return message

    def _load(self) -> Volumes:
        try:
            return self._read()
        except StopConversion:
            raise
        except LungextError as error:
            raise LungextError(self._public(error)) from error

    def _read(self) -> Volumes:
        assert self.scan is not None
        series = read_ct(self.series) if self.series else None
        scan = series.image if series else read_volume(self.scan, keep_nan=True)
        notes = [*self.notes, *(series.notes if series else ())]
        if is_eight_bit(scan):
            if self.options.window is None:
                raise StopConversion(
                    f"{self.scan} holds 8-bit grey levels, not HU. Give the HU that 0 and 255 stand for, as in "
                    "--window -1250 250. Scans in HU are not changed by it."
                )
            scan = eight_bit_to_hu(scan, self.options.window)
            notes.append("8-bit, mapped to HU")
        mask, mask_notes = self._read_mask(series)
        if mask is not None and mask.GetNumberOfPixels() < scan.GetNumberOfPixels():
            mask_notes = [*mask_notes, "mask padded with 0 to the extent of the scan"]
        pet, pet_notes = self._read_pet(series)
        return Volumes(scan, mask, pet, [*notes, *mask_notes, *(f"PET: {note}" for note in pet_notes)])

    def _read_mask(self, series: DicomScan | None) -> tuple[sitk.Image | None, Sequence[str]]:
        if self.mask_file:
            if series is None:
                raise LungextError("A SEG or RTSTRUCT needs its scan as DICOM. Put that series into images/CASE/.")
            return read_structures(self.mask_file, series, self.options.choices)
        if self.mask is None:
            return None, ()
        if self.structures:
            return read_segmentation(self.mask, self.options.choices)
        mask = checked_labels(read_volume(self.mask), str(self.mask))
        if len(self.options.choices) == 1 and list(label_counts(mask)) == [255]:
            return mask == 255, ["mask value 255 taken as 1"]
        return mask, ()

    def _read_pet(self, series: DicomScan | None) -> tuple[sitk.Image | None, Sequence[str]]:
        if self.pet is None or not self.pet.is_dir():
            return read_volume(self.pet) if self.pet else None, ()
        pet = read_dicom_pet(self.pet)
        if series and pet.series.frame_of_reference != series.series.frame_of_reference:
            raise LungextError(
                f"{self.pet} has another frame of reference than the CT, so their positions do not match. "
                "Register it to the CT and save it as NIfTI in SUV, or leave it out."
            )
        return pet.image, pet.notes


def _is_dicom_entry(entry: Path) -> bool:
    return entry.is_dir() or (not volume_ending(entry.name) and is_dicom(entry))
