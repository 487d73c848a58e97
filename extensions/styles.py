"""SRA models that are trained on skies alone, and their named styles, such as `sunset`."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

import sra
from data import resize, to_uint8
from extensions.filters import box_blur
from extensions.settings import SRASettings

MAX_CODES = 16  # style codes per named style; at most half of its images are selected
MAX_MIX_WEIGHT = 0.4  # of a second style code: an equal mix of purple and orange is brown
MAX_SKY_DETAIL = 5  # a row is sky if its mean high-pass magnitude is below this many levels


@dataclass
class SkyModel(sra.Model):
    settings: SRASettings
    named_styles: dict[str, Tensor] = field(default_factory=dict)  # from `find_named_styles`
    style_name: str | None = None  # the selected key of `named_styles`; None cycles through them


def crop_top(x: Tensor, cfg: SRASettings) -> Tensor:
    """Return the top fraction `cfg.top` of `x` (3, H, W), resized to SRA's square input."""
    return resize(x[:, : math.ceil(cfg.top * x.shape[1])], (cfg.size, cfg.size))


def add_horizon_gradient(sky: Tensor, size: int) -> Tensor:
    """Return `sky` as (3, size, size) uint8, brighter at the bottom: a flat one has no content."""
    gradient = torch.linspace(0, 255, size)[:, None]
    return torch.lerp(resize(sky, (size, size)), gradient, 1 / 3).round().byte()


def find_named_styles(model: sra.Model, examples: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the best style codes (K, 8) for each name's `examples`, (P, 3, H, W) in [-1, 1].

    A directory of sunsets also has dull images. So each code is decoded, and ranked by the distance
    to a target: the mean sky of its name, extrapolated away from the mean of all names.
    """
    gray_sky = add_horizon_gradient(torch.full((3, 1, 1), 127.0), model.settings.size)
    restyle = sra.restyler(replace(model, net_i=model.net_r), gray_sky)
    codes = {}
    decoded = {}
    for name, images in examples.items():
        codes[name] = torch.cat([sra.encode_style(model, x_r) for x_r in to_uint8(images)])
        decoded[name] = torch.stack([restyle(s_r[None]) for s_r in codes[name]]).float()
    global_mean = torch.stack([skies.mean(0) for skies in decoded.values()]).mean(0)

    for name, skies in decoded.items():
        target = 2 * skies.mean(0) - global_mean
        ranking = (skies - target).square().mean((1, 2, 3)).argsort()
        codes[name] = codes[name][ranking[: min(MAX_CODES, math.ceil(len(skies) / 2))]]
    return codes


def sample_style(model: sra.Model, seed: int) -> Tensor:
    """Return the style code (1, 8) for `seed`: a mix of two codes of one named style, if any."""
    if not isinstance(model, SkyModel) or not model.named_styles:
        return sra.random_style(seed)
    names = sorted(model.named_styles, reverse=True)  # in weights/sky.pt: sunset, storm, blue
    codes = model.named_styles[model.style_name or names[seed % len(names)]]
    generator = torch.Generator().manual_seed(seed)
    first_index = (seed if model.style_name else seed // len(names)) % len(codes)
    second_index = torch.randint(len(codes), (), generator=generator)
    weight = MAX_MIX_WEIGHT * torch.rand((), generator=generator)
    return torch.lerp(codes[first_index], codes[second_index], weight)[None]


def encode_reference_style(model: sra.Model, reference: Tensor) -> Tensor:
    """Return E_r^s(`reference`). A `SkyModel` encodes its top, and the smooth rows below that."""
    if isinstance(model, SkyModel):
        thumbnail = resize(reference, (model.settings.size, model.settings.size)).float()
        row_detail = (thumbnail - box_blur(thumbnail, 1)).abs().mean((0, 2))
        sky_fraction = float((row_detail < MAX_SKY_DETAIL).cumprod(0).float().mean())
        cfg = replace(model.settings, top=max(model.settings.top, sky_fraction))
        reference = crop_top(reference, cfg)
    return sra.encode_style(model, reference)
