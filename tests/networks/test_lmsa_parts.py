"""Each fast part of LMSA-Net against its plain form, and the values that can be worked out by hand."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.planned import DEVICE
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_lungext.networks.lmsa.acon import AconC, MetaAcon, acon
from nnunet_lungext.networks.lmsa.axis_gates import CoordinateAttention, LocalChannelAttention, lca_kernel_size
from nnunet_lungext.networks.lmsa.msca import MultiScaleAttention, MultiScaleContext
from nnunet_lungext.networks.lmsa.segmenter import EncoderStage, InterpolatingDecoder, NormAndActivation
from nnunet_lungext.networks.norm import InstanceNorm
from nnunet_lungext.networks.upsampling import upsample, upsample_by_shifts
from nnunet_lungext.settings.lmsa import LmsaSettings

SIZES = [(5, 7), (3, 5, 7)]
PLANNED = SimpleNamespace(
    kernel_sizes=[(3, 3)] * 2,
    strides=[(1, 1), (1, 2)],
    conv_op=nn.Conv2d,
    conv_bias=False,
    norm_op=InstanceNorm,
    norm_op_kwargs={},
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_map(*shape):
    return torch.randn(*shape, device=DEVICE, requires_grad=True)


def assert_same_with_gradients(fast, plain, inputs, tolerance=1e-4):
    """The tolerance is a share of each tensor's largest value."""
    seed = torch.randn_like(plain)
    results = [(output.float(), *torch.autograd.grad(output.float(), inputs, seed)) for output in (fast, plain)]
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * max(expected.abs().max().item(), 1))


def plain_context(module, x):
    def depthwise(x, kernel):
        convolution = functional.conv3d if x.ndim == 5 else functional.conv2d
        return convolution(x, kernel, padding="same", groups=len(kernel))

    # In double precision, torch uses none of oneDNN's kernels.
    total = local = depthwise(x.double(), module.box.double())
    for strips in module.strips:
        branch = local
        for axis, taps in zip(module.axes, strips.double(), strict=True):
            branch = depthwise(branch, taps.view(len(taps), 1, *(-1 if a == axis else 1 for a in range(x.ndim - 2))))
        total = total + branch
    return total.float()


def plain_profiles(x):
    axes = range(2, x.ndim)
    return [x.mean([other for other in axes if other != axis]) for axis in axes]


def plain_gating(x, gates):
    for axis, gate in enumerate(gates, 2):
        x = x * gate.view([length if index in (0, 1, axis) else 1 for index, length in enumerate(x.shape)])
    return x


@given(
    kernel=st.sampled_from([(3, 3), (1, 3), (3, 1), (3, 3, 3), (1, 3, 3), (3, 1, 3), (3, 3, 1)]),
    size=st.tuples(st.integers(1, 7), st.integers(1, 13), st.integers(1, 24)),
    batch=st.integers(1, 2),
    channels=st.sampled_from([1, 3, 12]),
)
def test_the_context_equals_plain_depthwise_convolutions(kernel, size, batch, channels):
    module = MultiScaleContext(channels, kernel).to(DEVICE)
    x = random_map(batch, channels, *size[-len(kernel) :])
    for compute in (module, module.compute_banded):
        assert_same_with_gradients(compute(x), plain_context(module, x), [x, *module.parameters()])


@pytest.mark.parametrize("size", [(24, 48), (6, 12, 24)])
def test_the_context_in_bf16_stays_close_to_the_plain_form(size):
    module = MultiScaleContext(12, [3] * len(size)).to(DEVICE)
    x = random_map(2, 12, *size)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        fast = module(x.bfloat16())
    assert fast.dtype == torch.bfloat16
    assert_same_with_gradients(fast, plain_context(module, x), [x, *module.parameters()], tolerance=0.03)


