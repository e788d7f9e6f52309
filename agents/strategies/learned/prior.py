"""The network that gives `learned` its prior over the margins of layouts on one image.

A layout's margin is the clean image's margin plus a gain for each visible patch. The mean gain is
predicted from the image, the patch's position and its texture. The kernel, which is learned too,
says how much one patch's deviation from that mean reveals about another's.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from patch_env.agents.strategies.learned.encoding import EncodedLayouts
from patch_env.agents.strategies.learned.layouts import FIELDS
from patch_env.agents.strategies.learned.process import Hyperparameters, MarginProcess

THUMBNAIL_SIDE = 64

STRIDES = (32, 16, 8)
"""In pixels. Common networks are sensitive to a patch's phase on grids with these periods."""

# An embedding holds a mean gain and a log-variance, then this many features of a linear kernel.
POSITION_FEATURE_COUNT = 4
TEXTURE_FEATURE_COUNT = 6

INITIAL_HYPERPARAMETERS = Hyperparameters(
    clean_margin_std=3.0,
    gain_scale_variance=0.3,
    position_variance=0.4,
    smooth_position_variance=0.2,
    texture_variance=0.2,
    position_texture_variance=0.2,
    alignment_variance=0.1,
    noise_variance=0.1,
    position_length_scale=0.6,
    smooth_position_length_scale=2.0,
    position_texture_length_scale=0.6,
    alignment_length_scale=0.07,
    pair_length_scale=1.0,
    visibility_exponent=0.2,
    saturation_exponent=0.2,
    degrees_of_freedom=6.0,
    mean_gain=2.0,
)

STORED_NAMES = {
    "encoder": "eyes",
    "encoder_head": "reading",
    "position_network": "places",
    "texture_embeddings": "textures",
    "phase_weights": "phases",
    "pair_weights": "pairs",
    "clean_margin": "clean",
    "log_hyperparameters": "logs",
}
"""Each attribute of `Prior`, and its name in state dicts, stored priors and checkpoints."""


def make_thumbnail(pixels: Tensor) -> Tensor:
    """Resize uint8 [3, height, width] to the encoder's input size, on the CPU."""
    images = pixels.cpu()[None]
    return functional.interpolate(images, THUMBNAIL_SIDE, mode="bilinear", antialias=True)[0]


def _compute_distances(points: Tensor, anchor_count: int) -> Tensor:
    """Return [images, points, anchors], from `points` [images, points, 2] to the first ones."""
    rows, columns = points.mT.contiguous()[..., None].unbind(1)
    row_offsets = rows - rows[:, :anchor_count].mT
    column_offsets = columns - columns[:, :anchor_count].mT
    return row_offsets.square_().addcmul_(column_offsets, column_offsets).sqrt_()


def _gather_values(values: Tensor, indices: Tensor) -> Tensor:
    """Return the elements at `indices` [images, ...] of each image's flattened `values`."""
    return values.flatten(1).gather(1, indices.flatten(1)).view_as(indices)


def _find_kernel_indices(first: Tensor, second: Tensor, anchor_count: int) -> Tensor:
    """Return the flat index of each pair of patches in a matrix [patches, anchors].

    If neither is an anchor, they are one patch, whose earlier copy is hidden and has no weight.
    """
    return first.maximum(second) * anchor_count + first.minimum(second).clamp_(max=anchor_count - 1)


def _combine_patch_rows(rows: Tensor, patch_indices: Tensor, weights: Tensor) -> Tensor:
    """Return [images, layouts, columns]: weighted sums of `rows` [images, patches, columns]."""
    image_count, patch_count, column_count = rows.shape
    if not column_count:  # `embedding_bag` rejects empty rows.
        return weights[..., :0]
    indices = patch_indices + patch_count * torch.arange(image_count)[:, None, None]
    sums = functional.embedding_bag(
        indices.flatten(0, 1),
        rows.flatten(0, 1),
        mode="sum",
        per_sample_weights=weights.flatten(0, 1),
    )
    return sums.view(image_count, -1, column_count)


def _compute_correlation(distances: Tensor, length_scale: Tensor) -> Tensor:
    """The exponential kernel."""
    return (distances / -length_scale).exp()


def _make_convolution_block(
    in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1
) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, dilation, dilation)
    return nn.Sequential(convolution, nn.GroupNorm(4, out_channels), nn.ReLU())


