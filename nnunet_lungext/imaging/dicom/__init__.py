"""DICOM series, their SEG and RTSTRUCT outlines, and PET in SUV, as SimpleITK images."""

from nnunet_lungext.imaging.dicom.masks import DicomMask, MaskFile
from nnunet_lungext.imaging.dicom.parser import is_dicom
from nnunet_lungext.imaging.dicom.reading import read_dicom_mask, read_dicom_pet, read_dicom_scan
from nnunet_lungext.imaging.dicom.scans import DicomScan, pet_corrections, read_ct, read_pet
from nnunet_lungext.imaging.dicom.series import Series, find_series, group_series, mask_paths, only_series

__all__ = [
    "DicomMask",
    "DicomScan",
    "MaskFile",
    "Series",
    "find_series",
    "group_series",
    "is_dicom",
    "mask_paths",
    "only_series",
    "pet_corrections",
    "read_ct",
    "read_dicom_mask",
    "read_dicom_pet",
    "read_dicom_scan",
    "read_pet",
]
