"""Recognises the column names and cell values with which tables state patients and splits."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path

from nnunet_lungext.datasets.layout import Role
from nnunet_lungext.datasets.patients import normalise_name
from nnunet_lungext.errors import LungextError

ROLE_OF_WORD = {
    **{role.value: role for role in Role},
    **dict.fromkeys(["labeled", "train", "training"], Role.LABELLED),
    "unlabeled": Role.UNLABELLED,
    "testing": Role.TEST,
}
# The patterns below match the result of `normalise_word`. For each column, earlier names take precedence.
_ID_SUFFIX = "(id|uid|identifier|no|nr|num|number|code|key)?"
_COLUMN_PATTERNS = {
    "case": ["case(id)?"],
    "patient": ["patient(id)?", "subject(id)?", f"(patient|subject|participant|person){_ID_SUFFIX}"],
    "role": ["role(id)?", "split(id)?"],
}
# Not read as the patient: the meaning is uncertain, or the values would copy names and hospital numbers to the dataset.
_PATIENT_IDENTIFIER = re.compile(
    rf".*(patient|subject|participant|person|individual|proband|pacient|pazient)(s|e|en)?{_ID_SUFFIX}"
    rf"|(anon|pseudo|u)?(pat|pt|sub|subj|donor){_ID_SUFFIX}|pid|uhid|.*mrn|(medicalrecord|hospital|nhs)(no|number)"
    r"|pseudonym|(患者|病人)(id|编号|番号)?"
)
# These match `_PATIENT_IDENTIFIER`, but hold values that patients share.
_PATIENT_ATTRIBUTE = re.compile(
    r"(in|out|contact|(age|sex|gender|weight|height|bmi)(of(the)?)?)(patient|subject|participant|person)s?"
)
_POSSIBLE_PATIENT = re.compile(
    r"id|(group|study|anon|record|research|pseudo)id|(patients?|subject|participant|person|pat|pt|last|full|sur)?name"
)
_POSSIBLE_ROLE = re.compile(r".*(split|partition|traintest|trainval).*|set")
_FLAG_PREFIX = "(is|(used?|included?)?(for|in|as))?"
_QUALIFIER = "(int|ext|internal|external|independent|final|blind|holdout|heldout)?"
_SUBSET_SUFFIX = r"((data|sub)?set|data|daten|cases?|ids?|list|split|cohort|group|patients?|only|flag)?"
_SUBSET_INDEX = r"(\d|[a-c])?"
_TEST_VALUE = re.compile(
    rf"{_FLAG_PREFIX}{_QUALIFIER}(test|testing|tst|holdout|heldout){_SUBSET_SUFFIX}{_QUALIFIER}{_SUBSET_INDEX}"
    rf"|imagests|ext(ernal)?val(idation)?{_SUBSET_SUFFIX}{_SUBSET_INDEX}|eval(uation)?"
)
_TRAINING_VALUE = re.compile(rf"{_FLAG_PREFIX}(train|training){_SUBSET_SUFFIX}{_SUBSET_INDEX}|imagestr")
# Clinical studies call their test set the validation cohort.
_VALIDATION_VALUE = re.compile(rf"(?!valid$){_QUALIFIER}val(idation)?{_SUBSET_SUFFIX}{_SUBSET_INDEX}")
# The next three match the result of `normalise_name`. Spreadsheets save booleans in the user's language.
_FALSE_VALUE = re.compile(r"[-\u2013✗✘❌☐]?|0([.,]0+)?|false|f|no|n|falsch|nein|faux|non|falso")
_TRUE_VALUE = re.compile(r"1([.,]0+)?|true|t|yes|y|wahr|ja|vrai|oui|verdadero|vero|s[iíì]|[x*+✓✔✅☑]\ufe0f?")
_NO_FOLD_VALUE = re.compile(r"-1([.,]0+)?")


def normalise_word(cell: str) -> str:
    """Returns `patientid` for `Patient ID`, `patient_id`, `PatientID` and the like."""
    return re.sub(r"[\W_]", "", cell.casefold())


def is_case_column(name: str) -> bool:
    """Returns whether a header cell names the case column."""
    return bool(re.fullmatch(_COLUMN_PATTERNS["case"][0], normalise_word(name)))


def is_patient_column(name: str, *, include_uncertain: bool) -> bool:
    """Returns whether a column identifies patients. `include_uncertain` adds names such as `id` and `name`."""
    word = normalise_word(name)
    # pT is the pathological tumour stage, and PT may be the prothrombin time.
    if name == "pT" or (name == "PT" and not include_uncertain) or _PATIENT_ATTRIBUTE.fullmatch(word):
        return False
    return bool(_PATIENT_IDENTIFIER.fullmatch(word) or (include_uncertain and _POSSIBLE_PATIENT.fullmatch(word)))


def is_test_value(text: str) -> bool:
    """Returns whether a cell or a file's stem denotes the test set."""
    return bool(_TEST_VALUE.fullmatch(normalise_word(text)))


