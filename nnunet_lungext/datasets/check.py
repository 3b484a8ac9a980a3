"""Finds what would spoil a run on a raw dataset, before the run."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_lungext.datasets.check_splits import check_splits
from nnunet_lungext.datasets.check_volumes import check_header, check_label_positions
from nnunet_lungext.datasets.description import Description, read_description
from nnunet_lungext.datasets.findings import Finding
from nnunet_lungext.datasets.layout import (
    MASK_FOLDERS,
    PET_FOLDER,
    SCAN_FOLDERS,
    RawCase,
    Role,
    list_raw_cases,
    name_fault,
)
from nnunet_lungext.datasets.writer import BYTES_PER_VOXEL
from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.geometry import describe_grid, orientation, same_grid
from nnunet_lungext.imaging.values import checked_hu, checked_labels, checked_pet, label_counts, voxel_digest
from nnunet_lungext.imaging.volumes import read_volume, volume_ending, voxel_count
from nnunet_lungext.parallel import run_jobs, worker_count
from nnunet_lungext.paths import dataset_folder

_PLAUSIBLE_SPACING_MM = (0.05, 20)


@dataclass
class _Inspection:
    findings: list[Finding] = field(default_factory=list)
    digest: str | None = None
    orientation: str | None = None
    labels: Sequence[int] = ()

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except LungextError as error:
            self.findings.append(Finding(str(error)))


def check_dataset(dataset_id: int) -> list[Finding]:
    """Reads every file of a raw dataset, converted or made by hand, and returns what it finds; errors come first.

    Raises:
        LungextError: If there is no such dataset, or its `dataset.json` cannot be used.
    """
    folder = dataset_folder("nnUNet_raw", dataset_id)
    description = read_description(folder)
    cases = [case for case in list_raw_cases(folder) if case.scan.name.endswith(description.file_ending)]
    workers = worker_count(max((voxel_count(case.scan) for case in cases), default=0) * BYTES_PER_VOXEL)
    outcomes = dict(run_jobs(partial(_inspect, description), cases, description="Checking", workers=workers))
    inspections = {
        case: _Inspection([Finding(str(outcome))]) if isinstance(outcome := outcomes[case], LungextError) else outcome
        for case in cases
    }
    findings = [
        *_check_description(folder, description, inspections),
        *_check_names(folder, description, cases),
        *(finding for inspection in inspections.values() for finding in inspection.findings),
        *check_splits(folder, {case: inspection.digest for case, inspection in inspections.items()}),
    ]
    return sorted(findings, key=lambda finding: not finding.is_error)


def _inspect(description: Description, case: RawCase) -> _Inspection:
    """Checks a case's scan, mask and PET, each whether or not another is at fault."""
    scan = read_volume(case.scan, keep_nan=True)
    inspection = _Inspection(digest=voxel_digest(scan), orientation=orientation(scan))
    with inspection.noting_errors():
        inspection.findings.extend(_check_scan(description, case, scan))
    with inspection.noting_errors():
        inspection.findings.extend(_check_mask(description, case, scan, inspection))
    with inspection.noting_errors():
        if case.pet:
            pet = read_volume(case.pet)
            inspection.findings.extend(check_header(case.pet, pet, is_read_by_nnunet=False))
            checked_pet(pet, scan, str(case.pet))
    return inspection


def _check_scan(description: Description, case: RawCase, scan: sitk.Image) -> Iterator[Finding]:
    low, high = _PLAUSIBLE_SPACING_MM
    if not all(low <= step <= high for step in scan.GetSpacing()):
        yield Finding(f"{case.scan} has {describe_grid(scan)}, which is no CT's spacing. Mend its header.")
    for channel, modality in description.channel_names.items():
        path = case.scan.with_name(f"{case.name}_{channel:04d}{description.file_ending}")
        image = scan if channel == 0 else read_volume(path, keep_nan=True)
        yield from check_header(path, image)
        yield from _check_grid(path, image, scan)
        if modality.lower() == "ct":
            checked_hu(image, str(path))


