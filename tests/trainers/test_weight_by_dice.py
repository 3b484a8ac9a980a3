import pytest
import torch
from support.planned import load_current_batch

from nnunet_lungext.trainers import nnUNetTrainerFSFMT, nnUNetTrainerLungSemi, nnUNetTrainerRCTE


@pytest.mark.parametrize("trainer_class", [nnUNetTrainerFSFMT, nnUNetTrainerLungSemi, nnUNetTrainerRCTE])
@pytest.mark.parametrize(("answer", "dice"), [(0, 0), (1, 1)])
def test_only_a_student_that_finds_the_labelled_lesions_is_taught(planned, trainer_class, answer, dice):
    trainer = planned.started(trainer_class, "tiny2d", epochs=50, rcte_transforms="random", fsfmt_discriminator=False)
    trainer.step = 90
    batch = load_current_batch(trainer)
    batch["labelled"]["target"][0].fill_(1)
    with torch.no_grad():
        for head in trainer.student.decoder.seg_layers:
            head.bias[answer] = 50
    *_, unlabelled = trainer.losses(batch)
    assert trainer.fit.dice.item() == pytest.approx(dice)
    assert float(unlabelled.weight * sum(unlabelled.terms.values()).item() > 0) == dice
