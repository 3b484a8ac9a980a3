import pytest

from nnunet_lungext.datasets.covid19_p20 import TARGET_LABELS
from nnunet_lungext.datasets.laterality import has_lateral_labels


def build_labels(names):
    return {name: value for value, name in enumerate(["background", *names])}


@pytest.mark.parametrize(
    "names",
    [
        TARGET_LABELS["lungs"],
        TARGET_LABELS["both"],
        ["Lung_L", "Lung_R"],
        ["LungL", "LungR"],
        ["LLung", "RLung"],
        ["Lt Kidney", "Rt Kidney"],
        ["LEFTLUNG", "RIGHTLUNG"],
        ["lung (l)", "lung (r)"],
        ["GTVL", "GTVR"],
        ["L", "R"],
        ["LUL", "LLL", "RUL", "RML", "RLL"],
        ["lung_upper_lobe_left", "lung_middle_lobe_right"],
        ["Lunge li", "Lunge re"],
        ["poumon gauche", "poumon droit"],
        ["pulmón izquierdo", "pulmón derecho"],
        ["左肺", "右肺"],
        ["left_lung"],
        ["Lung_R", "tumour"],
    ],
)
def test_has_lateral_labels_detects_usual_spellings(names):
    assert has_lateral_labels(build_labels(names))


@pytest.mark.parametrize(
    "names",
    [
        TARGET_LABELS["infection"],
        ["lesion", "ignore"],
        ["label_1", "label_2"],
        ["lung", "lobe", "liver", "rib"],
        ["GTV_RT"],
        ["L1", "L2"],
        ["cleft", "bright_spot"],
    ],
)
def test_has_lateral_labels_ignores_other_names(names):
    assert not has_lateral_labels(build_labels(names))


def test_has_lateral_labels_reads_region_names():
    assert has_lateral_labels({"background": 0, "lungs": [1, 2], "right lung": [2]})
