"""Tracing a model into a graph of functions, without dropout or hidden in-place operations.

`torch.fx.Tracer` replaces `nn.Module.__call__` for the whole process while it runs, which breaks
other threads. This tracer changes only a copy of the model.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from patch_env.scoring.incremental.mutations import FUNCTIONAL_EQUIVALENTS, remove_mutations
from patch_env.victims.modules import copy_sharing_weights

# Tracing into these gives the same nodes for a module as for its functional call.
_INLINED_MODULES = (
    *(nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.Identity, nn.ReLU, nn.Hardtanh, nn.LeakyReLU),
    *(nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish, nn.Hardsigmoid, nn.Sigmoid, nn.Tanh),
    *(nn.BatchNorm2d, nn.Sequential, nn.ModuleList, nn.ModuleDict),
)
_DROPOUT_FUNCTIONS = (functional.dropout, functional.dropout2d)


class _Proxy(fx.Proxy):
    """Records `x += y` as an in-place operation, where `fx.Proxy` records a sum."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":
            raise fx.proxy.TraceError("an assignment to a tensor's data cannot be traced")
        super().__setattr__(name, value)


def _make_proxy_method(function: Callable[..., object]) -> Callable[[fx.Proxy, object], fx.Proxy]:
    """Return a binary method that records a call of `function`."""

    def record_call(self: fx.Proxy, other: object) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    return record_call


for _function in FUNCTIONAL_EQUIVALENTS:
    setattr(_Proxy, f"__{_function.__name__}__", _make_proxy_method(_function))


class _Tracer(fx.proxy.GraphAppendingTracer):
    """Records one node for each module in `leaf_names`, and for torch's that are not inlined.

    Attributes:
        entered_modules: the names of the modules that are being traced into, outermost first.
    """

    def __init__(self, root: nn.Module, leaf_names: set[str]) -> None:
        super().__init__(fx.Graph())
        self._root = root
        self._leaf_names = leaf_names
        self.entered_modules: list[str] = []

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> fx.node.Argument:
        return self._add_constant(a) if isinstance(a, Tensor) else super().create_arg(a)

    def _add_constant(self, tensor: Tensor) -> fx.Node:
        name = f"_constant_{len(self.graph.nodes)}"
        vars(self._root)[name] = tensor
        return self.create_node("get_attr", name, (), {})

    def _record_leaf_call(self, name: str, /, *args: object, **kwargs: Any) -> fx.Proxy:
        return self.create_proxy("call_module", name, args, kwargs)

    def _trace_into(
        self, name: str, forward: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """After an exception the stack is not unwound, so its top is the module that failed."""
        self.entered_modules.append(name)
        output = forward(*args, **kwargs)
        self.entered_modules.pop()
        return output

    def trace(self) -> fx.Graph:
        with ExitStack() as stack:

            def override_item(mapping: dict, key: str, value: object) -> None:
                if key in mapping:
                    stack.callback(mapping.update, {key: mapping[key]})
                else:
                    stack.callback(mapping.pop, key)
                mapping[key] = value

            image = self.create_proxy("placeholder", "image", (), {})
            for name, module in list(self._root.named_modules())[1:]:
                is_builtin = type(module).__module__.startswith(("torch.nn", "torch.ao.nn"))
                is_builtin_leaf = is_builtin and not isinstance(module, _INLINED_MODULES)
                if is_builtin_leaf or name in self._leaf_names:
                    override_item(vars(module), "forward", partial(self._record_leaf_call, name))
                    continue
                forward = partial(self._trace_into, name, module.forward)
                override_item(vars(module), "forward", forward)
                for key, weight in list(module._parameters.items()):
                    if weight is not None:  # As a proxy, it can be expanded to a traced shape.
                        proxy = self.proxy(self._add_constant(weight))
                        override_item(module._parameters, key, proxy)
            self.create_node("output", "output", (self.create_arg(self._root.forward(image)),), {})
        return self.graph


def _trace_graph(model: nn.Module) -> fx.Graph:
    """Trace `model`. A module that fails, as when it branches on a shape, is retried as a leaf."""
    leaf_names: set[str] = set()
    while True:
        tracer = _Tracer(model, leaf_names)
        try:
            return tracer.trace()
        except fx.proxy.TraceError, TypeError, RuntimeError:
            if not tracer.entered_modules or tracer.entered_modules[-1] in leaf_names:
                raise
            leaf_names.add(tracer.entered_modules[-1])


def trace_model(model: nn.Module, image: Tensor) -> fx.GraphModule:
    """Return the graph of `model` for images like `image` [1, 3, height, width]."""
    model = copy_sharing_weights(model)  # Tracing runs the model's Python on proxies.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            vars(module)["_check_input_dim"] = lambda maps: None  # It would branch on a proxy.
    graph = _trace_graph(model)
    for node in list(graph.nodes):
        is_inactive_dropout = node.target in _DROPOUT_FUNCTIONS and not node.kwargs["training"]
        submodule = model.get_submodule(node.target) if node.op == "call_module" else None
        if is_inactive_dropout or type(submodule) is nn.Dropout:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.target is torch._assert:
            graph.erase_node(node)
    traced = fx.GraphModule(model, graph)
    remove_mutations(traced, image)
    traced.graph.eliminate_dead_code()
    return traced
