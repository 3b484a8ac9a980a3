"""Finds the DICOM series under a folder by their tags, whatever the files and folders are called."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydicom import uid
from pydicom.dataset import Dataset

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom.damage import damaged_beside
from nnunet_lungext.imaging.dicom.limits import UnsupportedDataError
from nnunet_lungext.imaging.dicom.modality import SCAN_MODALITIES, get_modality, get_sop_class, has_non_image_class
from nnunet_lungext.imaging.dicom.parser import PARSE_ERRORS, is_dicom, read_file, read_header
from nnunet_lungext.imaging.dicom.tags import code, codes, frame_count, get_tag, missing_bytes, numbers, text
from nnunet_lungext.imaging.walking import walk_files
from nnunet_lungext.parallel import process_pool, run_jobs, usable_cores

_FILES_PER_JOB = 50
# For fewer, starting the workers takes longer than they save.
_FEWEST_PARALLEL_JOBS = 5
# Within about 8 degrees of the body's long axis.
_AXIAL_COSINE = 0.99
_GENERATED_UID_PREFIX = "no-uid-"
# What tells the series of one directory apart if they have no UID.
_SERIES_KEYWORDS = ("StudyInstanceUID", "FrameOfReferenceUID", "SeriesNumber", "SeriesDescription", "ConvolutionKernel")
_MULTI_FRAME = (
    uid.EnhancedCTImageStorage,
    uid.EnhancedPETImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedPETImageStorage,
)


@dataclass
class Series:
    """The files of one series, and what is needed to choose among series without opening them again.

    Attributes:
        uid: The SeriesInstanceUID or, if that is empty, a key generated from the directory and other attributes.
        files: In no particular order. Localisers are left out.
        axial_heights: The lowest and highest z of its axial images in mm, or None if it has none.
        multi_frame: Whether one file may hold the whole volume.
        damaged_file: For a CT or PET, a file in one of its folders that is too damaged to name its series.
    """

    uid: str
    modality: str
    patient_id: str
    study_uid: str
    frame_of_reference: str
    description: str
    derived: bool
    files: list[str]
    axial_heights: tuple[float, float] | None
    multi_frame: bool
    damaged_file: str = ""

    def __str__(self) -> str:
        return f"{self.modality} series {self.uid}"

    @property
    def has_uid(self) -> bool:
        """Whether `uid` is from the files."""
        return not self.uid.startswith(_GENERATED_UID_PREFIX)

    def damage(self, *, name_file: bool) -> str:
        """Returns why a slice may be lost, or an empty string. No message that reaches a dataset may name the file."""
        if not self.damaged_file:
            return ""
        file = self.damaged_file if name_file else f"A file beside {self}"
        if not os.access(self.damaged_file, os.R_OK):
            return f"{file} cannot be opened, and may be a slice. Check its permissions and, if a link, its target."
        return f"{file} is empty, truncated or corrupt, and may be a slice. Copy it again, or remove it."

    def voxels(self) -> int:
        """Judges by one file's header, and returns 0 if that cannot be read."""
        try:
            header = read_header(self.files[0], before="BitsAllocated")
            return int(header.Rows * header.Columns * frame_count(header) * len(self.files))
        except PARSE_ERRORS:
            return 0


def find_series(folder: Path | str) -> list[Series]:
    """Returns the series in a folder and below it, ordered by patient ID and UID. Other files are passed over."""
    names = list(map(str, walk_files(Path(folder))))
    return _with_damage(_series_in(names), names)


def group_series(files: Iterable[Path | str]) -> list[Series]:
    """As `find_series`, for the files of a whole collection: in worker processes, under a progress bar."""
    names = list(map(str, files))
    batches = [names[start : start + _FILES_PER_JOB] for start in range(0, len(names), _FILES_PER_JOB)]
    if len(batches) < _FEWEST_PARALLEL_JOBS:
        return _with_damage(_series_in(names), names)
    found: list[Series] = []
    for _, outcome in run_jobs(
        _series_in, batches, description="Reading DICOM headers", workers=usable_cores(), executor=process_pool
    ):
        if isinstance(outcome, LungextError):
            raise outcome
        found += outcome
    return _with_damage(_merged(sorted(found, key=lambda series: series.files[0])), names)


def volume_series(found: Iterable[Series], modality: str) -> list[Series]:
    """Returns the series of a modality, without those that are plainly no volume unless there are no others."""
    found = [series for series in found if series.modality == modality]
    # Dose reports and screen captures are filed as series of one or two images with no position.
    return [series for series in found if len(series.files) > 2 or series.axial_heights or series.multi_frame] or found


