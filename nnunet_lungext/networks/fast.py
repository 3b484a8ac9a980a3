"""The fast execution path: mixed precision and the channels-last layout, inside the network itself.

Being inside the network, it also serves stock `nnUNetv2_predict`. Parameter names stay those of the plain network.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn

from nnunet_lungext.networks.allocator import reuse_large_blocks
from nnunet_lungext.networks.convolution import use_fast_convolutions
from nnunet_lungext.networks.layout import is_eager_cpu
from nnunet_lungext.settings import Precision


@torch.compiler.assume_constant_result
def has_native_bf16() -> bool:
    """Returns whether the CPU has AVX-512's bf16 instructions."""
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    # Older versions of torch have no public query.
    return torch.cpu._is_avx512_bf16_supported()


def compute_dtype(precision: Precision, device_type: str) -> torch.dtype:
    """Returns the type that convolutions run in: for `auto`, fp16 on CUDA and bf16 on a CPU that has it natively."""
    if precision == "auto" and device_type == "cuda":
        return torch.float16
    if precision == "bf16" or (precision == "auto" and device_type == "cpu" and has_native_bf16()):
        return torch.bfloat16
    return torch.float32


class FastNetwork(nn.Module):
    """Base of all our networks. A subclass writes `compute` in place of `forward`, and its builder calls `accelerate`.

    Inputs and outputs are fp32 tensors in torch's usual layout, so losses and nnU-Net's predictor see nothing of this.
    """

    precision: Precision = "fp32"

    def accelerate(self, precision: Precision) -> Self:
        self.precision = precision
        use_fast_convolutions(self)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d):
                # Unlike contiguous(), this also marks a kernel that has one input channel, and so its output.
                layout = torch.channels_last_3d if module.weight.ndim == 5 else torch.channels_last
                module.weight.data = module.weight.data.to(memory_format=layout)
        return self

    def compute(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | list[Tensor]:
        raise NotImplementedError

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_eager_cpu(x):
            reuse_large_blocks()
        dtype = compute_dtype(self.precision, x.device.type)
        mixed = dtype != torch.float32
        with torch.autocast(x.device.type, dtype if mixed else None, enabled=mixed):
            output = self.compute(x, *args, **kwargs)
        if isinstance(output, Tensor):
            return output.contiguous().float()
        return [scale.contiguous().float() for scale in output]


class FastUNet(FastNetwork):
    """One of nnU-Net's own U-Nets on the fast path."""

    def __init__(self, planned: Any) -> None:
        super().__init__()
        self.encoder = planned.encoder
        self.decoder = planned.decoder

    def compute(self, x: Tensor) -> Tensor | list[Tensor]:
        return self.decoder(self.encoder(x))