def contradicts_role(column_name: str, cell: str, role: Role | None) -> bool:
    """Returns whether a cell outside the role column states a split that `role` does not implement."""
    column, value, text = normalise_word(column_name), normalise_word(cell), normalise_name(cell)
    is_true, has_no_fold = _TRUE_VALUE.fullmatch(text), "fold" in column and _NO_FOLD_VALUE.fullmatch(text)
    if is_test_value(value) or (is_test_value(column) and is_true) or has_no_fold:
        return role is not Role.TEST
    if _TRAINING_VALUE.fullmatch(value) or (_TRAINING_VALUE.fullmatch(column) and is_true):
        return role is Role.TEST
    if _TRAINING_VALUE.fullmatch(column) and _FALSE_VALUE.fullmatch(text):
        return role in (Role.LABELLED, None)
    return ROLE_OF_WORD.get(value) is Role.UNLABELLED and role is Role.LABELLED


def find_columns(path: Path, header: Sequence[str], rows: Sequence[Sequence[str]]) -> dict[str, int]:
    """Returns the indices of those of the columns `case`, `patient` and `role` that a table has.

    Args:
        path: The table's file, for error messages.
        header: The column names.
        rows: The cells of each data row, at least one per column.

    Raises:
        LungextError: If a column is duplicated, or is missing while another one resembles it.
    """
    words = [normalise_word(name) for name in header]
    indices: dict[str, int] = {}
    for column, patterns in _COLUMN_PATTERNS.items():
        matches = ([index for index, word in enumerate(words) if re.fullmatch(pattern, word)] for pattern in patterns)
        candidates = next(filter(None, matches), [])
        unused = [index for index in range(len(header)) if index not in indices.values()]
        if not candidates and column == "role":
            candidates = [index for index in unused if _holds_roles([row[index] for row in rows])][:1]
        if len(candidates) > 1:
            raise LungextError(f"{path} has {len(candidates)} columns for {column}. Delete or rename all but one.")
        if candidates:
            indices[column] = candidates[0]
            continue
        # Ignoring such a column would let a patient or a test case into training.
        for index in unused:
            if _resembles_column(header[index], column):
                raise LungextError(
                    f"{path} has a column {header[index]!r} but none named {column}. Rename it to {column}, or add "
                    "that column. Its values are copied to the dataset, so use no real names or hospital numbers."
                )
    return indices


def _holds_roles(cells: Sequence[str]) -> bool:
    values = set(map(normalise_word, cells)) - {""}
    if any(_TRAINING_VALUE.fullmatch(value) or _VALIDATION_VALUE.fullmatch(value) for value in values):
        return True
    if {"tr", "ts"} <= values or {"internal", "external"} <= values:
        return True
    return bool(values) and values <= ROLE_OF_WORD.keys()


def _resembles_column(name: str, column: str) -> bool:
    word = normalise_word(name)
    if _PATIENT_ATTRIBUTE.fullmatch(word):
        return False
    if word.startswith(column) or difflib.SequenceMatcher(a=word.removesuffix("id"), b=column).ratio() >= 0.75:
        return True
    if column == "patient":
        is_name = re.fullmatch("(subject|participant|person)s?name", word)
        return bool(is_name) or is_patient_column(name, include_uncertain=False)
    return bool(_POSSIBLE_ROLE.fullmatch(word))
