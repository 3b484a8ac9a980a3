import pytest
import torch

from nnunet_lungext.threads import limit_torch_threads


@pytest.mark.parametrize(("variable", "expected"), [("3", 3), ("2,1", 2), ("16", 4), ("", 4), ("0", 4), ("many", 4)])
def test_limit_torch_threads_takes_the_lower_of_the_cores_and_omp_num_threads(monkeypatch, variable, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    original_count = torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        assert (limit_torch_threads(4), torch.get_num_threads()) == (expected, expected)
    finally:
        torch.set_num_threads(original_count)
