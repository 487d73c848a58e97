"""SRA at full resolution, with alpha matting at the boundary of the sky.

SRA runs at a low resolution, so x_hat is x plus SRA's residual (output minus input), upsampled.
A boundary pixel obeys the matting equation x = B S + (1 - B) F, with the original sky S, the
foreground F and the alpha B. With x_hat = x + new sky - S, Eq. 5 replaces S and leaves no halo.

At the working resolution, an image is (3, h, w) floats in 0..255, and a mask (1, h, w) in [0, 1].
"""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import conv2d, interpolate, pad

import sra
from data import Segment, build_union_mask, get_class_mask, get_full_box, get_size, resize
from extensions.filters import apply_ramp, box_blur, dilate, erode, fill_unknown
from extensions.styles import SkyModel, add_horizon_gradient
from panoptic import Region, paste_region

POROUS_CLASS = re.compile(r"\b(tree|vegetation|plant|bush|branch|fence|cloud|background)(e?s)?\b")
WORKING_SIZE = 640  # maximum size at which the matte is estimated; the unit of the lengths below
LABEL_ERROR = 3  # typical error of a label's boundary
WINDOW_RADIUS = 8  # of the local statistics; it also separates a pole from a dark cloud
MAX_GAP_DISTANCE = 40  # the matte extends this far beyond the label through the sky's color,
MAX_OCCLUDER_WIDTH = 5  # or across an object of this width, such as a wire,
TREE_DISTANCE_FACTOR = 30  # and this many times as far in a tree
FADE_FRACTION = 0.04  # the matte fades to 0 within this fraction of the height below the label
COLOR_TOLERANCE = 10  # colors match up to this distance, and differ from twice this distance
WALL_CONTRAST = 30  # a smooth area at this color distance from the sky is opaque
BRIGHTNESS_OFFSET = 40  # added before brightness ratios are taken, because dark pixels are noisy
NEAR_MAXIMUM = 0.9  # fraction of a maximum that counts as reaching it
MAX_ALIGNMENT = 0.08  # a tree's edges prefer the vertical and the horizontal less than this,
MAX_COHERENCE = 0.22  # and any other orientations, such as a tilted facade's, less than this
MAX_GRID_COHERENCE = 0.2  # sparse twigs meet at right angles less than this, unlike window frames
MIN_TWIG_FRACTION = 0.035  # of the pixels in a bare tree
MIN_GAP_FRACTION = 0.06  # where this fraction of a tree is pure sky, its other pixels are mixed
PRIOR_WEIGHT = 0.02  # of the dark prior for F, relative to a wall's color
MIN_ALPHA = 0.02  # a smaller alpha is invisible, and would only enlarge the output mask
ZENITH_FRACTION = 0.125  # this fraction of SRA's rows, at the top, is too dark to use
DAYLIGHT_LEVEL = 160  # a darker sky scales the new sky down, so that a night image stays dark
CLOUD_GAIN = 1.6  # brightness of the brightest cloud, relative to the horizon
CLOUD_CONTRAST = 70  # a cloud that is this many levels above the sky gets most of that brightness
MAX_RELIGHT_GAIN = 1.05  # upper limit of the gain that `relight_image` applies

Renderer = Callable[[Tensor], Tensor]  # maps a style code s_r to an image or a residual


def is_sky(name: str) -> bool:
    return name.partition("-")[0] == "sky"  # COCO's class is sky-other-merged