def only_series(found: Iterable[Series], modality: str) -> Series:
    """Returns the one series of a modality.

    Raises:
        LungextError: If there is none, or several.
    """
    all_series = list(found)
    found = volume_series(all_series, modality)
    if not found:
        others = ", ".join(sorted({series.modality or "no Modality" for series in all_series}))
        detail = f" (found: {others})" if others else ""
        raise LungextError(f"There is no DICOM series of modality {modality} here{detail}. Check the path.")
    if len(found) > 1:
        listed = ", ".join(f"{series.uid} ({len(series.files)} files)" for series in found)
        raise LungextError(f"There are {len(found)} {modality} series here: {listed}. Keep one in each folder.")
    return found[0]


def mask_paths(found: Iterable[Series]) -> list[str]:
    """Returns the SEG and RTSTRUCT files among series."""
    return [file for series in found if series.modality in ("SEG", "RTSTRUCT") for file in series.files]


def _series_in(files: Iterable[str]) -> list[Series]:
    return _merged(filter(None, map(_series_of, files)))


def _with_damage(found: list[Series], files: Sequence[str]) -> list[Series]:
    found = _assign_missing_uids(found)
    if unclaimed := set(files).difference(*(series.files for series in found)):
        scans = [series for series in found if series.modality in SCAN_MODALITIES]
        for series, file in zip(scans, damaged_beside([each.files for each in scans], sorted(unclaimed)), strict=True):
            series.damaged_file = file
    return found


def _assign_missing_uids(found: list[Series]) -> list[Series]:
    """Adds files without a UID to the one series in their directory that has their modality and frame of reference."""
    if all(series.has_uid for series in found):
        return found

    def get_key(series: Series) -> tuple[object, ...]:
        return Path(series.files[0]).parent, series.modality, series.frame_of_reference, series.description

    candidates = defaultdict(list)
    for series in found:
        if series.has_uid:
            candidates[get_key(series)].append(series)
    for series in found:
        if not series.has_uid and len(matches := candidates[get_key(series)]) == 1:
            series.uid, series.patient_id = matches[0].uid, matches[0].patient_id
    return _merged(found)


def _merged(parts: Iterable[Series]) -> list[Series]:
    whole: dict[tuple[str, str, str], Series] = {}
    for part in parts:
        series = whole.setdefault((part.patient_id, part.uid, part.modality), part)
        if series is not part:
            series.files += part.files
            heights = (series.axial_heights or ()) + (part.axial_heights or ())
            series.axial_heights = (min(heights), max(heights)) if heights else None
    return [whole[key] for key in sorted(whole)]


def _series_of(path: str) -> Series | None:
    """Returns a series of this one file, unless it is a localiser or ends before it names its series."""
    if not is_dicom(path):
        return None
    try:
        header = read_header(path, before="Laterality")
        image_type = codes(header, "ImageType")
        if missing_bytes(header, "SeriesInstanceUID") or "LOCALIZER" in image_type:
            return None
        series_uid = code(header, "SeriesInstanceUID")
        if not series_uid and (get_sop_class(header) == uid.MediaStorageDirectoryStorage or _is_truncated(path)):
            return None
        return Series(
            uid=series_uid or _generate_uid(header, path),
            modality=get_modality(header),
            patient_id=text(header, "PatientID"),
            study_uid=code(header, "StudyInstanceUID"),
            frame_of_reference=code(header, "FrameOfReferenceUID"),
            description=text(header, "SeriesDescription"),
            derived="DERIVED" in image_type,
            files=[path],
            axial_heights=_get_axial_range(header),
            multi_frame=get_sop_class(header) in _MULTI_FRAME,
        )
    except PARSE_ERRORS:
        return None


def _is_truncated(path: str) -> bool:
    """Returns whether a file without a SeriesInstanceUID ends early, rather than having been anonymised."""
    try:
        dataset = read_file(path)
    except UnsupportedDataError:
        return False
    if get_modality(dataset) in SCAN_MODALITIES and not has_non_image_class(dataset):
        return "PixelData" not in dataset
    return not get_sop_class(dataset) and max(dataset.keys()) < get_tag("SeriesInstanceUID")


def _generate_uid(header: Dataset, path: str) -> str:
    key = [str(Path(path).parent.resolve()), *(code(header, keyword) for keyword in _SERIES_KEYWORDS)]
    return _GENERATED_UID_PREFIX + hashlib.sha256(ascii(key).encode()).hexdigest()[:8]


def _get_axial_range(header: Dataset) -> tuple[float, float] | None:
    try:
        position, cosines = numbers(header, "ImagePositionPatient"), numbers(header, "ImageOrientationPatient")
    except UnsupportedDataError:
        # Reading the series reports the invalid value.
        return None
    located = len(position) == 3 and len(cosines) == 6
    axial = located and abs(cosines[0] * cosines[4] - cosines[1] * cosines[3]) > _AXIAL_COSINE
    return (float(position[2]), float(position[2])) if axial else None
