"""An attack's calls of the prior, as requests that many attacks can merge.

They run on the host, in float64, and predictions are rounded. So the choice among near-equal
candidates depends neither on the rest of the batch nor on the number of threads.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from patch_env.agents.strategies.learned.encoding import encode_layout_batch
from patch_env.agents.strategies.learned.layouts import pad_layouts
from patch_env.agents.strategies.learned.prior import Prior, make_thumbnail
from patch_env.episodes.requests import Phase, Request
from patch_env.spaces.texture import TextureSpace

PREDICTION_DECIMALS = 6
"""Far above float64's rounding error, and far below the smallest standard deviation."""

MAX_COVARIANCE_SIZE = 2**17
"""A batch is split beyond this many elements, as it would fall out of the processor's cache."""


@dataclass(frozen=True)
class Prediction:
    """The posterior for some layouts. Each array is [layouts].

    Attributes:
        mean, std: the location and the scale of the margin's t distribution.
        area: the layout's exact area, in patches.
    """

    mean: np.ndarray
    std: np.ndarray
    area: np.ndarray


@dataclass
class EncodingRequest(Request[Tensor]):
    """Runs the prior's encoder on `image`, uint8. The reply is its feature maps."""

    prior: Prior
    image: Tensor

    phase = Phase.PREPARATION
    is_batch_invariant = True

    def get_batch_key(self) -> Hashable:
        return self.prior

    @classmethod
    @torch.inference_mode()
    def execute_batch(cls, requests: Sequence[Self]) -> Sequence[Tensor]:
        thumbnails = torch.stack([make_thumbnail(request.image) for request in requests])
        return requests[0].prior.encode_images(thumbnails).unbind()


@dataclass(eq=False)
class PredictionRequest(Request[Prediction]):
    """Conditions the prior on one image's observations, and predicts the margins of `candidates`.

    Attributes:
        feature_maps: the reply to the image's `EncodingRequest`.
        observed, candidates: batches of layouts.
        margins: [observed layouts].
    """

    prior: Prior
    space: TextureSpace
    has_trained_textures: bool
    feature_maps: Tensor
    observed: np.ndarray
    margins: np.ndarray
    candidates: np.ndarray

    phase = Phase.PREPARATION
    is_batch_invariant = True

    def get_batch_key(self) -> Hashable:
        geometry = (self.space.sizes, self.space.side)
        return self.prior, self.has_trained_textures, geometry, len(self.candidates)

    @classmethod
    def execute_batch(cls, requests: Sequence[Self]) -> list[Prediction]:
        predictions: dict[PredictionRequest, Prediction] = {}
        for chunk in _split_by_size(requests):
            predictions.update(zip(chunk, _predict_margins(chunk), strict=True))
        return [predictions[request] for request in requests]


def _split_by_size(requests: Sequence[PredictionRequest]) -> Iterator[list[PredictionRequest]]:
    """Yield chunks within `MAX_COVARIANCE_SIZE`. Sorting minimises their padding."""
    remaining = sorted(requests, key=lambda request: len(request.observed), reverse=True)
    while remaining:
        observed_count = len(remaining[0].observed)
        covariance_size = (observed_count + len(remaining[0].candidates)) * (observed_count + 1)
        chunk_size = max(1, MAX_COVARIANCE_SIZE // covariance_size)
        yield remaining[:chunk_size]
        del remaining[:chunk_size]


@torch.inference_mode()
def _predict_margins(requests: Sequence[PredictionRequest]) -> list[Prediction]:
    """Run the prior once, on layouts that are padded to common slot and observation counts."""
    first = requests[0]
    observed_counts = np.array([len(request.observed) for request in requests])
    observed_count = int(observed_counts.max())
    slot_count = max(
        max(request.observed.shape[1], request.candidates.shape[1]) for request in requests
    )
    layout_count = observed_count + len(first.candidates)
    layouts = np.zeros((len(requests), layout_count, slot_count, len(first.space.sizes)), np.int64)
    margins = np.zeros((len(requests), observed_count))
    for row, request in enumerate(requests):
        layouts[row, : len(request.observed)] = pad_layouts(request.observed, slot_count)
        layouts[row, observed_count:] = pad_layouts(request.candidates, slot_count)
        margins[row, : len(request.margins)] = request.margins
    is_observed = np.arange(observed_count) < observed_counts[:, None]

    encoded = encode_layout_batch(layouts, first.space, observed_count, torch.float64)
    feature_maps = torch.stack([request.feature_maps for request in requests])
    process = first.prior(feature_maps, encoded, first.has_trained_textures)
    mean, std = process.compute_posterior(torch.from_numpy(margins), torch.from_numpy(is_observed))
    columns = torch.stack([mean, std, encoded.visible_fractions.sum(2)], 1).numpy()
    return [Prediction(*row) for row in columns[..., observed_count:].round(PREDICTION_DECIMALS)]
