"""Our own objective, `--preset redraw`: G generates a sheep on a crop with the car inpainted.

It is also the worked example of extending the method. The networks and the step are the paper's;
this file wraps G, and passes `tra.step` one more loss.

- Real sheep are composited on the same inpainted crops, so D cannot use the background.
- In place of the car's mask, G receives a latent code that selects the appearance of the sheep.
- The first half of each batch has the codes of real sheep, and G must reconstruct those. That
  converges much faster than the adversarial loss alone. The second half has random codes.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

import tra
from data import Photos
from extensions.crops import CropModel, blend_images
from extensions.settings import TRASettings


@dataclass
class RedrawModel(CropModel):
    latent_codes: Tensor | None  # (K, code) of training instances; None in checkpoint format 1


# ---- Latent codes

FEATURE_SIZE = 16  # PCA is applied to instances at this resolution
NOISE_SIZE = 32  # the resolution of the noise patterns that carry a code into G
KEPT_FRACTION = 0.5  # of the real instances, whose codes are kept for inference


class PCAEncoder:
    """Maps an instance to its first `code_length` principal components, whitened."""

    def __init__(self, all_instances: Photos, code_length: int) -> None:
        features = self.extract_features(all_instances)
        self.mean = features.mean(0)
        _, singular_values, axes = torch.linalg.svd(features - self.mean, full_matrices=False)
        axes = axes / singular_values[:, None].clamp(min=1e-2)
        self.projection = F.pad(axes.T, (0, code_length - len(axes)))  # truncates or zero-pads

        # Inference uses the instances nearest to the mean: a distant black or spotted sheep
        # looks like a dog or a cow. Only the direction of a code matters.
        distance_to_mean = (features - self.mean).norm(dim=1)
        nearest = distance_to_mean.argsort(stable=True)[: math.ceil(KEPT_FRACTION * len(features))]
        self.latent_codes = F.normalize(self(all_instances)[nearest], dim=1)

    @staticmethod
    def extract_features(batch: Photos) -> Tensor:
        masked_images = (batch.x + 1) * (batch.masks + 1) / 2
        channels = torch.cat([masked_images, batch.masks], 1)
        return F.adaptive_avg_pool2d(channels, FEATURE_SIZE).flatten(1)

    def __call__(self, batch: Photos) -> Tensor:
        return (self.extract_features(batch) - self.mean) @ self.projection


@cache
def build_noise_patterns(count: int, size: int) -> Tensor:
    """Return (count, size, size) noise. NumPy guarantees the same RandomState on every machine."""
    noise = np.random.RandomState(0).randn(1, count, NOISE_SIZE, NOISE_SIZE)
    return F.interpolate(torch.from_numpy(noise).float(), size)[0]


def render_latent_codes(codes: Tensor, size: int) -> Tensor:
    """Return (P, 1, size, size): sums of fixed noise patterns, weighted by `codes` (P, length).

    A constant image could not carry a code, because instance norm would remove its value.
    """
    weights = F.pad(F.normalize(codes, dim=1), (1, 0), value=1)  # pattern 0 always has weight 1
    patterns = build_noise_patterns(weights.shape[1], size)
    return torch.einsum("pk,khw->phw", weights, patterns)[:, None]


def replace_masks_with_codes(batch: Photos, real_codes: Tensor, rng: np.random.Generator) -> Photos:
    """Return `batch` with codes as its masks: `real_codes` in the first half, then random codes."""
    half = len(real_codes) // 2
    random_codes = torch.from_numpy(rng.normal(size=real_codes[half:].shape)).float()
    codes = torch.cat([real_codes[:half], random_codes])
    return batch._replace(masks=render_latent_codes(codes, batch.x.shape[3]))


# ---- One training step

MASK_WEIGHT = 0.5  # of the mask error in the redraw loss; the image error has weight 1


class MaskedGenerator(nn.Module):
    """Wraps a generator, so that it changes the image only inside the mask that it generates."""

    def __init__(self, generator: nn.Module) -> None:
        super().__init__()
        self.generator = generator

    def forward(self, x: Tensor, a: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        y, b = self.generator(x, a, present)
        return blend_images(x, y, b), b


def compute_redraw_loss(fake: Photos, real: Photos) -> Tensor:
    """Return the L1 distance between the first halves of `fake` and `real`."""
    half = len(fake.x) // 2
    image_error = F.l1_loss(fake.x[:half], real.x[:half])
    mask_error = F.l1_loss(fake.masks[:half], real.masks[:half])
    return image_error + MASK_WEIGHT * mask_error


def step(
    G: nn.ModuleDict,
    D: nn.ModuleDict,
    optimizer_G: Optimizer,
    optimizer_D: Optimizer,
    history: dict[str, tra.History],
    batch: dict[str, Photos],
    cfg: TRASettings,
    augment: tra.Augmentation,
) -> tra.Losses:
    """Call `tra.step` with the masked G and the redraw loss. With no D_i, it trains i to r only."""

    def compute_losses(*arguments: Any) -> tuple[tra.Losses, Photos]:
        losses, fake = tra.compute_generator_losses(*arguments)
        if cfg.code:
            losses["redraw"] = compute_redraw_loss(fake, batch["r"])
        return losses, fake

    # No loss of this objective calls G_i, so an empty module takes its slot.
    G = nn.ModuleDict({"r": MaskedGenerator(G["r"]), "i": nn.Module()})
    return tra.step(G, D, optimizer_G, optimizer_D, history, batch, cfg, augment, compute_losses)
