"""Tiny victims that record the device of every batch that they, or copies of them, receive."""

import torch
from torch import nn
from torchvision.models.vgg import make_layers

IMAGE_SIDE = 48
input_devices = []


class RedDetector(nn.Module):
    """Predicts class 0 of 1,000, or class 1 once the mean red level exceeds `threshold`."""

    def __init__(self, threshold=0.04):
        super().__init__()
        self.convolution = nn.Conv2d(3, 1, 1, bias=False)
        self.convolution.weight.data = torch.eye(1, 3)[..., None, None]
        self.head = nn.Linear(1, 1000)
        self.head.weight.data = 100.0 * (torch.arange(1000) == 1)[:, None]
        self.head.bias.data = 100 * threshold * (torch.arange(1000) == 0) - 1

    def forward(self, images):
        input_devices.append(images.device)
        return self.head(self.convolution(images).mean((2, 3)))


class NarrowVGG(nn.Module):
    """A VGG13 of two channels that always predicts class 0 of 1,000."""

    def __init__(self):
        super().__init__()
        self.features = make_layers([2, 2, "M"] * 5)
        for weight in self.features.parameters():
            nn.init.constant_(weight, 0.05)
        self.register_buffer("offsets", -torch.arange(1000.0))

    def forward(self, images):
        input_devices.append(images.device)
        return self.features(images).mean((1, 2, 3))[:, None] + self.offsets


# For `--victim device.models:NAME`.
RED_DETECTOR = RedDetector()
NARROW_VGG = NarrowVGG()
