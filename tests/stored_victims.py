"""The victims that the files in stored/ name. Their weights must never change."""

import torch
from torch import nn

from patch_env import Victim


class BlockMeanClassifier(nn.Module):
    """A linear classifier of 8 x 8 block means, with weights from a formula."""

    def __init__(self, class_count, class_1_bias):
        super().__init__()
        indices = torch.arange(class_count * 108).view(class_count, 108)
        self.register_buffer("weight", ((indices**2 * 7 + indices * 3) % 1009 - 504) / 128)
        self.register_buffer("bias", class_1_bias * (torch.arange(class_count) == 1))

    def forward(self, images):
        return nn.functional.avg_pool2d(images, 8).flatten(1) @ self.weight.T + self.bias


THOUSAND = Victim(BlockMeanClassifier(1000, 9), size=48)
THREE = Victim(BlockMeanClassifier(3, 5), size=48, classes=["red", "green", "blue"])
