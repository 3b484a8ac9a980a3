"""Removes case names from the copies of `dataset.json` that are stored with a model or its predictions."""

from collections.abc import Mapping
from typing import Any

# Other keys can name training cases: the notes under `lungext`, and the file lists `dataset` and `training`.
_SHARED_KEYS = (
    *("name", "channel_names", "modality", "labels", "regions_class_order", "numTraining", "file_ending"),
    *("overwrite_image_reader_writer", "licence", "license", "citation", "reference"),
)


def redact_dataset_json(dataset_json: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that nnU-Net needs for prediction, and the dataset's name, licence and citation."""
    return {key: value for key, value in dataset_json.items() if key in _SHARED_KEYS}
