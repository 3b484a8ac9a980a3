import math

import pytest
from support.planned import stock_predictor
from support.predictors import plans_of

from nnunet_lungext.errors import LungextError
from nnunet_lungext.planning.configure import configure
from nnunet_lungext.trainers import nnUNetTrainerLungSupervised as Supervised
from nnunet_lungext.training.mirroring import select_side_preserving_axes

SMALL_ANGLE, HALF_TURN = math.pi / 6, math.pi


@pytest.mark.parametrize(
    ("reader", "transpose", "dimension_count", "angle", "expected"),
    [
        ("SimpleITKIOWithReorient", (0, 1, 2), 3, SMALL_ANGLE, (0, 1)),
        ("NibabelIOWithReorient", (0, 1, 2), 3, SMALL_ANGLE, (0, 1)),
        ("SimpleITKIOWithReorient", (2, 0, 1), 3, SMALL_ANGLE, (1, 2)),
        ("SimpleITKIOWithReorient", (1, 2, 0), 3, SMALL_ANGLE, (0, 2)),
        ("SimpleITKIOWithReorient", (0, 1, 2), 3, HALF_TURN, (0,)),
        ("SimpleITKIOWithReorient", (0, 1, 2), 2, HALF_TURN, ()),
        ("SimpleITKIOWithReorient", (0, 1, 2), 2, SMALL_ANGLE, (0,)),
        ("SimpleITKIOWithReorient", (2, 0, 1), 2, HALF_TURN, (0, 1)),
        ("SimpleITKIO", (0, 1, 2), 3, SMALL_ANGLE, ()),
    ],
)
def test_select_side_preserving_axes_follows_reader_transpose_and_rotation(
    reader, transpose, dimension_count, angle, expected
):
    plans = plans_of(spacing=(1, 1, 1), patch=(8, 8, 8), reader=reader, transpose=transpose)
    assert select_side_preserving_axes(plans, dimension_count, (-angle, angle)) == expected


@pytest.mark.parametrize(("setting", "expected"), [(None, (0, 1)), ("none", None), (2, (2,)), ("2,0", (0, 2))], ids=str)
def test_mirror_axes_reach_augmentation_and_the_stock_predictor(planned, without_plots, setting, expected):
    configure(900, "mirrored", base="tiny", settings={"mirror_axes": setting, "epochs": 1})
    trainer = planned.trainer(Supervised, "mirrored", labels="lateral")
    trainer.run_training()
    assert trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()[3] == (expected or ())
    assert stock_predictor(trainer).allowed_mirroring_axes == expected


def test_mirror_axes_are_nnunets_if_no_label_names_a_side(planned):
    assert planned.trainer(Supervised).configure_rotation_dummyDA_mirroring_and_inital_patch_size()[3] == (0, 1, 2)


def test_mirror_axes_past_the_patchs_last_axis_are_rejected(planned):
    with pytest.raises(LungextError, match="only the axes 0 to 1"):
        planned.trainer(Supervised, "tiny2d", mirror_axes=[2])
