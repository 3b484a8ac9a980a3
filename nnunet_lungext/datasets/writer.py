"""The one writer of nnU-Net's raw format, which every converter uses.

Example:
    >>> with open_destination(506, "MSDLung", overwrite=False, sources=[source]) as destination:  # doctest: +SKIP
    ...     conversion = write_dataset(destination, Collection(...))
"""

import re
import shutil
from collections import ChainMap, Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import cast

from nnunet_lungext.datasets.case_table import CASE_TABLE
from nnunet_lungext.datasets.cases import Case, Collection, Conversion, Skipped, StopConversion
from nnunet_lungext.datasets.contact_sheet import write_contact_sheets
from nnunet_lungext.datasets.destination import Destination
from nnunet_lungext.datasets.folds import FOLDS, SPLITS_FILE, FoldAssignment, patient_folds
from nnunet_lungext.datasets.laterality import has_lateral_labels
from nnunet_lungext.datasets.layout import FILE_ENDING, MASK_FOLDERS, SCAN_FOLDERS, Role, name_fault
from nnunet_lungext.datasets.patients import HASH_COLUMN, hash_identifier, merge_patients, normalise_name
from nnunet_lungext.datasets.staging import StagedCase, stage_case
from nnunet_lungext.errors import LungextError, name_some
from nnunet_lungext.files import write_json
from nnunet_lungext.parallel import run_jobs, worker_count
from nnunet_lungext.spreadsheet import write_csv

# A float32 scan and mask as read, their converted copies, and a temporary file that may be in memory.
BYTES_PER_VOXEL = 20
# The column of `cases.csv` by which folds are balanced, if a converter gives it.
STRATUM_COLUMN = "subset"
_MIRRORING_NOTE = (
    "The labels distinguish left from right, so this package's trainers train and predict without left-right "
    "mirroring; the setting mirror_axes overrides that. nnU-Net's own nnUNetTrainer does mirror, and may confuse the "
    "left lung with the right: use nnUNetTrainerNoMirroring instead."
)


def write_dataset(
    destination: Destination, collection: Collection, *, executor: Callable[[int], Executor] = ThreadPoolExecutor
) -> Conversion:
    """Converts the cases in parallel, and writes the dataset with its folds, tables and contact sheets.

    A case that fails is skipped. The dataset appears only once it is whole, and an interrupted run is resumed.

    Args:
        destination: From `open_destination`.
        collection: The cases and what is known about them.
        executor: A process pool suits a `load` that spends its time in Python. Each case must then be picklable.

    Raises:
        LungextError: If no usable dataset would result. Nothing has then been replaced.
    """
    _check_listing(collection)
    destination.validate_sources([path for case in collection.cases for path in case.files], allow_staged=True)
    replaced_folds = destination.read_previous_folds() if collection.keep_folds else {}
    staged, failed = _stage_all(destination, collection, executor)
    cases = sorted((case for case in collection.cases if case.name in staged), key=_listing_order)
    digests = {name: [staged_case.digest] for name, staged_case in staged.items()}
    patients = merge_patients({case.name: case.patient for case in cases}, digests)
    # These are only printed: dataset.json is copied into every model, so its notes must not name a case.
    case_notes = []
    if merged := [case.name for case in cases if _is_renamed(case, patients)]:
        case_notes.append(f"Patients with identical scans were taken as one, which changed {name_some(merged)}.")
    leaks = _test_leaks(cases, patients)
    failed += [
        Skipped(case, f"By an identical scan, its patient is that of the test case {leaks[case]}.") for case in leaks
    ]
    cases = [case for case in cases if case.name not in leaks]
    skipped = sorted([*collection.skipped, *failed], key=lambda skip: skip.case)
    _check_usable(cases, skipped)

    names = {role: [case.name for case in cases if case.role is role] for role in Role}
    labels = collection.labels or _number_labels(cases, staged)
    folds = patient_folds(
        {name: patients[name] for name in names[Role.LABELLED]},
        {case.name: case.columns.get(STRATUM_COLUMN, "") for case in cases},
        [replaced_folds, *collection.source_folds],
    )
    notes = [*collection.notes, *_fold_notes(len(folds))]
    if has_lateral_labels(dict.fromkeys(labels)):
        notes.append(_MIRRORING_NOTE)
    if moved := _list_moved_cases(folds, [replaced_folds, *collection.source_folds]):
        case_notes.append(f"The validation fold of {name_some(moved)} had to change. Do not reuse earlier weights.")
    if empty := [case.name for case in cases if staged[case.name].mask_ml is not None and not staged[case.name].labels]:
        case_notes.append(f"The mask is empty in {name_some(empty)}.")
    if noted := [case.name for case in cases if staged[case.name].notes]:
        case_notes.append(f"{CASE_TABLE} has notes on {name_some(noted)}.")

    built = destination.scratch / "dataset"
    shutil.rmtree(built, ignore_errors=True)
    built.mkdir()
    write_contact_sheets([staged[case.name].tile for case in cases], built / "contact_sheets")
    _write_tables(built, cases, patients, staged, skipped)
    if folds:
        write_json(built / SPLITS_FILE, folds)
    write_json(built / "dataset.json", _description(destination, collection, labels, len(names[Role.LABELLED]), notes))
    _move_volumes(built, [staged[case.name] for case in cases])
    notes += case_notes + destination.publish(built)
    return Conversion(
        destination.folder, names[Role.LABELLED], names[Role.UNLABELLED], names[Role.TEST], len(folds), skipped, notes
    )


