"""A one-dimensional filter as a banded matrix, which moves its work to matrix multiplication units."""

from torch import Tensor
from torch.nn import functional


def build_band_matrix(taps: Tensor, row_count: int) -> Tensor:
    """Builds the matrix of a cross-correlation without padding.

    It is built by padding and reshaping, since the gradient of an indexed lookup would need contended atomic additions.

    Args:
        taps: Filters, (..., k).
        row_count: The length n of the filtered signal.

    Returns:
        (..., n, n + k - 1), whose row i holds the taps from column i on, and zeros elsewhere.
    """
    period = taps.shape[-1] + row_count
    repeated = functional.pad(taps, (0, row_count)).unsqueeze(-2).expand(*taps.shape[:-1], row_count, period)
    return repeated.flatten(-2)[..., : row_count * (period - 1)].unflatten(-1, (row_count, period - 1))
