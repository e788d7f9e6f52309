"""A model with its preprocessing, as one module from RGB in [0, 1] to the model's raw output."""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from patch_env.patches import LUMA
from patch_env.victims.eval_mode import EvalMode
from patch_env.victims.outputs import extract_scores
from patch_env.victims.preprocessing import Preprocessing
from patch_env.victims.service import Service

Function = Callable[..., object]
"""A module or any other callable, from a batch of images to their scores."""


class Network(nn.Module):
    """`preprocessing`, then `model`. The backends trace and export this module.

    Args:
        device: where the images are.
        service: rate-limits and retries the calls to a `model` that is not a torch module.

    Attributes:
        is_torch: whether `model` is a module that takes tensors.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, model: Function, preprocessing: Preprocessing, device: torch.device, service: Service
    ) -> None:
        super().__init__()
        self.model = model
        self.preprocessing = preprocessing
        self.device = device
        self.service = service
        self.training = False
        self._is_module = isinstance(model, nn.Module)
        self._normalises = preprocessing.normalises
        self.is_torch = self._is_module and not preprocessing.uses_numpy
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(1, -1, 1, 1).to(device))
        self.register_buffer("std", torch.tensor(preprocessing.std).view(1, -1, 1, 1).to(device))

    def preprocess(self, images: Tensor, max_level: int = 1) -> Tensor:
        """Return the model's input for RGB `images` [batch, 3, h, w], from 0 to `max_level`."""
        preprocessing = self.preprocessing
        if preprocessing.channels == 1:
            images = LUMA[0] * images[:, :1] + LUMA[1] * images[:, 1:2] + LUMA[2] * images[:, 2:]
        elif preprocessing.channel_order == "bgr":
            images = images.flip(1)
        if max_level != 1:
            mean = max_level * self.mean.flatten().expand(preprocessing.channels)
            std = max_level * self.std.flatten().expand(preprocessing.channels)
            images = functional.batch_norm(images, mean, std * std, eps=1e-12)  # One pass, not two.
        elif self._normalises:
            images = (images - self.mean) / self.std
        return images

    def forward(self, images: Tensor, max_level: int = 1) -> object:
        inputs = self.preprocess(images, max_level)
        uses_numpy = self.preprocessing.uses_numpy
        return self.model(inputs.detach().cpu().numpy() if uses_numpy else inputs)

    def enable_eval_mode(self) -> EvalMode:
        """Return the context in which to call this network."""
        return EvalMode((self.model,), self.device)

    def call_model(self, images: Tensor, retry: bool = True) -> object:
        """Return the model's raw output. With `retry`, a function's transient error is retried."""
        if self._is_module:
            return self(images)
        call = self.service.call_with_retries if retry else self.service.call_once
        # Each attempt gets a new tensor, since a function may overwrite its input.
        return call(lambda: self.forward(images if self._normalises else images.clone()))

    def compute_scores(self, images: Tensor) -> Tensor:
        """Return the model's output as float32 [batch, classes], not yet converted to logits."""
        return extract_scores(self.call_model(images), len(images), self.device)


def hash_architecture(model: nn.Module) -> str | None:
    """Return a hash of the layers' sizes: the same under any weights, library or last layer."""
    sizes = [weight.numel() for weight in model.parameters() if weight.ndim > 1]
    body = str(sorted(sizes[:-1] or sizes))
    return hashlib.sha256(body.encode()).hexdigest()[:12] if sizes else None


def hash_weights(model: nn.Module) -> str:
    """Return the SHA-256 of the tensors in the state dict, in order."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        if isinstance(tensor, Tensor) and not tensor.is_quantized:
            digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()
