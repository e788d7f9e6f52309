"""Classes without a training image, which fine-tuning would make the model forget."""

import numpy as np
import torch
from torch import Tensor, nn

from patch_env.errors import InputError
from patch_env.inputs.classes import Classes
from patch_env.victims.victim import Victim

REMOVED_CLASS_BIAS = -1e4
"""Far below any logit, and finite in float16."""

MAX_NAMED_CLASSES = 3


def find_missing_classes(labels: np.ndarray, classes: Classes) -> list[int]:
    return np.setdiff1d(np.arange(classes.count), labels).tolist()


def require_coverage(missing_classes: list[int], classes: Classes, restricts_classes: bool) -> None:
    """Raise `InputError` if classes are missing, unless the user has agreed to remove them."""
    covered_count = classes.count - len(missing_classes)
    if covered_count < 2:
        raise InputError(f"tasks must have images of at least 2 classes; got {covered_count}")
    if missing_classes and not restricts_classes:
        names = [classes.get_name(index) for index in missing_classes[:MAX_NAMED_CLASSES]]
        names += ["..."] * (len(missing_classes) > MAX_NAMED_CLASSES)
        raise InputError(
            f"the training images cover {covered_count} of the victim's {classes.count} classes, "
            f"and fine-tuning would degrade the others ({', '.join(names)}). Add images of "
            "those, or pass --restrict-classes for a model that never predicts them"
        )


@torch.no_grad()
def remove_classes(victim: Victim, removed_classes: list[int], images: Tensor) -> None:
    """Overwrite the last layer of `victim`, so that it never predicts `removed_classes`.

    The layer keeps its shape, so the weights load into the same model, with the same indices.

    Args:
        images: floats [batch, 3, height, width], on which the change is verified.
    """
    class_count = victim.classes.count
    is_covered = torch.from_numpy(~np.isin(np.arange(class_count), removed_classes))
    layers = [
        module
        for module in victim.network.modules()
        if isinstance(module, nn.Linear | nn.Conv2d)
        and module.bias is not None
        and len(module.bias) == class_count
    ]
    expected = victim.logits(images).cpu()[:, is_covered].softmax(1)
    for layer in layers[-1:]:
        assert layer.bias is not None
        layer.weight[removed_classes] = 0
        layer.bias[removed_classes] = REMOVED_CLASS_BIAS
    actual = victim.logits(images).cpu().softmax(1)[:, is_covered]
    if not (layers and torch.allclose(actual, expected, atol=1e-3)):
        raise InputError(
            f"restrict_classes needs a model that ends in a linear layer with {class_count} "
            f"outputs and a bias. Give victim {victim.name} a head for your classes yourself"
        )
