import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from support.planned import TINY, next_batch, same_weights, stock_predictor, weights

from nnunet_lungext.errors import LungextError
from nnunet_lungext.planning.configure import configure
from nnunet_lungext.trainers import nnUNetTrainerLungSupervised, nnUNetTrainerRCTE
from nnunet_lungext.training import strong_views
from nnunet_lungext.training.warping import voxel_coordinates

# In a run of 1000 steps.
OFF, LEARNING, FROZEN = 0, 50, 500
AUXILIARY = {f"{kind} {role}" for kind in ("deformation", "intensity") for role in ("generator", "critic")}
CONSISTENCY = {"weighted labelled consistency", "unlabelled consistency"}
TENTH = {"rcte_weight": 0.1, "rcte_weight_by_dice": False}
PLAIN_MSE = {"rcte_consistency": "mse", "rcte_strong_views": False}


def started(planned, step, configuration="tiny2d", **options):
    trainer = planned.trainer(nnUNetTrainerRCTE, configuration, epochs=10, iterations_per_epoch=100, **options)
    trainer.step = step
    trainer.on_train_start()
    return trainer


def terms_of(trainer):
    return {name: term for group in trainer.losses(next_batch(trainer)) for name, term in group.terms.items()}


def changed_by_a_step(trainer):
    networks = {"student": trainer.student, **trainer.augmentation.networks()}
    before = {name: weights(network) for name, network in networks.items()}
    assert trainer.train_step(next_batch(trainer))["loss"].isfinite()
    return {name for name, network in networks.items() if not same_weights(before[name], weights(network))}


@pytest.mark.parametrize(
    ("trainer_class", "chosen", "stored"),
    [
        (nnUNetTrainerRCTE, {}, "noise_aware"),
        (nnUNetTrainerRCTE, {"loss": "dice_ce"}, "dice_ce"),
        (nnUNetTrainerLungSupervised, {}, "dice_ce"),
    ],
)
def test_the_stored_loss_is_the_one_in_use(planned, trainer_class, chosen, stored):
    configure(900, "parent", base="tiny2d", settings=chosen)
    configure(900, "heir", base="parent")
    trainer = planned.started(trainer_class, "heir")
    plans = json.loads(Path(trainer.output_folder_base, "plans.json").read_text())
    assert plans["configurations"]["heir"]["lungext_loss"] == trainer.settings.loss == stored


@pytest.mark.parametrize(("labels", "loss"), [("ignore", "dice_ce"), ("regions_ignore", "noise_aware")])
def test_on_plain_patches_the_supervised_loss_is_that_of_the_base(planned, labels, loss):
    configure(900, "deep", base="2d", settings=TINY | {"patch_size": [32, 32], "features": [8, 8, 8, 8]})
    trainer = started(planned, OFF, "deep", labels=labels, loss=loss)
    batch = next_batch(trainer)
    expected = trainer.loss(trainer.network(batch["labelled"]["data"]), batch["labelled"]["target"])
    torch.testing.assert_close(next(trainer.losses(batch)).terms["supervised"], expected)


@pytest.mark.parametrize(("configuration", "labels"), [("tiny2d", "ignore"), ("tiny", "regions")])
def test_generators_and_critics_change_only_while_they_learn(planned, configuration, labels):
    trainer = started(planned, OFF, configuration, labels=labels, precision="fp32")
    for trainer.step, expected in [(OFF, set()), (LEARNING, AUXILIARY), (FROZEN, set())]:
        assert changed_by_a_step(trainer) == {"student"} | expected


