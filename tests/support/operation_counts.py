"""Counts the operations that a step dispatches outside compiled graphs. benchmarks/training.py uses it too."""

import torch


def count_eager_operations(run_step):
    """Counts outermost ATen calls, views included. Compiled graphs need a backend that traces the backward pass too."""

    def is_nested(event):
        parent = event.cpu_parent
        enclosing = ("aten::", "Torch-Compiled Region", "CompiledFunction")
        return parent is not None and (parent.name.startswith(enclosing) or is_nested(parent))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run_step()
    return sum(event.name.startswith("aten::") and not is_nested(event) for event in profile.events())
