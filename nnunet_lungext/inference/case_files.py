"""The files that one scan's prediction is written to."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import SimpleITK as sitk
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_lungext import compat
from nnunet_lungext.errors import UsageError
from nnunet_lungext.files import atomic_path
from nnunet_lungext.imaging.dicom import DicomScan
from nnunet_lungext.imaging.volumes import write_volume
from nnunet_lungext.planning.preprocessed_scan import PreprocessedScan, as_nnunet_reads

Format = Literal["nifti", "nrrd", "mha", "dicom-seg"]
_ENDINGS = {"nifti": ".nii.gz", "nrrd": ".nrrd", "mha": ".mha"}


def mask_ending(chosen: Format | None, dataset_json: dict[str, Any]) -> str:
    """By default that of the model's dataset, as nnU-Net's other commands expect."""
    if chosen not in (None, *get_args(Format)):
        raise UsageError(f"The format is one of {', '.join(get_args(Format))}, not {chosen!r}.")
    own = dataset_json.get("file_ending")
    return _ENDINGS.get(chosen or "", own if own in (".nii", *_ENDINGS.values()) else ".nii.gz")


@dataclass(frozen=True)
class CaseFiles:
    """A path is None if that file is not wanted."""

    mask: Path
    seg: Path | None
    probabilities: Path | None
    pseudo_pet: Path | None

    @property
    def paths(self) -> list[Path]:
        geometry = self.probabilities and compat.get_properties_path(self.probabilities.with_suffix(""))
        return [path for path in (self.mask, self.seg, self.probabilities, geometry, self.pseudo_pet) if path]

    def write(
        self,
        mask: sitk.Image,
        scan: PreprocessedScan,
        labels: LabelManager,
        *,
        series: DicomScan | None,
        probabilities: np.ndarray | None,
        pseudo_pet: sitk.Image | None,
    ) -> None:
        if self.seg and series:
            # highdicom takes half a second to import.
            from nnunet_lungext.imaging.dicom.seg_writer import write_seg

            write_seg(mask, series, label_names(labels), self.seg)
        if self.probabilities and probabilities is not None:
            with atomic_path(self.probabilities) as partial:
                np.savez_compressed(partial, probabilities=probabilities)
            properties = scan.properties | as_nnunet_reads(mask, scan.plans)[1]
            compat.write_properties(self.probabilities.with_suffix(""), properties)
        if self.pseudo_pet and pseudo_pet is not None:
            write_volume(pseudo_pet, self.pseudo_pet)
        write_volume(mask, self.mask)


def label_names(labels: LabelManager) -> Sequence[str]:
    """Returns the names of the mask values 1, 2, ... A region names the value that it is painted with."""
    named = {name: value for name, value in labels.label_dict.items() if name not in ("background", "ignore")}
    values = labels.regions_class_order if labels.has_regions else named.values()
    by_value = dict(zip(map(int, values), named, strict=True))
    return [by_value.get(value, f"label {value}") for value in range(1, max(by_value) + 1)]
