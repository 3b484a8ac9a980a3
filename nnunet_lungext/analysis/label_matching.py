"""Renumbers each mask's labels to one reference, by the names that are stored with the mask."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_lungext.analysis.arrays import Grid, Mask
from nnunet_lungext.analysis.labels import Label, LabelSet, find_labels, parse_labels, read_labels
from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.slicer_header import read_segments

BINARY_FOREGROUND = 255


@dataclass(frozen=True)
class LabelMatching:
    """How the values of each mask file translate to those of `reference`.

    Attributes:
        reference: The labels that results refer to.
        stored: The names that are stored with each file that has any.
        value_maps: For those files, the reference value of each stored value that has one.
        rescales_binary: Whether a mask of only 0 and 255 holds the reference's only label.
    """

    reference: LabelSet
    stored: Mapping[Path, LabelSet]
    value_maps: Mapping[Path, Mapping[int, int]]
    rescales_binary: bool

    def read_mask(self, grid: Grid, path: Path) -> Mask:
        """Returns the mask in `path` on `grid`, with the reference's values.

        Raises:
            LungextError: If the mask holds a named label that the reference lacks.
        """
        mask = grid.read_mask(path)
        stored, value_map = self.stored.get(path, LabelSet()), dict(self.value_maps.get(path, {}))
        values = mask.values()
        if self.rescales_binary and values == {BINARY_FOREGROUND} and BINARY_FOREGROUND not in value_map:
            foreground = self.reference.declared[0].values[0] if self.reference.declared else 1
            return replace(mask, labels=(mask.labels != 0) * np.uint8(foreground), is_rescaled=True)
        for value in sorted(values - value_map.keys()):
            names = [label.name for label in stored.declared if value in label.values]
            if names or value in value_map.values():
                raise LungextError(
                    f"{path} holds the value {value}, which {stored.source} names {names[0] if names else None!r}. "
                    f"That is none of the labels {self.reference.describe()}. Rename or remove it, or declare it with "
                    "--dataset-json."
                )
        if all(value_map.get(value, value) == value for value in values):
            return mask
        lookup_table = np.arange(256, dtype=np.uint8)
        for value in values:
            lookup_table[value] = value_map.get(value, value)
        return replace(mask, labels=lookup_table[mask.labels])

    def describe_renamings(self) -> list[str]:
        """Returns a sentence for each stored name that was taken for a reference label with another name."""
        pairs = {
            (label.name, target.name)
            for path, stored in self.stored.items()
            for label in _get_named_labels(stored)
            for target in _get_named_labels(self.reference)
            if {self.value_maps[path].get(value) for value in label.values} == set(target.values)
            and _normalise_name(label.name) != _normalise_name(target.name)
        }
        return [f"The label {name!r} was taken for {target_name!r}." for name, target_name in sorted(pairs)]


def match_labels(
    directories: Sequence[Sequence[Path]],
    dataset_json: Path | None,
    recorded_labels: Mapping[Path, Mapping[str, Any]],
    *,
    rescale_binary: bool = True,
) -> LabelMatching:
    """Chooses the reference labels, and matches those of each mask with them.

    A mask's names are its Slicer segments, else those in its prediction record, else its directory's `dataset.json`.

    Args:
        directories: The mask files of each directory, the truth's first.
        dataset_json: The reference. By default the first directory's that has one, else the first Slicer names.
        recorded_labels: The `labels` in the prediction record of each file that has them.
        rescale_binary: Reads a mask of only 0 and 255 as `convert` does, unless several labels or 255 are declared.

    Raises:
        LungextError: If two directories declare different labels, or Slicer files number theirs ambiguously.
    """
    is_explicit = dataset_json is not None
    declarations = [find_labels(paths[0].parent, ignore_invalid=is_explicit) for paths in directories]
    namings = [
        {path: label_set for path in paths if (label_set := _read_stored_labels(path, recorded_labels) or declared)}
        for paths, declared in zip(directories, declarations, strict=True)
    ]
    if dataset_json:
        reference = read_labels(dataset_json)
    elif declared_sets := list(filter(None, declarations)):
        reference = declared_sets[0]
        _validate_same_labels(declared_sets[-1], reference)
    else:
        reference = _infer_reference(directories, namings)

    stored, value_maps = {}, {}
    for naming in namings if reference.declared else ():
        labels = {label for label_set in naming.values() for label in _get_named_labels(label_set)}
        is_consistent, name_count = _is_consistent(labels), len({_normalise_name(label.name) for label in labels})
        for path, label_set in naming.items():
            stored[path] = label_set
            value_maps[path] = _match_values(
                label_set, reference, is_explicit=is_explicit, is_consistent=is_consistent, name_count=name_count
            )
    rescales_binary = rescale_binary and len(reference.declared) <= 1 and BINARY_FOREGROUND not in _get_names(reference)
    return LabelMatching(reference, stored, value_maps, rescales_binary)


def validate_binary_masks(rescaled_paths: Sequence[Path], values: set[int]) -> None:
    """Rejects a cohort in which 255 was read as the only label in `rescaled_paths`, and remains among `values`."""
    if rescaled_paths and BINARY_FOREGROUND in values:
        raise LungextError(
            f"{rescaled_paths[0]} holds only 0 and {BINARY_FOREGROUND}, but other masks hold {BINARY_FOREGROUND} "
            "beside other values, so its label is ambiguous. Declare the labels with --dataset-json."
        )


def _read_stored_labels(path: Path, recorded_labels: Mapping[Path, Mapping[str, Any]]) -> LabelSet | None:
    if path in recorded_labels:
        return parse_labels({"labels": recorded_labels[path]}, path)
    segments = {segment.value: segment.name for segment in read_segments(path)}
    return LabelSet(tuple(Label((value,), name) for value, name in segments.items()), None, path) if segments else None


def _validate_same_labels(declared: LabelSet, reference: LabelSet) -> None:
    value_map = _match_values(declared, reference, name_count=len(declared.declared))
    mapped = {frozenset(value_map.get(value) for value in label.values) for label in declared.declared}
    if mapped != {frozenset(label.values) for label in reference.declared}:
        raise LungextError(
            f"{reference.source} and {declared.source} declare different labels: {reference.describe()}, and "
            f"{declared.describe()}. Give the same labels the same names or, if equal numbers do mean the same, "
            "choose one file with --dataset-json."
        )


def _infer_reference(directories: Sequence[Sequence[Path]], namings: Sequence[Mapping[Path, LabelSet]]) -> LabelSet:
    """Returns the labels that the first directory with names has. Other values stay valid, since it has no source."""
    for naming in namings:
        labels = [label for label_set in naming.values() for label in _get_named_labels(label_set)]
        by_name = {_normalise_name(label.name): label for label in reversed(labels)}
        if not labels:
            continue
        if _is_consistent(labels) and [label.values for label in by_name.values()] != [(BINARY_FOREGROUND,)]:
            return LabelSet(tuple(by_name.values()))
        unnamed = [
            path
            for paths, other_naming in zip(directories, namings, strict=True)
            for path in paths
            if not _get_named_labels(other_naming.get(path, LabelSet()))
        ]
        if unnamed and len(by_name) > 1:
            raise LungextError(
                f"The masks in {next(iter(naming)).parent} number the labels {', '.join(sorted(by_name))} differently "
                f"from file to file, and {unnamed[0]} names none. Declare its numbering with --dataset-json."
            )
        return LabelSet(tuple(Label((value,), by_name[name].name) for value, name in enumerate(sorted(by_name), 1)))
    return LabelSet()


def _match_values(
    stored: LabelSet, reference: LabelSet, *, name_count: int, is_explicit: bool = False, is_consistent: bool = True
) -> dict[int, int]:
    """Returns the reference value of each stored value that has one.

    Args:
        stored: The labels of one file.
        reference: The labels to match.
        name_count: The number of different names in the file's directory.
        is_explicit: Whether the user chose `reference`, which declares that unmatched names keep their numbers.
        is_consistent: Whether all files in that directory number their names alike.
    """
    stored_names, reference_names = _get_names(stored), _get_names(reference)
    value_map = {}
    for value, names in stored_names.items():
        # Of nested regions, the value that belongs to the fewest others.
        candidates = [(len(other), key != value, key) for key, other in reference_names.items() if names <= other]
        if candidates:
            value_map[value] = min(candidates)[-1]
    has_one_label = len(stored.declared) == len(reference.declared) == 1 and (name_count <= 1 or is_explicit)
    named_values, reference_named_values = (
        {value for label in _get_named_labels(label_set) for value in label.values} for label_set in (stored, reference)
    )
    matched_values = set(value_map.values())
    for value in stored_names.keys() - value_map.keys() - {stored.ignore}:
        if has_one_label:
            foreground = reference.declared[0].values
            value_map[value] = value if value in foreground else foreground[0]
        elif value not in matched_values and (
            value not in named_values or (is_consistent and (is_explicit or value not in reference_named_values))
        ):
            value_map[value] = value
    return value_map


def _get_names(label_set: LabelSet) -> dict[int, set[str]]:
    """Returns for each value the normalised names of the labels and regions that contain it."""
    names = defaultdict(set, {} if label_set.ignore is None else {label_set.ignore: {"ignore"}})
    for label in label_set.declared:
        for value in label.values:
            names[value].add(_normalise_name(label.name))
    return dict(names)


def _get_named_labels(label_set: LabelSet) -> list[Label]:
    """Omits the names that only repeat the value, as Slicer's `Segment_1` and `convert`'s `label_1` do."""
    return [
        label
        for label in label_set.declared
        if _normalise_name(label.name) not in (f"segment{label.key}", f"label{label.key}", label.key)
    ]


def _is_consistent(labels: Iterable[Label]) -> bool:
    pairs = {(_normalise_name(label.name), label.values) for label in labels}
    return len(pairs) == len({name for name, _ in pairs}) == len({values for _, values in pairs})


def _normalise_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())
