"""What all label formats share: class names, an image's entry, and ID maps as segments."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from data import Box, Segment, Size, box_to_slices
from readers.errors import InputError

STUFF_CLASSES = (  # for the formats that do not state which classes are stuff
    "sky cloud clouds road street sidewalk pavement ground grass terrain vegetation tree building "
    "wall floor water sea river sand snow dirt mountain background"
).split()
COMMON_CLASSES = {*STUFF_CLASSES, *"person people pedestrian rider car truck bus van".split()}
COMMON_CLASSES |= {*"bicycle bike motorcycle boat airplane bird cat dog horse sheep cow".split()}
COCO_SUFFIX = re.compile("(-other|-merged|-stuff)+$")  # COCO's sky is `sky-other-merged`


def normalize_name(name: str) -> str:
    """Return the form in which class names are compared: NFKC, stripped and case-folded."""
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def remove_number(name: str) -> str:
    """Return `name` without an instance number: `car` for `car-2`, `car2` and `car (2)`."""
    return re.sub(r"(?<=[^\W\d_])[-_ #.(]*\d+\)?$", "", name)


def is_thing(name: str) -> bool:
    return COCO_SUFFIX.sub("", remove_number(name)) not in STUFF_CLASSES


def has_class(name: str, classes: set[str]) -> bool:
    """Return whether `name` is in `classes`, with or without COCO's suffixes."""
    return any(normalize_name(name) in (known, COCO_SUFFIX.sub("", known)) for known in classes)


def find_class(name: str, classes: set[str], source: str = "the labels") -> str:
    """Return the member of `classes` that `name` selects. `source` names them in an error."""
    name = normalize_name(name)
    if name in classes:
        return name
    candidates = sorted(known for known in classes if known.startswith(name + "-"))
    if len(candidates) > 1:
        raise InputError(f"the class '{name}' is ambiguous: it matches {', '.join(candidates)}")
    if candidates and COCO_SUFFIX.search(candidates[0]):
        return candidates[0]

    nearest = ", ".join(difflib.get_close_matches(name, classes, n=5, cutoff=0)) or "none"
    message = f"{source} have no class '{name}' (nearest: {nearest})."
    if not is_thing(name):
        message += f" Stuff is in panoptic JSON and Cityscapes' gtFine; or pass --mask {name}=FILE."
    raise InputError(message)


class Entry(NamedTuple):
    """The labels of one image. The masks are decoded lazily, by `read`."""

    file_name: str  # the image's path, as written in the labels
    classes: set[str]
    read: Callable[[Size], list[Segment]]  # takes the image size
    files: tuple[Path, ...]  # the label or mask files


def merge_numbered_classes(entry: Entry, selected: Collection[str] = ()) -> Entry:
    """Return `entry` with a class such as `car-2` renamed to `car`, unless it is in `selected`."""
    names = {name: name if name in selected else remove_number(name) for name in entry.classes}

    def read(size: Size) -> list[Segment]:
        return [replace(segment, name=names[segment.name]) for segment in entry.read(size)]

    return entry._replace(classes=set(names.values()), read=read)


def decode_ids(image: Image.Image) -> np.ndarray:
    """Return the (H, W) ID map of `image`: its palette index or gray, or R + 256 G + 65536 B."""
    if len(image.getbands()) == 1:
        return np.asarray(image)
    return np.asarray(image.convert("RGBX")).view("<i4")[..., 0] & 0xFFFFFF


def extract_masks(ids: np.ndarray) -> dict[int, tuple[Box, torch.Tensor]]:
    """Return the box and cropped mask of each nonzero ID. The box bounds the ends of its runs."""
    is_edge = np.pad(ids[:, 1:] != ids[:, :-1], ((0, 0), (1, 1)), constant_values=True)
    y, x = np.divmod(np.flatnonzero(is_edge[:, :-1] | is_edge[:, 1:]), ids.shape[1])
    values = ids[y, x]
    masks = {}
    for value in np.unique(values[values != 0]).tolist():
        ends = np.flatnonzero(values == value)
        box = int(x[ends].min()), int(y[ends[0]]), int(x[ends].max()) + 1, int(y[ends[-1]]) + 1
        masks[value] = box, torch.from_numpy(ids[box_to_slices(box)] == value)
    return masks


def scale_segments(segments: list[Segment], label_size: Size, size: Size) -> list[Segment]:
    """Return `segments` resampled from `label_size` to the image's `size` (nearest neighbor)."""
    if label_size == size:
        return segments
    if not has_same_aspect(label_size, size):
        message = "the labels are {}x{} and the image is {}x{}".format(*label_size, *size)
        if has_same_aspect(label_size[::-1], size):
            message += ": they match only the unrotated image, but its EXIF orientation is applied"
        raise InputError(message)

    # The label column and row at the center of each image column and row.
    columns, rows = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(label_size, size)
    )
    resized = []
    for segment in segments:
        left, right = columns.searchsorted(segment.box[0::2]).tolist()
        top, bottom = rows.searchsorted(segment.box[1::2]).tolist()
        mask = segment.mask[rows[top:bottom] - segment.box[1]]
        mask = mask[:, columns[left:right] - segment.box[0]]
        flags = {"thing": segment.thing, "frozen": segment.frozen}
        resized += Segment.of(segment.name, mask, left, top, **flags)
    return resized


def has_same_aspect(first: Size, second: Size) -> bool:
    """Return whether two sizes have the same aspect ratio, up to rounding to whole pixels."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)
