"""Task06_Lung of the Medical Segmentation Decathlon: 63 CTs with tumour masks, and 32 test CTs without."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from nnunet_lungext.datasets.cases import Collection, Conversion
from nnunet_lungext.datasets.destination import open_destination
from nnunet_lungext.datasets.downloads import SourceFile, download_case, find_files, masks_without_scan, shortfall
from nnunet_lungext.datasets.layout import Role
from nnunet_lungext.datasets.writer import write_dataset
from nnunet_lungext.errors import LungextError

DATASET_ID = 506
_PLACE = re.compile(r"(?:^|/)(?P<folder>imagesTr|labelsTr|imagesTs)/(?P<case>lung_\d+)\.nii(\.gz)?$")


def convert_msd_lung(source: Path | str, *, dataset_id: int = DATASET_ID, overwrite: bool = False) -> Conversion:
    """Converts MSD Task06. It is drawn from NSCLC-Radiogenomics, so neither is an external test for the other.

    Args:
        source: `Task06_Lung.tar`, or a folder that holds it or its content.
        dataset_id: The nnU-Net ID to write.
        overwrite: Replaces a dataset of this ID.
    """
    with open_destination(dataset_id, "MSDLung", overwrite=overwrite, sources=[source]) as destination:
        files: dict[str, dict[str, list[SourceFile]]] = defaultdict(lambda: defaultdict(list))
        for file in find_files(Path(source), destination.scratch, _match):
            if match := _match(file.place):
                files[match["folder"]][match["case"]].append(file)
        scans, masks = files["imagesTr"], files["labelsTr"]
        if not scans:
            raise LungextError(f"{source} holds no imagesTr/lung_001.nii.gz or the like. Give Task06_Lung or its tar.")
        cases = [download_case(name, name, Role.LABELLED, scans[name], masks.get(name, [])) for name in scans]
        cases += [download_case(name, name, Role.TEST, copies, []) for name, copies in files["imagesTs"].items()]
        collection = Collection(
            origins=["msd-lung"],
            labels=["cancer"],
            licence="CC BY-SA 4.0",
            citation="Simpson et al. 2019, arXiv:1902.09063; Antonelli et al. 2022, doi:10.1038/s41467-022-30695-9",
            cases=cases,
            largest_scan_voxels=512 * 512 * 636,
            skipped=masks_without_scan(masks, scans),
            notes=shortfall(len(cases), 95, "scans"),
        )
        return write_dataset(destination, collection)


def _match(place: PurePosixPath) -> re.Match[str] | None:
    return _PLACE.search(str(place))
