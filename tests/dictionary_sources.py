"""Tiny source models, and a builder that needs none."""

import torch
from tiny import SIDE
from torch import nn

from patch_env import Victim
from patch_env.dictionary.builder import Builder
from patch_env.spaces.manifest import Manifest


def create_colour_classifier(**arguments):
    """Return a victim that predicts the brightest channel: red, green or blue."""
    convolution = nn.Conv2d(3, 3, 1)
    convolution.weight.data = 40 * torch.eye(3)[..., None, None]
    convolution.bias.data = torch.ones(3)
    model = nn.Sequential(convolution, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return Victim(model, size=SIDE, classes=["red", "green", "blue"], name="colours", **arguments)


def find_brightest_channels(dictionary, class_index):
    """Return the set of the brightest channel of each of a class's textures."""
    return set(dictionary.load_textures(class_index).float().mean((2, 3)).argmax(1).tolist())


class ConstantBuilder(Builder):
    """Creates textures of one `value`, and is interrupted after `max_texture_count` of them."""

    manifest = Manifest(method="constant", count=3, size=(8, 8))

    def __init__(self, value=0.5, max_texture_count=None):
        self.created_ids = []
        self._value = value
        self._max_texture_count = max_texture_count

    def create_textures(self, batch):
        for texture_id in batch.texture_ids:
            if len(self.created_ids) == self._max_texture_count:
                raise KeyboardInterrupt
            self.created_ids.append(texture_id)
            yield torch.full((3, 8, 8), self._value)
