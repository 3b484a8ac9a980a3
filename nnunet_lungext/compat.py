"""Everything that differs between nnU-Net 2.8 and 2.9. No other module tests the version.

A case's `stem` is the path of its preprocessed files without their suffixes. 2.8 stores its properties and foreground
locations in `STEM.pkl`; 2.9 stores them in `STEM_properties.json` and in the directory's `fg_sampling/`.
"""

import functools
import io
import os
import pickle
import tempfile
from collections.abc import Callable
from concurrent.futures import Executor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import blosc2
import numpy as np
import torch
from nnunetv2.training.dataloading import nnunet_dataset
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from packaging.version import Version
from torch import Tensor, nn

from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import PARTIAL_PREFIX
from nnunet_lungext.pickles import load_pickle, load_torch_pickle

IS_NNUNET_2_9 = Version(version("nnunetv2")).release >= (2, 9)

if IS_NNUNET_2_9:
    from nnunetv2.preprocessing.sampling_locations.extract_sampling_locations import extract_case
    from nnunetv2.training.dataloading import foreground_locations
    from nnunetv2.utilities import checkpoints, serialization
    from safetensors import SafetensorError

# The suffix that this version writes comes first.
CHECKPOINT_SUFFIXES = (".safetensors", ".pth") if IS_NNUNET_2_9 else (".pth", ".safetensors")
_PROPERTIES_SUFFIXES = ("_properties.json", ".pkl") if IS_NNUNET_2_9 else (".pkl",)
_LOCATION_STORE = Path("fg_sampling", "meta.json")
# Windows cannot memory-map blosc2 files.
_BLOSC2_OPTIONS = {"mode": "r", "dparams": {"nthreads": 1}} | ({} if os.name == "nt" else {"mmap_mode": "r"})

# A label, or the labels of a region.
LabelKey = int | tuple[int, ...]

# ---- Preprocessed cases


def _append_suffix(stem: Path, suffix: str) -> Path:
    return stem.with_name(stem.name + suffix)


def open_case(stem: Path) -> tuple[Any, Any]:
    """Opens a preprocessed case without reading its properties.

    Returns:
        The data (C, z, y, x) and the segmentation (1, z, y, x), which is -1 outside the scan. Slice them to get NumPy
        arrays, which may be read-only. Only the sliced voxels are read.
    """
    if _append_suffix(stem, ".npz").is_file():
        # The format before nnU-Net 2.6. The trainer unpacks it into .npy files.
        unpacked = [_append_suffix(stem, suffix) for suffix in (".npy", "_seg.npy")]
        if all(path.is_file() for path in unpacked):
            return np.load(unpacked[0], mmap_mode="r"), np.load(unpacked[1], mmap_mode="r")
        with np.load(_append_suffix(stem, ".npz")) as arrays:
            return arrays["data"], arrays["seg"]
    if IS_NNUNET_2_9:
        nnunet_dataset.enable_blosc2_read_ahead()
    data, segmentation = (blosc2.open(f"{stem}{suffix}", **_BLOSC2_OPTIONS) for suffix in (".b2nd", "_seg.b2nd"))
    return data, segmentation


def list_cases(directory: Path) -> list[str]:
    """Returns the cases whose properties this version can read. nnU-Net writes them after a case's arrays."""
    return sorted(
        {path.name.removesuffix(suffix) for suffix in _PROPERTIES_SUFFIXES for path in directory.glob(f"*{suffix}")}
    )


def get_properties_path(stem: Path) -> Path:
    """Returns the file that `write_properties` writes."""
    return _append_suffix(stem, _PROPERTIES_SUFFIXES[0])


def read_properties(stem: Path) -> dict[str, Any]:
    """Returns nnU-Net's record of a case's geometry and preprocessing."""
    if IS_NNUNET_2_9 and get_properties_path(stem).is_file():
        return serialization.load_properties(str(stem))
    return load_pickle(_append_suffix(stem, ".pkl"))


