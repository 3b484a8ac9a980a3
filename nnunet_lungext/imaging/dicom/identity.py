"""Recognises a patient's name or ID in a text, such as a directory name, in any usual spelling."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import permutations
from pathlib import Path

from anyascii import anyascii
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue

from nnunet_lungext.imaging.dicom.tags import code, items, text

# What anonymisers and study protocols put into PatientName and PatientID.
_PLACEHOLDER = re.compile(
    r"anon.*|(?:de)?identified|(?:un)?labell?ed|case|chest|ct|id|lung|name|none|pat|patient|phantom|removed|scan|study"
    r"|sub|subject|test|train|unknown"
)
# The German and Nordic conventions. anyascii drops the diacritic instead.
_DIGRAPHS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa"})
# Shorter names and IDs occur inside other words by chance.
_MIN_SUBSTRING_LENGTH = 4
# Romanisations and mis-decoded letters change one letter in five or so.
_MIN_FUZZY_LENGTH = 5
_MIN_SIMILARITY = 0.8
_MAX_NAME_WORDS = 32
# Anonymisers write the same short dummy UID into every series.
_MIN_UNIQUE_UID_LENGTH = 16


@dataclass(frozen=True)
class Person:
    """Who a case belongs to, by one of its headers. Only `study_uid` and `pseudonym` may be written anywhere.

    Attributes:
        identity: The PatientID, else the PatientName. Empty if both are empty or placeholders.
        name_words: The words of the names in lower-case ASCII, in each spelling.
        identifiers: The IDs that are not study codes, as lower-case letters and digits.
        study_uid: The StudyInstanceUID.
        pseudonym: A case name that is the same in every conversion of the series.
    """

    identity: str
    name_words: frozenset[str]
    identifiers: frozenset[str]
    study_uid: str
    pseudonym: str

    def is_named_in(self, label: str) -> bool:
        """Returns whether a text contains an ID of this person, or a part of their name."""
        return self._contains_identifier(label) or any(map(self._matches_name, _split_words(label)))

    def _contains_identifier(self, label: str) -> bool:
        compact_label = _remove_separators(label)
        label_numbers = {digits.lstrip("0") for digits in re.findall(r"\d+", label)}
        # A hospital number is often written without its prefix or its leading zeros.
        numbers = {digits.lstrip("0") for each in self.identifiers for digits in re.findall(r"\d+", each)}
        return any(each in compact_label for each in self.identifiers) or any(
            len(number) >= _MIN_SUBSTRING_LENGTH for number in numbers & label_numbers
        )

    def _matches_name(self, word: str) -> bool:
        names = self.name_words
        if _PLACEHOLDER.fullmatch(word):
            return False
        joined_names = map("".join, permutations(names, 2))
        if any(len(name) >= _MIN_SUBSTRING_LENGTH and name in word for name in (*names, *joined_names)):
            return True
        # A short name counts as a whole word, with or without the initial of another name.
        initials = {name: {"", *(other[0] for other in names if other != name)} for name in names}
        if any(word in (initial + name, name + initial) for name in names for initial in initials[name]):
            return True
        long_names = [name for name in names if len(name) >= _MIN_FUZZY_LENGTH]
        return len(word) >= _MIN_SUBSTRING_LENGTH and bool(get_close_matches(word, long_names, 1, _MIN_SIMILARITY))


def create_person(header: Dataset, path: Path) -> Person:
    """Returns the person of a header. The contents of its file, `path`, give the pseudonym if it has no series UID."""
    name, patient_id = text(header, "PatientName"), text(header, "PatientID")
    is_deidentified = code(header, "PatientIdentityRemoved") == "YES"
    names = [name, *_get_texts(header, "OtherPatientNames"), *_get_texts(header, "PatientBirthName")]
    words = [word for each in names for word in _extract_name_words(each, is_deidentified=is_deidentified)]
    identifiers = [patient_id, *_get_texts(header, "OtherPatientIDs")]
    identifiers += [text(item, "PatientID") for item in items(header, "OtherPatientIDsSequence")]
    # A file that has no real name has been anonymised, and its codes may be published.
    if not words:
        identifiers = [each for each in (*identifiers, name) if not is_deidentified and not _is_study_code(each)]
    compact_identifiers = {_remove_separators(each) for each in identifiers if not _is_placeholder(each)}
    series_uid = code(header, "SeriesInstanceUID")
    key = series_uid.encode() if len(series_uid) >= _MIN_UNIQUE_UID_LENGTH else path.read_bytes()
    return Person(
        identity=next((each for each in (patient_id, name) if not _is_placeholder(each)), ""),
        name_words=frozenset(list(dict.fromkeys(words))[:_MAX_NAME_WORDS]),
        identifiers=frozenset(each for each in compact_identifiers if len(each) >= _MIN_SUBSTRING_LENGTH),
        study_uid=code(header, "StudyInstanceUID"),
        pseudonym=f"case_{hashlib.sha256(key).hexdigest()[:10]}",
    )


def _get_texts(header: Dataset, keyword: str) -> Iterable[str]:
    value = header.get(keyword)
    return map(str, value) if isinstance(value, MultiValue) else [text(header, keyword)]


def _extract_name_words(name: str, *, is_deidentified: bool) -> list[str]:
    # A part with a digit may be a code, such as LUNG1-001, or a name with a date, such as SMITH_JOHN_19610203.
    parts = [
        part
        for part in re.split(r"[\^=,\s]", unicodedata.normalize("NFC", name))
        if not re.search(r"\d", part) or not (is_deidentified or _is_study_code(part))
    ]
    name = " ".join(parts)
    spellings = [name, name.lower().translate(_DIGRAPHS)]
    # Exporters drop the letters that they cannot encode.
    spellings += [re.sub(r"[^\x00-\x7f]", "", part) for part in parts if len(re.findall("[A-Za-z]", part)) > 3]
    words = (word for spelling in spellings for word in _split_words(spelling))
    return [word for word in words if len(word) > 1 and not _PLACEHOLDER.fullmatch(word)]


def _is_study_code(value: str) -> bool:
    """Returns whether a value is a short prefix and a counter below 1000, such as LUNG1-001 or R01-163."""
    numbers = [digits.lstrip("0") for digits in re.findall(r"\d+", value)]
    has_counter = 0 < len(numbers) <= 2 and max(map(len, numbers)) <= 3 and sum(map(len, numbers)) <= 4
    return has_counter and all(len(word) <= 3 or _PLACEHOLDER.fullmatch(word) for word in _split_words(value))


def _is_placeholder(value: str) -> bool:
    """Returns whether a value is empty, or the same for every patient of an anonymiser."""
    return not re.search(r"\d", value) and all(map(_PLACEHOLDER.fullmatch, _split_words(value)))


def _split_words(label: str) -> list[str]:
    """Returns the runs of letters in lower-case ASCII. `DoeJane` gives `doe`, `jane` and `doejane`."""
    words = re.findall("[A-Za-z]+", anyascii(label))
    parts = [part for word in words for part in re.split(r"(?<=[a-z])(?=[A-Z])", word)]
    return list(dict.fromkeys(word.lower() for word in (*parts, *words)))


def _remove_separators(value: str) -> str:
    return re.sub("[^a-z0-9]", "", anyascii(value).lower())
