"""Runs an ONNX classifier in the layout, dtype and batch size that its input declares."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from patch_env.errors import InputError
from patch_env.victims.onnx_session import SessionCache


@dataclass(frozen=True)
class OnnxModel:
    """A function from images [batch, channels, height, width] to scores [batch, classes].

    Attributes:
        name: what error messages call the model.
        dtype: of the input. A uint8 input receives 255 times the images.
        fixed_batch_size: the only batch size that the input accepts, if there is one.
        mixes_images: whether an image's scores depend on the rest of its batch. Each image is
            then scored alone.
    """

    name: str
    sessions: SessionCache
    input_name: str
    output_name: str
    dtype: type[np.generic]
    is_channels_last: bool
    channels: int
    fixed_batch_size: int | None
    mixes_images: bool = False

    def __call__(self, images: Tensor) -> np.ndarray:
        array = images.numpy(force=True)
        step = 1 if self.mixes_images else self.fixed_batch_size or len(array)
        batches = (array[start : start + step] for start in range(0, len(array), step))
        return np.concatenate([self.run_batch(batch) for batch in batches])

    def run_batch(self, images: np.ndarray) -> np.ndarray:
        """Score `images` in one call. A fixed batch is padded with copies of the last image."""
        batch = images.take(range(self.fixed_batch_size or len(images)), 0, mode="clip")
        if self.is_channels_last:
            batch = batch.transpose(0, 2, 3, 1)
        if self.dtype is np.uint8:
            batch = np.rint(255 * batch)
        inputs = {self.input_name: np.ascontiguousarray(batch, self.dtype)}
        try:
            (scores,) = self.sessions.get_session().run([self.output_name], inputs)
        except Exception as error:  # The runtime's errors share no base class.
            reason = " ".join(str(error).split())
            raise InputError(
                f"victim {self.name} failed on an input of shape {list(batch.shape)}; check size, "
                f"channels and batch_limit: {reason}"
            ) from error
        if set(scores.shape[2:]) == {1}:
            scores = scores.reshape(scores.shape[:2])
        return scores[: len(images)]
