"""A GPU emulated on the CPU, which computes correct values and raises where a real one fails.

    with FakeGPU("cuda") as gpu:
        train.main([..., "--device", "cuda"])

Tensors stay CPU tensors, and a set of storages records which of them are "on the GPU". A function
mode intercepts `.to`, `.cpu`, `.device` and `device=`, and a dispatch mode checks every kernel,
including those of the backward pass. It does not run cuDNN, Metal, Triton or CUDA's autocast:
test_gpu.py needs a real GPU for those.
"""

import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
CPU = torch.device("cpu")
INDEXING = {aten.index, aten.index_put_, aten._index_put_impl_}
POOLING = {aten.avg_pool2d_backward, aten._adaptive_avg_pool2d_backward}


class DeviceError(AssertionError):
    """On a real GPU this would be an error, or a wrong value."""


def find_tensors(values):
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in find_tensors(value)]
    return []


def get_storage_ref(tensor):
    return StorageWeakRef(tensor.untyped_storage())  # unique while the reference exists


class FakeGPU(ExitStack):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.device = torch.device(kind, 0)
        self.storages = set()
        self.kernel_count = 0
        self.thread = threading.local()  # has the flags `is_allocating` and `on_gpu`

    def is_on_gpu(self, tensor):
        return get_storage_ref(tensor) in self.storages

    def register_tensors(self, out):
        self.storages.update(map(get_storage_ref, find_tensors(out)))
        return out

    # ---- Python-level functions

    def intercept_function(self, func, args, kwargs):
        if func == Tensor.device.__get__:
            return self.device if self.is_on_gpu(args[0]) else CPU
        if func is Tensor.to:
            return self.move_tensor(*args, **kwargs)
        if func is Tensor.cpu:
            return self.move_tensor(args[0], CPU)
        if func in (Tensor.numpy, Tensor.__array__) and self.is_on_gpu(args[0]):
            raise DeviceError(f"{func.__name__} of a tensor that is on the GPU")
        target_device = torch.device(kwargs.get("device") or CPU)
        if target_device.type != self.kind or func is torch._C._nn._parse_to:
            return func(*args, **kwargs)

        with patch.object(self.thread, "is_allocating", True, create=True):
            return self.register_tensors(func(*args, **kwargs | {"device": CPU}))

    def move_tensor(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = self.device if self.is_on_gpu(args[0]) else CPU, args[0].dtype
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        is_transfer = device is not None and (device.type != "cpu") != self.is_on_gpu(tensor)
        if is_transfer and non_blocking and self.kind == "mps":
            raise DeviceError("a non-blocking copy may read freed memory (pytorch#189690)")

        layout = layout or torch.preserve_format
        out = Tensor.to(
            tensor, dtype or tensor.dtype, copy=copy or is_transfer, memory_format=layout
        )
        if is_transfer and device == CPU:
            self.storages.discard(get_storage_ref(out))
        elif is_transfer:
            self.check_result(self.register_tensors(out))
        return out

    # ---- Kernels

    def dispatch_kernel(self, kernel, args, kwargs):
        inputs = find_tensors([*args, *kwargs.values()])
        gpu_flags = [self.is_on_gpu(tensor) for tensor in inputs]
        if any(tensor.ndim for tensor in inputs):
            self.thread.on_gpu = any(gpu_flags)
        # Autograd allocates zeros on the device of its previous kernel.
        in_backward = torch._C._current_autograd_node() is not None and self.thread.on_gpu
        if not (any(gpu_flags) or in_backward or getattr(self.thread, "is_allocating", False)):
            return kernel(*args, **kwargs)

        if any(gpu_flags) and any(
            tensor.ndim and not is_on_gpu for tensor, is_on_gpu in zip(inputs, gpu_flags)
        ):
            if kernel.overloadpacket is not aten.copy_ and kernel.overloadpacket not in INDEXING:
                raise DeviceError(f"{kernel}: its tensors are on two devices")
        self.check_kernel(kernel.overloadpacket, args)
        self.kernel_count += 1

        out = kernel(*args, **kwargs)
        if kernel.overloadpacket is not aten.copy_:  # the destination keeps its device
            self.check_result(self.register_tensors(out))
        return out

    def check_kernel(self, op, args):
        is_mps_pooling = self.kind == "mps" and op in POOLING
        if is_mps_pooling and suggest_memory_format(args[1]) == torch.channels_last:
            raise DeviceError(
                "the backward pass of pooling fails in channels-last (pytorch#175190)"
            )

        if op is aten._fused_adam_:
            for parts in zip(*args[:4]):  # a weight, its gradient and its two moments
                strides = {tuple(s for s, n in zip(t.stride(), t.shape) if n > 1) for t in parts}
                if len(strides) > 1:
                    raise DeviceError("a fused Adam's tensors have different memory formats")

        if self.kind == "mps" and threading.current_thread() is not threading.main_thread():
            raise DeviceError("MPS is used from a second thread")

    def check_result(self, out):
        if self.kind == "mps" and any(t.dtype == torch.float64 for t in find_tensors(out)):
            raise DeviceError("MPS has no float64")

    # ---- Patching PyTorch

    @contextmanager
    def enter_modes(gpu):
        class Functions(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                return gpu.intercept_function(func, args, kwargs or {})

        class Kernels(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                with torch._C.DisableTorchFunction():
                    return gpu.dispatch_kernel(func, args, kwargs or {})

        with Functions(), Kernels():
            yield

    def __enter__(self):
        def run_thread(thread, run=threading.Thread.run):  # modes belong to one thread
            with self.enter_modes():
                run(thread)

        def group_tensors(*args, group=Optimizer._group_tensors_by_device_and_dtype, **kwargs):
            groups = group(*args, **kwargs)  # C++ sees the real device
            return {(self.device, dtype): lists for (_, dtype), lists in groups.items()}

        class autocast(torch.autocast):
            def __init__(self, device, *args, **kwargs):
                super().__init__("cpu" if device == "cuda" else device, *args, **kwargs)

        patches = {
            "torch.cuda.device_count": lambda: int(self.kind == "cuda"),
            "torch.mps.device_count": lambda: int(self.kind == "mps"),
            "torch.cuda.get_device_properties": lambda device: SimpleNamespace(major=8),
            "torch.autocast": autocast,
            "torch.optim.Optimizer._group_tensors_by_device_and_dtype": staticmethod(group_tensors),
            "threading.Thread.run": run_thread,
        }
        for name, value in patches.items():
            self.enter_context(patch(name, value))
        self.enter_context(self.enter_modes())
        return self
