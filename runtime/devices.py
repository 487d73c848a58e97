"""Device selection, and the PyTorch options that speed up the networks: see docs/speed.md.

No layer is replaced: the networks run as models.py defines them.
"""

import ctypes
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from models import Autoencoder, MultiScaleDiscriminator
from readers.errors import InputError

# ---- Devices


def select_device(name: str | None) -> torch.device:
    """Return the device `name`. For None, return a working GPU if there is one, or else the CPU."""
    device_counts = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    available_types = [device_type for device_type, count in device_counts.items() if count]
    device_type, colon, index = (name or available_types[0]).partition(":")
    if (index if colon else "0") not in map(str, range(device_counts.get(device_type, 0))):
        raise InputError(
            f"--device {name}: no such device; available: {', '.join(available_types)}"
        )

    device = torch.device(name or device_type)
    if device_type == "cpu":
        return device
    try:  # PyTorch also counts GPUs whose driver or architecture it does not support
        with warnings.catch_warnings(action="ignore"):  # they repeat the exception
            x = torch.ones(1, 1, 2, 2, device=device)
            F.conv2d(x, x).cpu()
    except Exception as error:  # the driver, the kernels and cuDNN raise different types
        cause = f"PyTorch cannot use the {device_type} GPU ({get_first_line(error)})"
        if name:
            raise InputError(f"--device {name}: {cause}. Use --device cpu.") from None
        warn_once(f"Using the CPU: {cause}.")
        return torch.device("cpu")
    return device


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@cache
def warn_once(message: str) -> None:
    print(message, file=sys.stderr)


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 in hardware. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).major >= 8  # Ampere or newer
    if device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


# ---- Networks

NARROW_SIZE = 5_000_000  # parameters; in float32, channels-last slows wider networks down
RECOMPILE_LIMIT = 32  # graphs per network: its inputs vary in N, and in `requires_grad`


def accelerate_network(network: nn.Module, device: torch.device, compiled: bool = False) -> Any:
    """Return a wrapper that shares the weights of `network`, and runs it faster on `device`."""
    if device.type == "mps":  # channels-last has open bugs there, and autocast is untested
        return network
    memory_format = torch.contiguous_format  # torch.compile selects the formats itself
    if device.type == "cpu" and not compiled:
        is_narrow = sum(parameter.numel() for parameter in network.parameters()) < NARROW_SIZE
        if is_narrow or supports_bfloat16(device):
            memory_format = torch.channels_last
    network.to(memory_format=memory_format)  # type: ignore[call-overload]

    compile_options = get_compile_options(network, device) if compiled else None
    wrapper = AutocastWrapper(network, device, memory_format, compile_options)
    if isinstance(network, Autoencoder):  # it has three entry points, and no `forward`
        for name in ("content", "style", "decode"):
            part = getattr(network, name)
            setattr(wrapper, name, AutocastWrapper(part, device, memory_format, compile_options))
    return wrapper


def get_compile_options(network: nn.Module, device: torch.device) -> dict[str, Any]:
    """Return the keyword arguments of torch.compile for `network` on `device`."""
    options: dict[str, Any] = {"dynamic": False, "recompile_limit": RECOMPILE_LIMIT}
    if device.type == "cpu":  # Inductor fails on the gradient of replicate padding in channels-last
        return options | {"options": {"layout_optimization": False}}
    # At batch 1, kernel launches dominate a step, and CUDA graphs remove them. They are not used
    # for TRA, whose shapes vary by round, because its gradients have not been verified with them.
    if isinstance(network, Autoencoder | MultiScaleDiscriminator):
        return options | {"mode": "reduce-overhead"}
    return options


class AutocastWrapper(nn.Module):
    """Calls `network` under bfloat16 autocast, if `device` has it. The outputs are float32."""

    def __init__(
        self,
        network: Any,
        device: torch.device,
        memory_format: torch.memory_format,
        compile_options: dict[str, Any] | None,
    ) -> None:
        super().__init__()
        if compile_options:
            network = torch.compile(network, **compile_options)
            torch._functorch.config.backward_pass_autocast = "off"  # backward() runs outside it
        self.network = network
        self.device_type = device.type
        self.use_bfloat16 = supports_bfloat16(device)
        self.memory_format = memory_format

    def forward(self, *inputs: Any, **keyword_inputs: Any) -> Any:
        # A clone also has canonical strides. Other strides would trigger a recompilation.
        inputs = copy_tensors(inputs, self.memory_format)
        with torch.autocast(self.device_type, torch.bfloat16, enabled=self.use_bfloat16):
            outputs = self.network(*inputs, **keyword_inputs)
        # A CUDA graph overwrites its outputs in the next step, so the caller gets copies.
        return copy_tensors(outputs, torch.contiguous_format)

    def __getattr__(self, name: str) -> Any:
        """Expose the layers and methods of the network, which an added loss may use."""
        modules = self.__dict__.get("_modules", {})
        return modules[name] if name in modules else getattr(modules.get("network"), name)

    def __getitem__(self, index: int | slice) -> Any:
        return self.network[index]


def copy_tensors(value: Any, memory_format: torch.memory_format) -> Any:
    """Return `value`, which may be nested, with its tensors copied and bfloat16 cast to float32."""

    def copy_tensor(x: Tensor) -> Tensor:
        dtype = torch.float32 if x.dtype == torch.bfloat16 else x.dtype
        target_format = memory_format if x.ndim == 4 else torch.contiguous_format
        return x.to(dtype, copy=True, memory_format=target_format)

    return tree_map_only(Tensor, copy_tensor, value)


@contextmanager
def report_compiler_errors() -> Iterator[None]:
    """Convert a failure of torch.compile to an InputError. It compiles lazily, in any step."""
    try:
        yield
    except Exception as error:
        # A failure to compile the backward pass has no exception type of its own.
        frames = traceback.extract_tb(error.__traceback__)
        is_in_backward = any("_aot_autograd" in frame.filename for frame in frames)
        if not (is_in_backward or isinstance(error, torch._dynamo.exc.TorchDynamoException)):
            raise
        cause = get_first_line(getattr(error, "inner_exception", error))
        raise InputError(f"--compile failed ({cause}). Run the command without it.") from None


# ---- The process

PREFETCH_THREADS = 4


def retain_freed_memory() -> None:
    """Keep glibc from unmapping large freed tensors, whose pages the kernel must zero on reuse."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_MMAP_MAX, 0)


@contextmanager
def configure_process(plain: bool, compiled: bool = False) -> Iterator[None]:
    """Set the global options of a command. `piit.load` and `piit.translate` change none."""
    cudnn: Any = torch.backends.cudnn  # its type stubs lack `conv`
    previous_options = cudnn.conv.fp32_precision, cudnn.benchmark
    if plain:
        cudnn.conv.fp32_precision = "ieee"  # the default, TF32, has a 10-bit mantissa
    else:
        retain_freed_memory()
    if compiled:
        cudnn.benchmark = True  # a long run amortizes the timing of cuDNN's kernels for each shape
    try:
        with report_compiler_errors() if compiled else nullcontext():
            yield
    finally:
        cudnn.conv.fp32_precision, cudnn.benchmark = previous_options


def iterate_batches[T](get_batch: Callable[[int], T], steps: range, prefetch: bool) -> Iterator[T]:
    """Yield the batch of each of `steps`. Prefetching uses threads, which share the annotations."""
    if not prefetch:
        yield from map(get_batch, steps)
        return
    with ThreadPoolExecutor(PREFETCH_THREADS) as executor:
        yield from executor.map(get_batch, steps, buffersize=2 * PREFETCH_THREADS)
