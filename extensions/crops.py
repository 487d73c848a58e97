"""Instance crops: TRA trains on one crop per instance, flipped so that the instance faces left.

On full images, InstaGAN must also learn the position, scale and orientation of sheep. On crops,
only their shape and texture are left, and a small car has as many pixels as a large one.
The objective is still the paper's.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import data
import tra
from data import Box, Photos, Sample, Segment, box_to_slices, get_size, resize, to_uint8
from extensions.filters import box_blur, dilate, fill_unknown
from extensions.settings import TRASettings
from panoptic import paste_region


@dataclass
class CropModel(tra.Model):
    """A generator that was trained on instance crops."""

    settings: TRASettings
    aspect: float  # the median width / height of the target class


# ---- Cropping and pasting


def get_aspect_ratio(instance: Segment) -> float:
    height, width = instance.mask.shape
    return width / height


def get_top_third(instance: Segment) -> Tensor:
    """Return the top third of the rows of the mask, which contains an animal's head."""
    return instance.mask[: len(instance.mask) // 3 + 1]


def is_facing_right(instance: Segment) -> bool:
    """Return whether the centroid of the mask's top third, an animal's head, is right of center."""
    top_rows = get_top_third(instance).numpy()
    column_offsets = np.linspace(-1, 1, top_rows.shape[1])
    return bool(top_rows.sum(0) @ column_offsets > 0)


def get_crop_box(box: Sequence[float], cfg: TRASettings) -> Box:
    """Return the crop box for the bounding box `box`. It may extend beyond the image.

    With `cfg.crop_aspect`, the box is first expanded upward and sideways to that aspect ratio.
    """
    left, top, right, bottom = box
    if cfg.crop_aspect:
        center = (left + right) / 2
        width = max(right - left, cfg.crop_aspect * (bottom - top))
        left = center - width / 2
        right = center + width / 2
        top = bottom - width / cfg.crop_aspect
    dx = cfg.crop_margin * (right - left)
    dy = cfg.crop_margin * (bottom - top)
    return round(left - dx), round(top - dy), round(right + dx), round(bottom + dy)


def crop_instance(x: Tensor, instance: Segment, cfg: TRASettings) -> Sample:
    """Return the crop of `x` around `instance`: replicate-padded, at `cfg.size`, facing left."""
    crop_box = get_crop_box(instance.box, cfg)
    left, top, right, bottom = crop_box
    width, height = get_size(x)
    crop = F.pad(x, (-left, right - width, -top, bottom - height), "replicate")
    mask = data.build_union_mask([instance], crop_box)
    sample = data.squash(crop, Segment.of(instance.name, mask), cfg.size)
    return sample.flip_horizontally() if is_facing_right(instance) else sample


def paste_in_place(x: Tensor, box: Box, patch: Tensor, B: Tensor) -> None:
    """Apply Eq. 5 to `x` in place. `patch` and `B` cover `box`, which may extend beyond x."""
    if overlap := data.intersect_boxes(box, data.get_full_box(x)):
        in_image = box_to_slices(overlap)
        in_patch = box_to_slices(overlap, box)
        x[in_image] = paste_region(x[in_image], patch[in_patch], B[in_patch])


# ---- The paper's translation, one crop at a time

FEATHER = 0.03  # the dilation and blur radius of the pasted region, as a fraction of the crop size


def translate_crops(
    model: CropModel, x: Tensor, segments: list[Segment]
) -> tuple[Tensor, list[Segment]]:
    """Like `panoptic.translate_full_image`, but paste G's output only around the masks a and b.

    Nothing is inpainted or relit: the ground in place of the car is the one that G generated.
    """
    y = x.clone()
    sources = data.instances(segments, model.source)
    for source in sorted(sources, key=lambda segment: segment.box[3]):  # far to near
        crop_box = get_crop_box(source.box, model.settings)
        left, top, right, bottom = crop_box
        sample = crop_instance(x, source, model.settings)
        is_flipped = is_facing_right(source)
        is_head_cut_off = right > x.shape[2] if is_flipped else left < 0
        if is_head_cut_off:  # G generates the head on the left, so flip the input once more
            sample = sample.flip_horizontally()
            is_flipped = not is_flipped

        batch = Photos.of([sample])
        generated_image, b, _ = tra.generate_instances(model, batch)
        radius = round(FEATHER * model.settings.size)
        B = box_blur(dilate(tra.merge_masks(torch.cat([batch.masks, b], 1))[0], radius), radius)
        if is_flipped:
            generated_image, b, B = generated_image.flip(-1), b.flip(-1), B.flip(-1)

        crop_size = right - left, bottom - top
        patch = resize(to_uint8(generated_image[0]), crop_size, "bicubic")
        paste_in_place(y, crop_box, patch, resize(B, crop_size)[0])
        generated_mask = resize(b[0], crop_size)[0] > 0
        segments = segments + Segment.of(model.target, generated_mask, left, top, generated=True)
    return y, segments


# ---- Representative instances. Most are occluded or truncated, and a small G cannot learn those.

SILHOUETTE_SIZE = 12  # masks are compared at this resolution, which ignores the pose of the legs
MIN_UNPENALIZED_SIZE = 128  # an instance that is smaller in both dimensions has little detail
WHITE_LEVEL = 240  # a pixel is white if all of its channels exceed this
SIDE_VIEW_QUANTILE = 0.94  # of a class's aspect ratios: the widest instances are side views
HEAD_QUANTILE = 0.1  # of the gray levels in a mask's top third, most of which is an animal's back
# Penalties, which are added to the RMS distance from the mean silhouette (0 to 1):
SMALL_PENALTY = 0.3
ASPECT_PENALTY = 0.1
SIDE_VIEW_PENALTY = 0.3
DARKNESS_PENALTY = 0.5


class Candidate(NamedTuple):
    """The statistics of one instance. They are small, so those of a whole dataset fit in memory."""

    silhouette: Tensor  # (1, SILHOUETTE_SIZE, SILHOUETTE_SIZE) in [0, 1], facing left
    aspect: float  # width / height
    size: int  # the larger of width and height, in pixels
    is_truncated: bool  # by the image border
    darkness: float  # how far its mean is below 0.5, on a scale where white is 1
    head_darkness: float  # the same for the darkest part of its top third
    is_drawing: bool  # its background is white; drawings have very regular silhouettes


def describe_candidate(x: Tensor, instance: Segment) -> Candidate:
    left, top, right, bottom = instance.box
    width, height = get_size(x)
    crop = x[box_to_slices(instance.box)]
    background = crop[:, ~instance.mask]
    top_mask = get_top_third(instance)
    top_crop = crop[:, : len(top_mask)]
    top_levels = top_crop[:, top_mask].float().mean(0)
    silhouette = resize(instance.mask[None].byte() * 255, (SILHOUETTE_SIZE, SILHOUETTE_SIZE)) / 255
    return Candidate(
        silhouette.flip(2) if is_facing_right(instance) else silhouette,
        aspect=get_aspect_ratio(instance),
        size=max(instance.mask.shape),
        is_truncated=min(left, top, width - right, height - bottom) < 2,
        darkness=max(0, 0.5 - float(crop[:, instance.mask].float().mean()) / 255),
        head_darkness=max(0, 0.5 - float(np.quantile(top_levels.numpy(), HEAD_QUANTILE)) / 255),
        is_drawing=bool((background.amin(0) > WHITE_LEVEL).sum() > background.shape[1] / 2),
    )


def select_representatives(
    candidates: list[Candidate], count: int, aspect: float | None, light_heads: bool = False
) -> list[int]:
    """Return the indices of the `count` best `candidates`, but at most half of them.

    The best are untruncated, large, close to the mean silhouette, and close to `aspect`.
    If `aspect` is None, they are bright side views instead: most cars are dark and occluded.
    `light_heads` also penalizes a dark head, which would be invisible on a dark street.
    """
    aspects = torch.tensor([candidate.aspect for candidate in candidates])
    sizes = torch.tensor([candidate.size for candidate in candidates])
    is_truncated = torch.tensor([candidate.is_truncated for candidate in candidates])
    darkness = torch.tensor([candidate.darkness for candidate in candidates])
    penalties = is_truncated + SMALL_PENALTY * (1 - sizes / MIN_UNPENALIZED_SIZE).relu()
    if aspect:
        penalties += ASPECT_PENALTY * (aspects / aspect).log().abs()
    else:
        penalties += (
            SIDE_VIEW_PENALTY * (aspects / aspects.quantile(SIDE_VIEW_QUANTILE)).log().abs()
        )
        penalties += DARKNESS_PENALTY * darkness
    if light_heads:
        head_darkness = torch.tensor([candidate.head_darkness for candidate in candidates])
        penalties += DARKNESS_PENALTY * head_darkness

    silhouettes = torch.cat([candidate.silhouette for candidate in candidates])
    count = min(count, math.ceil(len(candidates) / 2))
    selected = torch.arange(len(candidates))
    for _ in range(5):  # the mean silhouette depends on the selection, so iterate as k-means does
        distances = (silhouettes - silhouettes[selected].mean(0)).square().mean((1, 2)).sqrt()
        selected = (distances + penalties).argsort(stable=True)[:count]
    return selected.tolist()


# ---- Training


def blend_images(background: Tensor, foreground: Tensor, masks: Tensor) -> Tensor:
    """Return Eq. 5 for float batches, differentiably: `foreground` inside `masks` (P, N, H, W)."""
    return torch.lerp(background, foreground, tra.merge_masks(masks))


def composite_on_background(background: Photos, real: Photos) -> Photos:
    """Return the instances of `real` pasted on the images of `background`.

    If D sees sheep only on grass, G must generate grass. On the source domain's backgrounds, the
    ground no longer separates real from fake.
    """
    return real._replace(x=blend_images(background.x, real.x, real.masks))


BACKGROUND_SIZE = 16, 16  # backgrounds are inpainted and blurred at this resolution


def extract_backgrounds(batch: Photos) -> Photos:
    """Return `batch` with its instances inpainted, and its images blurred.

    A small G generates blurred backgrounds, so sharp ones would separate real from fake.
    """
    backgrounds = []
    for x, mask in zip(batch.x, tra.merge_masks(batch.masks)):
        known = 1 - resize(mask, BACKGROUND_SIZE).sign()  # 0 if any part of a pixel is masked
        background = fill_unknown(resize(x, BACKGROUND_SIZE), known)
        backgrounds.append(resize(box_blur(background, 1), get_size(x)))
    return batch._replace(x=torch.stack(backgrounds))


def composite_real_instances(batch: dict[str, Photos]) -> dict[str, Photos]:
    """Return `batch` with D's real samples added: sheep on its streets, and cars on its pastures.

    The representatives of both classes are also moved to the streets. The identity loss then trains
    G_r on the same images that D_r scores as real.
    """
    backgrounds = {domain: extract_backgrounds(batch[domain]) for domain in "ir"}
    composites = {}
    for source, target in tra.DIRECTIONS:
        key = f"representative_{target}"
        real = batch.get(key, batch[target])
        composites[f"composited_{target}"] = composite_on_background(backgrounds[source], real)
        if key in batch:
            composites[key] = composite_on_background(backgrounds["i"], real)
    return batch | composites


def step(tra_step: Callable, batch: dict[str, Photos], cfg: TRASettings) -> tra.Losses:
    """Call `tra_step`, a partial of `tra.step`, on `batch`: twice if it has representatives.

    The second pass omits the cycle and identity losses: reconstructing representative instances
    sharpens G's output, but reconstructing occluded ones degrades its masks. For a loss that both
    passes compute, the value of the second pass is returned.
    """
    # Depending on `cfg.mode` and `cfg.typical`, a batch may lack representatives or composites.
    representatives = {key: batch.get(f"representative_{key}", batch[key]) for key in "ir"}
    real = {key: batch.get(f"composited_{key}", representatives[key]) for key in "ir"}
    if "representative_i" not in batch:
        return tra_step(batch, cfg, real=real)
    losses = tra_step(representatives, cfg)
    return losses | tra_step(batch, replace(cfg, lambda_cycle=0, lambda_identity=0), real=real)


CONTRAST_RANGE = 0.8  # the contrast factor is between 0.6 and 1.4
BRIGHTNESS_RANGE = 0.5  # the brightness offset is between -0.25 and 0.25
MAX_SHIFT = 1 / 16  # as a fraction of the image size


def apply_diff_augment(batch: Photos) -> Photos:
    """Return `batch` with random color jitter and one random circular shift (Zhao et al., 2020).

    Differentiable augmentation keeps D from memorizing a few real instances. It applies to real
    and fake inputs alike and passes gradients through, so G does not learn to reproduce it.
    """
    x, masks, present = batch
    saturation, contrast, brightness = torch.rand(3, len(x), 1, 1, 1).to(x.device) - 0.5
    gray = x.mean(1, keepdim=True)
    x = torch.lerp(gray, x, 1 + saturation)
    x = x * (1 + CONTRAST_RANGE * contrast) + BRIGHTNESS_RANGE * brightness

    max_shift = int(MAX_SHIFT * x.shape[3])
    shift = torch.randint(-max_shift, max_shift + 1, (2,)).tolist()
    return Photos(x.roll(shift, (2, 3)), masks.roll(shift, (2, 3)), present)
