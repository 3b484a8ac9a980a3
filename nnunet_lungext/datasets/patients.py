"""Decides which cases belong to one patient."""

import hashlib
import unicodedata
from collections.abc import Iterable, Mapping
from functools import cache

# The column of `cases.csv` that holds a patient's other identifiers, as space-separated hashes.
HASH_COLUMN = "patient_hashes"


def normalise_name(name: str) -> str:
    """Returns a key that is equal for names that differ only in letter case, whitespace or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


@cache
def hash_identifier(identifier: str) -> str:
    """Returns a pseudonym for a PatientID or patient name that is the same in every conversion.

    The salt is constant so that separate conversions agree. scrypt makes enumerating hospital numbers expensive.
    """
    key = normalise_name(identifier).encode(errors="backslashreplace")
    # The prefix keeps a spreadsheet from reading the digits as a number.
    return "h" + hashlib.scrypt(key, salt=b"nnunet_lungext patient", n=1 << 13, r=8, p=1, dklen=10).hex()


def merge_patients(patients: Mapping[str, str], links: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """Returns each case's patient. Patients with equal normalised names or a common link get the first of their names.

    Args:
        patients: The stated patient of each case.
        links: For some or all cases, values that only one patient can have, such as a scan's digest.
    """
    merged_into: dict[str, str] = {}

    def find_root(patient: str) -> str:
        while patient in merged_into:
            patient = merged_into[patient]
        return patient

    patient_of_link: dict[str | tuple[str], str] = {}
    for case, patient in patients.items():
        # The tuple keeps a name from colliding with a link.
        case_links: list[str | tuple[str]] = [(normalise_name(patient),), *links.get(case, ())]
        for link in case_links:
            first, second = sorted([find_root(patient), find_root(patient_of_link.setdefault(link, patient))])
            if first != second:
                merged_into[second] = first
    return {case: find_root(patient) for case, patient in patients.items()}
