"""Lowering a model's traced graph into a plan.

A node is local if each output position depends on a bounded window of local inputs. A node's
`variables` are its inputs that depend on the image; the others are constants.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from patch_env.scoring.checks import list_tensors
from patch_env.scoring.incremental.convolution import Convolution
from patch_env.scoring.incremental.kernels import RELU, Clamp
from patch_env.scoring.incremental.layers import Layer, Plan, Pointwise, Pool
from patch_env.scoring.incremental.regions import Pair, Window
from patch_env.scoring.incremental.tracing import trace_model

PairLike = int | Sequence[int]

# A string is the name of a tensor method.
_ADDITIONS = {operator.add, torch.add, "add"}
_CLAMPS: dict[object, Clamp] = dict.fromkeys((functional.relu, torch.relu, "relu"), RELU)
_CLAMPS[functional.relu6] = (0.0, 6.0)
_POINTWISE_FUNCTIONS = {
    *_ADDITIONS,
    *_CLAMPS,
    *(operator.sub, operator.mul, operator.truediv, torch.sub, torch.mul, torch.div),
    *(torch.sigmoid, torch.tanh, "sub", "mul", "div", "sigmoid", "tanh"),
    *(functional.hardtanh, functional.leaky_relu, functional.elu, functional.gelu),
    *(functional.silu, functional.mish, functional.hardswish, functional.hardsigmoid),
    functional.batch_norm,
}


def _as_pair(value: PairLike) -> Pair:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values[0], values[-1]


def _bind_arguments(node: fx.Node, *names: str) -> dict[str, Any]:
    """Return the node's arguments after the first, with `names` for the positional ones."""
    return dict(zip(names, node.args[1:], strict=False)) | dict(node.kwargs)


