"""Reads the values of DICOM elements."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from pydicom.datadict import keyword_for_tag
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue
from pydicom.tag import Tag
from pydicom.valuerep import TM

from nnunet_lungext.imaging.dicom.limits import MAX_FRAME_COUNT, UnsupportedDataError, validate_size

_UNDEFINED_LENGTH = 0xFFFFFFFF
# Shorter last parts of a UID are counters, which unrelated UIDs share.
_HASH_DIGITS = 30
# Looking a keyword up takes longer than reading its value.
get_tag = cache(Tag)


def missing_bytes(dataset: Dataset, tag: str | int) -> int:
    """Returns how much of an element's value lies beyond the end of the file."""
    element = dataset.get_item(get_tag(tag))
    if isinstance(element, RawDataElement) and element.length < _UNDEFINED_LENGTH:
        return max(0, element.length - len(element.value or b""))
    return 0


def codes(dataset: Dataset, tag: str | int) -> list[str]:
    """Returns the values of an element that DICOM stores as ASCII: a UID, code, date, time or decimal number.

    The stored bytes are used as they are. That is many times as fast as pydicom's conversion, and works for private
    elements too, whose type an implicit-VR file does not state.
    """
    element = dataset.get_item(get_tag(tag))
    value = None if element is None else element.value
    if isinstance(value, bytes):
        value = value.decode("latin-1").strip("\0 ")
        return list(map(str.strip, value.split("\\"))) if value else []
    if value is None or value == "":
        return []
    return [str(part) for part in value] if isinstance(value, MultiValue) else [str(value)]


def count_values(dataset: Dataset, tag: str | int) -> int:
    """Returns the length of `codes`, without allocating each value."""
    element = dataset.get_item(get_tag(tag))
    value = None if element is None else element.value
    return value.count(b"\\") + 1 if value and isinstance(value, bytes) else len(codes(dataset, tag))


def code(dataset: Dataset, tag: str | int) -> str:
    """Returns the first of `codes`, or an empty string."""
    return next(iter(codes(dataset, tag)), "")


def numbers(dataset: Dataset, tag: str | int) -> np.ndarray:
    """Returns the decimal numbers of an element; none if it is absent or empty. A decimal comma is accepted."""
    values = codes(dataset, tag)
    try:
        return np.array(values, dtype=np.float64)
    except ValueError:
        return np.array([_parse_decimal(value, tag) for value in values])


def number(dataset: Dataset, tag: str | int, default: float = 0.0) -> float:
    return _parse_decimal(value, tag) if (value := code(dataset, tag)) else float(default)


def get_optional_number(dataset: Dataset, tag: str | int) -> float:
    """Returns a number that is only a hint, or 0 if it is absent or invalid."""
    try:
        return number(dataset, tag)
    except UnsupportedDataError:
        return 0.0


def _parse_decimal(value: str, tag: str | int) -> float:
    try:
        if math.isfinite(parsed := float(value.replace(",", "."))):
            return parsed
    except ValueError:
        pass
    attribute = keyword_for_tag(get_tag(tag)) or get_tag(tag)
    raise UnsupportedDataError(f"has the value {value[:16]!r} in {attribute}, which is not a number. Export it again.")


def get_integer(dataset: Dataset, keyword: str) -> int:
    """Returns a required integer, which may be stored in binary."""
    value = dataset.get(keyword)
    if not isinstance(value, int):
        raise UnsupportedDataError(f"has no valid {keyword}, which is required. Download or export it again.")
    return int(value)


def parse_time(value: str) -> float:
    """Returns a time of day in seconds, ignoring a UTC offset. Raises `ValueError` if it is empty or invalid."""
    try:
        time = TM(value.replace(":", "").replace(",", ".").partition("+")[0].partition("-")[0])
        return 3600 * time.hour + 60 * time.minute + time.second + time.microsecond / 1e6
    except (AttributeError, ValueError):
        raise UnsupportedDataError(f"has the invalid time {value[:16]!r}. Export it again.") from None


def text(dataset: Dataset, keyword: str) -> str:
    """Returns free text in the file's character set, or an empty string."""
    return str(dataset.get(keyword) or "").strip()


def items(dataset: Dataset, *keywords: str) -> list[Dataset]:
    """Returns every item at the end of a path of nested sequences."""
    found = [dataset]
    for keyword in keywords:
        found = [item for parent in found for item in _sequence(parent, keyword)]
    return found


def _sequence(dataset: Dataset, keyword: str) -> Sequence[Dataset]:
    return dataset[get_tag(keyword)].value or () if get_tag(keyword) in dataset else ()


def frame_group(dataset: Dataset, frame: int, keyword: str) -> Dataset:
    """Returns the item that describes one frame: its own, else the shared one, else the file's top level."""
    own = _sequence(dataset, "PerFrameFunctionalGroupsSequence")
    found = (items(own[frame], keyword) if own else []) or items(dataset, "SharedFunctionalGroupsSequence", keyword)
    return found[0] if found else dataset


def frame_count(dataset: Dataset) -> int:
    count = max(1, int(number(dataset, "NumberOfFrames", 1)))
    validate_size(count, MAX_FRAME_COUNT, "frames")
    if (group_count := len(_sequence(dataset, "PerFrameFunctionalGroupsSequence"))) not in (0, count):
        raise EOFError(f"NumberOfFrames is {count}, but PerFrameFunctionalGroupsSequence has {group_count} items")
    return count


def same_uid(first: str, second: str) -> bool:
    """Returns whether two UIDs name one thing.

    TCIA has published the same objects under different UID roots; the long hash at the end stayed the same.
    """
    ending = first.rpartition(".")[2]
    return bool(first) and (first == second or (len(ending) >= _HASH_DIGITS and second.endswith(f".{ending}")))
