"""A surrogate model: a fast copy of a source model, whose gradients transfer to other models."""

import copy
import threading
from itertools import pairwise

import torch
from timm.layers import BatchNormAct2d
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from patch_env.dictionary.backward_pass import rewrite_backward_pass
from patch_env.errors import InputError
from patch_env.torch_state import has_bfloat16
from patch_env.victims.network import Network
from patch_env.victims.victim import Victim

_RESNET18 = "timm:resnet18.tv_in1k"
_RESNET34 = "timm:resnet34.a1_in1k"
_EFFICIENTNET = "timm:efficientnet_b0.ra_in1k"
_CONVNEXT = "timm:convnext_atto.d2_in1k"
_VIT = "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"
DEFAULT_SOURCES = (
    *(_RESNET18, _VIT, _CONVNEXT),
    *(_RESNET18, _VIT, _RESNET34),
    *(_EFFICIENTNET, _CONVNEXT, _VIT),
)
"""None has the architecture of one of the paper's victims."""

# A class's logit is compared with a blend of the mean logit and the mean of the top competitors'.
COMPETITOR_COUNT = 10
COMPETITOR_WEIGHT = 0.4


def compute_target_margins(logits: Tensor, targets: Tensor) -> Tensor:
    """Return [batch]: the target's logit, less a blend of the mean and its competitors'."""
    other_logits = logits.scatter(1, targets[:, None], -torch.inf)
    competitor_logits = other_logits.topk(min(COMPETITOR_COUNT, logits.shape[1] - 1)).values
    baseline = torch.lerp(logits.mean(1), competitor_logits.mean(1), COMPETITOR_WEIGHT)
    return logits.gather(1, targets[:, None])[:, 0] - baseline


@torch.no_grad()
def _fold_batch_norms(source: Victim) -> Network:
    """Return a copy of the network with each batch norm folded into the preceding convolution.

    "Preceding" is by order of declaration. If that changes the output, the copy is left unfolded.
    """
    unfolded = copy.deepcopy(source.network).eval()
    folded = copy.deepcopy(unfolded)
    for module in list(folded.modules()):
        children = list(module.named_children())
        for (convolution_name, convolution), (norm_name, norm) in pairwise(children):
            if (
                type(convolution) is nn.Conv2d
                and isinstance(norm, nn.BatchNorm2d)
                and type(norm) in (nn.BatchNorm2d, BatchNormAct2d)
                and norm.track_running_stats
                and norm.num_features == convolution.out_channels
            ):
                setattr(module, convolution_name, nn.utils.fuse_conv_bn_eval(convolution, norm))
                # timm's batch norm holds the activation as a child.
                setattr(module, norm_name, nn.Sequential(*norm.children()))
    image = torch.rand(1, 3, *source.size, generator=torch.Generator().manual_seed(0))
    image = image.to(source.device)
    expected_scores = unfolded.compute_scores(image)
    scores = folded.compute_scores(image)
    return folded if torch.allclose(expected_scores, scores, rtol=1e-2, atol=1e-3) else unfolded


class _PositionEmbeddingCropper:
    """Lets a vision transformer treat a small scene as a random crop of a full-size image."""

    def __init__(self, model: VisionTransformer, embedding: nn.Parameter) -> None:
        model.patch_embed.strict_img_size = False
        self._token_size = model.patch_embed.patch_size
        self._embedding = embedding
        row_count, column_count = model.patch_embed.grid_size
        prefix_length = embedding.shape[1] - row_count * column_count  # The class token, if any.
        self._prefix = embedding.detach()[:, :prefix_length]
        self._grid = embedding.detach()[0, prefix_length:].unflatten(0, (row_count, column_count))

    def sample_crops(self, scenes: Tensor, rng: torch.Generator) -> None:
        """Set the model's position embeddings to one random crop for each of `scenes`."""
        batch_size, _, height, width = scenes.shape
        token_height, token_width = self._token_size
        crops = self._grid.unfold(0, height // token_height, 1).unfold(1, width // token_width, 1)
        tops, lefts = (
            torch.randint(limit, (batch_size,), generator=rng, device=rng.device).to(crops.device)
            for limit in crops.shape[:2]
        )
        prefixes = self._prefix.expand(batch_size, -1, -1)
        self._embedding.data = torch.cat([prefixes, crops[tops, lefts].flatten(2).mT], 1)


class Surrogate:
    """A copy of `source`'s network on the same device, in bfloat16 if the hardware has it.

    Attributes:
        lock: for threads that share it, around a forward pass and its backward pass. Each
            forward pass overwrites a vision transformer's position embeddings.
    """

    def __init__(self, source: Victim) -> None:
        if not isinstance(source.network.model, nn.Module):
            raise InputError(f"source {source.name} must be a torch module: it needs gradients")
        self.source = source
        self.lock = threading.Lock()
        self._input_sizes: dict[int, tuple[int, int]] = {}
        source.probe()  # `convert_to_logits` needs the output format.
        self._dtype = torch.bfloat16 if has_bfloat16(source.device) else torch.float32
        self._network = _fold_batch_norms(source).requires_grad_(False)
        rewrite_backward_pass(self._network)
        self._network.to(self._dtype)
        for weight in self._network.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        self._cropper = None
        model = self._network.model
        if type(model) is VisionTransformer:
            has_fixed_size = not model.dynamic_img_size
            if has_fixed_size and model.pos_embed is not None:
                self._cropper = _PositionEmbeddingCropper(model, model.pos_embed)

    def compute_logits(self, images: Tensor, rng: torch.Generator) -> Tensor:
        """Return [batch, classes], on the device of `images` [batch, 3, height, width]."""
        if self._cropper:
            self._cropper.sample_crops(images, rng)
        inputs = images.to(self.source.device, self._dtype, memory_format=torch.channels_last)
        with sdpa_kernel(SDPBackend.MATH):  # For few tokens, its backward pass is the fastest.
            output = self._network(inputs)
        return self.source.convert_to_logits(output, len(images)).to(images.device)

    def supports_size(self, size: tuple[int, int]) -> bool:
        """Whether the model runs on images of `size`, as (height, width)."""
        try:
            self.compute_logits(torch.zeros(2, 3, *size), torch.Generator())
        except RuntimeError, AssertionError, ValueError:
            return False
        return True

    def choose_input_size(self, side: int) -> tuple[int, int]:
        """Return (side, side) if the model takes it and its own size is no smaller, or its own."""
        with self.lock:
            if side not in self._input_sizes:
                is_supported = side <= min(self.source.size) and self.supports_size((side, side))
                self._input_sizes[side] = (side, side) if is_supported else self.source.size
        return self._input_sizes[side]
