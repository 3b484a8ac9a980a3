"""Stored cases and a stand-in trainer for the tests and the benchmark of patch sampling."""

import pickle
from types import SimpleNamespace

import blosc2
import numpy as np
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from scipy.ndimage import zoom
from support.planned import DEVICE, LABELS
from torch.utils._python_dispatch import TorchDispatchMode

PATCH_SIZES = {"3d": (8, 12, 10), "dummy_2d": (4, 16, 14), "2d": (12, 10)}


class SamplingTrainer:
    """What PatchSource and nnU-Net's loader read from a trainer. `labels` is a key of LABELS, or such an entry."""

    configure_rotation_dummyDA_mirroring_and_inital_patch_size = (
        nnUNetTrainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size
    )
    oversample_foreground_percent = 0.33

    def __init__(self, patch_size, *, labels="classes", masked=(False,), batch_size=2, scale_count=2, device=DEVICE):
        self.device, self.batch_size = device, batch_size
        self.configuration_manager = SimpleNamespace(
            patch_size=list(patch_size), spacing=[2.0, 1.0, 1.0][-len(patch_size) :], use_mask_for_norm=list(masked)
        )
        entry = LABELS[labels] if isinstance(labels, str) else labels
        self.label_manager = LabelManager(entry["labels"], entry.get("regions_class_order"))
        self.scales = [[0.5**level] * len(patch_size) for level in range(scale_count)]

    def _get_deep_supervision_scales(self):
        return self.scales

    def print_to_log_file(self, text):
        pass


def build_stock_transforms(trainer):
    plan, labels = trainer.configuration_manager, trainer.label_manager
    rotation, dummy_2d, _, mirror_axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    return nnUNetTrainer.get_training_transforms(
        plan.patch_size,
        rotation,
        trainer.scales,
        mirror_axes,
        dummy_2d,
        plan.use_mask_for_norm,
        regions=labels.foreground_regions if labels.has_regions else None,
        ignore_label=labels.ignore_label,
    )


def build_stock_loader(trainer, cases, transforms):
    _, _, enlarged_size, _ = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    patch_size, share = trainer.configuration_manager.patch_size, trainer.oversample_foreground_percent
    return nnUNetDataLoader(
        cases, trainer.batch_size, enlarged_size, patch_size, trainer.label_manager, share, transforms=transforms
    )


def generate_case(shape, *, channel_count=1, max_label=3, seed=0):
    """Returns noise (C, *shape), and blocks (1, *shape) with the labels from -1 to `max_label`."""
    rng = np.random.default_rng(seed)
    blocks = rng.integers(-1, max_label + 1, [-(-length // 3) for length in shape], dtype=np.int8)
    segmentation = zoom(blocks, np.divide(shape, blocks.shape), order=0, mode="nearest")[None]
    return rng.standard_normal((channel_count, *shape), dtype=np.float32), segmentation


def store_cases(directory, arrays, *, class_keys=(1, 2), patch_size=(8, 8, 8)):
    """Writes each (data, segmentation) as `case0`, `case1` and so on, and returns nnU-Net's dataset of them."""
    for index, (data, segmentation) in enumerate(arrays):
        for suffix, array in (("", data), ("_seg", segmentation)):
            blocks, chunks = comp_blosc2_params(array.shape, patch_size, array.itemsize)
            blosc2.asarray(array, urlpath=str(directory / f"case{index}{suffix}.b2nd"), blocks=blocks, chunks=chunks)
        voxels = {key: np.argwhere(np.isin(segmentation, key)) for key in class_keys}
        locations = {key: found[:: 1 + len(found) // 10_000] for key, found in voxels.items()}
        (directory / f"case{index}.pkl").write_bytes(pickle.dumps({"class_locations": locations}))
    return nnUNetDatasetBlosc2(str(directory), [f"case{index}" for index in range(len(arrays))])


class OperationRecorder(TorchDispatchMode):
    """Lists the names of the torch operations in this thread, views included."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


def assert_same_batches(actual, expected):
    for batch, other in zip(actual, expected, strict=True):
        assert batch.keys() == other.keys()
        for name, patches in batch.items():
            assert patches.get("keys") == other[name].get("keys")
            torch.testing.assert_close(patches | {"keys": 0}, other[name] | {"keys": 0}, rtol=0, atol=0)
