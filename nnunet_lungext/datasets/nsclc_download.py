"""What the three NSCLC collections share: finding patients in a TCIA download, and the masks that people drew."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_lungext.datasets.cases import Case, Collection, Conversion, Skipped, Volumes
from nnunet_lungext.datasets.destination import open_destination
from nnunet_lungext.datasets.downloads import find_files, shortfall
from nnunet_lungext.datasets.layout import Role
from nnunet_lungext.datasets.writer import write_dataset
from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.dicom import DicomMask, DicomScan, MaskFile, Series, group_series, read_ct
from nnunet_lungext.parallel import process_pool

TCIA_CITATION = "Clark et al. 2013, doi:10.1007/s10278-013-9622-7"
AERTS_CITATION = "Aerts et al. 2014, doi:10.1038/ncomms5006"
# The Imaging Data Commons files the output of models under the same patients, with these series descriptions.
_MODEL_OUTPUT = re.compile(r"^AIMI|nnU-?Net", re.IGNORECASE)
_RADIOGENOMICS_ORIGINAL = re.compile(r"3D Slicer segmentation result|ePAD Generated DSO")
# Ground glass, the faintest tumour, lies around -650 HU, and healthy lung around -850 HU.
_LEAST_UPPER_QUARTILE_HU = -750
# A SEG and an RTSTRUCT of one outline differ only in the voxels on its edge.
_LEAST_DICE = 0.5

ReadMask = Callable[[MaskFile, DicomScan], DicomMask]


@dataclass(frozen=True)
class TciaCollection:
    """One collection.

    Attributes:
        converter: Its name in `lungext convert`.
        dataset_name: The end of the dataset's folder name.
        patient_ids: Matches its patient IDs, and nothing that could be a name.
        patients: How many the whole collection has.
        masks: How many of them have a mask.
    """

    converter: str
    dataset_name: str
    patient_ids: str
    patients: int
    masks: int
    licence: str
    citation: str


def convert_collection(
    collection: TciaCollection,
    source: Path | str,
    list_cases: Callable[[str, list[Series]], Sequence[Case | Skipped]],
    *,
    dataset_id: int,
    overwrite: bool,
    options: dict[str, object],
) -> Conversion:
    """Converts the cases that `list_cases` makes of each patient's ID and series."""
    with open_destination(dataset_id, collection.dataset_name, overwrite=overwrite, sources=[source]) as destination:
        patients: dict[str, list[Series]] = defaultdict(list)
        damaged: list[Skipped] = []
        for series in group_series(
            file.path for file in find_files(Path(source), destination.scratch, damaged=damaged)
        ):
            patients[series.patient_id].append(series)
        ours = [patient for patient in patients if re.fullmatch(collection.patient_ids, patient)]
        if not ours and damaged:
            raise LungextError(damaged[0].reason)
        if not ours:
            raise LungextError(
                f"{source} holds no DICOM files of {collection.converter}, whose patient IDs match "
                f"{collection.patient_ids}. Give the download's folder or archive; a .tcia manifest only lists it."
            )
        notes = shortfall(len(ours), collection.patients, "patients")
        if len(ours) < len(patients):
            notes.append(f"{len(patients) - len(ours)} patient(s) of other collections were passed over.")
        listed = [entry for patient in ours for entry in list_cases(patient, patients[patient])]
        cases = [entry for entry in listed if isinstance(entry, Case)]
        notes += shortfall(sum(case.role is Role.LABELLED for case in cases), collection.masks, "CTs with a mask")
        found = Collection(
            origins=[collection.converter],
            labels=["tumour"],
            licence=collection.licence,
            citation=f"{collection.citation}; {TCIA_CITATION}",
            cases=cases,
            largest_scan_voxels=512 * 512 * max(len(each.files) for patient in ours for each in patients[patient]),
            skipped=[*damaged, *(entry for entry in listed if isinstance(entry, Skipped))],
            options=options,
            notes=notes,
        )
        return write_dataset(destination, found, executor=process_pool)