def _check_listing(collection: Collection) -> None:
    """Refuses, before any scan is read, what the list of cases already shows to be wrong."""
    _check_usable(collection.cases, collection.skipped)
    # Letter case is ignored, since the disks of macOS and Windows ignore it.
    counts = Counter(case.name.casefold() for case in collection.cases)
    for case in collection.cases:
        if counts[case.name.casefold()] > 1:
            raise LungextError(f"Two cases are named {case.name}; one is from {case.source}. Rename one.")
        if fault := name_fault(case.name):
            raise LungextError(f"{fault} Rename {case.source}.")
    patients = merge_patients({case.name: case.patient for case in collection.cases}, {})
    for labelled, test in _test_leaks(collection.cases, patients).items():
        raise LungextError(
            f"Patient {patients[test]} has the labelled case {labelled} and the test case {test}, so the test would "
            f"not be fair. In {CASE_TABLE}, give both one role or, if they are two people, two patient names "
            f"and no common value in {HASH_COLUMN}, if there is such a column."
        )


def _check_usable(cases: Sequence[Case], skipped: Sequence[Skipped]) -> None:
    failed = [skip for skip in skipped if skip.failed]
    if cases and (not failed or any(case.role is Role.LABELLED for case in cases)):
        return
    reasons = "".join(f"\n  {skip.case}: {skip.reason}" for skip in (failed or skipped)[:5])
    raise LungextError(
        f"No {'labelled ' if cases else ''}case could be converted, so no dataset was written. "
        f"Skipped: {len(failed or skipped)}.{reasons}"
    )


def _test_leaks(cases: Sequence[Case], patients: Mapping[str, str]) -> dict[str, str]:
    """Returns each labelled case whose patient has a test case, with that test case."""
    tested = {patients[case.name]: case.name for case in cases if case.role is Role.TEST}
    labelled = [case.name for case in cases if case.role is Role.LABELLED]
    return {name: tested[patients[name]] for name in labelled if patients[name] in tested}


def _is_renamed(case: Case, patients: Mapping[str, str]) -> bool:
    return normalise_name(patients[case.name]) != normalise_name(case.patient)


def _list_moved_cases(folds: Sequence[Mapping[str, Sequence[str]]], previous: Sequence[FoldAssignment]) -> list[str]:
    """Returns the cases that are validated in another fold than in the first earlier assignment that has them."""
    previous_index = ChainMap(*map(dict, previous))
    return sorted(
        case
        for index, fold in enumerate(folds)
        for case in fold["val"]
        if previous_index.get(normalise_name(case), index) != index
    )


def _listing_order(case: Case) -> tuple[int, str]:
    return list(SCAN_FOLDERS).index(case.role), case.name


def _stage_all(
    destination: Destination, collection: Collection, executor: Callable[[int], Executor]
) -> tuple[dict[str, StagedCase], list[Skipped]]:
    job = partial(
        stage_case, parent=destination.scratch / "cases", labels=collection.labels, options=collection.options
    )
    workers = worker_count(collection.largest_scan_voxels * BYTES_PER_VOXEL)
    staged, failed = {}, []
    cases = sorted(collection.cases, key=_listing_order)
    if min(workers, len(cases)) == 1:
        # A single worker gains nothing from a process of its own.
        executor = ThreadPoolExecutor
    outcomes = run_jobs(job, cases, description="Converting", workers=workers, executor=executor)
    # Closing waits for the running jobs, which would otherwise write on while their folder is being deleted.
    with closing(cast(Generator, outcomes)):
        for case, outcome in outcomes:
            if isinstance(outcome, StopConversion):
                raise outcome
            if isinstance(outcome, LungextError):
                failed.append(Skipped(case.name, str(outcome)))
            else:
                staged[case.name] = outcome
    return staged, failed


