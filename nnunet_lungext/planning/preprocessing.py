"""Runs nnU-Net's preprocessor on many scans, with the fast resampler."""

import functools
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, Literal, TypeVar

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from threadpoolctl import threadpool_limits

from nnunet_lungext.errors import LungextError
from nnunet_lungext.imaging.resampling import resize
from nnunet_lungext.parallel import process_pool, run_jobs, worker_count

Item = TypeVar("Item")

# What decides the values that a network sees, at the top of the plans and in a configuration.
PLANS_KEYS = ("image_reader_writer", "transpose_forward", "foreground_intensity_properties_per_channel")
_CONFIGURATION_KEYS = (
    "preprocessor_name",
    "spacing",
    "normalization_schemes",
    "use_mask_for_norm",
    "resampling_fn_data",
    "resampling_fn_data_kwargs",
    "resampling_fn_seg",
    "resampling_fn_seg_kwargs",
)
_PEAK_BYTES_PER_VOXEL = 40
_FAULTS_SHOWN = 10


def digest(content: Any) -> str:
    """Returns a short name for any JSON content."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def preprocessing_key(plans: PlansManager, configuration: ConfigurationManager) -> str:
    """Returns a name that changes exactly when the plans would preprocess a scan differently."""
    return digest(
        [[plans.plans[key] for key in PLANS_KEYS], [configuration.configuration[key] for key in _CONFIGURATION_KEYS]]
    )


def target_spacing(own: Sequence[float], configuration: ConfigurationManager) -> list[float]:
    """Returns the spacing that a transposed scan is resampled to. A 2d configuration keeps that between slices."""
    planned = [*own[: len(own) - len(configuration.spacing)], *configuration.spacing]
    # Plans may leave an axis at the scan's own spacing.
    return [own[axis] if spacing is None else spacing for axis, spacing in enumerate(planned)]


def _resample(
    data: Any, shape: Sequence[int], spacing: Any, new_spacing: Any, *, order: int, force_separate_z: bool | None
) -> np.ndarray:
    by_slice, axis = determine_do_sep_z_and_axis(force_separate_z, spacing, new_spacing)
    channels = [resize(channel, shape, order, slice_axis=axis if by_slice else None) for channel in np.asarray(data)]
    return channels[0][None] if len(channels) == 1 else np.stack(channels)


class FastConfiguration(ConfigurationManager):
    """Swaps the fast resampler in wherever the plans ask for nnU-Net's default one. Plans cannot name ours."""

    def spline_options(self, kind: Literal["data", "probabilities"]) -> dict[str, Any] | None:
        """Returns `order` and `force_separate_z`, or None if the plans resample this kind of values in another way."""
        options = dict(self.configuration[f"resampling_fn_{kind}_kwargs"])
        if (
            self.configuration[f"resampling_fn_{kind}"] != "resample_data_or_seg_to_shape"
            or options.pop("is_seg", False)
            or options.pop("order_z", 0)
            or set(options) != {"order", "force_separate_z"}
            or options["order"] == 0
        ):
            return None
        return options

    @property
    def resampling_fn_data(self) -> Callable[..., np.ndarray]:
        options = self.spline_options("data")
        return functools.partial(_resample, **options) if options else super().resampling_fn_data

    @property
    def resampling_fn_probabilities(self) -> Callable[..., np.ndarray]:
        options = self.spline_options("probabilities")
        return functools.partial(_resample, **options) if options else super().resampling_fn_probabilities


def _empty_mask(mask: np.ndarray, shape: Sequence[int], *spacings: Any) -> np.ndarray:
    return np.zeros((1, *shape), np.int8)


class UnlabelledConfiguration(FastConfiguration):
    """For scans without a mask."""

    @property
    def resampling_fn_seg(self) -> Callable[..., np.ndarray]:
        # Without labels the mask only marks what lies outside the scan, which few normalisations need to know.
        return super().resampling_fn_seg if any(self.use_mask_for_norm) else _empty_mask


def _use_one_thread() -> None:
    torch.set_num_threads(1)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    threadpool_limits(1)


def count_preprocessing_workers(plans: PlansManager) -> int:
    """Returns how many of a dataset's scans fit into the cores and the free memory at once."""
    # Some scans are well above the median size.
    return worker_count(2 * math.prod(map(int, plans.original_median_shape_after_transp)) * _PEAK_BYTES_PER_VOXEL)


def create_preprocessing_pool(workers: int) -> Executor:
    """Returns a pool of single-threaded processes."""
    return process_pool(workers, prepare=_use_one_thread)


def preprocess_all(job: Callable[[Item], None], items: Sequence[Item], plans: PlansManager, description: str) -> None:
    """Runs a job per scan in worker processes. Once all have run, raises the faults of those that failed."""
    workers = count_preprocessing_workers(plans)
    outcomes = run_jobs(job, items, description=description, workers=workers, executor=create_preprocessing_pool)
    faults = sorted(str(outcome) for _, outcome in outcomes if isinstance(outcome, LungextError))
    if faults:
        more = [f"... and {len(faults) - _FAULTS_SHOWN} more."] if len(faults) > _FAULTS_SHOWN else []
        raise LungextError("\n".join([f"{description} failed for {len(faults)}:", *faults[:_FAULTS_SHOWN], *more]))
