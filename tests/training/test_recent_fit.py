import pytest
import torch

from nnunet_lungext.training.ranks import Ranks
from nnunet_lungext.training.recent_fit import RecentFit


def maps(*classes):
    return torch.tensor([classes], dtype=torch.float32)


def fit_of_two():
    return RecentFit(2, 1000, Ranks(torch.device("cpu")))


def test_it_pools_the_steps_and_gives_the_dice_of_the_worst_class():
    fit = fit_of_two()
    fit.note(0, maps([1, 1, 0, 0], [0, 0, 1, 1]), maps([1, 1, 0, 0], [0, 0, 1, 0]), None)
    assert fit.dice.item() == pytest.approx(2 / 3)
    fit.note(1, maps([0, 0, 0, 0], [0, 0, 0, 0]), maps([1, 1, 1, 1], [0, 0, 0, 0]), None)
    assert fit.dice.item() == pytest.approx(2 * 2 / (2 + 6))
    assert fit.usual_shares.tolist() == pytest.approx([6 / 8, 1 / 8])


def test_ignored_voxels_and_a_class_that_no_label_has_do_not_count():
    fit = fit_of_two()
    fit.note(0, maps([1, 0, 1, 1], [0, 1, 0, 0]), maps([1, 0, 0, 0], [0, 0, 0, 0]), maps([1, 1, 0, 0]).bool())
    assert fit.dice.item() == 1
    assert fit.usual_shares.tolist() == [3 / 4, 0]


def test_before_any_lesion_it_is_0():
    assert (fit_of_two().dice.item(), fit_of_two().usual_shares.tolist()) == (0, [0, 0])


def test_it_forgets_the_early_steps():
    fit, lesion = fit_of_two(), maps([1, 0], [0, 1])
    for step in range(300):
        fit.note(step, lesion * (step >= 100), lesion, None)
    # The horizon is 5 % of the run.
    found = 1 - 0.98**200
    assert fit.dice.item() == pytest.approx(2 * found / (found + 1), rel=1e-4)
