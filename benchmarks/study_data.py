"""The datasets of `study.py`: the scans as given, with every mask, and with every mask corrupted."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from nnunet_lungext.datasets.case_table import CASE_TABLE, CaseRow, read_case_table
from nnunet_lungext.datasets.folder_listing import list_entries
from nnunet_lungext.datasets.layout import FIRST_CHANNEL, Role
from nnunet_lungext.imaging.values import with_voxels
from nnunet_lungext.imaging.volumes import read_volume, write_volume
from nnunet_lungext.spreadsheet import write_csv

AS_GIVEN, EVERY_LABEL, CORRUPTED = 1, 2, 3
# That of the noisy labels in RCTE's paper.
CORRUPTED_DICE = 0.87
_LARGEST_ERROR_MM = 8


def write_source(kind: int, data: Path, tuning: Path | None, target: Path) -> None:
    """Lays out a folder for `lungext convert folder`. Scans for tuning take the place of the test cases."""
    shutil.rmtree(target, ignore_errors=True)
    scans, masks, pets = list_entries(data)
    table = dict.fromkeys(scans, CaseRow()) | read_case_table(data / CASE_TABLE, scans)
    roles = {case: table[case].role or (Role.LABELLED if case in masks else Role.UNLABELLED) for case in scans}
    if tuning:
        tuning_scans, tuning_masks, _ = list_entries(tuning)
        roles = {case: role for case, role in roles.items() if role is not Role.TEST}
        if twins := roles.keys() & tuning_scans.keys():
            raise SystemExit(f"{min(twins)} is in both {data} and {tuning}. Tune on other patients' scans.")
        roles |= dict.fromkeys(tuning_scans, Role.TEST)
        scans, masks = scans | tuning_scans, masks | tuning_masks
    if kind != AS_GIVEN:
        roles |= {case: Role.LABELLED for case, role in roles.items() if role is Role.UNLABELLED and case in masks}
    spoiled = {case: masks[case] for case, role in roles.items() if role is Role.LABELLED and kind == CORRUPTED}
    for folder, files in {"images": scans, "labels": masks, "pet": pets}.items():
        (target / folder).mkdir(parents=True)
        for case in files.keys() & roles.keys() - (spoiled.keys() if folder == "labels" else set()):
            # Without any `_0000`, which only one of the two folders may have.
            name = case + files[case].name.removeprefix(case).removeprefix(FIRST_CHANNEL)
            (target / folder / name).symlink_to(files[case].resolve())
    if spoiled:
        write_corrupted(spoiled, target / "labels")
    patients = {case: row.patient for case, row in table.items()}
    rows = [{"case": case, "patient": patients.get(case) or case, "role": role.value} for case, role in roles.items()]
    write_csv(target / CASE_TABLE, ("case", "patient", "role"), rows)


class Outline:
    """A mask that is eroded or dilated, and then shifted, by amounts drawn from its case's name."""

    def __init__(self, case: str, path: Path) -> None:
        self.image = read_volume(path)
        whole, self.spacing = sitk.GetArrayFromImage(self.image), np.array(self.image.GetSpacing()[::-1])
        if whole.max() != 1:
            raise SystemExit(f"Only masks of one label can be corrupted, and {path} is none.")
        reach = np.ceil(4 * _LARGEST_ERROR_MM / self.spacing).astype(int)
        (box,) = ndimage.find_objects(whole)
        self.box = tuple(slice(max(0, side.start - far), side.stop + far) for side, far in zip(box, reach, strict=True))
        self.clean = whole[self.box] > 0
        outside, inside = (ndimage.distance_transform_edt(each, self.spacing) for each in (~self.clean, self.clean))
        self.distance = (outside - inside).astype(np.float32)
        random = np.random.default_rng(zlib.crc32(case.encode()))
        self.growth, self.shift = random.uniform(-1, 1), random.uniform(-1, 1, 3)

    def corrupted(self, error_mm: float) -> np.ndarray:
        moved = ndimage.shift(self.distance, self.shift * error_mm / 2 / self.spacing, order=1, mode="nearest")
        return moved < self.growth * error_mm

    def dice(self, error_mm: float) -> float:
        mask = self.corrupted(error_mm)
        return 2 * (mask & self.clean).sum() / (mask.sum() + self.clean.sum())


def write_corrupted(masks: dict[str, Path], folder: Path) -> None:
    """One size of error serves all masks. It is found by bisection, to give the mean Dice of the paper."""
    outlines = {case: Outline(case, path) for case, path in masks.items()}
    low, high = 0.0, float(_LARGEST_ERROR_MM)
    for _ in range(9):
        error = (low + high) / 2
        dice = np.mean([outline.dice(error) for outline in outlines.values()])
        low, high = (error, high) if dice > CORRUPTED_DICE else (low, error)
    print(f"Corrupted {len(masks)} masks by up to {error:.2f} mm, to a mean Dice of {dice:.3f}.")
    for case, outline in outlines.items():
        whole = np.zeros(outline.image.GetSize()[::-1], np.uint8)
        whole[outline.box] = outline.corrupted(error)
        write_volume(with_voxels(outline.image, whole), folder / f"{case}.nii.gz")
