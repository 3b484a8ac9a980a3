"""Files that appear whole or not at all."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from isal import isal_zlib

from nnunet_lungext.errors import LungextError

PARTIAL_PREFIX = ".partial-"
# The plans of nnU-Net have a depth of 7.
MAX_JSON_DEPTH = 100


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write to, with the same ending, and moves it to `path` if no error occurs."""
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        # A failed write has no file name, and the name of the partial file means nothing to the user.
        if error.errno and error.filename in (None, str(partial)) and error.filename2 is None:
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path | str, content: Any) -> None:
    with atomic_path(Path(path)) as partial:
        partial.write_text(json.dumps(content, indent=4) + "\n", encoding="utf-8")


def read_json(path: Path | str) -> Any:
    """Returns the content of a JSON file. Raises `LungextError` if it is invalid or nested too deeply."""
    try:
        return parse_json(Path(path).read_bytes(), str(path))
    except ValueError as error:
        raise LungextError(f"{path} is not valid JSON ({error}). Mend it, or write it again.") from error


def parse_json(text: str | bytes, name: str) -> Any:
    """Returns the value of a JSON text. `name` identifies the text in the error message.

    Raises:
        ValueError: If `text` is not valid JSON.
        LungextError: If its arrays and objects are nested deeper than `MAX_JSON_DEPTH`.
    """
    with suppress(RecursionError):
        content = json.loads(text)
        values = [content]
        for _ in range(MAX_JSON_DEPTH + 1):
            containers = [value for value in values if isinstance(value, list | dict)]
            if not containers:
                return content
            values = [value for each in containers for value in (each.values() if isinstance(each, dict) else each)]
    raise LungextError(f"{name} exceeds the limit of {MAX_JSON_DEPTH} levels of JSON nesting. Check that it is right.")


def file_stamp(path: Path) -> list[int]:
    """Returns numbers that change with a file's content, without reading it all.

    A gzip file ends in its own checksum, which unlike the modification time survives a copy.
    """
    status = path.stat()
    if path.suffix != ".gz":
        return [status.st_size, status.st_mtime_ns]
    with path.open("rb") as file:
        file.seek(max(0, status.st_size - 8))
        return [status.st_size, int.from_bytes(file.read())]


def content_stamp(path: Path) -> list[int]:
    """As `file_stamp`, but by the content alone, for which any file but a gzip file is read."""
    if path.suffix == ".gz":
        return file_stamp(path)
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = isal_zlib.crc32(chunk, checksum)
        return [file.tell(), checksum]
