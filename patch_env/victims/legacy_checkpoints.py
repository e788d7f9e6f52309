"""Reads the `torch.save` format from before 1.6, which torch loads only by running its pickle."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import Tensor

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


def _rebuild_tensor(
    storage: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: object
) -> Tensor:
    return torch.as_strided(storage, size, stride, offset)


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds only dicts, tensors and `placeholders`, which are classes by name. It imports nothing.

    Attributes:
        storages: by key. They hold zeros, since their values follow the pickle in the file.
    """

    def __init__(self, file: io.BytesIO, placeholders: Mapping[str, type]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Tensor] = {}
        self._remaining_bytes = len(file.getvalue())
        self._allowed_globals: dict[str, object] = {
            **placeholders,
            **{f"torch.{name}Storage": dtype for name, dtype in _DTYPES.items()},
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_tensor": _rebuild_tensor,
            "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
        }

    def find_class(self, module: str, name: str) -> object:
        qualified_name = f"{module.replace('torch.cuda', 'torch')}.{name}"
        if qualified_name not in self._allowed_globals:
            raise pickle.UnpicklingError(f"{qualified_name} is not allowed")
        return self._allowed_globals[qualified_name]

    def persistent_load(self, persistent_id: tuple) -> Tensor:
        kind, dtype, key, _device, element_count, view = persistent_id
        if kind != "storage" or view is not None:
            raise pickle.UnpicklingError("storage views are not allowed")
        if key not in self.storages:
            self._remaining_bytes -= element_count * dtype.itemsize
            if self._remaining_bytes < 0:
                raise pickle.UnpicklingError("the tensors are larger than the file")
            self.storages[key] = torch.zeros(element_count, dtype=dtype)
        return self.storages[key]


def read_legacy_checkpoint(content: bytes, placeholders: Mapping[str, type]) -> object:
    """Return the saved object. `content` is five pickles, followed by the storages' bytes."""
    file = io.BytesIO(content)
    magic_number, _version, _system_info = (_RestrictedUnpickler(file, {}).load() for _ in range(3))
    unpickler = _RestrictedUnpickler(file, placeholders)
    saved_object = unpickler.load()
    storage_keys = _RestrictedUnpickler(file, {}).load()
    if magic_number != _MAGIC_NUMBER or sorted(storage_keys) != sorted(unpickler.storages):
        raise pickle.UnpicklingError("the file was not written by torch.save")
    for key in storage_keys:
        storage = unpickler.storages[key]
        has_expected_length = file.read(8) == len(storage).to_bytes(8, "little")
        buffer = storage.view(torch.uint8).numpy()
        if not has_expected_length or file.readinto(buffer.data) != len(buffer):
            raise pickle.UnpicklingError("a tensor is truncated")
    return saved_object
