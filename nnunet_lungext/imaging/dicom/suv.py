"""Converts PET values to body-weight SUV.

The rules are QIBA's, as restated by M. Vacha et al. (github.com/oncoray/suv_computation).
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date

from pydicom.dataset import Dataset
from pydicom.valuerep import DA

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom.tags import code, codes, get_optional_number, items, number, parse_time, text

_PHILIPS_TO_SUV = 0x70531000
_PHILIPS_TO_BQML = 0x70531009
# By vendor: the pattern of Manufacturer, and the private creator, group and element offset of the scan's start time.
_PRIVATE_START_TIMES = {
    "GE": (r"^GE|\bGE\b|GENERAL ELECTRIC", "GEMS_PETD_01", 0x0009, 0x0D),
    "Siemens": ("SIEMENS", "SIEMENS MED PT", 0x0071, 0x22),
}
# A scan starts up to this many seconds before or after its first recorded acquisition.
_START_TOLERANCE_SECONDS = 120
# Some scanners list ATTN for every series, so that only the description tells.
_UNCORRECTED = re.compile(r"(?<![A-Z])(NAC|NON?[ _-]?AC|UNCORRECTED)(?![A-Z])", re.IGNORECASE)
_FRAME_TIME_KEYWORDS = ("AcquisitionTime", "FrameReferenceTime", "ActualFrameDuration")
_DAY = 86400
# After this many half-lives under 2 % of the dose is left, so the recorded times must be wrong.
_MOST_HALF_LIVES = 6


class _NoSuvError(Exception):
    """The headers lack something that SUV needs."""


def suv_factors(headers: Sequence[Dataset], name: str) -> list[float]:
    """Returns, for each slice of a series, what its rescaled values must be multiplied by to give SUV in g/ml.

    Raises:
        LungextError: If the PET is not attenuation corrected, or its units, weight, dose or times do not allow SUV.
    """
    try:
        origin = _acquisition_time(headers[0])

        def get_order(header: Dataset) -> tuple[float, float]:
            return _nearest(_acquisition_time(header) - origin), get_optional_number(header, "FrameReferenceTime")

        first_header = min(headers, key=get_order)
        return [_factor(header, first_header) for header in headers]
    except _NoSuvError as cause:
        raise LungextError(
            f"{name} cannot be converted to SUV: {cause}. Export the attenuation-corrected PET with its weight, dose "
            "and times, or supply it in SUV as a NIfTI file."
        ) from None


def _factor(header: Dataset, first_header: Dataset) -> float:
    corrections = codes(header, "CorrectedImage")
    if (corrections and "ATTN" not in corrections) or _UNCORRECTED.search(text(header, "SeriesDescription")):
        raise _NoSuvError("it is not attenuation corrected")
    units = code(header, "Units")
    if units == "BQML":
        return _per_activity(header, first_header)
    if units == "CNTS" and number(header, _PHILIPS_TO_SUV) > 0:
        return number(header, _PHILIPS_TO_SUV)
    if units == "CNTS" and number(header, _PHILIPS_TO_BQML) > 0:
        return number(header, _PHILIPS_TO_BQML) * _per_activity(header, first_header)
    if units == "GML":
        kind = code(header, "SUVType")
        return 1.0 if kind in ("", "BW") else _weight_kg(header) / _body_mass_kg(header, kind)
    if units == "CM2ML":
        du_bois_cm2 = 71.84 * _weight_kg(header) ** 0.425 * _height_cm(header) ** 0.725
        return 1000 * _weight_kg(header) / du_bois_cm2
    raise _NoSuvError(f"its Units are {units or 'not stated'}, with no calibration")


def _positive(header: Dataset, keyword: str) -> float:
    value = number(header, keyword)
    if not 0 < value < math.inf:
        raise _NoSuvError(f"{keyword} is missing")
    return value


def _weight_kg(header: Dataset) -> float:
    weight = _positive(header, "PatientWeight")
    return weight / 1000 if weight > 1000 else weight


def _height_cm(header: Dataset) -> float:
    height = _positive(header, "PatientSize")
    return height * 100 if height < 3 else height


def _body_mass_kg(header: Dataset, kind: str) -> float:
    """Returns the lean or ideal body mass that an SUV of this SUVType was normalised by."""
    weight, height = _weight_kg(header), _height_cm(header)
    stoutness, bmi = (weight / height) ** 2, weight / (height / 100) ** 2
    lean_female = 1.07 * weight - 148 * stoutness
    formulas = {
        "LBM": (1.1 * weight - 120 * stoutness, lean_female),
        "LBMJAMES128": (1.1 * weight - 128 * stoutness, lean_female),
        "LBMJANMA": (9270 * weight / (6680 + 216 * bmi), 9270 * weight / (8780 + 244 * bmi)),
        "IBW": (48 + 1.06 * (height - 152), 45.5 + 0.91 * (height - 152)),
    }
    if kind not in formulas:
        raise _NoSuvError(f"its SUVType {kind} is unknown")
    male, female = formulas[kind]
    masses = {"M": male, "F": female, "O": (male + female) / 2}
    if code(header, "PatientSex") not in masses:
        raise _NoSuvError("PatientSex is missing")
    return masses[code(header, "PatientSex")]


def _per_activity(header: Dataset, first_header: Dataset) -> float:
    """Returns the weight in g over the dose in Bq at the time that the values refer to."""
    tracer = next(iter(items(header, "RadiopharmaceuticalInformationSequence")), Dataset())
    dose = _positive(tracer, "RadionuclideTotalDose")
    if dose < 10_000:  # Given in MBq.
        dose *= 1e6
    correction = code(header, "DecayCorrection")
    if correction not in ("ADMIN", "START", "NONE"):
        raise _NoSuvError("DecayCorrection is missing")
    if correction != "ADMIN":
        half_life = _positive(tracer, "RadionuclideHalfLife")
        if correction == "START":
            reference = _scan_start(header, first_header, half_life)
        else:
            reference = _time_of_day(header, "AcquisitionTime") + _mean_count_time(header, half_life)
        dose *= 2 ** (-_uptake_time(header, tracer, reference, half_life) / half_life)
    return 1000 * _weight_kg(header) / dose


# Anonymisers shift dates, and often not those in private or nested elements. So times are seconds of the day, and dates
# are used only for tracers that outlast one.


def _time_of_day(header: Dataset, keyword: str) -> float:
    if not code(header, keyword):
        raise _NoSuvError(f"{keyword} is missing")
    return parse_time(code(header, keyword))


def _nearest(difference: float) -> float:
    """Returns a difference between two times of day as the shorter way round the clock."""
    return (difference + _DAY / 2) % _DAY - _DAY / 2


def _acquisition_time(header: Dataset) -> float:
    return parse_time(code(header, "AcquisitionTime") or code(header, "SeriesTime") or "00")


def _mean_count_time(header: Dataset, half_life: float) -> float:
    """Returns when, after the start of its frame, a decaying source has the frame's mean activity."""
    rate = math.log(2) / half_life
    decay = rate * _positive(header, "ActualFrameDuration") / 1000
    return math.log(decay / -math.expm1(-decay)) / rate


