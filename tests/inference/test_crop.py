"""The crop to the chest saves tiles and loses no lesion."""

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from support.predictors import CPU, LESION_HU, image_of, lps_voxels, save_stock_model, spot_finder
from support.torso import BODY, LEFT, RIGHT, SPACING, Z, ball, torso

from nnunet_lungext.inference.predictor import LungextPredictor
from nnunet_lungext.inference.tiles import starts_over

PLAN = {"spacing": SPACING, "patch": [24, 48, 48]}
LUNGS = LEFT | RIGHT
EVERYTHING = np.s_[:]
# The air that is left, the lesion, the part that was scanned, and whether a crop is possible.
CHESTS = {
    "healthy lungs": (LUNGS, ball(150, 0, 68), EVERYTHING, True),
    "collapsed lung": (LEFT, ball(60, 40, -100), EVERYTHING, True),
    "consolidated lung": (LEFT, RIGHT, EVERYTHING, True),
    "consolidated lower lobes": (LUNGS & (Z > 170), LUNGS & (Z <= 170), EVERYTHING, True),
    "consolidated upper lobes": (LUNGS & (Z < 130), LUNGS & (Z >= 130), EVERYTHING, True),
    "both lungs consolidated": (LUNGS & False, LUNGS, EVERYTHING, False),
    "chest wall": (LUNGS, BODY & (ball(150, 0, -165, 20) | ball(200, 110, 0) | ball(330, 0, 60)), EVERYTHING, True),
    "growing out of the skin": (LUNGS, ball(150, -125, 0, 20), EVERYTHING, True),
    "one lung cut by the side": (LUNGS, ball(150, 0, -75), np.s_[:, :, 43:], True),
    "both cut": (LUNGS, ball(150, 0, -75) | ball(-400, 0, 0), np.s_[:, :, 43:85], False),
    "only the bases": (LUNGS, ball(70, 0, 68), np.s_[30:62], True),
    "no lungs": (ball(-100, 0, 40, 40), ball(-450, 0, 100) | ball(450, 0, 0), EVERYTHING, False),
}


def with_lesion(lesion, air=LUNGS):
    return np.where(lesion, LESION_HU, torso(air))


@pytest.mark.parametrize(("air", "lesion", "scanned", "cropped"), CHESTS.values(), ids=CHESTS)
def test_every_voxel_of_a_lesion_is_found(air, lesion, scanned, cropped):
    scan, tiles = image_of(with_lesion(lesion, air)[scanned], SPACING), []
    for options in ({"crop": True}, {}, {"exact": True}):
        predictor, network = spot_finder(**PLAN, **options)
        predictor.labels_in_chest = True
        assert np.array_equal(lps_voxels(predictor.predict_scan(scan).mask), lesion[scanned])
        tiles.append(network.tiles)
    assert lesion[scanned].any()
    assert tiles[0] < tiles[1] <= tiles[2] if cropped else tiles[0] == tiles[1] == tiles[2]


@pytest.mark.parametrize(
    ("orientation", "plan", "tiles"),
    [
        # The box is 49x61x89 of 100x128x128, for which nnU-Net lays 8x5x5 tiles.
        ("LPS", PLAN, 3 * 2 * 3),
        ("SAR", PLAN, 3 * 2 * 3),
        ("PIL", {"spacing": (4, 10, 4), "patch": [48, 24, 48], "transpose": (1, 0, 2)}, 2 * 3 * 3),
        ("RAI", {"spacing": (4, 4), "patch": [48, 48]}, 49 * 2 * 3),
    ],
)
def test_the_crop_follows_the_scans_orientation_and_the_plans(orientation, plan, tiles):
    lesion = ball(150, 30, 68)
    predictor, network = spot_finder(**plan, crop=True)
    found = predictor.predict_scan(image_of(with_lesion(lesion), SPACING, orientation), with_probabilities=True)
    assert np.array_equal(lps_voxels(found.mask), lesion)
    assert network.tiles == tiles
    assert found.probabilities[:, 0, 0, 0] == pytest.approx([1, 0], abs=1e-6)


@pytest.mark.parametrize("orientation", ["LPS", "RAI"])
def test_only_the_layers_that_hold_the_arms_are_tiled_as_wide_as_these(orientation):
    arms, lesion = ball(350, 0, 215, 30) | ball(350, 0, -215, 30), ball(350, 0, 225) | ball(0, 0, -160)
    predictor, network = spot_finder(**PLAN, crop=True)
    hu = np.where(arms & ~lesion, 30, with_lesion(lesion))
    assert np.array_equal(lps_voxels(predictor.predict_scan(image_of(hu, SPACING, orientation)).mask), lesion)
    assert network.tiles == 2 * (3 + 3 + 5)


