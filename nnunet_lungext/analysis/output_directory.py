"""Replaces the files of one command's output together, and only those that the same command wrote."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import PARTIAL_PREFIX

_SIGNATURE_BYTES = 200
_LOCK_NAME = ".lungext.lock"
_LOCK_TIMEOUT_SECONDS = 60


def validate_output_directory(output_directory: Path, signatures: Mapping[str, str]) -> None:
    """Protects files of other programs, such as nnU-Net's `summary.json` or a dataset's `cases.csv`.

    Args:
        output_directory: The directory to write to. It need not exist.
        signatures: For each file name, text that this command writes near the start of that file.

    Raises:
        LungextError: If `output_directory` is a file, or an existing file lacks its signature.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise LungextError(f"{output_directory} is a file. Name a directory for the output.")
    for name, signature in signatures.items():
        if (path := output_directory / name).exists():
            with path.open("rb") as file:
                if signature.encode() not in file.read(_SIGNATURE_BYTES):
                    raise LungextError(
                        f"{path} was not written by this command and would be lost. Choose another directory."
                    )


@contextmanager
def replace_files(output_directory: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yields a staging directory, whose files then replace those in `output_directory` together.

    After an exception the old files are unchanged. A killed process can leave files missing, but never files of two
    runs.

    Args:
        output_directory: Is created if it does not exist.
        names: The files that the caller writes. The first exists only while all the others do.

    Raises:
        LungextError: If a write fails, or another process holds the directory's lock past the timeout.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    staging_directory = output_directory / f"{PARTIAL_PREFIX}output"
    try:
        with FileLock(output_directory / _LOCK_NAME, timeout=_LOCK_TIMEOUT_SECONDS), ExitStack() as cleanup:
            # Under the lock, an existing staging directory belongs to a killed process.
            shutil.rmtree(staging_directory, ignore_errors=True)
            cleanup.callback(shutil.rmtree, staging_directory, ignore_errors=True)
            backup_directory = staging_directory / "backup"
            backup_directory.mkdir(parents=True)
            yield staging_directory
            old_names = [name for name in names if (output_directory / name).exists()]
            _rename_all(
                [(output_directory / name, backup_directory / name) for name in old_names]
                + [(staging_directory / name, output_directory / name) for name in reversed(names)]
            )
    except Timeout as error:
        raise LungextError(f"Another process is writing to {output_directory}. Wait for it, or stop it.") from error
    except OSError as error:
        raise LungextError(
            f"Writing to {output_directory} failed ({error.strerror or error}), and no file was replaced. "
            "Check its free space and permissions."
        ) from error


def _rename_all(renames: Sequence[tuple[Path, Path]]) -> None:
    """Renames each (source, target) in order, and reverts the completed renames on an exception."""
    with ExitStack() as rollback:
        for source, target in renames:
            source.replace(target)
            rollback.callback(target.replace, source)
        rollback.pop_all()
