"""batchgeneratorsv2 and nnU-Net's loader are the reference: its parameters are recorded and replayed."""

from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from scipy.stats import ks_2samp
from support.planned import DEVICE
from support.sampling import (
    PATCH_SIZES,
    SamplingTrainer,
    build_stock_loader,
    build_stock_transforms,
    generate_case,
    store_cases,
)

from nnunet_lungext.training.batches import seed_generators
from nnunet_lungext.training.sampling import intensity
from nnunet_lungext.training.sampling.sampler import Augmentation, PatchSampler, Placement
from nnunet_lungext.training.sampling.targets import TargetBuilder
from nnunet_lungext.training.sampling.volumes import Volume, VolumeCache

MANY_LABELS = {"labels": {"background": 0} | {f"organ{label}": label for label in range(1, 20)}}


def build_sampler(trainer):
    return PatchSampler(trainer, VolumeCache(1e9))


def convert_parameters(name, parameters):
    """Returns (channel index, our transform) for the parameters of one of batchgeneratorsv2's intensity transforms."""
    if name == "GaussianNoiseTransform":
        transform = partial(intensity.add_noise, sigma=parameters["sigmas"], seed=0)
        return [(int(index), transform) for index in parameters["apply_idx"]]
    indices = parameters["apply_to_channel"]
    if name == "GaussianBlurTransform":
        indices = indices.nonzero().flatten()
        transforms = [partial(intensity.blur_channel, sigmas=sigmas) for sigmas in parameters["sigmas"]]
    elif name == "SimulateLowResolutionTransform":
        transforms = [partial(intensity.reduce_resolution, scales=scales.tolist()) for scales in parameters["scales"]]
    elif name == "GammaTransform":
        pairs = zip(parameters["gamma"].tolist(), parameters["invert_image"].tolist(), strict=True)
        transforms = [partial(intensity.apply_gamma, gamma=gamma, inverted=inverted) for gamma, inverted in pairs]
    else:
        function = intensity.scale_contrast if name == "ContrastTransform" else intensity.scale_brightness
        transforms = [partial(function, factor=factor) for factor in parameters["multipliers"].tolist()]
    return list(zip(indices.tolist(), transforms, strict=True))


class RecordedStock:
    """nnU-Net's training transforms. A call also returns the parameters that they drew, as an Augmentation."""

    def __init__(self, trainer):
        self.transforms = build_stock_transforms(trainer)
        self.masked_channels = np.flatnonzero(trainer.configuration_manager.use_mask_for_norm).tolist()
        for outer in self.transforms.transforms:
            inner = getattr(outer, "transform", outer)
            inner.benchmark = False
            inner.get_parameters = partial(self.record_parameters, inner.get_parameters, outer, type(inner).__name__)

    def record_parameters(self, draw, outer, name, **sample):
        parameters = draw(**sample)
        if name == "SpatialTransform":
            self.drawn["matrix"] = parameters["affine"]
        elif name == "MirrorTransform":
            self.drawn["mirror_axes"] = parameters["axes"]
        elif hasattr(outer, "transform"):
            self.drawn["intensity_transforms"] += convert_parameters(name, parameters)
        return parameters

    def raise_probabilities(self):
        """Makes every transform frequent but the noise, whose values come from another generator."""
        for outer in self.transforms.transforms:
            if hasattr(outer, "transform"):
                outer.apply_probability = 0 if "Noise" in type(outer.transform).__name__ else 0.6
            elif hasattr(outer, "p_rotation"):
                outer.p_rotation = outer.p_scaling = 0.5

    def __call__(self, image, segmentation):
        self.drawn = {"intensity_transforms": [], "masked_channels": self.masked_channels}
        return self.transforms(image=image, segmentation=segmentation), Augmentation(**self.drawn)


@pytest.mark.parametrize("geometry", PATCH_SIZES)
@pytest.mark.parametrize(
    ("labels", "masked"),
    [
        ("classes", [False]),
        ("ignore", [False, True, False]),
        ("regions", [False, False]),
        ("regions_ignore", [True]),
        (MANY_LABELS, [False]),
    ],
)
def test_render_patch_equals_stock_for_the_same_parameters(geometry, labels, masked):
    trainer = SamplingTrainer(PATCH_SIZES[geometry], labels=labels, masked=masked)
    sampler, stock, rng = build_sampler(trainer), RecordedStock(trainer), np.random.default_rng(0)
    build_targets = TargetBuilder(trainer.label_manager, trainer.scales, DEVICE)
    stock.raise_probabilities()
    seed_generators(0)
    size, mismatch_count, voxel_count = sampler.recipe.enlarged_size, 0, 0
    for seed in range(20):
        # Scans from smaller than the patch to larger than the crop, and centres up to their corners.
        shape = rng.integers(3, 26, 3)
        arrays = generate_case(
            shape, channel_count=len(masked), max_label=19 if labels is MANY_LABELS else 3, seed=seed
        )
        origin = rng.integers(shape) - size // 2
        box = np.stack([origin, origin + size], 1).tolist()
        crops = [torch.tensor(crop_and_pad_nd(array, box, fill)) for array, fill in zip(arrays, (0, -1), strict=True)]
        image, segmentation = (crop[:, 0] if geometry == "2d" else crop for crop in crops)
        expected, augmentation = stock(image, segmentation.short())

        placement = Placement("case", Volume(*arrays), origin, size)
        data, segmentation = sampler.render_patch(sampler.read_crop(placement, augmentation, with_segmentation=True))

        # A gamma below 1 amplifies rounding errors at the minimum.
        mismatch_count += ((data.cpu() - expected["image"]).abs() > 2e-3).sum()
        for target, expected_target in zip(build_targets(segmentation[None]), expected["segmentation"], strict=True):
            assert (target.dtype, target.shape[1:]) == (expected_target.dtype, expected_target.shape)
            mismatch_count += (target[0].cpu() != expected_target).sum()
        voxel_count += segmentation.numel()
    # batchgeneratorsv2 rounds the labels' scores to fp16, which decides near ties differently.
    assert mismatch_count <= 1e-3 * voxel_count