@pytest.mark.parametrize("plan", [PLAN, {"spacing": (4, 4), "patch": [32, 32]}], ids=["3d", "2d"])
def test_by_default_skipping_tiles_changes_no_probability_in_the_chest(tmp_path, plan):
    model, found = save_stock_model(tmp_path, **plan, extra={"lungext": {"labels_in_chest": True}}), []
    for exact in (False, True):
        predictor = LungextPredictor(use_mirroring=False, device=CPU, precision="fp32", exact=exact)
        predictor.initialize_from_trained_model_folder(model)
        # nnU-Net's reader turns the scan to RAS.
        found.append(
            predictor.predict_scan(image_of(torso(), SPACING), with_probabilities=True).probabilities[1, :, ::-1, ::-1]
        )
    chest = BODY & (abs(Z - 150) < 125 + 60)
    np.testing.assert_allclose(found[0][chest], found[1][chest], atol=2e-3)
    assert found[0][:10].max() < 1e-6 < found[1][:10].mean()


def test_area_detection_does_not_look_beyond_the_crop():
    tumour, in_abdomen = ball(150, 0, 68, 30), ball(-150, 0, 68, 30)
    predictor, _ = spot_finder(spacing=SPACING, patch=[14, 30, 30], crop=True)
    found = predictor.predict_scan(image_of(with_lesion(tumour | in_abdomen), SPACING), area_detection="one")
    assert in_abdomen.any() and np.array_equal(lps_voxels(found.mask), tumour)


def test_area_detection_starts_from_the_same_tiles_as_a_plain_prediction():
    arms, shown = ball(350, 0, 215, 30) | ball(350, 0, -215, 30), {None: [], "all": []}
    for detection, tiles in shown.items():
        predictor, network = spot_finder(spacing=SPACING, patch=[14, 30, 30], use_mirroring=False)
        predictor.labels_in_chest = True
        network.register_forward_pre_hook(
            lambda _, inputs, tiles=tiles: tiles.extend(inputs[0].sum((1, 2, 3, 4)).tolist())
        )
        predictor.predict_scan(image_of(np.where(arms, 30, torso()), SPACING), area_detection=detection)
    assert shown["all"] == shown[None] != []


def test_a_resampled_scan_gives_the_same_mask_cropped_or_not():
    scan = image_of(with_lesion(ball(150, 30, 68, 30)), SPACING)
    plan = {"spacing": (7, 5, 6), "patch": [32, 32, 32]}
    cropped, whole = (lps_voxels(spot_finder(**plan, crop=crop)[0].predict_scan(scan).mask) for crop in (True, False))
    assert np.count_nonzero(cropped != whole) <= 2
    assert whole.sum() > 400


@pytest.mark.parametrize(
    ("extra", "options", "crops"),
    [
        ({}, {}, False),
        ({}, {"crop": True}, True),
        ({"lungext": {"labels_in_chest": False}}, {}, False),
        ({"lungext": {"labels_in_chest": True}}, {}, True),
        ({"lungext": {"labels_in_chest": True}}, {"exact": True}, False),
    ],
)
def test_only_a_model_that_vouches_for_it_is_cropped_unasked(tmp_path, extra, options, crops):
    predictor = LungextPredictor(device=CPU, **options)
    predictor.initialize_from_trained_model_folder(save_stock_model(tmp_path, **PLAN, extra=extra))
    assert predictor.crops == crops


def test_area_detection_works_within_the_crop():
    large, small = ball(150, 0, 68, 30), ball(150, 0, -100)
    scan, predictor = image_of(with_lesion(large | small), SPACING), spot_finder(**PLAN, crop=True)[0]
    assert np.array_equal(lps_voxels(predictor.predict_scan(scan, area_detection="all").mask), large | small)
    small = ball(30, 0, -100)
    found = predictor.predict_scan(image_of(with_lesion(large | small), SPACING), area_detection="one")
    assert np.array_equal(sitk.GetArrayFromImage(found.mask), large)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(1, 300), st.integers(8, 100), st.sampled_from([0.25, 0.5, 0.7, 1]), st.data())
def test_tiles_cover_what_is_needed_and_are_fewer_than_nnunets_or_the_same(length, tile, step, data):
    start = data.draw(st.integers(0, length - 1))
    needed = slice(start, data.draw(st.integers(start + 1, length)))
    starts = starts_over(needed, length, tile, step)
    assert 0 <= starts[0] <= needed.start and needed.stop <= starts[-1] + tile <= max(length, tile)
    (stock,) = compute_steps_for_sliding_window([max(length, tile)], [tile], step)
    assert starts == stock or len(starts) < len(stock)
    assert np.diff(starts).max(initial=0) <= min(tile, 1.2 * step * tile + 1)