def _scan_start(header: Dataset, first_header: Dataset, half_life: float) -> float:
    """Returns the time of day that the scanner corrected the values to."""
    first_acquisition = _acquisition_time(first_header)
    # A series that was reconstructed again carries the time of that, which may be on another day.
    series_time, series_date = code(header, "SeriesTime"), code(header, "SeriesDate")
    later_day = series_date > (code(header, "AcquisitionDate") or series_date)
    series_lead = _nearest(first_acquisition - parse_time(series_time)) if series_time and not later_day else -math.inf
    is_series_time_confirmed = bool(code(header, "AcquisitionTime")) and -1 < series_lead <= _START_TOLERANCE_SECONDS

    if (private_start := _get_private_start_time(header)) is not None:
        lead = _nearest(first_acquisition - private_start)
        is_too_late = bool(code(header, "AcquisitionTime")) and lead < -_START_TOLERANCE_SECONDS
        # The private time may be in another time zone, or left out of an anonymiser's shift.
        hours = round(lead / 3600)
        is_offset = is_series_time_confirmed and hours and abs(lead - 3600 * hours) <= _START_TOLERANCE_SECONDS
        if not is_too_late and not is_offset:
            return private_start
    if series_lead > -1:
        # A SeriesTime well before the first acquisition may have been shifted, which the frame's own times show.
        has_frame_times = all(code(first_header, keyword) for keyword in _FRAME_TIME_KEYWORDS)
        is_checkable = has_frame_times and (_is_vendor(header, "GE") or number(first_header, "FrameReferenceTime") > 0)
        if is_series_time_confirmed or not is_checkable:
            return parse_time(series_time)
        return _compute_start_time(first_header, half_life)
    if code(header, "AcquisitionTime") and not code(header, "FrameReferenceTime"):
        return first_acquisition
    return _compute_start_time(header, half_life)


def _compute_start_time(header: Dataset, half_life: float) -> float:
    """Returns the time of day that FrameReferenceTime counts from."""
    acquisition = _time_of_day(header, "AcquisitionTime")
    # GE counts FrameReferenceTime to the start of the frame, the others to its mean activity.
    into_frame = 0 if _is_vendor(header, "GE") else _mean_count_time(header, half_life)
    return acquisition + into_frame - number(header, "FrameReferenceTime") / 1000


def _is_vendor(header: Dataset, vendor: str) -> bool:
    return bool(re.search(_PRIVATE_START_TIMES[vendor][0], text(header, "Manufacturer").upper()))


def _get_private_start_time(header: Dataset) -> float | None:
    """Returns the start time in a vendor's private element, found by its creator or else by Manufacturer."""
    for vendor, (_, creator, group, offset) in _PRIVATE_START_TIMES.items():
        creators = {block: code(header, group << 16 | block) for block in range(0x10, 0x14)}
        blocks = [block for block, name in creators.items() if name == creator]
        for block in blocks or ([0x10] if _is_vendor(header, vendor) else []):
            with suppress(ValueError):
                return parse_time(code(header, group << 16 | block << 8 | offset)[8:])
    return None


def _uptake_time(header: Dataset, tracer: Dataset, reference: float, half_life: float) -> float:
    """Returns the seconds from the injection to the reference time."""
    injected = code(tracer, "RadiopharmaceuticalStartDateTime")
    injection = parse_time(injected[8:]) if injected[8:] else _time_of_day(tracer, "RadiopharmaceuticalStartTime")
    uptake = (reference - injection) % _DAY
    if _MOST_HALF_LIVES * half_life > _DAY:
        scanned = code(header, "AcquisitionDate") or code(header, "SeriesDate")
        if not injected or not scanned:
            raise _NoSuvError("its tracer lasts for days, and the date of the injection or the scan is missing")
        acquisition = _acquisition_time(header)
        days = date.toordinal(DA(scanned)) - date.toordinal(DA(injected[:8]))
        uptake = days * _DAY + acquisition + _nearest(reference - acquisition) - injection
    if not 0 <= uptake <= _MOST_HALF_LIVES * half_life:
        raise _NoSuvError(f"its times put the scan {uptake / 3600:.1f} h after the injection, which is implausible")
    return uptake
