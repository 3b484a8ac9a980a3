"""The settings of `nnUNetTrainerFSFMT`."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nnunet_lungext.settings.common import PaperPreset, SettingsGroup


class FsfmtSettings(SettingsGroup):
    fsfmt_three_inputs: bool = True
    fsfmt_fsfm: bool = True
    fsfmt_fsfm_level: NonNegativeInt = 0
    fsfmt_scales: PositiveInt | None = None

    fsfmt_teacher: bool = True
    fsfmt_weight: NonNegativeFloat = 10.0
    fsfmt_weight_by_dice: bool = True
    fsfmt_strong_views: bool = True
    fsfmt_sharpening: float = Field(3.0, ge=1)
    fsfmt_ema: float = Field(0.999, ge=0, lt=1)
    fsfmt_noise: Literal["none", "student", "teacher", "both"] = "student"
    fsfmt_noise_sd: PositiveFloat = 0.1

    fsfmt_discriminator: bool = True
    fsfmt_adversarial_weight: NonNegativeFloat = 0.1
    fsfmt_discriminator_learning_rate: PositiveFloat = 1e-4
    fsfmt_afs: Literal["channel", "voxel", "off"] = "channel"
    fsfmt_tadc_layers: int = Field(4, ge=0, le=4)
    fsfmt_final_gate: bool = True
    fsfmt_kernels: int = Field(4, ge=2)
    fsfmt_depthwise: bool = False
    fsfmt_anneal: bool = True


# The paper's values of the settings whose defaults we tuned.
PAPER_CONSTANTS = {
    "fsfmt_weight": 0.1,
    "fsfmt_weight_by_dice": False,
    "fsfmt_strong_views": False,
    "fsfmt_sharpening": 1,
}
PAPER_PRESET = PaperPreset(
    "3d_fullres",
    {
        "spacing": [8.0, 1.62, 1.62],
        "patch_size": [32, 160, 160],
        "batch_size": 1,
        "features": [32, 64, 128, 256],
        "isotropic": True,
        "norm": "batch",
        "activation": "relu",
        "epochs": 200,
        "patience": 20,
        "loss": "dice",
        "optimizer": "adam",
        "learning_rate": 8e-4,
        "weight_decay": 0,
        "schedule": "constant",
        "fsfmt_scales": 4,
        **PAPER_CONSTANTS,
    },
)
