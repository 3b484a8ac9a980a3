"""A user's own scans: `images/`, `labels/`, and optionally `pet/` and `cases.csv`."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import cast

from nnunet_lungext.datasets.archives import is_archive
from nnunet_lungext.datasets.case_table import CASE_TABLE, CaseRow, read_case_table
from nnunet_lungext.datasets.cases import Collection, Conversion, Skipped
from nnunet_lungext.datasets.destination import open_destination
from nnunet_lungext.datasets.folder_case import ALTERNATIVES, FolderCase, FolderOptions
from nnunet_lungext.datasets.folder_listing import list_entries
from nnunet_lungext.datasets.ignored_tables import validate_other_tables
from nnunet_lungext.datasets.layout import Role
from nnunet_lungext.datasets.patients import hash_identifier, normalise_name
from nnunet_lungext.datasets.table_columns import normalise_word
from nnunet_lungext.datasets.writer import write_dataset
from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.imaging.values import checked_window
from nnunet_lungext.parallel import process_pool, run_jobs, usable_cores

_ARCHIVE_ERROR = "Its scan is an archive. Extract it into a directory of that name in images/."


def convert_folder(
    source: Path | str,
    *,
    dataset_id: int,
    name: str | None = None,
    window: Sequence[float] | None = None,
    labels: Sequence[str] | None = None,
    licence: str = "Not stated",
    citation: str = "Not stated",
    overwrite: bool = False,
) -> Conversion:
    """Converts a folder of scans and masks that are paired by name.

    Args:
        source: Holds `images/` and `labels/`, and optionally `pet/` (SUV) and `cases.csv` (`case`, `patient`, `role`).
            A case is a NIfTI, NRRD or MHA file, or a folder of DICOM files with a SEG or RTSTRUCT.
        dataset_id: The nnU-Net ID to write.
        name: The dataset's name; by default from the directory's, unless that names a patient or a case.
        window: The HU that 0 and 255 stand for in 8-bit scans, which are refused without it. Other scans are unchanged.
        labels: The names of the mask values 1, 2, ... For DICOM and Slicer masks they are the structures to
            take, and `"GTV|GTV-1"` takes whichever of the two a file has.
        licence: The terms of the data, for `dataset.json`.
        citation: What to cite for the data, for `dataset.json`.
        overwrite: Replaces a dataset of this ID.
    """
    source = Path(source)
    options = FolderOptions(source, checked_window(window), list(labels) if labels else None)
    label_names = _label_names(labels)
    with open_destination(dataset_id, name or None, overwrite=overwrite, sources=[source]) as destination:
        scans, masks, pets = list_entries(source)
        rows = read_case_table(source / CASE_TABLE, scans) if (source / CASE_TABLE).is_file() else {}
        default_roles = {case: Role.LABELLED if case in masks else None for case in scans}
        stated_rows = {case: rows.get(case, CaseRow()) for case in scans}
        validate_other_tables(
            source, {case: replace(row, role=row.role or default_roles[case]) for case, row in stated_rows.items()}
        )
        found = [
            FolderCase(case, scans.get(case), masks.get(case), pets.get(case), rows.get(case, CaseRow()), options)
            for case in sorted({*scans, *masks, *pets, *rows})
        ]
        # Parsing DICOM is pure Python, so threads would take turns.
        executor = process_pool if any(each.has_dicom for each in found) else ThreadPoolExecutor
        surveys = run_jobs(FolderCase.surveyed, found, description="Listing", workers=usable_cores(), executor=executor)
        found = sorted((cast(FolderCase, surveyed) for _, surveyed in surveys), key=lambda each: each.name)
        found = [
            replace(case, fault=_ARCHIVE_ERROR)
            if case.scan and is_archive(case.scan.name) and case.scan.is_file()
            else case
            for case in found
        ]
        _check_one_structure(found, labels)
        patients = _patients(found)
        hashes = _hash_patient_identifiers(found, patients)
        cases = [
            replace(case.for_writer(patients[case.name]), patient_hashes=hashes[case.name])
            for case in found
            if not case.fault
        ]
        if not name:
            destination = destination.replace_name(_derive_dataset_name(source, found))
        notes = []
        if (source / CASE_TABLE).is_file() and (unlisted := len(scans.keys() - rows.keys())):
            notes.append(f"{unlisted} scan(s) are not in {CASE_TABLE}. Those with a mask are labelled cases.")
        if renamed := sum(each.public_name != each.name for each in found):
            notes.append(
                f"{renamed} case(s) had a patient's name or ID and were renamed. {CASE_TABLE} gives their study."
            )
        if grouped := sum(not each.row.patient and patients[each.name] != each.public_name for each in found):
            notes.append(
                f"{grouped} case(s) joined another's patient by DICOM PatientID. {CASE_TABLE} can overrule it."
            )
        if _find_split_identities(found, patients):
            notes.append(f"{CASE_TABLE} gives different patients to cases with one DICOM PatientID. Check it.")
        collection = Collection(
            origins=["folder"],
            labels=label_names,
            licence=licence,
            citation=citation,
            cases=cases,
            largest_scan_voxels=max(each.voxels for each in found),
            skipped=[
                Skipped(case.public_name, case.fault, may_identify=_may_identify(case)) for case in found if case.fault
            ],
            options={"window": options.window, "labels": options.labels},
            notes=notes,
        )
        return write_dataset(destination, collection, executor=executor)


def _derive_dataset_name(source: Path, cases: Sequence[FolderCase]) -> str:
    """Returns the source directory's name in camel case, or `Folder` if it could identify a patient."""
    directory_name = source.resolve().name
    words = re.findall(r"[^\W_]+", directory_name)
    key = normalise_word(directory_name)
    name_keys = {normalise_word(name) for case in cases for name in (case.name, case.row.patient) if name}
    # Short names and small numbers occur in a directory's name by chance.
    contains_name = any(name in key for name in name_keys if len(name) > 4)
    # Doe_Jane may hold Doe_Jane_1961, whereas a prefix of several cases is the name of the study.
    is_part_of_name = len(words) > 1 and sum(key in normalise_word(case.name) for case in cases) == 1
    names_person = any(case.person and case.person.is_named_in(directory_name) for case in cases)
    if contains_name or is_part_of_name or names_person:
        return "Folder"
    return "".join(word[0].upper() + word[1:] for word in words) or "Folder"