def build_matted_region(name: str, model: sra.Model, x: Tensor, segments: list[Segment]) -> Region:
    """Return the region of the class `name`. B is an alpha matte for a sky, and else the label."""
    if isinstance(model, SkyModel):
        # The paper uses E_i. But Eq. 4 lets a content feature mean "bright" in one domain and
        # "dark" in the other, which inverts a sunset's gradient. E_r and G_r are always consistent.
        model = replace(model, net_i=model.net_r)
    B = get_class_mask(name, segments, x)
    if not is_sky(name):
        return Region(B, partial(add_residual, x, len(B), build_region_residual(model, x, B)))

    other_segments = [segment for segment in segments if segment.name != name]
    occluders = [segment for segment in other_segments if not POROUS_CLASS.search(segment.name)]
    opaque = build_union_mask(occluders, get_full_box(x))
    if not (matte := compute_sky_matte(x, B & ~opaque, opaque)):
        return Region(torch.zeros_like(B), lambda s_r: x)
    alpha, S, pure_sky = matte
    row_count = len(alpha)
    B = pad(alpha.half(), (0, 0, 0, len(B) - row_count))  # float16 saves memory on a large image
    render_residual = build_sky_residual(model, x, row_count, S, pure_sky)
    return Region(B, partial(add_residual, suppress_spill(x, alpha, S), row_count, render_residual))


def add_residual(x: Tensor, row_count: int, render_residual: Renderer, s_r: Tensor) -> Tensor:
    """Return x_hat, int16 and unclamped: `x` plus the residual, resized to its first rows."""
    x_hat = x.short()
    for channel, residual in zip(x_hat[:, :row_count], render_residual(s_r)):  # bounds the memory
        channel += resize(residual[None], get_size(channel))[0].round_().short()
    return x_hat


# ---- Residuals


def build_region_residual(model: sra.Model, x: Tensor, B: Tensor) -> Renderer:
    """Return a function from s_r to SRA's residual in the mask `B`, with all of `x` as input."""
    size = model.settings.size, model.settings.size
    sra_input = resize(x, size)
    restyle = sra.restyler(model, sra_input)
    coverage = box_blur(resize(B[None].float(), size), 1)
    interior = (coverage >= NEAR_MAXIMUM * coverage.max()).float()  # prevents color bleeding
    # The blur removes the residual's high frequencies, which would cause ringing.
    return lambda s_r: box_blur(fill_unknown(restyle(s_r).float() - sra_input, interior), 2)


def build_sky_residual(
    model: sra.Model, x: Tensor, row_count: int, S: Tensor, pure_sky: Tensor
) -> Renderer:
    """Return a function from s_r to new sky - `S`. SRA provides the colors, and S the clouds."""
    cloudless = resize(S, (2, 2))  # at its low resolution, SRA would add a halo to each cloud
    clouds = (S - resize(cloudless, get_size(S))).mean(0)
    level = S.amax(0)[pure_sky[0] > 0].median()
    if isinstance(model, SkyModel):
        exposure = (level / DAYLIGHT_LEVEL).clamp(max=1)
        render_sky = build_sky_renderer(model, cloudless, pure_sky, exposure)
    else:
        render_sky = build_full_image_renderer(model, cloudless, pure_sky, x, row_count)

    def render_residual(s_r: Tensor) -> Tensor:
        """Dark clouds attenuate the new sky, and bright clouds take the color of its horizon."""
        sky = render_sky(s_r)
        shaded = sky * torch.exp(clouds.clamp(max=0) / (level * sky.mean(0)).clamp(min=1).sqrt())
        highlight = (CLOUD_GAIN * sky[:, -1:].mean(2, keepdim=True)).clamp(max=255)
        return torch.lerp(shaded, highlight, torch.tanh(clouds.clamp(min=0) / CLOUD_CONTRAST)) - S

    return render_residual


