"""A device that is not the host, for finding Python that mixes the two. Importing this changes torch for the process.

Its tensors wrap CPU tensors. As on CUDA, an operator refuses a mix, but for scalars, indices and copies.
"""

import contextlib
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from kvstore.native import backends, pages
from tests.backends.cuda import fake_driver

_setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
torch._C._set_only_lift_cpu_tensors(True)  # Or torch.tensor(device=...) would bypass the mode below.
DEVICE = torch.device("pretend", 0)
HOST = torch.device("cpu")
aten = torch.ops.aten
_driver = contextlib.ExitStack()  # never closed
TRAFFIC = Counter()  # of "uploads", and of "reads": whatever would make the host wait for a GPU
WAITING = (aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        with torch.inference_mode(False):
            tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Elsewhere({self.held})"


def count_traffic(op, args, tensors, target):
    sides = [isinstance(x, Elsewhere) for x in tensors]
    if op is aten.copy_.default or op is aten._to_copy.default:
        there = sides[0] if target is None else target.type == DEVICE.type
        TRAFFIC["uploads"] += there and not sides[-1]
        TRAFFIC["reads"] += sides[-1] and not there
    elif op.overloadpacket in INDEXING and sides[0]:
        TRAFFIC["uploads"] += not all(sides)
        TRAFFIC["reads"] += any(index is not None and index.dtype == torch.bool for index in args[1])
    elif op.overloadpacket in WAITING:
        TRAFFIC["reads"] += any(sides)


def run(op, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    away = any(isinstance(x, Elsewhere) for x in tensors)
    if op.overloadpacket in INDEXING:
        mixed = away and not isinstance(args[0], Elsewhere)
        mixed |= away and len(args) > 2 and not isinstance(args[2], Elsewhere) and args[2].numel() > 1
    else:
        on_host = [x for x in tensors if not isinstance(x, Elsewhere) and x.dim() > 0]
        mixed = away and on_host and op is not aten.copy_.default
    if mixed:
        raise RuntimeError(f"{op} has tensors on two devices")
    count_traffic(op, args, tensors, kwargs.get("device"))
    if kwargs.get("device") is not None:
        away, kwargs = kwargs["device"].type == DEVICE.type, {**kwargs, "device": HOST}
    held_args, held_kwargs = tree_map(lambda x: x.held if isinstance(x, Elsewhere) else x, (args, kwargs))
    if op is aten.histc.default:  # transformers gives it integers on every device but the CPU.
        held_args = (held_args[0].float(), *held_args[1:])
    result = op(*held_args, **held_kwargs)
    if op._opname.endswith("_") and not op._opname.startswith("__"):
        return args[0]
    return tree_map(lambda x: Elsewhere(x) if away and isinstance(x, torch.Tensor) else x, result)


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with self:
            decomposed = op.decompose(*args, **kwargs or {}) if op.overloadpacket is aten.to else NotImplemented
        return run(op, args, kwargs or {}) if decomposed is NotImplemented else decomposed


def admit():
    """Let caches be made on the device, with a GPU's kind of pool. Return the driver that maps its pages."""
    backends.kernel_device = lambda device: DEVICE if torch.device(device).type == DEVICE.type else HOST
    backends.has_gpu_kernels = lambda device: device.type == DEVICE.type
    Factories().__enter__()
    tensor_at = pages.tensor_at

    def there(address, size_bytes, device, owner):
        with _disable_current_modes():
            return Elsewhere(tensor_at(address, size_bytes, HOST, owner))

    pages.tensor_at = there
    return _driver.enter_context(fake_driver.active())