def write_properties(stem: Path, properties: dict[str, Any]) -> None:
    """Writes a case's properties as this version's `nnUNetv2_ensemble` reads them. The write is not atomic."""
    if IS_NNUNET_2_9:
        serialization.save_properties(properties, str(stem))
    else:
        get_properties_path(stem).write_bytes(pickle.dumps(properties))


def _normalise_label_key(key: Any) -> LabelKey:
    return tuple(map(int, key)) if isinstance(key, tuple | list) else int(key)


def _list_label_keys(labels: LabelManager) -> list[LabelKey]:
    keys = labels.foreground_regions if labels.has_regions else labels.foreground_labels
    annotated = [(-1, *labels.all_labels)] if labels.has_ignore_label else []
    return [_normalise_label_key(key) for key in (*keys, *annotated)]


@functools.lru_cache(maxsize=4)
def _open_location_store(directory: Path, modified_ns: int) -> Any:
    """`modified_ns` is part of the cache key only."""
    return foreground_locations.ForegroundLocations(str(directory))


def read_foreground_locations(stem: Path) -> dict[LabelKey, np.ndarray]:
    """Returns the voxels that nnU-Net sampled from each class or region of a labelled case.

    Returns:
        int64 coordinates (N, 3) along (z, y, x), with N > 0, for each class or region that the case contains. With an
        ignore label, the key `(-1, *labels.all_labels)` holds annotated voxels, background included.
    """
    store_file = stem.parent / _LOCATION_STORE
    if IS_NNUNET_2_9 and store_file.is_file():
        store = _open_location_store(stem.parent, store_file.stat().st_mtime_ns)
        return {key: store.all_locations(stem.name, key) for key in store.eligible_classes(stem.name)}
    locations = load_pickle(_append_suffix(stem, ".pkl"))["class_locations"]
    return {
        _normalise_label_key(key): np.asarray(voxels, np.int64)[:, 1:]
        for key, voxels in locations.items()
        if len(voxels)
    }


def has_foreground_locations(directory: Path) -> bool:
    """Returns whether nnU-Net's own loader finds foreground locations for the cases in a directory."""
    return (directory / _LOCATION_STORE).is_file() or not any(directory.glob("*_properties.json"))


def write_foreground_locations(directory: Path, labels: LabelManager, create_executor: Callable[[], Executor]) -> None:
    """Completes a directory that `run_case_save` has filled. Under 2.8, that has already stored the locations."""
    if not IS_NNUNET_2_9:
        return
    cases, keys = list_cases(directory), _list_label_keys(labels)
    stems = [str(directory / case) for case in cases]
    # nnU-Net's function for a whole directory spawns workers, which needs a `__main__` guard in the caller's script.
    with create_executor() as executor:
        results = executor.map(extract_case, [f"{stem}_seg.b2nd" for stem in stems], stems, [keys] * len(cases))
        with foreground_locations.ForegroundLocationsWriter(str(directory), keys) as writer:
            for case, (shape, locations) in zip(cases, results, strict=True):
                writer.add(case, shape, locations)


class _RestrictedLoading:
    """2.8's `load_case` unpickles the properties without restriction."""

    source_folder: str

    def load_case(self, identifier: str) -> tuple[Any, Any, None, dict[str, Any]]:
        stem = Path(self.source_folder, identifier)
        return *open_case(stem), None, read_properties(stem)


class _RestrictedBlosc2Dataset(_RestrictedLoading, nnunet_dataset.nnUNetDatasetBlosc2):
    pass


class _RestrictedNumpyDataset(_RestrictedLoading, nnunet_dataset.nnUNetDatasetNumpy):
    pass


def restrict_dataset_class(dataset_class: type) -> type:
    """Returns a dataset class like nnU-Net's, without the cascade, whose `.pkl` files cannot run code."""
    if IS_NNUNET_2_9:
        return dataset_class
    return _RestrictedNumpyDataset if dataset_class is nnunet_dataset.nnUNetDatasetNumpy else _RestrictedBlosc2Dataset


