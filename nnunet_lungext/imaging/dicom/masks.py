"""Turns structures of a SEG or RTSTRUCT file into a mask on the grid of their scan."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from pydicom.dataset import Dataset

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom.modality import get_modality
from nnunet_lungext.imaging.dicom.parser import parsing, read_file, read_header
from nnunet_lungext.imaging.dicom.rtstruct import roi_names, roi_slices
from nnunet_lungext.imaging.dicom.scans import DicomScan
from nnunet_lungext.imaging.dicom.seg import segment_names, segment_slices
from nnunet_lungext.imaging.dicom.series import Series
from nnunet_lungext.imaging.dicom.tags import code, items, same_uid, text
from nnunet_lungext.imaging.geometry import TOLERANCE_VOXELS


@dataclass(frozen=True, eq=False)
class DicomMask:
    """A mask of 0 and 1 (uint8) with exactly the geometry of its scan, and notes on what deserves a look."""

    image: sitk.Image
    notes: tuple[str, ...]


class MaskFile:
    """A SEG or an RTSTRUCT.

    Attributes:
        modality: `SEG` or `RTSTRUCT`.
        structures: The names of each structure, by number. A segment has a description and a label.
        automatic: Whether the file says that a program made every structure, with no person involved.
        date: When it was made, as text that sorts by time.

    Raises:
        LungextError: If the file is damaged, or is neither of the two.
    """

    def __init__(self, path: Path | str, name: str = "The file") -> None:
        with parsing(name):
            # The contours or frames, which are most of the file, wait until a structure is read.
            dataset = read_header(path, before="ROIContourSequence")
            self.path = path
            self.modality, self.uid = get_modality(dataset), code(dataset, "SeriesInstanceUID")
            self._patient_id = text(dataset, "PatientID")
            if self.modality == "SEG":
                names = segment_names(dataset)
                methods = [code(segment, "SegmentAlgorithmType") for segment in dataset.SegmentSequence]
                self.date = code(dataset, "ContentDate") + code(dataset, "ContentTime")
                spaces, sources = [dataset], items(dataset, "ReferencedSeriesSequence")
            elif self.modality == "RTSTRUCT":
                names = roi_names(dataset)
                methods = [code(roi, "ROIGenerationAlgorithm") for roi in dataset.StructureSetROISequence]
                self.date = code(dataset, "StructureSetDate") + code(dataset, "StructureSetTime")
                spaces = items(dataset, "ReferencedFrameOfReferenceSequence") + dataset.StructureSetROISequence[:]
                sources = items(
                    dataset,
                    "ReferencedFrameOfReferenceSequence",
                    "RTReferencedStudySequence",
                    "RTReferencedSeriesSequence",
                )
            else:
                raise LungextError(f"{name} is not a SEG or an RTSTRUCT: its Modality is {self.modality or 'missing'}.")
            self.structures = {number: list(dict.fromkeys(filter(None, each))) for number, each in names.items()}
            self.automatic = set(methods) == {"AUTOMATIC"}
            self._sources = {code(source, "SeriesInstanceUID") for source in sources} - {""}
            self._spaces = {
                code(space, "FrameOfReferenceUID") or code(space, "ReferencedFrameOfReferenceUID") for space in spaces
            } - {""}

    def __str__(self) -> str:
        return f"{self.modality} series {self.uid or 'without a UID'}"

    @cached_property
    def _dataset(self) -> Dataset:
        return read_file(self.path)

    def refers_to(self, series: Series) -> bool:
        """Returns whether the file names this series as the one it was drawn on."""
        return any(same_uid(source, series.uid) for source in self._sources)

    def shares_space_with(self, series: Series) -> bool:
        """Returns whether positions in the file mean the same as in this series."""
        same_space = any(same_uid(space, series.frame_of_reference) for space in self._spaces)
        return same_space and not self._has_other_patient(series)

    def _has_other_patient(self, series: Series) -> bool:
        return bool(self._patient_id and series.patient_id) and self._patient_id != series.patient_id

    def _validate_pairing(self, series: Series) -> tuple[str, ...]:
        """Rejects a series that the file's identifiers contradict, and returns a note if they do not confirm it."""
        has_series_uids = bool(self._sources) and series.has_uid
        if self.refers_to(series):
            return ()
        if self.shares_space_with(series):
            return ("drawn on another series in the same frame of reference",) if has_series_uids else ()
        if has_series_uids or (self._spaces and series.frame_of_reference) or self._has_other_patient(series):
            raise LungextError(
                f"{self} was not drawn on {series}: it names another series, and another patient or frame of "
                "reference. Pair it with its own series, and anonymise the two together."
            )
        return ("the mask and the scan have no UIDs that confirm their pairing",)

    def find(self, structure: str) -> list[int]:
        """Returns the numbers of the structures with this name. Case matters only if a name matches exactly."""
        exact = [number for number, names in self.structures.items() if structure in names]
        wanted = structure.strip().casefold()
        return exact or [number for number, names in self.structures.items() if wanted in map(str.casefold, names)]

    def read(self, scan: DicomScan, structures: Sequence[str] = ()) -> DicomMask:
        """Returns the union of the named structures on a scan. With no name, the file must hold just one.

        Raises:
            LungextError: If a name is not there, or the outlines are empty or do not lie on this scan's slices.
        """
        pairing_notes = self._validate_pairing(scan.series)
        found = [self.find(structure) for structure in structures] or [list(self.structures)]
        if not all(found) or (not structures and len(self.structures) != 1):
            problem = f"has no structure {structures[found.index([])]!r}" if structures else "holds several structures"
            choices = ", ".join(" or ".join(map(repr, names)) for names in self.structures.values())
            raise LungextError(f"{self} {problem}. Name one of: {choices}.")
        name = f"{' and '.join(structures)} in {self}" if structures else str(self)
        slices_of = segment_slices if self.modality == "SEG" else roi_slices
        with parsing(str(self)):
            mask = _place(slices_of(self._dataset, set().union(*found), scan, name), scan, name)
        return DicomMask(mask.image, (*mask.notes, *pairing_notes))


