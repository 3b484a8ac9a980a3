"""Joins raw datasets into a new one."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from nnunet_lungext.datasets.cases import Case, Collection, Conversion, Skipped, Volumes
from nnunet_lungext.datasets.description import Description, read_description
from nnunet_lungext.datasets.destination import open_destination
from nnunet_lungext.datasets.folds import FoldAssignment, read_fold_assignment
from nnunet_lungext.datasets.laterality import has_lateral_labels
from nnunet_lungext.datasets.layout import RawCase, Role, list_raw_cases
from nnunet_lungext.datasets.patients import hash_identifier, merge_patients, normalise_name
from nnunet_lungext.datasets.raw_table import read_raw_table
from nnunet_lungext.datasets.writer import STRATUM_COLUMN, write_dataset
from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.imaging.volumes import read_volume, voxel_count
from nnunet_lungext.paths import dataset_folder, nnunet_root

# By the use of a source: the new role of its cases of each role. Other cases are left out.
_NEW_ROLES = {
    Role.LABELLED: {role: role for role in Role},
    Role.UNLABELLED: {Role.LABELLED: Role.UNLABELLED, Role.UNLABELLED: Role.UNLABELLED},
    Role.TEST: {Role.LABELLED: Role.TEST, Role.TEST: Role.TEST},
}
# The same people under different names.
_OVERLAPPING_ORIGINS = {"msd-lung", "nsclc-radiogenomics"}


@dataclass(frozen=True)
class _Source:
    dataset_id: int
    use: Role
    folder: Path
    description: Description

    @property
    def public_name(self) -> str:
        """Identifies the source in the new dataset. Its directory name may contain a patient's name."""
        return f"Dataset{self.dataset_id:03d}"


def join_datasets(
    *,
    dataset_id: int,
    labelled: Sequence[int],
    unlabelled: Sequence[int] = (),
    test: Sequence[int] = (),
    name: str = "Joined",
    allow_overlap: bool = False,
    overwrite: bool = False,
) -> Conversion:
    """Writes a new dataset from raw datasets, which stay as they are.

    Patients with the same name in any letter case, the same DICOM PatientID or an identical scan are one patient.
    Labelled cases keep their validation folds where possible.

    Args:
        dataset_id: The nnU-Net ID to write.
        labelled: The IDs of the sources to train on. Their cases keep their roles.
        unlabelled: Sources whose labelled and unlabelled cases join the unlabelled pool.
        test: Sources whose cases with a mask become test cases.
        name: The new dataset's name.
        allow_overlap: Joins MSD Task06 with NSCLC-Radiogenomics, as the connected U-Net's paper does, though they
            share patients. Scores on either are then too high.
        overwrite: Replaces a dataset of this ID.
    """
    uses = [(source_id, use) for use, ids in zip(Role, (labelled, unlabelled, test), strict=True) for source_id in ids]
    ids = [dataset_id, *labelled, *unlabelled, *test]
    if not labelled or len(set(ids)) < len(ids):
        raise UsageError("Give at least one labelled source, each source once, and a new ID for the result.")
    sources = [_read_source(source_id, use) for source_id, use in uses]
    origins = [origin for source in sources for origin in source.description.origins]
    labels, notes = _joint_labels([source for source in sources if source.use is not Role.UNLABELLED])
    if set(origins) >= _OVERLAPPING_ORIGINS:
        overlap = (
            "MSD Task06 is drawn from NSCLC-Radiogenomics under other names, so their patients cannot be kept on one "
            "side of a split, and scores on either would be too high."
        )
        if not allow_overlap:
            raise LungextError(
                f"{overlap} Join only one of the two or, to repeat a published test, add --allow-overlap."
            )
        notes.append(overlap)
    with open_destination(
        dataset_id, name, overwrite=overwrite, sources=[source.folder for source in sources]
    ) as destination:
        cases, skipped, source_folds = _list_cases(sources)
        collection = Collection(
            origins=sorted(set(origins)),
            labels=labels,
            licence=" | ".join(f"{source.public_name}: {source.description.licence}" for source in sources),
            citation=" | ".join(f"{source.public_name}: {source.description.citation}" for source in sources),
            cases=_link_patients(cases),
            largest_scan_voxels=max((voxel_count(case.files[0]) for case in cases), default=0),
            skipped=skipped,
            options={source.public_name: source.use.value for source in sources},
            notes=notes,
            source_folds=source_folds,
        )
        return write_dataset(destination, collection)


def _read_source(dataset_id: int, use: Role) -> _Source:
    folder = dataset_folder("nnUNet_raw", dataset_id)
    description = read_description(folder)
    if len(description.channel_names) != 1:
        raise LungextError(f"{folder} has {len(description.channel_names)} channels. Only CT alone can be joined.")
    return _Source(dataset_id, use, folder, description)