# ---- Checkpoints


def load_safetensors_checkpoint(path: Path) -> dict[str, Any]:
    """Loads a checkpoint of 2.9, or a bare state dict as a checkpoint's `network_weights`, onto the CPU.

    Raises:
        ValueError: If the file cannot be parsed.
    """
    if not IS_NNUNET_2_9:
        raise LungextError(f"{path} needs nnU-Net 2.9, but {version('nnunetv2')} is installed. Upgrade nnunetv2.")
    try:
        if checkpoints.read_checkpoint_metadata(str(path)).get("format") != checkpoints.FORMAT_NAME:
            return {"network_weights": checkpoints.load_network_weights(str(path))}
        return checkpoints.load_checkpoint_file(str(path))
    except (SafetensorError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(str(error)) from error


def save_checkpoint_file(checkpoint: dict[str, Any], path: Path) -> None:
    """Writes a checkpoint in this version's format. `path` must end in `CHECKPOINT_SUFFIXES[0]`."""
    if IS_NNUNET_2_9:
        checkpoints.save_checkpoint_file(checkpoint, str(path))
    else:
        with path.open("wb") as file:
            torch.save(checkpoint, file)


def capture_checkpoint(save_checkpoint: Callable[[Any], None], path: Path) -> dict[str, Any]:
    """Returns the dictionary that `nnUNetTrainer.save_checkpoint` would write to `path`, which stays unchanged."""
    if not IS_NNUNET_2_9:
        save_checkpoint(buffer := io.BytesIO())
        buffer.seek(0)
        return load_torch_pickle(buffer, mmap=False)
    # 2.9 takes only file names, and leaves the optimiser out of the final checkpoint by its name.
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as scratch_directory:
        save_checkpoint(scratch_file := os.fspath(Path(scratch_directory, path.name)))
        return checkpoints.load_checkpoint_file(scratch_file)


def get_loadable_name(checkpoint_name: str) -> str:
    """Returns the name under which nnU-Net's predictor loads the file that `find_checkpoint` finds."""
    # 2.9 tries the other suffix itself.
    is_unreadable = not IS_NNUNET_2_9 and checkpoint_name.endswith(".safetensors")
    return checkpoint_name.removesuffix(".safetensors") + ".pth" if is_unreadable else checkpoint_name


def requires_final_checkpoint(*, val: bool, val_best: bool) -> bool:
    """Returns whether `nnUNetv2_train` with these flags needs a finished fold."""
    return val and not (val_best and IS_NNUNET_2_9)


# ---- Several processes


def set_ranks(trainer: Any, *, rank: int, world_size: int, local_world_size: int) -> None:
    """Turns nnU-Net's DDP mode off, and tells the trainer which process writes files and validates which cases."""
    trainer.is_ddp = False
    if IS_NNUNET_2_9:
        trainer.global_rank, trainer.world_size, trainer.local_world_size = rank, world_size, local_world_size
    else:
        trainer.local_rank = rank


def _fold_batch_axis(dice: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
    """Views (B, C, ...) as (1, C, B, ...), which has the same batch Dice."""

    def fold(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.transpose(0, 1)[None]

    return tuple(map(fold, arguments)), {name: fold(value) for name, value in keywords.items()}


def sum_batch_dice_over_ranks(dice: Any) -> None:
    """Makes nnU-Net's Dice loss, if it is a batch Dice, span the samples of all ranks, however they are divided."""
    # 2.8 compiles this module, and a compiled caller skips the hooks of that wrapper.
    dice = getattr(dice, "_orig_mod", dice)
    dice.ddp = True
    # 2.8 gathers one row of sums per sample, and fails or hangs unless all ranks have as many.
    if dice.batch_dice and not IS_NNUNET_2_9:
        dice.register_forward_pre_hook(_fold_batch_axis, with_kwargs=True)
