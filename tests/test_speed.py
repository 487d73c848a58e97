"""Autocast, channels-last and torch.compile change only the rounding, and run every layer."""

import os
import platform
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from conftest import CPU, ROOT, are_equal, get_error_message, read_run_checkpoint, run_train
from gradients import (
    SHIPPED_MODELS,
    assert_steps_close,
    get_narrow_preset,
    make_batches,
    read_shipped_model,
    record_steps,
)

import models
import piit
from extensions.settings import PRESETS
from runtime import devices
from train import Trainer

TINY_SETTINGS = {
    "tra": replace(PRESETS["tra"]["demo"], size=24, depth=1, d_depth=2, blocks=1, instances=1),
    "sra": replace(PRESETS["sra"]["demo"], size=16, scales=1, width=2),
}


def set_bfloat16(monkeypatch, enabled):
    monkeypatch.setattr(devices, "supports_bfloat16", lambda device: enabled)


# ---- Autocast and channels-last


@pytest.mark.parametrize(
    "kind, preset",
    [("tra", "demo"), ("sra", "demo"), ("tra", "redraw"), ("tra", "paper"), ("sra", "paper")],
)
def test_float32_step_matches_plain_step(kind, preset, synthetic_root, monkeypatch):
    set_bfloat16(monkeypatch, False)
    cfg = replace(get_narrow_preset(kind, preset), batch=2)
    batches = make_batches(cfg, synthetic_root, 1)
    assert_steps_close(record_steps(cfg, batches, CPU), record_steps(cfg, batches, CPU, plain=True))


@pytest.mark.parametrize("kind, name", SHIPPED_MODELS)
def test_bfloat16_step_matches_plain_step(kind, name, synthetic_root, monkeypatch):
    """The weights are trained: an untrained generator amplifies any rounding of its input."""
    if not devices.supports_bfloat16(CPU) and not os.environ.get("SLOW_TESTS"):
        pytest.skip("emulated bfloat16 takes minutes; set SLOW_TESTS=1")
    set_bfloat16(monkeypatch, True)
    cfg, weights = read_shipped_model(kind, name)
    batches = make_batches(cfg, synthetic_root, 1)
    expected = record_steps(cfg, batches, CPU, weights, plain=True)
    assert_steps_close(record_steps(cfg, batches, CPU, weights), expected, bfloat16=True)


@pytest.mark.parametrize("plain", [True, False])
@pytest.mark.parametrize(
    "kind, layer_class",
    [
        ("tra", models.SpectralConv),
        ("tra", models.Upsample),
        ("tra", models.InstanceNorm),
        ("sra", models.Upsample),
        ("sra", models.ResidualBlock),
    ],
)
def test_training_calls_forward_of_layer(kind, layer_class, plain, synthetic_root, monkeypatch):
    """The layer is patched after the trainer is built, as a breakpoint would be set."""
    set_bfloat16(monkeypatch, True)
    cfg = TINY_SETTINGS[kind]
    trainer = Trainer(cfg, CPU, plain)
    output_dtypes = set()

    def record_dtype(*arguments, forward=layer_class.forward):
        output = forward(*arguments)
        output_dtypes.add(output.dtype)
        return output

    monkeypatch.setattr(layer_class, "forward", record_dtype)
    assert trainer.train_step(make_batches(cfg, synthetic_root, 1)[0])["skipped"] == 0
    assert output_dtypes == {torch.float32 if plain else torch.bfloat16}


@pytest.mark.parametrize("plain", [True, False])
def test_loaded_model_uses_autocast_unless_plain(plain, tiny_runs, monkeypatch):
    set_bfloat16(monkeypatch, True)
    model = piit.load(tiny_runs["sra"], "sra", device="cpu", plain=plain)
    c = model.net_i.content(torch.randn(1, 3, 16, 16))
    assert c.dtype == torch.float32 and c.is_contiguous()
    assert torch.equal(c, c.bfloat16().float()) != plain


def test_added_loss_can_use_layers_of_wrapped_network(monkeypatch):
    set_bfloat16(monkeypatch, False)
    autoencoder = models.Autoencoder(2, 1, 3)
    x = torch.randn(2, 3, 16, 16)
    expected = autoencoder.content[:2](x), autoencoder.mlp(autoencoder.style(x))
    wrapper = devices.accelerate_network(autoencoder, CPU)
    actual = wrapper.content[:2](x), wrapper.mlp(wrapper.style(x))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert set(wrapper.parameters()) == set(autoencoder.parameters())


