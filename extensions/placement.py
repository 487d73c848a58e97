"""Our way to apply TRA: at full resolution, with the rest of the image unchanged.

Each source is inpainted. G generates an instance in a crop, which is then relit and pasted.
"""

import math
from dataclasses import replace
from itertools import cycle, product

import torch
import torch.nn.functional as F
from torch import Tensor

import data
import tra
from data import Box, Segment, box_to_slices, build_union_mask, get_full_box, get_size, resize
from extensions import crops, inpainting
from extensions.crops import CropModel, paste_in_place
from extensions.filters import box_blur
from extensions.inpainting import VEHICLE, clip_segment, inpaint_segment, match_name
from extensions.redraw import RedrawModel, render_latent_codes


def replace_instances(
    model: tra.Model, x: Tensor, segments: list[Segment], seed: int = 0
) -> tuple[Tensor, list[Segment]]:
    """Return the translated `x` and its visible segments, for `panoptic.translate_things`."""
    sources = data.instances(segments, model.source)
    layers = inpainting.split_layers(sources, segments)
    regions = inpainting.build_regions(layers, x)
    y = inpainting.inpaint_image(x, regions, layers)
    if isinstance(model, CropModel):
        generated = paste_instances(model, x, y, layers, seed)
    else:  # G has placed and lit its instances. Only they are pasted, so the road keeps its color.
        output, generated = tra.translate(model, x, sources)
        for instance in generated:
            paste_in_place(y, instance.box, output[box_to_slices(instance.box)], instance.mask)
    inpainting.restore_occluders(y, x, layers)

    foreground = list(layers.occluders)
    for instance in reversed(generated):  # near to far
        foreground += clip_segment(instance, foreground, get_full_box(x))
    background = []
    for stuff in layers.background:
        background += clip_segment(inpaint_segment(stuff, regions, x), foreground, get_full_box(x))
    return y, background + foreground


def paste_instances(
    model: CropModel, x: Tensor, y: Tensor, layers: inpainting.Layers, seed: int
) -> list[Segment]:
    """Paste one instance per source into `y`, the inpainted `x`. Return them, from far to near."""
    sources = data.instances(layers.removed, model.source)
    input_image = y.clone() if isinstance(model, RedrawModel) else x  # as in training
    thumbnail = resize(x, THUMBNAIL_SIZE).float()
    free = Segment("free", get_full_box(x), ~build_union_mask(layers.occluders, get_full_box(x)))
    # With the size in the seed, a video's frames share their codes, and most other images do not.
    codes = sample_latent_codes(model, len(sources), seed + sum(get_size(x)))
    generated = []
    for source, code in sorted(zip(sources, cycle(codes)), key=lambda pair: pair[0].box[3]):
        crop, b = generate_crop(model, input_image, source, code)
        crop, black = relight_crop(crop, source, x, thumbnail)
        box = avoid_occlusion(get_target_box(model, source), source.box[3], b, free)
        size = box[2] - box[0], box[3] - box[1]
        sharpness = max(1, size[0] / b.shape[2] / 3)  # limits the blur of a large instance's edge
        B = resize(b, size, "bicubic")[0].mul_(sharpness / 2).add_(0.5).clamp_(0, 1)  # of Eq. 5
        for instance in Segment.of(model.target, B > 0.5, *box[:2], generated=True):
            cast_shadow(y, instance, black)
            generated.append(instance)
        paste_in_place(y, box, resize(crop, size, "bicubic"), B)
    return generated


def sample_latent_codes(model: CropModel, count: int, seed: int) -> Tensor:
    """Return the latent codes of the real instances, shuffled, or else `count` random codes.

    Between the real codes, G mixes several instances and blurs their faces.
    """
    generator = torch.Generator().manual_seed(seed)
    if not isinstance(model, RedrawModel):
        return torch.zeros(count, 0)
    if model.latent_codes is None:
        return torch.randn(count, model.settings.code, generator=generator)
    return model.latent_codes[torch.randperm(len(model.latent_codes), generator=generator)]


def generate_crop(
    model: CropModel, x: Tensor, source: Segment, code: Tensor
) -> tuple[Tensor, Tensor]:
    """Return G's image (3, h, w) and mask (1, h, w), in [-1, 1], oriented like `source`."""
    batch = data.Photos.of([crops.crop_instance(x, source, model.settings)])
    if len(code):
        batch = batch._replace(masks=render_latent_codes(code[None], model.settings.size))
    y, b, _ = tra.generate_instances(model, batch)
    # G generates the higher end on the left. That is an animal's head, but a vehicle's rear.
    is_higher_on_right = crops.is_facing_right(source)
    if match_name(VEHICLE, source.name) != match_name(VEHICLE, model.target):
        is_higher_on_right = not is_higher_on_right  # so that both have their front on one side
    if is_higher_on_right:
        return y[0].flip(2), b[0].flip(2)
    return y[0], b[0]


# ---- Relighting. G generates in daylight. Its black and white are mapped to those of the image.

THUMBNAIL_SIZE = 32, 32  # of the illumination estimate: lamps and specular highlights average out
EXTREME_COUNT = 16  # the black and white points are means of this many values of a thumbnail
MAX_WHITE_RATIO = 4  # of white to the local mean; a brighter pixel is a light source
MIN_WHITE = 16  # of 255, so that an instance is visible in a black image
MAX_BLACK_RATIO = 0.65  # of black to white, so that an instance is visible in a uniform image
NEUTRAL_RATIO = 0.92  # a channel with this fraction of the strongest one indicates no color cast
MIN_CHROMA = 0.02  # the mean distance from gray that even a desaturated color image has


