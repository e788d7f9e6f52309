"""A victim's outputs on known images, which identify it where a hash of its weights cannot.

A random victim is stored as the range of each output over `DRAW_COUNT` draws. Two such samples of
one distribution have disjoint ranges with probability 2 / C(32, 16) = 3e-9, whatever its shape.
Overlapping ranges show little, so the code that it reaches is hashed too.
"""

import base64
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patch_env.config import Config
from patch_env.errors import InputError
from patch_env.identity.hashes import hash_image
from patch_env.inputs.images import ImageLike, get_sample_image_path, open_image, to_pixels
from patch_env.victims.generators import hash_reachable_code
from patch_env.victims.victim import Victim

DRAW_COUNT = 16

SCORE_TOLERANCE = 1e-4
"""Absolute and relative, on log-probabilities. It covers the rounding of different processors."""

PROBABILITY_TOLERANCE = 1e-3
"""Relative."""

# How many of an experiment's own images are compared. A label identifies far less than a score
# vector, and each image costs a random victim `DRAW_COUNT` passes.
SCORE_IMAGE_COUNT = 2
LABEL_IMAGE_COUNT = 32
RANDOM_IMAGE_COUNT = 8


class ClassProbability(Config):
    """The range of one class's probability over the draws for one image."""

    class_index: int
    low: float
    high: float


class Probe(Config):
    """A victim's outputs on two fixed images, and on the first images of an experiment.

    Attributes:
        size: the fixed images' (height, width).
        scores: their log-probabilities, float32 [2, classes] in base64; of a random victim, the
            minimum over the draws. Runs of format 2 have None for a random victim.
        max_scores: the maximum over a random victim's draws.
        is_random: None in runs of format 2.
        code_sha256: of a random victim, the hash of its code and its filters'.
        excludes_defence: whether these are outputs of the classifier inside PatchCleanser, which
            cost one pass each and reveal more than the defence's labels.
        top_classes: the output for each of the experiment's images, by the hash of its pixels.
    """

    size: tuple[int, int]
    scores: str | None
    max_scores: str | None = None
    is_random: bool | None = None
    code_sha256: str | None = None
    excludes_defence: bool = False
    top_classes: dict[str, ClassProbability] = {}  # noqa: RUF012


class StoredResult(NamedTuple):
    """An output that an experiment has stored: the victim's top class for `image`."""

    name: str
    image: ImageLike
    prediction: int
    probability: float | None = None


class _Range(NamedTuple):
    low: np.ndarray
    high: np.ndarray

    def has_overlap(self, other: _Range) -> bool:
        """Whether the two intervals overlap in every element, within `SCORE_TOLERANCE`."""
        if self.low.size != other.low.size:
            return False
        low = np.maximum(self.low.ravel(), other.low.ravel())
        high = np.minimum(self.high.ravel(), other.high.ravel())
        is_close = np.isclose(low, high, rtol=SCORE_TOLERANCE, atol=SCORE_TOLERANCE)
        return bool(((low <= high) | is_close).all())


def _encode_scores(scores: np.ndarray) -> str:
    return base64.b64encode(scores.astype("<f4").tobytes()).decode()


def _decode_range(probe: Probe) -> _Range | None:
    if probe.scores is None:
        return None
    bounds = (probe.scores, probe.max_scores or probe.scores)
    return _Range(*(np.frombuffer(base64.b64decode(bound), "<f4") for bound in bounds))


