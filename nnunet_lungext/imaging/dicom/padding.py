"""Finds the pixels that a DICOM image declares to be outside the field of view."""

import numpy as np
from pydicom.dataset import Dataset

# The top of the standard CT scale.
_MAX_TISSUE_HU = 3071
_MIN_REGION_PIXELS = 4


def get_padding_range(dataset: Dataset, dtype: np.dtype) -> tuple[int, int] | None:
    """Returns the lowest and highest stored value of padding, or None if the image declares none.

    Args:
        dataset: The image.
        dtype: Of its stored values. Writers confuse US and SS, so the attributes are reinterpreted with its sign.
    """
    value, limit = dataset.get("PixelPaddingValue"), dataset.get("PixelPaddingRangeLimit")
    if not isinstance(value, int):
        return None
    bounds = np.array([value, limit if isinstance(limit, int) else value]).astype(f"{dtype.kind}2")
    return int(bounds.min()), int(bounds.max())


def select_padding(is_declared: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns which of the pixels that have a padding value are padding.

    Some files declare a value that tissue has too, such as 0 HU. Only its regions at the image border are padding.

    Args:
        is_declared: Boolean (rows, columns): the pixels whose stored value is in the padding range.
        values: The rescaled image.
    """
    # SciPy is slow to import, and few series get here.
    from scipy import ndimage

    labels, _ = ndimage.label(is_declared)
    border_labels = np.concatenate([labels[[0, -1]].ravel(), labels[:, [0, -1]].ravel()])
    is_outside = np.isin(labels, border_labels) & (np.bincount(labels.ravel())[labels] >= _MIN_REGION_PIXELS)
    return is_declared & (is_outside | (values > _MAX_TISSUE_HU))
