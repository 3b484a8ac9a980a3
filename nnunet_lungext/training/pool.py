"""The unlabelled pool: the scans in `imagesUnlabeled`, preprocessed once by the labelled set's plans."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_lungext import compat
from nnunet_lungext.datasets.layout import SCAN_FOLDERS, Role
from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.volumes import volume_ending
from nnunet_lungext.paths import nnunet_root
from nnunet_lungext.planning.preprocessed_scan import PreprocessedScan
from nnunet_lungext.planning.preprocessing import UnlabelledConfiguration, digest, preprocessing_key
from nnunet_lungext.planning.scan_checks import read_checked
from nnunet_lungext.training.cache import open_cache
from nnunet_lungext.training.inventory import Inventory, raw_folder

STEM = "scan"


class UnlabelledPool:
    """Serves cache entries by case name, as nnU-Net's datasets do."""

    def __init__(self, entries: dict[str, Path]) -> None:
        self.identifiers = sorted(entries)
        self.entries = entries

    def load_case(self, identifier: str) -> tuple[Any, Any]:
        return compat.open_case(self.entries[identifier] / STEM)


@dataclass(frozen=True)
class ScanPreprocessor:
    """Fills a cache entry with a scan that has no mask. `files` are each case's, relative to the raw dataset."""

    plans: PlansManager
    configuration: ConfigurationManager
    dataset_json: dict[str, Any]
    files: dict[str, list[str]]

    @property
    def without_labels(self) -> ConfigurationManager:
        return UnlabelledConfiguration(self.configuration.configuration)

    def paths(self, case: str) -> list[Path]:
        return [raw_folder(self.plans.dataset_name) / file for file in self.files[case]]

    def preprocess_scan(self, channel_files: list[Path]) -> PreprocessedScan:
        """Reads a scan by our rules for geometry, which nnU-Net's readers do not apply."""
        images = read_checked(channel_files, self.plans, self.configuration)
        scan = PreprocessedScan(images, self.plans, self.without_labels, self.dataset_json)
        scan.confirm_reading(channel_files[0])
        return scan

    def save_entry(self, data: np.ndarray, scan: PreprocessedScan, directory: Path) -> None:
        """Stores `data` (C, z, y, x), which is on the grid of `scan`, in nnU-Net's format."""
        patch_size = tuple(self.configuration.patch_size)
        blocks, chunks = comp_blosc2_params(data.shape, patch_size, data.itemsize)
        mask_blocks, mask_chunks = comp_blosc2_params(scan.outside.shape, patch_size, scan.outside.itemsize)
        layout = {"chunks": chunks, "blocks": blocks, "chunks_seg": mask_chunks, "blocks_seg": mask_blocks}
        nnUNetDatasetBlosc2.save_case(data, scan.outside, scan.properties, str(directory / STEM), **layout)

    def __call__(self, case: str, folder: Path) -> None:
        paths = self.paths(case)
        if volume_ending(paths[0].name):
            scan = self.preprocess_scan(paths)
            self.save_entry(np.ascontiguousarray(scan.data, np.float32), scan, folder)
        else:
            self.configuration.preprocessor_class(verbose=False).run_case_save(
                str(folder / STEM), list(map(str, paths)), None, self.plans, self.without_labels, self.dataset_json
            )


@contextmanager
def open_scans(
    build: ScanPreprocessor, inventory: Inventory, cases: Collection[str], *, name: str, description: str
) -> Iterator[UnlabelledPool]:
    """Brings the configuration's cache of this name up to date, and yields `cases` from it."""
    plans_key = preprocessing_key(build.plans, build.configuration)
    # The other folds' scans too, so that all folds share one cache.
    keys = {
        case: digest([plans_key, [inventory.stamps[file] for file in build.files[case]]])
        for case in inventory.trainable(build.files)
    }
    dataset = nnunet_root("nnUNet_preprocessed") / build.plans.dataset_name
    folder = dataset / f"{build.configuration.data_identifier}__{name}"
    with open_cache(folder, keys, build, build.plans, description) as entries:
        yield UnlabelledPool({case: entries[case] for case in cases})


def open_pool(
    plans: PlansManager,
    configuration: ConfigurationManager,
    dataset_json: dict[str, Any],
    inventory: Inventory,
    validation_cases: Collection[str],
) -> AbstractContextManager[UnlabelledPool]:
    """Opens the unlabelled scans of patients that are neither validated nor tested on."""
    cases = inventory.trainable(inventory.unlabelled, validation_cases)
    if not cases:
        found = len(inventory.unlabelled)
        raise LungextError(
            f"This trainer learns from unlabelled scans, but {plans.dataset_name} has "
            + (f"only {found}, all of validation or test patients. " if found else "none. ")
            + f"Put scans into $nnUNet_raw/{plans.dataset_name}/{SCAN_FOLDERS[Role.UNLABELLED]}, named "
            f"CASE_0000{dataset_json['file_ending']}, and start again; they need no planning. "
            "Or train with -tr nnUNetTrainerLungSupervised."
        )
    build = ScanPreprocessor(plans, configuration, dataset_json, inventory.unlabelled)
    return open_scans(build, inventory, cases, name="unlabelled", description="Preprocessing unlabelled scans")
