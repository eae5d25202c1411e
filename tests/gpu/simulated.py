"""Two accelerators of the kind `sim`, as a PyTorch back end in Python. Importing this starts it, for good.

Their tensors lie in host memory, but PyTorch does not know that. As on a GPU, NumPy cannot read them, an operator
refuses a mix of devices, and each device has a generator. A stream does nothing, and notes who waits for it.
"""

import ctypes
import threading
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_KINDS = {"cpu": 1, "sim": 12}  # as DLPack numbers them
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_generators = [torch.Generator(), torch.Generator()]
_current = threading.local()
#: What threads other than the main one have done: `(action, index of its device, index of the thread's device)`.
elsewhere = []
#: The size of each copy from a device.
to_host = []


def _note(action, device):
    if threading.current_thread() is not threading.main_thread():
        elsewhere.append((action, device.index, Module.current_device()))


def _index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return Module.current_device() if index is None else index


class Module:
    """`torch.sim`."""

    is_initialized = is_available = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    device_count = staticmethod(lambda: len(_generators))
    current_device = staticmethod(lambda: getattr(_current, "index", 0))
    set_device = staticmethod(lambda device: setattr(_current, "index", _index(device)))
    current_stream = staticmethod(lambda device: SimpleNamespace(synchronize=lambda: _note("wait", device)))
    manual_seed_all = staticmethod(lambda seed: [it.manual_seed(seed + 1) for it in _generators])
    get_rng_state = staticmethod(lambda device=None: _generators[_index(device)].get_state())
    set_rng_state = staticmethod(lambda state, device=None: _generators[_index(device)].set_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


def _relabelled(tensor, device):
    """The same memory, said to be on another device."""
    capsule = torch.to_dlpack(tensor.detach())
    fields = (ctypes.c_int32 * 2).from_address(_address(capsule, b"dltensor") + 8)
    fields[:] = _KINDS[device.type], device.index or 0
    return torch.from_dlpack(capsule).as_strided(tensor.shape, tensor.stride())


def _run_on_the_cpu(operator, *args, **kwargs):
    tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
    found = {it.device for it in tensors if it.dim() or not it.is_cpu}
    if len(found) > 1 and operator not in (aten.copy_.default, aten._to_copy.default):
        raise RuntimeError(f"{operator} expected all tensors to be on the same device, but found {found}")
    device = kwargs.get("device") or next(it for it in found if it.type == "sim")
    device = torch.device("sim", _index(device))
    _note("use", device)
    if operator is aten.copy_.default and args[0].is_cpu:
        to_host.append(args[1].nbytes)
    host = torch.device("cpu")
    twins = {id(it): it if it.is_cpu else _relabelled(it, host) for it in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda it: twins[id(it)], (args, kwargs))
    kwargs |= {"device": host} if "device" in kwargs else {}
    if torch.Tag.nondeterministic_seeded in operator.tags:
        with torch.random.fork_rng([]):
            torch.set_rng_state(Module.get_rng_state(device))
            result = operator(*args, **kwargs)
            Module.set_rng_state(torch.get_rng_state(), device)
    else:
        result = operator(*args, **kwargs)
    originals = {id(twins[id(it)]): it for it in tensors}
    return tree_map_only(
        torch.Tensor, lambda it: originals[id(it)] if id(it) in originals else _relabelled(it, device), result
    )


torch.utils.backend_registration._setup_privateuseone_for_python_backend("sim", Module())
torch.autograd.set_multithreading_enabled(False)  # its threads know of one device only
_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run_on_the_cpu, "PrivateUse1")
for _view in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold):  # these touch no memory
    _kernels.impl(_view.default, partial(_view.default.redispatch, _CPU_KERNEL), "PrivateUse1")
for _whole in (
    aten.copy_,
    aten.abs,
):  # PyTorch would make these of steps that need an allocator, as it does a deep copy
    _kernels.impl(_whole.default, partial(_run_on_the_cpu, _whole.default), "PrivateUse1")
_deep_copy = torch.Tensor.__deepcopy__
torch.Tensor.__deepcopy__ = lambda tensor, memo: _deep_copy(tensor, memo) if tensor.is_cpu else tensor.clone()


def overwrite(tensor):
    """As a CUDA graph does to its last outputs. Only a build for CUDA has the real thing."""
    _overwritten[tensor] = True


def _unless_overwritten(method):
    def checked(tensor):
        if tensor in _overwritten:
            raise RuntimeError("Error: accessing tensor output of CUDAGraphs that has been overwritten")
        return method(tensor)

    return checked


_overwritten = torch.utils.weak.WeakIdKeyDictionary()
for _name in ("data_ptr", "untyped_storage", "detach", "cpu"):
    setattr(torch.Tensor, _name, _unless_overwritten(getattr(torch.Tensor, _name)))
