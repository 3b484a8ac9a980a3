"""Determines what kind of object a DICOM file holds, also when an anonymiser has emptied some attributes."""

from functools import cache

from pydicom import uid
from pydicom.dataset import Dataset

from nnunet_lungext.imaging.dicom.tags import code

SCAN_MODALITIES = ("CT", "PT")
NON_IMAGE = "non-image"
_MODALITY_BY_CLASS_KEYWORD = {
    "CTImageStorage": "CT",
    "MRImageStorage": "MR",
    "PETImageStorage": "PT",
    "PositronEmissionTomographyImageStorage": "PT",
    "RTStructureSetStorage": "RTSTRUCT",
    "SegmentationStorage": "SEG",
}
# pydicom 3.0 does not list this class.
_LABEL_MAP_SEGMENTATION_STORAGE = "1.2.840.10008.5.1.4.1.1.66.7"


def get_sop_class(header: Dataset) -> str:
    """Returns the SOP class UID from the data set, else from the file meta information, else an empty string."""
    return code(header, "SOPClassUID") or code(header.file_meta, "MediaStorageSOPClassUID")


def get_modality(header: Dataset) -> str:
    """Returns the modality, or `NON_IMAGE` for raw data and other objects without pixels that inherit CT or PT.

    The SOP class decides where Modality is empty, `OT` or `CT`, since converters write those as defaults.

    Args:
        header: The elements up to ImagePositionPatient, at least.
    """
    modality = code(header, "Modality").upper()
    _, class_modality = _look_up_class(get_sop_class(header))
    if modality in ("", "OT", "CT"):
        modality = class_modality or modality or ("CT" if code(header, "KVP") else "")
    if modality in SCAN_MODALITIES and has_non_image_class(header) and not code(header, "ImagePositionPatient"):
        return NON_IMAGE
    return modality


def has_non_image_class(header: Dataset) -> bool:
    """Returns whether the SOP class is stated and is no standard image class. A private one may still hold pixels."""
    sop_class = get_sop_class(header)
    return bool(sop_class) and "ImageStorage" not in _look_up_class(sop_class)[0]


@cache
def _look_up_class(sop_class: str) -> tuple[str, str]:
    """Returns the keyword and the modality of a SOP class. Either is empty if it is unknown."""
    if sop_class == _LABEL_MAP_SEGMENTATION_STORAGE:
        return "", "SEG"
    keyword = uid.UID(sop_class, validation_mode=0).keyword
    modalities = (modality for suffix, modality in _MODALITY_BY_CLASS_KEYWORD.items() if keyword.endswith(suffix))
    return keyword, "" if keyword.startswith("Surface") else next(modalities, "")
