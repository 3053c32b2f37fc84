"""An accelerator, simulated on the CPU: tensors are marked as being on it, and what it would refuse is an error.

It refuses mixing devices, `.numpy()`, CPU generators and, as MPS does, float64. It counts the reads that would make the
host wait. It shows that code keeps its devices apart, and says nothing of a real device's kernels, speed or memory.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
FREE_BYTES = 2**34
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal", "allclose"}
#: These take tensors of two devices.
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as", "backward"}


class DeviceError(Exception):
    """Not a RuntimeError, so that no fallback hides it."""


def _storage(tensor):
    """The mark is kept on the storage, so views and parameters share it."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def _place(tensor):
    return getattr(_storage(tensor), "simulated", None) or tensor.device


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _indexed(device):
    device = torch.device(device)
    return device if device.type in ("cpu", "meta") else torch.device(device.type, device.index or 0)


class Generator(torch.Generator):
    """A generator that says it is on any device."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.simulated = _indexed(device)


class SimulatedDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = self.bytes_to_host = 0

    def _mark(self, result, device):
        for tensor in _tensors(result) if device.type not in ("cpu", "meta") else ():
            if device.type == "mps" and tensor.dtype == torch.float64:
                raise DeviceError("MPS has no float64")
            _storage(tensor).simulated = device
        return result

    def _move(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = (_place(args[0]), args[0].dtype)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        source = _place(tensor)
        target = source if device is None else _indexed(device)
        if target == CPU != source:
            self.waits, self.bytes_to_host = self.waits + 1, self.bytes_to_host + tensor.nbytes
        real = target if target.type == "meta" else tensor.device
        return self._mark(tensor.to(real, dtype, copy=copy or target != source), target)

    def _attribute(self, name, tensor, value):
        device = _place(tensor)
        if name == "device":
            return device
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{device.type}"
        return self._mark(value, device) if isinstance(value, torch.Tensor) else value

    def _common_device(self, name, args, kwargs):
        tensors = _tensors(args, kwargs)
        if name in (
            "__getitem__",
            "__setitem__",
        ):  # Indices may be on the host, and a slice may be filled from anywhere.
            indices = _tensors(args[1])
            values = _tensors(args[2:]) if indices else []
            tensors = [args[0], *(index for index in indices if _place(index) != CPU), *values]
            self.waits += any(index.dtype == torch.bool and _place(index) != CPU for index in indices)
        places = {_place(tensor) for tensor in tensors if tensor.ndim or _place(tensor) != CPU}
        if name in _MAY_MIX:
            return _place(tensors[0])
        if len(places) > 1:
            raise DeviceError(f"{name} mixes {sorted(map(str, places))}")
        return places.pop() if places else CPU

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(getattr(func.__self__, "__name__", ""), args[0], func(*args))
        if name in ("to", "type_as"):
            return self._move(*args, **kwargs)
        if name == "__deepcopy__":
            return self._mark(func(*args, **kwargs), _place(args[0]))
        if name == "cpu":
            return self._move(args[0], CPU)
        if func is torch.autograd.grad:
            found = func(*args, **kwargs)
            return tuple(self._mark(grad, _place(x)) for grad, x in zip(found, _tensors(args[1]), strict=True))
        if name == "_parse_to" and args and isinstance(args[0], torch.Tensor):
            return func(_place(args[0]), args[0].dtype)
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            device = _indexed(kwargs["device"])
            kwargs["device"] = device if device.type == "meta" else CPU
            if name in ("as_tensor", "asarray"):  # Or the source would share the mark.
                return self._move(func(*args, **kwargs), device)
        elif name == "tensor" and not isinstance(args[0], torch.Tensor):
            device = CPU
        else:
            device = self._common_device(name, args, kwargs)
        if device.type not in ("cpu", "meta"):
            if name in ("numpy", "__array__"):
                raise DeviceError(f"A tensor on {device} cannot be converted to NumPy")
            self.waits += name in _READS
        if (generator := kwargs.get("generator")) and getattr(generator, "simulated", CPU).type != device.type:
            raise DeviceError(f"{name} on {device} was given a generator of another device")
        return self._mark(func(*args, **kwargs), device)


@contextmanager
def simulated_devices():
    """Within this, "mps", "cuda:0" and "cuda:1" exist. They draw from the CPU's random state."""
    stand_ins = {
        "torch.backends.mps.is_available": lambda: True,
        "torch.mps.recommended_max_memory": lambda: FREE_BYTES,
        "torch.mps.current_allocated_memory": lambda: 0,
        "torch.mps.manual_seed": lambda _: None,
        "torch.mps.empty_cache": lambda: None,
        "torch.mps.get_rng_state": lambda *_: torch.get_rng_state(),
        "torch.mps.set_rng_state": lambda *_: None,
        "torch.cuda.device_count": lambda: 2,
        "torch.cuda.mem_get_info": lambda _: (FREE_BYTES, FREE_BYTES),
        "torch.cuda.memory_reserved": lambda _: 0,
        "torch.cuda.memory_allocated": lambda _: 0,
        "torch.cuda.get_rng_state": lambda *_: torch.get_rng_state(),
        "torch.cuda.set_rng_state": lambda *_: None,
        "torch.cuda.default_generators": (torch.default_generator,) * 2,
        "torch.Generator": Generator,
    }
    with ExitStack() as stack:
        for target, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(target, stand_in))
        # transformers would otherwise load weights in other threads, which the simulation does not reach.
        stack.enter_context(mock.patch.dict("os.environ", HF_DEACTIVATE_ASYNC_LOAD="1"))
        yield stack.enter_context(SimulatedDevice())
