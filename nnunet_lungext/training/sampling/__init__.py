"""Patch sampling and augmentation on the training device, by nnU-Net's recipe."""

from nnunet_lungext.training.sampling.loader import BatchLoader, LimitedStream, load_batches
from nnunet_lungext.training.sampling.source import PatchSource

__all__ = ["BatchLoader", "LimitedStream", "PatchSource", "load_batches"]