def _joint_labels(sources: Sequence[_Source]) -> tuple[list[str], list[str]]:
    """Returns the names of the labels 1, 2, ..., and a note if they had to be renamed."""
    names_of_source = {}
    for source in sources:
        name_of_value = {value: name for name, value in source.description.labels.items() if isinstance(value, int)}
        if sorted(name_of_value) != list(range(len(source.description.labels))):
            raise LungextError(f"{source.folder} has regions, or gaps between its labels. Such cannot be joined.")
        names_of_source[source.public_name] = tuple(name_of_value[value] for value in range(1, len(name_of_value)))
    distinct = set(names_of_source.values())
    if len(distinct) == 1:
        return list(distinct.pop()), []
    listed = "; ".join(f"{folder}: {', '.join(names)}" for folder, names in names_of_source.items())
    if all(len(names) == 1 and not has_lateral_labels(dict.fromkeys(names)) for names in distinct):
        return ["lesion"], [f"One label, lesion, stands for those of the sources ({listed})."]
    raise LungextError(f"The labels of the sources differ ({listed}). Convert them with the same labels.")


def _list_cases(sources: Sequence[_Source]) -> tuple[list[Case], list[Skipped], list[FoldAssignment]]:
    """Returns the cases, those that are excluded, and each source's folds under the cases' new names."""
    tables = {source.dataset_id: read_raw_table(source.folder) for source in sources}
    listed = [
        (source, replace(raw, role=tables[source.dataset_id][raw.name].role or raw.role))
        for source in sources
        for raw in list_raw_cases(source.folder)
    ]
    old_folds = {source.dataset_id: _read_source_folds(source) for source in sources if source.use is Role.LABELLED}
    new_folds: dict[int, dict[str, int]] = {dataset_id: {} for dataset_id in old_folds}
    counts = Counter(raw.name.casefold() for _, raw in listed)
    cases, skipped = [], []
    for source, raw in listed:
        name = raw.name if counts[raw.name.casefold()] == 1 else f"d{source.dataset_id:03d}_{raw.name}"
        role = _NEW_ROLES[source.use].get(raw.role)
        if role is None:
            reason = f"Its role in {source.public_name} is {raw.role}, and that was joined as {source.use}."
            skipped.append(Skipped(name, reason, failed=False))
            continue
        if source.use is Role.TEST and raw.mask is None:
            skipped.append(Skipped(name, "It has no mask to test against.", failed=raw.role is Role.LABELLED))
            continue
        if (fold_index := old_folds.get(source.dataset_id, {}).get(normalise_name(raw.name))) is not None:
            new_folds[source.dataset_id][normalise_name(name)] = fold_index
        row = tables[source.dataset_id][raw.name]
        files = [path for path in (raw.scan, raw.mask, raw.pet) if path]
        load = partial(_load, source, raw, with_mask=role is not Role.UNLABELLED)
        origin = f"{source.public_name}/{raw.scan.relative_to(source.folder).as_posix()}"
        columns = {STRATUM_COLUMN: source.public_name}
        cases.append(Case(name, row.patient or raw.name, role, load, files, origin, columns, row.patient_hashes))
    return cases, skipped, list(new_folds.values())


def _read_source_folds(source: _Source) -> FoldAssignment:
    # Training uses the preprocessed copy, which users may have edited.
    preprocessed = [nnunet_root("nnUNet_preprocessed")] if os.environ.get("nnUNet_preprocessed") else []
    return read_fold_assignment([*(root / source.folder.name for root in preprocessed), source.folder])


def _link_patients(cases: Sequence[Case]) -> list[Case]:
    """Returns the cases with one patient name for all that have an identifier in common."""
    if not any(case.patient_hashes for case in cases):
        return list(cases)
    # One source's patient name may be another's PatientID.
    hashes = {case.name: [*case.patient_hashes, hash_identifier(case.patient)] for case in cases}
    patients = merge_patients({case.name: case.patient for case in cases}, hashes)
    return [
        case
        if patients[case.name] == case.patient
        else replace(case, patient=patients[case.name], patient_hashes=hashes[case.name])
        for case in cases
    ]


def _load(source: _Source, raw: RawCase, *, with_mask: bool) -> Volumes:
    try:
        mask = read_volume(raw.mask) if raw.mask and with_mask else None
        return Volumes(read_volume(raw.scan, keep_nan=True), mask, read_volume(raw.pet) if raw.pet else None)
    except LungextError as error:
        # The message is written to skipped.csv.
        raise LungextError(str(error).replace(str(source.folder), source.public_name)) from error