def create_fixed_images(size: tuple[int, int]) -> list[Tensor]:
    """Return the sample image, clean and with a square of noise: uint8 [3, height, width]."""
    clean = to_pixels(open_image(get_sample_image_path()).resize(size[::-1]))
    side = max(1, min(size) // 3)
    noise = np.arange(3 * side * side) ** 2 % 257 % 256
    patched = clean.clone()
    patched[:, -side:, :side] = torch.from_numpy(noise).view(3, side, side)
    return [clean, patched]


def _draw_scores(victim: Victim, pixels: Tensor, is_random: bool) -> np.ndarray:
    """Return log-probabilities [draws, classes]."""
    draw_count = DRAW_COUNT if is_random else 1
    return torch.stack([victim.predict(pixels) for _ in range(draw_count)]).log_softmax(1).numpy()


def _measure_fixed_images(victim: Victim, size: tuple[int, int], is_random: bool) -> _Range:
    images = create_fixed_images(size)
    scores = np.stack([_draw_scores(victim, pixels, is_random) for pixels in images])
    return _Range(scores.min(1), scores.max(1))


def prepare_readable_images(victim: Victim, images: Iterable[ImageLike]) -> Iterator[Tensor]:
    """Yield uint8 [3, height, width] for each of `images` that can be read."""
    for image in images:
        try:
            pixels = victim.prepare(image)
        except InputError:  # The image's own task reports the error.
            continue
        yield pixels


def _get_image_count(victim: Victim, is_random: bool) -> int:
    if victim.inner.feedback == "scores" and not is_random:
        return SCORE_IMAGE_COUNT
    return RANDOM_IMAGE_COUNT if is_random else LABEL_IMAGE_COUNT


def _hash_code(victim: Victim) -> str:
    functions = [image_filter.function for image_filter in victim.filters]
    return hash_reachable_code([victim.network.model, *functions])


def is_identified_by_weights(victim: Victim) -> bool:
    """Whether `victim` runs no user code, so that its description determines its outputs."""
    return victim.is_published and not victim.has_user_filter


def create_probe(victim: Victim, images: Iterable[ImageLike]) -> Probe | None:
    """Probe `victim` on the first readable `images`, and on fixed images of their size.

    Returns None if the victim's weights identify it, or if no image is readable.
    """
    if is_identified_by_weights(victim):
        return None
    victim = victim.inner
    readable = prepare_readable_images(victim, images)
    first_pixels = next(readable, None)
    if first_pixels is None:
        return None
    _, height, width = first_pixels.shape
    size = (height, width)
    is_random = victim.probe(create_fixed_images(size)[0]).is_random
    score_range = _measure_fixed_images(victim, size, is_random)
    top_classes = {}
    for pixels in islice(chain([first_pixels], readable), _get_image_count(victim, is_random)):
        with suppress(Exception):  # An image that the victim rejects fails only its own task.
            probabilities = np.exp(_draw_scores(victim, pixels, is_random))
            top_class = int(probabilities.mean(0).argmax())
            draws = probabilities[:, top_class].tolist()
            top_classes[hash_image(pixels)] = ClassProbability(
                class_index=top_class, low=min(draws), high=max(draws)
            )
    return Probe(
        size=size,
        scores=_encode_scores(score_range.low),
        max_scores=_encode_scores(score_range.high) if is_random else None,
        is_random=is_random,
        code_sha256=_hash_code(victim) if is_random else None,
        excludes_defence=True,
        top_classes=top_classes,
    )


def _has_overlap(first: ClassProbability, second: ClassProbability) -> bool:
    low = max(first.low, second.low)
    high = min(first.high, second.high)
    return low <= high or math.isclose(low, high, rel_tol=PROBABILITY_TOLERANCE)


def is_same_probe(first: Probe | None, second: Probe | None) -> bool:
    """Whether one victim could have given both probes."""
    if first is None or second is None:
        return first is second
    first_range = _decode_range(first)
    second_range = _decode_range(second)
    if first_range is None or second_range is None:
        return first == second
    if first.code_sha256 != second.code_sha256:
        return False
    for image_hash in first.top_classes.keys() & second.top_classes.keys():
        first_top = first.top_classes[image_hash]
        second_top = second.top_classes[image_hash]
        if first_top.class_index != second_top.class_index and not first.is_random:
            return False
    return first_range.has_overlap(second_range)


def _is_reproduced(
    victim: Victim, pixels: Tensor, stored: ClassProbability, is_random: bool
) -> bool:
    probabilities = np.exp(_draw_scores(victim, pixels, is_random))
    if not 0 <= stored.class_index < probabilities.shape[1]:
        return False
    draws = probabilities[:, stored.class_index].tolist()
    return _has_overlap(stored, stored.replace(low=min(draws), high=max(draws)))


def find_probe_mismatch(victim: Victim, probe: Probe, images: Iterable[ImageLike]) -> str | None:
    """Describe where `victim` departs from `probe`, or return None.

    Of `images`, those that the probe covers are compared.
    """
    if probe.excludes_defence:
        victim = victim.inner
    is_random = victim.probe(create_fixed_images(probe.size)[0]).is_random
    if probe.is_random not in (None, is_random):
        return "is now random" if is_random else "is no longer random"
    stored_range = _decode_range(probe)
    if stored_range is None:
        return None
    if not stored_range.has_overlap(_measure_fixed_images(victim, probe.size, is_random)):
        return "now gives other scores on a fixed image"
    for pixels in islice(prepare_readable_images(victim, images), len(probe.top_classes)):
        stored = probe.top_classes.get(hash_image(pixels))
        if stored and not _is_reproduced(victim, pixels, stored, is_random):
            return "now gives other scores on the tasks' images"
    if probe.code_sha256 and probe.code_sha256 != _hash_code(victim):
        return "is random, and its code or a float that it refers to has changed"
    return None


def _is_result_reproduced(victim: Victim, result: StoredResult, is_random: bool) -> bool:
    """Whether a draw has the stored class on top, ties included, at the stored probability."""
    probabilities = np.exp(_draw_scores(victim, victim.prepare(result.image), is_random))
    if not 0 <= result.prediction < probabilities.shape[1]:
        return False
    draws = probabilities[:, result.prediction]
    is_match = np.isclose(draws, probabilities.max(1), rtol=PROBABILITY_TOLERANCE)
    if result.probability is not None and not is_random:
        is_match &= np.isclose(draws, result.probability, rtol=PROBABILITY_TOLERANCE)
    return bool(is_match.any())


def find_result_mismatch(victim: Victim, results: Iterable[StoredResult]) -> str | None:
    """Describe a stored result that `victim` does not reproduce, or return None.

    A few results identify a victim that gives scores. Of a deterministic label-only or top-k
    victim all are recomputed, since its decision boundary may have moved past only one.
    """
    remaining = iter(results)
    first_result = next(remaining, None)
    if first_result is None:
        return None
    is_random = victim.probe(victim.prepare(first_result.image)).is_random
    is_exhaustive = victim.inner.feedback != "scores" and not is_random
    limit = None if is_exhaustive else _get_image_count(victim, is_random)
    checked = list(islice(chain([first_result], remaining), limit))
    # Attacked images have a probability. Unchanged clean images must not outvote them.
    for is_attacked in (True, False):
        group = [result for result in checked if (result.probability is not None) == is_attacked]
        failed = [item for item in group if not _is_result_reproduced(victim, item, is_random)]
        # A random victim's stored class may have been a rare draw.
        tolerated_count = len(group) // 2 if is_random else 0
        if len(failed) > tolerated_count:
            return f"now gives other scores than were stored for {failed[0].name}"
    return None
