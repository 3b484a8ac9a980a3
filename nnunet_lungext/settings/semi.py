"""The settings of `nnUNetTrainerLungSemi`."""

from pydantic import Field, PositiveFloat

from nnunet_lungext.settings.common import SettingsGroup


class SemiSettings(SettingsGroup):
    semi_weight: PositiveFloat = 2.0
    semi_ema: float = Field(0.99, ge=0, lt=1)
