"""A simulated accelerator, `sim:0`, and the pytest plugin that installs it: `-p device.simulator`.

It is an out-of-tree torch backend. Its tensors are plain `torch.Tensor`s whose storage is labelled
`sim:0` and points to host memory, and each operator runs its CPU kernel on that memory. So torch
itself enforces most device rules, in every thread: `.numpy()` raises, modules move with `.to()`,
and saved tensors load onto the device. The kernels below add CUDA's checks on mixed devices and
on generators. Asynchrony, memory limits and CUDA's rounding are not simulated.
"""

import contextlib
import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

BACKEND_NAME = "sim"
aten = torch.ops.aten
HostGenerator = torch.Generator

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_INDEXING_OPERATORS = {"aten::index", "aten::index_put_", "aten::_index_put_impl_"}
# Their CPU kernels change only sizes and strides, so they work on device tensors as they are.
_METADATA_OPERATORS = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.is_set_to.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
)
# Their generic kernels expect a backend to supply other operators, which the CPU lacks.
_BACKEND_SPECIFIC_OPERATORS = (aten.convolution.default, aten.convolution_backward.default)
# torch unregisters a library's kernels when it is garbage collected.
_libraries = []


class _GeneratorType(type(HostGenerator)):
    def __call__(cls, device="cpu"):
        if torch.device(device).type == BACKEND_NAME:
            return DeviceGenerator()
        return HostGenerator(device)

    def __instancecheck__(cls, instance):
        return isinstance(instance, HostGenerator)


class Generator(HostGenerator, metaclass=_GeneratorType):
    """Replaces `torch.Generator`, whose constructor a Python backend cannot extend."""


class DeviceGenerator(HostGenerator):
    """As on CUDA, its state is 16 bytes (seed, offset), and its stream differs from the CPU's."""

    _offset = 0

    @property
    def device(self):
        return torch.device(BACKEND_NAME, 0)

    def manual_seed(self, seed):
        self._offset = 0
        return super().manual_seed(seed)

    def get_state(self):
        state = torch.tensor([self.initial_seed(), self._offset], dtype=torch.uint64)
        return state.view(torch.uint8)

    def set_state(self, state):
        if state.shape != (16,):
            raise RuntimeError(f"RNG state must be 16 bytes; got {state.numel()}")
        seed, offset = state.clone().view(torch.uint64).tolist()
        self.manual_seed(seed)
        self._offset = offset
        return self

    def create_host_generator(self):
        """Advance the offset, and return a CPU generator for one operator's draws."""
        self._offset += 1
        return HostGenerator().manual_seed(hash((self.initial_seed(), self._offset)))


class DeviceModule:
    """`torch.sim`: the part of `torch.cuda`'s interface that torch calls on any backend."""

    def __init__(self):
        self.default_generator = DeviceGenerator()

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def device(self, index):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        self.default_generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.default_generator.get_state()

    def set_rng_state(self, state, device=None):
        self.default_generator.set_state(state)


def _is_on_device(tensor):
    return tensor.device.type == BACKEND_NAME


def _create_storage_alias(storage, device):
    """Return a storage that is labelled `device` and points to the memory of `storage`."""
    pointer = storage.data_ptr()
    return torch._C._construct_storage_from_data_pointer(pointer, device, storage.nbytes())


def _create_host_alias(tensor):
    """Return a CPU tensor over the memory of `tensor`, or `tensor` if it is on the CPU."""
    if not _is_on_device(tensor):
        return tensor
    storage = tensor.untyped_storage()
    host_storage = getattr(storage, "host_storage", None)
    if host_storage is None:  # torch made this storage from a pointer, as pickling does.
        host_storage = _create_storage_alias(storage, torch.device("cpu"))
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(host_storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _bind_to_host(tensor, host_tensor):
    """Give the device tensor `tensor` the memory, shape and strides of `host_tensor`."""
    host_storage = host_tensor.untyped_storage()
    storage = _create_storage_alias(host_storage, torch.device(BACKEND_NAME, 0))
    storage.host_storage = host_storage  # Keeps the memory alive for as long as any view.
    layout = (host_tensor.storage_offset(), host_tensor.shape, host_tensor.stride())
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, storage, *layout)
    return tensor


def _create_device_alias(host_tensor):
    return _bind_to_host(torch._C._acc.create_empty_tensor((0,), host_tensor.dtype), host_tensor)


