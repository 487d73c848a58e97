"""Compare a real GPU with the CPU. These tests are skipped if there is none."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import CPU, ROOT, build_argv, read_pixels, run_train
from gradients import (
    SHIPPED_MODELS,
    assert_steps_close,
    get_narrow_preset,
    make_batches,
    read_shipped_model,
    record_steps,
)

import piit
from extensions.settings import PRESETS
from runtime import devices
from train import Trainer

IS_AVAILABLE = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
GPUS = [name for name, is_available in IS_AVAILABLE.items() if is_available]
ALL_PRESETS = [(kind, name) for kind, presets in PRESETS.items() for name in presets]

pytestmark = pytest.mark.skipif(not GPUS, reason="no GPU")


@pytest.fixture(params=GPUS)
def gpu(request):
    return torch.device(request.param)


@pytest.fixture
def float32(monkeypatch):
    """Disable bfloat16, and the TF32 that cuDNN uses for float32 by default."""
    monkeypatch.setattr(devices, "supports_bfloat16", lambda device: False)
    with devices.configure_process(plain=True):
        yield


@pytest.mark.parametrize("kind, preset", ALL_PRESETS)
def test_float32_gradients_match_cpu(kind, preset, gpu, synthetic_root, float32):
    cfg = get_narrow_preset(kind, preset)
    batches = make_batches(cfg, synthetic_root, 1)
    expected = record_steps(cfg, batches, CPU, plain=True)
    for plain in (True, False):
        assert_steps_close(record_steps(cfg, batches, gpu, plain=plain), expected)


@pytest.mark.parametrize("kind, name", SHIPPED_MODELS)
def test_bfloat16_gradients_match_cpu_on_trained_weights(kind, name, gpu, synthetic_root):
    cfg, weights = read_shipped_model(kind, name)
    batches = make_batches(cfg, synthetic_root, 1)
    expected = record_steps(cfg, batches, CPU, weights, plain=True)
    assert_steps_close(record_steps(cfg, batches, gpu, weights), expected, bfloat16=True)


@pytest.mark.skipif(not IS_AVAILABLE["cuda"], reason="--compile has no effect on MPS")
@pytest.mark.parametrize("kind", ["tra", "sra"])
def test_compiled_gradients_match_cpu(kind, synthetic_root, float32):
    """A CUDA graph is warmed up, recorded and then replayed, so this takes several steps."""
    pytest.importorskip("triton")
    cfg = replace(PRESETS[kind]["demo"], blocks=1)
    if kind == "tra":
        cfg = replace(cfg, instances=2, per_round=1, history=2)
    batches = 3 * make_batches(cfg, synthetic_root, 3)
    expected = record_steps(cfg, batches, CPU, plain=True)
    assert_steps_close(record_steps(cfg, batches, torch.device("cuda"), compiled=True), expected)


def flatten_weights(trainer):
    parameters = [*trainer.G.parameters(), *trainer.D.parameters()]
    return torch.cat([parameter.detach().flatten() for parameter in parameters])


def test_non_finite_step_is_skipped(gpu, synthetic_root):
    cfg = PRESETS["sra"]["demo"]
    trainer = Trainer(cfg, gpu)
    *batches, last_batch = make_batches(cfg, synthetic_root, 4)
    for batch in batches:
        assert trainer.train_step(batch)["skipped"] == 0
    weights = flatten_weights(trainer)
    nan_batch = {domain: x * torch.nan for domain, x in last_batch.items()}
    assert trainer.train_step(nan_batch)["skipped"] == 2
    assert torch.equal(flatten_weights(trainer), weights)
    assert trainer.train_step(last_batch)["skipped"] == 0
    assert not torch.equal(flatten_weights(trainer), weights)


@pytest.mark.parametrize("name", ["tra", "sra", "redraw"])
def test_run_resumes_across_devices(name, gpu, train_commands, tmp_path):
    for steps, device in ((8, gpu), (10, CPU), (18, gpu)):
        run_train(train_commands[name], "--steps", steps, "--device", device, "--out", tmp_path)
    log = np.genfromtxt(tmp_path / "log.csv", delimiter=",", names=True)
    assert log["step"].tolist() == list(range(1, 19))
    assert not log["skipped"].any()


@pytest.mark.parametrize("flags", [[], ["--paper"]])
def test_translation_matches_cpu(flags, gpu, tmp_path):
    image_path = ROOT / "examples/street.png"
    results = []
    for name, options in (("cpu", ["--device", "cpu", "--plain"]), ("gpu", ["--device", gpu])):
        piit.main(build_argv("--image", image_path, flags, options, "--out", tmp_path / name))
        results.append(read_pixels(tmp_path / name / "street.png").astype(int))
    assert np.abs(results[0] - results[1]).mean() < 1.5
    assert np.abs(results[1] - read_pixels(image_path)).mean() > 5