def test_the_supervised_loss_reaches_every_weight_of_the_generators_and_consistency_none(planned):
    trainer = started(planned, LEARNING, precision="fp32")
    parameters = [value for generator in trainer.augmentation.generators.values() for value in generator.parameters()]
    # A generator's last layer starts at 0, and passes a gradient on only after a step.
    trainer.train_step(next_batch(trainer))
    terms = terms_of(trainer)
    assert all(gradient.any() for gradient in torch.autograd.grad(terms["supervised"], parameters))
    for trainer.step in (LEARNING, FROZEN):
        terms = terms_of(trainer)
        consistency = sum(terms[name] for name in CONSISTENCY & set(terms))
        assert set(torch.autograd.grad(consistency, parameters, allow_unused=True)) == {None}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"rcte_transforms": "none"}, CONSISTENCY),
        ({"rcte_transforms": "intensity"}, {"unlabelled consistency", "intensity generator", "intensity critic"}),
        ({"rcte_transforms": "deformation", "rcte_teacher": False}, {"deformation generator", "deformation critic"}),
    ],
)
def test_ablations_leave_only_their_own_losses(planned, settings, expected):
    assert set(terms_of(started(planned, LEARNING, **settings))) == {"supervised"} | expected


@pytest.mark.parametrize(
    ("step", "teacher_is_better", "rule", "weight"),
    [(0, True, True, 6.738e-4), (375, True, True, 0.02865), (750, False, True, 0.01), (900, False, False, 0.1)],
)
def test_the_consistency_weight(planned, step, teacher_is_better, rule, weight):
    trainer = started(planned, step, rcte_reliable_student=rule, rcte_transforms="random", loss="ce", **TENTH)
    worse = trainer.student if teacher_is_better else trainer.teacher.network
    for head in worse.decoder.seg_layers:
        head.bias.data[2] = 50
    *_, unlabelled = trainer.losses(next_batch(trainer))
    assert float(unlabelled.weight) == pytest.approx(weight / 2, rel=1e-3)


@pytest.mark.parametrize("rule", [True, False])
def test_the_teacher_does_not_follow_an_unusually_bad_step(planned, rule):
    trainer = started(planned, FROZEN, rcte_reliable_teacher=rule, rcte_transforms="random")
    trainer.recent_losses.losses.fill_(1e-6)
    before = weights(trainer.teacher.network)
    trainer.train_step(next_batch(trainer))
    assert same_weights(before, weights(trainer.teacher.network)) == rule


def as_logits(p):
    """For the labels "ignore", with all foreground in the first lesion class."""
    return [torch.cat([1 - p, p, 0 * p], 1).clamp_min(1e-9).log()]


def with_mirrored_slopes(trainer):
    """A batch whose anchors are slopes between 0 and 1, on which linear interpolation is exact."""
    batch = next_batch(trainer)
    grid = voxel_coordinates((24, 32), trainer.device).expand(2, -1, -1, -1)
    anchor = 0.01 * grid[:, :1] + 0.02 * grid[:, 1:]
    batch["labelled"]["data"] = anchor
    batch["unlabelled"] = {"anchor": anchor, "data": anchor.flip(3), "coordinates": grid.flip(3), "valid": anchor >= 0}
    return batch


def unlabelled_consistency(trainer, batch):
    return [*trainer.losses(batch)][-1].terms["unlabelled consistency"].item()


def test_a_pointwise_student_equal_to_its_teacher_is_consistent_on_the_valid_part_of_a_deformed_view(planned):
    trainer = started(planned, FROZEN, labels="ignore", rcte_transforms="deformation", **PLAIN_MSE)
    trainer.augmentation.generators["deformation"].head.bias.data.fill_(3.3)
    trainer.network = trainer.teacher = as_logits
    batch = with_mirrored_slopes(trainer)
    assert unlabelled_consistency(trainer, batch) < 1e-7

    batch["unlabelled"]["data"][..., 10:15] = 1
    assert unlabelled_consistency(trainer, batch) > 1e-3
    batch["unlabelled"]["valid"][..., 10:15] = False
    assert unlabelled_consistency(trainer, batch) < 1e-7


def test_the_target_and_the_valid_part_follow_a_strong_view(planned, monkeypatch):
    monkeypatch.setattr(strong_views, "with_changed_intensities", lambda images: images)
    trainer, seen = started(planned, FROZEN, labels="ignore", rcte_transforms="random", rcte_consistency="mse"), []
    trainer.network, trainer.teacher = lambda x: as_logits(seen.append(x) or x), as_logits
    batch = with_mirrored_slopes(trainer)
    batch["unlabelled"]["data"][..., 10:15] = 1
    assert unlabelled_consistency(trainer, batch) > 1e-3
    batch["unlabelled"]["valid"][..., 10:15] = False
    assert all(unlabelled_consistency(trainer, batch) < 1e-7 for _ in range(5))
    assert sum(not torch.equal(view, batch["unlabelled"]["data"]) for view in seen[3::2]) >= 4


