"""Limits torch's CPU threads."""

import os

import torch

from nnunet_lungext.parallel import usable_cores


def limit_torch_threads(core_count: int | None = None) -> int:
    """Lowers torch's thread count to `core_count` (by default the usable cores) and `OMP_NUM_THREADS`, and returns it.

    With `-device cpu`, nnU-Net's commands ask for one thread per core of the machine, whatever this process may use.
    """
    # OpenMP takes a list, with one count per level of nesting.
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limits = [torch.get_num_threads(), core_count or usable_cores()]
    if requested.isdecimal() and int(requested) > 0:
        limits.append(int(requested))
    torch.set_num_threads(min(limits))
    return min(limits)
