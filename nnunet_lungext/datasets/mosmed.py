"""MosMedData: 1110 chest CTs of COVID-19, 50 of them with masks."""

import bisect
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from nnunet_lungext.datasets.cases import Collection, Conversion, Skipped
from nnunet_lungext.datasets.destination import open_destination
from nnunet_lungext.datasets.downloads import SourceFile, download_case, find_files, masks_without_scan, shortfall
from nnunet_lungext.datasets.layout import Role
from nnunet_lungext.datasets.writer import write_dataset
from nnunet_lungext.errors import LungextError

DATASET_ID = 501
_FILE_NAME = re.compile(r"(?P<case>study_(?P<number>\d{4}))(?P<mask>_mask)?\.nii(\.gz)?")
_LAST_NUMBER_OF_GRADE = (254, 938, 1063, 1108)
# Every fifth of the labelled studies 0255 to 0304. Five folds of the other 40 then have 32 and 8 cases each.
_PAPER_TEST_CASES = frozenset(f"study_{number:04d}" for number in range(259, 305, 5))


def convert_mosmed(
    source: Path | str,
    *,
    dataset_id: int = DATASET_ID,
    include_normal: bool = False,
    paper_split: bool = False,
    overwrite: bool = False,
) -> Conversion:
    """Converts MosMedData. Scans with a mask are labelled; the others of grades CT-1 to CT-4 are the unlabelled pool.

    Args:
        source: The download as a folder or an archive, from mosmed.ai or Kaggle.
        dataset_id: The nnU-Net ID to write.
        include_normal: Adds the 254 normal scans (CT-0) to the unlabelled pool.
        paper_split: Holds out 10 test cases, so that each fold has the FSFMT paper's 32/8/10 cases. The sizes are the
            paper's; the choice of cases is ours.
        overwrite: Replaces a dataset of this ID.
    """
    with open_destination(dataset_id, "MosMedData", overwrite=overwrite, sources=[source]) as destination:
        scans: dict[str, list[SourceFile]] = defaultdict(list)
        masks: dict[str, list[SourceFile]] = defaultdict(list)
        normal = set()

        def wanted(place: PurePosixPath) -> bool:
            match = _FILE_NAME.fullmatch(place.name)
            if match and not match["mask"] and not include_normal and _grade(place) == "CT-0":
                normal.add(match["case"])
                return False
            return bool(match)

        for file in find_files(Path(source), destination.scratch, wanted):
            (masks if "_mask" in file.place.name else scans)[file.place.name[:10]].append(file)
        if not scans or not masks:
            missing = "masks (study_0255_mask.nii.gz" if scans else "scans (study_0255.nii.gz"
            raise LungextError(f"{source} holds no MosMedData {missing} and so on). Give the folder that holds both.")
        cases = []
        for name in sorted(scans):
            role = Role.LABELLED if name in masks else Role.UNLABELLED
            if paper_split and name in _PAPER_TEST_CASES:
                role = Role.TEST
            grade = _grade(scans[name][0].place)
            cases.append(download_case(name, name, role, scans[name], masks.get(name, []), columns={"grade": grade}))
        skipped = masks_without_scan(masks, scans)
        skipped += [Skipped(name, "Normal (CT-0); --include-normal adds it.", failed=False) for name in normal]
        collection = Collection(
            origins=["mosmed"],
            labels=["infection"],
            licence="CC BY-NC-ND 3.0. Converted copies may not be passed on.",
            citation="Morozov et al. 2020, MosMedData: Chest CT Scans With COVID-19 Related Findings, arXiv:2005.06465",
            cases=cases,
            largest_scan_voxels=512 * 512 * 80,
            skipped=skipped,
            options={"include_normal": include_normal, "paper_split": paper_split},
            notes=shortfall(len(masks), 50, "masks") + shortfall(len(scans), 1110 if include_normal else 856, "scans"),
            # Folds from a conversion without the test cases would not have the paper's sizes.
            keep_folds=not paper_split,
        )
        return write_dataset(destination, collection)


def _grade(place: PurePosixPath) -> str:
    """Returns CT-0 to CT-4, from the scan's folder or else from its number."""
    folders = [part for part in place.parts if re.fullmatch(r"CT-[0-4]", part)]
    return folders[-1] if folders else f"CT-{bisect.bisect_left(_LAST_NUMBER_OF_GRADE, int(place.name[6:10]))}"
