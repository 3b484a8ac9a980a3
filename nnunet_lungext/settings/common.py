"""The settings that every trainer reads."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

Precision = Literal["auto", "fp32", "bf16"]
LossName = Literal["dice_ce", "dice", "ce", "mae", "gce", "noise_robust_dice", "noise_aware", "joint", "focal_dice"]


def _parse_axes(value: Any) -> Any:
    """Takes `0,1`, a single number, or `none`, as `lungext configure --set` passes them."""
    if isinstance(value, str):
        return [] if value.strip().lower() == "none" else re.split(r"[, ]+", value.strip())
    return [value] if type(value) is int else value


class PaperPreset(NamedTuple):
    """A method's published sizes, spacing, loss and optimiser: a configuration to inherit, and keys of `configure`."""

    base: str
    keys: dict[str, Any]


class SettingsGroup(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class CommonSettings(SettingsGroup):
    epochs: PositiveInt = 1000
    iterations_per_epoch: PositiveInt = 250
    val_iterations_per_epoch: PositiveInt = 25
    save_every: PositiveInt = 50
    save_minutes: PositiveFloat = 10
    patience: PositiveInt | None = None
    seed: NonNegativeInt | None = None
    precision: Precision = "auto"
    loss: LossName = "dice_ce"
    optimizer: Literal["sgd", "adam", "rmsprop"] = "sgd"
    learning_rate: PositiveFloat | None = None
    weight_decay: NonNegativeFloat = 3e-5
    schedule: Literal["poly", "cosine", "constant"] = "poly"
    cache_gb: NonNegativeFloat = 4
    unlabelled_batch_size: PositiveInt | None = None
    mirror_axes: Annotated[list[Annotated[int, Field(ge=0, le=2)]] | None, BeforeValidator(_parse_axes)] = None
    pretrained_on_other_patients: bool = False
