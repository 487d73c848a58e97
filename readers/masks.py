"""Masks from files, PIL images and arrays, as segments. docs/labels.md states the rules.

A `selector` follows a mask's path after a colon, and resolves a mask that is ambiguous.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from data import Segment, Size
from readers.errors import InputError
from readers.images import apply_orientation, convert_to_8_bits, open_label_map, prefix_errors
from readers.labels import decode_ids, extract_masks, is_thing, normalize_name, scale_segments

PATH_WITH_SELECTOR = re.compile(r"(.+):(\d+|#[0-9a-fA-F]{6}|ids|soft|opaque|clear)", re.DOTALL)
EXPECTED_TYPES = "expected a path, a PIL image, or a real array of shape (H, W) or (N, H, W)"
MAX_INSTANCES = 1000  # more are noise, and would take hours to translate


def split_selector(argument: str | Path) -> tuple[Path, str]:
    """Return the path and the selector in `argument`: `car.png:26` is the value 26 of `car.png`."""
    match = PATH_WITH_SELECTOR.fullmatch(str(argument))
    return (Path(match[1]), match[2]) if match else (Path(argument), "")


def read_class_masks(masks: dict[str, Any], size: Size) -> list[Segment]:
    """Return the segments of `masks`. A list, tuple or (N, H, W) array has a mask per instance."""
    segments = []
    for name, value in masks.items():
        is_stack = isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 3
        if is_stack and value.shape[:2] == size[::-1] != value.shape[1:]:
            raise InputError(f"the mask '{name}': channels-last layout; {EXPECTED_TYPES}")
        is_sequence = isinstance(value, list | tuple) or (is_stack and len(value) != 1)
        for item in value if is_sequence else [value]:
            mask, selector = split_selector(item) if isinstance(item, str | Path) else (item, "")
            segments += read_mask(normalize_name(name), mask, selector, size, is_sequence)
    return segments


def read_mask(name: str, mask: Any, selector: str, size: Size, is_instance: bool) -> list[Segment]:
    """Return the segments of `mask` at the image `size`. `is_instance` forces a single segment."""
    with prefix_errors(mask if isinstance(mask, Path) else f"the mask '{name}'"):
        if isinstance(mask, Path | Image.Image):
            image = open_label_map(mask) if isinstance(mask, Path) else apply_orientation(mask)
            ids, intensity, selector = decode_mask(name, image, selector)
        else:
            ids, selector = convert_mask_array(mask)
            intensity = ids
        is_color = ids is not intensity
        is_gray_stuff = not is_thing(name) and not is_color
        if selector == "soft" or (selector in ("", "0") and is_soft_mask(intensity, is_gray_stuff)):
            ids = threshold_mask(name, intensity, selector)
        if selector.isdecimal():
            ids = ids == int(selector)
        elif not selector:
            ids = validate_ids(name, ids, is_color)

        if is_instance:
            ids = ids != 0
        elif len(list_ids(ids)) == 1 and is_thing(name):
            ids = merge_nearby_components(label_components(ids != 0))
        check_instance_count(len(list_ids(ids)))
        segments = [Segment(name, *crop, is_thing(name)) for crop in extract_masks(ids).values()]
        return scale_segments(segments, (ids.shape[1], ids.shape[0]), size)


def convert_mask_array(mask: object) -> tuple[np.ndarray, str]:
    """Return the array or tensor `mask` as an (H, W) array, and the selector its dtype implies."""
    if isinstance(mask, torch.Tensor):
        tensor = mask.detach().cpu().to_dense()
        mask = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if not isinstance(mask, np.ndarray):
        raise InputError(f"{EXPECTED_TYPES}, not {type(mask).__name__}")
    array = np.asarray(mask[0] if mask.ndim == 3 and len(mask) == 1 else mask)
    if array.ndim != 2 or array.size == 0 or array.dtype.kind not in "biuf":
        raise InputError(f"{EXPECTED_TYPES}, not {mask.dtype} of shape {mask.shape}")
    if not np.isfinite(array).all() or array.min() < 0 or (array.max() > 1 and (array % 1).any()):
        raise InputError("contains neither IDs nor probabilities; for logits, pass logits > 0")
    if array.dtype.kind == "f" and (array % 1).any():
        return np.uint8(255) * (array > 0.5), "soft"
    return array, "ids" if array.dtype == bool else ""  # a boolean mask is never ambiguous


def decode_mask(name: str, image: Image.Image, selector: str) -> tuple[Any, Any, str]:
    """Return the ID map, the intensity (the same array unless in color), and the new selector."""
    if selector.startswith("#"):
        color = int.from_bytes(bytes.fromhex(selector[1:]), "little")
        image = Image.fromarray(decode_ids(image.convert("RGB")) == color)
    if image.mode == "P" and selector in ("", "0", "soft") and is_soft_mask(decode_ids(image)):
        image = image.convert("RGBA")  # a soft mask that was saved with a palette
    has_one_band = len(image.getbands()) == 1

    if selector in ("opaque", "clear") or (image.has_transparency_data and not selector):
        alpha = np.asarray(convert_to_8_bits(image).convert("RGBA").getchannel("A"))
        opaque = alpha > alpha.max() / 2  # relative, so that a faint overlay is a mask too
        if selector and opaque.all():
            raise InputError(f"has no transparency, which :{selector} requires")
        hides_only_zero = has_one_band and np.array_equal(opaque, decode_ids(image) != 0)
        if selector or not (opaque.all() or hides_only_zero):
            max_coverage = MAX_BORDER_COVERAGE if is_thing(name) else FULL_COVERAGE
            if not selector and np.concatenate(get_borders(opaque, 0)).mean() > max_coverage:
                raise InputError(f"opaque around a hole: pass {name}=FILE:clear or FILE:opaque")
            mask = ~opaque if selector == "clear" else opaque
            return mask, mask, "ids"  # nothing is ambiguous any more
    if has_one_band:
        gray = decode_ids(image)
        return gray, gray, selector
    red, green, blue = (np.asarray(band) for band in image.convert("RGB").split())
    if np.array_equal(red, green) and np.array_equal(red, blue):  # grayscale, saved as RGB
        return red, red, selector
    return decode_ids(image), np.maximum(np.maximum(red, green), blue), selector


def list_ids(ids: np.ndarray) -> list[int]:
    """Return the sorted nonzero values of `ids`. For speed, only the start of each run is read."""
    values = np.union1d(ids[:, 0], ids[:, 1:][ids[:, 1:] != ids[:, :-1]])
    return [int(value) for value in values if value]


def check_instance_count(count: int) -> None:
    if count > MAX_INSTANCES:
        raise InputError(f"{count} IDs or connected components, over the limit of {MAX_INSTANCES}")


# ---- Soft masks

MAX_TRANSITIONS = 10**6  # a sample of this size is enough to classify a mask
NOISE_LEVEL = 1 / 64  # the noise of a JPEG of quality 100, as a fraction of the maximum
MAX_GRADUAL_FRACTION = 0.1  # of all transitions; ID maps stay well below this
MAX_CLASS_COUNT = {255: 32, 65535: 255}  # more classes than one image has, by `max_value`
HIGH_INTENSITY = 0.8  # as a fraction of `max_value`; class IDs are lower
MAX_MIDTONE_FRACTION = 0.15  # of a soft mask's pixels; a photograph or a heat map has more


def get_max_value(values: np.ndarray) -> int:
    return 255 if values.max() <= 255 else 65535


def sample_transitions(values: np.ndarray) -> np.ndarray:
    """Return (3, K): the previous, new and next value where a row or column changes its value."""
    width = values.shape[1]
    flat = values.ravel()
    transitions = []
    for stride in (1, width):
        indices = np.flatnonzero(flat[: -2 * stride] != flat[stride:-stride])
        indices = indices[indices % width + 2 < width]  # do not wrap around to the next row
        indices = indices[:: 1 + len(indices) // MAX_TRANSITIONS]
        transitions.append([flat[indices], flat[indices + stride], flat[indices + 2 * stride]])
    return np.concatenate(transitions, axis=1).astype(np.int64)


def is_soft_mask(values: np.ndarray, is_gray_stuff: bool = False) -> bool:
    """Return whether `values` are intensities, as at a blurred edge or in a JPEG, and not IDs."""
    if not 1 < values.max() <= 65535:
        return False
    before, value, after = sample_transitions(values)
    is_small = abs(value - before) <= NOISE_LEVEL * values.max()
    is_ramp = (value - before) * (after - value) > 0
    if np.sum(is_ramp | (is_small & (value != after))) > MAX_GRADUAL_FRACTION * len(value):
        return True
    levels = np.union1d(before, value)
    if is_gray_stuff and np.sum(levels > HIGH_INTENSITY * get_max_value(values)) > 1:
        return True
    return len(levels) > MAX_CLASS_COUNT[get_max_value(values)] and is_small.mean() > 0.5


def threshold_mask(name: str, intensity: np.ndarray, selector: str) -> np.ndarray:
    """Binarize at half of the peak, so that a dim mask is read, but not below `max_value` / 4."""
    peak = max(int(intensity.max()), get_max_value(intensity) / 2)
    foreground = intensity > peak / 2
    is_midtone = (intensity > peak / 3) & (intensity < 2 * peak / 3)
    if not selector and (is_midtone.mean() > MAX_MIDTONE_FRACTION or not foreground.any()):
        cause = "not bright on black: it may be a photograph, or a blurred ID map"
        raise InputError(f"{cause}. Pass {name}=FILE:soft to threshold it, or {name}=FILE:ids")
    return foreground


# ---- Ambiguous masks

BORDER_MARGIN = 0.05  # of the width or height: some class maps have a margin of zeros
MAX_BORDER_COVERAGE = 0.6  # a background covers most of the border, and things rarely do
FULL_COVERAGE = 0.9  # of a line, which allows a few gaps
VOC_VOID = 255  # Pascal VOC outlines every object with this value,
MAX_VOC_ID = 64  # and numbers the objects from 1
MAX_LISTED_VALUES = 40  # in an error message


def validate_ids(name: str, ids: np.ndarray, is_color: bool) -> np.ndarray:
    """Return `ids` without VOC's void. Raise if some IDs may not be of the class `name`."""
    values = list_ids(ids)
    may_have_void = len(values) > 1 and values[-1] == VOC_VOID and values[-2] <= MAX_VOC_ID
    if may_have_void and compute_outline_fraction(VOC_VOID, ids) > 0.5:
        return validate_ids(name, np.where(ids == VOC_VOID, 0, ids), is_color)
    borders = get_borders(ids != 0, BORDER_MARGIN)
    covers_border = np.concatenate(borders).mean() > MAX_BORDER_COVERAGE
    if len(values) == 1 and covers_border and is_thing(name) and not ids.all():
        hint = f"{name}=FILE:0 selects the black pixels, and {name}=FILE:ids the others"
        raise InputError(f"may be a black {name} on white: {hint}")

    spans_width = max(borders[0].mean(), borders[1].mean()) > FULL_COVERAGE  # the road may be 0
    is_class_map = covers_border or spans_width or not is_thing(name)
    outline_fractions = (compute_outline_fraction(value, ids) for value in values)
    is_trimap = len(values) == 2 and max(outline_fractions) > FULL_COVERAGE
    max_value = get_max_value(ids)
    has_many_values = len(values) > MAX_CLASS_COUNT[max_value]
    may_be_soft = has_many_values and HIGH_INTENSITY < values[-1] / max_value <= 1
    if len(values) > 1 and (is_class_map or is_trimap or may_be_soft):
        texts = ["#" + v.to_bytes(3, "little").hex() if is_color else str(v) for v in values]
        raise InputError(
            f"may be a class map or a trimap: select one of {', '.join(texts[:MAX_LISTED_VALUES])} "
            f"as {name}=FILE:VALUE. If all are {name}, pass {name}=FILE:ids; for a soft mask, "
            f"{name}=FILE:soft. From Python, pass a boolean array for each instance"
        )
    return ids


