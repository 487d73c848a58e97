"""Device selection, and both commands on the GPUs that fake_gpu.py emulates."""

import platform
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import (
    CPU,
    ROOT,
    are_equal,
    build_argv,
    get_error_message,
    read_pixels,
    read_run_checkpoint,
    run_train,
)
from fake_gpu import DeviceError, FakeGPU

import piit
from runtime import devices

GPUS = ["cuda", "mps"]
STREET = ROOT / "examples/street.png"

pytestmark = pytest.mark.skipif(
    torch.accelerator.is_available(), reason="emulation needs a machine without a GPU"
)

# ---- Selection


@pytest.mark.parametrize("kind", GPUS)
def test_working_gpu_is_default(kind, capsys):
    with FakeGPU(kind):
        assert devices.select_device(None) == torch.device(kind)
        assert devices.select_device("cpu") == CPU
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("name", ["mps", "cuda:1", "cuda:", "cuda:00", "cuda:-1", "gpu"])
def test_missing_device_is_error(name, train_commands, tmp_path):
    with FakeGPU("cuda"):
        command = [*train_commands["sra"], "--device", name, "--out", tmp_path]
        message = get_error_message(run_train, command)
    assert f"--device {name}: no such device; available: cuda, cpu" in message


@pytest.fixture(params=["no kernel image is available", "The NVIDIA driver is too old"])
def gpu_error(request, monkeypatch):
    """Emulate a GPU whose first kernel raises a multi-line error. Return its first line."""

    def raise_error(*_):
        raise RuntimeError(f"{request.param}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING")

    devices.warn_once.cache_clear()
    monkeypatch.setattr(FakeGPU, "check_kernel", raise_error)
    with FakeGPU("cuda"):
        yield request.param


def test_failing_gpu_falls_back_to_cpu_by_default(gpu_error, capsys):
    models = [piit.load("sheep", "tra"), piit.load("sky", "sra")]
    assert [model.device for model in models] == [CPU, CPU]
    (line,) = capsys.readouterr().err.splitlines()
    assert "Using the CPU" in line and gpu_error in line


def test_failing_gpu_is_error_if_requested(gpu_error, train_commands, tmp_path):
    command = [*train_commands["sra"], "--device", "cuda", "--out", tmp_path]
    message = get_error_message(run_train, command)
    assert "cannot use" in message and gpu_error in message and "debugging" not in message


@pytest.mark.parametrize(
    "instruction_set, capabilities, expected",
    [
        ("AVX512", {"avx512_bf16": True}, True),
        ("AVX512", {"amx_bf16": True}, True),
        ("AVX512", {"avx512_bf16": False}, False),
        ("AVX2", {"avx512_bf16": True}, False),  # limited by ATEN_CPU_CAPABILITY
    ],
)
def test_bfloat16_requires_hardware_support(instruction_set, capabilities, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instruction_set)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert devices.supports_bfloat16(CPU) == expected
    assert not devices.supports_bfloat16(torch.device("mps"))


def test_bfloat16_check_uses_device_index(monkeypatch):
    gpus = [SimpleNamespace(major=9), SimpleNamespace(major=7)]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpus[device.index])
    assert devices.supports_bfloat16(torch.device("cuda:0"))
    assert not devices.supports_bfloat16(torch.device("cuda:1"))


# ---- The commands


@pytest.mark.parametrize("kind", GPUS)
@pytest.mark.parametrize("name", ["tra", "sra", "redraw"])
def test_cpu_run_resumes_on_gpu(name, kind, train_commands, tiny_runs, tmp_path):
    run_directory = shutil.copytree(tiny_runs[name], tmp_path / "run")
    with FakeGPU(kind) as gpu:
        run_train(train_commands[name], "--steps", 3, "--device", kind, "--out", run_directory)
    before = read_run_checkpoint(tiny_runs[name])
    after = read_run_checkpoint(run_directory)
    assert gpu.kernel_count > 1000
    assert after["step"] == 3 and not are_equal(after["G"], before["G"])
    assert all(weight.is_contiguous() for weight in after["G"].values())  # no channels-last


@pytest.mark.parametrize("kind", GPUS)
def test_training_after_another_model(kind, train_commands, tiny_runs, tmp_path):
    flags = ["--source", "person", "--after", tiny_runs["redraw"], "--steps", 1]
    with FakeGPU(kind) as gpu:
        run_train(train_commands["redraw"], flags, "--device", kind, "--out", tmp_path)
    assert gpu.kernel_count > 1000
    assert read_run_checkpoint(tmp_path)["fingerprint"]["after"].startswith("car to sheep")


@pytest.mark.parametrize("kind", GPUS)
@pytest.mark.parametrize("paper", [False, True])
def test_translation_matches_cpu(paper, kind, tiny_runs, tmp_path):
    flags = ["--image", STREET, "--style-from", f"sky={STREET}"]
    if paper:
        flags += ["--paper", "--thing", tiny_runs["tra"], "--stuff", f"sky={tiny_runs['sra']}"]
    piit.main(build_argv(flags, "--device", "cpu", "--plain", "--out", tmp_path / "cpu"))
    with FakeGPU(kind) as gpu:
        piit.main(build_argv(flags, "--device", kind, "--out", tmp_path / kind))
    assert gpu.kernel_count > 100
    expected = read_pixels(tmp_path / "cpu/street.png").astype(int)
    difference = np.abs(read_pixels(tmp_path / kind / "street.png") - expected)
    assert difference.mean() < 1.5 if kind == "cuda" else difference.max() == 0


# ---- Global options


@pytest.mark.parametrize(
    "plain, compiled, expected",
    [
        (False, False, ("tf32", False)),
        (True, False, ("ieee", False)),
        (False, True, ("tf32", True)),
    ],
)
def test_cudnn_options_are_set_and_restored(plain, compiled, expected):
    def get_options():
        return torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.benchmark

    with pytest.raises(KeyboardInterrupt), devices.configure_process(plain, compiled):
        assert get_options() == expected
        raise KeyboardInterrupt
    assert get_options() == ("tf32", False)


def test_training_starts_under_microsoft_store_python(train_commands, tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", Mock(side_effect=OSError("Invalid argument")))
    load_library = Mock(side_effect=TypeError("Windows needs a name"))
    monkeypatch.setattr(devices, "ctypes", SimpleNamespace(CDLL=load_library))
    monkeypatch.setattr(devices, "sys", SimpleNamespace(platform="win32"))
    run_train(train_commands["sra"], "--steps", 1, "--out", tmp_path)
    assert read_run_checkpoint(tmp_path)["step"] == 1


# ---- The emulator


def backpropagate_pooling(x):
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    F.avg_pool2d(x, 3, 2, padding=1).sum().backward()


@pytest.mark.parametrize(
    "kind, operation, message",
    [
        ("cuda", lambda x: x + torch.ones(4), "two devices"),
        ("cuda", lambda x: x.numpy(), "on the GPU"),
        ("mps", backpropagate_pooling, "175190"),
        ("mps", lambda x: x.double(), "float64"),
        ("mps", lambda x: torch.ones(4).to(x.device, non_blocking=True), "189690"),
    ],
)
def test_emulator_detects_invalid_operation(kind, operation, message):
    with FakeGPU(kind), pytest.raises(DeviceError, match=message):
        operation(torch.ones(2, 3, 4, 4, device=kind))
