"""Rasterises the polygons of one slice, in (column, row) pixel coordinates."""

from collections.abc import Sequence

import numpy as np

# Allows for coordinates that were rounded to 0.01 mm.
_LATTICE_TOLERANCE_PIXELS = 0.05


def fill_polygons(polygons: Sequence[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """Returns which pixel centres lie inside an odd number of polygons, so that one inside another is a hole.

    A centre exactly on an edge counts on the left and top sides only, which keeps the area right on average.

    Args:
        polygons: Each Nx2 (column, row), closed or not. They may reach beyond the image.
        shape: Rows and columns.
    """
    # Rounded, so that noise in the last digits does not decide about centres on an edge.
    starts = np.concatenate(polygons).round(4)
    ends = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons]).round(4)
    first, stop = np.sort(np.ceil([starts[:, 1], ends[:, 1]]).clip(0, shape[0]).astype(int), axis=0)
    # One entry for each crossing of an edge with a row of centres.
    counts = stop - first
    edge = np.repeat(np.arange(len(starts)), counts)
    row = np.arange(len(edge)) - (np.cumsum(counts) - stop)[edge]
    (x0, y0), (x1, y1) = starts[edge].T, ends[edge].T
    column = np.ceil((x0 + (row - y0) * (x1 - x0) / (y1 - y0)).round(6)).clip(0, shape[1]).astype(int)
    toggles = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(toggles, (row, column), True)
    crossed = toggles[first.min() : stop.max()]
    np.logical_xor.accumulate(crossed, axis=1, out=crossed)
    return toggles[:, :-1]


def fill_pixel_chains(polygons: Sequence[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """As `fill_polygons`, for polygons that satisfy `is_pixel_chain`: the pixels on their edges are inside too."""
    polygons = [np.rint(polygon) for polygon in polygons]
    inside = fill_polygons(polygons, shape)
    edges = np.concatenate([compute_edges(polygon) for polygon in polygons]).astype(int)
    lengths = np.abs(edges).max(axis=1).clip(min=1)
    edge = np.repeat(np.arange(len(edges)), lengths)
    offsets = np.arange(len(edge)) - (np.cumsum(lengths) - lengths)[edge]
    pixels = np.concatenate(polygons).astype(int)[edge] + np.sign(edges)[edge] * offsets[:, None]
    columns, rows = pixels[((pixels >= 0) & (pixels < shape[::-1])).all(axis=1)].T
    inside[rows, columns] = True
    return inside


def is_pixel_chain(polygon: np.ndarray) -> bool:
    """Returns whether all vertices are pixel centres and all edges are horizontal, vertical or diagonal."""
    centres = np.rint(polygon)
    if np.abs(polygon - centres).max() > _LATTICE_TOLERANCE_PIXELS:
        return False
    across, down = np.abs(compute_edges(centres)).T
    return bool(((across == 0) | (down == 0) | (across == down)).all())


def compute_edges(polygon: np.ndarray) -> np.ndarray:
    """Returns the Nx2 vectors from each vertex to the next, including from the last to the first."""
    return np.diff(polygon, axis=0, append=polygon[:1])