def build_sky_renderer(
    model: SkyModel, cloudless: Tensor, pure_sky: Tensor, exposure: Tensor
) -> Renderer:
    """Return a function from s_r to a new sky, whose most saturated rows fill the visible sky.

    Without this histogram matching, buildings hide a sunset's glow, and half a blue sky is haze.
    """
    size = model.settings.size
    restyle = sra.restyler(model, add_horizon_gradient(cloudless, size))
    visibility = box_blur(pure_sky.mean(2, keepdim=True), 2 * WINDOW_RADIUS).flatten()
    area_cdf = (visibility + visibility.mean() / 3).cumsum(0)  # continues below the rooftops

    def render_sky(s_r: Tensor) -> Tensor:
        sky = box_blur(restyle(s_r).float(), 2)[:, int(ZENITH_FRACTION * size) :]
        sky = resize(sky, get_size(pure_sky), "bicubic")
        chroma_cdf = ((sky.amax(0) - sky.amin(0)).mean(1) + 3).cumsum(0)  # a gray row weighs 3
        rows = torch.searchsorted(chroma_cdf / chroma_cdf[-1], area_cdf / area_cdf[-1])
        return exposure * sky[:, rows]

    return render_sky


def build_full_image_renderer(
    model: sra.Model, cloudless: Tensor, pure_sky: Tensor, x: Tensor, row_count: int
) -> Renderer:
    """Return a function from s_r to a new sky, for a `model` that was trained on full images."""
    size = model.settings.size
    height = math.ceil(size * row_count / x.shape[1])
    sky = pad(resize(cloudless, (size, height)), (0, 0, 0, size - height))
    B = pad(resize(pure_sky, (size, height))[0], (0, 0, 0, size - height))
    render_residual = build_region_residual(model, paste_region(resize(x, (size, size)), sky, B), B)
    output_size = get_size(pure_sky)
    return lambda s_r: resize((sky + render_residual(s_r))[:, :height], output_size, "bicubic")


# ---- Alpha matting. Labels are coarse: they include wires, and exclude the gaps in a tree.


def compute_sky_matte(x: Tensor, label: Tensor, opaque: Tensor) -> tuple[Tensor, ...] | None:
    """Return (B, S, pure_sky) for the rows down to the sky's end, or None if there is no sky.

    B and the bool masks `label` and `opaque` are at full resolution, S and pure_sky are not.
    """
    last_row = int((label.any(1) * torch.arange(len(label))).max())
    fade_end = last_row + 1 + math.ceil(FADE_FRACTION * len(label))
    scale = min(1, WORKING_SIZE / max(label.shape))
    size = width, height = get_size(x[:, :fade_end])

    def subsample(image: Tensor) -> Tensor:
        """Use the nearest neighbor, because averaging would mix the colors of twigs and gaps."""
        shape = math.ceil(scale * height), math.ceil(scale * width)
        return interpolate(image[None, :, :height].byte(), shape, mode="nearest-exact")[0].float()

    label = subsample(label[None])
    if not label.any():  # also if it was thinner than the sampling stride
        return None
    S, F, pure_sky, max_alpha = estimate_layers(subsample(x), label, subsample(opaque[None]))

    # As in the fast guided filter, upsample the coefficients of B = slope . (x - F), so that B is
    # as sharp as x. The slope is doubled in the pure sky, so that B saturates despite noise.
    slope = (max_alpha + pure_sky) * compute_alpha_slope(S, F)
    B = resize(-(slope * F).sum(0, keepdim=True), size)[0]
    for channel, channel_slope in zip(x[:, :height], slope):
        B += resize(channel_slope[None], size)[0].mul_(channel)
    B.masked_fill_(B < MIN_ALPHA, 0).clamp_(max=resize(max_alpha, size)[0])
    return B.mul_(apply_ramp(torch.arange(height)[:, None], fade_end, last_row)), S, pure_sky


