"""Images and their masks: as labeled segments, as training samples, and as batches.

A full-size image is a (3, H, W) uint8 tensor, so that untranslated pixels keep their exact values.
Only the inputs of a network are converted to float, in [-1, 1].

    x       an image, or a batch of images
    P       the batch size (not the paper's P, which is a set of attributes)
    N       the number of mask slots per image: its instances, and then padding
    H, W    height and width
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Box = tuple[int, int, int, int]  # left, top, right, bottom; right and bottom are exclusive
Size = tuple[int, int]  # width, height

# ---- Images and boxes


def to_float(x: Tensor) -> Tensor:
    """Map 0..255 to [-1, 1]."""
    return x / 127.5 - 1


def to_uint8(x: Tensor) -> Tensor:
    """Map [-1, 1] to 0..255."""
    return ((x + 1) * 127.5).round().clamp(0, 255).byte()


def get_size(x: Tensor) -> Size:
    return x.shape[-1], x.shape[-2]


def get_full_box(x: Tensor) -> Box:
    """Return the box that covers all of `x` (..., H, W)."""
    width, height = get_size(x)
    return 0, 0, width, height


def resize(x: Tensor, size: Size, mode: str = "bilinear") -> Tensor:
    """Return `x` (C, H, W), uint8 or float, resampled to `size` with antialiasing."""
    width, height = size
    return F.interpolate(x[None], (height, width), mode=mode, antialias=True)[0]


def box_to_slices(box: Box, origin: Box = (0, 0, 0, 0)) -> tuple:
    """Return the index that crops an image to `box`, as in `x[box_to_slices(box)]`.

    If x is itself a crop, pass the box that it covers as `origin`.
    """
    left, top, right, bottom = box
    rows = slice(top - origin[1], bottom - origin[1])
    columns = slice(left - origin[0], right - origin[0])
    return ..., rows, columns


def intersect_boxes(first: Box, second: Box) -> Box | None:
    """Return the intersection of two boxes, or None if it is empty."""
    left, top = max(first[0], second[0]), max(first[1], second[1])
    right, bottom = min(first[2], second[2]), min(first[3], second[3])
    if left < right and top < bottom:
        return left, top, right, bottom
    return None


# ---- Segments: the panoptic attributes p of Sec. 3.1


@dataclass(eq=False)
class Segment:
    """An instance of a thing (countable: a car), or a region of stuff (uncountable: the sky)."""

    name: str  # the class name
    box: Box  # the bounding box
    mask: Tensor  # bool, cropped to the box
    thing: bool = True
    frozen: bool = False  # excluded from TRA: a crowd annotation, or not selected by the user
    generated: bool = False  # an output of TRA, which is not translated again

    @staticmethod
    def of(name: str, mask: Tensor, left: int = 0, top: int = 0, **flags: bool) -> list[Segment]:
        """Return [segment] for a bool `mask` with its corner at (left, top), or [] if it is empty.

        `flags` sets `thing`, `frozen` or `generated`.
        """
        columns = np.flatnonzero(mask.numpy().any(0)).tolist()
        rows = np.flatnonzero(mask.numpy().any(1)).tolist()
        if not rows:
            return []
        bounds = columns[0], rows[0], columns[-1] + 1, rows[-1] + 1
        box = left + bounds[0], top + bounds[1], left + bounds[2], top + bounds[3]
        cropped_mask = mask[box_to_slices(bounds)].clone(memory_format=torch.contiguous_format)
        return [Segment(name, box, cropped_mask, **flags)]

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.mask.numpy()))


def build_union_mask(segments: Iterable[Segment], box: Box) -> Tensor:
    """Return the union of the masks of `segments` within `box`, as a bool tensor of its size."""
    left, top, right, bottom = box
    mask = torch.zeros(bottom - top, right - left, dtype=torch.bool)
    for segment in segments:
        if overlap := intersect_boxes(segment.box, box):
            mask[box_to_slices(overlap, box)] |= segment.mask[box_to_slices(overlap, segment.box)]
    return mask


def get_class_mask(name: str, segments: Iterable[Segment], x: Tensor) -> Tensor:
    """Return the (H, W) bool mask of the class `name`: B of Eq. 5. "all" is all of x (Fig. 1a)."""
    if name == "all":
        return torch.ones(x.shape[1:], dtype=torch.bool)
    class_segments = [segment for segment in segments if segment.name == name]
    return build_union_mask(class_segments, get_full_box(x))


def instances(segments: Iterable[Segment], name: str) -> list[Segment]:
    """Return the segments of the class `name` that TRA may translate, largest first."""
    matches = [
        segment
        for segment in segments
        if segment.name == name and not segment.frozen and not segment.generated
    ]
    return sorted(matches, key=lambda segment: (-segment.area, segment.box))


# ---- Training samples (Sec. 4.1)


class Sample(NamedTuple):
    """One image and its instance masks, at the input size of the networks. Both are uint8."""

    x: Tensor  # (3, H, W)
    masks: Tensor  # (N, H, W): 255 inside an instance

    def flip_horizontally(self) -> Sample:
        return Sample(self.x.flip(2), self.masks.flip(2))


def squash(x: Tensor, segments: Sequence[Segment], side: int) -> Sample:
    """Return `x` and the masks of `segments` resized to `side` x `side`, which distorts them."""
    masks = torch.zeros(len(segments), side, side, dtype=torch.uint8)
    for index, segment in enumerate(segments):
        mask = build_union_mask([segment], get_full_box(x)).byte() * 255
        masks[index] = resize(mask[None], (side, side))[0]
    return Sample(resize(x, (side, side), "bicubic"), masks)


def random_crop(sample: Sample, trim: int, rng: np.random.Generator) -> Sample:
    """Return a random crop of the square `sample`, `trim` pixels smaller. Drop empty masks."""
    crop_size = sample.x.shape[1] - trim
    left, top = rng.integers(trim + 1, size=2).tolist()
    crop = box_to_slices((left, top, left + crop_size, top + crop_size))
    masks = sample.masks[crop]
    is_visible = masks.amax((1, 2)) > 127
    return Sample(sample.x[crop], masks[is_visible])


# ---- Batches


class Photos(NamedTuple):
    """A batch of images with their instance masks: the input of TRA's networks.

    The number of instances varies, so the masks of each image are padded to N slots. `present` is
    the padding mask: True for an instance, and False for padding.
    """

    x: Tensor  # (P, 3, H, W) in [-1, 1]
    masks: Tensor  # (P, N, H, W): 1 inside an instance, -1 outside, in between at a soft edge
    present: Tensor  # (P, N), bool

    @staticmethod
    def of(samples: Sequence[Sample]) -> Photos:
        """Collate `samples` into a batch."""
        x = torch.stack([sample.x for sample in samples])
        masks = pad_sequence([sample.masks for sample in samples], batch_first=True)
        instance_counts = torch.tensor([len(sample.masks) for sample in samples])
        present = torch.arange(masks.shape[1]) < instance_counts[:, None]
        return Photos(to_float(x), to_float(masks), present)

    @property
    def N(self) -> int:
        return self.masks.shape[1]

    def select_slots(self, start: int, count: int) -> Photos:
        """Return the batch with the `count` slots from index `start`, padded if there are fewer."""
        masks = self.masks[:, start : start + count]
        present = self.present[:, start : start + count]
        padding = count - present.shape[1]
        masks = F.pad(masks, (0, 0, 0, 0, 0, padding), value=-1)
        return Photos(self.x, masks, F.pad(present, (0, padding)))

    def remove_padding(self) -> Photos:
        """Return the batch without the trailing slots that are padding in every image."""
        return self.select_slots(0, int(self.present.sum(1).max()))

    def split_samples(self) -> list[Photos]:
        """Return P batches of size 1."""
        return [Photos(x[None], masks[None], present[None]) for x, masks, present in zip(*self)]

    def detach(self) -> Photos:
        return Photos(self.x.detach(), self.masks.detach(), self.present)

    def to(self, device: torch.device) -> Photos:
        return Photos(self.x.to(device), self.masks.to(device), self.present.to(device))


def concat_batches(batches: Sequence[Photos]) -> Photos:
    """Concatenate `batches`, which have the same N, along the batch dimension."""
    return Photos(
        torch.cat([batch.x for batch in batches]),
        torch.cat([batch.masks for batch in batches]),
        torch.cat([batch.present for batch in batches]),
    )