def _create_storage(cls, *args, **kwargs):
    """Replaces `UntypedStorage.__new__`, which needs a C++ allocator for the device."""
    if torch.device(kwargs.get("device") or "cpu").type != BACKEND_NAME:
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    return torch.empty(args or 0, dtype=torch.uint8, device=BACKEND_NAME).untyped_storage()


def _check_devices(operator, tensors):
    """Raise as CUDA does. It accepts CPU scalars, and CPU indices into a device tensor."""
    if operator._schema.name in _INDEXING_OPERATORS and _is_on_device(tensors[0]):
        tensors = tensors[-1:] if operator._schema.is_mutable else []
    if any(tensor.ndim and not _is_on_device(tensor) for tensor in tensors):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operator} got "
            f"{BACKEND_NAME}:0 and cpu"
        )


@functools.cache
def _has_generator_argument(operator):
    return any(argument.name == "generator" for argument in operator._schema.arguments)


def _create_host_generator(generator):
    generator = generator or torch.get_device_module(BACKEND_NAME).default_generator
    if not isinstance(generator, DeviceGenerator):
        raise RuntimeError(f"Expected a '{BACKEND_NAME}' device type for generator but found 'cpu'")
    return generator.create_host_generator()


def _run_on_host(operator, *args, **kwargs):
    """The kernel of every operator: run its CPU kernel on aliases of the device tensors."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    _check_devices(operator, tensors)
    aliases = {id(tensor): _create_host_alias(tensor) for tensor in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: aliases[id(tensor)], (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    if _has_generator_argument(operator):
        kwargs["generator"] = _create_host_generator(kwargs.get("generator"))
    outputs = operator(*args, **kwargs)

    inputs_by_alias = {id(aliases[id(tensor)]): tensor for tensor in tensors}

    def convert_output(output):
        tensor = inputs_by_alias.get(id(output))
        if tensor is None:
            return _create_device_alias(output)
        was_resized = (tensor.shape, tensor.stride()) != (output.shape, output.stride())
        return _bind_to_host(tensor, output) if was_resized else tensor

    return tree_map_only(torch.Tensor, convert_output, outputs)


def _copy_between_devices(source, destination, non_blocking=False):
    _create_host_alias(destination).copy_(
        _create_host_alias(source) if isinstance(source, torch.Tensor) else source
    )
    return destination


def _run_with_host_generator(kernel, keys, *args, **kwargs):
    if isinstance(kwargs.get("generator"), DeviceGenerator):
        raise RuntimeError(f"Expected a 'cpu' device type for generator but found '{BACKEND_NAME}'")
    return kernel.call_boxed(keys, *args, **kwargs)


def _register_kernels():
    fallback_library = torch.library.Library("_", "IMPL")
    fallback_library.fallback(_run_on_host, "PrivateUse1")
    library = torch.library.Library("aten", "IMPL")
    _libraries.extend([fallback_library, library])
    library.impl(aten._copy_from.default, _copy_between_devices, "PrivateUse1")
    for operator in _METADATA_OPERATORS:
        library.impl(operator, functools.partial(operator.redispatch, _CPU_KEYS), "PrivateUse1")
    for operator in _BACKEND_SPECIFIC_OPERATORS:
        library.impl(operator, functools.partial(_run_on_host, operator), "PrivateUse1")
    # torch.rand, randn and randint fill their output through these.
    samplers = [aten.uniform_.default, aten.normal_.default, getattr(aten.random_, "from")]
    samplers += [aten.random_.to, aten.randperm.generator_out, aten.multinomial.default]
    with warnings.catch_warnings(action="ignore"):  # torch warns when a kernel is overridden.
        for operator in samplers:
            kernel = torch.library.get_kernel(operator, "CPU")
            checked_kernel = functools.partial(_run_with_host_generator, kernel)
            library.impl(operator, checked_kernel, "CPU", with_keyset=True)


def get_accelerator():
    """Return this process's real accelerator or this simulator, or None if it has neither.

    Another plugin's simulator does not count, because it may lack threads or serialisation.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or (accelerator.type == BACKEND_NAME and not _libraries):
        return None
    return torch.device(accelerator.type, 0)


def install_simulator():
    """Make `sim:0` torch's accelerator for the rest of the process, unless it has one already."""
    if not torch.accelerator.is_available():
        _setup_privateuseone_for_python_backend(BACKEND_NAME, DeviceModule())
        _register_kernels()
        torch.Generator = Generator
        torch.UntypedStorage.__new__ = staticmethod(_create_storage)


def pytest_configure(config):
    install_simulator()


def pytest_report_header(config):
    return f"accelerator: {get_accelerator()}"