def _may_identify(case: FolderCase) -> bool:
    """Returns whether a case is named after a directory or archive without a header to compare the name with."""
    entries = [entry for entry in (case.scan, case.mask, case.pet) if entry]
    return case.person is None and any(entry.is_dir() or is_archive(entry.name) for entry in entries)


def _get_identity(case: FolderCase) -> str:
    return normalise_name(case.person.identity) if case.person else ""


def _find_split_identities(cases: Sequence[FolderCase], patients: Mapping[str, str]) -> set[str]:
    """Returns the DICOM PatientIDs that the table assigns to several patients."""
    patients_of_identity = defaultdict(set)
    for case in cases:
        patients_of_identity[_get_identity(case)].add(normalise_name(patients[case.name]))
    return {identity for identity, names in patients_of_identity.items() if identity and len(names) > 1}


def _hash_patient_identifiers(cases: Sequence[FolderCase], patients: Mapping[str, str]) -> dict[str, list[str]]:
    """Returns, by case, the hashes of its PatientID and of a patient name that the table gave but is not written."""
    excluded = _find_split_identities(cases, patients)
    hashes = {}
    for case in cases:
        withheld_name = case.row.patient if case.row.patient != patients[case.name] else None
        identifiers = [name for name in (_get_identity(case), withheld_name) if name and name not in excluded]
        hashes[case.name] = [*case.row.patient_hashes, *map(hash_identifier, identifiers)]
    return hashes


def _label_names(labels: Sequence[str] | None) -> list[str] | None:
    if not labels:
        return None
    names = [label.split(ALTERNATIVES)[0] for label in labels]
    if isinstance(labels, str) or not all(names) or len({"background", *names}) <= len(names):
        raise UsageError(f"The labels must be a list of different names for 1, 2, ..., without background: {labels}.")
    if "ignore" in names[:-1] or names == ["ignore"]:
        raise UsageError("nnU-Net needs the label ignore to come last, after at least one other.")
    return names


def _check_one_structure(found: Sequence[FolderCase], labels: Sequence[str] | None) -> None:
    """Refuses to guess the target among structures: a file's only structure may well be the lung."""
    counts = Counter(name for each in found for name in each.structures)
    if not labels and (
        len({name.casefold() for name in counts}) > 1 or any(len(each.structures) > 1 for each in found)
    ):
        listed = ", ".join(f"{name!r} ({count})" for name, count in counts.most_common(30))
        raise LungextError(
            f"The masks hold several structures: {listed}. Choose with --labels NAME, or with "
            f"--labels 'NAME{ALTERNATIVES}OTHER' if the name differs between files."
        )


def _patients(found: Sequence[FolderCase]) -> dict[str, str]:
    """Returns each case's patient: from the table, else by the DICOM PatientID, else the case itself.

    A PatientID may be a hospital number or a name, so such a patient is named after their first case.
    """
    named = {each.row.patient for each in found if each.person and each.person.is_named_in(each.row.patient or "")}
    of_table: dict[str, str] = {}
    of_header: dict[str, str] = {}
    patients = {}
    for each in sorted(found, key=lambda each: each.row.patient is None):
        identity = _get_identity(each)
        if patient := each.row.patient:
            patients[each.name] = of_table.setdefault(patient, each.public_name) if patient in named else patient
        else:
            patients[each.name] = of_header.get(identity, each.public_name)
        if identity:
            of_header.setdefault(identity, patients[each.name])
    return patients