def _check_mask(description: Description, case: RawCase, scan: sitk.Image, seen: _Inspection) -> Iterator[Finding]:
    if case.mask is None:
        if case.role is Role.LABELLED:
            yield Finding(f"{case.scan} has no mask in labelsTr. Add it, or move the scan to imagesUnlabeled.")
        return
    mask = read_volume(case.mask)
    yield from check_header(case.mask, mask)
    yield from _check_grid(case.mask, mask, scan)
    labels = checked_labels(mask, str(case.mask))
    seen.labels = list(label_counts(labels))
    if not np.array_equal(sitk.GetArrayViewFromImage(mask), sitk.GetArrayViewFromImage(labels)):
        yield Finding(f"{case.mask} holds values that are only nearly whole, which nnU-Net refuses. Save it as uint8.")
    if unknown := sorted(set(seen.labels) - description.label_values):
        yield Finding(f"{case.mask} holds the values {unknown}, which dataset.json does not name. Mend one of the two.")
    if not seen.labels:
        yield Finding(f"{case.mask} is empty. That is right only for a scan without a lesion.", is_error=False)
    if same_grid(labels, scan):
        values = [value for value in seen.labels if value != description.labels.get("ignore")]
        is_ct = description.channel_names.get(0, "").lower() == "ct"
        yield from check_label_positions(case.mask, labels, values, scan if is_ct else None)


def _check_grid(path: Path, image: sitk.Image, scan: sitk.Image) -> Iterator[Finding]:
    # nnU-Net's own test of the spacing is stricter than ours.
    if not same_grid(image, scan) or not np.allclose(image.GetSpacing(), scan.GetSpacing()):
        yield Finding(
            f"{path} ({describe_grid(image)}) is not stored on the grid of its scan ({describe_grid(scan)}). "
            "`lungext convert folder` mends this where only the voxel order, the extent or rounding differs."
        )


def _check_description(
    folder: Path, description: Description, inspections: Mapping[RawCase, _Inspection]
) -> Iterator[Finding]:
    path = folder / "dataset.json"
    labelled = [inspection for case, inspection in inspections.items() if case.role is Role.LABELLED]
    if not labelled:
        yield Finding(f"{folder / 'imagesTr'} holds no scan named CASE_0000{description.file_ending} to train on.")
    if description.num_training != len(labelled):
        yield Finding(f"{path} has numTraining {description.num_training}, but imagesTr has {len(labelled)}. Mend it.")
    values = description.label_values
    if description.labels.get("background") != 0 or values != set(range(len(values))):
        yield Finding(f"{path} needs the label background as 0, and the others from 1 on without a gap. Renumber them.")
    seen = {label for inspection in labelled for label in inspection.labels}
    if labelled and (
        absent := sorted(value for value in values - seen - {0} if value != description.labels.get("ignore"))
    ):
        yield Finding(f"No mask in labelsTr holds the values {absent}, so they cannot be learnt.", is_error=not seen)
    if description.channel_names.get(0, "").lower() != "ct":
        message = f"{path} does not name channel 0 CT, so nnU-Net will normalise each scan by itself. Name it CT."
        yield Finding(message, is_error=False)
    if not (description.reader or "").endswith("WithReorient"):
        orientations = sorted({inspection.orientation for inspection in inspections.values() if inspection.orientation})
        yield Finding(
            f"The scans are stored as {', '.join(orientations)}, and nnU-Net's default reader ignores orientation. Add "
            f'"overwrite_image_reader_writer": "SimpleITKIOWithReorient" to {path}.',
            is_error=len(orientations) > 1,
        )


def _check_names(folder: Path, description: Description, cases: Sequence[RawCase]) -> Iterator[Finding]:
    ending = description.file_ending
    expected = {path for case in cases for path in (case.mask, case.pet)}
    for case in cases:
        expected |= {case.scan.with_name(f"{case.name}_{channel:04d}{ending}") for channel in description.channel_names}
        if fault := name_fault(case.name):
            yield Finding(f"{fault} Rename {case.scan}.")
    for name in (*SCAN_FOLDERS.values(), *MASK_FOLDERS.values(), PET_FOLDER):
        for path in sorted(set((folder / name).glob("*")) - expected):
            if not path.name.startswith(".") and volume_ending(path.name):
                pattern = f"CASE_0000{ending}" if name in SCAN_FOLDERS.values() else f"CASE{ending}, after a scan"
                yield Finding(f"{path} belongs to no case. Name it {pattern}, or move it away.")
            elif name == SCAN_FOLDERS[Role.LABELLED] and path.name.endswith(ending):
                yield Finding(f"{path} is a hidden file that nnU-Net would take for a scan. Delete it.")
    for name, count in Counter(case.name for case in cases).items():
        if count > 1:
            yield Finding(f"The case {name} is in {count} of the image folders. Keep it in one.")
