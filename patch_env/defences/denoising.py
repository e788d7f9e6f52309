"""The Feature Denoising ResNet-152 (Xie et al.), named as its released Tensorpack weights are."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from patch_env.inputs.files import PathLike

WEIGHTS = (
    "https://github.com/facebookresearch/ImageNet-Adversarial-Training/releases/"
    "download/v0.1/R152-Denoise.npz"
)

_TORCH_NAMES = {
    "W": "weight",
    "b": "bias",
    "gamma": "weight",
    "beta": "bias",
    "mean/EMA": "running_mean",
    "variance/EMA": "running_var",
}


def _pad_same(maps: Tensor, kernel: int, stride: int) -> Tensor:
    """Apply TensorFlow's SAME padding, which puts an odd pixel at the bottom and the right."""
    rows, columns = (max(0, (-side) % stride + kernel - stride) for side in maps.shape[2:])
    amounts = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
    return functional.pad(maps, amounts) if any(amounts) else maps


class _ConvBatchNorm(nn.Conv2d):
    """A convolution without bias, then batch norm."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride, bias=False)
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, maps: Tensor) -> Tensor:
        return self.bn(super().forward(_pad_same(maps, self.kernel_size[0], self.stride[0])))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _ConvBatchNorm(inputs, width)
        self.conv2 = _ConvBatchNorm(width, width, 3, stride)
        self.conv3 = _ConvBatchNorm(width, 4 * width)
        widens = inputs != 4 * width
        self.convshortcut = (
            _ConvBatchNorm(inputs, 4 * width, 1, stride) if widens else nn.Identity()
        )

    def forward(self, maps: Tensor) -> Tensor:
        branch = self.conv3(self.conv2(self.conv1(maps).relu()).relu())
        return (branch + self.convshortcut(maps)).relu()


class DenoisingBlock(nn.Module):
    """Non-local means: each position gains a softmax-weighted mean of all positions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.embedding_theta = nn.Conv2d(channels, channels // 2, 1, bias=False)
        self.embedding_phi = nn.Conv2d(channels, channels // 2, 1, bias=False)
        self.conv = _ConvBatchNorm(channels, channels)

    def forward(self, maps: Tensor) -> Tensor:
        embeddings = (self.embedding_theta(maps), self.embedding_phi(maps), maps)
        query, key, value = (embedding.flatten(2).mT for embedding in embeddings)
        means = (query @ key.mT / math.sqrt(query.shape[2])).softmax(2) @ value
        return maps + self.conv(means.mT.reshape(maps.shape))


class DenoisingResNet(nn.Module):
    """From RGB in [0, 1] to logits. Its weights were trained on BGR in [-1, 1]."""

    def __init__(self, depths: Sequence[int] = (3, 8, 36, 3), width: int = 64) -> None:
        super().__init__()
        self.conv0 = _ConvBatchNorm(3, width, 7, 2)
        channels = width
        for group, depth in enumerate(depths):
            blocks = OrderedDict[str, nn.Module]()
            for block in range(depth):
                stride = 2 if group and not block else 1
                blocks[f"block{block}"] = _Bottleneck(channels, width << group, stride)
                channels = 4 * width << group
            self.add_module(f"group{group}", nn.Sequential(blocks))
            self.add_module(f"group{group}_denoise", DenoisingBlock(channels))
        self.linear = nn.Linear(channels, 1000)

    def forward(self, images: Tensor) -> Tensor:
        stem, *groups, linear = self.children()
        # After a ReLU, padding with zeros is the same to max pooling as leaving the padding out.
        maps = functional.max_pool2d(_pad_same(stem(images.flip(1) * 2 - 1).relu(), 3, 2), 3, 2)
        for group in groups:
            maps = group(maps)
        return linear(maps.mean((2, 3)))


def read_tensorpack(path: PathLike) -> dict[str, Tensor]:
    """Return a Tensorpack `.npz` file as a state dict. Unknown names are not translated."""
    with np.load(path, allow_pickle=False) as file:
        arrays = {name.removesuffix(":0"): torch.tensor(file[name]) for name in file.files}
    weights = {}
    for name, values in arrays.items():
        for tensorpack_name, torch_name in _TORCH_NAMES.items():
            if name.endswith(f"/{tensorpack_name}"):
                name = name.removesuffix(tensorpack_name) + torch_name
        # Tensorpack's axes are (height, width, in, out), or (in, out) for the last layer.
        order = {4: (3, 2, 0, 1), 2: (1, 0)}.get(values.ndim)
        weights[name.replace("/", ".")] = values.permute(order) if order else values
    return weights