def collect_parameters(augmentations):
    """Returns each parameter's values, and for each transform how many channels of each patch it was applied to."""
    values, counts = defaultdict(list), defaultdict(lambda: np.zeros(len(augmentations)))
    for row, augmentation in enumerate(augmentations):
        for axis in augmentation.mirror_axes:
            counts[f"mirror {axis}"][row] += 1
        if (matrix := augmentation.matrix) is not None:
            scale = np.linalg.det(matrix) ** (1 / len(matrix))
            counts["scaled"][row], counts["rotated"][row] = abs(scale - 1) > 1e-9, matrix[0, 1] != 0
            for index, value in enumerate([scale, *matrix.ravel()]):
                values[f"matrix {index}"].append(round(value, 9))
        for _, transform in augmentation.intensity_transforms:
            name = f"{transform.func.__name__} {transform.keywords.get('inverted')}"
            counts[name][row] += 1
            for index, value in enumerate(np.ravel(next(iter(transform.keywords.values())))):
                values[f"{name} {index}"].append(value)
    return values, counts


@pytest.mark.parametrize("geometry", PATCH_SIZES)
def test_draw_augmentation_has_stocks_distribution(geometry):
    trainer = SamplingTrainer(PATCH_SIZES[geometry], masked=[False, False])
    sampler, stock, rng = build_sampler(trainer), RecordedStock(trainer), np.random.default_rng(0)
    for outer in stock.transforms.transforms:
        if "Convert" not in type(outer).__name__:
            getattr(outer, "transform", outer).apply = lambda sample, **_: sample
    seed_generators(0)
    image = torch.zeros(2, *PATCH_SIZES[geometry])
    expected_values, expected_counts = collect_parameters([stock(image, image)[1] for _ in range(3000)])
    values, counts = collect_parameters([sampler.draw_augmentation(rng) for _ in range(3000)])

    assert (values.keys(), counts.keys()) == (expected_values.keys(), expected_counts.keys())
    for name in values:
        # Both channels share the noise's sigma, so its values are not independent.
        stride = 2 if "noise" in name else 1
        assert ks_2samp(values[name][::stride], expected_values[name][::stride]).pvalue > 1e-4, name
    for name in counts:
        for channel_count in (1, 2):
            share, expected = (np.mean(found[name] == channel_count) for found in (counts, expected_counts))
            assert abs(share - expected) <= 4 * np.sqrt(2 * expected * (1 - expected) / 3000), name


def test_add_noise_has_the_deviation_sigma_and_depends_on_its_seed():
    first, again, other = (
        intensity.add_noise(torch.ones(200, 200, device=DEVICE), sigma=0.05, seed=seed) for seed in (1, 1, 2)
    )
    assert (first.mean().item(), first.std().item()) == pytest.approx((1, 0.05), abs=1e-3)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("geometry", PATCH_SIZES)
@pytest.mark.parametrize("shape", [(11, 17, 16), (3, 9, 6), (2, 8, 7)])
def test_draw_placement_covers_stocks_range_of_origins(tmp_path, geometry, shape):
    trainer, cases = SamplingTrainer(PATCH_SIZES[geometry]), store_cases(tmp_path, [generate_case(shape)])
    sampler, loader, rng = build_sampler(trainer), build_stock_loader(trainer, cases, None), np.random.default_rng(0)
    seed_generators(0)
    # nnU-Net 2.9 takes the case's name first, and 2.8 its locations last.
    arguments = ("case0", shape, False) if hasattr(cases, "foreground_locations") else (shape, False, None)
    expected = np.array([loader.get_bbox(*arguments)[0] for _ in range(200)])
    origins = np.array([sampler.draw_placement(cases, rng, enlarged=True).origin for _ in range(200)])
    assert [set(axis) for axis in origins.T] == [set(axis) for axis in expected.T]


@pytest.mark.parametrize(
    ("annotations", "options", "expected"),
    [
        ({(0, 0, 0): 1, (5, 9, 9): 2, (2, 2, 2): 0}, {"foreground": True}, {(0, 0, 0), (5, 9, 9)}),
        ({(0, 0, 0): 1, (2, 2, 2): 0}, {"labelled": True}, {(0, 0, 0), (2, 2, 2)}),
        ({(2, 2, 2): 0}, {"foreground": True}, {(2, 2, 2)}),
    ],
)
def test_draw_placement_centres_on_foreground_or_else_on_annotated_voxels(tmp_path, annotations, options, expected):
    segmentation = np.full((1, 6, 10, 10), 3, np.int8)
    for index, label in annotations.items():
        segmentation[0][index] = label
    cases = store_cases(tmp_path, [(segmentation.astype(np.float32), segmentation)], class_keys=(1, 2, (-1, 0, 1, 2)))
    sampler, rng = build_sampler(SamplingTrainer(PATCH_SIZES["3d"], labels="ignore")), np.random.default_rng(0)
    placements = [sampler.draw_placement(cases, rng, enlarged=True, **options) for _ in range(20)]
    assert {tuple(placement.origin + placement.crop_size // 2) for placement in placements} == expected
