from pathlib import Path

import numpy as np
import pytest
from support.predictions import boxes

from nnunet_lungext.analysis.arrays import Mask
from nnunet_lungext.analysis.lungs import LEFT, RIGHT, UNSIDED, grade, measure_involvement, split_lungs

s_ = np.s_
SHAPE = (4, 10, 30)
RIGHT_LUNG, LEFT_LUNG = s_[:, :, :18], s_[:, 2:, 22:]
SIDES = boxes(SHAPE, (RIGHT, RIGHT_LUNG), (LEFT, LEFT_LUNG))


def split(labels):
    return split_lungs(Mask(labels, tuple(slice(0, length) for length in labels.shape), Path()))


@pytest.mark.parametrize(
    "filled",
    [
        [(1, RIGHT_LUNG), (1, LEFT_LUNG)],
        [(1, RIGHT_LUNG), (2, LEFT_LUNG)],
        [(2, RIGHT_LUNG), (1, LEFT_LUNG)],
        [(5, RIGHT_LUNG), (4, s_[:2, :, :18]), (1, LEFT_LUNG), (2, s_[:2, 2:, 22:])],
        [(2, RIGHT_LUNG), (1, LEFT_LUNG), (3, s_[0, 4, :3]), (3, s_[0, 4, 27:])],
        [(1, RIGHT_LUNG), (1, LEFT_LUNG), (2, s_[0, 4, :3])],
    ],
    ids=["binary", "right first", "left first", "lobes", "with infection", "binary with infection"],
)
def test_sides_come_from_position(filled):
    np.testing.assert_array_equal(split(boxes(SHAPE, *filled)), SIDES)


def test_joined_lungs_are_cut_at_the_junction():
    sides = split(boxes(SHAPE, (1, RIGHT_LUNG), (1, LEFT_LUNG), (1, s_[0, 2, 18:22])))
    np.testing.assert_array_equal(sides[SIDES > 0], SIDES[SIDES > 0])


def test_a_lung_that_crosses_the_midline_stays_whole():
    expected = SIDES.copy()
    expected[0, 0, 18:26] = RIGHT
    np.testing.assert_array_equal(split(np.minimum(expected, 1)), expected)


def test_a_single_lung_is_not_cut_in_two():
    sides = split(boxes((4, 10, 18), (1, s_[:])))
    assert (sides == UNSIDED).all()
    result = measure_involvement(sides, *[np.full(72, UNSIDED)] * 2, 1)
    assert (result.both, result.right, result.left) == (10, None, None)


def test_grades_at_their_limits():
    grades = [grade(percent)[-1] for percent in (0, 0.001, 24.9, 25, 50, 50.1, 75, 75.1, 100)]
    assert "".join(grades) == "011223344"


def test_lesion_outside_the_lung_mask_cannot_lower_the_grade_unseen():
    result = measure_involvement(SIDES, *[np.array([RIGHT] * 72 + [0] * 400)] * 2, 0.5)
    assert (result.right, result.left, result.outside_ml, result.grade) == (10, 0, 200, "CT-1 to CT-2")
