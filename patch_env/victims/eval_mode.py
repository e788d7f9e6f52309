"""Eval mode and full float32 for the duration of a call, for any module that a callable runs."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from patch_env.torch_state import enable_full_float32, override_attribute
from patch_env.victims.modules import list_modules


class EvalMode(ExitStack):
    """A context in which `callables` run in eval mode and full float32. It restores both on exit.

    Other threads may use the same modules at the same time.
    """

    def __init__(self, callables: Sequence[Callable[..., object]], device: torch.device) -> None:
        super().__init__()
        self._callables = callables
        self._device = device
        self._thread_id = threading.get_ident()
        self._visited: set[nn.Module] = set()

    def __enter__(self) -> EvalMode:
        enable_full_float32(self, self._device)
        for function in self._callables:
            if isinstance(function, nn.Module):
                self._set_eval_mode(function)
            else:
                # A bound method runs no hook. Which other modules it calls shows only as it runs.
                self._set_eval_mode(getattr(function, "__self__", None))
                self.callback(register_module_forward_pre_hook(self._set_eval_mode).remove)
        return self

    def _set_eval_mode(self, module: object, inputs: object = None) -> None:
        if not isinstance(module, nn.Module) or module in self._visited:
            return
        if threading.get_ident() == self._thread_id:
            modules = list_modules(module)
            self._visited.update(modules)
            override_attribute(self, modules, "training", False)
