"""Making in-place operations edges of the graph, so that none is dropped or reordered."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from patch_env.scoring.checks import get_storage_address, list_tensors

FUNCTIONAL_EQUIVALENTS: dict[Callable[..., object], Callable[..., object]] = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.itruediv: operator.truediv,
    operator.ipow: operator.pow,
    operator.ifloordiv: operator.floordiv,
    operator.imod: operator.mod,
}


class UntraceableMutation(Exception):
    """The model overwrites a constant, or a tensor that it later reads through an alias."""


class _MutationTracker(fx.Interpreter):
    """Runs a graph, and redirects the later readers of each mutated tensor to the mutating node."""

    def __init__(self, traced: fx.GraphModule) -> None:
        super().__init__(traced, garbage_collect_values=False)
        self._nodes_by_storage = defaultdict[int, list[fx.Node]](list)

    def run_node(self, n: fx.Node) -> Any:
        inputs = list_tensors([self.env[source] for source in n.all_input_nodes])
        versions = [tensor._version for tensor in inputs]
        result = super().run_node(n)
        for tensor, version in zip(inputs, versions, strict=True):
            if tensor._version != version:
                self._replace_later_uses(n, tensor, result)
        for tensor in list_tensors(result):
            self._nodes_by_storage[get_storage_address(tensor)].append(n)
        return result

    def _replace_later_uses(self, node: fx.Node, mutated: Tensor, result: object) -> None:
        for alias in self._nodes_by_storage[get_storage_address(mutated)]:
            is_read_later = any(user > node for user in alias.users)
            is_result = self.env[alias] is mutated is result
            if alias.op == "get_attr" or (is_read_later and not is_result):
                raise UntraceableMutation(node.name)
            alias.replace_all_uses_with(node, lambda user: user > node)


def remove_mutations(traced: fx.GraphModule, image: Tensor) -> None:
    """Run `traced` on `image` to find in-place operations, and make them functional."""
    _MutationTracker(traced).run(image.clone())
    for node in traced.graph.nodes:
        node.target = FUNCTIONAL_EQUIVALENTS.get(node.target, node.target)
        if node.op != "call_module" and node.kwargs.get("inplace"):
            node.update_kwarg("inplace", False)
