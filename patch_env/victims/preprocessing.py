"""The conversion from RGB in [0, 1] to a model's input, as plain values."""

from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from patch_env.errors import InputError
from patch_env.patches import to_bytes
from patch_env.victims.zoo import IMAGENET_MEAN


@dataclass(frozen=True)
class Preprocessing:
    """Conversion to gray or to BGR, then normalisation. `Network` applies it.

    Attributes:
        mean, std: one value or three, for pixels in [0, 1], in the model's channel order.
        channels: 1 or 3.
        channel_order: "rgb" or "bgr".
        uses_numpy: whether the model takes a NumPy array in place of a tensor.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels: int
    channel_order: str
    uses_numpy: bool

    def __post_init__(self) -> None:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) > self.channels:
                raise InputError(f"{name} must be one number for a model with one channel")

    @property
    def normalises(self) -> bool:
        return any(self.mean) or set(self.std) != {1}

    @property
    def mean_color(self) -> Tensor:
        """The mean of the training images, as uint8 RGB [3]. ImageNet's, if it is unknown."""
        # A mean of 0 declares that the input is not centred, not that the images are black.
        if not any(self.mean):
            return to_bytes(torch.tensor(IMAGENET_MEAN))
        rgb_mean = self.mean[::-1] if self.channel_order == "bgr" else self.mean
        return to_bytes(torch.tensor(rgb_mean)).expand(3)


def _parse_channel_values(name: str, values: ArrayLike) -> Tensor:
    parsed = torch.as_tensor(values, dtype=torch.float32).to("cpu").flatten()
    if len(parsed) not in (1, 3) or not parsed.isfinite().all():
        raise InputError(f"{name} must be one number or three; got {values!r}")
    return parsed


def parse_normalisation(
    mean: ArrayLike | None, std: ArrayLike | None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return `mean` and `std` for pixels in [0, 1]. Both may be passed for pixels in 0 to 255."""
    means = _parse_channel_values("mean", 0 if mean is None else mean)
    deviations = _parse_channel_values("std", 1 if std is None else std)
    if deviations.min() <= 0:
        raise InputError(f"std must be positive; got {std!r}")
    if means.max() > 1 or deviations.max() > 10:
        if deviations.min() < 1 or 0 < means.max() <= 1:
            raise InputError(
                "mean and std must both be for pixels in [0, 1], or both for pixels in 0 to 255; "
                f"got {mean!r} and {std!r}"
            )
        means = means / 255
        deviations = deviations / 255
    return tuple(means.tolist()), tuple(deviations.tolist())
