"""The saturation and contrast of texture crops, which predict their scores before any query."""

import numpy as np
from torch import Tensor
from torch.nn import functional

from patch_env.patches import to_unit

CELLS_PER_PATCH_SIDE = 11
"""Textures are downsampled to about this resolution. A finer one predicted scores no better."""

# In standard deviations of the score. Fitted together with the kernel's hyperparameters.
SATURATION_WEIGHT = 0.9
CONTRAST_WEIGHT = 2.0


class CropSaliency:
    """A lookup table for the square crops of `textures`, uint8 [count, 3, height, width]."""

    def __init__(self, textures: Tensor, patch_side: int) -> None:
        self._cell_side = max(1, patch_side // CELLS_PER_PATCH_SIDE)
        # On the CPU, so that a seed gives the same proposals on every device.
        cells = functional.avg_pool2d(to_unit(textures.cpu()), self._cell_side)
        extended = functional.pad(cells, (0, 1, 0, 1), "replicate")
        vertical_differences = (extended[..., 1:, :-1] - cells).abs()
        horizontal_differences = (extended[..., :-1, 1:] - cells).abs()
        contrast = (vertical_differences + horizontal_differences).mean(1)
        saturation = cells.amax(1) - cells.amin(1)
        saliency = SATURATION_WEIGHT * saturation + CONTRAST_WEIGHT * contrast
        table = functional.avg_pool2d(saliency, patch_side // self._cell_side, stride=1).numpy()
        self._table = table - table.mean()

    def lookup(self, crops: np.ndarray) -> np.ndarray:
        """Return the saliency, less the mean over all crops, of each row (texture, top, left)."""
        texture, top, left = crops.astype(np.int64).T
        return self._table[texture, top // self._cell_side, left // self._cell_side]
