"""Builds small DICOM series, RTSTRUCTs and SEGs. The patient is called Doe^Jane by default."""

import highdicom
import numpy as np
import SimpleITK as sitk
from pydicom import dcmwrite
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.sr.coding import Code
from pydicom.uid import (
    CTImageStorage,
    EnhancedCTImageStorage,
    ExplicitVRLittleEndian,
    PositronEmissionTomographyImageStorage,
    RTStructureSetStorage,
    generate_uid,
)

from nnunet_lungext.imaging.dicom import read_dicom_mask, read_dicom_scan

AXIAL = (1, 0, 0, 0, 1, 0)
CORONAL = (1, 0, 0, 0, 0, -1)
ORIGIN = (-20.0, -30.0, 100.0)
# Between columns, rows and slices. All differ, so that no swap goes unseen.
SPACING = (0.8, 1.25, 3.0)


def voxels_of(result):
    return sitk.GetArrayFromImage(result.image)


def item(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def decimals(values):
    return [f"{value:.6f}" for value in np.ravel(values)]


def chest(slices=12):
    """Returns HU in which every voxel of a slice differs and each slice adds 10, and a lopsided tumour."""
    hu = np.arange(18 * 22).reshape(18, 22) - 200 + 10 * np.arange(slices)[:, None, None]
    tumour = np.zeros(hu.shape, np.uint8)
    tumour[3:8, 4:9, 5:12] = 1
    tumour[3, 4:6, 5:8] = 0
    return hu.astype(np.int16), tumour


def _instance(sop_class, **values):
    dataset = item(**{"SOPClassUID": sop_class, "SOPInstanceUID": generate_uid(), "PatientName": "Doe^Jane"} | values)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return dataset


def ct_series(hu, *, heights=None, cosines=AXIAL, origin=ORIGIN, spacing=SPACING, **tags):
    """Returns one dataset per slice. `heights` are mm from the origin along the normal."""
    heights = spacing[2] * np.arange(len(hu)) if heights is None else heights
    shared = {
        "Modality": "CT",
        "PatientID": "P1",
        "PatientBirthDate": "",
        "PatientSex": "F",
        "AccessionNumber": "",
        "StudyID": "",
        "StudyDate": "20200101",
        "StudyTime": "090000",
        "StudyInstanceUID": generate_uid(),
        "SeriesInstanceUID": generate_uid(),
        "FrameOfReferenceUID": generate_uid(),
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "ImageOrientationPatient": decimals(cosines),
        "PixelSpacing": [spacing[1], spacing[0]],
        "SliceThickness": spacing[2],
        "Rows": hu.shape[1],
        "Columns": hu.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 1,
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
    } | tags
    normal = np.cross(cosines[:3], cosines[3:])
    return [
        _instance(
            CTImageStorage if shared["Modality"] == "CT" else PositronEmissionTomographyImageStorage,
            InstanceNumber=len(hu) - index,
            ImagePositionPatient=decimals(origin + height * normal),
            PixelData=(values.astype(int) - shared["RescaleIntercept"]).astype("<i2").tobytes(),
            **shared,
        )
        for index, (values, height) in enumerate(zip(hu, heights, strict=True))
    ]


def enhanced(series):
    """Returns a CT series as one multi-frame image."""
    whole = series[0]
    whole.SOPClassUID = EnhancedCTImageStorage
    whole.PerFrameFunctionalGroupsSequence = [
        item(PlanePositionSequence=[item(ImagePositionPatient=image.ImagePositionPatient)]) for image in series
    ]
    whole.SharedFunctionalGroupsSequence = [
        item(
            PlaneOrientationSequence=[item(ImageOrientationPatient=whole.ImageOrientationPatient)],
            PixelMeasuresSequence=[item(PixelSpacing=whole.PixelSpacing)],
            PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=-1024)],
        )
    ]
    whole.NumberOfFrames, whole.PixelData = len(series), b"".join(image.PixelData for image in series)
    del whole.ImagePositionPatient, whole.ImageOrientationPatient, whole.PixelSpacing, whole.RescaleIntercept
    return whole


