"""A tiny classifier behind PatchCleanser, and a reference that computes every pair of masks."""

from collections import Counter
from functools import cache
from itertools import combinations_with_replacement, product

import numpy as np
import torch
from torch import nn

from patch_env import Victim
from patch_env.victims.lookup import as_victim

SIDE = 20
PATCH_SIDE = 4
MASK_COUNT = 36
MEAN = (0.5, 0.4, 0.3)
DEFENCE = "patchcleanser,area=4"


class BrightestChannel(nn.Module):
    """Predicts the channel with the largest sum of fourth powers, so bright pixels dominate."""

    def __init__(self):
        super().__init__()
        self.identity = nn.Conv2d(3, 3, 3, padding=1, bias=False).requires_grad_(False)
        nn.init.dirac_(self.identity.weight)

    def forward(self, images):
        return self.identity(images).relu().pow(4).sum((2, 3)) - 1


def create_defended_victim(backend="eager", defence=DEFENCE):
    victim = Victim(BrightestChannel(), mean=MEAN, std=0.5, output="logits", backend=backend)
    return as_victim(victim, defence=defence)


def create_image(seed=0, square_count=0):
    """Return a reddish image with `square_count` small green or blue squares."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(100, 120, (3, SIDE, SIDE)) + np.array([70, 0, -20])[:, None, None]
    for top, left in rng.integers(SIDE - 2, size=(square_count, 2)):
        pixels[rng.integers(1, 3), top : top + 2, left : left + 2] = rng.integers(170, 256)
    return torch.tensor(pixels, dtype=torch.uint8)


@cache
def compute_pair_labels(seed, square_count):
    """Return the label [masks, masks] of `create_image` under each pair of the paper's masks."""
    stride = -(-(SIDE - PATCH_SIDE + 1) // 6)
    side = PATCH_SIDE + stride - 1
    corners = list(product([min(n * stride, SIDE - side) for n in range(6)], repeat=2))
    pairs = list(combinations_with_replacement(range(MASK_COUNT), 2))
    images = np.tile(create_image(seed, square_count).numpy(), (len(pairs), 1, 1, 1))
    mean = torch.tensor(MEAN)[:, None, None]
    color = (255 * mean).round().numpy()
    for image, pair in zip(images, pairs, strict=True):
        for top, left in (corners[mask] for mask in pair):
            image[:, top : top + side, left : left + side] = color
    labels = BrightestChannel()((torch.from_numpy(images) / 255 - mean) / 0.5).argmax(1)
    table = np.zeros((MASK_COUNT, MASK_COUNT), int)
    for (first, second), label in zip(pairs, labels.tolist(), strict=True):
        table[first, second] = table[second, first] = label
    return table


def find_majority(table):
    votes = Counter(table.diagonal())
    return max(votes, key=lambda label: (votes[label], label))


def predict_from_table(table):
    majority = find_majority(table)
    for mask, label in enumerate(table.diagonal()):
        if label != majority and (table[mask] == label).all():
            return label
    return majority
