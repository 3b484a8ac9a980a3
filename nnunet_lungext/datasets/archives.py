"""Extracts zip and tar archives within a limit on their expansion."""

import errno
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import atomic_path
from nnunet_lungext.imaging.walking import is_hidden
from nnunet_lungext.progress import progress_bar

# CT compresses about 3:1. Masks compress 1000:1, but are a small part of a download.
MAX_EXPANSION_RATIO = 100
EXPANSION_ALLOWANCE_BYTES = 1 << 30
MAX_NESTING_DEPTH = 4
# Every member counts as at least this size, which also limits their number.
_MIN_MEMBER_BYTES = 1 << 16
_MAX_TAR_HEADER_BYTES = 1 << 20
_ARCHIVE_EXTENSIONS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_COMPRESSION_MAGICS = (b"\x1f\x8b", b"\xfd7zXZ", b"BZh")
_CHUNK_BYTES = 1 << 20
_Members = Iterator[tuple[PurePosixPath, Callable[[], Any]]]


class ArchiveLimitError(LungextError):
    """An archive exceeds a limit. Unlike a corrupt archive, it stops the conversion."""


@dataclass
class ExpansionBudget:
    """Counts the bytes that all archives of one download, of `download_bytes` on disk, expand to."""

    download_bytes: int
    expanded_bytes: int = 0

    def add_member(self, archive_name: str, size_bytes: int) -> None:
        """Counts a member before it is decompressed, and raises `ArchiveLimitError` if that exceeds the limit."""
        self.expanded_bytes += max(size_bytes, _MIN_MEMBER_BYTES)
        limit_bytes = EXPANSION_ALLOWANCE_BYTES + MAX_EXPANSION_RATIO * self.download_bytes
        if self.expanded_bytes > limit_bytes:
            raise ArchiveLimitError(
                f"{archive_name} expands past the limit of {limit_bytes / 2**30:.1f} GiB "
                f"({EXPANSION_ALLOWANCE_BYTES / 2**30:g} GiB plus {MAX_EXPANSION_RATIO} times the download's size, at "
                f"{_MIN_MEMBER_BYTES >> 10} KiB or more per file). If you trust it, extract it yourself first."
            )


def is_archive(name: str) -> bool:
    """Returns whether a file name has the extension of a zip or tar archive."""
    return name.lower().endswith(_ARCHIVE_EXTENSIONS)


