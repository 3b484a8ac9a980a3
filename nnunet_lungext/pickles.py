"""Loads the pickles that nnU-Net 2.8 writes, without letting them run code."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from nnunet_lungext.errors import LungextError

# The functions that rebuild a NumPy scalar or array. NumPy 1 pickles name `numpy.core`, NumPy 2 pickles `numpy._core`.
_NUMPY_FUNCTIONS: dict[str, Any] = {
    f"numpy.{core}.{name}": reduced[0]
    for core in ("core", "_core")
    for name, reduced in {
        "multiarray.scalar": np.float32(0).__reduce__(),
        "multiarray._reconstruct": np.zeros(1).__reduce__(),
        "numeric._frombuffer": np.zeros(1).__reduce_ex__(5),
    }.items()
}
_NUMPY_GLOBALS = _NUMPY_FUNCTIONS | {"numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray}
# Torch allows tensors and built-in types. nnU-Net's logger adds NumPy scalars.
_CHECKPOINT_GLOBALS: list[Any] = [
    *((value, name) for name, value in _NUMPY_GLOBALS.items() if name.endswith(("scalar", "dtype"))),
    *{type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["Float"] + "?"},
]


class _RestrictedUnpickler(pickle.Unpickler):
    allowed_globals: Mapping[str, Any]

    def find_class(self, module: str, name: str) -> Any:
        if (qualified_name := f"{module}.{name}") not in self.allowed_globals:
            raise pickle.UnpicklingError(f"it refers to {qualified_name}, which could run code")
        return self.allowed_globals[qualified_name]


def load_pickle(path: Path, extra_globals: Mapping[str, Any] | None = None) -> Any:
    """Loads a pickle that holds only built-in types, NumPy values and the `extra_globals`, given by qualified name.

    Raises:
        LungextError: If the file is corrupt, or refers to any other class or function.
    """
    with path.open("rb") as file:
        unpickler = _RestrictedUnpickler(file)
        unpickler.allowed_globals = _NUMPY_GLOBALS | dict(extra_globals or {})
        try:
            return unpickler.load()
        except (pickle.UnpicklingError, EOFError, ValueError, TypeError, AttributeError, LookupError) as error:
            raise LungextError(f"{path} was not loaded: {error}. Have nnU-Net write it again.") from error


def load_torch_pickle(path: Path | BinaryIO, *, mmap: bool) -> Any:
    """Loads a `.pth` file that holds only tensors, built-in types and NumPy scalars, onto the CPU.

    Raises:
        LungextError: If the file refers to any other class or function.
    """
    try:
        with torch.serialization.safe_globals(_CHECKPOINT_GLOBALS):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise LungextError(
            f"{path} was not loaded: it holds objects other than tensors and plain values, which could run code. "
            "If you trust the file, save it again without them."
        ) from error
