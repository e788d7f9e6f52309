"""Whole forward passes on ONNX Runtime, on a CPU."""

from collections.abc import Sequence

import numpy as np

from patch_env.patches import Canvas, Patches, paint_canvases
from patch_env.scoring.chunks import ChunkRunner
from patch_env.scoring.export import INPUT_NAME


class Runtime:
    """An exported network. Its images are uint8, or floats in [0, 1], as they were at export."""

    def __init__(self, runner: ChunkRunner) -> None:
        self._runner = runner

    def score(self, canvases: Sequence[Canvas], patches: Patches) -> np.ndarray:
        """Return the scores [batch, classes] of each canvas with its row of `patches`."""
        return self.score_images(paint_canvases(canvases, patches).numpy())

    def score_images(self, images: np.ndarray) -> np.ndarray:
        """Return the scores [batch, classes] of `images` [batch, 3, height, width]."""
        return self._runner.run_chunks(
            images, lambda session, rows: session.run(None, self._create_inputs(images[rows]))[0]
        )

    def _create_inputs(self, images: np.ndarray) -> dict[str, np.ndarray]:
        return {INPUT_NAME: images}