def get_black_and_white(thumbnail: Tensor) -> Tensor:
    """Return the black point and the white point of each channel, (2, 3, 1, 1)."""
    values = thumbnail.flatten(1).sort().values
    extremes = torch.stack([values[:, :EXTREME_COUNT], values[:, -EXTREME_COUNT:]])
    return extremes.mean(2)[..., None, None]


def relight_crop(
    crop: Tensor, source: Segment, x: Tensor, thumbnail: Tensor
) -> tuple[Tensor, Tensor]:
    """Return G's `crop` as uint8 in the illumination of `source`, and the black point (3, 1, 1).

    `thumbnail` is `x` at THUMBNAIL_SIZE, as floats in 0..255.
    """
    local_box = inpainting.expand_box(source.box, max(source.mask.shape), x)
    local = resize(x[box_to_slices(local_box)], THUMBNAIL_SIZE).float()
    # The local estimate captures shade, but only the global one is likely to see black and white.
    black, white = (get_black_and_white(local) + get_black_and_white(thumbnail)) / 2
    mean = local.mean((1, 2), keepdim=True)
    level = min(float(white.max()), float((black + MAX_WHITE_RATIO * (mean - black)).max()))
    level = max(level, min(float(black.min()) / MAX_BLACK_RATIO, 255), MIN_WHITE)

    # Two estimates of the light's color. A blue sky misleads white patch, and a lawn gray world.
    estimates = torch.stack([white, mean]).clamp(min=1)
    light_color = (estimates / estimates.amax(1, keepdim=True)).amax(0)  # the cast that both find
    white = level * (light_color / NEUTRAL_RATIO).clamp(max=1)
    black = white * (black / white).min().clamp(max=MAX_BLACK_RATIO)  # haze has the light's color

    balanced = (thumbnail - black) / (white - black)
    saturation = min(float((balanced - balanced.mean(0)).abs().mean() / MIN_CHROMA), 1)
    crop = torch.lerp(crop.mean(0), crop, saturation)  # gray in a grayscale image
    return torch.lerp(black, white, (crop + 1) / 2).round().clamp(0, 255).byte(), black


# ---- Placement

ASPECT_TOLERANCE = 1.25  # the aspect ratio stays within this factor of the target class's median
MAX_STRETCH = 2.5  # so that a thin strip of a car's roof does not become a tall instance
SCALES = 1, 0.85, 0.7, 0.55  # the candidate scales for avoiding an occlusion
SHRINK_COST = 0.3  # a scale of 0 costs as much as an occlusion of this fraction
SHADOW_RADIUS = 0.18  # as a fraction of the instance's height
SHADOW_OPACITY = 0.6  # at the shadow's center


def get_target_box(model: CropModel, source: Segment) -> Box:
    """Return the crop box that gives the new instance the area and bottom edge of `source`."""
    left, top, right, bottom = source.box
    source_aspect = crops.get_aspect_ratio(source)
    aspect = max(source_aspect, model.aspect / ASPECT_TOLERANCE)
    aspect = min(aspect, model.aspect * ASPECT_TOLERANCE)
    stretch = min(max(math.sqrt(aspect / source_aspect), 1 / MAX_STRETCH), MAX_STRETCH)
    center = (left + right) / 2
    half_width = max(stretch * (right - left) / 2, 1)
    height = max((bottom - top) / stretch, 1)
    box = center - half_width, bottom - height, center + half_width, bottom
    crop_aspect = model.settings.crop_aspect * aspect / model.aspect  # stretched like its instance
    return crops.get_crop_box(box, replace(model.settings, crop_aspect=crop_aspect))


def avoid_occlusion(box: Box, ground_row: int, b: Tensor, free: Segment) -> Box:
    """Return a box within `box`, scaled about `ground_row`, that puts most of `b` inside `free`.

    Labeled things are never overwritten, so a bus behind a car would cut off its sheep's head.
    """
    if build_union_mask([free], box).all():
        return box
    left, top, right, bottom = box
    weights = (b > 0) * torch.linspace(1, 0, b.shape[1])[:, None]  # the head matters, not the feet
    weights /= weights.sum().clamp(min=1)
    costs = {}
    for scale, alignment in product(SCALES, (0.5, 0, 1)):
        width = math.ceil(scale * (right - left))
        new_left = left + round(alignment * (right - left - width))
        new_top = ground_row - math.ceil(scale * (ground_row - top))
        new_bottom = ground_row + round(scale * (bottom - ground_row))
        new_box = new_left, new_top, new_left + width, new_bottom
        occluded = 1 - inpainting.build_coarse_mask([free], new_box, get_size(b), 0)
        costs[new_box] = float((weights * occluded).sum()) + SHRINK_COST * (1 - scale)
    return min(costs, key=costs.__getitem__)


def cast_shadow(y: Tensor, instance: Segment, black: Tensor) -> None:
    """Blend `y` toward `black` under `instance`: a contact shadow suits any position of the sun."""
    left, _, right, bottom = instance.box
    radius = math.ceil(SHADOW_RADIUS * len(instance.mask))
    column_areas = instance.mask.count_nonzero(0)
    horizontal = F.pad((column_areas / column_areas.max()).sqrt(), (radius, radius))
    vertical = torch.hann_window(2 * radius)[:, None]
    B = SHADOW_OPACITY * vertical * box_blur(horizontal[None, None], radius // 2)[0]
    center_row = bottom - radius // 3  # only the nearest foot reaches the bottom row
    box = left - radius, center_row - radius, right + radius, center_row + radius
    paste_in_place(y, box, black.expand(3, *B.shape), B)