def _rename_keys(state: dict[str, Tensor], prefix: str, new_names: Mapping[str, str]) -> None:
    """Replace the component after `prefix` in each key, in place and in the same order."""
    for key in [key for key in state if key.startswith(prefix)]:
        name, dot, suffix = key.removeprefix(prefix).partition(".")
        state[prefix + new_names.get(name, name) + dot + suffix] = state.pop(key)


def _rename_to_stored(
    _module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    _rename_keys(state, prefix, STORED_NAMES)


def _rename_from_stored(
    _module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    _rename_keys(state, prefix, {stored: name for name, stored in STORED_NAMES.items()})


class Prior(nn.Module):
    """Maps images and layouts to a `MarginProcess`, for actions with `texture_count` textures.

    Checkpoints store the optimiser's state by parameter index, so the order of the attributes
    must not change. The constant factors in the methods set each parameter's effective step size.
    """

    def __init__(self, texture_count: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            _make_convolution_block(3, 16, stride=2),
            _make_convolution_block(16, 24, stride=2),
            _make_convolution_block(24, 32, stride=2),
            _make_convolution_block(32, 32, dilation=2),
        )
        self.encoder_head = nn.Sequential(
            nn.Dropout2d(0.2), nn.Conv2d(32, 2 + POSITION_FEATURE_COUNT, 1)
        )
        self.position_network = nn.Sequential(
            nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 2 + POSITION_FEATURE_COUNT)
        )
        self.texture_embeddings = nn.Parameter(
            0.1 * torch.randn(texture_count, 2 + TEXTURE_FEATURE_COUNT)
        )
        # Row 0 weights the phase features in the mean, and row 1 in the kernel.
        self.phase_weights = nn.Parameter(torch.tensor([[0.0], [0.1]]).repeat(1, 4 * len(STRIDES)))
        # The extra gain of two patches: a constant, for their proximity, and for equal textures.
        self.pair_weights = nn.Parameter(torch.zeros(3))
        self.clean_margin = nn.Parameter(torch.tensor(-1.0))
        self.log_hyperparameters = nn.Parameter(torch.tensor(INITIAL_HYPERPARAMETERS).log())
        self.register_state_dict_post_hook(_rename_to_stored)
        self.register_load_state_dict_pre_hook(_rename_from_stored)

    def encode_images(self, thumbnails: Tensor) -> Tensor:
        """Return maps [images, embedding, 8, 8] of the image's part of a position's embedding."""
        images = thumbnails.to(self.clean_margin.dtype) / 64 - 2
        return 0.2 * self.encoder_head(self.encoder(images))

    def forward(
        self, feature_maps: Tensor, layouts: EncodedLayouts, has_trained_textures: bool = True
    ) -> MarginProcess:
        """Return the prior over the margins of `layouts`.

        Args:
            feature_maps: the result of `encode_images`.
            has_trained_textures: whether texture indices mean what they meant in training.
                If not, the embeddings are ignored and their variance is added to the kernel.
        """
        parameters = Hyperparameters(*self.log_hyperparameters.exp())
        image_size = layouts.dimensions[:, None, :2]
        side = layouts.dimensions[:, None, 2:]
        corners = layouts.patches[..., FIELDS.place]
        crops = layouts.patches[..., FIELDS.crop]
        texture_indices = layouts.patches[..., FIELDS.texture.start].long()

        # Embeddings of each unique patch: [images, patches, embedding].
        position_embeddings = self._embed_positions(feature_maps, corners, image_size, side)
        texture_variance = parameters.texture_variance
        if has_trained_textures:
            texture_embeddings = self.texture_embeddings[texture_indices]
        else:
            texture_embeddings = corners.new_zeros(
                *texture_indices.shape, 2 + TEXTURE_FEATURE_COUNT
            )
            feature_variance = self.texture_embeddings[:, 2:].square().sum(1).mean()
            texture_variance = texture_variance + feature_variance
        centres = corners + side / 2
        angles = torch.cat([centres * (2 * math.pi / stride) for stride in STRIDES], 2)
        phase_features = torch.cat([angles.cos(), angles.sin()], 2)
        patch_effects, log_variances = (
            position_embeddings[..., :2] + texture_embeddings[..., :2]
        ).unbind(2)

        # The kernel of each patch with each anchor: [images, patches, anchors].
        features = torch.cat(
            [
                position_embeddings[..., 2:],
                texture_embeddings[..., 2:],
                phase_features * self.phase_weights[1],
            ],
            2,
        )
        anchor_count = layouts.anchor_count
        distances = _compute_distances(corners / side, anchor_count)
        # This is zero for two patches that put the same texture pixel on the same image pixel.
        alignment_distances = _compute_distances((corners - crops) / side, anchor_count)
        is_same_texture = texture_indices[:, :, None] == texture_indices[:, None, :anchor_count]
        is_same_texture = is_same_texture.to(distances.dtype)
        kernel = (
            features @ features[:, :anchor_count].mT
            + parameters.position_variance
            * _compute_correlation(distances, parameters.position_length_scale)
            + parameters.smooth_position_variance
            * (distances / parameters.smooth_position_length_scale).square().neg().exp()
            + is_same_texture
            * (
                texture_variance
                + parameters.position_texture_variance
                * _compute_correlation(distances, parameters.position_texture_length_scale)
                + parameters.alignment_variance
                * _compute_correlation(alignment_distances, parameters.alignment_length_scale)
            )
        )

        # Every correlation of a patch with itself is 1.
        patch_variances = features.square().sum(2) + (
            parameters.position_variance
            + parameters.smooth_position_variance
            + texture_variance
            + parameters.position_texture_variance
            + parameters.alignment_variance
        )

        # Each layout is a weighted sum of its patches: [images, layouts, slots].
        slots = layouts.patch_indices
        visibility = layouts.visible_fractions.clamp(min=1e-6) ** (
            1 + parameters.visibility_exponent
        )
        visibility = visibility * (layouts.visible_fractions > 0)
        total_visibility = visibility.sum(2, keepdim=True).clamp(min=1)
        weights = visibility / total_visibility**parameters.saturation_exponent
        patch_gains = 1 + 0.3 * (patch_effects + phase_features @ self.phase_weights[0])
        gains = (weights * _gather_values(patch_gains, slots)).sum(2)
        weights = weights * _gather_values((0.5 * log_variances).exp(), slots)
        variance = (weights.square() * _gather_values(patch_variances, slots)).sum(2)

        # The pairs of slots within a layout: [images, layouts, pairs].
        if (slot_count := slots.shape[2]) > 1:
            first, second = torch.triu_indices(slot_count, slot_count, 1)
            pair_indices = _find_kernel_indices(slots[..., first], slots[..., second], anchor_count)
            pair_distances = _gather_values(distances, pair_indices)
            pair_gains = (
                self.pair_weights[0]
                + self.pair_weights[1]
                * _compute_correlation(pair_distances, parameters.pair_length_scale)
                + self.pair_weights[2] * _gather_values(is_same_texture, pair_indices)
            )
            pair_visibility = visibility[..., first] * visibility[..., second] / total_visibility
            gains = gains + (pair_visibility * pair_gains).sum(2)
            pair_weights = weights[..., first] * weights[..., second]
            variance = variance + 2 * (pair_weights * _gather_values(kernel, pair_indices)).sum(2)

        observed_weights = layouts.to_dense(weights[:, : layouts.observed_count])
        patch_covariance = kernel @ observed_weights[..., :anchor_count].mT
        covariance = _combine_patch_rows(patch_covariance, slots, weights)
        mean = 10 * self.clean_margin + parameters.mean_gain * gains
        return MarginProcess(mean, gains, variance, covariance, parameters)

    def _embed_positions(
        self, feature_maps: Tensor, corners: Tensor, image_size: Tensor, side: Tensor
    ) -> Tensor:
        """Return [images, patches, embedding]: an image term plus an image-independent term."""
        centres = 2 * (corners + side / 2) / image_size - 1  # In [-1, 1].
        image_term = functional.grid_sample(
            feature_maps, centres.flip(2)[:, None], padding_mode="border", align_corners=False
        )
        edge_distances = torch.minimum(corners, image_size - side - corners).div(side)
        inputs = torch.cat([centres, centres**2, edge_distances.clamp(max=0.5)], 2)
        return image_term[:, :, 0].mT + 0.3 * self.position_network(inputs)
