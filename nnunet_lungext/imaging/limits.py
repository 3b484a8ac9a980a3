"""The size limits of a volume, which are checked against its header before any voxel is read."""

from nnunet_lungext.errors import LungextError

MAX_VOXEL_COUNT = 10**9
# That many voxels of float64. Only a segmentation with several layers can exceed it.
MAX_DATA_BYTES = 8 * MAX_VOXEL_COUNT
# Bounds the time spent on anything but voxels: headers, NIfTI extensions and trailing compressed data.
MAX_EXTRA_BYTES = 64 << 20


def check_size(voxel_count: int, name: str) -> None:
    """Raises `LungextError` if `voxel_count` exceeds `MAX_VOXEL_COUNT`. `name` identifies the volume in the message."""
    if voxel_count > MAX_VOXEL_COUNT:
        raise LungextError(
            f"{name} has {voxel_count:,} voxels, and the limit is {MAX_VOXEL_COUNT:,}. Crop it to the chest."
        )


def check_extra_bytes(byte_count: int, name: str) -> None:
    """Raises `LungextError` if `byte_count`, the size of a file's non-voxel data, exceeds `MAX_EXTRA_BYTES`."""
    if byte_count > MAX_EXTRA_BYTES:
        raise LungextError(
            f"{name} exceeds the limit of {MAX_EXTRA_BYTES >> 20} MiB of data besides the voxels that its header "
            "declares. Export it again."
        )
