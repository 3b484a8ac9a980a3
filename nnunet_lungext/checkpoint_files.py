"""Finds, verifies, opens and writes checkpoint files, for training, export and prediction alike.

A checkpoint is nnU-Net's dictionary. Ours have one more key, which holds tensors and built-in types only.
"""

import errno
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from isal import isal_zlib

from nnunet_lungext import compat
from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import atomic_path
from nnunet_lungext.pickles import load_torch_pickle
from nnunet_lungext.redaction import redact_dataset_json

# Format 1 lists `training_cases` by name, where format 2 has `seen_data`.
FORMAT_VERSION = 2
KEY = "lungext"
FINAL, LATEST, PREVIOUS, BEST = (
    f"checkpoint_{name}{compat.CHECKPOINT_SUFFIXES[0]}" for name in ("final", "latest", "previous", "best")
)


class CorruptCheckpointError(LungextError):
    """A checkpoint file cannot be parsed, or does not match its checksum."""


def list_format_variants(path: Path) -> list[Path]:
    """Returns `path`, and then the same checkpoint's path in the other nnU-Net version's format."""
    if path.suffix not in compat.CHECKPOINT_SUFFIXES:
        return [path]
    return [path, *(path.with_suffix(suffix) for suffix in compat.CHECKPOINT_SUFFIXES if suffix != path.suffix)]


def find_checkpoint(path: Path) -> Path | None:
    """Returns the first of `list_format_variants` that exists."""
    return next((variant for variant in list_format_variants(path) if variant.is_file()), None)


def open_checkpoint(path: Path | str) -> dict[str, Any]:
    """Verifies and loads a checkpoint of ours or of stock nnU-Net, onto the CPU. The file cannot run code.

    The tensors of a `.pth` file are memory-mapped, so copy those that must outlive the file.

    Raises:
        CorruptCheckpointError: If the file is truncated or does not match its checksum.
        LungextError: If it holds arbitrary objects, no network weights, or a later format.
    """
    path = Path(path)
    checkpoint = _load_safetensors(path) if path.suffix == ".safetensors" else _load_pth(path)
    if checkpoint is None:
        raise CorruptCheckpointError(f"{path} is corrupt, or no checkpoint. Copy it again, or use another.")
    if not isinstance(checkpoint, dict) or "network_weights" not in checkpoint:
        raise LungextError(f"{path} is not a checkpoint of nnU-Net v2. Use another.")
    if checkpoint.get(KEY, {}).get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise LungextError(f"{path} was written by a later nnunet_lungext. Upgrade this one.")
    return checkpoint


def get_lungext_state(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns our part of the checkpoint that was opened from `path`, or raises a `LungextError` if it has none."""
    if KEY not in checkpoint:
        raise LungextError(f"{path} was not written by a trainer of nnunet_lungext. Use another, or move it away.")
    return checkpoint[KEY]


def write_checkpoint(path: Path, stock_checkpoint: dict[str, Any], state: dict[str, Any]) -> None:
    """Atomically writes nnU-Net's dictionary with our `state` added, and deletes the file in the other format."""
    checkpoint = stock_checkpoint | {KEY: {"format": FORMAT_VERSION, **state}}
    # Those of a resumed or exported checkpoint are as an earlier release stored them.
    if "dataset_json" in (arguments := checkpoint.get("init_args", {})):
        checkpoint["init_args"] = arguments | {"dataset_json": redact_dataset_json(arguments["dataset_json"])}
    # Unlike the zip archive of a .pth file, safetensors has no checksum of its own.
    if path.suffix == ".safetensors":
        checkpoint[KEY]["checksum"] = _compute_checksum(checkpoint)
    with atomic_path(path) as partial:
        compat.save_checkpoint_file(checkpoint, partial)
    for superseded in list_format_variants(path)[1:]:
        superseded.unlink(missing_ok=True)


def _load_pth(path: Path) -> Any:
    """Returns None unless the zip archive's checksums match, which torch would not verify."""
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip() is not None:
                return None
        # A corrupt archive raises errors of many types.
        except Exception as error:
            # A transient error of a network file system says nothing about the file.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            return None
    try:
        return load_torch_pickle(path, mmap=True)
    # A zip archive that `torch.save` did not write.
    except RuntimeError:
        return None


def _load_safetensors(path: Path) -> Any:
    """Returns None if the file cannot be parsed or does not match our checksum. Stock checkpoints have none."""
    try:
        checkpoint = compat.load_safetensors_checkpoint(path)
    except ValueError:
        return None
    expected = checkpoint.get(KEY, {}).pop("checksum", None)
    return checkpoint if expected is None or expected == _compute_checksum(checkpoint) else None


def _compute_checksum(value: Any, checksum: int = 0) -> int:
    """Returns the CRC-32 of nested tensors and plain values, whatever their device and strides."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, torch.Tensor):
        checksum = _compute_checksum([value.dtype, *value.shape], checksum)
        content = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return isal_zlib.crc32(content.data, checksum)
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            checksum = _compute_checksum(item, checksum)
        return checksum
    return isal_zlib.crc32(f"{value};".encode(errors="surrogatepass"), checksum)
