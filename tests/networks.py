"""Small networks and random candidates, for comparing backends with eager scoring."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from patch_env import Victim
from patch_env.patches import Canvas, Patches, paint_canvases, to_unit
from patch_env.scoring.backends import get_backend_cache
from patch_env.scoring.policy import POLICIES
from patch_env.scoring.selection import create_scorer


class MixedLayerNetwork(nn.Module):
    """Pre-activation, concatenation, groups, dilation, in-place calls, then a global gate."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, (3, 5), padding="same")
        self.norm = nn.BatchNorm2d(8)
        self.dilated = nn.Conv2d(8, 8, 3, padding=2, dilation=2, bias=False)
        self.depthwise = nn.Conv2d(16, 16, 3, 2, 1, groups=16)
        self.pool = nn.MaxPool2d(3, 2, ceil_mode=True)
        self.last = nn.Conv2d(16, 16, 2, groups=2)
        self.head = nn.Linear(16, 7)

    def forward(self, x):
        x = self.stem(x)
        y = self.dilated(functional.relu(self.norm(x)))
        y += x
        functional.relu(y, inplace=True)
        x = functional.silu(self.depthwise(torch.cat([x, functional.avg_pool2d(y, 3, 1, 1)], 1)))
        x = self.last(self.pool(x))
        return 50 * self.head((x * x.mean((2, 3), keepdim=True).sigmoid()).amax((2, 3)))


def initialise_batch_norms(model):
    """Give every batch norm random statistics, so that a wrong folding changes the scores."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.8, 1.2)
            nn.init.uniform_(module.weight, 0.5, 1)
    return model


def sample_candidates(rng, canvases, batch_size=6):
    """Return (canvases, patches): up to three squares of noise on each of some `canvases`."""
    size = np.array(canvases[0].pixels.shape[1:])
    patch_count = rng.integers(1, 4)
    side = rng.integers(1, 14)
    # Clipping puts many of them on edges and corners.
    corners = rng.integers(-20, size + 20, size=(batch_size, patch_count, 2)).clip(0, size - side)
    boxes = np.concatenate([corners, np.full_like(corners, side)], axis=2)
    noise = rng.integers(256, size=(batch_size, patch_count, 3, side, side), dtype=np.uint8)
    indices = rng.integers(len(canvases), size=batch_size)
    return [canvases[index] for index in indices], Patches(boxes, torch.from_numpy(noise))


def sample_canvas(rng, size=(97, 120)):
    return Canvas(torch.from_numpy(rng.integers(256, size=(3, *size), dtype=np.uint8)))


def create_victim(model, backend, **arguments):
    return Victim(model, output="logits", backend=backend, **arguments)


def get_backends(victim, canvas, policy=None):
    policy = policy or POLICIES[victim.backend]
    return get_backend_cache(victim).get_backends(victim, canvas, policy)


def assert_matches_eager(victim, canvases, patches, policy=None):
    with torch.no_grad():
        expected = victim.logits(to_unit(paint_canvases(canvases, patches)))
    actual = create_scorer(victim, policy=policy).score(canvases, patches).logits
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=2e-4)
