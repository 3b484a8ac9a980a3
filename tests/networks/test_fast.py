"""The fast path against the plain network."""

import copy

import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from hypothesis import given
from hypothesis import strategies as st
from support.planned import DEVICE
from torch import nn
from torch.nn import functional

from nnunet_lungext.networks import fast
from nnunet_lungext.networks.fast import FastUNet, compute_dtype
from nnunet_lungext.networks.layout import channels_last
from nnunet_lungext.networks.norm import InstanceNorm, WholeSampleNorm, norm_by_formula, norm_by_sample


def by_module(x, weight, bias, eps):
    return torch.func.functional_call(InstanceNorm(len(weight), eps), {"weight": weight, "bias": bias}, x)


@pytest.mark.parametrize("form", [by_module, norm_by_formula, norm_by_sample])
@given(batch=st.integers(1, 3), channels=st.integers(1, 5), size=st.lists(st.integers(2, 26), min_size=2, max_size=3))
def test_each_form_of_the_norm_equals_torchs_with_its_gradients(form, batch, channels, size):
    torch.manual_seed(0)
    x = channels_last(3 * torch.randn(batch, channels, *size, device=DEVICE) + 2)
    inputs = [each.requires_grad_() for each in (x, *torch.randn(2, channels, device=DEVICE).clone().unbind())]
    ours, plain = form(*inputs, 1e-5), functional.instance_norm(x, weight=inputs[1], bias=inputs[2])
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)
    assert ours.movedim(1, -1).is_contiguous()
    slope = torch.randn_like(plain)
    gradients = [torch.autograd.grad(output, inputs, slope) for output in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-3)


def test_the_norm_does_not_drift_over_a_large_tile_of_air():
    torch.manual_seed(0)
    x = torch.full((1, 2, 24, 256, 256), -1.37)
    x[..., 60:190, 60:190] = torch.randn(1, 2, 24, 130, 130)
    # Batch norm on the same channels-last tile is off by 1e-2. With one thread, each sum is longest.
    assert (InstanceNorm(2)(channels_last(x)) - functional.instance_norm(x.double())).abs().max() < 3e-4


def unet(kind, dimensions, fast_norm):
    stock_norm = (getattr(nn, f"InstanceNorm{dimensions}d"), {"affine": True})
    norm = (InstanceNorm, {}) if fast_norm else stock_norm
    shape = (1, 3, [8, 16, 32], getattr(nn, f"Conv{dimensions}d"), 3, [1, 2, 2], 2, 3, 2, True)
    return kind(*shape, *norm, None, None, nn.LeakyReLU, {"inplace": True}, deep_supervision=True).to(DEVICE)


@pytest.mark.parametrize("kind", [PlainConvUNet, ResidualEncoderUNet])
@pytest.mark.parametrize("dimensions", [2, 3])
def test_the_fast_unet_takes_stock_weights_and_gives_stock_logits(kind, dimensions):
    torch.manual_seed(0)
    plain = unet(kind, dimensions, fast_norm=False)
    ours = FastUNet(unet(kind, dimensions, fast_norm=True)).accelerate("fp32")
    ours.load_state_dict(plain.state_dict())
    x = torch.randn(1, 1, *[8, 16, 24][-dimensions:], device=DEVICE)

    expected = plain(x)
    tolerance = 1e-4 if DEVICE.type == "cpu" else 1e-2
    torch.testing.assert_close(ours(x), expected, atol=tolerance, rtol=tolerance)
    mixed = copy.deepcopy(ours).accelerate("bf16")(x)[0]
    assert mixed.dtype == torch.float32
    assert mixed.is_contiguous()
    assert 1e-4 < (mixed - expected[0]).norm() / expected[0].norm() < 0.05


@pytest.mark.parametrize(
    ("precision", "device", "native", "dtype"),
    [
        ("auto", "cpu", True, torch.bfloat16),
        ("auto", "cpu", False, torch.float32),
        ("auto", "cuda", False, torch.float16),
        ("auto", "mps", True, torch.float32),
        ("fp32", "cuda", True, torch.float32),
        ("bf16", "cuda", False, torch.bfloat16),
    ],
)
def test_bf16_is_chosen_only_where_it_is_native(monkeypatch, precision, device, native, dtype):
    monkeypatch.setattr(fast, "has_native_bf16", lambda: native)
    assert compute_dtype(precision, device) == dtype


@pytest.mark.parametrize("shape", [(2, 1, 5, 6), (3, 4, 3, 5, 6)])
def test_the_gpu_form_of_the_one_group_norm_equals_torchs(shape):
    torch.manual_seed(0)
    norm, x = WholeSampleNorm(shape[1]), (2 * torch.randn(shape) + 1).requires_grad_()
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    ours, plain, slope = norm.by_formula(x), functional.group_norm(x, 1, norm.weight, norm.bias), torch.randn(shape)
    torch.testing.assert_close(ours, plain)
    gradients = [torch.autograd.grad(output, [x, *norm.parameters()], slope) for output in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