def test_the_students_target_is_the_ensemble_and_not_the_teachers_last_answer(planned):
    trainer = started(planned, FROZEN, labels="ignore", rcte_transforms="random", **PLAIN_MSE)
    batch = with_mirrored_slopes(trainer)
    trainer.network = lambda x: as_logits(torch.full_like(x, 0.375))
    trainer.teacher = lambda x: as_logits(torch.ones_like(x))
    assert unlabelled_consistency(trainer, batch) == pytest.approx(2 * 0.625**2 / 3)
    trainer.step += trainer.rotation.slots
    trainer.teacher = lambda x: as_logits(torch.zeros_like(x))
    assert unlabelled_consistency(trainer, batch) < 1e-7


@pytest.mark.parametrize("by_dice", [True, False])
def test_the_consistency_is_damped_by_the_recent_share_of_each_lesion(planned, by_dice):
    trainer = started(planned, OFF, labels="ignore", rcte_transforms="random", rcte_weight_by_dice=by_dice)
    batch = with_mirrored_slopes(trainer)
    trainer.network = lambda x: as_logits(torch.full_like(x, 0.5))
    trainer.teacher = lambda x: as_logits(torch.zeros_like(x))
    target = batch["labelled"]["target"][0].zero_()
    target[..., :8] = 1
    # A quarter of the voxels, in the first of two classes. Then GCE and RCE of 0.5 for the background.
    expected = 0.25 / (0.25 + 0.25 / 2) / 2 + (1 - 0.5**0.7) / 0.7 + 0.5
    assert unlabelled_consistency(trainer, batch) == pytest.approx(expected, rel=1e-4)


def test_the_ensembles_memory_does_not_grow_with_the_number_of_scans(planned):
    few = started(planned, OFF)
    for number in range(5):
        shutil.copy(
            planned.raw / "imagesUnlabeled/u0_0000.nii.gz", planned.raw / f"imagesUnlabeled/v{number}_0000.nii.gz"
        )
    many = started(planned, OFF)
    assert len(many.unlabelled_pool().identifiers) == 8
    assert few.ensemble.maps.nbytes == many.ensemble.maps.nbytes == 50 * 2 * 3 * 24 * 32 * 2


def test_without_unlabelled_scans_it_is_refused_unless_nothing_needs_them(planned):
    shutil.rmtree(planned.raw / "imagesUnlabeled")
    with pytest.raises(LungextError, match="learns from unlabelled scans"):
        started(planned, OFF)
    assert changed_by_a_step(started(planned, FROZEN, rcte_teacher=False, rcte_transforms="random")) == {"student"}


@pytest.mark.parametrize("configuration", ["tiny", "tiny2d"])
def test_the_dense_unet_refuses_3d_and_small_patches(planned, configuration):
    with pytest.raises(LungextError, match="2d patches of at least 64x64"):
        planned.trainer(nnUNetTrainerRCTE, configuration, rcte_backbone="dense_unet").initialize()


@pytest.mark.acceptance
def test_the_paper_preset_trains_and_stock_nnunet_loads_it(planned):
    short = {"epochs": 1, "iterations_per_epoch": 2, "val_iterations_per_epoch": 1, "batch_size": 2}
    configure(900, "paper", preset="paper-rcte", settings=short | {"patch_size": [64, 96]})
    trainer = planned.trainer(nnUNetTrainerRCTE, "paper")
    trainer.run_training()
    assert math.isfinite(trainer.curves.history()["total loss"][0])

    patch = torch.randn(1, 1, 64, 96, device=trainer.device)
    with torch.no_grad():
        loaded = stock_predictor(trainer).network.to(trainer.device).eval()(patch)
        torch.testing.assert_close(loaded, trainer.student.eval()(patch)[0])
    assert loaded.shape == (1, 4, 64, 96)
