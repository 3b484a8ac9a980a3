import pytest
import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from support.planned import DEVICE
from torch import nn

from nnunet_lungext.networks.fsfmt.fsfm import FeatureSelectionFusion
from nnunet_lungext.networks.fsfmt.fusion import AttentionFusion, halve
from nnunet_lungext.networks.layout import spatial_mean
from nnunet_lungext.settings import Settings
from nnunet_lungext.trainers import nnUNetTrainerFSFMT


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def zeroed(*modules):
    for module in modules:
        for parameter in module.parameters():
            nn.init.zeros_(parameter)


def test_fusion_with_zero_gates_gives_two_and_a_quarter_times_the_map():
    fusion = AttentionFusion(16)
    zeroed(fusion)
    features = torch.randn(2, 16, 3, 4, 6)
    torch.testing.assert_close(fusion(features, torch.randn(2, 2, 16)), 2.25 * features)


def test_fusion_equals_its_formula():
    fusion, features = AttentionFusion(16), torch.randn(2, 16, 4, 6)
    auxiliary = [torch.randn(2, 16, 2, 6), torch.randn(2, 16, 4, 3)]
    by_h, by_w = (
        gate(x.mean((2, 3))).sigmoid()[..., None, None] for gate, x in zip(fusion.gates, auxiliary, strict=True)
    )
    torch.testing.assert_close(
        fusion(features, [spatial_mean(x) for x in auxiliary]), features * (1 + by_h) * (1 + by_w)
    )


def test_halving_is_max_pooling_and_rounds_up_to_the_strides():
    x = torch.tensor([[[[1.0, 5, 2, 0], [3, 4, 7, 6]]]])
    assert halve(x, -1, 1).tolist() == [[[[5, 2], [4, 7]]]]
    assert halve(x, -2, 1).tolist() == [[[[3, 5, 7, 6]]]]
    assert halve(torch.zeros(1, 1, 5, 40, 48), -2, 8).shape == (1, 1, 5, 24, 48)


def pointwise(linear, x):
    return linear(x.movedim(1, -1)).movedim(-1, 1)


def test_fsfm_with_zero_gates_selects_a_quarter_of_the_reduced_maps():
    fsfm = FeatureSelectionFusion(4, (1, 3, 3))
    zeroed(fsfm.channel_gate, fsfm.spatial_gates)
    maps = torch.randn(2, 2, 4, 3, 5, 6)
    torch.testing.assert_close(fsfm.select(*maps), pointwise(fsfm.reduction, torch.cat([*maps], 1)) / 4)


@pytest.mark.parametrize("size", [(5, 6), (3, 5, 6)])
def test_fsfm_equals_its_plain_form(size):
    fsfm = FeatureSelectionFusion(4, [3] * len(size))
    first, second = torch.randn(2, 2, 4, *size)
    joined = torch.cat([first, second], 1)
    by_channel = fsfm.channel_gate(joined.flatten(2).mean(2)).sigmoid().view(2, 8, *[1] * len(size))
    by_voxel = (pointwise(fsfm.spatial_gates[0], first) + pointwise(fsfm.spatial_gates[1], second)).sigmoid()
    selected = by_voxel * pointwise(fsfm.reduction, by_channel * joined)
    expected = selected + fsfm.output_block(fsfm.wide_block(selected) * fsfm.point_block(selected))
    torch.testing.assert_close(fsfm(first, second), expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def segmenter(planned):
    def build(configuration="tiny", **settings):
        plan = PlansManager(str(planned.preprocessed / "nnUNetPlans.json")).get_configuration(configuration)
        return nnUNetTrainerFSFMT.build_student(plan, Settings(**settings), 1, 2, True).accelerate("fp32").to(DEVICE)

    return build


@pytest.mark.parametrize("settings", [{}, {"fsfmt_fsfm_level": 1, "fsfmt_scales": 3}])
def test_every_parameter_gets_a_gradient(segmenter, settings):
    network = segmenter(**settings)
    # A fusion gate this narrow has one or two hidden units, which chance may switch off.
    for gate in (gate for fusion in network.fusions for gate in fusion.gates):
        nn.init.ones_(gate[0].bias)
    sum(scale.square().mean() for scale in network(torch.randn(2, 1, 8, 16, 24, device=DEVICE))).backward()
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []
    assert [name for name, each in network.named_parameters() if "conv.bias" not in name and not each.grad.any()] == []


def test_segmenter_runs_the_encoder_once_per_input_and_not_in_the_backward_pass(segmenter):
    network, input_sizes = segmenter("tiny2d"), []
    network.encoder.register_forward_pre_hook(lambda _, inputs: input_sizes.append(inputs[0].shape[2:]))
    sum(scale.square().mean() for scale in network(torch.randn(2, 1, 24, 32, device=DEVICE))).backward()
    assert input_sizes == [(24, 32), (12, 32), (24, 16)]


def test_no_sample_depends_on_its_batch_mates(segmenter):
    network, x = segmenter().eval(), torch.randn(3, 1, 8, 16, 24, device=DEVICE)
    torch.testing.assert_close(network(x)[0][1:2], network(x[1:2])[0], atol=1e-3, rtol=1e-3)


def test_scales_come_finest_first_and_the_last_may_read_the_encoder(segmenter):
    x = torch.randn(1, 1, 24, 32, device=DEVICE)
    assert [scale.shape[2:] for scale in segmenter("tiny2d")(x)] == [(24, 32), (12, 16)]
    network = segmenter("tiny2d", fsfmt_scales=3)
    scales = network(x)
    assert [scale.shape[2:] for scale in scales] == [(24, 32), (12, 16), (6, 8)]
    network.decoder.deep_supervision = False
    torch.testing.assert_close(network(x), scales[0])


def test_without_its_parts_it_is_the_planned_unet(planned, segmenter):
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    plans = PlansManager(str(planned.preprocessed / "nnUNetPlans.json"))
    plain = nnUNetTrainer.build_network_architecture(plans, plans.get_configuration("tiny"), 1, 2).to(DEVICE)
    bare = segmenter(fsfmt_three_inputs=False, fsfmt_fsfm=False)
    bare.load_state_dict({name: value for name, value in plain.state_dict().items() if "decoder.encoder" not in name})
    x = torch.randn(1, 1, 8, 16, 24, device=DEVICE)
    torch.testing.assert_close(bare(x), plain(x), atol=1e-3, rtol=1e-3)
