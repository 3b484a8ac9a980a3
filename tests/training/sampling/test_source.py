import numpy as np
import pytest
import torch
from support.planned import DEVICE
from support.sampling import (
    PATCH_SIZES,
    OperationRecorder,
    SamplingTrainer,
    assert_same_batches,
    generate_case,
    store_cases,
)

from nnunet_lungext.trainers import nnUNetTrainerLungSupervised
from nnunet_lungext.training.sampling import PatchSource, load_batches, sampler, volumes
from nnunet_lungext.training.temporal_ensemble import Rotation
from nnunet_lungext.training.warping import sample_at, voxel_coordinates

SHAPE = (10, 20, 18)
every_geometry = pytest.mark.parametrize("geometry", PATCH_SIZES)


def load_patches(stream, step_count):
    batches = load_batches({"stream": stream}, range(step_count), seed=1, device=DEVICE, thread_count=0)
    return [batch["stream"] for batch in batches]


def build_streams(source, cases):
    return {
        "labelled": source.labelled(cases),
        "strong": source.labelled(cases, lambda step: 1),
        "validation": source.validation(cases),
        "unlabelled": source.unlabelled(cases, 2),
        "unaugmented": source.unaugmented(cases, 2),
        "anchors": source.anchors(cases, 2, Rotation(2, 2), seed=1, augmented=True),
        "rotated": source.rotated_views(cases, 2),
    }


@pytest.fixture
def cases(tmp_path):
    return store_cases(tmp_path, [generate_case(SHAPE, seed=seed) for seed in range(3)])


@pytest.fixture
def without_intensity_transforms(monkeypatch):
    monkeypatch.setattr(sampler, "draw_intensity_transforms", lambda *arguments: [])


@every_geometry
def test_patch_source_gives_identical_batches_from_every_tier_and_thread_count(cases, geometry):
    def load(cache_bytes, thread_count):
        source = PatchSource(SamplingTrainer(PATCH_SIZES[geometry], masked=[True]), cache_bytes=cache_bytes)
        return load_batches(build_streams(source, cases), range(6), seed=1, device=DEVICE, thread_count=thread_count)

    expected = list(load(0, 0))
    for options in ((1e9, 0), (1e9, 2), (20_000, 3)):
        assert_same_batches(load(*options), expected)


def test_volume_cache_fills_lazily_and_within_its_budget(cases):
    cache = volumes.VolumeCache(budget_bytes=2 * 5 * np.prod(SHAPE) - 1)
    for _ in range(2):
        in_memory, on_disk = (cache.open_volume(cases, case).data for case in ("case2", "case1"))
        assert isinstance(in_memory, np.ndarray)
        assert on_disk.urlpath.endswith("case1.b2nd")


@pytest.mark.parametrize(("labels", "geometry"), [("classes", "3d"), ("regions_ignore", "dummy_2d"), ("ignore", "2d")])
def test_patch_source_needs_few_operations_and_none_that_synchronises(cases, labels, geometry):
    source = PatchSource(SamplingTrainer(PATCH_SIZES[geometry], labels=labels, scale_count=3))
    for name, stream in build_streams(source, cases).items():
        counts = []
        for step in range(25):
            render = stream.read(step, np.random.default_rng(step))
            with OperationRecorder() as recorder:
                render()
            counts.append(len(recorder.names))
            forbidden = {"_local_scalar_dense", "nonzero", "_unique2", "masked_select", "isin", "convolution"}
            assert not forbidden & set(recorder.names), name
        assert np.mean(counts) < 150, name
        assert max(counts) <= 250, name


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs LUNGEXT_TEST_DEVICE=cuda")
@pytest.mark.parametrize("budget_bytes", [0, 1e9])
def test_patch_source_does_not_synchronise_cuda(cases, budget_bytes):
    trainer = SamplingTrainer(PATCH_SIZES["3d"], labels="regions_ignore", masked=[True])
    streams = build_streams(PatchSource(trainer, cache_bytes=budget_bytes), cases)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(load_batches(streams, range(30), seed=1, device=DEVICE))) == 30
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_validation_centres_the_last_patch_on_foreground(tmp_path):
    segmentation = np.zeros((1, 30, 30, 30), np.int8)
    segmentation[0, 1, 28, 15] = 2
    cases = store_cases(tmp_path, [(segmentation + np.float32(1), segmentation)])
    expected = torch.zeros(8, 12, 10)
    expected[3:, :8] = 1
    expected[4, 6, 5] = 3
    batches = load_patches(PatchSource(SamplingTrainer((8, 12, 10))).validation(cases), 10)
    for patches in batches:
        assert torch.equal(patches["data"][1, 0].cpu(), expected)
        assert torch.equal(patches["target"][0][1, 0].cpu(), 2 * (expected == 3).short())
    assert sum(patches["target"][0][0].any() for patches in batches) <= 2


@every_geometry
def test_labelled_rotates_strong_batches_without_interpolation_or_fill(
    tmp_path, geometry, without_intensity_transforms
):
    segmentation = generate_case(SHAPE)[1].clip(0)
    cases = store_cases(tmp_path, [(segmentation + np.float32(1), segmentation)])
    source = PatchSource(SamplingTrainer(PATCH_SIZES[geometry]))
    batches = load_patches(source.labelled(cases, lambda step: step >= 150), 300)
    assert [patches["strong"] for patches in batches] == [False] * 150 + [True] * 150
    # A patch is interpolated if nnU-Net's recipe warps it (36 %) and no strong warp follows (50 %).
    interpolated = np.array([[bool(data.frac().any()) for data in patches["data"]] for patches in batches])
    assert (interpolated[:150].mean(), interpolated[150:].mean()) == pytest.approx((0.36, 0.18), abs=0.08)

    patch_sampler, rng = source._sampler, np.random.default_rng(0)
    for _ in range(20):
        placement = patch_sampler.draw_placement(cases, rng, enlarged=True, foreground=True)
        augmentation = patch_sampler.draw_augmentation(rng, patch_sampler.recipe.draw_strong_matrix(rng))
        data, labels = patch_sampler.render_patch(
            patch_sampler.read_crop(placement, augmentation, with_segmentation=True)
        )
        if augmentation.nearest:
            assert torch.equal(data, labels + 1.0)
            # In dummy 2d, whole slices beyond the scan stay padding.
            filled = (data == 0).flatten(-2)
            assert torch.equal(filled.any(-1), filled.all(-1)) if geometry == "dummy_2d" else not filled.any()


