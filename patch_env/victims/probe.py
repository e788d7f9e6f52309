"""The probe: a few calls on one image that show how to feed a model and read its output."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from patch_env.errors import VictimError
from patch_env.inputs.classes import Classes, get_imagenet_classes
from patch_env.torch_state import is_out_of_memory
from patch_env.victims.description import VictimDescription
from patch_env.victims.generators import ReachableGenerators
from patch_env.victims.loaded_model import OutputKind
from patch_env.victims.network import Network
from patch_env.victims.output_format import OutputFormat, convert_to_logits, detect_output_format

REPEAT_TOLERANCE = 1e-4
"""Two outputs for one image that differ by more than this, absolute plus relative, are random."""

DRAW_CONFIRMATION_COUNT = 3
"""A generator must advance in this many consecutive calls: another thread may be using it."""


@dataclass(frozen=True)
class Declarations:
    """What the user or the model's source declares. The probe resolves each None.

    Attributes:
        is_published: whether it is a library's model, which is known to be deterministic.
    """

    classes: Classes | None
    output_kind: OutputKind | None
    channels: int | None
    is_published: bool


def is_call_random(
    call: Callable[[], Tensor], first_output: Tensor, generators: ReachableGenerators
) -> bool:
    """Repeat `call`, and return whether it gives another output or draws from `generators`."""
    for _ in range(DRAW_CONFIRMATION_COUNT):
        output, has_drawn = generators.call_and_detect_draws(call)
        tolerances = (REPEAT_TOLERANCE, REPEAT_TOLERANCE)
        if not torch.allclose(first_output.cpu(), output.cpu(), *tolerances, equal_nan=True):
            return True
        if not has_drawn:
            return False
    return True


def _iter_extreme_outputs(network: Network, size: Sequence[int]) -> Iterator[object]:
    """Yield the raw outputs for six images of this (height, width), far outside [0, 1]."""
    for color in (*(100 * torch.eye(3)), *(-100 * torch.eye(3))):
        image = color.to(network.device).view(1, 3, 1, 1).repeat(1, 1, *size)
        with suppress(Exception):  # A service may reject such an input.
            yield network.call_model(image, retry=False)


def _call_in_color_or_gray(
    network: Network, image: Tensor, declared_channels: int | None
) -> tuple[Network, object]:
    """Return the network that accepts `image`, and its output. A module may need one channel."""
    try:
        return network, network.call_model(image.clone())
    except Exception as error:
        preprocessing = network.preprocessing
        has_scalar_normalisation = len(preprocessing.mean) == len(preprocessing.std) == 1
        may_be_gray = network.is_torch and has_scalar_normalisation and declared_channels is None
        if may_be_gray and not is_out_of_memory(error):
            gray = replace(preprocessing, channels=1)
            gray_network = Network(network.model, gray, network.device, network.service)
            with suppress(Exception):
                return gray_network, gray_network.call_model(image)
        raise


def _run_probe(network: Network, image: Tensor, declared: Declarations) -> VictimDescription:
    network, output = _call_in_color_or_gray(network, image, declared.channels)
    get_extreme_outputs = partial(_iter_extreme_outputs, network, image.shape[2:])
    output_format = detect_output_format(
        output, 1, declared.output_kind, declared.classes, get_extreme_outputs
    )
    class_count = output_format.class_count
    classes = declared.classes or (get_imagenet_classes() if class_count == 1000 else None)
    classes = classes or Classes(class_count)

    def to_log_probabilities(raw_output: object) -> Tensor:
        logits = convert_to_logits(raw_output, output_format, 1, classes, network.device)
        return logits.log_softmax(1)

    first_output = to_log_probabilities(output)
    is_random = False
    if not declared.is_published:
        generators = ReachableGenerators([network.model], network.device)
        is_random = is_call_random(
            lambda: to_log_probabilities(network.call_model(image.clone())),
            first_output,
            generators,
        )
        # Two equal labels are no evidence: noise seldom changes the top class.
        is_random |= output_format.feedback == "label" and generators.has_hidden_generator
    return _describe(network, classes, output_format, is_random)


def _describe(
    network: Network, classes: Classes, output_format: OutputFormat, is_random: bool
) -> VictimDescription:
    return VictimDescription(
        preprocessing=network.preprocessing,
        classes=classes,
        output_format=output_format,
        feedback=output_format.feedback,
        device=network.device,
        is_random=is_random,
    )


@torch.no_grad()
def probe_network(network: Network, image: Tensor, declared: Declarations) -> VictimDescription:
    """Describe `network` from its outputs for `image`, float [1, 3, height, width] in [0, 1].

    A library's model with declared classes is not called. Another model is called twice, and a few
    more times if a generator advances, or if its scores could be logits or probabilities.
    """
    if declared.is_published and declared.classes and declared.output_kind == "logits":
        output_format = OutputFormat("logits", declared.classes.count)
        return _describe(network, declared.classes, output_format, is_random=False)
    try:
        with network.enable_eval_mode():
            return _run_probe(network, image.to(network.device), declared)
    except Exception as error:
        if not isinstance(error, VictimError):
            error.add_note(
                f"This was the victim's first input, {list(image.shape)} in [0, 1] on "
                f"{network.device}. In Victim(model, ...), size= resizes it, channels=1 makes it "
                "gray, device= moves it and numpy=True makes it an array; a class or a factory "
                "is not yet a model"
            )
        raise