def get_borders(mask: np.ndarray, margin: float) -> list[np.ndarray]:
    """Return the top and bottom rows and the left and right columns, inset by `margin`."""
    y, x = (round(margin * length) for length in mask.shape)
    inner = mask[y : mask.shape[0] - y, x : mask.shape[1] - x]
    return [inner[0], inner[-1], inner[:, 0], inner[:, -1]]


def compute_outline_fraction(outline_id: int, ids: np.ndarray) -> float:
    """Return the fraction of the other IDs' boundary that touches `outline_id` rather than 0."""
    neighbors = sample_transitions(ids)[:2]
    touches_outline = (neighbors == outline_id).any(0)
    touches_zero = (neighbors == 0).any(0)
    return np.sum(touches_outline & ~touches_zero) / max(1, np.sum(touches_outline != touches_zero))


# ---- The instances of a binary mask

MIN_AREA = 16  # pixels. Smaller components are stray pixels, or artifacts of thresholding
MIN_AREA_FRACTION = 1e-5  # of the mask, because stray pixels grow with its resolution
MAX_GAP = 1 / 5  # within one instance, as a fraction of the height of the shorter component
MAX_BOUNDARY_POINTS = 2000  # enough to measure a gap


def label_components(mask: np.ndarray) -> np.ndarray:
    """Return an ID map of the 8-connected components of `mask`, without stray pixels."""
    padded = np.pad(mask, ((0, 0), (0, 1)))  # so that no run continues in the next row
    edges = np.flatnonzero(np.diff(padded.ravel(), prepend=False))
    starts, stops = edges[0::2], edges[1::2]
    # Run a touches the runs from first[a] to before last[a], which are in the next row.
    first = stops.searchsorted(starts + padded.shape[1])
    last = starts.searchsorted(stops + padded.shape[1], side="right")
    adjacent_runs = ((a, b) for a in range(len(starts)) for b in range(first[a], last[a]))
    run_components = find_groups(len(starts), adjacent_runs)
    areas = np.bincount(run_components, weights=stops - starts)
    min_area = max(MIN_AREA, MIN_AREA_FRACTION * mask.size)
    is_instance = (areas >= min_area) | (areas.max() < min_area)  # if all are tiny, keep them
    check_instance_count(int(is_instance.sum()))

    ids = np.zeros(len(edges) + 1, np.uint16)  # of a gap, a run, a gap, ...
    ids[1::2] = (is_instance.cumsum() * is_instance)[run_components]
    lengths = np.diff(edges, prepend=0, append=padded.size)
    return ids.repeat(lengths).reshape(padded.shape)[:, :-1]


