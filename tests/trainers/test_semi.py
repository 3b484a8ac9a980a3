import math
from unittest.mock import Mock

import pytest
import torch
from support.planned import load_current_batch

from nnunet_lungext.trainers import nnUNetTrainerLungSemi as Semi
from nnunet_lungext.training import strong_views
from nnunet_lungext.training.warping import sample_at


@pytest.mark.parametrize(("step", "weights"), [(0, [1]), (20, [1]), (25, [1, 0.375]), (40, [1, 1.5]), (99, [1, 1.5])])
def test_the_teacher_is_ramped_in_as_far_as_the_student_knows_the_labelled_lesions(planned, step, weights):
    trainer = planned.started(Semi, "tiny2d", epochs=50, semi_weight=3)
    trainer.step, trainer.fit = step, Mock(dice=0.5, usual_shares=trainer.fit.usual_shares)
    assert [group.weight for group in trainer.losses(load_current_batch(trainer))] == pytest.approx(weights)


def test_the_teachers_labels_are_learned_by_the_damped_dice_and_cross_entropy(planned):
    trainer = planned.started(Semi, "tiny2d", labels="regions", epochs=50)
    trainer.step, trainer.fit = 50, Mock(dice=1, usual_shares=torch.ones(2, device=trainer.device))
    trainer.teacher = lambda images: [torch.cat([images, images], 1) * 0 - 30]
    for head in trainer.student.decoder.seg_layers:
        torch.nn.init.zeros_(head.weight), torch.nn.init.zeros_(head.bias)
    *_, unlabelled = trainer.losses(load_current_batch(trainer))
    assert unlabelled.terms["pseudo-label"].item() == pytest.approx(0.5 / (0.5 + 1 / 2) + math.log(2))


@pytest.mark.parametrize("configuration", ["tiny", "tiny2d"])
def test_labels_and_the_teachers_labels_move_with_the_image(planned, monkeypatch, configuration):
    """Image, mask and teacher all show the same blobs, and the student is asked for those that it sees."""
    monkeypatch.setattr(strong_views, "with_changed_intensities", lambda images: images)
    trainer = planned.started(Semi, configuration, labels="regions", epochs=50)
    trainer.step, seen, asked = 50, [], []
    batch = load_current_batch(trainer)
    blobs = (torch.rand_like(batch["labelled"]["data"]) > 0.5).float()
    batch["labelled"] = {"data": blobs, "target": [torch.cat([blobs, blobs], 1).bool()], "strong": True}
    coordinates = batch["unlabelled"]["coordinates"].roll(3, -1)
    batch["unlabelled"] = {"anchor": blobs, "data": sample_at(blobs, coordinates).round(), "coordinates": coordinates}
    trainer.teacher = lambda images: [60 * torch.cat([images, images], 1) - 30]
    trainer.student.register_forward_pre_hook(lambda network, inputs: seen.extend(inputs))
    trainer.multiscale_loss = lambda logits, maps, *rest: (asked.append(maps), None)
    for _ in range(5):
        list(trainer.losses(batch))
    assert torch.equal(torch.cat(asked)[:, :1] == 1, torch.cat(seen) > 0.5)
    assert sum(not torch.equal(view, blobs) for view in seen) >= 9


def test_labelled_patches_get_no_strong_view_before_the_ramp(planned):
    trainer, seen = planned.started(Semi, "tiny2d", epochs=50), []
    trainer.step = 20
    batch = load_current_batch(trainer)
    assert "unlabelled" not in batch
    trainer.student.register_forward_pre_hook(lambda network, inputs: seen.extend(inputs))
    list(trainer.losses(batch))
    assert torch.equal(*seen, batch["labelled"]["data"])


def test_ignored_voxels_stay_ignored(planned):
    trainer = planned.started(Semi, "tiny2d", labels="ignore", loss="ce")
    trainer.step, trainer.strong_views.symmetry = 3, lambda patch: patch.flip(-1)
    batch = load_current_batch(trainer)
    batch["labelled"]["target"][0].fill_(3)
    assert next(trainer.losses(batch)).terms["supervised"] == 0


def test_a_lesion_of_uncertain_kind_is_not_taught_as_background(planned):
    supervision = planned.started(Semi, "tiny2d").supervision
    maps = torch.tensor([[0.3, 0.45, 0.0], [0.2, 0.2, 0.2]])[..., None]
    assert supervision.hardened(maps)[..., 0].tolist() == [[0, 1, 0], [0, 0, 0]]


def test_a_batch_of_one_is_mixed_too(planned, monkeypatch):
    monkeypatch.setattr(strong_views, "with_changed_intensities", lambda images: images)
    trainer, seen = planned.started(Semi, "tiny2d", unlabelled_batch_size=1), []
    trainer.step, trainer.strong_views.symmetry = 3, lambda patch: patch
    batch = load_current_batch(trainer)
    batch["unlabelled"]["data"][0], batch["unlabelled"]["data"][1] = 0, 1
    trainer.student.register_forward_pre_hook(lambda network, inputs: seen.extend(inputs))
    list(trainer.losses(batch))
    assert len(seen[-1]) == 1
    assert 0.2 < seen[-1].mean() < 0.55
