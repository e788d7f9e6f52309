"""The thresholds that assign a candidate to a backend. No timing enters them, so runs repeat."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class BackendPolicy:
    """The defaults select whichever backend was measured to be the fastest.

    Attributes:
        min_weight_count: a model with fewer weights costs less than any backend's overhead.
        uses_engine: whether the incremental engine may be used. All below are its thresholds.
        min_multiplications: for one image. Below it, the engine's index work outweighs its gain.
        min_local_fraction: of the multiplications, before the first layer that mixes globally.
        layer_cost: the multiplications for each layer that a batch needs, to pay for that
            layer's index work.
        min_batch_size: for fewer candidates, ONNX Runtime is faster.
        max_changed_fraction: patches that cover more of the image leave too little to reuse.
        min_uses_to_cache: caching an image costs a forward pass, which this many queries repay.
        max_cached_images: the maximum number of slots in the activation cache.
    """

    min_weight_count: int = 1000
    uses_engine: bool = True
    min_multiplications: float = 200e6
    min_local_fraction: float = 0.9
    layer_cost: float = 90e6
    min_batch_size: int = 4
    max_changed_fraction: float = 0.3
    min_uses_to_cache: int = 8
    max_cached_images: int = 64


POLICIES = {
    "auto": BackendPolicy(),
    "onnxruntime": BackendPolicy(min_weight_count=0, uses_engine=False),
    "incremental": BackendPolicy(
        min_weight_count=0,
        min_multiplications=1,
        min_local_fraction=0,
        layer_cost=0,
        min_batch_size=1,
        max_changed_fraction=math.inf,
        min_uses_to_cache=1,
    ),
}
"""By the `backend` argument. "eager" needs no policy."""
