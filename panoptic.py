"""The paper's baseline (Sec. 3.2, Fig. 2): TRA for K thing classes, then SRA for L stuff regions.

    x         a full-size image, (3, H, W) uint8
    x_thing   the image after all TRA models
    B         the mask of a region, (H, W): bool, or an alpha matte from 0 to 1
    s_r       a style code of the target domain, (1, 8)
    x_hat     SRA's translation of all of x_thing, in the style s_r

Fig. 2 is three calls. Together they implement Eq. 1 and Eq. 2: some attributes of an image are
replaced, and the others are preserved.

    x_thing, segments = translate_things(x, segments, [car_to_sheep])
    regions = find_regions(x_thing, segments, {"sky": real_to_synthetic})
    result = paste_regions(x_thing, regions, [sra.random_style(seed=0)])

Their parameters `translate` and `build_region` default to the paper's method.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import sra
import tra
from data import Segment, build_union_mask, get_class_mask, get_full_box, instances

CHUNK_ROWS = 256  # rows blended at a time: a float copy of a large image would exhaust the memory

# ---- Things


def translate_full_image(
    model: tra.Model, x: Tensor, segments: list[Segment]
) -> tuple[Tensor, list[Segment]]:
    """Return G's entire output image, and `segments` followed by the generated instances."""
    y, generated_instances = tra.translate(model, x, instances(segments, model.source))
    return y, segments + generated_instances


def translate_things(
    x: Tensor,
    segments: list[Segment],
    things: Sequence[tra.Model],
    translate: Callable[..., tuple[Tensor, list[Segment]]] = translate_full_image,
) -> tuple[Tensor, list[Segment]]:
    """Return x_thing and its segments. Each TRA model in `things` translates the previous output.

    Sec. 3.2 also trains each model on the output of the earlier ones: see `train.py --after`.
    """
    for model in things:
        if instances(segments, model.source):
            x, segments = translate(model, x, segments)
    return x, segments


# ---- Stuff


class Region(NamedTuple):
    """One of the L regions of Eq. 3."""

    B: Tensor
    restyle: Callable[[Tensor], Tensor]  # maps s_r to x_hat


def build_labeled_region(
    name: str, model: sra.Model, x_thing: Tensor, segments: list[Segment]
) -> Region:
    """Return the region of the class `name`, with its ground-truth mask as B."""
    return Region(get_class_mask(name, segments, x_thing), sra.restyler(model, x_thing))


def find_regions(
    x_thing: Tensor,
    segments: list[Segment],
    stuff: dict[str, sra.Model],
    build_region: Callable[..., Region] = build_labeled_region,
) -> list[Region]:
    """Return a region for each class name and SRA model in `stuff`.

    Regions may share a model. A generated class, such as sheep, can be a region too (Sec. 3.3).
    """
    generated_instances = [segment for segment in segments if segment.generated]
    regions = []
    for name, model in stuff.items():
        B, restyle = build_region(name, model, x_thing, segments)
        # B is from the original image. The paper would paste sky over a sheep that extends into it.
        occluders = [
            segment for segment in generated_instances if name not in (segment.name, "all")
        ]
        is_occluded = build_union_mask(occluders, get_full_box(x_thing))
        regions.append(Region(B.masked_fill(is_occluded, 0), restyle))
    return regions


def paste_region(x: Tensor, x_hat: Tensor, B: Tensor) -> Tensor:
    """Return Eq. 5, the alpha blend B x_hat + (1 - B) x. Where B is 0, the result equals x."""
    result = torch.empty_like(x)
    for top in range(0, len(B), CHUNK_ROWS):
        rows = slice(top, top + CHUNK_ROWS)
        blended = torch.lerp(x[:, rows].float(), x_hat[:, rows].float(), B[rows].float())
        result[:, rows] = blended.round_().clamp_(0, 255)
    return result


def paste_regions(x_thing: Tensor, regions: Sequence[Region], styles: Sequence[Tensor]) -> Tensor:
    """Return Eq. 3: `x_thing` with `regions[k]` translated by SRA with the style code `styles[k]`.

    Where two regions overlap, the later one takes precedence.
    """
    x = x_thing
    for region, s_r in zip(regions, styles, strict=True):
        x_hat = region.restyle(s_r)
        x = paste_region(x, x_hat, region.B)
    return x
