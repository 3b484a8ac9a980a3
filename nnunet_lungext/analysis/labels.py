"""Which labels or regions to measure, from nnU-Net's `dataset.json` where there is one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_lungext.analysis.arrays import Mask
from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import read_json


@dataclass(frozen=True)
class Label:
    """One label, or a region made of several."""

    values: tuple[int, ...]
    name: str = ""

    @property
    def key(self) -> str:
        """How tables and options name it: `1`, or `1+2` for a region."""
        return "+".join(map(str, self.values))

    @property
    def title(self) -> str:
        return self.name or f"label {self.key}"

    def select(self, labels: np.ndarray) -> np.ndarray:
        return reduce(np.logical_or, (labels == value for value in self.values))


@dataclass(frozen=True)
class LabelSet:
    """The labels of a dataset. Without a `source`, every value but 0 is a label, whether `declared` names it or not."""

    declared: tuple[Label, ...] = ()
    ignore: int | None = None
    source: Path | None = None

    def values_in(self, mask: Mask, *, is_truth: bool) -> set[int]:
        """Returns the values in a mask, without 0 and the ignore label.

        Raises:
            LungextError: If the dataset does not declare one of them.
        """
        values = mask.values() - ({self.ignore} if is_truth else set())
        strangers = values.difference(*(label.values for label in self.declared))
        if self.source and strangers:
            raise LungextError(
                f"{mask.path} holds the value {min(strangers)}, which is no foreground label in {self.source}. "
                "Mend the mask, or name the right file with --dataset-json."
            )
        return values

    def covering(self, values: Iterable[int]) -> Sequence[Label]:
        """Returns the labels to measure in masks that hold these values."""
        if self.source:
            return self.declared
        named = {label.values: label for label in self.declared}
        return [named.get((value,), Label((value,))) for value in sorted(values)]

    def describe(self) -> str:
        """Returns the declared names and values, for a message."""
        return ", ".join(f"{label.name!r} = {label.key}" for label in self.declared)


def find_labels(directory: Path, *, ignore_invalid: bool = False) -> LabelSet | None:
    """Returns the labels in the `dataset.json` that nnU-Net keeps with the masks in `directory`, if there is one.

    Raises:
        LungextError: If the file is invalid, unless `ignore_invalid` is set.
    """
    path = _find_dataset_json(directory)
    try:
        return read_labels(path) if path else None
    except LungextError:
        if ignore_invalid:
            return None
        raise


def check_values_agree(true: set[int], predicted: set[int], truth: Path, predictions: Path) -> None:
    """Refuses cohorts that share no label, such as masks of 0 and 2 beside masks of 0 and 1."""
    if true and predicted and not true & predicted:
        raise LungextError(
            f"The masks in {truth} hold the labels {sorted(true)}, and those in {predictions} hold "
            f"{sorted(predicted)}. Give the same things the same numbers, or declare them with --dataset-json."
        )


def _find_dataset_json(folder: Path) -> Path | None:
    folder = folder.resolve()
    homes = [folder]
    if folder.name.startswith("labels") or folder.name == "gt_segmentations":
        homes.append(folder.parent)
    if folder.parent.name.startswith("fold_"):
        homes.append(folder.parent.parent)
    return next((path for home in homes if (path := home / "dataset.json").is_file()), None)


def read_labels(path: Path) -> LabelSet:
    """Returns the labels in the `dataset.json` at `path`."""
    return parse_labels(read_json(path), path)


def parse_labels(dataset_json: Any, path: Path) -> LabelSet:
    """Returns the labels in the content of a `dataset.json`. `path` is their source, for messages.

    Raises:
        LungextError: If the content lists no valid labels.
    """
    try:
        declared = dict(dataset_json["labels"])
        # The Medical Segmentation Decathlon and nnU-Net v1 list them the other way round.
        if all(key.isdecimal() for key in declared):
            declared = {str(name): value for value, name in declared.items()}
        ignore = int(declared.pop("ignore")) if "ignore" in declared else None
        groups = {name: tuple(sorted(set(map(int, np.ravel(values))))) for name, values in declared.items()}
    except (KeyError, TypeError, ValueError) as error:
        raise LungextError(
            f'{path} does not list labels as nnU-Net v2 does: "labels": {{"background": 0, "lesion": 1}}. '
            "Mend it, or name another file with --dataset-json."
        ) from error
    labels = {values: Label(values, name) for name, values in groups.items() if any(values)}
    if not labels or any(0 in values for values in labels):
        raise LungextError(f"{path} has no foreground label, or a region that holds the background. Mend its labels.")
    return LabelSet(tuple(labels.values()), ignore, path)
