"""Image filters on (C, H, W) float tensors. A `radius` selects a square of 2 radius + 1 pixels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def apply_ramp(x: Tensor, zero: float, one: float) -> Tensor:
    """Return the linear map of `x` that takes `zero` to 0 and `one` to 1, clamped to [0, 1]."""
    return ((x - zero) / (one - zero)).clamp_(0, 1)


def box_blur(x: Tensor, radius: int) -> Tensor:
    """Return the mean of `x` within `radius` of each pixel."""
    kernel_size = 2 * radius + 1
    x = F.pad(x, 4 * [radius], mode="replicate")
    return x.unfold(1, kernel_size, 1).mean(3).unfold(2, kernel_size, 1).mean(3)


def dilate(x: Tensor, radius: int = 1) -> Tensor:
    """Return the morphological dilation of `x`: the maximum within `radius` of each pixel."""
    for _ in range(radius):
        x = F.pad(x, (1, 1, 1, 1), value=-math.inf)
        x = x[:, :-2].maximum(x[:, 1:-1]).maximum(x[:, 2:])
        x = x[:, :, :-2].maximum(x[:, :, 1:-1]).maximum(x[:, :, 2:])
    return x


def erode(x: Tensor, radius: int = 1) -> Tensor:
    """Return the morphological erosion of `x`: the minimum within `radius` of each pixel."""
    return -dilate(-x, radius)


def fill_unknown(x: Tensor, known: Tensor, horizontal_levels: int = 2) -> Tensor:
    """Return `x`, filled by push-pull interpolation where the mask `known` (1, H, W) is 0.

    The pyramid's first `horizontal_levels` halve only the width, to extend a curb or the horizon.
    """
    if known.min() >= 1 or known.numel() == 1:
        return x
    stride = (1 if horizontal_levels > 0 else 2, 2)
    weight = F.avg_pool2d(known, stride, ceil_mode=True)
    coarse = F.avg_pool2d(x * known, stride, ceil_mode=True) / weight.clamp(min=1e-6)
    coarse = fill_unknown(coarse, (2 * weight).clamp(max=1), horizontal_levels - 1)
    return torch.lerp(F.interpolate(coarse[None], x.shape[1:], mode="bilinear")[0], x, known)