def _number_labels(cases: Sequence[Case], staged: Mapping[str, StagedCase]) -> list[str]:
    case_of_label = {label: case.name for case in cases for label in staged[case.name].labels}
    highest = max(case_of_label, default=1)
    if highest == 1:
        return ["lesion"]
    if len(case_of_label) < highest:
        raise LungextError(
            f"The masks hold the values {', '.join(map(str, sorted(case_of_label)))} ({highest} is in "
            f"{case_of_label[highest]}), but nnU-Net needs 1, 2, 3, ... without a gap. Renumber them."
        )
    return [f"label_{value}" for value in range(1, highest + 1)]


def _fold_notes(folds: int) -> list[str]:
    if folds == 0:
        return [
            "There is no labelled case, so this dataset cannot be trained on. It can be a source for `lungext join`."
        ]
    if folds == 1:
        return [
            "One labelled patient cannot be split. Train fold all (or 0, which is the same): it validates on its own "
            "training scans, so judge the model on test cases only."
        ]
    if folds < FOLDS:
        return [f"With {folds} labelled patients there are only the folds 0 to {folds - 1}. Train no other."]
    return []


def _write_tables(
    built: Path,
    cases: Sequence[Case],
    patients: Mapping[str, str],
    staged: Mapping[str, StagedCase],
    skipped: Sequence[Skipped],
) -> None:
    # A patient who was merged into another must still be recognised under the former name when datasets are joined.
    hashes = {
        case.name: {*case.patient_hashes, *([hash_identifier(case.patient)] if _is_renamed(case, patients) else [])}
        for case in cases
    }
    rows = [
        {
            **case.columns,
            HASH_COLUMN: " ".join(sorted(hashes[case.name])),
            "case": case.name,
            "patient": patients[case.name],
            "role": case.role.value,
            "source": case.source,
            "mask_ml": staged[case.name].mask_ml,
            "notes": "; ".join(staged[case.name].notes),
        }
        for case in cases
    ]
    further = [column for case in cases for column in case.columns]
    further += [HASH_COLUMN] if any(hashes.values()) else []
    columns = dict.fromkeys(["case", "patient", "role", "source", "mask_ml", *further, "notes"])
    write_csv(built / CASE_TABLE, list(columns), rows)
    write_csv(built / "skipped.csv", ["case", "failed", "reason"], map(_build_skipped_row, skipped))


def _build_skipped_row(skipped: Skipped) -> dict[str, object]:
    name = "(name withheld)" if skipped.may_identify else skipped.case
    reason = re.sub(rf"(?<![^\W_]){re.escape(skipped.case)}(?![^\W_])", lambda _: name, skipped.reason)
    return {"case": name, "failed": skipped.failed, "reason": reason}


def _description(
    destination: Destination, collection: Collection, labels: Sequence[str], labelled: int, notes: Sequence[str]
) -> dict[str, object]:
    return {
        "name": destination.folder.name,
        "channel_names": {"0": "CT"},
        "labels": {name: value for value, name in enumerate(["background", *labels])},
        "numTraining": labelled,
        "file_ending": FILE_ENDING,
        # nnU-Net's default reader ignores orientation, so a model would fail on a scan that is stored another way.
        "overwrite_image_reader_writer": "SimpleITKIOWithReorient",
        "licence": collection.licence,
        "citation": collection.citation,
        "lungext": {
            "version": version("nnunet_lungext"),
            "origins": list(collection.origins),
            "options": dict(collection.options),
            "notes": list(notes),
        },
    }


def _move_volumes(built: Path, staged: Sequence[StagedCase]) -> None:
    for folder in (SCAN_FOLDERS[Role.LABELLED], MASK_FOLDERS[Role.LABELLED]):
        (built / folder).mkdir()
    for case in staged:
        for name, place in case.places.items():
            (built / place).parent.mkdir(exist_ok=True)
            case.file(name).rename(built / place)