class NestedOutput(NamedTuple):
    features: dict[str, torch.Tensor]
    name: str


def test_nested_outputs_of_edited_network_are_float32(monkeypatch):
    class Network(torch.nn.Conv2d):
        def forward(self, x):
            return NestedOutput({"last": super().forward(x)}, "conv")

    set_bfloat16(monkeypatch, True)
    output = devices.accelerate_network(Network(3, 2, 1), CPU)(torch.randn(1, 3, 4, 4))
    features = output.features["last"]
    assert output.name == "conv" and features.dtype == torch.float32
    assert torch.equal(features, features.bfloat16().float())


# ---- torch.compile


@pytest.fixture
def reset_compiler():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    yield
    torch.compiler.reset()


def use_backend(monkeypatch, backend):
    def compile_network(network, options, compile_function=torch.compile, **keywords):
        return compile_function(network, backend=backend, **keywords)

    monkeypatch.setattr(torch, "compile", compile_network)


is_slow = pytest.mark.skipif(
    not os.environ.get("SLOW_TESTS"), reason="takes minutes and needs g++; set SLOW_TESTS=1"
)


@pytest.mark.parametrize("kind", ["tra", "sra"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=is_slow)])
def test_compiled_step_matches_plain_step(
    backend, kind, reset_compiler, synthetic_root, monkeypatch
):
    """`aot_eager` traces the same forward and backward graphs, and generates no C++."""
    set_bfloat16(monkeypatch, False)
    if backend != "inductor":
        use_backend(monkeypatch, backend)
    cfg = TINY_SETTINGS[kind]
    batches = make_batches(cfg, synthetic_root, 1)
    expected = record_steps(cfg, batches, CPU, plain=True)
    assert_steps_close(record_steps(cfg, batches, CPU, compiled=True), expected)
    assert torch._dynamo.utils.counters["aot_autograd"]["ok"] >= 3  # G, and D in both updates


@pytest.mark.parametrize("kind, expected_mode", [("tra", None), ("sra", "reduce-overhead")])
def test_only_sra_uses_cuda_graphs(kind, expected_mode):
    cfg = TINY_SETTINGS[kind]
    for network in (cfg.generator(), cfg.discriminator()):
        options = devices.get_compile_options(network, torch.device("cuda"))
        assert options.get("mode") == expected_mode
        assert "mode" not in devices.get_compile_options(network, CPU)


@pytest.mark.parametrize("failing_pass", ["forward", "backward"])
def test_compiler_failure_is_reported_in_one_line(
    failing_pass, reset_compiler, train_commands, tiny_runs, tmp_path, monkeypatch
):
    from torch._dynamo.backends.common import aot_autograd

    def raise_error(*_):
        raise RuntimeError("Cannot find a working triton installation\nand further lines")

    forward_compiler = raise_error if failing_pass == "forward" else lambda graph, _: graph.forward
    use_backend(monkeypatch, aot_autograd(fw_compiler=forward_compiler, bw_compiler=raise_error))
    run_directory = shutil.copytree(tiny_runs["redraw"], tmp_path / "run")
    command = [*train_commands["redraw"], "--compile", "--steps", 3, "--out", run_directory]
    message = get_error_message(run_train, command)
    assert "--compile failed" in message and "triton" in message
    assert are_equal(read_run_checkpoint(run_directory), read_run_checkpoint(tiny_runs["redraw"]))


def test_other_errors_are_not_attributed_to_compiler():
    with pytest.raises(RuntimeError, match="size of tensor"), devices.report_compiler_errors():
        torch.ones(2) + torch.ones(3)


# ---- Prefetching and the benchmark


def test_prefetching_preserves_order():
    def get_batch(step):
        time.sleep(0.002 * (step % 3))  # so that the threads finish out of order
        return step

    steps = range(3, 40)
    assert list(devices.iterate_batches(get_batch, steps, prefetch=True)) == list(steps)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="no AVX2, or Windows has no `resource`")
def test_benchmark_runs_case_limited_to_avx2():
    command = [sys.executable, ROOT / "tools/bench.py", "--only=sra-demo", "--avx2", "--device=cpu"]
    output = subprocess.check_output(command, text=True)
    assert re.match(r"sra-demo +[\d.]+ s +[\d.]+ GB  on cpu in float32", output)
