"""Devices, and torch's settings while our code runs. The caller's are restored afterwards."""

import os
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from operator import attrgetter

import torch
from torch import backends

from patch_env.errors import InputError, require_choice

DeviceLike = str | torch.device | None

_LOCK = threading.Lock()
_override_counts = Counter[tuple[int, str]]()
_original_values: dict[tuple[int, str], object] = {}

_AUTOCAST_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")
_CUDA_OPERATORS = attrgetter("cuda.matmul", "cudnn.conv", "cudnn.rnn")(backends)
_CPU_OPERATORS = attrgetter("mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")(backends)

_inherited_thread_count: int | None = None
"""Torch's thread count at the fork, in a child process that has not yet used this package."""


def _record_inherited_thread_count() -> None:
    global _inherited_thread_count
    _inherited_thread_count = torch.get_num_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_inherited_thread_count)


def limit_threads_after_fork() -> None:
    """Set torch to one thread at the first call in a forked child, unless the child set a count.

    OpenMP's threads do not survive a fork, and a child that waits for them hangs. Gymnasium's
    `AsyncVectorEnv` forks; torch's `DataLoader` limits its workers for the same reason.
    """
    global _inherited_thread_count
    if _inherited_thread_count is not None:
        if torch.get_num_threads() == _inherited_thread_count:
            torch.set_num_threads(1)
        _inherited_thread_count = None


def get_module_device(model: object) -> torch.device | None:
    """Return the device of a module's first weight; None for a function or a weightless module."""
    if not isinstance(model, torch.nn.Module):
        return None
    weight = next(chain(model.parameters(), model.buffers()), None)
    return None if weight is None else weight.device


def choose_device(device: DeviceLike) -> torch.device:
    """Return `device`, or raise if it is absent. None selects the accelerator, else the CPU."""
    default_device = torch.accelerator.current_accelerator(check_available=True) or torch.device(
        "cpu"
    )
    try:
        chosen = default_device if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device must be like 'cpu' or 'cuda:0'; got {device!r}") from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    if (
        chosen.type != default_device.type
        or (chosen.index or 0) >= torch.accelerator.device_count()
    ):
        count = max(1, torch.accelerator.device_count())
        raise InputError(
            f"device {device!r} is not present; "
            f"this machine has {count} of type {default_device.type!r}"
        )
    return torch.empty(0, device=chosen).device


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware supports bfloat16. Emulated, it is far slower than float32."""
    if device.type == "cpu":
        return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "bf16")))
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def require_precision(precision: str, device: torch.device) -> str:
    """Return `precision`, or raise `InputError` if it is unknown or `device` lacks it."""
    require_choice("precision", precision, ("float32", "bfloat16"))
    if precision == "bfloat16" and not has_bfloat16(device):
        raise InputError(
            f"precision 'bfloat16' needs hardware that has it, and this {device} does not"
        )
    return precision


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. MPS and the CPU raise a plain `RuntimeError`."""
    match = re.search("out of memory|can't allocate memory|not enough memory", str(error))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(match)


def override_attribute(
    stack: ExitStack, owners: Iterable[object], attribute: str, value: object
) -> None:
    """Set an attribute of `owners` until `stack`, and each other thread's override, has closed."""

    def release_override(owner: object) -> None:
        key = (id(owner), attribute)
        with _LOCK:
            _override_counts[key] -= 1
            if not _override_counts[key]:
                del _override_counts[key]
                setattr(owner, attribute, _original_values.pop(key))

    with _LOCK:
        for owner in owners:
            if getattr(owner, attribute) != value:
                _original_values.setdefault((id(owner), attribute), getattr(owner, attribute))
                setattr(owner, attribute, value)
            if _original_values and (id(owner), attribute) in _original_values:
                _override_counts[id(owner), attribute] += 1
                stack.callback(release_override, owner)


def enable_full_float32(stack: ExitStack, device: torch.device) -> None:
    """Disable TF32 and bfloat16 inside float32 operators until `stack` closes."""
    operators = _CUDA_OPERATORS if device.type == "cuda" else _CPU_OPERATORS
    # "none" is torch's default, which is full precision already.
    configured = [operator for operator in operators if operator.fp32_precision != "none"]
    if configured:
        override_attribute(stack, configured, "fp32_precision", "ieee")


@contextmanager
def reset_torch_modes(gradients: bool | None = None) -> Iterator[None]:
    """Leave autocast and inference mode. `gradients`, unless None, turns autograd on or off."""
    limit_threads_after_fork()
    had_gradients = torch.is_grad_enabled()
    gradients = had_gradients if gradients is None else gradients
    autocast_devices = list(filter(torch.is_autocast_enabled, _AUTOCAST_DEVICE_TYPES))
    if autocast_devices or torch.is_inference_mode_enabled():
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(gradients))
            for device_type in autocast_devices:
                stack.enter_context(torch.autocast(device_type, enabled=False))
            yield
    elif gradients == had_gradients:  # The usual case, on every query.
        yield
    else:
        with torch.set_grad_enabled(gradients):
            yield
