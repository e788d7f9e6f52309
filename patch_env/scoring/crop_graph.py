"""Rewriting an ONNX graph so that its first layers can run on crops of an image.

The graph is cut after a prefix of local layers. The prefix takes crops of any size. The rest takes
feature maps that are gathered from the crops' outputs and from cached ones: see `CropRuntime`.
"""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from patch_env.scoring.crop_geometry import AxisGeometry, CropGeometry
from patch_env.scoring.crop_runtime import CACHED_ROWS, CROP_ROWS, GEOMETRY_KEY, ROW_INDICES
from patch_env.scoring.export import INPUT_NAME

# The cut is chosen for candidates with this many square patches, each this fraction of the image.
TYPICAL_PATCH_COUNTS = (1, 2)
TYPICAL_PATCH_AREA = 0.02

COPY_COST = 100
"""The multiplications that take as long as gathering one value of the prefix's output."""

WRITE_COST = 20
"""Likewise for writing one value of any node's output, which dominates a MobileNet's stem."""

MIN_SAVED_MULTIPLICATIONS = 10e6
"""A smaller saving does not repay the Python that prepares the crops."""

_WINDOW_OPERATORS = {"Conv", "MaxPool", "AveragePool"}
_CHANNELWISE_OPERATORS = {
    *("Cast", "BatchNormalization", "Relu", "LeakyRelu", "Clip"),
    *("Sigmoid", "Tanh", "HardSigmoid", "HardSwish"),
}
_MERGING_OPERATORS = {"Add", "Mul", "Concat"}


class _ReceptiveField(NamedTuple):
    """The fields of `AxisGeometry` with these names, each int [2] for rows and columns."""

    stride: np.ndarray
    before: np.ndarray
    after: np.ndarray


class _Cut(NamedTuple):
    """A tensor on which alone the nodes from `node_count` onwards depend, and its cost."""

    tensor_name: str
    node_count: int
    geometry: CropGeometry
    multiplications: int


