"""Counts an accelerator's operators, the transfers to it, and the host's waits for it."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Their results or their shapes depend on values, so the host waits even without a copy.
SYNCHRONISING_OPERATORS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"}


def _list_tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class DeviceRecorder(TorchDispatchMode):
    """Records the operators that read or write a tensor on an accelerator.

    Attributes:
        call_count: how many there were.
        max_operand_count: the most tensors that one took. `stack` would hide a loop over rows.
        uploaded_bytes: the size of the host tensors that they took.
        downloads: for each that makes the host wait, the number of elements that it returned.
    """

    def __init__(self):
        super().__init__()
        self.call_count = 0
        self.max_operand_count = 0
        self.uploaded_bytes = 0
        self.downloads = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        inputs = _list_tensors((args, kwargs))
        outputs = _list_tensors(output)
        if all(tensor.is_cpu for tensor in inputs + outputs):
            return output
        self.call_count += 1
        self.max_operand_count = max(self.max_operand_count, len(inputs))
        writes_host = any(tensor.is_cpu for tensor in outputs)
        if writes_host or operator.overloadpacket.__name__ in SYNCHRONISING_OPERATORS:
            self.downloads.append(sum(tensor.numel() for tensor in outputs))
        else:
            self.uploaded_bytes += sum(tensor.nbytes for tensor in inputs if tensor.is_cpu)
        return output
