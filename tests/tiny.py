"""A tiny victim that one known region can fool, and images for it."""

import numpy as np
import torch
from torch import nn

SIDE = 48


class RedRegionClassifier(nn.Module):
    """Predicts class 0, or class 1 if there is enough red near row 34, column 12."""

    def __init__(self, confidence=3.0):
        super().__init__()
        rows, columns = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
        gaussian = torch.exp(-((rows - 34) ** 2 + (columns - 12) ** 2) / 120)
        self.register_buffer("spot", gaussian / gaussian.sum())
        # An identity convolution gives the incremental engine a local layer.
        identity = torch.zeros(3, 3, 3, 3)
        identity[:, :, 1, 1] = torch.eye(3)
        self.register_buffer("identity", identity)
        self.confidence = confidence

    def forward(self, images):
        images = torch.conv2d(images, self.identity, None, 1, 1)
        red = 20 * (images[:, 0] * self.spot).sum((1, 2))
        return torch.stack([red * 0 + self.confidence, red, images.mean((1, 2, 3)) - 9], 1)


class CountingClassifier(RedRegionClassifier):
    """Counts the images and the calls that it gets. Its hook keeps it on the eager backend."""

    def __init__(self, confidence=3.0):
        super().__init__(confidence)
        self.image_count = 0
        self.call_count = 0
        self.register_forward_hook(CountingClassifier.count)

    def count(self, inputs, output):
        self.image_count += len(output)
        self.call_count += 1


SURROGATE = {"model": RedRegionClassifier(), "size": SIDE}
"""For `surrogates=tiny:SURROGATE`."""


def create_dark_image(seed=0):
    return np.random.default_rng(seed).integers(0, 12, (SIDE, SIDE, 3), np.uint8)