def test_no_filter_is_long_along_the_last_axis():
    """oneDNN's bf16 kernel never returns from a 1x21 filter on a map of this width."""
    widths = set()

    class Filters(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if "convolution" in str(operation):
                widths.add(args[2 if "backward" in str(operation) else 1].shape[-1])
            return operation(*args, **(kwargs or {}))

    with Filters():
        MultiScaleContext(12, (3, 3))(torch.randn(1, 12, 24, 48, requires_grad=True)).sum().backward()
    assert widths == {1, 3, 5}


def test_the_impulse_response_is_25_by_25():
    impulse = torch.zeros(1, 2, 31, 33)
    impulse[:, :, 15, 16] = 1
    expected = torch.zeros_like(impulse, dtype=torch.bool)
    expected[:, :, 3:28, 4:29] = True
    assert torch.equal(MultiScaleContext(2, (3, 3))(impulse) != 0, expected)


@pytest.mark.parametrize(("kernel", "each"), [((3, 3), 103), ((1, 3, 3), 103), ((3, 3, 3), 125 + 3 * 39)])
def test_depthwise_weights_per_channel(kernel, each):
    assert sum(weight.numel() for weight in MultiScaleContext(6, kernel).parameters()) == each * 6


def test_msca_multiplies_its_input_by_the_gated_context():
    module = MultiScaleAttention(4, (3, 3), LocalChannelAttention(4))
    nn.init.zeros_(module.mixer.conv.weight)
    x = torch.randn(2, 4, 5, 7)
    torch.testing.assert_close(module(x), plain_context(module.context, x) / 4 * x)


def test_lca_kernel_sizes():
    assert [lca_kernel_size(channels) for channels in (32, 64, 128, 256, 512, 1024)] == [3, 3, 5, 5, 5, 5]


@pytest.mark.parametrize(("size", "share"), [((5, 7), 1 / 4), ((3, 5, 7), 1 / 8)])
def test_a_zero_lca_kernel_halves_the_map_once_per_axis(size, share):
    module = LocalChannelAttention(32)
    nn.init.zeros_(module.conv.weight)
    x = torch.randn(2, 32, *size)
    torch.testing.assert_close(module(x), x * share)
    assert sum(weight.numel() for weight in module.parameters()) == 9


@pytest.mark.parametrize("size", SIZES)
def test_lca_equals_its_plain_form(size):
    module, x = LocalChannelAttention(12).to(DEVICE), random_map(2, 12, *size)
    image = torch.cat(plain_profiles(x), 2).mT[:, None]
    gates = torch.sigmoid(functional.conv2d(image, module.conv.weight, padding=1))[:, 0].mT.split(size, 2)
    assert_same_with_gradients(module(x), plain_gating(x, gates), [x, *module.parameters()])


@pytest.mark.parametrize("size", SIZES)
def test_coordinate_attention_equals_its_plain_form(size):
    module, x = CoordinateAttention(12, len(size), InstanceNorm).to(DEVICE), random_map(2, 12, *size)
    shared = module.shared[0]
    hidden = functional.conv1d(torch.cat(plain_profiles(x), 2), shared.weight.view(8, 12, 1), shared.bias)
    parts = functional.instance_norm(hidden).relu().split(size, 2)
    gates = [torch.sigmoid(layer(part.mT).mT) for layer, part in zip(module.gates, parts, strict=True)]
    assert_same_with_gradients(module(x), plain_gating(x, gates), [x, shared.weight, *module.gates.parameters()])


@pytest.mark.parametrize("size", SIZES)
def test_acon_equals_its_definition(size):
    inputs = x, p1, p2, beta = random_map(2, 4, *size), random_map(4), random_map(4), random_map(2, 4)
    p1, p2, beta = (value.view(-1, 4, *[1] * len(size)) for value in (p1, p2, beta))
    d = (p1 - p2) * x
    assert_same_with_gradients(acon(*inputs), d * torch.sigmoid(beta * d) + p2 * x, inputs)


def test_acon_values():
    x, one = torch.randn(2, 1, 3, 4), torch.ones(1)
    torch.testing.assert_close(AconC(1)(x), functional.silu(x))
    torch.testing.assert_close(acon(x, 3 * one, 2 * one, torch.zeros(1, 1)), 2.5 * x)

    undecided = MetaAcon(1)
    for weight in undecided.switch.parameters():
        nn.init.zeros_(weight)
    assert undecided(torch.ones(1, 1, 1, 1), x[:1]).item() == pytest.approx(0.62246, abs=1e-5)


def betas(norm, x):
    block, contexts = NormAndActivation(norm, MetaAcon(4)), []
    block.activation.register_forward_pre_hook(lambda _, arguments: contexts.append(arguments[1]))
    block(x)
    return block.activation.beta(contexts[0])


@pytest.mark.parametrize("norm", [InstanceNorm(4), nn.InstanceNorm2d(4, affine=True), nn.BatchNorm2d(4)])
def test_two_inputs_give_different_betas(norm):
    first, second = betas(norm, torch.randn(2, 4, 5, 7) + torch.randn(2, 4, 1, 1))
    assert (first - second).abs().max() > 0.01


def test_after_batch_norm_beta_reads_the_normalised_map():
    x = torch.randn(2, 4, 5, 7)
    results = []
    for shift in (0, 5):
        torch.manual_seed(1)
        results.append(betas(nn.BatchNorm2d(4), x + shift))
    torch.testing.assert_close(*results)


def test_upsampling_is_linear_leaves_unstrided_axes_alone_and_keeps_the_type():
    x = torch.tensor([[0.0, 4], [8, 16]]).view(1, 1, 2, 1, 2).to(DEVICE, torch.bfloat16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        result = upsample(x, (1, 1, 2))
    assert result.dtype == torch.bfloat16
    assert result.flatten().tolist() == [0, 1, 3, 4, 8, 10, 14, 16]


@pytest.mark.parametrize(("size", "factors"), [((5, 7), (2, 2)), ((1, 4, 3), (2, 1, 3)), ((3, 5, 7), (2, 2, 2))])
def test_upsample_by_shifts_equals_interpolate(size, factors):
    x = random_map(2, 3, *size)
    assert_same_with_gradients(upsample_by_shifts(x, factors), upsample(x, factors), [x])


def test_a_stage_adds_the_projected_attention_to_its_features():
    stage, x = EncoderStage(PLANNED, 1, 2, 4, LmsaSettings(lmsa_activation="swish")), torch.randn(2, 2, 6, 10)
    attention, projection = stage.body
    features = functional.conv2d(x, stage.entry[0].weight, stride=(1, 2), padding=1)
    features = functional.silu(functional.instance_norm(features))
    total = features + functional.conv2d(attention(features), projection.weight)
    torch.testing.assert_close(stage(x), functional.silu(functional.instance_norm(total)), atol=1e-4, rtol=0)


def test_a_decoder_level_upsamples_joins_and_convolves_twice():
    decoder = InterpolatingDecoder(PLANNED, [3, 4], 2, deep_supervision=False)
    skip, bottom = torch.randn(2, 3, 6, 10), torch.randn(2, 4, 6, 5)
    first, second = decoder.stages[0].convs
    x = torch.cat([functional.interpolate(bottom, (6, 10), mode="bilinear"), skip], 1)
    for block in (first, second):
        x = functional.instance_norm(functional.conv2d(x, block.conv.weight, padding=1)).relu()
    torch.testing.assert_close(decoder([skip, bottom]), decoder.seg_layers[0](x), atol=1e-4, rtol=0)


# With `conv` the means are so large here that the gradient through Meta-ACON's beta turns on fp16's rounding.
@pytest.mark.parametrize(("attention", "activation"), [("lca", "meta_acon"), ("conv", "acon_c")])
def test_a_spot_on_a_flat_tile_does_not_overflow_fp16(attention, activation):
    stage = EncoderStage(PLANNED, 0, 1, 8, LmsaSettings(lmsa_attention=attention, lmsa_activation=activation)).to(
        DEVICE
    )
    tile = torch.zeros(1, 1, 32, 32, device=DEVICE)
    tile[..., 15:18, 15:18] = 1
    # The gain stands in for a larger tile, on which the norm would lift the spot as high.
    nn.init.constant_(stage.entry[1].norm.weight, 100)
    assert stage.body[0](stage.entry(tile)).abs().max() > torch.finfo(torch.float16).max
    with torch.autocast(DEVICE.type, torch.float16):
        result = stage(tile)
    assert result.dtype == torch.float16
    assert_same_with_gradients(result, stage(tile), [stage.body[1].weight], tolerance=0.02)