def pet_series(stored, *, tracer=None, **tags):
    """Returns a PET in which 2000 Bq/ml is SUV 1: 280 MBq in 70 kg, one half-life before the scan."""
    tracer = {
        "RadionuclideTotalDose": 280_000_000,
        "RadionuclideHalfLife": 3600,
        "RadiopharmaceuticalStartTime": "100000",
    } | (tracer or {})
    defaults = {
        "Modality": "PT",
        "Units": "BQML",
        "DecayCorrection": "START",
        "CorrectedImage": ["DECY", "ATTN", "SCAT"],
        "PatientWeight": 70,
        "SeriesDate": "20200101",
        "SeriesTime": "110000",
        "AcquisitionDate": "20200101",
        "AcquisitionTime": "110000",
        "RescaleIntercept": 0,
        "RadiopharmaceuticalInformationSequence": [item(**tracer)],
    }
    return ct_series(stored, **defaults | tags)


def study_of(series):
    """Returns the tags that put another series into the same study and space."""
    return {key: series[0][key].value for key in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID")}


def save(datasets, folder):
    """Writes files with no ending, whose names say nothing about their order, and returns their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / dataset.SOPInstanceUID[-12:].replace(".", "") for dataset in datasets]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.save_as(path, enforce_file_format=True)
    return paths


def save_without_validation(datasets, directory):
    """As `save`, for datasets that lack required UIDs. The file meta information holds only the transfer syntax."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index}.dcm" for index in range(len(datasets))]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.preamble = bytes(128)
        dcmwrite(path, dataset, implicit_vr=False, little_endian=True, force_encoding=True)
    return paths


def set_encoded_frames(dataset, frames, syntax):
    """Replaces the pixel data with encapsulated frames."""
    dataset.PixelData = encapsulate(list(frames))
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    dataset.file_meta.TransferSyntaxUID = syntax


def read_mask(directory, series, mask_dataset, *names):
    """Saves a series and its SEG or RTSTRUCT, and reads the mask back."""
    save(series, directory / "scan")
    (path,) = save_without_validation([mask_dataset], directory / "mask")
    return read_dicom_mask(path, read_dicom_scan(directory / "scan"), names)


def rectangle(left, top, right, bottom):
    """Returns the outline around the pixels [top:bottom, left:right] as (column, row) points."""
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)]) - 0.5


def rtstruct(series, structures, **tags):
    """Returns an RTSTRUCT from {name: [(slice number, (column, row) points), ...]}."""

    def contour(index, points):
        image = series[index]
        steps = np.reshape(image.ImageOrientationPatient, (2, 3)) * np.array(image.PixelSpacing)[::-1, None]
        world = np.array(image.ImagePositionPatient) + points @ steps
        return item(ContourGeometricType="CLOSED_PLANAR", ContourData=decimals(world))

    space = series[0].FrameOfReferenceUID
    source = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=series[0].SeriesInstanceUID)])
    numbered = list(enumerate(structures.items(), start=3))
    values = {
        "Modality": "RTSTRUCT",
        "PatientID": series[0].PatientID,
        "StudyInstanceUID": series[0].StudyInstanceUID,
        "SeriesInstanceUID": generate_uid(),
        "ReferencedFrameOfReferenceSequence": [item(FrameOfReferenceUID=space, RTReferencedStudySequence=[source])],
        "StructureSetROISequence": [
            item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=space) for number, (name, _) in numbered
        ],
        # In another order than the names: only the numbers tie the two together.
        "ROIContourSequence": [
            item(ReferencedROINumber=number, ContourSequence=[contour(*outline) for outline in outlines])
            for number, (_, outlines) in reversed(numbered)
        ],
    }
    return _instance(RTStructureSetStorage, **values | tags)


def seg(series, masks, *, kind="BINARY", label="Neoplasm, Primary", automatic=False, **options):
    """Returns a SEG written by highdicom from {description: (slice, row, column) mask}."""
    tissue = Code("85756007", "SCT", "Tissue")
    algorithm = highdicom.AlgorithmIdentificationSequence("net", Code("123110", "DCM", "Artificial Intelligence"), "1")
    segments = []
    for number, name in enumerate(masks, start=1):
        method = ("AUTOMATIC", algorithm) if automatic else ("MANUAL", None)
        segments.append(highdicom.seg.SegmentDescription(number, label, tissue, tissue, *method))
        segments[-1].SegmentDescription = name
    first = next(iter(masks.values()))
    return highdicom.seg.Segmentation(
        source_images=series,
        pixel_array=first if len(masks) == 1 else np.stack(list(masks.values()), axis=-1),
        segmentation_type=kind,
        segment_descriptions=segments,
        series_instance_uid=generate_uid(),
        series_number=300,
        sop_instance_uid=generate_uid(),
        instance_number=1,
        manufacturer="test",
        manufacturer_model_name="test",
        software_versions="1",
        device_serial_number="1",
        **options,
    )
