"""Graph optimisations: rewrites of a plan's layers that give the same values for less work."""

import math
from collections import Counter
from dataclasses import replace
from itertools import chain, pairwise

import torch

from patch_env.scoring.incremental.convolution import Convolution
from patch_env.scoring.incremental.layers import Append, ChannelClamp, Layer, Plan, Pointwise, Pool

# A convolution is split only if the prefix has this many channels and positions.
MIN_PREFIX_CHANNELS = 128
MIN_PREFIX_POSITIONS = 100


def rewrite_plan(plan: Plan) -> None:
    """Apply every rewrite to `plan`, in place."""
    _merge_concatenations(plan)
    for name, layer in list(plan.layers.items()):
        if isinstance(layer, Convolution) and layer.is_pointwise and layer.groups == 1:
            _fold_preactivation(plan, layer)
        elif isinstance(layer, Pool) and not layer.is_max and not any(layer.window.padding):
            _move_pool_before_convolution(plan, name, layer)
    order = []
    for name, layer in list(plan.layers.items()):
        new_layers = _split_off_prefix(plan, name, layer) if isinstance(layer, Convolution) else {}
        plan.layers |= new_layers
        order += [*new_layers, name]
    plan.layers = {name: plan.layers[name] for name in order}


def _get_exclusive_input(plan: Plan, layer: Layer) -> Layer | None:
    """Return the layer that computes `layer`'s first input, if nothing else reads that."""
    all_inputs = chain(plan.tail_inputs, *(reader.inputs for reader in plan.layers.values()))
    source = layer.inputs[0]
    return plan.layers.get(source) if Counter(all_inputs)[source] == 1 else None


def _merge_concatenations(plan: Plan) -> None:
    """Turn each concatenation that extends an earlier one, as in a DenseNet, into an `Append`."""
    # The names of each chain's concatenations, keyed by the inputs of its last.
    open_chains: dict[tuple[str, ...], list[str]] = {}
    chains = []
    for name, layer in plan.layers.items():
        if not (isinstance(layer, Pointwise) and layer.kind == "cat"):
            continue
        # The prefix is either the last concatenation's inputs, or that concatenation itself.
        prefix = tuple(layer.inputs[:-1])
        matches = [key for key, names in open_chains.items() if prefix in (key, (names[-1],))]
        if matches:
            names = open_chains.pop(matches[0])
        else:
            names = []
            chains.append(names)
        names.append(name)
        open_chains[tuple(layer.inputs)] = names
    for names in chains:
        final_channel_count = plan.shapes[names[-1]][0]
        for previous, name in pairwise(names):
            suffix = plan.layers[name].inputs[-1]
            plan.layers[name] = Append([previous, suffix], final_channel_count)
            plan.prefix_of[previous] = names[-1]


def _fold_preactivation(plan: Plan, convolution: Convolution) -> None:
    """Fold a batch norm and ReLU into the 1 x 1 convolution that follows them.

    relu(a * x + b) equals a * clamp(x) + b, and the convolution absorbs a and b.
    """
    relu = _get_exclusive_input(plan, convolution)
    if not (isinstance(relu, Pointwise) and relu.kind == "relu"):
        return
    norm = _get_exclusive_input(plan, relu)
    if not (isinstance(norm, Pointwise) and norm.affine):
        return
    scale, shift = (values.double() for values in norm.affine)
    has_scale = scale.abs() > 1e-20  # Any other channel is the constant relu(shift).
    threshold = (-shift / scale).float()
    low = torch.where(has_scale & (scale > 0), threshold, -torch.inf)
    high = torch.where(has_scale & (scale < 0), threshold, torch.inf)
    weight = convolution.weight.double()
    bias_shift = weight.flatten(1) @ torch.where(has_scale, shift, shift.relu())
    convolution.bias = convolution.bias + bias_shift.float()
    convolution.weight = (weight * (scale * has_scale)[:, None, None]).float()
    del plan.layers[relu.inputs[0]]
    plan.layers[convolution.inputs[0]] = ChannelClamp(norm.inputs, low, high)


def _move_pool_before_convolution(plan: Plan, name: str, pool: Pool) -> None:
    """Average pooling commutes with a linear 1 x 1 convolution, which then has fewer positions."""
    convolution = _get_exclusive_input(plan, pool)
    if not isinstance(convolution, Convolution) or convolution.clamp or convolution.reads_base:
        return
    intermediate = pool.inputs[0]
    window = replace(convolution.window, output_size=pool.window.output_size)
    plan.layers[intermediate] = replace(pool, inputs=convolution.inputs)
    plan.layers[name] = replace(convolution, inputs=[intermediate], window=window)
    plan.shapes[intermediate] = (plan.shapes[convolution.inputs[0]][0], *window.output_size)


def _split_off_prefix(plan: Plan, name: str, convolution: Convolution) -> dict[str, Layer]:
    """Split a 1 x 1 convolution of a chain of `Append`s in two. Return the layers to insert.

    The chain's first channels changed at the fewest positions. They are convolved only there, and
    the result is added as a residual.
    """
    clamp = _get_exclusive_input(plan, convolution)
    if not isinstance(clamp, ChannelClamp) or convolution.reads_base or convolution.groups > 1:
        return {}
    prefix = clamp.inputs[0]
    while isinstance(plan.layers.get(prefix), Append):
        prefix = plan.layers[prefix].inputs[0]
    split, *size = plan.shapes[prefix]
    is_large = split >= MIN_PREFIX_CHANNELS and math.prod(size) >= MIN_PREFIX_POSITIONS
    if prefix == clamp.inputs[0] or not is_large:
        return {}

    clamp_name = convolution.inputs[0]
    prefix_clamp_name = f"{clamp_name} prefix"
    prefix_convolution_name = f"{name} prefix"
    prefix_clamp = ChannelClamp([prefix], clamp.low[:split], clamp.high[:split])
    prefix_weight = convolution.weight[:, :split].contiguous()
    prefix_convolution = replace(
        convolution, inputs=[prefix_clamp_name], weight=prefix_weight, clamp=None
    )
    plan.shapes[prefix_convolution_name] = plan.shapes[name]

    plan.layers[clamp_name] = ChannelClamp(clamp.inputs, clamp.low[split:], clamp.high[split:])
    plan.shapes[clamp_name] = (len(clamp.low) - split, *size)
    convolution.inputs = [clamp_name, prefix_convolution_name]
    convolution.weight = convolution.weight[:, split:].contiguous()
    convolution.bias = torch.zeros_like(convolution.bias)
    return {prefix_clamp_name: prefix_clamp, prefix_convolution_name: prefix_convolution}
