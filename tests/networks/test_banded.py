import torch

from nnunet_lungext.networks.banded import build_band_matrix


def test_build_band_matrix_shifts_the_taps_by_one_column_per_row():
    expected = [[1, 2, 3, 0, 0], [0, 1, 2, 3, 0], [0, 0, 1, 2, 3]]
    assert build_band_matrix(torch.tensor([[1, 2, 3], [0, 0, 0]]), 3).tolist() == [expected, [[0] * 5] * 3]