def estimate_layers(x: Tensor, label: Tensor, opaque: Tensor) -> tuple[Tensor, ...]:
    """Return S, F and a soft trimap: the mask of pure sky, and the upper bound of B."""
    pure_sky = find_pure_sky(x, label)
    S = fill_unknown(x, pure_sky)

    tree_score = detect_trees(x, S)
    porous = apply_ramp(tree_score, 0.35, 0.65)  # probably a tree: the search for gaps may cross it
    tree = apply_ramp(tree_score, 0.65, 1)  # certainly a tree: any of its pixels may be mixed
    contrast = compute_color_distance(x, S)
    # JPEG's chroma subsampling tints the gaps in a tree, so the tolerance is doubled there.
    similarity = apply_ramp(contrast / (1 + tree), 2 * COLOR_TOLERANCE, COLOR_TOLERANCE)
    opaque = opaque * (1 - dilate(label, 2))  # its boundary with the label may be sky

    # A gap has the sky's color and is geodesically near the label. Mixed pixels adjoin a gap.
    cost = 1 / MAX_GAP_DISTANCE + (1 - similarity) / MAX_OCCLUDER_WIDTH
    interior = erode(label, LABEL_ERROR)
    reached = dilate_geodesic(interior, cost.lerp(cost / TREE_DISTANCE_FACTOR, porous) + opaque)
    # A large area of the sky's color beyond that distance may be a wall, and so may the path to it.
    unreached = (1 - reached) * (1 - opaque)
    ambiguous = box_blur(unreached * similarity * (1 - porous), WINDOW_RADIUS).round()
    gaps = similarity * reached * (1 - dilate_geodesic(ambiguous, cost + porous + label))
    crown = tree * apply_ramp(tent_blur(gaps, WINDOW_RADIUS), 0, MIN_GAP_FRACTION)
    unknown = box_blur(dilate(gaps, 2), 1).maximum(crown)

    # F is the color of a nearby wall, or else a dark prior: a wire has no unmixed pixel to sample.
    smooth = dilate((compute_local_range(x) < COLOR_TOLERANCE).float()) * (1 - label) * (1 - tree)
    wall = smooth * apply_ramp(contrast, WALL_CONTRAST / 2, WALL_CONTRAST)
    prior = erode(x, LABEL_ERROR).minimum(S.amax(0) / 3)
    F = (tent_blur(x * wall, 2) + PRIOR_WEIGHT * prior) / (tent_blur(wall, 2) + PRIOR_WEIGHT)
    B = (compute_alpha_slope(S, F) * (x - F)).sum(0).clamp(0, 1)
    error = compute_color_distance(x, torch.lerp(F, S, B))  # large for a sunlit leaf
    confidence = apply_ramp(error, 2 * WALL_CONTRAST, WALL_CONTRAST)
    return S, F, pure_sky, interior.maximum(unknown * confidence) * (1 - opaque)


def suppress_spill(x: Tensor, B: Tensor, S: Tensor) -> Tensor:
    """Return `x` with the spill of an overexposed sky removed, once Eq. 5 weights it by `B`.

    Where `S` is clipped in blue (in red, for a warm sky), a mixed pixel has more of that channel
    than B S, and would turn violet. So the channel may exceed green only by as much as in S.
    """
    channel = 0 if S[0].mean() > S[2].mean() + COLOR_TOLERANCE else 2
    margin = torch.lerp(S[channel] - S[1], torch.tensor(255.0), apply_ramp(S[channel], 250, 235))
    x = x.clone()
    rows = x[:, : len(B)]
    spill = resize(-margin[None], get_size(B))[0].add_(rows[channel]).sub_(rows[1]).clamp_(min=0)
    rows[channel] -= spill.div_(B.clamp(min=MIN_ALPHA)).round_().clamp_(max=rows[channel]).byte()
    return x


def compute_alpha_slope(S: Tensor, F: Tensor) -> Tensor:
    """Return the slope of the least-squares alpha B = slope . (x - F): 0 at `F`, and 1 at `S`."""
    return (S - F) / (S - F).square().sum(0).clamp(min=1)


def compute_color_distance(x: Tensor, y: Tensor) -> Tensor:
    return (x - y).abs().amax(0, keepdim=True)


def compute_local_range(x: Tensor) -> Tensor:
    """Return the morphological gradient of `x`: the range of its colors in each 3x3 window."""
    return compute_color_distance(dilate(x), erode(x))


