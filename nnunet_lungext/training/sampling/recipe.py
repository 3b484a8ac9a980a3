"""The geometry of a trainer's patches, and the random draws of their position, rotation and scale."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from scipy.spatial.transform import Rotation

_ROTATION_PROBABILITY = _SCALING_PROBABILITY = 0.2
_SCALE_RANGE = (0.7, 1.4)
_STRONG_WARP_PROBABILITY = 0.5
_MAX_STRONG_RADIANS = math.radians(30)
_MAX_STRONG_LOG_ZOOM = 0.3


@dataclass(frozen=True)
class SpatialRecipe:
    """Sizes have three axes, as nnU-Net's stored cases do: a 2d patch is one slice.

    Attributes:
        enlarged_size: Of the crop from which nnU-Net cuts an augmented patch. It sets the range of positions.
        axis_count: Of the network's input.
        warped_axis_count: How many trailing axes are rotated and scaled: 2 for 2d and dummy 2d, else 3.
        warped_spacing: Of those axes, in millimetres.
        rotation_range: In radians.
        mirror_axes: Among the axes of the network's input.
    """

    patch_size: np.ndarray
    enlarged_size: np.ndarray
    axis_count: int
    warped_axis_count: int
    warped_spacing: np.ndarray
    rotation_range: tuple[float, float]
    mirror_axes: tuple[int, ...]

    @classmethod
    def from_trainer(cls, trainer: nnUNetTrainer) -> Self:
        plan = trainer.configuration_manager
        rotation, dummy_2d, enlarged_size, mirror_axes = (
            trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        )
        axis_count = len(plan.patch_size)
        warped_axis_count = 2 if dummy_2d else axis_count
        return cls(
            patch_size=np.array([1, *plan.patch_size][-3:], dtype=int),
            enlarged_size=np.array([1, *enlarged_size][-3:], dtype=int),
            axis_count=axis_count,
            warped_axis_count=warped_axis_count,
            warped_spacing=np.array(plan.spacing[-warped_axis_count:]),
            rotation_range=rotation,
            mirror_axes=tuple(mirror_axes or ()),
        )

    def draw_origin(self, shape: np.ndarray, crop_size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns the first index of a crop whose central patch lies anywhere in a scan of `shape`."""
        overhang = crop_size - np.minimum(self.patch_size, shape)
        return rng.integers(-overhang // 2, shape - crop_size + (overhang + 1) // 2, endpoint=True)

    def draw_matrix(self, rng: np.random.Generator) -> np.ndarray | None:
        """Returns nnU-Net's rotation and scaling of the warped axes, from patch to scan, or None for neither."""
        rotated, scaled = rng.random() < _ROTATION_PROBABILITY, rng.random() < _SCALING_PROBABILITY
        if not (rotated or scaled):
            return None
        matrix = self._draw_rotation(*self.rotation_range, rng) if rotated else np.eye(self.warped_axis_count)
        return matrix * rng.uniform(*_SCALE_RANGE) if scaled else matrix

    def draw_strong_matrix(self, rng: np.random.Generator) -> np.ndarray | None:
        """Returns a strong view's rotation and zoom, which is rigid in millimetres, or None for half of the draws."""
        if rng.random() >= _STRONG_WARP_PROBABILITY:
            return None
        zoom = math.exp(rng.uniform(-_MAX_STRONG_LOG_ZOOM, _MAX_STRONG_LOG_ZOOM))
        rotation = self._draw_rotation(-_MAX_STRONG_RADIANS, _MAX_STRONG_RADIANS, rng)
        return zoom * rotation * self.warped_spacing / self.warped_spacing[:, None]

    def draw_mirror_axes(self, rng: np.random.Generator) -> tuple[int, ...]:
        return tuple(axis for axis in self.mirror_axes if rng.random() < 0.5)

    def _draw_rotation(self, low: float, high: float, rng: np.random.Generator) -> np.ndarray:
        if self.warped_axis_count == 2:
            return Rotation.from_euler("x", rng.uniform(low, high)).as_matrix()[1:, 1:]
        return Rotation.from_euler("xyz", rng.uniform(low, high, 3)).as_matrix()
