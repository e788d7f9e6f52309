"""Facts about an ONNX file that only its graph shows, and ONNX Runtime does not report."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import Message


@dataclass(frozen=True)
class GraphSummary:
    """The result of `summarise_graph`.

    Attributes:
        external_files: the files that hold weights of the graph, sorted.
        mixes_images: whether an operator computes statistics over the whole batch.
        softmax_inputs: the input of each top-level Softmax or LogSoftmax node, by its output.
    """

    external_files: list[Path]
    mixes_images: bool
    softmax_inputs: dict[str, str]


def summarise_graph(path: Path) -> GraphSummary:
    if path.suffix.lower() == ".ort":  # A self-contained format that only the runtime can parse.
        return GraphSummary([], False, {})
    model = onnx.load(path, format="protobuf", load_external_data=False)
    messages = list(_iterate_messages(model))
    external_files = {
        path.parent / entry.value
        for tensor in messages
        if isinstance(tensor, onnx.TensorProto)
        for entry in tensor.external_data
        if entry.key == "location"
    }
    nodes = [message for message in messages if isinstance(message, onnx.NodeProto)]
    softmax_inputs = {
        node.output[0]: node.input[0]
        for node in model.graph.node
        if node.op_type in ("Softmax", "LogSoftmax")
    }
    return GraphSummary(
        sorted(filter(Path.is_file, external_files)),
        any(map(_uses_batch_statistics, nodes)),
        softmax_inputs,
    )


def _iterate_messages(message: Message) -> Iterator[Message]:
    """Yield `message` and all below it, which includes subgraphs, functions and attributes."""
    yield message
    if isinstance(message, onnx.TensorProto):  # Listing its fields would copy the weights.
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _iterate_messages(child)


def _uses_batch_statistics(node: onnx.NodeProto) -> bool:
    if node.op_type == "BatchNormalization":
        return len(node.output) > 1  # Only in training mode does it output statistics.
    # DynamicQuantizeLinear, and its fusions with MatMul and LSTM, share one scale per batch.
    return node.op_type.startswith("DynamicQuantize")