def find_pure_sky(x: Tensor, label: Tensor) -> Tensor:
    """Return the mask where B = 1: `label` with its clouds, and without wires, roofs or lamps."""
    brightness = x.amax(0, keepdim=True) + BRIGHTNESS_OFFSET
    median = brightness[label > 0].median()
    closed = erode(dilate(brightness, WINDOW_RADIUS), WINDOW_RADIUS)  # without thin dark objects
    is_inlier = (brightness > median / 2) & (brightness < 2 * median)
    pure_sky = erode(label * is_inlier * (brightness >= NEAR_MAXIMUM * closed), LABEL_ERROR)
    return pure_sky if pure_sky.any() else label


def detect_trees(x: Tensor, S: Tensor) -> Tensor:
    """Return the local fraction of tree pixels. A tree's edges are isotropic, unlike a building's.

    The circular moment m_k of the edge angles is large if they recur every 360 / k degrees: k is 4
    for a facade, and 6 or 8 in perspective. It is real and positive if they follow the image axes.
    """
    scharr = torch.outer(torch.tensor([-1, 0, 1]) / 2, torch.tensor([3, 10, 3]) / 16)
    gray = pad(x.mean(0, keepdim=True), (1, 1, 1, 1), "replicate")
    gradient = torch.complex(conv2d(gray, scharr.T[None, None]), conv2d(gray, scharr[None, None]))
    magnitude = gradient.abs().clamp(max=2 * COLOR_TOLERANCE)
    magnitude[:, [0, -1]] = magnitude[:, :, [0, -1]] = 0  # the padding biases the border's angles
    m4, m6, m8 = (torch.polar(magnitude, order * gradient.angle()) for order in (4, 6, 8))
    density = tent_blur(magnitude, 12)  # the window spans several floors of a building
    alignment = tent_blur((m4 + m8).real / 2, 12) / MAX_ALIGNMENT
    coherence = tent_blur(torch.cat([m4, m6, m8]), 6).abs().amax(0) / MAX_COHERENCE
    is_foliage = (density - alignment).minimum(tent_blur(magnitude, 6) - coherence) > 0.5

    # Sparse twigs are locally straight, so they are detected as thin dark lines that form no grid.
    closed = erode(dilate(x))  # morphological closing removes those lines, but not a window
    is_line = (x < 2 / 3 * S).all(0) & (compute_color_distance(closed, S) < WALL_CONTRAST / 2)
    is_bare_tree = tent_blur(is_line.float(), WINDOW_RADIUS) > MIN_TWIG_FRACTION
    is_bare_tree &= density < 1.5 * COLOR_TOLERANCE  # a finer grid is aliased, and has a small m4
    is_bare_tree &= tent_blur(m4, 12).abs() < MAX_GRID_COHERENCE * density
    return tent_blur((is_foliage | is_bare_tree).float(), WINDOW_RADIUS)


def tent_blur(x: Tensor, radius: int) -> Tensor:
    return box_blur(box_blur(x, radius), radius)


def dilate_geodesic(seeds: Tensor, cost: Tensor) -> Tensor:
    """Return the mask of the pixels to which a path from `seeds` has a total `cost` below 1."""
    budget = seeds
    while not torch.equal(updated := budget.maximum(dilate(budget) - cost), budget):
        budget = updated
    return budget.ceil()


# ---- Relighting


def relight_image(x: Tensor, y: Tensor, B: Tensor) -> Tensor:
    """Return `y`, which is `x` with a new sky in `B`, with the sky's color cast on the rest."""
    relit = torch.empty_like(y)
    for channel in range(len(y)):  # per channel, to bound the memory
        old_sum = x[channel].float().mul_(B).sum().clamp(min=1)
        new_sum = y[channel].float().mul_(B).sum().clamp(min=1)
        gain = ((new_sum / old_sum) ** (1 / 3)).clamp(max=MAX_RELIGHT_GAIN)  # the eye adapts partly
        relit[channel] = (gain * y[channel]).round_().clamp_(max=255)
    return paste_region(relit, y, B)
