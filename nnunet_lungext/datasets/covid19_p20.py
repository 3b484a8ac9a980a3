"""COVID-19-P20: 20 chest CTs with infection and lung masks, half of them in HU and half in 8-bit grey levels."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

import numpy as np
import SimpleITK as sitk

from nnunet_lungext.datasets.cases import Collection, Conversion
from nnunet_lungext.datasets.destination import open_destination
from nnunet_lungext.datasets.downloads import SourceFile, download_case, find_files, masks_without_scan, shortfall
from nnunet_lungext.datasets.layout import Role
from nnunet_lungext.datasets.writer import STRATUM_COLUMN, write_dataset
from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.imaging.values import checked_hu, eight_bit_to_hu, is_eight_bit, with_voxels
from nnunet_lungext.imaging.volumes import read_volume, volume_ending

DATASET_ID = 502
TARGET_LABELS = {
    "infection": ["infection"],
    "lungs": ["left_lung", "right_lung"],
    "both": ["left_lung", "right_lung", "infection"],
}
_ARCHIVE_OF_KIND = {
    "scan": "COVID-19-CT-Seg_20cases.zip",
    "infection": "Infection_Mask.zip",
    "lungs": "Lung_Mask.zip",
    "both": "Lung_and_Infection_Mask.zip",
}
# The names of Zenodo's archives and Kaggle's folders, in lower case and with letters and digits only.
_KIND_OF_FOLDER = {
    "covid19ctseg20cases": "scan",
    "ctscans": "scan",
    "infectionmask": "infection",
    "lungmask": "lungs",
    "lungandinfectionmask": "both",
}
# What the grey levels of the radiopaedia scans stand for.
_WINDOW = (-1250, 250)
_FLIPPED = (
    "Half of the scans are reported to lie upside down against their headers, and radiopaedia_7_85703_0 to run from "
    "head to foot. They are kept so, with their masks: contact_sheets/ shows which. Mirroring along those axes, as by "
    "default, covers that in training, but the sides and positions that are reported for such a scan may be wrong."
)


def convert_covid19_p20(
    source: Path | str, *, dataset_id: int = DATASET_ID, target: str = "infection", overwrite: bool = False
) -> Conversion:
    """Converts COVID-19-P20, with both halves in HU and clipped to [-1250, 250], as its authors advise.

    Args:
        source: The download from Zenodo or Kaggle: an archive, or a folder of archives or of their unpacked folders.
        dataset_id: The nnU-Net ID to write.
        target: `infection`, `lungs` (left and right) or `both`.
        overwrite: Replaces a dataset of this ID.
    """
    if target not in TARGET_LABELS:
        raise UsageError(f"The target must be one of {', '.join(TARGET_LABELS)}, not {target!r}.")
    with open_destination(dataset_id, "COVID19P20", overwrite=overwrite, sources=[source]) as destination:

        def wanted(place: PurePosixPath) -> bool:
            return bool(_case_of(place)) and _kind_by_name(place) in ("scan", target, None)

        files: dict[str, dict[str, list[SourceFile]]] = defaultdict(lambda: defaultdict(list))
        for file in find_files(Path(source), destination.scratch, wanted):
            files[_kind_by_name(file.place) or _kind_by_content(file)][_case_of(file.place)].append(file)
        for kind in ("scan", target):
            if not files[kind]:
                raise LungextError(
                    f"{source} lacks the files of {_ARCHIVE_OF_KIND[kind]}. Give the folder that holds the archives, "
                    "or unpack each into a folder of its own: their files have the same names and replace one another."
                )
        scans, masks = files["scan"], files[target]
        cases = [
            download_case(
                name,
                _patient_of(name),
                Role.LABELLED,
                scans[name],
                masks.get(name, []),
                columns={STRATUM_COLUMN: name.partition("_")[0]},
                adjust=_onto_window,
            )
            for name in sorted(scans)
        ]
        collection = Collection(
            origins=["covid19-p20"],
            labels=TARGET_LABELS[target],
            licence="CC BY-NC-SA",
            citation="Ma et al. 2021, doi:10.1002/mp.14676; data: doi:10.5281/zenodo.3757476",
            cases=cases,
            largest_scan_voxels=630 * 630 * 418,
            skipped=masks_without_scan(masks, scans),
            options={"target": target},
            notes=[*shortfall(len(scans), 20, "scans"), _FLIPPED],
        )
        return write_dataset(destination, collection)


def _case_of(place: PurePosixPath) -> str:
    """Returns the name that the masks use, from a file's name or else its folder's; empty for any other file."""
    if volume_ending(place.name):
        for name in (place.name, place.parent.name):
            if match := re.match(r"coronacases_(?:org_)?(?:case)?(\d{3})\b", name):
                return f"coronacases_{match[1]}"
            if match := re.match(r"radiopaedia_(?:org_covid-19-pneumonia-)?(\d+_\d+_\d+)\b", name):
                return f"radiopaedia_{match[1]}"
    return ""


def _patient_of(case: str) -> str:
    """Radiopaedia's first number is the patient: 10_85902_1 and 10_85902_3 are one, and so are the two of 29."""
    return "_".join(case.split("_")[:2])


def _kind_by_name(place: PurePosixPath) -> str | None:
    """Returns what the folder or archive that holds a file says it is."""
    holder = place.parent.parent if volume_ending(place.parent.name) else place.parent
    return _KIND_OF_FOLDER.get(re.sub(r"[^a-z0-9]", "", holder.name.lower().removesuffix(".zip")))


def _kind_by_content(file: SourceFile) -> str:
    """Tells the kinds apart by their highest value, for folders that were renamed."""
    try:
        image = read_volume(file.path)
    except LungextError:
        # As a scan, it is reported when its case is read.
        return "scan"
    highest = sitk.GetArrayViewFromImage(image).max()
    return {0: "infection", 1: "infection", 2: "lungs", 3: "both"}.get(highest, "scan")


def _onto_window(scan: sitk.Image) -> sitk.Image:
    if is_eight_bit(scan):
        return eight_bit_to_hu(scan, _WINDOW)
    scan = checked_hu(scan, "The scan")
    return with_voxels(scan, np.clip(sitk.GetArrayViewFromImage(scan), *_WINDOW))