def merge_nearby_components(ids: np.ndarray) -> np.ndarray:
    """Return `ids` with one ID for components within MAX_GAP, such as a car behind a pole."""
    masks = extract_masks(ids)
    nearby_pairs = []
    for component, ((left, top, right, bottom), _) in masks.items():
        radius = 1 + MAX_GAP * (bottom - top)
        margin = int(radius)
        crop = ids[max(0, top - margin) : bottom + margin, max(0, left - margin) : right + margin]
        for other in list_ids(crop):
            if other != component and len(masks[other][1]) >= bottom - top:
                boundaries = sample_boundary(crop == component), sample_boundary(crop == other)
                if torch.cdist(*boundaries).min() <= radius:
                    nearby_pairs.append((component, other))
    return find_groups(len(masks) + 1, nearby_pairs).astype(np.uint16)[ids]


def sample_boundary(mask: np.ndarray) -> torch.Tensor:
    """Return the coordinates (K, 2) of boundary pixels of `mask`."""
    padded = np.pad(mask, 1)
    is_interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    points = torch.from_numpy(np.argwhere(mask & ~is_interior)).double()
    return points[:: 1 + len(points) // MAX_BOUNDARY_POINTS]


def find_groups(count: int, pairs: Iterable[tuple[int, int]]) -> np.ndarray:
    """Union-find: return the group index of each of `count` items, where `pairs` share a group."""
    parents = list(range(count))

    def find_root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for pair in pairs:
        first, second = sorted(map(find_root, pair))
        parents[second] = first
    return np.unique([find_root(item) for item in range(count)], return_inverse=True)[1]
