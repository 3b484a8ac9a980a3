import math
from unittest.mock import Mock

import pytest
import torch
from support.planned import next_batch, same_weights, weights

from nnunet_lungext.errors import LungextError
from nnunet_lungext.planning.configure import configure
from nnunet_lungext.settings.fsfmt import PAPER_CONSTANTS
from nnunet_lungext.trainers import nnUNetTrainerFSFMT as FSFMT
from nnunet_lungext.training import strong_views

CONSISTENCY, ADVERSARIAL = "weighted consistency", "weighted adversarial"


@pytest.mark.parametrize(("done", "ramp", "temperature"), [(0, 6.738e-3, 34), (0.1, 0.2865, 1), (0.2, 1, 1)])
def test_schedules_follow_the_share_of_the_run(planned, done, ramp, temperature):
    trainer = planned.trainer(FSFMT, epochs=10, iterations_per_epoch=10, **PAPER_CONSTANTS)
    trainer.step = round(100 * done)
    assert trainer.unlabelled_ramp == pytest.approx(ramp, rel=1e-4)
    assert trainer.temperature == temperature


def test_the_temperature_can_stay_fixed(planned):
    trainer = planned.trainer(FSFMT, fsfmt_anneal=False)
    trainer.step = 3
    assert trainer.temperature == 34


def test_the_teacher_is_exactly_the_moving_average_of_the_stepped_students(planned):
    trainer = planned.started(FSFMT, "tiny2d", epochs=100, fsfmt_ema=0.7)
    expected = weights(trainer.student)
    assert same_weights(expected, weights(trainer.teacher.network))
    for decay in (0, 1 / 2, 2 / 3, 0.7, 0.7):
        trainer.train_step(next_batch(trainer))
        student = weights(trainer.student)
        expected = {name: decay * expected[name].double() + (1 - decay) * student[name].double() for name in student}
        torch.testing.assert_close(weights(trainer.teacher.network), expected, atol=2e-7, rtol=2e-7, check_dtype=False)
    assert {(each.dtype, each.requires_grad) for each in trainer.teacher.network.parameters()} == {
        (torch.float32, False)
    }


def test_the_teacher_starts_from_pretrained_weights(planned):
    trainer = planned.trainer(FSFMT, "tiny2d")
    trainer.initialize()
    pretrained = {name: torch.full_like(value, 0.25) for name, value in weights(trainer.student).items()}
    trainer.student.load_state_dict(pretrained)
    trainer.on_train_start()
    assert same_weights(weights(trainer.teacher.network), pretrained)


@pytest.mark.parametrize(
    ("terms", "changed"),
    [({"supervised"}, "student"), ({CONSISTENCY, ADVERSARIAL}, "student"), ({"discriminator"}, "discriminator")],
)
def test_each_loss_updates_its_own_network_and_no_other(planned, terms, changed):
    trainer = planned.started(FSFMT, "tiny2d", precision="fp32", weight_decay=0)
    networks = {"student": trainer.student, "discriminator": trainer.discriminator}
    before = {name: weights(network) for name, network in networks.items()}
    for group in trainer.losses(next_batch(trainer)):
        if set(group.terms) == terms:
            trainer.updater.backward(group)
    assert [name for name, each in networks.items() if any(p.grad is not None for p in each.parameters())] == [changed]
    trainer.updater.step()
    assert [name for name, each in networks.items() if not same_weights(before[name], weights(each))] == [changed]


def calls_of(module):
    calls = []
    module.register_forward_hook(lambda called, inputs, output: calls.append((inputs, output, called.training)))
    return calls


@pytest.mark.parametrize(
    ("noise", "noisy"),
    [("none", [False, False]), ("student", [True, False]), ("teacher", [False, True]), ("both", [True, True])],
)
def test_noise_reaches_only_the_chosen_unlabelled_inputs(planned, noise, noisy):
    trainer = planned.started(FSFMT, "tiny2d", fsfmt_noise=noise, fsfmt_strong_views=False)
    student, teacher = calls_of(trainer.student), calls_of(trainer.teacher.network)
    batch = next_batch(trainer)
    trainer.train_step(batch)
    assert torch.equal(student[0][0][0], batch["labelled"]["data"])
    assert [not torch.equal(calls[-1][0][0], batch["unlabelled"]["data"]) for calls in (student, teacher)] == noisy


def test_the_discriminator_sees_predictions_on_clean_images_and_no_forced_patch(planned):
    trainer = planned.started(FSFMT, "tiny2d", unlabelled_batch_size=3, fsfmt_strong_views=False)
    student, discriminator = calls_of(trainer.student), calls_of(trainer.discriminator)
    batch = next_batch(trainer)
    trainer.train_step(batch)
    assert (trainer.unforced_here, trainer.batch_size) == (1, 2)

    (fooled, _, training_when_fooled), (trained, _, training) = discriminator
    assert (training_when_fooled, training) == (False, True)
    assert torch.equal(fooled[0], batch["unlabelled"]["data"])
    assert torch.equal(trained[0], torch.cat([batch["labelled"]["data"][:1], batch["unlabelled"]["data"]]))
    labelled, unlabelled = (output[0].softmax(1) for _, output, _ in student)
    torch.testing.assert_close(trained[1], torch.cat([labelled[:1], unlabelled]))