def _place(outlines: Iterable[tuple[float, np.ndarray]], scan: DicomScan, name: str) -> DicomMask:
    """Puts each outline on the acquired slice at its position, or on the slice that was filled in there."""
    stack = scan.stack
    acquired: dict[int, np.ndarray] = {}
    filled: dict[int, np.ndarray] = {}
    for level, inside in outlines:
        nearest, index = int(np.abs(stack.levels - level).argmin()), round(level)
        if abs(stack.levels[nearest] - level) <= TOLERANCE_VOXELS:
            acquired[nearest] = inside | acquired.get(nearest, False)
        elif not 0 <= index < stack.shape[0]:
            raise LungextError(
                f"{name} reaches beyond the first or last slice of {scan.series}. Download or export the whole series."
            )
        elif abs(index - level) <= TOLERANCE_VOXELS and np.abs(stack.levels - index).min() > 0.5:
            filled[index] = inside | filled.get(index, False)
        else:
            raise LungextError(f"{name} lies between the slices of {scan.series}. Use the series it was drawn on.")

    voxels = np.zeros(stack.shape, np.uint8)
    for index in range(len(voxels)):
        below, above, weight = stack.neighbours(index)
        nearest = above if weight > 0.5 else below
        if index in filled:
            voxels[index] = filled[index]
        elif nearest in acquired and (abs(stack.levels[nearest] - index) <= 0.5 or {below, above} <= acquired.keys()):
            voxels[index] = acquired[nearest]
    if not voxels.any():
        raise LungextError(f"{name} is empty: it covers no voxel. Check the structure, or leave the case out.")
    return DicomMask(stack.image(voxels), _skipped_slices(acquired, name))


def _skipped_slices(acquired: dict[int, np.ndarray], name: str) -> tuple[str, ...]:
    """Refuses a structure that would come out in stripes, and notes single slices that it skips."""
    if len(acquired) > 2 and np.diff(sorted(acquired)).min() > 1:
        raise LungextError(
            f"{name} is outlined on no two neighbouring slices, so its mask would be striped. Use the series it was "
            "drawn on, or interpolate it in the program that made it."
        )
    skipped = sum(
        index + 1 not in acquired and bool((inside & acquired.get(index + 2, False)).any())
        for index, inside in acquired.items()
    )
    return (f"no outline on {skipped} slice(s) inside the structure",) if skipped else ()
