"""The predicted class of a victim whose output may vary between calls."""

import torch
from torch import Tensor

from patch_env.victims.victim import Victim

MAJORITY_DRAW_COUNT = 31
"""A random victim's class for an image is the most frequent one in this many draws."""


def predict_class(victim: Victim, pixels: Tensor, is_random: bool) -> tuple[int, float]:
    """Return the top class for uint8 `pixels` [3, height, width], and its mean probability."""
    draw_count = MAJORITY_DRAW_COUNT if is_random else 1
    logits = torch.stack([victim.predict(pixels) for _ in range(draw_count)])
    top_class = int(logits.argmax(1).bincount().argmax())
    return top_class, logits.softmax(1)[:, top_class].mean().item()
