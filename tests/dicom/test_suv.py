import numpy as np
import pytest
from pydicom import uid
from support.dicom import pet_series, save, voxels_of

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom import read_dicom_pet

STORED = np.full((3, 2, 2), 2000)


def suv(folder, series):
    save(series, folder)
    return voxels_of(read_dicom_pet(folder))


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({}, 1),
        ({"PatientWeight": 70000}, 1),
        ({"PhotometricInterpretation": "MONOCHROME1"}, 1),
        ({"DecayCorrection": "ADMIN"}, 0.5),
        ({"tracer": {"RadiopharmaceuticalStartTime": "090000.00"}}, 2),
        # The anonymiser shifted the scan's date but not the injection's.
        ({"tracer": {"RadiopharmaceuticalStartDateTime": "20110505090000+0100"}}, 2),
        ({"tracer": {"RadiopharmaceuticalStartDateTime": "20191230110000", "RadionuclideHalfLife": 86400}}, 2),
        # Reconstructed again, an hour later or the next morning.
        ({"SeriesTime": "120000"}, 1),
        ({"SeriesDate": "20200102", "SeriesTime": "080000"}, 1),
        ({"SeriesTime": "130000", "AcquisitionTime": "111000", "FrameReferenceTime": 600000, "Manufacturer": "GE"}, 1),
        # Janmahasatian at a BMI of 17.5: 70 kg / (9270 * 70 kg / 13050).
        ({"Units": "GML", "SUVType": "LBMJANMA", "PatientSize": 2, "RescaleSlope": 0.0005}, 13050 / 9270),
    ],
)
def test_worked_by_hand(tmp_path, tags, expected):
    np.testing.assert_allclose(suv(tmp_path, pet_series(STORED, **tags)), expected, rtol=1e-6)


def test_a_scan_that_runs_past_midnight(tmp_path):
    series = pet_series(STORED, SeriesTime="235500", tracer={"RadiopharmaceuticalStartTime": "225500"})
    for image, time in zip(series, ["000500", "000000", "235500"], strict=True):
        image.AcquisitionTime = time
    np.testing.assert_allclose(suv(tmp_path, series), 1, rtol=1e-6)


@pytest.mark.parametrize("series_time", ["103000", "111000", "113000"])
@pytest.mark.parametrize(
    ("manufacturer", "private_elements"),
    [
        ("GE MEDICAL SYSTEMS", {0x0009100D: b"20200101110000"}),
        ("Siemens Healthineers", {0x00711022: b"20200101110000.000000+0100"}),
        ("", {0x00710011: b"SIEMENS MED PT", 0x00711122: b"20200101110000"}),
    ],
)
def test_read_dicom_pet_prefers_the_private_start_time(tmp_path, manufacturer, private_elements, series_time):
    series = pet_series(STORED, Manufacturer=manufacturer, SeriesTime=series_time, AcquisitionTime="111000")
    for image in series:
        for tag, value in private_elements.items():
            image.add_new(tag, "UN", value)
    np.testing.assert_allclose(suv(tmp_path, series), 1, rtol=1e-6)


@pytest.mark.parametrize("private_time", [b"20200101100000", b"20200101114500", b"20200101", b"ANONYMISED"])
def test_read_dicom_pet_ignores_an_implausible_private_start_time(tmp_path, private_time):
    series = pet_series(STORED, Manufacturer="SIEMENS")
    for image in series:
        image.add_new(0x00711022, "UN", private_time)
    np.testing.assert_allclose(suv(tmp_path, series), 1, rtol=1e-6)


def test_read_dicom_pet_corrects_an_early_series_time_by_the_frame_times(tmp_path):
    times = {"SeriesTime": "103000", "AcquisitionTime": "111000", "FrameReferenceTime": 600_000}
    series = pet_series(STORED, Manufacturer="GE", ActualFrameDuration=60_000, **times)
    np.testing.assert_allclose(suv(tmp_path, series), 1, rtol=1e-6)


def test_private_tags_without_a_type(tmp_path):
    series = pet_series(STORED, Units="CNTS")
    for image in series:
        image.add_new(0x70531000, "UN", b"0.0 ")
        image.add_new(0x70531009, "UN", b"3.0 ")
        image.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    np.testing.assert_allclose(suv(tmp_path, series), 3, rtol=1e-6)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"PatientWeight": None}, "PatientWeight is missing"),
        ({"PatientWeight": 0}, "PatientWeight is missing"),
        ({"tracer": {"RadionuclideTotalDose": None}}, "RadionuclideTotalDose is missing"),
        ({"tracer": {"RadiopharmaceuticalStartTime": None}}, "RadiopharmaceuticalStartTime is missing"),
        ({"tracer": {"RadiopharmaceuticalStartTime": "120000"}}, "23.0 h after the injection"),
        ({"tracer": {"RadionuclideHalfLife": 86400}}, "the date of the injection or the scan is missing"),
        ({"CorrectedImage": ["DECY"]}, "not attenuation corrected"),
        ({"Units": "PROPCNTS"}, "Units are PROPCNTS"),
        ({"Units": "CNTS"}, "Units are CNTS, with no calibration"),
        ({"Units": "GML", "SUVType": "LBM", "PatientSize": 1.7, "PatientSex": ""}, "PatientSex is missing"),
    ],
)
def test_nothing_is_guessed(tmp_path, tags, cause):
    with pytest.raises(LungextError, match=cause):
        suv(tmp_path, pet_series(STORED, **tags))