@every_geometry
def test_draw_strong_matrix_is_rigid_in_millimetres_for_half_of_the_draws(geometry):
    recipe, rng = PatchSource(SamplingTrainer(PATCH_SIZES[geometry]))._recipe, np.random.default_rng(0)
    matrices = [strong_matrix for _ in range(400) if (strong_matrix := recipe.draw_strong_matrix(rng)) is not None]
    assert 160 < len(matrices) < 240
    spacing = np.array([2, 1, 1] if geometry == "3d" else [1, 1])
    zooms = np.array([np.linalg.svd(spacing[:, None] * strong_matrix / spacing)[1] for strong_matrix in matrices])
    assert np.ptp(zooms, axis=1).max() < 1e-9
    assert np.log([zooms.min(), zooms.max()]) == pytest.approx([-0.3, 0.3], abs=0.02)


@every_geometry
def test_rotated_views_copy_the_anchors_voxels_at_their_coordinates(cases, geometry):
    size, rotated_count = PATCH_SIZES[geometry], 0
    for patches in load_patches(PatchSource(SamplingTrainer(size)).rotated_views(cases, 2), 20):
        for anchor, view, coordinates in zip(patches["anchor"], patches["data"], patches["coordinates"], strict=True):
            assert torch.equal(view[0], anchor[0][tuple(coordinates.long())])
            rotated_count += not torch.equal(coordinates, voxel_coordinates(size, DEVICE))
    assert 10 < rotated_count < 30


@every_geometry
def test_extra_channels_move_with_the_image_and_keep_their_intensities(tmp_path, geometry, monkeypatch):
    image, segmentation = generate_case(SHAPE)
    known = np.ones_like(image)
    known[..., :6] = 0
    cases = store_cases(tmp_path, [(np.concatenate([image, 2 * image * known, known]), segmentation)])
    monkeypatch.setattr(sampler, "draw_intensity_transforms", lambda count, *_: [(count - 1, torch.Tensor.neg_)])
    batches = load_patches(PatchSource(SamplingTrainer(PATCH_SIZES[geometry])).extra_channels(cases, 2), 20)
    data, extra, valid = (torch.cat([patches[key] for patches in batches]) for key in ("data", "extra", "valid"))
    assert 0.4 < valid.float().mean() < 0.9
    torch.testing.assert_close(extra[valid], -2 * data[valid], atol=2e-3, rtol=0)


@every_geometry
def test_anchors_have_coordinates_into_the_anchor(tmp_path, geometry, without_intensity_transforms):
    # The scan is shorter than the patch along its last axis, so every anchor holds padding.
    data, segmentation = generate_case((10, 20, 8))
    cases = store_cases(tmp_path, [(data, np.zeros_like(segmentation))])
    source = PatchSource(SamplingTrainer(PATCH_SIZES[geometry]))
    for patches in load_patches(source.anchors(cases, 2, Rotation(2, 3), seed=1, augmented=True), 20):
        valid, coordinates = patches["valid"], patches["coordinates"]
        assert 0.2 < valid.float().mean() < 1
        assert (patches["data"][valid] != 0).all()
        expected = sample_at(patches["anchor"], coordinates)
        torch.testing.assert_close(patches["data"][valid], expected[valid], atol=1e-3, rtol=0)
    for patches in load_patches(source.anchors(cases, 2, Rotation(2, 3), seed=1, augmented=False), 3):
        assert torch.equal(patches["data"], patches["anchor"])
        assert torch.equal(patches["valid"], patches["anchor"] != 0)


def test_anchors_repeat_within_a_generation_only(cases):
    rotation = Rotation(2, 3)
    stream = PatchSource(SamplingTrainer(PATCH_SIZES["3d"])).anchors(cases, 2, rotation, seed=1, augmented=True)
    batches = load_patches(stream, 10)
    for step, patches in enumerate(batches):
        for earlier_step, earlier in enumerate(batches[:step]):
            same_visit = rotation.visit(step) == rotation.visit(earlier_step)
            assert torch.equal(patches["anchor"], earlier["anchor"]) == same_visit
            assert not torch.equal(patches["data"], earlier["data"])


@pytest.mark.parametrize(("configuration", "labels"), [("tiny", "ignore"), ("tiny2d", "regions_ignore")])
def test_patch_source_feeds_a_trainer_from_preprocessed_cases(planned, configuration, labels):
    trainer = planned.started(nnUNetTrainerLungSupervised, configuration, labels=labels)
    source = PatchSource(trainer)
    streams = {
        "labelled": source.labelled(trainer.get_tr_and_val_datasets()[0]),
        "unlabelled": source.unlabelled(trainer.unlabelled_pool(), 3),
    }
    (batch,) = load_batches(streams, range(1), seed=1, device=DEVICE)
    assert set(batch["labelled"]["keys"]) <= {"a1", "a2"}
    assert batch["unlabelled"]["data"].shape == (3, 1, *trainer.configuration_manager.patch_size)
    assert trainer.train_step(batch)["loss"].isfinite()
