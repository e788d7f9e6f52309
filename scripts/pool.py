"""The untargeted pool: selects the textures that most reduce labels' margins, and tunes them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from patch_env.dictionary.checkpoint import BatchState
from patch_env.dictionary.scenes import Jitter
from patch_env.dictionary.transfer import TransferBuilder, TransferSettings
from patch_env.patches import to_unit
from patch_env.spaces.dictionary import Dictionary, TextureId

PATCH_SIDE = 31
"""That of the default untargeted patch, 2% of 224 x 224 pixels."""

SCORING_BATCH_SIZE = 16


class SelectionRound(NamedTuple):
    """Scores each remaining class in `scene_count` scenes, and keeps the best `survivor_count`."""

    scene_count: int
    survivor_count: int


SELECTION_ROUNDS = (SelectionRound(4, 200), SelectionRound(9, 60), SelectionRound(45, 60))


class LabelledImages(NamedTuple):
    """`pixels` is uint8 [count, 3, height, width], and `labels` is [count]."""

    pixels: Tensor
    labels: Tensor


class PoolBuilder(TransferBuilder):
    """Tunes a class's first texture in `initial_dictionary`, at `PATCH_SIDE`, in whole `images`."""

    method = "pool"
    learning_rate = 0.025
    jitter = Jitter(scale=0.04, angle=0.05, crop=0.92, color=0.03)
    texture_side = 34
    scene_side = 224
    patch_sides = (PATCH_SIDE,)

    def __init__(
        self, settings: TransferSettings, initial_dictionary: Dictionary, images: LabelledImages
    ) -> None:
        super().__init__(settings)
        self._initial_dictionary = initial_dictionary
        self._labels = images.labels.to(self.device)
        self.backgrounds = images.pixels.to(self.device)

    def _load_initial_textures(self, class_indices: list[int], side: int) -> Tensor:
        """Return each class's first texture as [classes, 3, side, side] in [0, 1]."""
        pixels = self._initial_dictionary.select_textures([(index, 0) for index in class_indices])
        textures = to_unit(torch.stack(pixels))
        resized = functional.interpolate(textures, side, mode="bicubic", antialias=True)
        return resized.clamp(0, 1).to(self.device)

    def create_initial_state(self, texture_ids: list[TextureId]) -> BatchState:
        state = super().create_initial_state(texture_ids)
        finest_level = state.optimiser.patches.parameters[0]
        class_indices = [class_index for class_index, _ in texture_ids]
        textures = self._load_initial_textures(class_indices, finest_level.shape[-1])
        finest_level.detach().add_(textures.logit(eps=0.02))
        return state

    def compute_margins(
        self, logits: Tensor, targets: Tensor, background_indices: Tensor
    ) -> Tensor:
        """Return [scenes]: the target's logit less the label's. Other classes may rise with it."""
        class_pairs = torch.stack([targets, self._labels[background_indices]], 1)
        target_logits, label_logits = logits.gather(1, class_pairs).unbind(1)
        return target_logits - label_logits

    def select_classes(
        self, count: int, rounds: Sequence[SelectionRound] = SELECTION_ROUNDS
    ) -> list[int]:
        """Return `count` classes. Each adds the most to the best margins of those before it."""
        class_indices = self._initial_dictionary.list_classes()
        rng = torch.Generator(self.device).manual_seed(0)
        for scene_count, survivor_count in rounds:
            margins = self._measure_margins(class_indices, scene_count, rng)
            best_rows = margins.mean(1).argsort(descending=True)[:survivor_count]
            class_indices = [class_indices[row] for row in best_rows.tolist()]
            margins = margins[best_rows]
        selected_rows = [0]
        while len(selected_rows) < count:
            combined_margins = margins.maximum(margins[selected_rows].amax(0)).mean(1)
            combined_margins[selected_rows] = -torch.inf
            selected_rows.append(int(combined_margins.argmax()))
        return [class_indices[row] for row in selected_rows]

    @torch.no_grad()
    def _measure_margins(
        self, class_indices: list[int], scene_count: int, rng: torch.Generator
    ) -> Tensor:
        """Return [classes, scenes] on the CPU: the best wrong class's logit less the label's.

        Within a scene, all textures get the same image, position and surrogate.
        """
        patches = self._load_initial_textures(class_indices, PATCH_SIDE)
        image_count, _, height, width = self.backgrounds.shape
        scene_margins = []
        for scene in range(scene_count):
            image_index, top, left = (
                int(torch.randint(limit, (), generator=rng, device=self.device))
                for limit in (image_count, height - PATCH_SIDE + 1, width - PATCH_SIDE + 1)
            )
            surrogate = self.surrogates[scene % len(self.surrogates)]
            batch_logits = []
            for batch in patches.split(SCORING_BATCH_SIZE):
                images = to_unit(self.backgrounds[image_index]).repeat(len(batch), 1, 1, 1)
                images[..., top : top + PATCH_SIDE, left : left + PATCH_SIDE] = batch
                batch_logits.append(surrogate.compute_logits(images, rng).cpu())
            logits = torch.cat(batch_logits).double()
            label = int(self._labels[image_index])
            wrong_logits = logits.index_fill(1, torch.tensor(label), -torch.inf)
            scene_margins.append(wrong_logits.amax(1) - logits[:, label])
        return torch.stack(scene_margins, 1)
