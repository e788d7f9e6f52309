"""The paper's texture embedding: Gram matrices of VGG features, under a Grad-CAM mask."""

import copy
from typing import Literal

import torch
from torch import Tensor, nn

from patch_env.errors import InputError
from patch_env.victims.gradcam import compute_grad_cam, to_attention_maps
from patch_env.victims.victim import Victim

Embedding = list[Tensor]
"""One Gram matrix, [channels, channels], for each selected layer."""

GramLayers = Literal["program", "paper"]
"""The authors' program takes the first ReLU of all five blocks. Their paper takes the second ReLU
of the first four."""

MIN_ATTENTION = 0.8
"""A position counts towards an embedding if its Grad-CAM value, in [0, 1], reaches this."""

VGG_BLOCK_COUNT = 5


def compute_gram_matrix(features: Tensor) -> Tensor:
    """Return the mean of f f^T over the positions of `features` [channels, positions]."""
    return features @ features.T / features.shape[1]


def _find_relu_indices(layers: list[nn.Module]) -> list[list[int]]:
    """Return the indices of the ReLUs in each block. A max pooling layer ends a block."""
    blocks = []
    relu_indices = []
    for index, layer in enumerate(layers):
        if isinstance(layer, nn.ReLU):
            relu_indices.append(index)
        elif isinstance(layer, nn.MaxPool2d):
            blocks.append(relu_indices)
            relu_indices = []
    return blocks


class GramExtractor:
    """A copy of a VGG's convolutions, with average pooling instead of max pooling.

    Attributes:
        layer_indices: those of the selected layers in the VGG's `features`.
        cam_layer: the VGG's last ReLU, at which Grad-CAM is computed.
    """

    def __init__(self, vgg: Victim, layers: GramLayers = "program") -> None:
        # Without a snapshot, a module on another device is copied again for each call.
        self.vgg = vgg.create_snapshot()
        features = getattr(self.vgg.network.model, "features", None)
        vgg_layers = list(features) if isinstance(features, nn.Sequential) else []
        blocks = _find_relu_indices(vgg_layers)
        if len(blocks) != VGG_BLOCK_COUNT or min(map(len, blocks)) < 2:
            raise InputError(f"source must be a VGG13, VGG16 or VGG19; got {vgg.name}")
        if layers == "program":
            self.layer_indices = [block[0] for block in blocks]
        else:
            self.layer_indices = [block[1] for block in blocks[:-1]]
        self.cam_layer = vgg_layers[blocks[-1][-1]]
        self._layers = [
            nn.AvgPool2d(2) if isinstance(layer, nn.MaxPool2d) else copy.deepcopy(layer).eval()
            for layer in vgg_layers[: self.layer_indices[-1] + 1]
        ]

    def extract_features(self, image: Tensor) -> list[Tensor]:
        """Return each selected layer's [channels, height, width] for an image in [0, 1]."""
        activations = self.vgg.network.preprocess(image[None])
        activations = activations.contiguous(memory_format=torch.channels_last)
        feature_maps = []
        for index, layer in enumerate(self._layers):
            activations = layer(activations)
            if index in self.layer_indices:
                feature_maps.append(activations[0])
        return feature_maps

    def embed_image(self, image: Tensor) -> tuple[Embedding, int]:
        """Return the masked embedding of `image` [3, height, width], and the VGG's prediction."""
        image = image.to(self.vgg.device)
        cam, predictions = compute_grad_cam(self.vgg, image[None], self.cam_layer)
        embedding = []
        with torch.no_grad():
            for feature_map in self.extract_features(image):
                mask = to_attention_maps(cam, feature_map.shape[1:])[0] >= MIN_ATTENTION
                embedding.append(compute_gram_matrix(feature_map[:, mask]))
        return embedding, int(predictions)

    def compute_loss(self, texture: Tensor, target: Embedding) -> Tensor:
        """Return the authors' texture loss for `texture` [3, height, width], of any size."""
        layer_losses = [
            (compute_gram_matrix(feature_map.flatten(1)) - target_matrix).square().mean() / 4
            for feature_map, target_matrix in zip(
                self.extract_features(texture), target, strict=True
            )
        ]
        return 1e6 * torch.stack(layer_losses).mean()
