"""Reads the postprocessing that `nnUNetv2_find_best_configuration` chose."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation

from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import read_json
from nnunet_lungext.pickles import load_pickle

_FUNCTIONS = {function.__name__: function for function in [remove_all_but_largest_component_from_segmentation]}


def find_postprocessing(path: Path | str) -> Path:
    """Returns `path`, or the `.json` file beside a missing `.pkl` file, which nnU-Net 2.9 no longer writes."""
    path = Path(path)
    is_replaced = path.suffix == ".pkl" and not path.exists() and path.with_suffix(".json").is_file()
    return path.with_suffix(".json") if is_replaced else path


def read_postprocessing(path: Path) -> tuple[list[Callable[..., Any]], list[dict[str, Any]]]:
    """Returns the functions and their keyword arguments, for nnU-Net's `apply_postprocessing`.

    Args:
        path: A `postprocessing.json` or `postprocessing.pkl`. It can name nnU-Net's own functions only.
    """
    try:
        if path.suffix == ".json":
            content = read_json(path)
            functions = [_FUNCTIONS[name] for name in content["postprocessing_fns"]]
            arguments = content["postprocessing_kwargs"]
        else:
            allowed_globals = {f"{function.__module__}.{name}": function for name, function in _FUNCTIONS.items()}
            functions, arguments = load_pickle(path, allowed_globals)
        if all(function in _FUNCTIONS.values() for function in functions) and len(functions) == len(arguments):
            return functions, arguments
    except (ValueError, TypeError, LookupError):
        pass
    raise LungextError(f"{path} is not a postprocessing file as nnUNetv2_find_best_configuration writes it.")
