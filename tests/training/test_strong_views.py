import numpy as np
import pytest
import torch

from nnunet_lungext.training import strong_views
from nnunet_lungext.training.batches import seed_generators
from nnunet_lungext.training.strong_views import (
    RandomSymmetry,
    StrongViews,
    with_boxes_swapped,
    with_changed_intensities,
)


@pytest.fixture(autouse=True)
def seeded():
    seed_generators(0)


@pytest.mark.parametrize(
    ("size", "spacing", "mirror_axes", "arrangements"),
    [
        ((4, 4, 4), (1, 1, 1), (0, 1, 2), 48),
        ((4, 4, 4), (3, 1, 1), (0, 1, 2), 16),
        ((2, 4, 6), (1, 1, 1), (0, 1, 2), 8),
        ((4, 4, 4), (1, 1, 1), (0,), 2),
        ((4, 4, 4), (1, 1, 1), (), 1),
        ((4, 4), (1, 1), (0, 1), 8),
    ],
)
def test_only_like_axes_are_swapped(size, spacing, mirror_axes, arrangements):
    patch, symmetry = torch.arange(np.prod(size)).view(1, *size), RandomSymmetry(size, spacing, mirror_axes)
    assert len(torch.stack([symmetry(patch) for _ in range(500)]).unique(dim=0)) == arrangements


def test_no_voxel_is_blurred_or_made_up_and_labels_stay_with_theirs(monkeypatch):
    monkeypatch.setattr(strong_views, "with_changed_intensities", lambda images: images)
    size, spacing = (4, 6, 6), (1, 1, 1)
    views = StrongViews(RandomSymmetry(size, spacing, (0, 1, 2)))
    numbers = torch.arange(1.0, 145).view(1, 1, *size).expand(50, 1, *size)
    images, maps, valid = views(numbers, numbers % 2, numbers > 40)
    assert torch.equal(images.unique(), numbers.unique())
    assert torch.equal(maps, images % 2) and torch.equal(valid, images > 40)


def test_a_box_takes_every_channel_from_the_same_place_in_another_patch():
    patches = torch.rand(2, 2, 16, 24, 32)
    mixed = with_boxes_swapped(patches)
    taken = mixed != patches
    assert torch.equal(mixed[taken], patches.flip(0)[taken])
    assert torch.equal(taken[:, 0], taken[:, 1])
    assert all(0.22 < share < 0.53 for share in taken.float().mean((1, 2, 3, 4)))
    assert torch.equal(with_boxes_swapped(patches[:1]), patches[:1])


def test_intensities_change_within_their_bounds():
    dark, bright = with_changed_intensities(torch.tensor([[0.0], [4.0]]).expand(500, 1, 2, 2000))[:, 0].unbind(1)
    contrast, brightness = (bright - dark).mean(1) / 4, dark.mean(1)
    assert [*contrast.aminmax(), *brightness.aminmax(), *dark.std(1).aminmax()] == pytest.approx(
        [0.925, 1.075, -0.075, 0.075, 0, 0.045], abs=0.003
    )


def test_a_lone_patch_is_mixed_with_another_view_of_itself_and_its_mask_follows(monkeypatch):
    monkeypatch.setattr(strong_views, "with_changed_intensities", lambda images: images)
    flips = iter([[], [-1]])
    views = StrongViews(lambda patch: patch.flip(next(flips)))
    left = (torch.arange(32) < 16).expand(1, 1, 32, 32)
    images, maps, valid = views(3.0 * left, left.float(), left)
    assert 0.22 < (valid != left).float().mean() < 0.53
    assert torch.equal(images, 3 * maps) and torch.equal(maps == 1, valid)
