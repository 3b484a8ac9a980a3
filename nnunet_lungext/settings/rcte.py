"""The settings of `nnUNetTrainerRCTE`."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from nnunet_lungext.settings.common import PaperPreset, SettingsGroup


class RcteSettings(SettingsGroup):
    rcte_backbone: Literal["planned", "dense_unet"] = "planned"
    rcte_transforms: Literal["none", "random", "intensity", "deformation", "both"] = "both"
    rcte_strong_views: bool = True

    rcte_teacher: bool = True
    rcte_ema: float = Field(0.999, ge=0, lt=1)
    rcte_weight: NonNegativeFloat = 3.0
    rcte_weight_by_dice: bool = True
    rcte_consistency: Literal["noise_aware", "mse"] = "noise_aware"
    rcte_reliable_teacher: bool = True
    rcte_reliable_student: bool = True

    rcte_ensemble_momentum: float = Field(0.6, ge=0, lt=1)
    rcte_ensemble_visits: PositiveInt = 5
    rcte_ensemble_gb: PositiveFloat = 2.0


# The paper's values of the settings whose defaults we tuned.
PAPER_CONSTANTS = {"rcte_weight": 0.01, "rcte_weight_by_dice": False, "rcte_strong_views": False}
PAPER_PRESET = PaperPreset(
    "2d",
    {
        "epochs": 24,
        "iterations_per_epoch": 250,
        "save_every": 4,
        "loss": "noise_aware",
        "optimizer": "adam",
        "learning_rate": 1e-4,
        "weight_decay": 0,
        "schedule": "constant",
        "rcte_backbone": "dense_unet",
        **PAPER_CONSTANTS,
    },
)
