"""Inpainting: remove instances from an image x (3, H, W) uint8, and fill in the background."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import data
from data import Box, Segment, box_to_slices, build_union_mask, get_full_box, get_size, resize
from extensions.crops import paste_in_place
from extensions.filters import box_blur, dilate, fill_unknown

# ---- Occlusion. Masks may overlap, and annotations have no depth order. A thing is in front of a
# source, unless it is a part of the source or behind it. docs/things.md has the rule as a table.

TOLERANCE = 0.1  # the fraction of an instance's area or height that may be labeled incorrectly
OCCUPANT_OVERLAP = 0.75  # of its own area: a driver's head may protrude
DUPLICATE_OVERLAP = 0.6  # of the larger area of two labels for one object
# Masks alone cannot distinguish a wheel from a dog in front of a car, or a bus that hides its lower
# half from the ground under it. An OBJECT is matched by its last word, which excludes "car park".
VEHICLE = r"\b(car|auto|automobile|vehicle|taxi|sedan|suv|jeep|van|pickup|truck|lorry|bus)(e?s)?\b"
OBJECT = rf"({VEHICLE}|\b(person|pedestrian|rider|child|bicycle|motorcycle|tram|train)s?)[\W\d]*$"
PART = r"\b(wheel|tire|tyre|plate|bumper|door|mirror)s?\b"


class Layers(NamedTuple):
    occluders: list[Segment]  # things whose pixels never change
    removed: list[Segment]  # the sources, and their parts
    background: list[Segment]  # stuff, and the things that act as stuff: a facade or a parking lot


def match_name(pattern: str, name: str) -> bool:
    return bool(re.search(pattern, name.lower().replace("_", " ")))


def measure_overlap(thing: Segment, source: Segment) -> int:
    """Return the area of `thing` inside `source` or inside a hole of its mask, such as a window."""
    if not data.intersect_boxes(thing.box, source.box):
        return 0
    enclosed = build_union_mask([thing], source.box)
    for dim in (0, 1):
        enclosed &= source.mask.cummax(dim).values
        enclosed &= source.mask.flip(dim).cummax(dim).values.flip(dim)
    return int(enclosed.sum())


def is_elevated(thing: Segment, source: Segment) -> bool:
    """Return whether `source` extends below `thing`, which thus is not on the ground in front."""
    left, _, right, bottom = thing.box
    row = bottom + round(TOLERANCE * len(source.mask))
    return bool(build_union_mask([source], (left, row, right, row + 1)).any())


def is_part(thing: Segment, source: Segment) -> bool:
    """Return whether `thing` is an attached PART, an occupant or a duplicate label of `source`."""
    left, top, right, bottom = source.box
    gap = math.ceil(TOLERANCE * len(source.mask))
    if not data.intersect_boxes(thing.box, (left - gap, top, right + gap, bottom + gap)):
        return False
    if match_name(PART, thing.name) and thing.box[1] > top - gap:  # a building's door is higher
        return True
    overlap = measure_overlap(thing, source)
    is_occupant = overlap > OCCUPANT_OVERLAP * thing.area and is_elevated(thing, source)
    return is_occupant or overlap > DUPLICATE_OVERLAP * max(thing.area, source.area)


def is_behind(thing: Segment, source: Segment, is_object: bool) -> bool:
    """Return whether `thing` is behind or under `source`, and its mask runs through `source`."""
    # A narrow thing that ends above the ground may still be in front, as a cyclist or a sign is.
    is_large = thing.mask.shape[1] > source.mask.shape[1] or match_name(VEHICLE, thing.name)
    if not is_large or measure_overlap(thing, source) <= TOLERANCE * source.area:
        return False
    is_low = thing.box[1] > source.box[1]  # a nearer, upright thing would rise above `source`
    spans_source = thing.box[0] <= source.box[0] and source.box[2] <= thing.box[2]
    return is_elevated(thing, source) or (not is_object and (is_low or spans_source))


def find_owner(thing: Segment, candidates: list[Segment]) -> Segment | None:
    """Return the first of `candidates` with the most overlap that `thing` is a part of, if any."""
    owners = [other for other in candidates if other is not thing and is_part(thing, other)]
    return max(owners, key=lambda owner: measure_overlap(thing, owner), default=None)


def split_layers(sources: list[Segment], segments: list[Segment]) -> Layers:
    """Return `segments` grouped by their relation to `sources`, the instances to be removed."""
    layers = Layers([], list(sources), [])
    others = [segment for segment in segments if segment not in sources]
    objects = [item for item in others if item.frozen or match_name(OBJECT, item.name)]
    owners = sources + [item for item in objects if item.frozen or not find_owner(item, sources)]
    for segment in others:
        if segment.generated:
            layers.occluders.append(segment)
        elif not segment.thing:
            layers.background.append(segment)
        elif not segment.frozen and find_owner(segment, owners) in sources:
            layers.removed.append(segment)
        else:
            is_object = segment in objects
            neighbors = [item for item in sources if data.intersect_boxes(item.box, segment.box)]
            nearer = [source for source in neighbors if is_behind(segment, source, is_object)]
            if nearer and not segment.frozen and (nearer == neighbors or not is_object):
                layers.background.append(segment)
            else:  # also a bus that is behind one source and in front of another
                layers.occluders.extend(clip_segment(segment, nearer, segment.box))
    return layers


def clip_segment(segment: Segment, occluders: list[Segment], bounds: Box) -> list[Segment]:
    """Return [the part of `segment` inside `bounds` and outside `occluders`], or [] if empty."""
    box = data.intersect_boxes(segment.box, bounds) or bounds
    mask = build_union_mask([segment], box) & ~build_union_mask(occluders, box)
    flags = {"thing": segment.thing, "frozen": segment.frozen, "generated": segment.generated}
    return Segment.of(segment.name, mask, *box[:2], **flags)


def restore_occluders(y: Tensor, x: Tensor, layers: Layers) -> None:
    """Copy the pixels of `layers.occluders` from `x` to `y`."""
    for occluder in layers.occluders:
        paste_in_place(y, occluder.box, x[box_to_slices(occluder.box)], occluder.mask)


# ---- Inpainting regions

COARSE_SIZE = 128  # the maximum resolution of a region's mask and smooth fill, which lack detail
MARGIN = 0.025  # masks are too tight, by 2 pixels plus this fraction of their longer side
CONTEXT_MARGINS = 8  # a region is filled from the pixels within this many margins
HORIZONTAL_LEVELS = 4  # pyramid levels that halve only the width, to extend a curb through a car


class InpaintingRegion(NamedTuple):
    box: Box  # contains the region, and the background that it is filled from
    mask: Tensor  # (1, h, w), the box at a coarse resolution: 1 inside the region
    known: Tensor  # (1, h, w): 1 on that background

    def interpolate_background(self, crop: Tensor) -> Tensor:
        """Return the smooth fill of `crop` (C, H, W) uint8, which covers `box`."""
        coarse = resize(crop, get_size(self.known)).float()
        mean = coarse.mean((1, 2), keepdim=True)  # the result if no pixel is known
        smooth = mean + fill_unknown(coarse - mean, self.known, HORIZONTAL_LEVELS)
        return resize(smooth.round().byte(), get_size(crop))


def expand_box(box: Box, radius: int, x: Tensor) -> Box:
    """Return `box` extended by `radius` on each side, and clipped to `x`."""
    expanded_box = box[0] - radius, box[1] - radius, box[2] + radius, box[3] + radius
    return data.intersect_boxes(expanded_box, get_full_box(x)) or box


def build_coarse_mask(segments: list[Segment], box: Box, size: data.Size, margin: int) -> Tensor:
    """Return the union of `segments` in `box` at `size`, (1, h, w), dilated by `margin` pixels."""
    mask = resize(build_union_mask(segments, box)[None].byte() * 255, size).sign().float()
    shifted_down = F.pad(mask, (0, 0, margin, 0))[:, : mask.shape[1]]
    return dilate(mask.maximum(shifted_down), margin)  # twice the margin below, for the shadow


def build_regions(layers: Layers, x: Tensor) -> list[InpaintingRegion]:
    """Return a region for each of `layers.removed`. The pixels of later regions are unknown."""
    regions = []
    for index, segment in enumerate(layers.removed):
        margin = 2 + MARGIN * max(segment.mask.shape)
        box = expand_box(segment.box, round(CONTEXT_MARGINS * margin), x)
        width, height = get_size(x[box_to_slices(box)])
        scale = min(1, COARSE_SIZE / max(width, height))
        size = math.ceil(scale * width), math.ceil(scale * height)
        mask = build_coarse_mask([segment], box, size, round(scale * margin))
        pending = build_coarse_mask(layers.removed[index:], box, size, round(scale * margin))
        known = (1 - pending) * (1 - build_coarse_mask(layers.occluders, box, size, 0))
        if not known.any():  # no background is visible, so fill from the other things
            known = 1 - mask
        regions.append(InpaintingRegion(box, mask, known))
    return regions


# ---- Filling the regions

PATCH_COUNT = 32  # texture patches along the longer side of a region's box
CONTRAST_COST = 0.3  # per gray level of a patch's texture; one row of distance costs 1
RANDOM_COST = 3  # the maximum of a random cost, without which neighbors select the same patch


def synthesize_texture(crop: Tensor, known: Tensor) -> Tensor:
    """Return high frequencies (H, W) for `crop`, from low-contrast `known` patches in near rows."""
    width, height = get_size(crop)
    size = 3 + max(width, height) // PATCH_COUNT
    columns = math.ceil(width / size)
    rows = math.ceil(height / size)
    is_known = F.adaptive_avg_pool2d(known, (rows, columns)).flatten() == 1
    if not is_known.any():
        return torch.zeros(height, width, dtype=torch.int16)

    green = resize(crop[1:2], (columns * size, rows * size))  # approximates the luminance
    detail = green.short() - resize(resize(green, (2 * columns, 2 * rows)), get_size(green))
    patches = detail.view(rows, size, columns, size).transpose(1, 2).reshape(-1, size**2)[is_known]
    contrast = patches.abs().median(1, keepdim=True).values
    patches = patches.clamp(-1 - 2 * contrast, 1 + 2 * contrast)  # removes edges, such as a pole's

    row_index = torch.arange(rows * columns) // columns
    distance = (row_index[:, None] - row_index[is_known]).abs()  # (all patches, known patches)
    noise = torch.rand(distance.shape, generator=torch.Generator().manual_seed(0))
    selected = patches[(distance + CONTRAST_COST * contrast.T + RANDOM_COST * noise).argmin(1)]
    texture = selected.view(rows, columns, size, size).transpose(1, 2).reshape(rows * size, -1)
    return texture[:height, :width]


def inpaint_image(x: Tensor, regions: list[InpaintingRegion], layers: Layers) -> Tensor:
    """Return a copy of `x` with each of `regions` filled in turn: a smooth fill plus texture."""
    y = x.clone()
    for region in regions:
        crop = y[box_to_slices(region.box)]
        fill = region.interpolate_background(crop) + synthesize_texture(crop, region.known)
        paste_in_place(y, region.box, fill, resize(box_blur(region.mask, 1), get_size(crop))[0])
    restore_occluders(y, x, layers)
    return y


def inpaint_segment(segment: Segment, regions: list[InpaintingRegion], x: Tensor) -> Segment:
    """Return the background `segment`, with its mask interpolated into `regions` like a color."""
    mask = build_union_mask([segment], get_full_box(x))
    for region in regions:
        crop = mask[box_to_slices(region.box)]
        if crop.any():
            in_region = resize(region.mask, get_size(crop))[0] > 0.5
            crop |= in_region & (region.interpolate_background(crop[None].byte() * 255)[0] > 127)
    return replace(segment, box=get_full_box(x), mask=mask)


def remove_instances(x: Tensor, sources: list[Segment], segments: list[Segment]) -> Tensor:
    """Return `x` with `sources` inpainted: G's training input in mode redraw."""
    layers = split_layers(sources, segments)
    return inpaint_image(x, build_regions(layers, x), layers)
