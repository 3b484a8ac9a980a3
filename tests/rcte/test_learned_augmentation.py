from collections import Counter

import pytest
import torch
from support.planned import DEVICE

from nnunet_lungext.networks.rcte.generators import Critic, Generator, Pyramid
from nnunet_lungext.training.batches import seed_generators
from nnunet_lungext.training.learned_augmentation import DEFORMATION, INTENSITY, LearnedAugmentation
from nnunet_lungext.training.warping import displaced

FROZEN = 0.5


def pyramid(patch):
    return Pyramid.of_plans(patch, [[1] * len(patch)], [[3] * len(patch)])


def constant_augmentation(patch, displacement, shift):
    """Its generators give these fields whatever they see."""
    augmentation = LearnedAugmentation([DEFORMATION, INTENSITY], 1, len(displacement), pyramid(patch))
    for generator, values in zip(augmentation.generators.values(), (displacement, [shift]), strict=True):
        generator.head.bias.data = generator.bound * torch.atanh(torch.tensor(values) / generator.bound)
        generator.to(DEVICE)
    return augmentation


@pytest.mark.parametrize(
    ("displacement", "expected"),
    [([0, 0, 1], [1, 2, 3, 3]), ([0, -0.5], [0, 0.5, 1.5, 2.5]), ([1, 0], [4, 5, 6, 7]), ([1, 0, 0], [12, 13, 14, 15])],
)
def test_a_displacement_is_in_voxels_along_the_last_axes(displacement, expected):
    field = torch.tensor(displacement, dtype=torch.float32).view(1, -1, 1, 1, 1).expand(1, -1, 2, 3, 4)
    moved = displaced(torch.arange(24.0).view(1, 1, 2, 3, 4), field)
    assert moved[0, 0, 0, 0].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("patch", "axes"), [((12, 17), 2), ((5, 8, 11), 2), ((5, 8, 11), 3)])
def test_generators_that_have_not_learned_change_nothing(patch, axes):
    augmentation = LearnedAugmentation([DEFORMATION, INTENSITY], 1, axes, pyramid(patch))
    for generator in augmentation.generators.values():
        generator.to(DEVICE)
    images, maps = torch.randn(2, 1, *patch, device=DEVICE), torch.rand(2, 3, *patch, device=DEVICE)
    changed = augmentation(images, maps, images > 0, FROZEN)
    assert list(changed.generated) == [DEFORMATION, INTENSITY]
    torch.testing.assert_close((changed.images, changed.maps, changed.valid), (images, maps, images > 0))


@pytest.mark.parametrize("batch", [1, 4])
def test_the_four_variants_are_equally_likely_and_targets_follow_only_the_deformation(batch):
    seed_generators(0, DEVICE)
    augmentation = constant_augmentation((4, 4), [0.0, 1.0], 0.5)
    images = torch.arange(4.0, device=DEVICE).expand(batch, 1, 4, 4)
    seen = Counter()
    for _ in range(120 // batch):
        changed = augmentation(images, images, images == 1, FROZEN)
        corner = (
            values[:, 0, 0, 0].float().round(decimals=3).tolist()
            for values in (changed.images, changed.maps, changed.valid)
        )
        seen.update(zip(*corner, strict=True))
    assert set(seen) == {(0, 0, 0), (0.5, 0, 0), (1, 1, 1), (1.5, 1, 1)}
    assert all(18 <= count <= 42 for count in seen.values())


@pytest.mark.parametrize(("displacement", "row"), [(0.002, 2), (0.4, 2), (0.6, 1), (-1.1, 3)])
def test_a_scribble_of_one_voxels_width_survives_a_deformation_with_its_labels(displacement, row):
    maps = torch.tensor([1.0, 1, 0, 0], device=DEVICE).repeat(2, 1, 5, 1)
    valid = torch.zeros_like(maps, dtype=torch.bool)
    valid[:, :, 2] = True
    changed = constant_augmentation((5, 4), [displacement, 0.0], 0.0).of_labelled(maps, maps * valid, valid, FROZEN)
    assert sorted(changed.valid.nonzero()[:, 2].tolist()) == sorted(4 * [2, row])
    assert changed.maps[changed.valid].tolist() == pytest.approx(2 * [1, 1, 0, 0], abs=1e-5)


def test_generators_are_off_then_learn_and_then_are_frozen():
    augmentation = constant_augmentation((4, 4), [0.0, 1.0], 0.5)
    assert [augmentation.learns(share) for share in (0.0099, 0.01, 0.0999, 0.1)] == [False, True, True, False]
    images = torch.randn(2, 1, 4, 4, device=DEVICE)
    assert torch.equal(augmentation(images, images, None, 0.0099).images, images)


def test_a_generators_loss_is_fooling_its_critic_less_a_reward_for_magnitude():
    augmentation = constant_augmentation((4, 4), [-1.0, 3.0], 0.5)
    for critic in augmentation.critics.values():
        critic.to(DEVICE).verdict[-1].weight.data.zero_()
        critic.verdict[-1].bias.data.zero_()
    images = torch.randn(2, 1, 4, 4, device=DEVICE)
    changed = augmentation(images, images, None, 0.05, learning=True)
    terms = augmentation.generator_loss(changed, torch.zeros(())).terms
    assert terms["deformation generator"].item() == pytest.approx(0.693147 - 0.002, abs=1e-6)
    assert terms["intensity generator"].item() == pytest.approx(0.693147 - 0.0005, abs=1e-6)


def test_a_critic_learns_that_unlabelled_patches_are_real_and_generated_ones_fake():
    augmentation = constant_augmentation((4, 4), [0.0, 0.0], 0.0)
    augmentation.critics = dict.fromkeys(augmentation.critics, lambda images: images.mean((1, 2, 3)))
    ones = torch.ones(2, 1, 4, 4, device=DEVICE)
    groups = augmentation.critic_losses(augmentation(-ones, ones, None, 0.05, learning=True), 2 * ones)
    losses = {name: term.item() for group in groups for name, term in group.terms.items()}
    # ln(1 + e^-2) + ln(1 + e^-1)
    assert losses == pytest.approx({"deformation critic": 0.440190, "intensity critic": 0.440190}, abs=1e-5)


def test_the_pyramid_follows_the_plans_and_then_halves():
    levels = Pyramid.of_plans([10, 64, 48], [[1, 1, 1], [1, 2, 2], [2, 2, 2]], [[1, 3, 3], [3, 3, 3], [3, 3, 3]])
    assert levels.sizes == [(10, 64, 48), (10, 32, 24), (5, 16, 12), (3, 8, 6), (2, 4, 3), (1, 2, 2)]
    assert levels.kernels[:2] == [(1, 3, 3), (3, 3, 3)]


@pytest.mark.parametrize("patch", [(24, 40), (6, 16, 12)])
def test_a_field_depends_on_image_and_noise_and_stays_within_its_bound(patch):
    generator = Generator(2, 3, 10, pyramid(patch)).accelerate("auto").to(DEVICE)
    generator.head.reset_parameters()
    images = torch.randn(1, 2, *patch, device=DEVICE)

    def field(seed, x):
        seed_generators(seed, DEVICE)
        return generator(x)

    assert torch.equal(field(0, images), field(0, images))
    assert not torch.equal(field(0, images), field(1, images))
    assert not torch.equal(field(0, images), field(0, -images))
    generator.head.weight.data *= 1000
    assert field(0, images).shape == (1, 3, *patch)
    assert field(0, images).abs().max() == 10
    assert Critic(2, pyramid(patch)).accelerate("auto").to(DEVICE)(images).shape == (1,)
