"""nnU-Net's predictor, with checks, the fast path and the crop to the chest."""

import contextlib
import copy
import io
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.inference.sliding_window_prediction import compute_gaussian
from torch import Tensor

from nnunet_lungext import compat
from nnunet_lungext.checkpoint_files import FINAL, KEY
from nnunet_lungext.errors import LungextError, UsageError
from nnunet_lungext.imaging.chest import find_chest
from nnunet_lungext.inference.model_folder import Folds, chosen_folds, open_fold_checkpoint
from nnunet_lungext.inference.scan_labels import background_logits, labels_on_scan
from nnunet_lungext.inference.scans import Channel, Scan, preprocess_for
from nnunet_lungext.inference.tiles import Layout, Slicer, layout_over, tile_logits
from nnunet_lungext.inference.tumour_area import Keep, logits_in_tumour_area
from nnunet_lungext.networks.fast import FastNetwork
from nnunet_lungext.networks.stock import StockNetwork
from nnunet_lungext.planning.preprocessed_scan import PreprocessedScan
from nnunet_lungext.settings import Precision
from nnunet_lungext.threads import limit_torch_threads

# On a CPU, larger calls only fall out of the cache.
_CPU_VOXELS_PER_CALL = 1 << 19


class Prediction(NamedTuple):
    """A mask on the scan's own grid, and on request nnU-Net's probabilities, in the axis order of its `.npz` files."""

    mask: sitk.Image
    probabilities: np.ndarray | None