@pytest.mark.parametrize("labels", ["ignore", "regions"])
def test_the_teachers_answer_moves_with_the_strong_view_at_every_scale(planned, monkeypatch, labels):
    """The teacher sees its last class in the image's blobs, so each target is the student's image, pooled."""
    monkeypatch.setattr(strong_views, "with_changed_intensities", lambda images: images)
    trainer = planned.started(FSFMT, "tiny2d", labels=labels)
    heads = trainer.label_manager.num_segmentation_heads

    def teacher(images):
        logits = torch.cat([images * 0, *[images * 0 - 30] * (heads - 2), 60 * images - 30], 1)
        return [logits, logits[..., ::2, ::2]]

    blobs = (torch.rand(8, 1, 24, 32, device=trainer.device) > 0.5).float()
    seen, (fine, coarse) = trainer._asked(teacher, blobs)
    assert (seen != blobs).flatten(1).any(1).all()
    torch.testing.assert_close(fine[:, -1:], seen)
    torch.testing.assert_close(coarse[:, -1:], torch.nn.functional.avg_pool2d(seen, 2))
    if labels == "ignore":
        torch.testing.assert_close(fine[:, :1], 1 - seen)


def test_each_term_has_its_own_weight_and_the_target_is_sharpened(planned):
    settings = {"fsfmt_weight": 8, "fsfmt_sharpening": 2, "fsfmt_adversarial_weight": 0.5, "fsfmt_strong_views": False}
    trainer = planned.started(FSFMT, "tiny2d", labels="regions", **settings)
    trainer.fit = Mock(dice=0.5)
    scales = trainer.network(next_batch(trainer)["labelled"]["data"])
    trainer.network = lambda images: [0 * logits for logits in scales]
    trainer.teacher = lambda images: [0 * logits + math.log(3) for logits in scales]
    trainer.discriminator.forward = lambda images, *_: images.new_zeros(len(images))
    _, unlabelled, _ = trainer.losses(next_batch(trainer))
    assert unlabelled.weight == pytest.approx(math.exp(-5))
    # Odds of 3 become odds of 9.
    expected = {CONSISTENCY: 8 * 0.5 * (0.9 - 0.5) ** 2, ADVERSARIAL: 0.5 * math.log(2)}
    assert {name: term.item() for name, term in unlabelled.terms.items()} == pytest.approx(expected)


def test_the_discriminator_sees_strong_views_of_both_kinds_of_patch(planned):
    trainer = planned.started(FSFMT, "tiny2d")
    trainer.strong_views = lambda images, maps: strong_views.View(images + 100, maps)
    student, discriminator, batch = calls_of(trainer.student), calls_of(trainer.discriminator), next_batch(trainer)
    trainer.train_step(batch)
    images, predicted, _ = discriminator[1][0]
    assert torch.equal(images, torch.cat([batch["labelled"]["data"][:1], batch["unlabelled"]["data"]]) + 100)
    _, (_, fake, _), ((seen,), real, _) = student
    assert torch.equal(seen, images[:1])
    torch.testing.assert_close(predicted, torch.cat([real[0], fake[0]]).softmax(1))


@pytest.mark.parametrize(
    ("settings", "terms"),
    [
        ({}, {"supervised", CONSISTENCY, ADVERSARIAL, "discriminator"}),
        ({"fsfmt_discriminator": False, "fsfmt_scales": 1}, {"supervised", CONSISTENCY}),
        ({"fsfmt_teacher": False, "fsfmt_afs": "voxel"}, {"supervised", ADVERSARIAL, "discriminator"}),
        ({"fsfmt_teacher": False, "fsfmt_discriminator": False}, {"supervised"}),
    ],
)
def test_each_term_is_logged_and_they_add_up_to_the_total(planned, settings, terms):
    trainer = planned.started(FSFMT, "tiny2d", **settings)
    trainer.step = 3
    trainer.train_step(next_batch(trainer))
    logged = {
        name.removesuffix(" loss"): values[0] for name, values in trainer.curves.state_dict().items() if "loss" in name
    }
    total = logged.pop("total")
    assert set(logged) == terms
    unlabelled = logged.get(CONSISTENCY, 0) + logged.get(ADVERSARIAL, 0)
    assert total == pytest.approx(logged["supervised"] + unlabelled, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fsfmt_fsfm_level": 2}, "'fsfmt_fsfm_level' can be 1 at most"),
        ({"fsfmt_scales": 4}, "'fsfmt_scales' can be 3"),
    ],
)
def test_a_level_that_the_network_lacks_is_refused(planned, settings, message):
    with pytest.raises(LungextError, match=message):
        planned.trainer(FSFMT, **settings).run_training()


def test_the_paper_preset_has_four_equal_scales_and_trains(planned):
    smaller = {"spacing": [10, 10, 10], "patch_size": [32, 32, 32], "features": [8, 8, 16, 16]}
    configure(900, "paper", preset="paper-fsfmt", settings=smaller)
    trainer = planned.started(FSFMT, "paper", labels="regions_ignore")
    batch = next_batch(trainer)
    assert [scale.shape[-1] for scale in trainer.student(batch["labelled"]["data"])] == [32, 16, 8, 4]
    assert trainer.loss.weight_factors == (0.25,) * 4
    assert (type(trainer.optimizer), trainer.initial_lr, trainer.batch_size) == (torch.optim.Adam, 8e-4, 1)
    trainer.train_step(batch)
    # Dice alone, which nnU-Net counts from 0 down to -1.
    assert -1 < trainer.curves.state_dict()["supervised loss"][0] <= 0
    norm = "encoder.stages.0.0.convs.0.norm.running_mean"
    assert torch.equal(weights(trainer.teacher.network)[norm], weights(trainer.student)[norm])
