"""Cross-validation folds that keep each patient on one side."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from nnunet_lungext.datasets.patients import normalise_name
from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import read_json

FOLDS = 5
SPLITS_FILE = "splits_final.json"
# The index of the fold that validates on each case, by normalised case name.
FoldAssignment = Mapping[str, int]


class Fold(BaseModel):
    """One entry of `splits_final.json`."""

    train: set[str]
    val: set[str]


def read_folds(path: Path) -> list[Fold]:
    """Returns the folds in a `splits_final.json`.

    Raises:
        LungextError: If the file does not hold a list of folds.
    """
    try:
        return TypeAdapter(list[Fold]).validate_python(read_json(path))
    except (ValidationError, LungextError) as error:
        raise LungextError(
            f'{path} is not a JSON list of folds, each {{"train": [...], "val": [...]}}. Correct or delete it.'
        ) from error


def read_fold_assignment(directories: Sequence[Path]) -> FoldAssignment:
    """Returns the validation fold of each case, from the first of `directories` that has a valid `splits_final.json`.

    The result is empty if there is none, or if its folds do not validate on every case exactly once.
    """
    folds: list[Fold] = []
    for path in (directory / SPLITS_FILE for directory in directories):
        # No model can have been trained on an invalid file.
        with suppress(LungextError):
            folds = folds or (read_folds(path) if path.is_file() else [])
    validated = [case for fold in folds for case in fold.val]
    if sorted(validated) != sorted({case for fold in folds for case in fold.train | fold.val}):
        return {}
    return {normalise_name(case): index for index, fold in enumerate(folds) for case in fold.val}


def patient_folds(
    patients: Mapping[str, str], strata: Mapping[str, str], previous: Sequence[FoldAssignment] = ()
) -> list[dict[str, list[str]]]:
    """Returns nnU-Net's `splits_final.json` for the labelled cases: five folds, or one for each patient.

    The result depends on the arguments alone. A single patient gives one fold that validates on its training cases, as
    nnU-Net's fold `all` does; without it, nnU-Net would split that patient's scans and call them held out.

    Args:
        patients: The patient of each case.
        strata: A group for some or all cases, such as their source. Each group is spread evenly over the folds.
        previous: Earlier assignments, which their patients keep. The first takes precedence; a later one is used only
            if it has as many folds as the result.
    """
    cases_of_patient = defaultdict(list)
    for case, patient in sorted(patients.items()):
        cases_of_patient[patient].append(case)
    if len(cases_of_patient) <= 1:
        return [{"train": sorted(patients), "val": sorted(patients)}] if patients else []

    def dealing_order(patient: str) -> tuple[str, int, bytes]:
        cases = cases_of_patient[patient]
        return strata.get(cases[0], ""), -len(cases), hashlib.sha256(patient.encode()).digest()

    folds = _restore_folds(patients, previous)

    def count_cases(fold: list[str]) -> int:
        return sum(len(cases_of_patient[patient]) for patient in fold)

    for patient in sorted(cases_of_patient.keys() - {patient for fold in folds for patient in fold}, key=dealing_order):
        min(folds, key=count_cases).append(patient)
    # Removing or merging patients can empty a fold, on which nnU-Net cannot validate.
    for fold in folds:
        if not fold:
            fold.append(max(folds, key=len).pop())
    validation_cases = [{case for patient in fold for case in cases_of_patient[patient]} for fold in folds]
    return [{"train": sorted(patients.keys() - cases), "val": sorted(cases)} for cases in validation_cases]


def _restore_folds(patients: Mapping[str, str], previous: Sequence[FoldAssignment]) -> list[list[str]]:
    """Returns, for each fold, the patients that an earlier assignment validates on there."""
    patient_of_case = {normalise_name(case): patient for case, patient in sorted(patients.items())}
    assignments = [assignment for assignment in previous if assignment.keys() & patient_of_case.keys()]
    fold_count = FOLDS
    if assignments:
        previous_count = max(assignments[0].values()) + 1
        previous_patients = {patient for case, patient in patient_of_case.items() if case in assignments[0]}
        # With more patients than folds, the number of folds was the user's choice and not forced by a lack of patients.
        if previous_count > FOLDS or len(previous_patients) > previous_count > 1:
            fold_count = previous_count
    folds: list[list[str]] = [[] for _ in range(min(fold_count, len(set(patients.values()))))]
    restored = set()
    for assignment in assignments:
        if assignment is assignments[0] or max(assignment.values()) + 1 == len(folds):
            for case, patient in patient_of_case.items():
                if patient not in restored and assignment.get(case, len(folds)) < len(folds):
                    folds[assignment[case]].append(patient)
                    restored.add(patient)
    return folds
