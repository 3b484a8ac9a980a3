"""Compiles the networks and losses of a training step."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

# Dynamo counts graphs per code object and runs eagerly past its limit of 8. All our networks share one `forward`.
_MAX_GRAPH_COUNT = 64


def compile_static(function: Function) -> Function:
    """Compiles a function or module with one graph per input shape.

    By default, the second shape that reaches the shared `forward` would make every later graph dynamic, and slower.
    """
    torch._dynamo.config.cache_size_limit = max(torch._dynamo.config.cache_size_limit, _MAX_GRAPH_COUNT)
    return torch.compile(function, dynamic=False)  # type: ignore[return-value]