class _Lowering:
    """Turns local nodes into layers, folding batch norms, sums and clamps into convolutions.

    Attributes:
        values: each node's value on the example image.
        local_nodes: the image, then the local nodes in execution order.
        layers: by the name of their output.
    """

    def __init__(self, traced: fx.GraphModule, image: Tensor) -> None:
        self._traced = traced
        interpreter = fx.Interpreter(traced, garbage_collect_values=False)
        interpreter.run(image)
        self.values: dict[fx.Node, Any] = interpreter.env
        image_node, *nodes = traced.graph.nodes
        self.local_nodes: list[fx.Node] = [image_node]
        self.layers: dict[str, Layer] = {}
        constants: set[fx.Node] = set()
        for node in nodes:
            variables = [source for source in node.all_input_nodes if source not in constants]
            if node.op != "output" and not variables:
                constants.add(node)
            elif all(source in self.local_nodes for source in variables):
                layer = self._fold_node(node, variables) or self._lower_node(node, variables)
                if layer:
                    self.layers[node.name] = layer
                    self.local_nodes.append(node)

    def count_multiplications(self, nodes: Iterable[fx.Node]) -> int:
        """Count for one image. A leaf module is assumed to use each weight at each position."""
        total = 0
        for node in nodes:
            if node.target is torch.conv2d:
                weight = self.values[node.all_input_nodes[1]]
                total += self.values[node].numel() * weight[0].numel()
            elif node.op == "call_module":
                weights = self._traced.get_submodule(str(node.target)).parameters()
                inputs = list_tensors([self.values[source] for source in node.all_input_nodes])
                position_counts = [
                    math.prod(tensor.shape[2:] if tensor.ndim == 4 else tensor.shape[:-1])
                    for tensor in inputs
                ]
                total += sum(map(torch.numel, weights)) * max(position_counts, default=1)
        return total

    def _resolve_arguments(self, node: fx.Node, *names: str) -> Any:
        """Return the dict of `_bind_arguments`, with each node replaced by its value."""
        return fx.node.map_arg(_bind_arguments(node, *names), self.values.__getitem__)

    def _get_constants(self, node: fx.Node, variables: list[fx.Node]) -> dict[fx.Node, Any]:
        sources = node.all_input_nodes
        return {source: self.values[source] for source in sources if source not in variables}

    def _make_function(self, node: fx.Node, variables: list[fx.Node]) -> Callable[..., Tensor]:
        """Return the node as a function of its `variables`."""
        target: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
        constants = self._get_constants(node, variables)

        def call_node(*inputs: Tensor) -> Tensor:
            values = constants | dict(zip(variables, inputs, strict=True))
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            return target(*args, **kwargs)

        return call_node

    def _make_window(
        self, node: fx.Node, kernel: PairLike, arguments: dict[str, Any], default_stride: PairLike
    ) -> Window:
        return Window(
            kernel=_as_pair(kernel),
            stride=_as_pair(arguments.get("stride") or default_stride),
            padding=_as_pair(arguments.get("padding", 0)),
            dilation=_as_pair(arguments.get("dilation", 1)),
            output_size=_as_pair(self.values[node].shape[2:]),
        )

    def _lower_node(self, node: fx.Node, variables: list[fx.Node]) -> Layer | None:
        """Return the layer for `node`, or None if it is not local or not supported."""
        value = self.values[node]
        if node.op == "call_module" or not isinstance(value, Tensor) or value.ndim != 4:
            return None
        if node.target is torch.conv2d:
            return self._lower_convolution(node, variables)
        if node.target in (functional.max_pool2d, functional.avg_pool2d):
            return self._lower_pool(node, variables)
        if not self._is_pointwise(node, variables):
            return None
        inputs = [source.name for source in variables]
        layer = Pointwise(inputs, self._make_function(node, variables))
        if node.target is functional.batch_norm:
            ones = value.new_ones(value.shape[1], 1, 1, 1)
            scale, shift = self._fold_batch_norm(node, ones, None)
            layer.affine = (scale.flatten(), shift)
        elif node.target is torch.cat and node.args[:1] in ((variables,), (tuple(variables),)):
            layer.kind = "cat"
        elif _CLAMPS.get(node.target) == RELU:
            layer.kind = "relu"
        return layer

    def _is_pointwise(self, node: fx.Node, variables: list[fx.Node]) -> bool:
        """Return whether `node` applies the same function at every position."""
        output_size = self.values[node].shape[2:]
        if any(self.values[source].shape[2:] != output_size for source in variables):
            return False
        constants = self._get_constants(node, variables).values()
        if node.target is torch.cat:
            return not constants and _bind_arguments(node, "dim").get("dim") in (1, -3)
        if node.target is functional.batch_norm:
            return not node.kwargs["training"]
        is_broadcast = all(set(getattr(value, "shape", ())[-2:]) <= {1} for value in constants)
        return node.target in _POINTWISE_FUNCTIONS and is_broadcast

    def _fold_batch_norm(self, node: fx.Node, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        """Return a convolution's weight and bias with the following batch norm `node` folded in."""
        arguments = self._resolve_arguments(node, "mean", "var")
        statistics = (arguments[name] for name in ("mean", "var", "eps", "weight", "bias"))
        return [
            value.detach() for value in nn.utils.fuse_conv_bn_weights(weight, bias, *statistics)
        ]

    def _lower_convolution(self, node: fx.Node, variables: list[fx.Node]) -> Convolution | None:
        if variables != [node.args[0]]:
            return None  # The weights depend on the image.
        names = ("weight", "bias", "stride", "padding", "dilation", "groups")
        arguments = dict(self._resolve_arguments(node, *names))
        weight = arguments["weight"].detach()
        if arguments.get("padding") == "valid":
            arguments["padding"] = 0
        elif arguments.get("padding") == "same":
            dilation = _as_pair(arguments.get("dilation", 1))
            totals = [(size - 1) * dilation[axis] for axis, size in enumerate(weight.shape[2:])]
            if any(total % 2 for total in totals):
                return None  # The padding is asymmetric.
            arguments["padding"] = [total // 2 for total in totals]
        bias = arguments.get("bias")
        bias = weight.new_zeros(len(weight)) if bias is None else bias.detach()
        window = self._make_window(node, weight.shape[2:], arguments, default_stride=1)
        return Convolution([variables[0].name], weight, bias, window, arguments.get("groups", 1))

    def _lower_pool(self, node: fx.Node, variables: list[fx.Node]) -> Pool | None:
        is_max = node.target is functional.max_pool2d
        names = ["kernel_size", "stride", "padding"]
        names += ["dilation"] if is_max else ["ceil_mode", "count_include_pad", "divisor_override"]
        arguments = self._resolve_arguments(node, *names)
        kernel = arguments["kernel_size"]
        window = self._make_window(node, kernel, arguments, default_stride=kernel)
        excludes_padding = any(window.padding) and not arguments.get("count_include_pad", True)
        if not is_max and (
            excludes_padding or arguments.get("ceil_mode") or arguments.get("divisor_override")
        ):
            return None  # The divisor is not always the kernel's size.
        return Pool([variables[0].name], self._make_function(node, variables), window, is_max)

    def _fold_node(self, node: fx.Node, variables: list[fx.Node]) -> Convolution | None:
        """Fold `node` into a convolution that only it reads, and return that; else None."""
        for source in variables:
            layer = self.layers.get(source.name)
            if not isinstance(layer, Convolution) or layer.clamp or len(source.users) > 1:
                continue
            others = [other for other in variables if other is not source]
            has_residual = len(layer.inputs) > 1
            is_batch_norm = node.target is functional.batch_norm and not node.kwargs["training"]
            if node.target in _CLAMPS and node.op != "call_module":
                layer.clamp = _CLAMPS[node.target]
            elif node.target is functional.hardtanh:
                arguments = _bind_arguments(node, "min_val", "max_val")
                layer.clamp = (arguments["min_val"], arguments["max_val"])
            elif is_batch_norm and not has_residual:
                layer.weight, layer.bias = self._fold_batch_norm(node, layer.weight, layer.bias)
            elif not has_residual and self._is_residual_sum(node, source, others):
                layer.inputs.append(others[0].name)
            else:
                continue
            del self.layers[source.name]
            return layer
        return None

    def _is_residual_sum(self, node: fx.Node, source: fx.Node, others: list[fx.Node]) -> bool:
        """Return whether `node` adds a tensor of the same shape to `source`."""
        is_sum = node.target in _ADDITIONS and node.op != "call_module" and not node.kwargs
        if not (is_sum and others):
            return False
        return getattr(self.values[others[0]], "shape", None) == self.values[source].shape


def lower_model(model: nn.Module, image: Tensor) -> Plan:
    """Return the plan of `model` for images of the shape of `image` [1, 3, height, width]."""
    traced = trace_model(model, image)
    lowering = _Lowering(traced, image)
    local_nodes = set(lowering.local_nodes)
    tail_inputs = [node for node in lowering.local_nodes if not local_nodes.issuperset(node.users)]
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in tail_inputs}
    for node in traced.graph.nodes:
        if node not in local_nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    tail = fx.GraphModule(traced, graph)
    tail.graph.eliminate_dead_code()
    tail.recompile()
    return Plan(
        input_name=lowering.local_nodes[0].name,
        layers=lowering.layers,
        shapes={node.name: tuple(lowering.values[node].shape[1:]) for node in lowering.local_nodes},
        tail_inputs=[node.name for node in tail_inputs],
        tail=tail,
        multiplications=lowering.count_multiplications(lowering.values),
        local_multiplications=lowering.count_multiplications(local_nodes),
    )
