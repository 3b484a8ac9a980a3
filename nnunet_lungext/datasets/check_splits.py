"""Finds patients and scans on both sides of a split, and folds that do not fit the cases."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from nnunet_lungext.datasets.case_table import CASE_TABLE, CaseRow
from nnunet_lungext.datasets.findings import Finding
from nnunet_lungext.datasets.folds import FOLDS, SPLITS_FILE, Fold, read_folds
from nnunet_lungext.datasets.layout import SCAN_FOLDERS, RawCase, Role
from nnunet_lungext.datasets.patients import merge_patients
from nnunet_lungext.datasets.raw_table import read_raw_table
from nnunet_lungext.errors import LungextError
from nnunet_lungext.paths import nnunet_root


def check_splits(folder: Path, digests: Mapping[RawCase, str | None]) -> Iterator[Finding]:
    """Yields the findings on a raw dataset's test set and folds. A digest is None if the scan cannot be read."""
    try:
        table = read_raw_table(folder)
    except LungextError as error:
        table = {}
        yield Finding(str(error))
    rows = {case.name: table.get(case.name, CaseRow()) for case in digests}
    stated = merge_patients({name: row.patient or name for name, row in rows.items()}, {})
    digest_of = {case.name: digest or case.name for case, digest in digests.items()}
    patients = merge_patients(stated, {name: [digest] for name, digest in digest_of.items()})
    names = {role: {case.name for case in digests if case.role is role} for role in Role}

    for name in sorted(names[Role.LABELLED]):
        if (role := rows[name].role) in (Role.TEST, Role.UNLABELLED) and name not in names[role]:
            yield Finding(
                f"{name} is {role} in {CASE_TABLE}, but is in imagesTr, on which nnU-Net trains. Move it to "
                f"{SCAN_FOLDERS[role]}, or correct its role."
            )
    first_with_digest: dict[str, str] = {}
    for case in digests:
        first = first_with_digest.setdefault(digest_of[case.name], case.name)
        if first != case.name:
            yield Finding(
                f"{first} and {case.name} are the same scan. Remove one, or give them one patient in {CASE_TABLE}.",
                is_error=stated[first] != stated[case.name],
            )
    for labelled, test in _shared(patients, names[Role.LABELLED], names[Role.TEST]):
        yield Finding(f"The labelled case {labelled} and the test case {test} are one patient. Give them one role.")
    for unlabelled, test in _shared(patients, names[Role.UNLABELLED], names[Role.TEST]):
        if stated[unlabelled] == stated[test]:
            yield Finding(
                f"The unlabelled case {unlabelled} will not be used: its patient is {test}'s.", is_error=False
            )

    preprocessed = None
    # A raw dataset can be checked before the other variables are set.
    with suppress(LungextError):
        preprocessed = nnunet_root("nnUNet_preprocessed") / folder.name
    files = [path / SPLITS_FILE for path in (folder, preprocessed) if path and (path / SPLITS_FILE).is_file()]
    labelled_patients = {name: patients[name] for name in names[Role.LABELLED]}
    yield from _check_fold_files(folder, files, labelled_patients)
    if preprocessed:
        yield from _check_freshness(preprocessed, [case for case in digests if case.role is Role.LABELLED])


def _shared(patients: Mapping[str, str], first: Collection[str], second: Collection[str]) -> list[tuple[str, str]]:
    """Returns a pair of cases for each patient who has one in both groups."""
    firsts, seconds = ({patients[case]: case for case in sorted(group, reverse=True)} for group in (first, second))
    return [(firsts[patient], seconds[patient]) for patient in sorted(firsts.keys() & seconds.keys())]


def _check_fold_files(folder: Path, files: list[Path], patients: Mapping[str, str]) -> Iterator[Finding]:
    if not files and patients and len(set(patients.values())) < max(FOLDS, len(patients)):
        yield Finding(
            f"{folder} has no {SPLITS_FILE}, and nnU-Net's own folds need {FOLDS} cases and ignore patients. "
            "`lungext join -d NEW_ID --labelled ID` writes a copy with folds by patient."
        )
    read: list[list[Fold]] = []
    for path in files:
        try:
            read.append(read_folds(path))
        except LungextError as error:
            yield Finding(str(error))
            continue
        if read[-1] not in read[:-1]:
            yield from _check_folds(path, read[-1], patients)
    if len(read) == 2 and read[1][: len(read[0])] != read[0]:
        yield Finding(f"{files[0]} and {files[1]} differ. Training uses the second, and planning fails. Delete one.")


def _check_folds(path: Path, folds: list[Fold], patients: Mapping[str, str]) -> Iterator[Finding]:
    used = {case for fold in folds for case in fold.train | fold.val}
    if unknown := sorted(used - patients.keys()):
        yield Finding(f"{path} names cases that are not in imagesTr: {', '.join(unknown)}. Write the folds again.")
    if unused := sorted(patients.keys() - used):
        yield Finding(f"No fold of {path} uses {', '.join(unused)}.", is_error=False)
    if len(set(patients.values())) == 1:
        yield Finding("There is one labelled patient, so validation scores are training scores.", is_error=False)
        return
    for number, fold in enumerate(folds):
        if not fold.train or not fold.val:
            yield Finding(f"Fold {number} of {path} has no training or no validation case. Write the folds again.")
        for train, val in _shared(patients, fold.train & patients.keys(), fold.val & patients.keys()):
            yield Finding(
                f"Fold {number} of {path} trains on {train} and validates on {val}, which are one patient. "
                "Put them on one side."
            )


def _check_freshness(preprocessed: Path, labelled: Collection[RawCase]) -> Iterator[Finding]:
    """Compares the cases with the copies of their masks that nnU-Net makes when it preprocesses."""
    copies = {path.name for path in (preprocessed / "gt_segmentations").glob("*")}
    remedy = "Delete it, and run nnUNetv2_plan_and_preprocess again."
    if copies and copies != {case.mask.name for case in labelled if case.mask}:
        yield Finding(f"{preprocessed} was made from other cases than imagesTr holds now. {remedy}")
    elif copies:
        written = max(path.stat().st_mtime for path in preprocessed.glob("*/*"))
        changed = [
            path for case in labelled for path in (case.scan, case.mask) if path and path.stat().st_mtime > written
        ]
        if changed:
            # Only a warning, since copying a dataset also renews its dates.
            yield Finding(f"{changed[0]} is newer than {preprocessed}. If it has changed: {remedy}", is_error=False)
