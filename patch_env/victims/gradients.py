"""Gradients through a victim, or an `InputError` that says why there are none."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from patch_env.errors import InputError

_NO_GRADIENT_MESSAGE = (
    "victim must be a differentiable torch module or function: its scores have no gradient "
    "with respect to the image. The black-box envs need none"
)


@contextmanager
def require_gradients() -> Iterator[None]:
    """Raise `InputError` in place of torch's error when a victim calls `images.numpy()`."""
    try:
        yield
    except RuntimeError as error:
        if "requires grad" in str(error):
            raise InputError(_NO_GRADIENT_MESSAGE) from error
        raise


def compute_gradient(values: Tensor, inputs: Tensor) -> Tensor:
    """Return the gradient of `values.sum()`, a victim's output, with respect to `inputs`."""
    return require_finite_gradient(compute_unchecked_gradient(values, inputs))


def compute_unchecked_gradient(values: Tensor, inputs: Tensor) -> Tensor:
    """`compute_gradient` without its test for finite values, which waits for an accelerator."""
    gradients = None
    if values.requires_grad:
        (gradients,) = torch.autograd.grad(values.sum(), inputs, allow_unused=True)
    if gradients is None:
        raise InputError(_NO_GRADIENT_MESSAGE)
    return gradients


def require_finite_gradient(gradients: Tensor) -> Tensor:
    if not gradients.isfinite().all():
        raise InputError("victim gave NaN or infinite gradients")
    return gradients
