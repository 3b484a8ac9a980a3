"""Writes a mask as a DICOM SEG that refers to the series it was made from."""

import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import highdicom
import numpy as np
import SimpleITK as sitk
from pydicom.datadict import dictionary_has_tag, dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset
from pydicom.sr.coding import Code
from pydicom.valuerep import DA, TM

from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import atomic_path
from nnunet_lungext.imaging.dicom.modality import get_sop_class
from nnunet_lungext.imaging.dicom.parser import PARSE_ERRORS, read_header
from nnunet_lungext.imaging.dicom.planes import plane_of
from nnunet_lungext.imaging.dicom.scans import DicomScan
from nnunet_lungext.imaging.dicom.tags import code, frame_count, get_optional_number

_PROGRAM = "nnunet_lungext"
# A label may be a lesion or an organ, and a model does not say which.
_TISSUE = Code("85756007", "SCT", "Tissue")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
# These must be present but may be empty. Anonymisers remove them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)
_LONGEST_LABEL = 64


def write_seg(mask: sitk.Image, scan: DicomScan, names: Sequence[str], path: Path | str) -> None:
    """Writes one binary segment for each label, whole or not at all. It carries the series' patient and study.

    Args:
        mask: On the grid of `scan.image`.
        names: Of the labels 1, 2, ...

    Raises:
        LungextError: If the series lacks what a SEG must refer to.
    """
    algorithm = highdicom.AlgorithmIdentificationSequence(_PROGRAM, _ARTIFICIAL_INTELLIGENCE, version(_PROGRAM))
    segments = [
        highdicom.seg.SegmentDescription(
            number, name.replace("\\", "/")[:_LONGEST_LABEL], _TISSUE, _TISSUE, "AUTOMATIC", algorithm
        )
        for number, name in enumerate(names, 1)
    ]
    try:
        sources, levels = _source_images(scan)
        frames = sitk.GetArrayViewFromImage(mask)[levels]
        # highdicom warns of whatever is odd in the headers that it copies, such as a name in one part.
        with warnings.catch_warnings(action="ignore"):
            seg = highdicom.seg.Segmentation(
                source_images=sources,
                pixel_array=frames,
                segmentation_type="BINARY",
                segment_descriptions=segments,
                series_instance_uid=highdicom.UID(),
                series_number=300,
                sop_instance_uid=highdicom.UID(),
                instance_number=1,
                manufacturer=_PROGRAM,
                manufacturer_model_name=_PROGRAM,
                software_versions=version(_PROGRAM),
                device_serial_number="none",
                series_description="Model-labelled, for research only",
                specific_character_set="ISO_IR 192",
                omit_empty_frames=bool(frames.any()),
            )
    except PARSE_ERRORS as error:
        raise LungextError(
            f"No SEG can refer to {scan.series} ({error}). Export it again, or leave out --format dicom-seg."
        ) from error
    with atomic_path(Path(path)) as partial:
        seg.save_as(partial)


def _source_images(scan: DicomScan) -> tuple[list[Dataset], list[int]]:
    """Returns the headers of the images that the scan was made of, and the scan's slice for each of their frames."""
    if not scan.series.has_uid:
        raise ValueError("it has no SeriesInstanceUID")
    headers = [read_header(path, before="PixelData") for path in scan.series.files]
    used = {code(header, "SOPInstanceUID"): header for header in headers}
    if scan.instance_planes:
        used = {uid: used[uid] for uid in scan.instance_planes}
    planes = [plane_of(header, frame) for header in used.values() for frame in range(frame_count(header))]
    if len(planes) < len(scan.stack.levels) or not all(planes):
        raise ValueError("its images do not each have a UID and a position of their own")
    first = next(iter(used.values()))
    for header in used.values():
        _replace_decimal_commas(header)
        header.decode()
        header.SOPClassUID, header.Modality = get_sop_class(header), scan.series.modality
        for keyword in _MAY_BE_EMPTY:
            header.setdefault(keyword, None)
        # highdicom refuses other values.
        if header.PatientSex not in ("M", "F", "O"):
            header.PatientSex = None
        for keyword, kind in {"PatientBirthDate": DA, "StudyDate": DA, "StudyTime": TM}.items():
            try:
                kind(header[keyword].value)
            except ValueError:
                header[keyword].value = None
        if "ImageOrientationPatient" in header:
            # It also wants these equal to the last digit, and the slices are known to line up.
            header.ImageOrientationPatient, header.PixelSpacing = first.ImageOrientationPatient, first.PixelSpacing
            header.SliceThickness = f"{get_optional_number(header, 'SliceThickness') or scan.image.GetSpacing()[2]:.6g}"
    origins = np.array([plane.origin for plane in planes if plane])
    return list(used.values()), np.rint(scan.stack.indices(origins)[:, 2]).astype(int).tolist()


def _replace_decimal_commas(dataset: Dataset) -> None:
    """Rewrites decimal strings with a point, at every depth, since pydicom cannot convert one with a comma."""
    for element in list(dataset.elements()):
        vr = dictionary_VR(element.tag) if dictionary_has_tag(element.tag) else element.VR
        if vr == "DS" and isinstance(element, RawDataElement) and element.value:
            dataset[element.tag] = element._replace(value=element.value.replace(b",", b"."))
        elif vr == "SQ":
            for item in dataset[element.tag].value:
                _replace_decimal_commas(item)