def _infer_shapes(model: ModelProto) -> dict[str, list[int]]:
    """Return the shape of each tensor, with 0 for an unknown size. No weight is copied."""
    graph = model.graph
    weights = [
        helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        for weight in graph.initializer
    ]
    skeleton = helper.make_graph(graph.node, graph.name, [*graph.input, *weights], [])
    skeleton_model = helper.make_model(skeleton, opset_imports=model.opset_import)
    inferred = onnx.shape_inference.infer_shapes(skeleton_model).graph
    return {
        value.name: [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
        for value in (*inferred.input, *inferred.value_info)
    }


def _propagate_field(node: NodeProto, fields: dict[str, _ReceptiveField]) -> _ReceptiveField | None:
    """Return the receptive field of `node`'s output, or None if it is not known to be local."""
    attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    if len(node.output) > 1 or node.input[0] not in fields:
        return None
    stride, before, after = fields[node.input[0]]
    if node.op_type in _MERGING_OPERATORS:
        # A constant operand could differ between positions.
        if attributes.get("axis", 1) != 1 or not fields.keys() >= set(node.input):
            return None
        strides, befores, afters = np.stack([fields[name] for name in node.input], axis=1)
        is_aligned = (strides == stride).all()
        return _ReceptiveField(stride, befores.max(0), afters.max(0)) if is_aligned else None
    if not fields.keys().isdisjoint(node.input[1:]):
        return None
    if node.op_type in _CHANNELWISE_OPERATORS:
        return fields[node.input[0]]
    if node.op_type not in _WINDOW_OPERATORS or attributes.get("auto_pad", b"NOTSET") != b"NOTSET":
        return None
    extent = np.subtract(attributes["kernel_shape"], 1) * attributes.get("dilations", 1)
    padding = np.array(attributes.get("pads", [0, 0])[:2])
    return _ReceptiveField(
        stride * attributes.get("strides", 1),
        before + stride * padding,
        after + stride * (extent - padding),
    )


def _create_geometry(
    field: _ReceptiveField, image_shape: list[int], output_shape: list[int]
) -> CropGeometry:
    rows, columns = (
        AxisGeometry(
            pixel_count=image_shape[2 + axis],
            output_count=output_shape[2 + axis],
            stride=int(field.stride[axis]),
            before=int(field.before[axis]),
            after=int(field.after[axis]),
        )
        for axis in (0, 1)
    )
    return CropGeometry(rows=rows, columns=columns, channel_count=output_shape[1])


def _list_cuts(model: ModelProto) -> Iterator[_Cut]:
    """Yield the possible cuts, up to the first node that is not local."""
    nodes = model.graph.node
    shapes = _infer_shapes(model)
    last_reader = {name: index for index, node in enumerate(nodes) for name in node.input}
    fields = {INPUT_NAME: _ReceptiveField(np.ones(2, int), np.zeros(2, int), np.zeros(2, int))}
    multiplications = 0
    for index, node in enumerate(nodes):
        if fields.keys().isdisjoint(node.input):
            continue  # It computes a constant.
        name = node.output[0]
        shape = shapes.get(name, [])
        field = _propagate_field(node, fields)
        if field is None or len(shape) != 4 or not all(shape[1:]):
            return
        fields[name] = field
        multiplications += WRITE_COST * math.prod(shape[1:])
        if node.op_type == "Conv":
            multiplications += math.prod(shape[1:]) * math.prod(shapes[node.input[1]][1:])
        if [other for other in fields if last_reader.get(other, 0) > index] == [name]:
            geometry = _create_geometry(field, shapes[INPUT_NAME], shape)
            yield _Cut(name, index + 1, geometry, multiplications)


def _estimate_saving(cut: _Cut) -> float:
    """Return the multiplications that `cut` saves for a typical candidate, less its copying."""
    geometry = cut.geometry
    height = geometry.rows.pixel_count
    width = geometry.columns.pixel_count
    side = math.ceil(math.sqrt(TYPICAL_PATCH_AREA * height * width))
    top = (height - side) // 2
    left = (width - side) // 2
    rectangle = geometry.find_changed_outputs(top, left, top + side, left + side)
    crop_fraction = fmean(
        min(geometry.compute_crop_fraction([rectangle] * patch_count), 1)
        for patch_count in TYPICAL_PATCH_COUNTS
    )
    value_count = geometry.channel_count * math.prod(geometry.output_size)
    return (1 - crop_fraction) * cut.multiplications - COPY_COST * value_count


def _insert_gather(graph: GraphProto, cut: _Cut) -> None:
    """Make the nodes after `cut` read gathered rows of channels in place of its tensor."""
    channel_count = cut.geometry.channel_count
    nodes = [
        helper.make_node("Transpose", [cut.tensor_name], ["crop_maps"], perm=[0, 2, 3, 1]),
        helper.make_node("Reshape", ["crop_maps", "rows_shape"], [CROP_ROWS]),
        helper.make_node("Concat", [CACHED_ROWS, CROP_ROWS], ["all_rows"], axis=0),
        helper.make_node("Gather", ["all_rows", ROW_INDICES], ["gathered_rows"], axis=0),
        helper.make_node("Transpose", ["gathered_rows"], ["gathered_maps"], perm=[0, 3, 1, 2]),
    ]
    readers = [node for node in graph.node if cut.tensor_name in node.input]
    if any(node.op_type == "Add" for node in readers):
        # This identity returns the maps in the runtime's blocked layout, and only in that layout
        # does it fuse a residual sum into a convolution.
        nodes.append(
            helper.make_node("MaxPool", ["gathered_maps"], ["blocked_maps"], kernel_shape=[1, 1])
        )
    for node in readers:
        node.input[:] = [
            nodes[-1].output[0] if name == cut.tensor_name else name for name in node.input
        ]
    for node in reversed(nodes):
        graph.node.insert(cut.node_count, node)

    graph.initializer.append(numpy_helper.from_array(np.int64([-1, channel_count]), "rows_shape"))
    dimensions = graph.input[0].type.tensor_type.shape.dim
    for axis, label in ((0, "crops"), (2, "crop_height"), (3, "crop_width")):
        dimensions[axis].dim_param = label
    describe = helper.make_tensor_value_info
    graph.input.append(describe(CACHED_ROWS, TensorProto.FLOAT, ["cached", channel_count]))
    graph.input.append(
        describe(ROW_INDICES, TensorProto.INT32, ["batch", *cut.geometry.output_size])
    )
    graph.output.append(describe(CROP_ROWS, TensorProto.FLOAT, ["computed", channel_count]))
    del graph.value_info[:]  # The prefix's shapes are no longer fixed.


def rewrite_for_crops(graph: bytes) -> bytes | None:
    """Return `graph` cut where that saves most, or None if no cut would gain."""
    model = onnx.load_from_string(graph)
    # Of equal savings the last is taken, which keeps an activation with its convolution.
    cut = max(reversed(list(_list_cuts(model))), key=_estimate_saving, default=None)
    if cut is None or _estimate_saving(cut) < MIN_SAVED_MULTIPLICATIONS:
        return None
    _insert_gather(model.graph, cut)
    model.metadata_props.add(key=GEOMETRY_KEY, value=cut.geometry.model_dump_json())
    return model.SerializeToString()
