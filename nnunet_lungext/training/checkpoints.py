"""The checkpoints of one fold: which are kept, and which one a training resumes from."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from nnunet_lungext.checkpoint_files import (
    BEST,
    FINAL,
    LATEST,
    PREVIOUS,
    CorruptCheckpointError,
    get_lungext_state,
    list_format_variants,
    open_checkpoint,
)
from nnunet_lungext.errors import LungextError


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turns a failed write of the checkpoint `path` into a `LungextError`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # Torch hides a failed write behind its failure to close the archive.
        failure = error.__context__ if isinstance(error.__context__, OSError) else error
        cause = getattr(failure, "strerror", None) or failure
        raise LungextError(
            f"{path} could not be written: {cause}. Earlier checkpoints are unharmed. Make room, and continue with --c."
        ) from error


def delete_previous(fold_directory: Path) -> None:
    for path in list_format_variants(fold_directory / PREVIOUS):
        path.unlink(missing_ok=True)


def keep_as_previous(latest: Path) -> None:
    """Gives the latest checkpoint a second name, so that there is one to fall back on once it has been replaced."""
    delete_previous(latest.parent)
    # Some file systems have no hard links.
    with suppress(OSError):
        latest.with_name(PREVIOUS).hardlink_to(latest)


def resumable_checkpoints(fold_directory: Path) -> list[Path]:
    """Lists them in both formats. Of two that are equally far, the earlier in this list holds more."""
    names = (FINAL, LATEST, PREVIOUS, BEST)
    return [path for name in names for path in list_format_variants(fold_directory / name) if path.is_file()]


def is_final(path: Path) -> bool:
    return path.stem == Path(FINAL).stem


def newest_intact(fold_directory: Path) -> tuple[Path, list[Path]]:
    """Returns the checkpoint that is furthest in training and intact, and those that were found corrupt.

    One that holds the whole state is worth the few minutes by which the best may be ahead of it.
    """
    progress, corrupt, best_lacks_parts = {}, [], False
    for path in resumable_checkpoints(fold_directory):
        try:
            state = get_lungext_state(open_checkpoint(path), path)
        except CorruptCheckpointError:
            corrupt.append(path)
            continue
        if is_final(path):
            return path, corrupt
        progress[path] = state["step"], state["epochs"]
        best_lacks_parts |= bool(state["resume_only"])
    if best_lacks_parts:
        progress = {path: position for path, position in progress.items() if path.stem != Path(BEST).stem}
    if not progress:
        raise LungextError(
            f"Every checkpoint in {fold_directory} is corrupt. Restore one from a backup, or move that folder away to "
            "start anew."
        )
    return max(progress, key=progress.__getitem__), corrupt


def restore_state_strides(optimizer: torch.optim.Optimizer) -> None:
    """Gives each loaded state tensor its parameter's strides.

    Safetensors stores tensors contiguously, and a fused optimiser would pair the elements of a channels-last parameter
    with the wrong momentum.
    """
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == parameter.shape and value.ndim > 1:
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