class LungextPredictor(nnUNetPredictor):
    """Predicts with our models and with stock nnU-Net's. The positional arguments are nnU-Net's.

    Args:
        device: By default a GPU if there is one.
        precision: By default the model's own setting, and for a stock model `auto`.
        crop: Moves the tiles to fit the chest, with any model. By default they stay in nnU-Net's places, and those
            outside the chest are skipped if the model vouches for that.
        exact: Takes no shortcut, so that the tiles are nnU-Net's.

    Example:
        >>> predictor = LungextPredictor()
        >>> predictor.initialize_from_trained_model_folder(model_folder(501, "3d_fullres", "nnUNetTrainerFSFMT"))
        >>> mask = predictor.predict_scan("chest.nii.gz").mask
    """

    network: Any

    def __init__(
        self,
        tile_step_size: float = 0.5,
        use_gaussian: bool = True,
        use_mirroring: bool = True,
        perform_everything_on_device: bool = True,
        device: torch.device | str | None = None,
        verbose: bool = False,
        *,
        precision: Precision | None = None,
        crop: bool = False,
        exact: bool = False,
    ) -> None:
        if not 0 < tile_step_size <= 1:
            raise UsageError(f"The step size is a share of a tile, above 0 and at most 1, not {tile_step_size}.")
        if crop and exact:
            raise UsageError("An exact prediction is never cropped. Give only one of --crop and --exact.")
        if precision not in (None, *get_args(Precision)):
            raise UsageError(f"The precision is one of {', '.join(get_args(Precision))}, not {precision!r}.")
        self.verbose = verbose
        with self._quiet():
            super().__init__(
                tile_step_size, use_gaussian, use_mirroring, perform_everything_on_device, _usable(device), verbose
            )
        self.precision, self.crop, self.exact = precision, crop, exact
        self.folds: list[str] = []
        self.labels_in_chest = False
        # Is told each tile's share of one pass of all folds.
        self.on_progress: Callable[[float], None] = lambda share: None
        self._threads = limit_torch_threads()
        self._layout: Layout | None = None

    @property
    def crops(self) -> bool:
        """Whether anything outside the chest is skipped, where one is found."""
        return not self.exact and (self.crop or self.labels_in_chest)

    def initialize_from_trained_model_folder(
        self,
        model_training_output_dir: Path | str,
        use_folds: Folds = None,
        checkpoint_name: str = FINAL,
    ) -> None:
        """Loads a model: by default all its numbered folds, or else the fold `all`."""
        folder = Path(model_training_output_dir)
        folds = chosen_folds(folder, use_folds, checkpoint_name)
        # This also makes sure that nnU-Net 2.8, which unpickles without restriction, runs no code from the files.
        labels_in_chest, mirror_axes = True, {0, 1, 2}
        for fold in folds:
            checkpoint = open_fold_checkpoint(folder, fold, checkpoint_name)[1]
            labels_in_chest &= bool(checkpoint.get(KEY, {}).get("labels_in_chest"))
            mirror_axes &= set(checkpoint.get("inference_allowed_mirroring_axes") or ())
            del checkpoint
        try:
            with self._quiet():
                super().initialize_from_trained_model_folder(
                    str(folder), folds, compat.get_loadable_name(checkpoint_name)
                )
        except (RuntimeError, ImportError, LookupError, TypeError, ValueError, AssertionError) as error:
            raise LungextError(
                f"The model {folder} cannot be loaded ({type(error).__name__}: {error}). Install what it was trained "
                "with, and check that its plans.json and dataset.json belong to its checkpoints."
            ) from error
        self.folds, self.labels_in_chest = folds, labels_in_chest
        # nnU-Net takes the first fold's, but an earlier release may have trained some folds with more axes.
        self.allowed_mirroring_axes = tuple(sorted(mirror_axes)) or None
        self._take_fast_path()

    def manual_initialization(self, *arguments: Any, **options: Any) -> None:
        super().manual_initialization(*arguments, **options)
        self.folds, self.labels_in_chest = [], False
        self._take_fast_path()

    def predict_scan(
        self,
        scan: Scan,
        *,
        window: Sequence[float] | None = None,
        previous_stage: Channel | None = None,
        area_detection: Keep | None = None,
        with_probabilities: bool = False,
    ) -> Prediction:
        """Checks and segments one scan.

        Args:
            scan: A NIfTI, NRRD or MetaImage file, a folder with one DICOM series, or a SimpleITK image; or a list
                with one per channel.
            window: The HU that 0 and 255 stand for, if the scan is 8-bit.
            previous_stage: The mask that the second stage of a cascade refines.
            area_detection: Predicts again around `all` tumours, or around `one` and erases any other.
            with_probabilities: Returns these too.

        Raises:
            LungextError: If the scan is corrupt, or its values or spacing cannot be right.
        """
        preprocessed = preprocess_for(self, scan, window=window, previous_stage=previous_stage)
        logits = self.logits_of(preprocessed, area_detection)
        found = labels_on_scan(logits, preprocessed, self.label_manager, with_probabilities=with_probabilities)
        return Prediction(preprocessed.as_stored(found.labels), found.probabilities)

    def logits_of(self, scan: PreprocessedScan, area_detection: Keep | None = None) -> Tensor:
        """Returns logits on the whole of the network's grid. Whatever was not looked at is background."""
        if area_detection not in (None, *get_args(Keep)):
            raise UsageError(f"Area detection keeps 'all' tumours or 'one', not {area_detection!r}.")
        data, background = torch.from_numpy(scan.data), background_logits(self.label_manager)
        tiler = copy.copy(self)
        tiler._layout = layout = self._layout_over_chest(scan)
        window = layout.window if layout else (slice(None),)
        logits = tiler.predict_logits_from_preprocessed_data(data[window])
        if area_detection:
            # It also predicts turned and smaller parts, which the layout does not fit.
            logits, area = logits_in_tumour_area(self, data[window], logits, scan.spacing, area_detection)
            logits = torch.where(torch.from_numpy(area), logits, background)
        if logits.shape[1:] == data.shape[1:]:
            return logits
        whole = background.repeat(1, *data.shape[1:])
        whole[window] = logits
        return whole

    def _layout_over_chest(self, scan: PreprocessedScan) -> Layout | None:
        hu = scan.turned(sitk.GetArrayViewFromImage(scan.image))
        if not self.crops or not (chest := find_chest(hu, scan.own_spacing, scan.long_axis)):
            return None
        patch = self.configuration_manager.patch_size
        return layout_over(
            chest, hu.shape, scan.long_axis, scan.data.shape[1:], patch, step=self.tile_step_size, moved=self.crop
        )

    def _internal_get_sliding_window_slicers(self, image_size: tuple[int, ...]) -> list[Slicer]:
        return self._layout.slicers if self._layout else super()._internal_get_sliding_window_slicers(image_size)

    @torch.inference_mode()
    def _internal_predict_sliding_window_return_logits(
        self, data: Tensor, slicers: list[Slicer], do_on_device: bool = True
    ) -> Tensor:
        patch, home = tuple(self.configuration_manager.patch_size), self.device if do_on_device else torch.device("cpu")
        # nnU-Net moves the sums off the device when that has run out of memory.
        batch_size = self.configuration_manager.batch_size if do_on_device else 1
        if self.device.type == "cpu":
            batch_size = max(1, _CPU_VOXELS_PER_CALL // math.prod(patch))
            # nnU-Net has just capped them at eight, and undoes this too.
            torch.set_num_threads(self._threads)
        mirror_axes = (self.use_mirroring and self.allowed_mirroring_axes) or ()
        tiles = tile_logits(
            self.network, data.to(home), slicers, mirror_axes, batch_size=batch_size, device=self.device
        )
        # nnU-Net's weights and its fp16 sums, so that the same voxels tip over.
        weight = compute_gaussian(patch, 1 / 8, 10, device=home) if self.use_gaussian else 1
        sums = torch.zeros(
            (1 + self.label_manager.num_segmentation_heads, *data.shape[1:]), dtype=torch.half, device=home
        )
        weights, logits = sums[:1], sums[1:]
        for slicer, tile in zip(slicers, tiles, strict=True):
            logits[slicer] += tile.to(home) * weight
            weights[slicer] += weight
            self.on_progress(1 / len(slicers) / len(self.list_of_parameters))
        logits /= weights
        if self._layout:
            torch.where(weights > 0, logits, background_logits(self.label_manager).to(home), out=logits)
        if not all(extreme.isfinite() for extreme in logits.aminmax()):
            raise LungextError("The network's output is not finite. Try --precision fp32, or another checkpoint.")
        return logits

    def _take_fast_path(self) -> None:
        network = getattr(self.network, "_orig_mod", self.network)
        compiled = network is not self.network
        if not isinstance(network, FastNetwork):
            network = StockNetwork(network.to(self.device), self.precision)
        elif self.precision:
            network.accelerate(self.precision)
        self.network = torch.compile(network) if compiled else network

    def _quiet(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.verbose else contextlib.redirect_stdout(io.StringIO())


def _usable(device: torch.device | str | None) -> torch.device:
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise UsageError(f"The device is cpu, cuda or mps, not {device!r}.") from error
    found = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.backends.mps.is_available()}
    if (chosen.index or 0) >= found.get(chosen.type, 0):
        raise LungextError(f"PyTorch finds no device {chosen}. Use -device cpu, or see `lungext doctor`.")
    return chosen
