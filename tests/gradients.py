"""Helpers that compare the losses and gradients of a training step between two configurations."""

from dataclasses import replace

import pytest
import torch

from extensions.settings import PRESETS
from readers.matching import find_dataset
from runtime import checkpoints, config
from train import FiniteGradientAdam, Trainer
from training.datasets import build_sra_data, build_tra_data

SHIPPED_MODELS = [("tra", "instagan"), ("sra", "munit")]


def get_narrow_preset(kind, preset):
    """Return the preset's settings. Those of `paper` are reduced, to run in seconds on a CPU."""
    cfg = PRESETS[kind][preset]
    if preset == "paper":
        return replace(cfg, width=8, d_width=4, blocks=2, size=68 if kind == "tra" else 64)
    return cfg


def read_shipped_model(kind, name):
    """Return the settings, with batch size 1, and the generator weights of a shipped model."""
    checkpoint = checkpoints.read_checkpoint(checkpoints.find_checkpoint(name), kind)
    return replace(config.load_saved_config(checkpoint), batch=1), checkpoint["generators"]


def make_batches(cfg, root, count):
    """Return batches with pixel noise: on constant regions, instance norm amplifies rounding."""
    if cfg.kind == "sra":
        training_data = build_sra_data(cfg, root / "day", root / "dusk")
    else:
        dataset = find_dataset(root, None)
        training_data = build_tra_data(cfg, ("car", dataset), ("sheep", dataset))
    torch.manual_seed(0)
    batches = [training_data.get_batch(step) for step in range(count)]
    for batch in batches:
        for samples in batch.values():
            x = samples if cfg.kind == "sra" else samples.x
            x += 0.1 * torch.randn(x.shape)
    return batches


def record_steps(cfg, batches, device, weights=None, **trainer_options):
    """Return the losses of each step and the gradient of each update. No weight is updated."""
    gradients = []

    def record_gradient(optimizer):
        parameters = optimizer.param_groups[0]["params"]
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        gradients.append(torch.cat([part.flatten() for part in parts]).cpu().double())

    def sample_on_cpu(*shape, device="cpu", sample=torch.randn, **options):
        return sample(*shape, **options).to(device)

    trainer = Trainer(cfg, device, **trainer_options)
    if weights:
        trainer.G.load_state_dict(weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FiniteGradientAdam, "step", record_gradient)
        patch.setattr(torch, "randn", sample_on_cpu)  # a GPU has a different random generator
        return [trainer.train_step(batch) for batch in batches], gradients


def assert_steps_close(actual, expected, bfloat16=False):
    tolerance, min_cosine, norm_tolerance = (0.05, 0.8, 0.1) if bfloat16 else (1e-3, 0.999, 0.01)
    actual_losses, actual_gradients = actual
    expected_losses, expected_gradients = expected
    pairs = list(zip(actual_gradients, expected_gradients, strict=True))
    cosines = [float(torch.cosine_similarity(first, second, 0)) for first, second in pairs]
    norm_ratios = [float(first.norm() / second.norm()) for first, second in pairs]
    print(f"cosines {[round(cosine, 4) for cosine in cosines]}")
    assert len(pairs) >= 2 and min(cosines) > min_cosine
    assert norm_ratios == pytest.approx([1] * len(pairs), abs=norm_tolerance)
    torch.testing.assert_close(actual_losses, expected_losses, rtol=tolerance, atol=1e-3)
