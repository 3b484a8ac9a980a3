"""Upper limits on the sizes that a DICOM file declares. Each is checked before memory is allocated for it."""

MAX_ROWS_OR_COLUMNS = 4096
# A SEG of 117 organs on 2000 slices, with its empty frames.
MAX_FRAME_COUNT = 250_000
MAX_INFLATED_BYTES = 2**30
MAX_CONTOUR_POINTS = 10_000_000
MAX_CONTOUR_PIXELS_PER_SLICE = 1_000_000


class UnsupportedDataError(ValueError):
    """A file that need not be corrupt cannot be used. The message is a predicate and a remedy, without the subject."""


def validate_size(size: float, limit: int, quantity: str) -> None:
    """Raises `UnsupportedDataError` if `size` exceeds `limit`. `quantity` is the plural noun for the message."""
    if size > limit:
        raise UnsupportedDataError(
            f"declares {size:,.0f} {quantity}, above the limit of {limit:,}. Export it again, or a smaller part of it."
        )