def extract_archive(
    path: Path,
    name: str,
    output_directory: Path,
    member_filter: Callable[[PurePosixPath], object],
    budget: ExpansionBudget,
) -> list[PurePosixPath]:
    """Extracts an archive's regular, non-hidden files, except those that an earlier call has already extracted.

    Args:
        path: The archive. Its content decides the format, whatever its extension.
        name: The archive's name in error messages.
        output_directory: Receives the files.
        member_filter: Selects members by their relative path.
        budget: Shared by all archives of a download.

    Returns:
        The sorted paths of the selected members, relative to `output_directory`.

    Raises:
        LungextError: If the archive is truncated, corrupt, unsupported or past the limit.
        OSError: If it cannot be read or its files cannot be written.
    """

    def select_member(member_name: str) -> PurePosixPath | None:
        # Without "/" and "..", no name leads out of the output directory.
        parts = [part for part in member_name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        member = PurePosixPath(*parts)
        return member if parts and not any(map(is_hidden, parts)) and member_filter(member) else None

    extracted = set()
    try:
        list_members = _select_reader(path, name)
        with progress_bar() as bar, bar.open(path, "rb", description=f"Extracting {path.name}") as raw:
            for member, open_member in list_members(raw, name, select_member, budget):
                output_path = output_directory / member
                if not output_path.exists():
                    output_path.parent.mkdir(parents=True, exist_ok=True)
                    with open_member() as source, atomic_path(output_path) as temporary, temporary.open("wb") as target:
                        shutil.copyfileobj(source, target, getattr(source, "chunk_bytes", _CHUNK_BYTES))
                extracted.add(member)
    except (tarfile.TarError, zipfile.BadZipFile, OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        # gzip and bz2 report invalid data without an errno, and seeking to a corrupt zip offset gives EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise OSError(
                f"{name} cannot be extracted to {output_directory}: {error.strerror}. Check the free space, quota and "
                "permissions, then run the command again."
            ) from error
        cause = str(error).partition("\n")[0].rstrip(":")
        raise LungextError(f"{name} is truncated or corrupt ({cause}). Download it again.") from error
    except RuntimeError as error:
        # What zipfile raises for a password or a compression method that it lacks.
        raise LungextError(f"{name} cannot be extracted ({error}). Extract it yourself first.") from error
    return sorted(extracted)


def _select_reader(path: Path, name: str) -> Callable[..., _Members]:
    with path.open("rb") as file:
        head = file.read(tarfile.BLOCKSIZE)
    if not head or head.startswith(_COMPRESSION_MAGICS) or head[257:262] == b"ustar":
        return _list_tar_members
    if path.with_suffix(".z01").is_file():
        raise LungextError(f"{name} is one part of a split zip archive. Extract it yourself first.")
    if head.startswith(b"PK") or zipfile.is_zipfile(path):
        return _list_zip_members
    try:
        # The original tar format has a checksum but no magic number.
        tarfile.TarInfo.frombuf(head, "utf-8", "surrogateescape")
    except tarfile.HeaderError as error:
        raise LungextError(
            f"{name} is not a zip or tar archive, despite its extension. If it is in another format, extract it "
            "yourself first; if it is an error page, download it again."
        ) from error
    return _list_tar_members


def _list_zip_members(
    raw: IO[bytes], name: str, select_member: Callable[[str], PurePosixPath | None], budget: ExpansionBudget
) -> _Members:
    with zipfile.ZipFile(raw) as archive:
        members = [
            (member, info)
            for info in archive.infolist()
            if not info.is_dir() and (member := select_member(info.filename))
        ]
        # zipfile never returns more than a member's declared size.
        for _, info in members:
            budget.add_member(name, info.file_size)
        yield from ((member, partial(_open_zip_member, archive, info)) for member, info in members)


def _open_zip_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    source: Any = archive.open(info)
    if info.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        # For these methods, zipfile expands all that it reads in memory, and 4 KiB of bzip2 can hold gigabytes.
        source.MIN_READ_SIZE = source.chunk_bytes = 64
    return source


def _list_tar_members(
    raw: IO[bytes], name: str, select_member: Callable[[str], PurePosixPath | None], budget: ExpansionBudget
) -> _Members:
    extended_header_types = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE, b"X")

    class BoundedTarInfo(tarfile.TarInfo):
        def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
            """tarfile's hook for subclasses. It runs before an extended header is read into memory."""
            if self.type in extended_header_types and self.size > _MAX_TAR_HEADER_BYTES:
                raise ArchiveLimitError(
                    f"{name} has a header of {self.size} bytes, past the limit of {_MAX_TAR_HEADER_BYTES}. "
                    "If you trust it, extract it yourself first."
                )
            return super()._proc_member(archive)  # type: ignore[misc]

    with tarfile.open(fileobj=raw, tarinfo=BoundedTarInfo) as archive:
        for info in archive:
            # Skipping a member of a compressed tar decompresses it too.
            budget.add_member(name, info.size)
            if info.isfile() and (member := select_member(info.name)):
                yield member, partial(archive.extractfile, info)
        # tarfile ends without an error where a file is truncated between two members, or a header is corrupt. A
        # complete one continues with only empty blocks. Reading them also reaches the checksum of a compressed one.
        if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
            raise EOFError("its list of files is incomplete")
        while chunk := archive.fileobj.read(_CHUNK_BYTES):
            budget.add_member(name, len(chunk))
            if chunk.count(0) < len(chunk):
                raise EOFError("its list of files is incomplete")