def labelled_case(
    patient: str,
    series: Sequence[Series],
    *,
    target: str,
    holds_target: Callable[[MaskFile], bool],
    read_mask: ReadMask,
    mask_expected: bool,
) -> Case | Skipped:
    """Returns the case of a patient's newest SEG or, if that is absent or unusable, newest RTSTRUCT, and its CT.

    Args:
        patient: The ID, which is also the case's name.
        series: All the patient's series.
        target: What the mask must hold, for messages.
        holds_target: Whether a file does.
        read_mask: Reads it. Must be picklable.
        mask_expected: Whether a patient without such a file counts as failed.
    """
    masks, damaged = _original_masks(series)
    masks = sorted(filter(holds_target, masks), key=lambda mask: (mask.modality == "SEG", mask.date, mask.uid))
    if not masks and damaged:
        return Skipped(patient, damaged[0])
    if not masks:
        return Skipped(patient, f"The download has no original SEG or RTSTRUCT with {target}.", failed=mask_expected)
    best = masks[-1]
    scans = [each for each in series if each.modality == "CT"]
    scans = [each for each in scans if best.refers_to(each)] or [
        each for each in scans if each.axial_heights and best.shares_space_with(each)
    ]
    if len(scans) != 1:
        return Skipped(patient, f"{best} fits {len(scans)} of the CT series in the download. Download its own CT.")
    spare = [mask for mask in masks if mask.modality != best.modality][-1:]
    rivals = {mask.uid for mask in masks if mask.modality == best.modality}
    notes = [f"the newest of {len(rivals)} {best.modality} series was used"] if len(rivals) > 1 else []
    paths = [mask.path for mask in (best, *spare)]
    load = partial(_load, scans[0], paths, read_mask, [*damaged, *notes])
    files = [Path(path) for path in (*scans[0].files, *paths)]
    return Case(patient, patient, Role.LABELLED, load, files, f"{scans[0]}; {best}")


def _original_masks(series: Sequence[Series]) -> tuple[list[MaskFile], list[str]]:
    """Returns the SEGs and RTSTRUCTs that no model made, and a message for each that is damaged."""
    masks, damaged = [], []
    for each in series:
        if each.modality not in ("SEG", "RTSTRUCT") or _MODEL_OUTPUT.search(each.description):
            continue
        for path in each.files:
            try:
                mask = MaskFile(path, str(each))
            except LungextError as error:
                damaged.append(str(error))
                continue
            if not mask.automatic or _RADIOGENOMICS_ORIGINAL.match(each.description):
                masks.append(mask)
    return masks, damaged


def _load(series: Series, mask_paths: Sequence[Path | str], read_mask: ReadMask, notes: Sequence[str]) -> Volumes:
    scan = read_ct(series)
    usable, failures = [], []
    for path in mask_paths:
        file = MaskFile(path)
        try:
            mask = read_mask(file, scan)
            _check_on_tissue(mask, scan, file)
        except LungextError as error:
            failures.append(str(error))
        else:
            usable.append((str(file), mask))
    if not usable:
        raise LungextError(" ".join(failures))
    (name, mask), *others = usable
    for other_name, other in others:
        if (dice := _dice(mask, other)) < _LEAST_DICE:
            raise LungextError(
                f"{name} and {other_name} should show one tumour, but agree at only Dice {dice:.2f}. "
                "Look at both in a viewer, and delete the wrong one."
            )
    failed = [f"the mask is from {name} alone: {failure}" for failure in failures]
    return Volumes(scan.image, mask.image, notes=[*scan.notes, *mask.notes, *notes, *failed])


def _dice(*masks: DicomMask) -> float:
    first, second = (sitk.GetArrayViewFromImage(mask.image).view(bool) for mask in masks)
    return 2 * np.count_nonzero(second[first]) / (np.count_nonzero(first) + np.count_nonzero(second))


def _check_on_tissue(mask: DicomMask, scan: DicomScan, file: MaskFile) -> None:
    """Catches a file whose positions contradict its pixels, which no header shows."""
    inside = sitk.GetArrayViewFromImage(scan.image)[sitk.GetArrayViewFromImage(mask.image).view(bool)]
    upper_quartile = np.percentile(inside, 75)
    if upper_quartile < _LEAST_UPPER_QUARTILE_HU:
        raise LungextError(
            f"The tumour of {file} lies in air or healthy lung: three quarters of it are below {upper_quartile:.0f} "
            "HU. Its frames are probably misplaced; look at it in a viewer."
        )
