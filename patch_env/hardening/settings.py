"""The settings of `harden_model`, declared once. The command's options derive from them."""

from typing import Annotated, Literal

from pydantic import Field

from patch_env.agents.settings import NonNegativeInt
from patch_env.config import Config, Count

RecipeName = Literal["guided", "cutout", "greedy", "none"]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class HardeningSettings(Config):
    """Everything that determines the weights, apart from the victim and the images."""

    area: PositiveFloat = Field(
        default=2, description="of the patch to certify against, in percent; default: 2"
    )
    recipe: RecipeName = Field(
        default="guided", description="the training masks: guided (default), cutout, greedy or none"
    )
    epochs: Count = Field(default=8, description="default: 8")
    batch_size: Count = Field(default=32, description="default: 32")
    learning_rate: PositiveFloat | None = Field(
        default=None, description="Adam's peak rate; default: 3e-4, less for a larger model"
    )
    flip: bool = Field(default=False, description="also train on mirrored images")
    restrict_classes: bool = Field(
        default=False, description="never predict the classes that have no training image"
    )
    seed: NonNegativeInt = Field(default=0, description="default: 0")


DEFAULT_MAX_CLEAN_DROP = 5
"""In percentage points: about two standard errors of the change on 100 held-out images."""
